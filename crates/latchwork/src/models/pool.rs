//! Models of the pool: eviction against look-ups, loads and write-back, in a cache of a few frames.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use super::checker::Checker::{self, Loom, Shuttle};
use super::execution::together;
use super::fixture::{Witness, World};
use super::tests;
use crate::Result;
use crate::latch::Mode;
use crate::os::sync::AtomicU32;
use crate::pool::{
    BLOCK, CacheSize, Heat, LogHooks, PageFile, PageFileHeader, PageId, PoolClient, PoolOffsets, SharedPool,
    TornPage, page_of,
};
use crate::position::Lsn;
use crate::shm::Client;

tests! {
    loom_eviction_against_a_latched_look_up: run(Loom(2), 2, FULL, &[&[Read(0)], &[Read(2)]]);
    loom_eviction_against_an_optimistic_look_up: run(Loom(2), 2, FULL, &[&[ReadOptimistic(0)], &[Read(2)]]);
    loom_optimistic_read_against_a_writer: run(Loom(3), 1, &[Read(0)], &[&[ReadOptimistic(0)], &[Write(0)]]);
    loom_two_loads_of_one_page: run(Loom(2), 2, &[], &[&[Write(0)], &[Write(0)]]);
    loom_eviction_against_a_second_load: run(Loom(1), 2, FULL, &[&[Write(2)], &[Write(2)]]);
    loom_eviction_against_a_writer: run(Loom(2), 2, FULL, &[&[Write(0)], &[Read(2)]]);
    loom_write_back_against_a_writer: run(Loom(2), 1, &[Write(0)], &[&[Write(0)], &[Flush]]);
    shuttle_pages_churn_through_two_frames: run(
        Shuttle(500),
        2,
        &[Read(0), Write(1)],
        &[&[Write(0), Read(2)], &[Write(2), ReadOptimistic(0)], &[ReadOptimistic(1), Write(2)], &[Flush, Read(0)]],
    );
    shuttle_one_chain_changes_under_look_ups: run(
        Shuttle(500),
        3,
        &[Read(0), Read(1), Read(2)],
        &[&[Write(3), Read(0)], &[Write(3), ReadOptimistic(2)], &[ReadOptimistic(0), Write(1)], &[Read(1), Write(3)]],
    );
}

use Action::{Flush, Read, ReadOptimistic, Write};

/// What a thread does, and to which of the model's pages.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Read(usize),
    ReadOptimistic(usize),
    /// Adds one to the page's count.
    Write(usize),
    Flush,
}

/// It fills two frames, and leaves the first page next to be evicted.
const FULL: &[Action] = &[Read(0), Read(1)];

/// The model's pages. In the table of a cache of three frames, all but the second share a chain.
const PAGES: [u64; 4] = [0, 1, 15, 22];

/// Where a page holds its own number, and the two copies of its count.
const NUMBER: usize = 0;
const COUNTS: [usize; 2] = [1, 2];

struct NoLog;

impl LogHooks for NoLog {
    fn sync_to(&self, _client: Client<'_>, _position: Lsn) -> Result<()> {
        Ok(())
    }

    fn end(&self) -> Option<Lsn> {
        None
    }

    fn lets_pages_run_ahead(&self) -> bool {
        true
    }

    fn can_redo(&self) -> bool {
        false
    }

    fn rebuild(&self, _client: Client<'_>, _redo: Lsn, _pages: &mut [TornPage]) -> Result<()> {
        panic!("a page was taken for torn, though nobody died")
    }
}

struct Fixture {
    world: World,
    pool: SharedPool,
    heat: Heat,
    /// They stand for each page's bytes, to those who latch it and to those who do not.
    latched: [Witness; PAGES.len()],
    changes: Box<[AtomicU32; PAGES.len()]>,
}

