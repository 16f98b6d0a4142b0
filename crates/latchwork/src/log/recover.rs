//! Recovery: finding where the log ends, and making all of it durable.
//!
//! Rules:
//! 1. A torn tail is cut. A break below a position that a later record proves was synced is damage.
//! 2. What is not proved synced is written again, since it may be in the page cache alone.
//! 3. A new epoch is durable before anything is appended, so what was cut can never return. In a log that was
//!    closed, that waits for the first append, so an opener that only reads writes nothing.
//! 4. No byte is cut, or written back unchecked, on the strength of one read.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::record::{ALIGNMENT, Kind, Salt};
use super::scan::Window;
use super::segments::{Control, LogDirectory, Segments};

use super::shared::SharedLog;
use super::state::LogOffsets;
use super::{Lsn, SyncMethod, salvage};
use crate::disk::{ALIGN, Buffer};
use crate::os::{self, kill_point};
use crate::shm::{OpenLock, Region};
use crate::{Error, Result};

const NO_LIMIT: Lsn = Lsn(1 << 63);

/// A log that has been read, and not yet changed.
pub struct ScannedLog {
    control: Control,
    segments: Segments,
    method: SyncMethod,
    window: Window,
    /// The log is known to be durable up to here.
    proved: Lsn,
    /// The files hold intact records up to here.
    intact: Lsn,
    /// What follows them, from a dead region's ring.
    salvaged: Vec<u8>,
}

impl ScannedLog {
    /// Finds the end of the log in `directory`. With `open_lock`, that includes what its last
    /// users left in their ring.
    pub fn scan(directory: LogDirectory, method: SyncMethod, open_lock: Option<&OpenLock>) -> Result<Self> {
        let control = directory.read_control()?;
        // Reading through the kernel's cache is quicker, and rule 4 has nothing to guard in a log with no records.
        let method_here = if control.closed != 0 && control.start == control.synced {
            SyncMethod::Fdatasync
        } else {
            method
        };
        let segments = Segments::new(directory, control.identity, control.segment_size, method_here);
        let (synced, window) = (Lsn(control.synced), Window::default());
        let mut scanned =
            Self { control, segments, method, window, proved: synced, intact: synced, salvaged: Vec::new() };
        if control.closed == 0 {
            scanned.segments.expect_room(synced..Lsn(control.prepared))?;
            scanned.find_end()?;
            open_lock.map(|open_lock| scanned.salvage(open_lock)).transpose()?;
        }
        scanned.expect_no_later_epoch()?;
        Ok(scanned)
    }

    pub fn identity(&self) -> u64 {
        self.control.identity
    }

    pub fn start(&self) -> Lsn {
        Lsn(self.control.start)
    }

    pub fn end(&self) -> Lsn {
        self.intact + self.salvaged.len()
    }

    fn salt(&self) -> Salt {
        Salt { identity: self.control.identity, epoch: self.control.epoch }
    }

    /// Reads on from the first break until a second reading breaks at the same place.
    fn find_end(&mut self) -> Result<()> {
        let mut last_break = None;
        loop {
            match self.follow_records() {
                Ok(()) | Err(Error::Damaged { .. }) if last_break != Some(self.intact) => {
                    last_break = Some(self.intact)
                }
                outcome => return outcome,
            }
        }
    }

    /// Follows the records to the first break, then looks past it for proof that it is damage.
    fn follow_records(&mut self) -> Result<()> {
        let (segments, salt) = (&self.segments, self.salt());
        let reach = self.control.ring_size;
        let mut window = Window::default();
        let (mut at, mut last_record_end) = (self.intact, self.intact);
        while at - last_record_end < reach {
            let Some(header) = window.peek(segments, at, NO_LIMIT)? else {
                // This segment is short or missing. Records in later ones would prove that wrong.
                let number = segments.locate(at).0;
                let Some(later) = segments.directory.list()?.into_iter().find(|&later| later > number) else {
                    break;
                };
                at = Lsn(later.saturating_mul(segments.size).min(NO_LIMIT.0 / 2)).max(at + ALIGNMENT);
                last_record_end = at;
                continue;
            };
            let plausible = header.epoch == salt.epoch && header.len() as u64 <= reach;
            let record = if plausible { window.record(segments, salt.identity, at, NO_LIMIT)? } else { None };
            let Some(header) = record else {
                at = at + ALIGNMENT;
                continue;
            };
            if header.synced(at) > self.intact {
                return Err(segments.damaged(
                    self.intact,
                    "the log breaks off here, though later records show that it was synced",
                ));
            }
            last_record_end = at + header.footprint();
            if at == self.intact {
                self.proved = self.proved.max(header.synced(at));
                self.intact = last_record_end;
                if matches!(header.kind(), Some(Kind::Fragment | Kind::LastFragment)) {
                    self.control.chains_end = last_record_end.0;
                }
            }
            at = last_record_end;
        }
        Ok(())
    }

