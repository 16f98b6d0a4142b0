//! The reserve: a file that holds some disk space, and nothing else, for when the disk is full.
//!
//! Rules:
//! 1. It is given up a piece at a time, and only for work that removes data.
//! 2. Once it is short, nothing is added to the database until it is whole again.
//! 3. It is never synced or read. After any death, the next to fill it measures it first.
//!
//! It touches its own words and its file.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::disk::Files;
use crate::latch::{Mode, RawLatch};
use crate::latch_order::RESERVE;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::shm::{CacheLine, Client, Mapped, shared_struct};

/// Enough for one claim of pages, or for many records.
const PIECE: u64 = 256 << 10;
const PART: u64 = PIECE / 8;
const FEWEST_PIECES: u64 = 2;
const MOST_PIECES: u64 = 32;
/// Between those, it is one part in so many of the data file.
const DATA_SHARE: u64 = 16;

shared_struct! {
    /// Relaxed throughout: the latch orders the changes, and a commit that misses one takes a little too much.
    pub struct ReserveState {
        /// Zero in a new region, and once a piece has been given up.
        is_whole: CacheLine<AtomicU32>,
        latch: RawLatch,
        /// How much of the file, from its start, has been given up.
        given_up: AtomicU64,
    }
}

pub struct Reserve {
    pub state: Mapped<ReserveState>,
    pub files: Files,
    pub path: PathBuf,
}

impl Reserve {
    #[inline]
    pub fn is_whole(&self) -> bool {
        self.state.is_whole.load(Relaxed) != 0
    }

    /// Makes it as large as suits a data file of `data_bytes`. It fails only for want of space: a process
    /// that cannot make the file for another reason does without.
    #[cold]
    pub fn fill(&self, client: Client<'_>, data_bytes: u64) -> Result<()> {
        let _held = self.state.latch.acquire(client, Mode::Exclusive, RESERVE)?;
        let wanted = (data_bytes / DATA_SHARE / PIECE).clamp(FEWEST_PIECES, MOST_PIECES) * PIECE;
        self.state.given_up.store(0, Relaxed);
        match client.region.expect_files_in_place().and_then(|()| self.allocate(wanted)) {
            Err(error) if error.is_out_of_space() => return Err(error),
            Err(error) => tracing::debug!(%error, "there is no reserve for a full disk"),
            Ok(()) => {}
        }
        self.state.is_whole.store(1, Relaxed);
        Ok(())
    }

    fn allocate(&self, wanted: u64) -> Result<()> {
        let file = match self.files.open_if_exists(&self.path, false)? {
            Some(file) if file.size()? > wanted + MOST_PIECES * PIECE / 4 => {
                self.files.create_empty(&self.path)?
            }
            Some(file) => file,
            None => self.files.create_empty(&self.path)?,
        };
        if file.size()? >= wanted && file.disk_use()? >= wanted {
            return Ok(());
        }
        // By pieces, and at last by smaller parts, so that a disk with room for only some gives those.
        let by_parts = |offset| {
            (offset..offset + PIECE).step_by(PART as usize).try_for_each(|offset| file.claim(offset, PART))
        };
        let mut pieces = (0..wanted).step_by(PIECE as usize);
        pieces.try_for_each(|offset| file.claim(offset, PIECE).or_else(|_| by_parts(offset)))
    }

    /// Gives a piece back to the filesystem. False if none was left.
    #[cold]
    pub fn give_up_piece(&self, client: Client<'_>) -> Result<bool> {
        let _held = self.state.latch.acquire(client, Mode::Exclusive, RESERVE)?;
        client.region.expect_files_in_place()?;
        self.state.is_whole.store(0, Relaxed);
        let Some(file) = self.files.open_if_exists(&self.path, false)? else { return Ok(false) };
        let offset = self.state.given_up.fetch_add(PIECE, Relaxed);
        if offset < file.size()? {
            file.punch(offset, PIECE)?;
        } else {
            // That frees it even where no hole can be made.
            self.files.remove(&self.path)?;
        }
        Ok(true)
    }
}
