//! Making room in a leaf by handing some of its cells to a neighbour, as SQLite does. With splits alone, random
//! inserts leave leaves 69% full; with this, over 85%.
//!
//! Rules:
//! 1. Only two children of one parent trade cells, neither of them marked all dead, and never within a key.
//! 2. One mini-transaction moves the cells and the fence between them. It logs only the cells that move.
//! 3. Both leaves then have room for all that the commit writes to them, so that cells never go back and forth.
//! 4. Shifting is never needed, so where it is awkward it gives up, and the leaf is split.
//!
//! It touches two leaves and their parent.

use std::ops::Range;

use super::change::{LeafBatch, Write};
use super::latch_plan::{LatchPlan, PageHandle};
use super::mtr::MiniTransaction;
use super::split_point::{self, Incoming, Neighbour, SplitPoint};
use super::writer::Writer;
use crate::Result;
use crate::os::kill_point;
use crate::pool::{Heat, OptimisticRead, PAGE_SIZE};
use crate::tree::features::SHIFTS;
use crate::tree::page::cell::{CELL_OVERHEAD, Cell, LINK_SIZE, VersionKey, common_prefix};
use crate::tree::page::edit::NodeBuilder;
use crate::tree::page::node::{CAPACITY, LEAF, Node, StableNode};
use crate::tree::read::search::{Side, descend, link_towards};

/// With less room than this between two leaves, the next writes would only shift again.
const LEAST_ROOM: usize = CAPACITY / 32;

