use super::*;
use crate::seeds::for_each_seed;
use crate::tree::page::cell::{CELL_OVERHEAD, MAX_INLINE};
use crate::tree::page::node::LEAF;
use crate::tree::page::sample::{
    LOWER, PREFIX, UPPER, Version, damaged_leaf, leaf_between, leaf_of, random_leaf, versions_in,
};

#[test]
fn edits_agree_with_a_list_and_use_all_the_room() {
    for_each_seed(30, |rng| {
        let (mut page, mut list) = (leaf_between(LOWER, Some(UPPER), &[]), Vec::<Version>::new());
        for _ in 0..400 {
            let (mut version, room) = (Version::random(rng), StableNode::new(&page).free());
            match rng.u8(..20) {
                0 => {
                    let indexes: Vec<_> = (0..list.len()).filter(|_| rng.u8(..10) == 0).collect();
                    remove(&mut page, indexes.iter().copied()).unwrap();
                    for &index in indexes.iter().rev() {
                        list.remove(index);
                    }
                }
                1..7 if !list.is_empty() => {
                    let index = rng.usize(..list.len());
                    version.key.clone_from(&list[index].key);
                    let fits = version.value.len() <= room + list[index].value.len();
                    // One that fails may leave the page half changed.
                    let mut changed = page;
                    assert_eq!(replace(&mut changed, index, version.body()).is_some(), fits);
                    if fits {
                        (page, list[index]) = (changed, version);
                    }
                }
                _ => {
                    let (index, suffix) = (rng.usize(..=list.len()), &version.key[PREFIX.len()..]);
                    let fits = CELL_OVERHEAD + suffix.len() + version.value.len() <= room;
                    assert_eq!(insert(&mut page, index, suffix, version.body()).is_some(), fits);
                    if fits {
                        list.insert(index, version);
                    }
                }
            }
            assert!(StableNode::new(&page).is_well_formed());
            assert_eq!(versions_in(&page), list);
        }
    });
}

#[test]
fn a_cell_fits_in_exactly_its_size() {
    let large = |key| Version::put(key, 8, &[0; MAX_INLINE - 1]);
    let page = leaf_of(&[large(b"a"), large(b"b"), large(b"c")]);
    let room = StableNode::new(&page).free() - CELL_OVERHEAD;
    let fits = |len| insert(&mut page.clone(), 0, b"", Version::put(b"", 8, &vec![0; len]).body()).is_some();
    assert!(fits(room) && !fits(room + 1));
}

#[test]
fn the_streak_counts_insertions_that_follow_each_other() {
    let streak = |keys: &[u8]| {
        let versions: Vec<_> = keys.iter().map(|&key| Version::put(&[key], 8, b"")).collect();
        StableNode::new(&leaf_of(&versions)).streak()
    };
    assert_eq!([&b"abcd"[..], b"dcba", b"zabc", b"bcda"].map(streak), [3, 0, 2, 0]);
}

#[test]
fn halves_of_a_leaf_join_to_what_it_held_whatever_their_prefixes() {
    for_each_seed(200, |rng| {
        let whole = random_leaf(rng, 30);
        let (node, versions) = (StableNode::new(&whole), versions_in(&whole));
        let keep = rng.usize(1..versions.len());
        let fence = versions[keep].place();
        if node.free() < fence.key.len() {
            return;
        }
        let (mut left, mut right, mut joined) = (whole, [0; PAGE_SIZE], [0; PAGE_SIZE]);
        truncate(&mut left, keep, fence).unwrap();
        NodeBuilder::new(&mut right, LEAF, fence, node.upper()).copy(node, keep..node.count()).unwrap();
        assert_eq!(versions_in(&left), versions[..keep]);
        assert_eq!(versions_in(&right), versions[keep..]);

        let mut builder = NodeBuilder::new(&mut joined, LEAF, node.lower(), node.upper());
        for half in [&left, &right].map(StableNode::new) {
            assert!(half.is_well_formed());
            builder.copy(half, 0..half.count()).unwrap();
        }
        assert_eq!(versions_in(&joined), versions);
    });
}

#[test]
fn an_inner_pages_first_cell_gets_its_key_back_when_it_is_first_no_more() {
    let middle = VersionKey { key: b"m", stamp: Lsn(15) };
    let (mut right, mut joined) = ([0; PAGE_SIZE], [0; PAGE_SIZE]);
    NodeBuilder::new(&mut right, 1, middle, None).push_child(middle, PageNo(9)).unwrap();
    assert!(StableNode::new(&right).cell(0).key.is_empty());

    let mut builder = NodeBuilder::new(&mut joined, 1, VersionKey::LOWEST, None);
    builder.push_child(VersionKey::LOWEST, PageNo(8)).unwrap();
    builder.copy(StableNode::new(&right), 0..1).unwrap();
    assert_eq!(versions_in(&joined)[1].place(), middle);
    assert_eq!([0, 1].map(|index| StableNode::new(&joined).child(index)), [Some(PageNo(8)), Some(PageNo(9))]);
}

#[test]
fn indexes_that_name_no_cell_are_refused() {
    let version = Version::put(b"a", 8, b"");
    let page = leaf_of(&[version.clone(), Version::put(b"b", 8, b"")]);
    assert_eq!(insert(&mut page.clone(), 3, b"c", version.body()), None);
    assert_eq!(replace(&mut page.clone(), 2, version.body()), None);
    assert_eq!(truncate(&mut page.clone(), 3, VersionKey::newest(b"c")), None);
    for indexes in [[1, 0], [0, 0], [0, 2]] {
        assert_eq!(remove(&mut page.clone(), indexes), None);
    }
}

#[test]
fn a_slot_that_points_into_the_header_is_refused() {
    let version = Version::put(b"", 8, b"");
    let mut page = leaf_of(std::slice::from_ref(&version));
    write(&mut page, at::slot(0), Slot { head: 0, offset: 0, key_len: 0 }.to_word());
    assert_eq!(replace(&mut page, 0, version.body()), None);
}

#[test]
fn an_unknown_cell_is_neither_written_nor_removed_nor_copied() {
    let known = Version::put(b"a", 8, b"");
    let unknown = Version { meta: Meta(1 << 15), ..known.clone() };
    let mut page = leaf_of(std::slice::from_ref(&known));
    assert_eq!(insert(&mut page.clone(), 0, b"a", unknown.body()), None);
    assert_eq!(replace(&mut page.clone(), 0, unknown.body()), None);

    let meta_at = StableNode::new(&page).heap_start() + META_AT;
    write(&mut page, meta_at, unknown.meta.0);
    assert_eq!(replace(&mut page.clone(), 0, known.body()), None);
    assert_eq!(remove(&mut page.clone(), [0]), None);
    assert_eq!(truncate(&mut page.clone(), 1, VersionKey::newest(b"b")), None);
}

#[test]
fn edits_of_a_damaged_page_never_panic_and_keep_a_well_formed_one_so() {
    for_each_seed(1000, |rng| {
        let (mut page, version) = (damaged_leaf(rng), Version::random(rng));
        let node = StableNode::new(&page);
        let was_well_formed = node.is_well_formed() && node.is_leaf();
        let index = rng.usize(..=node.count());
        let edited = match rng.u8(..4) {
            0 => insert(&mut page, index, &version.key, version.body()),
            1 => replace(&mut page, index, version.body()),
            2 => remove(&mut page, [index]),
            _ => truncate(&mut page, index, version.place()),
        };
        assert!(!was_well_formed || edited.is_none() || StableNode::new(&page).is_well_formed());
    });
}
