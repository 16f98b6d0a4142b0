//! Turning writes into the redo operations of one leaf.
//!
//! Rules:
//! 1. A version takes the place of the one before it only if no snapshot could see that one.
//! 2. An overflow value is freed by pruning, so its cell is never overwritten.
//! 3. Only what fits is logged, since a record cannot be taken back.
//!
//! It touches only the mini-transaction that it is given.

use super::change::{Change, Modify, OldValue, ShortValue, Write};
use super::latch_plan::PageHandle;
use super::mtr::MiniTransaction;
use crate::Result;
use crate::log::Lsn;
use crate::tree::page::address::Extent;
use crate::tree::page::cell::{CELL_OVERHEAD, Cell, Meta};
use crate::tree::page::node::{CAPACITY, LEAF, StableNode};
use crate::tree::page::overflow::{self, OverflowRef};

/// Writes the versions of one mini-transaction, leaf by leaf.
pub struct VersionWriter {
    /// Whether readers must wait until its versions are on disk.
    pub is_durable: bool,
    /// Whether a version may take the place of the last, by rule 1.
    pub may_replace: bool,
    /// Set once one has.
    pub has_replaced: bool,
    /// The pages allocated for overflow values, less those that have been given to one.
    pub overflow_pages: Option<Extent>,
}

impl VersionWriter {
    /// Adds as many of `writes` as fit to the leaf `page`, which covers them, and returns that count.
    #[inline(always)]
    pub fn write_leaf(
        &mut self,
        mtr: &mut MiniTransaction<'_>,
        page: PageHandle,
        writes: &[Write<'_>],
    ) -> Result<usize> {
        debug_assert_eq!(mtr.node(page).level(), Some(LEAF));
        // The leaf does not change until the commit, so we keep count of what it will be by then.
        let mut room = mtr.node(page).free();
        let (mut cells_inserted, mut bytes_replaced) = (0, 0);
        for (done, write) in writes.iter().enumerate() {
            let leaf = mtr.node(page);
            let index = leaf.seek(write.target());
            let last = leaf.version_of(write.key, index);
            if last.as_ref().is_some_and(|last| !last.meta.is_known()) {
                return Err(mtr.unexpected(page));
            }
            let (reference, modified);
            let (meta, value): (Meta, &[u8]) = match write.change {
                Change::Put(value) if write.overflow_value().is_some() => {
                    reference = self.place_overflow(value.len()).to_bytes();
                    (Meta::OVERFLOW, &reference)
                }
                Change::Put(value) => (Meta::inline(value.len()), value),
                Change::Delete if last.as_ref().is_none_or(|last| last.meta.is_tombstone()) => continue,
                Change::Delete => (Meta::TOMBSTONE, &[]),
                Change::ReadModifyWrite { modify, max_len } => {
                    modified = modified_value(leaf, last.as_ref(), modify)?;
                    assert!(modified.len() <= max_len.into(), "a modified value is longer than was planned");
                    (Meta::inline(modified.len()), &modified)
                }
            };
            let meta = if self.is_durable { meta.durable() } else { meta };
            let suffix = leaf.suffix_of(write.key);

            let replaced = last.filter(|last| self.may_replace && !last.meta.is_overflow());
            let (gained, needed) = match &replaced {
                Some(last) => (last.meta.value_len(), value.len()),
                None => (0, CELL_OVERHEAD + suffix.len() + value.len()),
            };
            bytes_replaced += gained;
            if bytes_replaced > CAPACITY {
                // Its cells overlap, and would have us log more than a section holds.
                return Err(mtr.unexpected(page));
            }
            if needed > room + gained {
                return Ok(done);
            }
            room = room + gained - needed;

            if replaced.is_some() {
                mtr.redo(page).replace_version(index + cells_inserted, meta, value);
                self.has_replaced = true;
            } else {
                mtr.redo(page).insert_version(index + cells_inserted, meta, suffix, value);
                cells_inserted += 1;
            }
        }
        Ok(writes.len())
    }

    /// Gives a value of `len` bytes the next of the overflow pages.
    fn place_overflow(&mut self, len: usize) -> OverflowRef {
        let (unused, needed) = (self.overflow_pages.as_mut(), overflow::pages_for(len));
        let unused = unused.filter(|unused| unused.count >= needed).expect("a value's pages are allocated");
        let value = OverflowRef { first: unused.first, len };
        unused.first.0 += needed;
        unused.count -= needed;
        value
    }
}

/// Runs a read-modify-write on `last`, the newest version of its key.
fn modified_value(leaf: StableNode<'_>, last: Option<&Cell>, modify: &Modify<'_>) -> Result<ShortValue> {
    let old = match last {
        None => OldValue::Absent,
        Some(cell) if cell.meta.is_tombstone() => OldValue::Absent,
        Some(cell) if cell.meta.is_overflow() => OldValue::Overflow,
        Some(cell) => OldValue::Inline(leaf.bytes(cell.value())),
    };
    modify(old, last.map_or(Lsn(0), Cell::sync_needed))
}