    /// Fails if records of another epoch follow the end, and show that the log was synced past it.
    /// Records that were cut never do, so these were written under a later control file.
    fn expect_no_later_epoch(&mut self) -> Result<()> {
        let (mut at, limit) = (self.intact, self.intact + 2 * self.control.ring_size as usize);
        while let Some(header) = self.window.record(&self.segments, self.control.identity, at, limit)? {
            if header.synced(at) > self.intact {
                return Err(Error::refused(
                    &self.segments.directory.control_path(),
                    "is older than the segments beside it; put the files of one moment together",
                ));
            }
            at = at + header.footprint();
        }
        Ok(())
    }

    /// Takes what an abandoned ring holds past the files' end.
    fn salvage(&mut self, open_lock: &OpenLock) -> Result<()> {
        if let Some(tail) =
            open_lock.salvage(|region| salvage::tail_after(region, self.intact, self.salt()))?
        {
            self.salvaged = tail;
            self.control.chains_end = self.end().0;
        }
        Ok(())
    }

    /// The files' bytes from `from` to their end, as two readings in a row have them.
    fn read_tail(&self, from: Lsn) -> Result<Vec<u8>> {
        const MOST_READINGS: usize = 4;
        let (len, mut last) = ((self.intact - from) as usize, None);
        for _ in 0..MOST_READINGS {
            let bytes = Window::default().bytes(&self.segments, from, len, self.intact)?.to_vec();
            if last.as_ref() != Some(&bytes) {
                last = Some(bytes);
            } else if bytes.len() < len {
                return Err(self
                    .segments
                    .damaged(from + bytes.len(), "the file is missing, or ends too soon"));
            } else {
                return Ok(bytes);
            }
        }
        Err(self.segments.damaged(from, "it reads differently each time"))
    }

    /// Makes the log durable as it was found, and starts it in a new region.
    pub fn recover(self, region: &Arc<Region>, place: &LogOffsets) -> Result<SharedLog> {
        let (segments, end) = (&self.segments, self.end());
        let from = self.proved.align_down(ALIGN);
        let on_disk = (self.intact - from) as usize;
        let mut tail = Buffer::zeroed(((end - from) as usize).next_multiple_of(ALIGN));
        tail[..on_disk].copy_from_slice(&self.read_tail(from)?);
        tail[on_disk..][..self.salvaged.len()].copy_from_slice(&self.salvaged);
        if end > self.proved {
            tracing::info!(path = %region.path().display(), end = end.0, salvaged = self.salvaged.len(), "recovering the log");
            segments.write_and_sync(from..end.align_up(ALIGN), |part, _, write| {
                write(&tail[(part.start - from) as usize..(part.end - from) as usize])
            })?;
        }
        kill_point!("recovery.log_rewritten");

        let state = place.state(region);
        // Zero is left out: it is what unused space holds.
        let epoch = std::iter::repeat_with(|| os::random() as u32)
            .find(|&epoch| epoch != 0 && epoch != self.control.epoch);
        let was_closed = self.control.closed != 0;
        // Relaxed: nobody else is attached until the open lock ends.
        for (field, value) in [
            (&*state.reserved, end.0),
            (&state.positions.durable, end.0),
            (&state.positions.prepared, if was_closed { end } else { end.align_up(ALIGN) }.0),
            (&state.positions.ring_claimed, if region.space.is_small() { end.0 } else { u64::MAX }),
            (&state.has_begun_epoch, (!was_closed).into()),
            (&state.positions.identity, self.control.identity),
            (&state.positions.epoch, epoch.unwrap_or_default().into()),
            (&state.chains_end, self.control.chains_end),
            (&state.start, self.control.start),
            (&state.epoch_start, end.0),
            (&state.segment_size, segments.size),
        ] {
            field.store(value, Relaxed);
        }
        let log = SharedLog::attach(region, place, segments.directory.clone(), self.method);
        let last_block = end.align_down(ALIGN);
        if region.space.is_small() {
            log.ring.claim(region, last_block..end)?;
        }
        // SAFETY: nobody else is attached.
        unsafe { log.ring.write(last_block, &tail[(last_block - from) as usize..(end - from) as usize]) };
        if !was_closed {
            segments.write_control(&log.space().control(log.start(), false))?;
        }
        Ok(log)
    }
}
