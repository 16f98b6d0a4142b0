//! The gate, which a large commit closes to every other change.
//!
//! Rules:
//! 1. A step reads the gate's word before it begins, and again once its record has a position. If
//!    the word has moved, the record becomes padding. So passing an open gate writes nothing.
//! 2. The boundary is any end of the log read after the gate began to close. Every step that got
//!    through ends at or before it.
//! 3. While the gate is closed, snapshots and the redo point stay at the boundary, and the large
//!    commit's versions are stamped one past it. Ordinary stamps are multiples of eight.
//! 4. Only the holder of the gate's latch closes or opens it. Whoever gets the latch and finds the
//!    gate closed has a dead owner's commit to settle.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::ops::Part;
use super::{Access, Tree};
use crate::Result;
use crate::latch::{Guard, Mode, RawLatch};
use crate::log::Lsn;
use crate::os::kill_point;
use crate::os::sync::AtomicU64;
use crate::shm::{Group, Line, shared_struct};

pub const GATE: Group = Group { index: 6, name: "large commit" };

// The word's low bits. Above them is the count of turns or, when closed, the boundary.
const OPEN: u64 = 0;
const CLOSING: u64 = 1;
const CLOSED: u64 = 2;
const PHASE: u64 = 7;

shared_struct! {
    pub struct Gate {
        /// Every access is `SeqCst`, and so is ordered against the log's reservations.
        word: Line<AtomicU64>,
        pub latch: RawLatch,
        /// Relaxed: the latch orders it.
        pub turns: AtomicU64,
        /// One more than the boundary of the last large commit to have announced itself. `SeqCst`.
        pub announced: AtomicU64,
        /// The stamp of the last one whose end was logged, but failed to be synced. `SeqCst`.
        pub in_doubt: AtomicU64,
    }
}

impl Gate {
    pub fn start(&self, unfinished: Option<Lsn>) {
        match unfinished {
            Some(stamp) => self.word.store(stamp.0 & !PHASE | CLOSED, SeqCst),
            None => self.open(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.word.load(SeqCst) & PHASE == OPEN
    }

    pub fn begin_closing(&self) {
        self.turn(CLOSING);
    }

    pub fn open(&self) {
        self.turn(OPEN);
    }

    fn turn(&self, phase: u64) {
        self.word.store(self.turns.fetch_add(1, Relaxed) << 3 | phase, SeqCst);
    }

    /// Whether `stamp` is that of a large commit that is not yet visible.
    #[inline]
    pub fn hides(&self, stamp: Lsn) -> bool {
        stamp.0 & 1 == 1 && self.word.load(SeqCst) == (stamp.0 - 1) | CLOSED
    }
}

impl Tree {
    /// Whether a large commit is hidden though it will count. Its owner was told "outcome unknown",
    /// so a reader must settle it rather than report it absent.
    #[inline]
    pub fn has_commit_in_doubt(&self) -> bool {
        self.state.gate.hides(Lsn(self.state.gate.in_doubt.load(SeqCst)))
    }

    /// The latest position at which every commit is whole. It never moves back.
    #[inline]
    pub fn visible_end(&self) -> Lsn {
        let word = &self.state.gate.word;
        loop {
            let seen = word.load(SeqCst);
            let end = self.wal.end();
            kill_point!("gate.end_read");
            match seen & PHASE {
                // An end read during a large commit lies inside it, and redo cannot begin there.
                OPEN if word.load(SeqCst) == seen => return end,
                OPEN => {}
                // Anyone may fix the boundary, so that no reader waits for the closer.
                CLOSING => drop(word.compare_exchange(seen, end.0 | CLOSED, SeqCst, SeqCst)),
                _ => return Lsn(seen & !PHASE),
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Pass {
    /// The gate's word, as it was.
    Through(u64),
    /// We closed the gate, and this is our stamp.
    Owner(Lsn),
}

/// Access to change the tree.
#[derive(Clone, Copy)]
pub struct Writer<'a> {
    access: Access<'a>,
    pass: Pass,
}

impl<'a> Deref for Writer<'a> {
    type Target = Access<'a>;

    #[inline]
    fn deref(&self) -> &Access<'a> {
        &self.access
    }
}

impl<'a> Access<'a> {
    /// `None` while the gate is closed. A writer is good until the gate next closes.
    #[inline]
    pub fn writer(self) -> Option<Writer<'a>> {
        let word = self.tree.state.gate.word.load(SeqCst);
        (word & PHASE == OPEN).then_some(Writer { access: self, pass: Pass::Through(word) })
    }

    pub(super) fn owner(self, stamp: Lsn) -> Writer<'a> {
        Writer { access: self, pass: Pass::Owner(stamp) }
    }

    /// Waits for a large commit that has announced itself and is not yet visible.
    pub fn wait_for_ending_commit(self) -> Result<()> {
        let gate = &self.tree.state.gate;
        if gate.hides(Lsn(gate.announced.load(SeqCst))) { self.hold_gate_open().map(drop) } else { Ok(()) }
    }

    /// Waits for the gate to open, and keeps it open until the guard is dropped.
    #[cold]
    pub fn hold_gate_open(self) -> Result<Guard<'a>> {
        let gate = &self.tree.state.gate;
        loop {
            let held = gate.latch.acquire(self.client, Mode::Shared, GATE)?;
            if gate.is_open() {
                return Ok(held);
            }
            drop(held);
            drop(self.take_gate()?);
        }
    }
}

impl Writer<'_> {
    #[inline]
    pub fn may_write(self) -> bool {
        match self.pass {
            Pass::Through(word) => self.tree.state.gate.word.load(SeqCst) == word,
            Pass::Owner(_) => true,
        }
    }

    /// A number that stays the same for as long as the gate stays open. `None` for its owner.
    #[inline]
    pub fn era(self) -> Option<u64> {
        if let Pass::Through(word) = self.pass { Some(word) } else { None }
    }

    #[inline]
    pub(super) fn part(self) -> Part {
        if let Pass::Owner(stamp) = self.pass { Part::LargeStep(stamp) } else { Part::Plain }
    }
}
