//! What a cache remembers only in shared memory, so that a hit logs nothing: which entries have been visited, which keys
//! were evicted lately, and its counts.
//!
//! All caches share one array of marks, by a hash of the key. A mark may be lost to another key's, and all are lost when
//! the last process closes. That only makes eviction less well informed, so every access is `Relaxed`.

use std::hash::Hasher;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::shm::Client;
use crate::store::engine::Engine;
use crate::store::structure_state::{COUNT_STRIPES, CacheCounts, Counts};

// A mark is zero, or the key's tag with one of these.
const VISITED: u32 = 1 << 12;
/// The key was evicted, in the era that the low bits give.
const GHOST: u32 = 1 << 13;
const ERA: u32 = VISITED - 1;
const TAG: u32 = !(GHOST | VISITED | ERA);
/// An era passes with each eviction of so small a part of the bound. A ghost counts for about one whole bound.
const ERAS_PER_BOUND: u64 = 4;
const OVERWRITE_EVERY: u32 = 8;
const PROBES: usize = 16;

/// How much has been evicted, roughly.
#[derive(Clone, Copy)]
pub struct Era(u32);

impl Era {
    pub fn of(evicted: u64, bound: u64) -> Self {
        Self((evicted / (bound / ERAS_PER_BOUND).max(1)) as u32 & ERA)
    }
}

#[derive(Clone, Copy)]
pub struct Marks<'m> {
    cache: u64,
    marks: &'m [AtomicU32],
    /// `None` if too many caches are counted already.
    counts: Option<&'m CacheCounts>,
}

impl<'m> Marks<'m> {
    /// Those of the cache with this prefix.
    #[inline]
    pub fn of(engine: &'m Engine, cache: u64) -> Result<Self> {
        let (counts, marks) = engine.structures.of_caches(&engine.region)?;
        let places = (0..PROBES).map(|probe| &counts[(cache as usize).wrapping_add(probe) % counts.len()]);
        let take = |counts: &&CacheCounts| {
            counts.cache.compare_exchange(0, cache, Relaxed, Relaxed).err().is_none_or(|found| found == cache)
        };
        let counts = places
            .clone()
            .find(|counts| counts.cache.load(Relaxed) == cache)
            .or_else(|| places.clone().find(take));
        Ok(Self { cache, marks, counts })
    }

    /// The key's mark, and its tag.
    #[inline]
    fn place_of(self, key: &[u8]) -> (&'m AtomicU32, u32) {
        let mut hasher = siphasher::sip::SipHasher13::new_with_keys(self.cache, 0);
        hasher.write(key);
        let hash = hasher.finish();
        let index = ((hash >> u32::BITS) * self.marks.len() as u64) >> u32::BITS;
        (&self.marks[index as usize], hash as u32 & TAG)
    }

    #[inline]
    pub fn visit(self, key: &[u8]) {
        let (mark, tag) = self.place_of(key);
        if mark.load(Relaxed) != tag | VISITED {
            mark.store(tag | VISITED, Relaxed);
        }
    }

    /// Whether it has been visited since this was last asked.
    pub fn take_visit(self, key: &[u8]) -> bool {
        let (mark, tag) = self.place_of(key);
        mark.compare_exchange(tag | VISITED, 0, Relaxed, Relaxed).is_ok()
    }

    pub fn note_evicted(self, key: &[u8], era: Era) {
        let (mark, tag) = self.place_of(key);
        // Now and then over another key's visit, which may be that of one cleared long ago.
        if mark.load(Relaxed) & VISITED == 0
            || (tag >> TAG.trailing_zeros() ^ era.0).is_multiple_of(OVERWRITE_EVERY)
        {
            mark.store(tag | GHOST | era.0, Relaxed);
        }
    }

    /// A key that returns soon after its eviction counts as visited.
    pub fn note_inserted(self, key: &[u8], era: Era) {
        let (mark, tag) = self.place_of(key);
        let found = mark.load(Relaxed);
        if found & !ERA == tag | GHOST {
            let is_recent = u64::from(era.0.wrapping_sub(found) & ERA) < ERAS_PER_BOUND;
            mark.store(if is_recent { tag | VISITED } else { 0 }, Relaxed);
        }
    }

    #[inline]
    pub fn count(self, client: Client<'_>, counter: fn(&Counts) -> &AtomicU64, amount: u64) {
        if let Some(counts) = self.counts {
            counter(&counts.stripes[usize::from(client.id.0) % COUNT_STRIPES]).fetch_add(amount, Relaxed);
        }
    }

    pub fn forget_counts(self) {
        let Some(counts) = self.counts else { return };
        for Counts { hits, misses, evictions } in counts.stripes.iter().map(|stripe| &**stripe) {
            [hits, misses, evictions].into_iter().for_each(|count| count.store(0, Relaxed));
        }
        counts.cache.store(0, Relaxed);
    }

    pub fn total(self, counter: fn(&Counts) -> &AtomicU64) -> u64 {
        self.counts
            .iter()
            .flat_map(|counts| &counts.stripes)
            .map(|stripe| counter(stripe).load(Relaxed))
            .sum()
    }
}
