//! Verifying a whole tree: checksums, kinds, order, links, and that each page is used once or free.
//!
//! Rules:
//! 1. It holds nothing, so others write meanwhile. What looks wrong with a page is a fault only if the page
//!    that links to it is still as it was. Otherwise the walk descends again to where it had got.
//! 2. The walk covers every key at every level, so it reaches each page that is in use throughout. A page
//!    that it misses is leaked only if nothing has written it since, and further walks miss it too.
//! 3. The pages of a provisional value may not have been written, so they are only counted.
//! 4. Damage is a finding, and the check goes on. Any other error ends it.
//!
//! It reads the pool, its file and the log's end, holds a snapshot, and changes nothing.

mod granules;
mod node_fault;
mod page_set;

use std::collections::BTreeSet;

use self::granules::GranuleSet;
use self::node_fault::{Expected, fault_in};
use self::page_set::PageSet;
use crate::latch::Mode;
use crate::log::Lsn;
use crate::pool::{Heat, OptimisticRead, PAGE_SIZE, Page, PageId, PageView, PoolClient};
use crate::tree::page::address::{PageNo, map_id};
use crate::tree::page::bitmap::{self, PAGES_PER_MAP};
use crate::tree::page::cell::{Deadline, NOW, Place, VersionKey};
use crate::tree::page::granule::{Granules, PAGES_PER_GRANULE_MAP};
use crate::tree::page::kind::PageKind;
use crate::tree::page::node::StableNode;
use crate::tree::page::overflow::OverflowRef;
use crate::tree::page::system_row;
use crate::tree::read::ahead;
use crate::tree::read::fetch::{copy_page, unexpected_page};
use crate::tree::read::maps::{copy_map, map_count, read_map};
use crate::tree::read::outcomes::Outcomes;
use crate::tree::read::range_tombstones::RangeTombstones;
use crate::tree::read::reader::Reader;
use crate::tree::read::visible::{self, Irreducible};
use crate::tree::state::snapshots::Snapshots;
use crate::{Error, Result};

/// A page in use escapes one more walk only if, during it, a large commit that has not written the page aborts,
/// and another takes the page and does not write it either.
const CONFIRMING_WALKS: usize = 4;
const MOST_PROBLEMS: usize = 100;

#[derive(Default)]
pub struct Findings {
    /// Those that are [`Counted`].
    pub entries: u64,
    pub problems: Vec<String>,
}

/// The entries to count: those from one key up to another that have not expired by a time.
#[derive(Clone, Copy)]
pub struct Counted {
    pub keys: [[u8; 8]; 2],
    pub time: Deadline,
}

/// Checks everything.
pub fn check(reader: &Reader<'_>, snapshots: Snapshots<'_>, counted: Counted) -> Result<Findings> {
    let mut checker = Checker::new(reader);
    let result = checker.check_all(snapshots, counted);
    checker.record_damage(result)?;
    Ok(checker.findings)
}

/// Fails with the first fault in the tree's shape. It waits for no commit.
#[cold]
pub fn expect_sound_shape(reader: &Reader<'_>) -> Result<()> {
    let mut checker = Checker::new(reader);
    checker.walk()?;
    checker.first_fault.map_or(Ok(()), Err)
}

/// A node's parent, as far as its child is concerned.
#[derive(Clone, Copy)]
struct Parent<'a> {
    read: OptimisticRead<'a>,
    /// If the link is marked, the snapshot from which nothing below it is live.
    all_dead_since: Option<Lsn>,
}

/// How a visit ends.
#[derive(Clone, Copy, PartialEq)]
#[must_use]
enum Visit {
    Done,
    /// The tree has changed, and the walk must descend again.
    Stale,
}

/// Counting the entries that a snapshot sees.
struct Count<'a> {
    counted: Counted,
    snapshot: Lsn,
    outcomes: Outcomes<'a>,
    range_tombstones: RangeTombstones,
}

