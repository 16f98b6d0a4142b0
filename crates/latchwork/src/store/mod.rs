//! The store: databases, tables, transactions, and the upkeep that keeps them bounded.

mod alarms;
mod attempt;
mod backup;
pub(crate) mod catalog;
mod chores;
mod cleaner;
mod clear;
pub(crate) mod clock;
mod close;
pub(crate) mod commit;
pub(crate) mod counter;
mod db;
mod directory;
mod ended;
pub(crate) mod engine;
mod expiry;
mod flusher;
mod held_files;
pub(crate) mod history;
pub(crate) mod inspect;
mod iter;
mod keys;
mod kind;
mod late_steps;
mod layout;
mod open;
mod options;
pub mod process;
mod read_filter;
mod reads;
mod reclaimer;
pub(crate) mod replica;
mod reserve;
mod retries;
pub(crate) mod scopes;
pub(crate) mod signal;
#[cfg(feature = "async")]
pub(crate) mod sleepers;
mod snapshot;
mod source;
mod space;
mod storage;
pub(crate) mod structure_state;
mod supervisor;
mod table;
mod target;
mod transaction;
mod ttl;
mod turn;
mod upkeep;
pub(crate) mod waiting;
mod watch;
mod watches;
mod write_set;

#[cfg(feature = "async")]
pub use attempt::has_attempted_write;
pub(crate) use chores::Duties;
pub use db::Db;
pub(crate) use ended::Ended;
pub use inspect::{Blocked, CheckReport, SnapshotHolder, Stats};
pub use iter::Iter;
pub use keys::{KeyRange, MAX_KEY_SIZE, MAX_TRANSACTION_SIZE, MAX_VALUE_SIZE};
pub(crate) use kind::{CEILING, Kind};
pub use options::{Durability, Options};
pub use scopes::identify_tasks;
pub(crate) use snapshot::Sight;
pub use snapshot::Snapshot;
pub use source::Source;
pub use table::{Table, TableSize};
pub use transaction::Transaction;
pub use ttl::Ttl;
pub use waiting::Waiting;
pub use watch::Watcher;

/// A key and its value.
pub(crate) type Entry = (Vec<u8>, Vec<u8>);
