//! `open`, and the database that it returns.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::changes::{Feed, FeedSettings};
use crate::codec::{Format, Values};
use crate::failure::Failure;
use crate::futures::{self, Future};
use crate::handle::{Handle, Settings, parse_durability, parse_owner};
use crate::imports::imports;
use crate::path::AnyPath;
use crate::scope::Scope;
use crate::snapshot::Snapshot;
use crate::structures::{Cache, Lock, Queue, QueueSettings};
use crate::table::Table;
use crate::transaction::{self, AsyncAttempts, Transaction};
use crate::{callback, gil, reports};

/// Open the database in the directory `path`, from as many processes as you like.
///
/// keys, values: the formats of the table `main`; see `Scope.table`.
/// durability: "durable" commits survive a power cut. "relaxed" ones survive the kill of any or
///     all processes, and a power cut can take the latest of them.
/// timeout: the most seconds that one wait for another process may last. None is no limit.
/// read_only: refuse writes, and never make a database.
/// create: make the database if it is missing, rather than raise NotFoundError.
/// owner: (uid, gid) to give the directory and its files to, for a process that opens as root and
///     then becomes that user.
/// cache_size: the bytes of shared memory for pages, by default 256 MiB, or less where /dev/shm or
///     the control group is small.
/// max_clients: how many threads, in all processes, may use it at once, by default 8,192.
/// region_in_directory: keep the shared memory in the directory, not in /dev/shm.
///
/// The first process to open the database decides the last three.
#[pyfunction]
#[pyo3(signature = (
    path, *, keys="bytes", values=Values::BYTES, durability="durable", timeout=None, read_only=false,
    create=true, owner=None, cache_size=None, max_clients=None, region_in_directory=false,
))]
#[allow(clippy::too_many_arguments, reason = "they are keyword arguments")]
pub fn open<'py>(
    py: Python<'py>,
    path: AnyPath,
    keys: &str,
    values: Values,
    durability: &str,
    timeout: Option<f64>,
    read_only: bool,
    create: bool,
    owner: Option<&Bound<'py, PyAny>>,
    cache_size: Option<i64>,
    max_clients: Option<i64>,
    region_in_directory: bool,
) -> PyResult<Bound<'py, Database>> {
    let (format, durability) = (Format::parse(py, keys, values)?, durability.into());
    let owner = owner.map(parse_owner).transpose()?;
    let settings =
        Settings { durability, timeout, read_only, cache_size, max_clients, region_in_directory, owner };
    Database::over(py, Handle::open(py, &path.0, settings, create)?, format)
}

/// An open database, which is itself a mapping over its table `main`. Made by `latchwork.open`.
///
/// It and its tables may be shared by threads, inherited through fork, and pickled.
#[pyclass(module = "latchwork", frozen, mapping, extends = Scope)]
pub struct Database {
    main: Table,
}

impl Database {
    fn over(py: Python<'_>, handle: Handle, format: Format) -> PyResult<Bound<'_, Self>> {
        let main = Table::open(py, Arc::new(handle), "main", format, None)?;
        Bound::new(py, Scope::over(main.clone()).add_subclass(Self { main }))
    }

    pub fn handle(&self) -> &Arc<Handle> {
        &self.main.handle
    }
}

#[pymethods]
impl Database {
    /// The database's directory, as an absolute path.
    #[getter]
    fn path<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        callback::call(imports(py).path.bind(py), (self.main.handle.path.as_os_str(),))
    }

    /// Whether `close` has been called.
    #[getter]
    fn closed(&self, py: Python<'_>) -> bool {
        self.main.handle.registry.is_closed(py)
    }

    /// Return the names of the tables that exist, in order.
    fn tables(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.main.handle.call(py, |db| Ok(db.tables()?))
    }

    /// Delete a table and all its keys in one commit, and return whether it existed.
    #[pyo3(signature = (name, /))]
    fn drop_table(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.main.handle.write(py, |db| {
            gil::release();
            Ok(db.drop_table(name)?)
        })
    }

    /// Return the cache `name`, which is made if it is missing.
    ///
    /// max_bytes: its bound, for all processes. None leaves it as it is; that of a new cache is 64 MiB.
    /// values: their format, as for a table.
    /// durability: that of its writes, in place of the database's.
    #[pyo3(signature = (name, /, max_bytes=None, *, values=Values::BYTES, durability=None))]
    fn cache(
        this: &Bound<'_, Self>,
        name: &str,
        max_bytes: Option<i128>,
        values: Values,
        durability: Option<&str>,
    ) -> PyResult<Cache> {
        Cache::open(this, name, max_bytes, values, durability)
    }

