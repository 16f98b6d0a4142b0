//! Bits and codes that this release does not know, under good checksums: each is damage, never data.

use std::panic::{AssertUnwindSafe, catch_unwind};

use latchwork::testing::{Fate, TestOptions, arm};
use latchwork::{Db, Error, Result, Table};

use crate::disk::{Image, SimulatedDisk};
use crate::layout::{self, PAGE_HEADER, RECORD_HEADER, number, set_number};
use crate::sample::{FIRST_SEGMENT, path_of};
use crate::structure::{Data, MAP, ROOT, spoiled};
use crate::support::Site;
use crate::workload::{self, PATH};

const TOMBSTONE: u64 = 1 << 12;
const OVERFLOW: u64 = 1 << 13;
/// A deletion with a deadline.
const UNKNOWN_BIT: u64 = 1 << 15 | 1 << 12;
const UNKNOWN_KIND: u8 = u8::MAX;
const UNKNOWN_OPERATION: u8 = u8::MAX;

fn is_damaged<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::Damaged { .. }))
}

/// The keys of a spoiled database whose reads fail. All others give what was put.
fn unreadable_keys(table: &Table) -> Vec<[u8; 4]> {
    let is_unreadable = |key: &[u8; 4]| match table.get(key) {
        Ok(value) => {
            assert!(value.is_some_and(|value| value.starts_with(&[7; 300])));
            false
        }
        failed => is_damaged(failed) || panic!("an error other than damage"),
    };
    (0..100u32).map(u32::to_be_bytes).filter(is_unreadable).collect()
}

fn assert_scans_fail(table: &Table) {
    assert!(is_damaged(table.iter().collect::<Result<Vec<_>>>()));
    assert!(is_damaged(table.iter().rev().collect::<Result<Vec<_>>>()));
}

#[track_caller]
fn assert_check_names(db: &Db, page: usize) {
    let problems = db.check().unwrap().problems;
    assert!(problems.iter().any(|problem| problem.contains(&format!("page {page} "))), "{problems:?}");
}

/// Spoils the page that `spoil` returns, and expects every use of the keys there to be refused.
fn assert_refused_everywhere(spoil: impl FnOnce(&mut Data) -> usize) {
    let mut page = 0;
    let db = spoiled(|data| page = spoil(data));
    let table = db.table("t").unwrap();
    let unreadable = unreadable_keys(&table);
    let key = *unreadable.first().expect("some key is refused");
    assert!(is_damaged(table.contains_key(key)));
    assert!(is_damaged(db.snapshot().unwrap().get(&table, key)));
    assert_scans_fail(&table);
    assert!(is_damaged(table.put(key, "small")));
    assert!(is_damaged(table.put(key, vec![0; 1 << 20])));
    assert!(is_damaged(table.delete(key)));
    assert!(is_damaged(table.add(key, 1)));
    assert!(is_damaged(table.delete_range(..)));
    assert_check_names(&db, page);
    assert_eq!(unreadable_keys(&table), unreadable);
}

#[test]
fn a_version_with_an_unknown_bit_or_mixture_of_bits_is_refused() {
    // The cell has a value, which a tombstone never has, and it is no reference to overflow pages.
    for flags in [UNKNOWN_BIT, TOMBSTONE, OVERFLOW, TOMBSTONE | OVERFLOW] {
        assert_refused_everywhere(|data| {
            let leaf = data.leaf(1);
            data.add_flags(leaf, 3, flags);
            leaf
        });
    }
}

#[test]
fn a_link_with_an_unknown_bit_is_refused() {
    assert_refused_everywhere(|data| {
        data.add_flags(ROOT, 1, UNKNOWN_BIT);
        ROOT
    });
}

