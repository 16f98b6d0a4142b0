//! Commits come whole and in the order in which they count, whatever overlaps them or dies.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use latchwork::testing::{Fate, arm};
use latchwork::{Db, Error, Result};

use crate::mirror::Mirror;
use crate::support::{HANG, Site, seeds, sized, steps};
use crate::{HOUR, consumer, drain, open, words};

const ACCOUNTS: u8 = 40;

/// One random commit. The accounts always sum to zero.
pub fn commit_something(db: &Db, rng: &mut Rng) -> Result<()> {
    let (accounts, name) = (db.table("accounts")?, ["a", "b"][rng.usize(..2)]);
    let table = if rng.u8(..4) == 0 { db.table(name)?.with_ttl(HOUR)? } else { db.table(name)? };
    let value = |rng: &mut Rng| vec![rng.u8(..); [0, 10, 300, 300, 3000, 50_000][rng.usize(..6)]];
    match rng.u8(..20) {
        0..8 => {
            let transfers: Vec<_> =
                (0..rng.usize(1..12)).map(|_| [(); 2].map(|()| [rng.u8(..ACCOUNTS)])).collect();
            let (key, value) = ([rng.u8(..)], value(rng));
            db.transact(|tx| {
                for [from, to] in &transfers {
                    tx.add(&accounts, from, -3)?;
                    tx.add(&accounts, to, 3)?;
                }
                tx.put(&table, key, &value)
            })
        }
        8..11 => table.put([rng.u8(..)], value(rng)),
        11..13 => table.add("counter", 1).map(drop),
        13 => table.delete([rng.u8(..)]),
        14..17 => {
            let mut tx = db.begin()?;
            (0..rng.usize(2..40)).try_for_each(|_| tx.put(&table, [rng.u8(..)], [rng.u8(..); 200]))?;
            tx.commit()
        }
        17..19 => table.delete_range([rng.u8(..)]..[rng.u8(..)]).map(drop),
        _ => db.drop_table(name).map(drop),
    }
}

#[track_caller]
pub fn assert_balanced(mirror: &Mirror) {
    let balances = mirror.0.get("accounts").into_iter().flat_map(|accounts| accounts.values());
    assert_eq!(balances.map(|value| str::from_utf8(value).unwrap().parse::<i64>().unwrap()).sum::<i64>(), 0);
}

fn write_for_ever(site: &Site, seed: u64) {
    let (db, mut rng) = (open(site), Rng::with_seed(seed));
    loop {
        commit_something(&db, &mut rng).unwrap();
        site.counter(0).fetch_add(1, SeqCst);
    }
}

#[test]
fn a_mirror_that_begins_amid_dying_writers_is_always_at_a_whole_commit_and_ends_equal() {
    for seed in seeds(sized(2, 40)) {
        let (site, mut rng) = (Site::new(), Rng::with_seed(seed));
        let db = open(&site);
        let mut writers: Vec<_> = (0..4).map(|_| site.spawn(rng.u64(..), write_for_ever)).collect();
        crate::support::wait_until("writing has begun", || site.counter(0).load(SeqCst) > 50);
        let mut feed = db.changes().consumer("c").with_snapshot().open().unwrap();
        let (mut mirror, mut last) = (Mirror::default(), None);
        let mut take = |feed: &mut latchwork::changes::Feed, timeout| {
            let Some(commit) = feed.next_commit_within(timeout).unwrap() else { return false };
            assert!(last.replace(commit.position()).is_none_or(|last| last < commit.position()));
            mirror.apply(commit).unwrap();
            assert_balanced(&mirror);
            true
        };
        for _ in 0..30 {
            assert!((0..rng.usize(1..120)).all(|_| take(&mut feed, HANG)));
            feed.ack().unwrap();
            if rng.bool() {
                feed = consumer(&db, "c");
            }
            std::mem::replace(&mut writers[rng.usize(..4)], site.spawn(rng.u64(..), write_for_ever)).kill();
        }
        writers.into_iter().for_each(|writer| writer.kill());
        while take(&mut feed, Duration::ZERO) {}
        assert!(mirror == Mirror::read(&db).unwrap(), "the mirror differs");
    }
}

/// A commit that read the epoch before history came on, and takes its position after.
#[test]
fn a_commit_that_is_under_way_as_history_is_switched_on_is_recorded() {
    for point in [0, 1] {
        let site = Site::new();
        let db = open(&site);
        // So that the consumer's row is on another leaf than the commit's.
        let table = db.table("t").unwrap();
        (0..100).for_each(|key| table.put([b'z', key], [0; 500]).unwrap());
        let mut child = site.spawn(point, |site, point| {
            let db = open(site);
            let table = db.table("t").unwrap();
            arm(["mtr.marked", "large.leaf_written"][point as usize], 0, Fate::Stop);
            db.transact(|tx| (0..1 + 9 * point as u8).try_for_each(|key| tx.put(&table, [b'a' + key], "")))
                .unwrap();
        });
        steps::wait_until_stopped(&mut child);
        let mut feed = consumer(&db, "c");
        child.signal(libc::SIGCONT);
        child.finish();
        assert!(matches!(&words(&mut feed)[..], [commit] if commit.starts_with("t/a=")));
    }
}

