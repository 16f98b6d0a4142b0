//! The board: the shared memory through which one run is started, stopped and scored.
//!
//! Rules:
//! 1. The phase only grows. Whoever first sees that its time is up advances it: among thousands
//!    of busy processes, the parent alone would be seconds late.
//! 2. While clients run, the phase's cache line is only read, and a score has one writer.
//! 3. Scores are relaxed atomics, read after `Score::finished`, which orders them.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use anyhow::{Context, Result};

use super::histogram::Histogram;
use super::os::{self, Mapping};

pub const WAKING: u32 = 1;
pub const WARMING: u32 = 2;
pub const MEASURING: u32 = 3;
pub const STOPPED: u32 = 4;

/// The start and the stop. The PostgreSQL extension in `crates/peers` mirrors this layout.
#[repr(C, align(128))]
pub struct Clock {
    pub phase: AtomicU32,
    clients: AtomicU32,
    ready: AtomicU32,
    awake: AtomicU32,
    warm_up: AtomicU64,
    duration: AtomicU64,
    woke: AtomicU64,
    began: AtomicU64,
    ended: AtomicU64,
}

impl Clock {
    /// Waits until every client is attached and awake.
    pub fn line_up(&self) {
        self.ready.fetch_add(1, Relaxed);
        os::wait_until(&self.phase, WAKING);
        if self.awake.fetch_add(1, Relaxed) + 1 == self.clients.load(Relaxed) {
            match self.warm_up.load(Relaxed) {
                0 => self.enter(MEASURING, &self.began, os::now()),
                _ => self.enter(WARMING, &self.woke, os::now()),
            }
        }
        // Early risers that began work would keep the others off the processors.
        while self.phase.load(Relaxed) == WAKING {
            std::thread::yield_now();
        }
    }

    /// Moves to the next phase if this one's time is up.
    #[inline]
    pub fn advance(&self, now: u64) {
        let due = |since: &AtomicU64, length: &AtomicU64| now >= since.load(Relaxed) + length.load(Relaxed);
        // Pairs with `enter`, so that the phase's starting time is there.
        match self.phase.load(Acquire) {
            WARMING if due(&self.woke, &self.warm_up) => {
                self.enter(MEASURING, &self.began, os::now());
            }
            MEASURING if due(&self.began, &self.duration) => {
                self.enter(STOPPED, &self.ended, os::now());
            }
            _ => {}
        }
    }

    #[cold]
    fn enter(&self, phase: u32, time: &AtomicU64, now: u64) {
        let _ = time.compare_exchange(0, now, Relaxed, Relaxed);
        // Pairs with the load in `advance`.
        self.phase.fetch_max(phase, Release);
    }

    pub fn skip_warm_up(&self) {
        self.warm_up.store(0, Relaxed);
    }

    pub fn all_ready(&self) -> bool {
        self.ready.load(Relaxed) >= self.clients.load(Relaxed)
    }

    pub fn start(&self) {
        os::raise(&self.phase, WAKING);
    }

    pub fn measured(&self) -> Duration {
        Duration::from_nanos(self.ended.load(Relaxed).saturating_sub(self.began.load(Relaxed)))
    }
}

/// What one client did.
#[repr(C, align(128))]
pub struct Score {
    /// Operations acknowledged in any phase. They are numbered from 0.
    pub done: AtomicU64,
    /// Operations that ended within the measured time.
    pub counted: AtomicU64,
    /// A number that the workload leaves for its own verification.
    pub tally: AtomicU64,
    pub worst: AtomicU64,
    pub finished: AtomicBool,
    pub latencies: Histogram,
}

/// A word on a cache line of its own.
#[repr(C, align(128))]
pub struct Note(pub AtomicU64);

#[repr(C)]
struct Header {
    clock: Clock,
    stage: AtomicU32,
    notes: [Note; 4],
}

pub struct Board {
    mapping: Mapping,
    path: Option<PathBuf>,
    clients: usize,
    stamp: u64,
}

impl Board {
    /// Makes a board: as a file in `directory`, if programs other than ours must find it.
    pub fn new(clients: usize, duration: Duration, directory: Option<&Path>) -> Result<Self> {
        let stamp = crate::random::mix(os::now() ^ u64::from(std::process::id()) << 44);
        let path = directory.map(|directory| directory.join(format!("board-{stamp:x}")));
        let file = path.as_deref().map(create_shared).transpose()?;
        let len = size_of::<Header>() + clients * size_of::<Score>();
        let mapping = Mapping::new(len, file.as_ref())?;
        let board = Self { mapping, path, clients, stamp };
        let warm_up = (duration / 5).min(Duration::from_secs(1)).as_nanos() as u64;
        let clock = board.clock();
        clock.clients.store(clients as u32, Relaxed);
        clock.warm_up.store(warm_up + clients as u64 * 100_000, Relaxed);
        clock.duration.store(duration.as_nanos() as u64, Relaxed);
        Ok(board)
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned and starts with a header, which is all atomics and
        // valid when zero.
        unsafe { &*self.mapping.start().cast() }
    }

    pub fn scores(&self) -> &[Score] {
        // SAFETY: `new` left room for this many scores after the header, whose size is a multiple
        // of their alignment. They are all atomics and valid when zero.
        unsafe {
            let first = self.mapping.start().add(size_of::<Header>());
            std::slice::from_raw_parts(first.cast(), self.clients)
        }
    }

    pub fn clock(&self) -> &Clock {
        &self.header().clock
    }

    /// How far the parent and the host have come with this run.
    pub(super) fn stage(&self) -> &AtomicU32 {
        &self.header().stage
    }

    /// One of four words for the workload's own use.
    pub fn note(&self, index: usize) -> &AtomicU64 {
        &self.header().notes[index].0
    }

    /// A number that no other run has.
    pub fn stamp(&self) -> u64 {
        self.stamp
    }

    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The sum of one field over all clients.
    pub fn total(&self, field: impl Fn(&Score) -> &AtomicU64) -> u64 {
        self.scores().iter().map(|score| field(score).load(Relaxed)).sum()
    }
}

/// Creates a file that a server under another user may map. Its directory keeps others out.
fn create_shared(path: &Path) -> Result<File> {
    let file = File::create_new(path).with_context(|| path.display().to_string())?;
    file.set_permissions(Permissions::from_mode(0o666))?;
    Ok(file)
}

impl Drop for Board {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = std::fs::remove_file(path);
        }
    }
}
