//! Recovering from the death of a process, while the others carry on.
//!
//! The steps follow each other down this file: a waiter [checks liveness](Reaper::check_liveness),
//! finds a process's byte free, takes it, has the dead one's latches reset, and frees its slots.
//!
//! That is all that must happen at once. Whatever a reset latch guards still shows that it was left
//! unfinished, and the next client to need it repairs it: a hole in the log, a torn page, a batch of
//! pages in flight, a large commit. The design page names the file of each.
//!
//! Rules:
//! 1. A process is alive while it holds its byte of the region's file. Nothing else decides that.
//! 2. Whoever takes a byte, to reap or to use it, first frees all that its last owner had.
//! 3. Every step can be repeated, and the entry is vacated last. So a reaper may die too.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use super::claim_table::ClaimTable;
use super::layout::{CacheLine, shared_struct};
use super::processes::{Occupant, ProcessNo, ProcessTable};
use super::region_file::RegionFile;
use super::slot::{Slot, SlotId};
use crate::Result;
use crate::error::Context;
use crate::os::kill_point;
use crate::os::sync::{self, AtomicU32, AtomicU64, MILLISECOND, SECOND, shared_now};

/// How many suspects one check asks about. Each question costs O(processes) in the kernel.
const SUSPECTS_PER_CHECK: usize = 32;
const LONGEST_BETWEEN_CHECKS: u64 = 20 * MILLISECOND;

shared_struct! {
    /// Relaxed throughout: these only save and spread work.
    pub struct ReaperState {
        /// No waiter checks liveness before this time.
        next_check: AtomicU64,
        last_suspect: AtomicU32,
        pub arrivals: AtomicU32,
        last_reaped: AtomicU32,
        /// Processes that died holding, or waiting for, a latch.
        pub resets: AtomicU64,
    }
}

/// The latches of a region, of which this layer knows nothing else.
pub trait Latches {
    /// Frees those that the `dead` held or waited for. False if it must be tried again later.
    fn reset(&self, dead: &[SlotId]) -> bool;
}

#[derive(Clone, Copy)]
pub struct Reaper<'r> {
    pub(super) state: &'r ReaperState,
    pub(super) file: &'r RegionFile,
    pub(super) processes: &'r ProcessTable,
    pub(super) slots: &'r ClaimTable<Slot>,
    pub(super) reader_slots: &'r ClaimTable<CacheLine<AtomicU64>>,
    pub(super) latches: &'r dyn Latches,
    /// If not, it only notes a death, since resetting a latch may mean waiting for a stopped process.
    pub(super) may_block: bool,
    pub(super) path: &'r Path,
}

impl<'r> Reaper<'r> {
    /// Looks for a death that could explain a long wait: `holder`'s first, if it is known. All the
    /// region's waiters together do this at most once a millisecond.
    pub fn check_liveness(self, holder: Option<SlotId>) {
        let (began, next_check) = (shared_now(), &self.state.next_check);
        let due = next_check.load(Relaxed);
        if !self.may_block
            || sync::is_within(began, due, SECOND)
            || next_check.compare_exchange(due, began + LONGEST_BETWEEN_CHECKS, Relaxed, Relaxed).is_err()
        {
            return;
        }
        if let Some(holder) = holder {
            self.reap_owner_of(holder);
        }
        for index in self.suspects().take(SUSPECTS_PER_CHECK) {
            self.state.last_suspect.store(index as u32, Relaxed);
            self.reap(self.slots.owner(index));
        }
        let ended = shared_now();
        let rest = (2 * ended.saturating_sub(began)).min(LONGEST_BETWEEN_CHECKS);
        next_check.store(ended + MILLISECOND + rest, Relaxed);
    }

    /// The slots that could be holding someone up, from where the last check ended.
    fn suspects(self) -> impl Iterator<Item = usize> {
        let (used, last) = (self.slots.used().max(1), self.state.last_suspect.load(Relaxed) as usize);
        (1..=used)
            .map(move |step| (last + step) % used)
            .filter(move |&index| self.slots.entries[index].may_block_others())
    }

    /// Reaps the owner of `slot` if it is dead.
    pub fn reap_owner_of(self, slot: SlotId) {
        self.reap(self.slots.owner(slot.0.into()));
    }

    /// Reaps `process` if it is dead.
    pub(super) fn reap(self, process: Option<ProcessNo>) {
        let is_another =
            |process: &ProcessNo| process.0 < self.processes.len() && Some(*process) != self.processes.own();
        let Some(process) = process.filter(is_another) else { return };
        let occupant = self.processes.occupant(process);
        // A process of which we cannot tell counts as alive.
        if self.file.is_process_taken(process.0).unwrap_or(true) {
            return;
        }
        // Before we take the byte, or a newcomer would mistake us for its living owner.
        self.processes.note_dead(process, occupant);
        if self.may_block
            && let Ok(Some(byte)) = self.take_byte(process)
        {
            self.free_all_of(&byte);
        }
    }

