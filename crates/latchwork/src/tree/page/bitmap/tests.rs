use fastrand::Rng;

use super::*;
use crate::seeds::for_each_seed;

/// A map, and the same as one flag for each page. Short stretches differ from the rest, most of them
/// near its ends.
fn random_map(rng: &mut Rng, rest: Allocation) -> (Page, Vec<bool>) {
    let (mut map, mut in_use) = ([0; PAGE_SIZE], vec![false; PAGES_PER_MAP]);
    let mut set = |bits: Range<usize>, allocation| {
        set_bits(&mut map, bits.clone(), allocation).unwrap();
        in_use[bits].fill(allocation == Allocation::InUse);
    };
    set(0..PAGES_PER_MAP, rest);
    for _ in 0..rng.usize(..20) {
        let start = [0, rng.usize(..300), rng.usize(..PAGES_PER_MAP), PAGES_PER_MAP - rng.usize(..100)];
        let start = start[rng.usize(..start.len())];
        let allocation = if rng.bool() { Allocation::InUse } else { Allocation::Free };
        set(start..PAGES_PER_MAP.min(start + rng.usize(..150)), allocation);
    }
    (map, in_use)
}

#[test]
fn a_new_tree_uses_only_its_root() {
    let mut map = [0; PAGE_SIZE];
    format_first(&mut map);
    assert_eq!(map[..17], [3, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1]);
    assert_eq!(usage(PageView::of(&map)), Usage { in_use: 1, spanned: 1 });
}

#[test]
fn bits_past_the_end_are_refused() {
    let mut map = [0; PAGE_SIZE];
    assert_eq!(set_bits(&mut map, PAGES_PER_MAP - 1..PAGES_PER_MAP + 1, Allocation::InUse), None);
    assert!(map == [0; PAGE_SIZE]);
}

#[test]
fn bits_read_back_as_they_were_set() {
    for_each_seed(20, |rng| {
        let (map, in_use) = random_map(rng, Allocation::Free);
        let map = PageView::of(&map);
        assert!((0..PAGES_PER_MAP).all(|bit| is_in_use(map, bit) == in_use[bit]));
        let expected = Usage {
            in_use: in_use.iter().filter(|&&flag| flag).count() as u64,
            spanned: in_use.iter().rposition(|&flag| flag).map_or(0, |last| last as u64 + 1),
        };
        assert_eq!(usage(map), expected);
        for bits in (0..400).map(|start| start..start + 9) {
            assert_eq!(are_all(map, bits.clone(), Allocation::InUse), !in_use[bits.clone()].contains(&false));
            assert_eq!(are_all(map, bits.clone(), Allocation::Free), !in_use[bits].contains(&true));
        }
    });
}

#[test]
fn first_fit_finds_the_first_extent_even_across_maps() {
    for_each_seed(30, |rng| {
        let (first_map, mut in_use) = random_map(rng, Allocation::InUse);
        let (second_map, more) = random_map(rng, Allocation::InUse);
        in_use.extend(more);
        for _ in 0..10 {
            let from = if rng.bool() { rng.usize(..300) } else { PAGES_PER_MAP - rng.usize(1..300) };
            let wanted = rng.usize(1..200);
            let expected = in_use[from..].windows(wanted).position(|pages| !pages.contains(&true));
            let mut fit = FirstFit::new(from as u32, wanted as u32);
            let found = fit
                .search(PageView::of(&first_map), 0)
                .or_else(|| fit.search(PageView::of(&second_map), PAGES_PER_MAP as u32));
            assert_eq!(found, expected.map(|skipped| (from + skipped) as u32));
        }
    });
}