    /// Return the queue `name`, which is made if it is missing. The options are this object's own.
    ///
    /// values: their format, as for a table.
    /// lease: the seconds after which a claim ends by itself, by default 600. That is for a consumer
    ///     that hangs: the job of one that dies returns at once.
    /// max_attempts: a job that is unfinished after so many claims is kept aside; by default 10.
    /// durability: that of its pushes and acknowledgements, in place of the database's.
    #[pyo3(signature = (name, /, *, values=Values::BYTES, lease=None, max_attempts=None, durability=None))]
    fn queue(
        this: &Bound<'_, Self>,
        name: &str,
        values: Values,
        lease: Option<Py<PyAny>>,
        max_attempts: Option<i128>,
        durability: Option<String>,
    ) -> PyResult<Queue> {
        Queue::open(this, name, values, QueueSettings { lease, max_attempts, durability })
    }

    /// Return the lock `name`, not yet acquired. `with` raises WaitTimeoutError after `timeout` seconds.
    #[pyo3(signature = (name, /, timeout=None))]
    fn lock(this: &Bound<'_, Self>, name: &str, timeout: Option<f64>) -> PyResult<Lock> {
        Lock::open(this, name, 1, timeout)
    }

    /// As `lock`, but `limit` may hold it at once. All who use it at one time must give the same limit.
    #[pyo3(signature = (name, /, limit, timeout=None))]
    fn semaphore(this: &Bound<'_, Self>, name: &str, limit: i128, timeout: Option<f64>) -> PyResult<Lock> {
        Lock::open(this, name, limit, timeout)
    }

    /// Return the names of the caches, in order.
    fn caches(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.main.handle.call(py, |db| Ok(db.caches()?))
    }

    /// Return the names of the queues, in order.
    fn queues(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.main.handle.call(py, |db| Ok(db.queues()?))
    }

