//! Who waits for the disk, and when. Where no thread runs, every sync is some caller's.

use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Error, Options, Table};

use crate::support::{Site, wait_until};
use crate::{listed, once_stopped, open_with, relaxed, resume, stop_at, text};

fn syncs_during(db: &Db, work: impl FnOnce()) -> u64 {
    let before = db.stats().unwrap().syncs;
    work();
    db.stats().unwrap().syncs - before
}

#[test]
fn durability_is_chosen_by_the_handle_the_table_or_the_transaction() {
    use Durability::{Durable, Relaxed};
    for (default, other) in [(Durable, Relaxed), (Relaxed, Durable)] {
        let site = Site::new();
        let (db, table) = open_with(&site, Options::new().durability(default).without_threads());
        table.put("k", "0").unwrap();
        let syncs = |durability| u64::from(durability == Durable);
        assert_eq!(syncs_during(&db, || table.put("k", "1").unwrap()), syncs(default));
        assert_eq!(syncs_during(&db, || table.with_durability(other).put("k", "2").unwrap()), syncs(other));
        let mut tx = db.begin().unwrap();
        tx.set_durability(other);
        tx.put(&table, "k", "3").unwrap();
        assert_eq!(syncs_during(&db, || tx.commit().unwrap()), syncs(other));
    }
}

#[test]
fn sync_and_close_cover_relaxed_commits() {
    let site = Site::new();
    let ((db, table), (other, _)) =
        (open_with(&site, relaxed().without_threads()), open_with(&site, relaxed().without_threads()));
    table.put("k", "1").unwrap();
    assert_eq!([(); 2].map(|()| syncs_during(&db, || other.sync().unwrap())), [1, 0]);
    table.put("k", "2").unwrap();
    assert_eq!(syncs_during(&db, || other.close().unwrap()), 1);
    db.close().unwrap();
    assert_eq!(listed(table.iter()), "k=2");
}

#[test]
fn a_handle_that_closes_leaves_nobody_relying_on_its_timer() {
    let site = Site::new();
    let (db, table) = open_with(&site, relaxed());
    // A round proves nothing if its commits are so far apart that the second finds the first overdue.
    for _ in 0..5 {
        let (leaving, its_table) = open_with(&site, relaxed());
        its_table.put("k", "1").unwrap();
        drop((leaving, its_table));
        let before = db.stats().unwrap().syncs;
        table.put("k", "2").unwrap();
        wait_until("the commit is synced", || db.stats().unwrap().syncs > before);
    }
}

/// Counts the syncs that `read` makes while another process's `Durable` commit awaits one.
fn syncs_of_reader(deletes: bool, read: impl FnOnce(&Db, &Table)) -> u64 {
    let site = Site::new();
    let (db, table) = open_with(&site, relaxed().without_threads());
    table.put("k", "1").unwrap();
    table.put("other", "1").unwrap();
    let writer = once_stopped(site.spawn(deletes.into(), |site, deletes| {
        let (_db, table) = open_with(site, Options::new().without_threads());
        stop_at("commit.installed");
        if deletes == 1 { table.delete("k") } else { table.put("k", "2") }.unwrap();
    }));
    let syncs = syncs_during(&db, || read(&db, &table));
    resume(writer);
    syncs
}

#[test]
fn nobody_acts_on_a_durable_commit_before_it_is_on_disk() {
    let reads: [fn(&Db, &Table); 9] = [
        |_, table| assert_ne!(text(table.get("k").unwrap()), "1"),
        |_, table| _ = table.contains_key("k").unwrap(),
        |_, table| _ = table.iter().count(),
        |_, table| _ = table.add("k", 1).unwrap(),
        |_, table| assert!(!table.compare_and_swap("k", Some(b"1"), None).unwrap()),
        |db, table| _ = db.snapshot().unwrap().get(table, "k").unwrap(),
        |db, table| _ = db.begin().unwrap().first(table).unwrap(),
        |db, table| _ = db.transact(|tx| tx.get(table, "k").and(Err::<(), _>(Error::Interrupted))),
        |db, table| _ = db.transact(|tx| Ok::<_, Error>(tx.iter(table))).unwrap().count(),
    ];
    for (index, read) in reads.into_iter().enumerate() {
        assert_eq!([false, true].map(|deletes| syncs_of_reader(deletes, read)), [1, 1], "read {index}");
    }
    assert_eq!(syncs_of_reader(false, |_, table| _ = table.get("other").unwrap()), 0);
}

#[test]
fn transact_puts_that_wait_off_until_it_returns() {
    let syncs = syncs_of_reader(false, |db, table| {
        db.transact(|tx| {
            assert_eq!(syncs_during(db, || assert_eq!(text(tx.get(table, "k").unwrap()), "2")), 0);
            tx.put(table, "k", "3")
        })
        .unwrap();
    });
    assert_eq!(syncs, 1);
}
