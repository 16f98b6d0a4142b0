//! Changing a node, and building a new one.
//!
//! Rules:
//! 1. Each function gives `None` if the page has no room or makes no sense, and never panics: redo
//!    runs these on whatever the files hold. The page may then be half changed.
//! 2. The result depends only on the page and the arguments, so that redo makes the same page again.
//!
//! It touches only the page that it is given.

use std::ops::Range;

use super::address::PageNo;
use super::cell::{
    CELL_HEADER, CommitId, MAX_KEY, META_AT, Meta, NEWEST, SLOT_SIZE, STAMP_AT, Slot, VersionKey,
    common_prefix, head_of,
};
use super::kind::{KIND_AT, PageKind};
use super::node::{LEAF, Marks, NO_UPPER, StableNode, at};
use crate::disk::format::write;
use crate::log::Lsn;
use crate::pool::{PAGE_SIZE, Page};

/// All of a cell but its key.
#[derive(Clone, Copy)]
pub struct CellBody<'v> {
    pub stamp: Lsn,
    pub meta: Meta,
    pub value: &'v [u8],
}

impl CellBody<'_> {
    /// Fills `cell`, which has just the room for it and its key, around that key.
    #[inline]
    fn write_to(self, cell: &mut [u8]) {
        write(cell, STAMP_AT, self.stamp.0);
        write(cell, META_AT, self.meta.0);
        let value_at = cell.len() - self.value.len();
        cell[value_at..].copy_from_slice(self.value);
    }
}

/// A key in two pieces, as it is when it comes from a page with another prefix.
#[derive(Clone, Copy)]
struct KeyPieces<'k> {
    front: &'k [u8],
    back: &'k [u8],
}

impl<'k> KeyPieces<'k> {
    #[inline]
    fn whole(key: &'k [u8]) -> Self {
        Self { front: &[], back: key }
    }

    #[inline]
    fn len(self) -> usize {
        self.front.len() + self.back.len()
    }

    /// Without its first `count` bytes. `None` if it is shorter.
    fn skip(self, count: usize) -> Option<Self> {
        match self.front.get(count..) {
            Some(front) => Some(Self { front, back: self.back }),
            None => Some(Self::whole(self.back.get(count - self.front.len()..)?)),
        }
    }

    #[inline]
    fn copy_to(self, out: &mut [u8]) {
        let (front, back) = out.split_at_mut(self.front.len());
        if !self.front.is_empty() {
            front.copy_from_slice(self.front);
        }
        back.copy_from_slice(self.back);
    }
}

#[inline]
fn set_field(page: &mut Page, field: usize, value: usize) {
    write(page, field, value as u16);
}

#[inline]
fn change_marks(page: &mut Page, change: impl FnOnce(&mut Marks)) {
    let node = StableNode::new(page);
    let (mut marks, streak) = (node.marks(), node.streak());
    change(&mut marks);
    write(page, at::MARKS, marks.to_word(streak));
}

#[inline]
fn is_known_at_some_level(meta: Meta) -> bool {
    meta.is_known() || meta == Meta::ALL_DEAD_LINK
}

/// Adds a cell in the unbroken free space.
#[inline]
fn place(page: &mut Page, index: usize, suffix: KeyPieces<'_>, body: CellBody<'_>) -> Option<()> {
    let node = StableNode::new(page);
    let (count, used) = (node.count(), node.used());
    let (slots_end, heap_start) = (node.slots_end(), node.heap_start());
    let size = CELL_HEADER + suffix.len() + body.value.len();
    let offset = heap_start.checked_sub(size)?;
    if index > count || offset < slots_end + SLOT_SIZE || !is_known_at_some_level(body.meta) {
        return None;
    }
    let cell = page.get_mut(offset..heap_start)?;
    body.write_to(cell);
    let key = &mut cell[CELL_HEADER..][..suffix.len()];
    suffix.copy_to(key);
    let slot = Slot { head: head_of(key), offset: offset as u16, key_len: suffix.len() as u16 };
    if index < count {
        page.copy_within(at::slot(index)..slots_end, at::slot(index + 1));
    }
    write(page, at::slot(index), slot.to_word());
    set_field(page, at::COUNT, count + 1);
    set_field(page, at::HEAP, offset);
    set_field(page, at::USED, used + size);
    if CommitId::of(body.stamp).is_some() {
        change_marks(page, |marks| marks.number += 1);
    }
    Some(())
}

/// Adds a cell at `index`. `suffix` is its key past the page's prefix.
pub fn insert(page: &mut Page, index: usize, suffix: &[u8], body: CellBody<'_>) -> Option<()> {
    if place(page, index, KeyPieces::whole(suffix), body).is_none() {
        compact(page)?;
        place(page, index, KeyPieces::whole(suffix), body)?;
    }
    let node = StableNode::new(page);
    let follows_last = index == node.last_insert() + 1;
    page[at::STREAK] = if follows_last { node.streak().saturating_add(1) } else { 0 };
    set_field(page, at::LAST_INSERT, index);
    Some(())
}

