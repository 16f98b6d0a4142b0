//! Getting `Relaxed` commits to the disk in time.
//!
//! Rules:
//! 1. The commit that dirties a clean log arms its own process's timer.
//! 2. A commit that finds an unsynced one older than `OVERDUE` waits for the sync, and leads it if
//!    need be. So a dead process's timer, or a slow disk, slows commits down rather than lose more.
//! 3. Others rely on an armed timer, so a process that closes or exits does its timer's work first.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, Weak};
use std::time::Duration;

use super::engine::Engine;
use crate::Result;
use crate::os::fork;
use crate::os::kill_point;
use crate::os::sync::{AtomicU64, MILLISECOND, coarse_now};
use crate::shm::{Client, shared_struct};

const TIMER: Duration = Duration::from_millis(40);
const OVERDUE: u64 = 100 * MILLISECOND;

shared_struct! {
    /// Times, or zero for none. Every access is `SeqCst`, and so ordered against the reservations.
    /// The load in `sync_later` pairs with the store in `sync_relaxed`: either a commit sees zero
    /// and arms a timer, or that sync sees its record.
    pub struct Unsynced {
        /// Of the oldest `Relaxed` commit that no sync has been asked for.
        waiting_since: AtomicU64,
        /// Of the oldest that a sync under way covers.
        syncing_since: AtomicU64,
    }
}

impl Engine {
    /// Sees to it that the `Relaxed` commit just logged is synced in time.
    #[inline]
    pub fn sync_later(&self, client: Client<'_>) -> Result<()> {
        let (unsynced, time) = (&self.state.unsynced, coarse_now());
        let waiting = unsynced.waiting_since.load(SeqCst);
        let is_overdue = |since: u64| since != 0 && time.abs_diff(since) > OVERDUE;
        if waiting != 0 && !is_overdue(waiting) && !is_overdue(unsynced.syncing_since.load(SeqCst)) {
            return Ok(());
        }
        if !self.options.tuning.threads {
            return Ok(());
        }
        let is_timed = waiting != 0
            || unsynced.waiting_since.compare_exchange(0, time, SeqCst, SeqCst).is_err()
            || self.arm_timer();
        if is_timed && !is_overdue(waiting) && !is_overdue(unsynced.syncing_since.load(SeqCst)) {
            return Ok(());
        }
        self.sync_relaxed(client).map_err(crate::Error::outcome_unknown)
    }

    fn arm_timer(&self) -> bool {
        // Relaxed: the list's mutex orders the rest.
        if !self.syncs_at_exit.load(Relaxed) && sync_at_exit(self.this.clone()) {
            self.syncs_at_exit.store(true, Relaxed);
        }
        self.flusher.request(self, Self::run_flusher, TIMER)
    }

    /// Syncs all that is logged. Later commits arm their own timers.
    pub fn sync_relaxed(&self, client: Client<'_>) -> Result<()> {
        let Unsynced { waiting_since, syncing_since } = &*self.state.unsynced;
        // The age moves from one word to the other before it leaves the first.
        let _ = syncing_since.compare_exchange(0, waiting_since.load(SeqCst), SeqCst, SeqCst);
        waiting_since.store(0, SeqCst);
        kill_point!("relaxed.syncing");
        let covered = syncing_since.load(SeqCst);
        self.tree.wal.flush(client, self.tree.wal.end())?;
        let _ = syncing_since.compare_exchange(covered, 0, SeqCst, SeqCst);
        Ok(())
    }

    pub fn run_flusher(&self, runs: u32) -> Option<Duration> {
        let flushed = self.with_spare_access(|access| {
            self.sync_relaxed(access.client)?;
            // If this fails, the commit that needs the space will say so.
            let _ = self.tree.wal.prepare_ahead(access.client);
            access.pages().grow_ahead();
            Ok(())
        });
        flushed
            .inspect_err(|error| tracing::warn!(%error, "syncing the log failed"))
            .err()
            .map(|_| TIMER * (1 << runs.min(10)))
    }
}

static OPEN_AT_EXIT: Mutex<Vec<Weak<Engine>>> = Mutex::new(Vec::new());

/// A process that exits without closing takes its timer with it, so it syncs on the way out.
/// False if this must be asked for again.
fn sync_at_exit(engine: Weak<Engine>) -> bool {
    extern "C" fn sync_all() {
        let Ok(engines) = OPEN_AT_EXIT.try_lock() else { return };
        for engine in engines.iter().filter_map(Weak::upgrade).filter(|engine| engine.region.is_attached()) {
            let _ = engine.with_spare_access(|access| engine.sync_relaxed(access.client));
        }
    }
    // Never a blocking lock: a forked child may have inherited it held.
    let Ok(mut engines) = OPEN_AT_EXIT.try_lock() else { return false };
    if engines.capacity() == 0 {
        fork::at_exit(sync_all);
    }
    engines.retain(|engine| engine.strong_count() > 0);
    engines.push(engine);
    true
}
