//! Pages that the file may not hold as they were written: after a crash, a death in mid-write, or a failed sync.
//!
//! Rules:
//! 1. Until the file is synced, a page that is read back must be the one that was written. After a failed
//!    write-back the kernel can serve an older one, whose checksum is good.
//! 2. A page that is not is rebuilt from its copy and the log. A pool with no log has lost it, unless its frame
//!    is still dirty, and says so.
//!
//! It touches both files and the copy table, with all other writers kept out.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use super::copy_table::InFile;
use super::double::CopyRef;
use super::file::{PageFileHeader, stored_sum};
use super::shared::TornPage;
use super::table::PageTable;
use super::write_back::{AllWriters, WriteBack};
use super::{BLOCK, Block, PageId, lsn_of};
use crate::os::kill_point;
use crate::{Error, Result};

/// So many pages are rebuilt with one reading of the log.
const REBUILT_AT_ONCE: usize = 4096;
/// So many are written again while other writers wait.
const REWRITTEN_AT_ONCE: usize = 128;
const LOST: &str =
    "is not what was written: the disk has failed; close the file everywhere, and open it again";

/// Reads a page that has no ready frame.
pub fn read(write_back: WriteBack<'_>, id: PageId, block: &mut Block) -> Result<()> {
    // Before the read: afterwards, the entry may have gone with a repair.
    let in_file = write_back.copies().in_file(id);
    match read_as_written(write_back, id, in_file, block) {
        Err(Error::Damaged { .. }) if in_file.is_some() && write_back.hooks.can_redo() => {
            read_after_repair(write_back, id, block)
        }
        other => other,
    }
}

#[cold]
fn read_after_repair(write_back: WriteBack<'_>, id: PageId, block: &mut Block) -> Result<()> {
    let all = write_back.lock_all()?;
    let in_file = write_back.copies().in_file(id);
    match read_as_written(write_back, id, in_file, block) {
        Err(Error::Damaged { .. }) if in_file.is_some() => rebuild(write_back, &all, &[id])?,
        other => return other,
    }
    read_as_written(write_back, id, write_back.copies().in_file(id), block)
}

/// Applies rule 1.
fn read_as_written(
    write_back: WriteBack<'_>,
    id: PageId,
    in_file: Option<InFile>,
    block: &mut Block,
) -> Result<()> {
    let file = &write_back.pool.file;
    file.read(id, block, write_back.hooks.end())?;
    if in_file.is_none_or(|in_file| in_file.admits(stored_sum(block))) {
        Ok(())
    } else {
        Err(file.damaged(id, LOST))
    }
}

/// Reads a state of a page from which the log, if there is one, brings it up to date.
pub fn read_base(
    write_back: WriteBack<'_>,
    all: &AllWriters<'_>,
    id: PageId,
    block: &mut Block,
) -> Result<()> {
    let in_file = write_back.copies().in_file(id);
    // If a write that was cut short has left the page whole, either state of it will do.
    match read_as_written(write_back, id, in_file.filter(|&in_file| in_file != InFile::Unknown), block) {
        Err(damage @ Error::Damaged { .. })
            if in_file == Some(InFile::Unknown) || in_file.is_some() && write_back.hooks.can_redo() =>
        {
            let copies = live_copies(write_back, all, &[id])?;
            if !read_any(write_back, copies.get(&id), block)? {
                return Err(damage);
            }
            write_back.pool.state.pages_from_copies.fetch_add(1, Relaxed);
            Ok(())
        }
        other => other,
    }
}

/// Writes again every page that has been written since its generation began. Other writers go on in between.
pub fn rewrite_all(write_back: WriteBack<'_>) -> Result<()> {
    let written = |(id, in_file)| (in_file != InFile::Synced).then_some(id);
    let mut ids: Vec<_> =
        write_back.lock_all().map(|_all| write_back.copies().entries().filter_map(written).collect())?;
    ids.sort_unstable();
    let mut lost = Vec::new();
    for ids in ids.chunks(REWRITTEN_AT_ONCE) {
        lost.extend(rewrite_those_at_hand(write_back, &write_back.lock_all()?, ids)?);
    }
    lost.chunks(REBUILT_AT_ONCE).try_for_each(|lost| rewrite(write_back, &write_back.lock_all()?, lost))
}

/// Writes again the pages whose last write was cut short.
pub fn rewrite_unfinished(write_back: WriteBack<'_>, all: &AllWriters<'_>) -> Result<()> {
    let unfinished = |(id, in_file)| (in_file == InFile::Unknown).then_some(id);
    let mut ids: Vec<_> = write_back.copies().entries().filter_map(unfinished).collect();
    ids.sort_unstable();
    rewrite(write_back, all, &ids)
}

fn rewrite(write_back: WriteBack<'_>, all: &AllWriters<'_>, ids: &[PageId]) -> Result<()> {
    let lost = rewrite_those_at_hand(write_back, all, ids)?;
    if lost.is_empty() { Ok(()) } else { rebuild(write_back, all, &lost) }
}

