//! A commit stops after all its checks and before it has a position, and the world moves on.

use latchwork::testing::TestOptions;
use latchwork::{Db, Error, Table};

use crate::support::Site;
use crate::{once_stopped, open_with, relaxed, resume, stop_at, text};

const CHECKED: &str = "mtr.marked";

fn open(site: &Site) -> (Db, Table) {
    open_with(site, relaxed().without_threads())
}

/// A table whose keys `a` and `z` are `old`, and many leaves apart. It has never had a snapshot.
fn spread(site: &Site) -> (Db, Table) {
    let (db, table) = open(site);
    (0..100).for_each(|n| table.put(format!("m{n:02}"), [0; 1000]).unwrap());
    ["a", "z"].iter().for_each(|key| table.put(key, "old").unwrap());
    (db, table)
}

#[test]
fn a_late_write_to_a_leaf_that_was_only_read_conflicts_by_key() {
    for is_same_key in [true, false] {
        let site = Site::new();
        let (_db, table) = spread(&site);
        let reader = once_stopped(site.spawn(is_same_key.into(), |site, is_same_key| {
            let (db, table) = open(site);
            let mut tx = db.begin().unwrap();
            tx.put(&table, "z", tx.get(&table, "a").unwrap().unwrap().repeat(2)).unwrap();
            stop_at(CHECKED);
            assert_eq!(matches!(tx.commit(), Err(Error::Conflict)), is_same_key == 1);
        }));
        table.put(if is_same_key { "a" } else { "b" }, "new").unwrap();
        resume(reader);
        assert_eq!(text(table.get("z").unwrap()), if is_same_key { "old" } else { "oldold" });
    }
}

#[test]
fn a_late_snapshot_keeps_the_version_that_was_to_be_overwritten() {
    let site = Site::new();
    let (db, table) = spread(&site);
    let writer = once_stopped(site.spawn(0, |site, _| {
        let (_db, table) = open(site);
        stop_at(CHECKED);
        table.put("z", "new").unwrap();
    }));
    let snapshot = db.snapshot().unwrap();
    resume(writer);
    assert_eq!(text(snapshot.get(&table, "z").unwrap()), "old");
    assert_eq!(text(table.get("z").unwrap()), "new");
}

#[test]
fn a_late_snapshot_keeps_a_version_that_is_newer_than_a_lasting_snapshot() {
    let site = Site::new();
    let (db, table) = spread(&site);
    let lasting = db.snapshot().unwrap();
    table.put("z", "newer").unwrap();
    // Vacuum finds out where the newest snapshot is.
    db.reclaim().unwrap();
    let writer = once_stopped(site.spawn(0, |site, _| {
        let (_db, table) = open(site);
        stop_at(CHECKED);
        table.put("z", "newest").unwrap();
    }));
    let late = db.snapshot().unwrap();
    resume(writer);
    assert_eq!(text(lasting.get(&table, "z").unwrap()), "old");
    assert_eq!(text(late.get(&table, "z").unwrap()), "newer");
    assert_eq!(text(table.get("z").unwrap()), "newest");
}
