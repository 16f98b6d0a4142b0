//! Having the supervisor ring alarms on time: those of the signals, and the one for sweeping expired keys.
//!
//! Rules:
//! 1. The supervisor forgets its next look before it reads the alarms, and a client sets its alarm before it reads
//!    that look. So either the supervisor finds the alarm, or the client alerts it.
//! 2. A look that is late is not relied on. The next alert then has a deputy take over.
//! 3. A term begins with a sweep, since the last may have ended in the middle of one.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::chores::Chores;
use super::signal::{Alarm, LOOK_EVERY};
use super::watches::Watches;
use crate::os::sync::{AtomicU32, MILLISECOND, SECOND, shared_now};
use crate::shm::shared_struct;

const LATE: u64 = 20 * MILLISECOND;
/// After an alarm has been set, the supervisor goes on looking for this long, which costs less than alerts would.
const LINGER: u64 = 200 * MILLISECOND;
/// In case the clock steps.
const LONGEST_SLEEP: u64 = 60 * SECOND;

shared_struct! {
    pub struct Alarms {
        /// Only the supervisor sets it.
        next_look: Alarm,
        /// When some keys have expired.
        pub sweep: Alarm,
        /// Whether any alarm has ever been set, and whether `sweep` has. `SeqCst`, as the alarms are.
        is_in_use: AtomicU32,
        has_deadlines: AtomicU32,
        /// Whether a signal's has been set since the last look. Relaxed: it only saves alerts.
        is_busy: AtomicU32,
    }
}

/// What the supervisor remembers through one term.
#[derive(Default)]
pub struct Watch {
    has_swept: bool,
    lingers_until: u64,
}

impl Alarms {
    /// For whoever has set an alarm to `time`. True if the supervisor must be alerted.
    pub fn expect(&self, time: u64, now: u64) -> bool {
        if self.is_in_use.load(SeqCst) == 0 {
            self.is_in_use.store(1, SeqCst);
        }
        if time <= now + 2 * LOOK_EVERY && self.is_busy.load(Relaxed) == 0 {
            self.is_busy.store(1, Relaxed);
        }
        let is_in_time = |look: u64| look <= time + MILLISECOND && now < look + LATE;
        !self.next_look.load().time().is_some_and(is_in_time)
    }

    /// Says that keys may have deadlines, so that rule 3 applies.
    pub fn note_deadlines(&self) {
        if self.has_deadlines.load(SeqCst) == 0 {
            self.has_deadlines.store(1, SeqCst);
            self.is_in_use.store(1, SeqCst);
        }
    }

    pub fn may_have_deadlines(&self) -> bool {
        self.has_deadlines.load(SeqCst) != 0
    }

    /// For the supervisor: rings what is due, and returns when to look again.
    pub fn ring(&self, watch: &mut Watch, watches: &Watches, chores: &Chores) -> Option<Duration> {
        if self.is_in_use.load(SeqCst) == 0 {
            return None;
        }
        self.next_look.set(None);
        let now = shared_now();
        let is_first_look = self.may_have_deadlines() && !std::mem::replace(&mut watch.has_swept, true);
        if is_first_look || self.sweep.load().time().is_some_and(|time| time <= now) {
            // The sweep sets it again.
            self.sweep.set(None);
            chores.start_sweep();
        }
        if self.is_busy.swap(0, Relaxed) != 0 {
            watch.lingers_until = now + LINGER;
        }
        let lingering = (now..=now + LINGER).contains(&watch.lingers_until).then_some(now + LOOK_EVERY);
        let signals =
            watches.signals().filter_map(|signal| signal.ring_if_due(now, |topic| chores.attend(topic)));
        let next = signals.chain(self.sweep.load().time()).chain(lingering).min()?.min(now + LONGEST_SLEEP);
        self.next_look.set(Some(next));
        Some(Duration::from_nanos(next.saturating_sub(shared_now())))
    }
}
