//! Sweeps: walks over every leaf in some ranges of keys, after which a system row can go.
//!
//! Rules:
//! 1. A sweep goes by fences, and judges each leaf by one copy. So no split or merge hides a version.
//! 2. An abandoned commit's row goes once none of its versions is provisional.
//! 3. A range tombstone goes once it is the first to delete no version, not even a superseded one: the
//!    newer version may be pruned before it. No commit with an earlier position may be unresolved there.
//! 4. It never waits for a commit's owner, who may be waiting for vacuum.
//!
//! It touches the saved progress, and whatever `prune`, `resolve` and `vacuum_leaf` do.

use std::ops::ControlFlow;

use super::vacuum_leaf::{find_cold_leaf, mark_if_all_dead, merge_in_passing};
use crate::Result;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::{Heat, OptimisticRead, PAGE_SIZE};
use crate::tree::commit::system_rows::{remove_range_tombstone, write_system_rows};
use crate::tree::page::cell::{CommitId, Place};
use crate::tree::page::node::{LEAF, StableNode};
use crate::tree::page::system_row::{self, KeyBounds};
use crate::tree::read::fetch::{copy_page, unexpected_page};
use crate::tree::read::outcomes::Standing;
use crate::tree::read::range_tombstones::{RangeTombstone, RangeTombstones};
use crate::tree::read::system_rows;
use crate::tree::state::vacuum_pass::{SweepProgress, VacuumPass};
use crate::tree::write::change::{Change, Write};
use crate::tree::write::prune::{prune, undo};
use crate::tree::write::resolve::resolve_leaf;
use crate::tree::write::writer::Writer;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Swept {
    /// The row has gone.
    Finished,
    /// The row stays, for a snapshot's sake.
    Pinned,
    OutOfBudget,
    /// A commit is about to be decided.
    Blocked,
    Damaged,
}

/// What a sweep makes of a copy of a leaf.
enum Leaf {
    Clear,
    Pinned,
    /// It has been changed. Take another copy.
    Again,
    Blocked,
}

pub struct Sweeper<'s, 'a> {
    pub writer: &'a Writer<'a>,
    pub pass: &'s VacuumPass,
    /// How many more leaves it may pass.
    pub budget: &'s mut u64,
}

