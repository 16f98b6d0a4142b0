//! Models of the latch, through its public calls.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::checker::Checker::{self, Loom, Shuttle};
use super::execution::{as_each_thread, let_sleeps_expire, stall_in, together};
use super::fixture::{Event, Witness, World};
use super::tests;
use crate::Error;
use crate::latch::{Mode, RawLatch, Shared, WriteGuard};
use crate::os::sync::AtomicU64;
use crate::shm::{Rank, WaitGroup, WaitLimits};

tests! {
    loom_two_writers_take_turns: take_turns(Loom(3), &[&[write, write], &[write]]);
    loom_reader_and_writer_take_turns: take_turns(Loom(3), &[&[read, write], &[read]]);
    loom_three_clients_take_turns: take_turns(Loom(1), &[&[write], &[read], &[write]]);
    shuttle_four_clients_take_turns:
        take_turns(Shuttle(2000), &[&[write, read], &[read, write], &[read, read], &[write, try_write]]);

    loom_waiter_that_times_out_leaves_no_trace: timeout_leaves_no_trace(Loom(2));
    loom_waiter_times_out_while_being_woken: behind_a_writer(Loom(2), timed_write);
    loom_waiter_leaves_at_a_tick_while_being_woken: behind_a_writer(Loom(2), ticking_write);
    loom_writer_that_times_out_lets_readers_in: timeout_lets_readers_in(Loom(2));
    shuttle_waiters_time_out_and_tick: take_turns(
        Shuttle(2000),
        &[&[write, read], &[timed_write, write], &[timed_read, ticking_write], &[read, timed_write]],
    );

    loom_write_or_wait_returns_after_the_release: write_or_wait(Loom(3), 1);
    shuttle_write_or_wait_returns_after_the_release: write_or_wait(Shuttle(1000), 3);
    loom_progress_wakes_its_watcher: progress_is_heard(Loom(3), 1);
    shuttle_progress_wakes_its_watchers: progress_is_heard(Shuttle(1000), 3);
    loom_progress_is_not_stale_after_reuse: progress_after_reuse(Loom(2));
    shuttle_progress_is_not_stale_after_reuse: progress_after_reuse(Shuttle(500));
    shuttle_release_is_not_stale_after_reuse: release_after_reuse(Shuttle(2000));

    loom_dead_reader_is_counted_out: dead_reader(Loom(2));
}

struct Fixture {
    latch: Shared<u64>,
    data: Witness,
    /// For a model's own messages between its threads.
    note: AtomicU64,
    events: [Event; 2],
}

type Action = fn(&Fixture);
type Thread<'a> = &'a (dyn Fn() + Sync);

const TIMEOUT: Duration = Duration::from_millis(1);

fn set_up() -> Fixture {
    let latch = Shared::open(tempfile::tempdir().unwrap().path().join("latch")).unwrap();
    let held = latch.write().unwrap();
    // This gives each thread its slot. It also takes the liveness check's lease, so that no execution
    // spends its steps on looking for deaths.
    as_each_thread(|| assert!(!matches!(latch.try_write(), Ok(Some(_)))));
    drop(held);
    let (data, note, events) = Default::default();
    Fixture { latch, data, note, events }
}

fn read(fixture: &Fixture) {
    let _held = fixture.latch.read().unwrap();
    fixture.data.read();
}

fn write(fixture: &Fixture) {
    let _held = fixture.latch.write().unwrap();
    fixture.data.write();
}

fn try_write(fixture: &Fixture) {
    if let Some(_held) = fixture.latch.try_write().unwrap() {
        fixture.data.write();
    }
}

fn timed<G>(acquire: impl FnOnce() -> crate::Result<G>, access: impl FnOnce()) {
    let_sleeps_expire(usize::MAX);
    let held = acquire();
    let_sleeps_expire(0);
    match held {
        Ok(_held) => access(),
        Err(error) => assert!(matches!(error, Error::Timeout { .. }), "{error}"),
    }
}

fn timed_read(fixture: &Fixture) {
    timed(|| fixture.latch.read_for(TIMEOUT), || fixture.data.read());
}

fn timed_write(fixture: &Fixture) {
    timed(|| fixture.latch.write_for(TIMEOUT), || fixture.data.write());
}

fn ticking_write(fixture: &Fixture) {
    let_sleeps_expire(1);
    write(fixture);
    let_sleeps_expire(0);
}

fn assert_free(fixture: &Fixture) {
    assert!(fixture.latch.try_write().unwrap().is_some(), "nobody holds the latch, yet it is refused");
}

/// Holders exclude each other, each sees what the last one did, and every waiter gets its turn.
fn take_turns(checker: Checker, scripts: &'static [&[Action]]) {
    checker.check(set_up, move |fixture| {
        together(scripts.iter().map(|script| || script.iter().for_each(|action| action(fixture))), || ());
        assert_free(fixture);
    });
}

