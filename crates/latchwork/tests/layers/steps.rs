//! Keeping a test and its children in step.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::Duration;

use latchwork::testing::{Fate, arm};

use crate::support::{Child, HANG, Site, wait_until};

/// Counters with one meaning in every test. A child's own is at `EACH` plus its number.
pub const READY: u64 = 0;
pub const GO: u64 = 1;
pub const DONE: u64 = 2;
pub const WORK: u64 = 3;
pub const TALLY: u64 = 4;
pub const EACH: u64 = 100;

pub const MOMENT: Duration = Duration::from_millis(50);

impl Site {
    pub fn get(&self, counter: u64) -> u64 {
        self.counter(counter).load(SeqCst)
    }

    pub fn set(&self, counter: u64, value: u64) {
        self.counter(counter).store(value, SeqCst);
    }

    pub fn raise(&self, counter: u64) {
        self.counter(counter).fetch_add(1, SeqCst);
    }

    #[track_caller]
    pub fn reach(&self, counter: u64, value: u64) {
        wait_until(&format!("counter {counter} reaches {value}"), || self.get(counter) >= value);
    }

    /// Says that this child is ready, and keeps what it holds until the test says go.
    pub fn pause(&self) {
        self.raise(READY);
        self.reach(GO, 1);
    }

    /// Starts a child, and waits until it is ready.
    #[track_caller]
    pub fn start(&self, number: u64, work: fn(&Site, u64)) -> Child {
        let before = self.get(READY);
        let mut child = self.spawn(number, work);
        wait_until("a child is ready", || {
            let ended = child.ended();
            let ready = self.get(READY) > before;
            assert!(ready || ended.is_none(), "a child ended early: {ended:?}");
            ready
        });
        child
    }

    pub fn spawn_many(&self, count: u64, work: fn(&Site, u64)) -> Vec<Child> {
        (0..count).map(|number| self.spawn(number, work)).collect()
    }

    /// Keeps `alive` children at `work`, which raises `WORK` as it goes and ends on `DONE`. Kills one
    /// or several at a time, `kills` in all. Children are numbered from zero; returns how many ran.
    pub fn storm(&self, seed: u64, alive: u64, kills: u64, work: fn(&Site, u64)) -> u64 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut children: Vec<_> = (0..alive).map(|number| self.start(number, work)).collect();
        let mut started = alive;
        while started < alive + kills {
            sleep(Duration::from_micros(random.u64(..3000)));
            random.shuffle(&mut children);
            let victims = children.split_off(random.usize(1..children.len()));
            victims.iter().for_each(|victim| victim.signal(libc::SIGKILL));
            victims.into_iter().for_each(Child::kill);
            let enough = self.get(WORK) + 2 * alive;
            wait_until("the survivors carry on", || {
                assert!(children.iter_mut().all(|child| child.ended().is_none()), "a survivor failed");
                self.get(WORK) >= enough
            });
            while children.len() < alive as usize {
                children.push(self.start(started, work));
                started += 1;
            }
        }
        self.raise(DONE);
        finish(children);
        started
    }
}

impl Child {
    /// Waits until it has stopped itself at a kill point.
    #[track_caller]
    pub fn stopped(mut self) -> Self {
        wait_until("a child stops", || {
            assert_eq!(self.ended(), None, "a child missed its kill point");
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
            stat.rsplit_once(") ").unwrap().1.starts_with('T')
        });
        self
    }

    /// Checks that it is still at work after a moment.
    #[track_caller]
    pub fn blocked(mut self) -> Self {
        sleep(MOMENT);
        assert_eq!(self.ended(), None, "a child did not wait");
        self
    }
}

#[track_caller]
pub fn finish(children: Vec<Child>) {
    children.into_iter().for_each(Child::finish);
}

pub fn die_at(point: &str) {
    arm(point, 0, Fate::Kill);
}

pub fn stop_at(point: &str) {
    arm(point, 0, Fate::Stop);
}

pub fn die() -> ! {
    // SAFETY: raising a signal touches no memory.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!()
}

/// Runs `work`, which must panic.
pub fn panics(work: impl FnOnce()) {
    assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
}

/// Checks that `result` is an error whose message holds `words`.
#[track_caller]
pub fn fails_with<T: Debug>(result: latchwork::Result<T>, words: &str) -> latchwork::Error {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    error
}

/// A forked copy of this process.
pub struct Fork(libc::pid_t);

/// Runs `work` in a fork. Call it only from a child, where no other test's thread holds a lock.
pub fn fork(work: impl FnOnce()) -> Fork {
    // SAFETY: the only other thread is idle, and the fork ends without returning to the caller.
    unsafe {
        match libc::fork() {
            -1 => panic!("fork failed"),
            0 => {
                libc::alarm(HANG.as_secs() as u32);
                libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into())
            }
            pid => Fork(pid),
        }
    }
}

impl Fork {
    #[track_caller]
    pub fn finish(self) {
        let mut status = 0;
        // SAFETY: the id is our child's, and `status` outlives the call.
        assert_eq!(unsafe { libc::waitpid(self.0, &raw mut status, 0) }, self.0);
        assert_eq!(status, 0, "a fork failed");
    }
}

/// Flips a bit of a file.
pub fn flip(path: &std::path::Path, offset: u64) {
    use std::os::unix::fs::FileExt;
    let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
}
