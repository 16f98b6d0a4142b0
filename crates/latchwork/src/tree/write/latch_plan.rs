//! The pages that a mini-transaction will latch, each with the frame that it was found in.
//!
//! Rules:
//! 1. A plan is made while no page is latched, since finding a frame may read from disk or evict.
//! 2. It pins nothing. A page may leave its frame again, and latching then fails.
//!
//! It touches only the pool.

use smallvec::SmallVec;

use crate::Result;
use crate::pool::{Frame, Heat, OptimisticRead, PageId, PoolClient};
use crate::shm::HOLDS;
use crate::tree::page::address::{Extent, MapBits};

/// Names a page of a plan, in the mini-transaction that latches that plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PageHandle(u8);

const _: () = assert!(HOLDS <= u8::MAX as usize, "a handle can name every page that a client holds");

impl PageHandle {
    #[inline]
    pub(super) fn new(index: usize) -> Self {
        assert!(index < HOLDS, "a mini-transaction has more pages than a client can hold");
        Self(index as u8)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.into()
    }
}

#[derive(Clone, Copy)]
pub(super) struct PlannedPage<'a> {
    pub id: PageId,
    pub frame: Frame<'a>,
    /// It will be overwritten whole, so it need not have been read.
    pub is_blank: bool,
}

#[derive(Default)]
pub struct LatchPlan<'a> {
    pages: SmallVec<[PlannedPage<'a>; 4]>,
}

impl<'a> LatchPlan<'a> {
    #[inline]
    pub(super) fn pages(&self) -> &[PlannedPage<'a>] {
        &self.pages
    }

    #[inline]
    fn push(&mut self, page: PlannedPage<'a>) -> PageHandle {
        let handle = PageHandle::new(self.pages.len());
        self.pages.push(page);
        handle
    }

    /// Adds the page of an optimistic read.
    #[inline]
    pub fn add(&mut self, read: &OptimisticRead<'a>) -> PageHandle {
        self.push(PlannedPage { id: read.id, frame: read.frame, is_blank: false })
    }

    /// Adds a page that is about to be written for the first time, and finds it a frame.
    pub fn add_blank(&mut self, pages: PoolClient<'a>, id: PageId, heat: Heat) -> Result<PageHandle> {
        let frame = pages.latch_blank(id, heat)?.frame();
        Ok(self.push(PlannedPage { id, frame, is_blank: true }))
    }

    /// `None` if it lacks the page. Otherwise also whether that is blank.
    pub fn find(&self, id: PageId) -> Option<(PageHandle, bool)> {
        let index = self.pages.iter().position(|page| page.id == id)?;
        Some((PageHandle::new(index), self.pages[index].is_blank))
    }

    /// [`add`](Self::add), unless it has the page.
    pub fn add_once(&mut self, read: &OptimisticRead<'a>) -> PageHandle {
        self.find(read.id).map_or_else(|| self.add(read), |(page, _)| page)
    }

    pub fn page_count(&self) -> usize {
        self.pages.len()
    }

    /// Adds those of the allocation maps that cover `extent` which it lacks.
    pub fn add_maps(&mut self, pages: PoolClient<'a>, extent: Extent) -> Result<()> {
        for MapBits { map, .. } in extent.in_maps() {
            if self.find(map).is_none() {
                self.add(&pages.read_optimistic(map, Heat::Warm)?);
            }
        }
        Ok(())
    }
}
