//! The change feed. Its blocking loops are native, so that no signal handler runs between taking something and returning it.
//!
//! Rules:
//! 1. Only the step that returns a commit or a change takes it, and that step never waits. So an exception in a wait, or a
//!    cancellation, loses nothing.
//! 2. The feed neither goes on nor acknowledges while a change that it gave has failed to decode.

mod commit;
mod reader;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};

pub use commit::Commit;
use reader::Reader;

use crate::failure::invalid;
use crate::futures::Future;
use crate::handle::{Handle, parse_timeout};
use crate::resource::Resource;
use crate::source::Source;
use crate::table::Table;
use crate::watcher::Watcher;
use crate::{callback, greenlets};

/// The tables that are wanted, by name. One that was given as an object has its formats.
type Tables = HashMap<String, Option<Table>>;

/// The arguments of `Database.changes`.
pub struct FeedSettings<'a, 'py> {
    pub consumer: Option<&'a str>,
    pub tables: Option<&'a Bound<'py, PyAny>>,
    pub after: Option<&'a str>,
    pub snapshot: bool,
    pub max_bytes: Option<i128>,
}

/// A database's commits, whole and in order. Made by `Database.changes`.
///
/// Iterating it waits for more, and so never ends. It serves one thread at a time, but any may `ack` or `close`.
#[pyclass(module = "latchwork", frozen)]
pub struct Feed {
    reader: Arc<Reader>,
    watcher: Watcher,
    /// On loan to whoever is in `next`.
    turn: Resource<()>,
    /// The position after which it began. A snapshot lies a little later.
    #[pyo3(get)]
    start: String,
}

impl Feed {
    pub fn open(py: Python<'_>, handle: &Arc<Handle>, settings: FeedSettings<'_, '_>) -> PyResult<Self> {
        let FeedSettings { consumer, tables, after, snapshot, max_bytes } = settings;
        if after.is_some() && snapshot {
            return Err(invalid(
                py,
                "a feed begins either `after` a position or with a `snapshot`; give one",
            ));
        }
        let position =
            |text: &str| text.parse().map_err(|error| invalid(py, format!("`after` is {text:?}; {error}")));
        let size = |bytes| {
            let reason = || format!("`max_bytes` is {bytes}; give the size in bytes, of at least 1 MiB");
            u64::try_from(bytes).map_err(|_| invalid(py, reason()))
        };
        let (after, max_bytes) = (after.map(position).transpose()?, max_bytes.map(size).transpose()?);
        let tables = tables.map(|tables| parse_tables(handle, tables)).transpose()?;
        let names = tables.as_ref().map(|tables| tables.keys().cloned().collect::<Vec<_>>());
        let feed = handle.write(py, |db| {
            let mut options = if snapshot { db.changes().with_snapshot() } else { db.changes() };
            if let Some(name) = consumer {
                options = options.consumer(name);
            }
            if let Some(names) = names {
                options = options.tables(names);
            }
            if let Some(position) = after {
                options = options.after(position);
            }
            if let Some(bytes) = max_bytes {
                options = options.max_bytes(bytes);
            }
            Ok(options.open()?)
        })?;
        let (start, (steps, watcher)) = (feed.start().to_string(), feed.into_steps());
        let reader = Arc::new(Reader::new(py, handle, steps, tables.unwrap_or_default()));
        Ok(Self { reader, watcher: Watcher::new(py, handle, watcher), turn: Resource::new(()), start })
    }
}

