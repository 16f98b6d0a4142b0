use super::*;
use crate::pool::{PAGE_SIZE, Page};
use crate::seeds::for_each_seed;
use crate::tree::page::address::PageNo;
use crate::tree::page::cell::CommitId;
use crate::tree::page::edit::{self, NodeBuilder};
use crate::tree::page::sample::{LOWER, UPPER, Version, leaf_of, random_key, random_leaf, versions_in};
use crate::tree::write::change::Change;

const VALUE: &[u8] = &[7; 100];

fn put<'w>(key: &'w [u8], value: &'w [u8]) -> [Write<'w>; 1] {
    [Write { key, change: Change::Put(value) }]
}

/// A leaf filled with as many of `keys` as fit, in that order.
fn full_leaf(keys: impl Iterator<Item = u8>) -> Page {
    leaf_of(&keys.map(|key| Version::put(&[key, 0, 0], 8, VALUE)).collect::<Vec<_>>())
}

/// Splits `page` as `split` would, and checks that each cell lands in a sound half that covers it.
fn assert_divides(page: &Page, point: &SplitPoint<'_>) {
    let node = StableNode::new(page);
    let (level, key) = (node.level().unwrap(), [node.prefix(), point.fence.key].concat());
    let fence = VersionKey { key: &key, stamp: point.fence.stamp };
    assert!(node.lower().order(fence).is_lt() && node.ends_after(fence));
    let (mut left, mut right) = (*page, [0; PAGE_SIZE]);
    edit::truncate(&mut left, point.keep, fence).expect("the left half fits");
    let mut builder = NodeBuilder::new(&mut right, level, fence, node.upper());
    builder.copy(node, point.keep..node.count()).expect("the right half fits");
    let (left, right) = (StableNode::new(&left), StableNode::new(&right));
    assert!(left.is_well_formed() && right.is_well_formed());
    for (index, version) in versions_in(page).iter().enumerate() {
        let half = if index < point.keep { left } else { right };
        assert!(half.covers(level, version.place()), "cell {index} of {}, with {point:?}", node.count());
    }
}

#[test]
fn scattered_keys_leave_equal_halves_and_a_short_fence() {
    let page = full_leaf((0..200).rev());
    let (node, writes) = (StableNode::new(&page), put(&[199, 0, 0], VALUE));
    let point = choose(node, Incoming::Writes(&writes)).unwrap();
    assert!(point.keep.abs_diff(node.count() / 2) <= 1, "{point:?}");
    assert_eq!(point.fence.key.len(), 1);
}

#[test]
fn ascending_keys_leave_a_nearly_full_leaf() {
    let page = full_leaf(0..200);
    let (node, writes) = (StableNode::new(&page), put(&[200], VALUE));
    let point = choose(node, Incoming::Writes(&writes)).unwrap();
    let cell_size = node.cell(0).size();
    assert!((point.keep * cell_size).abs_diff(CAPACITY * 95 / 100) < cell_size, "{point:?}");
}

#[test]
fn ascending_keys_are_first_parted_from_those_that_follow() {
    let page = full_leaf((250..=255).chain(0..200));
    let (node, writes) = (StableNode::new(&page), put(&[200], VALUE));
    let point = choose(node, Incoming::Writes(&writes));
    assert_eq!(point, Some(SplitPoint { keep: node.count() - 6, fence: VersionKey::newest(&[250]) }));
}

#[test]
fn versions_of_one_key_are_parted_only_as_a_last_resort() {
    let versions = (1..200).map(|number| Version::put(b"k", 8 * number, VALUE));
    let page = leaf_of(&[Version::put(b"a", 8, b"")].into_iter().chain(versions).collect::<Vec<_>>());
    let writes = put(b"k", VALUE);
    let point = choose(StableNode::new(&page), Incoming::Writes(&writes));
    assert_eq!(point, Some(SplitPoint { keep: 1, fence: VersionKey::newest(b"k") }));
}

#[test]
fn the_newest_stamped_version_stays_with_the_provisional_ones() {
    let (value, provisional) = ([7; 2020], |entry| CommitId::new(Lsn(8), entry).stamp().0);
    let writes = put(b"k", &value);
    let split_of = |stamps: [u64; 3]| {
        let page = leaf_of(&stamps.map(|stamp| Version::put(b"k", stamp, &value)));
        choose(StableNode::new(&page), Incoming::Writes(&writes)).map(|point| (point.keep, point.fence.stamp))
    };
    assert_eq!(split_of([24, 16, 8]), Some((1, Lsn(23))));
    assert_eq!(split_of([provisional(0), 16, 8]), Some((2, Lsn(15))));
    assert_eq!(split_of([provisional(1), provisional(0), 8]), None);
}

#[test]
fn a_full_leaf_always_divides_into_halves_that_fit() {
    for_each_seed(300, |rng| {
        let page = random_leaf(rng, 500);
        let mut keys: Vec<_> = (0..rng.usize(1..30)).map(|_| random_key(rng)).collect();
        keys.sort();
        keys.dedup();
        let writes: Vec<_> = keys.iter().flat_map(|key| put(key, VALUE)).collect();
        let point = choose(StableNode::new(&page), Incoming::Writes(&writes)).unwrap();
        assert_divides(&page, &point);
    });
}

#[test]
fn a_full_inner_page_divides_at_one_of_its_children() {
    for_each_seed(200, |rng| {
        let mut keys: Vec<_> = (0..400).map(|_| random_key(rng)).filter(|key| key != LOWER.key).collect();
        keys.sort();
        keys.dedup();
        let incoming = keys.remove(rng.usize(..keys.len()));
        let mut page = [0; PAGE_SIZE];
        let mut builder = NodeBuilder::new(&mut page, 1, LOWER, Some(UPPER));
        builder.push_child(LOWER, PageNo(1)).unwrap();
        keys.retain(|key| builder.push_child(VersionKey::newest(key), PageNo(1)).is_some());

        let node = StableNode::new(&page);
        let point = choose(node, Incoming::Link(VersionKey::newest(&incoming))).unwrap();
        assert_eq!(point.fence.key, node.suffix_of(&keys[point.keep - 1]));
        assert_divides(&page, &point);
    });
}

#[test]
fn a_leaf_with_keys_out_of_order_never_panics() {
    for_each_seed(300, |rng| {
        // It passes as well formed, which says nothing of order.
        let mut page = leaf_of(&[]);
        for version in (0..rng.usize(..20)).map(|_| Version::random(rng)) {
            edit::insert(&mut page, 0, &version.key, version.body());
        }
        let (node, key) = (StableNode::new(&page), random_key(rng));
        let writes = put(&key, VALUE);
        let point = choose(node, Incoming::Writes(&writes));
        assert!(point.is_none_or(|point| point.keep <= node.count()));
    });
}
