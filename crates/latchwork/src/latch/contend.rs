//! Waiting for a latch, and waking those who do.
//!
//! Rules:
//! 1. To sleep: try, join the queue, look again, sleep. A release between the first try and the
//!    joining is seen by the second look; a later one sees the queue.
//! 2. Arrivals may overtake the queue, since handing over strictly would make every release a
//!    context switch. A waiter that woke and lost reserves the latch, at most once a millisecond.
//! 3. Whoever is woken clears `WAKING`, and if it gives up, wakes the next.
//! 4. A sleeper that the latch would admit at a tick stops waiting to be woken. But a reader never
//!    joins other readers ahead of a queued writer, who would starve.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::list::{Lists, Waiting, Want};
use super::raw::{self, Entry, Mode, QUEUED, RESERVED, RawLatch, WAKING, admits, is_free};
use super::{Guard, order};
use crate::os::kill_point;
use crate::os::sync::{self, MILLISECOND, PATIENT_ROUND};
use crate::shm::{Client, Slot, SlotId, Wait};
use crate::{Error, Result};

impl Entry<'_> {
    /// Takes the latch however long it takes, and returns the state that it found.
    #[cold]
    #[inline(never)]
    pub(super) fn contend(self, mode: Mode, wait: Wait<'_>) -> Result<u32> {
        Ok(self.contend_while(mode, wait, &|| true)?.unwrap_or_default())
    }

    fn contend_while(
        &self,
        mode: Mode,
        mut wait: Wait<'_>,
        wanted: &dyn Fn() -> bool,
    ) -> Result<Option<u32>> {
        let _waiting = Waiting::new(self.latch, self.client);
        let mut woken = false;
        loop {
            // A holder that takes the latch again and again goes fastest if we seldom look.
            let mut round = PATIENT_ROUND;
            if !woken {
                sync::spin(&mut round);
            }
            loop {
                if let Some(found) = self.attempt(mode, woken) {
                    return Ok(Some(found));
                }
                // Relaxed: a hint. A reserved latch will not be ours, however long we spin.
                let reserved = !woken && self.latch.state.load(Relaxed) & RESERVED != 0;
                if reserved || !sync::spin(&mut round) {
                    break;
                }
            }
            match self.latch.lists_within(self.client, &mut wait) {
                Ok(Some(lists)) => self.enqueue(lists, mode, woken),
                Ok(None) if wanted() => continue,
                given_up => {
                    if woken {
                        // As `give_up` would, but those in the queue are left to their ticks.
                        // Pairs with the subtraction in `RawLatch::release`.
                        self.latch.state.fetch_and(!(RESERVED | WAKING), AcqRel);
                    }
                    return given_up.map(|_| None);
                }
            }
            kill_point!("latch.queued");
            let slept = self.sleep(mode, &mut wait, wanted);
            if !matches!(slept, Ok(true)) {
                self.give_up();
                return slept.map(|_| None);
            }
            woken = true;
        }
    }

    fn enqueue(&self, mut lists: Lists<'_>, mode: Mode, lost: bool) {
        let (latch, state) = (self.latch, &self.latch.state);
        lists.join(if mode == Mode::Shared { Want::Read } else { Want::Write }, lost);
        // Readers that overlap never leave the latch free, so a writer stops new ones at once.
        let seen = state.load(Relaxed);
        let behind_readers = mode == Mode::Exclusive && !is_free(seen) && raw::writer(seen).is_none();
        if behind_readers || lost && latch.may_reserve() {
            state.fetch_or(RESERVED, Relaxed);
        }
        if lost {
            // Ordered against the subtraction in `RawLatch::release`, like the flag in `join`.
            state.fetch_and(!WAKING, AcqRel);
        }
        // The second look. If the latch came free, we do what its releaser would have done.
        latch.wake_queue(&mut lists);
    }

    /// Returns once we are out of the queue, with the right to try ahead of arrivals; or false
    /// once the latch is no longer `wanted`.
    fn sleep(&self, mode: Mode, wait: &mut Wait<'_>, wanted: &dyn Fn() -> bool) -> Result<bool> {
        let (slot, state) = (self.client.slot, &self.latch.state);
        while slot.is_queued() {
            let ticked = wait.sleep(&slot.wake, Slot::QUEUED, self.latch.obstacle(self.client, mode))?;
            if !ticked {
                continue;
            }
            if !wanted() {
                return Ok(false);
            }
            self.check_other_handles()?;
            // Relaxed: hints. Whoever was woken ahead of us may be stopped, or dead.
            let seen = state.load(Relaxed);
            let admitted = admits(seen, mode, true);
            if admitted || raw::writer(seen).is_none() && seen & RESERVED == 0 {
                let mut lists = self.latch.lists(self.client);
                if admitted && (is_free(seen) || lists.first_want() != Some(Want::Write)) {
                    lists.leave();
                } else if slot.is_queued() {
                    state.fetch_or(RESERVED, Relaxed);
                }
            }
        }
        Ok(true)
    }

    /// Fails if this thread waits for itself, having opened the file twice.
    pub(super) fn check_other_handles(&self) -> Result<()> {
        match self.client.any_other_slot(|slot| raw::names(slot, self.name)) {
            true => Err(Error::AlreadyHeld { path: self.client.region.path().into() }),
            false => Ok(()),
        }
    }

    fn give_up(&self) {
        let mut lists = self.latch.lists(self.client);
        let was_woken = !lists.leave();
        // The reservation may be ours. If it is another's, that one will make it again.
        // Pairs with the subtraction in `RawLatch::release`.
        self.latch.state.fetch_and(!(RESERVED | if was_woken { WAKING } else { 0 }), AcqRel);
        self.latch.wake_queue(&mut lists);
    }
}

