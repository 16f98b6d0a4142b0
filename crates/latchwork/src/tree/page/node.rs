//! The layout of a node, which is a leaf or an inner page, and reading one.
//!
//! ```text
//! 0   kind u8, level u8 (0 in a leaf), count u16
//! 4   heap u16          where the cells begin
//! 6   used u16          the bytes of the cells that slots point to
//! 8   prefix u16        the length of what both fences, and so all keys, begin with
//! 10  lower u16, upper u16      the lengths of the fences' keys; all ones for no upper fence
//! 14  last u16, streak u8       the last insertion, and how many in a row followed each other
//! 17  marks, 56 bits    the lowest: all dead. The rest: in a leaf, how many versions are provisional;
//!                       in an inner page, an eighth of the stamp as of which its marked links are dead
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
//! 2. A fence between two versions of a key has a stamp one below that of the newer, which is never
//!    provisional.
//!
//! It touches only the page that it is given.

mod stable;

use std::cmp::Ordering;
use std::ops::Range;

pub use self::stable::StableNode;
use super::address::PageNo;
use super::cell::{
    CELL_HEADER, CELL_OVERHEAD, Cell, CommitId, Deadline, LINK_SIZE, MAX_INLINE, MAX_KEY, META_AT, Meta,
    SLOT_SIZE, STAMP_AT, Slot, VersionKey, head_of,
};
use super::kind::PageKind;
use super::overflow::OverflowRef;
use crate::log::Lsn;
use crate::pool::{PAGE_SIZE, PageView};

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
    /// The word whose first byte is the streak, and whose others are the marks.
    pub const MARKS: usize = STREAK;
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
pub const CACHE_LINE: usize = 64;
/// The level of a leaf.
pub const LEAF: u8 = 0;
/// The room for fences and cells.
pub const CAPACITY: usize = PAGE_SIZE - at::SLOTS;
pub const MAX_CELLS: usize = CAPACITY / CELL_OVERHEAD;

/// The most that a key's provisional versions and its newest stamped one may take, counting whole keys.
/// No fence may part them, and any page holds this much.
pub const MOST_KEPT_TOGETHER: usize = CAPACITY - 2 * MAX_KEY;

/// The marks of a node.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    pub is_all_dead: bool,
    /// Its meaning depends on the level.
    pub number: u64,
}

impl Marks {
    const ALL_DEAD_SHIFT: u32 = 8;
    const NUMBER_SHIFT: u32 = 9;
    /// An inner page's number counts in these.
    pub const STAMP_UNIT: u64 = 8;

    #[inline]
    fn from_word(word: u64) -> Self {
        Self { is_all_dead: word >> Self::ALL_DEAD_SHIFT & 1 != 0, number: word >> Self::NUMBER_SHIFT }
    }

    #[inline]
    pub fn to_word(self, streak: u8) -> u64 {
        u64::from(streak)
            | u64::from(self.is_all_dead) << Self::ALL_DEAD_SHIFT
            | self.number << Self::NUMBER_SHIFT
    }
}

