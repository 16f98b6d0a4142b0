//! The database handle.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::close::close;
use super::commit;
use super::engine::Engine;
use super::expiry::Index;
use super::kind::Kind;
use super::open::open;
use super::retries::Retries;
use super::scopes::{self, Scope};
use super::snapshot::Sight;
use super::{Options, Snapshot, Stats, Table, Transaction, backup, catalog, inspect};
use crate::log::{Awaited, Pending};
use crate::os::fork::PerProcess;
use crate::tree::Purpose;
use crate::{Error, Result};

/// The bindings and the command use this table unasked, so nothing else may have its name.
const DEFAULT_TABLE: &str = "main";

/// An open database.
///
/// Clones share one attachment, which ends when the last of them is dropped, along with every
/// table, snapshot, iterator, transaction and [`Pending`]. In a forked child, a `Db` and its tables attach anew.
#[derive(Clone)]
pub struct Db(Arc<PerProcess<Attachment>>);

struct Attachment {
    engine: Arc<Engine>,
    /// False for that of a thread of the library's, which another ends.
    is_owner: bool,
}

impl Attachment {
    fn open(path: &Path, options: &Options) -> Result<Self> {
        Ok(Self { engine: open(path, options)?, is_owner: true })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if self.is_owner
            && let Err(error) = close(&self.engine)
        {
            tracing::warn!(%error, "closing the database failed");
        }
    }
}

