//! Accounting for granules: each that is in use belongs to one value.
//!
//! Whoever allocates a granule writes its page. So on a page that nobody has written since the walk began, each
//! granule that is still in use has had one cell throughout, and the walk has met that cell.
//!
//! It only reads the maps.

use std::collections::BTreeMap;

use crate::Result;
use crate::pool::PoolClient;
use crate::tree::page::address::PageNo;
use crate::tree::page::granule::{self, Granules, LINKS_PER_INDEX, PAGES_PER_GRANULE_MAP};
use crate::tree::read::maps::{GranuleMap, find_granule_map, map_count, read_map};

/// A word for each page, kept by granule map.
#[derive(Default)]
pub struct GranuleSet(BTreeMap<u32, Vec<u64>>);

impl GranuleSet {
    pub fn word(&self, page: PageNo) -> u64 {
        let words = self.0.get(&(page.0 / PAGES_PER_GRANULE_MAP));
        words.map_or(0, |words| words[(page.0 % PAGES_PER_GRANULE_MAP) as usize])
    }

    /// Adds what `granules` has on `page`. False if some of that was there.
    pub fn insert(&mut self, granules: Granules, page: PageNo) -> bool {
        let words = self.0.entry(page.0 / PAGES_PER_GRANULE_MAP);
        let words = words.or_insert_with(|| vec![0; PAGES_PER_GRANULE_MAP as usize]);
        let (word, mask) = (&mut words[(page.0 % PAGES_PER_GRANULE_MAP) as usize], granules.mask_in(page));
        let before = std::mem::replace(word, *word | mask);
        before & mask == 0
    }
}

/// The granules in use on a page, whose allocation map exists.
pub fn in_use_on(pages: PoolClient<'_>, page: PageNo) -> Result<u64> {
    loop {
        let GranuleMap::Exists(map) = find_granule_map(pages, page.0 / PAGES_PER_GRANULE_MAP)? else {
            return Ok(0);
        };
        let word = granule::word_of(map.view(), page);
        if map.is_valid() {
            return Ok(word);
        }
    }
}

/// The pages that hold the indexes and the granule maps, and the numbers of the latter.
pub fn all_maps(pages: PoolClient<'_>) -> Result<(Vec<PageNo>, Vec<u32>)> {
    let (mut held_in, mut numbers) = (Vec::new(), Vec::new());
    for map in 0..map_count(pages)? {
        let index = loop {
            let read = read_map(pages, map)?;
            let link = granule::link(read.view(), 0);
            if read.is_valid() {
                break link;
            }
        };
        held_in.extend(index);
        for number in (map * LINKS_PER_INDEX..(map + 1) * LINKS_PER_INDEX).filter(|_| index.is_some()) {
            if let GranuleMap::Exists(read) = find_granule_map(pages, number)? {
                held_in.extend(PageNo::of(read.id));
                numbers.push(number);
            }
        }
    }
    Ok((held_in, numbers))
}
