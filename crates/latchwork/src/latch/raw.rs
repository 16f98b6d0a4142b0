//! The latch itself: its state word, and the paths that take it without waiting.
//!
//! Rules:
//! 1. A client names a latch in its slot before it touches the latch, and until it has done with
//!    it, waking included. So whoever clears up after its death knows where to look.
//! 2. A reader's entry says `COUNTING` whenever the entry and the count may disagree.

use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::{Guard, order};
use crate::os::sync::{AtomicU16, AtomicU32};
use crate::shm::{Client, HOLDS, Region, Slot, SlotId, Wait, WaitGroup, shared_struct};
use crate::{Error, Result};

// The state word.
/// The number of readers or, under `EXCLUSIVE`, the writer's slot.
pub(super) const HOLDERS: u32 = (1 << 24) - 1;
pub(super) const EXCLUSIVE: u32 = 1 << 24;
/// A writer died or panicked, and no writer has been told yet.
pub(super) const POISONED: u32 = 1 << 25;
/// The list of those who want the latch is not empty.
pub(super) const QUEUED: u32 = 1 << 26;
/// The list of those who wait for progress, or for the latch to be free, is not empty.
pub(super) const WATCHED: u32 = 1 << 27;
/// A waiter has been woken and has yet to try, so a release need not wake another.
pub(super) const WAKING: u32 = 1 << 28;
/// Only a waiter that has been woken may take the latch.
pub(super) const RESERVED: u32 = 1 << 29;
/// The readers are being counted anew, after one died. Nobody may take the latch.
pub(super) const FROZEN: u32 = 1 << 30;

/// A latch's name is its offset in the region, in units of this many bytes.
const NAME_UNIT: usize = 4;

// An entry of a slot's `holds`: the latch's name, with one of these.
/// Waiting, or writing: the state word says which.
pub(super) const INVOLVED: u32 = 0;
pub(super) const COUNTING: u32 = 1;
pub(super) const READING: u32 = 2;
/// The client is dead, and may or may not be in the count.
pub(super) const DEAD_READER: u32 = 3;
pub(super) const ROLE: u32 = 3;

shared_struct! {
    /// A reader-writer latch of 16 bytes, free when zero.
    #[repr(align(16))]
    pub struct RawLatch {
        pub(super) state: AtomicU32,
        /// Guards the two lists and their slots' links.
        pub(super) list_lock: AtomicU32,
        pub(super) queue: AtomicU16,
        pub(super) watchers: AtomicU16,
        /// The low bits of the millisecond in which the latch was last reserved.
        pub(super) reserved_at: AtomicU16,
        /// Its level in the order of latches, in debug builds; see `order.rs`.
        pub(super) rank: std::sync::atomic::AtomicU16,
    }
}

const _: () = assert!(size_of::<RawLatch>() == 16, "files of latches would no longer open");
const _: () =
    assert!(align_of::<RawLatch>() / NAME_UNIT > ROLE as usize, "a name leaves the role's bits clear");

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Mode {
    Shared,
    Exclusive,
}

#[inline]
pub(super) fn is_free(state: u32) -> bool {
    state & (EXCLUSIVE | HOLDERS) == 0
}

#[inline]
pub(super) fn admits(state: u32, mode: Mode, woken: bool) -> bool {
    let holders = if mode == Mode::Exclusive { HOLDERS } else { 0 };
    state & (EXCLUSIVE | FROZEN | holders | if woken { 0 } else { RESERVED }) == 0
}

/// Whether a release that leaves `state` has anyone to wake.
#[inline]
pub(super) fn needs_waking(state: u32) -> bool {
    (state & WATCHED != 0 || state & (QUEUED | WAKING) == QUEUED) && is_free(state)
}

pub(super) fn writer(state: u32) -> Option<SlotId> {
    (state & EXCLUSIVE != 0).then_some(SlotId(state as u16))
}

/// Whether a slot of this thread has an entry for the latch `name`.
#[inline(always)]
pub(super) fn names(slot: &Slot, name: u32) -> bool {
    // Relaxed: the thread's own entries.
    slot.has_holds() && slot.holds_in_use().iter().any(|hold| hold.load(Relaxed) & !ROLE == name)
}

/// The latch that an entry of a slot's `holds` names, if it names one.
pub(super) fn latch_named_by<'r>(region: &'r Region, entry: &AtomicU32) -> Option<&'r RawLatch> {
    // Relaxed: the entry is this thread's, or that of a dead client.
    let (offset, mapping) = ((entry.load(Relaxed) & !ROLE) as usize * NAME_UNIT, region.mapping());
    // SAFETY: the offset is inside the mapping, and `RawLatch::name` took it from a latch.
    (offset != 0 && offset + size_of::<RawLatch>() <= mapping.len())
        .then(|| unsafe { &*mapping.base().add(offset).cast() })
}

