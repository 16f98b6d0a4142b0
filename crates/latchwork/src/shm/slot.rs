//! Slots: what each thread inside the library shows to the others.
//!
//! Files of latches last, and hold slots. So no field of one may ever move.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::layout::shared_struct;
use crate::os::sync::{AtomicU16, AtomicU32, AtomicU64};

/// How many latches one client may hold at once.
pub const HOLDS: usize = 128;
/// How many groups a region's latches may be counted in.
pub const WAIT_GROUPS: usize = 16;
const COUNTERS: usize = 4;

/// A slot's number. Zero is no slot's, so that zeroed memory is an empty wait list.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct SlotId(pub u16);

/// A kind of latch's place in the order of waiting.
#[derive(Clone, Copy)]
pub struct Rank {
    /// Zero for a latch that has no place, and is not checked.
    pub level: u16,
    /// Whether a client may wait for one while it holds another of the same level.
    pub is_repeatable: bool,
}

impl Rank {
    pub const NONE: Self = Self::repeatable(0);

    pub const fn single(level: u16) -> Self {
        Self { level, is_repeatable: false }
    }

    pub const fn repeatable(level: u16) -> Self {
        Self { level, is_repeatable: true }
    }
}

/// A kind of latch or event: where its waits are counted, and which may be held during them.
#[derive(Clone, Copy)]
pub struct WaitGroup {
    pub index: u8,
    /// What a timeout says was waited for.
    pub name: &'static str,
    pub rank: Rank,
}

/// One of a slot's few counters. The users of a region share them out, and give them their meaning.
#[derive(Clone, Copy)]
pub struct Counter(usize);

impl Counter {
    pub const FIRST: Self = Self(0);

    pub const fn next(self) -> Self {
        assert!(self.0 + 1 < COUNTERS, "a slot has no more counters");
        Self(self.0 + 1)
    }
}

shared_struct! {
    struct WaitTotals {
        count: AtomicU64,
        nanos: AtomicU64,
    }
}

shared_struct! {
    /// Only its own thread writes a slot, but for the wait list's fields, which the list's lock
    /// guards. Counters outlive their owner, so their sums only grow.
    #[repr(align(64))]
    pub struct Slot {
        /// The futex word that the thread sleeps on while it is in a wait list.
        pub wake: AtomicU32,
        /// The latch whose wait list it was last in, and what it wanted.
        pub queued_on: AtomicU32,
        pub wants: AtomicU16,
        pub next: AtomicU16,
        pub previous: AtomicU16,
        /// While it sleeps: one more than the group's index, and the slot waited for, if known.
        waiting_in: AtomicU16,
        waiting_for: AtomicU16,
        /// A bit for each entry of `holds` in use.
        in_use: [AtomicU64; HOLDS / 64],
        /// The latches that it holds or is about to take, in the latch layer's encoding.
        pub holds: [AtomicU32; HOLDS],
        counters: [AtomicU64; COUNTERS],
        waits: [WaitTotals; WAIT_GROUPS],
    }
}

const _: () = assert!(size_of::<Slot>() == 896, "files of latches would no longer open");

// Relaxed throughout: `in_use` and the counters have one writer, and are hints to everyone else.
impl Slot {
    /// The values of `wake`: in no wait list, in one, and taken out of one by a waker.
    pub const IDLE: u32 = 0;
    pub const QUEUED: u32 = 1;
    pub const WOKEN: u32 = 2;

    pub fn is_queued(&self) -> bool {
        // Pairs with the release of the waker that takes the slot out of its list.
        self.wake.load(Acquire) == Self::QUEUED
    }

    /// Takes a free entry of `holds`.
    #[inline(always)]
    pub fn take_hold(&self) -> Option<usize> {
        for (word, in_use) in self.in_use.iter().enumerate() {
            let bits = in_use.load(Relaxed);
            if bits != u64::MAX {
                in_use.store(bits | (bits + 1), Relaxed);
                return Some(word * 64 + bits.trailing_ones() as usize);
            }
        }
        None
    }

