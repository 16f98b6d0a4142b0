//! The library's futures as Python objects, which asyncio and gevent drive alike.
//!
//! Rules:
//! 1. A future is polled with the interpreter lock, and never blocks. Its waker touches nothing of Python's: it rings a [`Bell`].
//! 2. What it has found becomes a Python object only in the poll that returns it. Until then, closing it undoes that.
//! 3. Closing the database ends the futures that wait for a job, a lock or a change. Others go on to their end, as calls do.

mod bell;
mod calls;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use latchwork::Db;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

pub use bell::Bell;
pub use calls::{attempt, attempt_only, is_on_helper, on_helper, unblock};

use crate::failure::Failure;
use crate::gil;
use crate::greenlets::GreenletId;
use crate::handle::Handle;
use crate::resource::Resource;

type Finish = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Work = Pin<Box<dyn std::future::Future<Output = Finish> + Send>>;

/// Whether a wait's time is up. The interpreter lock orders the accesses.
#[derive(Clone, Default)]
pub struct IsOver(Arc<AtomicBool>);

impl IsOver {
    pub fn get(&self) -> bool {
        self.0.load(Relaxed)
    }
}

pub struct Running {
    work: Option<Work>,
    /// Of the last poll, if that was not the end.
    waker: Option<Waker>,
    /// Outlives the work's own handles, so that the database is never closed on an event loop's thread.
    db: Option<Db>,
}

impl Drop for Running {
    fn drop(&mut self) {
        // The work holds Python's objects.
        gil::keeping(GreenletId::MAIN, || self.work = None);
        self.db.take().into_iter().for_each(Db::drop_without_blocking);
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

/// A call or a wait that is under way.
#[pyclass(module = "latchwork", name = "_Future", frozen)]
pub struct Future {
    pub running: Arc<Resource<Running>>,
    is_over: Option<IsOver>,
    /// Whether it only waits for a sync, which begins with its first poll.
    #[pyo3(get)]
    is_of_sync: bool,
}

fn running<T: Send + 'static, R: for<'py> IntoPyObject<'py>>(
    db: Option<Db>,
    work: impl std::future::Future<Output = latchwork::Result<T>> + Send + 'static,
    finish: impl FnOnce(Python<'_>, T) -> PyResult<R> + Send + 'static,
) -> Running {
    let work = async move {
        let outcome = work.await;
        Box::new(|py: Python<'_>| {
            finish(py, outcome.map_err(|error| Failure::from(error).into_exception(py))?)?.into_py_any(py)
        }) as Finish
    };
    Running { work: Some(Box::pin(work)), waker: None, db }
}

impl Future {
    /// One whose result is what `finish` makes of that of `work`.
    pub fn of_call<T: Send + 'static, R: for<'py> IntoPyObject<'py>>(
        db: Option<Db>,
        work: impl std::future::Future<Output = latchwork::Result<T>> + Send + 'static,
        finish: impl FnOnce(Python<'_>, T) -> PyResult<R> + Send + 'static,
    ) -> Self {
        Self { running: Arc::new(Resource::new(running(db, work, finish))), is_over: None, is_of_sync: false }
    }

    /// The same, for a wait that a timeout or a close may end.
    pub fn of_wait<T: Send + 'static, R: for<'py> IntoPyObject<'py>, W>(
        py: Python<'_>,
        handle: &Handle,
        wait: impl FnOnce(IsOver) -> W,
        finish: impl FnOnce(Python<'_>, T) -> PyResult<R> + Send + 'static,
    ) -> PyResult<Self>
    where
        W: std::future::Future<Output = latchwork::Result<T>> + Send + 'static,
    {
        let (db, is_over) = (handle.db.get(py)?, IsOver::default());
        let running = handle.registry.keep(py, running(Some(db), wait(is_over.clone()), finish));
        Ok(Self { running: Arc::new(running), is_over: Some(is_over), is_of_sync: false })
    }
}

#[pymethods]
impl Future {
    /// Return the result; or else the future itself, and have `bell` rung with its `id` when it is worth another poll.
    fn poll(this: &Bound<'_, Self>, bell: &Bell) -> PyResult<Py<PyAny>> {
        let py = this.py();
        if gil::is_in_handler() {
            return Err(Failure::Reentered.into_exception(py));
        }
        let mut loan = this.get().running.borrow_alone(py, "call")?;
        let Running { work, waker, .. } = &mut *loan;
        let waker = waker.insert(bell.waker(this.as_ptr().addr()));
        let work = work.as_mut().expect("it has work until it is dropped");
        match gil::keeping(GreenletId::current(py), || work.as_mut().poll(&mut Context::from_waker(waker))) {
            Poll::Pending => Ok(this.clone().into_any().unbind()),
            Poll::Ready(finish) => {
                let mut ended = loan.into_inner();
                ended.waker = None;
                finish(py)
            }
        }
    }

    /// Have a wait end at its next poll, after a last look.
    fn expire(&self) {
        self.is_over.iter().for_each(|is_over| is_over.0.store(true, Relaxed));
    }

    /// Give it up, unless it has ended.
    fn close(&self, py: Python<'_>) {
        self.running.end(py);
    }
}
