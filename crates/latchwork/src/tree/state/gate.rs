//! The gate, which a large commit closes to every other change.
//!
//! Rules:
//! 1. A mini-transaction reads the gate's word before it begins, and again once its record has a
//!    position. If the word has moved, the record becomes padding. So passing an open gate writes nothing.
//! 2. The boundary is any end of the log read after the gate began to close. Every mini-transaction
//!    that got through ends at or before it.
//! 3. While the gate is closed, snapshots and the redo point stay at the boundary, and the large
//!    commit's versions are stamped one past it. Ordinary stamps are multiples of eight.
//! 4. Only the holder of the gate's latch closes or opens it. Whoever gets the latch and finds the
//!    gate closed has a dead owner's commit to settle.
//!
//! It touches its own words, and reads the log's end. `commit` closes it, and waits for it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::latch::RawLatch;
use crate::log::{Lsn, SharedLog};
use crate::os::sync::AtomicU64;
use crate::os::{self, kill_point};
use crate::shm::{CacheLine, Client, shared_struct};
use crate::tree::redo::record::{RedoKind, STAMP_ALIGNMENT, is_large_commit_stamp};

// The word's low bits. Above them is the count of transitions or, when closed, the boundary.
const OPEN: u64 = 0;
const CLOSING: u64 = 1;
const CLOSED: u64 = 2;
const PHASE_BITS: u32 = 3;
const PHASE: u64 = (1 << PHASE_BITS) - 1;
const _: () = assert!(PHASE < STAMP_ALIGNMENT, "a boundary leaves the phase's bits clear");

shared_struct! {
    pub struct Gate {
        /// Every access is `SeqCst`, and so is ordered against the log's reservations.
        word: CacheLine<AtomicU64>,
        pub latch: RawLatch,
        /// How often it has opened or begun to close. Relaxed: the latch orders it.
        transitions: AtomicU64,
        /// One more than the boundary of the last large commit to have announced itself. `SeqCst`.
        pub announced: AtomicU64,
        /// The stamp of the last one whose end was logged, but failed to be synced. `SeqCst`.
        pub in_doubt: AtomicU64,
    }
}

impl Gate {
    /// Starts the gate in a new region. `unfinished` is the stamp of a large commit to undo.
    pub fn start(&self, unfinished: Option<Lsn>) {
        // Random, so that a pass from an earlier region is never taken for one of this. The top byte
        // is clear, so that the count never outgrows the word.
        // Relaxed: nobody else is attached until the open lock is released.
        self.transitions.store(os::random() >> u8::BITS, Relaxed);
        match unfinished {
            Some(stamp) => self.word.store(stamp.0 & !PHASE | CLOSED, SeqCst),
            None => self.enter_phase(OPEN),
        }
    }

    pub fn is_open(&self) -> bool {
        self.word.load(SeqCst) & PHASE == OPEN
    }

    pub fn begin_closing(&self, holder: Client<'_>) {
        assert!(self.latch.is_held_by(holder), "the gate is closed without its latch");
        assert!(self.is_open(), "the gate is closed twice");
        self.enter_phase(CLOSING);
    }

    pub fn open(&self, holder: Client<'_>) {
        assert!(self.latch.is_held_by(holder), "the gate is opened without its latch");
        assert!(!self.is_open(), "the gate is opened twice");
        self.enter_phase(OPEN);
    }

    fn enter_phase(&self, phase: u64) {
        self.word.store(self.transitions.fetch_add(1, Relaxed) << PHASE_BITS | phase, SeqCst);
    }

    /// Whether `stamp` is that of a large commit that is not yet visible.
    #[inline]
    pub fn hides(&self, stamp: Lsn) -> bool {
        is_large_commit_stamp(stamp) && self.word.load(SeqCst) == (stamp.0 - 1) | CLOSED
    }

    /// Whether a large commit is hidden though it will count. Its owner was told "outcome unknown",
    /// so a reader must settle it rather than report it absent.
    #[inline]
    pub fn has_commit_in_doubt(&self) -> bool {
        // Pairs with the store in `LargeCommit::finish`.
        self.hides(Lsn(self.in_doubt.load(SeqCst)))
    }

    /// The latest position at which every commit is whole. It never moves back.
    #[inline]
    pub fn visible_end(&self, log: &SharedLog) -> Lsn {
        loop {
            let seen = self.word.load(SeqCst);
            let end = log.end();
            kill_point!("gate.end_read");
            match seen & PHASE {
                // An end read during a large commit lies inside it, and redo cannot begin there.
                OPEN if self.word.load(SeqCst) == seen => return end,
                OPEN => {}
                // Anyone may fix the boundary, so that no reader waits for the closer.
                CLOSING => drop(self.word.compare_exchange(seen, end.0 | CLOSED, SeqCst, SeqCst)),
                _ => return Lsn(seen & !PHASE),
            }
        }
    }

    /// `None` while the gate is closed. A pass is good until the gate next closes.
    #[inline]
    pub fn try_pass(&self) -> Option<GatePass<'_>> {
        let word = self.word.load(SeqCst);
        (word & PHASE == OPEN).then_some(GatePass { gate: self, right: Right::WhileOpen { word } })
    }

    /// The pass of whoever holds the gate closed for the large commit with this stamp.
    pub fn owners_pass(&self, stamp: Lsn) -> GatePass<'_> {
        GatePass { gate: self, right: Right::Owner { stamp } }
    }
}

/// The right to change the tree.
#[derive(Clone, Copy)]
pub struct GatePass<'a> {
    gate: &'a Gate,
    right: Right,
}

#[derive(Clone, Copy)]
enum Right {
    /// The gate's word, as it was.
    WhileOpen { word: u64 },
    /// We closed the gate, and this is our stamp.
    Owner { stamp: Lsn },
}

impl GatePass<'_> {
    #[inline]
    pub fn is_valid(self) -> bool {
        match self.right {
            Right::WhileOpen { word } => self.gate.word.load(SeqCst) == word,
            Right::Owner { .. } => true,
        }
    }

    /// A number that stays the same for as long as the gate stays open. `None` for its owner.
    #[inline]
    pub fn open_period(self) -> Option<u64> {
        match self.right {
            Right::WhileOpen { word } => Some(word),
            Right::Owner { .. } => None,
        }
    }

    /// The kind of the records that its holder logs.
    #[inline]
    pub fn redo_kind(self) -> RedoKind {
        match self.right {
            Right::WhileOpen { .. } => RedoKind::Standalone,
            Right::Owner { stamp } => {
                assert!(self.gate.hides(stamp), "a large commit writes after its gate has opened");
                RedoKind::LargeCommitPart(stamp)
            }
        }
    }

    /// Whether `stamp` is that of a large commit that is not yet visible.
    pub fn hides(self, stamp: Lsn) -> bool {
        self.gate.hides(stamp)
    }
}
