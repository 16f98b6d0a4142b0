//! Commits larger than the pool.

use latchwork::testing::{Fate, TestOptions, arm, checkpoint};
use latchwork::{Db, Error, Options, Table};

use crate::support::{Child, Site, sized};
use crate::{DONE, READY, STOP, assert_sound, once_stopped, open_with, progress, relaxed, stop_at, text};

const VALUE: usize = 1000;

/// Sets the first `keys` keys to `fill`, in one commit.
fn fill(db: &Db, table: &Table, keys: u32, fill: u8) {
    db.transact(|tx| (0..keys).try_for_each(|key| tx.put(table, key.to_be_bytes(), [fill; VALUE]))).unwrap();
}

/// How many keys there are, and the one fill that they must all have.
fn survey(table: &Table) -> (u32, u8) {
    let (mut entries, mut count, mut first) = (table.iter(), 0, None);
    while let Some(entry) = entries.next_ref() {
        let (_, value) = entry.unwrap();
        assert!(value == [*first.get_or_insert(value[0]); VALUE], "a commit is seen in part");
        count += 1;
    }
    (count, first.unwrap())
}

#[test]
fn a_commit_eight_times_the_pool_is_seen_whole_or_not_at_all() {
    fn keys() -> u32 {
        sized(16 << 20, 1 << 30) / VALUE as u32
    }
    let site = Site::new();
    let (db, table) = open_with(&site, Options::new().cache_size(sized(2 << 20, 128 << 20)));
    fill(&db, &table, 100, 1);
    let read = |site: &Site, reader| {
        let (_db, table) = open_with(site, Options::new());
        let mut has_seen_it = false;
        while !has_seen_it {
            let is_committed = STOP.get(site) > 0;
            has_seen_it = match reader {
                0 => survey(&table) != (100, 1),
                // The first key is written first, so the last must be there by the time it shows.
                _ => table.get([0; 4]).unwrap().unwrap()[0] == 2,
            };
            assert!(has_seen_it || !is_committed);
            progress(reader).add(site, 1);
        }
        assert!(table.contains_key((keys() - 1).to_be_bytes()).unwrap());
        assert_eq!(survey(&table), (keys(), 2));
    };
    let readers = [0, 1].map(|reader| site.spawn(reader, read));
    [0, 1].into_iter().for_each(|reader| progress(reader).wait_for(&site, 1));
    fill(&db, &table, keys(), 2);
    STOP.add(&site, 1);
    readers.into_iter().for_each(Child::finish);
    assert_sound(&db);
}

fn small_pool(site: &Site) -> (Db, Table) {
    open_with(site, relaxed().cache_size(256 << 10).without_threads())
}

#[test]
fn a_large_commit_whose_owner_is_killed_counts_only_if_it_had_ended() {
    for (has_ended, has_survivor) in [(false, false), (false, true), (true, false), (true, true)] {
        let site = Site::new();
        let (db, table) = small_pool(&site);
        fill(&db, &table, 500, 1);
        let survivor = has_survivor.then_some((db, table));
        let owner = site.spawn(has_ended.into(), |site, has_ended| {
            let (db, table) = small_pool(site);
            let (point, passes) =
                if has_ended == 1 { ("large.committed", 0) } else { ("large.leaf_written", 150) };
            arm(point, passes, Fate::Kill);
            fill(&db, &table, 2000, 2);
        });
        owner.expect_killed();
        let (db, table) = survivor.unwrap_or_else(|| small_pool(&site));
        assert_eq!(survey(&table), if has_ended { (2000, 2) } else { (500, 1) });
        db.table("other").unwrap().put("k", "v").unwrap();
        assert_eq!(survey(&table), if has_ended { (2000, 2) } else { (500, 1) });
        assert_sound(&db);
    }
}

#[test]
fn a_large_transaction_conflicts_like_any_other() {
    let site = Site::new();
    let (db, table) = small_pool(&site);
    let mut tx = db.begin().unwrap();
    tx.get(&table, "guard").unwrap();
    (0..2000u32).for_each(|key| tx.put(&table, key.to_be_bytes(), [1; VALUE]).unwrap());
    site.spawn(0, |site, _| small_pool(site).1.put("guard", "").unwrap()).finish();
    assert!(matches!(tx.commit(), Err(Error::Conflict)));
    assert_eq!(table.size().unwrap().entries, 1);
}

#[test]
fn a_transaction_may_read_more_than_the_pool_holds() {
    let site = Site::new();
    let (db, table) = small_pool(&site);
    let totals = db.table("totals").unwrap();
    fill(&db, &table, 2000, 1);
    for is_changed in [false, true] {
        let mut tx = db.begin().unwrap();
        tx.put(&totals, "count", tx.iter(&table).count().to_string()).unwrap();
        if is_changed {
            table.delete(1999u32.to_be_bytes()).unwrap();
        }
        assert_eq!(matches!(tx.commit(), Err(Error::Conflict)), is_changed);
        assert_eq!(text(totals.get("count").unwrap()), "2000");
    }
}

#[test]
fn a_checkpoint_that_overlaps_the_end_of_a_large_commit_can_be_recovered_from() {
    let site = Site::new();
    let owner = once_stopped(site.spawn(0, |site, _| {
        let (db, table) = small_pool(site);
        arm("large.leaf_written", 10, Fate::Stop);
        fill(&db, &table, 500, 1);
        db.sync().unwrap();
        READY.add(site, 1);
        STOP.wait_for(site, 1);
    }));
    let janitor = once_stopped(site.spawn(0, |site, _| {
        let (db, _) = small_pool(site);
        stop_at("checkpoint.begun");
        checkpoint(&db).unwrap();
        DONE.add(site, 1);
        STOP.wait_for(site, 1);
    }));
    owner.signal(libc::SIGCONT);
    READY.wait_for(&site, 1);
    janitor.signal(libc::SIGCONT);
    DONE.wait_for(&site, 1);
    [owner, janitor].into_iter().for_each(Child::kill);
    assert_eq!(survey(&small_pool(&site).1), (500, 1));
}
