//! One process's attachment to a region: its tables, this process's place in them, and its space.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::io::Errno;

use super::claim_table::{Claim, ClaimTable, ClaimTableOffsets, Claimant, HEADROOM};
use super::layout::{CacheLine, Layout, Mapped, Offset, shared_struct};
use super::lock_file::LockFile;
use super::processes::{Occupant, ProcessTable};
use super::reaper::{Latches, Reaper, ReaperState};
use super::region_file::{LOCK_PATH, MOST_CLIENTS, RegionFile, Unmapped};
use super::slot::{Slot, SlotId};
use super::wait_limits::WaitLimits;
use super::{budget, lease};
use crate::error::{Commas, Context};
use crate::os;
use crate::os::fork::Generation;
use crate::os::map::{HUGE_PAGE, Mapping};
use crate::os::sync::{self, AtomicU32, AtomicU64, MILLISECOND, now};
use crate::{Error, Result};

pub const DEFAULT_MAX_CLIENTS: usize = 8192;
/// Slots beyond `max_clients`, for opening, closing and background work.
pub(super) const RESERVED_SLOTS: usize = 16;
const _: () = assert!(1 + RESERVED_SLOTS + MOST_CLIENTS <= u16::MAX as usize, "a slot's number has 16 bits");
const READER_SLOTS_PER_CLIENT: usize = 4;
const CLAIMING: &str = "claim shared memory";

/// What one process chooses for itself.
#[derive(Clone)]
pub struct Settings {
    pub wait_limits: WaitLimits,
    pub huge_pages: bool,
    /// Does the work of [`Latches::reset`].
    pub reset_latches: fn(&Region, &[SlotId]) -> bool,
}

shared_struct! {
    struct Common {
        reaper: ReaperState,
        /// Zero until huge pages are asked for; then `REFUSED` or `GRANTED`.
        huge: AtomicU32,
    }
}

const REFUSED: u32 = 1;
const GRANTED: u32 = 2;

/// Where the tables lie that every region has. Files of latches last, so none of them may move.
pub(super) struct TableOffsets {
    common: Offset<CacheLine<Common>>,
    processes: Offset<[AtomicU64]>,
    slots: ClaimTableOffsets<Slot>,
    reader_slots: ClaimTableOffsets<CacheLine<AtomicU64>>,
}

impl TableOffsets {
    pub fn lay_out(layout: &mut Layout, clients: usize) -> Self {
        layout.bytes(LOCK_PATH.end, LOCK_PATH.end, 1);
        Self {
            common: layout.one(),
            processes: layout.many(clients),
            slots: ClaimTableOffsets::lay_out(layout, 1 + RESERVED_SLOTS + clients),
            reader_slots: ClaimTableOffsets::lay_out(layout, READER_SLOTS_PER_CLIENT * clients),
        }
    }
}

pub struct Region {
    /// Tells this attachment from all others in this process and its ancestors.
    id: u64,
    generation: Generation,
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
    common: Mapped<CacheLine<Common>>,
    pub(super) processes: ProcessTable,
    pub(super) slots: ClaimTable<Slot>,
    pub(super) reader_slots: ClaimTable<CacheLine<AtomicU64>>,
    pub(super) spare_reader_slots: Mutex<Vec<usize>>,
}

