//! One process's attachment to a region: its tables, and this process's place in them.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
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
use super::space::{CLAIMING, RegionSpace, SpaceState};
use super::wait_limits::WaitLimits;
use super::{budget, lease};
use crate::error::{Commas, Context};
use crate::os;
use crate::os::blocking;
use crate::os::fork::Generation;
use crate::os::map::{HUGE_PAGE, Mapping};
use crate::os::sync::{self, AtomicU64, MILLISECOND, now};
use crate::{Error, Result};

pub const DEFAULT_MAX_CLIENTS: usize = 8192;
/// Slots beyond `max_clients`, for opening, closing and background work.
pub(super) const RESERVED_SLOTS: usize = 16;
const _: () = assert!(1 + RESERVED_SLOTS + MOST_CLIENTS <= u16::MAX as usize, "a slot's number has 16 bits");
const READER_SLOTS_PER_CLIENT: usize = 4;
/// So many processes make a region busy.
const CROWD: usize = 32;
const ARRIVALS_PER_COUNT: usize = 8;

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
        space: SpaceState,
    }
}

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
    pub(super) file: Arc<RegionFile>,
    mapping: Arc<Mapping>,
    /// The mapping's address.
    base: usize,
    pub space: RegionSpace,
    pub(super) settings: Settings,
    /// The lock file that names the region, if one does.
    pub(super) lock: Option<Arc<LockFile>>,
    common: Mapped<CacheLine<Common>>,
    pub(super) processes: ProcessTable,
    pub(super) slots: ClaimTable<Slot>,
    pub(super) reader_slots: ClaimTable<CacheLine<AtomicU64>>,
    pub(super) spare_reader_slots: Mutex<Vec<usize>>,
    /// Relaxed: it is set and read by the thread that opens.
    has_found_crowd: AtomicBool,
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
        let (file, mapping) = (Arc::new(file), Arc::new(mapping));
        let common = tables.common.within(&mapping);
        let space = RegionSpace {
            state: common.part(|common| &common.space),
            path: file.path.as_deref().unwrap_or(path).into(),
            file: Arc::clone(&file),
            mapping: Arc::clone(&mapping),
            eager: layout.eager,
        };
        Ok(Arc::new_cyclic(|this| Self {
            id: os::random() | 1,
            generation: Generation::current(),
            this: this.clone(),
            path: path.into(),
            file,
            space,
            settings,
            lock,
            common,
            processes: ProcessTable::new(tables.processes.within(&mapping)),
            slots: tables.slots.within(&mapping),
            reader_slots: tables.reader_slots.within(&mapping),
            spare_reader_slots: Mutex::default(),
            has_found_crowd: AtomicBool::new(false),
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

    /// Whether this thread is in an attempt on this attachment; see `store/attempt.rs`.
    #[inline]
    pub fn is_in_attempt(&self) -> bool {
        blocking::is_forbidden_in(self.id())
    }

    /// Fails in an attempt. It comes before each step that may wait for the disk or for another client, or that takes long.
    #[inline]
    pub fn may_block(&self) -> Result<()> {
        if self.is_in_attempt() { Err(Error::WouldBlock) } else { Ok(()) }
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

    /// The most that there have been at once, and at least one.
    pub fn most_clients_so_far(&self) -> usize {
        self.slots.used().saturating_sub(1 + RESERVED_SLOTS).max(1)
    }

    pub fn reaper(&self) -> Reaper<'_> {
        let Self { file, processes, slots, reader_slots, path, .. } = self;
        Reaper {
            state: &self.common.reaper,
            file,
            processes,
            slots,
            reader_slots,
            latches: self,
            may_block: !self.is_in_attempt(),
            path,
        }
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
                    self.notice_crowd(arrival as usize);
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

    fn notice_crowd(&self, arrival: usize) {
        // A file of latches lasts, and stays as small as it can.
        if arrival < CROWD || !arrival.is_multiple_of(ARRIVALS_PER_COUNT) || self.lock.is_none() {
            return;
        }
        let processes = &self.processes;
        let present =
            processes.places_from(0).filter(|&process| !processes.occupant(process).is_nobody()).count();
        if present > CROWD {
            self.has_found_crowd.store(true, Relaxed);
            self.become_busy();
            // They may all claim their slots at one moment, and would then each claim the space. It may fail.
            let _ =
                self.slots.reserve(1 + RESERVED_SLOTS + present + ARRIVALS_PER_COUNT + HEADROOM, &self.space);
        }
    }

    /// Whether this process counted the others as it arrived, and found a crowd.
    pub fn has_found_crowd(&self) -> bool {
        self.has_found_crowd.load(Relaxed)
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
            let claim = table.try_claim(first, Claimant { process, is_brief }, &self.space);
            let lacks_memory = claim.as_ref().is_err_and(Error::is_out_of_space) && self.space.is_small();
            let is_worth_waiting =
                match if lacks_memory { Claim::Full { has_brief_claims: is_brief } } else { claim? } {
                    Claim::Taken(index) => {
                        if index >= ClaimTable::<T>::FIRST || !self.space.is_small() {
                            // Only a precaution, so it may fail.
                            let _ = table.reserve(index + HEADROOM, &self.space);
                        }
                        return Ok(Some(index));
                    }
                    Claim::Full { has_brief_claims } => has_brief_claims || has_unreaped_dead,
                };
            match began {
                None => began = Some(now()),
                Some(began) if is_worth_waiting && self.nap_for_a_place(began)? => {}
                Some(_) if lacks_memory => return Err(self.memory_is_full()),
                Some(_) => return Ok(None),
            }
            self.reaper().reap_all();
            has_unreaped_dead = self.processes.has_unreaped_dead();
        }
    }

    /// Sleeps a moment, in a wait that `began` then. False if it has lasted too long.
    fn nap_for_a_place(&self, began: u64) -> Result<bool> {
        const WITHOUT_TIMEOUT: Duration = Duration::from_secs(60);
        self.may_block()?;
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

    /// For a small region that must grow. It must not pass for a full disk, which is relieved by writing more log.
    pub fn memory_is_full(&self) -> Error {
        Error::limit(
            &self.path,
            0,
            "shared memory is full, and this needs more of it; make room in /dev/shm".into(),
        )
    }

    /// Gives `len` bytes at `start` real space, unless that would leave none for further clients.
    /// A cache can do with less, but a client cannot do without its slot.
    pub fn back<T: ?Sized>(&self, start: *const T, len: usize) -> Result<()> {
        // Each of the three parts may be rounded up to a huge page.
        let needed = len + self.unbacked_table_bytes() + 3 * HUGE_PAGE;
        if self.file.filesystem_space().is_some_and(|space| budget::free_bytes(&space) < needed as u64) {
            return Err(Errno::NOSPC).during(CLAIMING, &self.space.path);
        }
        self.space.claim_bytes(start.cast(), len)
    }

    /// For a region that has a crowd, or has taken much data; see `space.rs`. It is too slow for every open.
    pub fn become_busy(&self) {
        if self.settings.huge_pages {
            self.space.ask_for_huge_pages();
        }
        if self.space.is_small() {
            self.reserve_for_clients();
            // Only a precaution, so it may fail.
            let _ = self.space.claim_all_deferred();
        }
    }

    /// Gives clients their space ahead of need: all of it, on a filesystem that could well fill up, unless
    /// that would fill it.
    pub(super) fn reserve_for_clients(&self) {
        let reserves_all =
            self.file.could_fill_up() && self.space.has_memory_to_spare(self.unbacked_table_bytes());
        for clients in [HEADROOM].into_iter().chain(reserves_all.then_some(self.slots.entries.len())) {
            // Only a precaution, so it may fail.
            let _ = self.reader_slots.reserve(READER_SLOTS_PER_CLIENT * clients, &self.space);
            let _ = self.slots.reserve(clients, &self.space);
        }
    }

    fn unbacked_table_bytes(&self) -> usize {
        self.slots.unbacked_bytes() + self.reader_slots.unbacked_bytes()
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
