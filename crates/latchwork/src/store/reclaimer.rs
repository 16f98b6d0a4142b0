//! The jobs that bound a database's size: vacuum, checkpoints, and giving space back to the filesystem.
//! `upkeep` decides when.
//!
//! Rule: the upkeep latch is held for each job, and no page is held when it is taken.
//!
//! It calls the tree's maintenance, and fills and spends the reserve.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::history::retention;
use super::reserve::Reserve;
use super::storage::Storage;
use crate::latch::{Guard, Mode, RawLatch};
use crate::latch_order::UPKEEP;
use crate::pool::BLOCK;
use crate::shm::Mapped;
use crate::tree::{Access, CheckpointOptions, LEAVES_PER_STEP, PageCounts, Tree};
use crate::{Error, Result};

/// On a full disk, fewer bytes of log or of free pages than this are not worth a checkpoint.
const WORTH_DROPPING: u64 = 32 << 10;

pub struct Reclaimer {
    pub storage: Arc<Storage>,
    /// The upkeep latch.
    pub latch: Mapped<RawLatch>,
    pub reserve: Reserve,
    /// The least and the most log between checkpoints.
    pub intervals: RangeInclusive<u64>,
}

impl Reclaimer {
    #[inline]
    fn tree(&self) -> &Tree {
        &self.storage.tree
    }

    /// A checkpoint has each of its pages written twice, so it should come no oftener than the log
    /// has taken as much.
    pub fn interval(&self) -> u64 {
        ((2 * self.tree().pool.pages_per_checkpoint() * BLOCK) as u64)
            .clamp(*self.intervals.start(), *self.intervals.end())
    }

    /// How much log a checkpoint would drop.
    pub fn backlog(&self) -> u64 {
        self.tree().log.end() - self.tree().pool.redo()
    }

    /// Whether there is more log, or there are more copies of pages, than an idle database keeps.
    pub fn has_excess(&self) -> bool {
        self.backlog().max(self.tree().pool.copy_bytes()) >= *self.intervals.start()
    }

    /// For a commit that has allocated so many `pages`: does its share of vacuum, if that is behind.
    #[inline]
    pub fn help_vacuum(&self, access: Access<'_>, pages: u32) {
        if pages > 0 {
            self.pay_vacuum(access, self.tree().vacuum_owed_for(pages));
        }
    }

    #[cold]
    fn pay_vacuum(&self, access: Access<'_>, mut leaves: u64) {
        while leaves > 0 && !access.client.region.is_in_attempt() {
            let step = leaves.min(LEAVES_PER_STEP);
            leaves = match access.vacuum_step(step) {
                Ok(false) => leaves - step,
                Ok(true) => 0,
                Err(error) => return tracing::debug!(%error, "a commit could not help vacuum"),
            };
        }
    }

    /// Vacuums to the end of a pass. A failure must not keep a checkpoint from making room.
    pub fn vacuum(&self, held: &Guard<'_>, go_on: &dyn Fn() -> bool) {
        if let Err(error) = self.finish_pass(held, go_on) {
            tracing::warn!(%error, "vacuum failed");
        }
    }

