//! A forked process that takes turns with the test, and numbers that the two share.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::support::fork::{self, fork};
use crate::support::wait_until;

/// A number, zero at first, that this process shares with those it forks from now on.
#[derive(Clone, Copy)]
pub struct Number(&'static AtomicU64);

impl Number {
    pub fn new() -> Self {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a fresh mapping of zeros, never unmapped, and used only as one atomic.
        Self(unsafe { &*mmap_anonymous(std::ptr::null_mut(), 8, access, MapFlags::SHARED).unwrap().cast() })
    }

    pub fn get(self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Adds one, and returns the sum.
    pub fn add(self) -> u64 {
        self.0.fetch_add(1, SeqCst) + 1
    }
}

/// The peer's side: whose turn it is. The count is odd while it is the test's.
pub struct Turns(Number);

impl Turns {
    /// Lets the test go on, and idles until it says so.
    pub fn pause(&self) {
        self.pause_doing(|| {});
    }

    /// Lets the test go on, and repeats `work` until it says so.
    pub fn pause_doing(&self, mut work: impl FnMut()) {
        let paused = self.0.add();
        wait_until("the test resumes its peer", || {
            work();
            self.0.get() > paused
        });
    }
}

/// The test's side. Dropping it kills the process.
pub struct Peer {
    pub pid: libc::pid_t,
    turns: Number,
}

impl Peer {
    /// Runs `work` up to its first pause.
    #[track_caller]
    pub fn start(work: impl FnOnce(&Turns)) -> Self {
        let turns = Number::new();
        let peer = Self { pid: fork(|| work(&Turns(turns))), turns };
        peer.wait_until("a peer pauses", || turns.get() == 1);
        peer
    }

    /// Waits until `done`, and fails at once if the peer ends or stops first.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut done: impl FnMut() -> bool) {
        wait_until(what, || {
            assert_eq!(fork::poll(self.pid), None, "a peer ended while we waited until {what}");
            done()
        });
    }

    /// Lets it go on, and does not wait.
    pub fn release(&self) {
        self.turns.add();
    }

    /// Runs it up to its next pause.
    #[track_caller]
    pub fn step(&self) {
        let resumed = self.turns.add();
        self.wait_until("a peer pauses", || self.turns.get() > resumed);
    }

    /// Runs it to its end, which must be a success.
    #[track_caller]
    pub fn finish(self) {
        self.release();
        fork::join(self.into_pid());
    }

    #[track_caller]
    pub fn kill(self) {
        fork::kill(self.into_pid());
    }

    fn into_pid(self) -> libc::pid_t {
        std::mem::ManuallyDrop::new(self).pid
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // SAFETY: the one pointer is null, and the signal goes only to a child that we have yet to reap.
        unsafe {
            if libc::waitpid(self.pid, std::ptr::null_mut(), libc::WNOHANG) == 0 {
                libc::kill(self.pid, libc::SIGKILL);
            }
        }
    }
}

/// A peer that makes `Durable` commits until it is finished, and fails on any error.
pub struct Bystander {
    peer: Peer,
    commits: Number,
}

impl Bystander {
    pub const PREFIX: &str = "bystander";

    pub fn start(path: &std::path::Path, options: &latchwork::Options) -> Self {
        let commits = Number::new();
        let peer = Peer::start(|turns| {
            let (db, table) = crate::data::open(path, options);
            turns.pause_doing(|| {
                crate::data::put(&table, Self::PREFIX, commits.get()).unwrap();
                commits.add();
            });
            crate::data::close((db, table)).unwrap();
        });
        Self { peer, commits }
    }

    /// Sees it commit some more, then has it close. Returns all that it was acknowledged.
    #[track_caller]
    pub fn finish(self) -> (&'static str, u64) {
        let wanted = self.commits.get() + 20;
        self.peer.wait_until("the bystander commits", || self.commits.get() >= wanted);
        self.peer.finish();
        (Self::PREFIX, self.commits.get())
    }
}
