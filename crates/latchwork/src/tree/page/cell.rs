//! The layout of a cell, which is one version of one key, and of the slot that points to it.
//!
//! ```text
//! slot:  head u32 (the key's first bytes past the prefix), the cell's offset u16, key length u16
//! cell:  stamp u64, meta u16, the key past the prefix, the value
//! meta:  bits 0 to 11 the value's length, 12 tombstone, 13 overflow, both shared, 14 durable,
//!        15 the value begins with a deadline u64
//! ```
//!
//! Rules:
//! 1. Cells sort by key, then newest first.
//! 2. A stamp with its top bit set is *provisional*: it names a large commit that has yet to give the
//!    version its position. So such versions come before all others of their key.
//! 3. A cell whose meta word is unknown is damaged. Nobody returns, replaces, removes or logs it.
//!
//! It touches no page: these are the values that `node` reads and `edit` writes.

use std::cmp::Ordering;
use std::ops::Range;

use super::overflow::OverflowRef;
use crate::log::Lsn;

pub const SLOT_SIZE: usize = 8;
pub const STAMP_AT: usize = 0;
pub const META_AT: usize = 8;
pub const CELL_HEADER: usize = 10;
/// What a cell takes besides its key and its value.
pub const CELL_OVERHEAD: usize = SLOT_SIZE + CELL_HEADER;
/// The value of an inner page's cell, which is a page's number.
pub const LINK_SIZE: usize = 4;

/// The longest key.
pub const MAX_KEY: usize = 2008;
/// The most that a key and a value take of a cell together.
pub const MAX_INLINE: usize = 2032;
/// A leaf holds too few values that are longer than this to stay dense, so a new one goes to other pages.
pub const MAX_INLINE_VALUE: usize = 1100;
const _: () = assert!(MAX_INLINE <= Meta::LEN_MASK as usize);
const _: () = assert!(MAX_KEY + Deadline::SIZE + OverflowRef::SIZE <= MAX_INLINE);

/// When a version expires, in nanoseconds since 1970. The tree only stores it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct Deadline(pub u64);

impl Deadline {
    /// That of a cell which has none.
    pub const NEVER: Self = Self(u64::MAX);
    pub const SIZE: usize = 8;

    /// What it takes of a cell.
    #[inline]
    pub fn size(self) -> usize {
        if self == Self::NEVER { 0 } else { Self::SIZE }
    }
}

/// The stamp that sorts before every version of a key.
pub const NEWEST: Lsn = Lsn(u64::MAX);

/// The snapshot that sees every stamped version. It sorts after a key's provisional ones.
pub const NOW: Lsn = Lsn(PROVISIONAL_BIT - 1);
const PROVISIONAL_BIT: u64 = 1 << 63;

/// Names a large commit, for ever: the log's end when it began, and its entry in the commit table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct CommitId(u64);

impl CommitId {
    /// How many large commits can be in flight.
    pub const ENTRIES: usize = if cfg!(models) { 4 } else { 256 };
    const ENTRY_BITS: u32 = 8;
    /// The log's end is a multiple of eight.
    const UNUSED_END_BITS: u32 = 3;
    const NUMBER_BITS: u32 = 61;

    pub fn new(log_end: Lsn, entry: usize) -> Self {
        let number = log_end.0 >> Self::UNUSED_END_BITS << Self::ENTRY_BITS | entry as u64;
        assert!(entry < Self::ENTRIES, "a commit's entry is outside the table");
        Self(PROVISIONAL_BIT | number & ((1 << Self::NUMBER_BITS) - 1))
    }

    /// `None` unless `stamp` is provisional.
    #[inline]
    pub fn of(stamp: Lsn) -> Option<Self> {
        (stamp > NOW && stamp != NEWEST).then_some(Self(stamp.0))
    }

    /// The stamp of its provisional versions.
    #[inline]
    pub fn stamp(self) -> Lsn {
        Lsn(self.0)
    }

    #[inline]
    pub fn number(self) -> u64 {
        self.0 & !PROVISIONAL_BIT
    }

    #[inline]
    pub fn entry(self) -> usize {
        self.0 as usize % Self::ENTRIES
    }
}

/// A [`VersionKey`] that owns its key.
#[derive(Clone)]
pub struct Place {
    pub key: Vec<u8>,
    pub stamp: Lsn,
}

impl Place {
    pub fn newest(key: &[u8]) -> Self {
        Self { key: key.to_vec(), stamp: NEWEST }
    }

    #[inline]
    pub fn as_ref(&self) -> VersionKey<'_> {
        VersionKey { key: &self.key, stamp: self.stamp }
    }

    pub fn set(&mut self, to: VersionKey<'_>) {
        to.key.clone_into(&mut self.key);
        self.stamp = to.stamp;
    }
}

/// A key and a stamp: a place in the tree's order. Searches and fences are made of these.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct VersionKey<'k> {
    pub key: &'k [u8],
    pub stamp: Lsn,
}

impl<'k> VersionKey<'k> {
    pub const LOWEST: VersionKey<'static> = VersionKey { key: &[], stamp: NEWEST };

    #[inline]
    pub fn newest(key: &'k [u8]) -> Self {
        Self { key, stamp: NEWEST }
    }

    pub fn order(self, other: VersionKey<'_>) -> Ordering {
        self.key.cmp(other.key).then(other.stamp.cmp(&self.stamp))
    }
}

/// A cell's flags, above the length of its value.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Meta(pub u16);

impl Meta {
    const LEN_MASK: u16 = 0xfff;
    const TOMBSTONE_BIT: u16 = 1 << 12;
    const OVERFLOW_BIT: u16 = 1 << 13;
    const DURABLE_BIT: u16 = 1 << 14;
    const DEADLINE_BIT: u16 = 1 << 15;