#[test]
fn a_node_of_an_unknown_kind_is_refused() {
    assert_refused_everywhere(|data| {
        let leaf = data.leaf(1);
        data.page(leaf)[0] = UNKNOWN_KIND;
        leaf
    });
    let db = spoiled(|data| data.page(ROOT)[0] = UNKNOWN_KIND);
    assert!(is_damaged(db.table("t").and_then(|table| table.get("any"))));
    assert_check_names(&db, ROOT);
}

#[test]
fn a_leaf_with_an_unknown_version_is_neither_pruned_nor_split() {
    let db = spoiled(|data| {
        let leaf = data.leaf(1);
        data.add_flags(leaf, 3, UNKNOWN_BIT);
    });
    let table = db.table("t").unwrap();
    let [key] = unreadable_keys(&table)[..] else { panic!("one key is refused") };
    let neighbour = |last: u8| [&key[..], &[last]].concat();
    assert!(is_damaged((0..10).try_for_each(|last| table.put(neighbour(last), [0; 1000]))));
    table.delete((u32::from_be_bytes(key) + 1).to_be_bytes()).unwrap();
    assert!(is_damaged(db.reclaim()));
    assert!(is_damaged(table.get(key)));
}

#[test]
fn an_overflow_page_of_an_unknown_kind_is_refused() {
    let mut page = 0;
    let db = spoiled(|data| {
        let leaf = data.leaf(0);
        page = data.link(leaf, 1);
        data.page(page)[0] = UNKNOWN_KIND;
    });
    let table = db.table("t").unwrap();
    assert_eq!(unreadable_keys(&table), [[0; 4]]);
    assert_scans_fail(&table);
    assert_check_names(&db, page);
}

#[test]
fn a_map_of_an_unknown_kind_is_refused() {
    let db = spoiled(|data| data.page(MAP)[0] = UNKNOWN_KIND);
    assert!(is_damaged(db.table("t").unwrap().put("new", [0; 5000])));
    assert!(is_damaged(db.stats()));
    assert!(is_damaged(db.reclaim()));
    assert_check_names(&db, MAP);
}

#[test]
fn a_page_that_is_free_already_is_not_freed_again() {
    let db = spoiled(|data| {
        let leaf = data.leaf(0);
        let overflow = data.link(leaf, 1);
        data.flip_allocation(overflow);
    });
    db.table("t").unwrap().delete([0; 4]).unwrap();
    assert!(is_damaged(db.reclaim()));
}

/// Opens a database that takes no checkpoint, and has all its log in the first segment.
fn open(disk: &SimulatedDisk) -> Result<Db> {
    workload::options(disk).log_sizes(64 << 10, 16 << 20).checkpoint_every(16 << 20).open(PATH)
}

/// A database whose root is a leaf with the catalog's cell and one other, and whose last record is long.
fn with_one_key(disk: &SimulatedDisk) -> Db {
    let db = open(disk).unwrap();
    db.table("t").unwrap().put("key", "first").unwrap();
    db.table("t").unwrap().put("key", [7; 100]).unwrap();
    db
}

fn crashed_with_one_key() -> Image {
    let disk = SimulatedDisk::new(0);
    disk.kill(with_one_key(&disk));
    disk.image()
}

/// `image`, with the last record changed by `forge`, and sealed again.
fn with_last_record(image: &Image, forge: impl FnOnce(&mut Vec<u8>)) -> Image {
    let segment = image.read(path_of(FIRST_SEGMENT));
    let place = layout::records(&segment).pop().unwrap();
    let mut record = segment[place.clone()].to_vec();
    let mut payload = record.split_off(RECORD_HEADER);
    let kind = number(&record, 0, 4) - payload.len() as u64;
    forge(&mut payload);
    set_number(&mut record, 0, 4, kind + payload.len() as u64);
    record.extend(payload);
    layout::seal_record(&mut record, layout::identity(&segment), place.start);
    record.resize(place.len(), 0);
    image.with_bytes(path_of(FIRST_SEGMENT), place.start, &record)
}