fn parse_tables(handle: &Handle, tables: &Bound<'_, PyAny>) -> PyResult<Tables> {
    let py = tables.py();
    let parse = |given: Bound<'_, PyAny>| {
        if let Ok(name) = given.cast::<PyString>() {
            return Ok((name.to_str()?.to_owned(), None));
        }
        let Ok(table) = given.cast::<Table>().map(Bound::get) else {
            let found = given.get_type().name()?;
            return Err(PyTypeError::new_err(format!("each of `tables` is a str or a Table, not {found}")));
        };
        if table.handle.path != handle.path {
            let (name, path) = (&table.name, table.handle.path.display());
            return Err(invalid(
                py,
                format!("the table {name:?} belongs to {path}; get it from this database"),
            ));
        }
        Ok((table.name.to_string(), Some(table.seen_through(Source::Live))))
    };
    if tables.is_instance_of::<PyString>() || tables.is_instance_of::<PyBytes>() {
        return Err(PyTypeError::new_err("`tables` is one name; give a list of names, even of one"));
    } else if tables.is_instance_of::<Table>() {
        // To iterate it would be to take its keys for names.
        return Ok([parse(tables.clone())?].into());
    }
    let mut parsed = Tables::new();
    for (name, table) in callback::convert_each(tables, parse)? {
        if parsed.get(&name).is_some_and(|other| other.is_some() || table.is_some()) {
            return Err(invalid(py, format!("`tables` has {name:?} twice; give it once, with one format")));
        }
        parsed.insert(name, table);
    }
    Ok(parsed)
}

#[pymethods]
impl Feed {
    /// Return the next commit, or None if `timeout` seconds pass first.
    ///
    /// With a timeout of 0, it still gives each commit that had returned, except behind a large one that
    /// is under way. Raise FellBehindError if the next commit is no longer kept.
    #[pyo3(signature = (timeout=None))]
    fn next(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Commit>> {
        let (timeout, began) = (parse_timeout(py, timeout)?, Instant::now());
        self.reader.expect_usable(py)?;
        let _turn = self.turn.borrow_alone(py, "feed")?;
        loop {
            py.check_signals()?;
            if let Some(commit) = self._take(py, None)? {
                return Ok(Some(commit));
            }
            let (has_more, is_idle) = self.reader.fill(py, greenlets::would_hold_others_up(py, timeout)?)?;
            let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
            if !has_more && left == Some(Duration::ZERO) {
                return Ok(None);
            } else if is_idle {
                self.watcher.wait(py, left.map(|left| left.as_secs_f64()))?;
            }
        }
    }

    fn __iter__<'py>(this: Bound<'py, Self>) -> Bound<'py, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Commit>> {
        self.next(py, None)
    }

    /// Say that every commit given so far has been dealt with, so that the consumer resumes after those.
    ///
    /// It is a relaxed write, so a power cut may have the last few given again.
    fn ack(&self, py: Python<'_>) -> PyResult<()> {
        let ack = self.reader.prepare_ack(py)?;
        self.reader.handle.write(py, |_| Ok(ack()?))
    }

    /// End it, from any thread, without acknowledging. A wait that is under way, and any later call, raises ClosedError.
    fn close(&self, py: Python<'_>) {
        self.reader.close(py);
        self.watcher.close(py);
    }

    fn __enter__<'py>(this: Bound<'py, Self>) -> Bound<'py, Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyTuple>) {
        self.close(py);
    }

    /// The next commit, if that needs no filling. `timeout` is only checked.
    fn _take(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Commit>> {
        parse_timeout(py, timeout)?;
        Ok(self.reader.take_commit(py)?.map(|(header, unread)| Commit::new(&self.reader, header, unread)))
    }

    /// For `aio`: a future of a filling, which gives `(has_more, is_idle)`.
    fn _begin_fill(&self, py: Python<'_>) -> PyResult<Future> {
        self.reader.begin_fill(py)
    }

    /// For `aio`: a future of the wait that follows an idle filling.
    fn _begin_wait(&self, py: Python<'_>) -> PyResult<Future> {
        self.watcher._begin_wait(py, None)
    }

    /// For `aio`: a future that acknowledges what has been given until now.
    fn _begin_ack(&self, py: Python<'_>) -> PyResult<Future> {
        self.reader.on_helper(py, true, self.reader.prepare_ack(py)?)
    }
}
