//! A latch's wait lists: rings of slot numbers, so that they mean the same in every process.
//!
//! Rules:
//! 1. The list lock guards both lists, their slots' links, and each change of a slot to or from
//!    `QUEUED`. So a slot's own word says whether it is in a list, and it leaves in O(1).
//! 2. Sleepers are woken after the lock is released. A late wake-up does no harm.
//! 3. A stopped process may keep the lock. Only a client that must leave a list waits that out.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use smallvec::SmallVec;

use super::raw::{QUEUED, RESERVED, RawLatch, WAKING, WATCHED};
use crate::Result;
use crate::os::kill_point;
use crate::os::sync::{self, AtomicU16, MILLISECOND};
use crate::shm::{Client, Slot, SlotId, Wait};

/// In the list lock, above its holder's slot: someone sleeps on it.
const CONTENDED: u32 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Want {
    Read,
    Write,
    /// To hear of progress or of a release.
    Watch,
}

impl Want {
    /// What a watcher finds in place of its want if it was a release that woke it.
    pub const RELEASED: u16 = 3;
}

/// The list lock, held. Relaxed accesses below are ordered by it.
pub struct Lists<'r> {
    latch: &'r RawLatch,
    client: Client<'r>,
    woken: SmallVec<[SlotId; 8]>,
    panic: PanicWatch,
}

/// Tells a panic that began after it was made from one that was already unwinding.
struct PanicWatch(bool);

impl PanicWatch {
    fn new() -> Self {
        Self(std::thread::panicking())
    }

    fn has_begun(&self) -> bool {
        !self.0 && std::thread::panicking()
    }
}

/// Takes a waiter out of its list if a panic ends its wait, which runs the user's code: the function
/// that interrupts it, and the subscriber to its warnings.
pub struct Waiting<'r> {
    latch: &'r RawLatch,
    client: Client<'r>,
    panic: PanicWatch,
}

impl<'r> Waiting<'r> {
    pub fn new(latch: &'r RawLatch, client: Client<'r>) -> Self {
        Self { latch, client, panic: PanicWatch::new() }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if self.panic.has_begun() {
            self.latch.lists(self.client).wake_afresh();
        }
    }
}

impl RawLatch {
    pub(super) fn lists<'r>(&'r self, client: Client<'r>) -> Lists<'r> {
        loop {
            match self.try_lists(client) {
                Ok(lists) => return lists,
                Err(holder) => client.region.reaper().check_liveness(Some(holder)),
            }
        }
    }

    /// The list lock, unless its holder seems to be stopped. Sleepers then find out on their ticks.
    pub(super) fn lists_unless_stuck<'r>(&'r self, client: Client<'r>) -> Option<Lists<'r>> {
        const TRIES: usize = 10;
        (0..TRIES).find_map(|_| {
            self.try_lists(client)
                .inspect_err(|&holder| client.region.reaper().check_liveness(Some(holder)))
                .ok()
        })
    }

    /// The list lock, for a client that is about to wait. `None` if it should look at the latch again.
    pub(super) fn lists_within<'r>(
        &'r self,
        client: Client<'r>,
        wait: &mut Wait<'_>,
    ) -> Result<Option<Lists<'r>>> {
        // Before it joins a list, since it could not then leave without the lock.
        client.region.may_block()?;
        let holder = match self.try_lists(client) {
            Ok(lists) => return Ok(Some(lists)),
            Err(holder) => holder,
        };
        // Ticks grow with the clients. Thousands that tried again at once would keep a descheduled
        // holder off the processor.
        let slept = wait.sleep(&self.list_lock, u32::from(holder.0) | CONTENDED, Some(holder));
        // We may have been woken and never take the lock, so pass that on. Relaxed: ticks cover a miss.
        if self.list_lock.load(Relaxed) & CONTENDED == 0 {
            sync::futex_wake(&self.list_lock, 1);
        }
        slept.map(|_| None)
    }

    /// Takes the list lock, or names who kept it for a whole sleep.
    pub(super) fn try_lists<'r>(&'r self, client: Client<'r>) -> Result<Lists<'r>, SlotId> {
        let lock = &self.list_lock;
        let (mut mine, mut round, mut deadline) = (u32::from(client.id.0), 0, None);
        loop {
            // Pairs with the swap in `Lists::drop`.
            let Err(seen) = lock.compare_exchange(0, mine, Acquire, Relaxed) else {
                return Ok(self.lists_held_by(client));
            };
            if sync::spin(&mut round) {
                continue;
            } else if client.region.is_in_attempt() {
                return Err(SlotId(seen as u16));
            }
            // Having slept, we cannot know that nobody else does.
            mine |= CONTENDED;
            if lock.compare_exchange(seen, seen | CONTENDED, Relaxed, Relaxed).is_ok() {
                let time = sync::now();
                let deadline = *deadline.get_or_insert(time + 10 * MILLISECOND);
                if time >= deadline {
                    return Err(SlotId(seen as u16));
                }
                sync::futex_wait(lock, seen | CONTENDED, deadline - time);
            }
        }
    }

    /// The list lock, if a dead `client` left it held.
    pub(super) fn inherit_lists<'r>(&'r self, client: Client<'r>) -> Option<Lists<'r>> {
        // Pairs with the exchange by which the dead client took it.
        (self.list_lock.load(Acquire) as u16 == client.id.0).then(|| self.lists_held_by(client))
    }

    fn lists_held_by<'r>(&'r self, client: Client<'r>) -> Lists<'r> {
        Lists { latch: self, client, woken: SmallVec::new(), panic: PanicWatch::new() }
    }
}