/// Puts another version of the same key in place of the one at `index`.
pub fn replace(page: &mut Page, index: usize, body: CellBody<'_>) -> Option<()> {
    let node = StableNode::new(page);
    let old = node.cell(index);
    // A damaged slot may point into the header, which must not be overwritten.
    let is_cell = index < node.count() && old.in_heap().start >= node.slots_end();
    if !is_cell || !old.meta.is_known() || !body.meta.is_known() {
        return None;
    }
    let Some(shrinks_by) = old.meta.value_len().checked_sub(body.value.len()) else {
        let mut suffix = [0; MAX_KEY];
        let suffix = suffix.get_mut(..old.key.len())?;
        suffix.copy_from_slice(page.get(old.key)?);
        remove(page, [index])?;
        return insert(page, index, suffix, body);
    };
    let used = node.used().checked_sub(shrinks_by)?;
    body.write_to(page.get_mut(old.in_heap().start..old.in_heap().end - shrinks_by)?);
    if shrinks_by > 0 {
        set_field(page, at::USED, used);
    }
    Some(())
}

/// Removes the cells at `indexes`, which ascend.
pub fn remove(page: &mut Page, indexes: impl IntoIterator<Item = usize>) -> Option<()> {
    let node = StableNode::new(page);
    let (count, mut used) = (node.count(), node.used());
    // The slots before `unread` have been dealt with, and `kept` of them stay.
    let (mut unread, mut kept) = (0, 0);
    for index in indexes {
        let cell = StableNode::new(page).cell(index);
        if !(unread..count).contains(&index) || !is_known_at_some_level(cell.meta) {
            return None;
        }
        if CommitId::of(cell.stamp).is_some() {
            change_marks(page, |marks| marks.number = marks.number.saturating_sub(1));
        }
        used = used.checked_sub(cell.in_heap().len())?;
        page.copy_within(at::slot(unread)..at::slot(index), at::slot(kept));
        kept += index - unread;
        unread = index + 1;
    }
    page.copy_within(at::slot(unread)..at::slot(count), at::slot(kept));
    set_field(page, at::COUNT, kept + count - unread);
    set_field(page, at::USED, used);
    Some(())
}

/// Gives the provisional version at `index` its `stamp`, and moves it behind the others of its key.
/// Returns its new index.
pub fn stamp(page: &mut Page, index: usize, stamp: Lsn) -> Option<usize> {
    let leaf = StableNode::new(page);
    let cell_at = leaf.cell(index).in_heap().start;
    let is_provisional =
        |index: usize| index < leaf.count() && CommitId::of(leaf.cell(index).stamp).is_some();
    if !is_provisional(index) || !leaf.is_in_heap(index) {
        return None;
    }
    let rivals =
        (index + 1..).take_while(|&next| is_provisional(next) && leaf.have_same_key(index, next)).count();
    write(page, cell_at + STAMP_AT, stamp.0);
    if rivals > 0 {
        page[at::slot(index)..at::slot(index + 1 + rivals)].rotate_left(SLOT_SIZE);
    }
    change_marks(page, |marks| marks.number = marks.number.saturating_sub(1));
    Some(index + rivals)
}

pub fn set_all_dead(page: &mut Page, is_all_dead: bool) {
    change_marks(page, |marks| marks.is_all_dead = is_all_dead);
}

/// Marks an inner page's link as all dead from a snapshot on, or with `None` clears its mark.
pub fn mark_link(page: &mut Page, index: usize, since: Option<Lsn>) -> Option<()> {
    let inner = StableNode::new(page);
    let cell_at = inner.cell(index).in_heap().start;
    if !inner.is_in_heap(index) {
        return None;
    }
    inner.child(index)?;
    write(page, cell_at + META_AT, since.map_or(Meta::LINK, |_| Meta::ALL_DEAD_LINK).0);
    raise_all_dead_since(page, since.unwrap_or_default());
    Some(())
}

fn raise_all_dead_since(inner: &mut Page, since: Lsn) {
    change_marks(inner, |marks| marks.number = marks.number.max(since.0.div_ceil(Marks::STAMP_UNIT)));
}

/// Closes the gaps in the heap.
fn compact(page: &mut Page) -> Option<()> {
    let old = *page;
    let old = StableNode::new(&old);
    let mut heap_start = old.heap_end();
    for index in 0..old.count() {
        let bytes = old.bytes(old.cell(index).in_heap());
        heap_start = heap_start.checked_sub(bytes.len())?;
        if heap_start < old.slots_end() {
            return None;
        }
        page[heap_start..][..bytes.len()].copy_from_slice(bytes);
        write(page, at::slot(index), Slot { offset: heap_start as u16, ..old.slot(index) }.to_word());
    }
    set_field(page, at::HEAP, heap_start);
    Some(())
}

