//! The pool's shared state, and one process's view of it.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::copy_table::{self, Bucket, CopyTable, FIRST_BUCKETS, Generations};
use super::double::PAGES_PER_UNIT;
use super::file::PageFile;
use super::frame::{Descriptor, Frame, STRIDE};
use super::{BLOCK, Block, PageId};
use crate::latch::RawLatch;
use crate::os::map::HUGE_PAGE;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::position::Lsn;
use crate::shm::{Bytes, CacheLine, Client, Counter, Layout, Mapped, Offset, Region, shared_struct};
use crate::{Error, Result};

pub const HITS: Counter = Counter::FIRST;
pub const MISSES: Counter = HITS.next();

const _: () =
    assert!(FIRST_FRAMES.is_power_of_two() && CHUNK.is_multiple_of(FIRST_FRAMES), "doubling reaches a chunk");

const PARTITIONS: usize = 128;
pub(super) const STRIPES: usize = 16;
/// Frames are given space this many at a time.
pub(super) const CHUNK: usize = HUGE_PAGE / BLOCK;
/// So many have space even in a small region.
pub(super) const FIRST_FRAMES: usize = MIN_CACHE_SIZE / BLOCK;
pub(super) const COLD_RING: usize = 32;
pub const MIN_CACHE_SIZE: usize = 256 << 10;
/// A slot names a latch by its offset, which must be below 16 GiB; so must the descriptors.
pub const MAX_CACHE_SIZE: usize = 1 << 40;

// The values of `Sizes::starved`.
pub(super) const FOR_GOOD: u32 = 1;
pub(super) const FOR_NOW: u32 = 2;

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
        let copy_table = copy_table::buckets_for(budget.min(DEFAULT_CACHE_SIZE as u64) as usize / BLOCK)
            * size_of::<Bucket>();
        // Descriptors, buckets and the line between frames take under one part in 32.
        let fitting = (budget.saturating_sub(copy_table as u64) / 32 * 31)
            .clamp(LEAST_DEFAULT_CACHE_SIZE as u64, DEFAULT_CACHE_SIZE as u64);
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
        /// Zero, or how long the region's filesystem is taken to have no room for more frames.
        pub starved: AtomicU32,
        /// Not zero while a failed write or sync of the page file has not been made good.
        pub failed: AtomicU32,
        /// Pages that the file is known to have space for, as `space` packs them.
        pub claimed: AtomicU64,
        /// From the file's header.
        pub redo: AtomicU64,
    }
}

shared_struct! {
    /// Relaxed throughout: these only choose among frames.
    pub struct Clock {
        pub hand: AtomicU64,
        /// How many frames the hand has passed, since the last batch, that can be written only in a batch.
        pub passed_dirty: AtomicU64,
    }
}

