//! Taking the unsynced tail of the log from the ring of an abandoned region.
//!
//! The region's salvage note says where the ring is, so any release can read any other's.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Lsn;
use super::record::{self, ALIGNMENT, HEADER, RecordHeader, Salt};
use super::segments::RING_SIZES;
use crate::shm::{Abandoned, Integrity};
use crate::{Error, Result};

/// The offsets in a region of three words of the log's state, and of its ring.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RingNote {
    pub epoch_at: u64,
    pub durable_at: u64,
    pub reserved_at: u64,
    pub ring_at: u64,
    pub ring_size: u64,
}

/// What an abandoned ring holds and the disk may not.
struct Unsynced {
    note: RingNote,
    epoch: u64,
    positions: Range<Lsn>,
}

impl Unsynced {
    /// `None` if there is nothing, or the region is garbage.
    fn find(region: &Abandoned) -> Result<Option<Self>> {
        let note: RingNote = zerocopy::transmute!(region.note());
        if !RING_SIZES.contains(&note.ring_size) || note.ring_at > u64::MAX / 2 {
            return Ok(None);
        }
        let word_at = |offset| -> Result<u64> {
            let mut word = 0;
            Ok(if region.read_at(word.as_mut_bytes(), offset)? { word } else { 0u64 })
        };
        let positions = Lsn(word_at(note.durable_at)?)..Lsn(word_at(note.reserved_at)?);
        let is_sane = (1..=note.ring_size).contains(&(positions.end - positions.start));
        Ok(is_sane.then_some(Self { note, epoch: word_at(note.epoch_at)?, positions }))
    }

    /// Where the positions from `start` on lie in the region: before the ring wraps, and after.
    fn offsets_from(&self, start: Lsn) -> [Range<u64>; 2] {
        let RingNote { ring_at, ring_size, .. } = self.note;
        let (offset, len) = (start.0 % ring_size, self.positions.end - start);
        let before_wrap = len.min(ring_size - offset);
        [ring_at + offset..ring_at + offset + before_wrap, ring_at..ring_at + len - before_wrap]
    }
}

/// The byte ranges of `region` that `tail_after` may need.
pub fn worth_saving(region: &Abandoned) -> Result<Vec<Range<u64>>> {
    let Some(unsynced) = Unsynced::find(region)? else { return Ok(Vec::new()) };
    let RingNote { epoch_at, durable_at, reserved_at, .. } = unsynced.note;
    let words = [epoch_at, durable_at, reserved_at].map(|at| at..at.saturating_add(size_of::<u64>() as u64));
    Ok(words.into_iter().chain(unsynced.offsets_from(unsynced.positions.start)).collect())
}

/// The records that follow `end`, where the files end, if `region` is of these files as they are.
pub fn tail_after(region: &Abandoned, end: Lsn, salt: Salt) -> Result<Option<Vec<u8>>> {
    let continues_files = |unsynced: &Unsynced| {
        unsynced.epoch == u64::from(salt.epoch)
            && unsynced.positions.contains(&end)
            && (unsynced.positions.end - end).is_multiple_of(ALIGNMENT as u64)
    };
    let Some(unsynced) = Unsynced::find(region)?.filter(continues_files) else { return Ok(None) };
    let mut bytes = vec![0; (unsynced.positions.end - end) as usize];
    let [before_wrap, after_wrap] = unsynced.offsets_from(end);
    let (first, second) = bytes.split_at_mut((before_wrap.end - before_wrap.start) as usize);
    if !region.read_at(first, before_wrap.start)? || !region.read_at(second, after_wrap.start)? {
        return Ok(None);
    }

    // Holes at the end say nothing. A ring that is garbage is all one such hole.
    let (mut holes, mut tail_end) = (record::holes(&bytes, end, salt), unsynced.positions.end);
    while let Some(hole) = holes.pop_if(|hole| hole.end == tail_end) {
        tail_end = hole.start;
    }
    match (holes.first(), region.integrity) {
        (None, _) => {}
        // Each is a dead appender's, and no later record depends on it.
        (Some(_), Integrity::Intact) => {
            for hole in &holes {
                let padding = RecordHeader::padding(salt, hole);
                bytes[(hole.start - end) as usize..][..HEADER].copy_from_slice(padding.as_bytes());
            }
        }
        // It may be a lost page, on whose records the later ones depend.
        (Some(first), Integrity::Stale) => tail_end = first.start,
        (Some(_), Integrity::Unknown) => {
            let reason = "holds unsynced commits with a gap among them, which are safe to keep only if the machine has not restarted, and the boot id is unreadable; open the database where /proc/sys/kernel/random/boot_id can be read, or remove this file to give them up";
            return Err(Error::refused(region.path(), reason));
        }
    }
    bytes.truncate((tail_end - end) as usize);
    Ok(Some(bytes))
}
