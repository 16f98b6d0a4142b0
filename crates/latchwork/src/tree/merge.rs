//! Merging a sparse page with its neighbour, and freeing the other.

use super::edit::Builder;
use super::gate::Writer;
use super::node::{CAPACITY, Node, Still, Target};
use super::search::Side;
use super::space::{Extent, PageNo};
use super::step::{Step, Want, Wants};
use crate::Result;
use crate::os::kill_point;
use crate::pool::{Heat, PAGE_SIZE};

/// A page with more room than this looks for a neighbour.
const SPARSE: usize = CAPACITY / 2;
/// A merge leaves at least this much room, so that the next write does not undo it.
const SLACK: usize = CAPACITY / 8;

impl Writer<'_> {
    /// Merges the lowest sparse page on the way to `target` that it can. True if there was one.
    pub(super) fn merge_around(self, target: Target<'_>) -> Result<bool> {
        for level in 0..u8::MAX {
            let page = self.descend(target, level, Side::From, Heat::Cold)?;
            if page.id == PageNo::ROOT.id() {
                return self.shrink_root().map(|()| false);
            }
            // Not validated: a wrong guess costs one step, or leaves one page sparse.
            if Node(page.view()).free() <= SPARSE {
                break;
            }
            if self.merge(target, level, false)? || self.merge(target, level, true)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Merges the page of `target` with the one before it, or after it. True if it did.
    fn merge(self, target: Target<'_>, level: u8, with_next: bool) -> Result<bool> {
        let parent = self.descend(target, level + 1, Side::From, Heat::Warm)?;
        let node = Node(parent.view());
        let index = (node.seek_past(target) + usize::from(with_next)).saturating_sub(1);
        let is_pair = node.level() == Some(level + 1) && (1..node.count()).contains(&index);
        let pair = [node.child(index.saturating_sub(1)), node.child(index)];
        if !is_pair || !parent.is_valid() {
            return Ok(false);
        }
        let glances = pair.map(|page| self.pages().glance(page.id(), Heat::Warm));
        if !parent.is_valid() {
            return Ok(false);
        }
        let [left, right] = glances;
        let (left, right) = (left?, right?);
        let (left_node, right_node) = (Node(left.view()), Node(right.view()));
        let needed_slack =
            if left_node.count().min(right_node.count()) <= usize::from(level > 0) { 0 } else { SLACK };
        if needed_slack > 0 && left_node.free() + right_node.free() < CAPACITY / 2 {
            return Ok(false);
        }
        let mut wants = Wants::from_iter([&parent, &left, &right].map(Want::from));
        self.want_maps(Extent::one(pair[1]), &mut wants)?;
        let mut step = Step::new(self);
        if !step.latch(&wants)? || !step.is_as_seen(0, &parent) {
            return Ok(false);
        }
        let (left, right, mut merged) = (step.node(1), step.node(2), [0; PAGE_SIZE]);
        if !left.is_well_formed() || !right.is_well_formed() {
            return Err(self.malformed(pair[usize::from(left.is_well_formed())].id()));
        }
        let mut builder = Builder::new(&mut merged, level, left.lower(), right.upper());
        let fits = builder
            .copy(left, 0..left.count())
            .and_then(|()| builder.copy(right, 0..right.count()))
            .is_some();
        if !fits || Still::new(&merged).free() < needed_slack {
            return Ok(false);
        }
        step.change(0).1.remove(&[index as u16]);
        step.change(1).1.node_image(&merged);
        step.change(2).1.free_image();
        step.free(Extent::one(pair[1]));
        kill_point!("tree.merging");
        Ok(step.commit()?.is_some())
    }

    /// Has a root with one child take that child's place.
    fn shrink_root(self) -> Result<()> {
        loop {
            let root = self.pages().glance(PageNo::ROOT.id(), Heat::Warm)?;
            let node = Node(root.view());
            let (is_lone, child) = (node.level() > Some(0) && node.count() == 1, node.child(0));
            if !is_lone || !root.is_valid() {
                return Ok(());
            }
            let below = self.pages().glance(child.id(), Heat::Warm);
            if !root.is_valid() {
                return Ok(());
            }
            let mut wants = Wants::from_iter([&root, &below?].map(Want::from));
            self.want_maps(Extent::one(child), &mut wants)?;
            let mut step = Step::new(self);
            if !step.latch(&wants)? || !step.is_as_seen(0, &root) {
                return Ok(());
            }
            let contents = *step.page(1);
            step.change(0).1.node_image(&contents);
            step.change(1).1.free_image();
            step.free(Extent::one(child));
            if step.commit()?.is_none() {
                return Ok(());
            }
        }
    }
}
