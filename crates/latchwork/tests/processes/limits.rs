//! The ends of each range: clients, keys, values and the cache.

use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use latchwork::testing::{self, Fate};
use latchwork::{Durability, Error, MAX_VALUE_SIZE, Options};

use crate::steps::{
    assert_sound, follow, idle_until_killed, open, open_with, reach, text, wait_for, wait_until_stopped,
};
use crate::support::{Child, Site, sized, wait_until};

#[test]
fn the_slots_of_killed_workers_are_reclaimed() {
    const MAX_CLIENTS: u64 = 8;
    let site = Site::new();
    let (db, table) = open_with(&site, Options::new().max_clients(MAX_CLIENTS as usize));
    table.add("count", 1).unwrap();
    let worker = |site: &Site, _| {
        let (db, table) = open(site);
        table.add("count", 1).unwrap();
        let _snapshots = [(); 4].map(|()| db.snapshot().unwrap());
        site.counter(0).fetch_add(1, SeqCst);
        idle_until_killed();
    };
    // Each generation fills every place that is left.
    for generation in 1..=sized(12, 500) {
        let mut workers: Vec<_> = (1..MAX_CLIENTS).map(|_| site.spawn(0, worker)).collect();
        wait_until("the workers are in", || {
            assert!(workers.iter_mut().all(|worker| worker.ended().is_none()), "a worker failed");
            site.counter(0).load(SeqCst) == generation * (MAX_CLIENTS - 1)
        });
        assert!(matches!(Options::new().open(site.path("db")), Err(Error::Limit { limit: MAX_CLIENTS, .. })));
        workers.into_iter().for_each(Child::kill);
    }
    assert_eq!(text(&table, "count"), Some((1 + site.counter(0).load(SeqCst)).to_string()));
    assert_eq!(db.stats().unwrap().processes, [std::process::id()]);
}

/// Long enough for a call that would be refused to have been. A slow machine only weakens the test.
const MOMENT: Duration = Duration::from_millis(300);

#[test]
fn a_newcomer_gets_the_place_that_another_is_clearing() {
    let site = Site::new();
    let mut reaper = site.spawn(0, |site, _| {
        let (db, _table) = open_with(site, Options::new().max_clients(2));
        reach(site, 1);
        wait_for(site, 2);
        testing::arm("reset.begun", 0, Fate::Stop);
        db.stats().unwrap();
        wait_for(site, 4);
    });
    follow(&site, &mut reaper, 1);
    let die = |site: &Site, _| {
        testing::arm("mtr.marked", 0, Fate::Kill);
        open(site).1.put("key", "the dead one's").unwrap();
    };
    site.spawn(0, die).expect_killed();
    reach(&site, 2);
    wait_until_stopped(&mut reaper);
    let mut newcomer = site.spawn(0, |site, _| {
        reach(site, 3);
        open(site).1.put("key", "the newcomer's").unwrap();
        reach(site, 4);
    });
    follow(&site, &mut newcomer, 3);
    std::thread::sleep(MOMENT);
    reaper.signal(libc::SIGCONT);
    [newcomer, reaper].into_iter().for_each(Child::finish);
}

#[test]
fn as_many_clients_as_are_allowed_can_all_sync_at_once() {
    const THREADS: usize = 40;
    let site = Site::new();
    let (db, table) =
        open_with(&site, Options::new().max_clients(THREADS + 1).durability(Durability::Relaxed));
    // So that every sync lasts until the others have begun.
    let mut leader = site.spawn(0, |site, _| {
        testing::arm("log.leading", 0, Fate::Stop);
        open(site).1.put("key", "value").unwrap();
    });
    wait_until_stopped(&mut leader);
    let barrier = Barrier::new(2 * THREADS + 1);
    std::thread::scope(|scope| {
        let (db, table, barrier) = (&db, &table, &barrier);
        // Those that have not read have no slot, and need more spares than there are.
        for reads in [true, false].repeat(THREADS) {
            scope.spawn(move || {
                let read = reads.then(|| table.get("missing")).transpose();
                barrier.wait();
                read.unwrap();
                db.sync().unwrap();
            });
        }
        barrier.wait();
        std::thread::sleep(MOMENT);
        leader.signal(libc::SIGCONT);
    });
    leader.finish();
}

#[test]
fn empty_and_longest_keys_and_values_reach_another_process() {
    fn entries() -> [(Vec<u8>, Vec<u8>); 3] {
        let size = sized(32 << 20, MAX_VALUE_SIZE);
        // The period is prime, so that pages in the wrong order show.
        let mut long = Vec::from_iter(0..251).repeat(size / 251 + 1);
        long.truncate(size);
        [(vec![], b"of the empty key".into()), (b"empty".into(), vec![]), (vec![0xff; 2000], long)]
    }
    let site = Site::new();
    let write = |site: &Site, _| {
        let (_db, table) = open(site);
        entries().into_iter().for_each(|(key, value)| table.put(key, value).unwrap());
    };
    site.spawn(0, write).finish();
    let (db, table) = open(&site);
    assert!(table.iter().map(Result::unwrap).eq(entries()));
    assert_sound(&db);
}

#[test]
fn a_second_opener_joins_the_cache_that_is_in_force() {
    let site = Site::new();
    let (_db, table) = open_with(&site, Options::new().cache_size(4 << 20));
    let join = |site: &Site, _| {
        let (db, table) = open_with(site, Options::new().cache_size(64 << 20).max_clients(3));
        let stats = db.stats().unwrap();
        assert_eq!((stats.cache_size, stats.max_clients, stats.processes.len()), (4 << 20, 8192, 2));
        table.put("key", "joined").unwrap();
    };
    site.spawn(0, join).finish();
    assert_eq!(text(&table, "key").unwrap(), "joined");
}

#[test]
fn a_table_that_was_never_written_is_empty() {
    let site = Site::new();
    open(&site).1.put("key", "value").unwrap();
    for read_only in [false, true] {
        let (db, _) = open_with(&site, Options::new().read_only(read_only));
        let unwritten = db.table("unwritten").unwrap();
        assert_eq!((unwritten.get("key").unwrap(), unwritten.iter().count()), (None, 0));
        assert_eq!(db.tables().unwrap(), ["main"]);
    }
}
