//! Models of commits: small and large ones against each other, drops, readers and vacuum. They run a
//! whole database, so they are too large for loom.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::checker::Checker::Shuttle;
use super::disk::MemoryDisk;
use super::execution::together;
use super::fixture::World;
use super::tests;
use crate::{Db, Durability, Error, Options, Table};

const SCHEDULES: usize = 2000;

tests! {
    shuttle_an_add_is_not_lost_under_a_large_commit: run(add_against_blind_large);
    shuttle_an_add_is_not_lost_to_a_large_transaction: run(add_against_large_transaction);
    shuttle_large_commits_to_the_same_keys_have_one_order: run(overlapping_blind_large);
    shuttle_large_transactions_have_no_write_skew: run(|world| write_skew(world, true));
    shuttle_a_small_and_a_large_transaction_have_no_write_skew: run(|world| write_skew(world, false));
    shuttle_a_large_delete_covers_a_key_made_meanwhile: run(delete_against_creation);
    shuttle_a_table_with_rows_is_listed_after_a_drop: run(put_against_drop);
    shuttle_an_add_is_before_or_after_a_range_tombstone: run(add_against_range_tombstone);
    shuttle_a_range_tombstone_outlasts_earlier_provisional_versions: run(stamping_against_sweep);
    shuttle_vacuum_bares_nothing_that_a_range_tombstone_deletes: run(reader_against_sweep);
    shuttle_a_version_that_a_late_snapshot_sees_is_not_replaced: run(snapshot_against_replacement);
}

/// A database whose table has `a` and `b`, both 0. A commit of two keys is a large one.
struct Store {
    db: Db,
    table: Table,
}

fn set_up() -> (World, Db) {
    let (mut options, disk) = (Options::new(), Arc::new(MemoryDisk::default()));
    options = options.durability(Durability::Relaxed).cache_size(256 << 10).max_clients(8);
    let tuning = &mut options.tuning;
    (tuning.ring_size, tuning.segment_size, tuning.most_small_writes) = (128 << 10, 1 << 20, 1);
    (tuning.threads, tuning.disk) = (false, Some(disk.clone() as _));
    let db = options.open("db").unwrap();
    let mut world = World::around(Arc::clone(&db.engine().unwrap().region), disk);
    // It uses each feature, so that no execution spends its steps on the file's header.
    let store = Store { table: db.table("t").unwrap(), db: db.clone() };
    store.put_all(&["a", "b"], 0);
    store.table.clear().unwrap();
    store.put_all(&["a", "b"], 0);
    // These part the catalog, `a`, `b` and the system rows, so that a latch on one orders no other.
    for filler in ["0", "a", "zz"].iter().flat_map(|stem| (0..5).map(move |n| format!("{stem}~{n}"))) {
        store.table.put(filler, [0; 2000]).unwrap();
    }
    db.reclaim().unwrap();
    assert_eq!(store.read_both(), [Some(0); 2]);
    world.save();
    (world, db)
}

fn run(model: fn(&Store)) {
    Shuttle(SCHEDULES).check(set_up, move |(world, db)| {
        world.restore();
        db.engine().unwrap().tree.forget_what_is_cached();
        model(&Store { table: db.table("t").unwrap(), db: db.clone() });
    });
}

fn number(value: Option<Vec<u8>>) -> Option<i64> {
    value.map(|value| str::from_utf8(&value).unwrap().parse().unwrap())
}

fn both(first: impl Fn() + Sync, second: impl Fn() + Sync, meanwhile: impl FnOnce()) {
    let threads: [&(dyn Fn() + Sync); 2] = [&first, &second];
    together(threads, meanwhile);
}

impl Store {
    fn put_all(&self, keys: &[&str], value: i64) {
        let mut tx = self.db.begin().unwrap();
        keys.iter().for_each(|key| tx.put(&self.table, key, value.to_string()).unwrap());
        tx.commit().unwrap();
    }

    fn get(&self, key: &str) -> Option<i64> {
        number(self.table.get(key).unwrap())
    }

    /// `a` and `b` in one snapshot, which gives the same by key and by scan.
    fn read_both(&self) -> [Option<i64>; 2] {
        let snapshot = self.db.snapshot().unwrap();
        let by_key = ["a", "b"].map(|key| number(snapshot.get(&self.table, key).unwrap()));
        let scanned = ["a", "b"].into_iter().flat_map(|key| snapshot.range(&self.table, key..=key));
        let scanned = scanned.map(|entry| number(Some(entry.unwrap().1)));
        assert!(scanned.eq(by_key.into_iter().filter(Option::is_some)), "a snapshot has changed");
        by_key
    }

    fn refresh_horizon(&self) {
        let engine = self.db.engine().unwrap();
        let writer = engine.access().unwrap().writer();
        writer.snapshots.refresh_horizon(writer.pages.client).unwrap();
    }

    fn clear_and_vacuum(&self) {
        self.table.clear().unwrap();
        let engine = self.db.engine().unwrap();
        (0..2).for_each(|_| _ = engine.access().unwrap().vacuum_step(32).unwrap());
    }

