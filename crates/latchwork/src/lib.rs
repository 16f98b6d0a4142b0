//! An embedded, transactional, ordered key-value store that thousands of processes can write at
//! once, with no server, and that carries on when any of them is killed.
//!
//! ```
//! use latchwork::Db;
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let path = directory.path().join("app.db");
//! let db = Db::open(&path)?;
//! let jobs = db.table("jobs")?;
//! jobs.put("a", "1")?;
//!
//! db.transact(|tx| {
//!     let old = tx.get(&jobs, "a")?;
//!     tx.put(&jobs, "b", old.unwrap_or_default())
//! })?;
//!
//! for entry in jobs.iter() {
//!     let (key, value) = entry?;
//!     assert_eq!(value, b"1");
//! }
//! # Ok::<(), latchwork::Error>(())
//! ```
//!
//! Keys can [expire](Table::with_ttl), and a database also has [caches](Cache), [queues](Queue) and [locks](Lock).
//! Tables can be [`typed`], and their [`changes`] followed. With the feature `async`, each call that may wait has an `_async` form, for any runtime.
//!
//! The store stands on three libraries that can be used without it: [`latch`], [`log`] and [`pool`].
#![deny(unsafe_code)]
#![warn(missing_docs)]

pub mod changes;
mod disk;
mod error;
#[cfg(feature = "async")]
mod futures;
pub mod latch;
mod latch_order;
pub mod log;
#[cfg(all(test, models))]
mod models;
mod os;
pub mod pool;
mod position;
#[doc(hidden)]
pub mod replication;
#[cfg(test)]
mod seeds;
mod shm;
mod store;
mod structures;
#[cfg(feature = "internal-testing")]
#[doc(hidden)]
pub mod testing;
mod tree;
pub mod typed;

pub use error::{Error, Result};
pub use log::Pending;
#[doc(hidden)]
pub use os::{
    blocking::{before_blocking, is_in_attempt},
    thread::Thread,
};
pub use store::{
    Blocked, CheckReport, Db, Durability, Iter, KeyRange, MAX_KEY_SIZE, MAX_TRANSACTION_SIZE, MAX_VALUE_SIZE,
    Options, Snapshot, SnapshotHolder, Source, Stats, Table, TableSize, Transaction, Ttl, Watcher,
};
#[doc(hidden)]
pub use store::{
    Waiting, identify_tasks,
    process::{pause_threads, resume_threads, sync_before_exit},
};
#[doc(hidden)]
pub use structures::Unseen;
pub use structures::{
    Cache, CacheStats, FailedJob, Job, Lock, LockGuard, LockStats, NewJob, Queue, QueueStats,
};
#[cfg(feature = "async")]
#[doc(hidden)]
pub use {futures::Attempts, os::helpers::Unblocked, store::has_attempted_write};
#[cfg(feature = "async")]
pub use {
    futures::{Entries, LentTransaction},
    os::helpers::unblock,
};
