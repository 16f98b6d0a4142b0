//! Holding a latch, and releasing it.
//!
//! Moving a guard through memory costs more than the latch's two atomics do. So the public guards
//! keep a [`Ticket`], which has no destructor and stays in registers, and all that their fast paths
//! call is inlined or is handed plain values.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::raw::{COUNTING, EXCLUSIVE, Entry, Hold, INVOLVED, Mode, POISONED, ROLE, RawLatch, needs_waking};
use crate::shm::{Client, HOLDS, Region, Slot, SlotId};

/// What it takes to release a latch. Its owner must see to that, once.
#[derive(Clone, Copy)]
pub struct Ticket<'r> {
    pub region: &'r Region,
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
    fn set_role(self, role: u32) {
        let hold = &self.slot.holds[usize::from(self.index) % HOLDS];
        // Pairs with the acquire in `recount`. Only this thread writes the entry.
        hold.store(hold.load(Relaxed) & !ROLE | role, Release);
    }
}

impl RawLatch {
    /// Takes the latch if the client holds no other, and need not wait.
    #[inline(always)]
    pub fn take_at_once<'r>(&'r self, client: Client<'r>, mode: Mode) -> Option<Ticket<'r>> {
        if !client.slot.take_only_hold() {
            return None;
        }
        let entry = Entry { latch: self, client, index: 0, name: self.name(client) };
        entry.set_role(INVOLVED);
        let Some(found) = entry.attempt(mode, false) else {
            client.slot.drop_hold(0);
            return None;
        };
        Some(Ticket::new(entry, mode, found))
    }

    /// `mode` is the one in which the latch was taken.
    #[inline(always)]
    pub fn release(&self, ticket: Ticket<'_>, mode: Mode) {
        if mode == Mode::Shared {
            ticket.set_role(COUNTING);
        }
        // Pairs with the acquire in `attempt`.
        let state = self.state.fetch_sub(ticket.share, Release).wrapping_sub(ticket.share);
        if needs_waking(state) {
            self.wake_after(ticket.region, ticket.id, ticket.index);
        }
        ticket.slot.drop_hold(ticket.index.into());
    }

    #[cold]
    #[inline(never)]
    fn wake_after(&self, region: &Region, id: SlotId, index: u8) {
        let client = region.client_of(id);
        Entry { latch: self, client, index: index.into(), name: self.name(client) }.set_role(INVOLVED);
        self.wake(client);
    }

    /// A guard that leaves the release to the ticket's owner.
    #[inline(always)]
    pub(super) fn lend<'r>(&'r self, ticket: Ticket<'r>) -> ManuallyDrop<Guard<'r>> {
        ManuallyDrop::new(Guard { latch: self, ticket })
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
    pub(super) latch: &'r RawLatch,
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
        ManuallyDrop::new(self).ticket
    }

    #[inline]
    pub fn client(&self) -> Client<'r> {
        self.ticket.region.client_of(self.ticket.id)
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
        self.latch.release(self.ticket, if self.ticket.share == 1 { Mode::Shared } else { Mode::Exclusive });
    }
}
