//! Sleeping. Every sleep ends at a tick, at which the sleeper can notice a death, a timeout or a Ctrl-C.

use std::time::Duration;

use super::activity::Activity;
use super::client::Client;
use super::slot::{SlotId, WaitGroup};
use crate::os::sync::{self, AtomicU32, MILLISECOND, SECOND, now};
use crate::{Error, Result};

const SHORTEST_TICK: u64 = 5 * MILLISECOND;
const TICK_PER_CLIENT: u64 = MILLISECOND / 10;

/// One wait, of any number of sleeps. It costs nothing until the first.
pub struct Wait<'r> {
    client: Client<'r>,
    group: WaitGroup,
    timeout: Option<Duration>,
    /// When the first sleep began, or zero.
    began: u64,
    next_tick: u64,
    /// Whether it waits for an event rather than for another client, so that nobody is to blame.
    idle: bool,
    reported: bool,
}

impl<'r> Wait<'r> {
    #[inline]
    pub fn new(client: Client<'r>, group: WaitGroup) -> Self {
        let timeout = client.region.settings.wait_limits.timeout;
        Self { client, group, timeout, began: 0, next_tick: 0, idle: false, reported: false }
    }

    pub fn within(mut self, timeout: Option<Duration>) -> Self {
        self.timeout = timeout;
        self
    }

    /// Makes this a wait for an event, which may rightly never come.
    pub fn idle(mut self) -> Self {
        self.idle = true;
        self
    }

    pub fn group(&self) -> WaitGroup {
        self.group
    }

    pub fn client(&self) -> Client<'r> {
        self.client
    }

    /// Sleeps while `word` holds `expected`, or less long. True if a tick has passed, after which
    /// the caller should doubt that anyone is going to wake it.
    pub fn sleep(&mut self, word: &AtomicU32, expected: u32, holder: Option<SlotId>) -> Result<bool> {
        self.pass_time(holder, |nanos| sync::futex_wait(word, expected, nanos))
    }

    /// Sleeps a moment, for a change that nobody announces.
    pub fn nap(&mut self) -> Result<bool> {
        self.pass_time(None, |nanos| sync::nap(nanos.min(MILLISECOND / 5)))
    }

    pub fn waited(&self) -> Duration {
        Duration::from_nanos(if self.began == 0 { 0 } else { now() - self.began })
    }

    fn pass_time(&mut self, holder: Option<SlotId>, sleep: impl FnOnce(u64)) -> Result<bool> {
        let (region, slot) = (self.client.region, self.client.slot);
        region.may_block()?;
        let time = now();
        if self.began == 0 {
            (self.began, self.next_tick) = (time, time + self.tick(time, time));
        }
        // The deadline and the ticks are absolute, so a stream of signals postpones neither.
        let deadline =
            self.timeout.map_or(u64::MAX, |timeout| self.began.saturating_add(sync::nanos(timeout)));
        if time >= deadline {
            region.reaper().check_liveness(holder);
            let holder = holder.and_then(|slot| Activity(region).pid_of(slot));
            return Err(Error::Timeout {
                path: region.path().into(),
                what: self.group.name,
                waited: self.waited(),
                holder,
            });
        }
        if time < self.next_tick {
            slot.show_sleep(Some(self.group).filter(|_| !self.idle), holder);
            sleep(self.next_tick.min(deadline) - time);
            slot.show_sleep(None, None);
            return Ok(false);
        }
        self.next_tick = time + self.tick(self.began, time);
        if region.settings.wait_limits.is_interrupted() {
            return Err(Error::Interrupted);
        }
        if !self.idle {
            // Without them no death could be noticed, and the wait might never end.
            region.expect_descriptors()?;
            region.reaper().check_liveness(holder);
            if time - self.began > SECOND && !std::mem::replace(&mut self.reported, true) {
                let holder = holder.and_then(|slot| Activity(region).pid_of(slot));
                tracing::warn!(path = %region.path().display(), what = self.group.name, holder, "long wait");
            }
        }
        Ok(true)
    }

    /// The time to the next tick. It grows with the clients, so that their ticks together stay
    /// rare, and with the wait so far.
    fn tick(&self, began: u64, time: u64) -> u64 {
        let region = self.client.region;
        if self.idle {
            return if region.settings.wait_limits.interrupt.is_some() { SECOND / 10 } else { SECOND };
        }
        let crowd = region.slots.used() as u64 * TICK_PER_CLIENT;
        SHORTEST_TICK + crowd + ((time - began) / 8).min(SECOND / 10)
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.began != 0 && !self.idle {
            self.client.slot.count_wait(self.group, now() - self.began);
        }
    }
}