/// A latch's entry in a client's slot.
#[derive(Clone, Copy)]
pub(super) struct Entry<'r> {
    pub latch: &'r RawLatch,
    pub client: Client<'r>,
    pub index: usize,
    pub name: u32,
}

/// An entry that is given back when this is dropped.
pub(super) struct Hold<'r>(pub Entry<'r>);

impl<'r> Deref for Hold<'r> {
    type Target = Entry<'r>;

    #[inline(always)]
    fn deref(&self) -> &Entry<'r> {
        &self.0
    }
}

impl Entry<'_> {
    #[inline(always)]
    pub fn set_role(&self, role: u32) {
        self.client.slot.set_hold(self.index, self.name | role);
    }

    /// Takes the latch if it admits us, and returns the state that we found.
    #[inline(always)]
    pub fn attempt(&self, mode: Mode, woken: bool) -> Option<u32> {
        let state = &self.latch.state;
        let mut seen = state.load(Relaxed);
        while admits(seen, mode, woken) {
            debug_assert!(
                mode == Mode::Exclusive || seen & HOLDERS < HOLDERS,
                "the count of readers overflows"
            );
            debug_assert!(self.client.slot.has_holds(), "a latch is taken before its slot names it");
            let mut next = match mode {
                Mode::Exclusive => seen | EXCLUSIVE | u32::from(self.client.id.0),
                Mode::Shared => {
                    self.set_role(COUNTING);
                    seen + 1
                }
            };
            if woken {
                // Readers leave a reservation standing for the writer that is queued behind them.
                let served = mode == Mode::Exclusive || seen & QUEUED == 0;
                next &= !(WAKING | if served { RESERVED } else { 0 });
            }
            // Acquire pairs with the release in `RawLatch::release`; release publishes our entry.
            let result = state.compare_exchange(seen, next, AcqRel, Relaxed);
            if mode == Mode::Shared {
                self.set_role(if result.is_ok() { READING } else { INVOLVED });
            }
            match result {
                Ok(_) => return Some(seen),
                Err(changed) => seen = changed,
            }
        }
        None
    }
}

impl Drop for Hold<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.client.slot.drop_hold(self.index);
    }
}

impl RawLatch {
    #[inline]
    pub(super) fn name(&self, region: &Region) -> u32 {
        (region.offset_of(self) / NAME_UNIT) as u32
    }

    #[inline(always)]
    pub(super) fn hold<'r>(&'r self, client: Client<'r>) -> Result<Hold<'r>> {
        let Some(index) = client.slot.take_hold() else { return Err(too_many_holds(client.region)) };
        let hold = Hold(Entry { latch: self, client, index, name: self.name(client.region) });
        hold.set_role(INVOLVED);
        Ok(hold)
    }

    #[inline(always)]
    pub fn try_acquire<'r>(
        &'r self,
        client: Client<'r>,
        mode: Mode,
        group: WaitGroup,
    ) -> Result<Option<Guard<'r>>> {
        order::note_rank(self, group);
        let hold = self.hold(client)?;
        let Some(found) = hold.attempt(mode, false) else { return Ok(None) };
        Ok(Some(Guard::new(hold, mode, found)))
    }

    #[inline]
    pub fn acquire<'r>(&'r self, client: Client<'r>, mode: Mode, group: WaitGroup) -> Result<Guard<'r>> {
        order::assert_may_wait(client, group);
        order::note_rank(self, group);
        self.acquire_with(client, mode, || Wait::new(client, group))
    }

    /// Takes the latch, waiting if need be as `wait` says.
    #[inline(always)]
    pub(super) fn acquire_with<'r>(
        &'r self,
        client: Client<'r>,
        mode: Mode,
        wait: impl FnOnce() -> Wait<'r>,
    ) -> Result<Guard<'r>> {
        let hold = self.hold(client)?;
        let found = match hold.attempt(mode, false) {
            Some(found) => found,
            None => hold.contend(mode, wait())?,
        };
        Ok(Guard::new(hold, mode, found))
    }

    /// Whether `client` holds this latch.
    #[inline(always)]
    pub fn is_held_by(&self, client: Client<'_>) -> bool {
        names(client.slot, self.name(client.region))
    }

    /// The slot that holds the latch exclusively.
    pub fn exclusive_holder(&self) -> Option<SlotId> {
        // Pairs with the release in `RawLatch::release`.
        writer(self.state.load(Acquire))
    }

    /// Whether an arrival could take the latch exclusively.
    pub fn is_available(&self) -> bool {
        // Pairs with the release in `RawLatch::release`.
        admits(self.state.load(Acquire), Mode::Exclusive, false)
    }
}

#[cold]
fn too_many_holds(region: &Region) -> Error {
    let detail = format!("this thread holds too many latches at once; the limit is {HOLDS}");
    Error::limit(region.path(), HOLDS, detail)
}
