//! The harness: runs a workload from many processes, with a common start and stop.
//!
//! Three kinds of process take part. The *parent* conducts and opens nothing. The *host* opens
//! what is measured, keeps it warm from run to run unless each is to start cold, and verifies each run. *Clients* are forked
//! afresh from the parent for each run and attach as unrelated processes would; for a peer that
//! allows only one process, they are threads of the host.

mod board;
mod client;
mod family;
mod histogram;
mod measurement;
mod os;
mod scratch;

use std::fmt;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub use board::{Board, Score};
pub use client::Client;
use family::{Family, Mailbox};
pub use family::{describe, in_child};
pub use measurement::{LONGEST_SYNC, Measurement, P9999};
pub use os::{Mapping, check_interrupt, interruptibly, now};
pub use scratch::Scratch;

// The stages of a run. The parent and the host take turns to raise it.
const BEGUN: u32 = 1;
const PREPARED: u32 = 2;
const DRAINED: u32 = 3;
const DETACHED: u32 = 4;
const VERIFIED: u32 = 5;

/// How long clients may take to attach, or to end their last operation, before that is a hang.
const PATIENCE: Duration = Duration::from_secs(120);

pub trait Workload: Sync {
    /// What the host keeps open.
    type Host: Sync;

    /// In the host, once: opens, fills and warms what is measured.
    fn open(&self) -> Result<Self::Host>;

    /// In the host, before each run.
    fn prepare(&self, _host: &Self::Host, _board: &Board) -> Result<()> {
        Ok(())
    }

    /// In each client: attaches, and calls [`Client::run`]. Only a thread is given `host`.
    fn client(&self, host: Option<&Self::Host>, client: &Client) -> Result<()>;

    /// In the host, after each run: fails with [`Unverified`] unless acknowledged work is there.
    fn verify(&self, host: &Self::Host, board: &Board) -> Result<()>;

    /// In the host, once.
    fn close(&self, _host: Self::Host) -> Result<()> {
        Ok(())
    }

    /// Whether clients must be threads of the host.
    fn threaded(&self) -> bool {
        false
    }

    /// Whether each run has a new host, and is timed from its first operation.
    fn starts_cold(&self) -> bool {
        false
    }

    /// Where to put the board, if a server's processes need to map it.
    fn board_directory(&self) -> Option<&Path> {
        None
    }

    /// In the parent, over and over during the measured time.
    fn disturb(&self, _run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// In the parent, after each run.
    fn measure(&self, board: &Board) -> Measurement {
        Measurement::of_scores(board, board.scores())
    }
}

/// The error of a run whose outcome differs from what its clients were told.
#[derive(Debug)]
pub struct Unverified(pub String);

impl fmt::Display for Unverified {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "verification failed: {}", self.0)
    }
}

impl std::error::Error for Unverified {}

/// Returns [`Unverified`] with the given message unless the condition holds.
#[macro_export]
macro_rules! verify {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::harness::Unverified(format!($($message)+)).into());
        }
    };
}

/// Runs `workload` once for each count of clients, and hands each verified result to `report`.
/// The calling process must have only one thread.
pub fn sweep<W: Workload>(
    workload: &W,
    counts: &[usize],
    duration: Duration,
    report: &mut dyn FnMut(Measurement) -> Result<()>,
) -> Result<()> {
    let runs_per_host = if workload.starts_cold() { 1 } else { usize::MAX };
    counts
        .chunks(runs_per_host)
        .try_for_each(|counts| sweep_with_one_host(workload, counts, duration, report))
}

fn sweep_with_one_host<W: Workload>(
    workload: &W,
    counts: &[usize],
    duration: Duration,
    report: &mut dyn FnMut(Measurement) -> Result<()>,
) -> Result<()> {
    let boards = counts.iter().map(|&count| Board::new(count, duration, workload.board_directory()));
    let boards = boards.collect::<Result<Vec<_>>>()?;
    boards.iter().filter(|_| workload.starts_cold()).for_each(|board| board.clock().skip_warm_up());
    let mailbox = Mailbox::new()?;
    let mut family = Family::new(&mailbox);
    family.spawn(|| host(workload, &boards, &mailbox))?;

    for board in &boards {
        // Pairs with `os::raise` in the host.
        let reached = |stage| board.stage().load(Acquire) >= stage;
        os::raise(board.stage(), BEGUN);
        family.wait(|_| Ok(reached(PREPARED)))?;

        let client = |id| run_client(workload, None, board, id);
        let mut run = Run { family: &mut family, board, client: &client, processes: Vec::new() };
        run.start(workload.threaded())?;
        run.keep_time(|run| workload.disturb(run))?;
        run.drain()?;

        os::raise(board.stage(), DETACHED);
        family.wait(|_| Ok(reached(VERIFIED)))?;
        report(workload.measure(board))?;
    }
    family.wait(|family| Ok(family.living() == 0))
}

