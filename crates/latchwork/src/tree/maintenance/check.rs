//! Verifying a whole tree: checksums, kinds, order, links, and that each page is used once or free.
//!
//! Rules:
//! 1. Checksums are read while others write, so a page that fails is only a suspect until it fails
//!    again behind the closed gate.
//! 2. The tree's shape is walked behind the closed gate, since pages can be counted only while none
//!    changes hands. Writers wait meanwhile, so that walk does not read the overflow pages again.
//! 3. Damage is a finding, and the check goes on. Any other error ends it.
//!
//! It reads the pool, its file and the log's end, and changes nothing. Its caller closes the gate.

use std::collections::BTreeSet;

use crate::log::{Lsn, SharedLog};
use crate::pool::{Heat, PAGE_SIZE, Page, PageId, PageView, PoolClient};
use crate::tree::page::address::{Extent, PageNo, map_id};
use crate::tree::page::bitmap::{self, PAGES_PER_MAP};
use crate::tree::page::cell::VersionKey;
use crate::tree::page::kind::PageKind;
use crate::tree::page::node::StableNode;
use crate::tree::read::fetch::copy_page;
use crate::tree::read::maps::{copy_map, map_count};
use crate::{Error, Result};

const MOST_PROBLEMS: usize = 100;

#[derive(Default)]
pub struct Findings {
    /// Live entries whose key is at or past the `first_key` given.
    pub entries: u64,
    pub problems: Vec<String>,
}

/// Checks everything. `close_gate` returns what keeps the gate closed.
pub fn check<Closed>(
    pages: PoolClient<'_>,
    log: &SharedLog,
    first_key: &[u8],
    close_gate: impl FnOnce() -> Result<Closed>,
) -> Result<Findings> {
    let mut checker = Checker::new(pages, log, first_key);
    let result = checker.check_all(close_gate);
    checker.record_damage(result)?;
    Ok(checker.findings)
}

/// Fails with the first fault in the tree's shape. The caller has closed the gate.
#[cold]
pub fn expect_sound_shape(pages: PoolClient<'_>, log: &SharedLog) -> Result<()> {
    let mut checker = Checker::new(pages, log, &[]);
    checker.read_maps()?;
    checker.check_shape()?;
    checker.first_fault.map_or(Ok(()), Err)
}

/// A set of pages, with one bit for each up to the last in it.
#[derive(Default)]
struct PageSet {
    words: Vec<u64>,
}

impl PageSet {
    fn word_and_mask(page: PageNo) -> (usize, u64) {
        ((page.0 / u64::BITS) as usize, 1 << (page.0 % u64::BITS))
    }

    fn contains(&self, page: PageNo) -> bool {
        let (word, mask) = Self::word_and_mask(page);
        self.words.get(word).is_some_and(|word| word & mask != 0)
    }

    fn insert(&mut self, page: PageNo) {
        let (word, mask) = Self::word_and_mask(page);
        if word >= self.words.len() {
            self.words.resize(word + 1, 0);
        }
        self.words[word] |= mask;
    }
}

/// What a node's parent says of it.
#[derive(Clone, Copy)]
struct Expected<'k> {
    /// `None` for the root.
    level: Option<u8>,
    lower: VersionKey<'k>,
    upper: Option<VersionKey<'k>>,
}

struct Checker<'a> {
    pages: PoolClient<'a>,
    log: &'a SharedLog,
    first_key: &'a [u8],
    maps: Vec<Box<Page>>,
    /// The pages that were found to be overflow pages while others wrote.
    seen_as_overflow: PageSet,
    /// The pages that the walk has found a link to.
    reached: PageSet,
    /// Whether some page could not be read, so that what it links to cannot be accounted for.
    is_incomplete: bool,
    findings: Findings,
    first_fault: Option<Error>,
}

impl<'a> Checker<'a> {
    fn new(pages: PoolClient<'a>, log: &'a SharedLog, first_key: &'a [u8]) -> Self {
        Self {
            pages,
            log,
            first_key,
            maps: Vec::new(),
            seen_as_overflow: PageSet::default(),
            reached: PageSet::default(),
            is_incomplete: false,
            findings: Findings::default(),
            first_fault: None,
        }
    }

