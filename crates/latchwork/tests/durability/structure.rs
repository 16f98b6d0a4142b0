//! A broken tree whose checksums are all good: `check` notices, and other calls report it.

use latchwork::{Db, Error};

use crate::disk::SimulatedDisk;
use crate::guard::guarded;
use crate::layout::{self, PAGE_HEADER, number, set_number};
use crate::sample::path_of;
use crate::workload;

pub const MAP: usize = 0;
pub const ROOT: usize = 1;
// Offsets in a page: see `tree/page`.
const LEVEL: usize = 1;
const COUNT: usize = 2;
const SLOTS: usize = 40;
const BITS: usize = 16;

/// A data file with a root over leaves, which begin with two values in extents, and then two that share a page.
pub struct Data(Vec<u8>);

impl Data {
    pub fn page(&mut self, page: usize) -> &mut [u8] {
        &mut self.0[layout::block_of(page)][PAGE_HEADER..]
    }

    /// Where the value of a cell lies in its page.
    fn value_at(&mut self, page: usize, index: usize) -> usize {
        let slot = &self.page(page)[SLOTS + 8 * index..];
        (number(slot, 4, 2) + 10 + number(slot, 6, 2)) as usize
    }

    /// Sets some bits in the meta word of a cell.
    pub fn add_flags(&mut self, page: usize, index: usize, flags: u64) {
        let at = number(self.page(page), SLOTS + 8 * index + 4, 2) as usize + 8;
        let meta = number(self.page(page), at, 2);
        set_number(self.page(page), at, 2, meta | flags);
    }

    /// The page that a cell links to. Links leave the maps out of their count.
    pub fn link(&mut self, page: usize, index: usize) -> usize {
        let at = self.value_at(page, index);
        number(self.page(page), at, 4) as usize + 1
    }

    fn set_link(&mut self, page: usize, index: usize, to: usize) {
        let at = self.value_at(page, index);
        set_number(self.page(page), at, 4, to as u64 - 1);
    }

    pub fn leaf(&mut self, index: usize) -> usize {
        self.link(ROOT, index)
    }

    /// Moves the second value that shares a page to another granule there.
    fn set_granule(&mut self, granule: u64) {
        let leaf = self.leaf(0);
        let at = self.value_at(leaf, 4);
        set_number(self.page(leaf), at + 6, 2, granule);
    }

    /// Flips the bit of a granule of that page.
    fn flip_granule(&mut self, granule: usize) {
        let leaf = self.leaf(0);
        let (shared, index) = (self.link(leaf, 4), number(self.page(MAP), 4, 4) as usize + 1);
        let map = number(self.page(index), BITS, 4) as usize + 1;
        self.page(map)[BITS + (shared - 1) * 8 + granule / 8] ^= 1 << (granule % 8);
    }

    pub fn flip_allocation(&mut self, page: usize) {
        self.page(MAP)[BITS + (page - 1) / 8] ^= 1 << ((page - 1) % 8);
    }
}

pub fn spoiled(spoil: impl FnOnce(&mut Data)) -> Db {
    let disk = SimulatedDisk::new(0);
    let db = workload::open(&disk).unwrap();
    let table = db.table("t").unwrap();
    (0..100u32).for_each(|key| {
        table
            .put(
                key.to_be_bytes(),
                vec![7; [14_000, 14_000, 3000, 3000].get(key as usize).copied().unwrap_or(300)],
            )
            .unwrap()
    });
    drop((table, db));

    let mut data = Data(disk.image().read(path_of("data")));
    spoil(&mut data);
    let identity = layout::identity(&data.0);
    for page in layout::written_pages(&data.0) {
        layout::seal_block(&mut data.0[layout::block_of(page)], identity, page);
    }
    let forged = disk.sibling(disk.image().with_file(path_of("data"), &data.0));
    workload::open(&forged).unwrap()
}

fn problems_after(spoil: fn(&mut Data)) -> Vec<String> {
    spoiled(spoil).check().unwrap().problems
}

#[track_caller]
fn expect(problem: &str, spoil: fn(&mut Data)) {
    let problems = problems_after(spoil);
    let names_it = |found: &String| found.contains(problem) && found.contains("/data: damaged at offset");
    assert!(problems.iter().any(names_it), "{problems:?}");
}

#[test]
fn resealing_alone_breaks_nothing() {
    assert_eq!(problems_after(|_| {}), [""; 0]);
}

