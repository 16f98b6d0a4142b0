//! The pool's shared state, and one process's view of it.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use super::file::PageFile;
use super::frame::{Descriptor, Frame, STRIDE};
use super::{BLOCK, Block, PageId};
use crate::Result;
use crate::latch::RawLatch;
use crate::os::map::HUGE_PAGE;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::position::Lsn;
use crate::shm::{Bytes, CacheLine, Client, Counter, Layout, Mapped, Offset, Region, shared_struct};

pub const HITS: Counter = Counter::FIRST;
pub const MISSES: Counter = HITS.next();

const PARTITIONS: usize = 128;
/// Frames are given space this many at a time.
pub(super) const CHUNK: usize = HUGE_PAGE / BLOCK;
pub(super) const COLD_RING: usize = 32;
pub const MIN_CACHE_SIZE: usize = 256 << 10;
/// A slot names a latch by its offset, which must be below 16 GiB; so must the descriptors.
pub const MAX_CACHE_SIZE: usize = 1 << 40;

pub const DEFAULT_CACHE_SIZE: usize = 256 << 20;
/// A cache of no chosen size grows to this, however little memory there is to spare.
pub(super) const LEAST_DEFAULT_CACHE_SIZE: usize = 4 << 20;

/// The most that a cache takes, as a region's shape records it.
#[derive(Clone, Copy)]
pub struct CacheSize {
    bytes: usize,
    /// Whether nobody chose it, so that the cache stops growing once it would crowd its neighbours.
    is_default: bool,
}

impl CacheSize {
    /// The size `chosen`, or else the default, as far as it fits in `budget` bytes of a region.
    pub fn new(chosen: Option<usize>, budget: u64) -> Self {
        // Descriptors, buckets and the line between frames take under one part in 32.
        let fitting = (budget / 32 * 31).clamp(LEAST_DEFAULT_CACHE_SIZE as u64, DEFAULT_CACHE_SIZE as u64);
        Self { bytes: chosen.unwrap_or(fitting as usize / BLOCK * BLOCK), is_default: chosen.is_none() }
    }

    pub fn to_words(self) -> [u64; 2] {
        [self.bytes as u64, self.is_default.into()]
    }

    pub fn from_words([bytes, is_default]: [u64; 2]) -> Self {
        Self { bytes: bytes as usize, is_default: is_default != 0 }
    }
}

shared_struct! {
    /// What changes seldom.
    pub struct Sizes {
        /// Frames below `used` have been handed out; below `backed`, they have space.
        pub used: AtomicU32,
        pub backed: AtomicU32,
        /// Not zero once the region's filesystem has had no room for more frames.
        pub starved: AtomicU32,
        /// Not zero while a failed sync of the page file has not been made good.
        pub failed: AtomicU32,
        /// Pages that the file is known to have space for, as `space` packs them.
        pub claimed: AtomicU64,
        /// From the file's header.
        pub redo: AtomicU64,
    }
}

shared_struct! {
    pub struct PoolState {
        pub sizes: CacheLine<Sizes>,
        pub hand: CacheLine<AtomicU64>,
        pub partitions: [CacheLine<RawLatch>; PARTITIONS],
        /// Held to write the page file or the double-write file, and to recover torn pages.
        pub write_back_latch: RawLatch,
        /// Not zero while the batch in the double-write file may be only partly in offsets.
        pub batch_in_flight: AtomicU32,
        /// The number of the last checkpoint begun.
        pub sequence: AtomicU64,
        pub checkpoints: AtomicU64,
        pub pages_written: AtomicU64,
        pub pages_recovered: AtomicU64,
        /// The features that a header written through this region has made durable.
        pub durable_to_read: AtomicU64,
        pub durable_to_write: AtomicU64,
        /// The frames that scans used last, plus one, and the next of them to use again.
        pub cold: [AtomicU32; COLD_RING],
        pub cold_cursor: AtomicU32,
    }
}

/// Where the pool lies in a region. It comes last, since only its start has space at first.
pub struct PoolOffsets {
    state: Offset<PoolState>,
    buckets: Offset<[AtomicU32]>,
    descriptors: Offset<[Descriptor]>,
    blocks: Offset<Bytes>,
    size: CacheSize,
}

