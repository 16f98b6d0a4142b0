//! The page table: chains of frames, hashed by page number.
//!
//! Rules:
//! 1. A look-up takes no latch. It may miss wrongly, so a miss is confirmed under the partition's.
//! 2. Never two partition latches at once: a frame leaves one chain before it joins another.
//! 3. Each change is one store, and a frame names a page only while it is in that page's chain. So
//!    a death at any point leaves the table whole.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::frame::{Frame, FrameState, Latched};
use super::shared::SharedPool;
use super::{PAGE_SIZE, PageId, view};
use crate::Result;
use crate::latch::Mode;
use crate::latch_order::PARTITION;
use crate::os::kill_point;
use crate::shm::Client;

/// A look-up that follows frames from chain to chain gives up after this many.
const LONGEST_PROBE: usize = 32;
const CACHE_LINE: usize = 64;
/// After so many lines of a run, the processor sees the pattern.
const PREFETCHED_LINES: usize = 16;
/// How many lines at the start of a page a change is likely to touch.
const HEADER_AND_SLOT_LINES: usize = 9;

#[derive(Clone, Copy)]
pub struct PageTable<'a>(pub &'a SharedPool);

impl<'a> PageTable<'a> {
    /// Neighbouring pages get neighbouring buckets, and so never collide; the higher bits shift
    /// each stretch by a different amount.
    #[inline]
    fn bucket(self, page: PageId) -> usize {
        let buckets = self.0.buckets.len() as u64;
        let shift = (page.0 >> buckets.trailing_zeros()).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        (page.0.wrapping_add(shift) & (buckets - 1)) as usize
    }

    /// The frame that probably holds `page`.
    #[inline(always)]
    pub(super) fn look_up(self, page: PageId) -> Option<Frame<'a>> {
        self.probe(page, LONGEST_PROBE)
    }

    /// Starts bringing in the lines that a change to `page` will touch first, without waiting for any.
    pub fn prefetch(self, page: PageId) {
        let header_and_slots = (0..HEADER_AND_SLOT_LINES).map(|line| line * CACHE_LINE);
        self.prefetch_lines(page, header_and_slots.chain([PAGE_SIZE - 1]));
    }

    /// The same, for those that a read of some `bytes` of it will.
    #[inline]
    pub fn prefetch_bytes(self, page: PageId, bytes: Range<usize>) {
        self.prefetch_lines(page, bytes.step_by(CACHE_LINE).take(PREFETCHED_LINES).chain([0]));
    }

    #[inline]
    fn prefetch_lines(self, page: PageId, offsets: impl Iterator<Item = usize>) {
        // Relaxed: a hint.
        if let Some(index) = (self.0.buckets[self.bucket(page)].load(Relaxed) as usize).checked_sub(1) {
            let frame = self.0.frame(index);
            view::prefetch(frame.descriptor());
            offsets.for_each(|at| frame.view().prefetch(at));
        }
    }

    #[inline(always)]
    fn probe(self, page: PageId, steps: usize) -> Option<Frame<'a>> {
        // Both pair with the releases in `bind` and `unbind`.
        let mut link = self.0.buckets[self.bucket(page)].load(Acquire);
        for _ in 0..steps {
            let frame = self.0.frame((link as usize).checked_sub(1)?);
            frame.view().prefetch(0);
            if frame.descriptor().page() == Some(page) {
                return Some(frame);
            }
            link = frame.descriptor().next.load(Acquire);
        }
        None
    }

    /// Takes a clean frame's page from it.
    pub(super) fn unbind(self, client: Client<'_>, index: usize, victim: &mut Latched<'a>) -> Result<()> {
        let (pool, descriptor) = (self.0, victim.frame().descriptor());
        assert!(!descriptor.is_dirty(), "a dirty page is evicted");
        victim.set_state(FrameState::Unread);
        descriptor.set_page(None);
        // Relaxed: the frame's latch orders `bucket`, and the partition's orders the links.
        let Some(bucket) = (descriptor.bucket.load(Relaxed) as usize).checked_sub(1) else { return Ok(()) };
        let _held = pool.partition(bucket).acquire(client, Mode::Exclusive, PARTITION)?;
        kill_point!("pool.unbinding");
        let mut link = &pool.buckets[bucket];
        while let Some(next) = (link.load(Relaxed) as usize).checked_sub(1) {
            if next == index {
                // Pairs with the acquires in `probe`.
                link.store(descriptor.next.load(Relaxed), Release);
                break;
            }
            link = &pool.descriptors[next].next;
        }
        // Release keeps it behind the unlinking, for the `unbind` that follows our death.
        descriptor.bucket.store(0, Release);
        Ok(())
    }

    /// Gives an unbound frame to `page`. False if another client has brought that page in.
    pub(super) fn bind(
        self,
        client: Client<'_>,
        index: usize,
        victim: &Latched<'a>,
        page: PageId,
    ) -> Result<bool> {
        let (pool, descriptor) = (self.0, victim.frame().descriptor());
        let bucket = self.bucket(page);
        let _held = pool.partition(bucket).acquire(client, Mode::Exclusive, PARTITION)?;
        if self.probe(page, usize::MAX).is_some() {
            return Ok(false);
        }
        // Releases keep these in order, for `probe` and for whoever follows our death.
        descriptor.bucket.store(bucket as u32 + 1, Release);
        descriptor.next.store(pool.buckets[bucket].load(Relaxed), Release);
        pool.buckets[bucket].store(index as u32 + 1, Release);
        kill_point!("pool.binding");
        descriptor.set_page(Some(page));
        Ok(true)
    }

    /// The frame that holds `page`, with no false miss.
    pub(super) fn look_up_surely(self, client: Client<'_>, page: PageId) -> Result<Option<Frame<'a>>> {
        let _held = self.0.partition(self.bucket(page)).acquire(client, Mode::Shared, PARTITION)?;
        Ok(self.probe(page, usize::MAX))
    }
}
