//! Joining a region, leaving it, and noticing that another process has died.
//!
//! A process holds one byte of the lock file. To ask whether it lives is to try to take that byte,
//! and whoever gets it clears up while holding it. If that one dies too, the next starts over.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Region, SlotId};
use crate::Result;
use crate::error::Context;
use crate::os::kill_point;
use crate::os::sync::{MILLISECOND, SECOND, now};

/// How many suspects one patrol asks about. Each question costs O(processes) in the kernel.
const SUSPECTS_PER_PATROL: usize = 32;

impl Region {
    /// Takes a byte of the lock file, and with it a place among the region's processes.
    pub(super) fn enrol(&self) -> Result<()> {
        let count = self.processes.len();
        let start = self.common.process_cursor.fetch_add(1, Relaxed) as usize;
        for only_free in [true, false] {
            for index in (0..count).map(|step| (start + step) % count) {
                if only_free && self.processes[index].load(Relaxed) != 0
                    || !self.locks.try_take(index).during("lock", self.path())?
                {
                    continue;
                }
                if !self.clear_up(index) {
                    self.locks.give_back(index);
                    continue;
                }
                // Pairs with the acquire in `pid`.
                self.processes[index].store(std::process::id(), Release);
                self.owner.store(index as u32 + 1, Relaxed);
                // Each arrival checks on the owners of two slots, so the dead do not pile up.
                let used = self.slots.used().max(1);
                (0..2).for_each(|step| self.reap(self.slots.owner((2 * start + step) % used)));
                return Ok(());
            }
        }
        Err(self.too_many_clients())
    }

    /// Gives up this process's slots, marks and byte.
    pub(super) fn withdraw(&self) {
        let owner = {
            let _leaving = self.reaping.lock();
            self.owner.swap(0, Relaxed)
        };
        if let Some(index) = (owner as usize).checked_sub(1) {
            self.clear_up(index);
            self.locks.give_back(index);
        }
    }

    /// Clears up after the process `owner` if it is dead.
    pub(super) fn reap(&self, owner: u32) {
        let index = (owner as usize).wrapping_sub(1);
        if index >= self.processes.len() || owner == self.owner.load(Relaxed) {
            return;
        }
        let reaping = || self.reaping.lock().unwrap_or_else(PoisonError::into_inner);
        {
            let mut reaping = reaping();
            if reaping.contains(&index) {
                return;
            }
            reaping.push(index);
        }
        struct Done<F: Fn()>(F);
        impl<F: Fn()> Drop for Done<F> {
            fn drop(&mut self) {
                (self.0)();
            }
        }
        let _listed = Done(|| reaping().retain(|&other| other != index));
        if matches!(self.locks.try_take(index), Ok(true)) {
            let _taken = Done(|| self.locks.give_back(index));
            self.clear_up(index);
        }
    }

    pub fn reap_all(&self) {
        for (index, pid) in self.processes.iter().enumerate() {
            if pid.load(Relaxed) != 0 {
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
    pub fn patrol(&self, holder: Option<SlotId>) {
        let began = now();
        let lease = &self.common.patrol_after;
        // Relaxed: the lease only saves work. One far ahead was set under another time namespace.
        let after = lease.load(Relaxed);
        if (began..began + SECOND).contains(&after)
            || lease.compare_exchange(after, began + 20 * MILLISECOND, Relaxed, Relaxed).is_err()
        {
            return;
        }
        holder.inspect(|&holder| self.reap_owner_of(holder));
        let used = self.slots.used().max(1);
        let start = self.common.patrol_cursor.load(Relaxed) as usize;
        let suspects = (1..=used).map(|step| (start + step) % used).filter(|&index| {
            // A sleeper's only latch is the one that it waits for, so it holds nobody up.
            let slot = &self.slots.entries[index];
            let asleep = slot.waiting_in.load(Relaxed) != 0 && slot.is_queued();
            slot.hold_count() > u32::from(asleep)
        });
        for index in suspects.take(SUSPECTS_PER_PATROL) {
            self.common.patrol_cursor.store(index as u32, Relaxed);
            self.reap(self.slots.owner(index));
        }
        let ended = now();
        lease.store(ended + MILLISECOND + (2 * (ended - began)).min(20 * MILLISECOND), Relaxed);
    }

    pub(super) fn pid(&self, owner: u32) -> Option<u32> {
        // Pairs with the releases in `enrol` and `clear_up`.
        let pid = self.processes.get((owner as usize).checked_sub(1)?)?.load(Acquire);
        (pid != 0).then_some(pid)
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
        // Relaxed: we hold the door, and nobody else is attached.
        self.processes.iter().filter(|pid| pid.load(Relaxed) != 0).for_each(|pid| pid.store(0, Relaxed));
        self.slots.reset(super::Slot::clear);
        self.common.patrol_after.store(0, Relaxed);
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.withdraw();
        }
    }
}
