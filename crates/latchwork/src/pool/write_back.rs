//! Writing dirty pages to the file, in sorted batches through the double-write file.
//!
//! Rules:
//! 1. A page reaches the disk only after the log that changed it is durable.
//! 2. A page is overwritten in place only while a whole, durable copy of it exists. So a batch that
//!    a death or a failure left in flight is written again before the next takes its place.
//! 3. A frame stays dirty until its batch is synced, so the file is never read for a page in flight.
//! 4. The holder of the write latch waits for no page, since a page's holder may be waiting for it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::PageId;
use super::cache::{PAGE, PoolClient, WRITE_BACK};
use super::file::{Batch, MOST_IN_BATCH, OwnerData, PageFileHeader, offset_of};
use super::frame::{Latched, State, Version};
use crate::latch::{Guard, Mode};
use crate::os::kill_point;
use crate::position::Lsn;
use crate::shm::Wait;
use crate::{Error, Result};

/// A checkpoint's batches are no larger than this, since the log's syncs queue behind each at the disk.
const GENTLE_BATCH: usize = 256;

impl<'a> PoolClient<'a> {
    pub(super) fn batch_size(self) -> usize {
        (self.pool.capacity() / 4).clamp(1, MOST_IN_BATCH)
    }

    /// Takes the write latch, with no batch in flight.
    pub(super) fn writer(self) -> Result<Guard<'a>> {
        let held = self.pool.state.write_latch.acquire(self.client, Mode::Exclusive, WRITE_BACK)?;
        self.settle(&held).map(|()| held)
    }

    fn settle(self, held: &Guard<'_>) -> Result<()> {
        let (pool, state) = (self.pool, &self.pool.state);
        // Relaxed: the write latch orders it.
        if state.batch_in_flight.load(Relaxed) != 0 {
            let (batch, _) = pool
                .file
                .read_copy(0)?
                .ok_or_else(|| pool.file.data().damaged(0, "its double-write file has changed"))?;
            self.put_in_place(held, &batch)?;
        }
        Ok(())
    }

    /// Fails for as long as a failed write of the page file cannot be made good.
    #[inline]
    pub fn check_writable(self) -> Result<()> {
        // Pairs with the releases in `put_in_place`.
        if self.pool.state.extent.failed.load(Acquire) == 0 { Ok(()) } else { self.writer().map(drop) }
    }

    fn put_in_place(self, _held: &Guard<'_>, batch: &Batch) -> Result<()> {
        let state = &self.pool.state;
        self.client.region.expect_lease()?;
        let written = self.pool.file.write_in_place(batch);
        // Pairs with the acquire in `check_writable`.
        state.extent.failed.store(written.is_err().into(), Release);
        written?;
        state.batch_in_flight.store(0, Release);
        Ok(())
    }

    /// Writes those of `frames`, at most a batch, that are dirty and not changing just now.
    /// Returns the frames that were changing, and how many were written. `steadied` is a frame that
    /// the caller keeps from changing; it is released once copied.
    fn write_frames(
        self,
        held: &Guard<'_>,
        frames: &[usize],
        steadied: Option<Latched<'_>>,
    ) -> Result<(Vec<usize>, usize)> {
        let (pool, state) = (self.pool, &self.pool.state);
        let mut batch = Batch::with_room(frames.len());
        let (mut copied, mut busy) = (Vec::<(usize, Version)>::new(), Vec::new());
        for &index in frames {
            let frame = pool.frame(index);
            if !frame.descriptor.is_dirty() {
                continue;
            }
            // A dirty frame keeps its page, since only we could make it clean. One that was evicted
            // as we looked may pass for dirty, and is then written as the file already has it.
            let version = frame.descriptor.version();
            frame.copy_block(batch.next_block());
            match frame.descriptor.page() {
                Some(id) if version.state() == State::Ready && frame.is_still(version) => {
                    batch.ids.push(id);
                    copied.push((index, version));
                }
                _ => busy.push(index),
            }
        }
        drop(steadied);
        if !copied.is_empty() {
            self.hooks.sync_to(self.client, batch.latest_change())?;
            self.client.region.expect_files_in_place()?;
            pool.file.write_copy(&mut batch, state.sequence.load(Relaxed))?;
            // Release keeps it ahead of the writes, for whoever follows our death.
            state.batch_in_flight.store(1, Release);
            kill_point!("pool.copied");
            self.put_in_place(held, &batch)?;
            kill_point!("pool.written");
            copied.iter().for_each(|&(index, version)| pool.descriptors[index].set_clean(version));
            state.pages_written.fetch_add(copied.len() as u64, Relaxed);
        }
        Ok((busy, copied.len()))
    }

    fn in_page_order(self, mut frames: Vec<usize>) -> Vec<usize> {
        frames.sort_by_cached_key(|&index| self.pool.descriptors[index].page());
        frames
    }

    /// Cleans the frames that the clock will want next. False if there were none to clean.
    pub(super) fn write_ahead_of_clock(self) -> Result<bool> {
        let pool = self.pool;
        let Some(held) = pool.state.write_latch.acquire_or_wait(Wait::new(self.client, WRITE_BACK))? else {
            return Ok(true);
        };
        self.settle(&held)?;
        // Relaxed: these only choose among frames.
        let (hand, frames) = (pool.state.hand.load(Relaxed) as usize, pool.frames_used());
        let unused_for = |most_usage| {
            let wanted = |&index: &usize| {
                let descriptor = &pool.descriptors[index];
                descriptor.usage.load(Relaxed) <= most_usage
                    && descriptor.version().state() == State::Ready
                    && descriptor.is_dirty()
            };
            (0..frames)
                .map(|step| (hand + step) % frames)
                .filter(wanted)
                .take(self.batch_size())
                .collect::<Vec<_>>()
        };
        let chosen =
            Some(unused_for(1)).filter(|chosen| !chosen.is_empty()).unwrap_or_else(|| unused_for(u32::MAX));
        Ok(self.write_frames(&held, &self.in_page_order(chosen), None)?.1 > 0)
    }

    /// Writes every change that was begun before this call. False if `go_on` stopped it.
    pub fn write_all(self, go_on: &dyn Fn() -> bool) -> Result<bool> {
        let pool = self.pool;
        let mut dirty: Vec<_> =
            (0..pool.frames_used()).filter(|&index| pool.descriptors[index].is_dirty()).collect();
        let mut round = 0;
        while !dirty.is_empty() {
            let mut busy = Vec::new();
            for frames in self.in_page_order(dirty).chunks(self.batch_size().min(GENTLE_BATCH)) {
                if !go_on() {
                    return Ok(false);
                }
                busy.extend(self.write_frames(&self.writer()?, frames, None)?.0);
            }
            dirty = Vec::new();
            for index in busy {
                match self.wait_out_change(index)? {
                    // A page that changes without pause could elude every unlatched copy.
                    Some(latched) if round >= 2 => {
                        self.write_frames(&self.writer()?, &[index], Some(latched))?;
                    }
                    _ => dirty.push(index),
                }
            }
            round += 1;
        }
        Ok(true)
    }

    /// Latches a frame shared. `None` if it was torn, and has now been mended.
    fn wait_out_change(self, index: usize) -> Result<Option<Latched<'a>>> {
        let frame = self.pool.frame(index);
        let latch = &frame.descriptor.latch;
        if latch.is_held_by(self.client) {
            return Err(Error::AlreadyHeld { path: self.client.region.path().into() });
        }
        match Latched::new(frame, latch.acquire(self.client, Mode::Shared, PAGE)?, false) {
            None => self.mend(frame.descriptor.page()).map(|()| None),
            latched => Ok(latched),
        }
    }

    /// Records that the file holds every change before `redo`, which `write_all` has seen to.
    pub fn checkpoint(self, redo: Lsn, log_end: Lsn, page_count: Option<u64>, note: OwnerData) -> Result<()> {
        let (pool, state) = (self.pool, &self.pool.state);
        let _held = self.writer()?;
        // Relaxed: the write latch orders these. The sequence moves first, so that later batches
        // count as newer than the header on disk, whether or not this one gets there.
        let sequence = state.sequence.fetch_add(1, Relaxed) + 1;
        let flushed = &state.extent.flushed_count;
        let count = page_count.map_or(0, |count| count.max(flushed.load(Relaxed)));
        let (identity, is_store) = (pool.file.identity(), page_count.is_none().into());
        let header = PageFileHeader {
            identity,
            is_store,
            sequence,
            page_count: count,
            redo: redo.0,
            log_end: log_end.0.max(pool.file.header()?.log_end),
            note,
        };
        self.client.region.expect_lease()?;
        pool.file.write_header(&header)?;
        self.client.region.expect_files_in_place()?;
        kill_point!("checkpoint.header_written");
        flushed.store(count, Relaxed);
        // Pairs with the acquire in `SharedPool::redo`.
        state.extent.redo.store(redo.0, Release);
        state.checkpoints.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Starts the pool in a new region, finishing the batch that a crash cut short.
    pub fn recover(self, header: &PageFileHeader) -> Result<()> {
        let (file, state) = (&self.pool.file, &self.pool.state);
        file.ensure_double()?;
        let mut sequence = header.sequence;
        // A batch from before the checkpoint could only hide later damage.
        if let Some((mut batch, follows)) = file.read_copy(sequence)? {
            if batch.latest_change() > self.hooks.end() {
                return Err(file.data().damaged(
                    0,
                    "its double-write file is newer than the log, as if the files were of two moments",
                ));
            }
            sequence = follows;
            // The copy itself may be in the page cache alone.
            file.write_copy(&mut batch, sequence)?;
            file.write_in_place(&batch)?;
        }
        let (end, size) = (offset_of(PageId(header.page_count)), file.data().size()?);
        if header.is_store == 0 && size > end {
            // Pages that no flush counted are gone, and must not return when a new one is mended.
            file.data().punch(end, size - end)?;
        }
        // Relaxed: nobody else is attached until the open lock ends.
        state.sequence.store(sequence, Relaxed);
        state.extent.redo.store(header.redo, Relaxed);
        state.extent.page_count.store(header.page_count, Relaxed);
        state.extent.flushed_count.store(header.page_count, Relaxed);
        Ok(())
    }
}
