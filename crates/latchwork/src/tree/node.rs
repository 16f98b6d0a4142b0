//! The layout of a tree page, and reading one.
//!
//! ```text
//! 0   kind u8, level u8 (0 in a leaf), count u16
//! 4   heap u16          where the cells begin
//! 6   used u16          the bytes of the cells that slots point to
//! 8   prefix u16        the length of what both fences, and so all keys, begin with
//! 10  lower u16, upper u16      the lengths of the fences' keys; all ones for no upper fence
//! 14  last u16, run u8  the last insertion, and how many in a row followed each other
//! 24  lower u64, upper u64      the fences' stamps
//! 40  slots, in order:  head u32 (the key's first bytes past the prefix), offset u16, length u16
//!     free space
//!     cells:            stamp u64, meta u16, the key past the prefix, the value
//!     the upper fence's key, then the lower's, at the very end
//! ```
//!
//! A cell is one version of one key. Cells sort by key, then newest first. A page holds those from
//! its lower fence up to its upper, and a fence may fall between two versions of a key, so one
//! key's versions can span leaves. In an inner page, a cell is a child's lower fence and its value
//! is the child's number; the first cell has no key.
//!
//! Every read here is safe on a page that is changing, or is no tree page at all.

use std::cmp::Ordering;
use std::ops::{Deref, Range};

use super::kind;
use super::space::{Extent, PageNo};
use crate::log::Lsn;
use crate::pool::{PAGE_SIZE, Page, PageView};

pub const COUNT: usize = 2;
pub const HEAP: usize = 4;
pub const USED: usize = 6;
pub const PREFIX: usize = 8;
pub const LOWER_LEN: usize = 10;
pub const UPPER_LEN: usize = 12;
pub const LAST_INSERT: usize = 14;
pub const RUN: usize = 16;
pub const LOWER_STAMP: usize = 24;
pub const UPPER_STAMP: usize = 32;
pub const SLOTS: usize = 40;
pub const NO_UPPER: u16 = u16::MAX;

pub const SLOT: usize = 8;
pub const CELL_HEADER: usize = 10;
/// What a cell takes besides its key and its value.
pub const OVERHEAD: usize = SLOT + CELL_HEADER;
/// The room for fences and cells.
pub const CAPACITY: usize = PAGE_SIZE - SLOTS;

/// The longest key, with its table's prefix.
pub const MAX_KEY: usize = 2008;
/// A key and a value that are longer together go to overflow pages.
pub const MAX_INLINE: usize = 2032;
// Whatever its fences, a page holds two of the largest cells, and an inner page's keyless one.
const _: () = assert!(2 * MAX_KEY + 2 * (OVERHEAD + MAX_INLINE) <= CAPACITY);
const _: () = assert!(2 * MAX_KEY + 2 * MAX_KEY + 3 * (OVERHEAD + 4) <= CAPACITY);

/// The stamp that sorts before every version of a key.
pub const NEWEST: Lsn = Lsn(u64::MAX);

/// A place in the tree's order.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Target<'k> {
    pub key: &'k [u8],
    pub stamp: Lsn,
}

impl<'k> Target<'k> {
    pub const LOWEST: Target<'static> = Target { key: &[], stamp: NEWEST };

    #[inline]
    pub fn newest(key: &'k [u8]) -> Self {
        Self { key, stamp: NEWEST }
    }

    pub fn order(self, other: Target<'_>) -> Ordering {
        self.key.cmp(other.key).then(other.stamp.cmp(&self.stamp))
    }
}

/// A cell's flags, above the length of its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Meta(pub u16);

impl Meta {
    pub const TOMBSTONE: u16 = 1 << 12;
    /// The value is the first page (u32) and the length (u32) of the real one.
    pub const OVERFLOW: u16 = 1 << 13;
    /// It was committed as `Durable`, so nobody may act on it before it is on disk.
    pub const DURABLE: u16 = 1 << 14;

    #[inline]
    pub fn len(self) -> usize {
        usize::from(self.0 & 0xfff)
    }

    #[inline]
    pub fn has(self, flag: u16) -> bool {
        self.0 & flag != 0
    }
}

#[derive(Clone)]
pub struct Cell {
    pub stamp: Lsn,
    pub meta: Meta,
    pub key: Range<usize>,
}

impl Cell {
    #[inline]
    pub fn value(&self) -> Range<usize> {
        self.key.end..self.key.end + self.meta.len()
    }

    /// What it takes of the page, with its slot.
    pub fn size(&self) -> usize {
        OVERHEAD + self.key.len() + self.meta.len()
    }
}

#[inline]
pub fn head_of(suffix: &[u8]) -> u32 {
    match suffix.first_chunk() {
        Some(&bytes) => u32::from_be_bytes(bytes),
        None => suffix.iter().zip([24, 16, 8]).map(|(&byte, shift)| u32::from(byte) << shift).sum(),
    }
}

