//! What snapshots keep, when their holders die and when they live on.

use latchwork::testing::{self, Fate, TestOptions};
use latchwork::{Db, Durability, Options, Table};

use crate::steps::{assert_sound, follow, idle_until_killed, open, open_with, reach, wait_for};
use crate::support::{Site, sized};

const KEYS: u64 = 100;
const CHECKPOINT_EVERY: u64 = 256 << 10;

fn open_small(site: &Site) -> (Db, Table) {
    let options = Options::new().log_sizes(256 << 10, 256 << 10).checkpoint_every(CHECKPOINT_EVERY);
    open_with(site, options.durability(Durability::Relaxed).without_threads())
}

fn value(round: u64) -> String {
    format!("{round:0200}")
}

/// Writes each key again, 20 KB in all.
fn update(table: &Table, round: u64) {
    (0..KEYS).for_each(|key| table.put(key.to_be_bytes(), value(round)).unwrap());
}

/// Fails if 8 MB of `work` leaves a file of more than 2 MB. `stats` would notice a death for it.
#[track_caller]
fn assert_file_stays_small(site: &Site, work: impl Fn(u64)) {
    (1..400).for_each(work);
    let size = site.path("db/data").metadata().unwrap().len();
    assert!(size < 2 << 20, "the file grew to {size} bytes");
}

#[test]
fn a_dead_holders_snapshot_stops_keeping_deleted_keys() {
    let site = Site::new();
    let (db, table) = open_small(&site);
    let mut holder = site.spawn(0, |site, _| {
        let _snapshot = open(site).0.snapshot().unwrap();
        reach(site, 1);
        idle_until_killed();
    });
    follow(&site, &mut holder, 1);
    holder.kill();
    // A queue: an old snapshot would keep each key's tombstone.
    assert_file_stays_small(&site, |round| {
        for key in (round * KEYS..).take(KEYS as usize) {
            table.put(value(key), "").unwrap();
            table.delete(value(key - KEYS)).unwrap();
        }
    });
    assert_sound(&db);
}

#[test]
fn a_death_while_opening_a_snapshot_is_noticed_behind_an_older_live_one() {
    let site = Site::new();
    let (db, table) = open_small(&site);
    update(&table, 0);
    let older = db.snapshot().unwrap();
    update(&table, 1);
    let die_opening = |site: &Site, _| {
        let (db, _table) = open(site);
        testing::arm("snapshot.opening", 0, Fate::Kill);
        db.snapshot().unwrap();
    };
    site.spawn(0, die_opening).expect_killed();
    assert_file_stays_small(&site, |round| update(&table, round));
    assert!(older.iter(&table).all(|entry| entry.unwrap().1 == value(0).as_bytes()));
}

#[test]
fn a_long_lived_snapshot_keeps_only_what_it_sees_and_is_named() {
    let site = Site::new();
    let (db, table) = open_small(&site);
    update(&table, 0);
    let mut holder = site.spawn(0, |site, _| {
        let (db, table) = open(site);
        let snapshot = db.snapshot().unwrap();
        reach(site, 1);
        wait_for(site, 2);
        let values: Vec<_> = snapshot.iter(&table).map(|entry| entry.unwrap().1).collect();
        assert_eq!(values, vec![value(0).into_bytes(); KEYS as usize]);
    });
    follow(&site, &mut holder, 1);
    for _ in 0..sized(1, 20) {
        assert_file_stays_small(&site, |round| update(&table, round));
        let stats = db.stats().unwrap();
        assert!(stats.log_bytes < 8 * CHECKPOINT_EVERY, "{stats:?}");
        let oldest = stats.oldest_snapshot.unwrap();
        assert!(oldest.pid == holder.id() && oldest.log_bytes_behind > 8_000_000, "{oldest:?}");
    }
    reach(&site, 2);
    holder.finish();
    assert_sound(&db);
}