    /// `None` if a process holds it, or another of our threads.
    fn take_byte(self, process: ProcessNo) -> Result<Option<HeldByte<'r>>> {
        let mut being_reaped = self.processes.being_reaped();
        if being_reaped.contains(&process) {
            return Ok(None);
        }
        being_reaped.push(process);
        drop(being_reaped);
        let mut byte = HeldByte { reaper: self, process, must_release: false };
        byte.must_release = self.file.try_take_process(process.0).during("lock", self.path)?;
        Ok(byte.must_release.then_some(byte))
    }

    /// Frees all that the last owner of a byte had. False if it must be tried again later.
    fn free_all_of(self, &HeldByte { process, .. }: &HeldByte<'_>) -> bool {
        let Some(pid) = self.processes.occupant(process).pid() else { return true };
        let slots: Vec<_> = self.slots.owned_by(process).map(|index| SlotId(index as u16)).collect();
        if !self.reset_latches(&slots, pid) {
            return false;
        }
        for slot in slots {
            self.free_slot(slot.0.into());
        }
        for index in self.reader_slots.owned_by(process) {
            // Relaxed: `free` releases it.
            self.reader_slots.entries[index].store(0, Relaxed);
            self.reader_slots.free(index);
        }
        self.processes.vacate(process);
        true
    }

    fn reset_latches(self, dead: &[SlotId], pid: u32) -> bool {
        if !dead.iter().any(|slot| self.slots.entries[usize::from(slot.0)].is_involved()) {
            return true;
        }
        kill_point!("reset.begun");
        if !self.latches.reset(dead) {
            return false;
        }
        self.state.resets.fetch_add(1, Relaxed);
        tracing::info!(path = %self.path.display(), pid, "reset the latches of a dead process");
        kill_point!("reset.latches_freed");
        true
    }

    fn free_slot(self, index: usize) {
        self.slots.entries[index].clear();
        self.slots.free(index);
    }

    // Nobody waits for a process that holds no latch. These find its death too.

    pub fn reap_all(self) {
        self.occupied_from(0).for_each(|process| self.reap(Some(process)));
    }

    /// Reaps the dead among the next few hundred processes, which is all of them unless there are so
    /// many that asking about each would be slow.
    pub fn reap_some(self) {
        const AT_ONCE: usize = 256;
        for process in self.occupied_from(self.state.last_reaped.load(Relaxed) as usize + 1).take(AT_ONCE) {
            self.state.last_reaped.store(process.0 as u32, Relaxed);
            self.reap(Some(process));
        }
    }

    fn occupied_from(self, first: usize) -> impl Iterator<Item = ProcessNo> {
        self.processes
            .places_from(first)
            .filter(move |&process| !self.processes.occupant(process).is_nobody())
    }

    // A process's own arrival and departure go through the same steps.

    /// Makes the place `process` our own, if it is free or its owner is dead.
    pub(super) fn take_place(self, process: ProcessNo, occupant: Occupant) -> Result<bool> {
        let Some(mut byte) = self.take_byte(process)? else { return Ok(false) };
        self.processes.note_dead(process, self.processes.occupant(process));
        if !self.free_all_of(&byte) {
            return Ok(false);
        }
        self.processes.occupy(process, occupant);
        byte.must_release = false;
        Ok(true)
    }

    /// Says that this process is leaving. True if a live one has not said so.
    pub(super) fn announce_leaving(self) -> bool {
        let (processes, Some(own)) = (self.processes, self.processes.own()) else { return false };
        processes.note_leaving(own);
        let mut others = processes.places_from(own.0).map(|process| (process, processes.occupant(process)));
        others.any(|(process, occupant)| {
            // A reaper may hold the byte, but changes the entry first.
            occupant.is_staying()
                && self.file.is_process_taken(process.0).unwrap_or(false)
                && processes.occupant(process) == occupant
        })
    }

    /// Gives up this process's slots, reader slots and byte.
    pub(super) fn leave_place(self) {
        if let Some(process) = self.processes.disown() {
            self.free_all_of(&HeldByte { reaper: self, process, must_release: true });
        }
        self.file.end_locks();
    }

    /// Forgets every process and slot, in a region that outlived them all and perhaps a reboot. The
    /// open lock is held, and nobody else is attached.
    pub(super) fn forget_everyone(self) {
        self.occupied_from(0).for_each(|process| self.processes.vacate(process));
        (0..self.slots.used()).for_each(|index| self.free_slot(index));
        self.state.next_check.store(0, Relaxed);
    }
}

/// A process's byte of the region's file, held by this thread.
struct HeldByte<'r> {
    reaper: Reaper<'r>,
    process: ProcessNo,
    must_release: bool,
}

impl Drop for HeldByte<'_> {
    fn drop(&mut self) {
        if self.must_release {
            self.reaper.file.release_process(self.process.0);
        }
        self.reaper.processes.being_reaped().retain(|&other| other != self.process);
    }
}
