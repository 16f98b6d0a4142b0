use super::*;
use crate::seeds::for_each_seed;
use crate::tree::page::sample::{
    LOWER, UPPER, Version, damaged_leaf, leaf_between, leaf_of, random_leaf, versions_in,
};

#[test]
fn a_leaf_has_the_documented_bytes() {
    let page = leaf_between(LOWER, Some(UPPER), &[Version::put(b"table/k", 8, b"v")]);
    let heap = PAGE_SIZE - b"ktable/ztable/".len() - CELL_HEADER - 1;
    let [heap_low, heap_high] = (heap as u16).to_le_bytes();
    assert_eq!(page[..14], [1, 0, 1, 0, heap_low, heap_high, 12, 0, 6, 0, 6, 0, 7, 0]);
    assert_eq!(page[24..40], [u8::MAX; 16]);
    assert_eq!(page[40..48], [0, 0, 0, b'k', heap_low, heap_high, 1, 0]);
    assert_eq!(page[heap..], *b"\x08\0\0\0\0\0\0\0\x01\0kvtable/ztable/");
}

#[test]
fn searches_agree_with_a_sorted_list() {
    for_each_seed(100, |rng| {
        let most = rng.usize(..300);
        let page = random_leaf(rng, most);
        let (leaf, versions) = (StableNode::new(&page), versions_in(&page));
        assert!(versions.is_sorted_by(|first, second| first.place().order(second.place()).is_lt()));
        let absent: Vec<_> = (0..50).map(|_| Version::random(rng)).collect();
        for target in versions.iter().chain(&absent).map(Version::place) {
            let at = versions.partition_point(|version| version.place().order(target).is_lt());
            let past = versions.partition_point(|version| version.place().order(target).is_le());
            assert_eq!((leaf.seek(target), leaf.seek_past(target)), (at, past));
            let same_key = versions.get(at).filter(|version| version.key == target.key);
            assert_eq!(
                leaf.version_of(target.key, at).map(|cell| cell.stamp),
                same_key.map(|found| found.stamp)
            );
        }
    });
}

#[test]
fn a_version_is_superseded_by_the_one_before_it_of_the_same_key() {
    for_each_seed(100, |rng| {
        let page = random_leaf(rng, 200);
        let (leaf, versions) = (StableNode::new(&page), versions_in(&page));
        for (index, version) in versions.iter().enumerate() {
            let newer = versions[..index].last().filter(|before| before.key == version.key);
            assert_eq!(leaf.superseded_at(index), newer.map(|newer| newer.stamp));
        }
    });
}

#[test]
fn a_fence_within_a_key_says_when_the_first_version_was_superseded() {
    let lower = VersionKey { key: b"k", stamp: Lsn(23) };
    let page = leaf_between(lower, None, &[Version::put(b"k", 8, b"")]);
    assert_eq!(StableNode::new(&page).superseded_at(0), Some(Lsn(24)));
    assert!(StableNode::new(&page).needs_vacuum());
    let page = leaf_between(lower, None, &[Version::put(b"l", 8, b"")]);
    assert_eq!(StableNode::new(&page).superseded_at(0), None);
}

#[test]
fn a_node_covers_its_lower_fence_and_not_its_upper() {
    let place = |key, stamp| VersionKey { key, stamp: Lsn(stamp) };
    let page = leaf_between(place(b"b", 23), Some(place(b"d", 15)), &[]);
    let covers = |target| StableNode::new(&page).covers(LEAF, target);
    assert!(covers(place(b"b", 23)) && covers(place(b"c", 1)) && covers(place(b"d", 16)));
    assert!(!covers(place(b"b", 24)) && !covers(place(b"d", 15)) && !covers(place(b"e", 99)));
    assert!(!StableNode::new(&page).covers(LEAF + 1, place(b"c", 1)));
}

#[test]
fn vacuum_is_needed_only_for_what_writes_would_leave() {
    let needs_vacuum = |versions: &[Version]| StableNode::new(&leaf_of(versions)).needs_vacuum();
    let newest = Version::put(b"k", 16, b"");
    assert!(needs_vacuum(&[Version::tombstone(b"k", 8)]));
    assert!(needs_vacuum(&[newest.clone(), Version::overflow(b"k", 8)]));
    assert!(!needs_vacuum(&[newest, Version::put(b"k", 8, b"")]));
    assert!(!needs_vacuum(&[Version::overflow(b"k", 8)]));
}

#[test]
fn each_fault_in_the_layout_is_noticed() {
    let sound = leaf_between(LOWER, Some(UPPER), &[Version::put(b"table/k", 8, b"v")]);
    assert!(StableNode::new(&sound).is_well_formed());
    let cell = StableNode::new(&sound).heap_start();
    let faults = [
        ("kind", 0),
        ("count", at::COUNT + 1),
        ("heap", at::HEAP + 1),
        ("used", at::USED),
        ("prefix", at::PREFIX),
        ("lower fence", at::LOWER_LEN + 1),
        ("upper fence", at::UPPER_LEN + 1),
        ("head", at::SLOTS),
        ("unknown meta bit", cell + META_AT + 1),
    ];
    for (name, byte) in faults {
        let mut page = sound;
        page[byte] ^= 0x80;
        assert!(!StableNode::new(&page).is_well_formed(), "{name}");
    }
}

#[test]
fn reads_of_a_damaged_page_stay_in_bounds() {
    for_each_seed(500, |rng| {
        let (page, target) = (damaged_leaf(rng), Version::random(rng));
        let node = StableNode::new(&page);
        let index = node.seek(target.place());
        assert!(index <= node.count() && node.count() <= MAX_CELLS && node.free() <= CAPACITY);
        // Their answers may be anything. They are here so that a panic would fail the test.
        let _ = (node.version_of(&target.key, index), node.child(index), node.overflow(&node.cell(index)));
        let _ = (node.covers(LEAF, target.place()), node.needs_vacuum(), node.copy_upper(&mut Vec::new()));
        if node.is_well_formed() {
            assert!(versions_in(&page).iter().all(|version| version.value.len() == version.meta.value_len()));
        }
    });
}
