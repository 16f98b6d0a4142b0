//! A real SIGKILL, and a panic, at each kill point in the source.
//!
//! Nothing but the armed point kills a victim, so its death proves that the point was reached.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use Stage::{Appending, Closing, Creating, Growing, Joining, Recovering, Repairing, Working};
use latchwork::Db;
use latchwork::log::{self, Log};
use latchwork::testing::{self, Fate};

use crate::crew::{self, Commits, Crew, Sizes, Writer, audit, final_audit, site_with};
use crate::history::PERIOD;
use crate::support::{Site, block_on, seeds, sized};

/// What brings a process to a point.
#[derive(Clone, Copy, PartialEq, Debug)]
enum Stage {
    /// Using a database that others are using.
    Working,
    /// Opening a database that others are using, and closing it.
    Joining,
    /// Clearing up after a process that died at this other point.
    Repairing(&'static str),
    Creating,
    /// Filling the cache of a new region.
    Growing,
    /// Opening a database whose users all died.
    Recovering,
    /// Being the last to close.
    Closing,
    /// Appending a record longer than the ring, which only a log on its own does.
    Appending,
}

const POINTS: &[(&str, Stage)] = &[
    ("checkpoint.begun", Working),
    ("checkpoint.header_written", Working),
    ("checkpoint.header_written", Closing),
    ("checkpoint.pages_written", Working),
    ("checkpoint.returning_space", Working),
    ("close.finished", Closing),
    ("close.last", Closing),
    ("close.leaving", Joining),
    ("commit.installed", Working),
    ("create.drafted", Creating),
    ("create.log_made", Creating),
    ("large.begun", Working),
    ("large.claimed", Working),
    ("large.committed", Working),
    ("large.decided", Working),
    ("large.leaf_resolved", Working),
    ("large.leaf_written", Working),
    ("large.ordered", Working),
    ("large.ordering", Working),
    ("large.overflow_written", Working),
    ("large.reserved", Working),
    ("large.resolved", Working),
    ("large.sweeping", Repairing("large.committed")),
    ("large.sweeping", Repairing("large.leaf_written")),
    ("large.sweeping", Repairing("large.ordering")),
    ("large.sweeping", Repairing("large.overflow_written")),
    ("large.sweeping", Repairing("large.validating")),
    ("large.sweeping", Repairing("pool.bypassed")),
    ("large.validating", Working),
    ("latch.linking", Working),
    ("latch.queued", Working),
    ("latch.waking", Working),
    ("lock.left", Working),
    ("structure.latched", Working),
    ("log.awaiting", Working),
    ("log.beginning_epoch", Creating),
    ("log.copied", Working),
    ("log.copying", Working),
    ("log.dropping", Working),
    ("log.in_chain", Appending),
    ("log.leading", Working),
    ("log.preparing", Working),
    ("log.reserved", Working),
    ("log.synced", Working),
    ("log.waking", Working),
    ("log.written", Working),
    ("lookup.descending", Working),
    ("mtr.applied", Working),
    ("mtr.applying", Repairing("large.leaf_written")),
    ("mtr.applying", Working),
    ("mtr.marked", Working),
    ("open.joining", Joining),
    ("open.recovered", Creating),
    ("open.recovered", Recovering),
    ("open.region_mapped", Joining),
    ("open.region_mapped", Recovering),
    ("open.taking_lease", Creating),
    ("open.taking_lease", Recovering),
    ("pool.binding", Working),
    ("pool.bypassed", Working),
    ("pool.copied", Working),
    ("pool.generation_closed", Working),
    ("pool.growing", Growing),
    ("pool.listing", Working),
    ("pool.punched", Working),
    ("pool.punching", Working),
    ("pool.reading", Working),
    ("pool.repairing", Repairing("pool.bypassed")),
    ("pool.superseding", Working),
    ("pool.synced", Working),
    ("pool.unbinding", Working),
    ("pool.writing", Closing),
    ("pool.writing", Repairing("pool.copied")),
    ("pool.writing", Working),
    ("pool.written", Working),
    ("range.deleted", Working),
    ("range.sweeping", Working),
    ("range.swept", Working),
    ("recovery.log_rewritten", Recovering),
    ("recovery.redoing", Recovering),
    ("relaxed.arming", Working),
    ("relaxed.syncing", Working),
    ("reset.begun", Repairing("mtr.marked")),
    ("reset.holding_list", Repairing("log.leading")),
    ("reset.latches_freed", Repairing("mtr.applying")),
    ("reset.lists_freed", Repairing("log.copied")),
    ("pool.recovering_page", Repairing("mtr.applying")),
    ("pool.recovering_page", Repairing("mtr.marked")),
    ("reset.padding", Repairing("log.copying")),
    ("reset.padding", Repairing("log.reserved")),
    ("reset.recounting", Repairing("checkpoint.returning_space")),
    ("snapshot.listing", Working),
    ("snapshot.opening", Working),
    ("tree.adding_granule_map", Creating),
    ("tree.claimed", Working),
    ("tree.marking", Working),
    ("tree.merging", Working),
    ("tree.pruning", Working),
    ("tree.shifting", Working),
    ("tree.splitting", Working),
    ("tree.stamping", Working),
    ("tree.vacuuming", Working),
    ("turn.held", Working),
];

fn points_in(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| points_in(&entry.unwrap().path())).collect();
    }
    let source = std::fs::read_to_string(path).unwrap();
    source.split("kill_point!(").skip(1).map(|rest| rest.split('"').nth(1).unwrap().into()).collect()
}

