//! Single-page recovery: rebuilding the frames that a dead writer left torn.
//!
//! Each is rebuilt in private memory, from the file and the log, and stays torn until it is put
//! back whole. So this can be cut short and begun again. All other frames are left alone.
//!
//! A frame whose page is damaged in the file stays torn, if the log has changes to it. Otherwise a
//! later, better read would pass the file's page off as current.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use super::block::{BLOCK, PageId};
use super::frame::{Frame, FrameState};
use super::repair;
use super::shared::TornPage;
use super::write_back::{AllWriters, WriteBack};
use crate::latch::Mode;
use crate::latch_order::PAGE;
use crate::os::kill_point;
use crate::{Error, Result};

/// Rebuilds every torn frame. It fails if the page `wanted` cannot be; another that cannot is left to
/// whoever wants it.
#[cold]
pub fn recover(write_back: WriteBack<'_>, wanted: Option<PageId>) -> Result<()> {
    let WriteBack { pool, client, hooks } = write_back;
    client.region.may_block()?;
    // It keeps the file still, and the checkpoint with its log in place.
    let all = write_back.lock_all()?;
    let frames = find_torn(write_back)?;
    if frames.is_empty() {
        return Ok(());
    }
    let (mut pages, mut damage) = (Vec::new(), None);
    for &(id, _) in &frames {
        let (page, fault) = read_base(write_back, &all, id)?;
        damage = damage.or(fault.filter(|_| Some(id) == wanted));
        pages.push(page);
    }
    hooks.rebuild(client, pool.redo(), &mut pages)?;

    let mut rebuilt = 0;
    for ((_, frame), page) in frames.iter().zip(&pages).filter(|(_, page)| !page.lacks_changes) {
        kill_point!("pool.recovering_page");
        // SAFETY: we found it torn under the write-back latch, which we still hold.
        unsafe { frame.restore(page.is_whole.then_some(&page.block)) };
        rebuilt += 1;
    }
    if rebuilt > 0 {
        pool.state.pages_recovered.fetch_add(rebuilt, Relaxed);
        tracing::info!(path = %client.region.path().display(), pages = rebuilt, "rebuilt the pages of a dead writer");
    }
    let is_still_torn = pages.iter().any(|page| Some(page.id) == wanted && page.lacks_changes);
    damage.filter(|_| is_still_torn).map_or(Ok(()), Err)
}

/// The frames that are marked as changing though nobody is changing them, in page order.
fn find_torn(WriteBack { pool, client, .. }: WriteBack<'_>) -> Result<Vec<(PageId, Frame<'_>)>> {
    let mut frames = Vec::new();
    for frame in (0..pool.frames_used()).map(|index| pool.frame(index)) {
        let descriptor = frame.descriptor();
        let is_changing = || descriptor.version().state() == FrameState::Changing;
        // A frame that others hold just now is left to them: they find it torn, and come here.
        if is_changing()
            && let Some(_latched) = descriptor.latch.try_acquire(client, Mode::Shared, PAGE)?
            && let Some(id) = descriptor.page().filter(|_| is_changing())
        {
            frames.push((id, frame));
        }
    }
    frames.sort_by_key(|&(id, _)| id);
    Ok(frames)
}

/// The page as the file has it, and what is wrong with it if that is no state of the page.
fn read_base(
    write_back: WriteBack<'_>,
    all: &AllWriters<'_>,
    id: PageId,
) -> Result<(TornPage, Option<Error>)> {
    let mut block = Box::new([0; BLOCK]);
    let fault = match repair::read_base(write_back, all, id, &mut block) {
        Err(error @ Error::Damaged { .. }) => Some(error),
        other => other.map(|()| None)?,
    };
    let is_blank = block.iter().all(|&byte| byte == 0);
    if fault.is_some() {
        block.fill(0);
    }
    Ok((TornPage { id, block, is_whole: fault.is_none(), is_blank, lacks_changes: false }, fault))
}
