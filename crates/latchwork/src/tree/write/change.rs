//! The writes that a commit asks for, and the room that they take in a leaf.
//!
//! Rules:
//! 1. A commit's writes come in key order, one for each key.
//! 2. A size here is an upper bound, and is safe to ask of a page that is changing.
//!
//! It touches only the page that it is given.

use arrayvec::ArrayVec;

use crate::Result;
use crate::log::Lsn;
use crate::tree::page::cell::{CELL_OVERHEAD, Deadline, MAX_INLINE, MAX_INLINE_VALUE, MAX_KEY, VersionKey};
use crate::tree::page::node::Node;
use crate::tree::page::overflow::OverflowRef;
use crate::tree::page::system_row::is_system_key;

/// A value that fits in a leaf beside the longest key, unless it has a deadline.
pub type ShortValue = ArrayVec<u8, { MAX_INLINE - MAX_KEY }>;

/// What a key holds when a read-modify-write finds it.
#[derive(Clone, Copy)]
pub enum OldValue<'v> {
    Absent,
    Inline(&'v [u8], Deadline),
    /// It lies in overflow pages, which cannot be read under the leaf's latch.
    Overflow,
}

/// Makes a key's new value, which keeps the deadline, from its old one; or leaves it as it is. It is also given the position that must be durable
/// before anyone acts on the old one. An error fails the commit, with nothing written.
///
/// It runs under the leaf's latch, so it must not wait. It may run for an attempt that comes to
/// nothing; the last run is the one that counts.
pub type Modify<'m> = dyn Fn(OldValue<'_>, Lsn) -> Result<Option<ShortValue>> + 'm;

#[derive(Clone, Copy)]
pub enum Change<'w> {
    Put(&'w [u8]),
    PutUntil(&'w [u8], Deadline),
    Delete,
    /// Puts what `modify` returns, which with its deadline is at most `max_len` bytes.
    ReadModifyWrite {
        modify: &'w Modify<'w>,
        max_len: u8,
    },
}

impl<'w> Change<'w> {
    #[inline]
    pub fn put(value: &'w [u8], deadline: Deadline) -> Self {
        if deadline == Deadline::NEVER { Self::Put(value) } else { Self::PutUntil(value, deadline) }
    }

    /// The one that it gives its key.
    #[inline]
    pub fn deadline(self) -> Deadline {
        if let Self::PutUntil(_, deadline) = self { deadline } else { Deadline::NEVER }
    }
}

#[derive(Clone, Copy)]
pub struct Write<'w> {
    pub key: &'w [u8],
    pub change: Change<'w>,
}

impl<'w> Write<'w> {
    /// Where its version goes: before all others of its key.
    #[inline]
    pub(in crate::tree) fn target(&self) -> VersionKey<'w> {
        VersionKey::newest(self.key)
    }

    /// The value, if it needs overflow pages.
    #[inline]
    pub(in crate::tree) fn overflow_value(&self) -> Option<&'w [u8]> {
        match self.change {
            Change::Put(value) if self.key.len() + value.len() > MAX_INLINE => Some(value),
            // A system row is read, and replaced, under its leaf's latch.
            Change::Put(value) if value.len() > MAX_INLINE_VALUE && !is_system_key(self.key) => Some(value),
            Change::PutUntil(value, _)
                if value.len() > MAX_INLINE_VALUE.min(MAX_INLINE - Deadline::SIZE - self.key.len()) =>
            {
                Some(value)
            }
            _ => None,
        }
    }

    /// The most that its cell takes besides its key.
    #[inline]
    pub(in crate::tree) fn size_without_key(&self) -> usize {
        let value_len = match self.change {
            Change::Put(_) | Change::PutUntil(..) if self.overflow_value().is_some() => OverflowRef::SIZE,
            Change::Put(value) | Change::PutUntil(value, _) => value.len(),
            Change::Delete => 0,
            Change::ReadModifyWrite { max_len, .. } => max_len.into(),
        };
        CELL_OVERHEAD + self.change.deadline().size() + value_len
    }

    #[inline]
    pub(in crate::tree) fn size_in(&self, leaf: Node<'_>) -> usize {
        self.size_without_key() + leaf.suffix_of(self.key).len()
    }
}

/// Whether `writes` keep rule 1.
pub fn are_in_key_order(writes: &[Write<'_>]) -> bool {
    writes.is_sorted_by(|earlier, later| earlier.key < later.key)
}

/// Writes that belong in one leaf.
pub struct LeafBatch<'s, 'w> {
    pub writes: &'s [Write<'w>],
    /// What they take there, if none replaces a version.
    pub size: usize,
}

impl<'s, 'w> LeafBatch<'s, 'w> {
    /// Those of `writes`, from the first on, that belong in `leaf`; no more once they pass `size_limit`.
    #[inline(always)]
    pub fn take(leaf: Node<'_>, writes: &'s [Write<'w>], size_limit: usize) -> Self {
        let (mut count, mut size) = (1, writes[0].size_in(leaf));
        while let Some(write) = writes.get(count)
            && size <= size_limit
            && leaf.ends_after(write.target())
        {
            count += 1;
            size += write.size_in(leaf);
        }
        Self { writes: &writes[..count], size }
    }
}