/// A large commit that reads `read`, and puts ten keys.
fn commit_large(site: &Site, point: &'static str, passes: u64, fate: Fate) -> Result<()> {
    let db = open(site);
    let (table, mut tx) = (db.table("t")?, db.begin()?);
    tx.get(&table, "read")?;
    (b'0'..=b'9').try_for_each(|key| tx.put(&table, [key], ""))?;
    arm(point, passes, fate);
    tx.commit()
}

#[test]
fn later_commits_wait_behind_a_large_one_until_it_commits_or_dies() {
    for does_die in [false, true] {
        let site = Site::new();
        let db = open(&site);
        let (table, mut feed) = (db.create_table("t").unwrap(), consumer(&db, "c"));
        let mut child =
            site.spawn(0, |site, _| commit_large(site, "large.validating", 0, Fate::Stop).unwrap());
        steps::wait_until_stopped(&mut child);
        // It is after the large commit, though its record is before the one that commits that.
        table.put("read", "").unwrap();
        assert!(feed.next_commit_within(Duration::from_millis(30)).unwrap().is_none());
        let commits = std::thread::scope(|scope| {
            let waiter = scope.spawn(|| feed.next_commit_within(HANG).unwrap().unwrap().count());
            match does_die {
                true => child.kill(),
                false => {
                    child.signal(libc::SIGCONT);
                    child.finish();
                }
            }
            waiter.join().unwrap()
        });
        assert_eq!(
            (commits, words(&mut feed)),
            if does_die { (1, vec![]) } else { (10, vec!["t/read=".into()]) }
        );
    }
}

#[test]
fn a_large_commit_is_given_if_and_only_if_it_counts() {
    const POINTS: [(&str, bool); 6] = [
        ("large.leaf_written", false),
        ("large.ordering", false),
        ("large.ordered", false),
        ("large.validating", false),
        ("large.decided", true),
        ("large.leaf_resolved", true),
    ];
    for (index, (point, counts)) in POINTS.into_iter().enumerate() {
        for is_reopened in [false, true] {
            let site = Site::new();
            let mut db = Some(open(&site));
            drop(consumer(db.as_ref().unwrap(), "c"));
            db.take_if(|_| is_reopened);
            site.spawn(index as u64, |site, index| {
                commit_large(site, POINTS[index as usize].0, 0, Fate::Kill).unwrap()
            })
            .expect_killed();
            let db = db.unwrap_or_else(|| open(&site));
            db.table("other").unwrap().put("later", "").unwrap();
            assert_eq!(db.table("t").unwrap().contains_key("9").unwrap(), counts, "{point}");
            assert_eq!(drain(&mut consumer(&db, "c")).len(), 1 + usize::from(counts), "{point}");
        }
    }
}

/// One of those comes after its entries, and before the record that commits it.
#[test]
fn a_large_commit_that_dies_at_any_of_its_records_is_given_if_and_only_if_it_counts() {
    for passes in 0.. {
        let site = Site::new();
        let db = open(&site);
        let mut feed = consumer(&db, "c");
        let child = site
            .spawn(passes, |site, passes| commit_large(site, "log.reserved", passes, Fate::Kill).unwrap());
        let status = child.wait();
        assert!(status.success() || status.signal() == Some(libc::SIGKILL), "{status}");
        db.table("other").unwrap().put("later", "").unwrap();
        let counts = db.table("t").unwrap().contains_key("9").unwrap();
        assert_eq!(drain(&mut feed).len(), 1 + usize::from(counts), "at record {passes}");
        if status.success() {
            assert!(counts && passes > 3);
            break;
        }
    }
}

#[test]
fn a_large_commit_that_conflicts_at_its_position_is_left_out() {
    let site = Site::new();
    let db = open(&site);
    let (table, mut feed) = (db.create_table("t").unwrap(), consumer(&db, "c"));
    let mut child = site.spawn(0, |site, _| {
        assert!(matches!(commit_large(site, "large.leaf_written", 0, Fate::Stop), Err(Error::Conflict)));
    });
    steps::wait_until_stopped(&mut child);
    table.put("read", "").unwrap();
    child.signal(libc::SIGCONT);
    child.finish();
    table.put("later", "").unwrap();
    assert_eq!(words(&mut feed), ["t/read=", "t/later="]);
}