impl PoolOffsets {
    pub fn lay_out(layout: &mut Layout, size: CacheSize) -> Self {
        let frames = size.bytes / BLOCK;
        Self {
            size,
            state: layout.one(),
            buckets: layout.many((2 * frames).next_power_of_two()),
            descriptors: layout.many_lazy(frames, CHUNK),
            blocks: layout.bytes(
                frames * STRIDE,
                CHUNK * STRIDE,
                if frames > CHUNK { HUGE_PAGE } else { BLOCK },
            ),
        }
    }
}

/// What the pool is told of the log that covers its pages.
pub trait LogHooks {
    /// Makes the log durable up to a page's position, before that page is written.
    fn sync_to(&self, client: Client<'_>, position: Lsn) -> Result<()>;

    /// No page can rightly have a later position than this. `None` if that is not known.
    fn end(&self) -> Option<Lsn>;

    /// Brings torn pages, in page order and as the file has them, up to date from `redo` on.
    fn rebuild(&self, client: Client<'_>, redo: Lsn, pages: &mut [TornPage]) -> Result<()>;
}

/// A page whose writer died in mid-change.
pub struct TornPage {
    pub id: PageId,
    pub block: Box<Block>,
    /// Whether `block` is a state of the page. The file has none of a page never written.
    pub is_whole: bool,
    /// Whether the file has only zeros in its place.
    pub is_blank: bool,
    /// Whether the log may hold changes that could not be redone, for want of a state to redo them on.
    pub lacks_changes: bool,
}

/// How the clock sweep treats frames that it cannot have.
#[derive(Clone, Copy, Default)]
pub struct EvictionPolicy {
    /// How long every frame may stay pinned before that is an error. `None` if no pin lasts.
    pub longest_pinned: Option<Duration>,
    /// Whether it writes scattered dirty pages too, which nothing else might ever do.
    pub writes_stragglers: bool,
}

/// A buffer pool in a region.
pub struct SharedPool {
    pub(super) state: Mapped<PoolState>,
    pub(super) buckets: Mapped<[AtomicU32]>,
    pub(super) descriptors: Mapped<[Descriptor]>,
    pub(super) blocks: Bytes,
    pub(super) file: PageFile,
    pub(super) has_default_size: bool,
    pub(super) eviction: EvictionPolicy,
}

impl SharedPool {
    pub fn attach(region: &Region, offsets: &PoolOffsets, file: PageFile, eviction: EvictionPolicy) -> Self {
        let mapping = region.mapping();
        Self {
            state: offsets.state.within(mapping),
            buckets: offsets.buckets.within(mapping),
            descriptors: offsets.descriptors.within(mapping),
            blocks: offsets.blocks.within(mapping),
            file,
            eviction,
            has_default_size: offsets.size.is_default,
        }
    }

    #[inline]
    pub(super) fn frame(&self, index: usize) -> Frame<'_> {
        Frame::new(&self.descriptors, &self.blocks, index)
    }

    pub(super) fn partition(&self, bucket: usize) -> &RawLatch {
        &self.state.partitions[bucket % PARTITIONS]
    }

    /// How many frames have ever held a page.
    #[inline]
    pub fn frames_used(&self) -> usize {
        // Pairs with the exchange in `fresh_frame`.
        self.state.sizes.used.load(Acquire) as usize
    }

    /// How many frames there can be.
    #[inline]
    pub fn capacity(&self) -> usize {
        // Relaxed: a size to plan with.
        let sizes = &self.state.sizes;
        if sizes.starved.load(Relaxed) == 0 { self.descriptors.len() } else { self.frames_backed() }
    }

    pub(super) fn frames_backed(&self) -> usize {
        // Relaxed: the kernel orders a claim against the page faults that follow.
        (self.state.sizes.backed.load(Relaxed) as usize).max(CHUNK).min(self.descriptors.len())
    }

    /// The log position from which the file's pages need redoing.
    pub fn redo(&self) -> Lsn {
        // Pairs with the store in `write_header`.
        Lsn(self.state.sizes.redo.load(Acquire))
    }

    pub fn pages_written(&self) -> u64 {
        self.state.pages_written.load(Relaxed)
    }

    pub fn pages_recovered(&self) -> u64 {
        self.state.pages_recovered.load(Relaxed)
    }

    pub fn checkpoints(&self) -> u64 {
        self.state.checkpoints.load(Relaxed)
    }

    pub fn file(&self) -> &PageFile {
        &self.file
    }
}
