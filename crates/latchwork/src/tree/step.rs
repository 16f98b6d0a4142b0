//! A step: one atomic, logged change to a few pages.
//!
//! Rules:
//! 1. The pages are brought in beforehand, and nothing is read from disk under a latch.
//! 2. A client waits for a page only while it holds none. If a page is busy it lets all go, waits
//!    for that one, and tries the rest again. So no order is needed, and none can be violated.
//! 3. Nothing waits between the first change to a page and its release.

use std::cell::Cell;

use smallvec::SmallVec;

use super::gate::Writer;
use super::node::Still;
use super::ops::{Draft, Record};
use super::space::{Extent, PageNo, Vacancy};
use crate::Result;
use crate::latch::Mode;
use crate::log::{Appended, Lsn};
use crate::os::kill_point;
use crate::pool::{Frame, Glance, Heat, Latched, PageId, State};

/// A page that a step will latch.
#[derive(Clone, Copy)]
pub struct Want<'a> {
    id: PageId,
    frame: Frame<'a>,
    /// It will be overwritten whole, so it need not have been read.
    blank: bool,
}

impl<'a> From<&Glance<'a>> for Want<'a> {
    #[inline]
    fn from(glance: &Glance<'a>) -> Self {
        Self { id: glance.id, frame: glance.frame, blank: false }
    }
}

pub type Wants<'a> = SmallVec<[Want<'a>; 4]>;

impl<'a> Writer<'a> {
    /// Finds a frame for a page that is about to be written for the first time.
    pub(super) fn want_blank(self, page: PageNo, heat: Heat) -> Result<Want<'a>> {
        self.want_blank_id(page.id(), heat)
    }

    pub(super) fn want_blank_id(self, id: PageId, heat: Heat) -> Result<Want<'a>> {
        Ok(Want { id, frame: self.pages().latch_blank(id, heat)?.frame, blank: true })
    }

    /// Adds the allocation maps that cover `extent`.
    pub(super) fn want_maps(self, extent: Extent, wants: &mut Wants<'a>) -> Result<()> {
        for (id, _) in extent.in_maps() {
            if !wants.iter().any(|want| want.id == id) {
                wants.push(Want::from(&self.pages().glance(id, Heat::Warm)?));
            }
        }
        Ok(())
    }
}

thread_local! {
    static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

struct Held<'a> {
    id: PageId,
    page: Latched<'a>,
}

pub struct Step<'a> {
    writer: Writer<'a>,
    held: SmallVec<[Held<'a>; 1]>,
    draft: Draft,
    /// The held page of each section, in the record's order.
    changed: SmallVec<[u8; 16]>,
    /// Extents to allocate or to free.
    extents: Vec<(Extent, bool)>,
}

impl<'a> Step<'a> {
    #[inline]
    pub fn new(writer: Writer<'a>) -> Self {
        let draft = Draft::new(BUFFER.try_with(Cell::take).unwrap_or_default(), writer.part());
        Self { writer, held: SmallVec::new(), draft, changed: SmallVec::new(), extents: Vec::new() }
    }

    /// Latches `wants`, which keep their indexes. False if one has left its frame, or stays busy.
    #[inline]
    pub fn latch(&mut self, wants: &[Want<'a>]) -> Result<bool> {
        const ROUNDS: usize = 8;
        let pages = self.writer.pages();
        let usable = |want: &Want<'a>, page: Option<Latched<'a>>| {
            page.filter(|page| want.blank || page.version().state() == State::Ready)
                .map(|page| Held { id: want.id, page })
        };
        if wants.is_empty() {
            return Ok(true);
        }
        let mut first = 0;
        'round: for _ in 0..ROUNDS {
            let want = &wants[first];
            let Some(awaited) = usable(want, pages.relatch(want.frame, want.id, Mode::Exclusive)?) else {
                break;
            };
            self.held.push(awaited);
            for (index, want) in wants.iter().enumerate().filter(|&(index, _)| index != first) {
                match usable(want, pages.try_relatch(want.frame, want.id)?) {
                    Some(held) => self.held.push(held),
                    None => {
                        self.held.clear();
                        first = index;
                        continue 'round;
                    }
                }
            }
            if first > 0 {
                self.held[..=first].rotate_left(1);
            }
            return Ok(true);
        }
        Ok(false)
    }