fn set_up(frames: usize, heat: Heat, first: &[Action]) -> Fixture {
    let (world, place) =
        World::new(|layout| PoolOffsets::lay_out(layout, CacheSize::new(Some(frames * BLOCK), 0)));
    let (files, path) = (world.files(), Path::new("pages"));
    let mut blocks = vec![[0; BLOCK]; PAGES[PAGES.len() - 1] as usize + 1];
    blocks.iter_mut().zip(0..).for_each(|(block, number)| page_of(block)[NUMBER] = number);
    PageFile::draft(&files, path, &PageFileHeader::new(1, 0), &mut blocks).unwrap();
    PageFile::publish(&files, path).unwrap();
    let (file, header) = PageFile::open(&files, path).unwrap();
    let pool = SharedPool::attach(&world.region, &place, file, Default::default());
    let mut fixture = Fixture { world, pool, heat, latched: Default::default(), changes: Default::default() };
    fixture.pages().recover(&header, &|_| false).unwrap();
    first.iter().for_each(|&action| fixture.perform(action));
    fixture.world.save();
    fixture
}

impl Fixture {
    fn pages(&self) -> PoolClient<'_> {
        PoolClient { pool: &self.pool, client: self.world.client(), hooks: &NoLog }
    }

    fn perform(&self, action: Action) {
        match action {
            Read(page) => drop(self.read(page)),
            ReadOptimistic(page) => self.read_optimistic(page),
            Write(page) => self.write(page),
            Flush => assert!(self.pages().write_all(&|| true).unwrap()),
        }
    }

    /// Returns the page's count.
    fn read(&self, page: usize) -> u8 {
        let latched = self.pages().latch(PageId(PAGES[page]), Mode::Shared, self.heat).unwrap();
        self.latched[page].read();
        let bytes = latched.page();
        check(page, bytes[NUMBER], COUNTS.map(|at| bytes[at]))
    }

    fn read_optimistic(&self, page: usize) {
        let optimistic = self.pages().read_optimistic(PageId(PAGES[page]), self.heat).unwrap();
        let (view, changes) = (optimistic.view(), self.changes[page].load(Relaxed));
        let (number, counts) = (view.u8_at(NUMBER), COUNTS.map(|at| view.u8_at(at)));
        // Plain bytes are never stale, so their stand-ins must also be read as they now are.
        self.changes[page].fetch_add(0, Relaxed);
        self.world.disk.touch();
        if optimistic.is_valid() {
            assert_eq!(changes, 2 * u32::from(check(page, number, counts)), "a torn read was validated");
        }
    }

    fn write(&self, page: usize) {
        let mut latched = self.pages().latch(PageId(PAGES[page]), Mode::Exclusive, self.heat).unwrap();
        self.latched[page].write();
        let bytes = latched.page();
        let count = check(page, bytes[NUMBER], COUNTS.map(|at| bytes[at]));
        latched.begin_change();
        for at in COUNTS {
            self.changes[page].fetch_add(1, Relaxed);
            latched.page_mut()[at] = count + 1;
        }
        latched.end_change();
    }
}

fn check(page: usize, number: u8, counts: [u8; 2]) -> u8 {
    assert_eq!(u64::from(number), PAGES[page], "another page was lent");
    assert_eq!(counts[0], counts[1], "a page was lent half changed");
    counts[0]
}

/// Each client gets the page that it asked for, whole, and no change is lost, even once every page
/// has been through the file.
fn run(checker: Checker, frames: usize, first: &'static [Action], scripts: &'static [&[Action]]) {
    let model = move |fixture: &Fixture| {
        fixture.world.restore();
        let perform = |script: &[Action]| script.iter().for_each(|&action| fixture.perform(action));
        together(scripts.iter().map(|script| move || perform(script)), || ());
        let steps = || scripts.iter().copied().flatten().chain(first);
        let writes = |page| steps().filter(|&&action| action == Write(page)).count();
        let changed = || (0..PAGES.len()).filter(|&page| writes(page) > 0);
        for page in changed() {
            assert_eq!(usize::from(fixture.read(page)), writes(page), "a change was lost");
        }
        fixture.perform(Flush);
        let (file, mut block) = (fixture.pool.file().data(), [0; BLOCK]);
        for page in changed() {
            file.read_at(&mut block, (PAGES[page] + 1) * BLOCK as u64).unwrap();
            assert_eq!(usize::from(page_of(&mut block)[COUNTS[0]]), writes(page), "the file lacks a change");
        }
    };
    // Loom would try every stale value of the usage counts, which cold pages leave alone.
    let heat = if matches!(checker, Loom(_)) { Heat::Cold } else { Heat::Warm };
    checker.check(|| set_up(frames, heat, first), model);
}
