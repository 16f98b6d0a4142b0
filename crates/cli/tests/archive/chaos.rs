//! Writers, the archiver and the follower are killed at random, the source loses its memory, and the store fails. Meanwhile
//! the replica is read, and the archive recovered.

use std::fs::File;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use latchwork::{Db, Options};
use latchwork_archive::format_time;

use crate::ledger::{Ledger, State};
use crate::site::{Running, Site};
use crate::sized;
use crate::support::{seeded, wait_until};

const ORDER: &str = "LATCHWORK_TEST_WRITER";
const ARCHIVER: &str = "archive db URL --every 15ms --base-every 2s --retention 4s";
const FOLLOWER: &str = "follow URL replica --every 15ms";

#[test]
#[ignore = "the entry point of the writers"]
fn writer() {
    let Ok(seed) = std::env::var(ORDER) else { return };
    let (ledger, mut rng) =
        (Ledger::new(Db::open("db").unwrap(), true).unwrap(), Rng::with_seed(seed.parse().unwrap()));
    loop {
        ledger.commit(&mut rng).unwrap();
        std::thread::sleep(Duration::from_millis(rng.u64(..10)));
    }
}

fn start(site: &Site, role: usize, rng: &mut Rng) -> Running {
    if let Some(args) = [ARCHIVER, FOLLOWER].get(role) {
        return site.start(args);
    }
    let (log, mut command) = (site.path("writer.log"), Command::new(std::env::current_exe().unwrap()));
    let file = File::options().create(true).append(true).open(&log).unwrap();
    command
        .args(["--exact", "chaos::writer", "--ignored", "--nocapture"])
        .env(ORDER, rng.u64(..).to_string());
    Running {
        child: command
            .current_dir(site.path(""))
            .stdout(std::process::Stdio::null())
            .stderr(file)
            .spawn()
            .unwrap(),
        log,
    }
}

fn ledger(site: &Site, db: &str) -> Ledger {
    Ledger::new(Options::new().create(false).open(site.path(db)).unwrap(), true).unwrap()
}

/// Removes the shared memory, which has the commits that were never synced. False if there was none.
fn lose_memory(site: &Site) -> bool {
    let lock = std::fs::read(site.path("db/latchwork.lock")).unwrap();
    let nonce = u64::from_le_bytes(*lock[64..].first_chunk().unwrap());
    std::fs::remove_file(format!("/dev/shm/latchwork-{nonce:016x}")).is_ok()
}

/// What the threads that check have found so far.
#[derive(Default)]
struct Checks {
    reads: Mutex<Vec<State>>,
    recoveries: Mutex<Vec<State>>,
    is_over: AtomicBool,
}

impl Checks {
    fn are_enough(&self) -> bool {
        self.reads.lock().unwrap().len() >= 5 && self.recoveries.lock().unwrap().len() >= 3
    }
}

/// Returns how many kills and power cuts there were.
fn kill_at_random(site: &Site, checks: &Checks, rng: &mut Rng) -> (u32, u32) {
    let kills = sized(120, 1000);
    let (mut cast, mut cuts) = (Vec::from_iter((0..4).map(|role| Some(start(site, role, rng)))), 0);
    let (mut killed, mut follower_rests_until) = (0, 0);
    while killed < kills || cuts == 0 || !checks.are_enough() {
        assert!(killed < 10 * kills, "too little gets done between kills");
        std::thread::sleep(Duration::from_millis(if rng.u8(..12) == 0 { 600 } else { rng.u64(..150) }));
        let is_cut = rng.u8(..12) == 0;
        for role in if is_cut { vec![0, 2, 3] } else { vec![rng.usize(..4)] } {
            killed += cast[role].take().map(Running::kill).into_iter().count() as u32;
            if role == 1 && rng.u8(..12) == 0 {
                // For so long that it needs a new base.
                follower_rests_until = killed + 90;
            }
        }
        cuts += u32::from(is_cut && lose_memory(site));
        for role in (0..4).filter(|&role| role != 1 || killed >= follower_rests_until) {
            cast[role] = cast[role].take().or_else(|| Some(start(site, role, rng)));
        }
    }
    cast.into_iter().flatten().for_each(Running::kill);
    (killed, cuts)
}

