//! The log, when appenders, leaders and openers are killed.

use latchwork::log::{Log, Lsn};
use latchwork::testing::{Fate, arm};

use crate::records::*;
use crate::steps::*;
use crate::support::{Site, seeds, sized};

const APPENDING: [&str; 3] = ["log.reserved", "log.copying", "log.copied"];
const LEADING: [&str; 4] = ["log.leading", "log.written", "log.synced", "log.waking"];

fn die_appending(site: &Site, point: u64) {
    let log = open(site);
    die_at(APPENDING[point as usize]);
    log.append(b"dead").unwrap();
}

fn stop_appending(site: &Site, len: u64) {
    let log = open(site);
    stop_at("log.reserved");
    log.append(&vec![b'x'; len as usize]).unwrap();
}

#[test]
fn a_killed_appenders_record_is_whole_or_absent() {
    for (point, expected) in [(0, "before after"), (1, "before after"), (2, "before dead after")] {
        let site = Site::new();
        let log = open(&site);
        log.append(b"before").unwrap();
        site.spawn(point, die_appending).expect_killed();
        log.append(b"after").unwrap();
        assert_eq!(words(&log), expected);
        log.close().unwrap();
        assert_eq!(words(&open(&site)), expected);
    }
}

#[test]
fn appends_go_on_when_every_lane_has_lost_its_appender() {
    let site = Site::new();
    let log = open(&site);
    let stopped: Vec<_> = (0..16).map(|len| site.spawn(len, stop_appending).stopped()).collect();
    stopped.into_iter().for_each(|child| child.kill());
    log.append(b"after").unwrap();
    assert_eq!(words(&log), "after");
}

#[test]
fn a_position_between_two_holes_stays_a_position() {
    let site = Site::new();
    let log = open(&site);
    let first = site.spawn(40, stop_appending).stopped();
    let between = log.end().unwrap();
    let leader = site.spawn(0, |site, _| {
        let log = open(site);
        stop_at("log.leading");
        log.sync().unwrap();
        die()
    });
    let (leader, second) = (leader.stopped(), site.spawn(48, stop_appending).stopped());
    first.kill();
    second.kill();
    leader.signal(libc::SIGCONT);
    leader.expect_killed();
    assert!(log.read_from(log.start().unwrap()).unwrap().next().is_none());
    log.sync_to(log.append(b"after").unwrap()).unwrap();
    assert_eq!(words(&log), "after");
    assert_eq!(log.read_from(between).unwrap().next().unwrap().unwrap().1, b"after");
}

#[test]
fn padding_that_is_killed_is_begun_again() {
    for passes in 0..2 {
        let site = Site::new();
        let log = open(&site);
        let first = site.spawn(8, stop_appending).stopped();
        log.append(b"between").unwrap();
        site.spawn(8, stop_appending).stopped().kill();
        first.kill();
        site.spawn(passes, |site, passes| {
            arm("reset.padding", passes, Fate::Kill);
            open(site).sync().unwrap();
        })
        .expect_killed();
        log.append(b"after").unwrap();
        assert_eq!(words(&log), "between after");
    }
}

#[test]
fn a_panic_in_an_appender_or_a_leader_costs_no_more_than_a_kill() {
    let site = Site::new();
    site.spawn(0, |site, _| {
        let log = open(site);
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(|_| ()));
        for point in APPENDING.into_iter().chain(LEADING) {
            arm(point, 0, Fate::Panic);
            panics(|| log.sync_to(log.append(&point.as_bytes()[4..]).unwrap()).unwrap());
        }
        std::panic::set_hook(report);
        assert_eq!(words(&log), "copied leading written synced waking");
    })
    .finish();
}

#[test]
fn followers_finish_the_group_of_a_killed_leader() {
    for point in 0..LEADING.len() as u64 {
        let site = Site::new();
        let log = open(&site);
        let followers = site.spawn_many(2, |site, _| {
            let log = open(site);
            let at = log.append(b"follower").unwrap();
            site.pause();
            log.sync_to(at).unwrap();
            assert!(log.durable_end().unwrap() > at);
        });
        site.reach(READY, 2);
        let leader = site.spawn(point, |site, point| {
            let log = open(site);
            stop_at(LEADING[point as usize]);
            log.sync_to(log.append(b"leader").unwrap()).unwrap();
        });
        let leader = leader.stopped();
        site.raise(GO);
        std::thread::sleep(MOMENT);
        leader.kill();
        finish(followers);
        assert_eq!(words(&log), "follower follower leader");
    }
}

#[test]
fn an_unfinished_chain_is_never_seen() {
    for survivor in [true, false] {
        let site = Site::new();
        let _survivor = survivor.then(|| open(&site));
        site.spawn(0, |site, _| {
            arm("log.in_chain", 6, Fate::Kill);
            open(site).append(&noise(0, 200_000)).unwrap();
        })
        .expect_killed();
        let log = open(&site);
        let at = log.append(&noise(1, 200_000)).unwrap();
        assert!(everything(&log) == [(at, noise(1, 200_000))]);
    }
}

