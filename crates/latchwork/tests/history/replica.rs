//! A replica, fed by hand. The command's tests feed one through an archive.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use latchwork::replication::{self, Base, RawFeed, Replica, Step};
use latchwork::testing::{self, Fate, TestOptions, rows};
use latchwork::{Db, Error, Result, Table, Ttl};

use crate::mirror::Mirror;
use crate::order::{assert_balanced, commit_something};
use crate::support::{Site, seeds, sized, steps};
use crate::{HOUR, cramped, open};

/// The commits of `meanwhile` are merged into its base, as far as they can be.
fn load_after(site: &Site, source: &Db, meanwhile: impl FnOnce()) -> (Replica, RawFeed) {
    let mut feed = source.changes().consumer("replica").restarting(false).open_raw().unwrap();
    let mut base = Base::take(source).unwrap();
    let mut replica =
        Replica::create(&site.path("replica"), cramped(), Box::new(move |out| base.more(out)), b"base")
            .unwrap();
    meanwhile();
    catch_up(&mut replica, &mut feed);
    replica.set_memo(b"base");
    replica.commit().unwrap();
    // Some commits are gathered, and some streamed.
    replica.batch_size = 8 << 10;
    (replica, feed)
}

fn load(site: &Site, source: &Db) -> (Replica, RawFeed) {
    load_after(site, source, || {})
}

fn catch_up(replica: &mut Replica, feed: &mut RawFeed) {
    feed.refresh().unwrap();
    while let Step::Commit(mark) = feed.next_commit().unwrap() {
        replica.replay(&mut |out| feed.more(out), &mark.offset.to_le_bytes()).unwrap();
    }
    replica.commit().unwrap();
}

fn reader(site: &Site) -> Db {
    cramped().open(site.path("replica")).unwrap()
}

fn use_structures(db: &Db, rng: &mut Rng) -> Result<()> {
    let (queue, cache) = (db.queue("jobs")?, db.cache("pages")?);
    match rng.u8(..40) {
        0..12 => queue.push([rng.u8(..); 100]).map(drop),
        12..18 => queue.claim_for(Duration::ZERO)?.map_or(Ok(()), |job| job.ack()),
        18..37 => cache
            .set_max_bytes(20_000)
            .and_then(|()| cache.set([rng.u8(..)], [0; 500], rng.bool().then_some(HOUR))),
        37 => cache.clear(),
        38 => db.drop_queue("jobs").map(drop),
        _ => db.drop_cache("pages").map(drop),
    }
}

#[track_caller]
fn assert_equal(source: &Db, replica: &Db) {
    assert!(Mirror::read(source).unwrap() == Mirror::read(replica).unwrap(), "the tables differ");
    let structures = |db: &Db| {
        let all = |rows: Table| rows.iter().map(Result::unwrap).collect::<Vec<_>>();
        (
            db.queues().unwrap(),
            db.caches().unwrap(),
            all(rows::of_queue(db, "jobs")),
            all(rows::of_cache(db, "pages")),
        )
    };
    assert!(structures(source) == structures(replica), "the structures differ");
    let deadlines = |db: &Db| {
        let table = db.table("a").unwrap();
        table
            .iter()
            .map(|entry| matches!(table.ttl(entry.unwrap().0).unwrap(), Ttl::Forever))
            .collect::<Vec<_>>()
    };
    assert_eq!(deadlines(source), deadlines(replica));
    steps::assert_sound(replica);
}

