//! A write-ahead log that any number of processes append to at once, with group commit.
//!
//! ```
//! use latchwork::log::Log;
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let path = directory.path().join("events");
//! let log = Log::open(&path)?;
//! let at = log.append(b"order 17 shipped")?;
//! log.sync_to(at)?;
//!
//! for record in log.read_from(log.start()?)? {
//!     assert_eq!(record?, (at, b"order 17 shipped".to_vec()));
//! }
//! # Ok::<(), latchwork::Error>(())
//! ```
//!
//! A process may be killed at any point: its record is then there whole, or not at all.

mod chain;
mod group_commit;
mod handle;
mod lanes;
mod options;
mod pending;
mod reader;
mod record;
mod recover;
mod ring;
mod salvage;
mod scan;
mod segments;
mod shared;
mod space;
mod state;
mod syncer;

pub use handle::{Log, MAX_RECORD_SIZE};
pub(crate) use lanes::Appended;
pub use options::{Options, SyncMethod};
pub(crate) use pending::Awaited;
pub use pending::Pending;
pub use reader::Reader;
pub(crate) use recover::ScannedLog;
pub(crate) use salvage::worth_saving;
pub(crate) use scan::Scan;
pub(crate) use segments::LogDirectory;
pub(crate) use shared::SharedLog;
pub(crate) use state::LogOffsets;
pub(crate) use syncer::{LogOwner, Syncer};

pub use crate::position::Lsn;
