//! Holding a latch, and releasing it.
//!
//! Moving a guard through memory costs more than the latch's two atomics do. So the public guards
//! keep a [`Ticket`], which has no destructor and stays in registers, and all that their fast paths
//! call is inlined or is handed plain values.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Release;

use super::raw::{COUNTING, EXCLUSIVE, Entry, Hold, INVOLVED, Mode, POISONED, RawLatch, needs_waking};
use crate::shm::{Client, Region, Slot, SlotId};

/// The proof that a latch is held, and what it takes to release it. Its owner must see to that.
pub struct Ticket<'r> {
    region: &'r Region,
    slot: &'r Slot,
    /// What taking the latch added to the state word.
    share: u32,
    id: SlotId,
    index: u8,
    /// Whether a writer died or panicked holding the latch, and no writer had cleared that since.
    pub is_poisoned: bool,
    _this_thread: PhantomData<Client<'r>>,
}

impl<'r> Ticket<'r> {
    #[inline(always)]
    fn new(entry: Entry<'r>, mode: Mode, found: u32) -> Self {
        let Client { region, slot, id, .. } = entry.client;
        let share = if mode == Mode::Shared { 1 } else { EXCLUSIVE | u32::from(id.0) };
        let (index, is_poisoned) = (entry.index as u8, found & POISONED != 0);
        Self { region, slot, share, id, index, is_poisoned, _this_thread: PhantomData }
    }

    #[inline(always)]
    pub fn region(&self) -> &'r Region {
        self.region
    }

    #[inline]
    pub fn client(&self) -> Client<'r> {
        Client::in_slot(self.region, self.id)
    }

    #[inline(always)]
    pub fn mode(&self) -> Mode {
        if self.share & EXCLUSIVE == 0 { Mode::Shared } else { Mode::Exclusive }
    }
}

impl RawLatch {
    /// Takes the latch if the client holds no other, and need not wait.
    #[inline(always)]
    pub fn take_at_once<'r>(&'r self, client: Client<'r>, mode: Mode) -> Option<Ticket<'r>> {
        if !client.slot.take_only_hold() {
            return None;
        }
        let entry = Entry { latch: self, client, index: 0, name: self.name(client.region) };
        entry.set_role(INVOLVED);
        let Some(found) = entry.attempt(mode, false) else {
            client.slot.drop_hold(0);
            return None;
        };
        Some(Ticket::new(entry, mode, found))
    }

    /// Releases the latch. `mode` is given so that the compiler knows it.
    ///
    /// # Safety
    /// `ticket` is of this latch in this mode, and neither it nor what the latch guards is used again.
    #[inline(always)]
    pub unsafe fn release(&self, ticket: &Ticket<'_>, mode: Mode) {
        debug_assert!(ticket.mode() == mode, "a latch is released in another mode than it was taken");
        if mode == Mode::Shared {
            ticket.slot.set_hold(ticket.index.into(), self.name(ticket.region) | COUNTING);
        }
        // Pairs with the acquire in `attempt`.
        let state = self.state.fetch_sub(ticket.share, Release).wrapping_sub(ticket.share);
        if needs_waking(state) {
            self.wake_and_drop_hold(ticket.region, ticket.id, ticket.index);
        } else {
            ticket.slot.drop_hold(ticket.index.into());
        }
    }

    #[cold]
    #[inline(never)]
    fn wake_and_drop_hold(&self, region: &Region, id: SlotId, index: u8) {
        let client = Client::in_slot(region, id);
        let hold = Hold(Entry { latch: self, client, index: index.into(), name: self.name(client.region) });
        hold.set_role(INVOLVED);
        self.wake(client);
    }

    #[inline(always)]
    pub(super) fn set_poisoned(&self, poisoned: bool) {
        // Pairs with the acquire in `wait_for_progress`.
        if poisoned {
            self.state.fetch_or(POISONED, Release)
        } else {
            self.state.fetch_and(!POISONED, Release)
        };
    }
}

/// A latch that is held.
pub struct Guard<'r> {
    latch: &'r RawLatch,
    ticket: Ticket<'r>,
}

impl<'r> Guard<'r> {
    #[inline(always)]
    pub(super) fn new(hold: Hold<'r>, mode: Mode, found: u32) -> Self {
        let entry = **ManuallyDrop::new(hold);
        Self { latch: entry.latch, ticket: Ticket::new(entry, mode, found) }
    }

    #[inline(always)]
    pub fn into_ticket(self) -> Ticket<'r> {
        let guard = ManuallyDrop::new(self);
        // SAFETY: the guard is never dropped, so this is the ticket's only copy.
        unsafe { std::ptr::read(&raw const guard.ticket) }
    }

    #[inline]
    pub fn ticket(&self) -> &Ticket<'r> {
        &self.ticket
    }

    #[inline]
    pub fn is_of(&self, latch: &RawLatch) -> bool {
        std::ptr::eq(self.latch, latch)
    }

    #[inline]
    pub fn client(&self) -> Client<'r> {
        self.ticket.client()
    }

    /// Whether a writer died or panicked holding the latch, and no writer has cleared that since.
    #[inline]
    pub fn is_poisoned(&self) -> bool {
        self.ticket.is_poisoned
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the ticket came with the latch, and ends here.
        unsafe { self.latch.release(&self.ticket, self.ticket.mode()) };
    }
}