// Whatever its fences, a page holds two of the largest cells, and an inner page's keyless one.
const _: () = assert!(2 * (CELL_OVERHEAD + MAX_INLINE) <= MOST_KEPT_TOGETHER);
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
    pub(super) fn marks(self) -> Marks {
        Marks::from_word(self.view.u64_at(at::MARKS))
    }

    /// Whether nothing in or below it is live, and its parent's link says so.
    #[inline]
    pub fn is_all_dead(self) -> bool {
        self.marks().is_all_dead
    }

    /// Whether some version in a leaf is provisional.
    #[inline]
    pub fn has_provisional(self) -> bool {
        self.marks().number != 0
    }

    /// From this snapshot on, nothing is live below an inner page's marked links.
    pub fn all_dead_since(self) -> Lsn {
        Lsn(self.marks().number * Marks::STAMP_UNIT)
    }

    #[inline]
    pub fn is_link_all_dead(self, index: usize) -> bool {
        self.cell(index).meta == Meta::ALL_DEAD_LINK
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

    /// Whether it is the last node of its level.
    pub fn is_last(self) -> bool {
        self.upper_key().is_none()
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

    /// Whether it has so much room that it should be merged with a neighbour.
    pub fn is_sparse(self) -> bool {
        self.free() > CAPACITY / 2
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

    /// Whether there is a cell at `index`, whose header lies past the slots and within the page.
    #[inline]
    pub fn is_in_heap(self, index: usize) -> bool {
        let offset = usize::from(self.slot(index).offset);
        index < self.count() && (self.slots_end()..=PAGE_SIZE - CELL_HEADER).contains(&offset)
    }

    /// The page that an inner page's cell links to. `None` if the cell is no link.
    #[inline]
    pub fn child(self, index: usize) -> Option<PageNo> {
        let cell = self.cell(index);
        cell.meta.is_link().then(|| PageNo(self.view.u32_at(cell.value().start)))
    }

    /// Where the value of an overflow cell lies.
    pub fn overflow(self, cell: &Cell) -> OverflowRef {
        OverflowRef::read(self.view, cell.payload().start, cell.meta)
    }

    #[inline]
    pub fn deadline(self, cell: &Cell) -> Deadline {
        if cell.meta.has_deadline() {
            Deadline(self.view.u64_at(cell.value().start))
        } else {
            Deadline::NEVER
        }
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
        // If this is the key, its value is wanted next, and would be one more wait for memory.
        let cell_at = usize::from(self.slot(low).offset);
        [1, 2].into_iter().for_each(|line| self.view.prefetch(cell_at + line * CACHE_LINE));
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

    /// Starts bringing in the lines that adding a version of `key` will touch, beyond the slots.
    #[inline]
    pub fn prefetch_for_insert(self, key: &[u8]) {
        let head = head_of(self.suffix_of(key));
        let neighbour = self.slot(self.partition_heads(0..self.count(), |other| other < head));
        self.view.prefetch(neighbour.offset.into());
        self.view.prefetch(usize::from(neighbour.offset) + CELL_HEADER + usize::from(neighbour.key_len));
        [1, 2, 3]
            .into_iter()
            .for_each(|line| self.view.prefetch(self.heap_start().saturating_sub(line * CACHE_LINE - 1)));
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

    /// The index and the commit of each provisional version of `key`, which this leaf covers.
    #[inline]
    pub fn provisional_versions_of(self, key: &[u8]) -> impl Iterator<Item = (usize, CommitId)> {
        let with_id = move |index| Some((index, CommitId::of(self.version_of(key, index)?.stamp)?));
        (self.seek(VersionKey::newest(key))..).map_while(with_id)
    }

    /// The same, of every key in a leaf.
    pub fn provisional_versions(self) -> impl Iterator<Item = (usize, CommitId)> {
        let with_id = move |index| Some((index, CommitId::of(self.cell(index).stamp)?));
        (0..self.count()).filter_map(with_id).take(self.marks().number as usize)
    }

    /// The indexes of the versions of `keys` in a leaf, which need not cover them.
    pub fn indexes_of(self, keys: Range<&[u8]>) -> Range<usize> {
        let first_from = |key| match VersionKey::newest(key) {
            target if self.fence_order(self.lower_key(), at::LOWER_STAMP, target).is_ge() => 0,
            target if self.ends_after(target) => self.seek(target),
            _ => self.count(),
        };
        first_from(keys.start)..first_from(keys.end)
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

    /// The same for the lower fence of an inner page's child.
    pub fn copy_lower_of_link(self, index: usize, key: &mut Vec<u8>) -> Lsn {
        if index == 0 {
            key.clear();
            self.view.append_to(self.lower_key(), key);
            return Lsn(self.view.u64_at(at::LOWER_STAMP));
        }
        let cell = self.cell(index);
        self.copy_key(&cell, key);
        cell.stamp
    }

    /// Copies a cell's whole key to `key`.
    pub fn copy_key(self, cell: &Cell, key: &mut Vec<u8>) {
        let prefix_at = self.lower_key().start;
        key.clear();
        self.view.append_to(prefix_at..prefix_at + self.prefix_len(), key);
        self.view.append_to(cell.key.clone(), key);
    }
}

#[cfg(test)]
mod tests;
