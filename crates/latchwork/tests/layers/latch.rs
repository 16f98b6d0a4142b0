//! The latch, while nobody dies.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use latchwork::Error;
use latchwork::latch::{Array, ReadGuard, Shared, WriteGuard};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::steps::*;
use crate::support::{HANG, Site, sized};

/// Two numbers that every writer leaves equal.
pub fn open(site: &Site) -> Shared<[u64; 2]> {
    Shared::open(site.path("latch")).unwrap()
}

pub fn hold_for_writing(site: &Site, _: u64) {
    let latch = open(site);
    let mut pair = latch.write().unwrap();
    pair[0] += 1;
    site.pause();
    pair[1] += 1;
}

pub fn hold_for_reading(site: &Site, _: u64) {
    let latch = open(site);
    let _pair = latch.read().unwrap();
    site.pause();
}

/// Takes the latch in one of the ways that there are. True if it wrote.
pub fn use_at_random(latch: &Shared<[u64; 2]>, random: &mut fastrand::Rng) -> bool {
    fn in_time<T>(result: latchwork::Result<T>) -> Option<T> {
        if matches!(result, Err(Error::Timeout { .. })) { None } else { Some(result.unwrap()) }
    }
    let (brief, lingers) = (Duration::from_micros(random.u64(..200)), random.u8(..) == 0);
    let linger = || {
        if lingers {
            sleep(Duration::from_micros(100))
        }
    };
    if random.bool() {
        let pair = match random.u8(..4) {
            0 => latch.try_read().unwrap(),
            1 => in_time(latch.read_for(brief)),
            _ => Some(latch.read().unwrap()),
        };
        if let Some(pair) = pair {
            let first = pair[0];
            linger();
            assert_eq!(first, pair[0]);
            assert!(first == pair[1] || ReadGuard::is_poisoned(&pair));
        }
        return false;
    }
    let pair = match random.u8(..6) {
        0 => latch.try_write().unwrap(),
        1 => in_time(latch.write_for(brief)),
        2 => latch.write_or_wait().unwrap(),
        3 => {
            assert!(matches!(latch.wait_for_progress(1).unwrap(), None | Some(2)));
            None
        }
        _ => Some(latch.write().unwrap()),
    };
    let Some(mut pair) = pair else { return false };
    assert!(pair[0] == pair[1] || WriteGuard::is_poisoned(&pair));
    let next = pair[1] + 1;
    pair[0] = next;
    WriteGuard::publish(&pair, 1);
    linger();
    WriteGuard::publish(&pair, 2);
    assert_eq!(*pair, [next, next - 1]);
    pair[1] = next;
    true
}

#[test]
fn writers_exclude_everyone_in_every_form() {
    let (site, processes) = (Site::new(), sized(6, 128));
    let children = site.spawn_many(processes, |site, number| {
        let latch = open(site);
        site.pause();
        thread::scope(|scope| {
            for thread in 0..3 {
                let (latch, mut random) = (latch.clone(), fastrand::Rng::with_seed(3 * number + thread));
                scope.spawn(move || {
                    (0..10_000)
                        .filter(|_| use_at_random(&latch, &mut random))
                        .for_each(|_| site.raise(TALLY));
                });
            }
        });
    });
    site.reach(READY, processes);
    site.raise(GO);
    finish(children);
    assert!(site.get(TALLY) > 0);
    assert_eq!(*open(&site).read().unwrap(), [site.get(TALLY); 2]);
}

#[test]
fn readers_share_the_latch_and_keep_writers_out() {
    let site = Site::new();
    let readers = vec![site.start(0, hold_for_reading), site.start(1, hold_for_reading)];
    let latch = open(&site);
    assert!(latch.try_write().unwrap().is_none());
    assert!(matches!(latch.write_for(MOMENT), Err(Error::Timeout { .. })));
    // A writer that gave up keeps no reader out.
    assert!(latch.try_read().unwrap().is_some());
    site.raise(GO);
    finish(readers);
    assert!(latch.try_write().unwrap().is_some());
}

