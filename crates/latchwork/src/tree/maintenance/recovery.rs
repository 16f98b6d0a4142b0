//! Redo: of every page in crash recovery, and of the torn ones in single-page recovery.
//!
//! Rules:
//! 1. A section is applied if its page is older than its record. An image is always applied, since
//!    the file may hold nothing of that page.
//! 2. A record that is unknown or malformed is damage, even where its page has no need of it.
//! 3. What a page held before it was reserved for a write-once value is not redone.
//! 4. Neither logs anything, so either can be cut short and begun again.
//!
//! It reads the log, and touches the pages that the log names and the map of dead versions.

use super::revoked::Revoked;
use crate::Result;
use crate::latch::Mode;
use crate::log::{Lsn, SharedLog};
use crate::os::kill_point;
use crate::pool::{self, Heat, PoolClient, TornPage};
use crate::tree::redo::record::{RedoKind, RedoRecord, STAMP_ALIGNMENT, Section};
use crate::tree::state::dead_versions::DeadVersionMap;

/// While reads go to the disk, the pages of so much log are read ahead.
const READ_AHEAD_BYTES: usize = 256 << 10;

/// Brings every page from `redo` up to the end of the log. Nobody else is attached. Returns the
/// stamp of a gated commit (see `gated.rs`) that the log ends in the middle of.
pub fn redo_all(
    pages: PoolClient<'_>,
    log: &SharedLog,
    dead_versions: &DeadVersionMap,
    redo: Lsn,
    revoked: &Revoked,
) -> Result<Option<Lsn>> {
    let log_end = log.end();
    // Stamps and reader slots all count on this, and from here on may assert it.
    if !redo.0.is_multiple_of(STAMP_ALIGNMENT) || !log_end.0.is_multiple_of(STAMP_ALIGNMENT) {
        return Err(pages.pool.file().data().damaged(0, "redo would begin or end within a log record"));
    }
    if redo < log_end {
        let path = pages.client.region.path().display();
        tracing::info!(%path, bytes = log_end - redo, "redoing the log");
    }
    let (mut unfinished, mut read_ahead_to) = (None, redo);
    log.replay(redo, log_end, |end, bytes| {
        kill_point!("recovery.redoing");
        let Some(record) = RedoRecord::parse(bytes, end) else { return Ok(false) };
        match record.kind {
            RedoKind::Standalone | RedoKind::Provisional(_) => {}
            // Its start is where undoing it will begin to read.
            RedoKind::GatedPart(stamp) if stamp <= redo || stamp > end => return Ok(false),
            RedoKind::GatedPart(stamp) => unfinished = Some(stamp),
            RedoKind::GatedEnd(_) => unfinished = None,
        }
        for section in record {
            let Some(section) = section else { return Ok(false) };
            let makes_sense = if end < revoked.up_to(section.page) {
                section.is_well_formed()
            } else {
                redo_section(pages, dead_versions, &section, end)?
            };
            if !makes_sense {
                return Ok(false);
            }
        }
        if end >= read_ahead_to && pages.take_slow_read() {
            read_ahead_to = read_ahead(pages, log, end);
        }
        Ok(true)
    })?;
    Ok(unfinished)
}

/// Has the kernel read the pages that the records from `from` on will need. Returns where those end.
fn read_ahead(pages: PoolClient<'_>, log: &SharedLog, from: Lsn) -> Lsn {
    let mut needed = Vec::new();
    let reached = log.look_ahead(from, READ_AHEAD_BYTES, |bytes| {
        let sections = RedoRecord::parse(bytes, from).into_iter().flatten().flatten();
        needed.extend(sections.filter(|section| section.image_kind().is_none()).map(|section| section.page));
    });
    pages.read_ahead(needed);
    reached
}

/// Redoes one section of the record that ends at `end`. False if it makes no sense.
fn redo_section(
    pages: PoolClient<'_>,
    dead_versions: &DeadVersionMap,
    section: &Section<'_>,
    end: Lsn,
) -> Result<bool> {
    let is_image = section.image_kind().is_some();
    let mut latched = if is_image {
        pages.latch_blank(section.page, Heat::Warm)?
    } else {
        pages.latch(section.page, Mode::Exclusive, Heat::Warm)?
    };
    if !is_image && latched.lsn() >= end {
        // The page has this change, and only applying it would tell whether it left dead versions.
        dead_versions.insert(section.page);
        return Ok(section.is_well_formed());
    }
    latched.begin_change();
    let Some(applied) = section.apply(latched.page_mut()) else { return Ok(false) };
    latched.set_lsn(end);
    latched.end_change();
    if applied.needs_vacuum {
        dead_versions.insert(section.page);
    }
    Ok(true)
}

/// Single-page recovery: redoes on `torn`, which are in page order, one record that ends at `end`.
/// False if it makes no sense.
pub fn redo_on_torn_pages(torn: &mut [TornPage], bytes: &[u8], end: Lsn) -> bool {
    let Some(record) = RedoRecord::parse(bytes, end) else { return false };
    for section in record {
        let Some(section) = section else { return false };
        if !section.is_well_formed() {
            return false;
        }
        for revoked in section.revoked() {
            let [start, end] =
                [revoked.start, revoked.end].map(|id| torn.partition_point(|page| page.id < id));
            torn[start..end].iter_mut().for_each(|page| (page.is_whole, page.lacks_changes) = (false, false));
        }
        let Ok(index) = torn.binary_search_by_key(&section.page, |page| page.id) else { continue };
        let page = &mut torn[index];
        let is_older = page.is_whole && pool::lsn_of(&page.block) < end;
        if is_older || section.image_kind().is_some() {
            if section.apply(pool::page_of(&mut page.block)).is_none() {
                return false;
            }
            pool::set_lsn(&mut page.block, end);
            page.is_whole = true;
        }
        page.lacks_changes = !page.is_whole;
    }
    true
}