/// Makes room for those of `writes` that belong in the leaf of the first. `pending` are all that their commit has
/// yet to write. False if the leaf should be split instead.
pub fn shift(
    writer: &Writer<'_>,
    leaf: &OptimisticRead<'_>,
    writes: &[Write<'_>],
    pending: &[Write<'_>],
) -> Result<bool> {
    let (pages, target) = (writer.pages, writes[0].target());
    // Nothing that is read here counts until the pages are latched.
    let node = Node::new(leaf.view());
    let (size, free) = (LeafBatch::take(node, writes, CAPACITY).size, node.free());
    // A split leaves a full leaf behind keys that arrive in order.
    if !(free + 1..=CAPACITY).contains(&size) || split_point::continues_streak(node, node.seek(target)) {
        return Ok(false);
    }
    let parent_read = descend(pages, target, LEAF + 1, Side::From, Heat::Warm)?;
    let parent = Node::new(parent_read.view());
    let index = link_towards(parent, target, Side::From);
    if parent.level() != Some(LEAF + 1) {
        return Ok(false);
    }
    let child = |index: usize| {
        let number = parent.child(index).filter(|_| index < parent.count() && parent_read.is_valid())?;
        // A damaged neighbour is for its own readers to report.
        Some((index, pages.read_optimistic(number.id(), Heat::Warm).ok()?))
    };
    let room_in = |(_, read): &(usize, OptimisticRead<'_>)| Node::new(read.view()).free();
    let roomiest =
        [index.checked_sub(1), Some(index + 1)].into_iter().flatten().filter_map(child).max_by_key(room_in);
    let has_room = |other: &_| room_in(other) + free >= size.max(LEAST_ROOM);
    let (Some((_, leaf)), Some((other_index, other))) = (child(index), roomiest.filter(has_room)) else {
        return Ok(false);
    };

    pages.enable_features(SHIFTS)?;
    let mut plan = LatchPlan::default();
    let trio = Trio { parent: plan.add(&parent_read), full: plan.add(&leaf), other: plan.add(&other) };
    let mut mtr = MiniTransaction::new(writer);
    if leaf.id == other.id || !mtr.latch(&plan)? {
        return Ok(false);
    }
    let parent = mtr.node(trio.parent);
    let links_to = |index, read: &OptimisticRead<'_>| {
        parent.is_in_heap(index) && parent.child(index).is_some_and(|child| child.id() == read.id)
    };
    if !parent.covers(LEAF + 1, target)
        || !links_to(index, &leaf)
        || !links_to(other_index, &other)
        || !mtr.node(trio.full).covers(LEAF, target)
    {
        return Ok(true);
    }
    if Incoming::Writes(writes).fits(mtr.node(trio.full)) {
        return Ok(true);
    }
    move_cells(mtr, trio, (index, other_index), writes, pending)
}

#[derive(Clone, Copy)]
struct Trio {
    parent: PageHandle,
    full: PageHandle,
    other: PageHandle,
}

fn move_cells(
    mut mtr: MiniTransaction<'_>,
    trio: Trio,
    (index, other_index): (usize, usize),
    writes: &[Write<'_>],
    pending: &[Write<'_>],
) -> Result<bool> {
    let (parent, full, other) =
        (mtr.node(trio.parent), mtr.verified_node(trio.full, LEAF)?, mtr.node(trio.other));
    let (is_next, link_index) = (other_index > index, index.max(other_index));
    let (left, right) = if is_next { (full, other) } else { (other, full) };
    let old_link = parent.cell(link_index).in_heap();
    if old_link.end > parent.heap_end() || old_link.len() > parent.used() {
        return Err(mtr.unexpected(trio.parent));
    }
    let may_trade = !full.is_all_dead() && !other.is_all_dead() && left.upper() == Some(right.lower());
    if !may_trade || !other.is_leaf() || !other.is_well_formed() {
        return Ok(false);
    }
    let incoming = size_between(pending, other.lower(), other.upper(), other.prefix_len());
    let neighbour = Neighbour { is_next, spare: other.free().saturating_sub(incoming) };
    let Some(SplitPoint { keep, fence }) = split_point::choose_shift(full, writes, neighbour) else {
        return Ok(false);
    };
    let whole_key = [full.prefix(), fence.key].concat();
    let fence = VersionKey::newest(&whole_key);

    let (before, after) = (0..keep, keep..full.count());
    let (all_other, none) = (0..other.count(), 0..0);
    let (other_left, other_right) = if is_next { (none, all_other) } else { (all_other, none) };
    let fit = fits(left.lower(), Some(fence), [(full, before.clone()), (other, other_left)], pending)
        && fits(fence, right.upper(), [(full, after.clone()), (other, other_right)], pending)
        && CELL_OVERHEAD + parent.suffix_of(fence.key).len() + LINK_SIZE
            <= parent.free() + parent.cell(link_index).size();
    let mut moved = [0; PAGE_SIZE];
    let is_built = fit
        && match is_next {
            true => NodeBuilder::new(&mut moved, LEAF, fence, full.upper()).copy(full, after).is_some(),
            false => {
                NodeBuilder::new(&mut moved, LEAF, full.lower(), Some(fence)).copy(full, before).is_some()
            }
        };
    let Some(right_number) = parent.child(link_index).filter(|_| is_built) else { return Ok(false) };
    let link_fence = VersionKey::newest(&whole_key[whole_key.len() - parent.suffix_of(fence.key).len()..]);

    if is_next {
        mtr.redo(trio.full).truncate(keep, fence);
    } else {
        mtr.redo(trio.full).truncate_front(keep, fence);
    }
    mtr.redo(trio.other).absorb(&moved);
    mtr.redo(trio.parent).remove(&[link_index as u16]);
    mtr.redo(trio.parent).insert_link(link_index, link_fence, right_number);
    kill_point!("tree.shifting");
    mtr.commit().map(|_| true)
}

/// Whether a leaf with these fences holds some cells of two others, and its share of `pending`.
fn fits(
    lower: VersionKey<'_>,
    upper: Option<VersionKey<'_>>,
    sources: [(StableNode<'_>, Range<usize>); 2],
    pending: &[Write<'_>],
) -> bool {
    let upper_key = upper.map(|upper| upper.key).unwrap_or_default();
    let prefix_len = common_prefix(lower.key, upper_key);
    let size_of = |(leaf, indexes): (StableNode<'_>, Range<usize>)| {
        // Only a damaged key is shorter than the prefix.
        let size_of = |cell: Cell| {
            let suffix_len = (leaf.prefix_len() + cell.key.len()).checked_sub(prefix_len);
            CELL_OVERHEAD + suffix_len.unwrap_or(CAPACITY) + cell.meta.value_len()
        };
        indexes.map(|index| size_of(leaf.cell(index))).sum::<usize>()
    };
    let cells: usize = sources.into_iter().map(size_of).sum();
    lower.key.len() + upper_key.len() + cells + size_between(pending, lower, upper, prefix_len) <= CAPACITY
}

/// What those of `writes` that lie between two fences would take in a leaf, as far as a page.
fn size_between(
    writes: &[Write<'_>],
    lower: VersionKey<'_>,
    upper: Option<VersionKey<'_>>,
    prefix_len: usize,
) -> usize {
    let from_lower = &writes[writes.partition_point(|write| write.target().order(lower).is_lt())..];
    let within =
        from_lower.iter().take_while(|write| upper.is_none_or(|upper| write.target().order(upper).is_lt()));
    within
        .take(CAPACITY / CELL_OVERHEAD + 1)
        .map(|write| write.size_without_key() + write.key.len().saturating_sub(prefix_len))
        .sum()
}
