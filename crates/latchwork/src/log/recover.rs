//! Recovery: finding where the log ends, and making all of it durable.
//!
//! Rules:
//! 1. A torn tail is cut. A break below a position that a later record proves was synced is damage.
//! 2. What is not proved synced is written again, since it may be in the page cache alone.
//! 3. A new epoch is durable before anything is appended, so what was cut can never return.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::IntoBytes;

use super::record::{self, ALIGNMENT, HEADER, Header, Kind, Seal};
use super::scan::Window;
use super::segments::{Control, Directory, Segments};
use super::wal::{Wal, WalPlace};
use super::{Lsn, SyncMethod};
use crate::disk::{ALIGN, Buffer};
use crate::os::{self, kill_point};
use crate::shm::{Region, Remains};
use crate::{Error, Result};

const NO_LIMIT: Lsn = Lsn(1 << 63);

/// A log that has been read, and not yet changed.
pub struct Survey {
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

impl Survey {
    /// Finds the end of the log in `directory`. `remains` is the ring that its last users left.
    pub fn take(directory: Directory, method: SyncMethod, remains: Option<Remains>) -> Result<Self> {
        let control = directory.read_control()?;
        let segments = Segments::new(directory, control.identity, control.segment_size, method);
        let (synced, window) = (Lsn(control.synced), Window::default());
        let mut survey =
            Self { control, segments, method, window, proved: synced, intact: synced, salvaged: Vec::new() };
        if control.closed == 0 {
            survey.segments.expect_room(synced..Lsn(control.prepared))?;
            survey.find_end()?;
            remains.into_iter().for_each(|remains| survey.salvage(remains));
        }
        survey.expect_no_later_epoch()?;
        Ok(survey)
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

    fn seal(&self) -> Seal {
        Seal { identity: self.control.identity, epoch: self.control.epoch }
    }

    /// Follows the records to the first break, then looks past it for proof that it is damage.
    fn find_end(&mut self) -> Result<()> {
        let (segments, seal) = (&self.segments, self.seal());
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
            let plausible = header.epoch == seal.epoch && header.len() as u64 <= reach;
            let record = if plausible { window.record(segments, seal.identity, at, NO_LIMIT)? } else { None };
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

    /// Takes what the ring holds past the files' end, if the ring is of these files as they are.
    fn salvage(&mut self, Remains { epoch, start, mut bytes }: Remains) {
        let (start, seal) = (Lsn(start), self.seal());
        let continues =
            (start..start + bytes.len()).contains(&self.intact) && bytes.len().is_multiple_of(ALIGNMENT);
        if epoch != u64::from(seal.epoch) || !continues {
            return;
        }
        bytes.drain(..(self.intact - start) as usize);
        let holes = record::holes(&bytes, self.intact, seal);
        for hole in &holes {
            bytes[(hole.start - self.intact) as usize..][..HEADER]
                .copy_from_slice(Header::padding(seal, hole).as_bytes());
        }
        // Padding at the end says nothing. A ring that is garbage is all such padding.
        let mut end = self.intact + bytes.len();
        for hole in holes.iter().rev() {
            end = if hole.end == end { hole.start } else { break };
        }
        bytes.truncate((end - self.intact) as usize);
        self.salvaged = bytes;
        self.control.chains_end = end.0;
    }

    /// Makes the log durable as it was found, and starts it in a new region.
    pub fn recover(mut self, region: &Arc<Region>, place: &WalPlace) -> Result<Wal> {
        let (segments, end) = (&self.segments, self.end());
        let from = self.proved.align_down(ALIGN);
        let on_disk = (self.intact - from) as usize;
        let mut tail = Buffer::zeroed(((end - from) as usize).next_multiple_of(ALIGN));
        let read = self.window.bytes(segments, from, on_disk, self.intact)?;
        if read.len() < on_disk {
            return Err(segments.damaged(from + read.len(), "the file is missing, or ends too soon"));
        }
        tail[..on_disk].copy_from_slice(read);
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
        // Relaxed: nobody else is attached until the door opens.
        for (field, value) in [
            (&*state.reserved, end.0),
            (&state.marks.durable, end.0),
            (&state.marks.prepared, end.align_up(ALIGN).0),
            (&state.marks.identity, self.control.identity),
            (&state.marks.epoch, epoch.unwrap_or_default().into()),
            (&state.chains_end, self.control.chains_end),
            (&state.start, self.control.start),
            (&state.epoch_start, end.0),
            (&state.segment_size, segments.size),
        ] {
            field.store(value, Relaxed);
        }
        let wal = Wal::attach(region, place, segments.directory.clone(), self.method);
        let last_block = end.align_down(ALIGN);
        wal.ring.write(last_block, &tail[(last_block - from) as usize..(end - from) as usize]);
        segments.directory.write_control(&wal.control(wal.start(), false))?;
        Ok(wal)
    }
}
