//! Reader slots: a word that one process publishes to all, and that returns to zero when it ends.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Release, SeqCst};

use super::region::Region;
use crate::Result;
use crate::os::sync::AtomicU64;

pub struct ReaderSlot(usize);

/// The reader slots of a region.
#[derive(Clone, Copy)]
pub struct ReaderSlots<'r>(pub &'r Region);

impl<'r> ReaderSlots<'r> {
    pub fn capacity(self) -> usize {
        self.0.reader_slots.entries.len()
    }

    /// `None` if all are taken.
    pub fn claim(self) -> Result<Option<ReaderSlot>> {
        if let Some(index) = self.0.spare_reader_slots.lock().unwrap_or_else(PoisonError::into_inner).pop() {
            return Ok(Some(ReaderSlot(index)));
        }
        Ok(self.0.claim_entry(&self.0.reader_slots, 0, false)?.map(ReaderSlot))
    }

    #[inline]
    pub fn word(self, slot: &ReaderSlot) -> &'r AtomicU64 {
        &self.0.reader_slots.entries[slot.0]
    }

    /// Stops publishing, and keeps the slot.
    pub fn withdraw(self, slot: &ReaderSlot) {
        // Pairs with the load in `published`: what was read under the slot was read before it went.
        self.word(slot).store(0, Release);
    }

    /// Ends a reader slot, which must not be used again. The process keeps a few for its next readers.
    pub fn release(self, slot: &ReaderSlot) {
        /// The models put the region back as it was, and could not put these back.
        const KEPT: usize = if cfg!(models) { 0 } else { 3 };
        if self.0.is_inherited() {
            return;
        }
        self.withdraw(slot);
        let mut spare = self.0.spare_reader_slots.lock().unwrap_or_else(PoisonError::into_inner);
        debug_assert!(!spare.contains(&slot.0), "a reader slot is released twice");
        if spare.len() == KEPT {
            drop(spare);
            return self.0.reader_slots.free(slot.0);
        }
        spare.push(slot.0);
    }

    /// How many entries `published` reads.
    pub fn used(self) -> usize {
        self.0.reader_slots.used()
    }

    /// Each word that is not zero, with its index.
    pub fn published(self) -> impl Iterator<Item = (usize, u64)> {
        // Pairs with the store of whoever publishes the word, and with `release`.
        let words = self.0.reader_slots.entries[..self.used()].iter().map(|word| word.load(SeqCst));
        words.enumerate().filter(|&(_, value)| value != 0)
    }

    /// The id of the process that holds the reader slot at `index`, once any dead holder is reaped.
    pub fn live_holder(self, index: usize) -> Option<u32> {
        self.0.reaper().reap(self.0.reader_slots.owner(index));
        self.0.processes.occupant(self.0.reader_slots.owner(index)?).pid()
    }
}
