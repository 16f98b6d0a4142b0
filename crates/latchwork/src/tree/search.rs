//! Descending the tree, and reading one key.

use super::Access;
use super::node::{Cell, Meta, NEWEST, Node, Target};
use super::space::{Extent, PageNo};
use crate::latch::Mode;
use crate::log::Lsn;
use crate::pool::{Glance, Heat, Page, PageId};
use crate::{Error, Result};

/// Which page a descent wants when its target is exactly a fence.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    From,
    Before,
}

#[derive(Clone, Copy)]
pub enum Value {
    Absent,
    /// It has been copied out.
    Inline,
    /// These pages hold that many bytes, for as long as a snapshot sees them.
    Overflow(Extent, usize),
}

/// The position that must be durable before anyone acts on `cell`.
#[inline]
pub fn sync_needed(cell: &Cell) -> Lsn {
    if cell.meta.has(Meta::DURABLE) { cell.stamp } else { Lsn(0) }
}

impl<'a> Access<'a> {
    #[inline]
    pub(super) fn leaf(self, target: Target<'_>) -> Result<Glance<'a>> {
        self.descend(target, 0, Side::From, Heat::Warm)
    }

    /// The page at `level` that covers `target`, or the root if that is lower. It covers it for as
    /// long as the glance is valid.
    #[inline]
    pub(super) fn descend(self, target: Target<'_>, level: u8, side: Side, heat: Heat) -> Result<Glance<'a>> {
        let pages = self.pages();
        'restart: loop {
            let mut glance = pages.glance(PageNo::ROOT.id(), Heat::Warm)?;
            let mut expected = None;
            loop {
                let node = Node(glance.view());
                let Some(found) =
                    node.level().filter(|&found| expected.is_none_or(|expected| found == expected))
                else {
                    if glance.is_valid() {
                        return Err(self.malformed(glance.id));
                    }
                    continue 'restart;
                };
                if found <= level {
                    return Ok(glance);
                }
                let past = if side == Side::From { node.seek_past(target) } else { node.seek(target) };
                let child = node.child(past.saturating_sub(1));
                if !glance.is_valid() {
                    continue 'restart;
                }
                let below = pages.glance(child.id(), if found == 1 { heat } else { Heat::Warm });
                // Even an error counts only if the child was still the child: it may be freed.
                if !glance.is_valid() {
                    continue 'restart;
                }
                (glance, expected) = (below?, Some(found - 1));
                // The slots are searched in an order that the processor cannot foresee.
                (1..9).for_each(|line| glance.view().prefetch(line * 64));
            }
        }
    }

    /// Starts bringing the leaf of `target` into the processor's cache. A wrong guess does no harm.
    pub(super) fn prefetch_leaf(self, target: Target<'_>) -> Result<()> {
        let node = Node(self.descend(target, 1, Side::From, Heat::Warm)?.view());
        if node.level() == Some(1) {
            self.tree.cache.prefetch(node.child(node.seek_past(target).saturating_sub(1)).id());
        }
        Ok(())
    }

    #[cold]
    pub(super) fn malformed(self, page: PageId) -> Error {
        self.tree.cache.file().damaged(page, "is not the tree page that it should be")
    }

    /// Reads `key` as of a snapshot, or as it is now, into `out`. Also returns the position that
    /// must be durable before the answer is acted on.
    #[inline]
    pub fn get(self, key: &[u8], snapshot: Option<Lsn>, out: &mut Vec<u8>) -> Result<(Value, Lsn)> {
        let target = Target { key, stamp: snapshot.unwrap_or(NEWEST) };
        loop {
            let leaf = self.leaf(target)?;
            let node = Node(leaf.view());
            let index = node.seek(target);
            let mut cell = node.version_of(key, index);
            // The version that an unfinished large commit supersedes is always in the same leaf.
            if cell.as_ref().is_some_and(|cell| self.tree.state.gate.hides(cell.stamp)) {
                if self.tree.has_commit_in_doubt() {
                    drop(self.hold_gate_open()?);
                    continue;
                }
                cell = node.version_of(key, index + 1);
            }
            out.clear();
            let value = match &cell {
                Some(cell) if cell.meta.has(Meta::OVERFLOW) => {
                    let (extent, len) = node.overflow(cell);
                    Value::Overflow(extent, len)
                }
                Some(cell) if !cell.meta.has(Meta::TOMBSTONE) => {
                    node.0.append_to(cell.value(), out);
                    Value::Inline
                }
                _ => Value::Absent,
            };
            if leaf.is_valid() {
                return Ok((value, cell.as_ref().map_or(Lsn(0), sync_needed)));
            }
        }
    }

    /// Copies the page of `glance`. False if it has changed since.
    pub(super) fn copy(self, glance: &Glance<'_>, out: &mut Page) -> bool {
        glance.view().copy_to(0, out);
        glance.is_valid()
    }

    /// Copies a page as it is now, however busy its writers keep it.
    pub(super) fn copy_surely(self, id: PageId, heat: Heat, out: &mut Page) -> Result<()> {
        if !self.copy(&self.pages().glance(id, heat)?, out) {
            *out = *self.pages().latch(id, Mode::Shared, heat)?.page();
        }
        Ok(())
    }
}
