//! Finding, allocating and freeing the granules of shared pages.
//!
//! Rules:
//! 1. A free page offers all its granules. It is allocated along with the first of them, and freed along with the last.
//! 2. A search validates nothing that it reads. [`GranuleChanges`] has the last word, under the maps' latches.
//!
//! It touches the allocation maps, the granule maps and their indexes, the allocation hints, and the file's space.

use smallvec::SmallVec;

use super::allocate::{add_map, find_free};
use super::latch_plan::{LatchPlan, PageHandle};
use super::mtr::{FreeExtent, MiniTransaction};
use super::writer::Writer;
use crate::Result;
use crate::os::kill_point;
use crate::pool::{Heat, OptimisticRead, PageView, PunchSequence};
use crate::tree::page::address::{Extent, PageNo};
use crate::tree::page::bitmap::{self, Allocation};
use crate::tree::page::granule::{self, FirstFit, Granules, LINKS_PER_INDEX, PAGES_PER_GRANULE_MAP};
use crate::tree::page::kind::PageKind;
use crate::tree::read::maps::{GranuleMap, find_granule_map, map_count, read_map};

/// Granules that looked free.
#[derive(Clone, Copy)]
pub struct FreeGranules<'a> {
    pub granules: Granules,
    pub map: OptimisticRead<'a>,
}

impl FreeGranules<'_> {
    /// Whether one of their pages looks like no shared one yet.
    pub fn is_new(&self, page: PageNo) -> bool {
        granule::word_of(self.map.view(), page) == 0
    }
}

/// Where a search looks, and what it leaves for the next.
#[derive(Clone, Copy, PartialEq)]
pub enum Search {
    /// From the hint on. Later ones skip what this one passed.
    Onward,
    /// The same, but later ones do not.
    Peeking,
    /// For a full disk: everywhere, but only in pages that are shared already.
    InGaps,
}

/// Room for `count` granules, among those that are not `taken` on each page. `None` if the caller must try again, or
/// if there is no such gap.
pub fn find<'a>(
    writer: &Writer<'a>,
    count: usize,
    taken: impl Fn(PageNo) -> u64,
    search: Search,
) -> Result<Option<FreeGranules<'a>>> {
    let (pages, maps) = (writer.pages, map_count(writer.pages)?);
    let (start, in_free_page) = match search {
        Search::InGaps => (PageNo::ROOT, 0),
        _ => (writer.hints.granule_search_start(count), u64::MAX),
    };
    for number in start.0 / PAGES_PER_GRANULE_MAP..maps * LINKS_PER_INDEX {
        let (map, granule_map) =
            (read_map(pages, number / LINKS_PER_INDEX)?.view(), find_granule_map(pages, number)?);
        let offered = |page: PageNo| {
            let word = if let GranuleMap::Exists(read) = &granule_map {
                granule::word_of(read.view(), page)
            } else {
                0
            };
            match (bitmap::is_in_use(map, page.bit()), word) {
                (false, 0) => in_free_page,
                (true, 1..) => !word,
                _ => 0,
            }
        };
        let (first, mut first_fit) = (number * PAGES_PER_GRANULE_MAP, FirstFit::new(count));
        let found = (first.max(start.0)..first + PAGES_PER_GRANULE_MAP).map(PageNo).find_map(|page| {
            let offered = offered(page);
            first_fit.search(page, if offered == 0 { 0 } else { offered & !taken(page) })
        });
        let Some(granules) = found else { continue };
        if search == Search::Onward {
            writer.hints.skip_granules_to(count, start, granules.first_page);
        }
        return match granule_map {
            GranuleMap::Exists(map) => Ok(Some(FreeGranules { granules, map })),
            GranuleMap::LacksIndex { map } => add_page(writer, &map, None).map(|()| None),
            GranuleMap::Missing { index } => add_page(writer, &index, Some(number)).map(|()| None),
        };
    }
    if search == Search::InGaps { Ok(None) } else { add_map(writer, maps).map(|()| None) }
}

