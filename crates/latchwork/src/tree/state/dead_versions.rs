//! Which leaves may hold dead versions, so that vacuum need not read the rest.
//!
//! A leaf that is written prunes itself when it needs room. One that holds tombstones or superseded
//! overflow values may never be written again, so it gets a bit here.
//!
//! Rules:
//! 1. The bits are hints: one that is wrongly set costs a look. Each checkpoint keeps a coarse copy,
//!    and redo sets the rest again.
//! 2. No death loses a bit. Vacuum says which bit it is about to clear, and the next sets it again.
//! 3. `any` is set after a bit is, and cleared before the bits are read. Both are `SeqCst`, so either
//!    `refresh_any` finds the bit or `set` finds `any` clear.
//!
//! It touches only its own words.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::os::sync::{AtomicU32, AtomicU64};
use crate::pool::PageId;
use crate::shm::{CacheLine, shared_struct};
use crate::tree::page::address::PageNo;

/// Pages this far apart share a bit.
pub const BITS: usize = 1 << 20;
const WORD_BITS: usize = u64::BITS as usize;

shared_struct! {
    pub struct DeadVersionMap {
        /// Not zero if any bit may be set.
        any: CacheLine<AtomicU32>,
        /// One more than the bit that vacuum has cleared and not yet seen to, or zero. `SeqCst` keeps
        /// each store on its side of the change to the bit.
        in_progress: AtomicU32,
        words: [AtomicU64; BITS / WORD_BITS],
    }
}

impl DeadVersionMap {
    /// Has vacuum look at `page`, unless it is an allocation map.
    pub fn insert(&self, page: PageId) {
        if let Some(page) = PageNo::of(page) {
            self.set(page.0 as usize % BITS);
        }
    }

    pub fn set(&self, bit: usize) {
        let (word, mask) = (&self.words[bit / WORD_BITS], 1 << (bit % WORD_BITS));
        if word.load(SeqCst) & mask == 0 {
            word.fetch_or(mask, SeqCst);
        }
        // Even if the bit was set: whoever set it may have died before this. Pairs with `refresh_any`.
        if self.any.load(SeqCst) == 0 {
            self.any.store(1, SeqCst);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        // Relaxed: it only decides when vacuum runs.
        self.any.load(Relaxed) == 0
    }

    /// The bits that are set, in order.
    pub fn set_bits(&self) -> impl Iterator<Item = usize> {
        self.words.iter().enumerate().flat_map(|(index, word)| {
            // Pairs with the `fetch_or` in `set`.
            let word = word.load(SeqCst);
            let bits_to_try = if word == 0 { 0 } else { WORD_BITS };
            (0..bits_to_try).filter(move |bit| word & (1 << bit) != 0).map(move |bit| index * WORD_BITS + bit)
        })
    }

    /// Sets the bit again that a vacuum was seeing to when it died, if one did.
    pub fn restore_abandoned_bit(&self) {
        // Pairs with the store in `begin_vacuum_of`.
        if let Some(bit) = self.in_progress.load(SeqCst).checked_sub(1) {
            self.set(bit as usize);
        }
    }

    /// Clears `bit`, so that a write from here on sets it again. One client at a time.
    pub fn begin_vacuum_of(&self, bit: usize) {
        // Pairs with the load in `restore_abandoned_bit`.
        self.in_progress.store(bit as u32 + 1, SeqCst);
        self.words[bit / WORD_BITS].fetch_and(!(1 << (bit % WORD_BITS)), SeqCst);
    }

    pub fn end_vacuum_of(&self, bit: usize) {
        debug_assert_eq!(self.in_progress.load(Relaxed), bit as u32 + 1, "two clients vacuum at once");
        // Pairs with the load in `restore_abandoned_bit`.
        self.in_progress.store(0, SeqCst);
    }

    /// Makes `is_empty` true, if no bit is set.
    pub fn refresh_any(&self) {
        // Pairs with the load of `any` in `set`.
        self.any.store(0, SeqCst);
        if self.set_bits().next().is_some() {
            self.any.store(1, SeqCst);
        }
    }
}
