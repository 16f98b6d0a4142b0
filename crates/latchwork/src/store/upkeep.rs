//! Upkeep: vacuum, checkpoints, and giving space back. There is no daemon.
//!
//! Rules:
//! 1. The commit that finds work due hands it to its own process's thread, which is then in charge
//!    until the work is done or another takes over. If it stops coming round, the supervisor does.
//! 2. Progress never depends on a thread: when the log has run far ahead, or the file grows faster than
//!    vacuum goes, commits do the work. Large ones are held back first, so that small ones need not be.
//! 3. The upkeep latch is held for a checkpoint, and no page is held when it is taken.
//!
//! It touches its own words, calls the tree's maintenance, and asks the flusher for log space.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::flusher::Flusher;
use super::reserve::Reserve;
use super::storage::Storage;
use super::worker::{Job, Worker};
use crate::latch::{Guard, Mode, RawLatch};
use crate::latch_order::UPKEEP;
use crate::log::Lsn;
use crate::os::sync::{self, AtomicU64, SECOND, coarse_shared_now};
use crate::pool::BLOCK;
use crate::shm::{CacheLine, Mapped, ReaderSlots, Wait, shared_struct};
use crate::tree::{Access, CheckpointOptions, LEAVES_PER_STEP, PageCounts, Tree};
use crate::{Error, Result};

/// Commits wait for a checkpoint once the log is this many intervals long; and large ones, sooner.
const MOST_INTERVALS: u64 = 3;
const MOST_INTERVALS_FOR_LARGE: u64 = 2;
/// On a full disk, fewer bytes of log or of free pages than this are not worth a checkpoint.
const WORTH_DROPPING: u64 = 32 << 10;
const FIRST_ROUND: Duration = Duration::from_millis(100);
/// With nothing logged for this long, things are put away.
const QUIET: u64 = SECOND;
/// A thread that is busy or asleep for longer than this is not relied on.
const LONGEST_PROMISE: u64 = 2 * SECOND;
/// A promise that has run out, with work left.
const BROKEN_PROMISE: u64 = 1;

shared_struct! {
    /// What commits read. Relaxed throughout: these only decide when work is done.
    pub struct Schedule {
        /// The commit that passes this position looks at what is due.
        next_look: AtomicU64,
        /// Not zero while commits must wait for a checkpoint.
        overdue: AtomicU64,
        /// Until this time, the thread in charge can be trusted to come round. Zero once it is done.
        promised_until: AtomicU64,
        /// The attachment whose thread is in charge.
        in_charge: AtomicU64,
    }
}

shared_struct! {
    pub struct UpkeepState {
        schedule: CacheLine<Schedule>,
        latch: RawLatch,
        /// The end of the log as the last round saw it, and since when. The latch orders them.
        seen_end: AtomicU64,
        seen_since: AtomicU64,
    }
}

/// What decides whether another round could do more than the last.
#[derive(PartialEq)]
pub struct Circumstances {
    log_end: Lsn,
    oldest_snapshot: Option<Lsn>,
    reader_slots_in_use: usize,
    has_abandoned_commit: bool,
}

pub struct Upkeep {
    storage: Arc<Storage>,
    flusher: Arc<Flusher>,
    state: Mapped<UpkeepState>,
    pub reserve: Reserve,
    /// The least and the most log between checkpoints.
    intervals: RangeInclusive<u64>,
    has_threads: bool,
    /// This process's thread could not start, or its last round failed. Relaxed: it is a hint.
    has_failed: AtomicBool,
    pub worker: Worker,
}

