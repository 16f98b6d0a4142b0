//! A transaction's writes, in key order.
//!
//! An iterator keeps the set as it was, so the next write copies it. It is kept in parts that copies
//! share: otherwise a loop that opens an iterator and writes would take quadratic time.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Included};
use std::ops::Range;
use std::sync::Arc;

use crate::tree::{Change, Deadline, Direction};

/// A part with more keys than this is halved.
const SHARD_KEYS: usize = 512;

/// A key and what it is set to, in one allocation. It compares as its key does.
#[derive(Clone)]
pub struct Written {
    /// The key's first bytes, which settle most comparisons without a look at `bytes`.
    head: [u64; 2],
    bytes: Arc<[u8]>,
    pub deadline: Deadline,
    key_len: u16,
    is_delete: bool,
}

impl Written {
    fn new(key: &[u8], value: Option<&[u8]>, deadline: Deadline) -> Self {
        let mut head = [0; 16];
        let len = key.len().min(head.len());
        head[..len].copy_from_slice(&key[..len]);
        let head = u128::from_be_bytes(head);
        let tail = value.unwrap_or_default();
        let mut bytes: Arc<[u8]> = std::iter::repeat_n(0, key.len() + tail.len()).collect();
        let (first, second) = Arc::make_mut(&mut bytes).split_at_mut(key.len());
        first.copy_from_slice(key);
        second.copy_from_slice(tail);
        Self {
            head: [(head >> 64) as u64, head as u64],
            bytes,
            deadline,
            key_len: key.len() as u16,
            is_delete: value.is_none(),
        }
    }

    pub fn key(&self) -> &[u8] {
        &self.bytes[..self.key_len.into()]
    }

    /// `None` deletes the key.
    pub fn value(&self) -> Option<&[u8]> {
        (!self.is_delete).then(|| &self.bytes[self.key_len.into()..])
    }

    pub fn change(&self) -> Change<'_> {
        self.value().map_or(Change::Delete, |value| Change::put(value, self.deadline))
    }
}

impl Ord for Written {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        let head = |written: &Self| u128::from(written.head[0]) << 64 | u128::from(written.head[1]);
        head(self).cmp(&head(other)).then_with(|| self.key().cmp(other.key()))
    }
}

impl PartialOrd for Written {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Written {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Written {}

impl Borrow<[u8]> for Written {
    fn borrow(&self) -> &[u8] {
        self.key()
    }
}

type Shard = BTreeSet<Written>;

/// Keys here have their table's prefix.
#[derive(Clone, Default)]
pub struct WriteSet {
    /// Part zero, which is all that a small transaction has.
    lowest: Shard,
    /// Each with its first key.
    higher: Vec<(Written, Arc<Shard>)>,
}

impl WriteSet {
    fn index_of(&self, key: &[u8]) -> usize {
        self.higher.partition_point(|(first, _)| first.key() <= key)
    }

    fn shard(&self, index: usize) -> &Shard {
        index.checked_sub(1).map_or(&self.lowest, |index| &self.higher[index].1)
    }

    fn shards(&self) -> impl Iterator<Item = &Shard> {
        (0..=self.higher.len()).map(|index| self.shard(index))
    }

    pub fn len(&self) -> usize {
        self.shards().map(Shard::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.lowest.is_empty()
    }

    pub fn get(&self, key: &[u8]) -> Option<&Written> {
        self.shard(self.index_of(key)).get(key)
    }

    /// Returns the write that this replaces.
    pub fn insert(&mut self, key: &[u8], value: Option<&[u8]>, deadline: Deadline) -> Option<Written> {
        let written = Written::new(key, value, deadline);
        let index = self.higher.partition_point(|(first, _)| *first <= written);
        let shard = match index.checked_sub(1) {
            Some(index) => Arc::make_mut(&mut self.higher[index].1),
            None => &mut self.lowest,
        };
        let replaced = shard.replace(written);
        if shard.len() > SHARD_KEYS
            && let Some(middle) = shard
                .iter()
                .nth(SHARD_KEYS / 2)
                .map(|middle| Written::new(middle.key(), None, Deadline::NEVER))
        {
            let upper = Arc::new(shard.split_off::<Written>(&middle));
            self.higher.insert(index, (middle, upper));
        }
        replaced
    }

    pub fn iter(&self) -> impl Iterator<Item = &Written> {
        self.shards().flatten()
    }

    /// The write among `keys` that comes first in `direction`.
    pub fn first_in(&self, keys: Range<&[u8]>, direction: Direction) -> Option<&Written> {
        let within = |index| self.shard(index).range::<[u8], _>((Included(keys.start), Excluded(keys.end)));
        // No part is empty, so the write is in the part where the search begins, or in the next.
        match direction {
            Direction::Forward => {
                (self.index_of(keys.start)..=self.higher.len()).take(2).find_map(|index| within(index).next())
            }
            Direction::Backward => {
                (0..=self.index_of(keys.end)).rev().take(2).find_map(|index| within(index).next_back())
            }
        }
    }
}
