//! Reading ahead of a walk that has had to wait for the disk. Leaves that follow each other seldom do so in the
//! file, so the kernel cannot guess them.
//!
//! These are hints, so nothing here is validated, and nothing fails. It touches only the pool.

use std::ops::Range;

use super::search::{Direction, descend, link_towards};
use crate::pool::{Heat, PoolClient};
use crate::tree::page::cell::VersionKey;
use crate::tree::page::node::{LEAF, Node, StableNode};

/// Of a long value, the kernel's own read-ahead sees to the rest.
const PAGES_PER_VALUE: usize = 8;

/// Up to `most` leaves from the one that is entered at `from`, within their parent. Returns how many.
pub fn leaves(pages: PoolClient<'_>, from: VersionKey<'_>, direction: Direction, most: usize) -> usize {
    let Ok(read) = descend(pages, from, LEAF + 1, direction.side(), Heat::Warm) else { return 0 };
    let parent = Node::new(read.view());
    let index = link_towards(parent, from, direction.side());
    let indexes = match direction {
        Direction::Forward => index..parent.count().min(index + most),
        Direction::Backward => (index + 1).saturating_sub(most)..index + 1,
    };
    if parent.level() == Some(LEAF + 1) {
        children(pages, parent, indexes.clone());
    }
    indexes.len()
}

pub fn children(pages: PoolClient<'_>, inner: Node<'_>, indexes: Range<usize>) {
    pages.read_ahead(indexes.filter_map(|index| Some(inner.child(index)?.id())));
}

/// The overflow values of some cells.
pub fn values(pages: PoolClient<'_>, leaf: StableNode<'_>, indexes: Range<usize>) {
    let cells = indexes.map(|index| leaf.cell(index)).filter(|cell| cell.meta.is_overflow());
    let starts = cells.flat_map(|cell| leaf.overflow(&cell).extent().pages().take(PAGES_PER_VALUE));
    pages.read_ahead(starts.map(|page| page.id()));
}
