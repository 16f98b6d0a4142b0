//! Descending from the root to the node that covers a key, by optimistic lock coupling.
//!
//! Rules:
//! 1. A descent takes no latch. It begins to read a child, and then confirms the parent; if that has
//!    changed, it starts again from the root.
//! 2. Each child is one level below its parent, so even a damaged tree has no endless path.
//!
//! It touches only the pool.

use super::fetch::unexpected_page;
use crate::Result;
use crate::pool::{Heat, OptimisticRead, PoolClient};
use crate::tree::page::address::PageNo;
use crate::tree::page::cell::VersionKey;
use crate::tree::page::node::{CACHE_LINE, LEAF, Node};

/// The lines after a node's first that most of its slots lie in.
const PREFETCHED_LINES: usize = 8;

/// Which node a descent wants when its target is exactly a fence.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// The one that begins there.
    From,
    /// The one that ends there.
    Before,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    /// That on which a walk enters its next leaf.
    pub fn side(self) -> Side {
        match self {
            Self::Forward => Side::From,
            Self::Backward => Side::Before,
        }
    }

    /// Whether a walk comes to `one` before `other`.
    pub fn is_before(self, one: VersionKey<'_>, other: VersionKey<'_>) -> bool {
        match self {
            Self::Forward => one.order(other).is_lt(),
            Self::Backward => one.order(other).is_gt(),
        }
    }
}

#[inline]
pub fn find_leaf<'a>(pages: PoolClient<'a>, target: VersionKey<'_>) -> Result<OptimisticRead<'a>> {
    descend(pages, target, LEAF, Side::From, Heat::Warm)
}

/// The node at `level` that covers `target`, or the root if that is lower. It covers it for as long
/// as the optimistic read is valid. `leaf_heat` is for a leaf alone: inner pages are always warm.
#[inline]
pub fn descend<'a>(
    pages: PoolClient<'a>,
    target: VersionKey<'_>,
    level: u8,
    side: Side,
    leaf_heat: Heat,
) -> Result<OptimisticRead<'a>> {
    'restart: loop {
        let mut read = pages.read_optimistic(PageNo::ROOT.id(), Heat::Warm)?;
        let mut expected_level = None;
        loop {
            let node = Node::new(read.view());
            let found_level = match node.level() {
                Some(found) if expected_level.is_none_or(|expected| found == expected) => found,
                _ if read.is_valid() => return Err(unexpected_page(pages, read.id)),
                _ => continue 'restart,
            };
            if found_level <= level {
                return Ok(read);
            }
            let child = child_towards(node, target, side);
            if !read.is_valid() {
                continue 'restart;
            }
            let Some(child) = child else { return Err(unexpected_page(pages, read.id)) };
            let child_level = found_level - 1;
            let child_read =
                pages.read_optimistic(child.id(), if child_level == LEAF { leaf_heat } else { Heat::Warm });
            // Even an error counts only if the child was still the child: it may be freed.
            if !read.is_valid() {
                continue 'restart;
            }
            read = child_read?;
            expected_level = Some(child_level);
            // The slots are searched in an order that the processor cannot foresee.
            for line in 0..PREFETCHED_LINES {
                read.view().prefetch((line + 1) * CACHE_LINE);
            }
        }
    }
}

/// The index of the link that leads to `target`.
#[inline(always)]
pub fn link_towards(inner: Node<'_>, target: VersionKey<'_>, side: Side) -> usize {
    let next_child = match side {
        Side::From => inner.seek_past(target),
        Side::Before => inner.seek(target),
    };
    next_child.saturating_sub(1)
}

#[inline(always)]
fn child_towards(inner: Node<'_>, target: VersionKey<'_>, side: Side) -> Option<PageNo> {
    inner.child(link_towards(inner, target, side))
}

/// A descent that has stopped short of its leaf, while that comes into the processor's cache.
pub struct Prefetched<'a> {
    parent: OptimisticRead<'a>,
    leaf: PageNo,
}

impl<'a> Prefetched<'a> {
    pub fn begin(pages: PoolClient<'a>, target: VersionKey<'_>) -> Result<Option<Self>> {
        let parent = descend(pages, target, LEAF + 1, Side::From, Heat::Warm)?;
        let node = Node::new(parent.view());
        let leaf = child_towards(node, target, Side::From).filter(|_| node.level() == Some(LEAF + 1));
        Ok(leaf.inspect(|leaf| pages.prefetch(leaf.id())).map(|leaf| Self { parent, leaf }))
    }

    /// What `find_leaf` would give. `None` if the tree has changed, or that has an error to report.
    pub fn finish(self, pages: PoolClient<'a>) -> Option<OptimisticRead<'a>> {
        let read = self.parent.is_valid().then(|| pages.read_optimistic(self.leaf.id(), Heat::Warm))?.ok()?;
        (Node::new(read.view()).is_leaf() && self.parent.is_valid()).then_some(read)
    }
}
