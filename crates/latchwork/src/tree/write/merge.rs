//! Merging a sparse node with its neighbour, and lowering a root that has one child.
//!
//! Rules:
//! 1. Only two children of one parent are merged. The left one takes all the cells.
//! 2. One mini-transaction moves the cells, unlinks the emptied page and frees it. It also makes that
//!    page a free one, so that a reader who still has its number finds no node there.
//! 3. The merged node is marked all dead only if both were.
//! 4. Merging is never needed, so on meeting any change it gives up and leaves a page sparse. But a log that had
//!    no room is no reason to: each function gives true if it merged, or should be called again for that reason.
//!
//! It touches two nodes, their parent, and one allocation map.

use super::latch_plan::LatchPlan;
use super::mtr::MiniTransaction;
use super::writer::Writer;
use crate::Result;
use crate::os::kill_point;
use crate::pool::{Heat, PAGE_SIZE};
use crate::tree::page::address::{Extent, PageNo};
use crate::tree::page::cell::{NEWEST, VersionKey};
use crate::tree::page::edit::{self, NodeBuilder};
use crate::tree::page::kind::PageKind;
use crate::tree::page::node::{CAPACITY, LEAF, Node, StableNode};
use crate::tree::read::fetch::unexpected_page;
use crate::tree::read::search::{Side, descend};

/// A merge leaves at least this much room, so that the next write does not undo it.
const SLACK: usize = CAPACITY / 8;
/// Two nodes with less room than this between them are not worth latching.
const WORTH_TRYING: usize = CAPACITY / 2;

#[derive(Clone, Copy)]
enum Neighbour {
    Previous,
    Next,
}

