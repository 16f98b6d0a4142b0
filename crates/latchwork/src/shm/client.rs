//! Slots: what each thread inside the library shows to the others.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ptr;
use std::sync::Weak;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Region, shared_struct};
use crate::error::Commas;
use crate::os::sync::{self, AtomicU16, AtomicU32, AtomicU64};
use crate::{Error, Result};

/// How many latches one client may hold at once.
pub const HOLDS: usize = 128;
/// How many groups a region's latches may be counted in.
pub const WAIT_GROUPS: usize = 16;
/// Slots beyond `max_clients`, for opening, closing and background work.
pub(super) const RESERVED_SLOTS: usize = 16;

/// A slot's number. Zero is no slot's, so that zeroed memory is an empty wait list.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct SlotId(pub u16);

/// Latches whose waits are counted together.
#[derive(Clone, Copy)]
pub struct WaitGroup {
    pub index: u8,
    /// What a timeout says was waited for.
    pub name: &'static str,
}

#[derive(Clone, Copy)]
pub enum Counter {
    Hits,
    Misses,
    Commits,
    Conflicts,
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
        pub(super) waiting_in: AtomicU16,
        pub(super) waiting_for: AtomicU16,
        /// A bit for each entry of `holds` in use.
        in_use: [AtomicU64; HOLDS / 64],
        /// The latches that it holds or is about to take, in the latch layer's encoding.
        pub holds: [AtomicU32; HOLDS],
        counters: [AtomicU64; 4],
        /// For each group, the count of waits and their nanoseconds.
        pub(super) waits: [[AtomicU64; 2]; WAIT_GROUPS],
    }
}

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

    pub(super) fn hold_count(&self) -> u32 {
        self.in_use.iter().map(|bits| bits.load(Relaxed).count_ones()).sum()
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
pub(super) fn bump(counter: &AtomicU64, by: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(by), Relaxed);
}

/// A thread's place in a region.
#[derive(Clone, Copy)]
pub struct Client<'r> {
    pub region: &'r Region,
    pub slot: &'r Slot,
    pub id: SlotId,
    _this_thread: PhantomData<*const ()>,
}

impl Client<'_> {
    #[inline]
    pub fn count(self, counter: Counter) {
        bump(&self.slot.counters[counter as usize], 1);
    }

    /// Whether `test` holds for another of this thread's slots in the same shared memory.
    #[cold]
    pub fn any_other_slot(self, test: impl Fn(&Slot) -> bool) -> bool {
        let passes = |owned: &OwnedSlot| {
            owned.slot != self.id
                && owned.region.upgrade().is_some_and(|region| {
                    region.is_attached() && test(region.slot(owned.slot)) && region.is_same_as(self.region)
                })
        };
        OWNED_SLOTS.try_with(|owned_slots| owned_slots.borrow().iter().any(passes)).unwrap_or(false)
    }
}

/// A slot that is given back when this is dropped.
struct OwnedSlot {
    region: Weak<Region>,
    region_id: u64,
    slot: SlotId,
}

impl Drop for OwnedSlot {
    fn drop(&mut self) {
        let Some(region) = self.region.upgrade().filter(|region| !region.is_inherited()) else {
            return;
        };
        // A guard that was leaked, or lives in a later thread-local, keeps the slot taken.
        if !region.slot(self.slot).is_involved() {
            if RECENT.get().0 == self.region_id {
                RECENT.set((0, SlotId(0), ptr::null()));
            }
            region.give_back(self.slot);
        }
    }
}

sync::thread_local! {
    /// The region that this thread used last, and its slot there.
    static RECENT: Cell<(u64, SlotId, *const Slot)> = const { Cell::new((0, SlotId(0), ptr::null())) };
    static OWNED_SLOTS: RefCell<Vec<OwnedSlot>> = const { RefCell::new(Vec::new()) };
}

impl Region {
    /// Whether two attachments are to one region. A copy of a file has the same nonce.
    pub fn is_same_as(&self, other: &Region) -> bool {
        self.nonce() == other.nonce() && self.file.id == other.file.id
    }

