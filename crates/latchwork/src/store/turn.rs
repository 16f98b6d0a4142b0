//! Turns: how a transaction that keeps losing conflicts gets to finish.
//!
//! Rules:
//! 1. While a transaction has the turn, each other commit that writes what it has read defers to it once,
//!    and for no longer than its budget, which doubles with each of its attempts.
//! 2. User code runs during a turn, so nobody waits for one whose budget is spent.
//! 3. The holder's own thread never waits for it, through any handle: that would stop the holder too.
//! 4. What it has read is known from its earlier attempts. If it keeps losing, its reads must differ each
//!    time, so whole tables count as read, and at last everything.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::read_filter::{Breadth, ReadFilter};
use crate::latch::{Guard, Mode, RawLatch};
use crate::latch_order::TURN;
use crate::os::kill_point;
use crate::os::sync::{self, AtomicU64, MILLISECOND, shared_now};
use crate::shm::{CacheLine, Client, Slot, Wait, shared_struct};
use crate::tree::Span;
use crate::{Error, Result};

const FIRST_BUDGET: u64 = 2 * MILLISECOND;
/// How far past its budget a turn is still queued for; its holder may merely be descheduled.
const GRACE: u64 = 200 * MILLISECOND;
const LOSSES_BEFORE_TABLES: u32 = 4;
const LOSSES_BEFORE_EVERYTHING: u32 = 8;

shared_struct! {
    pub struct Turn {
        /// When the holder's budget ends, or zero. Relaxed: turns only make conflicts rarer.
        until: CacheLine<AtomicU64>,
        /// How long that budget was, which bounds a wait if the clock steps back.
        budget: AtomicU64,
        latch: RawLatch,
        reads: ReadFilter,
    }
}

pub struct HeldTurn<'a> {
    turn: &'a Turn,
    budget: u64,
    /// How many of its attempts have lost though they kept within their budget.
    losses: u32,
    /// `None` only while it is dropped.
    held: Option<Guard<'a>>,
}

impl Turn {
    /// Queues for the turn. `None` if its holder is taking too long.
    pub fn take<'a>(&'a self, client: Client<'a>, attempts: u32) -> Result<Option<HeldTurn<'a>>> {
        if self.is_held_by_thread(client) {
            return Ok(None);
        }
        let is_moving = || match self.until.load(Relaxed) {
            0 => true,
            until => sync::is_within(shared_now(), until + GRACE, self.budget.load(Relaxed) + GRACE),
        };
        let held = match self.latch.acquire_while(Wait::new(client, TURN), Mode::Exclusive, &is_moving) {
            Err(Error::Timeout { .. }) => None,
            other => other?,
        };
        let budget = FIRST_BUDGET << attempts.min(8) >> 1;
        Ok(held.map(|held| {
            self.until.store(0, Relaxed);
            self.reads.clear();
            HeldTurn { turn: self, budget, losses: 0, held: Some(held) }
        }))
    }

    /// User code runs under no other latch, so whatever the thread holds through another handle is this.
    fn is_held_by_thread(&self, client: Client<'_>) -> bool {
        self.latch.is_held_by(client) || client.any_other_slot(Slot::has_holds)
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
        let time = shared_now();
        if !sync::is_within(time, until, self.budget.load(Relaxed)) || self.is_held_by_thread(client) {
            return Ok(());
        }
        let budget = Duration::from_nanos(until - time);
        let timeout = client.region.timeout().map_or(budget, |timeout| timeout.min(budget));
        match self.latch.acquire_or_wait(Wait::new(client, TURN).within(Some(timeout))) {
            // The turn has ended, perhaps by a death.
            Ok(Some(_held)) => self.until.store(0, Relaxed),
            Ok(None) | Err(Error::Timeout { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl HeldTurn<'_> {
    /// Begins an attempt, after one that read `last_reads`.
    pub fn renew(&mut self, last_reads: &[Span]) {
        self.losses += u32::from(shared_now() < self.turn.until.load(Relaxed));
        let breadth = match self.losses {
            ..LOSSES_BEFORE_TABLES => Breadth::Keys,
            LOSSES_BEFORE_TABLES..LOSSES_BEFORE_EVERYTHING => Breadth::Tables,
            _ => Breadth::Everything,
        };
        self.turn.reads.add(last_reads, breadth);
        self.budget = self.budget.saturating_mul(2).min(3600 * sync::SECOND);
        self.turn.budget.store(self.budget, Relaxed);
        self.turn.until.store(shared_now() + self.budget, Relaxed);
        kill_point!("turn.held");
    }
}

impl Drop for HeldTurn<'_> {
    fn drop(&mut self) {
        // User code may have forked, and the child must leave the parent's turn alone.
        match self.held.take() {
            Some(held) if held.client().region.is_inherited() => std::mem::forget(held),
            _held => self.turn.until.store(0, Relaxed),
        }
    }
}
