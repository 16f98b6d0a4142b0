//! Upkeep: tidying, checkpoints, and giving space back. There is no daemon.
//!
//! Rules:
//! 1. The commit that finds work due hands it to its own process's thread, which is then the
//!    janitor until the work is done or another takes over.
//! 2. Progress never depends on that thread: when the log has run far ahead, commits do the work.
//! 3. The upkeep latch is held throughout, and nothing is held when it is taken.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::engine::Engine;
use crate::Result;
use crate::latch::{Guard, Mode, RawLatch};
use crate::log::Lsn;
use crate::os::sync::{self, AtomicU64, SECOND};
use crate::pool::BLOCK;
use crate::shm::{Group, Line, Wait, shared_struct};
use crate::tree::{Access, CheckpointOptions};

pub const UPKEEP: Group = Group { index: 8, name: "checkpoint" };

/// Commits wait for a checkpoint once the log is this many intervals long.
const MOST_INTERVALS: u64 = 3;
const FIRST_LOOK: Duration = Duration::from_millis(100);
/// With nothing logged for this long, the janitor puts things away.
const QUIET: u64 = SECOND;

shared_struct! {
    /// What commits read. Relaxed throughout: these only decide when work is done.
    pub struct Schedule {
        /// The commit that passes this position looks at what is due.
        next_look: AtomicU64,
        /// Not zero while commits must wait for a checkpoint.
        overdue: AtomicU64,
        /// Until this time, the janitor can be trusted to come round.
        tended_until: AtomicU64,
        janitor: AtomicU64,
    }
}

shared_struct! {
    pub struct Upkeep {
        schedule: Line<Schedule>,
        latch: RawLatch,
        /// The end of the log as the janitor last saw it, and since when.
        seen_end: AtomicU64,
        seen_since: AtomicU64,
    }
}

impl Engine {
    /// A checkpoint writes up to the whole pool twice, so it should come no oftener than the log
    /// has taken as much.
    fn interval(&self) -> u64 {
        let bounds = &self.options.tuning.checkpoint_interval;
        ((2 * self.tree.cache.frames_used() * BLOCK) as u64).clamp(*bounds.start(), *bounds.end())
    }

    /// How much log a checkpoint would drop.
    fn backlog(&self) -> u64 {
        self.tree.visible_end() - self.tree.cache.redo()
    }

    fn is_overdue(&self) -> bool {
        self.backlog() >= self.interval() * if self.options.tuning.threads { MOST_INTERVALS } else { 1 }
    }

    /// Before a commit: holds it back while the log is too far ahead.
    #[inline]
    pub fn apply_back_pressure(&self, access: Access<'_>) -> Result<()> {
        if self.state.upkeep.schedule.overdue.load(Relaxed) == 0 { Ok(()) } else { self.catch_up(access) }
    }

    #[cold]
    fn catch_up(&self, access: Access<'_>) -> Result<()> {
        let upkeep = &self.state.upkeep;
        while self.is_overdue() {
            if let Some(held) = upkeep.latch.acquire_or_wait(Wait::new(access.client, UPKEEP))?
                && self.is_overdue()
            {
                self.tidy(&held, &|| true);
                access.checkpoint(
                    CheckpointOptions {
                        spare_log_bytes: 2 * self.interval(),
                        return_space: self.tree.has_space_to_return(),
                    },
                    &|| true,
                )?;
            }
        }
        upkeep.schedule.overdue.store(0, Relaxed);
        Ok(())
    }

    /// After a record that ends at `end`: calls for whatever is due.
    #[inline]
    pub fn notice_growth(&self, end: Lsn) {
        let schedule = &self.state.upkeep.schedule;
        if end.0 >= schedule.next_look.load(Relaxed) {
            self.look_around(end);
        }
        if self.tree.needs_vacuum() && sync::coarse_now() > schedule.tended_until.load(Relaxed) {
            self.take_over(FIRST_LOOK);
        }
    }

    #[cold]
    fn look_around(&self, end: Lsn) {
        let (schedule, wal) = (&self.state.upkeep.schedule, &self.tree.wal);
        let stride = (wal.ring_size() as u64 / 16).min(self.interval() / 4);
        if schedule.next_look.fetch_max(end.0 + stride, Relaxed) > end.0 {
            return;
        }
        if end - wal.durable() >= wal.ring_size() as u64 / 4 || wal.is_short_of_space() {
            self.flusher.request(self, Self::run_flusher, Duration::ZERO);
        }
        if self.is_overdue() {
            schedule.overdue.store(1, Relaxed);
        } else if self.backlog() >= self.interval() && self.state.upkeep.latch.is_available() {
            self.take_over(Duration::ZERO);
        } else if self.backlog() >= self.idle_backlog()
            && sync::coarse_now() > schedule.tended_until.load(Relaxed)
        {
            self.take_over(FIRST_LOOK);
        }
    }

    /// An idle database keeps no more log than this.
    fn idle_backlog(&self) -> u64 {
        *self.options.tuning.checkpoint_interval.start()
    }

