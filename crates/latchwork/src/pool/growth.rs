//! Handing out frames that have never been used, and giving them space.
//!
//! Rules:
//! 1. One client at a time gives frames space, since the kernel's part of that costs more with each attached process.
//!    That only saves work, so nobody waits long for a client that may be stopped.
//! 2. It gives enough for every client that may be waiting, so that none is woken in vain.
//! 3. A pool that finds no memory stays as large as it is. In a small region, it tries again at each miss.
//!
//! It touches the pool's sizes, and claims space in the region.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

use super::BLOCK;
use super::frame::STRIDE;
use super::shared::{CHUNK, FOR_GOOD, FOR_NOW, LEAST_DEFAULT_CACHE_SIZE, SharedPool};
use crate::latch::Mode;
use crate::latch_order::POOL_GROWTH;
use crate::os::kill_point;
use crate::shm::{Client, Wait};
use crate::{Error, Result};

const LONGEST_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Growth<'a> {
    pub pool: &'a SharedPool,
    pub client: Client<'a>,
}

impl<'a> Growth<'a> {
    /// A frame that has never been used, while the pool may still grow.
    pub fn fresh_frame(self) -> Result<Option<usize>> {
        let (pool, state) = (self.pool, &self.pool.state);
        loop {
            let used = pool.frames_used();
            if used >= pool.full_capacity() {
                return Ok(None);
            }
            if used < pool.frames_backed() {
                // Pairs with the acquire in `frames_used`.
                if state.sizes.used.compare_exchange(used as u32, used as u32 + 1, AcqRel, Relaxed).is_ok() {
                    return Ok(Some(used));
                }
                continue;
            }
            self.client.region.may_block()?;
            let held = match state.growth_latch.acquire_or_wait(self.wait_for_grower()) {
                Ok(None) => continue,
                Err(Error::Timeout { .. }) => None,
                held => held?,
            };
            // Relaxed: it only decides whether to wait.
            state.is_grower_stuck.store(held.is_none().into(), Relaxed);
            if used >= pool.frames_backed()
                && let Err(error) = self.back_up_to(used + self.client.region.most_clients_so_far())
                && used >= pool.frames_backed()
            {
                self.note_failure(&error);
                return Ok(None);
            }
        }
    }

    fn wait_for_grower(self) -> Wait<'a> {
        let is_stuck = self.pool.state.is_grower_stuck.load(Relaxed) != 0;
        let longest = if is_stuck { Duration::ZERO } else { LONGEST_WAIT };
        let timeout = self.client.region.timeout().map_or(longest, |timeout| timeout.min(longest));
        Wait::new(self.client, POOL_GROWTH).within(Some(timeout))
    }

    /// Keeps a little space ahead of a growing pool, so that no client waits for memory to be zeroed.
    pub fn grow_ahead(self) {
        let (used, latch) = (self.pool.frames_used(), &self.pool.state.growth_latch);
        let wanted = (used + (used / 4).min(4 * CHUNK)).min(self.pool.capacity());
        if self.pool.frames_backed() < wanted
            && let Ok(Some(_held)) = latch.try_acquire(self.client, Mode::Exclusive, POOL_GROWTH)
        {
            // If this fails, the client that needs the frames will see to it.
            let _ = self.back_up_to(wanted);
        }
    }

    /// For a crowd that is arriving: gives space to as many frames as the file has pages, while that is still cheap.
    pub fn grow_for_file(self) {
        let (pool, latch) = (self.pool, &self.pool.state.growth_latch);
        let pages = pool.file.data().disk_use().unwrap_or(0) as usize / BLOCK;
        // A chunk at a time, so that nobody waits for all. If this fails, clients see to it as they need frames.
        while pool.frames_backed() < pages.min(pool.capacity())
            && !self.client.region.is_interrupted()
            && let Ok(Some(_held)) = latch.try_acquire(self.client, Mode::Exclusive, POOL_GROWTH)
            && self.back_up_to(pool.frames_backed() + 1).is_ok()
        {}
    }

    fn back_up_to(self, wanted: usize) -> Result<()> {
        let pool = self.pool;
        while let first = pool.frames_backed()
            && first < wanted.min(pool.full_capacity())
        {
            let count = first.min(CHUNK).min(pool.descriptors.len() - first);
            if first < CHUNK { self.back_deferred(first, count) } else { self.back_chunk(first, count) }?;
            kill_point!("pool.growing");
            // Relaxed: the kernel orders a claim against the page faults that follow.
            pool.state.sizes.backed.fetch_max((first + count) as u32, Relaxed);
            let _ = pool.state.sizes.starved.compare_exchange(FOR_NOW, 0, Relaxed, Relaxed);
        }
        Ok(())
    }

    /// For frames of the first chunk, whose descriptors always have space.
    fn back_deferred(self, first: usize, count: usize) -> Result<()> {
        let (space, len) = (&self.client.region.space, count * STRIDE);
        if space.is_small() {
            space.claim_bytes(self.pool.blocks.at(first * STRIDE, len), len)
        } else {
            Ok(())
        }
    }

    fn back_chunk(self, first: usize, count: usize) -> Result<()> {
        let (pool, region, len) = (self.pool, self.client.region, count * STRIDE);
        region.become_busy();
        if pool.has_default_size
            && first * BLOCK >= LEAST_DEFAULT_CACHE_SIZE
            && !region.space.has_memory_to_spare(len)
        {
            let detail =
                "the cache would leave too little shared memory for others; set `cache_size` to take more";
            return Err(Error::limit(region.path(), first * BLOCK, detail.into()));
        }
        let descriptors = &pool.descriptors[first..first + count];
        region.back(descriptors, size_of_val(descriptors))?;
        region.back(pool.blocks.at(first * STRIDE, len), len)
    }

    /// Applies rule 3.
    fn note_failure(self, error: &Error) {
        use ErrorKind::{OutOfMemory, QuotaExceeded, StorageFull, Unsupported};
        // Any other cause may be this process's alone, such as its `ulimit -f`.
        let causes = [StorageFull, QuotaExceeded, OutOfMemory, Unsupported];
        if matches!(error, Error::Limit { .. }) || causes.into_iter().any(|cause| error.is_io(cause)) {
            let may_pass = self.client.region.space.is_small() || self.pool.frames_backed() < CHUNK;
            let how_long = if may_pass { FOR_NOW } else { FOR_GOOD };
            if self.pool.state.sizes.starved.swap(how_long, Relaxed) != how_long {
                tracing::warn!(%error, "the cache stays smaller than was asked");
            }
        }
    }
}
