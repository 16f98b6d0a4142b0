//! Reducing a private copy of a leaf to plain versions, as one snapshot sees them: its provisional
//! versions stamped or gone, and what range tombstones delete gone too.
//!
//! It touches only the copy that it is given.

use std::ops::Range;

use super::outcomes::{Outcomes, Standing};
use super::range_tombstones::RangeTombstones;
use crate::log::Lsn;
use crate::pool::Page;
use crate::tree::page::cell::CommitId;
use crate::tree::page::edit;
use crate::tree::page::node::StableNode;

#[derive(Default)]
pub struct Reduced {
    /// Whether the copy is no longer the leaf.
    pub is_edited: bool,
    /// The position that must be durable before anyone acts on what was done to it.
    pub sync_needed: Lsn,
}

pub enum Irreducible {
    /// Learn about this commit, and take a new copy.
    Unknown(CommitId),
    Malformed,
}

/// `outcomes` is of the same `snapshot`. The result is true only of `keys`, since nobody should wait for a
/// commit that merely shares a leaf with them.
#[inline]
pub fn reduce(
    copy: &mut Page,
    keys: Range<&[u8]>,
    snapshot: Lsn,
    outcomes: &Outcomes<'_>,
    range_tombstones: &RangeTombstones,
) -> Result<Reduced, Irreducible> {
    let mut reduced = Reduced::default();
    if StableNode::new(copy).has_provisional() {
        reduced = Reduced { is_edited: true, sync_needed: resolve(copy, keys, outcomes)? };
    }
    let leaf = StableNode::new(copy);
    let cover = range_tombstones.over(leaf, |tombstone| tombstone.stamp <= snapshot);
    if !cover.is_empty() {
        let is_deleted = |&index: &usize| cover.deleted_at(index, leaf.cell(index).stamp).is_some();
        let deleted: Vec<_> = (0..leaf.count()).filter(is_deleted).collect();
        reduced.is_edited |= !deleted.is_empty();
        reduced.sync_needed = reduced.sync_needed.max(cover.sync_needed());
        edit::remove(copy, deleted).ok_or(Irreducible::Malformed)?;
    }
    Ok(reduced)
}

/// Stamps each key's newest provisional version that is seen, and removes the rest.
#[inline(never)]
fn resolve(copy: &mut Page, keys: Range<&[u8]>, outcomes: &Outcomes<'_>) -> Result<Lsn, Irreducible> {
    let leaf = StableNode::new(copy);
    let (mut seen, mut unseen, mut sync_needed) = (Vec::<(usize, Lsn)>::new(), Vec::new(), Lsn(0));
    let wanted = leaf.indexes_of(keys);
    for (index, id) in leaf.provisional_versions() {
        let standing = if wanted.contains(&index) { outcomes.peek(id) } else { Some(Standing::Later) };
        let Standing::Before(committed) = standing.ok_or(Irreducible::Unknown(id))? else {
            unseen.push(index);
            continue;
        };
        sync_needed = sync_needed.max(committed.sync_needed);
        let this = (index, committed.position);
        match seen.last_mut().filter(|(rival, _)| leaf.have_same_key(*rival, index)) {
            Some(rival) if rival.1 < this.1 => unseen.push(std::mem::replace(rival, this).0),
            Some(_) => unseen.push(index),
            None => seen.push(this),
        }
    }
    unseen.sort_unstable();
    edit::remove(copy, unseen.iter().copied()).ok_or(Irreducible::Malformed)?;
    for (index, position) in seen {
        let index = index - unseen.partition_point(|&removed| removed < index);
        edit::stamp(copy, index, position).ok_or(Irreducible::Malformed)?;
    }
    Ok(sync_needed)
}
