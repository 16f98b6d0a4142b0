//! Handles across `fork`. Each test runs in a child, where no other test's threads hold locks.

use latchwork::testing::{self, Fate};
use latchwork::{Durability, Error, Options};

use crate::steps::{assert_sound, open, open_with, reach, text, wait_for};
use crate::support::fork::{fork, join};
use crate::support::{HANG, Site, block_on};

#[test]
fn a_handle_works_in_the_parent_and_in_forked_workers() {
    let site = Site::new();
    let parent = |site: &Site, _| {
        let (db, table) = open_with(site, Options::new().durability(Durability::Relaxed));
        let count = || (0..100).for_each(|_| _ = table.add("count", 1).unwrap());
        // So that the library's threads are running as we fork.
        count();
        let worker = || {
            count();
            join(fork(count));
        };
        let workers = [(); 4].map(|()| fork(worker));
        count();
        workers.into_iter().for_each(join);
        assert_eq!(text(&table, "count").unwrap(), "1000");
        assert_sound(&db);
    };
    site.spawn(0, parent).finish();
}

#[test]
fn a_forked_child_that_drops_or_ignores_its_handles_leaves_the_parent_alone() {
    let site = Site::new();
    let parent = |site: &Site, _| {
        let (db, table) = open(site);
        table.put("key", "old").unwrap();
        let mut tx = db.begin().unwrap();
        tx.put(&table, "other", "new").unwrap();
        let pending = db.pipelined(|| table.put("key", "old")).unwrap();
        let mut held = Some((db.snapshot().unwrap(), table.iter(), tx, pending, table, db));
        join(fork(|| {}));
        join(fork(|| drop(held.take())));
        join(fork(|| {
            let (snapshot, mut entries, tx, pending, table, db) = held.take().unwrap();
            assert!(matches!(pending.wait(), Err(Error::Forked)));
            block_on(db.pipelined(|| db.table("child's")?.put("key", "")).unwrap()).unwrap();
            assert!(matches!(snapshot.get(&table, "key"), Err(Error::Forked)));
            assert!(matches!(entries.next(), Some(Err(Error::Forked))));
            assert!(matches!(tx.commit(), Err(Error::Forked)));
        }));

        let (snapshot, entries, tx, pending, table, db) = held.unwrap();
        pending.wait().unwrap();
        table.put("key", "new").unwrap();
        db.reclaim().unwrap();
        assert_eq!(snapshot.get(&table, "key").unwrap().unwrap(), b"old");
        assert_eq!(entries.map(Result::unwrap).collect::<Vec<_>>(), [(b"key".into(), b"old".into())]);
        tx.commit().unwrap();
        let stats = open(site).0.stats().unwrap();
        assert_eq!(
            (stats.processes, stats.region),
            (vec![std::process::id(); 2], db.stats().unwrap().region)
        );
    };
    site.spawn(0, parent).finish();
}

#[test]
fn a_parents_death_is_noticed_while_its_forked_child_lives() {
    let site = Site::new();
    let (db, table) = open_with(&site, Options::new().timeout(HANG / 2));
    let parent = |site: &Site, _| {
        let (_db, table) = open(site);
        fork(|| {
            wait_for(site, 1);
            table.put("orphan", "alive").unwrap();
            reach(site, 2);
        });
        testing::arm("mtr.marked", 0, Fate::Kill);
        table.put("key", "the parent's").unwrap();
    };
    site.spawn(0, parent).expect_killed();
    table.put("key", "ours").unwrap();
    assert_eq!(db.stats().unwrap().resets, 1);
    reach(&site, 1);
    wait_for(&site, 2);
    assert_eq!(text(&table, "orphan").unwrap(), "alive");
    assert_sound(&db);
}