    /// This thread's client. The caller has checked that the region is not inherited.
    #[inline(always)]
    pub fn client(&self) -> Result<Client<'_>> {
        match self.recent_client() {
            Some(client) => Ok(client),
            None => Ok(self.client_of(self.find_slot()?)),
        }
    }

    /// [`client`](Self::client), if this is the region that the thread used last.
    #[inline(always)]
    pub fn recent_client(&self) -> Option<Client<'_>> {
        let (region_id, id, slot) = RECENT.get();
        if region_id != self.id {
            return None;
        }
        // SAFETY: no other attachment has our id, so the slot is in our mapping.
        let slot = unsafe { &*slot };
        Some(Client { region: self, slot, id, _this_thread: PhantomData })
    }

    #[cold]
    fn find_slot(&self) -> Result<SlotId> {
        let known = OWNED_SLOTS.try_with(|owned_slots| {
            let mut owned_slots = owned_slots.borrow_mut();
            owned_slots.retain(|owned| owned.region.strong_count() > 0);
            owned_slots.iter().find(|owned| owned.region_id == self.id).map(|owned| owned.slot)
        });
        let slot = match known {
            Ok(Some(slot)) => slot,
            _ => {
                let slot = self.claim_slot(false)?;
                // A thread that is past its destructors keeps the slot until the process leaves.
                let _ = OWNED_SLOTS.try_with(|owned_slots| owned_slots.borrow_mut().push(self.owned(slot)));
                slot
            }
        };
        RECENT.set((self.id, slot, self.slot(slot)));
        Ok(slot)
    }

    fn owned(&self, slot: SlotId) -> OwnedSlot {
        OwnedSlot { region: self.this.clone(), region_id: self.id, slot }
    }

    /// Runs the library's own `work`, which does not count against `max_clients`: in this thread's
    /// slot if it has one that is at rest, or else in a spare.
    pub fn with_spare_client<T>(&self, work: impl FnOnce(Client<'_>) -> Result<T>) -> Result<T> {
        struct Spare<'r>(&'r Region, SlotId);
        impl Drop for Spare<'_> {
            fn drop(&mut self) {
                self.0.give_back(self.1);
            }
        }
        let (region_id, own, _) = RECENT.get();
        if region_id == self.id && self.slot(own).hold_count() == 0 {
            return work(self.client_of(own));
        }
        let spare = Spare(self, self.claim_slot(true)?);
        work(self.client_of(spare.1))
    }

    fn give_back(&self, slot: SlotId) {
        // Under this lock we have either not begun to leave, or left and freed every slot.
        let _leaving = self.reaping.lock();
        if self.owner.load(Relaxed) != 0 {
            self.slots.free(slot.0.into());
        }
    }

    fn claim_slot(&self, is_spare: bool) -> Result<SlotId> {
        let first = if is_spare { 1 } else { 1 + RESERVED_SLOTS };
        let index = self.slots.claim(self, first, is_spare)?.ok_or_else(|| self.too_many_clients())?;
        Ok(SlotId(index as u16))
    }

    pub(super) fn too_many_clients(&self) -> Error {
        let detail = format!(
            "too many clients; the limit is {}. Raise `max_clients` when nothing has it open",
            Commas(self.max_clients())
        );
        Error::limit(self.path(), self.max_clients(), detail)
    }

    #[inline]
    pub fn client_of(&self, id: SlotId) -> Client<'_> {
        Client { region: self, slot: self.slot(id), id, _this_thread: PhantomData }
    }

    #[inline]
    pub fn slot(&self, id: SlotId) -> &Slot {
        &self.slots.entries[usize::from(id.0)]
    }

    /// Every slot that has ever been claimed.
    pub fn slots(&self) -> impl Iterator<Item = (SlotId, &Slot)> {
        let used = self.slots.entries[..self.slots.used()].iter();
        used.enumerate().skip(1).map(|(index, slot)| (SlotId(index as u16), slot))
    }

    pub fn total(&self, counter: Counter) -> u64 {
        self.slots().map(|(_, slot)| slot.counters[counter as usize].load(Relaxed)).sum()
    }
}
