//! Which leaves may hold dead versions, so that vacuum need not read the rest; and whether a pass of
//! vacuum is wanted at all.
//!
//! A leaf that is written prunes itself when it needs room. One that holds tombstones or superseded
//! overflow values may never be written again, so it gets a bit here. If a lasting snapshot pins them,
//! vacuum *parks* that bit in a second map.
//!
//! Rules:
//! 1. The bits are hints: one that is wrongly set costs a look. Each checkpoint keeps a coarse copy,
//!    and redo sets the rest again.
//! 2. No death loses a bit. Vacuum says which bit it is about to clear, and the next sets it again.
//! 3. A pass is requested after its work can be seen, and the request is put in doubt before vacuum
//!    looks for work. Both are `SeqCst`, so either vacuum finds the work or the request stands.
//!
//! It touches only its own words.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::Result;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::pool::PageId;
use crate::shm::{CacheLine, Region, shared_struct};
use crate::tree::page::address::PageNo;

/// Pages this far apart share a bit.
pub const BITS: usize = if cfg!(models) { 1 << 11 } else { 1 << 20 };
const WORD_BITS: usize = u64::BITS as usize;

// The values of `request`.
const NONE: u32 = 0;
const WANTED: u32 = 1;
const IN_DOUBT: u32 = 2;

shared_struct! {
    pub struct DeadVersionMap {
        request: CacheLine<AtomicU32>,
        /// One more than the bit that vacuum has cleared and not yet seen to, or zero. `SeqCst` keeps
        /// each store on its side of the change to the bit.
        in_progress: AtomicU32,
        /// Not zero if anything is parked. Only vacuum writes this and `parked`, and `SeqCst` keeps its
        /// stores in order for whoever follows its death.
        has_parked: AtomicU32,
        words: [AtomicU64; BITS / WORD_BITS],
        parked: [AtomicU64; BITS / WORD_BITS],
    }
}

fn word_and_mask(bit: usize) -> (usize, u64) {
    (bit / WORD_BITS, 1 << (bit % WORD_BITS))
}

fn bit_of(page: PageId) -> Option<usize> {
    PageNo::of(page).map(|page| page.0 as usize % BITS)
}

/// The bits that are set in `words`, the first of which has the index `first_word`.
fn bits_in(first_word: usize, words: impl Iterator<Item = u64>) -> impl Iterator<Item = usize> {
    (first_word..).zip(words).filter(|&(_, word)| word != 0).flat_map(|(index, word)| {
        (0..WORD_BITS).filter(move |bit| word & (1 << bit) != 0).map(move |bit| index * WORD_BITS + bit)
    })
}

impl DeadVersionMap {
    /// The bytes that are touched only while something is parked.
    pub const DEFERRED: Range<usize> = std::mem::offset_of!(Self, parked)..size_of::<Self>();

    /// Has vacuum look at `page`, unless it is an allocation map.
    pub fn insert(&self, page: PageId) {
        bit_of(page).inspect(|&bit| self.set(bit));
    }

    pub fn set(&self, bit: usize) {
        let (word, mask) = word_and_mask(bit);
        if self.words[word].load(SeqCst) & mask == 0 {
            self.words[word].fetch_or(mask, SeqCst);
        }
        // Even if the bit was set: whoever set it may have died before this.
        self.request_pass();
    }

    pub fn request_pass(&self) {
        // Pairs with the store in `withdraw_request_unless`.
        if self.request.load(SeqCst) != WANTED {
            self.request.store(WANTED, SeqCst);
        }
    }

    #[inline]
    pub fn is_pass_wanted(&self) -> bool {
        // Relaxed: it only decides when vacuum runs.
        self.request.load(Relaxed) != NONE
    }

    /// The first bit that is set, from `first` on.
    pub fn next_set(&self, first: usize) -> Option<usize> {
        let first_word = first / WORD_BITS;
        // Pairs with the `fetch_or` in `set`.
        let words = self.words[first_word..].iter().map(|word| word.load(SeqCst));
        bits_in(first_word, words).find(|&bit| bit >= first)
    }

    /// The bits that are set or parked, in order. Nobody is vacuuming.
    pub fn all_bits(&self) -> Vec<usize> {
        let in_progress = self.in_progress.load(SeqCst).checked_sub(1).map(|bit| bit as usize);
        let has_parked = self.has_parked();
        let parked = self.parked.iter().map(|parked| if has_parked { parked.load(SeqCst) } else { 0 });
        let words = parked.zip(&self.words).map(|(parked, set)| parked | set.load(SeqCst));
        let mut bits: Vec<_> = bits_in(0, words).chain(in_progress).collect();
        bits.sort_unstable();
        bits
    }

    /// Sets the bit again that a vacuum was seeing to when it died, if one did.
    pub fn restore_abandoned_bit(&self) {
        // Pairs with the store in `begin_vacuum_of`.
        if let Some(bit) = self.in_progress.load(SeqCst).checked_sub(1) {
            self.set(bit as usize);
            self.in_progress.store(0, SeqCst);
        }
    }

    /// Clears `bit`, so that a write from here on sets it again. One client at a time.
    pub fn begin_vacuum_of(&self, bit: usize) {
        let (word, mask) = word_and_mask(bit);
        // Pairs with the load in `restore_abandoned_bit`.
        self.in_progress.store(bit as u32 + 1, SeqCst);
        self.words[word].fetch_and(!mask, SeqCst);
    }

    pub fn end_vacuum_of(&self, bit: usize) {
        debug_assert_eq!(self.in_progress.load(Relaxed), bit as u32 + 1, "two clients vacuum at once");
        // Pairs with the load in `restore_abandoned_bit`.
        self.in_progress.store(0, SeqCst);
    }

    /// Parks a leaf or, with `None`, only notes that something is parked. False if there is no memory for that.
    pub fn park(&self, region: &Region, page: Option<PageId>) -> bool {
        if !self.has_parked() && !region.space.has_room_for(&self.parked) {
            return false;
        }
        self.has_parked.store(1, SeqCst);
        if let Some((word, mask)) = page.and_then(bit_of).map(word_and_mask) {
            self.parked[word].fetch_or(mask, SeqCst);
        }
        true
    }

    pub fn has_parked(&self) -> bool {
        self.has_parked.load(SeqCst) != 0
    }

    /// Has vacuum look again at all that is parked.
    pub fn unpark(&self) {
        assert!(self.has_parked(), "the parked bits may have no space");
        self.request_pass();
        for (parked, set) in
            self.parked.iter().zip(&self.words).filter(|(parked, _)| parked.load(SeqCst) != 0)
        {
            set.fetch_or(parked.load(SeqCst), SeqCst);
            parked.store(0, SeqCst);
        }
        self.has_parked.store(0, SeqCst);
    }

    /// Makes `is_pass_wanted` false, unless a bit is set or `has_other_work`.
    pub fn withdraw_request_unless(&self, has_other_work: impl FnOnce() -> Result<bool>) -> Result<()> {
        // Pairs with the load in `request_pass`.
        self.request.store(IN_DOUBT, SeqCst);
        if self.next_set(0).is_none() && !has_other_work()? {
            let _ = self.request.compare_exchange(IN_DOUBT, NONE, SeqCst, SeqCst);
        }
        Ok(())
    }
}