fn read_replica(site: &Site, Checks { reads, is_over, .. }: &Checks) {
    wait_until("the replica is made", || site.path("replica").exists() || is_over.load(SeqCst));
    while !is_over.load(SeqCst) {
        // Not for good, so that the follower is often the only one attached.
        let replica = ledger(site, "replica");
        for _ in 0..20 {
            let (state, mut states) = (replica.state(), reads.lock().unwrap());
            assert!(states.last().is_none_or(|last| last.0 <= state.0), "the replica has gone back");
            if states.last() != Some(&state) {
                states.push(state);
            }
            drop(states);
            std::thread::sleep(Duration::from_millis(20));
        }
        drop(replica);
        std::thread::sleep(Duration::from_millis(200));
    }
}

fn recover_again_and_again(site: &Site, Checks { recoveries, is_over, .. }: &Checks, mut rng: Rng) {
    while !is_over.load(SeqCst) {
        let at = format!("--at {}", format_time(SystemTime::now() - Duration::from_millis(rng.u64(..2000))));
        let outcome = site.run(&format!("recover URL recovered {}", if rng.bool() { &at } else { "" }));
        if outcome.0.status.success() {
            let state = ledger(site, "recovered").audited_state();
            recoveries.lock().unwrap().push(state);
            site.remove("recovered");
        } else {
            // So short a retention may overtake it, and at first it may be too early.
            let said = outcome.stderr();
            assert!(said.contains("is missing") || said.contains("does not have"), "{said}");
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

fn every_copy_equals_the_source_at_some_commit(site: &Site) {
    let (mut rng, checks) = (seeded(), Checks::default());
    site.must("put db first commit");
    site.must("archive db URL --once");
    site.proxy().inspect(|proxy| proxy.be_unreliable(rng.fork()));
    let (kills, cuts) = std::thread::scope(|scope| {
        let (checks, forked) = (&checks, rng.fork());
        scope.spawn(|| read_replica(site, checks));
        scope.spawn(|| recover_again_and_again(site, checks, forked));
        let counts = scope.spawn(|| kill_at_random(site, checks, &mut rng)).join();
        checks.is_over.store(true, SeqCst);
        counts.unwrap()
    });
    let [reads, recoveries] = [checks.reads, checks.recoveries].map(|states| states.into_inner().unwrap());
    site.must("archive db URL --once");
    site.must("follow URL replica --once");
    site.must("recover URL recovered");
    site.must("recover URL --verify");
    let source = ledger(site, "db");
    let last = source.audited_state();
    assert_eq!(
        [ledger(site, "replica").audited_state(), ledger(site, "recovered").audited_state()],
        [last; 2]
    );
    source.expect_to_have_been_in(&reads);
    source.expect_to_have_been_in(&recoveries);
    let count = |log: &str, words| std::fs::read_to_string(site.path(log)).unwrap().matches(words).count();
    assert_eq!(count("archive.log", "new timeline") + count("archive.log", "taking a new base"), 0);
    let (bases, rebases) = (count("archive.log", "took a base"), count("follow.log", "catching up from"));
    let (reads, recoveries) = (reads.len(), recoveries.len());
    println!(
        "{kills} kills, {cuts} cuts, {} commits, {bases} bases, {rebases} rebases; {reads} states read, {recoveries} recoveries",
        last.0
    );
}

#[test]
fn on_a_directory_every_copy_equals_the_source_at_some_commit() {
    every_copy_equals_the_source_at_some_commit(&Site::on_directory());
}

#[test]
fn on_a_failing_s3_every_copy_equals_the_source_at_some_commit() {
    Site::on_s3().iter().for_each(every_copy_equals_the_source_at_some_commit);
}