    fn check_all<Closed>(&mut self, close_gate: impl FnOnce() -> Result<Closed>) -> Result<()> {
        self.read_maps()?;
        let suspects = self.read_every_page()?;

        let _closed = close_gate()?;
        self.read_maps()?;
        for id in suspects {
            // A map is always in use.
            if PageNo::of(id).is_none_or(|page| self.is_allocated(page)) {
                self.record_damage(self.pages.space().verify(id))?;
            }
        }
        self.check_shape()
    }

    fn read_maps(&mut self) -> Result<()> {
        self.maps.clear();
        for number in 0..map_count(self.pages)? {
            let mut map = Box::new([0; PAGE_SIZE]);
            copy_map(self.pages, number, &mut map)?;
            self.maps.push(map);
        }
        Ok(())
    }

    fn is_allocated(&self, page: PageNo) -> bool {
        self.maps.get(page.map() as usize).is_some_and(|map| bitmap::is_in_use(PageView::of(map), page.bit()))
    }

    fn allocated(&self) -> impl Iterator<Item = PageNo> {
        (0..(self.maps.len() * PAGES_PER_MAP) as u32).map(PageNo).filter(|&page| self.is_allocated(page))
    }

    /// Verifies the checksum of each page in use, and fills `seen_as_overflow`. Returns the suspects.
    fn read_every_page(&mut self) -> Result<BTreeSet<PageId>> {
        let (mut suspects, mut seen_as_overflow) = (BTreeSet::new(), PageSet::default());
        let maps = (0..self.maps.len() as u32).map(map_id);
        for id in self.allocated().map(PageNo::id).chain(maps) {
            self.check_interrupt()?;
            if self.pages.space().verify(id).is_err() {
                suspects.insert(id);
            } else if let Some(page) = PageNo::of(id)
                && let Ok(Some(PageKind::Overflow)) = self.kind_of(page)
            {
                seen_as_overflow.insert(page);
            }
        }
        self.seen_as_overflow = seen_as_overflow;
        Ok(suspects)
    }

    fn kind_of(&self, page: PageNo) -> Result<Option<PageKind>> {
        loop {
            let read = self.pages.read_optimistic(page.id(), Heat::Cold)?;
            let kind = PageKind::of(read.view());
            if read.is_valid() {
                return Ok(kind);
            }
        }
    }

    fn check_shape(&mut self) -> Result<()> {
        self.visit(PageNo::ROOT, Expected { level: None, lower: VersionKey::LOWEST, upper: None })?;
        if !self.is_incomplete {
            let unreached = self.allocated().filter(|&page| !self.reached.contains(page));
            for page in unreached.take(MOST_PROBLEMS).collect::<Vec<_>>() {
                self.report(page, "is allocated, but nothing links to it");
            }
        }
        Ok(())
    }

    /// Checks a node and all below it.
    fn visit(&mut self, page: PageNo, expected: Expected<'_>) -> Result<()> {
        self.check_interrupt()?;
        let mut copy = Box::new([0; PAGE_SIZE]);
        if !self.reach(page)
            || !self.record_damage(copy_page(self.pages, page.id(), Heat::Cold, &mut copy))?
        {
            self.is_incomplete = true;
            return Ok(());
        }
        let node = StableNode::new(&copy);
        let keys: Vec<_> = node.cells().map(|cell| node.key(&cell)).collect();
        let mut places: Vec<_> =
            keys.iter().zip(node.cells()).map(|(key, cell)| VersionKey { key, stamp: cell.stamp }).collect();
        if !node.is_leaf()
            && let Some(first) = places.first_mut()
        {
            // An inner page's first cell has no key of its own.
            *first = expected.lower;
        }
        if let Some(fault) = fault_in(node, &places, expected, self.log.end()) {
            self.report(page, fault);
            self.is_incomplete = true;
            return Ok(());
        }
        if node.is_leaf() { self.visit_versions(node, &places) } else { self.visit_children(node, &places) }
    }