/// Makes the granule map of some number, or else an index, and links it from `parent`; unless another client does.
fn add_page<'a>(writer: &Writer<'a>, parent: &OptimisticRead<'a>, map_number: Option<u32>) -> Result<()> {
    let Some(free) = find_free(writer, 1)? else { return Ok(()) };
    let (mut plan, link_index) =
        (LatchPlan::default(), map_number.map_or(0, |number| number % LINKS_PER_INDEX));
    let parent = plan.add(parent);
    let new = plan.add_blank(writer.pages, free.extent.first.id(), Heat::Warm)?;
    plan.add_maps(writer.pages, free.extent)?;
    let mut mtr = MiniTransaction::new(writer);
    if mtr.latch(&plan)?
        && granule::link(PageView::of(mtr.page(parent)), link_index).is_none()
        && mtr.allocate(free)?
    {
        match map_number {
            Some(number) => mtr.redo(new).granule_map_image(number),
            None => mtr.redo(new).empty_image(PageKind::GranuleIndex),
        }
        // Last, since this may be the map whose bit the commit goes on to set.
        mtr.redo(parent).set_link(link_index, free.extent.first);
        kill_point!("tree.adding_granule_map");
        mtr.commit()?;
    }
    Ok(())
}

/// A page's word, as it was latched and as it will be.
struct Word {
    page: PageNo,
    before: u64,
    after: u64,
}

/// What one mini-transaction does to the granule maps. It either allocates or frees.
#[derive(Default)]
pub struct GranuleChanges {
    runs: SmallVec<[(PageHandle, Granules); 2]>,
    words: SmallVec<[Word; 4]>,
}

impl GranuleChanges {
    /// Flips the bits of a run, whose `map` is held. False unless all were as `expected`.
    pub fn flip(
        &mut self,
        mtr: &MiniTransaction<'_>,
        map: PageHandle,
        granules: Granules,
        expected: Allocation,
    ) -> bool {
        for page in granules.extent().pages() {
            let index = self.words.iter().position(|word| word.page == page).unwrap_or_else(|| {
                let before = granule::word_of(PageView::of(mtr.page(map)), page);
                self.words.push(Word { page, before, after: before });
                self.words.len() - 1
            });
            let (word, mask) = (&mut self.words[index].after, granules.mask_in(page));
            if *word & mask != if expected == Allocation::InUse { mask } else { 0 } {
                return false;
            }
            *word ^= mask;
        }
        self.runs.push((map, granules));
        true
    }

    /// Whether a page that has had bits flipped was not a shared one.
    pub fn is_new(&self, page: PageNo) -> bool {
        self.words.iter().any(|word| word.page == page && word.before == 0)
    }

    /// Logs the runs as in use, and allocates their new pages. False if one of those has been taken meanwhile.
    pub fn allocate(self, mtr: &mut MiniTransaction<'_>, claimed_in: PunchSequence) -> Result<bool> {
        for word in self.words.iter().filter(|word| word.before == 0) {
            if !mtr.allocate(FreeExtent { extent: Extent::one(word.page), claimed_in })? {
                return Ok(false);
            }
        }
        self.log(mtr, Allocation::InUse);
        Ok(true)
    }

    /// Logs the runs as free, and frees the pages that this empties.
    pub fn free(self, writer: &Writer<'_>, mtr: &mut MiniTransaction<'_>) -> Result<()> {
        for word in self.words.iter().filter(|word| word.after == 0) {
            mtr.free(Extent::one(word.page))?;
        }
        self.runs.iter().for_each(|(_, run)| writer.hints.count_freed_granules(run.first_page, run.count));
        self.log(mtr, Allocation::Free);
        Ok(())
    }

    fn log(mut self, mtr: &mut MiniTransaction<'_>, to: Allocation) {
        // Each map has one section.
        self.runs.sort_unstable_by_key(|(_, run)| run.map_number());
        self.runs.iter().for_each(|&(map, run)| mtr.redo(map).set_bits(run.bits(), to));
    }
}