/// Keeps the first `keep` cells, below a new upper fence.
pub fn truncate(page: &mut Page, keep: usize, upper: VersionKey<'_>) -> Option<()> {
    let old = *page;
    let old = StableNode::new(&old);
    if keep > old.count() || old.lower().key.len() > MAX_KEY || upper.key.len() > MAX_KEY {
        return None;
    }
    let mut builder = NodeBuilder::new(page, old.level()?, old.lower(), Some(upper));
    builder.continue_streak(old, 0);
    builder.copy(old, 0..keep)
}

/// Keeps all but the first `dropped` cells of a leaf, above a new lower fence.
pub fn truncate_front(page: &mut Page, dropped: usize, lower: VersionKey<'_>) -> Option<()> {
    let old = *page;
    let old = StableNode::new(&old);
    if dropped > old.count() || !old.has_possible_fences() || lower.key.len() > MAX_KEY {
        return None;
    }
    NodeBuilder::new(page, LEAF, lower, old.upper()).copy(old, dropped..old.count())
}

/// Has a leaf take in the keys and the cells of one that borders on it.
pub fn absorb(page: &mut Page, other: StableNode<'_>) -> Option<()> {
    let old = *page;
    let old = StableNode::new(&old);
    let (left, right) = if old.upper() == Some(other.lower()) { (old, other) } else { (other, old) };
    let are_sound = [left, right].iter().all(|leaf| leaf.is_leaf() && leaf.has_possible_fences());
    if !are_sound || left.upper() != Some(right.lower()) {
        return None;
    }
    let mut builder = NodeBuilder::new(page, LEAF, left.lower(), right.upper());
    builder.copy(left, 0..left.count())?;
    builder.copy(right, 0..right.count())
}

/// Fills a new node in order.
pub struct NodeBuilder<'p> {
    page: &'p mut Page,
    prefix_len: usize,
}

impl<'p> NodeBuilder<'p> {
    /// A caller that took the fences from a page or a record has checked their lengths.
    pub fn new(page: &'p mut Page, level: u8, lower: VersionKey<'_>, upper: Option<VersionKey<'_>>) -> Self {
        let upper_key = upper.map(|upper| upper.key).unwrap_or_default();
        assert!(lower.key.len() <= MAX_KEY && upper_key.len() <= MAX_KEY, "a fence is longer than any key");
        let prefix_len = common_prefix(lower.key, upper_key);
        let lower_at = PAGE_SIZE - lower.key.len();
        let upper_at = lower_at - upper_key.len();
        page[..at::SLOTS].fill(0);
        page[KIND_AT] = PageKind::Node as u8;
        page[at::LEVEL] = level;
        page[upper_at..lower_at].copy_from_slice(upper_key);
        page[lower_at..].copy_from_slice(lower.key);
        set_field(page, at::HEAP, upper_at);
        set_field(page, at::PREFIX, prefix_len);
        set_field(page, at::LOWER_LEN, lower.key.len());
        set_field(page, at::UPPER_LEN, if upper.is_some() { upper_key.len() } else { NO_UPPER });
        write(page, at::LOWER_STAMP, lower.stamp.0);
        write(page, at::UPPER_STAMP, upper.map_or(0, |upper| upper.stamp.0));
        Self { page, prefix_len }
    }

    /// Remembers how `from` was being filled. Its cell `first` is our first.
    pub fn continue_streak(&mut self, from: StableNode<'_>, first: usize) {
        self.page[at::STREAK] = from.streak();
        set_field(self.page, at::LAST_INSERT, from.last_insert().saturating_sub(first));
    }

    /// Adds a cell after all the others. `key` is its whole key.
    fn push(&mut self, key: KeyPieces<'_>, body: CellBody<'_>) -> Option<()> {
        let node = StableNode::new(self.page);
        let count = node.count();
        if count == 0 && !node.is_leaf() {
            // The lower fence stands for the key of an inner page's first cell.
            return place(self.page, 0, KeyPieces::whole(&[]), CellBody { stamp: NEWEST, ..body });
        }
        place(self.page, count, key.skip(self.prefix_len)?, body)
    }

    pub fn push_child(&mut self, lower: VersionKey<'_>, child: PageNo) -> Option<()> {
        let body = CellBody { stamp: lower.stamp, meta: Meta::LINK, value: &child.0.to_le_bytes() };
        self.push(KeyPieces::whole(lower.key), body)
    }

    /// Adds some cells of a node of the same level.
    pub fn copy(&mut self, from: StableNode<'_>, indexes: Range<usize>) -> Option<()> {
        let prefix = from.prefix();
        if !from.is_leaf() {
            raise_all_dead_since(self.page, from.all_dead_since());
        }
        for index in indexes {
            let cell = from.cell(index);
            let body = CellBody { stamp: cell.stamp, meta: cell.meta, value: from.bytes(cell.value()) };
            if index == 0 && !from.is_leaf() {
                from.child(0)?;
                self.push(
                    KeyPieces::whole(from.lower().key),
                    CellBody { stamp: from.lower().stamp, ..body },
                )?;
                continue;
            }
            self.push(KeyPieces { front: prefix, back: from.bytes(cell.key) }, body)?;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests;
