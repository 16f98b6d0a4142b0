//! Models of the log: lanes against the group leader, group commit, and the ring's wrap.

use std::ops::Range;
use std::sync::Arc;

use super::checker::Checker::{self, Loom, Shuttle};
use super::execution::{THREADS, current_thread, stall_in, together};
use super::fixture::{Event, Witness, World};
use super::tests;
use crate::log::{Appended, LogDirectory, LogOffsets, Lsn, ScannedLog, SharedLog, SyncMethod};

tests! {
    loom_leader_waits_for_lanes: run(Loom(2), Ring::Empty, &[&[Append(SMALL)], &[Commit(SMALL)]]);
    loom_two_commits_share_or_take_the_lead: run(Loom(2), Ring::Empty, &[&[Commit(SMALL)], &[Commit(SMALL)]]);
    shuttle_late_flush_hands_the_lead_on: run(Shuttle(2000), Ring::RoomForOne, &[&[Flush], &[Flush, Commit(SMALL)]]);
    shuttle_followers_outlast_their_leader: late_followers(Shuttle(200));
    shuttle_followers_mistake_their_group: early_followers(Shuttle(200));
    shuttle_groups_gather_while_others_sync: run(
        Shuttle(1000),
        Ring::Empty,
        &[
            &[Commit(SMALL), Commit(SMALL)],
            &[Commit(SMALL), Commit(SMALL)],
            &[Append(SMALL), Commit(SMALL)],
            &[Commit(SMALL), Append(SMALL)],
        ],
    );

    loom_full_ring_is_reused_only_once_durable: run(Loom(2), Ring::Full, &[&[Append(LARGE)], &[Flush]]);
    loom_appenders_race_for_the_last_room: run(Loom(1), Ring::RoomForOne, &[&[Append(LARGE)], &[Append(LARGE)]]);
    loom_last_block_outlives_the_wrap: run(Loom(2), Ring::Full, &[&[Append(UP_TO_DURABLE)], &[Flush]]);
    shuttle_ring_wraps_under_load: run(
        Shuttle(500),
        Ring::RoomForOne,
        &[&[Append(LARGE), Append(LARGE)], &[Commit(LARGE), Append(SMALL)], &[Append(SMALL), Append(LARGE)], &[Flush]],
    );
}

const RING: usize = 64 << 10;
const SMALL: usize = 24;
const LARGE: usize = RING / 4;
/// In a full ring, it would end just short of the bytes that are not yet durable.
const UP_TO_DURABLE: usize = LARGE - 128;

use Action::{Append, Commit, Flush};

#[derive(Clone, Copy)]
enum Action {
    Append(usize),
    /// Appends, and waits until that is durable.
    Commit(usize),
    Flush,
}

/// What the ring holds unsynced at first, in `LARGE` records.
#[derive(Clone, Copy, PartialEq)]
enum Ring {
    Empty = 0,
    RoomForOne = 2,
    Full = 3,
}

struct Fixture {
    world: World,
    log: SharedLog,
    /// The records that the ring holds at first.
    unsynced: Range<Lsn>,
    /// The start of the record before those, which shares a block with them.
    last_synced: Lsn,
    /// They stand for the bytes of each thread's first two records.
    records: Arc<[Witness; 2 * THREADS]>,
}

fn set_up(ring: Ring) -> Fixture {
    let (mut world, place) = World::new(|layout| LogOffsets::lay_out(layout, RING).0);
    let directory = LogDirectory { files: world.files(), path: "log".into() };
    directory.create(1, 1 << 20).unwrap();
    let scanned = ScannedLog::scan(directory, SyncMethod::Direct, None).unwrap();
    let log = scanned.recover(&world.region, &place).unwrap();
    let client = world.client();
    // The files get all their room now, since `World::restore` would not take it back.
    log.make_room(client, 4 * RING).unwrap();
    let append = |len| assert!(matches!(log.try_append(client, &vec![0; len], || true), Ok(Appended::At(_))));
    // The first small record of an execution then lies across the ring's end.
    let mut last_synced = log.end();
    while log.end().get() < RING as u64 - 24 {
        last_synced = log.end();
        append((RING - 24 - 16 - log.end().get() as usize).min(LARGE));
        log.flush(client, log.end()).unwrap();
    }
    (0..ring as usize).for_each(|_| append(LARGE));
    let unsynced = log.durable()..log.end();
    world.save();
    let records = Arc::<[Witness; 2 * THREADS]>::default();
    let written = Arc::clone(&records);
    // The leader reads the records that it writes. Looking for the first few is enough.
    world.disk.observe(Box::new(move |bytes| {
        let payloads = bytes.chunks(16).take(40).filter(|chunk| chunk[0] != 0 && **chunk == [chunk[0]; 16]);
        let mut names: Vec<_> = payloads.map(|chunk| usize::from(chunk[0])).collect();
        names.dedup();
        names.into_iter().for_each(|name| written[name].read());
    }));
    Fixture { world, log, unsynced, last_synced, records }
}

