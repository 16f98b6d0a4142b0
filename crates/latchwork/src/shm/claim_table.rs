//! A table whose entries a process claims, and loses when it dies: the slots, or the reader slots.
//!
//! Rules:
//! 1. An entry, and the word that names its owner, have space before either is touched.
//! 2. The high-water mark covers an entry before it is claimed, so a scan up to it misses no owner.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::layout::{CacheLine, Layout, Mapped, Offset, Shareable, shared_struct};
use super::processes::ProcessNo;
use super::space::RegionSpace;
use crate::Result;
use crate::os::map::Mapping;
use crate::os::sync::AtomicU32;

/// What the entries that have space even in a small region take at most: 48 slots.
const FIRST_BYTES: usize = 42 << 10;
/// Entries are given space this many at a time.
const BATCH: usize = 128;
/// And, while there is room, this many ahead of need, in case the filesystem fills up.
pub const HEADROOM: usize = 512;
/// Beside an entry's owner: it is taken for one piece of the library's own work.
const BRIEFLY: u32 = 1 << 31;

shared_struct! {
    struct HighWaterMarks {
        /// No entry at or past this index has ever been claimed.
        used: AtomicU32,
        /// Entries below this index have space.
        backed: AtomicU32,
    }
}

pub struct ClaimTableOffsets<T> {
    high_water: Offset<CacheLine<HighWaterMarks>>,
    owners: Offset<[AtomicU32]>,
    entries: Offset<[T]>,
}

impl<T: Shareable> ClaimTableOffsets<T> {
    pub fn lay_out(layout: &mut Layout, count: usize) -> Self {
        let (high_water, owners) = (layout.one(), layout.many(count));
        let entries = layout.many_lazy(count, BATCH);
        let first = ClaimTable::<T>::FIRST;
        layout.defer(&owners, first * size_of::<AtomicU32>()..count * size_of::<AtomicU32>());
        layout.defer(&entries, first * size_of::<T>()..count.min(BATCH) * size_of::<T>());
        Self { high_water, owners, entries }
    }

    pub fn within(&self, mapping: &Arc<Mapping>) -> ClaimTable<T> {
        ClaimTable {
            high_water: self.high_water.within(mapping),
            owners: self.owners.within(mapping),
            entries: self.entries.within(mapping),
        }
    }
}

/// Who claims an entry, and for how long.
#[derive(Clone, Copy)]
pub struct Claimant {
    pub process: ProcessNo,
    /// Whether it will be free again so soon that others should wait for it.
    pub is_brief: bool,
}

pub enum Claim {
    Taken(usize),
    Full { has_brief_claims: bool },
}

pub struct ClaimTable<T> {
    high_water: Mapped<CacheLine<HighWaterMarks>>,
    owners: Mapped<[AtomicU32]>,
    pub entries: Mapped<[T]>,
}

impl<T> ClaimTable<T> {
    /// So many entries have space even in a small region.
    pub const FIRST: usize =
        if BATCH * size_of::<T>() <= FIRST_BYTES { BATCH } else { FIRST_BYTES / size_of::<T>() };

    /// How many entries have ever been claimed.
    #[inline]
    pub fn used(&self) -> usize {
        // Pairs with the `fetch_max` in `try_claim`: a scan covers every entry stored to before it.
        (self.high_water.used.load(SeqCst) as usize).min(self.owners.len())
    }

    pub fn owner(&self, index: usize) -> Option<ProcessNo> {
        // Pairs with the exchange in `try_claim`.
        ProcessNo::from_word(self.owners.get(index)?.load(Acquire) & !BRIEFLY)
    }

    pub fn owned_by(&self, process: ProcessNo) -> impl Iterator<Item = usize> {
        (0..self.used()).filter(move |&index| self.owner(index) == Some(process))
    }

    /// Takes the lowest free entry from `first` on.
    pub fn try_claim(&self, first: usize, claimant: Claimant, space: &RegionSpace) -> Result<Claim> {
        let owner = claimant.process.to_word() | if claimant.is_brief { BRIEFLY } else { 0 };
        let (mut has_brief_claims, backed) = (false, self.backed());
        for (index, entry) in self.owners.iter().enumerate().skip(first) {
            if index >= backed {
                self.reserve(index + 1, space)?;
            }
            let mut found = entry.load(Relaxed);
            if found == 0 {
                // Pairs with the load in `used`.
                self.high_water.used.fetch_max(index as u32 + 1, SeqCst);
                // Pairs with the store in `free`.
                match entry.compare_exchange(0, owner, AcqRel, Relaxed) {
                    Ok(_) => return Ok(Claim::Taken(index)),
                    Err(taken) => found = taken,
                }
            }
            has_brief_claims |= found & BRIEFLY != 0;
        }
        Ok(Claim::Full { has_brief_claims })
    }

    fn backed(&self) -> usize {
        // Relaxed: the kernel orders the allocation against the page faults that follow.
        (self.high_water.backed.load(Relaxed) as usize).max(Self::FIRST)
    }

    pub fn unbacked_bytes(&self) -> usize {
        self.entries.len().saturating_sub(self.backed()) * size_of::<T>()
    }

    /// Gives space to the first `count` entries, or to all if there are fewer.
    pub fn reserve(&self, count: usize, space: &RegionSpace) -> Result<()> {
        let (backed, len) = (self.backed(), self.entries.len());
        if count.min(len) > backed {
            let end = count.saturating_add(BATCH).min(len);
            space.claim(&self.owners[backed..end])?;
            space.claim(&self.entries[backed..end])?;
            self.high_water.backed.fetch_max(end as u32, Relaxed);
        }
        Ok(())
    }

    pub fn free(&self, index: usize) {
        // Pairs with the exchange in `try_claim`.
        self.owners[index].store(0, Release);
    }
}