/// Merges the lowest sparse node on the way to `target` that it can.
pub fn merge_around(writer: &Writer<'_>, target: VersionKey<'_>) -> Result<bool> {
    for level in LEAF..u8::MAX {
        let read = descend(writer.pages, target, level, Side::From, Heat::Cold)?;
        if read.id == PageNo::ROOT.id() {
            while shrink_root(writer)? {}
            break;
        }
        // Not validated: a wrong guess costs one attempt, or leaves one page sparse.
        if !Node::new(read.view()).is_sparse() {
            break;
        }
        if merge(writer, target, level, Neighbour::Previous)?
            || merge(writer, target, level, Neighbour::Next)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Merges the leaf of `target` with the one before it, if it can.
pub fn merge_into_previous(writer: &Writer<'_>, target: VersionKey<'_>) -> Result<bool> {
    merge(writer, target, LEAF, Neighbour::Previous)
}

/// Merges the node of `target` at `level` with a neighbour.
fn merge(writer: &Writer<'_>, target: VersionKey<'_>, level: u8, neighbour: Neighbour) -> Result<bool> {
    let pages = writer.pages;
    let parent_read = descend(pages, target, level + 1, Side::From, Heat::Warm)?;
    let parent_node = Node::new(parent_read.view());
    let right_index = match neighbour {
        Neighbour::Previous => parent_node.seek_past(target).saturating_sub(1),
        Neighbour::Next => parent_node.seek_past(target),
    };
    if parent_node.level() != Some(level + 1) || !(1..parent_node.count()).contains(&right_index) {
        return Ok(false);
    }
    let children = (parent_node.child(right_index - 1), parent_node.child(right_index));
    if !parent_read.is_valid() {
        return Ok(false);
    }
    let (Some(left_number), Some(right_number)) = children else {
        return Err(unexpected_page(pages, parent_read.id));
    };
    let left_read = pages.read_optimistic(left_number.id(), Heat::Warm);
    let right_read = pages.read_optimistic(right_number.id(), Heat::Warm);
    // Even an error counts only if they were still its children: either may be freed.
    if !parent_read.is_valid() {
        return Ok(false);
    }
    let (left_read, right_read) = (left_read?, right_read?);
    let Some(slack) = needed_slack(Node::new(left_read.view()), Node::new(right_read.view()), level) else {
        return Ok(false);
    };

    let mut plan = LatchPlan::default();
    let (parent, left, right) = (plan.add(&parent_read), plan.add(&left_read), plan.add(&right_read));
    plan.add_maps(pages, Extent::one(right_number))?;
    let mut mtr = MiniTransaction::new(writer);
    if !mtr.latch(&plan)? || !mtr.is_unchanged_since(parent, &parent_read) {
        return Ok(false);
    }
    let (left_node, right_node) = (mtr.verified_node(left, level)?, mtr.verified_node(right, level)?);
    let mut merged = [0; PAGE_SIZE];
    let mut builder = NodeBuilder::new(&mut merged, level, left_node.lower(), right_node.upper());
    let fits = builder.copy(left_node, 0..left_node.count()).is_some()
        && builder.copy(right_node, 0..right_node.count()).is_some();
    if !fits || StableNode::new(&merged).free() < slack {
        return Ok(false);
    }
    let is_all_dead = left_node.is_all_dead() && right_node.is_all_dead();
    let loses_mark = left_node.is_all_dead() && !is_all_dead;
    // Moving the fence logs none of the cells.
    let only_fence_moves = right_node.count() == 0 && !is_all_dead && right_node.lower().stamp == NEWEST;
    let merged_node = StableNode::new(&merged);
    match merged_node.upper().filter(|_| only_fence_moves) {
        Some(upper) => mtr.redo(left).truncate(merged_node.count(), upper),
        None => {
            edit::set_all_dead(&mut merged, is_all_dead);
            mtr.redo(left).node_image(&merged);
        }
    }
    if loses_mark {
        mtr.verified_node(parent, level + 1)?;
        mtr.redo(parent).mark_link(right_index - 1, None);
    }
    mtr.redo(parent).remove(&[right_index as u16]);
    mtr.redo(right).empty_image(PageKind::Free);
    mtr.free(Extent::one(right_number))?;
    kill_point!("tree.merging");
    mtr.commit().map(|_| true)
}

/// The room that the merger of two nodes must leave. `None` if it is not worth trying.
fn needed_slack(left: Node<'_>, right: Node<'_>, level: u8) -> Option<usize> {
    // An inner page always has its first child.
    let fewest_cells = if level == LEAF { 0 } else { 1 };
    if left.count().min(right.count()) <= fewest_cells {
        // One of them is as good as empty, and should go however full the other is.
        return Some(0);
    }
    (left.free() + right.free() >= WORTH_TRYING).then_some(SLACK)
}

/// Has a root with one child take that child's contents.
fn shrink_root(writer: &Writer<'_>) -> Result<bool> {
    let pages = writer.pages;
    let root_read = pages.read_optimistic(PageNo::ROOT.id(), Heat::Warm)?;
    let root_node = Node::new(root_read.view());
    let Some(child_level) = root_node.level().and_then(|level| level.checked_sub(1)) else {
        return Ok(false);
    };
    let child_number = root_node.child(0);
    if root_node.count() != 1 || !root_read.is_valid() {
        return Ok(false);
    }
    let child_number = child_number.ok_or_else(|| unexpected_page(pages, root_read.id))?;
    let child_read = pages.read_optimistic(child_number.id(), Heat::Warm);
    if !root_read.is_valid() {
        return Ok(false);
    }

    let mut plan = LatchPlan::default();
    let (root, child) = (plan.add(&root_read), plan.add(&child_read?));
    plan.add_maps(pages, Extent::one(child_number))?;
    let mut mtr = MiniTransaction::new(writer);
    if !mtr.latch(&plan)? || !mtr.is_unchanged_since(root, &root_read) {
        return Ok(false);
    }
    mtr.verified_node(child, child_level)?;
    let mut contents = *mtr.page(child);
    edit::set_all_dead(&mut contents, false);
    mtr.redo(root).node_image(&contents);
    mtr.redo(child).empty_image(PageKind::Free);
    mtr.free(Extent::one(child_number))?;
    mtr.commit().map(|_| true)
}
