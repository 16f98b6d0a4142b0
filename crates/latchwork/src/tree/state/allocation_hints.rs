//! Hints for page allocation: where to look for free pages, and how many have been freed.
//!
//! Rules:
//! 1. The allocation maps decide, so a wrong hint costs only time or space. Every access is `Relaxed`.
//!
//! It touches only its own words.

use std::sync::atomic::Ordering::Relaxed;

use crate::os::sync::{AtomicU32, AtomicU64};
use crate::shm::shared_struct;
use crate::tree::page::address::{Extent, PageNo};
use crate::tree::page::granule::GRANULES_PER_PAGE;

const SIZE_CLASSES: usize = 18;
/// Runs of granules have four classes to each doubling.
const GRANULE_CLASSES: usize = 4 * 9;
/// Searches for granules go back once this many have been freed, and a sixteenth of what they have passed.
/// Going back for each would cost a pass over the maps for each value.
const WORTH_GOING_BACK: u64 = 256;
const FREED_SHARE: u64 = 16;
/// A search that passed fewer pages than this, one word of a map, leaves its hint unwritten.
const WORTH_SKIPPING: u32 = 64;
/// Fewer unreturned pages than this are likely to be used again, and not worth the system calls.
const WORTH_RETURNING: u64 = 512;

shared_struct! {
    pub struct AllocationHints {
        /// Where to begin looking for an extent of 1, 2 to 3, 4 to 7 … pages.
        search_from: [AtomicU32; SIZE_CLASSES],
        /// Pages freed, less pages allocated, since space was last returned to the filesystem.
        unreturned_pages: AtomicU64,
        /// The page at which to begin looking for a run of granules, by its class.
        granules_from: [AtomicU32; GRANULE_CLASSES],
        /// How many granules have been freed since those went back, and the complement of their lowest page.
        granules_freed: AtomicU64,
        lowest_freed: AtomicU32,
    }
}

impl AllocationHints {
    fn size_class(&self, page_count: u32) -> &AtomicU32 {
        &self.search_from[(page_count.ilog2() as usize).min(SIZE_CLASSES - 1)]
    }

    pub fn search_start(&self, page_count: u32) -> PageNo {
        PageNo(self.size_class(page_count).load(Relaxed))
    }

    /// Has later searches begin at `found`, unless the hint has moved since it gave `start`.
    pub fn skip_to(&self, start: PageNo, found: Extent) {
        if found.first.0 >= start.0 + WORTH_SKIPPING {
            let _ = self.size_class(found.count).compare_exchange(start.0, found.first.0, Relaxed, Relaxed);
        }
    }

    /// Has searches begin at the first page again, since a hint can pass a free page by.
    pub fn restart_searches(&self) {
        for from in self.search_from.iter().chain(&self.granules_from) {
            from.store(0, Relaxed);
        }
    }

    /// Runs of one class share a hint.
    pub fn class_of_granules(count: usize) -> usize {
        let doublings = count.ilog2() as usize;
        (4 * doublings + ((4 * count) >> doublings) % 4).min(GRANULE_CLASSES - 1)
    }

    fn granule_class(&self, count: usize) -> &AtomicU32 {
        &self.granules_from[Self::class_of_granules(count)]
    }

    pub fn granule_search_start(&self, count: usize) -> PageNo {
        let (from, freed) = (self.granule_class(count), self.granules_freed.load(Relaxed));
        let is_worth = |from: &AtomicU32| {
            freed * FREED_SHARE >= u64::from(from.load(Relaxed)) * GRANULES_PER_PAGE as u64
        };
        if freed >= WORTH_GOING_BACK && is_worth(from) && self.granules_from.iter().all(is_worth) {
            self.granules_freed.store(0, Relaxed);
            let lowest = !self.lowest_freed.swap(0, Relaxed);
            self.granules_from.iter().for_each(|from| _ = from.fetch_min(lowest, Relaxed));
        }
        PageNo(from.load(Relaxed))
    }

    /// Has later searches for so many granules begin at `page`, unless the hint has moved since it gave `start`.
    pub fn skip_granules_to(&self, count: usize, start: PageNo, page: PageNo) {
        if page != start {
            let _ = self.granule_class(count).compare_exchange(start.0, page.0, Relaxed, Relaxed);
        }
    }

    pub fn count_freed_granules(&self, first_page: PageNo, count: usize) {
        self.lowest_freed.fetch_max(!first_page.0, Relaxed);
        self.granules_freed.fetch_add(count as u64, Relaxed);
    }

    pub fn count_freed(&self, extent: Extent) {
        self.count_freed_granules(extent.first, extent.count as usize * GRANULES_PER_PAGE);
        self.unreturned_pages.fetch_add(extent.count.into(), Relaxed);
        for from in &self.search_from {
            from.fetch_min(extent.first.0, Relaxed);
        }
    }

    pub fn unreturned_pages(&self) -> u64 {
        self.unreturned_pages.load(Relaxed)
    }

    pub fn set_unreturned_pages(&self, count: u64) {
        self.unreturned_pages.store(count, Relaxed);
    }

    /// So many pages have been allocated again, or returned to the filesystem.
    pub fn reduce_unreturned_pages(&self, count: u64) {
        let reduced = |now: u64| (now > 0).then(|| now.saturating_sub(count));
        let _ = self.unreturned_pages.fetch_update(Relaxed, Relaxed, reduced);
    }

    pub fn has_space_to_return(&self) -> bool {
        self.unreturned_pages() >= WORTH_RETURNING
    }
}
