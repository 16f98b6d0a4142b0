//! Disk space for the log: filling segments with zeros ahead of use, and recycling old ones.
//!
//! Rules:
//! 1. All of this runs under the space latch, and can be repeated after a death.
//! 2. Space below `prepared` is claimed and synced. While groups are small it is also written, so
//!    that a commit's sync has no metadata to wait for.
//! 3. The control file says that a segment is dropped before the segment goes.
//! 4. There is no room until the control file durably names the epoch.
//! 5. Nothing is changed unless the files are still in place.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Lsn;
use super::segments::{Control, SEGMENT_HEADER};

use super::state::LogCore;
use crate::Result;
use crate::disk::ALIGN;
use crate::latch::Mode;
use crate::latch_order::LOG_SPACE;
use crate::os::kill_point;
use crate::shm::{Client, Wait};

/// A new log grows by its own length each time, within these bounds.
const SMALLEST_STEP: u64 = 64 << 10;
const LARGEST_STEP: u64 = 4 << 20;
const SMALLEST_HOLE: u64 = 32 << 10;
/// For a group of this size, writing zeros first costs more than the metadata that it saves.
const LARGE_GROUP: u64 = 128 << 10;

/// The space in the files of a log.
#[derive(Clone, Copy)]
pub struct LogSpace<'l>(pub(super) &'l LogCore);

impl Deref for LogSpace<'_> {
    type Target = LogCore;

    #[inline]
    fn deref(&self) -> &LogCore {
        self.0
    }
}

