//! The layout of a node, which is a leaf or an inner page, and reading one.
//!
//! ```text
//! 0   kind u8, level u8 (0 in a leaf), count u16
//! 4   heap u16          where the cells begin
//! 6   used u16          the bytes of the cells that slots point to
//! 8   prefix u16        the length of what both fences, and so all keys, begin with
//! 10  lower u16, upper u16      the lengths of the fences' keys; all ones for no upper fence
//! 14  last u16, streak u8       the last insertion, and how many in a row followed each other
//! 24  lower u64, upper u64      the fences' stamps
//! 40  slots, in order
//!     free space
//!     cells
//!     the upper fence's key, then the lower's, at the very end
//! ```
//!
//! A node holds the cells from its lower fence up to its upper. A fence may fall between two versions
//! of a key, so one key's versions can span leaves. In an inner page, a cell is a child's lower fence
//! and its value is the child's number; the first cell has no key.
//!
//! Rules:
//! 1. Every read here is safe on a page that is changing, or is no node at all. So nothing here asserts.
//! 2. A fence between two versions of a key has a stamp one below that of the newer.
//!
//! It touches only the page that it is given.

use std::cmp::Ordering;
use std::ops::{Deref, Range};

use super::address::PageNo;
use super::cell::{
    CELL_HEADER, CELL_OVERHEAD, Cell, LINK_SIZE, MAX_INLINE, MAX_KEY, META_AT, Meta, NEWEST, SLOT_SIZE,
    STAMP_AT, Slot, VersionKey, common_prefix, head_of,
};
use super::kind::PageKind;
use super::overflow::OverflowRef;
use crate::log::Lsn;
use crate::pool::{PAGE_SIZE, Page, PageView};

/// Where the header's fields lie.
pub(super) mod at {
    pub const LEVEL: usize = 1;
    pub const COUNT: usize = 2;
    pub const HEAP: usize = 4;
    pub const USED: usize = 6;
    pub const PREFIX: usize = 8;
    pub const LOWER_LEN: usize = 10;
    pub const UPPER_LEN: usize = 12;
    pub const LAST_INSERT: usize = 14;
    pub const STREAK: usize = 16;
    pub const LOWER_STAMP: usize = 24;
    pub const UPPER_STAMP: usize = 32;
    pub const SLOTS: usize = 40;

    #[inline]
    pub fn slot(index: usize) -> usize {
        SLOTS + index * super::SLOT_SIZE
    }
}

/// In place of the upper fence's length, in the last node of a level.
pub(super) const NO_UPPER: usize = u16::MAX as usize;
/// The level of a leaf.
pub const LEAF: u8 = 0;
/// The room for fences and cells.
pub const CAPACITY: usize = PAGE_SIZE - at::SLOTS;
pub const MAX_CELLS: usize = CAPACITY / CELL_OVERHEAD;

// Whatever its fences, a page holds two of the largest cells, and an inner page's keyless one.
const _: () = assert!(2 * MAX_KEY + 2 * (CELL_OVERHEAD + MAX_INLINE) <= CAPACITY);
const _: () = assert!(2 * MAX_KEY + 2 * MAX_KEY + 3 * (CELL_OVERHEAD + LINK_SIZE) <= CAPACITY);

/// A node that may be changing as it is read.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub view: PageView<'a>,
}

impl<'a> Node<'a> {
    #[inline]
    pub fn new(view: PageView<'a>) -> Self {
        Self { view }
    }

    #[inline]
    fn field(self, offset: usize) -> usize {
        self.view.u16_at(offset).into()
    }

    /// `None` if it is not a node.
    #[inline]
    pub fn level(self) -> Option<u8> {
        PageKind::Node.is_kind_of(self.view).then(|| self.view.u8_at(at::LEVEL))
    }

    #[inline]
    pub fn is_leaf(self) -> bool {
        self.level() == Some(LEAF)
    }

    #[inline]
    pub fn count(self) -> usize {
        self.field(at::COUNT).min(MAX_CELLS)
    }

    #[inline]
    pub fn prefix_len(self) -> usize {
        self.field(at::PREFIX)
    }

    /// The bytes of the cells that slots point to.
    #[inline]
    pub fn used(self) -> usize {
        self.field(at::USED)
    }

    /// The index at which a cell was last inserted.
    #[inline]
    pub fn last_insert(self) -> usize {
        self.field(at::LAST_INSERT)
    }

    /// How many insertions in a row each came just after the one before.
    #[inline]
    pub fn streak(self) -> u8 {
        self.view.u8_at(at::STREAK)
    }

    #[inline]
    fn lower_key(self) -> Range<usize> {
        PAGE_SIZE.saturating_sub(self.field(at::LOWER_LEN))..PAGE_SIZE
    }

    #[inline]
    fn upper_key(self) -> Option<Range<usize>> {
        let (len, end) = (self.field(at::UPPER_LEN), self.lower_key().start);
        (len != NO_UPPER).then(|| end.saturating_sub(len)..end)
    }