/// The same, once two waiters have queued behind a writer. The first of them may leave the queue.
fn behind_a_writer(checker: Checker, leaver: Action) {
    checker.check(set_up, move |fixture| {
        let held = fixture.latch.write().unwrap();
        let [first_queued, second_queued] = <[Arc<Event>; 2]>::default();
        let queue = |action: Action, queued: &Arc<Event>| {
            let queued = queued.clone();
            stall_in("shm/wait.rs", move || queued.set());
            action(fixture);
        };
        let first = || queue(leaver, &first_queued);
        let second = || {
            first_queued.wait();
            queue(write, &second_queued);
        };
        together([&first as Thread, &second], || {
            second_queued.wait();
            drop(held);
        });
        assert_free(fixture);
    });
}

/// No wake-up is spent on a waiter that has gone, so the next waiter gets its own.
fn timeout_leaves_no_trace(checker: Checker) {
    checker.check(set_up, |fixture| {
        let held = fixture.latch.write().unwrap();
        together([|| timed_write(fixture)], || ());
        drop(held);
        let held = fixture.latch.write().unwrap();
        together([|| write(fixture)], || drop(held));
        assert_free(fixture);
    });
}

/// A writer that waits keeps new readers out. Once it gives up, they join the reader that stays.
fn timeout_lets_readers_in(checker: Checker) {
    checker.check(set_up, |fixture| {
        let held = fixture.latch.read().unwrap();
        together([timed_write, read].map(|action| move || action(fixture)), || ());
        drop(held);
        assert_free(fixture);
    });
}

/// Whoever is told that the holder has gone sees all that it did.
fn write_or_wait(checker: Checker, waiters: usize) {
    checker.check(set_up, move |fixture| {
        let held = fixture.latch.write().unwrap();
        let waiter = || {
            let _held = fixture.latch.write_or_wait().unwrap();
            assert_eq!(fixture.note.load(Relaxed), 1, "the wait ended before the holder's work");
        };
        together(vec![waiter; waiters], || {
            WriteGuard::publish(&held, 1);
            fixture.note.store(1, Relaxed);
            drop(held);
        });
        assert_free(fixture);
    });
}

/// The holder stays until every watcher has its last value, so no release can wake them instead.
fn progress_is_heard(checker: Checker, watchers: usize) {
    const LAST: u64 = 2;
    checker.check(set_up, move |fixture| {
        let held = fixture.latch.write().unwrap();
        let watcher = || {
            let mut seen = 0;
            while seen < LAST {
                let progress = fixture.latch.wait_for_progress(seen).unwrap().expect("the holder is there");
                assert!(progress > seen, "progress went from {seen} to {progress}");
                assert!(fixture.note.load(Relaxed) >= progress, "progress came before the work");
                seen = progress;
            }
        };
        together(vec![watcher; watchers], || {
            for progress in 1..=LAST {
                fixture.note.store(progress, Relaxed);
                WriteGuard::publish(&held, progress);
            }
        });
    });
}

/// One who knows that the second holder has the latch is never given the first holder's value.
fn progress_after_reuse(checker: Checker) {
    checker.check(set_up, |fixture| {
        let (latch, [second_holds, heard]) = (&fixture.latch, &fixture.events);
        let first = latch.write().unwrap();
        WriteGuard::publish(&first, 7);
        let second_holder = || {
            let second = latch.write().unwrap();
            second_holds.set();
            WriteGuard::publish(&second, 3);
            heard.wait();
        };
        let watcher = || {
            second_holds.wait();
            assert_eq!(latch.wait_for_progress(0).unwrap(), Some(3));
            heard.set();
        };
        together([&second_holder as Thread, &watcher], || drop(first));
        assert_free(fixture);
    });
}

/// Nor is it told of the first holder's release, however late that holder wakes its own watchers.
fn release_after_reuse(checker: Checker) {
    checker.check(set_up, |fixture| {
        let (latch, [second_holds, first_gone]) = (&fixture.latch, &fixture.events);
        let first = latch.write().unwrap();
        let second_holder = || {
            let _second = latch.write().unwrap();
            second_holds.set();
            first_gone.wait();
            fixture.note.store(1, Relaxed);
        };
        let early_watcher = || assert_eq!(latch.wait_for_progress(0).unwrap(), None);
        let late_watcher = || {
            second_holds.wait();
            assert_eq!(latch.wait_for_progress(0).unwrap(), None);
            assert_eq!(fixture.note.load(Relaxed), 1, "the second holder is still there");
        };
        together([&second_holder as Thread, &early_watcher, &late_watcher], || {
            drop(first);
            first_gone.set();
        });
        assert_free(fixture);
    });
}

/// The readers are counted anew after one has died, while another comes and goes.
fn dead_reader(checker: Checker) {
    const GROUP: WaitGroup = WaitGroup { index: 0, name: "model", rank: Rank::NONE };
    let set_up = || {
        let (world, place) = World::new(|layout| layout.one::<RawLatch>());
        let latch = place.within(world.region.mapping());
        (world, latch)
    };
    checker.check(set_up, |(world, latch)| {
        let dead = world.client();
        std::mem::forget(latch.acquire(dead, Mode::Shared, GROUP).unwrap());
        let reader = || drop(latch.acquire(world.client(), Mode::Shared, GROUP).unwrap());
        let reset = crate::latch::settings(WaitLimits::default(), false).reset_latches;
        together([reader], || assert!(reset(&world.region, &[dead.id])));
        assert!(latch.is_available(), "the count of readers is wrong");
    });
}
