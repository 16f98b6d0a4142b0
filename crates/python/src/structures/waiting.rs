//! Waiting for a job or a lock. We take the library's steps ourselves, so that between them signal handlers run, and
//! may use the database, and a close is noticed. A sleep wakes for nothing else.

use std::time::{Duration, Instant};

use latchwork::Waiting;
use pyo3::prelude::*;

use super::Opened;
use crate::gil;

/// Ends a sleep if it is dropped, as it is by a close.
struct Rouser(Option<Box<dyn Fn() + Send>>);

impl Drop for Rouser {
    fn drop(&mut self) {
        self.0.take().inspect(|rouse| rouse());
    }
}

/// `None` if `timeout` ends first. What is found goes through `wrap` at once, since an exception may drop it.
pub fn wait<S: Send + Sync + 'static, T: 'static, W>(
    py: Python<'_>,
    structure: &Opened<S>,
    timeout: Option<Duration>,
    begin: impl FnOnce(&S) -> latchwork::Result<Waiting<T>> + Send,
    wrap: fn(T) -> W,
) -> PyResult<Option<W>> {
    let found = look_and_sleep(py, structure, timeout, begin, wrap)?;
    // A signal or a close that came during the last look would keep the caller from what it found.
    match py.check_signals().and_then(|()| structure.call(py, |_| Ok(()))) {
        Ok(()) => Ok(found),
        Err(error) => {
            gil::dispose(py, found);
            Err(error)
        }
    }
}

fn look_and_sleep<S: Send + Sync + 'static, T: 'static, W>(
    py: Python<'_>,
    structure: &Opened<S>,
    timeout: Option<Duration>,
    begin: impl FnOnce(&S) -> latchwork::Result<Waiting<T>> + Send,
    wrap: fn(T) -> W,
) -> PyResult<Option<W>> {
    let (handle, began) = (structure.handle(), Instant::now());
    let left = || timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(began.elapsed()));
    let first = structure.write(py, |inner| {
        let (mut waiting, is_last) = (begin(inner)?, left().is_zero());
        Ok(match waiting.look(is_last)?.map(wrap) {
            None if !is_last => Err(waiting),
            outcome => Ok(outcome),
        })
    })?;
    let mut waiting = match first {
        Ok(outcome) => return Ok(outcome),
        Err(waiting) => waiting,
    };
    let rouser = handle.registry.keep(py, Rouser(Some(Box::new(waiting.rouser()))));
    let mut go_on = || {
        loop {
            let is_last = left().is_zero();
            match structure.write(py, |_| Ok(waiting.look(is_last)?.map(wrap)))? {
                None if !is_last => {}
                outcome => return Ok(outcome),
            }
            // Each call fails if the database has been closed. A later close rouses us.
            while {
                py.check_signals()?;
                !structure.call(py, |_| Ok(waiting.sleep(left())))? && !left().is_zero()
            } {}
        }
    };
    let outcome = go_on();
    if let Ok(Some(mut unused)) = rouser.try_borrow(py) {
        gil::dispose(py, unused.0.take());
    }
    gil::dispose(py, waiting);
    outcome
}
