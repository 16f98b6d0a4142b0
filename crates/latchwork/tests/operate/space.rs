//! The space of deleted data goes back to the filesystem while the database stays open.

use std::fs;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use latchwork::testing::{Fate, TestOptions, arm};
use latchwork::{Db, Durability, Options, Table};

use crate::support::{Site, sized, wait_until};
use crate::{assert_sound, disk_use, wait_until_stopped};

fn value(key: u64, size: usize) -> Vec<u8> {
    key.to_le_bytes().repeat(size / 8)
}

fn in_batches(db: &Db, keys: impl Iterator<Item = u64>, write: impl Fn(&mut latchwork::Transaction, u64)) {
    for batch in Vec::from_iter(keys).chunks(500) {
        let mut tx = db.begin().unwrap();
        batch.iter().for_each(|&key| write(&mut tx, key));
        tx.commit().unwrap();
    }
}

/// Fills a table with values of `size`, has `delete` take all keys but those that it `keeps`, and
/// waits for the space, making no call that asks for it.
fn shrinks(size: usize, keeps: fn(u64, u64) -> bool, delete: fn(&Db, &Table, u64)) {
    let site = Site::new();
    let count = sized(40_000_000, 1_000_000_000) / size as u64;
    // The log and the double-write file take up to 60 MB by default, which would hide a small table.
    let small = Options::new().cache_size(4 << 20).log_sizes(1 << 20, 512 << 10).checkpoint_every(1 << 20);
    let db = sized(small, Options::new()).durability(Durability::Relaxed).open(site.path("db")).unwrap();
    let table = db.table("t").unwrap();
    in_batches(&db, 0..count, |tx, key| tx.put(&table, key.to_be_bytes(), value(key, size)).unwrap());
    // So that the log of the load does not count towards the size before.
    db.reclaim().unwrap();
    let before = disk_use(db.path());

    delete(&db, &table, count);
    wait_until("disk use is under a third", || disk_use(db.path()) < before / 3);
    println!("{before} bytes before, and {} after", disk_use(db.path()));

    let kept = (0..count).filter(|&key| keeps(key, count));
    let expected = kept.map(|key| (key.to_be_bytes().to_vec(), value(key, size)));
    assert!(table.iter().map(Result::unwrap).eq(expected));
    assert_sound(&db);
}

fn delete_nine_in_ten(db: &Db, table: &Table, count: u64) {
    let doomed = (0..count).filter(|key| key % 10 != 0);
    in_batches(db, doomed, |tx, key| tx.delete(table, key.to_be_bytes()).unwrap());
}

#[test]
fn space_goes_back_after_nine_keys_in_ten_are_deleted() {
    shrinks(400, |key, _| key % 10 == 0, delete_nine_in_ten);
}

#[test]
fn space_goes_back_after_nine_large_values_in_ten_are_deleted() {
    shrinks(40_000, |key, _| key % 10 == 0, delete_nine_in_ten);
}

#[test]
fn space_goes_back_after_a_process_deletes_a_range_and_leaves() {
    shrinks(
        1_000,
        |key, count| key >= count / 10 * 9,
        |db, _, count| {
            let site = Site::new();
            std::os::unix::fs::symlink(db.path(), site.path("db")).unwrap();
            let child = site.spawn(count / 10 * 9, |site, end| {
                let table = Db::open(site.path("db")).unwrap().table("t").unwrap();
                assert_eq!(table.delete_range(..end.to_be_bytes()).unwrap(), end);
            });
            child.finish();
        },
    );
}

#[test]
fn giving_space_back_never_takes_a_page_that_is_in_use_or_that_redo_needs() {
    const WRITERS: u64 = 4;
    const KEYS: u64 = 16;
    /// What each writer's `round`th commit holds. The sizes vary, so freed runs are cut anew.
    fn content(round: u64) -> Vec<u8> {
        value(round, 8 + (round.wrapping_mul(0x9e37_79b9) % 60_000) as usize)
    }
    // So small that pages are read back from the file.
    fn open(site: &Site) -> Db {
        Options::new().durability(Durability::Relaxed).cache_size(1 << 20).open(site.path("db")).unwrap()
    }
    let site = Site::new();
    for _ in 0..sized(3, 40) {
        let mut children = Vec::from_iter((0..WRITERS).map(|writer| {
            site.spawn(writer, |site, writer| {
                let table = open(site).table(&writer.to_string()).unwrap();
                for round in site.counter(writer).load(SeqCst).. {
                    table.put((round % KEYS).to_be_bytes(), content(round)).unwrap();
                    site.counter(writer).store(round + 1, SeqCst);
                }
            })
        }));
        children.push(site.spawn(WRITERS, |site, counter| {
            let db = open(site);
            loop {
                db.reclaim().unwrap();
                site.counter(counter).fetch_add(1, SeqCst);
            }
        }));
        for (counter, more) in (0..WRITERS).map(|writer| (writer, 2 * KEYS)).chain([(WRITERS, 10)]) {
            let goal = site.counter(counter).load(SeqCst) + more;
            wait_until("a child moves on", || {
                assert!(children.iter_mut().all(|child| child.ended().is_none()));
                site.counter(counter).load(SeqCst) >= goal
            });
        }
        children.into_iter().for_each(|child| child.kill());

        let db = open(&site);
        assert_sound(&db);
        for writer in 0..WRITERS {
            let (table, next) = (db.table(&writer.to_string()).unwrap(), site.counter(writer).load(SeqCst));
            // The commit in flight may have replaced the oldest.
            for round in next + 1 - KEYS..next {
                assert!(table.get((round % KEYS).to_be_bytes()).unwrap() == Some(content(round)));
            }
        }
    }
}

