//! Choosing where to split a node, with the cells that are about to come in view.
//!
//! Rules:
//! 1. The cells that are in the node now fit in their halves, under the new fence. The incoming ones
//!    need not: their half is then split again.
//! 2. A key's provisional versions and its newest stamped one stay in the leaf where its next will go.
//! 3. A fence between two keys is as short as it can be. One between two versions of a key is a last
//!    resort, and has a stamp one below that of the newer.
//! 4. Keys that arrive in order leave nearly full leaves behind them, not half-full.
//!
//! It touches only the page that it is given. All keys here lack that page's prefix.

use std::ops::Range;

use super::change::{LeafBatch, Write};
use crate::log::Lsn;
use crate::tree::page::cell::{CELL_OVERHEAD, LINK_SIZE, NOW, SLOT_SIZE, VersionKey, common_prefix};
use crate::tree::page::node::{CAPACITY, Node, StableNode};

/// How full keys that arrive in order leave a leaf. The rest is for new versions: without it, the
/// first update splits each leaf, and under an old snapshot both halves split again.
const ASCENDING_FILL: usize = CAPACITY / 20 * 19;
/// So many bytes of incoming writes are taken into account.
const LOOKAHEAD: usize = 3 * CAPACITY / 2;
/// The streak of insertions that shows keys to be arriving in order: at a leaf's end, and within it.
const STREAK_AT_END: u8 = 2;
const STREAK_WITHIN: u8 = 8;
/// A byte of the fence, which the parent must hold too, counts as so many of imbalance, up to a limit.
const FENCE_BYTE_COST: usize = 4;
const COSTED_FENCE_LEN: usize = 64;

/// What a node must make room for.
#[derive(Clone, Copy)]
pub enum Incoming<'i> {
    Writes(&'i [Write<'i>]),
    /// A child with this lower fence.
    Link(VersionKey<'i>),
}

impl<'i> Incoming<'i> {
    /// Where the first of it goes.
    pub fn target(self) -> VersionKey<'i> {
        match self {
            Self::Writes(writes) => writes[0].target(),
            Self::Link(fence) => fence,
        }
    }

    pub fn fits(self, node: StableNode<'_>) -> bool {
        let size = match self {
            Self::Writes(writes) => LeafBatch::take(*node, writes, CAPACITY).size,
            Self::Link(fence) => link_size(node, fence),
        };
        size <= node.free()
    }
}

fn link_size(node: StableNode<'_>, fence: VersionKey<'_>) -> usize {
    CELL_OVERHEAD + node.suffix_of(fence.key).len() + LINK_SIZE
}

#[derive(PartialEq, Eq, Debug)]
pub struct SplitPoint<'i> {
    /// How many of the node's cells stay in it.
    pub keep: usize,
    pub fence: VersionKey<'i>,
}

