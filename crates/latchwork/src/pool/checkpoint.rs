//! The pool's part of a checkpoint: writing every dirty page, and then the file's header. Also the
//! start of a pool from the last one.
//!
//! Rules:
//! 1. The header's redo point never moves back, and a feature's bit is never cleared.
//! 2. A feature's bit is durable before anything that needs it is logged or written. The header is
//!    one sector, so after a power cut the file has the feature and its version, or neither.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::file::PageFileHeader;
use super::file_sync::FileSync;
use super::frame::{Latched, Version};
use super::write_back::WriteBack;
use super::{PageId, page_recovery, repair};
use crate::disk::format::Features;
use crate::latch::Mode;
use crate::latch_order::PAGE;
use crate::os::kill_point;
use crate::{Error, Result};

/// A checkpoint's batches are no larger than this, since the log's syncs queue behind each at the disk.
const GENTLE_BATCH: usize = 256;

/// Writes every change that was begun before this call. False if `go_on` stopped it.
pub fn write_all(write_back: WriteBack<'_>, go_on: &dyn Fn() -> bool) -> Result<bool> {
    let descriptors = &write_back.pool.descriptors;
    // The version first, so that it is no later than the one that was dirty.
    let owed =
        |index: usize| Some((index, descriptors[index].version())).filter(|_| descriptors[index].is_dirty());
    let is_owed = |&(index, version): &(usize, Version)| {
        descriptors[index].is_dirty() && descriptors[index].is_newer_than_file(version)
    };
    let mut dirty: Vec<_> = (0..write_back.pool.frames_used()).filter_map(owed).collect();
    let mut round = 0;
    while !dirty.is_empty() {
        dirty.sort_by_cached_key(|&(index, _)| descriptors[index].page());
        for batch in dirty.chunks(write_back.batch_size().min(GENTLE_BATCH)) {
            if !go_on() {
                return Ok(false);
            }
            let owed = || batch.iter().copied().filter(is_owed).map(|(index, _)| index).collect::<Vec<_>>();
            while !write_back.write_batch(write_back.lock()?, &owed(), None)? {}
        }
        dirty.retain(is_owed);
        for &(index, _) in &dirty {
            // A page that changes without pause could elude every unlatched copy.
            if let Some(latched) = wait_out_change(write_back, index)?.filter(|_| round >= 2) {
                write_back.write_batch(write_back.lock()?, &[index], Some(latched))?;
            }
        }
        round += 1;
    }
    Ok(true)
}

/// Latches a frame shared. `None` if it was torn, and has now been recovered.
fn wait_out_change(write_back: WriteBack<'_>, index: usize) -> Result<Option<Latched<'_>>> {
    let frame = write_back.pool.frame(index);
    let latch = &frame.descriptor().latch;
    if latch.is_held_by(write_back.client) {
        return Err(Error::AlreadyHeld { path: write_back.client.region.path().into() });
    }
    match Latched::new(frame, latch.acquire(write_back.client, Mode::Shared, PAGE)?) {
        None => page_recovery::recover(write_back, frame.descriptor().page()).map(|()| None),
        latched => Ok(latched),
    }
}

/// Writes the header, as `change` leaves it, after `write_all` has seen to all that it will claim.
pub fn write_header(write_back: WriteBack<'_>, change: impl FnOnce(&mut PageFileHeader)) -> Result<()> {
    let (WriteBack { pool, client, .. }, state) = (write_back, &write_back.pool.state);
    let syncing = FileSync::begin(write_back)?;
    let sequence = syncing.sync_pages(true)?;
    let held = write_back.lock()?;
    let mut header = PageFileHeader { sequence, ..pool.file.header()? };
    change(&mut header);
    assert!(header.redo >= pool.redo().0, "the redo point moves back");
    client.region.expect_lease()?;
    pool.file.write_header(&header)?;
    drop(held);
    syncing.sync()?;
    client.region.expect_files_in_place()?;
    kill_point!("checkpoint.header_written");
    // Whoever is rebuilding a page from the old redo point finishes first.
    let _held = write_back.lock()?;
    // Pairs with the acquire in `SharedPool::redo`.
    state.sizes.redo.store(header.redo, Release);
    state.checkpoints.fetch_add(1, Relaxed);
    Ok(())
}

/// Makes the header say, durably, that the file uses `features`. Call it before each use of them.
pub fn enable_features(write_back: WriteBack<'_>, features: Features) -> Result<()> {
    let (WriteBack { pool, client, .. }, state) = (write_back, &write_back.pool.state);
    // These pair with the releases below. A bit that we only read in the header proves nothing: its
    // writer may have died before the sync.
    let durable = Features {
        to_read: state.durable_to_read.load(Acquire),
        to_write: state.durable_to_write.load(Acquire),
    };
    if features.without(durable) == Features::NONE {
        return Ok(());
    }
    client.region.may_block()?;
    let syncing = FileSync::begin(write_back)?;
    let held = write_back.lock()?;
    let header = pool.file.header()?;
    client.region.expect_files_in_place()?;
    pool.file.write_header(&PageFileHeader { features: header.features.with(features), ..header })?;
    drop(held);
    syncing.sync()?;
    state.durable_to_read.fetch_or(features.to_read, Release);
    state.durable_to_write.fetch_or(features.to_write, Release);
    Ok(())
}

/// Starts the pool in a new region, mending the pages that a crash left half written.
pub fn recover(
    write_back: WriteBack<'_>,
    header: &PageFileHeader,
    is_revoked: &dyn Fn(PageId) -> bool,
) -> Result<()> {
    let (sequence, state) = (repair::restore(write_back, header, is_revoked)?, &write_back.pool.state);
    // Relaxed: nobody else is attached until the open lock ends.
    state.sequence.store(sequence, Relaxed);
    state.sizes.redo.store(header.redo, Relaxed);
    Ok(())
}