#[test]
fn a_replica_is_always_at_a_whole_commit_whether_it_replays_or_takes_a_new_base() {
    for seed in seeds(sized(3, 100)) {
        let (site, mut rng, is_over) = (Site::new(), Rng::with_seed(seed), AtomicBool::new(false));
        let source = open(&site);
        let mut work = |count| {
            for _ in 0..count {
                if rng.bool() {
                    commit_something(&source, &mut rng)
                } else {
                    use_structures(&source, &mut rng)
                }
                .unwrap();
            }
        };
        work(100);
        let ((mut replica, mut feed), reader) = (load_after(&site, &source, || work(30)), reader(&site));
        assert_equal(&source, &reader);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    assert_balanced(&Mirror::read(&reader).unwrap());
                }
            });
            let _stop = Stop(&is_over);
            for round in 0..12 {
                work(60);
                if round % 3 == 2 {
                    let mut base = Base::take(&source).unwrap();
                    replica.rebase(&mut |out| base.more(out), b"another base").unwrap();
                    feed = source.changes().consumer("replica").restarting(false).open_raw().unwrap();
                }
                catch_up(&mut replica, &mut feed);
                assert_equal(&source, &reader);
            }
        });
        replica.db().reclaim().unwrap();
        assert_equal(&source, &reader);
    }
}

#[test]
fn commits_that_are_merged_into_a_base_leave_what_replaying_them_would() {
    for seed in seeds(sized(10, 300)) {
        let (site, mut rng) = (Site::new(), Rng::with_seed(seed));
        let source = open(&site);
        let mut work = |names: &[&str]| {
            for _ in 0..rng.usize(..150) {
                let (table, key) = (
                    source.table(names[rng.usize(..names.len())]).unwrap(),
                    vec![rng.u8(..12); rng.usize(..3)],
                );
                match rng.u8(..4) {
                    0 => table.delete(key),
                    1 => table.with_ttl(HOUR).unwrap().put(key, "timed"),
                    _ => table.put(key, [rng.u8(..)]),
                }
                .unwrap();
            }
        };
        work(&["a", "b", "only in the base"]);
        let (replica, _) = load_after(&site, &source, || work(&["a", "b", "only later"]));
        assert_equal(&source, replica.db());
    }
}

struct Stop<'s>(&'s AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// A source whose tables have all changed since the replica was loaded.
fn diverged(site: &Site) -> Mirror {
    let source = open(site);
    let fill = |name: &str, byte: u8| {
        let table = source.table(name).unwrap();
        (0..300u16).for_each(|key| {
            table.put(key.to_be_bytes(), vec![byte; if key == 7 { 700_000 } else { 5000 }]).unwrap()
        });
    };
    ["gone", "kept"].into_iter().for_each(|name| fill(name, 1));
    let (before, (replica, _)) = (Mirror::read(&source).unwrap(), load(site, &source));
    replica.close().unwrap();
    source.drop_table("gone").unwrap();
    ["kept", "new"].into_iter().for_each(|name| fill(name, 2));
    before
}

fn rebase(site: &Site, mut on_chunk: impl FnMut() -> Result<()>) -> Result<()> {
    let (mut replica, mut base) =
        (Replica::open(&site.path("replica"), cramped())?, Base::take(&open(site))?);
    replica.batch_size = 64 << 10;
    replica.rebase(&mut |out| on_chunk().and_then(|()| base.more(out)), b"rebased")
}

#[test]
fn a_new_base_that_fails_or_is_killed_counts_whole_or_not_at_all() {
    const DEATHS: [(&str, u32); 3] =
        [("large.leaf_written", 400), ("large.ordering", 0), ("large.ordered", 0)];
    let site = Site::new();
    let before = diverged(&site);
    let expect = |expected: &Mirror, memo: &[u8]| {
        let reader = reader(&site);
        assert!(
            Mirror::read(&reader).unwrap() == *expected
                && replication::memo(&reader).unwrap().unwrap() == memo
        );
        steps::assert_sound(&reader);
    };
    let mut chunks = 0..3;
    assert!(rebase(&site, || chunks.next().map(drop).ok_or(Error::Interrupted)).is_err());
    expect(&before, b"base");
    for index in 0..DEATHS.len() {
        let child = site.spawn(index as u64, |site, index| {
            let (point, skipped) = DEATHS[index as usize];
            testing::arm(point, skipped.into(), Fate::Kill);
            rebase(site, || Ok(())).unwrap();
        });
        child.expect_killed();
        if index < 2 {
            expect(&before, b"base")
        } else {
            expect(&Mirror::read(&open(&site)).unwrap(), b"rebased")
        }
    }
}