pub fn common_prefix(first: &[u8], second: &[u8]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}

/// A tree page that may be changing.
#[derive(Clone, Copy)]
pub struct Node<'a>(pub PageView<'a>);

impl Node<'_> {
    #[inline]
    pub fn field(self, offset: usize) -> usize {
        self.0.u16_at(offset).into()
    }

    /// `None` if it is not a tree page.
    #[inline]
    pub fn level(self) -> Option<u8> {
        (self.0.u8_at(0) == kind::NODE).then(|| self.0.u8_at(1))
    }

    #[inline]
    pub fn count(self) -> usize {
        self.field(COUNT).min(CAPACITY / OVERHEAD)
    }

    #[inline]
    pub fn prefix_len(self) -> usize {
        self.field(PREFIX)
    }

    #[inline]
    fn lower_key(self) -> Range<usize> {
        PAGE_SIZE.saturating_sub(self.field(LOWER_LEN))..PAGE_SIZE
    }

    #[inline]
    fn upper_key(self) -> Option<Range<usize>> {
        let (len, end) = (self.field(UPPER_LEN), self.lower_key().start);
        (len != NO_UPPER.into()).then(|| end.saturating_sub(len)..end)
    }

    /// Where the cells end and the fences begin.
    #[inline]
    pub fn heap_end(self) -> usize {
        self.upper_key().unwrap_or_else(|| self.lower_key()).start
    }

    /// The room for more cells, once the heap is packed.
    #[inline]
    pub fn free(self) -> usize {
        self.heap_end().saturating_sub(SLOTS + self.count() * SLOT + self.field(USED))
    }

    #[inline]
    fn slot(self, index: usize) -> u64 {
        self.0.u64_at(SLOTS + index * SLOT)
    }

    #[inline]
    pub fn head(self, index: usize) -> u32 {
        self.0.u32_at(SLOTS + index * SLOT)
    }

    #[inline]
    pub fn cell(self, index: usize) -> Cell {
        let slot = self.slot(index);
        let (offset, len) = (usize::from((slot >> 32) as u16), (slot >> 48) as usize);
        let key = offset + CELL_HEADER..offset + CELL_HEADER + len;
        Cell { stamp: Lsn(self.0.u64_at(offset)), meta: Meta(self.0.u16_at(offset + 8)), key }
    }

    #[inline]
    pub fn child(self, index: usize) -> PageNo {
        PageNo(self.0.u32_at(self.cell(index).key.end))
    }

    /// Where an overflow cell's value is, and its length.
    pub fn overflow(self, cell: &Cell) -> (Extent, usize) {
        let len = self.0.u32_at(cell.key.end + 4) as usize;
        (Extent::for_value(PageNo(self.0.u32_at(cell.key.end)), len), len)
    }

    /// The part of a key, which this page covers, that its cells store.
    #[inline]
    pub fn suffix_of(self, key: &[u8]) -> &[u8] {
        key.get(self.prefix_len()..).unwrap_or_default()
    }

    /// The index of the first cell at or after `target`, which this page covers.
    #[inline]
    pub fn seek(self, target: Target<'_>) -> usize {
        self.partition(target, Ordering::is_lt)
    }

    /// The index of the first cell after `target`, which this page covers.
    #[inline]
    pub fn seek_past(self, target: Target<'_>) -> usize {
        self.partition(target, Ordering::is_le)
    }

    #[inline(always)]
    fn partition(self, target: Target<'_>, is_before: fn(Ordering) -> bool) -> usize {
        let (suffix, count) = (self.suffix_of(target.key), self.count());
        let head = head_of(suffix);
        // The heads settle most of it without a branch, or a look outside the slots.
        let first_where_not = |mut low: usize, is_low: &dyn Fn(u32) -> bool| {
            let mut len = count - low;
            while len > 1 {
                let half = len / 2;
                low = std::hint::select_unpredictable(is_low(self.head(low + half - 1)), low + half, low);
                len -= half;
            }
            low + usize::from(len == 1 && is_low(self.head(low)))
        };
        let mut low = first_where_not(0, &|other| other < head);
        if low >= count || self.head(low) != head {
            return low;
        }
        let tied = low + 1 < count && self.head(low + 1) == head;
        let mut high = if tied { first_where_not(low + 1, &|other| other <= head) } else { low + 1 };
        while low < high {
            let middle = low + (high - low) / 2;
            let cell = self.cell(middle);
            let order = self.0.compare(cell.key, suffix).then(target.stamp.cmp(&cell.stamp));
            if is_before(order) { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// The cell at `index`, if there is one and it is a version of `key`.
    #[inline]
    pub fn version_of(self, key: &[u8], index: usize) -> Option<Cell> {
        let suffix = self.suffix_of(key);
        let cell = (index < self.count() && self.head(index) == head_of(suffix)).then(|| self.cell(index))?;
        self.0.compare(cell.key.clone(), suffix).is_eq().then_some(cell)
    }

    #[inline]
    fn fence_order(self, key: Range<usize>, stamp_at: usize, target: Target<'_>) -> Ordering {
        self.0.compare(key, target.key).then(target.stamp.0.cmp(&self.0.u64_at(stamp_at)))
    }

    /// Whether `target` is before the upper fence.
    #[inline]
    pub fn ends_after(self, target: Target<'_>) -> bool {
        self.upper_key().is_none_or(|key| self.fence_order(key, UPPER_STAMP, target).is_gt())
    }

    /// Whether this is a page of that level whose fences hold `target`.
    pub fn covers(self, level: u8, target: Target<'_>) -> bool {
        self.level() == Some(level)
            && self.fence_order(self.lower_key(), LOWER_STAMP, target).is_le()
            && self.ends_after(target)
    }

    /// Copies the upper fence's key to `key`, and returns its stamp.
    pub fn copy_upper(self, key: &mut Vec<u8>) -> Option<Lsn> {
        key.clear();
        self.0.append_to(self.upper_key()?, key);
        Some(Lsn(self.0.u64_at(UPPER_STAMP)))
    }
}

/// A tree page that holds still: a latched one, or a private copy.
#[derive(Clone, Copy)]
pub struct Still<'a> {
    node: Node<'a>,
    page: &'a Page,
}

impl<'a> Deref for Still<'a> {
    type Target = Node<'a>;

    #[inline]
    fn deref(&self) -> &Node<'a> {
        &self.node
    }
}

