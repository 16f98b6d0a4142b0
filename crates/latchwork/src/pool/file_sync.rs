//! Syncing the page file, which is what lets a generation of copies go.
//!
//! Rules:
//! 1. A generation is closed only when none of its pages is half written. Later writes need new copies.
//! 2. It is retired only after the log, and then the page file, have been synced. Writers go on meanwhile.
//! 3. A sync that failed, or whose caller died before it could tell, is never merely retried: the frames are
//!    clean by then, so `repair` first writes every page again.
//! 4. That goes for a write that syncs itself too. The kernel may tell it of any page's failure, and then tells no
//!    descriptor that is opened later.
//!
//! One client at a time holds the sync latch, and does this.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::write_back::WriteBack;
use super::{Block, PageId, repair};
use crate::Result;
use crate::latch::{Guard, Mode};
use crate::latch_order::{DURABLE_WRITES, PAGE_FILE_SYNC};
use crate::os::kill_point;

/// The sync latch, held.
pub struct FileSync<'a> {
    write_back: WriteBack<'a>,
    _held: Guard<'a>,
}

impl<'a> FileSync<'a> {
    /// Takes the latch, and finishes what its last holder left.
    pub fn begin(write_back: WriteBack<'a>) -> Result<Self> {
        let state = &write_back.pool.state;
        let _held = state.sync_latch.acquire(write_back.client, Mode::Exclusive, PAGE_FILE_SYNC)?;
        let this = Self { write_back, _held };
        this.settle_doubt()?;
        if write_back.copies().has_closed_generation() {
            this.retire()?;
        }
        Ok(this)
    }

    /// Applies rule 3. True if there was any doubt.
    fn settle_doubt(&self) -> Result<bool> {
        let (pool, state) = (self.write_back.pool, &self.write_back.pool.state);
        // Relaxed: the latch orders it.
        let is_in_doubt = state.is_syncing.load(Relaxed) != 0 || pool.has_failed();
        if is_in_doubt {
            // `is_syncing` takes over from `failed`, so that a failure from here on is not lost. `SeqCst` keeps
            // these in order, for whoever follows our death.
            state.is_syncing.store(1, SeqCst);
            state.sizes.failed.store(0, SeqCst);
            repair::rewrite_all(self.write_back).inspect_err(|_| pool.note_failure())?;
            state.is_syncing.store(0, SeqCst);
        }
        Ok(is_in_doubt)
    }

    /// Makes all pages that have been written durable. With `is_checkpoint`, later copies follow a new
    /// checkpoint, whose sequence this returns.
    pub fn sync_pages(&self, is_checkpoint: bool) -> Result<u64> {
        let (write_back, state) = (self.write_back, &self.write_back.pool.state);
        let all = write_back.lock_all()?;
        // Relaxed: the write-back latch orders it. It moves first, so that later copies count as newer than the
        // header on disk, whether or not the next one gets there.
        let sequence = state.sequence.load(Relaxed) + u64::from(is_checkpoint);
        let has_copies = write_back.copies().live_units().next().is_some();
        if has_copies {
            repair::rewrite_unfinished(write_back, &all)?;
            write_back.copies().close_generation();
        }
        state.sequence.store(sequence, Relaxed);
        drop(all);
        if has_copies {
            kill_point!("pool.generation_closed");
            self.retire()?;
        }
        Ok(sequence)
    }

    fn retire(&self) -> Result<()> {
        let WriteBack { pool, client, hooks } = self.write_back;
        loop {
            if let Some(end) = hooks.end() {
                hooks.sync_to(client, end)?;
            }
            self.sync()?;
            // Rule 4: those who are writing say how it went, or have died.
            let none_writing =
                pool.state.durable_writes_latch.acquire(client, Mode::Exclusive, DURABLE_WRITES)?;
            // Relaxed: that latch orders it.
            if pool.state.durable_writes.load(Relaxed) != 0 {
                pool.note_failure();
                // Release keeps it behind that, for whoever follows our death.
                pool.state.durable_writes.store(0, Release);
            }
            drop(none_writing);
            if !self.settle_doubt()? {
                break;
            }
        }
        let _held = self.write_back.lock()?;
        pool.copies().retire_closed_generation();
        Ok(())
    }

    /// Syncs the page file, and leaves word of a failure or a death.
    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        let pool = self.write_back.pool;
        // `SeqCst`, to stay on their sides of the system call.
        pool.state.is_syncing.store(1, SeqCst);
        if let Err(error) = pool.file.data().sync() {
            pool.note_failure();
            return Err(error);
        }
        kill_point!("pool.synced");
        pool.state.is_syncing.store(0, SeqCst);
        Ok(())
    }
}

/// Writes sealed blocks durably, by rule 4.
pub fn write_durably(
    WriteBack { pool, client, .. }: WriteBack<'_>,
    first: PageId,
    blocks: &[Block],
) -> Result<()> {
    let _writing = pool.state.durable_writes_latch.acquire(client, Mode::Shared, DURABLE_WRITES)?;
    // `SeqCst`, to stay on their sides of the system call.
    pool.state.durable_writes.fetch_add(1, SeqCst);
    let written = pool.file.write_durably(first, blocks).inspect_err(|error| pool.note_if_of_disk(error));
    kill_point!("pool.bypassed");
    pool.state.durable_writes.fetch_sub(1, SeqCst);
    written
}

/// Frees all copies that there are now.
pub fn retire_all(write_back: WriteBack<'_>) -> Result<()> {
    FileSync::begin(write_back)?.sync_pages(false).map(drop)
}

/// For a writer that has found the double-write file or the copy table full, or a failure to make good. Many may at
/// once, so one that finds a generation retired meanwhile leaves it at that.
pub fn make_room_for_copies(write_back: WriteBack<'_>) -> Result<()> {
    let retired_before = write_back.copies().generations_retired();
    let syncing = FileSync::begin(write_back)?;
    if write_back.copies().generations_retired() == retired_before {
        syncing.sync_pages(false)?;
    }
    Ok(())
}

/// Fails for as long as a failed write of the page file cannot be made good.
#[inline]
pub fn check_writable(write_back: WriteBack<'_>) -> Result<()> {
    if !write_back.pool.has_failed() {
        return Ok(());
    }
    write_back.client.region.may_block()?;
    make_room_for_copies(write_back)
}
