//! Processes that write and read a [`History`], and the ledger of what they were told.
//!
//! Every call is unwrapped, so an error in any process fails the test.

use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Error, Iter, Options, Pending, Table};

use crate::history::History;
use crate::support::{Child, HANG, Site, block_on, wait_until};

pub const MOST_WRITERS: u64 = 100;

// The site's counters. Those below 100 are left to each test.
const STOP: u64 = 100;
const HOLD: u64 = 101;
const SIZES: u64 = 102;
const COMMITS: u64 = 103;
const NO_THREADS: u64 = 104;
const ACKNOWLEDGED: u64 = 1000;
const ROUNDS: u64 = 2000;
const HELD: u64 = 3000;

#[derive(Clone, Copy, Debug)]
pub enum Sizes {
    Default,
    /// So small that pages are evicted, the ring wraps and checkpoints run all the time.
    Tiny,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Commits {
    Durable,
    Relaxed,
    /// Odd writers are `Relaxed`.
    Mixed,
}

pub fn site_with(sizes: Sizes, commits: Commits) -> Site {
    let site = Site::new();
    site.counter(SIZES).store(sizes as u64, SeqCst);
    site.counter(COMMITS).store(commits as u64, SeqCst);
    site
}

/// Has the processes that start from now on do nothing in the background.
pub fn forbid_threads(site: &Site) {
    site.counter(NO_THREADS).store(1, SeqCst);
}

fn is_tiny(site: &Site) -> bool {
    site.counter(SIZES).load(SeqCst) == Sizes::Tiny as u64
}

pub fn options(site: &Site, writer: u64) -> Options {
    let commits = site.counter(COMMITS).load(SeqCst);
    let mut options = Options::new();
    if commits == Commits::Relaxed as u64 || commits == Commits::Mixed as u64 && writer % 2 == 1 {
        options = options.durability(Durability::Relaxed);
    }
    if is_tiny(site) {
        options = options.cache_size(512 << 10).log_sizes(128 << 10, 256 << 10).checkpoint_every(512 << 10);
    }
    if site.counter(NO_THREADS).load(SeqCst) == 1 { options.without_threads() } else { options }
}

pub fn history_in(site: &Site, db: Db) -> History {
    History::new(db, if is_tiny(site) { 60_000 } else { 500_000 })
}

pub fn open(site: &Site, writer: u64) -> History {
    history_in(site, options(site, writer).open(site.path("db")).unwrap())
}

/// The last of the writer's commits that is known to have been made.
pub fn acknowledged(site: &Site, writer: u64) -> &AtomicU64 {
    site.counter(ACKNOWLEDGED + writer)
}

/// How many commits or verifications the member of this number has finished.
pub fn rounds(site: &Site, member: u64) -> u64 {
    site.counter(ROUNDS + member).load(SeqCst)
}

pub fn is_stopping(site: &Site) -> bool {
    site.counter(STOP).load(SeqCst) == 1
}

/// Waits while the crew is on hold.
fn obey_hold(site: &Site, member: u64) {
    while site.counter(HOLD).load(SeqCst) == 1 {
        site.counter(HELD + member).store(1, SeqCst);
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub struct Writer<'s> {
    site: &'s Site,
    number: u64,
    pub history: History,
}

impl<'s> Writer<'s> {
    pub fn start(site: &'s Site, number: u64) -> Self {
        Self::with(site, number, open(site, number))
    }

    pub fn with(site: &'s Site, number: u64, history: History) -> Self {
        let writer = Self { site, number, history };
        writer.resume();
        writer
    }

    /// Learns the outcome of the commit that was under way when this writer last ended.
    pub fn resume(&self) {
        let count = self.history.resume(self.number).unwrap();
        let known = acknowledged(self.site, self.number).swap(count, SeqCst);
        assert!((known..=known + 1).contains(&count), "writer {}: {count} of {known} commits", self.number);
    }

    pub fn commit(&self) {
        let known = acknowledged(self.site, self.number);
        let next = known.load(SeqCst) + 1;
        let commit = || self.history.commit(self.number, next);
        match next % 7 {
            0 => self.history.db.pipelined(commit).and_then(Pending::wait),
            1 => self.history.db.pipelined(commit).and_then(block_on),
            _ => commit(),
        }
        .unwrap();
        known.store(next, SeqCst);
        self.site.counter(ROUNDS + self.number).fetch_add(1, SeqCst);
    }
}

pub fn write(site: &Site, number: u64) {
    let writer = Writer::start(site, number);
    while !is_stopping(site) {
        writer.commit();
        obey_hold(site, number);
    }
    let db = writer.history.db.clone();
    drop(writer);
    db.close().unwrap();
}

/// Verifies the view that `begin` opens: it is whole, and has all that was acknowledged before.
fn verify<V>(
    site: &Site,
    history: &History,
    begin: impl FnOnce(&Db) -> V,
    read: impl Fn(&V, &Table) -> Iter,
    midway: impl FnOnce(),
) -> V {
    let ledger = || Vec::from_iter((0..MOST_WRITERS).map(|writer| acknowledged(site, writer).load(SeqCst)));
    let (before, view, after) = (ledger(), begin(&history.db), ledger());
    let counts = history.verify(|table| read(&view, table), midway);
    for (writer, (least, most)) in (0..).zip(before.into_iter().zip(after)) {
        let count = counts.get(&writer).copied().unwrap_or(0);
        assert!((least..=most + 1).contains(&count), "writer {writer}: {count} of {least} commits");
    }
    view
}

pub fn verify_snapshot(site: &Site, history: &History, midway: impl FnOnce()) {
    verify(site, history, |db| db.snapshot().unwrap(), |snapshot, table| snapshot.iter(table), midway);
}

/// Keeps snapshots, iterators and transactions open for a while, and verifies each.
pub fn read(site: &Site, number: u64) {
    let history = open(site, number);
    let notes = history.db.table("notes").unwrap();
    while !is_stopping(site) {
        let linger = || std::thread::sleep(Duration::from_millis(fastrand::u64(..30)));
        let midway = || {
            linger();
            obey_hold(site, number);
        };
        if rounds(site, number).is_multiple_of(2) {
            verify_snapshot(site, &history, midway);
        } else {
            let mut tx = verify(site, &history, |db| db.begin().unwrap(), |tx, table| tx.iter(table), midway);
            tx.put(&notes, number.to_string(), "verified").unwrap();
            match tx.commit() {
                Ok(()) | Err(Error::Conflict) => {}
                Err(error) => panic!("{error}"),
            }
        }
        obey_hold(site, number);
        site.counter(ROUNDS + number).fetch_add(1, SeqCst);
    }
}

pub fn audit_through(site: &Site, history: &History) {
    verify_snapshot(site, history, || {});
    let report = history.db.check().unwrap();
    assert!(report.is_ok(), "{:#?}", report.problems);
}

/// Opens the database, verifies it, checks it and closes it. Returns its count of resets.
pub fn audit(site: &Site) -> u64 {
    let history = history_in(site, options(site, 0).timeout(HANG).open(site.path("db")).unwrap());
    audit_through(site, &history);
    history.db.stats().unwrap().resets
}

/// [`audit`], once all others have gone. No death may have left space that cannot be reclaimed.
pub fn final_audit(site: &Site) {
    let history = open(site, 0);
    audit_through(site, &history);
    history.db.reclaim().unwrap();
    let sizes =
        history.db.tables().unwrap().into_iter().map(|name| history.db.table(&name).unwrap().size().unwrap());
    let live = sizes.map(|size| size.key_bytes + size.value_bytes).sum::<u64>() as usize;
    let stats = history.db.stats().unwrap();
    let used = (stats.pages - stats.free_pages) as usize * 8192;
    println!("{live} bytes of items in {used} bytes of pages");
    assert!(used < 2 * live + (256 << 10), "{live} bytes of items: {stats:?}");
}

/// Writers, numbered from zero, and then readers.
pub struct Crew<'s> {
    site: &'s Site,
    writers: usize,
    members: Vec<Child>,
}

impl<'s> Crew<'s> {
    pub fn start(site: &'s Site, writers: usize, readers: usize) -> Self {
        site.counter(STOP).store(0, SeqCst);
        let mut crew = Self { site, writers, members: Vec::new() };
        crew.members = (0..writers + readers).map(|member| crew.spawn(member)).collect();
        crew
    }

