//! Making any of the package's blocking calls without blocking: as an attempt, and if that is refused, on a helper thread.

use std::cell::Cell;

use latchwork::{Db, Unblocked};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Future;
use crate::failure::Failure;
use crate::handle::Handle;
use crate::{callback, imports};

type Outcome = PyResult<Py<PyAny>>;

thread_local! {
    static IS_ON_HELPER: Cell<bool> = const { Cell::new(false) };
}

pub fn is_on_helper() -> bool {
    IS_ON_HELPER.get()
}

struct Call {
    function: Py<PyAny>,
    arguments: Py<PyTuple>,
}

impl Call {
    fn new(function: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> Self {
        Self { function: function.clone().unbind(), arguments: arguments.clone().unbind() }
    }

    /// `None` once the interpreter is exiting.
    fn make(self) -> Option<Outcome> {
        let was_on_helper = IS_ON_HELPER.replace(true);
        let outcome = Python::try_attach(|py| {
            callback::call(&self.function.into_bound(py), self.arguments.into_bound(py)).map(Bound::unbind)
        });
        IS_ON_HELPER.set(was_on_helper);
        outcome
    }

    async fn make_on_helper(self, db: Db, is_write: bool) -> latchwork::Result<Option<Outcome>> {
        Unblocked::begin(is_write, move || db.as_helper(|| self.make())).await?.await
    }
}

fn finish(py: Python<'_>, outcome: Option<Outcome>) -> Outcome {
    outcome.unwrap_or_else(|| Err(Failure::Abandoned.into_exception(py)))
}

/// `None` if it was refused.
fn try_call(function: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> Option<Outcome> {
    let py = function.py();
    let is_refusal =
        |error: &PyErr| imports::class(py, "WouldBlock").is_ok_and(|class| error.is_instance(py, &class));
    Some(callback::call(function, arguments.clone()).map(Bound::unbind))
        .filter(|outcome| !outcome.as_ref().is_err_and(is_refusal))
}

/// The result of `function(*arguments)`, if that needs no wait at all, and otherwise a future of it.
pub fn attempt(handle: &Handle, function: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> Outcome {
    let (py, db) = (function.py(), handle.db.get(function.py())?);
    let future = match db.attempt(|| try_call(function, arguments)).unwrap_or_default() {
        (Some(outcome), None) => {
            db.drop_without_blocking();
            return outcome;
        }
        (Some(outcome), Some(put_off)) => {
            let synced =
                Future::of_call(Some(db.clone()), async move { put_off.wait(&db).await }, |_, ()| outcome);
            Future { is_of_sync: true, ..synced }
        }
        (None, put_off) => {
            let (call, is_write) = (Call::new(function, arguments), latchwork::has_attempted_write());
            let kept = db.clone();
            let work = async move {
                if let Some(put_off) = put_off {
                    put_off.wait(&db).await?;
                }
                call.make_on_helper(db, is_write).await
            };
            Future::of_call(Some(kept), work, finish)
        }
    };
    future.into_py_any(py)
}

/// The result of a `function` that only makes a handle, or Python's `None` if that was refused.
pub fn attempt_only(handle: &Handle, function: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> Outcome {
    let (py, db) = (function.py(), handle.db.get(function.py())?);
    // A later commit that rests on it syncs it too.
    let (outcome, _unsynced) = db.attempt(|| try_call(function, arguments)).unwrap_or_default();
    db.drop_without_blocking();
    outcome.unwrap_or_else(|| Ok(py.None()))
}

/// A future of a call that is long, even if it never waits.
pub fn on_helper(
    handle: &Handle,
    function: &Bound<'_, PyAny>,
    arguments: &Bound<'_, PyTuple>,
    is_write: bool,
) -> PyResult<Future> {
    let db = handle.db.get(function.py())?;
    Ok(Future::of_call(Some(db.clone()), Call::new(function, arguments).make_on_helper(db, is_write), finish))
}

/// What a helper has made. If nobody takes it, a helper drops it, since that may close a database.
struct Made(Option<Outcome>);

impl Drop for Made {
    fn drop(&mut self) {
        if let Some(outcome) = self.0.take() {
            Unblocked::regardless(|| _ = Python::try_attach(|_| drop(outcome)));
        }
    }
}

/// Return a future of `function()`, which opens or closes a database. If it `must_finish`, no cancellation stops it.
#[pyfunction]
#[pyo3(name = "_unblock", signature = (function, *, must_finish=false))]
pub fn unblock(function: &Bound<'_, PyAny>, must_finish: bool) -> Future {
    let call = Call::new(function, &PyTuple::empty(function.py()));
    let make = || Made(call.make());
    let made = if must_finish { Unblocked::regardless(make) } else { Unblocked::begin(false, make) };
    Future::of_call(None, async { Ok(made.await) }, |py, mut made| finish(py, made.0.take()))
}