#[test]
fn every_kill_point_in_the_source_is_covered() {
    let mut in_source = points_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    in_source.sort();
    let covered = BTreeSet::from_iter(POINTS.iter().map(|(name, _)| *name));
    assert_eq!(in_source, Vec::from_iter(covered), "each point needs a name of its own, and a row in POINTS");
}

// Both make large commits.
const VICTIM: u64 = 16;
const DECOY: u64 = 32;

// The site's counters.
const PASSES: u64 = 0;
const PANICS: u64 = 1;

/// Goes through everything that an attached process does.
fn do_everything(site: &Site, writer: &Writer<'_>) {
    let db = &writer.history.db;
    (0..PERIOD).for_each(|_| writer.commit());
    crew::verify_snapshot(site, &writer.history, || {});
    // Conflicts, until the transaction takes a turn.
    let (contested, mut attempts) = (db.table("contested").unwrap(), 0);
    db.transact(|tx| {
        tx.get(&contested, "key")?;
        attempts += 1;
        if attempts <= 3 {
            // That thread may be the one to reach the point. Its panic goes on here, and is not raised anew.
            std::thread::scope(|scope| scope.spawn(|| contested.put("key", "theirs")).join())
                .unwrap_or_else(|panic| resume_unwind(panic))?;
        }
        tx.put(&contested, "key", "ours")
    })
    .unwrap();
    contested.with_durability(latchwork::Durability::Relaxed).put("timed", "").unwrap();
    block_on(
        db.pipelined(|| contested.with_durability(latchwork::Durability::Durable).add("awaited", 1)).unwrap(),
    )
    .unwrap();
    use_structures(db).unwrap();
    db.reclaim().unwrap();
}

/// It waits for nothing, since what an earlier panic left held stays so.
fn use_structures(db: &Db) -> latchwork::Result<()> {
    const SOON: Duration = Duration::from_millis(5);
    db.table("sessions")?.with_ttl(SOON)?.add("visits", 1)?;
    db.cache("cache")?.set("key", "value", Some(SOON))?;
    drop(db.lock("lock")?.acquire_for(Duration::ZERO)?);
    let queue = db.queue("queue")?;
    queue.push("job")?;
    queue.claim_for(Duration::ZERO)?.map_or(Ok(()), |job| job.ack())
}

fn long_record(number: u8) -> Vec<u8> {
    vec![number; 100_000]
}

fn open_log(site: &Site) -> Log {
    log::Options::new().ring_size(64 << 10).open(site.path("log")).unwrap()
}

static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

/// Runs `errand` with the point armed: once, or `until_reached`. It returns only after a panic.
fn meet_fate(site: &Site, point: &'static str, until_reached: bool, errand: impl Fn()) {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if panic.to_string().ends_with(&format!("reached the kill point {point}")) {
            HAS_PANICKED.store(true, SeqCst);
        } else {
            report(panic);
            std::process::exit(1);
        }
    }));
    let fate = if site.counter(PANICS).load(SeqCst) == 1 { Fate::Panic } else { Fate::Kill };
    testing::arm(point, site.counter(PASSES).load(SeqCst), fate);
    loop {
        let _ = catch_unwind(AssertUnwindSafe(&errand));
        if HAS_PANICKED.load(SeqCst) {
            return;
        }
        assert!(until_reached, "{point} was not reached");
    }
}

fn victim(site: &Site, row: u64) {
    let (point, stage) = POINTS[row as usize];
    match stage {
        Working | Growing => {
            let writer = Writer::start(site, VICTIM);
            meet_fate(site, point, true, || do_everything(site, &writer));
            // A process that has panicked goes on, in the same slot.
            writer.resume();
            (0..PERIOD).for_each(|_| writer.commit());
        }
        Repairing(_) => meet_fate(site, point, false, || {
            let db = crew::open(site, VICTIM).db;
            db.stats().unwrap();
            db.reclaim().unwrap();
        }),
        Joining | Creating | Recovering | Closing => meet_fate(site, point, false, || {
            let writer = Writer::start(site, VICTIM);
            (0..8).for_each(|_| writer.commit());
        }),
        Appending => {
            let log = open_log(site);
            meet_fate(site, point, false, || _ = log.append(&long_record(2)).unwrap());
        }
    }
    if stage != Appending {
        Writer::start(site, VICTIM).commit();
    }
}

