//! Writing dirty pages to the file. A page's first write after a checkpoint goes in a batch, through the
//! double-write file. Its later ones go alone, from any number of clients at once, and wait for no sync.
//!
//! Rules:
//! 1. A page is overwritten only while it has a durable copy in the open generation.
//! 2. A page is copied only after the log that changed it is durable. With the copy and the log, recovery can
//!    rebuild it whatever later writes did. So in a database those may run ahead of the log.
//! 3. A page is written, and its frame made clean, only under its stripe. No write is of an older version than
//!    the last. A frame stays dirty until then, so the file is never read for a page in mid-write.
//! 4. The holder of any of these latches waits for no page, since a page's holder may be waiting for it.
//!
//! `file_sync` ends generations, and `repair` mends what a death or a failure leaves.

use std::sync::atomic::Ordering::Relaxed;

use super::copy_table::{CopyTable, InFile};
use super::double::{PAGES_PER_UNIT, Units};
use super::file::stored_sum;
use super::frame::{FrameState, Latched, Version};
use super::shared::{LogHooks, STRIPES, SharedPool};
use super::{BLOCK, Block, PageId, file_sync, lsn_of};
use crate::Result;
use crate::latch::{Guard, Mode};
use crate::latch_order::{IN_PLACE, STRIPE, WRITE_BACK};
use crate::os::kill_point;
use crate::shm::{Client, Wait};

const MOST_IN_BATCH: usize = 1024;
/// So many neighbouring pages share a stripe, and can be written with one call.
const STRIPE_PAGES: u64 = 64;
/// Once more than one page in so many of a batch finds no room in the copy table, that is full.
const TOLERATED_UNLISTED: usize = 4;

/// One client's means of writing pages.
#[derive(Clone, Copy)]
pub struct WriteBack<'a> {
    pub pool: &'a SharedPool,
    pub client: Client<'a>,
    pub hooks: &'a dyn LogHooks,
}

/// Keeps both files, the copy table and the redo point still.
pub struct AllWriters<'a> {
    _in_place: Guard<'a>,
    _write_back: Guard<'a>,
}

/// A state of a dirty frame, whose bytes have been taken.
#[derive(Clone, Copy)]
pub(super) struct Taken {
    index: usize,
    id: PageId,
    version: Version,
}

impl<'a> WriteBack<'a> {
    pub(super) fn batch_size(self) -> usize {
        (self.pool.full_capacity() / 4).clamp(1, MOST_IN_BATCH)
    }