#[test]
fn check_notices_keys_out_of_order() {
    expect("has keys out of order", |data| {
        let leaf = data.leaf(1);
        data.page(leaf)[SLOTS..SLOTS + 16].rotate_left(8);
    });
}

#[test]
fn dropping_a_table_reports_keys_out_of_order() {
    let db = spoiled(|data| {
        let leaf = data.leaf(1);
        data.page(leaf)[SLOTS + 16..SLOTS + 32].rotate_left(8);
    });
    assert!(matches!(db.drop_table("t"), Err(Error::Damaged { .. })));
}

#[test]
fn validating_a_range_reports_a_fence_that_leads_back() {
    guarded("a parent that disagrees with a fence", || {
        // The second leaf now begins a little later for its parent, which a backward scan never notices.
        let db = spoiled(|data| {
            let cell = number(data.page(ROOT), SLOTS + 8 + 4, 2) as usize;
            set_number(data.page(ROOT), cell, 8, 0);
        });
        let (table, mut transaction) = (db.table("t")?, db.begin()?);
        assert_eq!(transaction.iter(&table).rev().filter(Result::is_ok).count(), 100);
        transaction.put(&table, "key", "value")?;
        assert!(matches!(transaction.commit(), Err(Error::Damaged { .. })));
        Ok(())
    });
}

#[test]
fn check_notices_a_malformed_page() {
    expect("is malformed", |data| {
        let leaf = data.leaf(1);
        data.page(leaf)[COUNT] -= 1;
    });
}

#[test]
fn check_notices_a_version_from_the_future() {
    expect("newer than the log", |data| {
        let leaf = data.leaf(1);
        let cell = number(data.page(leaf), SLOTS + 4, 2) as usize;
        set_number(data.page(leaf), cell, 8, 1 << 40);
    });
}

#[test]
fn check_notices_wrong_links() {
    expect("other fences than its parent", |data| {
        let (first, second) = (data.leaf(1), data.leaf(2));
        data.set_link(ROOT, 1, second);
        data.set_link(ROOT, 2, first);
    });
    expect("is linked to twice", |data| data.set_link(ROOT, 1, ROOT));
    expect("is linked to, but is free", |data| data.set_link(ROOT, 1, 1 << 30));
    expect("is at the wrong level", |data| data.page(ROOT)[LEVEL] += 1);
}

#[test]
fn check_notices_a_page_that_is_not_used_exactly_once() {
    expect("is linked to twice", |data| {
        // The first cell is the catalog's.
        let leaf = data.leaf(0);
        let overflow = data.link(leaf, 1);
        data.set_link(leaf, 2, overflow);
    });
    expect("is linked to, but is free", |data| {
        let leaf = data.leaf(1);
        data.flip_allocation(leaf);
    });
    expect("nothing links to it", |data| data.flip_allocation(25));
}

#[test]
fn check_notices_a_granule_that_is_not_used_exactly_once() {
    expect("is linked to twice", |data| data.set_granule(10));
    expect("is not the tree page", |data| data.set_granule(64));
    expect("has granules that are linked to, but are free", |data| data.flip_granule(30));
    expect("has granules in use that nothing links to", |data| data.flip_granule(60));
}

#[test]
fn a_granule_that_is_free_already_is_not_freed_again() {
    let db = spoiled(|data| data.flip_granule(30));
    db.table("t").unwrap().delete(3u32.to_be_bytes()).unwrap();
    assert!(matches!(db.reclaim(), Err(Error::Damaged { .. })));
}

#[test]
fn check_finds_exactly_the_leaked_page_while_pages_change_hands() {
    let db = spoiled(|data| data.flip_allocation(25));
    let (table, expected) = (db.table("busy").unwrap(), db.check().unwrap().problems);
    assert_eq!(expected.iter().filter(|problem| problem.contains("nothing links to it")).count(), 1);
    std::thread::scope(|scope| {
        let writer =
            scope.spawn(|| (0..300).for_each(|n| table.put([n as u8 % 5], vec![1; n * 200]).unwrap()));
        while !writer.is_finished() {
            assert_eq!(db.check().unwrap().problems, expected);
        }
    });
}

#[test]
fn forged_length_of_a_value_takes_no_memory() {
    guarded("a value of 1 GiB", || {
        let db = spoiled(|data| {
            let leaf = data.leaf(0);
            let at = data.value_at(leaf, 1);
            set_number(data.page(leaf), at + 4, 4, 1 << 30);
        });
        assert!(matches!(db.table("t")?.get(0u32.to_be_bytes()), Err(Error::Damaged { .. })));
        Ok(())
    });
}