shared_struct! {
    pub struct PoolState {
        pub sizes: CacheLine<Sizes>,
        pub clock: CacheLine<Clock>,
        pub partitions: [CacheLine<RawLatch>; PARTITIONS],
        /// Held to give frames space.
        pub growth_latch: RawLatch,
        /// Not zero from when a wait for that has timed out until someone next gets it.
        pub is_grower_stuck: AtomicU32,
        /// Held to sync the page file.
        pub sync_latch: RawLatch,
        /// Not zero from before such a sync until it is known to have succeeded.
        pub is_syncing: AtomicU32,
        /// Shared for each write that syncs itself, and how many of those have begun and not ended.
        pub durable_writes_latch: RawLatch,
        pub durable_writes: AtomicU32,
        /// Held to write the double-write file, or the page file's header.
        pub write_back_latch: RawLatch,
        /// Shared by those who write pages in place, each of whom also holds those pages' stripe.
        pub in_place_latch: CacheLine<RawLatch>,
        pub stripes: [CacheLine<RawLatch>; STRIPES],
        pub generations: Generations,
        /// The number of the last checkpoint begun.
        pub sequence: AtomicU64,
        pub checkpoints: AtomicU64,
        pub pages_written: AtomicU64,
        pub pages_recovered: AtomicU64,
        /// How often a page's copy has stood in for what was written over it.
        pub pages_from_copies: AtomicU64,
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
    copy_buckets: Offset<[Bucket]>,
    descriptors: Offset<[Descriptor]>,
    blocks: Offset<Bytes>,
    size: CacheSize,
}

impl PoolOffsets {
    pub fn lay_out(layout: &mut Layout, size: CacheSize) -> Self {
        let frames = size.bytes / BLOCK;
        let offsets = Self {
            size,
            state: layout.one(),
            buckets: layout.many((2 * frames).next_power_of_two()),
            copy_buckets: layout.many_lazy(copy_table::buckets_for(frames), FIRST_BUCKETS),
            descriptors: layout.many_lazy(frames, CHUNK),
            blocks: layout.bytes(
                frames * STRIDE,
                CHUNK * STRIDE,
                if frames > CHUNK { HUGE_PAGE } else { BLOCK },
            ),
        };
        layout.defer(&offsets.blocks, FIRST_FRAMES * STRIDE..frames.min(CHUNK) * STRIDE);
        offsets
    }
}

/// What the pool is told of the log that covers its pages.
pub trait LogHooks {
    /// Makes the log durable up to a page's position, before that page is written.
    fn sync_to(&self, client: Client<'_>, position: Lsn) -> Result<()>;

    /// No page can rightly have a later position than this. `None` if that is not known.
    fn end(&self) -> Option<Lsn>;

    /// Whether a page that has a copy may be written before its log is durable.
    fn lets_pages_run_ahead(&self) -> bool;

    /// Whether `rebuild` makes good every change.
    fn can_redo(&self) -> bool;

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
    copy_buckets: Mapped<[Bucket]>,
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
            copy_buckets: offsets.copy_buckets.within(mapping),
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

    pub(super) fn copies(&self) -> CopyTable<'_> {
        CopyTable { generations: &self.state.generations, buckets: &self.copy_buckets }
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        // Pairs with the release in `note_failure`.
        self.state.sizes.failed.load(Acquire) != 0
    }

    /// A write or a sync of the page file has failed, so any page that is not synced may be lost.
    pub(super) fn note_failure(&self) {
        // Pairs with the acquire in `has_failed`.
        self.state.sizes.failed.store(1, Release);
    }

    /// The same, unless the cause is one process's own, such as its `ulimit -f`.
    pub(super) fn note_if_of_disk(&self, error: &Error) {
        let is_of_kernel = matches!(error, Error::Io { source, .. } if source.raw_os_error().is_some());
        if is_of_kernel && !error.is_io(ErrorKind::FileTooLarge) {
            self.note_failure();
        }
    }

    /// About how many pages a checkpoint may have to copy and write.
    pub fn pages_per_checkpoint(&self) -> usize {
        self.frames_used().max(self.copies().most_pages())
    }

    /// Whether the pool has had to write a page for the sake of its frame. It is a hint.
    pub fn evicts_dirty_pages(&self) -> bool {
        self.copies().is_full_sized()
    }

    /// About how much the copies take that have been made since the page file was last synced. It is a hint.
    pub fn copy_bytes(&self) -> u64 {
        (self.copies().live_unit_count() * PAGES_PER_UNIT * BLOCK) as u64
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

    /// The same, once a shortage of memory that may pass has done so.
    pub(super) fn full_capacity(&self) -> usize {
        if self.state.sizes.starved.load(Relaxed) == FOR_GOOD {
            self.frames_backed()
        } else {
            self.descriptors.len()
        }
    }

    pub(super) fn frames_backed(&self) -> usize {
        // Relaxed: the kernel orders a claim against the page faults that follow.
        (self.state.sizes.backed.load(Relaxed) as usize).max(FIRST_FRAMES).min(self.descriptors.len())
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
