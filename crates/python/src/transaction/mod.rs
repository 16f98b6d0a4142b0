//! Transactions: those that the user ends, and those that `transact` runs.

mod steps;

use std::mem::replace;
use std::sync::Arc;

use latchwork::Durability;
use pyo3::prelude::*;

pub use steps::AsyncAttempts;

use crate::failure::{Failure, invalid};
use crate::futures::Future;
use crate::greenlets::Attempts;
use crate::handle::Handle;
use crate::scope::Scope;
use crate::source::{Shared, Source};
use crate::table::Table;
use crate::{callback, gil};

/// Reads and writes, over any tables, that take effect together or not at all.
///
/// It sees the database as of its beginning, with its own writes. As a context manager it commits,
/// or rolls back on an exception.
#[pyclass(module = "latchwork", frozen, mapping, extends = Scope)]
pub struct Transaction {
    handle: Arc<Handle>,
    shared: Arc<Shared>,
    /// Whether it is `transact` that ends it.
    is_managed: bool,
}

impl Transaction {
    pub fn begin<'py>(
        py: Python<'py>,
        main: &Table,
        durability: Option<Durability>,
    ) -> PyResult<Bound<'py, Self>> {
        let mut transaction = main.handle.call(py, |db| Ok(db.begin()?))?;
        durability.inspect(|&durability| transaction.set_durability(durability));
        Self::wrap(py, main, transaction, false)
    }

    fn wrap<'py>(
        py: Python<'py>,
        main: &Table,
        transaction: latchwork::Transaction,
        is_managed: bool,
    ) -> PyResult<Bound<'py, Self>> {
        let shared = Shared::new(main.handle.registry.keep(py, transaction));
        let handle = Arc::clone(&main.handle);
        let main = main.seen_through(Source::Transaction(Arc::clone(&shared)));
        Bound::new(py, Scope::over(main).add_subclass(Self { handle, shared, is_managed }))
    }

    /// Has `work` use the library's transaction.
    pub fn lend<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut latchwork::Transaction) -> PyResult<T>,
    ) -> PyResult<T> {
        work(&mut *self.shared.borrow(py)?)
    }

    fn take(&self, py: Python<'_>) -> PyResult<latchwork::Transaction> {
        Ok(self.shared.transaction.borrow_alone(py, "transaction")?.into_inner())
    }

    fn check_unmanaged(&self, py: Python<'_>) -> PyResult<()> {
        match self.is_managed {
            true => {
                Err(invalid(py, "`transact` ends this transaction; return to commit, or raise to roll back"))
            }
            false => Ok(()),
        }
    }
}

#[pymethods]
impl Transaction {
    /// Make the writes visible together, and end the transaction.
    ///
    /// Raise ConflictError, having written nothing, if a key or range that it read has changed.
    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        self.check_unmanaged(py)?;
        let caller = self.handle.before_commit(py).inspect_err(|_| self.shared.transaction.end(py))?;
        let transaction = self.shared.borrow(py)?.into_inner();
        self.handle.commit_as(py, caller, || {
            // It may have any number of writes.
            gil::release();
            Ok(transaction.commit()?)
        })
    }

    /// For `aio`: return once no other thread is using it.
    fn _wait_until_unused(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.borrow(py).map(drop)
    }

    /// For `aio`: `commit`, as a future.
    fn _begin_commit(&self, py: Python<'_>) -> PyResult<Future> {
        self.check_unmanaged(py)?;
        let (db, transaction) = (self.handle.db.get(py)?, self.take(py)?);
        Ok(Future::of_call(Some(db), transaction.commit_async(), |py, ()| Ok(py.None())))
    }

    /// For `aio`: whether it has ended.
    fn _has_ended(&self, py: Python<'_>) -> bool {
        self.shared.transaction.has_ended(py)
    }

    /// For `aio`: `rollback`, even of one that `transact` runs.
    fn _end(&self, py: Python<'_>) {
        self.shared.transaction.end(py);
    }

    /// Forget the writes, and end the transaction. If it has ended, do nothing.
    fn rollback(&self, py: Python<'_>) -> PyResult<()> {
        self.check_unmanaged(py).map(|()| self.shared.transaction.end(py))
    }

    fn __enter__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        this.get().check_unmanaged(this.py())?;
        drop(this.get().shared.borrow(this.py())?);
        Ok(this)
    }

    #[pyo3(signature = (kind, _error, _traceback, /))]
    fn __exit__(
        &self,
        py: Python<'_>,
        kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if kind.is_none() && !self.shared.transaction.has_ended(py) {
            self.commit(py)
        } else {
            self.rollback(py)
        }
    }
}

/// Calls `function` with a transaction until that commits or the function raises.
pub fn transact(
    main: &Table,
    function: &Bound<'_, PyAny>,
    durability: Option<Durability>,
) -> PyResult<Py<PyAny>> {
    let (py, function) = (function.py(), function.as_unbound());
    // Python's objects stay out here, so that none is dropped without the lock.
    let (mut outcome, mut attempts) = (Ok(py.None()), Attempts::default());
    let finished = main.handle.write(py, |db| {
        let caller = gil::caller();
        let finished = db.transact(|transaction| {
            durability.inspect(|&durability| transaction.set_durability(durability));
            // Python may keep what it is given, so it gets the transaction itself, in exchange.
            let stand_in = db.begin()?;
            gil::holding(|py| {
                outcome = attempt(py, main, replace(transaction, stand_in), transaction, |lent| {
                    attempts.run(py, &main.handle, caller, || callback::call(function.bind(py), (lent,)))
                });
                if outcome.is_ok() { Ok(()) } else { Err(Failure::Abandoned) }
            })
        });
        match finished {
            Err(Failure::Abandoned) => Ok(()),
            other => other,
        }
    });
    attempts.end(py);
    finished.and(outcome)
}

/// Lends `transaction` to `function`, then puts it in `home`.
fn attempt<'py>(
    py: Python<'py>,
    main: &Table,
    transaction: latchwork::Transaction,
    home: &mut latchwork::Transaction,
    function: impl FnOnce(&Bound<'py, Transaction>) -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Py<PyAny>> {
    let lent = Transaction::wrap(py, main, transaction, true)?;
    let returned = function(&lent);
    let shared = &lent.get().shared;
    let recovered = match gil::is_in_handler() {
        // To end it, the library might wait for the disk, and the thread's slot is in use.
        true => Err(Failure::Reentered.into_exception(py)),
        false => shared.borrow(py).map(|loan| *home = loan.into_inner()),
    };
    shared.transaction.end(py);
    let returned = returned?;
    // Their bodies have not run, so the transaction would seem to succeed and do nothing.
    let kind = returned.get_type();
    if ["coroutine", "generator", "async_generator"].contains(&kind.name()?.to_str()?)
        && kind.module()? == "builtins"
    {
        return Err(pyo3::exceptions::PyTypeError::new_err(format!(
            "the function given to `transact` returned a {}, which would run after the commit; use a plain function",
            kind.name()?
        )));
    }
    recovered.map(|()| returned.unbind())
}
