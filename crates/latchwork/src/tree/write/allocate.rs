//! Finding free pages, and adding an allocation map when there are none.
//!
//! Rules:
//! 1. A search validates nothing that it reads. `MiniTransaction::allocate` has the last word, under
//!    the maps' latches.
//! 2. Pages get their space in the file before they are used, so a full disk fails a write cleanly,
//!    and never a write-back.
//!
//! It touches the maps, the allocation hints, and the file's space.

use super::latch_plan::LatchPlan;
use super::mtr::{FreeExtent, MiniTransaction};
use super::writer::Writer;
use crate::os::kill_point;
use crate::pool::{Heat, PageId, PageView};
use crate::tree::page::address::{Extent, MOST_MAPS, PageNo, map_id};
use crate::tree::page::bitmap::{self, FirstFit, PAGES_PER_MAP};
use crate::tree::page::kind::PageKind;
use crate::tree::read::maps::{map_count, read_map};
use crate::{Error, Result};

/// About what `MOST_MAPS` maps cover.
const MAX_FILE_SIZE: usize = 32 << 40;

/// Room for an extent of `count` pages. `None` if the caller must try again.
pub fn find_free(writer: &Writer<'_>, count: u32) -> Result<Option<FreeExtent>> {
    assert!(count > 0, "an extent of no pages is asked for");
    let pages = writer.pages;
    let start = writer.hints.search_start(count);
    let maps = map_count(pages)?;
    let mut first_fit = FirstFit::new(start.0, count);
    for number in start.map()..maps {
        let map = read_map(pages, number)?.view();
        let Some(first) = first_fit.search(map, number * PAGES_PER_MAP as u32) else { continue };
        let extent = Extent { first: PageNo(first), count };
        writer.hints.skip_to(start, extent);
        let claimed_in = pages.space().punch_sequence();
        claim_space(writer, extent)?;
        return Ok(Some(FreeExtent { extent, claimed_in }));
    }
    add_map(writer, maps)?;
    Ok(None)
}

/// Applies rule 2.
pub(super) fn claim_space(writer: &Writer<'_>, extent: Extent) -> Result<()> {
    writer.pages.space().claim(extent.ids())?;
    kill_point!("tree.claimed");
    Ok(())
}

/// Adds a map after the first `maps`, unless another client does so first.
pub(super) fn add_map(writer: &Writer<'_>, maps: u32) -> Result<()> {
    let pages = writer.pages;
    if maps >= MOST_MAPS {
        let detail = "the database is full; the limit is 32 TiB";
        return Err(Error::limit(pages.client.region.path(), MAX_FILE_SIZE, detail.into()));
    }
    let id = map_id(maps);
    pages.space().claim(id..PageId(id.0 + 1))?;
    let mut plan = LatchPlan::default();
    let first_map = plan.add(&read_map(pages, 0)?);
    let new_map = plan.add_blank(pages, id, Heat::Warm)?;
    let mut mtr = MiniTransaction::new(writer);
    if mtr.latch(&plan)? && bitmap::map_count(PageView::of(mtr.page(first_map))) == maps {
        mtr.redo(first_map).set_map_count(maps + 1);
        mtr.redo(new_map).empty_image(PageKind::Map);
        mtr.commit()?;
    }
    Ok(())
}
