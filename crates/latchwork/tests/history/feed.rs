//! What a feed gives, and from where.

use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Waker};
use std::time::{Duration, SystemTime};

use latchwork::changes::{Change, Position};
use latchwork::{Db, Durability, Error, Options, testing};

use crate::support::{HANG, Site, block_on, fork, sized, steps, wait_until};
use crate::{HOUR, consumer, cramped, describe, drain, open, words};

#[test]
fn every_kind_of_change_comes_in_the_order_of_its_commit() {
    let site = Site::new();
    let db = open(&site);
    let (mut feed, a, b) = (consumer(&db, "c"), db.table("a").unwrap(), db.create_table("b").unwrap());
    let began = SystemTime::now();
    a.put("k", "1").unwrap();
    a.add("k", 41).unwrap();
    a.with_ttl(HOUR).unwrap().add("timed", 1).unwrap();
    a.add("timed", 1).unwrap();
    a.delete("absent").unwrap();
    db.transact(|tx| tx.put(&b, "x", "").and_then(|()| tx.delete(&b, "y"))).unwrap();
    a.delete_range("j".."l").unwrap();
    a.delete_range("t"..).unwrap();
    db.drop_table("b").unwrap();
    b.put("again", "").unwrap();
    let first = feed.next_commit().unwrap();
    assert!(first.time() <= began && !first.is_snapshot());
    assert!((began..=SystemTime::now()).contains(&feed.next_commit().unwrap().time()));
    let expected = [
        "a/k=42",
        "a/timed=1 for a time",
        "a/timed=2 for a time",
        "b/x=, delete b/y",
        "delete a/j..l",
        "delete a/t..",
        "drop b",
        "create b, b/again=",
    ];
    assert_eq!(words(&mut feed), expected);
}

#[test]
fn a_key_that_expires_is_reported_once_it_is_swept() {
    let site = Site::new();
    let db = open(&site);
    let table = db.create_table("t").unwrap().with_ttl(Duration::from_secs(10)).unwrap();
    let mut feed = consumer(&db, "c");
    (0..20).for_each(|key| table.put([b'a' + key], "").unwrap());
    let Change::Put { expires, .. } = feed.next_commit().unwrap().next().unwrap().unwrap() else { panic!() };
    assert!(expires.unwrap() > SystemTime::now());
    drain(&mut feed);
    testing::advance_clock(&db, Duration::from_secs(11)).unwrap();
    db.reclaim().unwrap();
    let expected = Vec::from_iter(('a'..='t').map(|key| format!("expire t/{key}")));
    assert_eq!(words(&mut feed).join(", "), expected.join(", "));
}

#[test]
fn only_the_chosen_tables_are_given_and_never_a_queue_a_cache_or_a_lock() {
    let site = Site::new();
    let db = open(&site);
    let (a, b) = (db.create_table("a").unwrap(), db.create_table("b").unwrap());
    let (mut all, mut some) = (consumer(&db, "all"), db.changes().tables(["b", "later"]).open().unwrap());
    db.queue("jobs").unwrap().push("job").unwrap();
    db.cache("pages").unwrap().set("k", "v", None).unwrap();
    drop(db.lock("lock").unwrap().acquire().unwrap());
    a.put("1", "").unwrap();
    db.transact(|tx| tx.delete(&a, "1").and_then(|()| tx.put(&b, "2", ""))).unwrap();
    db.table("later").unwrap().put("3", "").unwrap();
    assert_eq!(words(&mut some), ["b/2=", "create later, later/3="]);
    assert_eq!(words(&mut all).len(), 3);
}

#[test]
fn a_consumer_that_asks_for_more_tables_gets_what_it_had_passed_over() {
    let site = Site::new();
    let db = open(&site);
    let (a, b) = (db.create_table("a").unwrap(), db.create_table("b").unwrap());
    let mut feed = db.changes().consumer("c").tables(["a"]).open().unwrap();
    a.put("1", "").unwrap();
    let [(acknowledged, _)] = drain(&mut feed)[..] else { panic!() };
    feed.ack().unwrap();
    for reopen in [db.changes().consumer("c"), db.changes().consumer("c").after(acknowledged)] {
        b.put("2", "").unwrap();
        drain(&mut db.changes().consumer("c").tables(["a"]).open().unwrap());
        assert_eq!(db.consumers().unwrap()[0].behind_bytes, 0);
        assert_eq!(words(&mut reopen.open().unwrap())[0], "b/2=");
    }
}