/// With no upkeep but what a test asks for.
fn open_untended(site: &Site) -> Db {
    Options::new().without_threads().cache_size(1 << 20).open(site.path("db")).unwrap()
}

#[test]
fn a_commit_has_its_space_even_if_that_is_given_back_just_after_it_was_claimed() {
    // It fits the log's first segment, so the commit needs no second attempt, which would claim anew.
    const SIZE: usize = 20_000;
    let site = Site::new();
    let db = Options::new().without_threads().open(site.path("db")).unwrap();
    db.create_table("t").unwrap();
    let child = site.spawn(0, |site, _| {
        let table = open_untended(site).table("t").unwrap();
        arm("tree.claimed", 0, Fate::Stop);
        table.put("k", value(7, SIZE)).unwrap();
    });
    wait_until_stopped(&child);
    db.reclaim().unwrap();
    let before = db.stats().unwrap().data_bytes;
    child.signal(libc::SIGCONT);
    child.finish();
    assert_eq!(db.stats().unwrap().checkpoints, 1, "the value has been written back");
    assert!(db.stats().unwrap().data_bytes >= before + SIZE as u64);
}

#[test]
fn a_commit_has_its_space_even_if_whoever_gave_that_back_died_at_once() {
    const SIZE: usize = 20_000;
    let site = Site::new();
    let db = Options::new().without_threads().open(site.path("db")).unwrap();
    // It grows the file, and leaves free pages behind it to give back.
    db.table("t").unwrap().put("first", value(1, SIZE)).unwrap();
    let reclaimer = site.spawn(0, |site, _| {
        arm("pool.punching", 0, Fate::Stop);
        arm("pool.punched", 0, Fate::Kill);
        open_untended(site).reclaim().unwrap();
    });
    wait_until_stopped(&reclaimer);
    let writer = site.spawn(0, |site, _| {
        let table = open_untended(site).table("t").unwrap();
        arm("tree.claimed", 0, Fate::Stop);
        table.put("k", value(7, SIZE)).unwrap();
    });
    wait_until_stopped(&writer);
    reclaimer.signal(libc::SIGCONT);
    reclaimer.expect_killed();
    let before = db.stats().unwrap().data_bytes;
    writer.signal(libc::SIGCONT);
    writer.finish();
    assert_eq!(db.stats().unwrap().checkpoints, 1, "the value has been written back");
    assert!(db.stats().unwrap().data_bytes >= before + SIZE as u64);
}

#[test]
fn reclaiming_gives_space_back_beside_a_stopped_large_commit() {
    let site = Site::new();
    let db = open_untended(&site);
    let table = db.table("t").unwrap();
    table.put("gone", value(1, 4 << 20)).unwrap();
    table.delete("gone").unwrap();
    let writer = site.spawn(0, |site, _| {
        arm("large.begun", 0, Fate::Stop);
        open_untended(site).table("t").unwrap().put("new", value(1, 4 << 20)).unwrap();
    });
    wait_until_stopped(&writer);
    let impatient = Options::new().without_threads().timeout(Duration::from_millis(50));
    impatient.open(site.path("db")).unwrap().reclaim().unwrap();
    assert!(db.stats().unwrap().pages < 10);
    writer.signal(libc::SIGCONT);
    writer.finish();
}

#[test]
fn pages_that_change_hands_during_a_checkpoint_keep_their_space() {
    const KEYS: u64 = 2_000;
    for frees in [true, false] {
        let site = Site::new();
        let db = open_untended(&site);
        let table = db.table("t").unwrap();
        let put = |tx: &mut latchwork::Transaction, key: u64| {
            tx.put(&table, key.to_be_bytes(), value(key, 1_000)).unwrap()
        };
        in_batches(&db, 0..KEYS, put);
        let child = site.spawn(0, |site, _| {
            arm("checkpoint.pages_written", 0, Fate::Stop);
            open_untended(site).reclaim().unwrap();
        });
        wait_until_stopped(&child);
        let expected = if frees {
            // Redo will need these leaves as they were. A reader that finds them empty frees them.
            in_batches(&db, 0..KEYS, |tx, key| tx.delete(&table, key.to_be_bytes()).unwrap());
            assert_eq!(table.iter().count(), 0);
            let stats = db.stats().unwrap();
            assert!(stats.pages - stats.free_pages < 100, "{stats:?}");
            0..0
        } else {
            // More than the pool holds, so that some of the new pages are in the file alone.
            in_batches(&db, KEYS..2 * KEYS, put);
            0..2 * KEYS
        };
        child.signal(libc::SIGCONT);
        child.finish();

        // A copy of the files is what a crash would leave.
        fs::create_dir(site.path("copy")).unwrap();
        for file in db.path().read_dir().unwrap().map(Result::unwrap) {
            fs::copy(file.path(), site.path("copy").join(file.file_name())).unwrap();
        }
        for db in [db, Db::open(site.path("copy")).unwrap()] {
            assert_sound(&db);
            let values = db.table("t").unwrap().iter().map(|entry| entry.unwrap().1);
            assert!(values.eq(expected.clone().map(|key| value(key, 1_000))));
        }
    }
}