impl Db {
    /// Opens the database in the directory `path`, which is made if it is missing.
    /// See [`Options`] for other ways.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().open(path)
    }

    pub(super) fn open_with(path: &Path, options: &Options) -> Result<Self> {
        Ok(Self(Arc::new(PerProcess::new(Attachment::open(path, options)?))))
    }

    /// A handle that does not keep the process attached.
    pub(super) fn borrowing(engine: &Arc<Engine>) -> Self {
        Self(Arc::new(PerProcess::new(Attachment { engine: Arc::clone(engine), is_owner: false })))
    }

    #[inline]
    pub(crate) fn engine(&self) -> Result<&Arc<Engine>> {
        let attach = |Attachment { engine: inherited, .. }: &Attachment| {
            let fresh = Attachment::open(inherited.path(), &inherited.options.clone().create(false))?;
            if fresh.engine.tree.log.identity() != inherited.tree.log.identity() {
                return Err(Error::refused(
                    inherited.path(),
                    "was replaced since it was opened; open it again",
                ));
            }
            Ok(fresh)
        };
        Ok(&self.0.get(attach)?.engine)
    }

    /// `None` in a forked child that has yet to attach.
    #[inline]
    pub(crate) fn engine_if_attached(&self) -> Option<&Arc<Engine>> {
        self.0.current().map(|attachment| &attachment.engine)
    }

    #[inline]
    pub(crate) fn pending<T>(&self, engine: &Engine, value: T, awaited: Awaited) -> Pending<T> {
        Pending::new(value, awaited, &engine.syncer, self.0.clone())
    }

    /// Drops it, and if that ends the attachment, leaves the close to a helper. For this project's bindings.
    #[cfg(feature = "async")]
    #[doc(hidden)]
    pub fn drop_without_blocking(self) {
        if let Some(last) = Arc::into_inner(self.0) {
            crate::os::helpers::Unblocked::regardless(move || drop(last));
        }
    }

    /// Whether its directory has not been removed or replaced. For this project's bindings.
    #[doc(hidden)]
    pub fn is_in_place(&self) -> bool {
        self.engine().is_ok_and(|engine| engine.region.expect_files_in_place().is_ok())
    }

    /// The engine of the process that opened the handle, for what never changes.
    pub(crate) fn original(&self) -> &Engine {
        &self.0.original().engine
    }

    /// Whether both are handles to one database.
    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        let identity = |db: &Self| db.original().tree.log.identity();
        Arc::ptr_eq(&self.0, &other.0) || identity(self) == identity(other) && self.path() == other.path()
    }

    /// The database's directory, as an absolute path.
    pub fn path(&self) -> &Path {
        self.original().path()
    }

    /// The table `name`, of 1 to 255 bytes. This writes nothing: a new table reads as empty, and
    /// comes to exist when a key is first put in it.
    pub fn table(&self, name: &str) -> Result<Table> {
        self.table_of_kind(Kind::Table, name).map(|(table, _)| table)
    }

    /// Also says whether it exists.
    pub(crate) fn table_of_kind(&self, kind: Kind, name: &str) -> Result<(Table, bool)> {
        let engine = self.engine()?;
        catalog::check_name(engine.path(), kind, name)?;
        if name == DEFAULT_TABLE && kind != Kind::Table {
            return Err(catalog::name_in_use(engine.path(), name, Kind::Table, kind));
        }
        let table = Table::new(self, kind, name);
        let exists = engine.with_spare_access(|access| {
            let exists = kind.is_named() && catalog::is_listed(access, table.id(), name)?;
            if !exists && name != DEFAULT_TABLE {
                catalog::expect_no_other_kind(access, kind, name)?;
            }
            Ok(exists)
        })?;
        Ok((table, exists))
    }

    /// [`table`](Self::table), but the table exists from now on even if it stays empty.
    pub fn create_table(&self, name: &str) -> Result<Table> {
        let table = self.table(name)?;
        table.list().map(|()| table)
    }

    /// The names of the tables that exist, in order.
    pub fn tables(&self) -> Result<Vec<String>> {
        self.snapshot()?.tables()
    }

    /// Deletes a table and all its keys, in one commit, and says whether it existed. Handles to it
    /// stay usable: they see an empty table. It takes no longer for a large table, whose space returns later.
    pub fn drop_table(&self, name: &str) -> Result<bool> {
        self.table(name)?.drop_whole()
    }

    /// The database as it is now, for as long as the snapshot is kept. It holds no writer up.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::new(self, Purpose::Reading, Sight::Live)
    }

    /// Begins a transaction, whose [`commit`](Transaction::commit) may give [`Error::Conflict`].
    pub fn begin(&self) -> Result<Transaction> {
        Transaction::new(self, false)
    }

    /// Runs `work` in a transaction, and commits if it returns `Ok`.
    ///
    /// On a conflict `work` runs again, so it should have no other effects. It always gets through
    /// in the end, unless every attempt outlasts the deadline of a key that it read. Inside it, a write to this database other than through the transaction is an error.
    pub fn transact<T, E: From<Error>>(
        &self,
        mut work: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let engine = self.engine()?;
        let mut retries = Retries::new(engine);
        loop {
            let mut transaction = Transaction::new(self, true)?;
            let outcome = {
                let _inside = Scope::enter(&engine.region, scopes::Kind::Transact);
                work(&mut transaction)
            };
            match transaction.install(outcome.is_ok(), &mut retries) {
                Err(Error::Conflict) => retries.prepare_another()?,
                installed => {
                    // Others need not wait while we wait for the disk.
                    drop(retries);
                    installed?.wait(engine)?;
                    return outcome;
                }
            }
        }
    }

    /// Runs `work` with its waits for the disk put off, and returns a handle that gives its result after them.
    ///
    /// So one thread can have many `Durable` commits in flight, which share their syncs. Each call that `work` makes
    /// to this database, on this thread, commits as it otherwise would, and no reader outside sees a commit sooner.
    /// But `work` itself may see what is not yet on disk, so it should have no other effects.
    ///
    /// If `work` fails, its commits stand, and this waits for them before it returns the error.
    ///
    /// ```
    /// # let directory = tempfile::tempdir().unwrap();
    /// # let db = latchwork::Db::open(directory.path().join("app.db"))?;
    /// let jobs = db.table("jobs")?;
    /// let first = db.pipelined(|| jobs.put("a", "resize"))?;
    /// let second = db.pipelined(|| jobs.add("count", 1))?;
    /// assert!(first.position() < second.position());
    /// first.wait()?;
    /// assert_eq!(second.wait()?, 1);
    /// # Ok::<(), latchwork::Error>(())
    /// ```
    pub fn pipelined<T, E: From<Error>>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<Pending<T>, E> {
        let scope = Scope::enter(&self.engine()?.region, scopes::Kind::Pipelined);
        let (outcome, awaited) = (work(), scope.awaited());
        drop(scope);
        // Only now, since `work` may have forked.
        let engine = self.engine().map_err(|error| awaited.explain(error))?;
        if outcome.is_err() {
            engine.wait_for_sync(awaited.end).map_err(|error| awaited.explain(error))?;
        }
        outcome.map(|value| self.pending(engine, value, awaited))
    }

    /// Runs `work`, and only then waits for the disk as it would have.
    pub(crate) fn wait_at_end<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let engine = self.engine()?;
        let scope = Scope::enter(&engine.region, scopes::Kind::Pipelined);
        let (outcome, awaited) = (work(), scope.awaited());
        drop(scope);
        engine.wait_for_sync(awaited.end).map_err(|error| awaited.explain(error)).and(outcome)
    }

    /// Waits until every commit so far, by any process, is on disk.
    pub fn sync(&self) -> Result<()> {
        self.engine()?.sync()
    }

    /// Syncs, and reports what dropping the handle could only log.
    ///
    /// If clones, tables, snapshots or iterators are still alive, they go on working, and the last
    /// of them to be dropped ends the attachment.
    pub fn close(self) -> Result<()> {
        match Arc::try_unwrap(self.0) {
            Ok(last) => last.into_current().map_or(Ok(()), |attachment| close(&attachment.engine)),
            Err(shared) => Self(shared).sync(),
        }
    }

    /// Sizes, counters, and who is attached. It reads no table, so it is cheap.
    pub fn stats(&self) -> Result<Stats> {
        inspect::stats(self.engine()?)
    }

    /// Writes a consistent, compact copy to the new directory `destination`, while writers go on.
    /// The copy appears whole or not at all, and never in place of something else.
    pub fn backup(&self, destination: impl AsRef<Path>) -> Result<()> {
        backup::write(self, destination.as_ref())
    }

    /// Gives the space of deleted and expired data and of old log back to the filesystem now. This also happens
    /// by itself, a moment after writing stops. What an open snapshot sees stays.
    pub fn reclaim(&self) -> Result<()> {
        let engine = self.engine()?;
        commit::check_writable(engine)?;
        if engine.alarms.may_have_deadlines() {
            Index::of(self)?.clean()?;
        }
        engine.upkeep.reclaimer.reclaim()
    }
}

impl fmt::Debug for Db {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Db").field(&self.path()).finish()
    }
}
