//! A mini-transaction: one atomic, logged change to a few pages.
//!
//! Its user latches a plan, reads the pages, writes operations into the record, and commits. The
//! pages change only then, by redo of that very record. Dropping it before changes nothing.
//!
//! Rules:
//! 1. The pages are brought in beforehand, and nothing is read from disk under a latch.
//! 2. A client waits for a page only while it holds none. If a page is busy it lets all go, waits
//!    for that one, and tries the rest again. So no order is needed, and none can be violated.
//! 3. The pages are marked as changing before the record has a position, and nothing waits between
//!    the first change to a page and its release.
//! 4. A record has one section for each page that it changes, since redo goes by the page's position.
//!    That of a page which was never read begins with an image.
//! 5. A page's bit changes in the mini-transaction that links or unlinks it, so no crash leaks one.
//!    Only a free page is allocated, and only one in use is freed.
//!
//! It touches the pool and the log, and leaves hints for allocation and for vacuum.

use std::cell::Cell;

use smallvec::SmallVec;

use super::latch_plan::{LatchPlan, PageHandle, PlannedPage};
use super::writer::Writer;
use crate::latch::Mode;
use crate::log::{Appended, Lsn};
use crate::os::kill_point;
use crate::pool::{FrameState, Latched, OptimisticRead, Page, PageId, PageView, PunchSequence};
use crate::tree::page::address::{Extent, MapBits};
use crate::tree::page::bitmap::{self, Allocation};
use crate::tree::page::kind::PageKind;
use crate::tree::page::node::StableNode;
use crate::tree::read::fetch::unexpected_page;
use crate::tree::redo::builder::RedoBuilder;
use crate::tree::redo::record::{Note, RedoKind, RedoRecord, STAMP_ALIGNMENT};
use crate::{Error, Result};

/// How often latching begins again at a busy page before it gives up.
const LATCH_ROUNDS: usize = 8;
/// A thread keeps a buffer of up to this size for its next record.
const KEPT_BUFFER_SIZE: usize = 256 << 10;

thread_local! {
    static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Pages that looked free, and were given space in the file.
#[derive(Clone, Copy)]
pub struct FreeExtent {
    pub extent: Extent,
    /// The pool's punch sequence from before the space was claimed.
    pub claimed_in: PunchSequence,
}

struct HeldPage<'a> {
    id: PageId,
    latched: Latched<'a>,
    is_blank: bool,
}

impl<'a> HeldPage<'a> {
    /// `None` unless the planned page was latched, and has been read or need not be.
    #[inline]
    fn of(planned: &PlannedPage<'a>, latched: Option<Latched<'a>>) -> Option<Self> {
        let latched = latched?;
        let is_usable = planned.is_blank || latched.version().state() == FrameState::Ready;
        is_usable.then_some(Self { id: planned.id, latched, is_blank: planned.is_blank })
    }
}

/// An extent, and what its bits are to say.
#[derive(Clone, Copy)]
struct AllocationChange {
    extent: Extent,
    to: Allocation,
    /// Whether the pages are for a write-once value.
    is_reserved: bool,
}

pub struct MiniTransaction<'a> {
    writer: &'a Writer<'a>,
    /// In the order of the plan.
    held: SmallVec<[HeldPage<'a>; 1]>,
    record: RedoBuilder,
    /// The page of each section, in the record's order.
    changed: SmallVec<[PageHandle; 16]>,
    allocation_changes: Vec<AllocationChange>,
}

impl<'a> MiniTransaction<'a> {
    #[cold]
    pub fn note_deadline_ended(&self) {
        self.writer.deadlines_ended.update(|count| count + 1);
    }

    #[inline(always)]
    pub fn new(writer: &'a Writer<'a>) -> Self {
        Self::of_kind(writer, RedoKind::Standalone)
    }

    #[inline(always)]
    pub fn of_kind(writer: &'a Writer<'a>, kind: RedoKind) -> Self {
        let buffer = BUFFER.try_with(Cell::take).unwrap_or_default();
        Self {
            writer,
            held: SmallVec::new(),
            record: RedoBuilder::new(buffer, kind),
            changed: SmallVec::new(),
            allocation_changes: Vec::new(),
        }
    }