fn section(page: usize, ops: &[u8]) -> Vec<u8> {
    [&(page as u32).to_le_bytes()[..], &(ops.len() as u16).to_le_bytes(), ops].concat()
}

/// Expects recovery to redo the record that `sections` makes of a code that is `known`, and to refuse
/// the same with one that is `unknown`.
#[track_caller]
fn assert_redo_refuses(known: u8, unknown: u8, sections: impl Fn(u8) -> Vec<u8>) {
    let recover = |code| {
        let image = with_last_record(&crashed_with_one_key(), |payload| {
            *payload = [vec![0], sections(code)].concat()
        });
        open(&SimulatedDisk::holding(image, 0)).map(drop)
    };
    recover(known).unwrap();
    assert!(is_damaged(recover(unknown)));
}

#[test]
fn redo_refuses_an_unknown_operation_or_operand() {
    const HIGH_BIT: u8 = (UNKNOWN_BIT >> 8) as u8;
    // The layouts are in `docs/format.md`.
    assert_redo_refuses(3, UNKNOWN_OPERATION, |operation| section(ROOT, &[operation, 1, 0, 0, 0]));
    assert_redo_refuses(0, HIGH_BIT, |flags| section(ROOT, &[3, 1, 0, 0, flags]));
    assert_redo_refuses(0, HIGH_BIT, |flags| section(ROOT, &[2, 2, 0, 0, flags, 1, 0, u8::MAX]));
    assert_redo_refuses(0, UNKNOWN_KIND, |kind| section(ROOT + 1, &[1, 1, 0, 0, 0, kind]));
    assert_redo_refuses(0, 2, |in_use| section(MAP, &[7, in_use, 9, 0, 1, 0]));
}

#[test]
fn redo_refuses_an_unknown_operation_that_its_page_does_not_need() {
    // After the first section the page is as new as the record, so the second is passed over.
    assert_redo_refuses(3, UNKNOWN_OPERATION, |operation| {
        [section(ROOT, &[]), section(ROOT, &[operation, 1, 0, 0, 0])].concat()
    });
}

#[test]
fn redo_refuses_a_record_of_an_unknown_kind() {
    let image = with_last_record(&crashed_with_one_key(), |payload| payload[0] = UNKNOWN_KIND);
    assert!(is_damaged(open(&SimulatedDisk::holding(image, 0))));
}

#[test]
fn redo_refuses_a_page_of_an_unknown_kind() {
    let image = crashed_with_one_key();
    let mut data = image.read(path_of("data"));
    let identity = layout::identity(&data);
    let root = &mut data[layout::block_of(ROOT)];
    root[PAGE_HEADER] = UNKNOWN_KIND;
    layout::seal_block(root, identity, ROOT);
    assert!(is_damaged(open(&SimulatedDisk::holding(image.with_file(path_of("data"), &data), 0))));
}

#[test]
fn single_page_recovery_refuses_an_unknown_record_or_operation() {
    /// Reads a key whose leaf a writer has torn, after the last record for that leaf was forged.
    fn read_after(forge: fn(&mut Vec<u8>)) -> Result<Option<Vec<u8>>> {
        let disk = SimulatedDisk::new(0);
        let table = with_one_key(&disk).table("t").unwrap();
        arm("mtr.marked", 0, Fate::Panic);
        catch_unwind(AssertUnwindSafe(|| table.put("key", "torn"))).unwrap_err();
        disk.restore(with_last_record(&disk.image(), forge));
        table.get("key")
    }
    // In a process of its own, since a kill point is armed for all of one.
    let cases = |_: &Site, _| {
        assert_eq!(read_after(|_| {}).unwrap().unwrap(), [7; 100]);
        assert!(is_damaged(read_after(|payload| payload[0] = UNKNOWN_KIND)));
        assert!(is_damaged(read_after(|payload| payload[7] = UNKNOWN_OPERATION)));
    };
    Site::new().spawn(0, cases).finish();
}
