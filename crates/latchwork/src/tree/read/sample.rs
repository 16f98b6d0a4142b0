//! Choosing a few leaves that stand for all those of a range, from which its size can be estimated.
//!
//! The range is cut at the separators of each level in turn, and thinned. The result is in keys, so a change of the tree
//! meanwhile only makes it a worse sample. It touches only the pool.

use std::ops::Range;

use super::fetch::copy_page;
use super::search::{Side, descend};
use crate::Result;
use crate::pool::{Heat, PAGE_SIZE, PoolClient};
use crate::tree::page::cell::VersionKey;
use crate::tree::page::node::{LEAF, Node, StableNode};

const SAMPLED_INNER_NODES: usize = 48;
const SAMPLED_LEAVES: usize = 192;

/// Some keys, which stand for `weight` times as many.
#[derive(Clone)]
pub struct Stretch {
    pub keys: Range<Vec<u8>>,
    pub weight: f64,
}

/// Stretches of about a leaf each. If `keys` have few leaves, that is all of them.
pub fn leaves(pages: PoolClient<'_>, keys: Range<Vec<u8>>) -> Result<Vec<Stretch>> {
    let root = descend(pages, VersionKey::newest(&keys.start), u8::MAX, Side::From, Heat::Warm)?;
    let (height, mut stretches) =
        (Node::new(root.view()).level().unwrap_or(LEAF), vec![Stretch { keys, weight: 1.0 }]);
    for level in (LEAF + 1..=height).rev() {
        let mut children = Vec::new();
        stretches.into_iter().try_for_each(|stretch| cut(pages, stretch, level, &mut children))?;
        stretches = thin(children, if level == LEAF + 1 { SAMPLED_LEAVES } else { SAMPLED_INNER_NODES });
    }
    Ok(stretches)
}

/// Cuts `rest` at the separators of the node at `level` in which it begins.
fn cut(pages: PoolClient<'_>, mut rest: Stretch, level: u8, parts: &mut Vec<Stretch>) -> Result<()> {
    let (mut copy, mut separator) = ([0; PAGE_SIZE], Vec::new());
    let read = descend(pages, VersionKey::newest(&rest.keys.start), level, Side::From, Heat::Warm)?;
    copy_page(pages, read.id, Heat::Warm, &mut copy)?;
    let node = StableNode::new(&copy);
    for index in 1..if node.level() == Some(level) { node.count() } else { 0 } {
        node.copy_lower_of_link(index, &mut separator);
        if rest.keys.start < separator && separator < rest.keys.end {
            let start = std::mem::replace(&mut rest.keys.start, separator.clone());
            parts.push(Stretch { keys: start..separator.clone(), weight: rest.weight });
        }
    }
    parts.push(rest);
    Ok(())
}

/// Keeps the two at the ends, which may be far smaller than the others, and `most` of those between, evenly spread.
fn thin(all: Vec<Stretch>, most: usize) -> Vec<Stretch> {
    let [first, between @ .., last] = &all[..] else { return all };
    if between.len() <= most {
        return all;
    }
    let stand_in = |part: usize| {
        let group = &between[part * between.len() / most..(part + 1) * between.len() / most];
        Stretch { keys: group[group.len() / 2].keys.clone(), weight: group.iter().map(|it| it.weight).sum() }
    };
    [first.clone()].into_iter().chain((0..most).map(stand_in)).chain([last.clone()]).collect()
}
