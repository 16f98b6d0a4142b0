//! The shared memory of caches, queues and locks. The store lays it out; `structures` gives it its meaning.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::kind::Kind;
use crate::Result;
use crate::latch::RawLatch;
use crate::os::map::Mapping;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::shm::{CacheLine, Layout, Mapped, Offset, Region, shared_struct};

/// For the queues, and as many again for the caches, whose commits may be long.
const LATCHES: usize = 32;
/// The caches whose hits are counted.
const COUNTED_CACHES: usize = 256;
pub const COUNT_STRIPES: usize = 8;
/// One mark for so many bytes of the pool, within these bounds.
const POOL_BYTES_PER_MARK: usize = 256;
const LEAST_MARKS: usize = 1 << 16;
const MOST_MARKS: usize = 1 << 26;

shared_struct! {
    pub struct Words {
        queue_latches: [CacheLine<RawLatch>; LATCHES],
        cache_latches: [CacheLine<RawLatch>; LATCHES],
        locks_latch: CacheLine<RawLatch>,
        /// The last number given to a job or a claim. Its updates form one order, and it guards no data.
        pub last_job: CacheLine<AtomicU64>,
        /// The next ticket for a lock, or zero. The latch of the locks orders it.
        pub next_ticket: AtomicU64,
        /// The first that this region gave.
        pub first_ticket: AtomicU64,
        /// Whether the parts that only caches use have space. Relaxed: the kernel orders a claim against page faults.
        has_cache_space: AtomicU32,
    }
}

shared_struct! {
    /// Relaxed throughout: these are only reported.
    pub struct Counts {
        pub hits: AtomicU64,
        pub misses: AtomicU64,
        pub evictions: AtomicU64,
    }
}

shared_struct! {
    pub struct CacheCounts {
        /// The prefix of its cache, or zero.
        pub cache: AtomicU64,
        pub stripes: [CacheLine<Counts>; COUNT_STRIPES],
    }
}

pub struct StructureOffsets {
    words: Offset<Words>,
    counts: Offset<[CacheCounts]>,
    marks: Offset<[AtomicU32]>,
}

impl StructureOffsets {
    /// `words` lie with the region's other small parts, and the rest after everything.
    pub fn lay_out(layout: &mut Layout, words: Offset<Words>, pool_bytes: usize) -> Self {
        let marks = (pool_bytes / POOL_BYTES_PER_MARK).clamp(LEAST_MARKS, MOST_MARKS);
        Self { words, counts: layout.many_lazy(COUNTED_CACHES, 0), marks: layout.many_lazy(marks, 0) }
    }

    pub fn within(&self, mapping: &Arc<Mapping>) -> StructureState {
        let Self { words, counts, marks } = self;
        StructureState {
            words: words.within(mapping),
            counts: counts.within(mapping),
            marks: marks.within(mapping),
        }
    }
}

pub struct StructureState {
    pub words: Mapped<Words>,
    counts: Mapped<[CacheCounts]>,
    marks: Mapped<[AtomicU32]>,
}

impl StructureState {
    /// The latch under which the rows with this prefix are changed.
    pub fn latch_of(&self, prefix: u64) -> &RawLatch {
        match Kind::of(prefix) {
            Some(Kind::Queue) => &self.words.queue_latches[prefix as usize % LATCHES],
            Some(Kind::Cache) => &self.words.cache_latches[prefix as usize % LATCHES],
            _ => &self.words.locks_latch,
        }
    }

    /// The counts and the marks of all caches, which get their space when the first is used.
    #[inline]
    pub fn of_caches(&self, region: &Region) -> Result<(&[CacheCounts], &[AtomicU32])> {
        if !self.has_cache_space() {
            region.may_block()?;
            region.space.claim(&self.counts)?;
            region.space.claim(&self.marks)?;
            self.words.has_cache_space.store(1, Relaxed);
        }
        Ok((&self.counts, &self.marks))
    }

    pub fn has_cache_space(&self) -> bool {
        self.words.has_cache_space.load(Relaxed) != 0
    }
}
