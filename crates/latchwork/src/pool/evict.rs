//! Finding a frame for another page: a fresh one, or one that the clock sweep gives up.
//!
//! The sweep writes a dirty frame at once if its page has a copy. Any other it passes by, and when it has
//! passed many, one client writes a batch of them while the rest go on.

use std::sync::atomic::Ordering::Relaxed;

use super::frame::{FrameState, Latched};
use super::growth::Growth;
use super::page_recovery;
use super::shared::COLD_RING;
use super::write_back::WriteBack;
use crate::latch::Mode;
use crate::latch_order::PAGE;
use crate::shm::Wait;
use crate::{Error, Result};

/// Whether a page is likely to be wanted again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heat {
    Warm,
    /// Part of a scan: it must not push the working set out.
    Cold,
}

/// For how many ticks every frame must stay pinned before that is an error, each of which frees what the dead pinned. In a crowd they take longer.
const PATIENT_TICKS: u32 = 2;

/// The passes before this one wear a frame's usage count down.
const LAST_PASS: usize = 4;

/// A cleaner keeps within one part in so many of the clock ahead of the hand, and within so many frames.
const LEAD_SHARE: usize = 8;
const LONGEST_LEAD: usize = 2048;

type Victim<'a> = (usize, Latched<'a>);

/// One client's search for frames.
#[derive(Clone, Copy)]
pub struct ClockSweep<'a>(pub WriteBack<'a>);

impl<'a> ClockSweep<'a> {
    /// A clean frame, latched exclusively, with its index.
    pub(super) fn victim(self, heat: Heat) -> Result<Victim<'a>> {
        let growth = Growth { pool: self.0.pool, client: self.0.client };
        if let Some(index) = growth.fresh_frame()?
            && let Some(victim) = self.take_if_clean(index)?
        {
            return Ok(victim);
        }
        if heat == Heat::Warm {
            return self.sweep();
        }
        // Scans take turns in a few frames. Relaxed: any frame would do.
        let state = &self.0.pool.state;
        let ring = (self.0.pool.frames_used() / 8).clamp(1, COLD_RING);
        let entry = &state.cold[state.cold_cursor.fetch_add(1, Relaxed) as usize % ring];
        if let Some(index) = (entry.load(Relaxed) as usize).checked_sub(1)
            && self.0.pool.descriptors[index].usage.load(Relaxed) == 0
            && let Some(victim) = self.take_if_clean(index)?
        {
            return Ok(victim);
        }
        self.sweep().inspect(|(index, _)| entry.store(*index as u32 + 1, Relaxed))
    }

    fn take_if_clean(self, index: usize) -> Result<Option<Victim<'a>>> {
        let frame = self.0.pool.frame(index);
        let guard = frame.descriptor().latch.try_acquire(self.0.client, Mode::Exclusive, PAGE)?;
        let latched = guard.and_then(|guard| Latched::new(frame, guard));
        Ok(latched.filter(|_| !frame.descriptor().is_dirty()).map(|latched| (index, latched)))
    }

    /// For a dirty frame under the hand.
    fn write_or_pass(self, index: usize) -> Result<()> {
        self.0.client.region.may_block()?;
        if self.0.can_write_alone(index) {
            return self.0.write_alone(index);
        }
        // Relaxed: it only decides when to write.
        let passed = self.0.pool.state.clock.passed_dirty.fetch_add(1, Relaxed) as usize;
        if passed >= self.0.batch_size() { self.0.try_write_ahead_of_clock() } else { Ok(()) }
    }

    /// Writes the dirty frames that the hand is about to take, from where the last call `left_off`. Returns their count.
    pub fn clean_ahead(self, left_off: &mut u64) -> Result<usize> {
        let (pool, frames) = (self.0.pool, self.0.pool.frames_used());
        // Relaxed: the hand and the counts only choose among frames.
        let (hand, lead) =
            (|| pool.state.clock.hand.load(Relaxed), (frames / LEAD_SHARE).min(LONGEST_LEAD) as u64);
        let (mut written, end) = (0, hand() + lead);
        // Any closer, and a client would write the same frames, and wait for their stripes.
        let is_clear_of_hand = |&place: &u64| place >= hand() + lead / 4;
        for index in
            ((*left_off).max(hand())..end).filter(is_clear_of_hand).map(|place| place as usize % frames)
        {
            let is_due =
                || pool.descriptors[index].usage.load(Relaxed) == 0 && pool.descriptors[index].is_dirty();
            if is_due() && !self.0.can_write_alone(index) {
                self.0.try_write_ahead_of_clock()?;
            }
            if is_due() && self.0.can_write_alone(index) {
                self.0.write_alone(index)?;
                written += 1;
            }
        }
        *left_off = end;
        Ok(written)
    }

    fn sweep(self) -> Result<Victim<'a>> {
        let pool = self.0.pool;
        let mut wait = Wait::new(self.0.client, PAGE);
        let mut failure = None;
        // How far into the wait every frame was first found pinned, and the ticks since.
        let mut pinned = None;
        loop {
            let frames = pool.frames_used();
            // Once writing has failed, a clean frame is worth any search.
            let tolerated = if failure.is_some() { usize::MAX } else { (frames / 4).min(64) };
            let mut dirty = 0;
            // Relaxed: the hand and the counts only choose among frames.
            for pass in (0..(LAST_PASS + 1) * frames).map(|step| step / frames) {
                let hand = pool.state.clock.hand.fetch_add(1, Relaxed) as usize;
                let index = hand % frames;
                let descriptor = &pool.descriptors[index];
                let usage = descriptor.usage.load(Relaxed);
                // Others may keep every frame in use, so the last pass takes what it can get.
                if usage > 0 && pass < LAST_PASS {
                    descriptor.usage.store(usage - 1, Relaxed);
                    continue;
                }
                if failure.is_none() && descriptor.is_dirty() {
                    failure = self.write_or_pass(index).err();
                }
                if descriptor.is_dirty() {
                    // Writing back would not free a frame that is being changed.
                    dirty += usize::from(descriptor.version().state() == FrameState::Ready);
                    // Scattered dirty pages could otherwise keep their frames for good, so one lap in four tolerates none.
                    let strict =
                        pool.eviction.writes_stragglers && failure.is_none() && hand / frames % 4 == 3;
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
            match self.0.write_ahead_of_clock() {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => {
                    failure = Some(error);
                    continue;
                }
            }
            let (since, ticks) = pinned.get_or_insert((wait.waited(), 0));
            if *ticks >= PATIENT_TICKS
                && pool.eviction.longest_pinned.is_some_and(|longest| wait.waited() - *since > longest)
            {
                let detail =
                    format!("all {frames} frames are pinned; drop some guards, or raise the cache size");
                return Err(Error::limit(self.0.client.region.path(), frames, detail));
            }
            if wait.nap()? {
                *ticks += 1;
                page_recovery::recover(self.0, None)?;
            }
        }
    }
}
