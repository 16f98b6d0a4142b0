//! Upkeep: when to vacuum, take a checkpoint and give space back, and who does it. There is no daemon.
//!
//! Rules:
//! 1. The commit that finds work due hands it to its own process's thread, which is then in charge
//!    until the work is done or another takes over. If it stops coming round, the supervisor does.
//! 2. Progress never depends on a thread: when the log has run far ahead, or the file grows faster than
//!    vacuum goes, commits do the work. Large ones are held back first, so that small ones need not be.
//!
//! It touches its own words, calls the reclaimer, starts the page cleaner, and asks the flusher for log space.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::cleaner::Cleaner;
use super::flusher::Flusher;
use super::history;
use super::reclaimer::Reclaimer;
use super::storage::Storage;
use crate::Result;
use crate::latch::Mode;
use crate::latch_order::UPKEEP;
use crate::log::Lsn;
use crate::os::sync::{self, AtomicU64, SECOND, coarse_shared_now};
use crate::os::worker::{Job, Worker};
use crate::shm::{CacheLine, Mapped, ReaderSlots, Wait, shared_struct};
use crate::tree::{Access, Tree};

/// Commits wait for a checkpoint once the log is this many intervals long; and large ones, sooner.
const MOST_INTERVALS: u64 = 3;
const MOST_INTERVALS_FOR_LARGE: u64 = 2;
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
        /// The end of the log as the last round saw it, and since when. The upkeep latch orders them.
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
    pub cleaner: Arc<Cleaner>,
    state: Mapped<UpkeepState>,
    pub reclaimer: Reclaimer,
    has_threads: bool,
    /// This process's thread could not start, or its last round failed. Relaxed: it is a hint.
    has_failed: AtomicBool,
    pub worker: Worker,
}

impl Upkeep {
    pub fn new(
        storage: &Arc<Storage>,
        flusher: &Arc<Flusher>,
        cleaner: Arc<Cleaner>,
        state: Mapped<UpkeepState>,
        reclaimer: Reclaimer,
        has_threads: bool,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            storage: Arc::clone(storage),
            flusher: Arc::clone(flusher),
            cleaner,
            state,
            reclaimer,
            has_threads,
            has_failed: AtomicBool::new(false),
            worker: Worker::new("latchwork-upkeep", this.clone(), has_threads),
        })
    }

    #[inline]
    fn tree(&self) -> &Tree {
        &self.storage.tree
    }

    /// Without a thread, nobody takes a checkpoint sooner than a commit does.
    fn is_longer_than(&self, intervals: u64) -> bool {
        self.reclaimer.backlog() >= self.reclaimer.interval() * if self.has_threads { intervals } else { 1 }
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
        access.client.region.may_block()?;
        while self.is_longer_than(intervals) {
            if let Some(held) = self.reclaimer.latch.acquire_or_wait(Wait::new(access.client, UPKEEP))?
                && self.is_longer_than(intervals)
            {
                if !self.has_threads {
                    self.reclaimer.vacuum(&held, &|| true);
                }
                self.reclaimer.checkpoint(&held, 2 * self.reclaimer.interval(), &|| true)?;
            }
        }
        Ok(())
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
        let stride = (log.ring_size() as u64 / 16).min(self.reclaimer.interval() / 4);
        if schedule.next_look.fetch_max(end.0 + stride, Relaxed) > end.0 {
            return;
        }
        if end - log.durable() >= log.ring_size() as u64 / 4 || log.space().is_short() {
            self.flusher.worker.request(Duration::ZERO);
        }
        self.cleaner.start_if_needed();
        if self.tree().has_history() {
            // Or else log that holds nothing for them would leave them behind in their sleep.
            history::wake_feeds(&self.storage);
        }
        if self.is_longer_than(MOST_INTERVALS) {
            schedule.overdue.store(1, Relaxed);
        } else if self.reclaimer.backlog() >= self.reclaimer.interval() && self.reclaimer.latch.is_available()
        {
            self.take_over(Duration::ZERO);
        } else if self.reclaimer.has_excess() && !self.is_promised() {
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
        let Some(held) = self.reclaimer.latch.try_acquire(access.client, Mode::Exclusive, UPKEEP)? else {
            self.storage.region.reaper().check_liveness(self.reclaimer.latch.exclusive_holder());
            return Ok(false);
        };
        let go_on = || is_closing || !self.worker.should_return();
        let time = coarse_shared_now();
        if state.seen_end.load(Relaxed) != tree.log.end().0 {
            state.seen_since.store(time, Relaxed);
        }
        let is_quiet = time.abs_diff(state.seen_since.load(Relaxed)) >= QUIET;
        self.reclaimer.vacuum(&held, &go_on);
        if is_closing {
            // What the first pass found pinned, the second parks.
            self.reclaimer.vacuum(&held, &go_on);
        }
        state.seen_end.store(tree.log.end().0, Relaxed);

        let has_space = tree.has_space_to_return();
        if is_quiet && (has_space || self.reclaimer.has_excess()) || is_closing && has_space {
            self.reclaimer.checkpoint(&held, 0, &go_on)?;
        } else if is_quiet {
            self.reclaimer.shed_spares(access)?;
        } else if self.reclaimer.backlog() >= self.reclaimer.interval() && !is_closing {
            self.reclaimer.checkpoint(&held, 2 * self.reclaimer.interval(), &go_on)?;
        }
        Ok(is_quiet && go_on() && !tree.needs_vacuum() && !tree.has_space_to_return())
    }

    /// For the supervisor: takes over work that nobody has promised, and returns when to look again.
    /// `last` is how things stood when it last did.
    pub fn supervise(&self, last: &mut Option<Circumstances>) -> Option<Duration> {
        let (tree, region) = (self.tree(), &self.storage.region);
        let has_work = self.state.schedule.promised_until.load(Relaxed) != 0
            || tree.needs_vacuum()
            || tree.has_parked_garbage()
            || tree.has_space_to_return()
            || self.reclaimer.has_excess();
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
