//! History is kept for as long as a consumer needs it, and no longer; and it never fills the disk.

use std::time::Duration;

use latchwork::{Db, Durability, Error, Options, Table, testing};

use crate::support::{HANG, Site, container, steps, wait_until};
use crate::{consumer, drain, open};

const MIB: u64 = 1 << 20;

/// Logs about twice so many bytes, over a few keys.
fn churn(table: &Table, bytes: u64) {
    (0..bytes / 1000).for_each(|round| table.put([round as u8 % 16], [round as u8; 1000]).unwrap());
}

fn log_bytes(db: &Db) -> u64 {
    db.stats().unwrap().log_bytes
}

/// How much one more put logs.
fn cost_of_a_put(db: &Db) -> u64 {
    let table = db.table("t").unwrap();
    table.put("probe", [0; 500]).unwrap();
    let position = || db.pipelined(|| table.put("probe", [1; 500])).unwrap().position().unwrap();
    // The least, since upkeep may log in between.
    Vec::from_iter((0..10).map(|_| position())).windows(2).map(|pair| pair[1] - pair[0]).min().unwrap()
}

#[test]
fn history_is_off_unless_a_consumer_exists() {
    let site = Site::new();
    let db = open(&site);
    let (plain, feed) = (cost_of_a_put(&db), db.changes().open().unwrap());
    assert!(cost_of_a_put(&db) > plain + 500);
    drop(feed);
    wait_until("history is off", || cost_of_a_put(&db) == plain);

    let child = site.spawn(0, |site, _| {
        let _feed = open(site).changes().open().unwrap();
        steps::reach(site, 1);
        steps::idle_until_killed();
    });
    steps::wait_for(&site, 1);
    testing::checkpoint(&db).unwrap();
    assert!(cost_of_a_put(&db) > plain + 500);
    child.kill();
    testing::checkpoint(&db).unwrap();
    assert_eq!(cost_of_a_put(&db), plain);
}

#[test]
fn log_is_kept_through_checkpoints_and_closes_and_goes_once_it_is_acknowledged() {
    let site = Site::new();
    drop(consumer(&open(&site), "c"));
    churn(&open(&site).table("t").unwrap(), 4 * MIB);
    let db = open(&site);
    db.reclaim().unwrap();
    assert!(log_bytes(&db) > 8 * MIB);
    let mut feed = consumer(&db, "c");
    assert_eq!(drain(&mut feed).len() as u64, 4 * MIB / 1000);
    feed.ack().unwrap();
    assert!(log_bytes(&db) < MIB);

    churn(&db.table("t").unwrap(), 2 * MIB);
    testing::checkpoint(&db).unwrap();
    db.drop_consumer("c").unwrap();
    assert!(log_bytes(&db) < MIB);
}

#[test]
fn a_consumer_past_its_limit_is_told_so_and_keeps_nothing() {
    let site = Site::new();
    let db = open(&site);
    let table = db.create_table("t").unwrap();
    let mut feed = db.changes().consumer("slow").max_bytes(MIB).open().unwrap();
    for _ in 0..8 {
        churn(&table, MIB);
        assert!(log_bytes(&db) < 4 * MIB);
    }
    let error = feed.next_commit().unwrap_err();
    assert!(matches!(error, Error::FellBehind { .. }) && error.to_string().contains("\"slow\""), "{error}");
    assert!(matches!(db.changes().consumer("slow").open(), Err(Error::FellBehind { .. })));
    assert!(db.consumers().unwrap()[0].has_fallen_behind);
    let mut feed = db.changes().consumer("slow").with_snapshot().open().unwrap();
    assert_eq!(feed.next_commit().unwrap().count(), 17);
    assert!(matches!(&db.consumers().unwrap()[..], [it] if !it.has_fallen_behind && it.max_bytes == MIB));
}

#[test]
fn a_waiting_consumer_is_not_left_behind_by_log_that_has_nothing_for_it() {
    let site = Site::new();
    let db = open(&site);
    let mut feed = db.changes().consumer("c").tables(["quiet"]).max_bytes(MIB).open().unwrap();
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| feed.next_commit_within(HANG).unwrap().unwrap().count());
        let (start, lock) = (db.consumers().unwrap()[0].position, db.lock(&"l".repeat(255)).unwrap());
        // Locks make no commit of the history, so only the growth of the log wakes the feed.
        for round in 0..12 {
            match round < 6 {
                true => (0..700).for_each(|_| drop(lock.acquire().unwrap())),
                false => churn(&db.table("busy").unwrap(), MIB / 5),
            }
            wait_until("it has passed over that", || db.consumers().unwrap()[0].behind_bytes < 600 << 10);
        }
        assert!(
            matches!(&db.consumers().unwrap()[..], [it] if !it.has_fallen_behind && it.position == start)
        );
        db.table("quiet").unwrap().put("at last", "").unwrap();
        assert_eq!(waiter.join().unwrap(), 2);
    });
}

#[test]
fn on_a_full_disk_the_history_goes_and_the_writes_go_on() {
    if container::lacks_root() {
        return;
    }
    let site = Site::new();
    let child = container::with_own_mounts(&site, 0, |site, _| {
        std::fs::create_dir(site.path("disk")).unwrap();
        container::cover(site, site.path("disk"), "24m");
        let db = Options::new().durability(Durability::Relaxed).open(site.path("disk/db")).unwrap();
        let (table, mut slow, mut quick) =
            (db.create_table("t").unwrap(), consumer(&db, "slow"), consumer(&db, "quick"));
        for _ in 0..600 {
            churn(&table, 50_000);
            assert_eq!(drain(&mut quick).len(), 50);
            quick.ack().unwrap();
        }
        assert!(matches!(slow.next_commit_within(Duration::ZERO), Err(Error::FellBehind { .. })));
    });
    child.finish();
}
