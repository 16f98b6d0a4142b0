//! Removing the versions that nobody can see.
//!
//! A superseded version goes when no snapshot sees it. A tombstone goes when it is as durable as
//! was asked, older than every snapshot, and the last version of its key.

use arrayvec::ArrayVec;

use super::gate::Writer;
use super::node::{CAPACITY, Meta, OVERHEAD, Still};
use super::search::sync_needed;
use super::snapshots::Horizon;
use super::step::{Step, Want, Wants};
use super::writes::Write;
use crate::Result;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::Glance;

/// The most allocation maps that one step latches; any one value has at most four.
const MOST_MAPS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Pruning {
    /// What no snapshot sees.
    Unseen,
    /// The versions of an unfinished large commit, by their stamp.
    Undo(Lsn),
}

type Indexes = ArrayVec<u16, { CAPACITY / OVERHEAD }>;

/// The cells that nobody can see, and whether a fresher list of snapshots might find more.
fn unseen(leaf: Still<'_>, horizon: &Horizon<'_>, durable: Lsn) -> (Indexes, bool) {
    let (mut indexes, mut any_kept, count) = (Indexes::new(), false, leaf.count());
    let oldest = horizon.oldest();
    for index in 0..count {
        let cell = leaf.cell(index);
        let goes = match leaf.superseded_at(index) {
            Some(until) => !horizon.sees(cell.stamp, until),
            // No snapshot is older, so the older versions in this leaf go along with it.
            None if cell.meta.has(Meta::TOMBSTONE) => {
                let goes_on = || {
                    leaf.upper().is_some_and(|upper| {
                        upper.stamp != super::node::NEWEST && upper.key == leaf.key(&cell)
                    })
                };
                cell.stamp <= oldest && sync_needed(&cell) <= durable && !goes_on()
            }
            None => continue,
        };
        if goes { indexes.push(index as u16) } else { any_kept = true }
    }
    (indexes, any_kept)
}

impl<'a> Writer<'a> {
    /// Prunes or splits the leaf of the first of `writes`, so that it comes closer to holding them.
    #[cold]
    pub(super) fn make_room(self, writes: &[Write<'_>]) -> Result<()> {
        if self.prune(&self.leaf(writes[0].target())?, Pruning::Unseen)? || self.finds_snapshots_gone()? {
            Ok(())
        } else {
            self.split_leaf(writes)
        }
    }

    /// Whether the last snapshot has ended unnoticed, so that a write may now take no new room.
    fn finds_snapshots_gone(self) -> Result<bool> {
        Ok(!self.tree.has_no_snapshot() && self.refresh_horizon_if_due()? && self.tree.has_no_snapshot())
    }

    /// Removes some versions from a page, if it is a leaf. False if there were none to remove.
    pub(super) fn prune(self, leaf: &Glance<'a>, pruning: Pruning) -> Result<bool> {
        let mut wants = Wants::from_iter([Want::from(leaf)]);
        loop {
            let mut step = Step::new(self);
            if !step.latch(&wants)? {
                return Ok(true);
            }
            let node = step.node(0);
            let mut indexes = match pruning {
                _ if node.level() != Some(0) => return Ok(false),
                Pruning::Unseen => self.find_unseen(node)?,
                Pruning::Undo(stamp) => (0..node.count())
                    .filter(|&index| node.cell(index).stamp == stamp)
                    .map(|index| index as u16)
                    .collect(),
            };
            if indexes.is_empty() {
                return Ok(false);
            }
            // Oldest first, so that a step that is cut short never bares a version under a tombstone.
            let unmapped = (0..indexes.len()).rev().find_map(|at| {
                let cell = step.node(0).cell(indexes[at].into());
                let (extent, _) = cell.meta.has(Meta::OVERFLOW).then(|| step.node(0).overflow(&cell))?;
                (!step.free(extent)).then_some((at, extent))
            });
            if let Some((at, extent)) = unmapped {
                if wants.len() == 1 || wants.len() + extent.in_maps().count() <= 1 + MOST_MAPS {
                    drop(step);
                    self.want_maps(extent, &mut wants)?;
                    continue;
                }
                indexes.drain(..=at);
            }
            step.change(0).1.remove(&indexes);
            kill_point!("tree.pruning");
            return step.commit().map(|_| true);
        }
    }

    fn find_unseen(self, leaf: Still<'_>) -> Result<Indexes> {
        let look = || self.with_horizon(|horizon| unseen(leaf, horizon, self.tree.wal.durable()));
        let (indexes, any_kept) = look()?;
        if indexes.len() < leaf.count() / 8 + 1 && any_kept && self.refresh_horizon_if_due()? {
            return Ok(look()?.0);
        }
        Ok(indexes)
    }
}
