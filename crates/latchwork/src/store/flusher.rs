//! The thread that gets `Relaxed` commits to the disk in time, and claims space for the next ones meanwhile.
//!
//! Rules:
//! 1. The commit that dirties a clean log arms its own process's timer, and alerts the supervisor,
//!    which stands in for a timer that is late. No commit relies on a timer before that alert.
//! 2. A commit that finds an unsynced one older than `OVERDUE` waits for the sync, and leads it if
//!    need be. So a slow disk slows commits down rather than lose more.
//! 3. There may be no supervisor left, so a process that closes or exits syncs first.
//!
//! It touches its own words, syncs the log, and keeps space ahead of the log and the pool.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::scopes;
use super::storage::Storage;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::os::sync::{AtomicU64, MILLISECOND, SECOND, coarse_shared_now};
use crate::os::worker::{Job, Worker};
use crate::shm::{CacheLine, Client, Mapped, shared_struct};
use crate::{Error, Result};

const TIMER: Duration = Duration::from_millis(40);
const LATE: u64 = 70 * MILLISECOND;
/// `LATE`, and a tick of the coarse clock.
pub const SURELY_LATE: Duration = Duration::from_millis(80);
const OVERDUE: u64 = 100 * MILLISECOND;

/// The lowest bit of a time: the supervisor has been alerted since.
const ALERTED: u64 = 1;

shared_struct! {
    /// Times, or zero for none. Every access is `SeqCst`, and so ordered against the reservations.
    /// The load in `sync_later` pairs with the store in `sync_now`: either a commit sees zero and
    /// arms a timer, or that sync sees its record.
    pub struct Unsynced {
        /// Of the oldest `Relaxed` commit that no sync has been asked for.
        waiting_since: AtomicU64,
        /// Of the oldest that a sync under way covers.
        syncing_since: AtomicU64,
    }
}

/// What the supervisor saw of the log when it last looked.
#[derive(Default)]
pub struct LastLook {
    end: Lsn,
    /// How many looks in a row have found a record that the one before had seen still unsynced.
    stalls: u32,
}

pub struct Flusher {
    storage: Arc<Storage>,
    unsynced: Mapped<CacheLine<Unsynced>>,
    has_threads: bool,
    pub worker: Worker,
}

impl Flusher {
    pub fn new(
        storage: &Arc<Storage>,
        unsynced: Mapped<CacheLine<Unsynced>>,
        has_threads: bool,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            storage: Arc::clone(storage),
            unsynced,
            has_threads,
            worker: Worker::new("latchwork-sync", this.clone(), has_threads),
        })
    }

    /// Sees to it that the `Relaxed` commit just logged is synced in time.
    #[inline]
    pub fn sync_later(&self, client: Client<'_>) -> Result<()> {
        let (time, waiting) = (coarse_shared_now(), self.unsynced.waiting_since.load(SeqCst));
        let is_timed = waiting & ALERTED != 0 || !self.has_threads || self.arm_timer(waiting, time);
        if is_timed && self.age(waiting, time) <= OVERDUE {
            return Ok(());
        }
        if client.region.is_in_attempt() {
            self.worker.request(Duration::ZERO);
            scopes::put_off(client.region, self.storage.tree.log.end(), None);
            return Ok(());
        }
        self.sync_now(client).map_err(Error::outcome_unknown)
    }

    /// How long the oldest unsynced commit has waited. A step of the clock makes it seem older.
    #[inline]
    fn age(&self, waiting_since: u64, time: u64) -> u64 {
        let age = |since: u64| if since == 0 { 0 } else { time.abs_diff(since) };
        age(waiting_since).max(age(self.unsynced.syncing_since.load(SeqCst)))
    }

    /// False if this process has no thread for a timer.
    #[cold]
    fn arm_timer(&self, waiting: u64, time: u64) -> bool {
        let waiting_since = &self.unsynced.waiting_since;
        let since = if waiting == 0 { time & !ALERTED } else { waiting };
        // If this fails, another commit has just set it, or a sync that covers ours has begun.
        let _ = waiting_since.compare_exchange(waiting, since, SeqCst, SeqCst);
        kill_point!("relaxed.arming");
        let has_timer = self.worker.request(TIMER);
        self.storage.alert_supervisor();
        let _ = waiting_since.compare_exchange(since, since | ALERTED, SeqCst, SeqCst);
        has_timer
    }

    /// Syncs all that is logged. Later commits arm their own timers.
    pub fn sync_now(&self, client: Client<'_>) -> Result<()> {
        let Unsynced { waiting_since, syncing_since } = &**self.unsynced;
        // The age moves from one word to the other before it leaves the first.
        let _ = syncing_since.compare_exchange(0, waiting_since.load(SeqCst), SeqCst, SeqCst);
        let waited = waiting_since.swap(0, SeqCst);
        // A commit may have set it just now.
        let _ = syncing_since.compare_exchange(0, waited, SeqCst, SeqCst);
        kill_point!("relaxed.syncing");
        let (covered, log) = (syncing_since.load(SeqCst), &self.storage.tree.log);
        log.flush(client, log.end())?;
        let _ = syncing_since.compare_exchange(covered, 0, SeqCst, SeqCst);
        Ok(())
    }

    /// Whether any record, of any process, has yet to be synced; or a timer is armed, on which later commits would rely.
    pub fn has_work(&self) -> bool {
        let log = &self.storage.tree.log;
        log.end() > log.durable() || self.unsynced.waiting_since.load(SeqCst) != 0
    }

    /// For a deputy, who saw the log end at `end` a while ago.
    pub fn sync_if_late(&self, end: Lsn) {
        let age = self.age(self.unsynced.waiting_since.load(SeqCst), coarse_shared_now());
        if age >= LATE || end > self.storage.tree.log.durable() {
            self.worker.request(Duration::ZERO);
        }
    }

    /// For the supervisor: syncs if a timer is late, and returns when to look again.
    pub fn supervise(&self, last: &mut LastLook) -> Option<Duration> {
        const SOONEST: u64 = 10 * MILLISECOND;
        let log = &self.storage.tree.log;
        // In the order in which `sync_now` moves a time, and before the end is read.
        let is_timed =
            self.unsynced.waiting_since.load(SeqCst) != 0 || self.unsynced.syncing_since.load(SeqCst) != 0;
        let stalls = if last.end > log.durable() { last.stalls.saturating_add(1) } else { 0 };
        *last = LastLook { end: log.end(), stalls };
        if !is_timed {
            // The two words hold one sync's age. A second, queued behind it, shows only in the log.
            if stalls > 0 {
                self.worker.request(Duration::ZERO);
            }
            return (last.end > log.durable()).then_some(TIMER * (1 << stalls.min(8)));
        }
        let age = self.age(self.unsynced.waiting_since.load(SeqCst), coarse_shared_now());
        if age >= LATE {
            self.worker.request(Duration::ZERO);
        }
        // While the disk fails, ever more seldom.
        Some(Duration::from_nanos(age.abs_diff(LATE).clamp(SOONEST, 10 * SECOND)))
    }
}

impl Job for Flusher {
    fn run(&self, runs: u32) -> Option<Duration> {
        let flushed = self.storage.with_spare_access(|access| {
            self.sync_now(access.client)?;
            // If this fails, the commit that needs the space will say so.
            let _ = access.tree.log.space().prepare_ahead(access.client);
            access.pages().grow_ahead();
            Ok(())
        });
        let error = flushed.err()?;
        tracing::warn!(%error, "syncing the log failed");
        Some(TIMER * (1 << runs.min(10)))
    }
}
