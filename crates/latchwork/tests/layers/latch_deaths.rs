//! The latch, when its users are killed or stopped.

use latchwork::Error;
use latchwork::latch::{Array, ReadGuard, WriteGuard};

use crate::latch::{hold_for_reading, hold_for_writing, open, use_at_random};
use crate::steps::*;
use crate::support::{HANG, Site, seeds, sized, wait_until};

fn add_one(site: &Site, _: u64) {
    let latch = open(site);
    site.raise(READY);
    let mut pair = latch.write().unwrap();
    if WriteGuard::is_poisoned(&pair) {
        site.raise(TALLY);
    }
    *pair = [pair[1] + 1; 2];
}

#[test]
fn exactly_one_waiting_writer_is_told_of_a_dead_one() {
    let site = Site::new();
    let writer = site.start(0, hold_for_writing);
    let waiters: Vec<_> = (0..3).map(|number| site.start(number, add_one).blocked()).collect();
    writer.kill();
    finish(waiters);
    assert_eq!((site.get(TALLY), *open(&site).read().unwrap()), (1, [3, 3]));
}

#[test]
fn readers_see_the_poison_until_a_writer_has_come() {
    let site = Site::new();
    let latch = open(&site);
    site.start(0, hold_for_writing).kill();
    for _ in 0..2 {
        let pair = latch.read_for(HANG).unwrap();
        assert!(ReadGuard::is_poisoned(&pair) && *pair == [1, 0]);
    }
    assert!(WriteGuard::is_poisoned(&latch.write_for(HANG).unwrap()));
    assert!(!ReadGuard::is_poisoned(&latch.read().unwrap()));
}

#[test]
fn a_dead_reader_poisons_nothing_and_live_readers_keep_the_latch() {
    let site = Site::new();
    let (latch, live) = (open(&site), site.start(0, hold_for_reading));
    site.start(1, hold_for_reading).kill();
    site.start(2, hold_for_reading).kill();
    assert!(matches!(latch.write_for(4 * MOMENT), Err(Error::Timeout { .. })));
    site.raise(GO);
    assert!(!WriteGuard::is_poisoned(&latch.write_for(HANG).unwrap()));
    live.finish();
}

#[test]
fn trying_alone_gets_past_the_dead() {
    let site = Site::new();
    let latch = open(&site);
    for hold in [hold_for_writing, hold_for_reading] {
        site.start(0, hold).kill();
        wait_until("a try succeeds", || latch.try_write().unwrap().is_some());
    }
}

#[test]
fn readers_get_past_a_writer_that_died_in_the_queue() {
    let site = Site::new();
    let (latch, reader) = (open(&site), site.start(0, hold_for_reading));
    for tries in [true, false] {
        let writer = site.start(0, add_one);
        wait_until("the writer keeps new readers out", || latch.try_read().unwrap().is_none());
        writer.blocked().kill();
        match tries {
            true => wait_until("a try succeeds", || latch.try_read().unwrap().is_some()),
            false => drop(latch.read_for(HANG).unwrap()),
        }
    }
    reader.kill();
}

#[test]
fn the_poison_outlives_every_user() {
    let site = Site::new();
    site.start(0, hold_for_writing).kill();
    assert!(ReadGuard::is_poisoned(&open(&site).try_read().unwrap().unwrap()));
    assert!(WriteGuard::is_poisoned(&open(&site).try_write().unwrap().unwrap()));
    site.start(0, hold_for_reading).kill();
    assert!(!WriteGuard::is_poisoned(&open(&site).try_write().unwrap().unwrap()));
}

#[test]
fn each_latch_of_a_dead_process_is_freed() {
    let site = Site::new();
    let latches = Array::<u8>::open(site.path("latches"), 100).unwrap();
    site.spawn(0, |site, _| {
        let latches = Array::<u8>::open(site.path("latches"), 100).unwrap();
        let _written: Vec<_> = latches[..40].iter().map(|latch| latch.write().unwrap()).collect();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let _read: Vec<_> = latches[40..].iter().map(|latch| latch.read().unwrap()).collect();
                die()
            });
        });
    })
    .expect_killed();
    for (index, latch) in latches.iter().enumerate().rev() {
        assert_eq!(WriteGuard::is_poisoned(&latch.write_for(HANG).unwrap()), index < 40);
    }
}

#[test]
fn watchers_of_a_dead_writer_return_and_its_progress_goes() {
    let site = Site::new();
    let latch = open(&site);
    let writer = site.start(0, |site, _| {
        let latch = open(site);
        let pair = latch.write().unwrap();
        WriteGuard::publish(&pair, 5);
        site.pause();
    });
    fn watch(site: &Site, seen: u64) {
        let latch = open(site);
        site.raise(READY);
        assert_eq!(latch.wait_for_progress(seen).unwrap(), None);
    }
    let watcher = site.start(5, watch).blocked();
    writer.kill();
    watcher.finish();
    let pair = latch.write_for(HANG).unwrap();
    let watcher = site.start(0, watch).blocked();
    drop(pair);
    watcher.finish();
}

