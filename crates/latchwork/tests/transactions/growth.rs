//! Old versions, tombstones and emptied pages go, so that steady work takes steady space.

use std::time::Duration;

use latchwork::testing::TestOptions;
use latchwork::{Db, Options, Stats, Table};

use crate::support::{Child, Site, sized};
use crate::{DONE, assert_sound, open, open_with, relaxed};

const WRITERS: u64 = 4;

/// The short run scales the log down with the work.
fn options() -> Options {
    sized(relaxed().log_sizes(256 << 10, 256 << 10).checkpoint_every(1 << 20), relaxed())
}

fn value(version: u64) -> Vec<u8> {
    format!("{version:0100}").into_bytes()
}

/// The most that `measure` gives while the children run.
fn peak(db: &Db, mut children: Vec<Child>, measure: impl Fn(&Stats) -> u64) -> u64 {
    let mut most = 0;
    while children.iter_mut().any(|child| child.ended().is_none()) {
        most = most.max(measure(&db.stats().unwrap()));
        std::thread::sleep(Duration::from_millis(20));
    }
    children.into_iter().for_each(Child::finish);
    most
}

#[test]
fn updates_under_an_old_snapshot_keep_the_log_and_the_data_bounded() {
    let keys = || sized(10_000u64, 100_000);
    let site = Site::new();
    let (db, table) = open_with(&site, options());
    db.transact(|tx| (0..keys()).try_for_each(|key| tx.put(&table, key.to_be_bytes(), value(key)))).unwrap();
    db.reclaim().unwrap();
    let (loaded, snapshot) = (db.stats().unwrap(), db.snapshot().unwrap());

    let update = |site: &Site, writer| {
        let ((_db, table), mut rng) = (open_with(site, options()), fastrand::Rng::with_seed(writer));
        let (keys, updates) = sized((10_000, 400_000), (100_000, 10_000_000));
        for version in 0..updates / WRITERS {
            table.put(rng.u64(..keys).to_be_bytes(), value(keys + version)).unwrap();
        }
    };
    let writers = (0..WRITERS).map(|writer| site.spawn(writer, update)).collect();
    let log_bytes = peak(&db, writers, |stats| stats.log_bytes);
    latchwork::testing::checkpoint(&db).unwrap();
    let after = db.stats().unwrap();
    let logged = after.oldest_snapshot.unwrap().log_bytes_behind;
    println!("pages: {} loaded, {} after; log: {log_bytes} of {logged} bytes", loaded.pages, after.pages);

    assert!(log_bytes < logged / 3);
    assert!(after.pages <= 3 * loaded.pages);
    let expected = (0..keys()).map(|key| (key.to_be_bytes().to_vec(), value(key)));
    assert!(snapshot.iter(&table).map(Result::unwrap).eq(expected));
    assert_sound(&db);
}

fn pop(db: &Db, queue: &Table) {
    db.transact(|tx| {
        let (key, _) = tx.first(queue)?.unwrap();
        tx.delete(queue, key)
    })
    .unwrap();
}

#[test]
fn a_queue_keeps_a_steady_size_and_a_steady_cost() {
    const LENGTH: u64 = 1000;
    let site = Site::new();
    let (db, queue) = open(&site);
    (0..LENGTH).for_each(|key| queue.put(key.to_be_bytes(), value(key)).unwrap());
    let turn_over = |site: &Site, _| {
        let (db, queue) = open(site);
        for _ in 0..sized(5000, 250_000) {
            let key = LENGTH + site.counter(DONE.0).fetch_add(1, std::sync::atomic::Ordering::SeqCst);
            queue.put(key.to_be_bytes(), value(key)).unwrap();
            pop(&db, &queue);
        }
    };
    for round in 0..5 {
        let visited = |stats: Stats| stats.cache_hits + stats.cache_misses;
        let (before, done) = (visited(db.stats().unwrap()), DONE.get(&site));
        let workers = (0..2).map(|worker| site.spawn(worker, turn_over)).collect();
        let pages = peak(&db, workers, |stats| stats.pages);
        let cost = (visited(db.stats().unwrap()) - before) / (DONE.get(&site) - done);
        println!("round {round}: {pages} pages, and {cost} visits to a page for each job");
        // A worker that is descheduled keeps its snapshot, and so the other's tombstones.
        assert!(pages <= 50 + sized(5000, 250_000) / 50 && cost <= 100);
    }
    assert_eq!(queue.size().unwrap().entries, LENGTH);
    assert_sound(&db);
}

#[test]
fn updating_loaded_keys_takes_no_more_pages() {
    for value_size in [100, 1000] {
        let site = Site::new();
        let (db, table) = open(&site);
        let keys = || (0..5000u64).map(|n| (n * 1237 % 5000).to_be_bytes());
        db.transact(|tx| keys().try_for_each(|key| tx.put(&table, key, vec![0; value_size]))).unwrap();
        let loaded = db.stats().unwrap().pages;
        keys().for_each(|key| table.put(key, vec![1; value_size]).unwrap());
        assert_eq!(db.stats().unwrap().pages, loaded);
    }
}

#[test]
fn overwritten_large_values_and_dropped_tables_give_their_pages_back() {
    let site = Site::new();
    let (db, table) = open_with(&site, relaxed().without_threads());
    let mut first_round = None;
    for _ in 0..4 {
        db.transact(|tx| (0..5000u64).try_for_each(|key| tx.put(&table, key.to_be_bytes(), value(key))))
            .unwrap();
        (0..3).for_each(|fill| table.put("large", vec![fill; 100_000]).unwrap());
        let pages = db.stats().unwrap().pages;
        assert!(pages <= *first_round.get_or_insert(pages) + 4);
        db.drop_table("t").unwrap();
        db.reclaim().unwrap();
        let emptied = db.stats().unwrap();
        assert!(emptied.pages - emptied.free_pages <= 4, "{emptied:?}");
    }
}
