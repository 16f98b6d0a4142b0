//! Turns: how a transaction that keeps losing conflicts gets to finish.
//!
//! Rules:
//! 1. While a transaction has the turn, each other commit that writes what it has read defers to it once,
//!    and for no longer than its budget, which doubles with each of its attempts.
//! 2. User code runs during a turn, so nobody waits for one whose budget is spent.
//! 3. The holder's own thread never waits for it, through any handle: that would stop the holder too.
//! 4. What it has read is known from its earlier attempts. If it keeps losing, its reads must differ each
//!    time, so whole tables count as read, and at last everything.
//! 5. Nobody queues behind an attempt that has run much longer than its own have. It tries without the turn.
//! 6. A holder whose budget is long spent may have hung, so another may borrow the turn without its latch.
//!    The holder takes it back with its next attempt.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::read_filter::{Breadth, ReadFilter};
use crate::latch::{Guard, Mode, RawLatch};
use crate::latch_order::TURN;
use crate::os::kill_point;
use crate::os::sync::{self, AtomicU32, AtomicU64, MILLISECOND, shared_now};
use crate::shm::{Activity, CacheLine, Client, Slot, SlotId, Wait, shared_struct};
use crate::tree::Span;
use crate::{Error, Result};

const FIRST_BUDGET: u64 = 2 * MILLISECOND;
const MOST_BUDGET: u64 = 7 * 24 * 3600 * sync::SECOND;
/// Until this far past its budget, a holder may merely be descheduled.
const GRACE: u64 = 200 * MILLISECOND;
/// Anyone queues behind an attempt for this long.
const LEAST_PATIENCE: u64 = 50 * MILLISECOND;
/// The end of a budget that is long spent.
const LONG_AGO: u64 = 1;
const LOSSES_BEFORE_TABLES: u32 = 4;
const LOSSES_BEFORE_EVERYTHING: u32 = 8;

shared_struct! {
    pub struct Turn {
        /// When the holder's budget ends, or zero. Relaxed: turns only make conflicts rarer.
        until: CacheLine<AtomicU64>,
        /// How long that budget was, which bounds a wait if the clock steps back.
        budget: AtomicU64,
        /// The slot of the client that has borrowed the turn, or zero. Writers sleep on it.
        borrower: AtomicU32,
        latch: RawLatch,
        reads: ReadFilter,
    }
}

pub struct HeldTurn<'a> {
    turn: &'a Turn,
    client: Client<'a>,
    /// What it last stored in the turn's `until`.
    until: u64,
    budget: u64,
    /// How many of its attempts have lost though they kept within their budget.
    losses: u32,
    /// `None` if the turn is borrowed.
    held: Option<Guard<'a>>,
}