    /// Where the slots end and the free space begins.
    #[inline]
    pub fn slots_end(self) -> usize {
        at::slot(self.count())
    }

    /// Where the free space ends and the cells begin.
    #[inline]
    pub fn heap_start(self) -> usize {
        self.field(at::HEAP)
    }

    /// Where the cells end and the fences begin.
    #[inline]
    pub fn heap_end(self) -> usize {
        self.upper_key().unwrap_or_else(|| self.lower_key()).start
    }

    /// The room for more cells, once the heap is compacted.
    #[inline]
    pub fn free(self) -> usize {
        self.heap_end().saturating_sub(self.slots_end() + self.used())
    }

    #[inline]
    pub(super) fn slot(self, index: usize) -> Slot {
        Slot::from_word(self.view.u64_at(at::slot(index)))
    }

    #[inline]
    fn head(self, index: usize) -> u32 {
        self.view.u32_at(at::slot(index))
    }

    #[inline]
    pub fn cell(self, index: usize) -> Cell {
        let slot = self.slot(index);
        let offset = usize::from(slot.offset);
        let key_start = offset + CELL_HEADER;
        Cell {
            stamp: Lsn(self.view.u64_at(offset + STAMP_AT)),
            meta: Meta(self.view.u16_at(offset + META_AT)),
            key: key_start..key_start + usize::from(slot.key_len),
        }
    }

    /// The page that an inner page's cell links to. `None` if the cell is no link.
    #[inline]
    pub fn child(self, index: usize) -> Option<PageNo> {
        let cell = self.cell(index);
        (cell.meta == Meta::LINK).then(|| PageNo(self.view.u32_at(cell.value().start)))
    }

    /// Where the value of an overflow cell lies.
    pub fn overflow(self, cell: &Cell) -> OverflowRef {
        OverflowRef::read(self.view, cell.value().start)
    }

    /// The part of a key, which this page covers, that its cells store.
    #[inline]
    pub fn suffix_of(self, key: &[u8]) -> &[u8] {
        key.get(self.prefix_len()..).unwrap_or_default()
    }

    /// The index of the first cell at or after `target`, which this page covers.
    #[inline]
    pub fn seek(self, target: VersionKey<'_>) -> usize {
        self.partition(target, Ordering::is_lt)
    }

    /// The index of the first cell after `target`, which this page covers.
    #[inline]
    pub fn seek_past(self, target: VersionKey<'_>) -> usize {
        self.partition(target, Ordering::is_le)
    }

    #[inline(always)]
    fn partition(self, target: VersionKey<'_>, is_before: fn(Ordering) -> bool) -> usize {
        let (suffix, count) = (self.suffix_of(target.key), self.count());
        let head = head_of(suffix);
        // The heads settle most of it without a branch, or a look outside the slots.
        let mut low = self.partition_heads(0..count, |other| other < head);
        if low >= count || self.head(low) != head {
            return low;
        }
        let is_tied = low + 1 < count && self.head(low + 1) == head;
        let mut high =
            if is_tied { self.partition_heads(low + 1..count, |other| other <= head) } else { low + 1 };
        while low < high {
            let middle = low + (high - low) / 2;
            let cell = self.cell(middle);
            let order = self.view.compare(cell.key, suffix).then(target.stamp.cmp(&cell.stamp));
            if is_before(order) { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// The first of `indexes` whose head is not `is_before`, or their end.
    #[inline(always)]
    fn partition_heads(self, indexes: Range<usize>, is_before: impl Fn(u32) -> bool) -> usize {
        let (mut low, mut len) = (indexes.start, indexes.end - indexes.start);
        while len > 1 {
            let half = len / 2;
            low = std::hint::select_unpredictable(is_before(self.head(low + half - 1)), low + half, low);
            len -= half;
        }
        low + usize::from(len == 1 && is_before(self.head(low)))
    }

    /// The cell at `index`, if there is one and it is a version of `key`.
    #[inline(always)]
    pub fn version_of(self, key: &[u8], index: usize) -> Option<Cell> {
        let suffix = self.suffix_of(key);
        if index >= self.count() || self.head(index) != head_of(suffix) {
            return None;
        }
        let cell = self.cell(index);
        self.view.compare(cell.key.clone(), suffix).is_eq().then_some(cell)
    }

    /// How a fence sorts against `target`.
    #[inline]
    fn fence_order(self, key: Range<usize>, stamp_at: usize, target: VersionKey<'_>) -> Ordering {
        self.view.compare(key, target.key).then(target.stamp.0.cmp(&self.view.u64_at(stamp_at)))
    }

    /// Whether `target` is before the upper fence.
    #[inline]
    pub fn ends_after(self, target: VersionKey<'_>) -> bool {
        self.upper_key().is_none_or(|key| self.fence_order(key, at::UPPER_STAMP, target).is_gt())
    }

    /// Whether this is a node of that level whose fences hold `target`.
    pub fn covers(self, level: u8, target: VersionKey<'_>) -> bool {
        self.level() == Some(level)
            && self.fence_order(self.lower_key(), at::LOWER_STAMP, target).is_le()
            && self.ends_after(target)
    }

    /// Copies the upper fence's key to `key`, and returns its stamp.
    pub fn copy_upper(self, key: &mut Vec<u8>) -> Option<Lsn> {
        key.clear();
        self.view.append_to(self.upper_key()?, key);
        Some(Lsn(self.view.u64_at(at::UPPER_STAMP)))
    }
}

/// A node that cannot change, so that its bytes can be borrowed: a latched one, or a private copy.
#[derive(Clone, Copy)]
pub struct StableNode<'a> {
    node: Node<'a>,
    page: &'a Page,
}

impl<'a> Deref for StableNode<'a> {
    type Target = Node<'a>;

    #[inline]
    fn deref(&self) -> &Node<'a> {
        &self.node
    }
}

impl<'a> StableNode<'a> {
    #[inline]
    pub fn new(page: &'a Page) -> Self {
        Self { node: Node::new(PageView::of(page)), page }
    }

