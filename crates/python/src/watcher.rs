//! Waiting for a table to change.

use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::gil;
use crate::handle::parse_timeout;
use crate::resource::Resource;

/// A wait comes out of the library this often, to run signal handlers and to notice a close.
const SLICE: Duration = Duration::from_millis(100);

/// Sleeps until a table changes. Made by `Table.watch`; each thread needs its own.
#[pyclass(module = "latchwork")]
pub struct Watcher(Resource<latchwork::Watcher>);

impl Watcher {
    pub fn new(watcher: Resource<latchwork::Watcher>) -> Self {
        Self(watcher)
    }
}

#[pymethods]
impl Watcher {
    /// Sleep until the table has changed since `watch`, or since the last wait that returned True.
    ///
    /// Return False if `timeout` seconds pass first. A commit that came to nothing may also end it.
    #[pyo3(signature = (timeout=None))]
    fn wait(&mut self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let (timeout, began) = (parse_timeout(py, timeout)?.unwrap_or(Duration::MAX), Instant::now());
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            let changed = {
                let watcher = &mut *self.0.borrow(py)?;
                gil::call(py, || Ok(watcher.wait_for(left.min(SLICE))?))?
            };
            if changed || left <= SLICE {
                return Ok(changed);
            }
            py.check_signals()?;
        }
    }
}