    #[inline]
    pub fn node(&self, index: usize) -> Still<'_> {
        Still::new(self.held[index].page.page())
    }

    pub fn page(&self, index: usize) -> &crate::pool::Page {
        self.held[index].page.page()
    }

    /// Whether the page at `index` is as it was at `glance`.
    #[inline]
    pub fn is_as_seen(&self, index: usize, glance: &Glance<'_>) -> bool {
        let page = &self.held[index].page;
        page.frame.is(glance.frame) && page.version() == glance.version
    }

    pub fn index_of(&self, id: PageId) -> Option<usize> {
        self.held.iter().position(|held| held.id == id)
    }

    /// The page at `index`, and the record, open at that page's section. All of one page's
    /// operations must follow each other.
    #[inline]
    pub fn change(&mut self, index: usize) -> (Still<'_>, &mut Draft) {
        if self.changed.last() != Some(&(index as u8)) {
            self.changed.push(index as u8);
            self.draft.begin_section(self.held[index].id);
        }
        (Still::new(self.held[index].page.page()), &mut self.draft)
    }

    /// Allocates `vacancy`, whose maps are held. False if some of it, or of its space in the file,
    /// has been taken meanwhile.
    pub fn allocate(&mut self, vacancy: Vacancy) -> bool {
        let is_free = |(id, bits)| {
            self.index_of(id).is_some_and(|index| super::space::are_free(self.page(index), bits))
        };
        let free = vacancy.extent.in_maps().all(is_free) && vacancy.has_space(*self.writer);
        self.extents.extend(free.then_some((vacancy.extent, true)));
        free
    }

    /// Frees `extent`. False if its maps are not held.
    pub fn free(&mut self, extent: Extent) -> bool {
        let held = extent.in_maps().all(|(id, _)| self.index_of(id).is_some());
        self.extents.extend(held.then_some((extent, false)));
        held
    }

    pub fn commit(&mut self) -> Result<Option<Lsn>> {
        self.commit_if(|| {}, || true)
    }

    /// Logs and applies the step, releases the pages, and returns the record's end. `None` if it
    /// must be tried again. `condition` runs once the record has its position, and `announce` if
    /// that holds: every later snapshot then includes the step.
    #[inline]
    pub fn commit_if(
        &mut self,
        announce: impl FnOnce(),
        condition: impl FnOnce() -> bool,
    ) -> Result<Option<Lsn>> {
        let (writer, wal) = (self.writer, &self.writer.tree.wal);
        if !self.extents.is_empty() {
            self.write_bits();
        }
        if self.changed.is_empty() {
            // It changes nothing, but stands after all that it has read.
            let end = wal.end();
            let holds = writer.may_write() && condition();
            self.held.clear();
            // Or else it would be told of an earlier group's failure, however well the disk is now.
            wal.settle_doubt(writer.client)?;
            return Ok(holds.then_some(end));
        }
        self.for_changed(Latched::begin_change);
        kill_point!("step.marked");
        let accept = || (writer.may_write() && condition()).then(announce).is_some();
        match wal.try_append(writer.client, &self.draft.bytes, accept) {
            Ok(Appended::At(record)) => {
                self.apply(record.end)?;
                Ok(Some(record.end))
            }
            not_appended => {
                self.for_changed(Latched::cancel_change);
                self.held.clear();
                if let Appended::NoRoom = not_appended? {
                    wal.make_room(writer.client, self.draft.bytes.len())?;
                }
                Ok(None)
            }
        }
    }

    #[inline]
    fn for_changed(&mut self, action: impl Fn(&mut Latched<'a>)) {
        self.changed.iter().for_each(|&index| action(&mut self.held[usize::from(index)].page));
    }

    fn write_bits(&mut self) {
        for index in 0..self.held.len() {
            for at in 0..self.extents.len() {
                let ((extent, allocated), map) = (self.extents[at], self.held[index].id);
                for (_, bits) in extent.in_maps().filter(|(id, _)| *id == map) {
                    self.change(index).1.bits(allocated, bits);
                }
            }
        }
    }

    #[inline]
    fn apply(&mut self, end: Lsn) -> Result<()> {
        let tree = self.writer.tree;
        let sections = Record::parse(&self.draft.bytes, end).into_iter().flatten();
        for (section, &index) in sections.zip(&self.changed) {
            kill_point!("step.applying");
            let Held { id, page } = &mut self.held[usize::from(index)];
            // On failure the pages stay torn, and are never read or written as they are.
            let untidy = section.and_then(|section| section.apply(page.page_mut()));
            if untidy.ok_or_else(|| tree.cache.file().damaged(*id, "is malformed"))? {
                tree.mark_untidy(*id);
            }
            page.set_lsn(end);
        }
        self.for_changed(Latched::end_change);
        kill_point!("step.applied");
        self.held.clear();
        self.extents.iter().for_each(|&(extent, allocated)| tree.state.space.note(extent, allocated));
        Ok(())
    }
}

impl Drop for Step<'_> {
    #[inline]
    fn drop(&mut self) {
        let buffer = std::mem::take(&mut self.draft.bytes);
        if buffer.capacity() <= 256 << 10 {
            let _ = BUFFER.try_with(|kept| kept.set(buffer));
        }
    }
}
