//! Judging one node by itself and by what its parent says of it. It reads only what it is given.

use crate::log::Lsn;
use crate::tree::page::cell::{NOW, VersionKey};
use crate::tree::page::node::StableNode;

/// What a node's parent says of it.
#[derive(Clone, Copy)]
pub struct Expected<'k> {
    /// `None` for the root.
    pub level: Option<u8>,
    pub lower: VersionKey<'k>,
    pub upper: Option<VersionKey<'k>>,
}

/// What is wrong with a node, whose cells lie at `places` in the tree's order.
pub fn fault_in(
    node: StableNode<'_>,
    places: &[VersionKey<'_>],
    expected: Expected<'_>,
    is_link_marked: bool,
    log_end: Lsn,
) -> Option<&'static str> {
    if !node.is_well_formed() || (!node.is_leaf() && places.is_empty()) {
        return Some("is malformed");
    }
    if expected.level.is_some() && node.level() != expected.level {
        return Some("is at the wrong level");
    }
    if node.lower() != expected.lower || node.upper() != expected.upper {
        return Some("has other fences than its parent gives it");
    }
    let has_unmarked_link =
        || !node.is_leaf() && !(0..node.count()).all(|index| node.is_link_all_dead(index));
    if node.is_all_dead() != is_link_marked || is_link_marked && has_unmarked_link() {
        return Some("has other marks than its links");
    }
    if node.is_leaf() && places.iter().any(|place| place.stamp > log_end && place.stamp <= NOW) {
        return Some("has a version newer than the log");
    }
    let is_within_fences = |place: &VersionKey<'_>| {
        expected.lower.order(*place).is_le() && expected.upper.is_none_or(|upper| place.order(upper).is_lt())
    };
    let is_ascending = places.is_sorted_by(|earlier, later| earlier.order(*later).is_lt());
    if !is_ascending || !places.iter().all(is_within_fences) {
        return Some("has keys out of order");
    }
    None
}
