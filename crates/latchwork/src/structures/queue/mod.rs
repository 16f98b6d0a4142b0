//! A work queue: the handle, and pushing.
//!
//! Rules:
//! 1. A push reads nothing. Its job's id comes from a shared counter that follows the clock, and never falls below the
//!    id of a job that the queue has.
//! 2. Only the holder of the queue's latch removes a row that is ready, delayed or failed.
//! 3. The row of a claim is removed by its holder, without the latch, or by a revision, which validates it.

mod claiming;
mod inspect;
mod job;
mod rows;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

pub use claiming::attend;
pub use inspect::{FailedJob, QueueStats, check};
pub use job::{Job, Unseen};

use self::claiming::Claiming;
use self::rows::{BODIES, Ticket, body_key, failed_key, id_in};
use super::rows::{durably, exclusively, glance, parse};
use crate::store::clock::check_time;
use crate::store::{Waiting, commit};
use crate::{Durability, Error, Result, Table, Transaction};

const DEFAULT_LEASE: Duration = Duration::from_secs(600);
const DEFAULT_MAX_ATTEMPTS: u32 = 10;

/// Jobs that any process may push, each of which one consumer at a time may claim. Made by [`Db::queue`](crate::Db::queue).
///
/// ```
/// # let directory = tempfile::tempdir().unwrap();
/// # let db = latchwork::Db::open(directory.path().join("app.db"))?;
/// let (photos, sizes) = (db.queue("photos")?, db.table("sizes")?);
/// photos.push("cat.jpg")?;
///
/// let job = photos.claim()?;
/// db.transact(|tx| {
///     tx.put(&sizes, job.value(), "640x480")?;
///     job.ack_in(tx) // the job is done if and only if its effect is stored
/// })?;
/// # Ok::<(), latchwork::Error>(())
/// ```
#[derive(Clone)]
pub struct Queue {
    rows: Table,
    lease: Duration,
    max_attempts: u32,
    /// The nonce of the region whose counter is known to be past this queue's ids. `SeqCst`, as the counter is.
    counter_checked_in: Arc<AtomicU64>,
}

impl Queue {
    pub(super) fn new(rows: Table) -> Self {
        Self {
            rows,
            lease: DEFAULT_LEASE,
            max_attempts: DEFAULT_MAX_ATTEMPTS,
            counter_checked_in: Arc::default(),
        }
    }

    /// The queue's name.
    pub fn name(&self) -> &str {
        self.rows.name()
    }

    #[cfg(feature = "async")]
    pub(crate) fn db(&self) -> &crate::Db {
        self.rows.db()
    }

    /// A handle to the same queue whose own pushes and acknowledgements have this durability.
    #[must_use]
    pub fn with_durability(&self, durability: Durability) -> Self {
        Self { rows: self.rows.with_durability(durability), ..self.clone() }
    }

    /// A handle whose claims end by themselves after `lease`, which is by default ten minutes. That is for a consumer that
    /// hangs: the job of one that dies returns at once.
    pub fn with_lease(&self, lease: Duration) -> Result<Self> {
        Ok(Self { lease: self.check_lease(lease)?, ..self.clone() })
    }

    /// A handle whose consumers keep a job aside, as [failed](Self::failed), if it is still unfinished after so many
    /// claims. By default that is ten.
    pub fn with_max_attempts(&self, count: u32) -> Result<Self> {
        if count == 0 {
            return Err(Error::invalid(
                self.rows.db().path(),
                "the most attempts is 0; allow a job at least one",
            ));
        }
        Ok(Self { max_attempts: count, ..self.clone() })
    }

    fn check_lease(&self, lease: Duration) -> Result<Duration> {
        if lease.is_zero() {
            return Err(Error::invalid(
                self.rows.db().path(),
                "the lease is 0; allow the time that a job may take",
            ));
        }
        check_time(self.rows.db().path(), "lease", lease)
    }

    /// Adds a job, and returns its id. See [`new_job`](Self::new_job) for other ways.
    pub fn push(&self, value: impl AsRef<[u8]>) -> Result<u64> {
        self.new_job(value.as_ref()).push()
    }

    /// A job to be pushed with a delay, with a priority, or in a transaction.
    pub fn new_job<'j>(&'j self, value: &'j (impl AsRef<[u8]> + ?Sized)) -> NewJob<'j> {
        NewJob { queue: self, value: value.as_ref(), delay: Duration::ZERO, priority: 0 }
    }

    /// Takes the first ready job of the highest priority, and sleeps until there is one.
    pub fn claim(&self) -> Result<Job> {
        Ok(self.begin_claim()?.wait(None)?.expect("a wait with no timeout ends with a job").into_job())
    }

    /// [`claim`](Self::claim), for at most `timeout`.
    pub fn claim_for(&self, timeout: Duration) -> Result<Option<Job>> {
        Ok(self.begin_claim()?.wait(Some(timeout))?.map(Unseen::into_job))
    }

    /// For this project's bindings.
    #[doc(hidden)]
    pub fn begin_claim(&self) -> Result<Waiting<Unseen>> {
        commit::check_writable(self.rows.db().engine()?)?;
        Waiting::new(self.rows.db(), self.rows.id(), Claiming { queue: self.clone(), unread: None })
    }

