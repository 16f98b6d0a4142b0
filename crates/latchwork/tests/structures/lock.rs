//! Locks and semaphores.

use std::time::Duration;

use fastrand::Rng;
use latchwork::testing::{Fate, TestOptions, arm};
use latchwork::{Db, Lock, LockGuard};

use crate::steps::{self, assert_sound};
use crate::support::{Site, fork, seeds, sized, wait_until};
use crate::{TICK, assert_invalid, begin, open, open_frozen, options};

#[test]
fn holders_are_the_first_who_asked_and_have_not_left() {
    for mut rng in seeds(sized(6, 300)).map(Rng::with_seed) {
        let (site, limit) = (Site::new(), rng.usize(1..4));
        let db = open(&site);
        let (lock, mut line, mut last_fence) = (db.semaphore("s", limit as u32).unwrap(), Vec::new(), 0);
        for _ in 0..200 {
            if line.is_empty() || line.len() < 8 && rng.bool() {
                line.push((lock.begin_acquire().unwrap(), None::<LockGuard>));
            } else {
                let (mut waiting, guard) = line.remove(rng.usize(..line.len()));
                assert!(guard.is_some() || waiting.look(true).unwrap().is_none());
            }
            for (place, (waiting, guard)) in
                line.iter_mut().enumerate().filter(|(_, (_, guard))| guard.is_none())
            {
                *guard = waiting.look(false).unwrap();
                assert_eq!(guard.is_some(), place < limit);
                if let Some(guard) = guard {
                    assert!(std::mem::replace(&mut last_fence, guard.fence()) < guard.fence());
                }
            }
            let found = db
                .locks()
                .unwrap()
                .pop()
                .map_or((0, 0), |stats| (stats.holders.len(), stats.waiters as usize));
            assert_eq!(found, (line.len().min(limit), line.len().saturating_sub(limit)));
        }
        assert_sound(&db);
    }
}

fn wait_for_waiters(lock: &Lock, count: u64) {
    wait_until("they wait", || lock.stats().unwrap().is_some_and(|stats| stats.waiters == count));
}

#[test]
fn sleeper_gets_the_lock_when_its_holder_dies_holding_it_or_releasing_it() {
    for dies_releasing in [false, true] {
        let site = Site::new();
        let lock = open(&site).lock("l").unwrap();
        let mut holder = site.spawn(0, |site, _| {
            let held = open(site).lock("l").unwrap().acquire().unwrap();
            steps::reach(site, 1);
            steps::wait_for(site, 2);
            arm("lock.left", 0, Fate::Kill);
            drop(held);
        });
        steps::follow(&site, &mut holder, 1);
        assert_eq!(lock.stats().unwrap().unwrap().holders, [holder.id()]);
        assert!(lock.acquire_for(TICK).unwrap().is_none());
        let queue_up = |count| {
            let ours = lock.clone();
            let fence = begin(move || ours.acquire().unwrap().fence());
            wait_for_waiters(&lock, count);
            fence
        };
        let waiters = Vec::from_iter((1..4).map(queue_up));
        std::thread::sleep(5 * TICK);
        if dies_releasing {
            steps::reach(&site, 2);
            holder.expect_killed();
        } else {
            holder.kill();
        }
        assert!(waiters.into_iter().map(|fence| fence()).is_sorted());
    }
}

#[test]
fn heir_of_one_who_died_releasing_is_woken_though_arrivals_keep_the_alarm_from_ringing() {
    let site = Site::new();
    let open = |site: &Site| options().without_supervisor().open(site.path("db")).unwrap();
    let lock = open(&site).lock("l").unwrap();
    let mut holder = site.spawn(0, |site, _| {
        let held = options().without_supervisor().open(site.path("db")).unwrap().lock("l").unwrap().acquire();
        steps::reach(site, 1);
        steps::wait_for(site, 2);
        arm("lock.left", 0, Fate::Kill);
        drop(held);
    });
    steps::follow(&site, &mut holder, 1);
    let ours = lock.clone();
    let heir = std::thread::spawn(move || ours.acquire().unwrap());
    wait_for_waiters(&lock, 1);
    std::thread::sleep(5 * TICK);
    steps::reach(&site, 2);
    holder.expect_killed();
    let mut arrivals = Vec::new();
    wait_until("the heir has the lock", || {
        arrivals.push(lock.begin_acquire().unwrap());
        assert!(arrivals.last_mut().unwrap().look(false).unwrap().is_none());
        heir.is_finished()
    });
}

