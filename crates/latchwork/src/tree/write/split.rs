//! Making room in a leaf: by pruning it or shifting its cells if that helps, and otherwise by splitting it.
//!
//! Rules:
//! 1. Each split is a mini-transaction of its own, committed before the write that needs it. It links
//!    the new page into the parent too, so no crash leaves a split half done.
//! 2. A parent that lacks room for the link is split first, and the caller tries again.
//! 3. The root never moves: it grows by handing its contents to a new child.
//!
//! It touches a node, its parent, a new page and that page's map; and whatever `prune`, `shift` and `resolve` do.

use super::all_dead;
use super::allocate::find_free;
use super::change::Write;
use super::latch_plan::{LatchPlan, PageHandle};
use super::mtr::MiniTransaction;
use super::prune::prune;
use super::resolve::wait_for_rival;
use super::shift::shift;
use super::split_point::{self, Incoming, SplitPoint};
use super::writer::Writer;
use crate::Result;
use crate::os::kill_point;
use crate::pool::{Heat, PAGE_SIZE};
use crate::shm::Client;
use crate::tree::page::address::PageNo;
use crate::tree::page::cell::VersionKey;
use crate::tree::page::edit::NodeBuilder;
use crate::tree::page::node::{LEAF, Node};
use crate::tree::read::fetch::unexpected_page;
use crate::tree::read::search::{Side, descend, find_leaf};
use crate::tree::state::snapshots::Snapshots;

/// Brings the leaf of the first of `writes` closer to holding them. The caller then looks again. `pending` are all
/// that their commit has yet to write.
#[cold]
pub fn make_room(writer: &Writer<'_>, writes: &[Write<'_>], pending: &[Write<'_>]) -> Result<()> {
    let leaf = find_leaf(writer.pages, writes[0].target())?;
    if prune(writer, &leaf)?
        || finds_snapshots_gone(writer.snapshots, writer.pages.client)?
        || shift(writer, &leaf, writes, pending)?
    {
        return Ok(());
    }
    split(writer, LEAF, Incoming::Writes(writes))
}

/// Whether the last snapshot has ended unnoticed, so that a write may now take no new room.
fn finds_snapshots_gone(snapshots: Snapshots<'_>, client: Client<'_>) -> Result<bool> {
    Ok(!snapshots.none_exists() && snapshots.refresh_horizon_if_due(client)? && snapshots.none_exists())
}

/// A node that lacks room, and the blank page that it shares its cells with.
#[derive(Clone, Copy)]
struct Split {
    level: u8,
    full: PageHandle,
    new: PageHandle,
    new_number: PageNo,
}

/// Commits at most one mini-transaction towards room for `incoming` in its node at `level`.
fn split(writer: &Writer<'_>, level: u8, incoming: Incoming<'_>) -> Result<()> {
    let (pages, target) = (writer.pages, incoming.target());
    let read = descend(pages, target, level, Side::From, Heat::Warm)?;
    let parent_level = level.checked_add(1).ok_or_else(|| unexpected_page(pages, read.id))?;
    if Node::new(read.view()).is_all_dead() {
        return all_dead::unmark(writer, target);
    }
    let Some(free) = find_free(writer, 1)? else { return Ok(()) };
    let new_number = free.extent.first;

    let mut plan = LatchPlan::default();
    let full = plan.add(&read);
    let new = plan.add_blank(pages, new_number.id(), Heat::Warm)?;
    let parent = if read.id == PageNo::ROOT.id() {
        None
    } else {
        Some(plan.add(&descend(pages, target, parent_level, Side::From, Heat::Warm)?))
    };
    plan.add_maps(pages, free.extent)?;

    let mut mtr = MiniTransaction::new(writer);
    let is_still_needed = mtr.latch(&plan)?
        && mtr.allocate(free)?
        && mtr.node(full).covers(level, target)
        && parent.is_none_or(|parent| mtr.node(parent).covers(parent_level, target))
        && !mtr.node(full).is_all_dead()
        && !incoming.fits(mtr.node(full));
    if !is_still_needed {
        return Ok(());
    }
    let node = mtr.verified_node(full, level)?;
    let split_pages = Split { level, full, new, new_number };
    let Some(parent) = parent else { return grow_root(mtr, split_pages) };

    let Some(SplitPoint { keep, fence }) = split_point::choose(node, incoming) else {
        return match incoming {
            Incoming::Writes([first, ..]) if node.provisional_versions_of(first.key).next().is_some() => {
                drop(mtr);
                wait_for_rival(writer, first)
            }
            _ => Err(mtr.unexpected(full)),
        };
    };
    let whole_key = [node.prefix(), fence.key].concat();
    let fence = VersionKey { key: &whole_key, stamp: fence.stamp };
    if !Incoming::Link(fence).fits(mtr.node(parent)) {
        drop(mtr);
        return split(writer, parent_level, Incoming::Link(fence));
    }
    divide(mtr, split_pages, parent, keep, fence)
}

/// Moves the root's contents to the new page, and makes that its only child.
fn grow_root(mut mtr: MiniTransaction<'_>, split: Split) -> Result<()> {
    let contents = *mtr.page(split.full);
    let mut root = [0; PAGE_SIZE];
    NodeBuilder::new(&mut root, split.level + 1, VersionKey::LOWEST, None)
        .push_child(VersionKey::LOWEST, split.new_number)
        .expect("an empty page has room for a link");
    mtr.redo(split.full).node_image(&root);
    mtr.redo(split.new).node_image(&contents);
    mtr.commit()?;
    Ok(())
}

/// Moves all but the first `keep` cells to the new page, and links that into `parent` at `fence`.
fn divide(
    mut mtr: MiniTransaction<'_>,
    split: Split,
    parent: PageHandle,
    keep: usize,
    fence: VersionKey<'_>,
) -> Result<()> {
    let node = mtr.node(split.full);
    let mut right = [0; PAGE_SIZE];
    let mut builder = NodeBuilder::new(&mut right, split.level, fence, node.upper());
    builder.continue_streak(node, keep);
    builder.copy(node, keep..node.count()).ok_or_else(|| mtr.unexpected(split.full))?;
    let link_index = mtr.node(parent).seek(fence);
    let link_fence = VersionKey { key: mtr.node(parent).suffix_of(fence.key), stamp: fence.stamp };

    mtr.redo(split.full).truncate(keep, fence);
    mtr.redo(split.new).node_image(&right);
    mtr.redo(parent).insert_link(link_index, link_fence, split.new_number);
    kill_point!("tree.splitting");
    mtr.commit()?;
    Ok(())
}
