//! How the tree numbers its pages, and runs of them.
//!
//! The file repeats one allocation map and then the 65,280 pages that it covers. The pool's `PageId`
//! counts every page. The tree's `PageNo` leaves the maps out, so that an extent can span a map.
//!
//! Rules:
//! 1. Pages link to each other by `PageNo`, so no link, however damaged, leads to a map.
//!
//! It touches nothing: this is arithmetic.

use std::ops::Range;

use super::bitmap::PAGES_PER_MAP;
use crate::pool::PageId;

/// From one map to the next.
const MAP_STRIDE: u64 = PAGES_PER_MAP as u64 + 1;
/// A redo record names a page in 32 bits.
pub const MOST_MAPS: u32 = u32::MAX / MAP_STRIDE as u32 - 3;

/// A page's number among those that maps cover.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct PageNo(pub u32);

impl PageNo {
    pub const ROOT: Self = Self(0);

    #[inline]
    pub fn id(self) -> PageId {
        let maps_before = u64::from(self.map()) + 1;
        PageId(u64::from(self.0) + maps_before)
    }

    /// `None` for a map.
    pub fn of(id: PageId) -> Option<Self> {
        if id.0.is_multiple_of(MAP_STRIDE) {
            return None;
        }
        let maps_before = id.0 / MAP_STRIDE + 1;
        Some(Self((id.0 - maps_before) as u32))
    }

    /// The number of the map that covers it.
    #[inline]
    pub fn map(self) -> u32 {
        self.0 / PAGES_PER_MAP as u32
    }

    /// Its bit in that map.
    pub fn bit(self) -> usize {
        self.0 as usize % PAGES_PER_MAP
    }
}

/// The page that holds the map of this number.
pub fn map_id(map: u32) -> PageId {
    PageId(u64::from(map) * MAP_STRIDE)
}

/// A run of pages.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Extent {
    pub first: PageNo,
    pub count: u32,
}

/// The bits that one map has for an extent.
#[derive(PartialEq, Eq, Debug)]
pub struct MapBits {
    pub map: PageId,
    pub bits: Range<usize>,
}

impl Extent {
    pub fn one(page: PageNo) -> Self {
        Self { first: page, count: 1 }
    }

    fn numbers(self) -> Range<u32> {
        self.first.0..self.first.0.saturating_add(self.count)
    }

    pub fn contains(self, page: PageNo) -> bool {
        self.numbers().contains(&page.0)
    }

    pub fn pages(self) -> impl Iterator<Item = PageNo> {
        self.numbers().map(PageNo)
    }

    /// From its first page to its last, with any map between them. It is not empty.
    pub fn ids(self) -> Range<PageId> {
        let last = PageNo(self.numbers().end - 1);
        self.first.id()..PageId(last.id().0 + 1)
    }

    /// Each map that covers some of it, with the bits there.
    pub fn in_maps(self) -> impl Iterator<Item = MapBits> {
        let (start, end) = (self.numbers().start as usize, self.numbers().end as usize);
        (start / PAGES_PER_MAP..end.div_ceil(PAGES_PER_MAP)).map(move |map| {
            let base = map * PAGES_PER_MAP;
            let bits = start.saturating_sub(base)..(end - base).min(PAGES_PER_MAP);
            MapBits { map: map_id(map as u32), bits }
        })
    }
}

#[cfg(test)]
mod tests;
