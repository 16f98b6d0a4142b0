//! One consumer's look at a queue: return the jobs of the dead and the overdue, make ready those whose delay has ended,
//! and take the first.
//!
//! Rules:
//! 1. A commit that pushes jobs or gives them back wakes one consumer. One that takes a job and leaves another wakes the next.
//! 2. While a job is ready or claimed and any consumer sleeps, the alarm is set. So is it for the first job that is delayed.

use std::collections::HashMap;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::rows::{CLAIMED, Claim, DELAYED, READY, Ticket};
use super::{Queue, Unseen};
use crate::os::sync::shared_now;
use crate::shm::Owner;
use crate::store::engine::Engine;
use crate::store::signal::LOOK_EVERY;
use crate::store::waiting::{Goal, Look};
use crate::structures::rows::{glance, hastily, parse};
use crate::tree::Deadline;
use crate::{Error, Result, Snapshot, Table, Transaction};

/// One commit moves so many jobs.
const BATCH: usize = 32;
/// One look makes so many batches of delayed jobs ready before it takes one. Priorities hold among that many.
const MOST_BATCHES: usize = 512;
const MOST_BATCHES_IN_ATTEMPT: usize = 8;

pub struct Claiming {
    pub queue: Queue,
    /// A job that an attempt has claimed, and whose value it could not read.
    pub unread: Option<Unseen>,
}

/// What one commit under the latch came to.
enum Step {
    Claimed(Claim),
    /// Some delayed jobs have become ready.
    Promoted,
    Nothing {
        next_look: Option<u64>,
    },
}

impl Goal for Claiming {
    type Output = Unseen;

    fn look(&mut self, _is_last: bool) -> Result<Look<Unseen>> {
        loop {
            let mut job = match self.unread.take().map_or_else(|| self.claim(), |job| Ok(Look::Found(job)))? {
                Look::Found(job) => job,
                not_yet => return Ok(not_yet),
            };
            match job.load() {
                Ok(true) => return Ok(Look::Found(job)),
                Ok(false) => {}
                Err(Error::WouldBlock | Error::Damaged { .. })
                    if self.queue.rows.db().engine()?.region.is_in_attempt() =>
                {
                    self.unread = Some(job);
                    return Err(Error::WouldBlock);
                }
                // The claim counts, so that the job is set aside in the end.
                Err(error @ Error::Damaged { .. }) => {
                    return job.into_job().release(Duration::ZERO).and(Err(error));
                }
                Err(error) => return Err(error),
            }
        }
    }
}

impl Claiming {
    fn claim(&self) -> Result<Look<Unseen>> {
        let (queue, rows) = (&self.queue, &self.queue.rows);
        let engine = rows.db().engine()?;
        engine.watches.claim(rows.id()).revise_if_due(|| revise(engine, rows))?;
        let mut batches = 0;
        loop {
            match hastily(rows, |transaction| step(engine, queue, transaction, batches < MOST_BATCHES))? {
                Step::Promoted => batches += 1,
                Step::Nothing { next_look } => return Ok(Look::NotYet(next_look)),
                Step::Claimed(claim) => return Ok(Look::Found(Unseen::new(queue, claim))),
            }
            if batches > MOST_BATCHES_IN_ATTEMPT {
                engine.region.may_block()?;
            }
        }
    }
}

fn tickets(snapshot: &Snapshot, rows: &Table, state: &[u8], most: usize) -> Result<Vec<Ticket>> {
    let (mut entries, mut tickets) = (snapshot.prefix(rows, state), Vec::new());
    while tickets.len() < most
        && let Some((_, ticket)) = entries.next_ref().transpose()?
    {
        tickets.push(parse(rows, ticket)?);
    }
    Ok(tickets)
}

/// When the first delay ends.
fn first_due(snapshot: &Snapshot, rows: &Table) -> Result<Option<u64>> {
    Ok(tickets(snapshot, rows, DELAYED, 1)?.pop().map(|ticket| ticket.order.get()))
}

