//! What every job of the store stands on: the region, the tree in it, and the ways to wake others.

use std::sync::Arc;

use super::alarms::Alarms;
use super::history::HistoryState;
use super::signal::{Alarm, Setting, Signal};
use super::watches::Watches;
use crate::Result;
use crate::log::{LogOwner, SharedLog};
use crate::os::election::{Candidate, Election};
use crate::os::sync::{MILLISECOND, shared_now};
use crate::shm::{CacheLine, Client, Mapped, Region};
use crate::tree::{Access, Deadline, Tree};

pub struct Storage {
    pub region: Arc<Region>,
    pub tree: Tree,
    pub supervisors: Mapped<CacheLine<Election>>,
    pub alarms: Mapped<CacheLine<Alarms>>,
    pub watches: Mapped<Watches>,
    pub history: Mapped<HistoryState>,
}

impl LogOwner for Storage {
    fn region(&self) -> &Region {
        &self.region
    }

    fn log(&self) -> &SharedLog {
        &self.tree.log
    }
}

impl Storage {
    pub fn candidate(&self) -> Candidate {
        Candidate::new(self.region.id())
    }

    /// For whoever begins work that must be finished even if it dies.
    pub fn alert_supervisor(&self) {
        self.supervisors.alert(self.candidate());
    }

    /// Has the supervisor ring `alarm` by `time`.
    pub fn set_alarm(&self, alarm: &Alarm, time: u64) {
        alarm.lower(time);
        self.expect_alarm(time);
    }

    /// For a client that has looked at the signal's topic since it had `seen` its alarm.
    pub fn replace_alarm(&self, signal: &Signal, seen: Setting, time: Option<u64>) {
        if !signal.is_shared() {
            signal.alarm.replace(seen, time);
        } else if let Some(time) = time {
            signal.alarm.lower(time);
        }
        time.inspect(|&time| self.expect_alarm(time));
    }

    /// Has expired keys swept soon after `deadline`. The commit that gives it has its position, or is over.
    pub fn set_sweep_alarm(&self, deadline: Deadline) {
        /// So that a sweep finds several.
        const SWEEP_DELAY: u64 = 250 * MILLISECOND;
        let time = deadline.0.saturating_add(SWEEP_DELAY);
        if self.alarms.sweep.load().time().is_none_or(|sooner| sooner > time) {
            self.set_alarm(&self.alarms.sweep, time);
        }
    }

    fn expect_alarm(&self, time: u64) {
        if self.alarms.expect(time, shared_now()) {
            self.alert_supervisor();
        }
    }

    /// This thread's access. The caller has checked that the region is not inherited.
    #[inline]
    pub fn access(&self) -> Result<Access<'_>> {
        Ok(self.tree.access(Client::current(&self.region)?))
    }

    /// Runs the library's own `work`, which does not count against `max_clients`.
    pub fn with_spare_access<T>(&self, work: impl FnOnce(Access<'_>) -> Result<T>) -> Result<T> {
        Client::with_spare(&self.region, |client| work(self.tree.access(client)))
    }
}
