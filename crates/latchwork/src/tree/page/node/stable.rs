//! Reading a node that cannot change, so that its bytes can be borrowed: a latched one, or a private copy.

use std::ops::{Deref, Range};

use super::{MAX_CELLS, Node, at};
use crate::log::Lsn;
use crate::pool::{Page, PageView};
use crate::tree::page::cell::{Cell, MAX_KEY, NEWEST, NOW, VersionKey, common_prefix, head_of};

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

    pub fn has_possible_fences(self) -> bool {
        self.lower().key.len() <= MAX_KEY && self.upper().is_none_or(|upper| upper.key.len() <= MAX_KEY)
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

    #[inline]
    pub fn have_same_key(self, one: usize, other: usize) -> bool {
        let (slot, other_slot) = (self.slot(one), self.slot(other));
        slot.head == other_slot.head
            && slot.key_len == other_slot.key_len
            && self.bytes(self.cell(one).key) == self.bytes(self.cell(other).key)
    }

    /// The stamp of the version that came after the one at `index`, if one did. A provisional one has not yet.
    #[inline]
    pub fn superseded_at(self, index: usize) -> Option<Lsn> {
        let Some(before) = index.checked_sub(1) else {
            // The newer version is in the leaf before, and rule 2 gives its stamp.
            let lower = self.lower();
            let is_within_key =
                lower.stamp != NEWEST && self.suffix_of(lower.key) == self.bytes(self.cell(index).key);
            return is_within_key.then(|| lower.stamp + 1);
        };
        self.have_same_key(before, index).then(|| self.cell(before).stamp).filter(|&stamp| stamp <= NOW)
    }

    /// Whether `snapshot` sees the version at `index`, of those that are stamped.
    #[inline(always)]
    pub fn is_visible(self, index: usize, snapshot: Lsn) -> bool {
        self.cell(index).stamp <= snapshot && self.superseded_at(index).is_none_or(|until| until > snapshot)
    }

    /// Whether it is a leaf with dead versions that no later write to it is likely to prune: a
    /// tombstone, a superseded overflow value, or versions of a key whose writes go to the leaf before.
    pub fn needs_vacuum(self) -> bool {
        self.is_leaf() && self.deaths_left_behind().next().is_some()
    }

    /// The stamp at which each of those died.
    pub fn deaths_left_behind(self) -> impl Iterator<Item = Lsn> {
        (0..self.count()).filter_map(move |index| match self.cell(index) {
            cell if cell.meta.is_tombstone() && cell.stamp <= NOW => {
                self.superseded_at(index).or(Some(cell.stamp))
            }
            cell if cell.meta.is_overflow() || index == 0 => self.superseded_at(index),
            _ => None,
        })
    }

    /// Whether each cell's meta word is one that a node of this level may hold.
    pub fn has_only_known_cells(self) -> bool {
        if self.is_leaf() {
            self.cells().all(|cell| cell.meta.is_known())
        } else {
            self.cells().all(|cell| cell.meta.is_link())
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
            && (!self.is_leaf()
                || self.cells().filter(|cell| cell.stamp > NOW).count() as u64 == self.marks().number)
            && self.cells().map(|cell| cell.in_heap().len()).sum::<usize>() == self.used()
    }
}
