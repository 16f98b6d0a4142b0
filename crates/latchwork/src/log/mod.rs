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

mod append;
mod chain;
mod flush;
mod handle;
mod options;
mod reader;
mod record;
mod recover;
mod ring;
mod salvage;
mod scan;
mod segments;
mod space;
mod wal;

pub(crate) use append::Appended;
pub use handle::{Log, MAX_RECORD_SIZE};
pub use options::{Options, SyncMethod};
pub use reader::Reader;
pub(crate) use recover::ScannedLog;
pub(crate) use salvage::worth_saving;
pub(crate) use segments::Directory;
pub(crate) use wal::{LANE, LogOffsets, SPACE, SYNC, SharedLog};

pub use crate::position::Lsn;
