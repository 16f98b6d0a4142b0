//! Changing a tree page. Each function gives `None` if the page has no room or makes no sense.

use std::ops::Range;

use super::kind;
use super::node::*;
use super::space::PageNo;
use crate::disk::format::write;
use crate::log::Lsn;
use crate::pool::{PAGE_SIZE, Page};

#[inline]
fn set(page: &mut Page, field: usize, value: usize) {
    write(page, field, value as u16);
}

/// Adds a cell whose key, past the prefix, is the two parts of `suffix`, in the unbroken free space.
#[inline]
fn place(
    page: &mut Page,
    index: usize,
    suffix: [&[u8]; 2],
    stamp: Lsn,
    meta: Meta,
    value: &[u8],
) -> Option<()> {
    let node = Still::new(page);
    let (count, used, heap) = (node.count(), node.field(USED), node.field(HEAP));
    let key_len = suffix[0].len() + suffix[1].len();
    let size = CELL_HEADER + key_len + value.len();
    let (slot_at, slots_end) = (SLOTS + index * SLOT, SLOTS + count * SLOT);
    let offset = heap.checked_sub(size).filter(|&offset| offset >= slots_end + SLOT && index <= count)?;
    let cell = page.get_mut(offset..heap)?;
    write(cell, 0, stamp.0);
    write(cell, 8, meta.0);
    let (key, rest) = cell[CELL_HEADER..].split_at_mut(key_len);
    if !suffix[0].is_empty() {
        key[..suffix[0].len()].copy_from_slice(suffix[0]);
    }
    key[suffix[0].len()..].copy_from_slice(suffix[1]);
    rest.copy_from_slice(value);
    let slot = u64::from(head_of(key)) | (offset as u64) << 32 | (key_len as u64) << 48;
    if index < count {
        page.copy_within(slot_at..slots_end, slot_at + SLOT);
    }
    write(page, slot_at, slot);
    set(page, COUNT, count + 1);
    set(page, HEAP, offset);
    set(page, USED, used + size);
    Some(())
}

pub fn insert(
    page: &mut Page,
    index: usize,
    suffix: &[u8],
    stamp: Lsn,
    meta: Meta,
    value: &[u8],
) -> Option<()> {
    if place(page, index, [&[], suffix], stamp, meta, value).is_none() {
        pack(page)?;
        place(page, index, [&[], suffix], stamp, meta, value)?;
    }
    let follows = index == Still::new(page).field(LAST_INSERT) + 1;
    page[RUN] = if follows { page[RUN].saturating_add(1) } else { 0 };
    set(page, LAST_INSERT, index);
    Some(())
}

/// Puts another version in place of the one at `index`.
pub fn replace(page: &mut Page, index: usize, stamp: Lsn, meta: Meta, value: &[u8]) -> Option<()> {
    let node = Still::new(page);
    let old = (index < node.count()).then(|| node.cell(index))?;
    let Some(shrinks_by) = old.meta.len().checked_sub(value.len()) else {
        let mut suffix = [0; MAX_KEY];
        let suffix = suffix.get_mut(..old.key.len())?;
        suffix.copy_from_slice(page.get(old.key)?);
        remove(page, [index])?;
        return insert(page, index, suffix, stamp, meta, value);
    };
    let used = node.field(USED).checked_sub(shrinks_by)?;
    let cell = page.get_mut(old.key.start - CELL_HEADER..old.key.end + value.len())?;
    write(cell, 0, stamp.0);
    write(cell, 8, meta.0);
    cell[CELL_HEADER + old.key.len()..].copy_from_slice(value);
    if shrinks_by > 0 {
        set(page, USED, used);
    }
    Some(())
}

/// Removes the cells at `indexes`, which ascend.
pub fn remove(page: &mut Page, indexes: impl IntoIterator<Item = usize>) -> Option<()> {
    let (count, mut used) = (Still::new(page).count(), Still::new(page).field(USED));
    let slot_at = |index: usize| SLOTS + index * SLOT;
    let (mut kept, mut next) = (0, 0);
    for index in indexes {
        (next..count).contains(&index).then_some(())?;
        used = used.checked_sub(Still::new(page).cell(index).size() - SLOT)?;
        page.copy_within(slot_at(next)..slot_at(index), slot_at(kept));
        (kept, next) = (kept + index - next, index + 1);
    }
    page.copy_within(slot_at(next)..slot_at(count), slot_at(kept));
    set(page, COUNT, kept + count - next);
    set(page, USED, used);
    Some(())
}