impl<'r> Lists<'r> {
    fn list(&self, want: Want) -> (&'r AtomicU16, u32) {
        match want {
            Want::Watch => (&self.latch.watchers, WATCHED),
            Want::Read | Want::Write => (&self.latch.queue, QUEUED),
        }
    }

    fn slot(&self, id: u16) -> &'r Slot {
        self.client.region.slot(SlotId(id))
    }

    fn want_of(&self, id: u16) -> Want {
        [Want::Read, Want::Write, Want::Watch][usize::from(self.slot(id).wants.load(Relaxed)) % 3]
    }

    /// Puts our own slot in its list, last or first.
    pub fn join(&mut self, want: Want, first: bool) {
        let (id, slot) = (self.client.id.0, self.client.slot);
        let (head, flag) = self.list(want);
        slot.wants.store(want as u16, Relaxed);
        // Both pair with the acquires in `wake_afresh`, which may be under another latch's lock.
        slot.queued_on.store(self.latch.name(self.client.region), Release);
        slot.wake.store(Slot::QUEUED, Release);
        let (next, previous) = match head.load(Relaxed) {
            0 => (id, id),
            next => (next, self.slot(next).previous.load(Relaxed)),
        };
        slot.next.store(next, Relaxed);
        slot.previous.store(previous, Relaxed);
        self.slot(previous).next.store(id, Relaxed);
        kill_point!("latch.linking");
        self.slot(next).previous.store(id, Relaxed);
        if first || next == id {
            head.store(id, Relaxed);
        }
        // Ordered against the subtraction in `RawLatch::release`: either it sees the flag, or our next
        // look at the state sees the release.
        self.latch.state.fetch_or(flag, AcqRel);
    }

    /// Takes our own slot out of its list. False if a waker already has.
    pub fn leave(&mut self) -> bool {
        let queued = self.client.slot.is_queued();
        if queued {
            self.unlink(self.client.id.0);
        }
        self.client.slot.wake.store(Slot::IDLE, Relaxed);
        queued
    }

    fn unlink(&mut self, id: u16) {
        let (head, flag) = self.list(self.want_of(id));
        let (next, previous) = (self.slot(id).next.load(Relaxed), self.slot(id).previous.load(Relaxed));
        self.slot(previous).next.store(next, Relaxed);
        self.slot(next).previous.store(previous, Relaxed);
        if next == id {
            head.store(0, Relaxed);
            self.latch.state.fetch_and(!flag, Relaxed);
        } else if head.load(Relaxed) == id {
            head.store(next, Relaxed);
        }
    }

    /// What the first in the queue wants.
    pub fn first_want(&self) -> Option<Want> {
        let first = self.latch.queue.load(Relaxed);
        (first != 0).then(|| self.want_of(first))
    }

    /// Wakes the first in the queue, which is not empty.
    pub fn wake_first(&mut self) {
        let first = self.latch.queue.load(Relaxed);
        self.unlink(first);
        self.mark_woken(SlotId(first));
    }

    /// Wakes every watcher, and tells them whether the latch was `released`.
    pub fn wake_watchers(&mut self, released: bool) {
        while let first @ 1.. = self.latch.watchers.load(Relaxed) {
            self.unlink(first);
            if released {
                self.slot(first).wants.store(Want::RELEASED, Relaxed);
            }
            self.mark_woken(SlotId(first));
        }
    }

    /// Has every waiter start over, after a client died or panicked: it may have been in a list, or
    /// owed a wake-up. No link is followed, since it may have broken them.
    pub fn wake_afresh(&mut self) {
        // Pairs with the subtraction in `RawLatch::release`.
        self.latch.state.fetch_and(!(WAKING | RESERVED), AcqRel);
        let name = self.latch.name(self.client.region);
        for (id, slot) in self.client.region.slots() {
            // In this order, against the two stores in `join`: a slot that is queued, and then names
            // this latch, is in one of these lists, since it cannot join or leave them meanwhile.
            if slot.is_queued() && slot.queued_on.load(Acquire) == name {
                self.mark_woken(id);
            }
        }
        self.latch.queue.store(0, Relaxed);
        self.latch.watchers.store(0, Relaxed);
        self.latch.state.fetch_and(!(QUEUED | WATCHED), Relaxed);
    }

    fn mark_woken(&mut self, id: SlotId) {
        // Pairs with the acquire in `Slot::is_queued`: the slot's links are its own again.
        self.slot(id.0).wake.store(Slot::WOKEN, Release);
        self.woken.push(id);
    }
}

impl Drop for Lists<'_> {
    fn drop(&mut self) {
        if self.panic.has_begun() {
            self.wake_afresh();
        }
        // Pairs with the exchange in `try_lists`.
        if self.latch.list_lock.swap(0, Release) & CONTENDED != 0 {
            sync::futex_wake(&self.latch.list_lock, 1);
        }
        for id in &self.woken {
            kill_point!("latch.waking");
            sync::futex_wake(&self.slot(id.0).wake, 1);
        }
    }
}