#[test]
fn a_consumer_resumes_after_what_it_acknowledged_even_if_every_process_died() {
    let site = Site::new();
    let child = site.spawn(0, |site, _| {
        let db = open(site);
        let (table, mut feed) = (db.create_table("t").unwrap(), consumer(&db, "c"));
        ["a", "b", "c"].into_iter().for_each(|key| table.put(key, "").unwrap());
        drop(feed.next_commit().unwrap());
        feed.ack().unwrap();
        drop(feed.next_commit().unwrap());
        steps::reach(site, 1);
        steps::idle_until_killed();
    });
    steps::wait_for(&site, 1);
    child.kill();
    // It has no feed, and closes the database.
    open(&site).table("t").unwrap().put("d", "").unwrap();
    let db = open(&site);
    let [waiting] = &db.consumers().unwrap()[..] else { panic!() };
    assert!(waiting.name == "c" && waiting.lag > Duration::ZERO && waiting.behind_bytes > 0);
    let mut feed = consumer(&db, "c");
    assert_eq!(feed.start(), waiting.position);
    assert_eq!(words(&mut feed), ["t/b=", "t/c=", "t/d="]);
    feed.ack().unwrap();
    assert_eq!(db.consumers().unwrap()[0].lag, Duration::ZERO);
    assert_eq!(words(&mut consumer(&db, "c")), [""; 0]);
}

#[test]
fn a_feed_begins_after_any_position_that_is_kept_and_refuses_any_other() {
    let site = Site::new();
    let db = open(&site);
    let (table, mut feed) = (db.create_table("t").unwrap(), consumer(&db, "c"));
    ["a", "b", "c"].into_iter().for_each(|key| table.put(key, "").unwrap());
    let [(first, _), (second, _), _] = drain(&mut feed)[..] else { panic!() };
    assert!(first < second && first.to_string().parse() == Ok(first));
    let after = |position| db.changes().after(position).open();
    assert_eq!(words(&mut after(first).unwrap()), ["t/b=", "t/c="]);
    for offset in [0, first.offset() + 1, first.offset() + 8, 1 << 40, u64::MAX] {
        let error = after(Position::new(first.history(), offset)).unwrap_err();
        assert!(matches!(error, Error::Invalid { .. }), "{offset}: {error}");
    }
    db.backup(site.path("copy")).unwrap();
    let copy = Db::open(site.path("copy")).unwrap();
    assert!(matches!(copy.changes().after(first).open(), Err(Error::FellBehind { .. })));
    assert_eq!(copy.consumers().unwrap(), []);
    assert!(
        ["", "5", "xyz:5", "5:5", "0000000000000005:-5"].iter().all(|text| text.parse::<Position>().is_err())
    );
}

#[test]
fn a_time_with_history_off_is_never_passed_over_in_silence() {
    let site = Site::new();
    let db = open(&site);
    let (table, mut feed) = (db.create_table("t").unwrap(), consumer(&db, "c"));
    table.put("seen", "").unwrap();
    let [(seen, _)] = drain(&mut feed)[..] else { panic!() };
    assert!(db.drop_consumer("c").unwrap() && !db.drop_consumer("c").unwrap());
    table.put("unrecorded", "").unwrap();
    let _again = consumer(&db, "c");
    table.put("later", "").unwrap();
    assert!(feed.next_commit_within(Duration::ZERO).unwrap_err().to_string().contains("has been dropped"));
    assert!(matches!(feed.ack(), Err(Error::Invalid { .. })));
    assert!(matches!(db.changes().after(seen).open(), Err(Error::FellBehind { .. })));
}

#[test]
fn a_snapshot_comes_first_and_again_until_it_is_acknowledged() {
    let site = Site::new();
    let db = open(&site);
    let mut feed = db.changes().consumer("c").with_snapshot().open().unwrap();
    assert!(feed.next_commit().unwrap().is_snapshot());
    let table = db.table("t").unwrap();
    table.put("old", "").unwrap();
    db.create_table("empty").unwrap();
    drain(&mut feed);
    let mut feed = consumer(&db, "c");
    table.put("new", "").unwrap();
    assert_eq!(words(&mut feed), ["create empty, create t, t/old=", "t/new="]);
    feed.ack().unwrap();
    assert_eq!(words(&mut consumer(&db, "c")), [""; 0]);
}

#[test]
fn bad_settings_and_read_only_handles_are_refused_and_leave_no_consumer() {
    let site = Site::new();
    let db = open(&site);
    let named = || db.changes().consumer("c");
    for options in [
        db.changes().consumer(""),
        db.changes().consumer("n".repeat(256)),
        named().max_bytes(1000),
        named().tables([""]),
    ] {
        assert!(matches!(options.open(), Err(Error::Invalid { .. } | Error::Limit { .. })), "{options:?}");
    }
    let reader = cramped().read_only(true).open(site.path("db")).unwrap();
    assert!(matches!(reader.changes().open(), Err(Error::ReadOnly { .. })));
    assert_eq!(reader.consumers().unwrap(), []);
}

