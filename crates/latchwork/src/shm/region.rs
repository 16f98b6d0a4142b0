//! One process's attachment to a region.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;

use super::claims::{ClaimTable, ClaimTableOffsets, HEADROOM};
use super::client::{RESERVED_SLOTS, Slot};
use super::lock_file::LockFile;
use super::region_file::{LOCK_PATH, RegionFile, Unmapped};
use super::{CacheLine, Client, Layout, Mapped, Offset, WaitLimits, budget, lease, shared_struct};
use crate::error::Context;
use crate::os;
use crate::os::fork::Generation;
use crate::os::map::{HUGE_PAGE, Mapping};
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::{Error, Result};

pub const DEFAULT_MAX_CLIENTS: usize = 8192;
const MARKS_PER_CLIENT: usize = 4;
const CLAIMING: &str = "claim shared memory";

/// Frees the latches of a dead process's slots. False if it must be tried again later.
pub type Undertaker = fn(&[Client<'_>]) -> bool;

/// What one process chooses for itself.
#[derive(Clone)]
pub struct Settings {
    pub wait_limits: WaitLimits,
    pub huge_pages: bool,
    pub undertaker: Undertaker,
}

shared_struct! {
    pub struct Common {
        /// No waiter looks for deaths before this time.
        pub next_liveness_check: AtomicU64,
        pub liveness_cursor: AtomicU32,
        pub process_cursor: AtomicU32,
        pub reap_cursor: AtomicU32,
        /// Processes that died holding, or waiting for, a latch.
        pub resets: AtomicU64,
        /// Zero until huge pages are asked for; then `REFUSED` or `GRANTED`.
        huge: AtomicU32,
    }
}

const REFUSED: u32 = 1;
const GRANTED: u32 = 2;

/// The places of what every region has. The caller lays its own parts out after these.
pub(super) struct Basics {
    common: Offset<CacheLine<Common>>,
    processes: Offset<[AtomicU64]>,
    slots: ClaimTableOffsets<Slot>,
    marks: ClaimTableOffsets<CacheLine<AtomicU64>>,
}

impl Basics {
    pub fn lay_out(layout: &mut Layout, clients: usize) -> Self {
        layout.bytes(LOCK_PATH.end, LOCK_PATH.end, 1);
        Self {
            common: layout.one(),
            processes: layout.many(clients),
            slots: ClaimTableOffsets::lay_out(layout, 1 + RESERVED_SLOTS + clients),
            marks: ClaimTableOffsets::lay_out(layout, MARKS_PER_CLIENT * clients),
        }
    }
}

pub struct Region {
    /// Tells this attachment from all others in this process and its ancestors.
    pub(super) id: u64,
    pub(super) generation: Generation,
    pub(super) this: Weak<Region>,
    /// What the user opened, for messages.
    path: PathBuf,
    pub(super) file: RegionFile,
    mapping: Arc<Mapping>,
    /// The mapping's address.
    base: usize,
    eager: Vec<Range<usize>>,
    pub(super) settings: Settings,
    /// The lock file that names the region, if one does.
    pub(super) lock: Option<Arc<LockFile>>,
    /// One more than this process's index in `processes`; zero until it has one, and after leaving.
    pub(super) owner: std::sync::atomic::AtomicU32,
    pub(super) common: Mapped<CacheLine<Common>>,
    /// An entry for each attached process, and zero where there is none; see `liveness.rs`.
    pub(super) processes: Mapped<[AtomicU64]>,
    pub(super) slots: ClaimTable<Slot>,
    pub(super) marks: ClaimTable<CacheLine<AtomicU64>>,
    pub(super) spare_marks: Mutex<Vec<usize>>,
    /// Dead processes that one of our threads is clearing up after. Our threads share one lock
    /// owner, so the byte lock does not keep them apart.
    pub(super) reaping: Mutex<Vec<usize>>,
}

impl Region {
    pub(super) fn map(
        path: &Path,
        file: Unmapped,
        lock: Option<Arc<LockFile>>,
        basics: Basics,
        layout: Layout,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let (file, mapping) = file.map().during("map the region", path)?;
        let mapping = Arc::new(mapping);
        Ok(Arc::new_cyclic(|this| Self {
            id: os::random() | 1,
            generation: Generation::current(),
            this: this.clone(),
            path: path.into(),
            file,
            eager: layout.eager,
            settings,
            lock,
            owner: 0.into(),
            common: basics.common.within(&mapping),
            processes: basics.processes.within(&mapping),
            slots: basics.slots.within(&mapping),
            marks: basics.marks.within(&mapping),
            spare_marks: Mutex::default(),
            reaping: Mutex::default(),
            base: mapping.base().addr(),
            mapping,
        }))
    }

    #[inline]
    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    /// Tells this attachment from every other, in any process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Tells this region from every other. It is the same in each attachment.
    pub fn nonce(&self) -> u64 {
        self.file.header.nonce
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file behind the region.
    pub fn location(&self) -> Option<&Path> {
        self.file.path.as_deref()
    }

    pub fn max_clients(&self) -> usize {
        self.file.header.shape.max_clients as usize
    }

    /// Whether this attachment belongs to an ancestor of this process, and must not be touched.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    /// Whether this process made the attachment, and has not left.
    pub fn is_attached(&self) -> bool {
        !self.is_inherited() && self.owner.load(Relaxed) != 0
    }

    /// Fails if the program has closed our descriptors.
    pub fn expect_descriptors(&self) -> Result<()> {
        self.file.get().map(drop).during("use it", &self.path)
    }

    /// Fails unless the files are still where they were opened, and still ours to write. Call it before
    /// writing them, and again before telling anyone that a write is durable.
    pub fn expect_files_in_place(&self) -> Result<()> {
        let Some(lock) = &self.lock else { return Ok(()) };
        if !lock.is_in_place()? {
            return Err(Error::refused(
                &self.path,
                "was removed or replaced while open; close it and open it again",
            ));
        }
        self.expect_lease()
    }

    /// The half of that which must come before a write to a file that is already open.
    pub fn expect_lease(&self) -> Result<()> {
        self.lock.as_ref().map_or(Ok(()), |lock| lease::confirm(lock, self.nonce(), &self.path))
    }

    pub fn resets(&self) -> u64 {
        self.common.resets.load(Relaxed)
    }

    #[inline]
    pub fn offset_of<T: ?Sized>(&self, part: *const T) -> usize {
        part.addr() - self.base
    }

    /// Gives `len` bytes at `start` real space, unless that would leave none for further clients.
    /// A cache can do with less, but a client cannot do without its slot.
    pub fn claim<T: ?Sized>(&self, start: *const T, len: usize) -> Result<()> {
        // Each of the three parts may be rounded up to a huge page.
        let needed = len + self.slots.unbacked() + self.marks.unbacked() + 3 * HUGE_PAGE;
        if self.file.filesystem_space().is_some_and(|space| budget::free_bytes(&space) < needed as u64) {
            return Err(Errno::NOSPC).during(CLAIMING, self.location().unwrap_or(&self.path));
        }
        self.claim_for_clients(start, len)
    }

    /// Whether `len` more bytes would leave room for the region's neighbours.
    pub fn has_memory_to_spare(&self, len: usize) -> bool {
        // The kernel can evict a file on disk.
        !self.file.is_in_memory().unwrap_or(true)
            || budget::spare_memory(self.file.filesystem_space()) >= len as u64
    }

    /// Gives clients their space ahead of need: all of it, on a filesystem that could well fill up.
    pub(super) fn reserve_for_clients(&self) {
        const AMPLE: u64 = 1 << 30;
        let is_tight = self.file.filesystem_space().is_some_and(|space| budget::free_bytes(&space) < AMPLE);
        self.slots.reserve(self, HEADROOM);
        self.marks.reserve(self, MARKS_PER_CLIENT * HEADROOM);
        if is_tight {
            self.marks.reserve(self, usize::MAX);
            self.slots.reserve(self, usize::MAX);
        }
    }

    pub(super) fn claim_for_clients<T: ?Sized>(&self, start: *const T, len: usize) -> Result<()> {
        let offset = self.offset_of(start);
        let range = offset..offset + len;
        // Pairs with the release in `ask_for_huge_pages`.
        if self.common.huge.load(Acquire) == GRANTED {
            self.collapse(range.clone());
        }
        self.allocate(range)
    }

    fn allocate(&self, range: Range<usize>) -> Result<()> {
        self.file.allocate(&self.mapping, range).during(CLAIMING, self.location().unwrap_or(&self.path))
    }

    /// Moves what is in use to huge pages, and has all later claims follow. Best effort, and slow
    /// enough to keep off the open path.
    pub fn ask_for_huge_pages(&self) {
        let huge = &self.common.huge;
        if self.settings.huge_pages && huge.compare_exchange(0, REFUSED, Relaxed, Relaxed).is_ok() {
            let granted = self.eager.iter().filter(|range| self.collapse((*range).clone())).count();
            if granted > 0 {
                // Pairs with the acquire in `claim`.
                huge.store(GRANTED, Release);
            }
        }
    }

    pub fn has_huge_pages(&self) -> bool {
        self.common.huge.load(Relaxed) == GRANTED
    }

    fn collapse(&self, range: Range<usize>) -> bool {
        let collapsed = (range.start / HUGE_PAGE..range.end.div_ceil(HUGE_PAGE)).filter(|index| {
            let start = index * HUGE_PAGE;
            // The kernel declines a stretch with no page at all, and is quickest with just one.
            start + HUGE_PAGE <= self.mapping.len()
                && self.allocate(start..start + 1).is_ok()
                && self.mapping.collapse(start..start + HUGE_PAGE)
        });
        collapsed.count() > 0
    }
}
