//! The log, while nobody dies.

use std::time::Duration;

use latchwork::Error;
use latchwork::log::{Log, Lsn, MAX_RECORD_SIZE, Options, SyncMethod};

use crate::records::*;
use crate::steps::*;
use crate::support::{HANG, Site, sized};

#[test]
fn records_of_every_size_come_back_at_their_positions() {
    let site = Site::new();
    let near = |len: usize| len - 17..len + 10;
    let lens = (0..40).chain(near(512)).chain(near(UNCHAINED)).chain(near(2 * UNCHAINED));
    let log = open(&site);
    let mut appended = Vec::new();
    for len in lens.chain([SMALLEST, 1 << 20, 0]) {
        let bytes = noise(len as u64, len);
        appended.push((log.append(&bytes).unwrap(), bytes));
    }
    assert!(everything(&log) == appended);
    log.close().unwrap();
    let log = open(&site);
    assert!(everything(&log) == appended);
    for record in &appended {
        assert!(log.read_from(record.0).unwrap().next().unwrap().unwrap() == *record);
    }
}

#[test]
fn the_longest_record_is_kept_and_a_longer_one_refused() {
    let site = Site::new();
    let log = Log::open(site.path("log")).unwrap();
    fails_with(log.append(&vec![0; MAX_RECORD_SIZE + 1]), "the limit is 1,073,741,824");
    assert_eq!(log.end().unwrap(), log.start().unwrap());
    let bytes = noise(1, sized(20 << 20, MAX_RECORD_SIZE));
    let at = log.append(&bytes).unwrap();
    log.close().unwrap();
    assert!(everything(&Log::open(site.path("log")).unwrap()) == [(at, bytes)]);
}

#[test]
fn processes_append_at_once_with_each_sync_method() {
    const METHODS: [SyncMethod; 3] = [SyncMethod::Direct, SyncMethod::Fdatasync, SyncMethod::Fsync];
    for method in 0..3 {
        let (site, writers) = (Site::new(), sized(5, 100));
        site.set(TALLY, method);
        let children = site.spawn_many(writers, |site, writer| {
            let log = small().sync_method(METHODS[site.get(TALLY) as usize]).open(site.path("log")).unwrap();
            site.pause();
            for number in 0..200 {
                let at = log.append(&record(writer, number)).unwrap();
                if number % 20 == writer % 20 {
                    log.sync_to(at).unwrap();
                    assert!(log.durable_end().unwrap() > at);
                    assert!(
                        log.read_from(at).unwrap().next().unwrap().unwrap() == (at, record(writer, number))
                    );
                }
            }
        });
        site.reach(READY, writers);
        site.raise(GO);
        finish(children);
        let counts = Counts::read(&open(&site));
        assert!((0..writers).all(|writer| counts.of(writer) == 200));
    }
}

#[test]
fn readers_see_only_what_is_synced() {
    let site = Site::new();
    let log = open(&site);
    let mut reader = log.read_from(log.start().unwrap()).unwrap();
    let at = log.append(b"a").unwrap();
    assert!(log.durable_end().unwrap() <= at && at < log.end().unwrap());
    assert!(reader.next().is_none() && !reader.wait_for(Duration::ZERO).unwrap());
    assert!(!reader.wait_for(MOMENT).unwrap());
    log.sync_to(at).unwrap();
    assert!(reader.wait_for(Duration::ZERO).unwrap());
    assert_eq!(reader.next().unwrap().unwrap(), (at, b"a".to_vec()));
    assert_eq!(reader.next_position(), log.end().unwrap());
    // A position past the end syncs what there is.
    log.append(b"b").unwrap();
    log.sync_to(Lsn::new(u64::MAX)).unwrap();
    assert_eq!(reader.next().unwrap().unwrap().1, b"b");
}

#[test]
fn a_follower_gets_every_record_while_it_drops_them() {
    let site = Site::new();
    let log = open(&site);
    let follower = site.spawn(0, |site, _| {
        let (log, mut counts) = (open(site), Counts::default());
        let mut reader = log.read_from(log.start().unwrap()).unwrap();
        while (0..3).any(|writer| counts.of(writer) < 400) {
            reader.wait().unwrap();
            reader.by_ref().take(50).for_each(|record| counts.add(&record.unwrap().1));
            log.drop_before(reader.next_position()).unwrap();
        }
    });
    finish(site.spawn_many(3, |site, writer| {
        let log = open(site);
        (0..400).for_each(|number| _ = log.append(&record(writer, number)).unwrap());
    }));
    follower.finish();
    assert!(everything(&log).is_empty());
}

#[test]
fn waiters_share_their_leaders_sync() {
    let site = Site::new();
    let log = open(&site);
    let followers = site.spawn_many(4, |site, _| {
        let log = open(site);
        let at = log.append(b"follower").unwrap();
        site.pause();
        die_at("log.leading");
        log.sync_to(at).unwrap();
    });
    site.reach(READY, 4);
    let leader = site.spawn(0, |site, _| {
        stop_at("log.leading");
        open(site).sync().unwrap();
    });
    let leader = leader.stopped();
    site.raise(GO);
    let followers = followers.into_iter().map(|follower| follower.blocked()).collect();
    assert_eq!(log.durable_end().unwrap(), log.start().unwrap());
    leader.signal(libc::SIGCONT);
    finish(followers);
    leader.finish();
    assert_eq!(everything(&log).len(), 4);
}

