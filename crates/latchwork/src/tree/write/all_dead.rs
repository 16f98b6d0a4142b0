//! Marking subtrees in which nothing is live, though an old snapshot keeps their versions.
//!
//! Rules:
//! 1. A node and the link to it are marked, and unmarked, in one mini-transaction. The root never is.
//! 2. A leaf is marked only if every version in it is dead to later snapshots, by a commit that is as
//!    durable as was asked. An inner page is marked only if all its links are.
//! 3. Nothing is added to a marked node. A writer first clears the marks on its path, from the top.
//! 4. An inner page has one stamp for all its marked links, the latest. Only snapshots from there on skip.
//!
//! It touches one node and its parent at a time.

use super::latch_plan::{LatchPlan, PageHandle};
use super::mtr::MiniTransaction;
use super::writer::Writer;
use crate::Result;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::Heat;
use crate::tree::features::ALL_DEAD_MARKS;
use crate::tree::page::address::PageNo;
use crate::tree::page::cell::VersionKey;
use crate::tree::page::node::{LEAF, Node, StableNode};
use crate::tree::read::fetch::unexpected_page;
use crate::tree::read::range_tombstones::RangeTombstones;
use crate::tree::read::search::{Side, descend, link_towards};

/// The snapshot from which nothing in or below `node` is live, if there is one. `durable` is the log's
/// durable end.
pub fn dead_since(node: StableNode<'_>, range_tombstones: &RangeTombstones, durable: Lsn) -> Option<Lsn> {
    if !node.is_leaf() {
        return (0..node.count()).all(|index| node.is_link_all_dead(index)).then(|| node.all_dead_since());
    }
    if node.has_provisional() {
        return None;
    }
    let cover = range_tombstones.over(node, |tombstone| tombstone.sync_needed <= durable);
    (0..node.count()).try_fold(Lsn(0), |since, index| {
        let cell = node.cell(index);
        let deleted_itself =
            (cell.meta.is_tombstone() && cell.sync_needed() <= durable).then_some(cell.stamp);
        let died = node.superseded_at(index).or(cover.deleted_at(index, cell.stamp)).or(deleted_itself)?;
        Some(since.max(died))
    })
}

/// A node and its parent, latched.
struct Link<'a> {
    mtr: MiniTransaction<'a>,
    child: PageHandle,
    parent: PageHandle,
    index: usize,
}

impl<'a> Link<'a> {
    /// That of the node of `target` at `level`. `None` if that is the root, or either page has changed.
    fn latch(writer: &'a Writer<'a>, target: VersionKey<'_>, level: u8) -> Result<Option<Self>> {
        let parent_read = descend(writer.pages, target, level.saturating_add(1), Side::From, Heat::Warm)?;
        let child_read = descend(writer.pages, target, level, Side::From, Heat::Cold)?;
        if child_read.id == PageNo::ROOT.id() || child_read.id == parent_read.id {
            return Ok(None);
        }
        let (mut plan, mut mtr) = (LatchPlan::default(), MiniTransaction::new(writer));
        let (child, parent) = (plan.add(&child_read), plan.add(&parent_read));
        if !mtr.latch(&plan)? || !mtr.is_unchanged_since(parent, &parent_read) {
            return Ok(None);
        }
        let inner = mtr.node(parent);
        let index = link_towards(*inner, target, Side::From);
        if inner.is_leaf() || inner.child(index).map(PageNo::id) != Some(child_read.id) {
            return Ok(None);
        }
        if !inner.is_in_heap(index) || mtr.node(child).level() != Some(level) {
            return Err(mtr.unexpected(parent));
        }
        Ok(Some(Self { mtr, child, parent, index }))
    }

    /// False if it must be tried again.
    fn commit(mut self, since: Option<Lsn>) -> Result<bool> {
        self.mtr.redo(self.child).set_all_dead(since.is_some());
        self.mtr.redo(self.parent).mark_link(self.index, since);
        kill_point!("tree.marking");
        Ok(self.mtr.commit()?.is_some())
    }
}

/// Marks the leaf of `target`, and the nodes above it, as far as rule 2 allows. It gives up on any change.
pub fn mark(writer: &Writer<'_>, target: VersionKey<'_>) -> Result<()> {
    writer.pages.enable_features(ALL_DEAD_MARKS)?;
    let range_tombstones = writer.range_tombstones()?;
    for level in LEAF..u8::MAX {
        let Some(link) = Link::latch(writer, target, level)? else { break };
        let child = link.mtr.node(link.child);
        let Some(since) = dead_since(child, &range_tombstones, writer.log.durable()) else { break };
        let parent = link.mtr.node(link.parent);
        let is_last_link =
            (0..parent.count()).all(|index| index == link.index || parent.is_link_all_dead(index));
        if !(child.is_all_dead() || link.commit(Some(since))?) || !is_last_link {
            break;
        }
    }
    Ok(())
}

/// Brings the leaf of `target` closer to being unmarked. The caller then looks again.
#[cold]
pub fn unmark(writer: &Writer<'_>, target: VersionKey<'_>) -> Result<()> {
    for level in LEAF..u8::MAX {
        let Some(link) = Link::latch(writer, target, level)? else { break };
        if !link.mtr.node(link.parent).is_all_dead() {
            return if link.mtr.node(link.child).is_all_dead() {
                link.commit(None).map(drop)
            } else {
                Ok(())
            };
        }
    }
    let root = writer.pages.read_optimistic(PageNo::ROOT.id(), Heat::Warm)?;
    let is_root_marked = Node::new(root.view()).is_all_dead() && root.is_valid();
    if is_root_marked { Err(unexpected_page(writer.pages, root.id)) } else { Ok(()) }
}