    fn visit_children(&mut self, inner: StableNode<'_>, fences: &[VersionKey<'_>]) -> Result<()> {
        let level = inner.level().map(|level| level - 1);
        for (index, &lower) in fences.iter().enumerate() {
            let child = inner.child(index).expect("a well-formed inner page holds only links");
            let upper = fences.get(index + 1).copied().or(inner.upper());
            self.visit(child, Expected { level, lower, upper })?;
        }
        Ok(())
    }

    fn visit_versions(&mut self, leaf: StableNode<'_>, versions: &[VersionKey<'_>]) -> Result<()> {
        for (index, version) in versions.iter().enumerate() {
            let cell = leaf.cell(index);
            let is_live = !cell.meta.is_tombstone() && leaf.superseded_at(index).is_none();
            if is_live && version.key >= self.first_key {
                self.findings.entries += 1;
            }
            if cell.meta.is_overflow() {
                self.visit_overflow(leaf.overflow(&cell).extent())?;
            }
        }
        Ok(())
    }

    fn visit_overflow(&mut self, extent: Extent) -> Result<()> {
        for page in extent.pages() {
            if !self.reach(page) {
                self.is_incomplete = true;
                break;
            }
            // Only a page that is new since the first pass, or is damaged, has to be read.
            if !self.seen_as_overflow.contains(page) {
                match self.kind_of(page) {
                    Ok(Some(PageKind::Overflow)) => {}
                    Ok(_) => self.report(page, "is linked to by a value, but is of another kind"),
                    Err(error) => drop(self.record_damage(Err(error))?),
                }
            }
        }
        Ok(())
    }

    /// Counts a link to `page`. False if it must not be followed.
    fn reach(&mut self, page: PageNo) -> bool {
        if !self.is_allocated(page) {
            self.report(page, "is linked to, but is free");
            return false;
        }
        if self.reached.contains(page) {
            self.report(page, "is linked to twice");
            return false;
        }
        self.reached.insert(page);
        true
    }

    fn check_interrupt(&self) -> Result<()> {
        if self.pages.client.region.is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Records damage, and passes any other error on. True if there was neither.
    fn record_damage(&mut self, result: Result<()>) -> Result<bool> {
        match result {
            Ok(()) => Ok(true),
            Err(damage @ Error::Damaged { .. }) => {
                self.record(damage);
                Ok(false)
            }
            Err(other) => Err(other),
        }
    }

    fn report(&mut self, page: PageNo, detail: &str) {
        self.record(self.pages.pool.file().damaged(page.id(), detail));
    }

    fn record(&mut self, damage: Error) {
        let (problems, problem) = (&mut self.findings.problems, damage.to_string());
        if problems.len() < MOST_PROBLEMS && !problems.contains(&problem) {
            problems.push(problem);
        }
        self.first_fault.get_or_insert(damage);
    }
}

/// What is wrong with a node, whose cells lie at `places` in the tree's order.
fn fault_in(
    node: StableNode<'_>,
    places: &[VersionKey<'_>],
    expected: Expected<'_>,
    log_end: Lsn,
) -> Option<&'static str> {
    if !node.is_well_formed() || (!node.is_leaf() && places.is_empty()) {
        return Some("is malformed");
    }
    if expected.level.is_some() && node.level() != expected.level {
        return Some("is at the wrong level");
    }
    if node.lower() != expected.lower || node.upper() != expected.upper {
        return Some("has other fences than its parent gives it");
    }
    if node.is_leaf() && places.iter().any(|place| place.stamp > log_end) {
        return Some("has a version newer than the log");
    }
    let is_within_fences = |place: &VersionKey<'_>| {
        expected.lower.order(*place).is_le() && expected.upper.is_none_or(|upper| place.order(upper).is_lt())
    };
    let is_ascending = places.is_sorted_by(|earlier, later| earlier.order(*later).is_lt());
    if !is_ascending || !places.iter().all(is_within_fences) {
        return Some("has keys out of order");
    }
    None
}
