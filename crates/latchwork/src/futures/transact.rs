//! `transact`, for work that awaits.
//!
//! A turn belongs to a thread. So after a few conflicts, a helper runs the blocking `transact`, and *relays* each of its
//! transactions to the task.
//!
//! Rules:
//! 1. A process has one relay at a time, so that helpers are left for the calls that its work makes.
//! 2. Tasks queue for it. While its work takes long, they go on without it, since that work may be waiting for one of them.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem::{replace, take};
use std::ops::{Deref, DerefMut};
use std::pin::{Pin, pin};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Poll, ready};
use std::time::Duration;

use super::call;
use crate::os::fork::ProcessLocal;
use crate::os::helpers::Unblocked;
use crate::os::oneshot::Oneshot;
use crate::store::scopes::{Kind, Scope};
use crate::{Db, Error, Pending, Result, Transaction};

const CONFLICTS_BEFORE_RELAY: u32 = 3;
const PATIENCE: Duration = Duration::from_millis(50);

impl Db {
    /// [`transact`](Self::transact), for `work` that awaits. If the future is dropped, the commit takes effect whole or not
    /// at all.
    ///
    /// Write `work` as `async |mut tx| { ... }`. It may borrow, but not mutably.
    // An `AsyncFnMut(&mut Transaction)` would be simpler, but the compiler cannot prove its future to be `Send`.
    pub async fn transact_async<T, E, F>(&self, mut work: impl FnMut(LentTransaction) -> F) -> Result<T, E>
    where
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        let (mut attempts, (home, returned)) = (Attempts::new(self), mpsc::channel());
        loop {
            let lent = LentTransaction { transaction: Some(attempts.begin().await?), home: home.clone() };
            let outcome = {
                let (engine, mut running) = (self.engine()?, pin!(work(lent)));
                poll_fn(|context| {
                    let _inside = Scope::enter(&engine.region, Kind::Transact);
                    running.as_mut().poll(context)
                })
                .await
            };
            let kept = |_| {
                Error::invalid(
                    self.path(),
                    "the work of `transact_async` has kept its transaction; let go of that as it ends",
                )
            };
            let transaction = returned.try_recv().map_err(kept)?;
            match attempts.end(transaction, outcome.is_ok()).await {
                Err(Error::Conflict) => {}
                ended => return ended.map_err(E::from).and(outcome),
            }
        }
    }
}

/// The [`Transaction`] that [`Db::transact_async`] lends to its work.
#[derive(Debug)]
pub struct LentTransaction {
    /// `None` only as this is dropped.
    transaction: Option<Transaction>,
    home: mpsc::Sender<Transaction>,
}

impl Deref for LentTransaction {
    type Target = Transaction;

    fn deref(&self) -> &Transaction {
        self.transaction.as_ref().expect("the loan is not over")
    }
}

impl DerefMut for LentTransaction {
    fn deref_mut(&mut self) -> &mut Transaction {
        self.transaction.as_mut().expect("the loan is not over")
    }
}

impl Drop for LentTransaction {
    fn drop(&mut self) {
        // If the future has been dropped, this rolls it back.
        let _ = self.transaction.take().map(|transaction| self.home.send(transaction));
    }
}

/// The transactions of one `transact`. For this project's bindings: not a stable API.
pub struct Attempts {
    db: Db,
    conflicts: u32,
    relay: Option<Relay>,
    /// The one that the relay gave after a conflict.
    next: Option<Transaction>,
}

impl Attempts {
    /// Begins nothing yet.
    pub fn new(db: &Db) -> Self {
        Self { db: db.clone(), conflicts: 0, relay: None, next: None }
    }

    /// The transaction for the next run of the work.
    pub async fn begin(&mut self) -> Result<Transaction> {
        if let Some(transaction) = self.next.take() {
            return Ok(transaction);
        }
        if self.conflicts >= CONFLICTS_BEFORE_RELAY
            && let Some(permit) = Permit::queue().await
        {
            let first = self.relay.insert(Relay::start(&self.db, permit)).next().await?;
            return Ok(first.expect("a `transact` runs its work before it ends well"));
        }
        let db = self.db.clone();
        call(&self.db, move || Transaction::new(&db, true)).await
    }

