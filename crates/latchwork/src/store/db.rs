//! The database handle.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::clear::{Goal, clear};
use super::close::close;
use super::commit::{self, Request};
use super::engine::Engine;
use super::open::open;
use super::scopes::{Kind, Scope};
use super::{CheckReport, Options, Snapshot, Stats, Table, Transaction, backup, catalog, inspect, keys};
use crate::log::{Lsn, Pending};
use crate::os::fork::PerProcess;
use crate::os::sync;
use crate::shm::Client;
use crate::tree::Purpose;
use crate::{Error, Result};

/// `transact` queues for a turn after this many conflicts.
const CONFLICTS_BEFORE_TURN: u32 = 3;

/// An open database.
///
/// Clones share one attachment, which ends when the last of them is dropped, along with every
/// table, snapshot, iterator, transaction and [`Pending`]. In a forked child, a `Db` and its tables attach anew.
#[derive(Clone)]
pub struct Db(Arc<PerProcess<Attachment>>);

struct Attachment(Arc<Engine>);

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Err(error) = close(&self.0) {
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
        Ok(Self(Arc::new(PerProcess::new(Attachment(open(path, options)?)))))
    }

    #[inline]
    pub(crate) fn engine(&self) -> Result<&Arc<Engine>> {
        let attach = |Attachment(inherited): &Attachment| {
            let fresh = Attachment(open(inherited.path(), &inherited.options.clone().create(false))?);
            if fresh.0.tree.log.identity() != inherited.tree.log.identity() {
                return Err(Error::refused(
                    inherited.path(),
                    "was replaced since it was opened; open it again",
                ));
            }
            Ok(fresh)
        };
        Ok(&self.0.get(attach)?.0)
    }

    /// The engine of the process that opened the handle, for what never changes.
    pub(super) fn original(&self) -> &Engine {
        &self.0.original().0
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
        let engine = self.engine()?;
        catalog::check_name(engine.path(), name)?;
        let table = Table::new(self, name);
        engine.with_spare_access(|access| catalog::is_listed(access, table.id(), name))?;
        Ok(table)
    }

    /// [`table`](Self::table), but the table exists from now on even if it stays empty.
    pub fn create_table(&self, name: &str) -> Result<Table> {
        let table = self.table(name)?;
        let request = Request {
            writes: &[],
            tables: &[(&table, true)],
            reads: &[],
            snapshot: Lsn(0),
            durability: table.durability(),
        };
        commit::commit(self.engine()?, &request)?;
        Ok(table)
    }

    /// The names of the tables that exist, in order.
    pub fn tables(&self) -> Result<Vec<String>> {
        self.snapshot()?.tables()
    }

    /// Deletes a table and all its keys, in one commit, and says whether it existed. Handles to it
    /// stay usable: they see an empty table. It takes no longer for a large table, whose space returns later.
    pub fn drop_table(&self, name: &str) -> Result<bool> {
        let table = self.table(name)?;
        Ok(clear(self.engine()?, &table, &keys::bounds(table.id(), &..), Goal::Drop)? > 0)
    }

    /// The database as it is now, for as long as the snapshot is kept. It holds no writer up.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Snapshot::new(self, Purpose::Reading)
    }

    /// Begins a transaction, whose [`commit`](Transaction::commit) may give [`Error::Conflict`].
    pub fn begin(&self) -> Result<Transaction> {
        Transaction::new(self, false)
    }

    /// Runs `work` in a transaction, and commits if it returns `Ok`.
    ///
    /// On a conflict `work` runs again, so it should have no other effects. It always gets through
    /// in the end. Inside it, a write to this database other than through the transaction is an error.
    pub fn transact<T, E: From<Error>>(
        &self,
        mut work: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        let engine = self.engine()?;
        let (mut turn, mut conflicts, mut pause, mut last_reads) = (None, 0, 2, Vec::new());
        let mut first_conflict = None;
        loop {
            if conflicts > 0 && turn.is_none() {
                let spent = first_conflict.get_or_insert_with(Instant::now).elapsed();
                if let Some(attempts) = u32::checked_sub(conflicts, CONFLICTS_BEFORE_TURN) {
                    turn = engine.turn.take(Client::current(&engine.region)?, attempts, spent)?;
                }
            }
            turn.take_if(|turn| !turn.renew(&last_reads));
            let mut transaction = Transaction::new(self, true)?;
            let outcome = {
                let _inside = Scope::enter(&engine.region, Kind::Transact);
                work(&mut transaction)
            };
            match transaction.install(outcome.is_ok(), &mut last_reads) {
                Err(Error::Conflict) => {
                    conflicts = conflicts.saturating_add(1);
                    sync::spin(&mut pause);
                }
                installed => {
                    // Others need not wait while we wait for the disk.
                    drop(turn);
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
        let scope = Scope::enter(&self.engine()?.region, Kind::Pipelined);
        let (outcome, awaited) = (work(), scope.awaited());
        drop(scope);
        // Only now, since `work` may have forked.
        let engine = self.engine().map_err(|error| awaited.explain(error))?;
        if outcome.is_err() {
            engine.wait_for_sync(awaited.end).map_err(|error| awaited.explain(error))?;
        }
        outcome.map(|value| Pending::new(value, awaited, &engine.syncer, self.0.clone()))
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
            Ok(last) => last.into_current().map_or(Ok(()), |attachment| close(&attachment.0)),
            Err(shared) => Self(shared).sync(),
        }
    }

    /// Sizes, counters, and who is attached. It reads no table, so it is cheap.
    pub fn stats(&self) -> Result<Stats> {
        inspect::stats(self.engine()?)
    }

    /// Verifies every checksum, the order of keys, every link, and that each page is used exactly
    /// once or free. Others read and write meanwhile.
    pub fn check(&self) -> Result<CheckReport> {
        inspect::check(self.engine()?)
    }

    /// Writes a consistent, compact copy to the new directory `destination`, while writers go on.
    /// The copy appears whole or not at all, and never in place of something else.
    pub fn backup(&self, destination: impl AsRef<Path>) -> Result<()> {
        backup::write(self, destination.as_ref())
    }

    /// Gives the space of deleted data and of old log back to the filesystem now. This also happens
    /// by itself, a moment after writing stops. What an open snapshot sees stays.
    pub fn reclaim(&self) -> Result<()> {
        let engine = self.engine()?;
        commit::check_writable(engine)?;
        engine.upkeep.reclaimer.reclaim()
    }
}

impl fmt::Debug for Db {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Db").field(&self.path()).finish()
    }
}
