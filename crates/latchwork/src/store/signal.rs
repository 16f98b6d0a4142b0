//! A signal: the words on which clients wait for one topic, which is a table, a queue or some locks.
//!
//! Watchers are all woken. Those who wait for a job or a lock are woken one at a time, and an *alarm* covers for
//! what wakes nobody: a death, a time that comes, and a wake-up that went to a client who then died.
//!
//! Rules:
//! 1. Whoever is about to sleep has looked at the topic since it read the alarm, and replaces that with the time at
//!    which somebody must look next. Whoever sets an alarm changes its word, so no such replacement drops it.
//! 2. An alarm that is due has the supervisor's process *attend* to the topic: it looks on behalf of the sleepers, wakes one
//!    only if there is something for it, and replaces the alarm as in rule 1. Until then the alarm is repeated,
//!    and if that process is held up, a sleeper is woken to look for itself.
//! 3. Topics that find the table of signals full share one. All its sleepers are then woken, and each sets its own alarm.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::os::sync::{self, AtomicU32, AtomicU64, MILLISECOND, SECOND, shared_now};
use crate::shm::{EventCount, shared_struct};

/// While anyone waits for what another holds, somebody looks this often whether that one has died.
pub const LOOK_EVERY: u64 = 30 * MILLISECOND;
/// Revisions are at least so far apart, and take at most one part in this many of the time.
const LEAST_REST: u64 = 20 * MILLISECOND;
const REVISION_SHARE: u64 = 5;
/// The low bits of an alarm's word count its settings.
const SETTINGS: u64 = (1 << 12) - 1;

shared_struct! {
    /// A time at which something is due, or none. Every access is `SeqCst`; `alarms.rs` has the partners.
    pub struct Alarm {
        word: AtomicU64,
    }
}

/// An alarm's word at one moment.
#[derive(Clone, Copy)]
pub struct Setting(u64);

impl Setting {
    pub fn time(self) -> Option<u64> {
        Some(self.0 & !SETTINGS).filter(|&time| time != 0)
    }

    /// Rounded up, so that it is never early.
    fn next(self, time: Option<u64>) -> u64 {
        let rounded = time.map_or(0, |time| time.saturating_add(SETTINGS + 1) & !SETTINGS);
        rounded | self.0.wrapping_add(1) & SETTINGS
    }
}

impl Alarm {
    pub fn load(&self) -> Setting {
        Setting(self.word.load(SeqCst))
    }

    pub fn set(&self, time: Option<u64>) -> Setting {
        let (Ok(old) | Err(old)) =
            self.word.fetch_update(SeqCst, SeqCst, |word| Some(Setting(word).next(time)));
        Setting(Setting(old).next(time))
    }

    /// Sets it to `time`, unless it is set sooner.
    pub fn lower(&self, time: u64) {
        let lowered = |word| match Setting(word).time() {
            Some(sooner) if sooner <= time => Some(sooner | word.wrapping_add(1) & SETTINGS),
            _ => Some(Setting(word).next(Some(time))),
        };
        let _ = self.word.fetch_update(SeqCst, SeqCst, lowered);
    }

    /// Sets it to `time`; or only lowers it, if anyone has set it since it was `seen`.
    pub fn replace(&self, seen: Setting, time: Option<u64>) {
        if seen.time().or(time).is_some()
            && self.word.compare_exchange(seen.0, seen.next(time), SeqCst, SeqCst).is_err()
            && let Some(time) = time
        {
            self.lower(time);
        }
    }
}

shared_struct! {
    pub struct Signal {
        /// A prefix, or zero. It is set once. The exchange in `Watches::claim` pairs with the load in
        /// `Watches::find`, which follows the fence in `Notice::announce`.
        pub(super) topic: AtomicU64,
        pub(super) alarm: Alarm,
        /// No revision begins before this time. Relaxed: it only saves work.
        rests_until: AtomicU64,
        pub(super) event_count: EventCount,
        /// Relaxed: a wake-up that goes astray as this is set is made good by the alarm.
        is_shared: AtomicU32,
        /// Whether somebody has begun a commit that needs a wake-up, and has yet to give that. Relaxed: the latch of the
        /// locks orders it, and `owes_wake_up` is only a hint to take that.
        owed: AtomicU32,
    }
}

impl Signal {
    pub(super) fn share(&self) {
        self.is_shared.store(1, Relaxed);
    }

    pub(super) fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed) != 0
    }

    /// After an event has been counted.
    pub(super) fn wake_one(&self) {
        if self.is_shared() || !self.event_count.wake_one() {
            // If nobody was asleep, this spares later events the system call.
            self.notify_all();
        }
    }

    pub fn notify_one(&self) {
        if self.event_count.notify_some_without_waking() {
            self.wake_one();
        }
    }

    pub fn notify_all(&self) {
        self.event_count.notify_all_at_once();
    }

    /// Says whether a wake-up is owed from now on, and returns whether one was.
    pub fn owe_wake_up(&self, is_owed: bool) -> bool {
        self.owed.swap(is_owed.into(), Relaxed) != 0
    }

    pub fn owes_wake_up(&self) -> bool {
        self.owed.load(Relaxed) != 0
    }

    /// Wakes the sleeper with this `channel`, and one in 32 of the others.
    pub fn notify_channel(&self, channel: u64) {
        if self.event_count.notify_some_without_waking() {
            self.event_count.wake_channel(channel);
        }
    }

    /// Rules 2 and 3. Returns the alarm's next time.
    pub(super) fn ring_if_due(&self, now: u64, attend: impl Fn(u64) -> bool) -> Option<u64> {
        if self.alarm.load().time()? <= now {
            // It stays set while it rings, in case we die.
            let repeated = self.alarm.set(Some(now + LOOK_EVERY));
            if self.event_count.may_have_waiters() && !self.is_shared() {
                if !attend(self.topic.load(SeqCst)) {
                    self.notify_one();
                }
            } else {
                self.notify_all();
                // Any who sleep by now have looked since, and so have replaced it.
                self.alarm.replace(repeated, None);
            }
        }
        self.alarm.load().time()
    }

    /// Runs `revision`, which looks for the dead and the overdue, unless somebody has just done so.
    pub fn revise_if_due<E>(&self, revision: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        let (began, resting) = (shared_now(), self.rests_until.load(Relaxed));
        let is_ours = !sync::is_within(began, resting, SECOND)
            && self.rests_until.compare_exchange(resting, began + LEAST_REST, Relaxed, Relaxed).is_ok();
        if is_ours || self.is_shared() {
            // An attempt that fails is made again at once.
            revision().inspect_err(|_| self.rests_until.store(resting, Relaxed))?;
            let ended = shared_now();
            let rest = ((REVISION_SHARE - 1) * ended.saturating_sub(began)).clamp(LEAST_REST, 2 * LOOK_EVERY);
            self.rests_until.store(ended + rest, Relaxed);
        }
        Ok(())
    }
}
