//! Writing dirty pages to the file, in sorted batches through the double-write file.
//!
//! Rules:
//! 1. A page reaches the disk only after the log that changed it is durable.
//! 2. A page is overwritten in place only while a whole, durable copy of it exists. So a batch that
//!    a death or a failure left in flight is written again before the next takes its place.
//! 3. A frame stays dirty until its batch is synced, so the file is never read for a page in flight.
//! 4. The holder of the write-back latch waits for no page, since a page's holder may be waiting for it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::file::{Batch, MOST_IN_BATCH};
use super::frame::{FrameState, Latched, Version};
use super::shared::{LogHooks, SharedPool};
use crate::Result;
use crate::latch::{Guard, Mode};
use crate::latch_order::WRITE_BACK;
use crate::os::kill_point;
use crate::shm::{Client, Wait};

/// One client's means of writing pages.
#[derive(Clone, Copy)]
pub struct WriteBack<'a> {
    pub pool: &'a SharedPool,
    pub client: Client<'a>,
    pub hooks: &'a dyn LogHooks,
}

/// What became of some frames.
pub struct Written {
    pub count: usize,
    /// Those that were changing just then, and so are still dirty.
    pub busy: Vec<usize>,
}

impl<'a> WriteBack<'a> {
    pub(super) fn batch_size(self) -> usize {
        (self.pool.capacity() / 4).clamp(1, MOST_IN_BATCH)
    }

    /// Takes the write-back latch, with no batch in flight.
    pub(super) fn lock(self) -> Result<Guard<'a>> {
        let held = self.pool.state.write_back_latch.acquire(self.client, Mode::Exclusive, WRITE_BACK)?;
        self.finish_batch_in_flight(&held).map(|()| held)
    }

    fn finish_batch_in_flight(self, held: &Guard<'_>) -> Result<()> {
        let (pool, state) = (self.pool, &self.pool.state);
        // Relaxed: the write-back latch orders it.
        if state.batch_in_flight.load(Relaxed) != 0 {
            let (batch, _) = pool
                .file
                .read_copy(0)?
                .ok_or_else(|| pool.file.data().damaged(0, "its double-write file has changed"))?;
            self.put_in_place(held, &batch)?;
        }
        Ok(())
    }

    /// Fails for as long as a failed write of the page file cannot be made good.
    #[inline]
    pub fn check_writable(self) -> Result<()> {
        // Pairs with the releases in `put_in_place`.
        if self.pool.state.sizes.failed.load(Acquire) == 0 { Ok(()) } else { self.lock().map(drop) }
    }

    fn put_in_place(self, held: &Guard<'_>, batch: &Batch) -> Result<()> {
        let state = &self.pool.state;
        assert!(held.is_of(&state.write_back_latch), "pages are written without the write-back latch");
        assert!(state.batch_in_flight.load(Relaxed) != 0, "pages are overwritten with no copy of them");
        self.client.region.expect_lease()?;
        let written = self.pool.file.write_in_place(batch, self.hooks.end().is_some());
        // Pairs with the acquire in `check_writable`.
        state.sizes.failed.store(written.is_err().into(), Release);
        written?;
        state.batch_in_flight.store(0, Release);
        Ok(())
    }

    /// Writes those of `frames`, at most a batch, that are dirty and not changing just now.
    /// `steadied` is a frame that the caller keeps from changing; it is released once copied.
    pub fn write_frames(
        self,
        held: &Guard<'_>,
        frames: &[usize],
        steadied: Option<Latched<'_>>,
    ) -> Result<Written> {
        let (pool, state) = (self.pool, &self.pool.state);
        let mut batch = Batch::with_room(frames.len());
        let (mut copied, mut busy) = (Vec::<(usize, Version)>::new(), Vec::new());
        for &index in frames {
            let frame = pool.frame(index);
            // A dirty frame keeps its page, since only we could make it clean. The version is read
            // first, so that if it is still there below, it is the one that was dirty.
            let version = frame.descriptor().version();
            if !frame.descriptor().is_dirty() {
                continue;
            }
            frame.copy_block(batch.next_block());
            match frame.descriptor().page() {
                Some(id) if version.state() == FrameState::Ready && frame.is_still(version) => {
                    batch.ids.push(id);
                    copied.push((index, version));
                }
                _ => busy.push(index),
            }
        }
        drop(steadied);
        if !copied.is_empty() {
            self.hooks.sync_to(self.client, batch.latest_change())?;
            assert!(state.batch_in_flight.load(Relaxed) == 0, "the copy of a batch in flight is overwritten");
            self.client.region.expect_files_in_place()?;
            pool.file.write_copy(&mut batch, state.sequence.load(Relaxed))?;
            // Release keeps it ahead of the writes, for whoever follows our death.
            state.batch_in_flight.store(1, Release);
            kill_point!("pool.copied");
            self.put_in_place(held, &batch)?;
            kill_point!("pool.written");
            copied.iter().for_each(|&(index, version)| pool.descriptors[index].set_clean(version));
            state.pages_written.fetch_add(copied.len() as u64, Relaxed);
        }
        Ok(Written { count: copied.len(), busy })
    }

    pub fn in_page_order(self, mut frames: Vec<usize>) -> Vec<usize> {
        frames.sort_by_cached_key(|&index| self.pool.descriptors[index].page());
        frames
    }

    /// Cleans the frames that the clock will want next. False if there were none to clean.
    pub(super) fn write_ahead_of_clock(self) -> Result<bool> {
        let pool = self.pool;
        let Some(held) = pool.state.write_back_latch.acquire_or_wait(Wait::new(self.client, WRITE_BACK))?
        else {
            return Ok(true);
        };
        self.finish_batch_in_flight(&held)?;
        // Relaxed: these only choose among frames.
        let (hand, frames) = (pool.state.hand.load(Relaxed) as usize, pool.frames_used());
        let unused_for = |most_usage| {
            let wanted = |&index: &usize| {
                let descriptor = &pool.descriptors[index];
                descriptor.usage.load(Relaxed) <= most_usage
                    && descriptor.version().state() == FrameState::Ready
                    && descriptor.is_dirty()
            };
            (0..frames)
                .map(|step| (hand + step) % frames)
                .filter(wanted)
                .take(self.batch_size())
                .collect::<Vec<_>>()
        };
        let chosen =
            Some(unused_for(1)).filter(|chosen| !chosen.is_empty()).unwrap_or_else(|| unused_for(u32::MAX));
        Ok(self.write_frames(&held, &self.in_page_order(chosen), None)?.count > 0)
    }
}
