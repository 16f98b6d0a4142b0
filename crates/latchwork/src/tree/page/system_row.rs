//! The rows that the tree keeps for itself. Their keys begin with a byte of ones, and no user's does.
//!
//! ```text
//! status row       FF 'C' the commit's id u64      state u8, position u64, the cover
//!   cover          for each range: start length u8, start, end length u8, end
//! range tombstone  FF 'R' a number u64, 0          the first key of the range
//!                  FF 'R' that number u64, 1       the first key past it
//! consumer         FF 'H' its name                 see `store/history/consumers.rs`
//! ```
//!
//! Rules:
//! 1. They are only read as they are now. So each has one version, which a write replaces.
//! 2. Being rows, they are logged, checkpointed and recovered as any other is.
//!
//! It touches no page.

use std::ops::Range;

use super::cell::{CommitId, MAX_INLINE, MAX_KEY, common_prefix};
use crate::log::Lsn;

/// No key of a user is at or past this.
pub const FIRST_KEY: &[u8] = &[u8::MAX];
pub const STATUS_ROWS: Range<&[u8]> = b"\xffC"..b"\xffD";
pub const CONSUMER_ROWS: Range<&[u8]> = b"\xffH"..b"\xffI";
pub const RANGE_TOMBSTONE_ROWS: Range<&[u8]> = b"\xffR"..b"\xffS";

/// The keys from a start up to an end.
pub type KeyBounds = Range<Vec<u8>>;

#[inline]
pub fn is_system_key(key: &[u8]) -> bool {
    key.first() == FIRST_KEY.first()
}

pub fn status_key(id: CommitId) -> Vec<u8> {
    [STATUS_ROWS.start, &id.stamp().0.to_be_bytes()].concat()
}

pub fn id_in_status_key(key: &[u8]) -> Option<CommitId> {
    CommitId::of(Lsn(u64::from_be_bytes(key.strip_prefix(STATUS_ROWS.start)?.try_into().ok()?)))
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum RowState {
    /// It has aborted, unless its owner is still at work.
    Pending,
    /// It has committed, and this row's stamp is its position.
    CommittedHere,
    /// It has committed, at an earlier position.
    CommittedAt(Lsn),
}

/// What became of a large commit, and where its versions may lie.
#[derive(PartialEq, Eq, Debug)]
pub struct StatusRow {
    pub state: RowState,
    /// In ascending order.
    pub cover: Vec<KeyBounds>,
}

const PENDING: u8 = 0;
const COMMITTED_HERE: u8 = 1;
const COMMITTED_AT: u8 = 2;

const MOST_RANGES: usize = 16;
/// A cover's bounds are cut short at this length, which widens it.
const BOUND_LEN: usize = 48;
/// Neighbouring keys that share less than this are likely to have much between them.
const SHARED_WITHIN_RANGE: usize = 8;
const _: () = assert!(32 + MOST_RANGES * 2 * (BOUND_LEN + 2) <= MAX_INLINE);

impl StatusRow {
    /// The row of a commit that is about to write `keys`, which ascend.
    pub fn pending<'k>(keys: impl Iterator<Item = &'k [u8]>) -> Self {
        let mut runs: Vec<[&[u8]; 2]> = Vec::new();
        for key in keys {
            let is_full = runs.len() == MOST_RANGES;
            match runs.last_mut() {
                Some([_, last]) if is_full || common_prefix(last, key) >= SHARED_WITHIN_RANGE => *last = key,
                _ => runs.push([key, key]),
            }
        }
        let bounds =
            |[first, last]: [&[u8]; 2]| first[..first.len().min(BOUND_LEN)].to_vec()..short_end(last);
        Self { state: RowState::Pending, cover: runs.into_iter().map(bounds).collect() }
    }

    /// Has it cover `keys` too, which ascend.
    pub fn widen<'k>(&mut self, keys: impl Iterator<Item = &'k [u8]>) {
        let mut all = Self::pending(keys).cover;
        all.append(&mut self.cover);
        all.sort_unstable_by(|one, other| one.start.cmp(&other.start));
        for range in all {
            let is_full = self.cover.len() == MOST_RANGES;
            match self.cover.last_mut() {
                Some(last)
                    if is_full
                        || range.start <= last.end
                        || common_prefix(&last.end, &range.start) >= SHARED_WITHIN_RANGE =>
                {
                    last.end = range.end.max(std::mem::take(&mut last.end));
                }
                _ => self.cover.push(range),
            }
        }
    }

    /// Its length does not depend on its state, so a change of state needs no room.
    pub fn encode(&self) -> Vec<u8> {
        let (code, position) = match self.state {
            RowState::Pending => (PENDING, Lsn(0)),
            RowState::CommittedHere => (COMMITTED_HERE, Lsn(0)),
            RowState::CommittedAt(position) => (COMMITTED_AT, position),
        };
        let mut bytes = vec![code];
        bytes.extend(position.0.to_le_bytes());
        for bound in self.cover.iter().flat_map(|range| [&range.start, &range.end]) {
            bytes.push(bound.len() as u8);
            bytes.extend(bound);
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&code, rest) = bytes.split_first()?;
        let (position, mut rest) = rest.split_first_chunk()?;
        let state = match code {
            PENDING => RowState::Pending,
            COMMITTED_HERE => RowState::CommittedHere,
            COMMITTED_AT => RowState::CommittedAt(Lsn(u64::from_le_bytes(*position))),
            _ => return None,
        };
        let mut cover = Vec::new();
        while !rest.is_empty() {
            let mut take_bound = || {
                let len = *rest.split_off_first()?;
                rest.split_off(..usize::from(len)).map(<[u8]>::to_vec)
            };
            cover.push(take_bound()?..take_bound()?);
        }
        Some(Self { state, cover })
    }
}