    /// Ends that transaction. After [`Error::Conflict`], the work must run again.
    pub async fn end(&mut self, transaction: Transaction, keep_writes: bool) -> Result<()> {
        let Some(relay) = &mut self.relay else {
            self.conflicts = self.conflicts.saturating_add(1);
            return transaction.end_async(keep_writes).await;
        };
        // If the helper has gone, its outcome says why.
        let _ = relay.returns.send((transaction, keep_writes));
        self.next = relay.next().await?;
        if self.next.is_some() { Err(Error::Conflict) } else { Ok(()) }
    }
}

struct Relay {
    lent: Arc<Oneshot<Transaction>>,
    returns: mpsc::Sender<(Transaction, bool)>,
    ended: Unblocked<Result<Pending<Result<()>>>>,
}

impl Relay {
    fn start(db: &Db, permit: Permit) -> Self {
        let (db, lent, (returns, returned)) = (db.clone(), Arc::new(Oneshot::default()), mpsc::channel());
        let lender = Arc::clone(&lent);
        let ended = Unblocked::begin(move || {
            // `None` rolls back without an error of the library's.
            let relay = |transaction: &mut Transaction| -> Result<(), Option<Error>> {
                lender.send(replace(transaction, db.begin()?));
                loop {
                    match returned.recv_timeout(PATIENCE) {
                        Ok((back, keep_writes)) => {
                            *transaction = back;
                            return if keep_writes { Ok(()) } else { Err(None) };
                        }
                        Err(RecvTimeoutError::Timeout) => permit.dismiss_queue(),
                        Err(RecvTimeoutError::Disconnected) => return Err(None),
                    }
                }
            };
            db.as_helper(|| db.transact(relay).or_else(|error| error.map_or(Ok(()), Err)))
        });
        Self { lent, returns, ended }
    }

    /// The next transaction, or `None` once the `transact` has ended well.
    async fn next(&mut self) -> Result<Option<Transaction>> {
        let next = poll_fn(|context| match self.lent.poll(context) {
            Poll::Ready(transaction) => Poll::Ready(Ok(transaction)),
            Poll::Pending => Poll::Ready(Err(ready!(Pin::new(&mut self.ended).poll(context)))),
        });
        match next.await {
            Ok(transaction) => Ok(Some(transaction)),
            Err(ended) => ended?.await?.map(|()| None),
        }
    }
}

/// The right to the process's relay.
struct Permit(&'static Mutex<Queue>);

#[derive(Default)]
struct Queue {
    is_taken: bool,
    tasks: VecDeque<Weak<Oneshot<Option<Permit>>>>,
}

fn lock(queue: &Mutex<Queue>) -> MutexGuard<'_, Queue> {
    queue.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Permit {
    /// `None` by rule 2.
    async fn queue() -> Option<Self> {
        static QUEUE: ProcessLocal<Mutex<Queue>> = ProcessLocal::new();
        let (queue, answer) = (QUEUE.get_or_make(Mutex::default), Arc::new(Oneshot::default()));
        {
            let mut state = lock(queue);
            if !replace(&mut state.is_taken, true) {
                return Some(Self(queue));
            }
            state.tasks.push_back(Arc::downgrade(&answer));
        }
        poll_fn(|context| answer.poll(context)).await
    }

    fn dismiss_queue(&self) {
        let tasks = take(&mut lock(self.0).tasks);
        tasks.iter().filter_map(Weak::upgrade).for_each(|task| task.send(None));
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = lock(self.0);
        let next = std::iter::from_fn(|| state.tasks.pop_front()).find_map(|task| task.upgrade());
        state.is_taken = next.is_some();
        drop(state);
        next.inspect(|task| task.send(Some(Self(self.0))));
    }
}
