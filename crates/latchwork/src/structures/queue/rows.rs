//! The rows of a queue. A job has its body, and one row that says where it stands. Numbers in keys are big-endian.
//!
//! ```text
//! c, id, claim number        ->  Claim     it is held; the row's deadline is the end of the lease
//! d, order, id               ->  Ticket    it is delayed until the time `order`
//! f, id                      ->  Ticket    it has had all its attempts
//! j, id                      ->  the body
//! r, priority, order, id     ->  Ticket    it is ready; the highest priority sorts first
//! ```

use arrayvec::ArrayVec;
use zerocopy::little_endian::{I32, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::shm::Owner;
use crate::{Result, Table, Transaction};

pub const CLAIMED: &[u8] = b"c";
pub const DELAYED: &[u8] = b"d";
pub const FAILED: &[u8] = b"f";
pub const BODIES: &[u8] = b"j";
pub const READY: &[u8] = b"r";

pub type Key = ArrayVec<u8, 21>;

fn key(parts: &[&[u8]]) -> Key {
    parts.iter().copied().flatten().copied().collect()
}

pub fn body_key(id: u64) -> Key {
    key(&[BODIES, &id.to_be_bytes()])
}

pub fn failed_key(id: u64) -> Key {
    key(&[FAILED, &id.to_be_bytes()])
}

/// The id in the key of a body.
pub fn id_in(body_key: &[u8]) -> Option<u64> {
    Some(u64::from_be_bytes(body_key.strip_prefix(BODIES)?.try_into().ok()?))
}

/// All that is known of a job but its body.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Ticket {
    pub id: U64,
    /// When it became ready, or will, in nanoseconds since 1970. For a job that had no delay, that is its id.
    pub order: U64,
    pub priority: I32,
    /// How often it has been claimed.
    pub attempts: U32,
}

impl Ticket {
    pub fn ready_key(&self) -> Key {
        let rank = i32::MAX.abs_diff(self.priority.get());
        key(&[READY, &rank.to_be_bytes(), &self.order.get().to_be_bytes(), &self.id.get().to_be_bytes()])
    }

    pub fn delayed_key(&self) -> Key {
        key(&[DELAYED, &self.order.get().to_be_bytes(), &self.id.get().to_be_bytes()])
    }

    /// Makes the job ready, or delays it until its `order`. A consumer is woken either way, to set the alarm.
    pub fn file(&self, transaction: &mut Transaction, rows: &Table, is_delayed: bool) -> Result<()> {
        transaction.put(
            rows,
            if is_delayed { self.delayed_key() } else { self.ready_key() },
            self.as_bytes(),
        )?;
        transaction.wake_consumer(rows.id());
        Ok(())
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Claim {
    pub ticket: Ticket,
    /// Tells it from every other claim on the job.
    pub number: U64,
    /// That of the consumer's handle.
    pub max_attempts: U32,
    pub owner: Owner,
}

impl Claim {
    pub fn key(&self) -> Key {
        key(&[CLAIMED, &self.ticket.id.get().to_be_bytes(), &self.number.get().to_be_bytes()])
    }

    pub fn was_last_attempt(&self) -> bool {
        self.ticket.attempts >= self.max_attempts
    }

    /// Ends it unfinished. Unless the job has a time at which it is `due`, it takes its old place.
    pub fn give_back(&self, transaction: &mut Transaction, rows: &Table, due: Option<u64>) -> Result<()> {
        transaction.use_reserve();
        transaction.delete(rows, self.key())?;
        if self.was_last_attempt() {
            return transaction.put(rows, failed_key(self.ticket.id.get()), self.ticket.as_bytes());
        }
        Ticket { order: due.map_or(self.ticket.order, U64::new), ..self.ticket }.file(
            transaction,
            rows,
            due.is_some(),
        )
    }
}