    #[cold]
    fn take_over(&self, delay: Duration) {
        self.state.upkeep.schedule.janitor.store(self.region.id(), Relaxed);
        self.promise(Some(delay));
        self.janitor.request(self, Self::run_janitor, delay);
    }

    fn is_janitor(&self) -> bool {
        self.state.upkeep.schedule.janitor.load(Relaxed) == self.region.id()
    }

    /// Tells commits when the janitor comes next. One that is busy or asleep for long is not relied on.
    fn promise(&self, next: Option<Duration>) {
        let until = next.map_or(0, |delay| sync::coarse_now() + sync::nanos(delay).min(SECOND) + SECOND);
        self.state.upkeep.schedule.tended_until.store(until, Relaxed);
    }

    fn run_janitor(&self, runs: u32) -> Option<Duration> {
        if !self.is_janitor() {
            return None;
        }
        let began = Instant::now();
        let finished = self.with_spare_access(|access| self.tend(access, false)).unwrap_or_else(|error| {
            tracing::warn!(%error, "upkeep failed");
            false
        });
        // What an old snapshot keeps cannot go yet. Come back ever more seldom, and at last give up
        // until the next commit.
        let next = (!finished && runs < 64)
            .then(|| (FIRST_LOOK * (1 << (runs / 4).min(9))).max(4 * began.elapsed()));
        if self.is_janitor() {
            self.promise(next);
        }
        next
    }

    /// One round of upkeep. True if nothing is left to do.
    fn tend(&self, access: Access<'_>, leaving: bool) -> Result<bool> {
        let (upkeep, tree) = (&self.state.upkeep, &self.tree);
        let Some(held) = upkeep.latch.try_acquire(access.client, Mode::Exclusive)? else {
            self.region.patrol(upkeep.latch.writer());
            return Ok(false);
        };
        let go_on = || leaving || !self.janitor.is_stopping();
        let (end, time) = (tree.wal.end().0, sync::coarse_now());
        if upkeep.seen_end.load(Relaxed) != end {
            upkeep.seen_since.store(time, Relaxed);
        }
        let is_quiet = time.abs_diff(upkeep.seen_since.load(Relaxed)) >= QUIET;
        self.tidy(&held, &|| go_on() && !self.is_overdue());
        upkeep.seen_end.store(tree.wal.end().0, Relaxed);

        let has_space = tree.has_space_to_return();
        let has_work = has_space || self.backlog() >= self.idle_backlog();
        if is_quiet && has_work || leaving && has_space {
            access.checkpoint(CheckpointOptions { spare_log_bytes: 0, return_space: has_space }, &go_on)?;
        } else if is_quiet {
            tree.wal.shed_spares(access.client)?;
        } else if self.backlog() >= self.interval() && !leaving {
            access.checkpoint(
                CheckpointOptions { spare_log_bytes: 2 * self.interval(), return_space: has_space },
                &go_on,
            )?;
        }
        Ok(is_quiet && !tree.needs_vacuum() && !tree.has_space_to_return())
    }

    /// A failure here, such as a full disk, must not keep a checkpoint from making room.
    fn tidy(&self, held: &Guard<'_>, go_on: &dyn Fn() -> bool) {
        let access = self.tree.access(held.client());
        self.tree.oldest_snapshot(&self.region);
        // A dead owner's large commit holds back the redo point, and all tidying.
        let tidied = access.settle_abandoned_gate().and_then(|()| access.vacuum(go_on));
        if let Err(error) = tidied {
            tracing::warn!(%error, "tidying failed");
        }
    }

    /// On closing: others may stay attached and idle for ever, so finish what our commits left.
    pub fn hand_over_upkeep(&self) {
        if self.is_janitor() {
            if self.tree.needs_vacuum() || self.tree.has_space_to_return() {
                let _ = self.with_spare_access(|access| self.tend(access, true));
            }
            self.promise(None);
        }
    }

    /// On the last close.
    pub fn final_upkeep(&self, access: Access<'_>) -> Result<()> {
        let held = self.state.upkeep.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        self.tree.wal.flush(access.client, self.tree.wal.end())?;
        self.tidy(&held, &|| true);
        let has_space = self.tree.has_space_to_return();
        if self.backlog() > 0 || has_space {
            access.checkpoint(CheckpointOptions { spare_log_bytes: 0, return_space: has_space }, &|| true)
        } else {
            Ok(())
        }
    }

    /// Tidies, takes a checkpoint and gives all free space back, now.
    pub fn reclaim(&self) -> Result<()> {
        let access = self.access()?;
        let _held = self.state.upkeep.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        self.tree.wal.flush(access.client, self.tree.wal.end())?;
        self.tree.oldest_snapshot(&self.region);
        let go_on = || !self.region.is_interrupted();
        access.reclaim(&go_on)?;
        if go_on() { Ok(()) } else { Err(crate::Error::Interrupted) }
    }

    #[cfg(feature = "internal-testing")]
    pub fn checkpoint_now(&self) -> Result<()> {
        let access = self.access()?;
        let _held = self.state.upkeep.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        access
            .checkpoint(CheckpointOptions { spare_log_bytes: self.interval(), return_space: false }, &|| true)
    }
}