/// A short key that is past `last`.
fn short_end(last: &[u8]) -> Vec<u8> {
    if last.len() <= BOUND_LEN {
        return [last, &[0]].concat();
    }
    let mut end = last[..BOUND_LEN].to_vec();
    while end.pop_if(|byte| *byte == u8::MAX).is_some() {}
    *end.last_mut().expect("no user's key begins with a byte of ones") += 1;
    end
}

/// The keys of the two rows of the range tombstone with this number.
pub fn range_tombstone_keys(number: u64) -> [Vec<u8>; 2] {
    [0, 1].map(|side| [RANGE_TOMBSTONE_ROWS.start, &number.to_be_bytes(), &[side]].concat())
}

/// The number in such a key, and whether its row holds the range's end.
pub fn parse_range_tombstone_key(key: &[u8]) -> Option<(u64, bool)> {
    match key.strip_prefix(RANGE_TOMBSTONE_ROWS.start)?.split_first_chunk()? {
        (number, [side @ (0 | 1)]) => Some((u64::from_be_bytes(*number), *side == 1)),
        _ => None,
    }
}

/// As much of a range's bound as it takes to sort the same against every key.
pub fn stored_bound(bound: &[u8]) -> &[u8] {
    &bound[..bound.len().min(MAX_KEY + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeds::for_each_seed;

    #[test]
    fn a_status_row_covers_its_keys_and_reads_back() {
        for_each_seed(300, |rng| {
            let mut random_key = || {
                let rest = std::iter::repeat_n(0, rng.usize(..70)).map(|_| [0, 1, u8::MAX][rng.usize(..3)]);
                [7].into_iter().chain(rest).collect::<Vec<u8>>()
            };
            let mut keys: Vec<_> = (0..40).map(|_| random_key()).collect();
            let (first, later) = keys.split_at_mut(rng.usize(..40));
            first.sort();
            let mut row = StatusRow::pending(first.iter().map(Vec::as_slice));
            for batch in later.chunks_mut(7) {
                batch.sort();
                row.widen(batch.iter().map(Vec::as_slice));
            }
            assert!(row.cover.len() <= MOST_RANGES);
            assert!(keys.iter().all(|key| row.cover.iter().any(|range| range.contains(key))));
            let pending_len = row.encode().len();
            row.state = RowState::CommittedAt(Lsn(rng.u64(..)));
            assert_eq!(row.encode().len(), pending_len);
            assert_eq!(StatusRow::decode(&row.encode()), Some(row));
        });
    }

    #[test]
    fn a_status_row_that_is_unknown_or_cut_short_is_refused() {
        let mut bytes = StatusRow::pending([b"key".as_slice()].into_iter()).encode();
        assert_eq!(StatusRow::decode(&bytes[..bytes.len() - 1]), None);
        bytes[0] = u8::MAX;
        assert_eq!(StatusRow::decode(&bytes), None);
    }
}
