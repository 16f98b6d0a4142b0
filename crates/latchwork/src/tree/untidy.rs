//! Finding the leaves that need tidying, and tidying them.
//!
//! A leaf that is written prunes itself when it needs room. One that holds tombstones or superseded
//! overflow values may never be written again, so it gets a bit here. The bits are hints: a wrong
//! one costs a look. Each checkpoint keeps a coarse copy, and redo sets the rest again.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::gate::Writer;
use super::node::{Still, Target};
use super::prune::Pruning;
use super::space::{self, GROUP, PageNo};
use super::{Access, Tree};
use crate::disk::format::{read, write};
use crate::os::kill_point;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::pool::{Heat, Note, PAGE_SIZE, PageId};
use crate::shm::{Line, shared_struct};
use crate::{Error, Result};

/// Pages this far apart share a bit.
const BITS: usize = 1 << 20;

// The checkpoint's note: the count of loose pages (u64), the scale (u8), and from `COARSE` on a bit
// for each two-to-the-scale bits here.
const SCALE: usize = 8;
const COARSE: usize = 128;
const COARSE_BITS: usize = (size_of::<Note>() - COARSE) * 8;

shared_struct! {
    pub struct Untidy {
        /// Set after a bit is, and cleared before the bits are read. Both are `SeqCst`.
        any: Line<AtomicU32>,
        /// One more than the bit that a tidier has cleared and not yet seen to, in case it dies.
        taken: AtomicU32,
        words: [AtomicU64; BITS / 64],
    }
}

impl Untidy {
    fn set(&self, bit: usize) {
        let (word, mask) = (&self.words[bit % BITS / 64], 1 << (bit % 64));
        if word.load(SeqCst) & mask == 0 {
            word.fetch_or(mask, SeqCst);
        }
        // Even if the bit was set: whoever set it may have died before this.
        if self.any.load(SeqCst) == 0 {
            self.any.store(1, SeqCst);
        }
    }

    fn bits(&self) -> impl Iterator<Item = usize> {
        let words =
            self.words.iter().map(|word| word.load(SeqCst)).enumerate().filter(|&(_, word)| word != 0);
        words.flat_map(|(at, word)| {
            (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| at * 64 + bit)
        })
    }
}

impl Tree {
    pub(super) fn mark_untidy(&self, page: PageId) {
        PageNo::of(page).inspect(|page| self.state.untidy.set(page.0 as usize));
    }

    #[inline]
    pub fn is_untidy(&self) -> bool {
        self.state.untidy.any.load(Relaxed) != 0
    }

    /// What a checkpoint keeps of the work that is left to do.
    pub(super) fn note(&self) -> Note {
        let mut note: Note = [0; _];
        write(&mut note, 0, self.state.space.loose.load(Relaxed));
        let bits: Vec<_> = self.state.untidy.bits().collect();
        let scale = bits.last().map_or(0, |last| (last / COARSE_BITS + 1).next_power_of_two().ilog2());
        note[SCALE] = scale as u8;
        bits.iter().map(|bit| bit >> scale).for_each(|bit| note[COARSE + bit / 8] |= 1 << (bit % 8));
        note
    }

    pub(super) fn restore_note(&self, note: &Note) {
        self.state.space.loose.store(read::<u64>(note, 0).min(u32::MAX.into()), Relaxed);
        let scale = u32::from(note[SCALE]).min((BITS / COARSE_BITS).ilog2());
        let coarse = (0..COARSE_BITS).filter(|bit| note[COARSE + bit / 8] >> (bit % 8) & 1 == 1);
        coarse.flat_map(|bit| bit << scale..(bit + 1) << scale).for_each(|bit| self.state.untidy.set(bit));
    }
}

impl Access<'_> {
    /// Tidies each marked leaf, until `go_on` says no or the gate closes. One client at a time.
    pub fn tidy_all(self, go_on: &dyn Fn() -> bool) -> Result<()> {
        let untidy = &self.tree.state.untidy;
        let Some(writer) = self.writer().filter(|_| self.tree.is_untidy()) else { return Ok(()) };
        self.refresh_horizon()?;
        let pages = self.map_count()? as usize * GROUP;
        // `SeqCst` keeps each store to `taken` on its side of the change to the bit.
        untidy.taken.load(SeqCst).checked_sub(1).inspect(|&bit| untidy.set(bit as usize));
        for bit in untidy.bits() {
            if !go_on() || !writer.may_write() {
                return Ok(());
            }
            untidy.taken.store(bit as u32 + 1, SeqCst);
            untidy.words[bit / 64].fetch_and(!(1 << (bit % 64)), SeqCst);
            kill_point!("tree.tidying");
            let tidied =
                (bit..pages).step_by(BITS).try_for_each(|page| writer.tidy_page(PageNo(page as u32)));
            if tidied.is_err() || !writer.may_write() {
                untidy.set(bit);
            }
            untidy.taken.store(0, SeqCst);
            tidied?;
        }
        untidy.any.store(0, SeqCst);
        if untidy.bits().next().is_some() {
            untidy.any.store(1, SeqCst);
        }
        Ok(())
    }
}

impl Writer<'_> {
    fn tidy_page(self, page: PageNo) -> Result<()> {
        let (map, bit) = (space::map_id(page.0 / GROUP as u32), page.0 as usize % GROUP);
        // Not validated: it only saves reading a page that is free.
        if self.pages().glance(map, Heat::Warm)?.view().u8_at(space::BITS_AT + bit / 8) >> (bit % 8) & 1 == 0
        {
            return Ok(());
        }
        let mut copy = [0; PAGE_SIZE];
        match self.copy_surely(page.id(), Heat::Cold, &mut copy) {
            // It may be allocated to a value and not yet written. Real damage is for readers to report.
            Err(Error::Damaged { .. }) => return Ok(()),
            other => other?,
        }
        let leaf = Still::new(&copy);
        if leaf.level() == Some(0) { self.tidy(leaf.lower()) } else { Ok(()) }
    }

    /// Prunes the leaf of `target`, and merges it if that leaves it sparse.
    pub(super) fn tidy(self, target: Target<'_>) -> Result<()> {
        let leaf = || self.descend(target, 0, super::search::Side::From, Heat::Cold);
        // A merge can bring a key's versions together, or give a page the neighbour that it lacked.
        while self.may_write() && (self.prune(&leaf()?, Pruning::Unseen)? || self.merge_around(target)?) {}
        let (id, mut copy) = (leaf()?.id, [0; PAGE_SIZE]);
        self.copy_surely(id, Heat::Cold, &mut copy)?;
        if Still::new(&copy).is_untidy() {
            self.tree.mark_untidy(id);
        }
        Ok(())
    }
}
