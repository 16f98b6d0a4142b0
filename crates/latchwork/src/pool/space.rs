//! Disk space for pages: claiming it before they exist, giving it back, and verifying it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::cache::Pages;
use super::file::offset_of;
use super::{BLOCK, PageId};
use crate::Result;

/// Space is claimed in whole units of this many pages.
const UNIT: u64 = 32;
const MOST_AHEAD: u64 = 32;

impl Pages<'_> {
    /// Gives `pages` space in the file, so that writing them back cannot meet a full disk.
    pub fn claim(self, pages: Range<PageId>) -> Result<()> {
        // Relaxed: it only remembers the last claim, to save system calls.
        let claimed = &self.cache.state.extent.claimed;
        let (first, end) = (pages.start.0 / UNIT, pages.end.0.div_ceil(UNIT));
        let last = claimed.load(Relaxed);
        if last >> 32 <= first && end <= last & u64::from(u32::MAX) {
            return Ok(());
        }
        let file = &self.cache.file;
        let allocate = |end: u64| {
            file.data()
                .allocate(offset_of(PageId(first * UNIT)), (end - first) * UNIT * BLOCK as u64)
                .map(|()| end)
        };
        // A growing file grows by an eighth. Within it, holes that were given back stay holes.
        let grows = offset_of(PageId(end * UNIT)) > file.data().size()?;
        let ahead = if grows { (end / 8).min(MOST_AHEAD) } else { 0 };
        file.claim_double(self.batch_size().min(((end + ahead) * UNIT) as usize))?;
        let end =
            allocate(end + ahead).or_else(|error| if ahead > 0 { allocate(end) } else { Err(error) })?;
        claimed.store(first << 32 | end, Relaxed);
        Ok(())
    }

    /// Gives the space of unused `pages` back to the filesystem.
    pub fn punch(self, pages: Range<PageId>) -> Result<()> {
        self.cache.state.extent.claimed.store(0, Relaxed);
        self.cache.file.data().punch(offset_of(pages.start), offset_of(pages.end) - offset_of(pages.start))
    }

    /// Checks the file's copy of a page, unless a newer one is waiting to replace it.
    pub fn verify(self, id: PageId) -> Result<()> {
        let check = || match self.look_up_surely(id)? {
            Some(frame) if frame.descriptor.is_dirty() => Ok(()),
            _ => self.cache.file.read(id, &mut [0; BLOCK], self.journal.end()),
        };
        // The page may have been in mid-write.
        check().or_else(|_| self.writer().and_then(|_held| check()))
    }
}