#[test]
fn waiters_get_past_one_killed_as_it_joins_them() {
    const POINTS: [&str; 2] = ["latch.linking", "latch.queued"];
    for point in 0..POINTS.len() as u64 {
        let site = Site::new();
        let latch = open(&site);
        let pair = latch.write().unwrap();
        let before = site.start(0, add_one).blocked();
        site.spawn(point, |site, point| {
            die_at(POINTS[point as usize]);
            add_one(site, 0);
        })
        .expect_killed();
        let after = site.start(0, add_one).blocked();
        drop(pair);
        finish(vec![before, after]);
        assert_eq!((site.get(TALLY), *latch.read().unwrap()), (0, [2, 2]));
    }
}

#[test]
fn waiters_get_past_one_killed_as_it_wakes_them() {
    let site = Site::new();
    let writer = site.start(0, |site, _| {
        die_at("latch.waking");
        hold_for_writing(site, 0);
    });
    let first = site.spawn(0, |site, _| {
        stop_at("latch.queued");
        add_one(site, 0);
    });
    let (first, second) = (first.stopped(), site.start(0, add_one).blocked());
    site.raise(GO);
    writer.expect_killed();
    // The one that it meant to wake is stopped, which holds nobody up either.
    second.finish();
    first.signal(libc::SIGCONT);
    first.finish();
    assert_eq!((site.get(TALLY), *open(&site).read().unwrap()), (0, [3, 3]));
}

#[test]
fn a_reset_that_is_killed_is_begun_again() {
    const POINTS: [&str; 4] =
        ["reset.begun", "reset.lists_freed", "reset.holding_list", "reset.latches_freed"];
    for (point, writing) in (0..POINTS.len() as u64).flat_map(|point| [(point, true), (point, false)]) {
        let site = Site::new();
        let latch = open(&site);
        site.start(0, if writing { hold_for_writing } else { hold_for_reading }).kill();
        site.spawn(point, |site, point| {
            die_at(POINTS[point as usize]);
            add_one(site, 0);
        })
        .expect_killed();
        assert_eq!(WriteGuard::is_poisoned(&latch.write_for(HANG).unwrap()), writing);
        assert!(latch.try_read().unwrap().is_some());
    }
}

#[test]
fn a_file_whose_maker_was_killed_opens() {
    let site = Site::new();
    site.spawn(0, |site, _| {
        die_at("open.region_mapped");
        open(site);
    })
    .expect_killed();
    assert_eq!(*open(&site).try_write().unwrap().unwrap(), [0, 0]);
}

#[test]
fn a_stopped_writer_is_never_robbed() {
    let site = Site::new();
    let writer = site.start(0, hold_for_writing);
    writer.signal(libc::SIGSTOP);
    let (writer, latch) = (writer.stopped(), open(&site));
    fails_with(latch.write_for(6 * MOMENT), &format!("held by process {}", writer.id()));
    site.raise(GO);
    writer.signal(libc::SIGCONT);
    assert_eq!(*latch.read_for(HANG).unwrap(), [1, 1]);
    writer.finish();
}

#[test]
fn a_process_stopped_in_the_wait_list_defeats_no_timeout() {
    let site = Site::new();
    let writer = site.start(0, hold_for_writing);
    let stopped = site.spawn(0, |site, _| {
        stop_at("latch.linking");
        add_one(site, 0);
    });
    let stopped = stopped.stopped();
    site.spawn(0, |site, _| drop(fails_with(open(site).write_for(MOMENT), "timed out"))).finish();
    let waiter = site.start(0, add_one).blocked();
    site.raise(GO);
    finish(vec![writer, waiter]);
    stopped.signal(libc::SIGCONT);
    stopped.finish();
    assert_eq!(*open(&site).read().unwrap(), [3, 3]);
}

#[test]
fn a_fork_does_not_keep_its_dead_parent_alive() {
    let site = Site::new();
    let latch = open(&site);
    site.spawn(0, |site, _| {
        let latch = open(site);
        let _pair = latch.write().unwrap();
        fork(|| {
            site.reach(GO, 1);
            site.raise(DONE);
        });
        die()
    })
    .expect_killed();
    assert!(WriteGuard::is_poisoned(&latch.write_for(HANG / 2).unwrap()));
    site.raise(GO);
    site.reach(DONE, 1);
}

#[test]
fn exclusion_holds_under_random_kills() {
    for seed in seeds(sized(1, 10)) {
        let site = Site::new();
        let started = site.storm(seed, 4, sized(60, 300), |site, number| {
            let latch = open(site);
            let work = |seed| {
                let mut random = fastrand::Rng::with_seed(seed);
                while site.get(DONE) == 0 {
                    if use_at_random(&latch, &mut random) {
                        site.raise(TALLY);
                        site.raise(WORK);
                    }
                }
            };
            site.raise(READY);
            std::thread::scope(|scope| {
                scope.spawn(|| work(2 * number));
                work(2 * number + 1);
            });
        });
        // Each thread may have died between a write and its tally.
        let count = open(&site).write_for(HANG).unwrap()[1];
        assert!((site.get(TALLY)..=site.get(TALLY) + 2 * started).contains(&count));
    }
}
