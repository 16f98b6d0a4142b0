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

pub const HEADER: usize = size_of::<RecordHeader>();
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
pub struct RecordHeader {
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

impl RecordHeader {
    #[inline]
    pub fn new(salt: Salt, at: Lsn, kind: Kind, len: usize, payload_sum: u32, synced: Lsn) -> Self {
        debug_assert!(len < 1 << LEN_BITS && at.0.is_multiple_of(ALIGNMENT as u64), "no header can say that");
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

    /// Whether it has no kind at all, as in space that was never written.
    #[inline]
    pub fn is_blank(&self) -> bool {
        self.size >> LEN_BITS == 0
    }

    /// `None` for a kind that this release does not know.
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
        let payload_sum = if header.kind() == Some(Kind::Padding) { 0 } else { checksum(payload) };
        // One of an unknown kind is intact too, so that it is reported, and not cut as a torn tail.
        (!header.is_blank() && header.sum(identity, at, payload_sum) == header.checksum).then_some(header)
    }
}

/// The stretches of `bytes`, which begin at `start`, that are no intact record.
///
/// An appender may die before it has written anything at all, so a hole ends where the next record
/// is found. One that a header could not span is given in pieces.
pub fn holes(bytes: &[u8], start: Lsn, salt: Salt) -> Vec<Range<Lsn>> {
    const LONGEST: usize = 1 << (LEN_BITS - 1);
    let record_at = |offset: usize| {
        let (header, _) = RecordHeader::read_from_prefix(&bytes[offset..]).ok()?;
        (header.epoch == salt.epoch)
            .then(|| RecordHeader::parse(&bytes[offset..], salt.identity, start + offset))?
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

#[cfg(all(test, not(models)))]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::seeds::for_each_seed;

    const SALT: Salt = Salt { identity: 0x1234_5678_9abc, epoch: 7 };
    const START: Lsn = Lsn(4096);

    fn push_record(log: &mut Vec<u8>, kind: Kind, payload: &[u8]) -> Range<Lsn> {
        let start = START + log.len();
        log.extend(RecordHeader::new(SALT, start, kind, payload.len(), checksum(payload), START).as_bytes());
        log.extend(payload);
        log.resize(log.len().next_multiple_of(ALIGNMENT), 0);
        start..START + log.len()
    }

    fn random_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
        std::iter::repeat_with(|| rng.u8(..)).take(len).collect()
    }

    #[test]
    fn a_record_is_intact_only_whole_and_in_its_own_place() {
        let mut log = Vec::new();
        push_record(&mut log, Kind::Whole, b"sixteen bytes ok");
        let header = RecordHeader::parse(&log, SALT.identity, START).unwrap();
        assert_eq!((header.kind(), header.len(), header.synced(START)), (Some(Kind::Whole), 16, START));
        assert!(RecordHeader::parse(&log, SALT.identity + 1, START).is_none());
        assert!(RecordHeader::parse(&log, SALT.identity, START + ALIGNMENT).is_none());
        assert!(RecordHeader::parse(&log[..log.len() - 1], SALT.identity, START).is_none());
        for bit in 0..8 * log.len() {
            let mut flipped = log.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(RecordHeader::parse(&flipped, SALT.identity, START).is_none(), "bit {bit}");
        }
    }

    #[test]
    fn a_record_of_an_unknown_kind_is_no_hole() {
        let mut header = RecordHeader { size: 7 << LEN_BITS, epoch: SALT.epoch, lag: 0, checksum: 0 };
        header.checksum = header.sum(SALT.identity, START, checksum(&[]));
        assert_eq!(RecordHeader::parse(header.as_bytes(), SALT.identity, START).unwrap().kind(), None);
        assert_eq!(holes(header.as_bytes(), START, SALT), []);
    }

    #[test]
    fn holes_are_exactly_what_is_no_record_and_padding_fills_them() {
        for_each_seed(200, |rng| {
            let (mut log, mut expected) = (Vec::new(), Vec::<Range<Lsn>>::new());
            for _ in 0..rng.usize(1..20) {
                let len = rng.usize(..100);
                let record = push_record(&mut log, Kind::Whole, &random_bytes(rng, len));
                if rng.u8(..3) == 0 {
                    let header = if rng.bool() { random_bytes(rng, HEADER) } else { vec![0; HEADER] };
                    log[(record.start - START) as usize..][..HEADER].copy_from_slice(&header);
                    let before = expected.pop_if(|hole| hole.end == record.start);
                    expected.push(before.map_or(record.start, |hole| hole.start)..record.end);
                }
            }
            assert_eq!(holes(&log, START, SALT), expected);
            for hole in expected {
                log[(hole.start - START) as usize..][..HEADER]
                    .copy_from_slice(RecordHeader::padding(SALT, &hole).as_bytes());
            }
            assert_eq!(holes(&log, START, SALT), []);
        });
    }
}
