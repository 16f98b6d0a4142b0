//! The table of a region's processes.
//!
//! Rules:
//! 1. Entry `n` belongs to whoever holds byte `n` of the region's file: a live process, or a reaper.
//! 2. A process's id is kept for messages only. Ids repeat, in time and across PID namespaces.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::layout::Mapped;
use crate::os::sync::{AtomicU64, fence};

// An entry is zero, or the process's id in the low half, and above it:
/// The count of arrivals, which tells a process from its successor even if their ids are equal.
const ARRIVAL_SHIFT: u32 = 32;
/// It has begun to leave, so no other leaver relies on it to be the last.
const LEAVING: u64 = 1 << 62;
/// It has been found dead, so whoever holds its byte is only reaping it.
const DEAD: u64 = 1 << 63;

/// A process's place in the table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ProcessNo(pub usize);

impl ProcessNo {
    /// As shared memory has it, where zero is nobody.
    pub fn to_word(self) -> u32 {
        self.0 as u32 + 1
    }

    pub fn from_word(word: u32) -> Option<Self> {
        (word as usize).checked_sub(1).map(Self)
    }
}

/// What an entry held at one moment.
#[derive(Clone, Copy, PartialEq)]
pub struct Occupant(u64);

impl Occupant {
    /// This process, as the `arrival`th to come.
    pub fn this_process(arrival: u32) -> Self {
        Self((u64::from(arrival) << ARRIVAL_SHIFT | u64::from(std::process::id())) & !(LEAVING | DEAD))
    }

    /// What tells it from every other that has had its place.
    pub fn identity(self) -> u64 {
        self.0 & !(LEAVING | DEAD)
    }

    pub fn is_nobody(self) -> bool {
        self.0 == 0
    }

    pub fn is_known_dead(self) -> bool {
        self.0 & DEAD != 0
    }

    pub fn is_staying(self) -> bool {
        !self.is_nobody() && self.0 & (LEAVING | DEAD) == 0
    }

    pub fn pid(self) -> Option<u32> {
        (!self.is_nobody()).then_some(self.0 as u32)
    }
}

pub struct ProcessTable {
    entries: Mapped<[AtomicU64]>,
    /// Our own place; none until we have one, and after leaving. Relaxed: it changes while no other
    /// thread uses the region, or under `being_reaped`.
    own: std::sync::atomic::AtomicU32,
    being_reaped: Mutex<Vec<ProcessNo>>,
}

impl ProcessTable {
    pub fn new(entries: Mapped<[AtomicU64]>) -> Self {
        Self { entries, own: 0.into(), being_reaped: Mutex::default() }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Every place once, from the `first` on, wrapping round.
    pub fn places_from(&self, first: usize) -> impl Iterator<Item = ProcessNo> {
        (0..self.len()).map(move |step| ProcessNo((first + step) % self.len()))
    }

    pub fn own(&self) -> Option<ProcessNo> {
        ProcessNo::from_word(self.own.load(Relaxed))
    }

    /// Nobody, for a place outside the table: a file of latches may hold any number.
    pub fn occupant(&self, process: ProcessNo) -> Occupant {
        // Pairs with the releases in `occupy` and `vacate`.
        Occupant(self.entries.get(process.0).map_or(0, |entry| entry.load(Acquire)))
    }

    /// Makes a vacant place our own.
    pub fn occupy(&self, process: ProcessNo, occupant: Occupant) {
        assert!(self.own().is_none() && self.occupant(process).is_nobody(), "a place has two processes");
        // Pairs with the acquire in `occupant`.
        self.entries[process.0].store(occupant.0, Release);
        self.own.store(process.to_word(), Relaxed);
    }

    pub fn note_leaving(&self, process: ProcessNo) {
        self.entries[process.0].fetch_or(LEAVING, Relaxed);
        // Pairs with this fence in another leaver: of the two, at least one sees the other's bit.
        fence(SeqCst);
    }

    /// Ends the use of our place by this process's threads, and returns it to be vacated.
    pub fn disown(&self) -> Option<ProcessNo> {
        let _no_thread_frees_a_slot = self.being_reaped();
        ProcessNo::from_word(self.own.swap(0, Relaxed))
    }

    pub fn vacate(&self, process: ProcessNo) {
        // Pairs with the acquire in `occupant`.
        self.entries[process.0].store(0, Release);
    }

    /// Notes that `occupant` is dead, unless it has a successor by now.
    pub fn note_dead(&self, process: ProcessNo, occupant: Occupant) {
        if !occupant.is_nobody() {
            // Relaxed: it only decides whether a newcomer waits or is turned away.
            let _ = self.entries[process.0].compare_exchange(occupant.0, occupant.0 | DEAD, Relaxed, Relaxed);
        }
    }

    /// Whether a dead process still has slots, which somebody is about to free.
    pub fn has_unreaped_dead(&self) -> bool {
        self.places_from(0).any(|process| self.occupant(process).is_known_dead())
    }

    /// The places that this process's threads are reaping. They share one lock owner, so the byte
    /// lock does not keep them apart.
    pub fn being_reaped(&self) -> MutexGuard<'_, Vec<ProcessNo>> {
        self.being_reaped.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