    fn finish_pass(&self, held: &Guard<'_>, go_on: &dyn Fn() -> bool) -> Result<()> {
        let access = self.tree().access(held.client());
        self.tree().oldest_snapshot(&self.storage.region);
        let mut least_use = u64::MAX;
        while go_on() {
            match access.vacuum_step(LEAVES_PER_STEP).inspect(|_| least_use = u64::MAX) {
                Ok(true) => break,
                // A long pass must not make the commits wait for a checkpoint.
                Ok(false) if self.backlog() >= self.interval() => {
                    self.checkpoint(held, 2 * self.interval(), go_on)?
                }
                Ok(false) => {}
                Err(error)
                    if error.is_out_of_space()
                        && (self.reserve.give_up_piece(access.client)?
                            || self.give_back_all(held, &mut least_use)?) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Vacuums all that was garbage when this was called: a pass that is under way may have passed some.
    fn vacuum_all(&self, held: &Guard<'_>, go_on: &dyn Fn() -> bool) -> Result<()> {
        self.tree().log.flush(held.client(), self.tree().log.end())?;
        self.finish_pass(held, go_on).and_then(|()| self.finish_pass(held, go_on))
    }

    pub fn checkpoint(&self, held: &Guard<'_>, spare_log_bytes: u64, go_on: &dyn Fn() -> bool) -> Result<()> {
        let (access, return_space) = (self.tree().access(held.client()), self.tree().has_space_to_return());
        self.topping_up_reserve(access, || self.run_checkpoint(held, spare_log_bytes, return_space, go_on))
    }

    fn run_checkpoint(
        &self,
        held: &Guard<'_>,
        spare_log_bytes: u64,
        return_space: bool,
        go_on: &dyn Fn() -> bool,
    ) -> Result<()> {
        let access = self.tree().access(held.client());
        retention::forget_the_dead(&self.storage, access);
        let keep_from = &|redo| retention::keep_from(access, redo, u64::MAX);
        access.checkpoint(CheckpointOptions { keep_from, spare_log_bytes, return_space }, go_on)
    }

    /// Gives back the spare log and the copies of pages, which only a busy database needs.
    pub fn shed_spares(&self, access: Access<'_>) -> Result<()> {
        self.topping_up_reserve(access, || {
            self.tree().log.space().shed_spares(access.client)?;
            access.pages().space().shed_copies()
        })
    }

    /// Runs a job that may free space. A reserve that is short gets that, before a neighbour takes it, and one that
    /// is whole grows with the data.
    fn topping_up_reserve(&self, access: Access<'_>, job: impl FnOnce() -> Result<()>) -> Result<()> {
        // A process that has dropped its privileges may be unable to measure, and then does without.
        let use_before = (!self.reserve.is_whole()).then(|| self.disk_use().unwrap_or(0));
        job()?;
        if use_before.is_none_or(|before| self.disk_use().is_ok_and(|now| now < before)) {
            // If there is no room, it is as good as it was.
            let _ = self.fill_reserve(access);
        }
        Ok(())
    }

    pub fn fill_reserve(&self, access: Access<'_>) -> Result<()> {
        access.client.region.may_block()?;
        self.reserve.fill(access.client, self.tree().pool.file().data().disk_use()?)
    }

    /// For a full disk: vacuums, and gives back all space that is not needed. True if the files have become
    /// smaller than `least_use`, which is lowered. Another client may have made them so.
    #[cold]
    pub fn shrink(&self, access: Access<'_>, least_use: &mut u64) -> Result<bool> {
        let earlier_use = *least_use;
        *least_use = self.disk_use()?.min(earlier_use);
        let held = self.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        if self.tree().needs_vacuum() || self.tree().has_parked_garbage() {
            let _ = self.vacuum_all(&held, &|| true);
        }
        self.give_back_all(&held, least_use).map(|_| *least_use < earlier_use)
    }

    /// Gives back all space that is not needed. True if that takes the files below `least_use`, which is lowered.
    fn give_back_all(&self, held: &Guard<'_>, least_use: &mut u64) -> Result<bool> {
        let (access, before) = (self.tree().access(held.client()), self.disk_use()?.min(*least_use));
        // Not only pages that were freed: a claim that failed may have taken some of its space.
        let PageCounts { spanned, free } = access.page_counts()?;
        let has_free_pages =
            self.tree().pool.file().data().disk_use()? > (spanned - free) * BLOCK as u64 + WORTH_DROPPING;
        if self.backlog() >= WORTH_DROPPING || has_free_pages {
            self.run_checkpoint(held, 0, true, &|| true)?;
        }
        self.tree().log.space().shed_spares(access.client)?;
        access.trim_double()?;
        self.tree().log.space().punch_dropped(access.client)?;
        *least_use = self.disk_use()?.min(before);
        let has_shrunk = *least_use < before;
        if has_shrunk {
            // Before a neighbour takes it.
            let _ = self.fill_reserve(access);
        }
        Ok(has_shrunk)
    }

    /// For a commit that has found no room even after `shrink`. True if the files have become smaller.
    #[cold]
    pub fn give_up_history(&self, access: Access<'_>) -> Result<bool> {
        if !self.tree().has_history() {
            return Ok(false);
        }
        let before = self.disk_use()?;
        retention::give_up_for_space(access)?;
        Ok(self.disk_use()? < before)
    }

    fn disk_use(&self) -> Result<u64> {
        Ok(self.tree().pool.file().disk_use()? + self.tree().log.space().disk_use()?)
    }

    /// On the last close.
    pub fn finish(&self, access: Access<'_>) -> Result<()> {
        let held = self.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        retention::forget_the_dead(&self.storage, access);
        if let Err(error) = self.vacuum_all(&held, &|| true) {
            tracing::warn!(%error, "vacuum failed");
        }
        let has_work = self.backlog() > 0 || self.tree().has_space_to_return();
        if has_work {
            return self.checkpoint(&held, 0, &|| true);
        }
        if self.tree().log.has_begun_epoch() { access.pages().space().shed_copies() } else { Ok(()) }
    }

    /// Vacuums, takes a checkpoint and gives all free space back, now.
    pub fn reclaim(&self) -> Result<()> {
        let (access, region) = (self.storage.access()?, &self.storage.region);
        let held = self.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        let go_on = || !region.is_interrupted();
        self.vacuum_all(&held, &go_on)?;
        self.topping_up_reserve(access, || self.run_checkpoint(&held, 0, true, &go_on))?;
        if go_on() { Ok(()) } else { Err(Error::Interrupted) }
    }

    pub fn vacuum_now(&self) -> Result<()> {
        let held = self.latch.acquire(self.storage.access()?.client, Mode::Exclusive, UPKEEP)?;
        self.vacuum_all(&held, &|| true)
    }

    #[cfg(feature = "internal-testing")]
    pub fn checkpoint_now(&self) -> Result<()> {
        let held = self.latch.acquire(self.storage.access()?.client, Mode::Exclusive, UPKEEP)?;
        self.run_checkpoint(&held, self.interval(), false, &|| true)
    }
}