    /// Latches the pages of `plan`. False, with none held, if one has left its frame or stays busy.
    #[inline(always)]
    pub fn latch(&mut self, plan: &LatchPlan<'a>) -> Result<bool> {
        let (pages, plan) = (self.writer.pages, plan.pages());
        if plan.is_empty() {
            return Ok(true);
        }
        // The one page that we may wait for.
        let mut awaited = 0;
        'round: for _ in 0..LATCH_ROUNDS {
            debug_assert!(self.held.is_empty(), "a client waits for a page while it holds another");
            let planned = &plan[awaited];
            match HeldPage::of(planned, pages.relatch(planned.frame, planned.id, Mode::Exclusive)?) {
                Some(page) => self.held.push(page),
                None => break,
            }
            for (index, planned) in plan.iter().enumerate() {
                if index == awaited {
                    continue;
                }
                let Some(page) = HeldPage::of(planned, pages.try_relatch(planned.frame, planned.id)?) else {
                    self.held.clear();
                    awaited = index;
                    continue 'round;
                };
                self.held.push(page);
            }
            if awaited > 0 {
                // It was latched first, and now takes its place in the plan's order.
                self.held[..=awaited].rotate_left(1);
            }
            return Ok(true);
        }
        Ok(false)
    }

    /// A page as it was latched: operations do not show until the commit.
    #[inline]
    pub fn page(&self, page: PageHandle) -> &Page {
        self.held[page.index()].latched.page()
    }

    #[inline]
    pub fn node(&self, page: PageHandle) -> StableNode<'_> {
        StableNode::new(self.page(page))
    }

    /// [`node`](Self::node), for one that is about to be copied or divided, at the level expected.
    pub fn verified_node(&self, page: PageHandle, level: u8) -> Result<StableNode<'_>> {
        let node = self.node(page);
        if node.level() == Some(level) && node.is_well_formed() {
            Ok(node)
        } else {
            Err(self.unexpected(page))
        }
    }

    /// The error for a page that is not what it should be.
    #[cold]
    pub fn unexpected(&self, page: PageHandle) -> Error {
        unexpected_page(self.writer.pages, self.held[page.index()].id)
    }

    /// Whether a page is as it was at an optimistic read.
    #[inline(always)]
    pub fn is_unchanged_since(&self, page: PageHandle, read: &OptimisticRead<'_>) -> bool {
        let latched = &self.held[page.index()].latched;
        latched.frame().is(read.frame) && latched.version() == read.version
    }

    /// `None` if the page is not held.
    pub fn handle_of(&self, id: PageId) -> Option<PageHandle> {
        self.held.iter().position(|held| held.id == id).map(PageHandle::new)
    }

    /// The first held page that `is_such`.
    pub fn handle_where(&self, is_such: impl Fn(PageView<'_>) -> bool) -> Option<PageHandle> {
        let is_such = |held: &HeldPage<'_>| !held.is_blank && is_such(PageView::of(held.latched.page()));
        self.held.iter().position(is_such).map(PageHandle::new)
    }

    /// The record, open at the section of `page`. All of one page's operations must follow each other.
    #[inline(always)]
    pub fn redo(&mut self, page: PageHandle) -> &mut RedoBuilder {
        if self.changed.last() != Some(&page) {
            assert!(!self.changed.contains(&page), "a record has two sections for one page");
            self.changed.push(page);
            self.record.begin_section(self.held[page.index()].id);
        }
        &mut self.record
    }

    pub fn holds_maps_of(&self, extent: Extent) -> bool {
        extent.in_maps().all(|in_map| self.handle_of(in_map.map).is_some())
    }

    /// Allocates `free`, whose maps are held. False if some of it, or of its space in the file, has
    /// been taken meanwhile.
    pub fn allocate(&mut self, free: FreeExtent) -> Result<bool> {
        self.take(free, false)
    }

    /// The same, for pages that will be written past the log and the pool.
    pub fn reserve(&mut self, free: FreeExtent) -> Result<bool> {
        self.take(free, true)
    }

    fn take(&mut self, free: FreeExtent, is_reserved: bool) -> Result<bool> {
        let FreeExtent { extent, claimed_in } = free;
        if self.first_map_not_all(extent, Allocation::Free)?.is_some() {
            return Ok(false);
        }
        // We hold the maps, so nobody returns the space to the filesystem from here on.
        let pages = self.writer.pages;
        let has_space = claimed_in.lasts_until(pages.space().punch_sequence())
            || pages.space().claim(extent.ids()).is_ok();
        if has_space {
            self.allocation_changes.push(AllocationChange { extent, to: Allocation::InUse, is_reserved });
        }
        Ok(has_space)
    }

    /// Frees `extent`, whose maps are held.
    pub fn free(&mut self, extent: Extent) -> Result<()> {
        if let Some(map) = self.first_map_not_all(extent, Allocation::InUse)? {
            return Err(self.unexpected(map));
        }
        self.allocation_changes.push(AllocationChange { extent, to: Allocation::Free, is_reserved: false });
        Ok(())
    }

    /// The first map in which some page of `extent` is not as `expected`.
    fn first_map_not_all(&self, extent: Extent, expected: Allocation) -> Result<Option<PageHandle>> {
        for MapBits { map, bits } in extent.in_maps() {
            let map = self.handle_of(map).expect("an extent's maps are held");
            let view = PageView::of(self.page(map));
            if !PageKind::Map.is_kind_of(view) {
                return Err(self.unexpected(map));
            }
            if !bitmap::are_all(view, bits, expected) {
                return Ok(Some(map));
            }
        }
        Ok(None)
    }

    pub fn commit(&mut self) -> Result<Option<Lsn>> {
        self.commit_if(None, || {}, || true, || {})
    }

    /// Logs and applies the record, releases the pages, and returns the record's end. `None` if it
    /// must be tried again. `on_marked` runs once the pages are marked as changing, and before the record
    /// has a position. `condition` runs once the record has its position, and `announce` if
    /// that holds: every later snapshot then includes the change. If it changes nothing, its `note` is not logged.
    #[inline]
    pub fn commit_if(
        &mut self,
        note: Option<Note<'_>>,
        on_marked: impl FnOnce(),
        condition: impl FnOnce() -> bool,
        announce: impl FnOnce(),
    ) -> Result<Option<Lsn>> {
        let writer = self.writer;
        let (log, client) = (writer.log, writer.pages.client);
        if !self.allocation_changes.is_empty() {
            self.log_allocation_changes();
        }
        if self.changed.is_empty() {
            // It changes nothing, but stands after all that it has read.
            let end = log.end();
            let holds = condition();
            self.held.clear();
            // Or else it would be told of an earlier group's failure, however well the disk is now.
            log.settle_doubt(client)?;
            return Ok(holds.then_some(end));
        }
        if let Some(note) = note {
            self.record.end_with(note);
        }
        if self.held.iter().any(|held| held.is_blank) {
            self.assert_blank_pages_get_images();
        }
        self.for_each_changed(Latched::begin_change);
        on_marked();
        kill_point!("mtr.marked");
        let accept = || {
            let holds = condition();
            if holds {
                announce();
            }
            holds
        };
        match log.try_append(client, self.record.bytes(), accept) {
            Ok(Appended::At(record)) => {
                self.apply(record.end)?;
                Ok(Some(record.end))
            }
            not_appended => {
                self.for_each_changed(Latched::cancel_change);
                self.held.clear();
                if let Appended::NoRoom = not_appended? {
                    log.make_room(client, self.record.bytes().len())?;
                }
                Ok(None)
            }
        }
    }

    #[inline]
    fn for_each_changed(&mut self, action: impl Fn(&mut Latched<'a>)) {
        for page in &self.changed {
            action(&mut self.held[page.index()].latched);
        }
    }

    /// They are logged last, and map by map, so that each map has one section. It may be open already.
    fn log_allocation_changes(&mut self) {
        let changes = std::mem::take(&mut self.allocation_changes);
        let open = self.changed.last().copied();
        let others = (0..self.held.len()).map(PageHandle::new).filter(|&page| Some(page) != open);
        for page in open.into_iter().chain(others) {
            let id = self.held[page.index()].id;
            for change in &changes {
                if let Some(in_map) = change.extent.in_maps().find(|in_map| in_map.map == id) {
                    if change.is_reserved {
                        self.redo(page).reserve(in_map.bits);
                    } else {
                        self.redo(page).set_bits(in_map.bits, change.to);
                    }
                }
            }
        }
        self.allocation_changes = changes;
    }

    #[inline(never)]
    fn assert_blank_pages_get_images(&self) {
        let sections = RedoRecord::parse(self.record.bytes(), Lsn(0)).expect("our record is of a known kind");
        for (section, page) in sections.zip(&self.changed) {
            let is_image = section.is_some_and(|section| section.image_kind().is_some());
            assert!(is_image || !self.held[page.index()].is_blank, "a page's life begins without an image");
        }
    }

    /// Redoes our own record, which ends at `end`, and releases the pages.
    #[inline]
    fn apply(&mut self, end: Lsn) -> Result<()> {
        debug_assert!(end.0.is_multiple_of(STAMP_ALIGNMENT), "a record's end is no ordinary stamp");
        let writer = self.writer;
        let sections = RedoRecord::parse(self.record.bytes(), end).expect("our record is of a known kind");
        for (section, page) in sections.zip(&self.changed) {
            kill_point!("mtr.applying");
            let section = section.expect("our record is whole");
            let HeldPage { id, latched, is_blank } = &mut self.held[page.index()];
            debug_assert!(section.page == *id, "a section is applied to another page");
            debug_assert!(*is_blank || latched.lsn() < end, "a page's position moves back");
            let Some(applied) = section.apply(latched.page_mut()) else {
                // The pages stay torn, and are never read or written as they are.
                return Err(writer.pages.pool.file().damaged(*id, "is malformed"));
            };
            if applied.needs_vacuum {
                writer.dead_versions.insert(*id);
            }
            latched.set_lsn(end);
        }
        self.for_each_changed(Latched::end_change);
        kill_point!("mtr.applied");
        self.held.clear();
        for change in &self.allocation_changes {
            match change.to {
                Allocation::InUse => {
                    writer.hints.reduce_unreturned_pages(change.extent.count.into());
                    writer.pages_allocated.update(|count| count.saturating_add(change.extent.count));
                }
                Allocation::Free => writer.hints.count_freed(change.extent),
            }
        }
        Ok(())
    }
}

impl Drop for MiniTransaction<'_> {
    #[inline]
    fn drop(&mut self) {
        let buffer = self.record.take_buffer();
        if buffer.capacity() <= KEPT_BUFFER_SIZE {
            let _ = BUFFER.try_with(|kept| kept.set(buffer));
        }
    }
}