struct Checker<'a> {
    reader: Reader<'a>,
    pages: PoolClient<'a>,
    /// The log's end when the first walk began.
    began: Lsn,
    /// Copies, from before the walk.
    maps: Vec<Box<Page>>,
    /// The pages whose checksums have failed once.
    suspects: BTreeSet<PageId>,
    seen_as_overflow: PageSet,
    seen_as_shared: PageSet,
    /// The pages that the walk has found a link to; and apart, those of provisional values.
    reached: PageSet,
    reached_provisionally: PageSet,
    /// Likewise.
    granules: GranuleSet,
    provisional_granules: GranuleSet,
    /// All before this has been walked. `None` at the end.
    next: Option<Place>,
    count: Option<Count<'a>>,
    /// Whether some page could not be read, so that what it links to cannot be accounted for.
    is_incomplete: bool,
    findings: Findings,
    first_fault: Option<Error>,
}

impl<'a> Checker<'a> {
    fn new(reader: &Reader<'a>) -> Self {
        Self {
            reader: *reader,
            pages: reader.pages,
            began: reader.log.end(),
            maps: Vec::new(),
            suspects: BTreeSet::new(),
            seen_as_overflow: PageSet::default(),
            seen_as_shared: PageSet::default(),
            granules: GranuleSet::default(),
            provisional_granules: GranuleSet::default(),
            reached: PageSet::default(),
            reached_provisionally: PageSet::default(),
            next: None,
            count: None,
            is_incomplete: false,
            findings: Findings::default(),
            first_fault: None,
        }
    }

    fn check_all(&mut self, snapshots: Snapshots<'_>, counted: Counted) -> Result<()> {
        self.read_maps()?;
        self.read_every_page()?;

        let held = snapshots.open_future(self.pages.client.region)?;
        let snapshot = self.reader.log.end();
        held.fix_at(snapshot);
        let range_tombstones = match self.reader.range_tombstones() {
            Ok(all) => all,
            Err(error) => self.record_damage(Err(error)).map(|_| RangeTombstones::NONE)?,
        };
        let outcomes = self.reader.outcomes(snapshot);
        self.count = Some(Count { counted, snapshot, outcomes, range_tombstones });
        self.began = snapshot;
        self.walk()?;
        self.count = None;
        drop(held);
        let leaks = self.find_leaked_granules();
        self.record_damage(leaks)?;

        let mut unreached: Vec<_> = self.allocated().filter(|&page| !self.was_reached(page)).collect();
        for _ in 0..CONFIRMING_WALKS {
            let is_quiet = self.reader.log.end() == self.began;
            if is_quiet || self.is_incomplete || self.keep_unwritten(&mut unreached)?.is_empty() {
                break;
            }
            self.walk()?;
            unreached.retain(|&page| !self.was_reached(page));
        }
        for &page in self.keep_unwritten(&mut unreached)? {
            if self.suspects.contains(&page.id()) {
                self.record_damage(self.pages.space().verify(page.id()))?;
            }
            if !self.is_incomplete {
                self.report(page, "is allocated, but nothing links to it");
            }
        }
        Ok(())
    }

    fn find_leaked_granules(&mut self) -> Result<()> {
        let numbers = if self.is_incomplete { Vec::new() } else { granules::all_maps(self.pages)?.1 };
        let covered = |number: u32| number * PAGES_PER_GRANULE_MAP..(number + 1) * PAGES_PER_GRANULE_MAP;
        for page in numbers.into_iter().flat_map(covered).map(PageNo) {
            let reached = self.granules.word(page) | self.provisional_granules.word(page);
            let leaked = || granules::in_use_on(self.pages, page).map(|in_use| in_use & !reached);
            // The page may be freed in between, and then cannot be read.
            let suspected = leaked()?;
            if suspected != 0 && !self.is_written_since_start(page)? && leaked()? & suspected != 0 {
                self.report(page, "has granules in use that nothing links to");
            }
        }
        Ok(())
    }

    fn was_reached(&self, page: PageNo) -> bool {
        self.reached.contains(page) || self.reached_provisionally.contains(page)
    }