fn decoy(site: &Site, row: u64) {
    let (_, Repairing(point)) = POINTS[row as usize] else { unreachable!() };
    let writer = Writer::start(site, DECOY);
    testing::arm(point, fastrand::u64(..4), Fate::Kill);
    loop {
        do_everything(site, &writer);
    }
}

/// One row of `POINTS`, with one fate.
#[derive(Clone, Copy)]
struct Case {
    row: u64,
    panics: bool,
    passes: u64,
}

impl Case {
    fn stage(self) -> Stage {
        POINTS[self.row as usize].1
    }

    fn run(self, site: &Site) {
        println!("{:?}, panics: {}, passes: {}", POINTS[self.row as usize], self.panics, self.passes);
        site.counter(PASSES).store(self.passes, SeqCst);
        site.counter(PANICS).store(self.panics.into(), SeqCst);
        let victim = site.spawn(self.row, victim);
        if self.panics { victim.finish() } else { victim.expect_killed() }
    }
}

fn cases(wanted: fn(Stage) -> bool) -> impl Iterator<Item = Case> {
    seeds(sized(1, 10)).flat_map(move |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        let rows = (0..).zip(POINTS).filter(move |(_, (_, stage))| wanted(*stage));
        rows.flat_map(move |(row, &(_, stage))| {
            let most_passes = if stage == Working { sized(2, 20) } else { 0 };
            [false, true].map(|panics| Case { row, panics, passes: random.u64(..=most_passes) })
        })
    })
}

fn die_among_others(commits: Commits) {
    let site = site_with(Sizes::Tiny, commits);
    let mut crew = Crew::start(&site, 2, 1);
    crew.wait_for_everyone();
    for case in cases(|stage| matches!(stage, Working | Joining)) {
        case.run(&site);
        // Before the audit, which would notice the death for them.
        crew.wait_for_everyone();
        crew.on_hold(|| _ = audit(&site));
    }
    crew.finish();
    final_audit(&site);
}

fn die_while_repairing(commits: Commits) {
    let site = site_with(Sizes::Tiny, commits);
    // So that nobody but the victim can be first to notice the decoy's death.
    crew::forbid_threads(&site);
    let mut crew = Crew::start(&site, 2, 1);
    crew.wait_for_everyone();
    for case in cases(|stage| matches!(stage, Repairing(_))) {
        crew.on_hold(|| {
            site.spawn(case.row, decoy).expect_killed();
            case.run(&site);
        });
        crew.wait_for_everyone();
        crew.on_hold(|| _ = audit(&site));
    }
    crew.finish();
    final_audit(&site);
}

fn die_alone(commits: Commits) {
    for case in cases(|stage| matches!(stage, Creating | Growing | Recovering | Closing)) {
        let site = site_with(Sizes::Default, commits);
        if !matches!(case.stage(), Creating | Growing) {
            let mut crew = Crew::start(&site, 2, 0);
            crew.wait_until("the writers commit", |crew| crew.commits() > PERIOD);
            crew.kill_all();
        }
        case.run(&site);
        Crew::start(&site, 2, 0).finish();
        final_audit(&site);
    }
}

#[test]
fn durable_commits_survive_a_death_at_each_step_of_work() {
    die_among_others(Commits::Durable);
}

#[test]
fn relaxed_commits_survive_a_death_at_each_step_of_work() {
    die_among_others(Commits::Relaxed);
}

#[test]
fn durable_commits_survive_a_death_at_each_step_of_repairing_a_death() {
    die_while_repairing(Commits::Durable);
}

#[test]
fn relaxed_commits_survive_a_death_at_each_step_of_repairing_a_death() {
    die_while_repairing(Commits::Relaxed);
}

#[test]
fn durable_commits_survive_a_death_at_each_step_of_first_open_and_last_close() {
    die_alone(Commits::Durable);
}

#[test]
fn relaxed_commits_survive_a_death_at_each_step_of_first_open_and_last_close() {
    die_alone(Commits::Relaxed);
}

#[test]
fn a_long_record_that_a_death_cut_short_is_ignored() {
    for case in cases(|stage| stage == Appending) {
        let site = Site::new();
        let log = open_log(&site);
        log.append(&long_record(1)).unwrap();
        case.run(&site);
        log.sync_to(log.append(&long_record(3)).unwrap()).unwrap();
        let records = log.read_from(log.start().unwrap()).unwrap().map(|record| record.unwrap().1);
        assert!(records.eq([1, 3].map(long_record)));
    }
}
