//! Turning writes into the redo operations of one leaf.
//!
//! Rules:
//! 1. A version takes the place of the one before it only if no snapshot could see that one. No
//!    snapshot sees a system row.
//! 2. An overflow value is freed by pruning, so its cell is overwritten only by one that takes its granules.
//! 3. Only what fits is logged, since a record cannot be taken back.
//! 4. A key's provisional versions and its newest stamped one never outgrow `MOST_KEPT_TOGETHER`.
//!
//! It touches only the mini-transaction that it is given.

use super::change::{Change, OldValue, Write};
use super::latch_plan::PageHandle;
use super::mtr::MiniTransaction;
use super::values::Placement;
use crate::Result;
use crate::log::Lsn;
use crate::tree::page::cell::{CELL_OVERHEAD, Cell, CommitId, Deadline, Meta, NOW, VersionKey};
use crate::tree::page::node::{CAPACITY, LEAF, MOST_KEPT_TOGETHER, StableNode};
use crate::tree::page::system_row::is_system_key;
use crate::tree::read::range_tombstones::RangeTombstones;

/// Writes the versions of one mini-transaction, leaf by leaf.
pub struct VersionWriter<'t> {
    /// The large commit whose provisional versions they are.
    pub provisional_for: Option<CommitId>,
    /// Whether readers must wait until its versions are on disk.
    pub is_durable: bool,
    /// The snapshots' ceiling. By rule 1, only a version at or above it may be replaced.
    pub ceiling: Lsn,
    /// The lowest stamp that has been replaced, other than in a system row.
    pub oldest_replaced: Option<Lsn>,
    /// Of the overflow values that are yet to get their cells.
    pub placements: &'t [Placement],
    /// Whether it stopped at a value that can no longer take the granules of the version before it.
    pub has_stale_placement: bool,
    pub range_tombstones: &'t RangeTombstones,
}

impl<'t> VersionWriter<'t> {
    pub fn provisional(id: CommitId, is_durable: bool, placements: &'t [Placement]) -> Self {
        Self {
            provisional_for: Some(id),
            is_durable,
            ceiling: Lsn(u64::MAX),
            oldest_replaced: None,
            placements,
            has_stale_placement: false,
            range_tombstones: const { &RangeTombstones::NONE },
        }
    }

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
        let stamp = self.provisional_for.map_or(NOW, CommitId::stamp);
        for (done, write) in writes.iter().enumerate() {
            let leaf = mtr.node(page);
            let index = leaf.seek(VersionKey { key: write.key, stamp });
            let last = leaf.version_of(write.key, index);
            if last.as_ref().is_some_and(|last| !last.meta.is_known()) {
                return Err(mtr.unexpected(page));
            }
            let (reference, modified, with_deadline);
            let (mut is_in_place, mut deadline) = (false, write.change.deadline());
            let (meta, value): (Meta, &[u8]) = match write.change {
                Change::Put(_) | Change::PutUntil(..) if write.overflow_value().is_some() => {
                    let placement = *self.placements.split_off_first().expect("a value has its room");
                    is_in_place = placement.is_in_place;
                    let is_replaceable = |last: &Cell| {
                        last.stamp >= self.ceiling
                            && last.meta.is_shared()
                            && leaf.overflow(last).granules() == placement.at.granules()
                    };
                    if is_in_place && !last.as_ref().is_some_and(is_replaceable) {
                        self.has_stale_placement = true;
                        return Ok(done);
                    }
                    reference = placement.at.to_bytes();
                    (placement.at.meta(), &reference)
                }
                Change::Put(value) | Change::PutUntil(value, _) => (Meta::inline(value.len()), value),
                Change::Delete
                    if stamp == NOW && matches!(self.old_value(leaf, write, &last).0, OldValue::Absent) =>
                {
                    continue;
                }
                Change::Delete => (Meta::TOMBSTONE, &[]),
                Change::ReadModifyWrite { modify, max_len } => {
                    assert!(stamp == NOW, "a read-modify-write is provisional");
                    let (old, sync_needed) = self.old_value(leaf, write, &last);
                    let Some(new) = modify(old, sync_needed)? else { continue };
                    modified = new;
                    if let OldValue::Inline(_, kept) = old {
                        deadline = kept;
                    }
                    let len = modified.len() + deadline.size();
                    assert!(len <= max_len.into(), "a modified value is longer than was planned");
                    (Meta::inline(modified.len()), &modified)
                }
            };
            let (meta, value) = if deadline == Deadline::NEVER {
                if last.as_ref().is_some_and(|last| last.meta.has_deadline()) {
                    mtr.note_deadline_ended();
                }
                (meta, value)
            } else {
                with_deadline = [&deadline.0.to_le_bytes()[..], value].concat();
                (meta.with_deadline(), &with_deadline[..])
            };
            let meta = if self.is_durable { meta.durable() } else { meta };
            let suffix = leaf.suffix_of(write.key);

            let is_system_row = is_system_key(write.key);
            let replaced = last.filter(|last| {
                (last.stamp >= self.ceiling || is_system_row) && (is_in_place || !last.meta.is_overflow())
            });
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

            if let Some(Cell { stamp, .. }) = replaced {
                mtr.redo(page).replace_version(index + cells_inserted, meta, value);
                if !is_system_row {
                    self.oldest_replaced =
                        Some(self.oldest_replaced.map_or(stamp, |oldest| oldest.min(stamp)));
                }
            } else {
                mtr.redo(page).insert_version(index + cells_inserted, meta, suffix, value);
                cells_inserted += 1;
            }
        }
        Ok(writes.len())
    }

    /// What a write's key holds, whose newest stamped version is `last`, and the position that must be
    /// durable before anyone acts on that.
    fn old_value<'p>(
        &self,
        leaf: StableNode<'p>,
        write: &Write<'_>,
        last: &Option<Cell>,
    ) -> (OldValue<'p>, Lsn) {
        let verdict =
            self.range_tombstones.verdict_on(write.key, last.as_ref().map_or(Lsn(0), |last| last.stamp), NOW);
        let old = match last {
            None => OldValue::Absent,
            Some(cell) if cell.meta.is_tombstone() || verdict.is_deleted => OldValue::Absent,
            Some(cell) if cell.meta.is_overflow() => OldValue::Overflow,
            Some(cell) => OldValue::Inline(leaf.bytes(cell.payload()), leaf.deadline(cell)),
        };
        (old, last.as_ref().map_or(Lsn(0), Cell::sync_needed).max(verdict.sync_needed))
    }
}

/// Whether `write` keeps rule 4 in `leaf`. Unless it `is_provisional`, it will be the newest stamped version.
#[inline]
pub fn fits_beside_rivals(leaf: StableNode<'_>, write: &Write<'_>, is_provisional: bool) -> bool {
    if !leaf.has_provisional() {
        return true;
    }
    let size_of = |cell: Cell| leaf.prefix_len() + cell.size();
    let rivals: usize =
        leaf.provisional_versions_of(write.key).map(|(index, _)| size_of(leaf.cell(index))).sum();
    let stamped = || leaf.version_of(write.key, leaf.seek(VersionKey { key: write.key, stamp: NOW }));
    rivals == 0 || {
        let kept = if is_provisional { stamped().map_or(0, size_of) } else { 0 };
        write.key.len() + write.size_without_key() + rivals + kept <= MOST_KEPT_TOGETHER
    }
}
