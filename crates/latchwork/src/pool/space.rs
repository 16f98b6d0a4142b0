//! Disk space for pages: claiming it before they exist, giving it back, and verifying it.

use std::ops::{Range, RangeInclusive};
use std::sync::atomic::Ordering::SeqCst;

use super::double::PAGES_PER_UNIT;
use super::file::offset_of;
use super::table::PageTable;
use super::write_back::WriteBack;
use super::{BLOCK, Block, PageId, file_sync, repair};
use crate::Result;
use crate::os::kill_point;

/// Space is claimed in whole units of this many pages.
const UNIT: u64 = 32;
/// A growing file grows by an eighth, up to the first of these many units. From 128 MiB on it grows by a 128th, up to
/// the second.
const AHEAD: RangeInclusive<u64> = 4..=32;

/// The last claim, kept to save system calls: from the top, its first unit (32 bits), its length in
/// units (16), and its punch sequence (16). Every access is `SeqCst`, to stay on its side of a system call.
#[derive(Clone, Copy)]
struct Claimed(u64);

/// Changes before and after each hole that is made. A claim holds for as long as this stays the same.
#[derive(Clone, Copy)]
pub struct PunchSequence(u16);

impl PunchSequence {
    /// It is odd while a hole is being made, or if its maker died. No claim holds then.
    pub fn lasts_until(self, now: PunchSequence) -> bool {
        self.0 == now.0 && self.0.is_multiple_of(2)
    }

    fn next(self, is_punching: bool) -> Self {
        Self((self.0 | 1).wrapping_add(1) | u16::from(is_punching))
    }
}

impl Claimed {
    fn new(units: Range<u64>, punch_sequence: PunchSequence) -> Self {
        let len = (units.end - units.start).min(u16::MAX.into());
        Self(units.start << 32 | len << 16 | u64::from(punch_sequence.0))
    }

    fn covers(self, units: Range<u64>) -> bool {
        let (first, len) = (self.0 >> 32, (self.0 >> 16) as u16);
        first <= units.start && units.end <= first + u64::from(len)
    }

    fn punch_sequence(self) -> PunchSequence {
        PunchSequence(self.0 as u16)
    }
}

/// One client's access to the space in the page file.
#[derive(Clone, Copy)]
pub struct FileSpace<'a>(pub WriteBack<'a>);

impl FileSpace<'_> {
    /// Gives `pages` space in the file, so that writing them back cannot meet a full disk.
    pub fn claim(self, pages: Range<PageId>) -> Result<()> {
        let claimed = &self.0.pool.state.sizes.claimed;
        let (first, end) = (pages.start.0 / UNIT, pages.end.0.div_ceil(UNIT));
        let last = Claimed(claimed.load(SeqCst));
        if last.covers(first..end) {
            return Ok(());
        }
        self.0.client.region.may_block()?;
        let file = &self.0.pool.file;
        let allocate = |end: u64| {
            file.data()
                .allocate(offset_of(PageId(first * UNIT)), (end - first) * UNIT * BLOCK as u64)
                .map(|()| end)
        };
        // Within the file, holes that were given back stay holes.
        let grows = offset_of(PageId(end * UNIT)) > file.data().size()?;
        let ahead = if grows { (end / 8).min((end / 128).clamp(*AHEAD.start(), *AHEAD.end())) } else { 0 };
        file.double.claim(self.0.batch_size().min(((end + ahead) * UNIT) as usize))?;
        let end =
            allocate(end + ahead).or_else(|error| if ahead > 0 { allocate(end) } else { Err(error) })?;
        let ours = Claimed::new(first..end, last.punch_sequence()).0;
        let _ = claimed.fetch_update(SeqCst, SeqCst, |now| {
            last.punch_sequence().lasts_until(Claimed(now).punch_sequence()).then_some(ours)
        });
        Ok(())
    }

    pub fn punch_sequence(self) -> PunchSequence {
        Claimed(self.0.pool.state.sizes.claimed.load(SeqCst)).punch_sequence()
    }

    fn advance_punch_sequence(self, is_punching: bool) {
        let next = |now| Some(Claimed::new(0..0, Claimed(now).punch_sequence().next(is_punching)).0);
        let _ = self.0.pool.state.sizes.claimed.fetch_update(SeqCst, SeqCst, next);
    }

    /// Gives the space of unused `pages` back to the filesystem.
    pub fn punch(self, pages: Range<PageId>) -> Result<()> {
        let (start, end) = (offset_of(pages.start), offset_of(pages.end));
        self.0.client.region.expect_lease()?;
        self.advance_punch_sequence(true);
        kill_point!("pool.punching");
        let punched = self.0.pool.file.data().punch(start, end - start);
        kill_point!("pool.punched");
        self.advance_punch_sequence(false);
        punched
    }

    /// For a full disk: gives back the room in the double-write file that so many `pages` cannot need.
    /// The caller keeps others from allocating meanwhile.
    pub fn trim_double(self, pages: u64) -> Result<()> {
        let pool = self.0.pool;
        self.0.client.region.expect_lease()?;
        // So that whoever allocates a page from here on makes room again.
        self.advance_punch_sequence(true);
        let trimmed = file_sync::retire_all(self.0).and_then(|()| {
            let dirty =
                pool.descriptors[..pool.frames_used()].iter().filter(|frame| frame.is_dirty()).count();
            self.shed_copies_beyond(self.0.batch_size().min(pages.next_multiple_of(UNIT) as usize + dirty))
        });
        self.advance_punch_sequence(false);
        trimmed
    }

    /// Gives back what the double-write file has beyond the room for one batch.
    pub fn shed_copies(self) -> Result<()> {
        let units_of_batch = self.0.batch_size().div_ceil(PAGES_PER_UNIT);
        if self.0.copies().live_units().any(|unit| unit >= units_of_batch) {
            file_sync::retire_all(self.0)?;
        }
        self.shed_copies_beyond(self.0.batch_size())
    }

    fn shed_copies_beyond(self, batch_size: usize) -> Result<()> {
        let (_held, double) = (self.0.lock()?, &self.0.pool.file.double);
        self.0.client.region.expect_files_in_place()?;
        let last_live = self.0.copies().live_units().last();
        double.trim(batch_size, last_live.map_or(0, |unit| unit + 1))?;
        if last_live.is_none() { double.mark_void() } else { Ok(()) }
    }

    /// Checks the file's copy of a page, unless a newer one is waiting to replace it.
    pub fn verify(self, id: PageId) -> Result<()> {
        let unless_dirty = |read: &dyn Fn(&mut Block) -> Result<()>| match PageTable(self.0.pool)
            .look_up_surely(self.0.client, id)?
        {
            Some(frame) if frame.descriptor().is_dirty() => Ok(()),
            _ => read(&mut [0; BLOCK]),
        };
        unless_dirty(&|block| repair::read(self.0, id, block)).or_else(|_| {
            // The page may have been in mid-write.
            let _all = self.0.lock_all()?;
            unless_dirty(&|block| self.0.pool.file.read(id, block, self.0.hooks.end()))
        })
    }
}