    /// Empty if `range` passes the page's end.
    #[inline]
    pub fn bytes(self, range: Range<usize>) -> &'a [u8] {
        self.page.get(range).unwrap_or_default()
    }

    pub fn lower(self) -> VersionKey<'a> {
        VersionKey { key: self.bytes(self.lower_key()), stamp: Lsn(self.view.u64_at(at::LOWER_STAMP)) }
    }

    pub fn upper(self) -> Option<VersionKey<'a>> {
        let key = self.bytes(self.upper_key()?);
        Some(VersionKey { key, stamp: Lsn(self.view.u64_at(at::UPPER_STAMP)) })
    }

    pub fn prefix(self) -> &'a [u8] {
        self.lower().key.get(..self.prefix_len()).unwrap_or_default()
    }

    /// A cell's whole key.
    pub fn key(self, cell: &Cell) -> Vec<u8> {
        [self.prefix(), self.bytes(cell.key.clone())].concat()
    }

    pub fn cells(self) -> impl Iterator<Item = Cell> {
        (0..self.count()).map(move |index| self.cell(index))
    }

    /// The stamp of the version that came after the one at `index`, if one did.
    #[inline]
    pub fn superseded_at(self, index: usize) -> Option<Lsn> {
        let suffix = || self.bytes(self.cell(index).key);
        let Some(before) = index.checked_sub(1) else {
            // The newer version is in the leaf before, and rule 2 gives its stamp.
            let lower = self.lower();
            let is_within_key = lower.stamp != NEWEST && self.suffix_of(lower.key) == suffix();
            return is_within_key.then(|| lower.stamp + 1);
        };
        let (slot, slot_before) = (self.slot(index), self.slot(before));
        if slot.head != slot_before.head || slot.key_len != slot_before.key_len {
            return None;
        }
        let newer = self.cell(before);
        (self.bytes(newer.key) == suffix()).then_some(newer.stamp)
    }

    /// Whether it is a leaf with dead versions that no later write to it is likely to prune: a
    /// tombstone, a superseded overflow value, or versions of a key whose writes go to the leaf before.
    pub fn needs_vacuum(self) -> bool {
        let is_left_behind = |index| {
            let meta = self.cell(index).meta;
            let matters_if_superseded = meta.is_overflow() || index == 0;
            meta.is_tombstone() || (matters_if_superseded && self.superseded_at(index).is_some())
        };
        self.is_leaf() && (0..self.count()).any(is_left_behind)
    }

    /// Whether each cell's meta word is one that a node of this level may hold.
    pub fn has_only_known_cells(self) -> bool {
        if self.is_leaf() {
            self.cells().all(|cell| cell.meta.is_known())
        } else {
            self.cells().all(|cell| cell.meta == Meta::LINK)
        }
    }

    /// Whether it is a node in which every offset, length and flag is as the layout demands.
    pub fn is_well_formed(self) -> bool {
        let upper_len = if self.upper().is_some() { self.field(at::UPPER_LEN) } else { 0 };
        let shared = self.upper().map_or(0, |upper| common_prefix(self.lower().key, upper.key));
        let is_header_sound = self.level().is_some()
            && self.field(at::COUNT) <= MAX_CELLS
            && self.field(at::LOWER_LEN) <= MAX_KEY
            && upper_len <= MAX_KEY
            && self.prefix_len() == shared
            && (self.slots_end()..=self.heap_end()).contains(&self.heap_start());
        let is_cell_sound = |index| {
            let cell = self.cell(index);
            cell.in_heap().start >= self.heap_start()
                && cell.in_heap().end <= self.heap_end()
                && self.head(index) == head_of(self.bytes(cell.key.clone()))
                && shared + cell.key.len() <= MAX_KEY
        };
        is_header_sound
            && (0..self.count()).all(is_cell_sound)
            && self.has_only_known_cells()
            && self.cells().map(|cell| cell.in_heap().len()).sum::<usize>() == self.used()
    }
}

#[cfg(test)]
mod tests;
