//! Giving a region's parts real space, and moving them to huge pages.
//!
//! A region in ample memory begins *small*: its deferred parts have no space until their users claim them. It becomes
//! *busy* once it has a crowd, or has taken much data. It then claims all that its work could need, and takes huge
//! pages. Any other region claims that much from the start.
//!
//! Rules:
//! 1. The kernel visits every attached process for each stretch that it moves to a huge page, and again for each
//!    page there that is in use. So a region becomes busy as its crowd begins to arrive, and later parts are moved
//!    before they are used.
//!
//! It touches its own words, and the region's file and mapping.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::budget;
use super::layout::{Mapped, shared_struct};
use super::region_file::RegionFile;
use crate::Result;
use crate::error::Context;
use crate::os::map::{HUGE_PAGE, Mapping, kernel_huge_page};
use crate::os::sync::AtomicU32;

pub(super) const CLAIMING: &str = "claim shared memory";

// The values of `huge` once the region is busy.
const REFUSED: u32 = 1;
const GRANTED: u32 = 2;
const ASKING: u32 = 3;

shared_struct! {
    /// Relaxed throughout: the kernel orders a claim against the page faults that follow.
    pub struct SpaceState {
        huge: AtomicU32,
        is_small: AtomicU32,
    }
}

pub struct RegionSpace {
    pub(super) state: Mapped<SpaceState>,
    pub(super) file: Arc<RegionFile>,
    pub(super) mapping: Arc<Mapping>,
    pub(super) eager: Vec<Range<usize>>,
    /// For messages.
    pub(super) path: PathBuf,
}

impl RegionSpace {
    /// For the process that made the region.
    pub(super) fn start(&self) {
        self.state.is_small.store(self.file.was_made_small.into(), Relaxed);
    }

    /// Whether deferred parts may lack space.
    pub fn is_small(&self) -> bool {
        self.state.is_small.load(Relaxed) != 0
    }

    /// Gives `part` real space, if there is any at all.
    pub fn claim<T>(&self, part: &[T]) -> Result<()> {
        self.claim_bytes(part.as_ptr().cast(), size_of_val(part))
    }

    pub fn claim_bytes(&self, start: *const u8, len: usize) -> Result<()> {
        let offset = start.addr() - self.mapping.base().addr();
        if matches!(self.state.huge.load(Relaxed), ASKING | GRANTED) {
            self.collapse(stretches_of(&(offset..offset + len)));
        }
        self.allocate(offset..offset + len)
    }

    /// Whether `part`, which is deferred, has space, or can be given it.
    pub fn has_room_for<T>(&self, part: &[T]) -> bool {
        !self.is_small() || self.claim(part).is_ok()
    }

    /// Gives all deferred parts real space.
    pub(super) fn claim_all_deferred(&self) -> Result<()> {
        self.eager.iter().try_for_each(|range| self.allocate(range.clone()))?;
        self.state.is_small.store(0, Relaxed);
        Ok(())
    }

    fn allocate(&self, range: Range<usize>) -> Result<()> {
        self.file.allocate(&self.mapping, range).during(CLAIMING, &self.path)
    }

    /// Whether `len` more bytes would leave room for the region's neighbours.
    pub fn has_memory_to_spare(&self, len: usize) -> bool {
        // The kernel can evict a file on disk.
        !self.file.is_in_memory().unwrap_or(true)
            || budget::spare_memory(self.file.filesystem_space()) >= len as u64
    }

    fn has_asked_for_huge_pages(&self) -> bool {
        self.state.huge.load(Relaxed) != 0
    }

    /// Moves the eager parts to huge pages, and has all later space follow. It is only tried, and only once.
    pub(super) fn ask_for_huge_pages(&self) {
        let huge = &self.state.huge;
        if self.has_asked_for_huge_pages() {
            return;
        }
        // Each part is rounded up to one. A kernel with larger ones may report success for a range that holds none.
        let is_possible =
            kernel_huge_page() == HUGE_PAGE && self.has_memory_to_spare(self.eager.len() * HUGE_PAGE);
        let next = if is_possible { ASKING } else { REFUSED };
        if huge.compare_exchange(0, next, Relaxed, Relaxed).is_ok() && next == ASKING {
            let is_granted = self.collapse(BTreeSet::from_iter(self.eager.iter().flat_map(stretches_of)));
            huge.store(if is_granted { GRANTED } else { REFUSED }, Relaxed);
        }
    }

    pub fn has_huge_pages(&self) -> bool {
        self.state.huge.load(Relaxed) == GRANTED
    }

    /// True if the kernel has moved any of them.
    fn collapse(&self, stretches: impl IntoIterator<Item = usize>) -> bool {
        let collapsed = stretches.into_iter().map(|stretch| stretch * HUGE_PAGE).filter(|&start| {
            // The kernel declines a stretch with no page at all, and is quickest with just one.
            start + HUGE_PAGE <= self.mapping.len()
                && self.allocate(start..start + 1).is_ok()
                && self.mapping.collapse(start..start + HUGE_PAGE)
        });
        collapsed.count() > 0
    }
}

/// The numbers of the huge pages that `range` lies in.
fn stretches_of(range: &Range<usize>) -> Range<usize> {
    range.start / HUGE_PAGE..range.end.div_ceil(HUGE_PAGE)
}
