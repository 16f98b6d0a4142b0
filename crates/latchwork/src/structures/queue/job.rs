//! A job that has been claimed, and the ways in which its claim ends.

use std::fmt;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::Queue;
use super::rows::{Claim, Ticket, body_key};
use crate::store::Kind;
use crate::store::clock::check_time;
use crate::{Db, Error, Result, Table, Transaction};

/// A claim on one job of a [`Queue`].
///
/// The claim lasts until the job is acknowledged or given back, its lease ends, or this process dies or closes the
/// database. Dropping this handle does not end it. Once it has ended, each call here gives [`Error::ClaimLost`].
#[must_use = "a job that is not acknowledged is given to another consumer when its lease ends"]
pub struct Job {
    queue: Queue,
    claim: Claim,
    value: Vec<u8>,
}

impl Job {
    fn new(queue: &Queue, claim: Claim, value: Vec<u8>) -> Self {
        Self { queue: queue.clone(), claim, value }
    }

    /// What its push returned.
    pub fn id(&self) -> u64 {
        self.claim.ticket.id.get()
    }

    /// What was pushed.
    pub fn value(&self) -> &[u8] {
        &self.value
    }

    /// Leaves it with an empty value. For this project's bindings.
    #[doc(hidden)]
    pub fn take_value(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.value)
    }

    /// How often it has been claimed, counting this claim.
    pub fn attempts(&self) -> u32 {
        self.claim.ticket.attempts.get()
    }

    /// Deletes the job, which is done.
    pub fn ack(&self) -> Result<()> {
        let rows = &self.queue.rows;
        let mut transaction = while_claimed(rows, &self.claim)?;
        transaction.set_durability(rows.durability());
        self.delete(&mut transaction)?;
        transaction.commit()
    }

    /// Deletes the job if `transaction` commits, so that its effects and its end are one. If the claim has ended by
    /// then, the commit fails with [`Error::ClaimLost`].
    pub fn ack_in(&self, transaction: &mut Transaction) -> Result<()> {
        // First, so that not even a caller who ignores an error here can commit the effects.
        transaction.require_claim(&self.queue.rows, &self.claim.key())?;
        self.delete(transaction)
    }

    fn delete(&self, transaction: &mut Transaction) -> Result<()> {
        transaction.delete(&self.queue.rows, self.claim.key())?;
        transaction.delete(&self.queue.rows, body_key(self.id()))
    }

    /// Gives the job back unfinished, to be ready after `delay`. With none, it takes its old place in the queue. If this was
    /// its last attempt, it is kept aside as [failed](Queue::failed).
    pub fn release(&self, delay: Duration) -> Result<()> {
        let rows = &self.queue.rows;
        let (engine, delay) = (rows.db().engine()?, check_time(rows.db().path(), "delay", delay)?);
        let mut transaction = while_claimed(rows, &self.claim)?;
        self.claim.give_back(
            &mut transaction,
            rows,
            (!delay.is_zero()).then(|| engine.clock.after(delay).0),
        )?;
        transaction.commit()
    }

    /// Has the lease end so long from now.
    pub fn extend(&self, lease: Duration) -> Result<()> {
        let (rows, lease) = (&self.queue.rows, self.queue.check_lease(lease)?);
        let mut transaction = while_claimed(rows, &self.claim)?;
        transaction.use_reserve();
        transaction.put_until(
            rows,
            &self.claim.key(),
            self.claim.as_bytes(),
            rows.db().engine()?.clock.after(lease),
        )?;
        transaction.commit()
    }

    /// The same claim, without the value.
    #[cfg(feature = "async")]
    pub(crate) fn claim_only(&self) -> Self {
        Self::new(&self.queue, self.claim, Vec::new())
    }

    #[cfg(feature = "async")]
    pub(crate) fn db(&self) -> &Db {
        self.queue.rows.db()
    }
}

/// A job that has been claimed, and is put back as if it never had been unless it reaches its consumer. For this project's
/// bindings: not a stable API.
pub struct Unseen(Option<Job>);

impl Unseen {
    pub(super) fn new(queue: &Queue, claim: Claim) -> Self {
        Self(Some(Job::new(queue, claim, Vec::new())))
    }

    /// Reads its value. That waits until a `Durable` push is on disk. False if the queue has been cleared since.
    pub(super) fn load(&mut self) -> Result<bool> {
        let job = self.0.as_mut().expect("only its end takes its job");
        job.queue.rows.get_into(body_key(job.id()), &mut job.value)
    }

    /// Hands it to its consumer.
    pub fn into_job(mut self) -> Job {
        self.0.take().expect("only its end takes its job")
    }
}

impl Drop for Unseen {
    fn drop(&mut self) {
        let Some(Job { queue, claim, .. }) = self.0.take() else { return };
        let name = queue.name().to_owned();
        let put_back = move |db: &Db| {
            let rows = Table::new(db, Kind::Queue, &name);
            let mut transaction = while_claimed(&rows, &claim)?;
            transaction.use_reserve();
            transaction.delete(&rows, claim.key())?;
            let ticket =
                Ticket { attempts: claim.ticket.attempts.get().saturating_sub(1).into(), ..claim.ticket };
            ticket.file(&mut transaction, &rows, false)?;
            match transaction.commit() {
                Err(Error::ClaimLost) => Ok(()),
                other => other,
            }
        };
        // A forked child leaves it to its parent.
        if claim.owner.pid() == std::process::id() {
            queue.rows.db().do_promptly(put_back);
        }
    }
}

/// A transaction that commits only while `claim` lasts.
fn while_claimed(rows: &Table, claim: &Claim) -> Result<Transaction> {
    let mut transaction = Transaction::internal(rows.db())?;
    transaction.require_claim(rows, &claim.key())?;
    Ok(transaction)
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Job");
        fields.field("queue", &self.queue.name()).field("id", &self.id()).field("attempts", &self.attempts());
        fields.finish_non_exhaustive()
    }
}