    /// Reads `source`, and sets `targets` to what `change` makes of that. False on a conflict, or if it is absent.
    fn derive(&self, source: &str, targets: &[&str], change: fn(i64) -> i64) -> bool {
        let mut tx = self.db.begin().unwrap();
        let Some(value) = number(tx.get(&self.table, source).unwrap()).map(change) else { return false };
        targets.iter().for_each(|key| tx.put(&self.table, key, value.to_string()).unwrap());
        match tx.commit() {
            Err(Error::Conflict) => false,
            other => other.map(|()| true).unwrap(),
        }
    }
}

fn add_against_blind_large(store: &Store) {
    let sum = AtomicI64::new(0);
    both(
        || store.put_all(&["a", "b"], 10),
        || sum.store(store.table.add("a", 1).unwrap(), Relaxed),
        || {
            let [a, b] = store.read_both().map(Option::unwrap);
            assert_eq!(a / 10, b / 10, "a commit is seen in part");
        },
    );
    assert_eq!(store.get("a"), Some(if sum.into_inner() == 1 { 10 } else { 11 }), "an update was lost");
    // An add that lands after the commit, unaware of it, leaves the same value as one before it.
    assert!(store.db.check().unwrap().is_ok(), "versions are out of order");
}

fn add_against_large_transaction(store: &Store) {
    let added = AtomicI64::new(1);
    both(
        || _ = added.fetch_add(10 * i64::from(store.derive("a", &["a", "b"], |a| a + 10)), Relaxed),
        || _ = store.table.add("a", 1).unwrap(),
        || _ = store.read_both(),
    );
    assert_eq!(store.get("a"), Some(added.into_inner()), "an update was lost");
}

fn overlapping_blind_large(store: &Store) {
    let mut seen = Vec::new();
    both(|| store.put_all(&["a", "b"], 1), || store.put_all(&["a", "b"], 2), || seen.push(store.read_both()));
    seen.push(store.read_both());
    assert!(seen.iter().all(|[a, b]| a == b), "two commits are mixed");
    assert!(store.db.check().unwrap().is_ok(), "versions are out of order");
}

/// Each sets one key to one more than the other, so in any serial order they differ.
fn write_skew(store: &Store, are_both_large: bool) {
    let second: &[&str] = if are_both_large { &["b", "y"] } else { &["b"] };
    both(
        || _ = store.derive("b", &["a", "x"], |b| b + 1),
        || _ = store.derive("a", second, |a| a + 1),
        || (),
    );
    assert_ne!(store.get("a"), store.get("b"), "each missed the other, or both failed");
}

fn delete_against_creation(store: &Store) {
    let has_created = AtomicI64::new(0);
    let delete = || {
        let mut tx = store.db.begin().unwrap();
        ["absent", "b"].iter().for_each(|key| tx.delete(&store.table, key).unwrap());
        tx.commit().unwrap();
    };
    // It makes the key only while `b` is there, and so before the delete.
    let create = || {
        let mut tx = store.db.begin().unwrap();
        if tx.contains_key(&store.table, "b").unwrap() {
            tx.put(&store.table, "absent", "1").unwrap();
            has_created.store(tx.commit().is_ok().into(), Relaxed);
        }
    };
    both(delete, create, || ());
    assert_eq!(store.get("absent"), None, "a key outlived its deletion; made: {has_created:?}");
}

fn put_against_drop(store: &Store) {
    both(
        || store.table.put("x", "1").unwrap(),
        || store.put_all(&["y", "z"], 1),
        || _ = store.db.drop_table("t"),
    );
    let has_rows = store.table.first().unwrap().is_some();
    assert_eq!(store.db.tables().unwrap().len(), usize::from(has_rows), "the catalog and the rows disagree");
}

fn add_against_range_tombstone(store: &Store) {
    store.table.put("a", "5").unwrap();
    let sum = AtomicI64::new(0);
    both(|| sum.store(store.table.add("a", 1).unwrap(), Relaxed), || store.table.clear().unwrap(), || ());
    assert_eq!(store.get("a"), (sum.into_inner() == 1).then_some(1), "a deleted value was added to");
}

fn reader_against_sweep(store: &Store) {
    both(
        || _ = store.derive("a", &["a", "b"], |a| a + 1),
        || store.clear_and_vacuum(),
        || _ = store.read_both(),
    );
    assert_eq!(store.read_both(), [None; 2], "a deleted row is back");
}

fn stamping_against_sweep(store: &Store) {
    let mut was_before = false;
    let put: [&(dyn Fn() + Sync); 1] = [&|| store.put_all(&["a", "b"], 1)];
    together(put, || {
        was_before = store.get("a") == Some(1);
        store.clear_and_vacuum();
    });
    let [a, b] = store.read_both();
    assert!(a == b && (a.is_none() || !was_before), "a deleted row is back");
}

/// The version that holds 1 is newer than the only snapshot, until another opens.
fn snapshot_against_replacement(store: &Store) {
    let lasting = store.db.snapshot().unwrap();
    store.table.put("a", "1").unwrap();
    store.refresh_horizon();
    let mut late = None;
    both(
        || store.table.put("a", "2").unwrap(),
        || store.refresh_horizon(),
        || late = Some(store.db.snapshot().unwrap()),
    );
    store.table.put("a", "3").unwrap();
    let seen = number(late.unwrap().get(&store.table, "a").unwrap());
    assert!(matches!(seen, Some(1 | 2)), "a snapshot has lost its version");
    assert_eq!(number(lasting.get(&store.table, "a").unwrap()), Some(0), "a snapshot has changed");
}