/// Chooses where to split. `None` if there is no such place. A sound node that lacks room has one, unless
/// all that it holds is kept together by rule 2.
pub fn choose<'i>(node: StableNode<'i>, incoming: Incoming<'i>) -> Option<SplitPoint<'i>> {
    let Lineup { items, incoming } = Lineup::of(node, incoming);
    let is_ascending = is_ascending(node, &items, incoming.clone());
    let (mut left, mut right) = (Half::default(), Half::of(&items));
    let is_leaf = node.is_leaf();
    let (left_edge, right_edge) = (Edge::of(node, Some(node.lower())), Edge::of(node, node.upper()));
    let mut best: Option<(Cost, SplitPoint<'i>)> = None;
    for cut in 1..items.len() {
        let (before, after) = (&items[cut - 1], &items[cut]);
        left.add(before);
        right.remove(before);
        let is_within_key = is_leaf && before.key == after.key;
        let fence = if !is_leaf {
            // An inner page's new fence is that of a child which it has.
            if !after.is_stored {
                continue;
            }
            VersionKey { key: after.key, stamp: after.stamp }
        } else if is_within_key {
            if !before.is_stored || before.stamp > NOW {
                continue;
            }
            VersionKey { key: after.key, stamp: Lsn(before.stamp.0.checked_sub(1)?) }
        } else {
            VersionKey::newest(after.key.get(..=common_prefix(before.key, after.key))?)
        };

        // In an inner page, the fence takes the place of the key of the right half's first cell.
        let dropped_key = if is_leaf { 0 } else { after.key.len() };
        let left_page = NewPage::between(&left_edge, fence, 0);
        let right_page = NewPage::between(&right_edge, fence, dropped_key);
        if left_page.size(left.stored) > CAPACITY || right_page.size(right.stored) > CAPACITY {
            continue;
        }
        let (left_size, right_size) = (left_page.size(left.all), right_page.size(right.all));
        let imbalance = left_size.max(right_size) + FENCE_BYTE_COST * fence.key.len().min(COSTED_FENCE_LEN);
        let cost = if is_within_key {
            Cost::WithinKey { imbalance }
        } else if is_ascending && cut == incoming.end {
            Cost::AfterAscendingKeys
        } else if is_ascending && cut < incoming.end && left_size <= CAPACITY {
            Cost::FillsLeft { off_by: left_size.abs_diff(ASCENDING_FILL) }
        } else {
            Cost::BetweenKeys { imbalance }
        };
        if best.as_ref().is_none_or(|(least, _)| cost < *least) {
            best = Some((cost, SplitPoint { keep: left.stored.cells, fence }));
        }
    }
    best.map(|(_, point)| point)
}

/// A leaf's neighbour, as far as handing it some cells is concerned.
#[derive(Clone, Copy)]
pub struct Neighbour {
    pub is_next: bool,
    /// The room that it has, less what is about to be written to it.
    pub spare: usize,
}

/// Chooses the place between two keys that leaves a leaf, with `writes` in it, and its neighbour with most nearly
/// the same room. It does not reckon with new fences. `None` if that leaves no room.
pub fn choose_shift<'i>(
    leaf: StableNode<'i>,
    writes: &'i [Write<'i>],
    neighbour: Neighbour,
) -> Option<SplitPoint<'i>> {
    let Lineup { items, .. } = Lineup::of(leaf, Incoming::Writes(writes));
    let all = Half::of(&items).all.bytes;
    let shortfall = all.checked_sub(leaf.free() + leaf.used() + leaf.count() * SLOT_SIZE)?;
    let (mut left, mut best) = (Half::default(), None::<(usize, usize, &[Item<'i>])>);
    for pair in items.windows(2) {
        left.add(&pair[0]);
        let moved = if neighbour.is_next { all - left.all.bytes } else { left.all.bytes };
        if (shortfall..=neighbour.spare).contains(&moved) && pair[0].key != pair[1].key {
            let imbalance = (moved - shortfall).abs_diff(neighbour.spare - moved);
            if best.is_none_or(|(least, ..)| imbalance < least) {
                best = Some((imbalance, left.stored.cells, pair));
            }
        }
    }
    let (_, keep, pair) = best?;
    Some(SplitPoint {
        keep,
        fence: VersionKey::newest(pair[1].key.get(..=common_prefix(pair[0].key, pair[1].key))?),
    })
}

/// How good a place is. An earlier variant beats a later one, and then the smaller number wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Cost {
    /// It parts keys that arrive in order from those that follow them, which comes first.
    AfterAscendingKeys,
    /// It leaves a leaf behind such keys that is so far from `ASCENDING_FILL`.
    FillsLeft {
        off_by: usize,
    },
    BetweenKeys {
        imbalance: usize,
    },
    WithinKey {
        imbalance: usize,
    },
}

/// Whether the items at `incoming` continue keys that arrive in order.
fn is_ascending(node: StableNode<'_>, items: &[Item<'_>], incoming: Range<usize>) -> bool {
    let are_adjacent = items[incoming.clone()].iter().all(|item| !item.is_stored);
    let continues = continues_streak(*node, incoming.start);
    let is_a_load = items[incoming].iter().map(|item| item.size).sum::<usize>() > CAPACITY;
    node.is_leaf() && are_adjacent && (continues || is_a_load)
}

/// Whether an insertion at `index` looks like the next of keys that arrive in order. The leaf may be changing.
pub fn continues_streak(leaf: Node<'_>, index: usize) -> bool {
    let at_end =
        index == leaf.count() && (leaf.streak() >= STREAK_AT_END || leaf.count() == 0 || leaf.is_last());
    at_end || leaf.streak() >= STREAK_WITHIN && index == leaf.last_insert() + 1
}

