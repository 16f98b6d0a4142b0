//! Reading the allocation maps and the granule maps: how many there are, and how much of the file they show in use.
//!
//! Rules:
//! 1. A page that stands where a map should, and is of another kind, is damage. Its bytes are never
//!    taken for bits.
//!
//! It touches only the pool.

use super::fetch::{copy_page, unexpected_page};
use crate::Result;
use crate::pool::{Heat, OptimisticRead, PAGE_SIZE, Page, PageId, PageView, PoolClient};
use crate::tree::page::address::{MOST_MAPS, map_id};
use crate::tree::page::bitmap;
use crate::tree::page::granule::{self, LINKS_PER_INDEX};
use crate::tree::page::kind::PageKind;

/// Begins an optimistic read of the map of this number.
pub fn read_map(pages: PoolClient<'_>, number: u32) -> Result<OptimisticRead<'_>> {
    read_such(pages, map_id(number), |page| PageKind::Map.is_kind_of(page))
}

fn read_such(
    pages: PoolClient<'_>,
    id: PageId,
    is_such: impl Fn(PageView<'_>) -> bool,
) -> Result<OptimisticRead<'_>> {
    loop {
        let read = pages.read_optimistic(id, Heat::Warm)?;
        if is_such(read.view()) {
            return Ok(read);
        }
        if read.is_valid() {
            return Err(unexpected_page(pages, read.id));
        }
    }
}

/// Where the granule map of some number is, or would be linked from.
pub enum GranuleMap<'a> {
    Exists(OptimisticRead<'a>),
    /// Not even its index does.
    LacksIndex {
        map: OptimisticRead<'a>,
    },
    Missing {
        index: OptimisticRead<'a>,
    },
}

/// Begins an optimistic read of the granule map of this number, whose allocation map exists.
pub fn find_granule_map(pages: PoolClient<'_>, number: u32) -> Result<GranuleMap<'_>> {
    loop {
        let map = read_map(pages, number / LINKS_PER_INDEX)?;
        let index = granule::link(map.view(), 0);
        if !map.is_valid() {
            continue;
        }
        let Some(index) = index else { return Ok(GranuleMap::LacksIndex { map }) };
        let index = read_such(pages, index.id(), |page| PageKind::GranuleIndex.is_kind_of(page))?;
        match granule::link(index.view(), number % LINKS_PER_INDEX) {
            _ if !index.is_valid() => {}
            None => return Ok(GranuleMap::Missing { index }),
            Some(link) => {
                return read_such(pages, link.id(), |page| granule::is_map_of_number(page, number))
                    .map(GranuleMap::Exists);
            }
        }
    }
}

/// Copies the map of this number, as it is now.
pub fn copy_map(pages: PoolClient<'_>, number: u32, out: &mut Page) -> Result<()> {
    copy_page(pages, map_id(number), Heat::Warm, out)?;
    if PageKind::Map.is_kind_of(PageView::of(out)) {
        Ok(())
    } else {
        Err(unexpected_page(pages, map_id(number)))
    }
}

pub fn map_count(pages: PoolClient<'_>) -> Result<u32> {
    loop {
        let first = read_map(pages, 0)?;
        let count = bitmap::map_count(first.view());
        if first.is_valid() {
            let is_possible = (1..=MOST_MAPS).contains(&count);
            return if is_possible { Ok(count) } else { Err(unexpected_page(pages, first.id)) };
        }
    }
}

#[derive(Default)]
pub struct PageCounts {
    /// The pages up to the last one in use, maps included.
    pub spanned: u64,
    /// How many of those are free.
    pub free: u64,
}

pub fn page_counts(pages: PoolClient<'_>) -> Result<PageCounts> {
    let (mut spanned, mut in_use) = (0, 0);
    let mut map = [0; PAGE_SIZE];
    for number in 0..map_count(pages)? {
        copy_map(pages, number, &mut map)?;
        let usage = bitmap::usage(PageView::of(&map));
        // The map is itself a page in use.
        in_use += 1 + usage.in_use;
        spanned = map_id(number).0 + 1 + usage.spanned;
    }
    Ok(PageCounts { spanned, free: spanned - in_use })
}