/// Closes the gaps in the heap.
fn pack(page: &mut Page) -> Option<()> {
    let old = *page;
    let old = Still::new(&old);
    let mut heap = old.heap_end();
    for index in 0..old.count() {
        let cell = old.cell(index);
        let bytes = old.bytes(cell.key.start - CELL_HEADER..cell.value().end);
        heap = heap.checked_sub(bytes.len()).filter(|&heap| heap >= SLOTS + old.count() * SLOT)?;
        page[heap..][..bytes.len()].copy_from_slice(bytes);
        set(page, SLOTS + index * SLOT + 4, heap);
    }
    set(page, HEAP, heap);
    Some(())
}

/// Keeps the first `keep` cells, below a new upper fence.
pub fn cut(page: &mut Page, keep: usize, upper: Target<'_>) -> Option<()> {
    let old = *page;
    let old = Still::new(&old);
    (keep <= old.count() && old.lower().key.len().max(upper.key.len()) <= MAX_KEY).then_some(())?;
    let mut builder = Builder::new(page, old.level()?, old.lower(), Some(upper));
    builder.continue_run(old, 0);
    builder.copy(old, 0..keep)
}

/// Fills a new page in order.
pub struct Builder<'p> {
    page: &'p mut Page,
    prefix_len: usize,
}

impl<'p> Builder<'p> {
    /// The fences' keys are at most `MAX_KEY` long.
    pub fn new(page: &'p mut Page, level: u8, lower: Target<'_>, upper: Option<Target<'_>>) -> Self {
        let upper_key = upper.map_or(&[][..], |upper| upper.key);
        let prefix_len = common_prefix(lower.key, upper_key);
        let heap = PAGE_SIZE - lower.key.len() - upper_key.len();
        page[..SLOTS].fill(0);
        page[..2].copy_from_slice(&[kind::NODE, level]);
        page[heap..][..upper_key.len()].copy_from_slice(upper_key);
        page[heap + upper_key.len()..].copy_from_slice(lower.key);
        set(page, HEAP, heap);
        set(page, PREFIX, prefix_len);
        set(page, LOWER_LEN, lower.key.len());
        set(page, UPPER_LEN, upper.map_or(NO_UPPER.into(), |_| upper_key.len()));
        write(page, LOWER_STAMP, lower.stamp.0);
        write(page, UPPER_STAMP, upper.map_or(0, |upper| upper.stamp.0));
        Self { page, prefix_len }
    }

    /// Remembers how `from` was being filled. Its cell `first` is our first.
    pub fn continue_run(&mut self, from: Still<'_>, first: usize) {
        self.page[RUN] = from.0.u8_at(RUN);
        set(self.page, LAST_INSERT, from.field(LAST_INSERT).saturating_sub(first));
    }

    /// Adds a cell whose whole key is the two parts of `key`.
    fn push(&mut self, key: [&[u8]; 2], stamp: Lsn, meta: Meta, value: &[u8]) -> Option<()> {
        let node = Still::new(self.page);
        let count = node.count();
        if count == 0 && node.level() != Some(0) {
            return place(self.page, 0, [&[], &[]], NEWEST, meta, value);
        }
        let suffix = match self.prefix_len.checked_sub(key[0].len()) {
            Some(further) => [&[], key[1].get(further..)?],
            None => [&key[0][self.prefix_len..], key[1]],
        };
        place(self.page, count, suffix, stamp, meta, value)
    }

    pub fn push_child(&mut self, lower: Target<'_>, child: PageNo) -> Option<()> {
        self.push([&[], lower.key], lower.stamp, Meta(4), &child.0.to_le_bytes())
    }

    /// Adds some cells of a page of the same level.
    pub fn copy(&mut self, from: Still<'_>, indexes: Range<usize>) -> Option<()> {
        let prefix = from.prefix();
        indexes.into_iter().try_for_each(|index| {
            if index == 0 && from.level() != Some(0) {
                return self.push_child(from.lower(), from.child(0));
            }
            let cell = from.cell(index);
            self.push([prefix, from.bytes(cell.key.clone())], cell.stamp, cell.meta, from.bytes(cell.value()))
        })
    }
}