#[test]
fn a_feed_sleeps_until_another_process_commits() {
    let site = Site::new();
    let db = open(&site);
    let mut feed = consumer(&db, "c");
    assert!(feed.next_commit_within(Duration::from_millis(20)).unwrap().is_none());
    let child = site.spawn(0, |site, _| {
        let db = open(site);
        for step in 1..=100 {
            // Small and large by turns.
            let table = db.table("t").unwrap();
            db.transact(|tx| {
                (0..1 + step % 2 * 20).try_for_each(|key| tx.put(&table, [key as u8], [step as u8]))
            })
            .unwrap();
            steps::wait_for(site, step);
        }
    });
    for step in 1..=100 {
        let last = match step % 4 < 2 {
            true => feed.next_commit_within(HANG).unwrap().unwrap().last(),
            false => block_on(feed.next_commit_async()).unwrap().last(),
        };
        assert!(matches!(last, Some(Ok(Change::Put { value, .. })) if value == [step as u8]));
        steps::reach(&site, step);
    }
    child.finish();
}

#[test]
fn dropping_a_future_at_any_await_loses_no_commit_and_no_change() {
    let site = Site::new();
    let db = open(&site);
    let (table, mut feed) =
        (db.create_table("t").unwrap(), block_on(db.changes().consumer("c").open_async()).unwrap());
    let value = vec![7; 100_000];
    for round in 0..4u8 {
        db.transact(|tx| (0..30).try_for_each(|key| tx.put(&table, [round, key], &value))).unwrap();
    }
    // Each future is polled once, and dropped.
    let (context, mut keys) = (&mut Context::from_waker(Waker::noop()), Vec::new());
    wait_until("all has come", || {
        let std::task::Poll::Ready(commit) = pin!(feed.next_commit_async()).poll(context) else {
            return false;
        };
        let mut commit = commit.unwrap();
        wait_until("the commit ends", || {
            loop {
                match pin!(commit.next_async()).poll(context) {
                    std::task::Poll::Ready(Some(change)) => {
                        keys.push(describe(&change.unwrap())[..11].to_owned())
                    }
                    polled => return polled.is_ready(),
                }
            }
        });
        keys.len() >= 120
    });
    assert!(keys.len() == 120 && keys.iter().collect::<std::collections::BTreeSet<_>>().len() == 120);
    block_on(feed.ack_async()).unwrap();
    assert_eq!(db.consumers().unwrap()[0].behind_bytes, 0);
}

#[test]
fn a_forked_child_can_neither_use_a_feed_nor_end_it() {
    let site = Site::new();
    let child = site.spawn(0, |site, _| {
        let db = open(site);
        let (table, mut feed) = (db.create_table("t").unwrap(), Some(db.changes().open().unwrap()));
        fork::join(fork::fork(|| {
            assert!(matches!(feed.take().unwrap().next_commit(), Err(Error::Forked)));
            table.put("from the child", "").unwrap();
        }));
        assert_eq!(words(feed.as_mut().unwrap()), ["t/from the child="]);
    });
    child.finish();
}

/// In KiB. The cache is shared memory, and does not count.
fn private_memory() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.trim().strip_suffix(" kB")?.parse().ok())
        .unwrap()
}

#[test]
fn the_largest_commit_streams_through_in_little_memory() {
    const ENTRY: u64 = 1 << 14;
    let (site, count) = (Site::new(), sized(96 << 20, 2 << 30) / ENTRY);
    let open = |site: &Site| Options::new().durability(Durability::Relaxed).open(site.path("db")).unwrap();
    let db = open(&site);
    let table = db.create_table("t").unwrap();
    let reader = site.spawn(count, |site, count| {
        let db = Db::open(site.path("db")).unwrap();
        let (mut feed, mut seen) = (consumer(&db, "c"), 0u64);
        steps::reach(site, 1);
        for change in feed.next_commit().unwrap() {
            let Change::Put { key, value, .. } = change.unwrap() else { panic!() };
            assert!(key == seen.to_be_bytes() && value == [seen as u8; ENTRY as usize - 8]);
            seen += 1;
            if seen.is_multiple_of(64) {
                site.counter(0).fetch_max(private_memory(), SeqCst);
            }
        }
        assert_eq!(seen, count);
    });
    steps::wait_for(&site, 1);
    db.transact(|tx| {
        (0..count).try_for_each(|key| tx.put(&table, key.to_be_bytes(), [key as u8; ENTRY as usize - 8]))
    })
    .unwrap();
    reader.finish();
    println!("the reader took {} KiB", site.counter(0).load(SeqCst));
    assert!(site.counter(0).load(SeqCst) < 24 << 10);
}
