//! Redo: of every page at recovery, and of the torn ones after a death.

use super::ops::{Part, Record, Section};
use super::{Access, Tree};
use crate::Result;
use crate::latch::Mode;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::{self, Checkpoint, Heat, Journal, Torn};
use crate::shm::Client;

impl Access<'_> {
    /// Brings the pages up to the end of the log. Nobody else is attached.
    pub fn recover(self, checkpoint: &Checkpoint) -> Result<()> {
        let (tree, redo, end) = (self.tree, Lsn(checkpoint.redo), self.tree.wal.end());
        self.pages().recover(checkpoint)?;
        tree.restore_note(&checkpoint.note);
        if redo < end {
            tracing::info!(path = %self.client.region.path().display(), bytes = end - redo, "redoing the log");
        }
        let mut unfinished = None;
        tree.wal.replay(redo, end, |end, bytes| {
            kill_point!("recovery.redoing");
            let Some(record) = Record::parse(bytes, end) else { return Ok(false) };
            match record.part {
                Part::Plain => {}
                // Its boundary is where undoing it will begin to read.
                Part::LargeStep(stamp) if stamp <= redo || stamp > end => return Ok(false),
                Part::LargeStep(stamp) => unfinished = Some(stamp),
                Part::LargeEnd(_) => unfinished = None,
            }
            record.into_iter().try_fold(true, |sound, section| match section {
                Some(section) if sound => self.redo(&section, end),
                _ => Ok(false),
            })
        })?;
        tree.start(unfinished);
        Ok(())
    }

    fn redo(self, section: &Section<'_>, end: Lsn) -> Result<bool> {
        let (pages, id) = (self.pages(), section.page);
        let is_image = section.image_kind().is_some();
        let mut page = if is_image {
            pages.latch_blank(id, Heat::Warm)?
        } else {
            pages.latch(id, Mode::Exclusive, Heat::Warm)?
        };
        let mut untidy = true;
        if is_image || page.lsn() < end {
            page.begin_change();
            let Some(applied) = section.apply(page.page_mut()) else { return Ok(false) };
            untidy = applied;
            page.set_lsn(end);
            page.end_change();
        }
        if untidy {
            self.tree.mark_untidy(id);
        }
        Ok(true)
    }
}

impl Journal for Tree {
    fn sync_to(&self, client: Client<'_>, position: Lsn) -> Result<()> {
        self.wal.flush(client, position)
    }

    fn end(&self) -> Lsn {
        self.wal.end()
    }

    fn rebuild(&self, client: Client<'_>, redo: Lsn, pages: &mut [Torn]) -> Result<()> {
        // This turns the dead writer's record into padding, unless it was whole.
        let end = self.wal.end();
        self.wal.flush(client, end)?;
        self.wal.replay(redo, end, |end, bytes| {
            for section in Record::parse(bytes, end).into_iter().flatten() {
                let Some(section) = section else { return Ok(false) };
                let Ok(index) = pages.binary_search_by_key(&section.page, |page| page.id) else { continue };
                let page = &mut pages[index];
                if section.image_kind().is_some() || page.is_whole && pool::lsn_of(&page.block) < end {
                    if section.apply(pool::page_of(&mut page.block)).is_none() {
                        return Ok(false);
                    }
                    pool::set_lsn(&mut page.block, end);
                    page.is_whole = true;
                }
            }
            Ok(true)
        })?;
        pages.iter().for_each(|page| self.mark_untidy(page.id));
        Ok(())
    }
}
