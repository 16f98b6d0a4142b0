//! `transact`, for work that awaits.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::mpsc;

use super::call;
use super::relay::Relay;
use crate::store::scopes::{Kind, Scope};
use crate::{Db, Error, Result, Transaction};

const CONFLICTS_BEFORE_RELAY: u32 = 3;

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
        if let Some(transaction) = self.transaction.take() {
            let _ = self.home.send(transaction);
        }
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
            && let Some(relay) = Relay::queue_for(&self.db).await
        {
            let first = self.relay.insert(relay).next().await?;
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
        relay.give_back(transaction, keep_writes);
        self.next = relay.next().await?;
        if self.next.is_some() { Err(Error::Conflict) } else { Ok(()) }
    }
}
