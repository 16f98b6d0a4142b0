use super::*;

#[test]
fn only_the_meta_words_that_are_written_are_known() {
    let forms = (0..=Meta::LEN_MASK).map(Meta).chain([Meta::TOMBSTONE, Meta::OVERFLOW, Meta::SHARED]);
    let expiring = (0..=Meta::LEN_MASK - 8).map(Meta).chain([Meta::OVERFLOW, Meta::SHARED]);
    let forms = forms.chain(expiring.map(Meta::with_deadline));
    let mut written: Vec<u16> = forms.flat_map(|meta| [meta.0, meta.durable().0]).collect();
    written.sort_unstable();
    let known: Vec<u16> = (0..=u16::MAX).filter(|&word| Meta(word).is_known()).collect();
    assert!(known == written, "{} words are known, and {} written", known.len(), written.len());
}

#[test]
fn heads_are_padded_and_big_endian() {
    let heads = [&b""[..], b"a", b"ab", b"abc", b"abcd", b"abcde"].map(head_of);
    assert_eq!(heads, [0, 0x6100_0000, 0x6162_0000, 0x6162_6300, 0x6162_6364, 0x6162_6364]);
}
