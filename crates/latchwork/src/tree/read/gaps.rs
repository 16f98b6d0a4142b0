//! Gaps: stretches of keys in which a thread's recent scans found nothing. A queue's reader crosses the
//! same one for each item, and this lets it confirm a few pages instead of reading them.
//!
//! Rules:
//! 1. A gap rests on pages: leaves whose every version its snapshot sees, and inner pages that mark
//!    subtrees as dead by then. While those are unchanged, no later snapshot has an entry in it, and no
//!    key in it has changed since.
//! 2. Nothing in it awaits a sync.
//!
//! It touches this thread's list, and the pool.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::search::Direction;
use crate::log::Lsn;
use crate::pool::{Heat, OptimisticRead, PageAsRead, PoolClient};
use crate::tree::page::cell::{Place, VersionKey};

const REMEMBERED: usize = 4;
const MOST_PAGES: usize = 12;

thread_local! {
    /// The latest first.
    static GAPS: RefCell<VecDeque<Arc<Gap>>> = const { RefCell::new(VecDeque::new()) };
}

#[derive(Clone)]
pub struct Gap {
    /// The attachment whose frames those are.
    region: u64,
    low: Place,
    high: Place,
    since: Lsn,
    pages: Vec<PageAsRead>,
}

/// A gap that has just been confirmed.
pub struct Confirmed<'a> {
    pub gap: Arc<Gap>,
    pub reads: SmallVec<[OptimisticRead<'a>; 4]>,
}

impl Gap {
    /// One of no width.
    fn at(pages: PoolClient<'_>, place: &Place) -> Self {
        let region = pages.client.region.id();
        Self { region, low: place.clone(), high: place.clone(), since: Lsn(0), pages: Vec::new() }
    }

    /// Where a walk enters it, and where it leaves.
    pub fn ends(&self, direction: Direction) -> [&Place; 2] {
        match direction {
            Direction::Forward => [&self.low, &self.high],
            Direction::Backward => [&self.high, &self.low],
        }
    }

    /// The remembered one that a walk at `snapshot` enters at `from`, if it still holds.
    #[inline]
    pub fn find<'a>(
        pages: PoolClient<'a>,
        from: VersionKey<'_>,
        direction: Direction,
        snapshot: Lsn,
    ) -> Option<Confirmed<'a>> {
        let is_it = |gap: &&Arc<Gap>| {
            gap.region == pages.client.region.id() && gap.ends(direction)[0].as_ref() == from
        };
        let gap = GAPS
            .try_with(|gaps| gaps.borrow().iter().find(is_it).cloned())
            .ok()?
            .filter(|gap| gap.since <= snapshot)?;
        let confirm = |page: &PageAsRead| {
            pages.read_optimistic(page.id, Heat::Warm).ok().filter(|read| read.as_read() == *page)
        };
        Some(Confirmed { reads: gap.pages.iter().map(confirm).collect::<Option<_>>()?, gap })
    }

    /// Widens it up to `reached`, on the word of `pages` as `snapshot` saw them, and remembers it. `None` if it
    /// would rest on too many.
    fn widen(
        mut self,
        direction: Direction,
        reached: &Place,
        pages: &[PageAsRead],
        snapshot: Lsn,
    ) -> Option<Self> {
        self.pages.extend(pages);
        if self.pages.len() > MOST_PAGES {
            return None;
        }
        self.since = self.since.max(snapshot);
        if direction == Direction::Forward { &mut self.high } else { &mut self.low }.set(reached.as_ref());
        let _ = GAPS.try_with(|gaps| {
            let mut gaps = gaps.borrow_mut();
            gaps.retain(|other| other.ends(direction)[0].as_ref() != self.ends(direction)[0].as_ref());
            gaps.push_front(Arc::new(self.clone()));
            gaps.truncate(REMEMBERED);
        });
        Some(self)
    }

    /// For a model, which puts the region back as it was.
    #[cfg(all(test, models))]
    pub fn forget_all() {
        GAPS.take();
    }
}

/// The gap from a walk's start up to its next leaf.
pub enum LeadingGap {
    /// No leaf has been loaded.
    Unknown,
    /// It has no width, and lies here.
    At(Place),
    Remembered(Arc<Gap>),
    Widened(Gap),
    /// The walk has gone past its end.
    Ended,
}

impl LeadingGap {
    pub fn widen(
        &mut self,
        pages: PoolClient<'_>,
        (direction, snapshot): (Direction, Lsn),
        reached: &Place,
        passed: &[PageAsRead],
    ) {
        let gap = match std::mem::replace(self, Self::Ended) {
            Self::At(start) => Gap::at(pages, &start),
            Self::Remembered(gap) => Arc::unwrap_or_clone(gap),
            Self::Widened(gap) => gap,
            Self::Unknown | Self::Ended => return,
        };
        *self = gap.widen(direction, reached, passed, snapshot).map_or(Self::Ended, Self::Widened);
    }
}
