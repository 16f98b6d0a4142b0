//! Caches, queues and locks. Each is some rows of the store, so it is logged, recovered and backed up as tables are.
//!
//! Rules:
//! 1. A structure's rows agree with each other after every commit, so a death leaves nothing to repair.
//! 2. A commit that depends on what it finds there is made under the structure's latch ([`rows::serially`]), so such
//!    commits never conflict with each other.
//! 3. What a process holds, it holds by a row that names it as the [`Owner`](crate::shm::Owner). Whoever waits for that
//!    thing removes the row once the owner has gone. No such row need reach the disk: a power cut ends every owner.
//!
//! This file has the ways in: from a [`Db`], and from the thread that does its chores.

mod cache;
mod lock;
mod queue;
mod rows;

pub use cache::{Cache, CacheStats};
pub use lock::{Lock, LockGuard, LockStats};
pub use queue::{FailedJob, Job, NewJob, Queue, QueueStats, Unseen};

use crate::store::{Duties, Kind, catalog, commit, inspect};
use crate::tree::features::STRUCTURES;
use crate::{CheckReport, Db, Error, Result, Table};

pub const DUTIES: Duties = Duties { attend, sweep: cache::sweep };

fn attend(db: &Db, topic: u64) -> Result<Option<u64>> {
    match Kind::of(topic) {
        Some(Kind::Locks) => lock::attend(&Table::new(db, Kind::Locks, ""), topic),
        Some(Kind::Queue) => match catalog::name_of(&rows::glance(db)?, topic)? {
            Some(name) => queue::attend(&Table::new(db, Kind::Queue, &name)),
            None => Ok(None),
        },
        _ => Ok(None),
    }
}

impl Db {
    /// The cache `name`, which is made if it is missing. No table, queue or lock may have that name.
    pub fn cache(&self, name: &str) -> Result<Cache> {
        self.open_structure(Kind::Cache, name, |rows| Ok(Cache::new(rows)))
    }

    /// The queue `name`, which is made if it is missing. No table, cache or lock may have that name.
    pub fn queue(&self, name: &str) -> Result<Queue> {
        self.queue_with(name, Ok)
    }

    /// [`queue`](Self::queue), which makes nothing if `configure` fails. For this project's bindings.
    #[doc(hidden)]
    pub fn queue_with(&self, name: &str, configure: impl FnOnce(Queue) -> Result<Queue>) -> Result<Queue> {
        self.open_structure(Kind::Queue, name, |rows| configure(Queue::new(rows)))
    }

    /// The lock `name`, which is not yet acquired. No table, cache or queue may have that name. Nothing is kept of a
    /// lock while nobody holds or awaits it, so any number of names will do.
    pub fn lock(&self, name: &str) -> Result<Lock> {
        self.semaphore(name, 1)
    }

    /// A [`lock`](Self::lock) that so many may hold at once. All who use it at one time must give the same `limit`.
    pub fn semaphore(&self, name: &str, limit: u32) -> Result<Lock> {
        Lock::named(self.table_of_kind(Kind::Locks, name)?.0, name, limit)
    }

    /// The names of the caches, in order.
    pub fn caches(&self) -> Result<Vec<String>> {
        catalog::names(&self.snapshot()?, Kind::Cache)
    }

    /// The names of the queues, in order.
    pub fn queues(&self) -> Result<Vec<String>> {
        catalog::names(&self.snapshot()?, Kind::Queue)
    }

    /// The locks that are held now, in order of their names.
    pub fn locks(&self) -> Result<Vec<LockStats>> {
        lock::all_stats(&Table::new(self, Kind::Locks, ""))
    }

    /// Deletes a cache, and says whether it existed. A handle to it makes it anew, with the default bound.
    pub fn drop_cache(&self, name: &str) -> Result<bool> {
        let existed = self.drop_structure(Kind::Cache, name)?;
        cache::forget_counts(&Table::new(self, Kind::Cache, name)).map(|()| existed)
    }

    /// Deletes a queue with all its jobs, and says whether it existed. A handle to it makes it anew.
    pub fn drop_queue(&self, name: &str) -> Result<bool> {
        self.drop_structure(Kind::Queue, name)
    }

    /// Verifies every checksum, the order of keys, every link, and that each page is used exactly once or free; and
    /// that the rows of each cache, queue and lock agree. Others read and write meanwhile.
    pub fn check(&self) -> Result<CheckReport> {
        let mut report = inspect::check(self)?;
        if report.is_ok() {
            let mut note = |checked: Result<()>| match checked {
                Err(error @ Error::Damaged { .. }) => {
                    report.problems.push(error.to_string());
                    Ok(())
                }
                other => other,
            };
            let snapshot = rows::glance(self)?;
            for name in catalog::names(&snapshot, Kind::Queue)? {
                note(queue::check(&snapshot, &Table::new(self, Kind::Queue, &name)))?;
            }
            for name in catalog::names(&snapshot, Kind::Cache)? {
                note(cache::check(&snapshot, &Table::new(self, Kind::Cache, &name)))?;
            }
            note(lock::check(&snapshot, &Table::new(self, Kind::Locks, "")))?;
        }
        Ok(report)
    }

    fn open_structure<T>(&self, kind: Kind, name: &str, wrap: impl FnOnce(Table) -> Result<T>) -> Result<T> {
        let ((rows, exists), engine) = (self.table_of_kind(kind, name)?, self.engine()?);
        let handle = wrap(rows.clone())?;
        if !exists && engine.expect_writable().is_ok() {
            if lock::is_in_use(&Table::new(self, Kind::Locks, ""), name)? {
                return Err(catalog::name_in_use(self.path(), name, Kind::Locks, kind));
            }
            commit::admit(engine)?.pages().enable_features(STRUCTURES)?;
            rows.list()?;
        }
        Ok(handle)
    }

    fn drop_structure(&self, kind: Kind, name: &str) -> Result<bool> {
        let (rows, _) = self.table_of_kind(kind, name)?;
        rows::exclusively(&rows, || rows.drop_whole())
    }
}