    /// Keeps those of `pages` that are allocated, and have not been written since the first walk began.
    fn keep_unwritten<'p>(&self, pages: &'p mut Vec<PageNo>) -> Result<&'p [PageNo]> {
        if self.reader.log.end() > self.began {
            for page in std::mem::take(pages) {
                if self.is_allocated_now(page)? && !self.is_written_since_start(page)? {
                    pages.push(page);
                }
            }
        }
        Ok(pages)
    }

    fn is_written_since_start(&self, page: PageNo) -> Result<bool> {
        match self.pages.latch(page.id(), Mode::Shared, Heat::Cold) {
            Err(Error::Damaged { .. }) => Ok(false),
            latched => Ok(latched?.lsn() > self.began),
        }
    }

    fn is_allocated_now(&self, page: PageNo) -> Result<bool> {
        while page.map() < map_count(self.pages)? {
            let map = read_map(self.pages, page.map())?;
            let is_in_use = bitmap::is_in_use(map.view(), page.bit());
            if map.is_valid() {
                return Ok(is_in_use);
            }
        }
        Ok(false)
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

    /// Verifies the checksum of each page in use, in the file's order, and notes the suspects and the kinds.
    fn read_every_page(&mut self) -> Result<()> {
        let (mut suspects, [mut seen_as_overflow, mut seen_as_shared]) =
            (BTreeSet::new(), <[PageSet; 2]>::default());
        for page in self.allocated() {
            self.check_interrupt()?;
            if self.pages.space().verify(page.id()).is_err() {
                suspects.insert(page.id());
                continue;
            }
            match self.kind_of(page) {
                Ok(Some(PageKind::Overflow)) => seen_as_overflow.insert(page),
                Ok(Some(PageKind::Shared)) => seen_as_shared.insert(page),
                _ => {}
            }
        }
        (self.suspects, self.seen_as_overflow, self.seen_as_shared) =
            (suspects, seen_as_overflow, seen_as_shared);
        // A map is always in use.
        for id in (0..self.maps.len() as u32).map(map_id) {
            self.record_damage(self.pages.space().verify(id))?;
        }
        Ok(())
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

    fn walk(&mut self) -> Result<()> {
        self.read_maps()?;
        (self.reached, self.reached_provisionally, self.granules, self.provisional_granules) =
            Default::default();
        let visited = self.visit_granule_maps();
        self.is_incomplete |= !self.record_damage(visited)?;
        self.next = Some(Place::newest(&[]));
        let root = Expected { level: None, lower: VersionKey::LOWEST, upper: None };
        while self.visit(PageNo::ROOT, root, None)? == Visit::Stale {}
        Ok(())
    }

    fn visit_granule_maps(&mut self) -> Result<()> {
        for page in granules::all_maps(self.pages)?.0 {
            self.expect_allocated(page)?;
            let _ = self.verify_suspect(page, || true)?;
            self.reached.insert(page);
        }
        Ok(())
    }

    fn is_walked(&self, place: VersionKey<'_>) -> bool {
        self.next.as_ref().is_none_or(|next| place.order(next.as_ref()).is_lt())
    }

    fn move_on_to(&mut self, upper: Option<VersionKey<'_>>) {
        self.next = upper.map(|upper| Place { key: upper.key.into(), stamp: upper.stamp });
    }

    /// Checks a node and all below it that has not been walked.
    fn visit(&mut self, page: PageNo, expected: Expected<'_>, parent: Option<Parent<'a>>) -> Result<Visit> {
        self.check_interrupt()?;
        let is_still_linked = || parent.is_none_or(|parent| parent.read.is_valid());
        if self.verify_suspect(page, is_still_linked)? == Visit::Stale {
            return Ok(Visit::Stale);
        }
        let (mut copy, mut keys) = (Box::new([0; PAGE_SIZE]), Vec::new());
        let copied = self
            .expect_allocated(page)
            .and_then(|()| copy_page(self.pages, page.id(), Heat::Cold, &mut copy));
        let node = StableNode::new(&copy);
        keys.extend(node.cells().map(|cell| node.key(&cell)));
        let mut places: Vec<_> =
            keys.iter().zip(node.cells()).map(|(key, cell)| VersionKey { key, stamp: cell.stamp }).collect();
        if !node.is_leaf()
            && let Some(first) = places.first_mut()
        {
            // An inner page's first cell has no key of its own.
            *first = expected.lower;
        }
        let is_marked = parent.is_some_and(|parent| parent.all_dead_since.is_some());
        let checked = copied.and_then(|read| {
            match fault_in(node, &places, expected, is_marked, self.reader.log.end()) {
                None => Ok(read),
                Some(_) if self.reached.contains(page) => Err(self.damaged(page, "is linked to twice")),
                Some(fault) => Err(self.damaged(page, fault)),
            }
        });
        let read = match checked {
            Ok(read) => read,
            Err(Error::Damaged { .. }) if !is_still_linked() => return Ok(Visit::Stale),
            Err(error) => {
                self.record_damage(Err(error))?;
                self.is_incomplete = true;
                self.move_on_to(expected.upper);
                return Ok(Visit::Done);
            }
        };
        self.reached.insert(page);
        if node.is_leaf() {
            self.visit_leaf(&read, &copy, &places, parent.and_then(|parent| parent.all_dead_since))
        } else {
            self.visit_children(read, node, &places)
        }
    }

    fn visit_children(
        &mut self,
        read: OptimisticRead<'a>,
        inner: StableNode<'_>,
        fences: &[VersionKey<'_>],
    ) -> Result<Visit> {
        let level = inner.level().map(|level| level - 1);
        let mut has_read_ahead = false;
        for (index, &lower) in fences.iter().enumerate() {
            if !has_read_ahead && self.pages.take_slow_read() {
                ahead::children(self.pages, *inner, index..fences.len());
                has_read_ahead = true;
            }
            let child = inner.child(index).expect("a well-formed inner page holds only links");
            let upper = fences.get(index + 1).copied().or(inner.upper());
            let is_walked = self
                .next
                .as_ref()
                .is_none_or(|next| upper.is_some_and(|upper| upper.order(next.as_ref()).is_le()));
            let parent = Parent {
                read,
                all_dead_since: inner.is_link_all_dead(index).then(|| inner.all_dead_since()),
            };
            if !is_walked
                && self.visit(child, Expected { level, lower, upper }, Some(parent))? == Visit::Stale
            {
                return Ok(Visit::Stale);
            }
        }
        Ok(Visit::Done)
    }

    fn visit_leaf(
        &mut self,
        read: &OptimisticRead<'a>,
        copy: &Page,
        versions: &[VersionKey<'_>],
        all_dead_since: Option<Lsn>,
    ) -> Result<Visit> {
        let leaf = StableNode::new(copy);
        let entries = match self.count_entries(read.id, copy) {
            Ok(None) => return Ok(Visit::Stale),
            Ok(Some(entries)) => entries,
            Err(error) => self.record_damage(Err(error)).map(|_| 0)?,
        };
        let snapshot = self.count.as_ref().map(|count| count.snapshot);
        if entries > 0 && all_dead_since.is_some() && all_dead_since <= snapshot {
            self.record(self.pages.pool.file().damaged(read.id, "is marked all dead, but has live versions"));
        }
        let mut values = Vec::new();
        for (cell, &version) in leaf.cells().zip(versions).filter(|(cell, _)| cell.meta.is_overflow()) {
            let value = leaf.overflow(&cell);
            if value.granules().is_some_and(|granules| !granules.is_well_formed()) {
                self.record(unexpected_page(self.pages, read.id));
            } else if cell.stamp > NOW {
                let allocated: Vec<_> =
                    value.extent().pages().filter(|&page| self.is_allocated(page)).collect();
                for page in allocated {
                    self.reached_provisionally.insert(page);
                    value.granules().map(|granules| self.provisional_granules.insert(granules, page));
                }
            } else if !self.is_walked(version) {
                values.push(value);
            }
        }
        for value in values {
            self.visit_overflow(read, value)?;
        }
        self.findings.entries += entries;
        self.move_on_to(leaf.upper());
        Ok(Visit::Done)
    }

    /// The entries in the part of a leaf that has not been walked. `None` if it must be read again.
    fn count_entries(&mut self, id: PageId, copy: &Page) -> Result<Option<u64>> {
        let (Some(count), Some(next)) = (&mut self.count, &self.next) else { return Ok(Some(0)) };
        let mut reduced = Box::new(*copy);
        match visible::reduce(
            &mut reduced,
            &[]..system_row::FIRST_KEY,
            count.snapshot,
            &count.outcomes,
            &count.range_tombstones,
        ) {
            Ok(_) => {}
            Err(Irreducible::Unknown(commit)) => return count.outcomes.learn(commit, id).map(|()| None),
            Err(Irreducible::Malformed) => return Err(unexpected_page(self.pages, id)),
        }
        let leaf = StableNode::new(&reduced);
        let Counted { keys: [start, end], time } = &count.counted;
        let of_users = leaf.indexes_of(&start[..]..&end[..]);
        let is_entry = |&index: &usize| {
            let cell = leaf.cell(index);
            leaf.is_visible(index, count.snapshot)
                && !cell.meta.is_tombstone()
                && leaf.deadline(&cell) > *time
        };
        Ok(Some((of_users.start.max(leaf.seek(next.as_ref()))..of_users.end).filter(is_entry).count() as u64))
    }

    /// A fault in a value whose leaf has changed is passed over, since the value may have been freed.
    fn visit_overflow(&mut self, leaf: &OptimisticRead<'a>, value: OverflowRef) -> Result<()> {
        for page in value.extent().pages() {
            let linked = self.expect_allocated(page).and_then(|()| {
                let is_first_link = match value.granules() {
                    Some(granules) => self.granules.insert(granules, page),
                    None => !self.reached.contains(page),
                };
                let is_sound = is_first_link || self.is_written_since_start(page)?;
                if is_sound { Ok(()) } else { Err(self.damaged(page, "is linked to twice")) }
            });
            let is_followed = linked.is_ok();
            let checked = linked.and_then(|()| {
                self.reached.insert(page);
                let _ = self.verify_suspect(page, || leaf.is_valid())?;
                value.granules().map_or(Ok(()), |granules| self.expect_in_use(granules, page))?;
                let seen =
                    if value.granules().is_some() { &self.seen_as_shared } else { &self.seen_as_overflow };
                // Only a page that is new since the first pass, or is damaged, has to be read.
                if seen.contains(page) || self.kind_of(page)? == Some(value.page_kind()) {
                    return Ok(());
                }
                Err(self.damaged(page, "is linked to by a value, but is of another kind"))
            });
            if matches!(checked, Err(Error::Damaged { .. })) && !leaf.is_valid() {
                break;
            }
            self.record_damage(checked)?;
            if !is_followed {
                self.is_incomplete = true;
                break;
            }
        }
        Ok(())
    }

    fn expect_in_use(&self, granules: Granules, page: PageNo) -> Result<()> {
        let free = granules.mask_in(page) & !granules::in_use_on(self.pages, page)?;
        if free == 0 {
            Ok(())
        } else {
            Err(self.damaged(page, "has granules that are linked to, but are free"))
        }
    }

    fn expect_allocated(&self, page: PageNo) -> Result<()> {
        let is_allocated = self.is_allocated(page) || self.is_allocated_now(page)?;
        if is_allocated { Ok(()) } else { Err(self.damaged(page, "is linked to, but is free")) }
    }

    /// Verifies a page's checksum again, if it has failed once.
    fn verify_suspect(&mut self, page: PageNo, is_still_linked: impl Fn() -> bool) -> Result<Visit> {
        if self.suspects.contains(&page.id()) {
            let verified = self.pages.space().verify(page.id());
            if verified.is_err() && !is_still_linked() {
                return Ok(Visit::Stale);
            }
            self.suspects.remove(&page.id());
            self.record_damage(verified)?;
        }
        Ok(Visit::Done)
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
        self.record(self.damaged(page, detail));
    }

    fn damaged(&self, page: PageNo, detail: &str) -> Error {
        self.pages.pool.file().damaged(page.id(), detail)
    }

    fn record(&mut self, damage: Error) {
        let (problems, problem) = (&mut self.findings.problems, damage.to_string());
        if problems.len() < MOST_PROBLEMS && !problems.contains(&problem) {
            problems.push(problem);
        }
        self.first_fault.get_or_insert(damage);
    }
}