#[test]
fn a_stopped_appender_delays_syncs_but_no_append() {
    let site = Site::new();
    let log = small().timeout(4 * MOMENT).open(site.path("log")).unwrap();
    let stopped = site.spawn(0, |site, _| {
        stop_at("log.copying");
        open(site).append(b"slow").unwrap();
    });
    let stopped = stopped.stopped();
    // Enough threads at once that one of them begins at the stopped one's lane.
    let all_in = std::sync::Barrier::new(17);
    std::thread::scope(|scope| {
        for _ in 0..17 {
            scope.spawn(|| {
                let appended = log.append(b"");
                all_in.wait();
                appended.unwrap();
            });
        }
    });
    let at = log.append(b"quick").unwrap();
    let error = fails_with(log.sync_to(at), &format!("held by process {}", stopped.id()));
    assert!(matches!(error, Error::OutcomeUnknown { .. }));
    stopped.signal(libc::SIGCONT);
    stopped.finish();
    assert_eq!(words(&log), format!("slow{}quick", " ".repeat(18)));
}

#[test]
fn dropped_records_stay_dropped_and_their_files_are_reused() {
    let site = Site::new();
    let files = || std::fs::read_dir(site.path("log")).unwrap().count();
    let log = open(&site);
    let first = log.append(b"first").unwrap();
    let mut behind = log.read_from(first).unwrap();
    let mut kept = first;
    for round in 0..20 {
        (0..8).for_each(|_| kept = log.append(&noise(round, 9000)).unwrap());
        log.drop_before(kept).unwrap();
        assert!(files() < 10, "{} files", files());
    }
    log.drop_before(first).unwrap();
    fails_with(behind.next().unwrap(), "has been dropped");
    assert!(behind.next().is_none());
    drop((behind, log));
    let log = open(&site);
    assert_eq!(log.start().unwrap(), kept);
    assert!(everything(&log) == [(kept, noise(19, 9000))]);
    fails_with(log.read_from(first), "has been dropped");
    log.drop_before(log.end().unwrap()).unwrap();
    assert!(everything(&log).is_empty());
}

#[test]
fn dropping_keeps_the_early_fragments_of_a_later_record() {
    let site = Site::new();
    let log = open(&site);
    let long = site.spawn(0, |site, _| {
        latchwork::testing::arm("log.in_chain", 12, latchwork::testing::Fate::Stop);
        open(site).append(&noise(1, 400_000)).unwrap();
    });
    let long = long.stopped();
    let between = log.append(b"between").unwrap();
    long.signal(libc::SIGCONT);
    long.finish();
    log.close().unwrap();
    let log = open(&site);
    log.drop_before(between).unwrap();
    let records = everything(&log);
    assert!(records.iter().map(|record| &record.1).eq([&b"between".to_vec(), &noise(1, 400_000)]));
    log.drop_before(records[1].0).unwrap();
    assert!(everything(&log) == records[1..]);
}

#[test]
fn positions_that_the_log_never_gave_are_refused() {
    let site = Site::new();
    let log = open(&site);
    let at = log.append(&noise(0, 100)).unwrap().get();
    for position in [at + 1, 1 << 40, u64::MAX].map(Lsn::new) {
        fails_with(log.read_from(position), "no intact record begins");
        fails_with(log.drop_before(position), "no intact record begins");
    }
    fails_with(log.drop_before(Lsn::new(at + 24)), "no intact record begins");
    assert!(log.read_from(Lsn::new(at + 24)).unwrap().next().unwrap().is_err());
    assert_eq!(everything(&log).len(), 1);
}

#[test]
fn bad_sizes_are_refused_before_anything_is_made() {
    let site = Site::new();
    for size in [0, 4096, SMALLEST + 4096, 2 << 30, usize::MAX] {
        fails_with(Options::new().ring_size(size).open(site.path("log")), "the ring size is");
        fails_with(Options::new().segment_size(size as u64).open(site.path("log")), "a power of two");
    }
    assert!(!site.path("log").exists());
}

#[test]
fn the_ring_follows_the_first_opener_and_the_segments_the_maker() {
    let site = Site::new();
    let mut count = 0;
    for ring in [SMALLEST, 1 << 20, sized(4 << 20, 1 << 30), SMALLEST] {
        let first = small().ring_size(ring).open(site.path("log")).unwrap();
        let second = Options::new().timeout(HANG).open(site.path("log")).unwrap();
        let before = second.durable_end().unwrap();
        for _ in 0..20 {
            second.append(&noise(count, 10_000)).unwrap();
            count += 1;
        }
        // Only a full ring is synced unasked.
        assert_eq!(first.durable_end().unwrap() > before, ring == SMALLEST);
    }
    let log = Log::open(site.path("log")).unwrap();
    log.append(&noise(count, 10_000)).unwrap();
    assert!(
        everything(&log).into_iter().map(|record| record.1).eq((0..=count).map(|seed| noise(seed, 10_000)))
    );
    for file in std::fs::read_dir(site.path("log")).unwrap() {
        assert!(file.unwrap().metadata().unwrap().len() <= SMALLEST as u64 + 4096);
    }
}

#[test]
fn a_fork_appends_and_reads_on_through_inherited_handles() {
    let site = Site::new();
    site.spawn(0, |site, _| {
        let log = open(site);
        log.append(b"a").unwrap();
        log.sync_to(log.append(b"b").unwrap()).unwrap();
        let mut reader = log.read_from(log.start().unwrap()).unwrap();
        reader.next().unwrap().unwrap();
        let mut handles = Some((log, reader));
        fork(|| {
            let (log, reader) = handles.take().unwrap();
            log.sync_to(log.append(b"c").unwrap()).unwrap();
            assert_eq!(reader.map(|record| record.unwrap().1).collect::<Vec<_>>(), [b"b", b"c"]);
            log.close().unwrap();
        })
        .finish();
        let (log, _) = handles.unwrap();
        log.append(b"d").unwrap();
        assert_eq!(words(&log), "a b c d");
    })
    .finish();
}