/// A cell that is in the node, or is about to be.
struct Item<'i> {
    key: &'i [u8],
    stamp: Lsn,
    size: usize,
    is_stored: bool,
}

/// The node's cells and the incoming ones, in order.
struct Lineup<'i> {
    items: Vec<Item<'i>>,
    /// From the first incoming item to the last.
    incoming: Range<usize>,
}

impl<'i> Lineup<'i> {
    fn of(node: StableNode<'i>, incoming: Incoming<'i>) -> Self {
        let stored = |index| {
            let cell = node.cell(index);
            Item { size: cell.size(), stamp: cell.stamp, key: node.bytes(cell.key), is_stored: true }
        };
        let mut items = Vec::with_capacity(node.count() + 1);
        let mut next_stored = 0;
        let mut add_incoming = |target: VersionKey<'i>, size: usize| {
            let stored_before = node.seek(target).max(next_stored);
            items.extend((next_stored..stored_before).map(stored));
            next_stored = stored_before;
            items.push(Item { key: node.suffix_of(target.key), stamp: target.stamp, size, is_stored: false });
        };
        match incoming {
            Incoming::Writes(writes) => {
                for write in LeafBatch::take(*node, writes, LOOKAHEAD).writes {
                    add_incoming(write.target(), write.size_in(*node));
                }
            }
            Incoming::Link(fence) => add_incoming(fence, link_size(node, fence)),
        }
        let incoming = node.seek(incoming.target())..items.len();
        items.extend((next_stored..node.count()).map(stored));
        Self { items, incoming }
    }
}

/// Some cells, and what they take under the old node's prefix.
#[derive(Clone, Copy, Default)]
struct Load {
    bytes: usize,
    cells: usize,
}

/// The items on one side of a place.
#[derive(Default)]
struct Half {
    all: Load,
    /// Those of them that are in the node now.
    stored: Load,
}

impl Half {
    fn of(items: &[Item<'_>]) -> Self {
        let mut half = Self::default();
        for item in items {
            half.add(item);
        }
        half
    }

    fn add(&mut self, item: &Item<'_>) {
        self.all.bytes += item.size;
        self.all.cells += 1;
        if item.is_stored {
            self.stored.bytes += item.size;
            self.stored.cells += 1;
        }
    }

    fn remove(&mut self, item: &Item<'_>) {
        self.all.bytes -= item.size;
        self.all.cells -= 1;
        if item.is_stored {
            self.stored.bytes -= item.size;
            self.stored.cells -= 1;
        }
    }
}

/// What one half takes from the old node, wherever that is split.
struct Edge<'n> {
    /// The key of the fence that it keeps, past the old prefix.
    fence_suffix: &'n [u8],
    /// That fence's whole key, and the old prefix, which the new fence's key begins with.
    fence_bytes: usize,
    /// An inner page's first cell has no key to shorten.
    keyless_cells: usize,
}

impl<'n> Edge<'n> {
    fn of(node: StableNode<'n>, fence: Option<VersionKey<'n>>) -> Self {
        let key = fence.map(|fence| fence.key).unwrap_or_default();
        Self {
            fence_suffix: node.suffix_of(key),
            fence_bytes: key.len() + node.prefix_len(),
            keyless_cells: if node.is_leaf() { 0 } else { 1 },
        }
    }
}

/// The page that one half would get. Its fences are closer, so its prefix may be longer.
struct NewPage {
    fence_bytes: usize,
    /// What each key loses to the longer prefix.
    prefix_gain: usize,
    keyless_cells: usize,
    /// The length of the key that its first cell gives up.
    dropped_key: usize,
}

impl NewPage {
    fn between(edge: &Edge<'_>, new_fence: VersionKey<'_>, dropped_key: usize) -> Self {
        Self {
            fence_bytes: edge.fence_bytes + new_fence.key.len(),
            prefix_gain: common_prefix(edge.fence_suffix, new_fence.key),
            keyless_cells: edge.keyless_cells,
            dropped_key,
        }
    }

    /// How much of `CAPACITY` it would use with these cells.
    fn size(&self, load: Load) -> usize {
        let saved = self.dropped_key + load.cells.saturating_sub(self.keyless_cells) * self.prefix_gain;
        (self.fence_bytes + load.bytes).saturating_sub(saved)
    }
}

#[cfg(test)]
mod tests;