impl<'a> Sweeper<'_, 'a> {
    /// Resolves the versions of a commit whose owner has left.
    pub fn sweep_commit(&mut self, id: CommitId) -> Result<Swept> {
        let writer = self.writer;
        assert!(writer.commits.phase_of(id).is_none(), "a commit is swept under its owner");
        let Some(status) = system_rows::status_of(writer.pages, id)? else { return Ok(Swept::Finished) };
        let mut outcomes = status.committed.map(|committed| writer.outcomes(committed.position));
        let swept = self.walk(id.stamp(), &status.cover, |read, leaf| {
            if !leaf.provisional_versions().any(|(_, other)| other == id) {
                return Ok(Leaf::Clear);
            }
            kill_point!("large.sweeping");
            match &mut outcomes {
                Some(outcomes) => {
                    Ok(if resolve_leaf(writer, read, outcomes)? { Leaf::Again } else { Leaf::Blocked })
                }
                None => undo(writer, id.stamp(), read).map(|_| Leaf::Again),
            }
        })?;
        if swept == Swept::Finished {
            write_system_rows(writer, &[Write { key: &system_row::status_key(id), change: Change::Delete }])?;
            if status.committed.is_none() {
                let path = writer.pages.client.region.path().display();
                tracing::info!(%path, "undoing an unfinished large commit");
            }
        }
        Ok(swept)
    }

    /// Removes the versions that `tombstone`, which is one of `all`, deletes.
    pub fn sweep_range(&mut self, tombstone: &RangeTombstone, all: &RangeTombstones) -> Result<Swept> {
        let writer = self.writer;
        writer.log.flush(writer.pages.client, tombstone.sync_needed)?;
        let mut outcomes = writer.outcomes(tombstone.stamp);
        let swept = self.walk(tombstone.stamp, std::slice::from_ref(&tombstone.keys), |read, leaf| {
            if leaf.provisional_versions().any(|(_, id)| outcomes.peek(id) != Some(Standing::Later)) {
                return Ok(if resolve_leaf(writer, read, &mut outcomes)? {
                    Leaf::Again
                } else {
                    Leaf::Blocked
                });
            }
            let cover = all.over(leaf, |other| other.stamp <= tombstone.stamp);
            let is_doomed = |index| cover.deleted_at(index, leaf.cell(index).stamp) == Some(tombstone.stamp);
            if !(0..leaf.count()).any(is_doomed) {
                merge_in_passing(writer, leaf.lower()).map(|()| Leaf::Clear)
            } else if prune(writer, read)? || !read.is_valid() && !pins(writer, tombstone)? {
                kill_point!("range.sweeping");
                Ok(Leaf::Again)
            } else {
                mark_if_all_dead(writer, leaf).map(|()| Leaf::Pinned)
            }
        })?;
        if swept == Swept::Finished {
            kill_point!("range.swept");
            remove_range_tombstone(writer, tombstone.number)?;
        }
        Ok(swept)
    }

    /// Has `judge` see each leaf of `ranges`, from where the sweep with this `stamp` last stopped.
    fn walk(
        &mut self,
        stamp: Lsn,
        ranges: &[KeyBounds],
        mut judge: impl FnMut(&OptimisticRead<'a>, StableNode<'_>) -> Result<Leaf>,
    ) -> Result<Swept> {
        let start = || SweepProgress { next: Place::newest(&[]), has_pinned: false };
        let mut progress = self.pass.sweep_of(stamp).unwrap_or_else(start);
        let stopped = loop {
            let Some(range) = ranges.iter().find(|range| progress.next.key < range.end) else {
                break Ok(None);
            };
            if progress.next.key < range.start {
                progress.next = Place::newest(&range.start);
            }
            match self.pass_leaf(&mut progress, &mut judge) {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(stopped)) => break Ok(stopped),
                Err(error) => break Err(error),
            }
        };
        if let Ok(None) = stopped {
            self.pass.forget_sweep();
            return Ok(if progress.has_pinned { Swept::Pinned } else { Swept::Finished });
        }
        self.pass.save_sweep(stamp, &progress);
        stopped.map(|stopped| stopped.expect("the end of a walk is seen to above"))
    }

    /// Breaks with why it has stopped, or with `None` after the tree's last leaf.
    fn pass_leaf(
        &mut self,
        progress: &mut SweepProgress,
        judge: &mut impl FnMut(&OptimisticRead<'a>, StableNode<'_>) -> Result<Leaf>,
    ) -> Result<ControlFlow<Option<Swept>>> {
        if *self.budget == 0 {
            return Ok(ControlFlow::Break(Some(Swept::OutOfBudget)));
        }
        let (pages, mut copy) = (self.writer.pages, [0; PAGE_SIZE]);
        let found = find_cold_leaf(self.writer, progress.next.as_ref())?;
        let read = match copy_page(pages, found.id, Heat::Cold, &mut copy) {
            Ok(read) if StableNode::new(&copy).covers(LEAF, progress.next.as_ref()) => read,
            _ if !found.is_valid() => return Ok(ControlFlow::Continue(())),
            Ok(_) => return Err(unexpected_page(pages, found.id)),
            Err(error) => return Err(error),
        };
        let leaf = StableNode::new(&copy);
        if !leaf.is_well_formed() {
            return Err(unexpected_page(pages, read.id));
        }
        match judge(&read, leaf)? {
            Leaf::Again => return Ok(ControlFlow::Continue(())),
            Leaf::Blocked => return Ok(ControlFlow::Break(Some(Swept::Blocked))),
            Leaf::Pinned => progress.has_pinned = true,
            Leaf::Clear => {}
        }
        *self.budget -= 1;
        let Some(upper) = leaf.upper() else { return Ok(ControlFlow::Break(None)) };
        progress.next.set(upper);
        Ok(ControlFlow::Continue(()))
    }
}

/// Whether some snapshot may be before `tombstone`.
pub fn pins(writer: &Writer<'_>, tombstone: &RangeTombstone) -> Result<bool> {
    writer.snapshots.with_horizon(writer.pages.client, |horizon| horizon.sees(Lsn(0), tombstone.stamp))
}
