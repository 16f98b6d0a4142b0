//! Electing one thread among many processes, and the next when it dies, with no polling.
//!
//! It is a robust futex: the word holds its owner's thread id, and when that thread ends, however
//! it does, the kernel clears the id and wakes one sleeper. See the kernel's `robust-futex-ABI`.
//!
//! Rules:
//! 1. While any candidate lives, one is elected or has been woken. Whoever leaves a word with no
//!    owner wakes the next, and for a candidate that dies the kernel does.
//! 2. The elected thread may be stopped, which no kernel reports. So each alert also makes *deputies*
//!    of one or two candidates, outside the alerter's process. Each looks at the work once, a moment
//!    later, and takes the office if the alert has gone unheard.
//! 3. Two may be elected at once, for that reason or since ids repeat across PID namespaces. The work
//!    must bear that.
//! 4. The word is the thread's pending operation and in no list, so shared memory holds no pointer.

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, OWNER_DIED, WAITERS};

use super::sync;

const THREAD_ID: u32 = !(WAITERS | OWNER_DIED);
/// An alert that no deputy has taken up. The kernel sets this bit too, which does no harm.
const NEEDS_DEPUTY: u32 = OWNER_DIED;
/// One of them may be in the alerter's own process.
const WOKEN_BY_ALERT: u32 = 2;
const EVERYONE: u32 = i32::MAX as u32;

#[repr(C)]
pub struct Election {
    /// Candidates sleep on it. It guards no data, but for `NEEDS_DEPUTY`.
    owner: AtomicU32,
    /// How often the elected thread has been alerted. It sleeps on this.
    alerts: AtomicU32,
    /// What it last found that count to be. Relaxed: it only decides whether to take over.
    heard: AtomicU32,
    /// Always zero. Deputies sleep on it, out of the way of the next alert.
    deputies: AtomicU32,
    /// Who gave the last alert. Relaxed: `NEEDS_DEPUTY` orders it.
    alerter: AtomicU64,
}

/// One attachment, in its dealings with an election.
#[derive(Clone, Copy)]
pub struct Candidate {
    id: u64,
    /// Picks a few of the candidates, so that one can be woken without all the others.
    channel: NonZeroU32,
}

impl Candidate {
    /// `id` is random, and no other attachment has it.
    pub fn new(id: u64) -> Self {
        Self { id, channel: NonZeroU32::new(1 << (id >> 59)).unwrap_or(NonZeroU32::MIN) }
    }
}

/// What ends a candidate's sleep.
pub enum Role {
    Elected,
    /// With the count of alerts so far.
    Deputy(u32),
    GaveUp,
}

/// The kernel's `robust_list_head`.
#[repr(C)]
struct RobustList {
    first: *const RobustList,
    futex_offset: isize,
    pending: *const AtomicU32,
}

/// The calling thread's term, or its wait for one. It ends when this is dropped.
pub struct Term<'e> {
    election: &'e Election,
    candidate: Candidate,
    thread: u32,
    /// False where the kernel reports no deaths, as under an emulator. Everyone then does the work.
    is_robust: bool,
    /// Whether an alert may be ours to take up.
    is_woken: bool,
    _registered: Box<RobustList>,
}

impl Election {
    /// Makes the calling thread a candidate. It must be the library's own: it loses the C library's
    /// list. One that `has_stood` before may have left in the middle of a deputy's watch.
    pub fn stand(&self, candidate: Candidate, has_stood: bool) -> Term<'_> {
        let mut list =
            Box::new(RobustList { first: std::ptr::null(), futex_offset: 0, pending: &self.owner });
        list.first = &raw const *list;
        let (thread, is_robust) = (rustix::thread::gettid().as_raw_pid() as u32, register(&raw const *list));
        Term { election: self, candidate, thread, is_robust, is_woken: has_stood, _registered: list }
    }

    /// Wakes `candidate` in any role, unless it is only about to sleep.
    pub fn wake(&self, candidate: Candidate) {
        for word in [&self.owner, &self.deputies] {
            let _ = futex::wake_bitset(word, Flags::empty(), EVERYONE, candidate.channel);
        }
        self.wake_elected();
    }

    /// Has the elected thread look again, and a deputy after it.
    pub fn alert(&self, alerter: Candidate) {
        self.wake_elected();
        self.alerter.store(alerter.id, Relaxed);
        // Pairs with the load in `wait_for_role`. It also fails the sleep of one that has looked already.
        self.owner.fetch_or(NEEDS_DEPUTY, SeqCst);
        let _ = futex::wake(&self.owner, Flags::empty(), WOKEN_BY_ALERT);
    }

    fn wake_elected(&self) {
        // Pairs with the load in `Term::alerts`: it sees what we did before, or does not sleep.
        self.alerts.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.alerts, Flags::empty(), EVERYONE);
    }
}

