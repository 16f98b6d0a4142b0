//! Finding a frame for another page: a fresh one, or one that the clock sweep gives up.
//!
//! A dirty frame is never written on its own. The sweep passes it by, and when it has passed many,
//! writes a whole batch back.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

use super::cache::{CHUNK, COLD_RING, LEAST_DEFAULT_CACHE_SIZE, PAGE, PoolClient};
use super::fetch::Heat;
use super::frame::{Latched, STRIDE, State};
use crate::latch::Mode;
use crate::shm::Wait;
use crate::{Error, Result};

/// How long every frame must stay pinned before that is an error, where it can be one.
const PATIENCE: Duration = Duration::from_millis(250);
/// And for how many ticks, each of which frees what the dead pinned. In a crowd they take longer.
const PATIENT_TICKS: u32 = 2;

type Victim<'a> = (usize, Latched<'a>);

impl<'a> PoolClient<'a> {
    /// A clean frame, latched exclusively, with its index.
    pub(super) fn victim(self, heat: Heat) -> Result<Victim<'a>> {
        if let Some(index) = self.fresh_frame()
            && let Some(victim) = self.take_if_clean(index)?
        {
            return Ok(victim);
        }
        if heat == Heat::Warm {
            return self.sweep();
        }
        // Scans take turns in a few frames. Relaxed: any frame would do.
        let state = &self.pool.state;
        let ring = (self.pool.frames_used() / 8).clamp(1, COLD_RING);
        let entry = &state.cold[state.cold_cursor.fetch_add(1, Relaxed) as usize % ring];
        if let Some(index) = (entry.load(Relaxed) as usize).checked_sub(1)
            && self.pool.descriptors[index].usage.load(Relaxed) == 0
            && let Some(victim) = self.take_if_clean(index)?
        {
            return Ok(victim);
        }
        self.sweep().inspect(|(index, _)| entry.store(*index as u32 + 1, Relaxed))
    }

    /// A frame that has never been used, while the pool may still grow.
    fn fresh_frame(self) -> Option<usize> {
        let pool = self.pool;
        let extent = &pool.state.extent;
        loop {
            let (used, backed) = (pool.frames_used(), pool.frames_backed());
            if used >= pool.capacity() {
                return None;
            }
            if used >= backed {
                if let Err(error) = self.back_chunk(backed) {
                    tracing::warn!(%error, "the cache stays smaller than was asked");
                    extent.starved.store(1, Relaxed);
                    return None;
                }
            // Pairs with the acquire in `frames_used`.
            } else if extent.used.compare_exchange(used as u32, used as u32 + 1, AcqRel, Relaxed).is_ok() {
                return Some(used);
            }
        }
    }

    /// Gives space to the frames from `first` on. Several clients may do so at once.
    fn back_chunk(self, first: usize) -> Result<()> {
        let (pool, region) = (self.pool, self.client.region);
        region.ask_for_huge_pages();
        let descriptors = &pool.descriptors[first..(first + CHUNK).min(pool.descriptors.len())];
        let len = descriptors.len() * STRIDE;
        if pool.has_default_size
            && first * super::BLOCK >= LEAST_DEFAULT_CACHE_SIZE
            && !region.has_memory_to_spare(len)
        {
            let detail =
                "the cache would leave too little shared memory for others; set `cache_size` to take more";
            return Err(Error::limit(region.path(), first * super::BLOCK, detail.into()));
        }
        region.claim(descriptors, size_of_val(descriptors))?;
        region.claim(pool.blocks.at(first * STRIDE, len), len)?;
        pool.state.extent.backed.fetch_max((first + descriptors.len()) as u32, Relaxed);
        Ok(())
    }

    /// Keeps a little space ahead of a growing pool, so that no client waits for memory to be zeroed.
    pub fn grow_ahead(self) {
        let (pool, used) = (self.pool, self.pool.frames_used());
        let wanted = (used + (used / 4).min(4 * CHUNK)).min(pool.capacity());
        while pool.frames_backed() < wanted && self.back_chunk(pool.frames_backed()).is_ok() {}
    }

    fn take_if_clean(self, index: usize) -> Result<Option<Victim<'a>>> {
        let frame = self.pool.frame(index);
        let guard = frame.descriptor.latch.try_acquire(self.client, Mode::Exclusive)?;
        let latched = guard.and_then(|guard| Latched::new(frame, guard, true));
        Ok(latched.filter(|_| !frame.descriptor.is_dirty()).map(|latched| (index, latched)))
    }

    fn sweep(self) -> Result<Victim<'a>> {
        let pool = self.pool;
        let mut wait = Wait::new(self.client, PAGE);
        let mut failure = None;
        // How far into the wait every frame was first found pinned, and the ticks since.
        let mut pinned = None;
        loop {
            let frames = pool.frames_used();
            // Once writing has failed, a clean frame is worth any search.
            let tolerated = if failure.is_some() { usize::MAX } else { (frames / 4).min(64) };
            let mut dirty = 0;
            // Relaxed: the hand and the counts only choose among frames.
            for pass in (0..5 * frames).map(|step| step / frames) {
                let hand = pool.state.hand.fetch_add(1, Relaxed) as usize;
                let index = hand % frames;
                let descriptor = &pool.descriptors[index];
                let usage = descriptor.usage.load(Relaxed);
                // Others may keep every frame in use, so the last pass takes what it can get.
                if usage > 0 && pass < 4 {
                    descriptor.usage.store(usage - 1, Relaxed);
                } else if descriptor.is_dirty() {
                    // Writing back would not free a frame that is being changed.
                    dirty += usize::from(descriptor.version().state() == State::Ready);
                    // On its own the pool has no other writer, and scattered dirty pages would keep
                    // their frames for good. So one lap in four tolerates none.
                    let strict = self.may_run_dry && failure.is_none() && hand / frames % 4 == 3;
                    if dirty > if strict { 0 } else { tolerated } {
                        break;
                    }
                } else if let Some(victim) = self.take_if_clean(index)? {
                    descriptor.usage.store(0, Relaxed);
                    return Ok(victim);
                }
            }
            if let Some(error) = failure {
                return Err(error);
            }
            if dirty > 0 {
                // Those frames only need writing, however long that takes and whoever does it.
                pinned = None;
            }
            match self.write_ahead_of_clock() {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => {
                    failure = Some(error);
                    continue;
                }
            }
            let (since, ticks) = pinned.get_or_insert((wait.waited(), 0));
            if self.may_run_dry && *ticks >= PATIENT_TICKS && wait.waited() - *since > PATIENCE {
                let detail =
                    format!("all {frames} frames are pinned; drop some guards, or raise the cache size");
                return Err(Error::limit(self.client.region.path(), frames, detail));
            }
            if wait.nap()? {
                *ticks += 1;
                self.mend(None)?;
            }
        }
    }
}