impl<'a> Still<'a> {
    #[inline]
    pub fn new(page: &'a Page) -> Self {
        Self { node: Node(PageView::of(page)), page }
    }

    #[inline]
    pub fn bytes(self, range: Range<usize>) -> &'a [u8] {
        self.page.get(range).unwrap_or_default()
    }

    pub fn lower(self) -> Target<'a> {
        Target { key: self.bytes(self.lower_key()), stamp: Lsn(self.0.u64_at(LOWER_STAMP)) }
    }

    pub fn upper(self) -> Option<Target<'a>> {
        Some(Target { key: self.bytes(self.upper_key()?), stamp: Lsn(self.0.u64_at(UPPER_STAMP)) })
    }

    pub fn prefix(self) -> &'a [u8] {
        self.lower().key.get(..self.prefix_len()).unwrap_or_default()
    }

    /// A cell's whole key.
    pub fn key(self, cell: &Cell) -> Vec<u8> {
        [self.prefix(), self.bytes(cell.key.clone())].concat()
    }

    /// The stamp of the version that came after the one at `index`, if one did.
    #[inline]
    pub fn superseded_at(self, index: usize) -> Option<Lsn> {
        const HEAD_AND_LENGTH: u64 = 0xffff_0000_ffff_ffff;
        let suffix = || self.bytes(self.cell(index).key);
        let Some(before) = index.checked_sub(1) else {
            // A fence between two versions is one below the newer's stamp.
            let lower = self.lower();
            return (lower.stamp != NEWEST && self.suffix_of(lower.key) == suffix()).then(|| lower.stamp + 1);
        };
        if (self.slot(before) ^ self.slot(index)) & HEAD_AND_LENGTH != 0 {
            return None;
        }
        let newer = self.cell(before);
        (self.bytes(newer.key) == suffix()).then_some(newer.stamp)
    }

    /// Whether it is a leaf with something that no later write to it is likely to clear away.
    pub fn is_untidy(self) -> bool {
        let is_litter = |index| {
            let meta = self.cell(index).meta;
            meta.has(Meta::TOMBSTONE)
                || (meta.has(Meta::OVERFLOW) || index == 0) && self.superseded_at(index).is_some()
        };
        self.level() == Some(0) && (0..self.count()).any(is_litter)
    }

    /// Whether every offset and length is as the layout demands.
    pub fn is_well_formed(self) -> bool {
        let (count, heap) = (self.count(), self.field(HEAP));
        let upper_len = self.upper().map_or(0, |_| self.field(UPPER_LEN));
        let shared = self.upper().map_or(0, |upper| common_prefix(self.lower().key, upper.key));
        let is_sound = |index| {
            let cell = self.cell(index);
            cell.key.start >= heap + CELL_HEADER
                && cell.value().end <= self.heap_end()
                && self.head(index) == head_of(self.bytes(cell.key.clone()))
                && shared + cell.key.len() <= MAX_KEY
                && (!cell.meta.has(Meta::OVERFLOW) || cell.meta.len() == 8)
        };
        self.level().is_some()
            && self.field(COUNT) == count
            && self.field(LOWER_LEN).max(upper_len) <= MAX_KEY
            && self.prefix_len() == shared
            && (SLOTS + count * SLOT..=self.heap_end()).contains(&heap)
            && (0..count).all(is_sound)
            && (0..count).map(|index| self.cell(index).size() - SLOT).sum::<usize>() == self.field(USED)
    }
}