impl Fixture {
    /// Appends this thread's record number `index`, which is one byte over and over.
    fn append(&self, index: usize, len: usize) -> Lsn {
        let (client, name) = (self.world.client(), 2 * current_thread() + index);
        let payload = vec![name as u8; len];
        // It runs after the reservation and before the copy.
        let copying = || {
            self.records[name].write();
            if len > SMALL && self.unsynced.end - self.unsynced.start > 3 * LARGE as u64 {
                assert!(self.world.disk.syncs() > 0, "the ring is overwritten before it was written out");
            }
            true
        };
        loop {
            match self.log.try_append(client, &payload, copying).unwrap() {
                Appended::At(range) => return range.end,
                _ => self.log.make_room(client, len).unwrap(),
            }
        }
    }

    /// Reads the log up to `end` from what was synced, and counts the records of the model's own.
    fn read_back(&self, end: Lsn) -> usize {
        let mut count = 0;
        let visit = |_, payload: &[u8]| {
            count += usize::from(payload[0] != 0);
            Ok(true)
        };
        self.log.replay(self.last_synced, end, visit).unwrap();
        count
    }
}

/// Two followers are about to sleep when their group ends, and go on only once the next has begun.
fn late_followers(checker: Checker) {
    let model = |fixture: &Fixture| {
        let (world, log) = (&fixture.world, &fixture.log);
        world.restore();
        let [first_begun, second_begun] = <[Arc<Event>; 2]>::default();
        let stalled = <[Arc<Event>; 2]>::default();
        let follow = |stalled: &Arc<Event>| {
            first_begun.wait();
            let (stalled, second_begun) = (stalled.clone(), second_begun.clone());
            stall_in("shm/event_count.rs", move || {
                stalled.set();
                second_begun.wait();
            });
            log.commit(world.client(), log.end()).unwrap();
        };
        let lead = |index, begun: &Arc<Event>| {
            let (end, begun, stalled) = (fixture.append(index, SMALL), begun.clone(), stalled.clone());
            stall_in("models/disk.rs", move || {
                begun.set();
                stalled.iter().for_each(|stalled| stalled.wait());
            });
            log.commit(world.client(), end).unwrap();
        };
        together(stalled.iter().map(|stalled| || follow(stalled)), || {
            lead(0, &first_begun);
            lead(1, &second_begun);
        });
        assert_eq!(log.durable(), log.end());
    };
    checker.check(|| set_up(Ring::Empty), model);
}

/// Two followers come before the leader has chosen its target, and so wait for the next group.
fn early_followers(checker: Checker) {
    let model = |fixture: &Fixture| {
        let (world, log) = (&fixture.world, &fixture.log);
        world.restore();
        let (begun, asleep) = (Arc::<Event>::default(), <[Arc<Event>; 2]>::default());
        let end = fixture.append(0, SMALL);
        let follow = |asleep: &Arc<Event>| {
            begun.wait();
            let asleep = asleep.clone();
            stall_in("shm/wait.rs", move || asleep.set());
            log.commit(world.client(), end).unwrap();
        };
        together(asleep.iter().map(|asleep| || follow(asleep)), || {
            let (begun, asleep) = (begun.clone(), asleep.clone());
            let let_them_come = move || {
                begun.set();
                asleep.iter().for_each(|asleep| asleep.wait());
            };
            // It takes the write latch, begins the round, and is about to read the log's end.
            stall_in("latch/raw.rs", || {
                stall_in("log/group_commit.rs", || stall_in("log/state.rs", let_them_come))
            });
            log.commit(world.client(), end).unwrap();
        });
        assert_eq!(log.durable(), end);
    };
    checker.check(|| set_up(Ring::Empty), model);
}

/// A commit returns, and only once every record up to its own is whole and synced. None is lost.
fn run(checker: Checker, ring: Ring, scripts: &'static [&[Action]]) {
    let model = move |fixture: &Fixture| {
        let (world, log) = (&fixture.world, &fixture.log);
        world.restore();
        let perform = |(index, action): (usize, &Action)| match *action {
            Append(len) => drop(fixture.append(index, len)),
            Commit(len) => {
                let end = fixture.append(index, len);
                log.commit(world.client(), end).unwrap();
                fixture.read_back(end);
            }
            Flush => log.flush(world.client(), log.end()).unwrap(),
        };
        together(scripts.iter().map(|script| || script.iter().enumerate().for_each(perform)), || ());
        log.flush(world.client(), log.end()).unwrap();
        let appended = scripts.iter().copied().flatten().filter(|action| !matches!(action, Flush)).count();
        assert_eq!(fixture.read_back(log.end()), appended);
    };
    checker.check(|| set_up(ring), model);
}