#[test]
fn a_kill_while_files_are_made_or_dropped_loses_nothing() {
    const POINTS: [&str; 2] = ["log.preparing", "log.dropping"];
    for (point, survivor) in [(0, true), (0, false), (1, true), (1, false)] {
        let site = Site::new();
        let _survivor = survivor.then(|| open(&site));
        site.spawn(point, |site, point| {
            let log = open(site);
            arm(POINTS[point as usize], 2, Fate::Kill);
            for number in 0.. {
                let at = log.append(&noise(number, 15_000)).unwrap();
                site.set(TALLY, number);
                if number % 5 == 0 {
                    log.drop_before(at).unwrap();
                }
            }
        })
        .expect_killed();
        let (log, last) = (open(&site), site.get(TALLY));
        (last + 1..last + 10).for_each(|number| _ = log.append(&noise(number, 15_000)).unwrap());
        let records: Vec<_> = everything(&log).into_iter().map(|record| record.1).collect();
        assert!(records.len() >= 10);
        assert!(
            records
                .into_iter()
                .rev()
                .zip((0..last + 10).rev())
                .all(|(bytes, number)| bytes == noise(number, 15_000))
        );
    }
}

#[test]
fn unsynced_records_survive_the_death_of_everyone_and_of_their_rescuers() {
    const POINTS: [&str; 5] =
        ["open.region_mapped", "recovery.log_rewritten", "open.recovered", "close.last", "close.finished"];
    for point in 0..POINTS.len() as u64 {
        let site = Site::new();
        let writer = site.start(0, |site, _| {
            let log = open(site);
            log.append(b"before").unwrap();
            site.pause();
            log.append(b"after").unwrap();
            die()
        });
        let hole = site.spawn(8, stop_appending).stopped();
        site.raise(GO);
        writer.expect_killed();
        hole.kill();
        site.spawn(point, |site, point| {
            die_at(POINTS[point as usize]);
            open(site);
        })
        .expect_killed();
        assert_eq!(words(&open(&site)), "before after");
    }
}

/// Appends from two threads, as writers `2 * number` and the next, and counts what was acknowledged.
fn append_until_done(site: &Site, number: u64) {
    let log = open(site);
    let work = |writer: u64| {
        for number in (0..).take_while(|_| site.get(DONE) == 0) {
            let at = log.append(&record(writer, number)).unwrap();
            site.raise(EACH + writer);
            site.raise(WORK);
            if number % 32 == 7 {
                log.sync_to(at).unwrap();
            }
        }
    };
    site.raise(READY);
    std::thread::scope(|scope| {
        scope.spawn(|| work(2 * number));
        work(2 * number + 1);
    });
}

fn check_acknowledged(site: &Site, counts: &Counts, processes: u64) {
    for writer in 0..2 * processes {
        let (acknowledged, found) = (site.get(EACH + writer), counts.of(writer));
        assert!(found == acknowledged || found == acknowledged + 1, "{found} of {acknowledged} records");
    }
}

#[test]
fn a_follower_misses_nothing_under_random_kills() {
    for seed in seeds(sized(1, 10)) {
        let site = Site::new();
        let (log, mut counts) = (open(&site), Counts::default());
        let mut reader = log.read_from(Lsn::new(0)).unwrap();
        let mut catch_up = |log: &Log| {
            reader.by_ref().take(5000).for_each(|record| counts.add(&record.unwrap().1));
            log.drop_before(reader.next_position()).unwrap();
            reader.next_position() == log.end().unwrap()
        };
        let started = std::thread::scope(|scope| {
            let storm = scope.spawn(|| site.storm(seed, 3, sized(40, 200), append_until_done));
            while !storm.is_finished() {
                catch_up(&log);
                std::thread::sleep(MOMENT);
            }
            storm.join().unwrap()
        });
        log.sync().unwrap();
        while !catch_up(&log) {}
        check_acknowledged(&site, &counts, started);
    }
}

#[test]
fn acknowledged_records_survive_random_kills_of_everyone() {
    for seed in seeds(sized(1, 10)) {
        let (site, mut random, rounds) = (Site::new(), fastrand::Rng::with_seed(seed), sized(10, 40));
        for round in 0..rounds {
            let children = [0, 1].map(|number| site.spawn(2 * round + number, append_until_done));
            // Now and then they die while opening.
            if random.u8(..4) > 0 {
                site.reach(WORK, site.get(WORK) + random.u64(1..300));
            }
            std::thread::sleep(std::time::Duration::from_micros(random.u64(..5000)));
            children.iter().for_each(|child| child.signal(libc::SIGKILL));
            children.into_iter().for_each(|child| child.kill());
        }
        check_acknowledged(&site, &Counts::read(&open(&site)), 2 * rounds);
    }
}