#[test]
fn tries_fail_and_timeouts_name_the_writer() {
    let site = Site::new();
    let writer = site.start(0, hold_for_writing);
    let latch = open(&site);
    assert!(latch.try_read().unwrap().is_none() && latch.try_write().unwrap().is_none());
    for timeout in [Duration::ZERO, MOMENT] {
        let began = Instant::now();
        for error in [latch.read_for(timeout).unwrap_err(), latch.write_for(timeout).unwrap_err()] {
            assert!(matches!(error, Error::Timeout { holder, .. } if holder == Some(writer.id())), "{error}");
        }
        assert!(began.elapsed() >= 2 * timeout);
    }
    site.raise(GO);
    assert_eq!(*latch.read_for(Duration::MAX).unwrap(), [1, 1]);
    writer.finish();
    assert!(latch.write_for(Duration::ZERO).is_ok());
}

#[test]
fn write_or_wait_takes_a_free_latch_and_waits_out_a_held_one() {
    let site = Site::new();
    let latch = open(&site);
    // A waiter that is slow to start finds the latch free, so go on until one has waited.
    while site.get(TALLY) == 0 {
        let mut pair = latch.write_or_wait().unwrap().unwrap();
        *pair = [0, 0];
        let waiter = site.start(0, |site, _| {
            let latch = open(site);
            site.raise(READY);
            if latch.write_or_wait().unwrap().is_none() {
                assert_eq!(*latch.try_write().unwrap().unwrap(), [7, 7]);
                site.raise(TALLY);
            }
        });
        // Progress is no release.
        let waiter = waiter.blocked();
        WriteGuard::publish(&pair, 1);
        let waiter = waiter.blocked();
        *pair = [7, 7];
        drop(pair);
        waiter.finish();
        site.raise(WORK);
        assert!(site.get(WORK) < 50, "it always takes the latch");
    }
}

#[test]
fn every_waiter_hears_each_step_of_progress_and_the_release() {
    const STEPS: u64 = 100;
    let site = Site::new();
    let latch = open(&site);
    assert_eq!(latch.wait_for_progress(0).unwrap(), None);
    let pair = latch.write().unwrap();
    let waiters = site.spawn_many(4, |site, _| {
        let latch = open(site);
        for step in 0..STEPS {
            assert_eq!(latch.wait_for_progress(step).unwrap(), Some(step + 1));
            site.raise(TALLY);
        }
        assert_eq!(latch.wait_for_progress(STEPS).unwrap(), None);
    });
    for step in 1..=STEPS {
        WriteGuard::publish(&pair, step);
        site.reach(TALLY, 4 * step);
    }
    drop(pair);
    finish(waiters);
}

#[test]
fn progress_does_not_outlive_its_writer() {
    let site = Site::new();
    let latch = open(&site);
    WriteGuard::publish(&latch.write().unwrap(), 5);
    let pair = latch.write().unwrap();
    let waiter = site.start(0, |site, _| {
        let latch = open(site);
        site.raise(READY);
        assert_eq!(latch.wait_for_progress(3).unwrap(), Some(9));
    });
    let waiter = waiter.blocked();
    WriteGuard::publish(&pair, 9);
    waiter.finish();
}

#[test]
fn waits_are_counted_by_group_over_all_processes() {
    fn open(site: &Site) -> Array<u64> {
        Array::open_groups(site.path("latches"), &[("heads", 2), ("none", 0), ("buckets", 3)]).unwrap()
    }
    let site = Site::new();
    let latches = open(&site);
    assert_eq!(latches.len(), 5);
    assert!(latches.group("tails").is_none() && latches.group("none").unwrap().is_empty());
    let mut held = latches.group("buckets").unwrap()[1].write().unwrap();
    *held = 8;
    finish(site.spawn_many(2, |site, _| {
        let latches = open(site);
        *latches[0].write().unwrap() += 1;
        assert!(latches[2].try_read().unwrap().is_some());
        assert!(latches[3].read_for(MOMENT).is_err());
    }));
    drop(held);
    assert_eq!(latches.iter().map(|latch| *latch.read().unwrap()).collect::<Vec<_>>(), [2, 0, 0, 8, 0]);
    let stats = latches.stats().unwrap();
    assert_eq!(stats.iter().map(|group| &group.name).collect::<Vec<_>>(), ["heads", "none", "buckets"]);
    assert_eq!((stats[1].waits, stats[1].wait_time), (0, Duration::ZERO));
    assert_eq!(stats[2].waits, 2);
    assert!(stats[2].wait_time >= 2 * MOMENT);
}