    fn number(&self, member: usize) -> u64 {
        if member < self.writers { member as u64 } else { MOST_WRITERS + member as u64 }
    }

    fn spawn(&self, member: usize) -> Child {
        self.site.spawn(self.number(member), if member < self.writers { write } else { read })
    }

    pub fn rounds(&self, member: usize) -> u64 {
        rounds(self.site, self.number(member))
    }

    pub fn commits(&self) -> u64 {
        (0..self.writers).map(|writer| self.rounds(writer)).sum()
    }

    /// Waits until `done`, while no member ends.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut done: impl FnMut(&Self) -> bool) {
        let mut looks = 0u32;
        wait_until(what, || {
            looks += 1;
            for member in self.members.iter_mut().filter(|_| looks.is_multiple_of(64)) {
                assert_eq!(member.ended(), None, "a process ended by itself");
            }
            done(self)
        });
    }

    /// Waits until each member has finished a commit or a verification after this call.
    #[track_caller]
    pub fn wait_for_everyone(&mut self) {
        let before: Vec<_> = (0..self.members.len()).map(|member| self.rounds(member)).collect();
        self.wait_until("every survivor goes on", |crew| {
            before.iter().enumerate().all(|(member, &rounds)| crew.rounds(member) > rounds)
        });
    }

    /// Runs `meanwhile` while every member is between calls, the readers with their views open.
    pub fn on_hold(&mut self, meanwhile: impl FnOnce()) {
        let held = |crew: &Self, member| crew.site.counter(HELD + crew.number(member));
        let members = 0..self.members.len();
        members.clone().for_each(|member| held(self, member).store(0, SeqCst));
        self.site.counter(HOLD).store(1, SeqCst);
        self.wait_until("the crew holds", |crew| {
            members.clone().all(|member| held(crew, member).load(SeqCst) == 1)
        });
        meanwhile();
        self.site.counter(HOLD).store(0, SeqCst);
    }

    pub fn signal(&self, signal: i32) {
        self.members.iter().for_each(|member| member.signal(signal));
    }

    /// Kills these members at once, and starts their successors.
    pub fn replace(&mut self, victims: &[usize]) {
        victims.iter().for_each(|&victim| self.members[victim].signal(libc::SIGKILL));
        for &victim in victims {
            let member = &mut self.members[victim];
            wait_until("a victim dies", || member.ended().is_some());
            assert_eq!(member.ended().unwrap().signal(), Some(libc::SIGKILL), "a process ended by itself");
            self.members[victim] = self.spawn(victim);
        }
    }

    pub fn kill_all(self) {
        self.signal(libc::SIGKILL);
        self.members.into_iter().for_each(Child::expect_killed);
    }

    /// Has each member do one more round and close.
    pub fn finish(mut self) {
        self.wait_for_everyone();
        self.site.counter(STOP).store(1, SeqCst);
        self.members.into_iter().for_each(Child::finish);
    }
}