impl Upkeep {
    pub fn new(
        storage: &Arc<Storage>,
        flusher: &Arc<Flusher>,
        state: Mapped<UpkeepState>,
        reserve: Reserve,
        intervals: RangeInclusive<u64>,
        has_threads: bool,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            storage: Arc::clone(storage),
            flusher: Arc::clone(flusher),
            state,
            reserve,
            intervals,
            has_threads,
            has_failed: AtomicBool::new(false),
            worker: Worker::new("latchwork-upkeep", this.clone(), has_threads),
        })
    }

    #[inline]
    fn tree(&self) -> &Tree {
        &self.storage.tree
    }

    /// A checkpoint writes up to the whole pool twice, so it should come no oftener than the log
    /// has taken as much.
    fn interval(&self) -> u64 {
        ((2 * self.tree().pool.frames_used() * BLOCK) as u64)
            .clamp(*self.intervals.start(), *self.intervals.end())
    }

    /// How much log a checkpoint would drop.
    fn backlog(&self) -> u64 {
        self.tree().log.end() - self.tree().pool.redo()
    }

    /// Whether there is more log than an idle database keeps.
    fn has_log_to_drop(&self) -> bool {
        self.backlog() >= *self.intervals.start()
    }

    /// Without a thread, nobody takes a checkpoint sooner than a commit does.
    fn is_longer_than(&self, intervals: u64) -> bool {
        self.backlog() >= self.interval() * if self.has_threads { intervals } else { 1 }
    }

    /// Before a commit: holds it back while the log is too far ahead.
    #[inline]
    pub fn apply_back_pressure(&self, access: Access<'_>) -> Result<()> {
        if self.state.schedule.overdue.load(Relaxed) != 0 {
            self.catch_up(access, MOST_INTERVALS)?;
            self.state.schedule.overdue.store(0, Relaxed);
        }
        Ok(())
    }

    /// After each page of a large commit: calls for whatever is due, and holds the commit back likewise.
    #[inline]
    pub fn keep_pace(&self, access: Access<'_>) -> Result<()> {
        self.notice_growth(self.tree().log.end());
        if self.is_longer_than(MOST_INTERVALS_FOR_LARGE) {
            self.catch_up(access, MOST_INTERVALS_FOR_LARGE)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn catch_up(&self, access: Access<'_>, intervals: u64) -> Result<()> {
        while self.is_longer_than(intervals) {
            if let Some(held) = self.state.latch.acquire_or_wait(Wait::new(access.client, UPKEEP))?
                && self.is_longer_than(intervals)
            {
                if !self.has_threads {
                    self.vacuum(&held, &|| true);
                }
                self.checkpoint(&held, 2 * self.interval(), &|| true)?;
            }
        }
        Ok(())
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
        while leaves > 0 {
            let step = leaves.min(LEAVES_PER_STEP);
            leaves = match access.vacuum_step(step) {
                Ok(false) => leaves - step,
                Ok(true) => 0,
                Err(error) => return tracing::debug!(%error, "a commit could not help vacuum"),
            };
        }
    }

    /// After a record that ends at `end`: calls for whatever is due.
    #[inline]
    pub fn notice_growth(&self, end: Lsn) {
        if end.0 >= self.state.schedule.next_look.load(Relaxed) {
            self.look_around(end);
        }
        if self.tree().needs_vacuum() && !self.is_promised() {
            self.take_over(FIRST_ROUND);
        }
    }

    #[cold]
    fn look_around(&self, end: Lsn) {
        let (schedule, log) = (&self.state.schedule, &self.tree().log);
        let stride = (log.ring_size() as u64 / 16).min(self.interval() / 4);
        if schedule.next_look.fetch_max(end.0 + stride, Relaxed) > end.0 {
            return;
        }
        if end - log.durable() >= log.ring_size() as u64 / 4 || log.space().is_short() {
            self.flusher.worker.request(Duration::ZERO);
        }
        if self.is_longer_than(MOST_INTERVALS) {
            schedule.overdue.store(1, Relaxed);
        } else if self.backlog() >= self.interval() && self.state.latch.is_available() {
            self.take_over(Duration::ZERO);
        } else if self.has_log_to_drop() && !self.is_promised() {
            self.take_over(FIRST_ROUND);
        }
    }

    #[cold]
    fn take_over(&self, delay: Duration) {
        // First, so that nobody relies on a promise that the supervisor has not heard of.
        self.storage.alert_supervisor();
        self.state.schedule.in_charge.store(self.storage.region.id(), Relaxed);
        self.promise_round_within(delay);
        if !self.worker.request(delay) {
            self.has_failed.store(true, Relaxed);
        }
    }

    /// Whether upkeep has failed in this process since this was last asked. The cause may be its own.
    pub fn take_failure(&self) -> bool {
        self.has_failed.swap(false, Relaxed)
    }

    fn is_in_charge(&self) -> bool {
        self.state.schedule.in_charge.load(Relaxed) == self.storage.region.id()
    }

    #[inline]
    fn is_promised(&self) -> bool {
        sync::is_within(
            coarse_shared_now(),
            self.state.schedule.promised_until.load(Relaxed),
            LONGEST_PROMISE,
        )
    }

    fn promise_round_within(&self, delay: Duration) {
        let until = coarse_shared_now() + (sync::nanos(delay) + SECOND).min(LONGEST_PROMISE);
        self.state.schedule.promised_until.store(until, Relaxed);
    }

    /// One round. True if nothing is left to do.
    fn run_round(&self, access: Access<'_>, is_closing: bool) -> Result<bool> {
        let (state, tree) = (&self.state, self.tree());
        let Some(held) = state.latch.try_acquire(access.client, Mode::Exclusive, UPKEEP)? else {
            self.storage.region.reaper().check_liveness(state.latch.exclusive_holder());
            return Ok(false);
        };
        let go_on = || is_closing || !self.worker.should_return();
        let time = coarse_shared_now();
        if state.seen_end.load(Relaxed) != tree.log.end().0 {
            state.seen_since.store(time, Relaxed);
        }
        let is_quiet = time.abs_diff(state.seen_since.load(Relaxed)) >= QUIET;
        self.vacuum(&held, &go_on);
        if is_closing {
            // What the first pass found pinned, the second parks.
            self.vacuum(&held, &go_on);
        }
        state.seen_end.store(tree.log.end().0, Relaxed);

        let has_space = tree.has_space_to_return();
        if is_quiet && (has_space || self.has_log_to_drop()) || is_closing && has_space {
            self.checkpoint(&held, 0, &go_on)?;
        } else if is_quiet {
            tree.log.space().shed_spares(access.client)?;
        } else if self.backlog() >= self.interval() && !is_closing {
            self.checkpoint(&held, 2 * self.interval(), &go_on)?;
        }
        Ok(is_quiet && go_on() && !tree.needs_vacuum() && !tree.has_space_to_return())
    }

    /// Vacuums to the end of a pass. A failure must not keep a checkpoint from making room.
    fn vacuum(&self, held: &Guard<'_>, go_on: &dyn Fn() -> bool) {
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

    fn checkpoint(&self, held: &Guard<'_>, spare_log_bytes: u64, go_on: &dyn Fn() -> bool) -> Result<()> {
        let options = CheckpointOptions { spare_log_bytes, return_space: self.tree().has_space_to_return() };
        let access = self.tree().access(held.client());
        access.checkpoint(options, go_on)?;
        if self.reserve.is_whole() {
            // It grows with the data. If there is no room for that, it is as good as it was.
            let _ = self.fill_reserve(access);
        }
        Ok(())
    }

    pub fn fill_reserve(&self, access: Access<'_>) -> Result<()> {
        self.reserve.fill(access.client, self.tree().pool.file().data().disk_use()?)
    }

    /// For a full disk: vacuums, and gives back all space that is not needed. True if the files are then
    /// smaller than they were, and than `least_use`, which is lowered.
    #[cold]
    pub fn shrink(&self, access: Access<'_>, least_use: &mut u64) -> Result<bool> {
        *least_use = self.disk_use()?.min(*least_use);
        let held = self.state.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        if self.tree().needs_vacuum() || self.tree().has_parked_garbage() {
            let _ = self.vacuum_all(&held, &|| true);
        }
        self.give_back_all(&held, least_use)
    }

    /// The same, without vacuum.
    fn give_back_all(&self, held: &Guard<'_>, least_use: &mut u64) -> Result<bool> {
        let (access, before) = (self.tree().access(held.client()), self.disk_use()?.min(*least_use));
        // Not only pages that were freed: a claim that failed may have taken some of its space.
        let PageCounts { spanned, free } = access.page_counts()?;
        let has_free_pages =
            self.tree().pool.file().data().disk_use()? > (spanned - free) * BLOCK as u64 + WORTH_DROPPING;
        if self.backlog() >= WORTH_DROPPING || has_free_pages {
            access.checkpoint(CheckpointOptions { spare_log_bytes: 0, return_space: true }, &|| true)?;
        }
        self.tree().log.space().shed_spares(access.client)?;
        access.pages().space().trim_double(|| Ok(access.page_counts()?.spanned))?;
        self.tree().log.space().punch_dropped(access.client)?;
        *least_use = self.disk_use()?.min(before);
        let has_shrunk = *least_use < before;
        if has_shrunk {
            // Before a neighbour takes it.
            let _ = self.fill_reserve(access);
        }
        Ok(has_shrunk)
    }

    fn disk_use(&self) -> Result<u64> {
        Ok(self.tree().pool.file().disk_use()? + self.tree().log.space().disk_use()?)
    }

    /// For the supervisor: takes over work that nobody has promised, and returns when to look again.
    /// `last` is how things stood when it last did.
    pub fn supervise(&self, last: &mut Option<Circumstances>) -> Option<Duration> {
        let (tree, region) = (self.tree(), &self.storage.region);
        let has_work = self.state.schedule.promised_until.load(Relaxed) != 0
            || tree.needs_vacuum()
            || tree.has_parked_garbage()
            || tree.has_space_to_return()
            || self.has_log_to_drop();
        if has_work && !self.is_promised() {
            // Nothing announces the end of a snapshot, nor the death of its holder or of a commit's owner.
            let now = Some(Circumstances {
                log_end: tree.log.end(),
                oldest_snapshot: tree.oldest_snapshot(region).map(|oldest| oldest.position),
                reader_slots_in_use: ReaderSlots(region).published().count(),
                has_abandoned_commit: tree.has_abandoned_commit(region),
            });
            if *last != now || !self.is_in_charge() {
                *last = now;
                self.take_over(FIRST_ROUND);
            }
        }
        has_work.then_some(Duration::from_secs(1))
    }

    /// On closing: those who stay may only read, so finish what our commits left.
    pub fn hand_over(&self) {
        if !self.is_in_charge() {
            return;
        }
        if self.tree().needs_vacuum() || self.tree().has_space_to_return() {
            // If this fails, the work is left to the supervisor or the last to close.
            let _ = self.storage.with_spare_access(|access| self.run_round(access, true));
        }
        let break_promise = |until| (until != 0).then_some(BROKEN_PROMISE);
        let _ = self.state.schedule.promised_until.fetch_update(Relaxed, Relaxed, break_promise);
    }

    /// On the last close.
    pub fn finish(&self, access: Access<'_>) -> Result<()> {
        let held = self.state.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        self.tree().log.flush(access.client, self.tree().log.end())?;
        if let Err(error) = self.vacuum_all(&held, &|| true) {
            tracing::warn!(%error, "vacuum failed");
        }
        let has_work = self.backlog() > 0 || self.tree().has_space_to_return();
        if has_work { self.checkpoint(&held, 0, &|| true) } else { Ok(()) }
    }

    /// Vacuums, takes a checkpoint and gives all free space back, now.
    pub fn reclaim(&self) -> Result<()> {
        let (access, region) = (self.storage.access()?, &self.storage.region);
        let held = self.state.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        let go_on = || !region.is_interrupted();
        self.vacuum_all(&held, &go_on)?;
        access.checkpoint(CheckpointOptions { spare_log_bytes: 0, return_space: true }, &go_on)?;
        if go_on() { Ok(()) } else { Err(Error::Interrupted) }
    }

    #[cfg(feature = "internal-testing")]
    pub fn checkpoint_now(&self) -> Result<()> {
        let access = self.storage.access()?;
        let _held = self.state.latch.acquire(access.client, Mode::Exclusive, UPKEEP)?;
        access
            .checkpoint(CheckpointOptions { spare_log_bytes: self.interval(), return_space: false }, &|| true)
    }
}

impl Job for Upkeep {
    fn run(&self, runs: u32) -> Option<Duration> {
        const MOST_ROUNDS: u32 = 64;
        if !self.is_in_charge() {
            return None;
        }
        let began = Instant::now();
        let is_done =
            self.storage.with_spare_access(|access| self.run_round(access, false)).unwrap_or_else(|error| {
                tracing::warn!(%error, "upkeep failed");
                self.has_failed.store(true, Relaxed);
                false
            });
        // What an old snapshot keeps cannot go yet. Come back ever more seldom, and at last leave it
        // to the next commit, or to the supervisor when it sees the snapshot end.
        let next = (!is_done && runs < MOST_ROUNDS)
            .then(|| (FIRST_ROUND * (1 << (runs / 4).min(9))).max(4 * began.elapsed()));
        match next {
            _ if !self.is_in_charge() => {}
            Some(delay) => self.promise_round_within(delay),
            None => self.state.schedule.promised_until.store(0, Relaxed),
        }
        next
    }
}
