//! The page cleaner: a thread that writes dirty pages just before the clock sweep wants their frames, so that a
//! client with a miss only reads.
//!
//! Rules:
//! 1. No client waits for it to come round. A sweep that finds a frame still dirty writes that itself.
//! 2. One process at a time is in charge, and only while it commits. So stopping an idle process holds nobody up.
//!
//! It touches its own words, and writes pages as any client does.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::storage::Storage;
use crate::os::sync::{self, AtomicU64, SECOND, coarse_shared_now};
use crate::os::worker::{Job, Worker};
use crate::shm::{CacheLine, Mapped, shared_struct};

/// The pause between rounds is halved after one that wrote this many pages, and is otherwise doubled.
const PAGES_PER_ROUND: usize = 32;
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
/// Pages that come more slowly than this are not worth a thread.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// A process stays in charge for this long after one of its commits has called for the cleaner.
const TERM: u64 = SECOND / 2;

shared_struct! {
    /// Relaxed throughout: two cleaners at once would only get in each other's way.
    pub struct CleanerState {
        /// The attachment whose thread is in charge, and until when.
        in_charge: AtomicU64,
        until: AtomicU64,
        /// Where on the clock the last round ended, and the pause after it in nanoseconds.
        left_off: AtomicU64,
        pause: AtomicU64,
    }
}

pub struct Cleaner {
    storage: Arc<Storage>,
    state: Mapped<CacheLine<CleanerState>>,
    pub worker: Worker,
}

impl Cleaner {
    pub fn new(
        storage: &Arc<Storage>,
        state: Mapped<CacheLine<CleanerState>>,
        has_threads: bool,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            storage: Arc::clone(storage),
            state,
            worker: Worker::new("latchwork-clean", this.clone(), has_threads),
        })
    }

    /// Puts or keeps this process's thread in charge, if dirty pages are being evicted and no other is.
    pub fn start_if_needed(&self) {
        let (state, ours) = (&self.state, self.storage.region.id());
        if !self.storage.tree.pool.evicts_dirty_pages() {
            return;
        }
        match self.in_charge() {
            None => state.pause.store(sync::nanos(SHORTEST_PAUSE), Relaxed),
            Some(attachment) if attachment == ours => {}
            Some(_) => return,
        }
        state.in_charge.store(ours, Relaxed);
        state.until.store(coarse_shared_now() + TERM, Relaxed);
        if !self.worker.request(self.pause()) {
            state.until.store(0, Relaxed);
        }
    }

    fn in_charge(&self) -> Option<u64> {
        let is_in_term = sync::is_within(coarse_shared_now(), self.state.until.load(Relaxed), TERM);
        is_in_term.then(|| self.state.in_charge.load(Relaxed))
    }

    fn pause(&self) -> Duration {
        Duration::from_nanos(self.state.pause.load(Relaxed)).min(LONGEST_PAUSE)
    }

    /// Returns the pause before the next, if there is to be one.
    fn run_round(&self) -> Option<Duration> {
        let mut left_off = self.state.left_off.load(Relaxed);
        // If this fails, the client that needs the frame will say so.
        let written =
            self.storage.with_spare_access(|access| access.pages().clean_ahead(&mut left_off)).ok()?;
        self.state.left_off.store(left_off, Relaxed);
        let pause = if written >= PAGES_PER_ROUND { self.pause() / 2 } else { self.pause() * 2 };
        Some(pause.max(SHORTEST_PAUSE)).filter(|&pause| pause <= LONGEST_PAUSE)
    }
}

impl Job for Cleaner {
    fn run(&self, _runs: u32) -> Option<Duration> {
        self.in_charge().filter(|&attachment| attachment == self.storage.region.id())?;
        let next = self.run_round();
        match next {
            Some(pause) => self.state.pause.store(sync::nanos(pause), Relaxed),
            None => self.state.until.store(0, Relaxed),
        }
        next
    }
}