    pub(super) fn copies(self) -> CopyTable<'a> {
        self.pool.copies()
    }

    pub(super) fn lock(self) -> Result<Guard<'a>> {
        self.pool.state.write_back_latch.acquire(self.client, Mode::Exclusive, WRITE_BACK)
    }

    pub(super) fn lock_all(self) -> Result<AllWriters<'a>> {
        let _write_back = self.lock()?;
        let _in_place = self.pool.state.in_place_latch.acquire(self.client, Mode::Exclusive, IN_PLACE)?;
        Ok(AllWriters { _in_place, _write_back })
    }

    pub fn in_page_order(self, mut frames: Vec<usize>) -> Vec<usize> {
        frames.sort_by_cached_key(|&index| self.pool.descriptors[index].page());
        frames
    }

    /// Whether the frame's page can be written at once, with no copy and no sync. It is a hint.
    pub(super) fn can_write_alone(self, index: usize) -> bool {
        self.hooks.lets_pages_run_ahead() && self.has_open_copy(index)
    }

    fn has_open_copy(self, index: usize) -> bool {
        self.pool.descriptors[index].page().is_some_and(|id| self.copies().has_open_copy(id))
    }

    /// Writes a frame for which that holds, unless it is changing.
    pub(super) fn write_alone(self, index: usize) -> Result<()> {
        let mut block = [0; BLOCK];
        self.take(index, &mut block).map_or(Ok(()), |taken| self.put_in_place(&[taken], &[block]))
    }

    /// Writes those of `frames`, at most a batch in page order, that are dirty. It leaves any that is changing, or
    /// whose copy is overtaken by a checkpoint. `steadied` is a frame that the caller keeps from changing; it is
    /// released once taken. False if there was no room for the copies, and there now is.
    pub fn write_batch(
        self,
        held: Guard<'a>,
        frames: &[usize],
        steadied: Option<Latched<'_>>,
    ) -> Result<bool> {
        assert!(held.is_of(&self.pool.state.write_back_latch), "pages are copied without the latch");
        let (covered, uncovered): (Vec<_>, Vec<_>) =
            frames.iter().copied().partition(|&index| self.has_open_copy(index));
        let Some(places) = self.copies().find_units(uncovered.len().div_ceil(PAGES_PER_UNIT)) else {
            drop((held, steadied));
            return file_sync::make_room_for_copies(self).map(|()| false);
        };
        // Under the latch, so that no copy is older than the checkpoint that it follows.
        let (mut taken, mut blocks) = (Vec::with_capacity(frames.len()), Units::with_room(frames.len()));
        let mut take_all = |frames: &[usize]| {
            for &index in frames {
                taken.extend(self.take(index, blocks.block_mut(taken.len())));
            }
            taken.len()
        };
        let (to_copy, _) = (take_all(&uncovered), take_all(&covered));
        drop(steadied);

        let must_follow_log = if self.hooks.lets_pages_run_ahead() { to_copy } else { taken.len() };
        if let Some(latest) = (0..must_follow_log).map(|at| lsn_of(&blocks.blocks(at, 1)[0])).max() {
            self.hooks.sync_to(self.client, latest)?;
            if self.hooks.end().is_some() {
                self.client.region.expect_lease()?;
                self.pool.file.raise_log_end(latest)?;
            }
        }
        let has_room = to_copy == 0 || self.make_copies(&held, &taken[..to_copy], &mut blocks, &places)?;
        drop(held);

        let are_in_one_run = |before: &Taken, after: &Taken| {
            before.id.0 + 1 == after.id.0 && !after.id.0.is_multiple_of(STRIPE_PAGES)
        };
        let mut written = 0;
        for run in taken.chunks(PAGES_PER_UNIT).flat_map(|unit| unit.chunk_by(are_in_one_run)) {
            self.put_in_place(run, blocks.blocks(written, run.len()))?;
            written += run.len();
        }
        if has_room { Ok(true) } else { file_sync::make_room_for_copies(self).map(|()| false) }
    }

    /// Copies a frame to `block`, and seals that. `None` unless it is dirty, and is not changing just now.
    pub(super) fn take(self, index: usize, block: &mut Block) -> Option<Taken> {
        let frame = self.pool.frame(index);
        // The version is read first, so that if it is still there below, it is the one that was dirty.
        let version = frame.descriptor().version();
        if !frame.descriptor().is_dirty() {
            return None;
        }
        let id = frame.copy_as_of(version, block)?;
        self.pool.file.seal(id, block);
        Some(Taken { index, id, version })
    }

    /// Makes the first of `blocks` durable in the double-write file. False if that, or the table, is full.
    fn make_copies(
        self,
        _held: &Guard<'_>,
        pages: &[Taken],
        blocks: &mut Units,
        places: &[usize],
    ) -> Result<bool> {
        let ids: Vec<_> = pages.iter().map(|page| page.id).collect();
        let (copies, places) = (self.copies(), &places[..ids.len().div_ceil(PAGES_PER_UNIT)]);
        self.client.region.expect_files_in_place()?;
        // Relaxed: the write-back latch orders it.
        match self.pool.file.double.write(blocks, &ids, places, self.pool.state.sequence.load(Relaxed)) {
            // Only the room for one batch is claimed beforehand.
            Err(error) if error.is_past_the_room() && copies.live_units().next().is_some() => {
                return Ok(false);
            }
            other => other?,
        }
        kill_point!("pool.copied");
        copies.take_units(places);
        kill_point!("pool.listing");
        let unlisted = ids.iter().filter(|&&id| !copies.add(id)).count();
        Ok(unlisted <= ids.len() / TOLERATED_UNLISTED)
    }

    /// Writes those of some neighbours in one stripe that rules 1 and 3 allow.
    fn put_in_place(self, pages: &[Taken], blocks: &[Block]) -> Result<()> {
        let (pool, copies) = (self.pool, self.copies());
        let _in_place = pool.state.in_place_latch.acquire(self.client, Mode::Shared, IN_PLACE)?;
        let stripe = &pool.state.stripes[(pages[0].id.0 / STRIPE_PAGES) as usize % STRIPES];
        let _stripe = stripe.acquire(self.client, Mode::Exclusive, STRIPE)?;
        let is_due = |page: &Taken| {
            let descriptor = &pool.descriptors[page.index];
            descriptor.is_newer_than_file(page.version)
                && descriptor.page() == Some(page.id)
                && copies.has_open_copy(page.id)
        };
        let mut next = 0;
        while let Some(start) = (next..pages.len()).find(|&at| is_due(&pages[at])) {
            next = (start + 1..pages.len()).find(|&at| !is_due(&pages[at])).unwrap_or(pages.len());
            self.overwrite(pages[start].id, &blocks[start..next])?;
            kill_point!("pool.written");
            pages[start..next].iter().for_each(|page| pool.descriptors[page.index].set_clean(page.version));
            pool.state.pages_written.fetch_add((next - start) as u64, Relaxed);
        }
        Ok(())
    }

    /// Writes sealed blocks of pages that have copies, and notes that. The caller keeps their other writers out.
    pub(super) fn overwrite(self, first: PageId, blocks: &[Block]) -> Result<()> {
        let (copies, ids) = (self.copies(), (first.0..).map(PageId));
        self.client.region.expect_lease()?;
        ids.clone().take(blocks.len()).for_each(|id| copies.set_in_file(id, InFile::Unknown));
        self.pool.file.write(first, blocks).inspect_err(|error| self.pool.note_if_of_disk(error))?;
        kill_point!("pool.writing");
        ids.zip(blocks).for_each(|(id, block)| copies.set_in_file(id, InFile::Written(stored_sum(block))));
        Ok(())
    }

    /// Cleans the frames that the clock will want next. False if there were none to clean.
    pub(super) fn write_ahead_of_clock(self) -> Result<bool> {
        self.client.region.may_block()?;
        match self.pool.state.write_back_latch.acquire_or_wait(Wait::new(self.client, WRITE_BACK))? {
            Some(held) => self.write_next_victims(held),
            None => Ok(true),
        }
    }

    /// The same, ahead of need, unless another client is at it.
    pub(super) fn try_write_ahead_of_clock(self) -> Result<()> {
        let held = self.pool.state.write_back_latch.try_acquire(self.client, Mode::Exclusive, WRITE_BACK)?;
        held.map_or(Ok(()), |held| self.write_next_victims(held).map(drop))
    }

    fn write_next_victims(self, held: Guard<'a>) -> Result<bool> {
        let pool = self.pool;
        // Relaxed: these only choose among frames.
        pool.state.clock.passed_dirty.store(0, Relaxed);
        let (hand, frames) = (pool.state.clock.hand.load(Relaxed) as usize, pool.frames_used());
        let unused_for = |most_usage, needs_batch: bool| {
            let wanted = |&index: &usize| {
                let descriptor = &pool.descriptors[index];
                descriptor.usage.load(Relaxed) <= most_usage
                    && descriptor.version().state() == FrameState::Ready
                    && descriptor.is_dirty()
                    && !(needs_batch && self.can_write_alone(index))
            };
            let from_hand = (0..frames).map(|step| (hand + step) % frames);
            Some(from_hand.filter(wanted).take(self.batch_size()).collect::<Vec<_>>())
                .filter(|it| !it.is_empty())
        };
        let Some(chosen) = unused_for(1, true).or_else(|| unused_for(u32::MAX, false)) else {
            return Ok(false);
        };
        self.enlarge_copy_table(&held);
        self.write_batch(held, &self.in_page_order(chosen), None).map(|_| true)
    }

    /// For a pool that evicts dirty pages, and so is likely to write each many times.
    fn enlarge_copy_table(self, _held: &Guard<'_>) {
        let (copies, region) = (self.copies(), self.client.region);
        let len = size_of_val(copies.buckets);
        if !copies.is_full_sized()
            && copies.live_units().next().is_none()
            && region.space.has_memory_to_spare(len)
            && region.back(copies.buckets, len).is_ok()
        {
            copies.use_full_size();
        }
    }
}