// As a candidate.
impl Term<'_> {
    /// Sleeps until there is something to do, or it should `give_up` after an [`Election::wake`].
    pub fn wait_for_role(&mut self, give_up: impl Fn() -> bool) -> Role {
        let Election { owner, alerts, alerter, .. } = self.election;
        while !give_up() {
            // Pairs with the `fetch_or` in `alert`.
            let seen = owner.load(SeqCst);
            if !self.is_over() {
                return Role::Elected;
            }
            if seen & THREAD_ID == 0 {
                let _ = owner.compare_exchange(seen, self.thread | WAITERS, Relaxed, Relaxed);
                continue;
            }
            let is_called = std::mem::take(&mut self.is_woken) || seen & NEEDS_DEPUTY != 0;
            if is_called && alerter.load(Relaxed) != self.candidate.id {
                // Pairs with the `fetch_or` in `alert`: we see all that a later alerter did, or its bit stays.
                owner.fetch_and(!NEEDS_DEPUTY, SeqCst);
                return Role::Deputy(alerts.load(Relaxed));
            }
            // Every error (a changed word, a signal) means "look again".
            self.is_woken =
                futex::wait_bitset(owner, Flags::empty(), seen, None, self.candidate.channel).is_ok();
        }
        Role::GaveUp
    }

    /// A deputy's sleep. It lasts `time`, unless it should `give_up`.
    pub fn pause(&self, time: Duration, give_up: impl Fn() -> bool) {
        let end = sync::now() + sync::nanos(time);
        let (deadline, channel) = (Duration::from_nanos(end).try_into().ok(), self.candidate.channel);
        while sync::now() < end && !give_up() {
            let _ =
                futex::wait_bitset(&self.election.deputies, Flags::empty(), 0, deadline.as_ref(), channel);
        }
    }

    /// Takes the office, unless its holder has heard that many `alerts`.
    pub fn take_over_unless_heard(&self, alerts: u32) {
        // The counts wrap.
        if self.election.heard.load(Relaxed).wrapping_sub(alerts).cast_signed() < 0 {
            let take = |word: u32| Some(word & NEEDS_DEPUTY | self.thread | WAITERS);
            let _ = self.election.owner.fetch_update(Relaxed, Relaxed, take);
        }
    }
}

// As the elected thread.
impl Term<'_> {
    /// The token to [`sleep`](Self::sleep) with, taken before looking for work. `None` once another
    /// has taken over.
    pub fn alerts(&self) -> Option<u32> {
        // Pairs with the addition in `wake_elected`.
        let alerts = self.election.alerts.load(SeqCst);
        (!self.is_over()).then(|| self.election.heard.store(alerts, Relaxed)).map(|()| alerts)
    }

    fn is_over(&self) -> bool {
        self.is_robust && self.election.owner.load(Relaxed) & THREAD_ID != self.thread
    }

    /// Sleeps until an alert since `token`, for at most `timeout`, or less long.
    pub fn sleep(&self, token: u32, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let _ = futex::wait(&self.election.alerts, Flags::empty(), token, timeout.as_ref());
    }
}

impl Drop for Term<'_> {
    fn drop(&mut self) {
        let owner = &self.election.owner;
        let _ = owner.fetch_update(Relaxed, Relaxed, |word| (word & THREAD_ID == self.thread).then_some(0));
        // We may have been the one woken, to take over or as a deputy.
        let _ = futex::wake(owner, Flags::empty(), 1);
        register(std::ptr::null());
    }
}

fn register(list: *const RobustList) -> bool {
    // SAFETY: the kernel only keeps the address, and reads the list when this thread ends. A `Term`
    // withdraws it before it frees the list, or lets go of the word.
    unsafe { libc::syscall(libc::SYS_set_robust_list, list, size_of::<RobustList>()) == 0 }
}