/// Rule 2, where no job is ready.
fn next_look(snapshot: &Snapshot, rows: &Table, first_due: Option<u64>) -> Result<Option<u64>> {
    let has_claims = snapshot.prefix(rows, CLAIMED).next_key()?.is_some();
    Ok(first_due.into_iter().chain(has_claims.then(|| shared_now() + LOOK_EVERY)).min())
}

/// Looks on behalf of the consumers that sleep, and returns when to look again.
pub fn attend(rows: &Table) -> Result<Option<u64>> {
    let engine = rows.db().engine()?;
    let signal = engine.watches.claim(rows.id());
    signal.revise_if_due(|| revise(engine, rows))?;
    let snapshot = glance(rows.db())?;
    let first_due = first_due(&snapshot, rows)?;
    if first_due.is_some_and(|due| due <= snapshot.time().0)
        || snapshot.prefix(rows, READY).next_key()?.is_some()
    {
        signal.notify_one();
        return Ok(Some(shared_now() + LOOK_EVERY));
    }
    next_look(&snapshot, rows, first_due)
}

fn step(engine: &Engine, queue: &Queue, transaction: &mut Transaction, may_promote: bool) -> Result<Step> {
    let (rows, snapshot) = (&queue.rows, transaction.snapshot().clone());
    let (now, first_due) = (snapshot.time().0, first_due(&snapshot, rows)?);
    // A queue must drain on a full disk.
    transaction.use_reserve();
    if may_promote && first_due.is_some_and(|due| due <= now) {
        for ticket in tickets(&snapshot, rows, DELAYED, BATCH)?.iter().filter(|ticket| ticket.order <= now) {
            transaction.delete(rows, ticket.delayed_key())?;
            transaction.put(rows, ticket.ready_key(), ticket.as_bytes())?;
        }
        return Ok(Step::Promoted);
    }
    let ready = tickets(&snapshot, rows, READY, 2)?;
    let Some(ticket) = ready.first() else {
        return Ok(Step::Nothing { next_look: next_look(&snapshot, rows, first_due)? });
    };
    let claim = Claim {
        ticket: Ticket { attempts: ticket.attempts.get().saturating_add(1).into(), ..*ticket },
        number: queue.next_number()?.into(),
        max_attempts: queue.max_attempts.into(),
        owner: Owner::current(&engine.region)?,
    };
    transaction.delete(rows, ticket.ready_key())?;
    transaction.put_until(rows, &claim.key(), claim.as_bytes(), engine.clock.after(queue.lease))?;
    if ready.len() > 1 {
        transaction.wake_consumer(rows.id());
    }
    Ok(Step::Claimed(claim))
}

/// Gives back the jobs whose consumers have gone, or whose leases have ended.
pub fn revise(engine: &Engine, rows: &Table) -> Result<()> {
    let (snapshot, mut deaths, mut ended) = (glance(rows.db())?, HashMap::new(), Vec::new());
    let mut claims = snapshot.prefix(rows, CLAIMED);
    while let Some((_, claim, lease_end)) = claims.next_with_deadline()? {
        let claim: Claim = parse(rows, claim)?;
        let is_dead = *deaths.entry(claim.owner).or_insert_with(|| claim.owner.is_dead(&engine.region));
        if is_dead || lease_end <= snapshot.time() {
            ended.push((claim, is_dead));
        }
    }
    for batch in ended.chunks(BATCH) {
        hastily(rows, |transaction| {
            let now = transaction.snapshot().time();
            for (claim, is_dead) in batch {
                let has_ended =
                    |(_, lease_end): (_, Deadline)| *is_dead || engine.clock.has_passed(lease_end, now);
                if transaction.get_with_deadline(rows, &claim.key())?.is_some_and(has_ended) {
                    claim.give_back(transaction, rows, None)?;
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}
