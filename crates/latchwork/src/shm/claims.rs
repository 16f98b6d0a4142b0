//! Tables whose entries a process claims, and loses when it dies: the slots and the marks.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, PoisonError};

use super::{CacheLine, Layout, Mapped, Offset, Region, Shareable, shared_struct};
use crate::error::Commas;
use crate::os::map::Mapping;
use crate::os::sync::{AtomicU32, AtomicU64, now};
use crate::{Error, Result};

/// Entries are given space this many at a time.
const BATCH: usize = 128;
/// And, while there is room, this many ahead of need, in case the filesystem fills up.
pub const HEADROOM: usize = 512;
/// Beside an entry's owner: it is taken for one piece of the library's own work.
const BRIEFLY: u32 = 1 << 31;

shared_struct! {
    struct Extent {
        /// No entry at or past this index has ever been claimed.
        used: AtomicU32,
        /// Entries below this index have space.
        backed: AtomicU32,
    }
}

pub struct ClaimTableOffsets<T>(Offset<CacheLine<Extent>>, Offset<[AtomicU32]>, Offset<[T]>);

impl<T: Shareable> ClaimTableOffsets<T> {
    pub fn lay_out(layout: &mut Layout, count: usize) -> Self {
        Self(layout.one(), layout.many(count), layout.many_lazy(count, BATCH))
    }

    pub fn within(&self, mapping: &Arc<Mapping>) -> ClaimTable<T> {
        ClaimTable {
            extent: self.0.within(mapping),
            owners: self.1.within(mapping),
            entries: self.2.within(mapping),
        }
    }
}

pub struct ClaimTable<T> {
    extent: Mapped<CacheLine<Extent>>,
    /// Each entry's `Region::owner`, or zero.
    owners: Mapped<[AtomicU32]>,
    pub entries: Mapped<[T]>,
}

impl<T> ClaimTable<T> {
    #[inline]
    pub fn used(&self) -> usize {
        // Pairs with the `fetch_max` in `claim`: a scan covers every entry stored to before it.
        (self.extent.used.load(SeqCst) as usize).min(self.owners.len())
    }

    pub fn owner(&self, index: usize) -> u32 {
        // Pairs with the exchange in `claim`.
        self.owners[index].load(Acquire) & !BRIEFLY
    }

    pub fn owned_by(&self, owner: u32) -> impl Iterator<Item = usize> {
        (0..self.used()).filter(move |&index| self.owner(index) == owner)
    }

    /// Takes the lowest free entry from `first` on. If there is none, clears up after the dead, and
    /// waits for any entry that is about to be free. One taken `briefly` is worth waiting for.
    pub fn claim(&self, region: &Region, first: usize, briefly: bool) -> Result<Option<usize>> {
        let owner = region.owner.load(Relaxed) | if briefly { BRIEFLY } else { 0 };
        let (mut began, mut is_worth_waiting) = (None, false);
        loop {
            for (index, entry) in self.owners.iter().enumerate().skip(first) {
                let mut found = entry.load(Relaxed);
                if found == 0 {
                    self.back(region, index)?;
                    self.reserve(region, index + HEADROOM);
                    // Pairs with the load in `used`. Before the claim, so that a reaper's scan
                    // reaches whatever we own.
                    self.extent.used.fetch_max(index as u32 + 1, SeqCst);
                    // Pairs with the store in `free`.
                    match entry.compare_exchange(0, owner, AcqRel, Relaxed) {
                        Ok(_) => return Ok(Some(index)),
                        Err(taken) => found = taken,
                    }
                }
                is_worth_waiting |= found & BRIEFLY != 0;
            }
            match began {
                None => began = Some(now()),
                Some(began) if is_worth_waiting && region.wait_for_a_place(began)? => {}
                Some(_) => return Ok(None),
            }
            region.reap_all();
            is_worth_waiting = region.is_clearing_up();
        }
    }

    fn backed(&self) -> usize {
        // Relaxed: the kernel orders the claim against the page faults that follow.
        (self.extent.backed.load(Relaxed) as usize).max(BATCH)
    }

    /// The bytes that have yet to be given space.
    pub fn unbacked(&self) -> usize {
        self.entries.len().saturating_sub(self.backed()) * size_of::<T>()
    }

    /// Gives space to the first `count` entries now, if there is room.
    pub fn reserve(&self, region: &Region, count: usize) -> bool {
        self.back(region, count.min(self.entries.len()) - 1).is_ok()
    }

    fn back(&self, region: &Region, index: usize) -> Result<()> {
        let backed = self.backed();
        if index >= backed {
            let fresh = &self.entries[backed..(index + BATCH).min(self.entries.len())];
            region.claim_for_clients(fresh, size_of_val(fresh))?;
            self.extent.backed.fetch_max((backed + fresh.len()) as u32, Relaxed);
        }
        Ok(())
    }

    /// Frees and clears every entry. Nobody else is attached.
    pub fn reset(&self, clear: impl Fn(&T)) {
        for index in 0..self.used() {
            clear(&self.entries[index]);
            self.free(index);
        }
    }

    pub fn free(&self, index: usize) {
        // Pairs with the exchange in `claim`.
        self.owners[index].store(0, Release);
    }
}

/// A word that one process publishes to all, and that returns to zero when the process ends.
pub struct ReaderSlot(usize);

impl Region {
    pub fn claim_mark(&self) -> Result<ReaderSlot> {
        if let Some(index) = self.spare_marks.lock().unwrap_or_else(PoisonError::into_inner).pop() {
            return Ok(ReaderSlot(index));
        }
        self.marks.claim(self, 0, false)?.map(ReaderSlot).ok_or_else(|| {
            let limit = self.marks.entries.len();
            let detail = format!(
                "too many open snapshots, iterators and transactions; the limit is {}, four for each of `max_clients`",
                Commas(limit)
            );
            Error::limit(self.path(), limit, detail)
        })
    }

    #[inline]
    pub fn mark(&self, mark: &ReaderSlot) -> &AtomicU64 {
        &self.marks.entries[mark.0]
    }

    /// Ends a mark, which must not be used again.
    pub fn release_mark(&self, mark: &ReaderSlot) {
        const KEPT: usize = 3;
        if self.is_inherited() {
            return;
        }
        // Pairs with the load in `marks`: what was read under the mark was read before it went.
        self.mark(mark).store(0, Release);
        let mut spare = self.spare_marks.lock().unwrap_or_else(PoisonError::into_inner);
        if spare.len() < KEPT { spare.push(mark.0) } else { self.marks.free(mark.0) }
    }

    /// How many entries a pass over the marks reads.
    pub fn marks_used(&self) -> usize {
        self.marks.used()
    }

    /// Each mark that is not zero, with its index.
    pub fn marks(&self) -> impl Iterator<Item = (usize, u64)> {
        // Pairs with the store of whoever publishes the mark, and with `release_mark`.
        let values = self.marks.entries[..self.marks.used()].iter().map(|mark| mark.load(SeqCst));
        values.enumerate().filter(|&(_, value)| value != 0)
    }

    /// The id of the process that holds the mark at `index`, once any dead holder is cleared away.
    pub fn live_holder_of_mark(&self, index: usize) -> Option<u32> {
        self.reap(self.marks.owner(index));
        self.pid(self.marks.owner(index))
    }
}
