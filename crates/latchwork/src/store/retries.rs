//! Seeing a transaction through its conflicts.

use std::time::Instant;

use super::engine::Engine;
use super::reads::ReadSet;
use super::turn::HeldTurn;
use crate::os::sync;
use crate::shm::Client;
use crate::{Error, Result};

/// It queues for a turn after this many conflicts.
const CONFLICTS_BEFORE_TURN: u32 = 3;
/// A turn holds writers off, but not the clock.
const MOST_LOSSES_TO_DEADLINES: u32 = 50;

/// The attempts of one transaction. Dropping it ends its turn.
pub struct Retries<'e> {
    engine: &'e Engine,
    turn: Option<HeldTurn<'e>>,
    conflicts: u32,
    /// How many attempts in a row have outlasted a deadline that they read.
    losses_to_deadlines: u32,
    first_conflict: Option<Instant>,
    pause: u32,
    /// Of the last attempt.
    pub reads: ReadSet,
}

impl<'e> Retries<'e> {
    #[inline]
    pub fn new(engine: &'e Engine) -> Self {
        let reads = ReadSet::EMPTY;
        Self {
            engine,
            turn: None,
            conflicts: 0,
            losses_to_deadlines: 0,
            first_conflict: None,
            pause: 2,
            reads,
        }
    }

    /// After a conflict: gives the next attempt a better chance.
    pub fn prepare_another(&mut self) -> Result<()> {
        let engine = self.engine;
        let is_too_late = !engine.clock.is_before(self.reads.until);
        self.losses_to_deadlines = if is_too_late { self.losses_to_deadlines + 1 } else { 0 };
        if self.losses_to_deadlines == MOST_LOSSES_TO_DEADLINES {
            let reason = format!(
                "each of {MOST_LOSSES_TO_DEADLINES} attempts read a key that expired before it could commit; \
                 have the transaction read fewer keys that are about to expire"
            );
            return Err(Error::invalid(engine.path(), reason));
        }
        self.conflicts = self.conflicts.saturating_add(1);
        sync::spin(&mut self.pause);
        if self.turn.is_none() {
            let spent = self.first_conflict.get_or_insert_with(Instant::now).elapsed();
            if let Some(attempts) = self.conflicts.checked_sub(CONFLICTS_BEFORE_TURN) {
                self.turn = engine.turn.take(Client::current(&engine.region)?, attempts, spent)?;
            }
        }
        self.turn.take_if(|turn| !turn.renew(&self.reads.spans));
        Ok(())
    }
}
