//! Splitting a page. Each split is a step of its own, taken before the write that needs it.
//!
//! The root never moves: it grows by handing its contents to a new child.

use std::ops::Range;

use super::edit::Builder;
use super::gate::Writer;
use super::node::{CAPACITY, LAST_INSERT, NEWEST, Node, OVERHEAD, RUN, Still, Target, common_prefix};
use super::search::Side;
use super::space::PageNo;
use super::step::{Step, Want, Wants};
use super::writes::{self, Write};
use crate::Result;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::{Glance, Heat, PAGE_SIZE};

/// How full keys that arrive in order leave a leaf. The rest is for new versions: without it, the
/// first update splits each leaf, and under an old snapshot both halves split again.
const FILL: usize = CAPACITY / 20 * 19;

/// What a page must make room for.
#[derive(Clone, Copy)]
enum Incoming<'i> {
    Writes(&'i [Write<'i>]),
    /// A child with this lower fence.
    Link(Target<'i>),
}

impl<'i> Incoming<'i> {
    fn target(self) -> Target<'i> {
        match self {
            Self::Writes(writes) => writes[0].target(),
            Self::Link(fence) => fence,
        }
    }

    fn fits(self, node: Still<'_>) -> bool {
        node.free()
            >= match self {
                Self::Writes(writes) => writes::group(*node, writes, CAPACITY).1,
                Self::Link(fence) => OVERHEAD + node.suffix_of(fence.key).len() + 4,
            }
    }
}

/// A cell that is in the page, or is about to be. Keys here lack the page's prefix.
struct Item<'i> {
    key: &'i [u8],
    stamp: Lsn,
    size: usize,
    stored: bool,
}

/// Where a page is cut: how many stored cells stay, and the fence, past the page's prefix.
struct Cut<'i> {
    keep: usize,
    fence: Target<'i>,
}

/// The page's cells and the incoming ones, in order, and the range of items that the latter span.
fn items<'i>(node: Still<'i>, incoming: Incoming<'i>) -> (Vec<Item<'i>>, Range<usize>) {
    let stored = |index| {
        let cell = node.cell(index);
        Item { size: cell.size(), stamp: cell.stamp, key: node.bytes(cell.key), stored: true }
    };
    let suffix = |key: &'i [u8]| key.get(node.prefix_len()..).unwrap_or_default();
    let new: Vec<_> = match incoming {
        Incoming::Writes(all) => writes::group(*node, all, 3 * CAPACITY / 2)
            .0
            .iter()
            .map(|write| (write.target(), write.size_in(*node)))
            .collect(),
        Incoming::Link(fence) => vec![(fence, OVERHEAD + suffix(fence.key).len() + 4)],
    };
    let (mut items, mut next) = (Vec::with_capacity(node.count() + new.len()), 0);
    for &(target, size) in &new {
        let before = node.seek(target).max(next);
        items.extend((next..before).map(stored));
        items.push(Item { key: suffix(target.key), stamp: target.stamp, size, stored: false });
        next = before;
    }
    let span = items.iter().position(|item| !item.stored).unwrap_or(0)..items.len();
    items.extend((next..node.count()).map(stored));
    (items, span)
}

