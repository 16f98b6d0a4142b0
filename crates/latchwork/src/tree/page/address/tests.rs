use super::*;
use crate::seeds::for_each_seed;

#[test]
fn page_numbers_leave_the_maps_out() {
    assert_eq!([0, 65_279, 65_280].map(|number| PageNo(number).id().0), [1, 65_280, 65_282]);
    assert_eq!([0, 1].map(|map| map_id(map).0), [0, 65_281]);
    assert_eq!(PageNo::of(map_id(1)), None);
    assert!(map_id(MOST_MAPS).0 <= u32::MAX.into());
}

#[test]
fn an_extent_has_one_bit_for_each_of_its_pages() {
    for_each_seed(50, |rng| {
        let before_a_map = rng.u32(1..MOST_MAPS - 3) * PAGES_PER_MAP as u32 - rng.u32(..20);
        let count = if rng.u8(..10) == 0 { rng.u32(1..140_000) } else { rng.u32(1..40) };
        let extent = Extent { first: PageNo(before_a_map), count };
        let by_bit = extent.in_maps().flat_map(|MapBits { map, bits }| bits.map(move |bit| (map, bit)));
        assert!(by_bit.eq(extent.pages().map(|page| (map_id(page.map()), page.bit()))));
        let ids = extent.ids().start.0..extent.ids().end.0;
        assert!(ids.filter_map(|id| PageNo::of(PageId(id))).eq(extent.pages()));
    });
}