#[test]
fn a_panic_releases_the_latch_and_only_a_writers_poisons_it() {
    let site = Site::new();
    let latch = open(&site);
    panics(|| {
        let _pair = latch.read().unwrap();
        panic!("in a reader");
    });
    assert!(!WriteGuard::is_poisoned(&latch.try_write().unwrap().unwrap()));
    panics(|| {
        let _pair = latch.write().unwrap();
        panic!("in a writer");
    });
    site.spawn(0, |site, _| {
        let latch = open(site);
        assert!(ReadGuard::is_poisoned(&latch.try_read().unwrap().unwrap()));
        assert!(WriteGuard::is_poisoned(&latch.try_write().unwrap().unwrap()));
    })
    .finish();
    assert!(!ReadGuard::is_poisoned(&latch.read().unwrap()));
}

#[test]
fn overlapping_readers_do_not_starve_a_writer() {
    let site = Site::new();
    let readers = site.spawn_many(4, |site, _| {
        let latch = open(site);
        while site.get(DONE) == 0 {
            // Each stays until another has come in, or for many ticks if none can.
            let _pair = latch.read().unwrap();
            site.raise(WORK);
            let (entered, began) = (site.get(WORK), Instant::now());
            while site.get(WORK) == entered && began.elapsed() < 4 * MOMENT {
                sleep(Duration::from_millis(1));
            }
        }
    });
    let latch = open(&site);
    for _ in 0..3 {
        site.reach(WORK, site.get(WORK) + 20);
        drop(latch.write_for(HANG / 4).unwrap());
    }
    site.raise(DONE);
    finish(readers);
}

#[test]
fn eager_writers_starve_neither_a_reader_nor_a_writer() {
    let site = Site::new();
    let writers = site.spawn_many(2, |site, _| {
        let latch = open(site);
        while site.get(DONE) == 0 {
            let _pair = latch.write().unwrap();
            site.raise(WORK);
            sleep(Duration::from_millis(1));
        }
    });
    let latch = open(&site);
    for _ in 0..20 {
        site.reach(WORK, site.get(WORK) + 2);
        drop(latch.read_for(HANG).unwrap());
        site.reach(WORK, site.get(WORK) + 2);
        drop(latch.write_for(HANG).unwrap());
    }
    site.raise(DONE);
    finish(writers);
}

#[test]
fn taking_a_held_latch_again_is_an_error() {
    let site = Site::new();
    let latch = open(&site);
    let refuses = |latch: &Shared<[u64; 2]>| {
        let results = [
            latch.read().map(drop),
            latch.write().map(drop),
            latch.try_read().map(drop),
            latch.try_write().map(drop),
            latch.read_for(HANG).map(drop),
            latch.write_for(HANG).map(drop),
            latch.write_or_wait().map(drop),
            latch.wait_for_progress(0).map(drop),
        ];
        assert!(results.iter().all(|result| matches!(result, Err(Error::AlreadyHeld { .. }))), "{results:?}");
    };
    latch.read().map(|_pair| refuses(&latch)).unwrap();
    latch.write().map(|_pair| refuses(&latch.clone())).unwrap();
    assert!(latch.try_write().unwrap().is_some());
}

#[test]
fn waiting_for_oneself_through_a_second_handle_is_an_error() {
    let site = Site::new();
    site.spawn(0, |site, _| {
        let (first, second) = (open(site), open(site));
        let _pair = first.write().unwrap();
        fails_with(second.write(), "already holds");
        fails_with(second.read(), "already holds");
        fails_with(second.write_or_wait(), "already holds");
        fails_with(second.wait_for_progress(0), "already holds");
    })
    .finish();
}

#[test]
fn a_copy_of_the_file_is_another_latch() {
    let site = Site::new();
    let original = Shared::<[u64; 2]>::open(site.path("original")).unwrap();
    let mut pair = original.write().unwrap();
    *pair = [4, 4];
    std::fs::copy(site.path("original"), site.path("latch")).unwrap();
    let writer = site.start(0, hold_for_writing);
    let copy = open(&site);
    assert!(matches!(copy.read_for(MOMENT), Err(Error::Timeout { .. })));
    site.raise(GO);
    writer.finish();
    assert_eq!((*copy.read().unwrap(), *pair), ([5, 5], [4, 4]));
}