#[test]
fn dead_holders_lock_passes_on_while_a_stopped_process_holds_the_sweep_up() {
    let site = Site::new();
    let db = open(&site);
    let lock = db.lock("l").unwrap();
    let mut holder = site.spawn(0, |site, _| {
        let _held = open(site).lock("l").unwrap().acquire().unwrap();
        steps::reach(site, 1);
        steps::idle_until_killed();
    });
    steps::follow(&site, &mut holder, 1);
    let stopped = site.spawn(0, |site, _| {
        let cache = open(site).cache("c").unwrap();
        cache.set("key", "value", Some(200 * TICK)).unwrap();
        arm("structure.latched", 0, Fate::Stop);
        cache.delete("other").unwrap();
    });
    wait_until("the sweep waits", || !db.stats().unwrap().blocked.is_empty());
    let ours = lock.clone();
    let heir = begin(move || ours.acquire().unwrap());
    wait_for_waiters(&lock, 1);
    std::thread::sleep(5 * TICK);
    holder.kill();
    drop(heir());
    stopped.kill();
}

#[test]
fn wait_that_is_given_up_does_not_wait_for_a_stopped_process() {
    let site = Site::new();
    let lock = open(&site).lock("l").unwrap();
    let (_held, mut waiting) = (lock.acquire().unwrap(), lock.begin_acquire().unwrap());
    assert!(waiting.look(false).unwrap().is_none());
    let mut stopped = site.spawn(0, |site, _| {
        arm("structure.latched", 0, Fate::Stop);
        drop(open(site).lock("other").unwrap().acquire());
    });
    steps::wait_until_stopped(&mut stopped);
    begin(move || drop(waiting))();
    stopped.kill();
    wait_for_waiters(&lock, 0);
}

#[test]
fn forked_child_neither_holds_nor_releases_its_parents_lock_nor_keeps_it_alive() {
    let site = Site::new();
    let lock = open(&site).lock("l").unwrap();
    let mut parent = site.spawn(0, |site, _| {
        let lock = open(site).lock("l").unwrap();
        let mut held = Some(lock.acquire().unwrap());
        fork::join(fork::fork(|| {
            held = None;
            assert!(lock.acquire_for(Duration::ZERO).unwrap().is_none());
        }));
        fork::fork(|| steps::wait_for(site, 2));
        steps::reach(site, 1);
        steps::idle_until_killed();
    });
    steps::follow(&site, &mut parent, 1);
    assert!(lock.acquire_for(Duration::ZERO).unwrap().is_none());
    parent.kill();
    let held = begin(move || lock.acquire().unwrap());
    drop(held());
    steps::reach(&site, 2);
}

#[test]
fn fence_grows_across_a_restart_and_a_backup_though_the_clock_goes_back() {
    let site = Site::new();
    let db = open_frozen(&site);
    let held = db.lock("l").unwrap().acquire().unwrap();
    let fence = held.fence();
    db.backup(site.path("copy")).unwrap();
    drop((held, db));
    for name in ["db", "copy"] {
        let lock = Db::open(site.path(name)).unwrap().lock("l").unwrap();
        assert!(lock.acquire_for(Duration::ZERO).unwrap().unwrap().fence() > fence);
    }
}

#[test]
fn fence_of_a_restored_copy_is_past_those_of_many_short_lives_since() {
    let site = Site::new();
    let fence = |name| Db::open(site.path(name)).unwrap().lock("l").unwrap().acquire().unwrap().fence();
    open(&site).backup(site.path("copy")).unwrap();
    assert!((0..10).map(|_| fence("db")).max().unwrap() < fence("copy"));
}

#[test]
fn guard_that_is_dropped_inside_transact_is_released() {
    let site = Site::new();
    let db = open(&site);
    let lock = db.lock("l").unwrap();
    let mut held = Some(lock.acquire().unwrap());
    db.transact(|_| Ok::<_, latchwork::Error>(held.take().map(drop))).unwrap();
    drop(begin(move || lock.acquire().unwrap())());
}

#[test]
fn limits_must_agree_while_it_is_in_use() {
    let site = Site::new();
    let db = open(&site);
    let held = db.semaphore("s", 2).unwrap().acquire().unwrap();
    assert_invalid(db.lock("s").unwrap().acquire(), "limit of 2");
    drop(held);
    drop(db.lock("s").unwrap().acquire().unwrap());
    assert_invalid(db.semaphore("s", 0), "from 1");
}