impl Region {
    pub(super) fn map(
        path: &Path,
        file: Unmapped,
        lock: Option<Arc<LockFile>>,
        tables: TableOffsets,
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
            common: tables.common.within(&mapping),
            processes: ProcessTable::new(tables.processes.within(&mapping)),
            slots: tables.slots.within(&mapping),
            reader_slots: tables.reader_slots.within(&mapping),
            spare_reader_slots: Mutex::default(),
            base: mapping.base().addr(),
            mapping,
        }))
    }

    #[inline]
    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    /// Tells this attachment from every other, in any process.
    #[inline]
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
        !self.is_inherited() && self.processes.own().is_some()
    }

    /// Whether two attachments are to one region. A copy of a file has the same nonce.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.nonce() == other.nonce() && self.file.id == other.file.id
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.settings.wait_limits.timeout
    }

    /// Whether the user wants long work given up.
    pub fn is_interrupted(&self) -> bool {
        self.settings.wait_limits.is_interrupted()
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
        self.common.reaper.resets.load(Relaxed)
    }

    #[inline]
    pub fn offset_of<T: ?Sized>(&self, part: *const T) -> usize {
        part.addr() - self.base
    }

    // The tables.

    #[inline]
    pub fn slot(&self, id: SlotId) -> &Slot {
        &self.slots.entries[usize::from(id.0)]
    }

    /// Every slot that has ever been claimed.
    pub fn slots(&self) -> impl Iterator<Item = (SlotId, &Slot)> {
        let used = self.slots.entries[..self.slots.used()].iter();
        used.enumerate().skip(1).map(|(index, slot)| (SlotId(index as u16), slot))
    }

    pub fn reaper(&self) -> Reaper<'_> {
        let Self { file, processes, slots, reader_slots, path, .. } = self;
        Reaper { state: &self.common.reaper, file, processes, slots, reader_slots, latches: self, path }
    }

    /// Takes a place among the region's processes: a vacant one if there is one, or else a dead one's.
    pub(super) fn take_place(&self) -> Result<()> {
        let (reaper, processes, began) = (self.reaper(), &self.processes, now());
        let arrival = self.common.reaper.arrivals.fetch_add(1, Relaxed);
        let places = || processes.places_from(arrival as usize);
        loop {
            let mut is_worth_waiting = false;
            for process in places().filter(|&process| processes.occupant(process).is_nobody()).chain(places())
            {
                if reaper.take_place(process, Occupant::this_process(arrival))? {
                    // Each arrival checks on the owners of two slots, so the dead do not pile up.
                    let slot_at = |step: usize| (2 * arrival as usize + step) % self.slots.used().max(1);
                    (0..2).for_each(|step| reaper.reap(self.slots.owner(slot_at(step))));
                    return Ok(());
                }
                let occupant = processes.occupant(process);
                is_worth_waiting |= occupant.is_nobody() || occupant.is_known_dead();
            }
            if !(is_worth_waiting && self.nap_for_a_place(began)?) {
                return Err(self.too_many_clients());
            }
        }
    }

    /// Takes the lowest free entry of `table` from `first` on. If there is none, reaps the dead, and
    /// waits for any entry that is about to be free.
    pub(super) fn claim_entry<T>(
        &self,
        table: &ClaimTable<T>,
        first: usize,
        is_brief: bool,
    ) -> Result<Option<usize>> {
        let process =
            self.processes.own().ok_or_else(|| Error::invalid(&self.path, "is closed; open it again"))?;
        let (mut began, mut has_unreaped_dead) = (None, false);
        loop {
            let claim = table
                .try_claim(first, Claimant { process, is_brief }, &|entries| self.back_entries(entries))?;
            let is_worth_waiting = match claim {
                Claim::Taken(index) => return Ok(Some(index)),
                Claim::Full { has_brief_claims } => has_brief_claims || has_unreaped_dead,
            };
            match began {
                None => began = Some(now()),
                Some(began) if is_worth_waiting && self.nap_for_a_place(began)? => {}
                Some(_) => return Ok(None),
            }
            self.reaper().reap_all();
            has_unreaped_dead = self.processes.has_unreaped_dead();
        }
    }

    /// Sleeps a moment, in a wait that `began` then. False if it has lasted too long.
    fn nap_for_a_place(&self, began: u64) -> Result<bool> {
        const WITHOUT_TIMEOUT: Duration = Duration::from_secs(60);
        if self.is_interrupted() {
            return Err(Error::Interrupted);
        }
        let waited = now() - began;
        sync::nap((waited / 4).clamp(MILLISECOND / 5, 20 * MILLISECOND));
        Ok(waited < sync::nanos(self.timeout().unwrap_or(WITHOUT_TIMEOUT)))
    }

    pub(super) fn too_many_clients(&self) -> Error {
        let limit = self.max_clients();
        let detail = format!(
            "too many clients; the limit is {}. Raise `max_clients` when nothing has it open",
            Commas(limit)
        );
        Error::limit(self.path(), limit, detail)
    }

    // Space.

    /// Gives `len` bytes at `start` real space, unless that would leave none for further clients.
    /// A cache can do with less, but a client cannot do without its slot.
    pub fn back<T: ?Sized>(&self, start: *const T, len: usize) -> Result<()> {
        // Each of the three parts may be rounded up to a huge page.
        let needed = len + self.unbacked_table_bytes() + 3 * HUGE_PAGE;
        if self.file.filesystem_space().is_some_and(|space| budget::free_bytes(&space) < needed as u64) {
            return Err(Errno::NOSPC).during(CLAIMING, self.location().unwrap_or(&self.path));
        }
        self.back_at_any_cost(start, len)
    }

    /// Whether `len` more bytes would leave room for the region's neighbours.
    pub fn has_memory_to_spare(&self, len: usize) -> bool {
        // The kernel can evict a file on disk.
        !self.file.is_in_memory().unwrap_or(true)
            || budget::spare_memory(self.file.filesystem_space()) >= len as u64
    }

    /// Gives clients their space ahead of need: all of it, on a filesystem that could well fill up, unless
    /// that would fill it.
    pub(super) fn reserve_for_clients(&self) {
        const AMPLE: u64 = 1 << 30;
        let is_tight = self.file.filesystem_space().is_some_and(|space| budget::free_bytes(&space) < AMPLE);
        let reserves_all = is_tight && self.has_memory_to_spare(self.unbacked_table_bytes());
        for clients in [HEADROOM].into_iter().chain(reserves_all.then_some(self.slots.entries.len())) {
            // Only a precaution, so it may fail.
            let _ = self
                .reader_slots
                .reserve(READER_SLOTS_PER_CLIENT * clients, &|entries| self.back_entries(entries));
            let _ = self.slots.reserve(clients, &|entries| self.back_entries(entries));
        }
    }

    fn unbacked_table_bytes(&self) -> usize {
        self.slots.unbacked_bytes() + self.reader_slots.unbacked_bytes()
    }

    fn back_entries<T>(&self, entries: &[T]) -> Result<()> {
        self.back_at_any_cost(entries, size_of_val(entries))
    }

    fn back_at_any_cost<T: ?Sized>(&self, start: *const T, len: usize) -> Result<()> {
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

    /// Moves what is in use to huge pages, and has all later space follow. Best effort, and slow
    /// enough to keep off the open path.
    pub fn ask_for_huge_pages(&self) {
        let huge = &self.common.huge;
        // Each part in use is rounded up to one.
        if self.settings.huge_pages
            && huge.compare_exchange(0, REFUSED, Relaxed, Relaxed).is_ok()
            && self.has_memory_to_spare(self.eager.len() * HUGE_PAGE)
        {
            let granted = self.eager.iter().filter(|range| self.collapse((*range).clone())).count();
            if granted > 0 {
                // Pairs with the acquire in `back_at_any_cost`.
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

impl Latches for Region {
    fn reset(&self, dead: &[SlotId]) -> bool {
        (self.settings.reset_latches)(self, dead)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.reaper().leave_place();
        }
    }
}