    /// A deletion.
    pub const TOMBSTONE: Self = Self(Self::TOMBSTONE_BIT);
    /// The cell holds an [`OverflowRef`] to the real value.
    pub const OVERFLOW: Self = Self(Self::OVERFLOW_BIT | OverflowRef::SIZE as u16);
    /// The same, of a value that shares its pages.
    pub const SHARED: Self = Self(Self::TOMBSTONE_BIT | Self::OVERFLOW.0);
    /// That of a cell in an inner page.
    pub const LINK: Self = Self(LINK_SIZE as u16);
    /// The same, if its child is marked all dead.
    pub const ALL_DEAD_LINK: Self = Self(Self::TOMBSTONE_BIT | LINK_SIZE as u16);

    /// The cell holds the value itself.
    #[inline]
    pub fn inline(len: usize) -> Self {
        debug_assert!(len <= MAX_INLINE);
        Self(len as u16)
    }

    /// The same, committed as `Durable`, so that nobody may act on it before it is on disk.
    #[inline]
    pub fn durable(self) -> Self {
        Self(self.0 | Self::DURABLE_BIT)
    }

    /// The same, with a deadline before the value.
    pub fn with_deadline(self) -> Self {
        Self((self.0 + Deadline::SIZE as u16) | Self::DEADLINE_BIT)
    }

    #[inline]
    pub fn has_deadline(self) -> bool {
        self.0 & Self::DEADLINE_BIT != 0
    }

    #[inline]
    pub fn is_link(self) -> bool {
        self.0 & !Self::TOMBSTONE_BIT == Self::LINK.0
    }

    /// Whether it is one that a leaf may hold. No other bit or mixture has a meaning.
    #[inline]
    pub fn is_known(self) -> bool {
        let form = self.0 & !Self::DURABLE_BIT;
        let is_value = |form| form <= Self::LEN_MASK || form | Self::TOMBSTONE_BIT == Self::SHARED.0;
        is_value(form)
            || form == Self::TOMBSTONE.0
            || self.has_deadline()
                && self.value_len() >= Deadline::SIZE
                && is_value((form & !Self::DEADLINE_BIT) - Deadline::SIZE as u16)
    }

    #[inline]
    pub fn value_len(self) -> usize {
        usize::from(self.0 & Self::LEN_MASK)
    }

    #[inline]
    pub fn is_tombstone(self) -> bool {
        self.0 & (Self::TOMBSTONE_BIT | Self::OVERFLOW_BIT) == Self::TOMBSTONE_BIT
    }

    #[inline]
    pub fn is_shared(self) -> bool {
        self.0 & (Self::TOMBSTONE_BIT | Self::OVERFLOW_BIT) == Self::TOMBSTONE_BIT | Self::OVERFLOW_BIT
    }

    #[inline]
    pub fn is_overflow(self) -> bool {
        self.0 & Self::OVERFLOW_BIT != 0
    }

    #[inline]
    pub fn is_durable(self) -> bool {
        self.0 & Self::DURABLE_BIT != 0
    }
}

/// An entry of a node's slot array.
#[derive(Clone, Copy)]
pub struct Slot {
    pub head: u32,
    pub offset: u16,
    pub key_len: u16,
}

impl Slot {
    const OFFSET_SHIFT: u32 = 32;
    const KEY_LEN_SHIFT: u32 = 48;

    #[inline]
    pub fn from_word(word: u64) -> Self {
        Self {
            head: word as u32,
            offset: (word >> Self::OFFSET_SHIFT) as u16,
            key_len: (word >> Self::KEY_LEN_SHIFT) as u16,
        }
    }

    #[inline]
    pub fn to_word(self) -> u64 {
        u64::from(self.head)
            | u64::from(self.offset) << Self::OFFSET_SHIFT
            | u64::from(self.key_len) << Self::KEY_LEN_SHIFT
    }
}

/// A cell's header, and where in its page the rest lies.
#[derive(Clone)]
pub struct Cell {
    pub stamp: Lsn,
    pub meta: Meta,
    /// The key past the page's prefix.
    pub key: Range<usize>,
}

impl Cell {
    #[inline]
    pub fn value(&self) -> Range<usize> {
        self.key.end..self.key.end + self.meta.value_len()
    }

    /// That past its deadline: the user's bytes, or the reference to them.
    #[inline]
    pub fn payload(&self) -> Range<usize> {
        let Range { start, end } = self.value();
        if self.meta.has_deadline() { end.min(start + Deadline::SIZE)..end } else { start..end }
    }

    /// All of it, from its stamp to its value.
    #[inline]
    pub fn in_heap(&self) -> Range<usize> {
        self.key.start - CELL_HEADER..self.value().end
    }

    /// What it takes of the page, with its slot.
    pub fn size(&self) -> usize {
        SLOT_SIZE + self.in_heap().len()
    }

    /// The position that must be durable before anyone acts on it.
    #[inline]
    pub fn sync_needed(&self) -> Lsn {
        if self.meta.is_durable() { self.stamp } else { Lsn(0) }
    }
}

/// A key's first four bytes, padded with zeros, as a number that sorts as they do.
#[inline]
pub fn head_of(suffix: &[u8]) -> u32 {
    if let Some(&bytes) = suffix.first_chunk() {
        return u32::from_be_bytes(bytes);
    }
    let byte = |index: usize| suffix.get(index).copied().unwrap_or(0);
    u32::from_be_bytes([byte(0), byte(1), byte(2), 0])
}

pub fn common_prefix(first: &[u8], second: &[u8]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}

#[cfg(test)]
mod tests;