impl LogSpace<'_> {
    /// Gives the files room up to `needed`.
    pub(super) fn prepare(&self, client: Client<'_>, needed: Lsn) -> Result<()> {
        while self.prepared() < needed {
            if !self.has_begun_epoch() {
                self.begin_epoch(client)?;
                continue;
            }
            if let Some(_held) = self.state.space_latch.acquire_or_wait(Wait::new(client, LOG_SPACE))? {
                let from = self.prepared();
                if from < needed {
                    client.region.expect_files_in_place()?;
                    let mut step = from.0.clamp(SMALLEST_STEP, LARGEST_STEP);
                    // A disk too full for a whole step may have room for this record.
                    let least = (needed - from).next_multiple_of(ALIGN as u64).min(step);
                    let mut reached = self.extend(from, step);
                    while reached.is_err() && step > least {
                        step = (step / 2).next_multiple_of(ALIGN as u64).max(least);
                        reached = self.extend(from, step);
                    }
                    let reached = reached?;
                    // Pairs with the acquire in `LogCore::prepared`.
                    self.state.positions.prepared.store(reached.0, Release);
                    // It only helps recovery to tell damage from a torn tail, whenever it gets there.
                    let _ = self.segments.write_control_unsynced(&self.control(self.start(), false));
                }
            }
        }
        Ok(())
    }

    /// Has the control file say that the log is in use, and in which epoch, unless it does.
    pub fn begin_epoch(&self, client: Client<'_>) -> Result<()> {
        while !self.has_begun_epoch() {
            if let Some(_held) = self.state.space_latch.acquire_or_wait(Wait::new(client, LOG_SPACE))?
                && !self.has_begun_epoch()
            {
                client.region.expect_files_in_place()?;
                let end = Lsn(self.state.epoch_start.load(Relaxed));
                // The rest of the last block needs no preparing, but the directory's names must be as durable.
                if end.align_up(ALIGN) > end {
                    self.segments.open_or_create(self.segments.locate(end).0)?;
                }
                self.segments.write_control(&self.control(self.start(), false))?;
                kill_point!("log.beginning_epoch");
                // Pairs with the acquire in `LogCore::prepared`.
                self.state.positions.prepared.store(end.align_up(ALIGN).0, Release);
                self.state.has_begun_epoch.store(1, Relaxed);
            }
        }
        Ok(())
    }

    /// Opens now the files that the next few megabytes of log need, for a process that may soon lose
    /// the right to open them. Returns the position from which more are needed.
    pub fn hold_files_open(&self, client: Client<'_>) -> Result<Lsn> {
        const AHEAD: u64 = 4 << 20;
        let (segments, end) = (&self.segments, self.end());
        let ahead = AHEAD.min(segments.size / 2);
        let last_segment = (end + ahead as usize).align_down(segments.size as usize);
        segments.hold_control_open()?;
        if last_segment >= end {
            self.prepare(client, last_segment + 1)?;
        }
        segments.let_go_before(self.durable());
        segments.hold_open(self.durable().min(last_segment))?;
        segments.hold_open(last_segment).map(|()| last_segment + (segments.size - ahead) as usize)
    }

    /// Whether appenders will soon have to wait for `prepare_ahead`.
    pub fn is_short(&self) -> bool {
        self.prepared() < self.comfortable_end()
    }

    pub fn prepare_ahead(&self, client: Client<'_>) -> Result<()> {
        self.prepare(client, self.comfortable_end())
    }

    fn comfortable_end(&self) -> Lsn {
        let end = self.end();
        let appended = end.0.saturating_sub(self.state.epoch_start.load(Relaxed));
        end + (appended / 2).min(self.ring_size() as u64) as usize
    }

    fn has_large_groups(&self) -> bool {
        let appended = self.end() - Lsn(self.state.epoch_start.load(Relaxed));
        appended / (self.syncs() + 1) > LARGE_GROUP.min(self.ring_size() as u64 / 8)
    }

    /// Adds up to `step` bytes of room at `from`, or takes a recycled segment's, and returns the end.
    fn extend(&self, from: Lsn, step: u64) -> Result<Lsn> {
        let (number, offset) = self.segments.locate(from);
        let full = SEGMENT_HEADER + self.segments.size;
        let file = self.segments.open_or_create(number)?;
        let mut end = full;
        if file.size()? < full {
            end = full.min(offset + step);
            let len = end - offset;
            let claimed =
                if self.has_large_groups() { file.claim(offset, len) } else { file.write_zeros(offset, len) };
            // What a failed try took is the disk's last space, which the pages may need.
            claimed.inspect_err(|_| drop(file.punch(offset, len)))?;
        }
        kill_point!("log.preparing");
        file.sync()?;
        Ok(from + (end - offset) as usize)
    }

    /// Drops the records before `start`, which is durable, and the segments before `keep_from`. Of
    /// those, enough for `spare` bytes are recycled.
    pub fn drop_before(&self, client: Client<'_>, start: Lsn, keep_from: Lsn, spare: u64) -> Result<()> {
        let _held = self.state.space_latch.acquire(client, Mode::Exclusive, LOG_SPACE)?;
        client.region.expect_files_in_place()?;
        let start = start.max(self.start());
        assert!(keep_from <= start && start <= self.durable(), "records that are needed would be dropped");
        self.segments.write_control(&self.control(start, false))?;
        // Pairs with the acquire in `LogCore::start`.
        self.state.start.store(start.0, Release);
        kill_point!("log.dropping");
        self.recycle(keep_from, spare)
    }

    /// For a full disk: gives back the space of the dropped records in the first segment that is kept.
    pub fn punch_dropped(&self, client: Client<'_>) -> Result<()> {
        let _held = self.state.space_latch.acquire(client, Mode::Exclusive, LOG_SPACE)?;
        client.region.expect_files_in_place()?;
        let (number, offset) = self.segments.locate(self.start().align_down(ALIGN));
        // A smaller hole could pass for none when the segment is recycled.
        if offset - SEGMENT_HEADER < SMALLEST_HOLE {
            return Ok(());
        }
        self.segments.open_or_create(number)?.punch(SEGMENT_HEADER, offset - SEGMENT_HEADER)
    }

    /// Removes the recycled segments that are not about to be used.
    pub fn shed_spares(&self, client: Client<'_>) -> Result<()> {
        let _held = self.state.space_latch.acquire(client, Mode::Exclusive, LOG_SPACE)?;
        client.region.expect_files_in_place()?;
        self.recycle(Lsn(0), 0)
    }

    fn recycle(&self, keep_from: Lsn, spare: u64) -> Result<()> {
        match self.rename_or_remove(keep_from, spare) {
            // The process has dropped its privileges. Old segments do no harm, and the next may remove them.
            Err(error) if error.is_io(std::io::ErrorKind::PermissionDenied) => Ok(()),
            other => other,
        }
    }

    fn rename_or_remove(&self, keep_from: Lsn, spare: u64) -> Result<()> {
        let (directory, size) = (&self.segments.directory, self.segments.size);
        let numbers = directory.list()?;
        let first_kept = keep_from.0 / size;
        let first_unused = self.prepared().0.div_ceil(size);
        let wanted_end = first_unused.max((self.end().0.saturating_add(spare)).div_ceil(size));
        let mut vacant = (first_unused..wanted_end).filter(|number| numbers.binary_search(number).is_err());
        for &number in numbers.iter().filter(|&&number| number < first_kept || number >= wanted_end) {
            let path = directory.segment_path(number);
            // One with a hole would not keep rule 2.
            let is_whole = directory.files.disk_use(&path)? >= SEGMENT_HEADER + size;
            match is_whole.then(|| vacant.next()).flatten() {
                Some(next) => directory.files.rename(&path, &directory.segment_path(next))?,
                None => directory.files.remove(&path)?,
            }
        }
        Ok(())
    }

    pub(super) fn control(&self, start: Lsn, closed: bool) -> Control {
        Control {
            identity: self.salt.identity,
            segment_size: self.segments.size,
            ring_size: self.ring_size() as u64,
            start: start.0,
            synced: self.durable().0,
            // After `durable`, whose acquire pairs with the store in `lead` and brings in the chains below it.
            chains_end: self.state.chains_end.load(Acquire),
            epoch: self.salt.epoch,
            closed: closed.into(),
            prepared: self.prepared().0,
        }
    }

    /// Records that the log ends here. Nobody else is attached.
    pub(super) fn record_closed(&self) -> Result<()> {
        assert!(self.durable() == self.end(), "a log is closed with records that are not durable");
        // Dropping records changes the control file too, as may a process that died in beginning the epoch.
        if !self.has_begun_epoch() && self.segments.read_control()?.closed != 0 {
            return Ok(());
        }
        self.segments.write_control(&self.control(self.start(), true))?;
        self.recycle(Lsn(0), 0)
    }

    pub fn disk_use(&self) -> Result<u64> {
        self.segments.disk_use()
    }
}
