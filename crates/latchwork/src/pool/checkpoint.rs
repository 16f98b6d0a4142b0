//! The pool's part of a checkpoint: writing every dirty page, and then the file's header. Also the
//! start of a pool from the last one.
//!
//! Rules:
//! 1. The header's redo point never moves back, and a feature's bit is never cleared.
//! 2. A feature's bit is durable before anything that needs it is logged or written. The header is
//!    one sector, so after a power cut the file has the feature and its version, or neither.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::file::PageFileHeader;
use super::frame::Latched;
use super::page_recovery;
use super::write_back::WriteBack;
use crate::disk::format::Features;
use crate::latch::Mode;
use crate::latch_order::PAGE;
use crate::os::kill_point;
use crate::{Error, Result};

/// A checkpoint's batches are no larger than this, since the log's syncs queue behind each at the disk.
const GENTLE_BATCH: usize = 256;

/// Writes every change that was begun before this call. False if `go_on` stopped it.
pub fn write_all(write_back: WriteBack<'_>, go_on: &dyn Fn() -> bool) -> Result<bool> {
    let pool = write_back.pool;
    let mut dirty: Vec<_> =
        (0..pool.frames_used()).filter(|&index| pool.descriptors[index].is_dirty()).collect();
    let mut round = 0;
    while !dirty.is_empty() {
        let mut busy = Vec::new();
        for frames in write_back.in_page_order(dirty).chunks(write_back.batch_size().min(GENTLE_BATCH)) {
            if !go_on() {
                return Ok(false);
            }
            busy.extend(write_back.write_frames(&write_back.lock()?, frames, None)?.busy);
        }
        dirty = Vec::new();
        for index in busy {
            match wait_out_change(write_back, index)? {
                // A page that changes without pause could elude every unlatched copy.
                Some(latched) if round >= 2 => {
                    write_back.write_frames(&write_back.lock()?, &[index], Some(latched))?;
                }
                _ => dirty.push(index),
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
    let _held = write_back.lock()?;
    // Relaxed: the write-back latch orders it. The sequence moves first, so that later batches count as
    // newer than the header on disk, whether or not this one gets there.
    let sequence = state.sequence.fetch_add(1, Relaxed) + 1;
    let mut header = PageFileHeader { sequence, ..pool.file.header()? };
    change(&mut header);
    assert!(header.redo >= pool.redo().0, "the redo point moves back");
    client.region.expect_lease()?;
    pool.file.write_header(&header)?;
    client.region.expect_files_in_place()?;
    kill_point!("checkpoint.header_written");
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
    let _held = write_back.lock()?;
    let header = pool.file.header()?;
    client.region.expect_files_in_place()?;
    pool.file.write_header(&PageFileHeader { features: header.features.with(features), ..header })?;
    state.durable_to_read.fetch_or(features.to_read, Release);
    state.durable_to_write.fetch_or(features.to_write, Release);
    Ok(())
}

/// Starts the pool in a new region, finishing the batch that a crash cut short.
pub fn recover(WriteBack { pool, hooks, .. }: WriteBack<'_>, header: &PageFileHeader) -> Result<()> {
    let (file, mut sequence) = (&pool.file, header.sequence);
    file.ensure_double()?;
    // A batch from before the checkpoint could only hide later damage.
    if let Some((mut batch, follows)) = file.read_copy(sequence)? {
        if hooks.end().is_some_and(|end| batch.latest_change() > end) {
            let detail = "its double-write file is newer than the log, as if the files were of two moments";
            return Err(file.data().damaged(0, detail));
        }
        sequence = follows;
        // The copy itself may be in the page cache alone.
        file.write_copy(&mut batch, sequence)?;
        file.write_in_place(&batch, hooks.end().is_some())?;
    }
    // Relaxed: nobody else is attached until the open lock ends.
    pool.state.sequence.store(sequence, Relaxed);
    pool.state.sizes.redo.store(header.redo, Relaxed);
    Ok(())
}