/// Writes again those of `ids` that still have a copy, from the file or their frames. Returns those that neither has.
fn rewrite_those_at_hand(
    write_back: WriteBack<'_>,
    _all: &AllWriters<'_>,
    ids: &[PageId],
) -> Result<Vec<PageId>> {
    let (mut block, mut lost) = ([0; BLOCK], Vec::new());
    write_back.client.region.expect_lease()?;
    for &id in ids {
        let Some(in_file) = write_back.copies().in_file(id) else { continue };
        if read_as_written(write_back, id, Some(in_file), &mut block).is_ok() {
            // The same bytes, so its entry stays true even if this is cut short.
            write_back.pool.file.write(id, &[block])?;
        } else if copy_frame(write_back, id, &mut block)? {
            write_back.overwrite(id, &[block])?;
        } else {
            lost.push(id);
        }
        kill_point!("pool.repairing");
    }
    Ok(lost)
}

/// Copies and seals the page's frame, with its log durable. False if it has none, or that is changing.
fn copy_frame(write_back: WriteBack<'_>, id: PageId, block: &mut Block) -> Result<bool> {
    let WriteBack { pool, client, hooks } = write_back;
    let frame = PageTable(pool).look_up_surely(client, id)?;
    if frame.and_then(|frame| frame.copy_as_of(frame.descriptor().version(), block)) != Some(id) {
        return Ok(false);
    }
    pool.file.seal(id, block);
    hooks.sync_to(client, lsn_of(block)).map(|()| true)
}

/// Applies rule 2 to `lost`, which are in page order.
fn rebuild(write_back: WriteBack<'_>, all: &AllWriters<'_>, lost: &[PageId]) -> Result<()> {
    let WriteBack { pool, client, hooks } = write_back;
    let (copies, mut pages) = (live_copies(write_back, all, lost)?, Vec::new());
    for &id in lost {
        let mut block = Box::new([0; BLOCK]);
        let frame = PageTable(pool).look_up_surely(client, id)?;
        let may_be_rebuilt = hooks.can_redo() || frame.is_some_and(|frame| frame.descriptor().is_dirty());
        if !may_be_rebuilt || !read_any(write_back, copies.get(&id), &mut block)? {
            return Err(pool.file.damaged(id, LOST));
        }
        pages.push(TornPage { id, block, is_whole: true, is_blank: false, lacks_changes: false });
    }
    pool.state.pages_from_copies.fetch_add(pages.len() as u64, Relaxed);
    hooks.rebuild(client, pool.redo(), &mut pages)?;
    for mut page in pages {
        if page.is_whole {
            pool.file.seal(page.id, &mut page.block);
            hooks.sync_to(client, lsn_of(&page.block))?;
            write_back.overwrite(page.id, &[*page.block])?;
        } else {
            // It is about to be written past the pool, and nothing of this life is wanted.
            pool.copies().remove(page.id);
        }
    }
    Ok(())
}

type Copies = BTreeMap<PageId, Vec<CopyRef>>;

/// The copies in live units of some pages, which are in order.
fn live_copies(write_back: WriteBack<'_>, _all: &AllWriters<'_>, ids: &[PageId]) -> Result<Copies> {
    gather(write_back, write_back.copies().live_units(), |copy| ids.binary_search(&copy.id).is_ok())
}

fn gather(
    write_back: WriteBack<'_>,
    units: impl Iterator<Item = usize>,
    is_wanted: impl Fn(&CopyRef) -> bool,
) -> Result<Copies> {
    let mut copies = Copies::new();
    for unit in units {
        for copy in write_back.pool.file.double.copies_in(unit)?.into_iter().filter(&is_wanted) {
            let of_page = copies.entry(copy.id).or_default();
            of_page.insert(of_page.partition_point(|other| other.sequence > copy.sequence), copy);
        }
    }
    Ok(copies)
}

/// Reads the first of a page's copies that counts. False if none does.
fn read_any(write_back: WriteBack<'_>, copies: Option<&Vec<CopyRef>>, block: &mut Block) -> Result<bool> {
    for &copy in copies.into_iter().flatten() {
        if write_back.pool.file.double.read(copy, block)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// After a crash: makes each page that has a copy whole, durable, and no newer than the log. The copies of a
/// page that `is_revoked` are of a life that has ended. Returns the sequence for later copies.
pub fn restore(
    write_back: WriteBack<'_>,
    header: &PageFileHeader,
    is_revoked: &dyn Fn(PageId) -> bool,
) -> Result<u64> {
    let (file, log_end) = (&write_back.pool.file, write_back.hooks.end());
    file.double.ensure()?;
    // A copy from before the checkpoint could only hide later damage.
    let copies = gather(write_back, 0..file.double.unit_count()?, |copy| copy.sequence >= header.sequence)?;
    let Some(latest) = copies.values().map(|of_page| of_page[0].sequence).max() else {
        return Ok(header.sequence);
    };
    file.read_ahead(&Vec::from_iter(copies.keys().copied()));
    let mut block = [0; BLOCK];
    for (&id, of_page) in copies.iter().filter(|(id, _)| !is_revoked(**id)) {
        let is_sound = match file.read(id, &mut block, log_end) {
            // With no copy that counts, it was not overwritten. Whoever reads it will report it.
            Err(Error::Damaged { .. }) => read_any(write_back, Some(of_page), &mut block)?,
            other => other.map(|()| true)?,
        };
        if is_sound && log_end.is_some_and(|end| lsn_of(&block) > end) {
            let detail = "its double-write file is newer than the log, as if the files were of two moments";
            return Err(file.data().damaged(0, detail));
        }
        // Even one that reads well: after a failed sync, the kernel may hold what the disk does not.
        if is_sound {
            file.write(id, &[block])?;
        }
    }
    file.data().sync().map(|()| latest + 1)
}