#[test]
fn a_thread_holds_up_to_128_latches() {
    let site = Site::new();
    let latches = Array::<u8>::open(site.path("latches"), 200).unwrap();
    let mut held: Vec<_> = latches[..128].iter().map(|latch| latch.write().unwrap()).collect();
    assert!(matches!(latches[128].read(), Err(Error::Limit { limit: 128, .. })));
    fails_with(latches[127].read(), "already holds");
    drop(held.swap_remove(5));
    assert!(latches[128].read().is_ok());
}

#[test]
fn threads_that_end_give_their_slots_back() {
    let site = Site::new();
    let latch = open(&site);
    // More than the 8,192 clients that may be there at once.
    for _ in 0..8300 {
        let latch = latch.clone();
        thread::spawn(move || latch.write().unwrap()[0] += 1).join().unwrap();
    }
    assert_eq!(latch.read().unwrap()[0], 8300);
}

#[test]
fn a_struct_keeps_its_alignment_and_its_value_between_users() {
    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C, align(256))]
    struct Table {
        total: f64,
        cells: [u8; 248],
    }
    let site = Site::new();
    site.spawn(0, |site, _| {
        for latch in Array::<Table>::open(site.path("tables"), 3).unwrap().iter() {
            let mut table = latch.write().unwrap();
            assert_eq!((table.total, table.cells), (0.0, [0; 248]));
            *table = Table { total: 0.5, cells: [255; 248] };
        }
    })
    .finish();
    for latch in Array::<Table>::open(site.path("tables"), 3).unwrap().iter() {
        let table = latch.read().unwrap();
        assert!(std::ptr::from_ref(&*table).is_aligned() && !ReadGuard::is_poisoned(&table));
        assert_eq!((table.total, table.cells), (0.5, [255; 248]));
    }
}

#[test]
fn files_that_hold_something_else_are_refused_and_left_alone() {
    let site = Site::new();
    let path = site.path("latch");
    open(&site).write().unwrap()[0] = 3;
    fails_with(Shared::<u64>::open(&path), "the type, length and groups that made it");
    fails_with(Array::<[u64; 2]>::open(&path, 2), "holds 1 latches around 16 bytes");
    fails_with(Array::<[u64; 2]>::open_groups(&path, &[("other", 1)]), "groups");
    assert_eq!(open(&site).read().unwrap()[0], 3);

    std::fs::File::options().write(true).open(&path).unwrap().set_len(5000).unwrap();
    assert!(matches!(Shared::<[u64; 2]>::open(&path), Err(Error::Damaged { .. })));
    std::fs::write(&path, "a shopping list").unwrap();
    fails_with(Shared::<u64>::open(&path), "is not a latchwork region");
    assert_eq!(std::fs::read(&path).unwrap(), b"a shopping list");

    fails_with(Shared::<u64>::open(site.path("missing/latch")), "missing/latch");
    fails_with(Shared::<u64>::open(site.path("")), "cannot open");
    fails_with(Array::<u64>::open(site.path("big"), usize::MAX), "the limit is");
    fails_with(Array::<u64>::open_groups(site.path("big"), &[("a", 1); 17]), "the limit is 16");
    assert!(Array::<u64>::open(site.path("empty"), 0).unwrap().is_empty());
}

#[test]
fn a_fork_shares_the_latch_but_not_its_parents_guard() {
    let site = Site::new();
    site.spawn(0, |site, _| {
        let latch = open(site);
        let mut pair = Some(latch.write().unwrap());
        let child = fork(|| {
            drop(pair.take());
            assert!(latch.try_read().unwrap().is_none());
            site.raise(READY);
            let mut pair = latch.write().unwrap();
            assert!(*pair == [1, 1] && !WriteGuard::is_poisoned(&pair));
            *pair = [2, 2];
        });
        site.reach(READY, 1);
        *pair.take().unwrap() = [1, 1];
        child.finish();
        assert_eq!(*latch.read().unwrap(), [2, 2]);

        std::fs::remove_file(site.path("latch")).unwrap();
        fork(|| drop(fails_with(latch.write(), "was removed or replaced"))).finish();
        drop(open(site));
        fork(|| drop(fails_with(latch.write(), "was removed or replaced"))).finish();
    })
    .finish();
}