    /// Takes the first entry of `holds`, if none is in use.
    #[inline(always)]
    pub fn take_only_hold(&self) -> bool {
        let is_only = !self.has_holds();
        if is_only {
            self.in_use[0].store(1, Relaxed);
        }
        is_only
    }

    /// Sets an entry of `holds`.
    #[inline(always)]
    pub fn set_hold(&self, index: usize, entry: u32) {
        // Pairs with the acquire of whoever counts readers. A latch's next exchange keeps it ahead of itself.
        self.holds[index % HOLDS].store(entry, Release);
    }

    #[inline(always)]
    pub fn drop_hold(&self, index: usize) {
        // Pairs with the acquire of whoever counts readers: the latch was released before this.
        self.holds[index % HOLDS].store(0, Release);
        let in_use = &self.in_use[index % HOLDS / 64];
        in_use.store(in_use.load(Relaxed) & !(1 << (index % 64)), Relaxed);
    }

    #[inline(always)]
    pub fn has_holds(&self) -> bool {
        self.in_use[0].load(Relaxed) | self.in_use[1].load(Relaxed) != 0
    }

    /// The entries of `holds` up to the last one in use.
    #[inline]
    pub fn holds_in_use(&self) -> &[AtomicU32] {
        let bits = u128::from(self.in_use[1].load(Relaxed)) << 64 | u128::from(self.in_use[0].load(Relaxed));
        &self.holds[..HOLDS - bits.leading_zeros() as usize]
    }

    /// Whether another client could be waiting for this one. A sleeper's entry for the latch that it
    /// waits for holds nobody up.
    pub(super) fn may_block_others(&self) -> bool {
        let holds: u32 = self.in_use.iter().map(|bits| bits.load(Relaxed).count_ones()).sum();
        holds > u32::from(self.sleeping_in().is_some() && self.is_queued())
    }

    #[inline]
    pub(super) fn count(&self, counter: Counter) {
        add_own(&self.counters[counter.0 % COUNTERS], 1);
    }

    pub(super) fn counted(&self, counter: Counter) -> u64 {
        self.counters[counter.0].load(Relaxed)
    }

    /// Shows what the thread is about to sleep for, or with `None` that it is awake.
    pub(super) fn show_sleep(&self, group: Option<WaitGroup>, holder: Option<SlotId>) {
        self.waiting_for.store(holder.map_or(0, |holder| holder.0), Relaxed);
        self.waiting_in.store(group.map_or(0, |group| u16::from(group.index) + 1), Relaxed);
    }

    /// The index of the group that the thread sleeps in, and the slot that it waits for.
    pub(super) fn sleeping_in(&self) -> Option<(usize, Option<SlotId>)> {
        let group_index = usize::from(self.waiting_in.load(Relaxed)).checked_sub(1)?;
        Some((group_index, Some(SlotId(self.waiting_for.load(Relaxed))).filter(|holder| holder.0 != 0)))
    }

    pub(super) fn count_wait(&self, group: WaitGroup, nanos: u64) {
        let totals = &self.waits[usize::from(group.index) % WAIT_GROUPS];
        add_own(&totals.count, 1);
        add_own(&totals.nanos, nanos);
    }

    pub(super) fn waits_in(&self, group_index: usize) -> (u64, Duration) {
        let totals = &self.waits[group_index];
        (totals.count.load(Relaxed), Duration::from_nanos(totals.nanos.load(Relaxed)))
    }

    /// Whether it is tied to any latch.
    pub(super) fn is_involved(&self) -> bool {
        // Pairs with the release in `drop_hold`.
        self.holds.iter().any(|hold| hold.load(Acquire) != 0)
    }

    pub(super) fn clear(&self) {
        (0..HOLDS).for_each(|index| self.drop_hold(index));
        self.waiting_in.store(0, Relaxed);
        self.wake.store(Self::IDLE, Relaxed);
    }
}

/// Adds to a counter that only this thread writes.
#[inline]
fn add_own(counter: &AtomicU64, by: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(by), Relaxed);
}
