//! The steps of a `transact` whose function awaits. Each is a future, which gives the steps back with its result.

use latchwork::{Attempts, Durability, Error};
use pyo3::prelude::*;

use super::Transaction;
use crate::futures::Future;
use crate::resource::Resource;
use crate::table::Table;

/// The transactions of one `transact`. It serves for one step.
#[pyclass(module = "latchwork", name = "_Attempts", frozen)]
pub struct AsyncAttempts {
    attempts: Resource<Attempts>,
    main: Table,
    durability: Option<Durability>,
}

impl AsyncAttempts {
    pub fn new(py: Python<'_>, main: &Table, durability: Option<Durability>) -> PyResult<Self> {
        let attempts = Attempts::new(&main.handle.db.get(py)?);
        Ok(Self::around(py, attempts, main.clone(), durability))
    }

    fn around(py: Python<'_>, attempts: Attempts, main: Table, durability: Option<Durability>) -> Self {
        Self { attempts: main.handle.registry.keep(py, attempts), main, durability }
    }
}

#[pymethods]
impl AsyncAttempts {
    /// End the `last` transaction, if any. The future gives None if that was the end of all; and otherwise the
    /// attempts, and the transaction for the next run.
    #[pyo3(signature = (last=None, keep_writes=false))]
    fn step(&self, py: Python<'_>, last: Option<&Transaction>, keep_writes: bool) -> PyResult<Future> {
        let (db, main, durability) = (self.main.handle.db.get(py)?, self.main.clone(), self.durability);
        let last = last.map(|last| last.take(py)).transpose()?;
        let mut attempts = self.attempts.borrow_alone(py, "transaction")?.into_inner();
        let step = async move {
            if let Some(last) = last {
                match attempts.end(last, keep_writes).await {
                    Err(Error::Conflict) => {}
                    ended => return ended.map(|()| None),
                }
            }
            attempts.begin().await.map(|next| Some((attempts, next)))
        };
        Ok(Future::of_call(Some(db), step, move |py, next| {
            let Some((attempts, mut transaction)) = next else { return Ok(None) };
            durability.inspect(|&durability| transaction.set_durability(durability));
            let transaction = Transaction::wrap(py, &main, transaction, true)?.unbind();
            Ok(Some((Self::around(py, attempts, main, durability), transaction)))
        }))
    }

    /// Give the attempts up, and with them any turn.
    fn close(&self, py: Python<'_>) {
        self.attempts.end(py);
    }
}
