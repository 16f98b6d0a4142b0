//! The store: databases, tables, transactions, and the upkeep that keeps them bounded.

mod backup;
mod catalog;
mod cleaner;
mod clear;
mod close;
mod commit;
mod counter;
mod db;
mod directory;
mod engine;
mod flusher;
mod held_files;
mod inspect;
mod iter;
mod keys;
mod layout;
mod open;
mod options;
pub mod process;
mod read_filter;
mod reclaimer;
mod reserve;
mod scopes;
mod snapshot;
mod space;
mod storage;
mod supervisor;
mod table;
mod target;
mod transaction;
mod turn;
mod upkeep;
mod watch;
mod watches;
mod write_set;

pub use db::Db;
pub use inspect::{Blocked, CheckReport, SnapshotHolder, Stats};
pub use iter::Iter;
pub use keys::{KeyRange, MAX_KEY_SIZE, MAX_TRANSACTION_SIZE, MAX_VALUE_SIZE};
pub use options::{Durability, Options};
pub use scopes::identify_tasks;
pub use snapshot::Snapshot;
pub use table::{Table, TableSize};
pub use transaction::Transaction;
pub use watch::Watcher;

/// A key and its value.
type Entry = (Vec<u8>, Vec<u8>);