/// Chooses where to cut. `hidden` says which stamp is that of an unfinished large commit.
fn choose<'i>(node: Still<'i>, incoming: Incoming<'i>, hidden: impl Fn(Lsn) -> bool) -> Option<Cut<'i>> {
    let (items, new) = items(node, incoming);
    let is_leaf = node.level() == Some(0);
    let (lower, upper, prefix) = (node.lower().key, node.upper().map(|upper| upper.key), node.prefix_len());
    // Keys that arrive in order leave nearly full pages behind them, not half-full.
    let run = node.0.u8_at(RUN);
    let at_end = new.end == items.len() && (run >= 2 || node.count() == 0 || upper.is_none());
    let ascending = is_leaf
        && items[new.clone()].iter().all(|item| !item.stored)
        && (at_end || run >= 8 && new.start == node.field(LAST_INSERT) + 1);

    // Sizes and counts: of all items, and of the stored ones.
    let add = |sums: [usize; 4], item: &Item<'_>| {
        let stored = usize::from(item.stored);
        [sums[0] + item.size, sums[1] + 1, sums[2] + stored * item.size, sums[3] + stored]
    };
    let total = items.iter().fold([0; 4], add);
    let (mut left, mut best) = ([0; 4], None::<(usize, Cut<'i>)>);
    for (at, pair) in items.windows(2).enumerate() {
        let (before, after) = (&pair[0], &pair[1]);
        left = add(left, before);
        let within_key = is_leaf && before.key == after.key;
        let fence = match (is_leaf, within_key) {
            (false, _) if after.stored => Target { key: after.key, stamp: after.stamp },
            (true, false) => {
                Target { key: after.key.get(..=common_prefix(before.key, after.key))?, stamp: NEWEST }
            }
            // A key's newest committed version stays where its next one will go.
            (true, true) if before.stored && !hidden(before.stamp) => {
                Target { key: after.key, stamp: Lsn(before.stamp.0.checked_sub(1)?) }
            }
            _ => continue,
        };
        // What each side takes, of all items and of the stored ones, under its own longer prefix.
        let side = |sums: [usize; 4], outer: Option<&[u8]>| {
            let gained =
                outer.map_or(0, |outer| common_prefix(outer.get(prefix..).unwrap_or_default(), fence.key));
            let fences = outer.map_or(0, <[u8]>::len) + prefix + fence.key.len();
            // An inner page's first cell has no key to shorten.
            let saved = |count: usize| count.saturating_sub(usize::from(!is_leaf)) * gained;
            [
                (fences + sums[0]).saturating_sub(saved(sums[1])),
                (fences + sums[2]).saturating_sub(saved(sums[3])),
            ]
        };
        let mut right = std::array::from_fn(|sum| total[sum] - left[sum]);
        if !is_leaf {
            // The fence takes the place of its first cell's key.
            (right[0], right[2]) = (right[0] - after.key.len(), right[2] - after.key.len());
        }
        let ([left_size, left_stored], [right_size, right_stored]) =
            (side(left, Some(lower)), side(right, upper));
        if left_stored.max(right_stored) > CAPACITY {
            continue;
        }
        let balance = left_size.max(right_size) + 4 * fence.key.len().min(64);
        let cost = match at + 1 {
            _ if within_key => 16 * CAPACITY + balance,
            // First part the run from the keys that follow it; then fill the left page.
            cut if ascending && cut == new.end => 0,
            cut if ascending && cut < new.end && left_size <= CAPACITY => 1 + left_size.abs_diff(FILL),
            _ => 2 * CAPACITY + balance,
        };
        if best.as_ref().is_none_or(|(least, _)| cost < *least) {
            best = Some((cost, Cut { keep: left[3], fence }));
        }
    }
    best.map(|(_, cut)| cut)
}

impl<'a> Writer<'a> {
    /// Takes one step towards room for `writes` in the leaf of the first.
    pub(super) fn split_leaf(self, writes: &[Write<'_>]) -> Result<()> {
        self.split(0, Incoming::Writes(writes))
    }

    fn split(self, level: u8, incoming: Incoming<'_>) -> Result<()> {
        let target = incoming.target();
        let page = self.descend(target, level, Side::From, Heat::Warm)?;
        let Some(vacancy) = self.find_free(1)? else { return Ok(()) };
        let extent = vacancy.extent;
        let mut wants = Wants::from_iter([Want::from(&page), self.want_blank(extent.first, Heat::Warm)?]);
        let is_root = page.id == PageNo::ROOT.id();
        if !is_root {
            wants.push(Want::from(&self.descend(target, level + 1, Side::From, Heat::Warm)?));
        }
        self.want_maps(extent, &mut wants)?;
        let mut step = Step::new(self);
        let is_needed = step.latch(&wants)?
            && step.allocate(vacancy)
            && step.node(0).covers(level, target)
            && (is_root || step.node(2).covers(level + 1, target))
            && !incoming.fits(step.node(0));
        match (is_needed, is_root) {
            (false, _) => Ok(()),
            (true, true) => self.grow_root(step, level, extent.first),
            (true, false) => self.cut_in_two(step, &page, level, incoming, extent.first),
        }
    }

    /// `step` holds the root, then the new page.
    fn grow_root(self, mut step: Step<'a>, level: u8, child: PageNo) -> Result<()> {
        let (old, mut new) = (*step.page(0), [0; PAGE_SIZE]);
        Builder::new(&mut new, level + 1, Target::LOWEST, None).push_child(Target::LOWEST, child);
        step.change(0).1.node_image(&new);
        step.change(1).1.node_image(&old);
        step.commit().map(drop)
    }

    /// `step` holds the page, then the new page, then the parent.
    fn cut_in_two(
        self,
        mut step: Step<'a>,
        page: &Glance<'a>,
        level: u8,
        incoming: Incoming<'_>,
        sibling: PageNo,
    ) -> Result<()> {
        let node = step.node(0);
        let cut = choose(node, incoming, |stamp| self.tree.state.gate.hides(stamp));
        let Cut { keep, fence } =
            cut.filter(|_| node.is_well_formed()).ok_or_else(|| self.malformed(page.id))?;
        let key = [node.prefix(), fence.key].concat();
        let fence = Target { key: &key, stamp: fence.stamp };
        if !Incoming::Link(fence).fits(step.node(2)) {
            drop(step);
            return self.split(level + 1, Incoming::Link(fence));
        }
        let mut right = [0; PAGE_SIZE];
        let mut builder = Builder::new(&mut right, level, fence, node.upper());
        builder.continue_run(node, keep);
        builder.copy(node, keep..node.count()).ok_or_else(|| self.malformed(page.id))?;

        step.change(0).1.cut(keep, fence);
        step.change(1).1.node_image(&right);
        let (parent, draft) = step.change(2);
        draft.link(Node::seek(*parent, fence), parent.suffix_of(fence.key), fence.stamp, sibling);
        kill_point!("tree.splitting");
        step.commit().map(drop)
    }
}
