//! Verifying a whole tree: checksums, order, links, and that each page is used once or free.
//!
//! Checksums are read while others write. The tree's shape is then walked behind the closed gate,
//! since pages can be counted only while none changes hands.

use std::collections::BTreeSet;

use super::node::{Meta, Still, Target};
use super::space::{self, GROUP, PageNo, map_id};
use super::{Access, kind};
use crate::pool::{Heat, PAGE_SIZE, Page, PageId};
use crate::{Error, Result};

const MOST_PROBLEMS: usize = 100;

#[derive(Default)]
pub struct Findings {
    /// Live entries whose key is at or past the `first_key` given.
    pub entries: u64,
    pub problems: Vec<String>,
}

struct Walk<'a, 'k> {
    access: Access<'a>,
    first_key: &'k [u8],
    maps: Vec<Box<Page>>,
    /// One flag for each page that the maps cover.
    reached: Vec<u64>,
    /// Whether some page could not be read, so that what it links to cannot be accounted for.
    incomplete: bool,
    findings: Findings,
    first_fault: Option<Error>,
}

impl Access<'_> {
    pub fn check(self, first_key: &[u8]) -> Result<Findings> {
        let mut walk = Walk::new(self, first_key);
        let result = walk.run();
        walk.note(result)?;
        Ok(walk.findings)
    }

    /// Fails with the first fault in the tree's shape. The caller has closed the gate.
    #[cold]
    pub(super) fn expect_sound_shape(self) -> Result<()> {
        let mut walk = Walk::new(self, &[]);
        walk.read_maps()?;
        walk.check_shape()?;
        walk.first_fault.map_or(Ok(()), Err)
    }
}

impl<'a, 'k> Walk<'a, 'k> {
    fn new(access: Access<'a>, first_key: &'k [u8]) -> Self {
        Self {
            access,
            first_key,
            maps: Vec::new(),
            reached: Vec::new(),
            incomplete: false,
            findings: Findings::default(),
            first_fault: None,
        }
    }

    fn run(&mut self) -> Result<()> {
        let pages = self.access.pages();
        self.read_maps()?;
        let mut suspects = BTreeSet::new();
        let maps = (0..self.maps.len() as u32).map(map_id);
        for id in self.allocated().map(PageNo::id).chain(maps) {
            self.check_interrupt()?;
            if pages.verify(id).is_err() {
                suspects.insert(id);
            }
        }

        let _closed = self.access.close_gate()?;
        self.read_maps()?;
        for id in suspects {
            if PageNo::of(id).is_none_or(|page| self.is_allocated(page)) {
                self.note(pages.verify(id))?;
            }
        }
        self.check_shape()
    }

    fn check_shape(&mut self) -> Result<()> {
        self.reached = vec![0; self.maps.len() * GROUP / 64];
        self.visit(PageNo::ROOT, None, Target::LOWEST, None)?;
        let is_lost = |page: &PageNo| self.reached[page.0 as usize / 64] >> (page.0 % 64) & 1 == 0;
        let lost: Vec<_> =
            self.allocated().filter(|page| !self.incomplete && is_lost(page)).take(MOST_PROBLEMS).collect();
        lost.into_iter().for_each(|page| self.report(page.id(), "is allocated, but nothing links to it"));
        Ok(())
    }

    fn check_interrupt(&self) -> Result<()> {
        if self.access.client.region.is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }

    fn read_maps(&mut self) -> Result<()> {
        self.maps.clear();
        for id in (0..self.access.map_count()?).map(map_id) {
            let mut map = Box::new([0; PAGE_SIZE]);
            self.access.copy_surely(id, Heat::Warm, &mut map)?;
            if map[0] != kind::MAP {
                return Err(self.access.malformed(id));
            }
            self.maps.push(map);
        }
        Ok(())
    }

    fn is_allocated(&self, page: PageNo) -> bool {
        self.maps.get(page.0 as usize / GROUP).is_some_and(|map| space::is_set(map, page.0 as usize % GROUP))
    }