fn host<W: Workload>(workload: &W, boards: &[Board], mailbox: &Mailbox) -> Result<()> {
    let host = workload.open()?;
    for board in boards {
        os::wait_until(board.stage(), BEGUN);
        workload.prepare(&host, board)?;
        os::raise(board.stage(), PREPARED);
        if workload.threaded() {
            std::thread::scope(|scope| {
                for id in 0..board.scores().len() {
                    let host = Some(&host);
                    let client = move || mailbox.guard(|| run_client(workload, host, board, id));
                    // Posted at once, since the scope would wait for ever on the other threads.
                    mailbox.guard(|| {
                        let thread = std::thread::Builder::new().spawn_scoped(scope, client);
                        thread.map(drop).context("cannot start a thread; use fewer clients")
                    });
                }
            });
        }
        os::wait_until(board.stage(), DETACHED);
        workload.verify(&host, board)?;
        os::raise(board.stage(), VERIFIED);
    }
    workload.close(host)
}

fn run_client<W: Workload>(workload: &W, host: Option<&W::Host>, board: &Board, id: usize) -> Result<()> {
    let client = Client { board, id };
    workload.client(host, &client)?;
    client.finish();
    Ok(())
}

/// The parent's side of one run.
pub struct Run<'a, 'f> {
    pub board: &'a Board,
    family: &'a mut Family<'f>,
    client: &'a dyn Fn(usize) -> Result<()>,
    processes: Vec<i32>,
}

impl Run<'_, '_> {
    fn start(&mut self, threaded: bool) -> Result<()> {
        if !threaded {
            for id in 0..self.board.scores().len() {
                check_interrupt()?;
                self.processes.push(self.family.spawn(|| (self.client)(id))?);
            }
        }
        let clock = self.board.clock();
        self.wait("attach", || clock.all_ready())?;
        clock.start();
        Ok(())
    }

    fn keep_time(&mut self, mut disturb: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let clock = self.board.clock();
        while !self.is_over() {
            if clock.phase.load(Relaxed) == board::MEASURING {
                disturb(self)?;
            }
            std::thread::sleep(Duration::from_millis(20));
            self.family.check()?;
            clock.advance(now());
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        let scores = self.board.scores();
        // Pairs with the store in `Client::finish`.
        let finished = || scores.iter().all(|score| score.finished.load(Acquire));
        self.wait("end their last operation", finished)?;
        os::raise(self.board.stage(), DRAINED);
        let began = Instant::now();
        self.family.wait(|family| {
            ensure!(began.elapsed() < PATIENCE, "clients did not close within {PATIENCE:?}");
            Ok(family.living() == 1)
        })
    }

    pub fn is_over(&self) -> bool {
        self.board.clock().phase.load(Relaxed) == board::STOPPED
    }

    /// Waits until `done`; if that takes too long, fails because clients did not do `what`.
    pub fn wait(&mut self, what: &str, mut done: impl FnMut() -> bool) -> Result<()> {
        let began = Instant::now();
        self.family.wait(|_| {
            let done = done();
            ensure!(done || began.elapsed() < PATIENCE, "clients did not {what} within {PATIENCE:?}");
            Ok(done)
        })
    }

    /// Kills a client with SIGKILL, and starts another process that carries on with its score.
    pub fn replace(&mut self, id: usize) -> Result<()> {
        self.family.kill(self.processes[id]);
        self.board.scores()[id].finished.store(false, Relaxed);
        self.processes[id] = self.family.spawn(|| (self.client)(id))?;
        Ok(())
    }
}
