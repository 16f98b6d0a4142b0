//! Giving a mini-transaction's overflow values their room, and logging their bytes.
//!
//! Rules:
//! 1. A value's [`Form`] follows from its length, so that no size wastes much space or time.
//! 2. A value takes the granules of the version before it, if it needs as many and no snapshot could see that one.
//!    That allocates nothing, and leaves nothing for vacuum.
//! 3. Planning holds no latch, so `claim` and the leaf's writer confirm all that it found.
//!
//! It touches the values' pages, and whatever `allocate` and `granules` do.

use smallvec::SmallVec;

use super::allocate::{claim_space, find_free};
use super::granules::{self, FreeGranules, GranuleChanges, Search};
use super::latch_plan::{LatchPlan, PageHandle};
use super::mtr::{FreeExtent, MiniTransaction};
use super::writer::Writer;
use crate::pool::{Heat, OptimisticRead, PageView, PunchSequence};
use crate::tree::features::{SHARED_PAGES, WRITE_ONCE_VALUES};
use crate::tree::page::address::PageNo;
use crate::tree::page::bitmap::Allocation;
use crate::tree::page::cell::{NOW, VersionKey};
use crate::tree::page::granule::Granules;
use crate::tree::page::kind::PageKind;
use crate::tree::page::node::Node;
use crate::tree::page::overflow::{self, MAX_SHARED, OverflowRef};
use crate::tree::state::allocation_hints::AllocationHints;
use crate::{Error, Result};

/// From this length on, writing a value to the log and to the double-write file costs more than two syncs do.
const LEAST_WRITTEN_ONCE: usize = 512 << 10;
/// What a record with one value may take beyond that.
const CELL_AND_MAP_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// In granules, logged along with its cell.
    Shared,
    /// In an extent, which is logged.
    Logged,
    /// In an extent that passes through neither the log nor the pool. Only a large commit writes one.
    WriteOnce,
}

impl Form {
    pub fn of(writer: &Writer<'_>, len: usize) -> Self {
        // It decides only in the tiny rings of tests.
        let max_payload = writer.log.max_payload();
        if len <= MAX_SHARED.min(max_payload - CELL_AND_MAP_BYTES) {
            Self::Shared
        } else if len >= LEAST_WRITTEN_ONCE.min(2 * max_payload)
            && writer.pages.pool.file().can_write_durably()
        {
            Self::WriteOnce
        } else {
            Self::Logged
        }
    }
}

/// Where a value is to go.
#[derive(Clone, Copy)]
pub struct Placement {
    pub at: OverflowRef,
    /// Whether that is where the version before it lies.
    pub is_in_place: bool,
}

/// Bytes for one page.
struct PlannedPiece<'w> {
    number: PageNo,
    page: PageHandle,
    is_blank: bool,
    /// In a shared page. `None` in an extent.
    at: Option<usize>,
    bytes: &'w [u8],
}

/// The overflow values of one mini-transaction, in the order of their keys.
#[derive(Default)]
pub struct ValuePlan<'w> {
    pub placements: SmallVec<[Placement; 1]>,
    pieces: SmallVec<[PlannedPiece<'w>; 2]>,
    /// For all values of other forms than `Shared`; how many of its pages they have taken; and their form.
    extent: Option<(FreeExtent, u32, Form)>,
    /// The runs to allocate, with their maps.
    runs: SmallVec<[(PageHandle, Granules); 1]>,
    /// From before the space of their new pages was claimed.
    claimed_in: Option<PunchSequence>,
}