#[test]
fn a_table_that_a_killed_rebase_dropped_is_listed_again_by_a_put_after_the_promotion() {
    let site = Site::new();
    diverged(&site);
    // It keeps the region, and nobody vacuums.
    let options = || cramped().without_threads();
    let db = options().open(site.path("replica")).unwrap();
    let child = site.spawn(0, |site, _| {
        testing::arm("large.committed", 0, Fate::Kill);
        rebase(site, || Ok(())).unwrap();
    });
    child.expect_killed();
    Replica::open(&site.path("replica"), options()).unwrap().promote().unwrap();
    db.table("gone").unwrap().put("back", "").unwrap();
    db.reclaim().unwrap();
    assert_eq!(db.tables().unwrap(), ["gone", "kept", "new"]);
}

#[test]
fn a_replica_refuses_every_write_and_wakes_its_watchers_until_it_is_promoted() {
    let site = Site::new();
    let source = open(&site);
    let (queue, lock) = (source.queue("jobs").unwrap(), source.lock("lock").unwrap());
    let (mut replica, mut feed) = load(&site, &source);
    let db = reader(&site);
    let (table, mut watcher) = (db.table("t").unwrap(), db.table("t").unwrap().watch().unwrap());
    source.table("t").unwrap().put("k", "v").unwrap();
    queue.push("job").unwrap();
    // Its clock is ahead, so that only the stored bound keeps fencing numbers growing.
    testing::advance_clock(&source, Duration::from_secs(50)).unwrap();
    let (_claimed, held) = (queue.claim().unwrap(), lock.acquire().unwrap());
    catch_up(&mut replica, &mut feed);
    assert!(watcher.wait_for(Duration::ZERO).unwrap());

    let (jobs, pages) = (db.queue("jobs").unwrap(), db.cache("missing").unwrap());
    let refusals = [
        table.put("k", ""),
        table.clear(),
        table.add("n", 1).map(drop),
        db.transact(|tx| tx.delete(&table, "k")),
        db.drop_table("t").map(drop),
        jobs.push("").map(drop),
        jobs.claim().map(drop),
        pages.set("k", "", None),
        db.lock("lock").unwrap().acquire().map(drop),
        db.changes().open().map(drop),
    ];
    for refusal in refusals {
        assert!(
            matches!(&refusal, Err(error @ Error::ReadOnly { .. }) if error.to_string().contains("promote")),
            "{refusal:?}"
        );
    }
    assert_eq!(
        (jobs.stats().unwrap().ready, jobs.failed().unwrap().count(), pages.get("k").unwrap()),
        (1, 0, None)
    );
    assert_eq!(db.locks().unwrap(), []);

    replica.promote().unwrap();
    table.put("k", "ours").unwrap();
    assert_eq!(jobs.claim().unwrap().value(), b"job");
    assert!(db.lock("lock").unwrap().acquire().unwrap().fence() > held.fence());
    assert_eq!(replication::memo(&db).unwrap(), None);
}

#[test]
fn a_replica_leaves_the_expiry_of_a_cache_to_its_source() {
    let site = Site::new();
    let source = open(&site);
    let (mut replica, mut feed) = load(&site, &source);
    let cache = source.cache("pages").unwrap();
    cache.set("brief", "", Some(Duration::from_secs(30))).unwrap();
    catch_up(&mut replica, &mut feed);
    testing::advance_clock(replica.db(), Duration::from_secs(40)).unwrap();
    let (before, db) = (replica.db().stats().unwrap().commits, reader(&site));
    assert_eq!(db.cache("pages").unwrap().get("brief").unwrap(), None);
    testing::sweep(replica.db()).unwrap();
    assert_eq!(db.stats().unwrap().commits, before);
    cache.set("later", "", None).unwrap();
    catch_up(&mut replica, &mut feed);
    steps::assert_sound(&db);
}
