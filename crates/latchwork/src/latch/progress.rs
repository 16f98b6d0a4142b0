//! Waiting on a latch without taking it: for it to be free, or for its holder to make progress.
//!
//! Rules:
//! 1. A value is published before anyone is woken, and with no watcher nobody touches the lists.
//! 2. The holder sets the value back to zero before it releases, so that no watcher takes it for
//!    the next holder's.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::list::{Waiting, Want};
use super::raw::{self, Entry, Mode, POISONED, RawLatch, WATCHED, is_free};
use super::{Guard, Ticket, order};
use crate::Result;
use crate::os::sync::{self, AtomicU64, fence};
use crate::shm::{Slot, Wait};

impl RawLatch {
    /// Takes the latch exclusively, or else waits until it has been released and returns `None`.
    pub fn acquire_or_wait<'r>(&'r self, mut wait: Wait<'r>) -> Result<Option<Guard<'r>>> {
        order::assert_may_wait(wait.client(), wait.group());
        order::note_rank(self, wait.group());
        let hold = self.hold(wait.client())?;
        if let Some(found) = hold.attempt(Mode::Exclusive, false) {
            return Ok(Some(Guard::new(hold, Mode::Exclusive, found)));
        }
        // Pairs with the release in `RawLatch::release`.
        let is_free = || is_free(self.state.load(Acquire));
        if is_free() {
            // It is kept for a waiter that has yet to run. Queue, rather than have the caller spin.
            let found = hold.contend(Mode::Exclusive, wait)?;
            return Ok(Some(Guard::new(hold, Mode::Exclusive, found)));
        }
        // A published value wakes us too, and is no reason to return.
        while !hold.watch(&mut wait, is_free)? && !is_free() {}
        Ok(None)
    }

    /// Waits until the writer's `value` is no longer `seen`, and returns it; or until there is no
    /// writer, and returns `None`.
    pub fn wait_for_progress(
        &self,
        value: &AtomicU64,
        seen: u64,
        wait: &mut Wait<'_>,
    ) -> Result<Option<u64>> {
        order::assert_may_wait(wait.client(), wait.group());
        let look = || {
            // Pairs with the releases in `RawLatch::release` and `set_poisoned`.
            let state = self.state.load(Acquire);
            // Pairs with the release in `publish`.
            let value = if state & POISONED != 0 { 0 } else { value.load(Acquire) };
            match raw::writer(state) {
                None => Some(None),
                Some(_) => (value != seen).then_some(Some(value)),
            }
        };
        let mut round = 0;
        loop {
            if let Some(outcome) = look() {
                return Ok(outcome);
            }
            if !sync::spin(&mut round) && self.hold(wait.client())?.watch(wait, || look().is_some())? {
                return Ok(None);
            }
        }
    }

    /// Sets the progress value, and wakes those who wait on it.
    pub fn publish(&self, writer: &Ticket<'_>, value: &AtomicU64, progress: u64) {
        debug_assert!(writer.mode() == Mode::Exclusive, "only a writer sets the progress value");
        // Pairs with the acquire in `wait_for_progress`.
        value.store(progress, Release);
        // Pairs with the fence in `watch`.
        fence(SeqCst);
        if self.state.load(Relaxed) & WATCHED != 0
            && let Some(mut lists) = self.lists_unless_stuck(writer.client())
        {
            lists.wake_watchers(false);
        }
    }

    /// Clears the poison, and the value that a dead writer may have left.
    #[inline(always)]
    pub fn forget_dead_writer(&self, writer: &Ticket<'_>, value: &AtomicU64) {
        debug_assert!(writer.mode() == Mode::Exclusive, "only a writer sets the progress value");
        // Pairs with the acquire in `wait_for_progress`.
        value.store(0, Release);
        self.set_poisoned(false);
    }
}

impl Entry<'_> {
    /// Sleeps among the watchers unless `is_over`. True if it was a release that woke us.
    fn watch(&self, wait: &mut Wait<'_>, is_over: impl Fn() -> bool) -> Result<bool> {
        let (latch, slot) = (self.latch, self.client.slot);
        let _waiting = Waiting::new(latch, self.client);
        match latch.lists_within(self.client, wait)? {
            Some(mut lists) => lists.join(Want::Watch, false),
            None => return Ok(false),
        }
        // Pairs with the fence in `publish`: either it sees our flag, or we see its value.
        fence(SeqCst);
        let mut slept = Ok(());
        while slot.is_queued() && slept.is_ok() && !is_over() {
            let ticked = wait.sleep(&slot.wake, Slot::QUEUED, latch.exclusive_holder());
            slept = ticked.and_then(|ticked| if ticked { self.check_other_handles() } else { Ok(()) });
        }
        let woken = !slot.is_queued() || !latch.lists(self.client).leave();
        // Relaxed: the waker stored it before the release that `is_queued` pairs with.
        slept.map(|()| woken && slot.wants.load(Relaxed) == Want::RELEASED)
    }
}