    /// The jobs that have had all their attempts, as of now, the oldest first.
    pub fn failed(&self) -> Result<impl Iterator<Item = Result<FailedJob>> + Send + Sync + use<>> {
        inspect::failed(self)
    }

    /// Makes a [failed](Self::failed) job ready, with all its attempts before it. False if there is none with this `id`.
    pub fn retry(&self, id: u64) -> Result<bool> {
        let order = self.next_number()?;
        self.take_failed(id, |transaction, ticket| {
            Ticket { order: order.into(), attempts: 0.into(), ..ticket }.file(transaction, &self.rows, false)
        })
    }

    /// Deletes a [failed](Self::failed) job. False if there is none with this `id`.
    pub fn discard(&self, id: u64) -> Result<bool> {
        self.take_failed(id, |transaction, _| transaction.delete(&self.rows, body_key(id)))
    }

    #[cfg(feature = "async")]
    pub(crate) async fn push_owned(&self, value: Vec<u8>, delay: Duration, priority: i32) -> Result<u64> {
        let queue = self.clone();
        crate::futures::call(self.db(), move || {
            NewJob { queue: &queue, value: &value, delay, priority }.push()
        })
        .await
    }

    fn take_failed(&self, id: u64, then: impl Fn(&mut Transaction, Ticket) -> Result<()>) -> Result<bool> {
        durably(&self.rows, |transaction| {
            let Some(ticket) = transaction.get(&self.rows, failed_key(id))? else { return Ok(false) };
            transaction.delete(&self.rows, failed_key(id))?;
            then(transaction, parse(&self.rows, &ticket)?).map(|()| true)
        })
    }

    /// Deletes every job, in one commit. The claims on any end with [`Error::ClaimLost`].
    pub fn clear(&self) -> Result<()> {
        exclusively(&self.rows, || self.rows.clear())
    }

    /// Counts the jobs, by reading a short row of each.
    pub fn stats(&self) -> Result<QueueStats> {
        inspect::stats(&self.rows)
    }

    /// The values of the first `limit` ready jobs, in the order of their claims. For this project's bindings.
    #[doc(hidden)]
    pub fn ready_values(&self, limit: usize) -> Result<Vec<Vec<u8>>> {
        inspect::ready_values(&self.rows, limit)
    }

    /// Rule 1. Each is higher than all before it.
    fn next_number(&self) -> Result<u64> {
        let engine = self.rows.db().engine()?;
        let (last, nonce) = (&engine.structures.words.last_job, engine.region.nonce());
        if self.counter_checked_in.load(SeqCst) != nonce {
            let mut bodies = glance(self.rows.db())?.prefix(&self.rows, BODIES);
            last.fetch_max(bodies.next_key_only(true)?.and_then(id_in).unwrap_or(0), SeqCst);
            self.counter_checked_in.store(nonce, SeqCst);
        }
        let after = |last: u64| engine.clock.now().0.max(last + 1);
        let mut number = 0;
        let _ = last.fetch_update(SeqCst, Relaxed, |last| {
            number = after(last);
            Some(number)
        });
        Ok(number)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("db", &self.rows.db().path()).field("name", &self.name()).finish()
    }
}

/// A job that is yet to be pushed. Made by [`Queue::new_job`].
#[derive(Clone, Copy, Debug)]
#[must_use = "a job does nothing until it is pushed"]
pub struct NewJob<'j> {
    queue: &'j Queue,
    value: &'j [u8],
    delay: Duration,
    priority: i32,
}

impl NewJob<'_> {
    /// It becomes ready this long after it is pushed, and then takes its place as if it had just been.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Ready jobs of a higher priority are claimed first. By default it is 0.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Adds the job in a commit of its own, and returns its id.
    pub fn push(self) -> Result<u64> {
        let mut transaction = self.queue.rows.db().begin()?;
        transaction.set_durability(self.queue.rows.durability());
        let id = self.push_in(&mut transaction)?;
        transaction.commit().map(|()| id)
    }

    /// [`push`](Self::push), as a future.
    #[cfg(feature = "async")]
    pub async fn push_async(self) -> Result<u64> {
        self.queue.push_owned(self.value.to_vec(), self.delay, self.priority).await
    }

    /// Adds the job if `transaction` commits, and returns its id. This never makes it conflict.
    pub fn push_in(self, transaction: &mut Transaction) -> Result<u64> {
        let rows = &self.queue.rows;
        let delay = check_time(rows.db().path(), "delay", self.delay)?;
        let id = self.queue.next_number()?;
        let order = if delay.is_zero() { id } else { rows.db().engine()?.clock.after(delay).0 };
        let ticket =
            Ticket { id: id.into(), order: order.into(), priority: self.priority.into(), attempts: 0.into() };
        transaction.put(rows, body_key(id), self.value)?;
        let filed = ticket.file(transaction, rows, !delay.is_zero());
        // The caller may commit all the same.
        filed.map(|()| id).or_else(|error| transaction.delete(rows, body_key(id)).and(Err(error)))
    }
}