impl<'w> ValuePlan<'w> {
    /// Finds so many pages for the values of `form` that are to come. False if the caller must try again.
    pub fn find_extent<'a>(
        &mut self,
        writer: &Writer<'a>,
        plan: &mut LatchPlan<'a>,
        pages: u32,
        form: Form,
    ) -> Result<bool> {
        if form == Form::WriteOnce {
            writer.pages.enable_features(WRITE_ONCE_VALUES)?;
        }
        let Some(free) = find_free(writer, pages)? else { return Ok(false) };
        plan.add_maps(writer.pages, free.extent)?;
        self.extent = Some((free, 0, form));
        Ok(true)
    }

    /// Gives a value the next of those pages. The caller writes them.
    pub fn add_unwritten(&mut self, len: usize) -> OverflowRef {
        let (free, taken, _) = self.extent.as_mut().expect("a value's pages have been found");
        let at = OverflowRef::in_extent(PageNo(free.extent.first.0 + *taken), len);
        *taken += overflow::pages_for(len);
        assert!(*taken <= free.extent.count, "a value passes the end of its extent");
        self.placements.push(Placement { at, is_in_place: false });
        at
    }

    /// The same, for a value that is logged along with its cell.
    pub fn add_logged<'a>(
        &mut self,
        writer: &Writer<'a>,
        plan: &mut LatchPlan<'a>,
        value: &'w [u8],
    ) -> Result<()> {
        let pages = self.add_unwritten(value.len()).extent().pages();
        for (number, bytes) in pages.zip(value.chunks(overflow::BYTES_PER_PAGE)) {
            let page = plan.add_blank(writer.pages, number.id(), Heat::Warm)?;
            self.pieces.push(PlannedPiece { number, page, is_blank: true, at: None, bytes });
        }
        Ok(())
    }

    /// Applies rule 2 to the value of `key`, whose `leaf` this is. False if it cannot.
    pub fn add_in_place<'a>(
        &mut self,
        writer: &Writer<'a>,
        plan: &mut LatchPlan<'a>,
        (leaf, key): (&OptimisticRead<'a>, &[u8]),
        value: &'w [u8],
    ) -> Result<bool> {
        let node = Node::new(leaf.view());
        let last = node.version_of(key, node.seek(VersionKey { key, stamp: NOW }));
        let unseen = last.filter(|last| last.meta.is_shared() && last.stamp >= writer.snapshots.ceiling());
        let suits = |old: &Granules| old.count == Granules::count_for(value.len()) && old.is_well_formed();
        match unseen.and_then(|last| node.overflow(&last).granules()).filter(suits) {
            Some(granules) if leaf.is_valid() => {
                let placement =
                    Placement { at: OverflowRef::in_granules(granules, value.len()), is_in_place: true };
                self.add_pieces(writer, plan, placement, value, |_| false)
            }
            _ => Ok(false),
        }
    }

    /// Finds granules for a value. False if the caller must try again.
    pub fn add_shared<'a>(
        &mut self,
        writer: &Writer<'a>,
        plan: &mut LatchPlan<'a>,
        value: &'w [u8],
    ) -> Result<bool> {
        writer.pages.enable_features(SHARED_PAGES)?;
        let taken = |page: PageNo| match self.extent {
            Some((free, ..)) if free.extent.contains(page) => u64::MAX,
            _ => self.runs.iter().fold(0, |taken, (_, run)| taken | run.mask_in(page)),
        };
        let count = Granules::count_for(value.len());
        // If this attempt fails, the next must find again what it had taken.
        let shares_hint = |(_, run): &(_, Granules)| {
            AllocationHints::class_of_granules(run.count) == AllocationHints::class_of_granules(count)
        };
        let search = if self.runs.iter().any(shares_hint) { Search::Peeking } else { Search::Onward };
        let claimed_in = self.claimed_in.unwrap_or_else(|| writer.pages.space().punch_sequence());
        let found = granules::find(writer, count, taken, search).and_then(|found| match found {
            Some(free) if free.granules.extent().pages().any(|page| free.is_new(page)) => {
                claim_space(writer, free.granules.extent()).map(|()| Some(free))
            }
            other => Ok(other),
        });
        let free = match found {
            Err(error) if error.is_out_of_space() => {
                granules::find(writer, count, taken, Search::InGaps)?.ok_or(error)?
            }
            Ok(Some(free)) => free,
            other => return other.map(|_| false),
        };
        let (FreeGranules { granules, map }, is_new) = (free, |page| free.is_new(page));
        self.claimed_in = Some(claimed_in);
        let placement = Placement { at: OverflowRef::in_granules(granules, value.len()), is_in_place: false };
        if !self.add_pieces(writer, plan, placement, value, is_new)? {
            // A damaged page must not fail every write from now on.
            let (start, past) = (writer.hints.granule_search_start(count), PageNo(granules.first_page.0 + 1));
            writer.hints.skip_granules_to(count, start, past);
            return Ok(false);
        }
        plan.add_maps(writer.pages, granules.extent())?;
        self.runs.push((plan.add_once(&map), granules));
        Ok(true)
    }

    /// False, with the value not added, if a page is no shared one. It may have been freed meanwhile.
    fn add_pieces<'a>(
        &mut self,
        writer: &Writer<'a>,
        plan: &mut LatchPlan<'a>,
        placement: Placement,
        mut value: &'w [u8],
        is_new: impl Fn(PageNo) -> bool,
    ) -> Result<bool> {
        let pieces_before = self.pieces.len();
        for part in placement.at.parts(0..value.len()) {
            let id = part.page.id();
            let (page, is_blank) = match plan.find(id) {
                Some(planned) => planned,
                None if is_new(part.page) => (plan.add_blank(writer.pages, id, Heat::Warm)?, true),
                None => match writer.pages.read_optimistic(id, Heat::Warm) {
                    Ok(read) if PageKind::Shared.is_kind_of(read.view()) => (plan.add(&read), false),
                    Ok(_) | Err(Error::Damaged { .. }) => {
                        self.pieces.truncate(pieces_before);
                        return Ok(false);
                    }
                    Err(error) => return Err(error),
                },
            };
            let bytes = value.split_off(..part.in_page.len()).expect("the parts add up");
            self.pieces.push(PlannedPiece {
                number: part.page,
                page,
                is_blank,
                at: Some(part.in_page.start),
                bytes,
            });
        }
        self.placements.push(placement);
        Ok(true)
    }

    /// With the plan latched: allocates the room, and logs the bytes. False if the caller must try again.
    pub fn claim(&mut self, mtr: &mut MiniTransaction<'_>) -> Result<bool> {
        let has_extent = match self.extent {
            Some((free, _, Form::WriteOnce)) => mtr.reserve(free)?,
            Some((free, ..)) => mtr.allocate(free)?,
            None => true,
        };
        let mut changes = GranuleChanges::default();
        if !has_extent || !self.runs.iter().all(|&(map, run)| changes.flip(mtr, map, run, Allocation::Free)) {
            return Ok(false);
        }
        let is_as_planned = |piece: &PlannedPiece<'_>| {
            piece.is_blank == changes.is_new(piece.number)
                && (piece.is_blank || PageKind::Shared.is_kind_of(PageView::of(mtr.page(piece.page))))
        };
        if !self.pieces.iter().filter(|piece| piece.at.is_some()).all(is_as_planned) {
            return Ok(false);
        }
        if let Some(claimed_in) = self.claimed_in
            && !changes.allocate(mtr, claimed_in)?
        {
            return Ok(false);
        }
        // Each page has one section.
        self.pieces.sort_unstable_by_key(|piece| (piece.number, piece.at));
        let overlap = |pair: &[PlannedPiece<'_>]| {
            pair[0].number == pair[1].number && pair[0].at.map(|at| at + pair[0].bytes.len()) > pair[1].at
        };
        // One has been freed since it was planned, or else their cells are damaged.
        if self.pieces.windows(2).any(overlap) {
            return Ok(false);
        }
        for of_page in self.pieces.chunk_by(|one, next| one.number == next.number) {
            let redo = mtr.redo(of_page[0].page);
            if of_page[0].is_blank && of_page[0].at.is_some() {
                redo.empty_image(PageKind::Shared);
            }
            for piece in of_page {
                match piece.at {
                    Some(at) => redo.write_granules(at, piece.bytes),
                    None => redo.overflow_image(piece.bytes),
                }
            }
        }
        Ok(true)
    }
}