    fn allocated(&self) -> impl Iterator<Item = PageNo> {
        (0..(self.maps.len() * GROUP) as u32).map(PageNo).filter(|&page| self.is_allocated(page))
    }

    /// Records damage, and passes any other error on. True if there was neither.
    fn note(&mut self, result: Result<()>) -> Result<bool> {
        let Err(error @ Error::Damaged { .. }) = result else { return result.map(|()| true) };
        let (problems, problem) = (&mut self.findings.problems, error.to_string());
        if problems.len() < MOST_PROBLEMS && !problems.contains(&problem) {
            problems.push(problem);
        }
        self.first_fault.get_or_insert(error);
        Ok(false)
    }

    fn report(&mut self, page: PageId, detail: &str) {
        let _ = self.note(Err(self.access.tree.cache.file().damaged(page, detail)));
    }

    /// Counts a link to `page`. False if it must not be followed.
    fn reach(&mut self, page: PageNo) -> bool {
        if !self.is_allocated(page) {
            self.report(page.id(), "is linked to, but is free");
            return false;
        }
        let (word, mask) = (&mut self.reached[page.0 as usize / 64], 1 << (page.0 % 64));
        let is_new = std::mem::replace(word, *word | mask) & mask == 0;
        if !is_new {
            self.report(page.id(), "is linked to twice");
        }
        is_new
    }

    fn visit(
        &mut self,
        page: PageNo,
        level: Option<u8>,
        lower: Target<'_>,
        upper: Option<Target<'_>>,
    ) -> Result<()> {
        self.check_interrupt()?;
        let mut copy = Box::new([0; PAGE_SIZE]);
        if !self.reach(page) || !self.note(self.access.copy_surely(page.id(), Heat::Cold, &mut copy))? {
            self.incomplete = true;
            return Ok(());
        }
        let node = Still::new(&copy);
        let is_leaf = node.level() == Some(0);
        let cells: Vec<_> = (0..node.count()).map(|index| node.cell(index)).collect();
        let keys: Vec<_> = cells.iter().map(|cell| node.key(cell)).collect();
        let target = |index: usize| {
            if index == 0 && !is_leaf {
                lower
            } else {
                Target { key: &keys[index], stamp: cells[index].stamp }
            }
        };
        let in_order = |index| {
            let after = if index + 1 < cells.len() { Some(target(index + 1)) } else { upper };
            lower.order(target(index)).is_le() && after.is_none_or(|after| target(index).order(after).is_lt())
        };
        let end = self.access.tree.wal.end();
        let fault = match () {
            () if !node.is_well_formed() || !is_leaf && cells.is_empty() => Some("is malformed"),
            () if level.is_some_and(|level| node.level() != Some(level)) => Some("is at the wrong level"),
            () if (node.lower(), node.upper()) != (lower, upper) => {
                Some("has other fences than its parent gives it")
            }
            () if is_leaf && cells.iter().any(|cell| cell.stamp > end) => {
                Some("has a version newer than the log")
            }
            () => (!(0..cells.len()).all(in_order)).then_some("has keys out of order"),
        };
        if let Some(fault) = fault {
            self.report(page.id(), fault);
            self.incomplete = true;
            return Ok(());
        }
        for (index, cell) in cells.iter().enumerate() {
            if !is_leaf {
                let after = if index + 1 < cells.len() { Some(target(index + 1)) } else { upper };
                self.visit(node.child(index), node.level().map(|level| level - 1), target(index), after)?;
                continue;
            }
            let is_live = !cell.meta.has(Meta::TOMBSTONE) && node.superseded_at(index).is_none();
            self.findings.entries += u64::from(is_live && keys[index].as_slice() >= self.first_key);
            if cell.meta.has(Meta::OVERFLOW) && !node.overflow(cell).0.pages().all(|page| self.reach(page)) {
                self.incomplete = true;
            }
        }
        Ok(())
    }
}
