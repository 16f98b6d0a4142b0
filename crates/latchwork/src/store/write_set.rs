//! A transaction's writes, in key order.
//!
//! An iterator keeps the set as it was, so the next write copies it. It is kept in parts that copies
//! share: otherwise a loop that opens an iterator and writes would take quadratic time.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};
use std::ops::Range;
use std::sync::Arc;

use crate::tree::Direction;

/// A part with more keys than this is halved.
const PART: usize = 512;

/// What a key is set to; `None` deletes it.
pub type Written = Option<Arc<[u8]>>;

type Part = BTreeMap<Box<[u8]>, Written>;

/// Keys here have their table's prefix.
#[derive(Clone, Default)]
pub struct WriteSet {
    /// Part zero, which is all that a small transaction has.
    lowest: Part,
    /// Each with its first key.
    higher: Vec<(Arc<[u8]>, Arc<Part>)>,
}

impl WriteSet {
    fn index_of(&self, key: &[u8]) -> usize {
        self.higher.partition_point(|(first, _)| **first <= *key)
    }

    fn part(&self, index: usize) -> &Part {
        index.checked_sub(1).map_or(&self.lowest, |index| &self.higher[index].1)
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        (0..=self.higher.len()).map(|index| self.part(index))
    }

    pub fn len(&self) -> usize {
        self.parts().map(Part::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.lowest.is_empty()
    }

    pub fn get(&self, key: &[u8]) -> Option<&Written> {
        self.part(self.index_of(key)).get(key)
    }

    /// Returns the write that this replaces.
    pub fn insert(&mut self, key: &[u8], value: Written) -> Option<Written> {
        let index = self.index_of(key);
        let part = match index.checked_sub(1) {
            Some(index) => Arc::make_mut(&mut self.higher[index].1),
            None => &mut self.lowest,
        };
        let replaced = part.insert(key.into(), value);
        if part.len() > PART
            && let Some(middle) = part.keys().nth(PART / 2).map(|key| Arc::<[u8]>::from(&**key))
        {
            let upper = Arc::new(part.split_off(&*middle));
            self.higher.insert(index, (middle, upper));
        }
        replaced
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &Written)> {
        self.parts().flatten().map(|(key, value)| (&**key, value))
    }

    /// The write among `keys` that comes first in `direction`.
    pub fn first_in(&self, keys: Range<&[u8]>, direction: Direction) -> Option<(&[u8], &Written)> {
        let within = |index| self.part(index).range::<[u8], _>((Included(keys.start), Excluded(keys.end)));
        // No part is empty, so the write is in the part where the search begins, or in the next.
        let found = match direction {
            Direction::Forward => {
                (self.index_of(keys.start)..=self.higher.len()).take(2).find_map(|index| within(index).next())
            }
            Direction::Backward => {
                (0..=self.index_of(keys.end)).rev().take(2).find_map(|index| within(index).next_back())
            }
        };
        found.map(|(key, value)| (&**key, value))
    }
}
