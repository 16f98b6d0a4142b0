//! What this crate's own tests need from inside it. Not a stable API.

use std::sync::Arc;
use std::time::Duration;

use crate::disk::Files;
pub use crate::disk::format::{Features, checksum, checksum_at};
pub use crate::disk::{Disk, RawFile};
pub use crate::os::kill::{Fate, arm};
use crate::{Db, Options, Result, log, pool};

/// Settings that only tests change.
pub trait TestOptions: Sized {
    /// The log's ring and segments: powers of two, from 64 KiB.
    fn log_sizes(self, ring: usize, segment: u64) -> Self;
    /// Takes a checkpoint after this much log.
    fn checkpoint_every(self, bytes: u64) -> Self;
    /// Starts no thread: clients do all upkeep, and only they sync `Relaxed` commits.
    fn without_threads(self) -> Self;
    /// Does not stand for election, so that no thread of this process finishes another's work.
    fn without_supervisor(self) -> Self;
    /// Has those who wait for a job or a lock look only when they are woken.
    fn without_own_looks(self) -> Self;
    /// Commits without checking what was read, to show that the checker notices.
    fn without_validation(self) -> Self;
    /// Makes a large commit of any with more keys than `count`, and a range tombstone of any such range.
    fn most_small_writes(self, count: usize) -> Self;
    /// Knows `features` too, as a later release would.
    fn knowing(self, features: Features) -> Self;
    /// Keeps the files on `disk`, with a region that no other handle shares.
    fn disk(self, disk: Arc<dyn Disk>) -> Self;
}

impl TestOptions for Options {
    fn log_sizes(mut self, ring: usize, segment: u64) -> Self {
        (self.tuning.ring_size, self.tuning.segment_size) = (ring, segment);
        self
    }

    fn checkpoint_every(mut self, bytes: u64) -> Self {
        self.tuning.checkpoint_interval = bytes..=bytes;
        self
    }

    fn without_threads(mut self) -> Self {
        self.tuning.threads = false;
        self
    }

    fn without_supervisor(mut self) -> Self {
        self.tuning.supervisor = false;
        self
    }

    fn without_own_looks(mut self) -> Self {
        self.tuning.own_looks = false;
        self
    }

    fn without_validation(mut self) -> Self {
        self.tuning.validation = false;
        self
    }

    fn most_small_writes(mut self, count: usize) -> Self {
        self.tuning.most_small_writes = count;
        self
    }

    fn knowing(mut self, features: Features) -> Self {
        self.tuning.known_features = self.tuning.known_features.with(features);
        self
    }

    fn disk(mut self, disk: Arc<dyn Disk>) -> Self {
        self.tuning.disk = Some(disk);
        self
    }
}

/// [`TestOptions::disk`] for a log.
pub fn log_on(mut options: log::Options, disk: Arc<dyn Disk>) -> log::Options {
    options.disk = Some(Files(disk));
    options
}

/// [`TestOptions::disk`] for a pool.
pub fn pool_on(mut options: pool::Options, disk: Arc<dyn Disk>) -> pool::Options {
    options.disk = Some(Files(disk));
    options
}

/// Puts the clock of deadlines on. It then stands still until the wall clock catches up, which must be within a minute.
pub fn advance_clock(db: &Db, time: Duration) -> Result<()> {
    let clock = &db.engine()?.clock;
    let then = clock.after(time);
    clock.has_passed(then, then);
    Ok(())
}

/// The rows of the structures, as a table that a test can spoil.
pub mod rows {
    use crate::store::Kind;
    use crate::{Db, Table};

    /// Those of the queue `name`.
    pub fn of_queue(db: &Db, name: &str) -> Table {
        Table::new(db, Kind::Queue, name)
    }

    /// Those of the cache `name`.
    pub fn of_cache(db: &Db, name: &str) -> Table {
        Table::new(db, Kind::Cache, name)
    }

    /// Those of all locks.
    pub fn of_locks(db: &Db) -> Table {
        Table::new(db, Kind::Locks, "")
    }

    /// The index of deadlines.
    pub fn of_deadlines(db: &Db) -> Table {
        Table::new(db, Kind::Deadlines, "")
    }
}

/// Takes a checkpoint now, and nothing else.
pub fn checkpoint(db: &Db) -> Result<()> {
    db.engine()?.upkeep.reclaimer.checkpoint_now()
}

/// Syncs the page file and gives back the copies of pages, as an idle database does.
pub fn shed_copies(db: &Db) -> Result<()> {
    db.engine()?.access()?.pages().space().shed_copies()
}

/// How many pages the pool has written.
pub fn pages_written(db: &Db) -> Result<u64> {
    Ok(db.engine()?.tree.pool.pages_written())
}

/// Vacuums now, and nothing else.
pub fn vacuum(db: &Db) -> Result<()> {
    db.engine()?.upkeep.reclaimer.vacuum_now()
}

/// Has the thread for chores sweep what has expired, but here and now.
pub fn sweep(db: &Db) -> Result<()> {
    let engine = db.engine()?;
    engine.chores.start_sweep();
    engine.chores.step(engine, db).map(drop)
}

/// Does what a later release must before it uses `features`.
pub fn enable_features(db: &Db, features: Features) -> Result<()> {
    db.engine()?.access()?.pages().enable_features(features)
}
