//! Passing over all-dead subtrees, so that a reader does not cross the deletions that an older
//! snapshot pins. `write::all_dead` has the rules of the marks.
//!
//! Rules:
//! 1. Each pass over some links moves on, so even in a damaged tree this ends.
//!
//! It touches only the pool.

use super::fetch::unexpected_page;
use super::search::{Direction, descend, link_towards};
use crate::Result;
use crate::log::Lsn;
use crate::pool::{Heat, OptimisticRead, PoolClient};
use crate::tree::page::cell::{Place, VersionKey};
use crate::tree::page::node::{LEAF, Node};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Skipped {
    Nothing,
    /// The place has been moved.
    Some,
    /// All the way to the limit.
    Everything,
}

/// An inner page that says that something was dead, and changes before anything is written there.
pub struct Passed<'a> {
    pub read: OptimisticRead<'a>,
    /// Whether all its links are marked, and it could be but is not.
    pub lacks_mark: bool,
}

/// Moves `place` past all that is marked dead as of `snapshot`, towards `limit`.
#[cold]
pub fn skip_all_dead<'a>(
    pages: PoolClient<'a>,
    place: &mut Place,
    (direction, limit): (Direction, VersionKey<'_>),
    snapshot: Lsn,
    mut on_passing: impl FnMut(Passed<'a>),
) -> Result<Skipped> {
    let (mut level, mut skipped, mut fence) = (LEAF + 1, Skipped::Nothing, Vec::new());
    while level > LEAF {
        let read = descend(pages, place.as_ref(), level, direction.side(), Heat::Warm)?;
        let node = Node::new(read.view());
        level = level.min(node.level().unwrap_or(LEAF));
        let entered = link_towards(node, place.as_ref(), direction.side());
        if level == LEAF || node.all_dead_since() > snapshot || !node.is_link_all_dead(entered) {
            // A wrong guess only ends the skipping early.
            level = level.saturating_sub(1);
            continue;
        }
        let is_live = |&index: &usize| !node.is_link_all_dead(index);
        let next_live = match direction {
            Direction::Forward => (entered..node.count()).find(is_live),
            Direction::Backward => (0..entered).rfind(is_live),
        };
        let stamp = match (direction, next_live) {
            (Direction::Forward, Some(index)) => Some(node.copy_lower_of_link(index, &mut fence)),
            (Direction::Forward, None) => node.copy_upper(&mut fence),
            (Direction::Backward, index) => {
                Some(node.copy_lower_of_link(index.map_or(0, |at| at + 1), &mut fence))
            }
        };
        let first_link = if direction == Direction::Forward { 0 } else { node.count().saturating_sub(1) };
        let lacks_mark = next_live.is_none() && entered == first_link && !node.is_all_dead();
        if !read.is_valid() {
            continue;
        }
        on_passing(Passed { read, lacks_mark });
        let reached = stamp.map(|stamp| VersionKey { key: &fence, stamp });
        let Some(reached) = reached.filter(|&reached| direction.is_before(reached, limit)) else {
            return Ok(Skipped::Everything);
        };
        if !direction.is_before(place.as_ref(), reached) {
            return Err(unexpected_page(pages, read.id));
        }
        place.set(reached);
        skipped = Skipped::Some;
        level = if next_live.is_some() { level - 1 } else { level.saturating_add(1) };
    }
    Ok(skipped)
}
