//! A crowd that arrives at a closed database, and leaves it, all at once.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::Ordering::SeqCst;

use latchwork::testing::{Fate, TestOptions, arm};
use latchwork::{Durability, Options, Table};

use crate::crew::{Commits, Crew, Sizes, final_audit, site_with};
use crate::steps::{self, assert_sound, open, open_with, reach, text, wait_for, wait_until_stopped};
use crate::support::{Child, Site, lacks, seeds, sized, wait_until};

#[test]
fn survivors_lose_nothing_to_kills_while_the_region_grows() {
    const WRITERS: usize = 48;
    for mut random in seeds(1).map(fastrand::Rng::with_seed) {
        let site = site_with(Sizes::Default, Commits::Mixed);
        for _ in 0..sized(3, 200) {
            let mut crew = Crew::start(&site, WRITERS, 1);
            for _ in 0..10 {
                let commits = crew.commits() + random.u64(..WRITERS as u64);
                crew.wait_until("the survivors commit", |crew| crew.commits() >= commits);
                crew.replace(&random.choose_multiple(0..WRITERS, 5));
            }
            crew.finish();
        }
        final_audit(&site);
    }
}

#[test]
fn a_region_is_small_until_a_crowd_arrives_and_then_has_room_for_the_data() {
    const VALUES: u64 = 5000;
    let site = Site::new();
    let (db, table) = open_with(&site, Options::new().durability(Durability::Relaxed));
    (0..VALUES).for_each(|key| table.put(key.to_string(), [0; 4000]).unwrap());
    drop((db, table));
    let memory = || crate::files::region(&site).unwrap().metadata().unwrap().blocks() * 512;
    let mut crowd = Vec::from_iter((0..8).map(|_| open(&site)));
    let space = rustix::fs::statvfs("/dev/shm").unwrap();
    if !lacks("2 GiB free in /dev/shm", space.f_bavail * space.f_frsize > 2 << 30) {
        assert!(memory() <= 1_000_000, "{} bytes", memory());
        crowd.extend((0..32).map(|_| open(&site)));
        assert!(memory() > VALUES * 4000 + (8 << 20), "{} bytes", memory());
    }
}

#[test]
fn a_reader_takes_over_from_the_first_writer_whether_that_dies_or_stops() {
    const CASES: [(&str, Fate); 3] =
        [("log.beginning_epoch", Fate::Kill), ("pool.growing", Fate::Kill), ("pool.growing", Fate::Stop)];
    let fill = |table: &Table| (0..200).for_each(|key: u8| table.put([key], [key; 4000]).unwrap());
    for (case, (_, fate)) in (0..).zip(CASES) {
        let site = Site::new();
        open(&site).1.put("old", "").unwrap();
        let (db, table) = open(&site);
        let mut first = site.spawn(case, |site, case| {
            let (point, fate) = CASES[case as usize];
            // With a thread, the process could stop in the middle of a commit.
            let (_db, table) = open_with(site, Options::new().without_threads());
            arm(point, 0, fate);
            table.put("theirs", "").unwrap();
            (0..200).for_each(|key: u8| table.put([0, key], [key; 4000]).unwrap());
        });
        match fate {
            Fate::Stop => wait_until_stopped(&mut first),
            _ => wait_until("it dies", || first.ended().is_some_and(|status| status.signal().is_some())),
        }
        fill(&table);
        first.kill();
        assert!(db.stats().unwrap().cache_used > 800_000 && text(&table, "old").is_some());
        assert_sound(&db);
    }
}

#[test]
fn one_of_a_crowd_that_closes_at_once_puts_the_files_in_order() {
    const CROWD: u64 = 12;
    for _ in 0..sized(10, 500) {
        let site = Site::new();
        let close_together = |site: &Site, number: u64| {
            let (db, table) = open(site);
            table.put(number.to_string(), "").unwrap();
            drop(table);
            site.counter(0).fetch_add(1, SeqCst);
            while site.counter(0).load(SeqCst) < CROWD {
                std::thread::yield_now();
            }
            db.close().unwrap();
        };
        Vec::from_iter((0..CROWD).map(|number| site.spawn(number, close_together)))
            .into_iter()
            .for_each(Child::finish);
        assert_eq!(open(&site).0.stats().unwrap().log_since_checkpoint, 0);
    }
}

#[test]
fn a_leaver_holds_up_no_other_that_is_not_the_last() {
    let site = Site::new();
    let (db, table) = open(&site);
    let mut stopped = site.spawn(0, |site, _| {
        arm("close.leaving", 0, Fate::Stop);
        open(site).1.put("stopped", "").unwrap();
    });
    wait_until_stopped(&mut stopped);
    site.spawn(0, |site, _| open(site).1.put("other", "").unwrap()).finish();
    stopped.signal(libc::SIGCONT);
    stopped.finish();
    assert!(text(&table, "stopped").is_some() && text(&table, "other").is_some());
    assert_sound(&db);
}

#[test]
fn a_leaver_does_not_rely_on_the_dead() {
    let site = Site::new();
    let (db, table) = open(&site);
    table.put("key", "").unwrap();
    let victim = site.spawn(0, |site, _| {
        let _open = open(site);
        reach(site, 1);
        steps::idle_until_killed();
    });
    wait_for(&site, 1);
    victim.kill();
    drop((db, table));
    assert_eq!(open(&site).0.stats().unwrap().log_since_checkpoint, 0);
}
