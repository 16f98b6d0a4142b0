//! Electing one thread among many processes, and the next when it dies, with no polling.
//!
//! It is a robust futex: the word holds its owner's thread id, and when that thread ends, however
//! it does, the kernel clears the id and wakes one sleeper. See the kernel's `robust-futex-ABI`.
//!
//! Rules:
//! 1. While any candidate lives, one is elected or has been woken. Whoever leaves a word with no
//!    owner wakes the next, and for a candidate that dies the kernel does.
//! 2. Each alert also wakes one candidate, who takes over if the alert goes unheard. So a stopped
//!    process does not keep the office, and a kernel that loses a dead candidate's wake-up does no harm.
//! 3. Two may be elected at once, for that reason or since ids repeat across PID namespaces. The work
//!    must bear that.
//! 4. The word is the thread's pending operation and in no list, so shared memory holds no pointer.

use std::num::NonZeroU32;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, OWNER_DIED, WAITERS};

use super::sync::{self, MILLISECOND};

const THREAD_ID: u32 = !(WAITERS | OWNER_DIED);
const TIME_TO_HEAR: u64 = 50 * MILLISECOND;
const EVERYONE: u32 = i32::MAX as u32;

#[repr(C)]
pub struct Election {
    /// Relaxed: it guards no data.
    owner: AtomicU32,
    /// How often the elected thread has been alerted.
    alerts: AtomicU32,
    /// What it last found that count to be. Relaxed: it only decides whether to take over.
    heard: AtomicU32,
}

/// Picks a few of the candidates, so that one can be woken without all the others.
#[derive(Clone, Copy)]
pub struct Channel(NonZeroU32);

impl Channel {
    pub fn random() -> Self {
        Self(NonZeroU32::new(1 << (super::random() % 32)).unwrap_or(NonZeroU32::MIN))
    }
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
    /// Zero until it is elected.
    thread: u32,
    _registered: Box<RobustList>,
}

impl Election {
    /// Sleeps until the calling thread is elected, or finds that it should `give_up` after a
    /// [`wake`](Self::wake). The thread must be the library's own: it loses the C library's list.
    pub fn stand(&self, channel: Channel, give_up: impl Fn() -> bool) -> Option<Term<'_>> {
        let mut list =
            Box::new(RobustList { first: std::ptr::null(), futex_offset: 0, pending: &self.owner });
        list.first = &raw const *list;
        let is_robust = register(&raw const *list);
        let mut term = Term { election: self, thread: 0, _registered: list };
        // An alert that the elected thread had not heard, and when we saw that.
        let mut unheard = None;
        // Where the kernel reports no deaths, as under an emulator, everyone does the work.
        while is_robust && term.thread == 0 {
            if give_up() {
                return None;
            }
            let (seen, thread) = (self.owner.load(Relaxed), rustix::thread::gettid().as_raw_pid() as u32);
            let alerts = self.alerts.load(Relaxed);
            if seen & THREAD_ID == 0 || unheard.is_some_and(|(alert, since)| self.is_ignored(alert, since)) {
                if self.owner.compare_exchange(seen, thread | WAITERS, Relaxed, Relaxed).is_ok() {
                    term.thread = thread;
                }
                unheard = None;
                continue;
            }
            let newest = (!self.has_heard(alerts)).then(|| (alerts, sync::now()));
            unheard = unheard.filter(|&(alert, _)| !self.has_heard(alert)).or(newest);
            let deadline =
                unheard.and_then(|(_, since)| Duration::from_nanos(since + TIME_TO_HEAR).try_into().ok());
            // Every error (a changed word, a signal, the deadline) means "look again".
            let _ = futex::wait_bitset(&self.owner, Flags::empty(), seen, deadline.as_ref(), channel.0);
        }
        Some(term)
    }

    fn has_heard(&self, alert: u32) -> bool {
        // The counts wrap.
        self.heard.load(Relaxed).wrapping_sub(alert).cast_signed() >= 0
    }

    fn is_ignored(&self, alert: u32, since: u64) -> bool {
        !self.has_heard(alert) && sync::now() >= since + TIME_TO_HEAR
    }

    /// Wakes the candidate on `channel`, unless it is only about to sleep, and whoever is elected.
    pub fn wake(&self, channel: Channel) {
        let _ = futex::wake_bitset(&self.owner, Flags::empty(), EVERYONE, channel.0);
        self.wake_elected();
    }

    /// Has the elected thread look again.
    pub fn alert(&self) {
        self.wake_elected();
        let _ = futex::wake(&self.owner, Flags::empty(), 1);
    }

    fn wake_elected(&self) {
        // Pairs with the load in `Term::alerts`: it sees what we did before, or does not sleep.
        self.alerts.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.alerts, Flags::empty(), EVERYONE);
    }
}

impl Term<'_> {
    /// The token to [`sleep`](Self::sleep) with, taken before looking for work.
    pub fn alerts(&self) -> u32 {
        // Pairs with the addition in `wake_elected`.
        let alerts = self.election.alerts.load(SeqCst);
        self.election.heard.store(alerts, Relaxed);
        alerts
    }

    /// Whether another has taken over.
    pub fn is_over(&self) -> bool {
        self.thread != 0 && self.election.owner.load(Relaxed) != self.thread | WAITERS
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
        let _ = owner.compare_exchange(self.thread | WAITERS, 0, Relaxed, Relaxed);
        // We may have been the one woken, to take over or to watch an alert.
        let _ = futex::wake(owner, Flags::empty(), 1);
        register(std::ptr::null());
    }
}

fn register(list: *const RobustList) -> bool {
    // SAFETY: the kernel only keeps the address, and reads the list when this thread ends. A `Term`
    // withdraws it before it frees the list, or lets go of the word.
    unsafe { libc::syscall(libc::SYS_set_robust_list, list, size_of::<RobustList>()) == 0 }
}