impl Turn {
    /// Queues for the turn, for a transaction whose `attempts` so far have `spent` this long. `None` if its
    /// holder is taking too long.
    pub fn take<'a>(
        &'a self,
        client: Client<'a>,
        attempts: u32,
        spent: Duration,
    ) -> Result<Option<HeldTurn<'a>>> {
        if self.is_held_by_thread(client) {
            return Ok(None);
        }
        let patience = sync::nanos(spent).max(LEAST_PATIENCE);
        let is_worth_queuing = || match (self.until.load(Relaxed), self.budget.load(Relaxed)) {
            (0, _) => true,
            (until, budget) => !self.is_long_spent(until) && shared_now() + budget <= until + patience,
        };
        let held = match self.latch.acquire_while(Wait::new(client, TURN), Mode::Exclusive, &is_worth_queuing)
        {
            Err(Error::Timeout { .. }) => None,
            other => other?,
        };
        // With no budget yet, so that if we stop here it is soon long spent.
        let (seen, until) = (self.until.load(Relaxed), shared_now());
        let mut budget = FIRST_BUDGET << attempts.min(8) >> 1;
        if held.is_some() {
            self.until.store(until, Relaxed);
        } else if seen != 0 && self.is_long_spent(seen) && self.replace_until(seen, until) {
            // A borrower that outlasts its budget loses the turn, and with it what the budget had grown to.
            budget = budget.max(sync::nanos(spent / attempts.saturating_add(2)));
        } else {
            return Ok(None);
        }
        self.budget.store(0, Relaxed);
        self.reads.clear();
        Ok(Some(HeldTurn { turn: self, client, until, budget, losses: 0, held }))
    }

    fn replace_until(&self, old: u64, new: u64) -> bool {
        self.until.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }

    fn is_long_spent(&self, until: u64) -> bool {
        !sync::is_within(shared_now(), until + GRACE, self.budget.load(Relaxed) + GRACE)
    }

    /// User code runs under no other latch, so whatever the thread holds through another handle is this. A commit under
    /// the latch of a structure counts too, since that must wait for no user's code.
    fn is_held_by_thread(&self, client: Client<'_>) -> bool {
        client.slot.has_holds() || client.any_other_slot(Slot::has_holds)
    }

    /// For a commit that writes the keys from the first to the last of each of `written`.
    #[inline]
    pub fn defer<'k>(
        &self,
        client: Client<'_>,
        written: impl Iterator<Item = (&'k [u8], &'k [u8])>,
    ) -> Result<()> {
        match self.until.load(Relaxed) {
            until if until != 0 && self.reads.meets_any(written) => self.wait_until(client, until),
            _ => Ok(()),
        }
    }

    #[cold]
    fn wait_until(&self, client: Client<'_>, until: u64) -> Result<()> {
        let (time, borrower) = (shared_now(), SlotId(self.borrower.load(Relaxed) as _));
        let is_ours = || borrower == client.id || self.is_held_by_thread(client);
        if !sync::is_within(time, until, self.budget.load(Relaxed)) || is_ours() {
            return Ok(());
        }
        let budget = Duration::from_nanos(until - time);
        let timeout = client.region.timeout().map_or(budget, |timeout| timeout.min(budget));
        let wait = Wait::new(client, TURN).within(Some(timeout));
        let waited = if borrower.0 != 0 {
            self.wait_for_borrower(wait, borrower)
        } else {
            // If we get the latch, the turn has ended, perhaps by a death.
            self.latch.acquire_or_wait(wait).map(|held| _ = held.inspect(|_| self.until.store(0, Relaxed)))
        };
        match waited {
            Err(Error::Timeout { .. }) => Ok(()),
            other => other,
        }
    }

    /// Waits until it gives the turn up. To go on when only an attempt has ended would spoil its next.
    fn wait_for_borrower(&self, mut wait: Wait<'_>, borrower: SlotId) -> Result<()> {
        let word = u32::from(borrower.0);
        while self.borrower.load(Relaxed) == word {
            let until = self.until.load(Relaxed);
            let has_checked_liveness = wait.sleep(&self.borrower, word, Some(borrower))?;
            if has_checked_liveness && Activity(wait.client().region).pid_of(borrower).is_none() {
                self.end_loan(until);
            }
        }
        Ok(())
    }

    /// Does nothing unless the budget is still the one that lasts `until`.
    fn end_loan(&self, until: u64) {
        if self.replace_until(until, LONG_AGO) {
            self.borrower.store(0, Relaxed);
            sync::futex_wake(&self.borrower, u32::MAX);
        }
    }
}

impl HeldTurn<'_> {
    /// Begins an attempt, after one that read `last_reads`. False if the turn was borrowed, and has been taken.
    pub fn renew(&mut self, last_reads: &[Span]) -> bool {
        let turn = self.turn;
        self.losses += u32::from(self.until == turn.until.load(Relaxed) && shared_now() < self.until);
        self.budget = self.budget.saturating_mul(2).min(MOST_BUDGET);
        let until = shared_now() + self.budget;
        if self.held.is_some() {
            // The budget first: an end that is further off than the budget looks like a step of the clock.
            turn.budget.store(self.budget, Relaxed);
            turn.until.store(until, Relaxed);
        } else if turn.replace_until(self.until, until) {
            turn.budget.store(self.budget, Relaxed);
        } else {
            return false;
        }
        self.until = until;
        turn.borrower.store(if self.held.is_some() { 0 } else { self.client.id.0.into() }, Relaxed);
        let breadth = match self.losses {
            ..LOSSES_BEFORE_TABLES => Breadth::Keys,
            LOSSES_BEFORE_TABLES..LOSSES_BEFORE_EVERYTHING => Breadth::Tables,
            _ => Breadth::Everything,
        };
        turn.reads.add(last_reads, breadth);
        kill_point!("turn.held");
        true
    }
}

impl Drop for HeldTurn<'_> {
    fn drop(&mut self) {
        match self.held.take() {
            // User code may have forked, and the child must leave the parent's turn alone.
            held if self.client.region.is_inherited() => std::mem::forget(held),
            Some(_held) => self.turn.until.store(0, Relaxed),
            None => self.turn.end_loan(self.until),
        }
    }
}
