//! The layout of a record, and finding records and holes in a stretch of log.
//!
//! ```text
//! 0   size      u32   the payload's length in the low 29 bits, the `Kind` above them
//! 4   epoch     u32   drawn at each recovery, so that records that were cut never return
//! 8   lag       u32   how far before this record the log was known to be synced
//! 12  checksum  u32   of the payload, these fields, the position and the log's identity
//! 16  payload         then unchecked bytes up to a multiple of 8
//! ```
//!
//! Records lie end to end. Padding's checksum leaves its payload out, so any bytes can become it.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Lsn;
use crate::disk::format::{checksum, checksum_at};

pub const HEADER: usize = size_of::<Header>();
pub const ALIGNMENT: usize = 8;
const LEN_BITS: u32 = 29;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Kind {
    Whole = 1,
    Padding = 2,
    /// A part of a chain, and its last part. See `chain.rs`.
    Fragment = 3,
    LastFragment = 4,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    size: u32,
    pub epoch: u32,
    lag: u32,
    checksum: u32,
}

/// What ties a record to one log, between two recoveries.
#[derive(Clone, Copy)]
pub struct Salt {
    pub identity: u64,
    pub epoch: u32,
}

/// The room that a record with `len` bytes of payload takes.
#[inline]
pub fn footprint(len: usize) -> usize {
    HEADER + len.next_multiple_of(ALIGNMENT)
}

impl Header {
    #[inline]
    pub fn new(salt: Salt, at: Lsn, kind: Kind, len: usize, payload_sum: u32, synced: Lsn) -> Self {
        let size = len as u32 | (kind as u32) << LEN_BITS;
        let lag = u32::try_from(at.0.saturating_sub(synced.0)).unwrap_or(u32::MAX);
        let mut header = Self { size, epoch: salt.epoch, lag, checksum: 0 };
        header.checksum = header.sum(salt.identity, at, payload_sum);
        header
    }

    /// The header that makes padding of `hole`, and proves nothing about what was synced.
    pub fn padding(salt: Salt, hole: &Range<Lsn>) -> Self {
        Self::new(salt, hole.start, Kind::Padding, (hole.end - hole.start) as usize - HEADER, 0, Lsn(0))
    }

    #[inline]
    fn sum(&self, identity: u64, at: Lsn, payload_sum: u32) -> u32 {
        let fields = u64::from(self.size) << 32 | u64::from(self.lag);
        checksum_at(payload_sum, [identity ^ u64::from(self.epoch), at.0, fields])
    }

    #[inline]
    pub fn kind(&self) -> Option<Kind> {
        let kinds = [Kind::Whole, Kind::Padding, Kind::Fragment, Kind::LastFragment];
        kinds.get(((self.size >> LEN_BITS) as usize).wrapping_sub(1)).copied()
    }

    #[inline]
    pub fn len(&self) -> usize {
        (self.size & ((1 << LEN_BITS) - 1)) as usize
    }

    #[inline]
    pub fn footprint(&self) -> usize {
        footprint(self.len())
    }

    /// A position up to which the log was synced when the record at `at` was appended.
    pub fn synced(&self, at: Lsn) -> Lsn {
        Lsn(if self.lag == u32::MAX { 0 } else { at.0.saturating_sub(self.lag.into()) })
    }

    /// The header of the intact record that `bytes`, from position `at`, begin with.
    #[inline]
    pub fn parse(bytes: &[u8], identity: u64, at: Lsn) -> Option<Self> {
        let (header, rest) = Self::read_from_prefix(bytes).ok()?;
        let payload = &rest.get(..header.footprint() - HEADER)?[..header.len()];
        let payload_sum = if header.kind()? == Kind::Padding { 0 } else { checksum(payload) };
        (header.sum(identity, at, payload_sum) == header.checksum).then_some(header)
    }
}

/// The stretches of `bytes`, which begin at `start`, that are no intact record.
///
/// An appender may die before it has written anything at all, so a hole ends where the next record
/// is found. One that a header could not span is given in pieces.
pub fn holes(bytes: &[u8], start: Lsn, salt: Salt) -> Vec<Range<Lsn>> {
    const LONGEST: usize = 1 << (LEN_BITS - 1);
    let record_at = |offset: usize| {
        let (header, _) = Header::read_from_prefix(&bytes[offset..]).ok()?;
        (header.epoch == salt.epoch)
            .then(|| Header::parse(&bytes[offset..], salt.identity, start + offset))?
    };
    let (mut holes, mut offset) = (Vec::new(), 0);
    while offset + HEADER <= bytes.len() {
        if let Some(header) = record_at(offset) {
            offset += header.footprint();
            continue;
        }
        let mut later = (offset + HEADER..bytes.len()).step_by(ALIGNMENT);
        let end = later.find(|&later| record_at(later).is_some()).unwrap_or(bytes.len());
        while offset < end {
            let piece = if end - offset > LONGEST + HEADER { LONGEST } else { end - offset };
            holes.push(start + offset..start + offset + piece);
            offset += piece;
        }
    }
    holes
}
