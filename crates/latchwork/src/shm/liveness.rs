//! Joining a region, leaving it, and noticing that another process has died.
//!
//! A process holds one byte of the region's file. If that byte is free the process is dead, and whoever
//! takes it clears up while holding it. If that one dies too, the next starts over.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::{Region, SlotId};
use crate::error::Context;
use crate::os::kill_point;
use crate::os::sync::{self, MILLISECOND, SECOND, now, shared_now};
use crate::{Error, Result};

/// How many suspects one liveness check asks about. Each question costs O(processes) in the kernel.
const SUSPECTS_PER_CHECK: usize = 32;

// An entry of `processes`. The low half is the process's id, for messages only.
/// The count of arrivals, which tells a process from its successor even if their ids are equal.
const ARRIVAL_SHIFT: u32 = 32;
/// It has been found dead, so whoever holds its byte is only clearing up.
const DEAD: u64 = 1 << 63;

/// Without a timeout, how long a newcomer waits for a place that is about to be free.
const WAIT_FOR_A_PLACE: Duration = Duration::from_secs(60);

struct OnDrop<F: Fn()>(F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Region {
    /// Takes a byte of the region's file, and with it a place among the region's processes.
    pub(super) fn enrol(&self) -> Result<()> {
        let (count, began) = (self.processes.len(), now());
        let start = self.common.process_cursor.fetch_add(1, Relaxed) as usize;
        let entry = ((start as u64) << ARRIVAL_SHIFT | u64::from(std::process::id())) & !DEAD;
        loop {
            let mut is_worth_waiting = false;
            for only_free in [true, false] {
                for index in (0..count).map(|step| (start + step) % count) {
                    if only_free && self.processes[index].load(Relaxed) != 0 {
                        continue;
                    }
                    if self.take_place(index, entry)? {
                        // Each arrival checks on the owners of two slots, so the dead do not pile up.
                        let used = self.slots.used().max(1);
                        (0..2).for_each(|step| self.reap(self.slots.owner((2 * start + step) % used)));
                        return Ok(());
                    }
                    // Relaxed: the lock call orders it after the flag of whoever holds the byte.
                    is_worth_waiting |= matches!(self.processes[index].load(Relaxed), 0 | DEAD..);
                }
            }
            if !(is_worth_waiting && self.wait_for_a_place(began)?) {
                return Err(self.too_many_clients());
            }
        }
    }

    fn take_place(&self, index: usize, entry: u64) -> Result<bool> {
        let _listed = self.list_as_reaping(index);
        if !self.file.try_take_process(index).during("lock", self.path())? {
            return Ok(false);
        }
        self.note_dead(index, self.processes[index].load(Relaxed));
        if !self.clear_up(index) {
            self.file.release_process(index);
            return Ok(false);
        }
        // Pairs with the acquire in `pid`.
        self.processes[index].store(entry, Release);
        self.owner.store(index as u32 + 1, Relaxed);
        Ok(true)
    }

    fn note_dead(&self, index: usize, entry: u64) {
        if entry != 0 {
            // Relaxed: it only decides whether a newcomer waits or is turned away.
            let _ = self.processes[index].compare_exchange(entry, entry | DEAD, Relaxed, Relaxed);
        }
    }

    /// Whether a dead process still has slots or marks, which somebody is about to free.
    pub(super) fn is_clearing_up(&self) -> bool {
        // Pairs with the release in `clear_up`.
        self.processes.iter().any(|entry| entry.load(Acquire) & DEAD != 0)
    }

    /// Sleeps a moment, in a wait that `began` then. False if it has lasted too long.
    pub(super) fn wait_for_a_place(&self, began: u64) -> Result<bool> {
        if self.is_interrupted() {
            return Err(Error::Interrupted);
        }
        let waited = now() - began;
        sync::nap((waited / 4).clamp(MILLISECOND / 5, 20 * MILLISECOND));
        Ok(waited < sync::nanos(self.timeout().unwrap_or(WAIT_FOR_A_PLACE)))
    }

    /// Gives up this process's slots, marks and byte.
    pub(super) fn withdraw(&self) {
        let owner = {
            let _leaving = self.reaping.lock();
            self.owner.swap(0, Relaxed)
        };
        if let Some(index) = (owner as usize).checked_sub(1) {
            self.clear_up(index);
            self.file.release_process(index);
        }
        self.file.end_locks();
    }

    /// Clears up after the process `owner` if it is dead.
    pub(super) fn reap(&self, owner: u32) {
        let index = (owner as usize).wrapping_sub(1);
        if index >= self.processes.len() || owner == self.owner.load(Relaxed) {
            return;
        }
        let entry = self.processes[index].load(Relaxed);
        // A process of which we cannot tell counts as alive.
        if self.file.is_process_taken(index).unwrap_or(true) {
            return;
        }
        // Before we take the byte, or a newcomer would mistake us for its living owner.
        self.note_dead(index, entry);
        let Some(_listed) = self.list_as_reaping(index) else { return };
        if matches!(self.file.try_take_process(index), Ok(true)) {
            let _taken = OnDrop(|| self.file.release_process(index));
            self.clear_up(index);
        }
    }

    /// Keeps this process's other calls of `reap` off a byte. `None` if one is at it already.
    fn list_as_reaping(&self, index: usize) -> Option<impl Drop> {
        let reaping = || self.reaping.lock().unwrap_or_else(PoisonError::into_inner);
        let mut listed = reaping();
        (!listed.contains(&index)).then(|| {
            listed.push(index);
            OnDrop(move || reaping().retain(|&other| other != index))
        })
    }

    pub fn reap_all(&self) {
        for (index, entry) in self.processes.iter().enumerate() {
            if entry.load(Relaxed) != 0 {
                self.reap(index as u32 + 1);
            }
        }
    }

    /// Clears up after the dead among the next few hundred processes, which is all of them unless
    /// there are so many that asking about each would be slow.
    pub fn reap_some(&self) {
        let count = self.processes.len();
        let start = self.common.reap_cursor.load(Relaxed) as usize;
        let attached = (1..=count)
            .map(|step| (start + step) % count)
            .filter(|&index| self.processes[index].load(Relaxed) != 0);
        for index in attached.take(256) {
            self.common.reap_cursor.store(index as u32, Relaxed);
            self.reap(index as u32 + 1);
        }
    }

    /// Clears up after the owner of `slot` if it is dead.
    pub fn reap_owner_of(&self, slot: SlotId) {
        if usize::from(slot.0) < self.slots.used() {
            self.reap(self.slots.owner(slot.0.into()));
        }
    }

    /// Frees all that the previous owner of a byte had. We hold the byte.
    fn clear_up(&self, index: usize) -> bool {
        let owner = index as u32 + 1;
        let Some(pid) = self.pid(owner) else { return true };
        let slots: Vec<_> =
            self.slots.owned_by(owner).map(|slot| self.client_of(SlotId(slot as u16))).collect();
        if slots.iter().any(|client| client.slot.is_involved()) {
            kill_point!("reset.begun");
            if !(self.settings.undertaker)(&slots) {
                return false;
            }
            self.common.resets.fetch_add(1, Relaxed);
            tracing::info!(path = %self.path().display(), pid, "reset the latches of a dead process");
            kill_point!("reset.latches_freed");
        }
        for client in slots {
            client.slot.clear();
            self.slots.free(client.id.0.into());
        }
        for mark in self.marks.owned_by(owner) {
            // Relaxed: `free` releases it.
            self.marks.entries[mark].store(0, Relaxed);
            self.marks.free(mark);
        }
        // Last, so that a death before this has the next taker start over. Pairs with `pid`.
        self.processes[index].store(0, Release);
        true
    }

    /// Looks for a death that could explain a long wait: `holder`'s first, if it is known.
    pub fn check_liveness(&self, holder: Option<SlotId>) {
        let began = shared_now();
        let lease = &self.common.next_liveness_check;
        // Relaxed: the lease only saves work.
        let after = lease.load(Relaxed);
        if sync::is_within(began, after, SECOND)
            || lease.compare_exchange(after, began + 20 * MILLISECOND, Relaxed, Relaxed).is_err()
        {
            return;
        }
        holder.inspect(|&holder| self.reap_owner_of(holder));
        let used = self.slots.used().max(1);
        let start = self.common.liveness_cursor.load(Relaxed) as usize;
        let suspects = (1..=used).map(|step| (start + step) % used).filter(|&index| {
            // A sleeper's only latch is the one that it waits for, so it holds nobody up.
            let slot = &self.slots.entries[index];
            let asleep = slot.waiting_in.load(Relaxed) != 0 && slot.is_queued();
            slot.hold_count() > u32::from(asleep)
        });
        for index in suspects.take(SUSPECTS_PER_CHECK) {
            self.common.liveness_cursor.store(index as u32, Relaxed);
            self.reap(self.slots.owner(index));
        }
        let ended = shared_now();
        lease.store(ended + MILLISECOND + (2 * ended.saturating_sub(began)).min(20 * MILLISECOND), Relaxed);
    }

    pub(super) fn pid(&self, owner: u32) -> Option<u32> {
        // Pairs with the releases in `take_place` and `clear_up`.
        let entry = self.processes.get((owner as usize).checked_sub(1)?)?.load(Acquire);
        (entry != 0).then_some(entry as u32)
    }

    pub fn pid_of(&self, slot: SlotId) -> Option<u32> {
        (usize::from(slot.0) < self.slots.used()).then(|| self.pid(self.slots.owner(slot.0.into())))?
    }

    /// The ids of the attached processes, each as its own PID namespace knows it.
    pub fn pids(&self) -> Vec<u32> {
        (1..=self.processes.len() as u32).filter_map(|owner| self.pid(owner)).collect()
    }

    /// Forgets every process and slot, in a region that outlived them all and perhaps a reboot.
    pub(super) fn forget_everyone(&self) {
        // Relaxed: we hold the open lock, and nobody else is attached.
        let taken = self.processes.iter().filter(|entry| entry.load(Relaxed) != 0);
        taken.for_each(|entry| entry.store(0, Relaxed));
        self.slots.reset(super::Slot::clear);
        self.common.next_liveness_check.store(0, Relaxed);
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.withdraw();
        }
    }
}
