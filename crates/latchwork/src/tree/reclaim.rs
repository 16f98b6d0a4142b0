//! Checkpoints, and giving the space of free pages back to the filesystem.
//!
//! Rules:
//! 1. The redo point is the visible end: every change before it has marked its pages dirty.
//! 2. A page's space goes back only if it was free at a redo point that is now durable. Redo then
//!    never reads it: any later life of it begins with an image.
//! 3. A hole is made only under the page's map, while that still shows it free. Whoever claimed the
//!    space before that, and allocates the page after, sees a new era and claims it again.

use std::sync::atomic::Ordering::Relaxed;

use super::space::{self, GROUP, map_id};
use super::{Access, Tree};
use crate::Result;
use crate::latch::{Guard, Mode};
use crate::os::kill_point;
use crate::pool::{BLOCK, Heat, PAGE_SIZE, Page, PageId};

/// Fewer loose pages than this are likely to be used again, and not worth the system calls.
const WORTH_RETURNING: u64 = 512;
/// How many holes are made under one hold of a map, which keeps allocation waiting.
const HOLES_AT_ONCE: usize = 16;

impl Tree {
    pub fn has_space_to_return(&self) -> bool {
        self.state.space.loose.load(Relaxed) >= WORTH_RETURNING
    }
}

impl Access<'_> {
    /// Writes every dirty page, and drops the log before them, keeping `spare` bytes of it for
    /// reuse. With `return_space`, also gives free pages back. One client at a time.
    pub fn checkpoint(self, spare: u64, return_space: bool, go_on: &dyn Fn() -> bool) -> Result<()> {
        self.checkpoint_holding(None, spare, return_space, go_on)
    }

    /// Tidies, takes a checkpoint and gives all free space back. Behind a closed gate nothing is
    /// tidied or found free, so this holds it open until it has its redo point.
    pub fn reclaim(self, go_on: &dyn Fn() -> bool) -> Result<()> {
        let open = self.hold_gate_open()?;
        self.tidy_all(go_on)?;
        self.checkpoint_holding(Some(open), 0, true, go_on)
    }

    fn checkpoint_holding(
        self,
        gate: Option<Guard<'_>>,
        spare: u64,
        return_space: bool,
        go_on: &dyn Fn() -> bool,
    ) -> Result<()> {
        let (tree, pages, space) = (self.tree, self.pages(), &self.tree.state.space);
        // Nobody waits for a snapshot, so nothing else would notice that its holder has died.
        self.client.region.reap_some();
        let mut maps = Vec::new();
        let writer = self.writer().filter(|_| return_space);
        for number in 0..writer.map_or(Ok(0), |_| self.map_count())? {
            let (glance, mut copy) = (pages.glance(map_id(number), Heat::Warm)?, Box::new([0; PAGE_SIZE]));
            self.copy(&glance, &mut copy);
            maps.push((number, glance, copy));
        }
        let (loose, map_count) = (space.loose.load(Relaxed), maps.len());
        let redo = tree.visible_end();
        maps.retain(|(_, glance, _)| glance.is_valid() && writer.is_some_and(|writer| writer.may_write()));
        drop(gate);
        kill_point!("checkpoint.begun");

        if !pages.write_all(go_on)? {
            return Ok(());
        }
        tree.wal.flush(self.client, redo)?;
        kill_point!("checkpoint.pages_written");
        let returns_all = map_count > 0 && maps.len() == map_count;
        if returns_all {
            let _ = space.loose.fetch_update(Relaxed, Relaxed, |now| Some(now.saturating_sub(loose)));
        }
        pages.checkpoint(redo, tree.wal.durable(), None, tree.note())?;
        tree.wal.drop_before(self.client, redo, redo, spare)?;
        space.forget_hints();
        tracing::debug!(path = %self.client.region.path().display(), redo = redo.0, "checkpoint");
        maps.iter().try_for_each(|(number, _, at_redo)| self.return_space(*number, at_redo))
    }

    fn return_space(self, map: u32, at_redo: &Page) -> Result<()> {
        let (pages, first) = (self.pages(), map_id(map).0 + 1);
        let in_file = (self.tree.cache.file().data().size()? / BLOCK as u64).saturating_sub(first + 1);
        let (mut bit, end) = (0, GROUP.min(in_file as usize));
        while bit < end {
            let now = pages.latch(map_id(map), Mode::Shared, Heat::Warm)?;
            kill_point!("checkpoint.returning_space");
            let is_free = |bit: &usize| !space::is_set(at_redo, *bit) && !space::is_set(now.page(), *bit);
            for _ in 0..HOLES_AT_ONCE {
                let Some(start) = (bit..end).find(is_free) else { return Ok(()) };
                bit = (start..end).find(|bit| !is_free(bit)).unwrap_or(end);
                pages.punch(PageId(first + start as u64)..PageId(first + bit as u64))?;
            }
        }
        Ok(())
    }
}
