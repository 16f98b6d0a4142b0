//! Clients: a thread inside the library, with the slot that it claims on first use and keeps.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ptr;
use std::sync::Weak;

use super::region::{RESERVED_SLOTS, Region};
use super::slot::{Counter, Slot, SlotId};
use crate::Result;
use crate::os::sync;

/// A thread's place in a region.
#[derive(Clone, Copy)]
pub struct Client<'r> {
    pub region: &'r Region,
    pub slot: &'r Slot,
    pub id: SlotId,
    _this_thread: PhantomData<*const ()>,
}

/// The region that this thread used last, and its slot there.
#[derive(Clone, Copy)]
struct Recent {
    region_id: u64,
    id: SlotId,
    slot: *const Slot,
}

const NO_RECENT: Recent = Recent { region_id: 0, id: SlotId(0), slot: ptr::null() };

sync::thread_local! {
    static RECENT: Cell<Recent> = const { Cell::new(NO_RECENT) };
    static OWNED_SLOTS: RefCell<Vec<OwnedSlot>> = const { RefCell::new(Vec::new()) };
}

impl<'r> Client<'r> {
    /// This thread's client. The caller has checked that the region is not inherited.
    #[inline(always)]
    pub fn current(region: &'r Region) -> Result<Self> {
        match Self::recent(region) {
            Some(client) => Ok(client),
            None => Ok(Self::in_slot(region, find_slot(region)?)),
        }
    }

    /// [`current`](Self::current), if this is the region that the thread used last.
    #[inline(always)]
    pub fn recent(region: &'r Region) -> Option<Self> {
        let Recent { region_id, id, slot } = RECENT.get();
        if region_id != region.id() {
            return None;
        }
        // SAFETY: no other attachment has this id, so the slot is in this region's mapping.
        let slot = unsafe { &*slot };
        Some(Self { region, slot, id, _this_thread: PhantomData })
    }

    /// The client of a slot that is this thread's, or that of a dead process which it is reaping.
    #[inline]
    pub fn in_slot(region: &'r Region, id: SlotId) -> Self {
        Self { region, slot: region.slot(id), id, _this_thread: PhantomData }
    }

    /// Runs the library's own `work`, which does not count against `max_clients`: in this thread's
    /// slot if it has one that is at rest, or else in a spare.
    pub fn with_spare<T>(region: &'r Region, work: impl FnOnce(Self) -> Result<T>) -> Result<T> {
        struct Spare<'r>(&'r Region, SlotId);
        impl Drop for Spare<'_> {
            fn drop(&mut self) {
                free_slot(self.0, self.1);
            }
        }
        if let Some(own) = Self::recent(region).filter(|own| !own.slot.has_holds()) {
            return work(own);
        }
        let spare = Spare(region, claim_slot(region, true)?);
        work(Self::in_slot(region, spare.1))
    }

    /// [`with_spare`](Self::with_spare), for a thread of the library's, which uses no other region. Meanwhile, that
    /// slot is its [`current`](Self::current) one.
    pub fn in_spare<T>(region: &'r Region, work: impl FnOnce() -> Result<T>) -> Result<T> {
        struct Restore(Recent);
        impl Drop for Restore {
            fn drop(&mut self) {
                RECENT.set(self.0);
            }
        }
        Self::with_spare(region, |client| {
            let _restore = Restore(RECENT.get());
            RECENT.set(Recent { region_id: region.id(), id: client.id, slot: client.slot });
            work()
        })
    }

    #[inline]
    pub fn count(self, counter: Counter) {
        self.slot.count(counter);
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
        OWNED_SLOTS.try_with(|owned| owned.borrow().iter().any(passes)).unwrap_or(false)
    }
}

/// A slot that is freed when its thread ends.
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
            if RECENT.get().region_id == self.region_id {
                RECENT.set(NO_RECENT);
            }
            free_slot(&region, self.slot);
        }
    }
}

#[cold]
fn find_slot(region: &Region) -> Result<SlotId> {
    let known = OWNED_SLOTS.try_with(|owned| {
        let mut owned = owned.borrow_mut();
        owned.retain(|owned| owned.region.strong_count() > 0);
        owned.iter().find(|owned| owned.region_id == region.id()).map(|owned| owned.slot)
    });
    let id = match known {
        Ok(Some(id)) => id,
        _ => {
            let slot = claim_slot(region, false)?;
            let own = || OwnedSlot { region: region.this.clone(), region_id: region.id(), slot };
            // A thread that is past its destructors keeps the slot until the process leaves.
            let _ = OWNED_SLOTS.try_with(|owned| owned.borrow_mut().push(own()));
            slot
        }
    };
    RECENT.set(Recent { region_id: region.id(), id, slot: region.slot(id) });
    Ok(id)
}

fn claim_slot(region: &Region, is_spare: bool) -> Result<SlotId> {
    let first = if is_spare { 1 } else { 1 + RESERVED_SLOTS };
    let index =
        region.claim_entry(&region.slots, first, is_spare)?.ok_or_else(|| region.too_many_clients())?;
    Ok(SlotId(index as u16))
}

fn free_slot(region: &Region, slot: SlotId) {
    // Under this lock we have either not begun to leave, or left and freed every slot.
    let _not_leaving = region.processes.being_reaped();
    if region.processes.own().is_some() {
        region.slots.free(slot.0.into());
    }
}
