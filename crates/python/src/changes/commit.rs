//! One commit of a feed. A small one has all its changes; a large one takes them from the feed as they are needed.

use std::sync::Arc;

use latchwork::changes::Header;
use pyo3::prelude::*;

use super::reader::{Reader, Unread, seconds_since_1970};
use crate::greenlets;
use crate::resource::Resource;

/// One commit, which is an iterator over its changes. After an exception, it goes on with the same change.
///
/// One of up to about 1 MiB can be read at any time. A larger one is read as it is needed, and raises
/// ClosedError once its feed has been asked for the next.
///
/// After a DecodeError, the feed's `next` and `ack` raise it too, so that the change is never skipped. Open
/// the feed again with the table's name, to get bytes, or `after` this commit, to pass over it.
#[pyclass(module = "latchwork", frozen)]
pub struct Commit {
    reader: Arc<Reader>,
    header: Header,
    is_large: bool,
    unread: Resource<Unread>,
}

impl Commit {
    pub(super) fn new(reader: &Arc<Reader>, header: Header, unread: Unread) -> Self {
        Self { reader: Arc::clone(reader), header, is_large: !unread.has_end, unread: Resource::new(unread) }
    }

    /// Whether `unread` now has the next change, or the end.
    fn top_up(&self, py: Python<'_>, unread: &mut Unread) -> PyResult<bool> {
        if self.is_large {
            self.reader.take_changes(py, self.header.position.offset(), unread)?;
        }
        Ok(unread.has_end || !unread.changes.is_empty())
    }
}

#[pymethods]
impl Commit {
    /// Its place in the history, which `Database.changes` takes as `after`.
    #[getter]
    fn position(&self) -> String {
        self.header.position.to_string()
    }

    /// When it was made, in seconds since 1970. Commits that overlap may have their times a little out of order.
    #[getter]
    fn time(&self) -> f64 {
        seconds_since_1970(self.header.time)
    }

    /// Whether it is the snapshot with which the feed begins. That creates each table and puts each key, in
    /// order, and takes the place of all that the consumer had.
    #[getter]
    fn is_snapshot(&self) -> bool {
        self.header.is_snapshot
    }

    fn __iter__<'py>(this: Bound<'py, Self>) -> Bound<'py, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut unread = self.unread.borrow_alone(py, "commit")?;
        while !self.top_up(py, &mut unread)? {
            self.reader.fill(py, greenlets::yields_for_io(py)?)?;
            py.check_signals()?;
        }
        let Some(change) = unread.changes.front() else { return Ok(None) };
        let decoded = self.reader.decode(py, self.header.position.offset(), change)?;
        unread.changes.pop_front();
        Ok(Some(decoded))
    }

    fn __repr__(&self) -> String {
        format!("<latchwork.Commit {} in {}>", self.header.position, self.reader.handle.path.display())
    }

    /// For `aio`: whether the next step needs no filling.
    fn _is_ready(&self, py: Python<'_>) -> PyResult<bool> {
        self.top_up(py, &mut *self.unread.borrow_alone(py, "commit")?)
    }
}
