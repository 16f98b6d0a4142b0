//! The drop epoch: one word that changes whenever a table is dropped, or a range tombstone comes or goes.
//!
//! Such a commit changes no leaf of the keys that it concerns, so their writers watch this instead. Since every commit
//! confirms it, it also says whether history is on.
//!
//! Rules:
//! 1. It is advanced after the commit has marked its pages as changing, and before that reserves its
//!    position. So whoever reads the epoch and then the tree finds every drop that the epoch counts.
//! 2. A commit that has its position, and finds the epoch as it was, is before every other drop.
//! 3. So each commit that takes its position after history is switched on has seen that.
//!
//! It touches only its own word.

use std::sync::atomic::Ordering::SeqCst;

use crate::os::{self, sync::AtomicU64};
use crate::shm::shared_struct;

/// The word's lowest bit: the tree may hold range tombstones.
const HAS_RANGE_TOMBSTONES: u64 = 1;
/// The next: commits must record themselves in the history.
const HAS_HISTORY: u64 = 2;
const STEP: u64 = 4;

shared_struct! {
    pub struct DropEpoch {
        /// Every access is `SeqCst`, and so is ordered against the log's reservations.
        word: AtomicU64,
    }
}

/// A value of the word. The word is never zero.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Epoch(pub u64);

impl Epoch {
    #[inline]
    pub fn has_range_tombstones(self) -> bool {
        self.0 & HAS_RANGE_TOMBSTONES != 0
    }

    #[inline]
    pub fn has_history(self) -> bool {
        self.0 & HAS_HISTORY != 0
    }
}

impl DropEpoch {
    /// Starts it in a new region, at random, so that no epoch of an earlier region is taken for one of this.
    pub fn start(&self, has_range_tombstones: bool) {
        let count = (os::random() >> u8::BITS) + 1;
        self.word.store(count * STEP + u64::from(has_range_tombstones), SeqCst);
    }

    #[inline]
    pub fn load(&self) -> Epoch {
        Epoch(self.word.load(SeqCst))
    }

    /// Moves on from `from`, and returns the new epoch. `None` if another client has moved on first.
    pub fn advance(&self, from: Epoch, adds_range_tombstone: bool) -> Option<Epoch> {
        let next = (from.0 + STEP) | u64::from(adds_range_tombstone);
        self.word.compare_exchange(from.0, next, SeqCst, SeqCst).ok().map(|_| Epoch(next))
    }

    /// Rule 3. Only one client at a time calls this.
    pub fn switch_history(&self, is_on: bool) {
        let bit = if is_on { HAS_HISTORY } else { 0 };
        let switched = |word: u64| (word & HAS_HISTORY != bit).then_some((word + STEP) ^ HAS_HISTORY);
        let _ = self.word.fetch_update(SeqCst, SeqCst, switched);
    }

    /// For whoever has found no range tombstone in the tree, after reading `epoch`.
    pub fn note_none_left(&self, epoch: Epoch) {
        let next = (epoch.0 + STEP) & !HAS_RANGE_TOMBSTONES;
        let _ = self.word.compare_exchange(epoch.0, next, SeqCst, SeqCst);
    }
}
