//! Waiting for a table to change.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::futures::{Future, IsOver, Running};
use crate::handle::{Handle, parse_timeout};
use crate::resource::Resource;
use crate::{gil, greenlets};

/// A wait comes out of the library this often, to run signal handlers and to notice a close.
const SLICE: Duration = Duration::from_millis(100);

/// Sleeps until a table changes. Made by `Table.watch`; each thread needs its own.
#[pyclass(module = "latchwork", frozen)]
pub struct Watcher {
    handle: Arc<Handle>,
    watcher: Arc<Resource<latchwork::Watcher>>,
    /// Those that a close must end. Locked only with the interpreter lock, and never while Python code runs.
    futures: Mutex<Vec<Weak<Resource<Running>>>>,
}

impl Watcher {
    pub fn new(py: Python<'_>, handle: &Arc<Handle>, watcher: latchwork::Watcher) -> Self {
        Self {
            handle: Arc::clone(handle),
            watcher: Arc::new(handle.registry.keep(py, watcher)),
            futures: Mutex::default(),
        }
    }
}

#[pymethods]
impl Watcher {
    /// Sleep until the table has changed since `watch`, or since the last wait that returned True.
    ///
    /// Return False if `timeout` seconds pass first. A commit that came to nothing may also end it.
    #[pyo3(signature = (timeout=None))]
    pub fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let (timeout, began) = (parse_timeout(py, timeout)?, Instant::now());
        if greenlets::would_hold_others_up(py, timeout)? {
            return greenlets::wait_for(py, self._begin_wait(py, None)?, timeout)?.is_truthy();
        }
        loop {
            let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(began.elapsed()));
            let changed = {
                let watcher = &mut *self.watcher.borrow_alone(py, "watcher")?;
                gil::call(py, || Ok(watcher.wait_for(left.min(SLICE))?))?
            };
            if changed || left <= SLICE {
                return Ok(changed);
            }
            py.check_signals()?;
        }
    }

    /// End it, from any thread. A wait that is under way, and any later one, raises ClosedError.
    pub fn close(&self, py: Python<'_>) {
        self.watcher.end(py);
        let futures = std::mem::take(&mut *self.futures.lock().unwrap_or_else(PoisonError::into_inner));
        futures.iter().filter_map(Weak::upgrade).for_each(|future| future.end(py));
    }

    /// `wait`, as a future. `timeout` is only checked.
    pub fn _begin_wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Future> {
        parse_timeout(py, timeout)?;
        let (changed, watcher) =
            (self.watcher.borrow_alone(py, "watcher")?.changed(), Arc::clone(&self.watcher));
        let wait = |is_over: IsOver| async move {
            let mut changed = pin!(changed);
            poll_fn(|context| match changed.as_mut().poll(context) {
                Poll::Pending if is_over.get() => Poll::Ready(Ok(false)),
                polled => polled.map_ok(|()| true),
            })
            .await
        };
        let future = Future::of_wait(py, &self.handle, wait, move |py, has_changed| {
            if has_changed {
                watcher.borrow_alone(py, "watcher")?.take_change();
            }
            Ok(has_changed)
        })?;
        let mut futures = self.futures.lock().unwrap_or_else(PoisonError::into_inner);
        futures.retain(|future| future.strong_count() > 0);
        futures.push(Arc::downgrade(&future.running));
        Ok(future)
    }
}
