//! SIGKILL at random moments. A seed fixes who is killed when, but not what the scheduler does.

use std::time::Duration;

use latchwork::testing;

use crate::crew::{self, Commits, Crew, Sizes, Writer, audit, final_audit, site_with};
use crate::history::PERIOD;
use crate::support::{Site, seeds, sized};

fn kill_among_64_writers(sizes: Sizes, kills: usize) {
    const WRITERS: usize = 64;
    const READERS: usize = 4;
    for mut random in seeds(1).map(fastrand::Rng::with_seed) {
        let site = site_with(sizes, Commits::Mixed);
        let mut crew = Crew::start(&site, WRITERS, READERS);
        crew.wait_for_everyone();
        // Two writers and two readers live through it all.
        let mortal = 2..WRITERS + 2;
        let (mut rounds_at_birth, mut killed) = ([0; WRITERS + READERS], 0);
        while killed < kills {
            let commits = crew.commits() + random.u64(1..PERIOD);
            crew.wait_until("the survivors commit", |crew| crew.commits() >= commits);
            // Most victims are at work. The others may still be opening.
            let spares_newcomers = random.u8(..8) > 0;
            let is_fit = |&member: &usize| !spares_newcomers || crew.rounds(member) > rounds_at_birth[member];
            let count = random.usize(1..=8).min(kills - killed);
            let victims = random.choose_multiple(mortal.clone().filter(is_fit), count);
            crew.replace(&victims);
            victims.iter().for_each(|&victim| rounds_at_birth[victim] = crew.rounds(victim));
            if (killed + victims.len()) / 1000 > killed / 1000 {
                audit(&site);
                println!("{} kills so far", killed + victims.len());
            }
            killed += victims.len();
        }
        let (resets, commits) = (audit(&site), crew.commits());
        crew.finish();
        final_audit(&site);
        println!("{kills} kills, {resets} resets, {commits} commits");
        assert!(resets > 0, "no victim held or awaited a latch");
    }
}

#[test]
fn survivors_lose_nothing_to_random_kills() {
    kill_among_64_writers(Sizes::Default, sized(200, 10_000));
}

#[test]
fn survivors_lose_nothing_to_random_kills_with_a_tiny_pool_and_ring() {
    kill_among_64_writers(Sizes::Tiny, sized(150, 10_000));
}

/// Has the kernel kill this process once it has run for `delay` more.
fn die_after(delay: Duration) {
    // SAFETY: the structures are plain data, and each pointer is to a live one.
    unsafe {
        let (mut event, mut timer, mut when): (libc::sigevent, libc::timer_t, libc::itimerspec) =
            std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
        (when.it_value.tv_sec, when.it_value.tv_nsec) = (delay.as_secs() as _, delay.subsec_nanos().into());
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &raw const when, std::ptr::null_mut()), 0);
    }
}

fn write_until_the_timer_kills(site: &Site, number: u64) {
    let fuse = || Duration::from_nanos(1 + fastrand::u64(..3_000_000) / fastrand::u64(1..20));
    // One in four dies while it opens, or repairs the death of the one before.
    let dies_early = fastrand::u8(..4) == 0;
    if dies_early {
        die_after(4 * fuse());
    }
    let writer = Writer::start(site, number);
    (0..fastrand::u64(..PERIOD / 2)).for_each(|_| writer.commit());
    die_after(fuse());
    loop {
        writer.commit();
        if fastrand::u8(..100) == 0 {
            testing::checkpoint(&writer.history.db).unwrap();
        }
    }
}

/// In a crowd most victims are asleep. These are running, so they die at any instruction.
#[test]
fn survivors_lose_nothing_when_running_writers_die() {
    for sizes in [Sizes::Default, Sizes::Tiny] {
        let site = site_with(sizes, Commits::Relaxed);
        let crew = Crew::start(&site, 1, 1);
        std::thread::scope(|scope| {
            for number in [15, 16] {
                let site = &site;
                scope.spawn(move || {
                    for _ in 0..sized(60, 2500) {
                        site.spawn(number, write_until_the_timer_kills).expect_killed();
                    }
                });
            }
        });
        let resets = audit(&site);
        crew.finish();
        final_audit(&site);
        println!("{sizes:?}: {resets} resets");
        assert!(resets > 0, "no victim held or awaited a latch");
    }
}

fn kill_all_writers_at_once(sizes: Sizes, commits: Commits) {
    for mut random in seeds(1).map(fastrand::Rng::with_seed) {
        let site = site_with(sizes, commits);
        for _ in 0..sized(12, 200) {
            let mut crew = Crew::start(&site, 6, 0);
            // Now and then the kill comes while they are still opening, and recovering.
            let wanted = crew.commits() + random.u64(..8 * PERIOD).saturating_sub(PERIOD);
            crew.wait_until("the writers commit", |crew| crew.commits() >= wanted);
            std::thread::sleep(Duration::from_micros(random.u64(..5000)));
            crew.kill_all();
            // `Durable` commits need nothing from the region, which a reboot would take.
            if commits == Commits::Durable && random.bool() {
                crate::files::remove_region(&site);
            }
            // An auditor that does not close leaves the next writers a longer log to recover.
            site.spawn(random.u64(..2), |site, closes| {
                let history = crew::open(site, 0);
                crew::audit_through(site, &history);
                if closes == 0 {
                    std::mem::forget(history);
                }
            })
            .finish();
        }
        final_audit(&site);
    }
}

#[test]
fn durable_commits_survive_the_kill_of_all_writers() {
    kill_all_writers_at_once(Sizes::Default, Commits::Durable);
    kill_all_writers_at_once(Sizes::Tiny, Commits::Durable);
}

#[test]
fn relaxed_commits_survive_the_kill_of_all_writers() {
    kill_all_writers_at_once(Sizes::Default, Commits::Relaxed);
    kill_all_writers_at_once(Sizes::Tiny, Commits::Relaxed);
}