impl RawLatch {
    /// Takes the latch, unless at some tick of the wait it is no longer `wanted`. It pauses before
    /// its first try, so it suits a client that has just lost a race for the latch.
    pub fn acquire_while<'r>(
        &'r self,
        wait: Wait<'r>,
        mode: Mode,
        wanted: &dyn Fn() -> bool,
    ) -> Result<Option<Guard<'r>>> {
        order::assert_may_wait(wait.client(), wait.group());
        order::note_rank(self, wait.group());
        let hold = self.hold(wait.client())?;
        let found = hold.contend_while(mode, wait, wanted)?;
        Ok(found.map(|found| Guard::new(hold, mode, found)))
    }

    /// Who keeps `client` out, where that is known: the writer that holds the latch or, for a
    /// reader, whoever is first in the queue.
    pub(super) fn obstacle(&self, client: Client<'_>, mode: Mode) -> Option<SlotId> {
        self.exclusive_holder().or_else(|| {
            // Relaxed: a hint.
            let first = SlotId(self.queue.load(Relaxed));
            (mode == Mode::Shared && first.0 != 0 && first != client.id).then_some(first)
        })
    }

    /// Whether a millisecond has passed since the last reservation. The list lock is held.
    fn may_reserve(&self) -> bool {
        let millisecond = (sync::shared_now() / MILLISECOND) as u16;
        self.reserved_at.swap(millisecond, Relaxed) != millisecond
    }

    /// Wakes whoever a release concerns.
    #[cold]
    pub(super) fn wake(&self, client: Client<'_>) {
        let Some(mut lists) = self.lists_unless_stuck(client) else { return };
        // If another holds the latch by now, a watcher may have come for that holder, and must not
        // be told of a release. Pairs with the release in `RawLatch::release`.
        lists.wake_watchers(is_free(self.state.load(Acquire)));
        self.wake_queue(&mut lists);
    }

    /// Wakes the first writer, or the first run of readers, if the latch would admit them.
    fn wake_queue(&self, lists: &mut Lists<'_>) {
        let Some(want) = lists.first_want() else { return };
        let mode = if want == Want::Read { Mode::Shared } else { Mode::Exclusive };
        let wake = |state| {
            (state & (QUEUED | WAKING) == QUEUED && admits(state, mode, true)).then_some(state | WAKING)
        };
        // Pairs with the subtraction in `RawLatch::release`: a holder that we see here sees the queue.
        if self.state.fetch_update(AcqRel, Acquire, wake).is_ok() {
            lists.wake_first();
            while want == Want::Read && lists.first_want() == Some(Want::Read) {
                lists.wake_first();
            }
        }
    }
}