    /// Return who holds each lock that is held now.
    fn locks<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        self.main.handle.long_call(py, |db| db.locks())?.iter().map(|lock| reports::lock(py, lock)).collect()
    }

    /// Delete a cache, and return whether it existed.
    #[pyo3(signature = (name, /))]
    fn drop_cache(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.main.handle.write(py, |db| Ok(db.drop_cache(name)?))
    }

    /// Delete a queue with all its jobs, and return whether it existed.
    #[pyo3(signature = (name, /))]
    fn drop_queue(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.main.handle.write(py, |db| Ok(db.drop_queue(name)?))
    }

    /// Return a feed of the commits of all processes, for `for commit in feed:`. By default it begins now.
    ///
    /// consumer: a name under which the database remembers what has been acknowledged, keeps all later
    ///     changes, and resumes. Without one, changes are kept only while the feed is open.
    /// tables: give only the changes to these, which need not exist yet. Those of a name have bytes for keys
    ///     and values, and those of a Table, or of the database itself, are decoded with its formats.
    /// after: begin after the commit at this position, wherever the consumer had got to.
    /// snapshot: begin anew, with one commit that holds all that is in the tables.
    /// max_bytes: how much log is kept for the consumer before it gets FellBehindError; at least 1 MiB.
    ///     By default it is what the consumer last had, or 4 GiB.
    #[pyo3(signature = (consumer=None, /, *, tables=None, after=None, snapshot=false, max_bytes=None))]
    fn changes(
        &self,
        py: Python<'_>,
        consumer: Option<&str>,
        tables: Option<&Bound<'_, PyAny>>,
        after: Option<&str>,
        snapshot: bool,
        max_bytes: Option<i128>,
    ) -> PyResult<Feed> {
        Feed::open(py, self.handle(), FeedSettings { consumer, tables, after, snapshot, max_bytes })
    }

    /// Return the named consumers of its changes, in order, and how far behind each is.
    fn consumers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        let consumers = self.main.handle.long_call(py, |db| db.consumers())?;
        consumers.iter().map(|consumer| reports::consumer(py, consumer)).collect()
    }

    /// Forget a consumer, with the changes kept for it alone, and return whether it existed.
    #[pyo3(signature = (name, /))]
    fn drop_consumer(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.main.handle.write(py, |db| Ok(db.drop_consumer(name)?))
    }

    /// Begin a transaction, for `with db.transaction() as tx:`. Its commit may raise ConflictError.
    ///
    /// durability: that of its commit, in place of the database's.
    #[pyo3(signature = (*, durability=None))]
    fn transaction<'py>(
        &self,
        py: Python<'py>,
        durability: Option<&str>,
    ) -> PyResult<Bound<'py, Transaction>> {
        Transaction::begin(py, &self.main, durability.map(|name| parse_durability(py, name)).transpose()?)
    }

    /// Call `function` with a transaction, commit, and return what it returned.
    ///
    /// On a conflict it is called again, so it should have no other effects. It always gets through
    /// in the end. If it raises, nothing is written. It must write only through its transaction.
    #[pyo3(signature = (function, /, *, durability=None))]
    fn transact(&self, function: &Bound<'_, PyAny>, durability: Option<&str>) -> PyResult<Py<PyAny>> {
        transaction::transact(
            &self.main,
            function,
            durability.map(|name| parse_durability(function.py(), name)).transpose()?,
        )
    }

    /// Return every table as it is now, for `with db.snapshot() as snapshot:`.
    fn snapshot<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, Snapshot>> {
        Snapshot::take(py, &self.main)
    }

    /// Wait until every commit so far, by any process, is on disk.
    fn sync(&self, py: Python<'_>) -> PyResult<()> {
        self.main.handle.call(py, |db| Ok(db.sync()?))
    }

    /// Give the space of deleted and expired data back to the filesystem now, not a moment after writing stops.
    fn reclaim(&self, py: Python<'_>) -> PyResult<()> {
        self.main.handle.write(py, |db| {
            gil::release();
            Ok(db.reclaim()?)
        })
    }

    /// Write a consistent, compact copy to the new directory `destination`, while writers go on.
    fn backup(&self, py: Python<'_>, destination: AnyPath) -> PyResult<()> {
        self.main.handle.long_call(py, |db| db.backup(destination.0))
    }

    /// Verify every page, and return what was counted. Raise DamagedError with any faults found.
    fn check<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let report = self.main.handle.long_call(py, |db| db.check())?;
        if !report.is_ok() {
            return Err(Failure::Damaged(report.problems).into_exception(py));
        }
        reports::check(py, &report)
    }

    /// Return sizes, counters, and who is attached. This reads no table.
    fn stat<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        reports::stats(py, &self.main.handle.long_call(py, |db| db.stats())?)
    }

    /// Sync and close, along with all its tables, iterators, snapshots, transactions, watchers and feeds.
    /// Its locks are released, and its claims end.
    ///
    /// Calls under way in other threads go on to their end, and are not waited for. Later calls
    /// raise ClosedError. Closing again does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.main.handle.close(py)
    }

    fn __enter__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        this.get().main.handle.call(this.py(), |_| Ok(()))?;
        Ok(this)
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.main.reduce(py, None)
    }

    /// For `_pickling`: a copy on the same attachment, or None if this is closed, or its directory has been replaced.
    fn _copy<'py>(&self, py: Python<'py>, keys: &str, values: Values) -> PyResult<Option<Bound<'py, Self>>> {
        let handle = &self.main.handle;
        // Another thread may close it at any time.
        let copy = handle.call(py, |db| Ok(db.is_in_place())).and_then(|is_in_place| {
            is_in_place
                .then(|| Self::over(py, handle.copy(py)?, Format::parse(py, keys, values)?))
                .transpose()
        });
        copy.or_else(|error| if handle.registry.is_closed(py) { Ok(None) } else { Err(error) })
    }

    /// For `aio`: the result of a call on this database, or a future of it if that must wait.
    #[pyo3(signature = (function, *arguments))]
    fn _attempt(&self, function: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> PyResult<Py<PyAny>> {
        futures::attempt(self.handle(), function, arguments)
    }

    /// For `aio`: the handle that a call makes, or None if that must wait.
    #[pyo3(signature = (function, *arguments))]
    fn _attempt_only(
        &self,
        function: &Bound<'_, PyAny>,
        arguments: &Bound<'_, PyTuple>,
    ) -> PyResult<Py<PyAny>> {
        futures::attempt_only(self.handle(), function, arguments)
    }

    /// For `aio`: a future of a long call.
    #[pyo3(signature = (function, *arguments, is_write))]
    fn _on_helper(
        &self,
        function: &Bound<'_, PyAny>,
        arguments: &Bound<'_, PyTuple>,
        is_write: bool,
    ) -> PyResult<Future> {
        futures::on_helper(self.handle(), function, arguments, is_write)
    }

    /// For `aio`: `sync`, as a future.
    fn _begin_sync(&self, py: Python<'_>) -> PyResult<Future> {
        let db = self.handle().db.get(py)?;
        Ok(Future::of_call(Some(db.clone()), async move { db.sync_async().await }, |py, ()| Ok(py.None())))
    }

    /// For `aio`: the steps of `transact`.
    fn _attempts(&self, py: Python<'_>, durability: Option<&str>) -> PyResult<AsyncAttempts> {
        AsyncAttempts::new(py, &self.main, durability.map(|name| parse_durability(py, name)).transpose()?)
    }
}
