//! Tells from a file's bytes how its text is encoded, or that it is not text.
//!
//! These guesses are fixed: a file that loads must keep giving the same rows, and any other encoding
//! is named with `--encoding`. The `chardetng` crate cannot stand in for them. It does not look for
//! UTF-16, and even when told to expect Western text, it takes a cell such as `¼½¾` for Cyrillic.

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

pub fn parse_label(label: &str) -> Result<&'static Encoding, String> {
    let label = label.to_ascii_lowercase();
    let label = match label.as_str() {
        "latin-1" => "latin1",
        "utf-8-sig" => "utf-8",
        "utf16" => "utf-16",
        "cp932" => "shift_jis",
        label => label,
    };
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or_else(|| "expected an encoding such as utf-8, utf-16le, windows-1252, shift_jis or gbk".into())
}

/// Says what a file is, and what to do about it, if it is plainly no text that we read.
pub fn recognise_foreign(start: &[u8]) -> Option<&'static str> {
    const WORKBOOK: &str = "this is a spreadsheet workbook or an archive, not text; save it as CSV";
    const COMPRESSED: &str = "this file is compressed; decompress it into a pipe, and load -";
    const UTF_32: &str = "this file is UTF-32; convert it with iconv -f utf-32 -t utf-8";
    let signatures: [(&[u8], _); 9] = [
        (b"PK\x03\x04", WORKBOOK),
        (b"\xd0\xcf\x11\xe0", WORKBOOK),
        (b"\x1f\x8b\x08", COMPRESSED),
        (b"\x28\xb5\x2f\xfd", COMPRESSED),
        (b"\xfd7zXZ\0", COMPRESSED),
        (b"\xff\xfe\0\0", UTF_32),
        (b"\0\0\xfe\xff", UTF_32),
        (b"SQLite format 3\0", "this is an SQLite database; export it as CSV or JSON"),
        (b"VERSION=3\nformat=", "this is a dump; use latchwork restore"),
    ];
    let found = signatures.iter().find(|(mark, _)| start.starts_with(mark));
    found.map(|&(_, what)| what)
}

/// Spots UTF-16 that lacks a byte-order mark: its ASCII characters leave zeros on one side.
pub fn unmarked_utf16(start: &[u8]) -> Option<&'static Encoding> {
    let start = &start[..start.len().min(1024)];
    let zeros = |side: usize| start.chunks_exact(2).filter(move |pair| pair[side] == 0);
    // A NUL has a zero on both sides, and half of an emoji may have one on the wrong side.
    let telling = |side: usize| zeros(side).filter(|pair| !matches!(pair[1 - side], 0 | 0xd8..=0xdf)).count();
    let dominates = |side| {
        let (all, many, few) = (zeros(side).count(), telling(side), telling(1 - side));
        all > start.len() / 16 && 2 * many > all && many > 8 * few
    };
    [(1, UTF_16LE), (0, UTF_16BE)].into_iter().find(|&(side, _)| dominates(side)).map(|(_, order)| order)
}

/// Chooses by the first stretch of a file that is not ASCII. What fits neither encoding is
/// called UTF-8, so that decoding stops at the first bad byte and reports its line.
pub fn guess(bytes: &[u8], is_last: bool) -> &'static Encoding {
    let is_utf8 = match str::from_utf8(bytes) {
        Ok(_) => true,
        Err(error) => error.error_len().is_none() && !is_last,
    };
    if !is_utf8 && contradicts_windows_1252(bytes).is_none() && looks_western(bytes) {
        WINDOWS_1252
    } else {
        UTF_8
    }
}

/// Finds a byte that Windows-1252 lacks, or UTF-8 that it would turn into the likes of "Ã©".
pub fn contradicts_windows_1252(bytes: &[u8]) -> Option<usize> {
    (0..bytes.len()).find(|&at| {
        matches!(
            bytes[at..],
            [0x81 | 0x8d | 0x8f | 0x90 | 0x9d, ..]
                | [0xc2 | 0xc3, 0x80..=0xbf, ..]
                | [0xe2, 0x80..=0x84, 0x80..=0xbf, ..]
        )
    })
}

/// Western text has an accent here and there. Other scripts, read as Windows-1252, come out as
/// runs of accents, or as signs that hardly anyone types.
fn looks_western(bytes: &[u8]) -> bool {
    let (mut all, mut odd) = (0, 0);
    for run in bytes.split(u8::is_ascii) {
        all += run.len();
        odd += match run.len() {
            0..4 => run.iter().filter(|b| matches!(b, 0x82 | 0x83 | 0x86..=0x89 | 0x98)).count(),
            length => length,
        };
    }
    odd * 4 <= all
}
