//! The features of a database's format: what has been added to it since version 1.
//!
//! Rules:
//! 1. Each has one bit, in the mask of features needed to read or in that of those needed only to
//!    write. Neither a bit, nor a code or flag that a feature gives a meaning, is ever used again.
//! 2. Before each use of a feature, its user calls `PoolClient::enable_features`. A database that
//!    never uses one stays open to the releases that lack it.

use crate::disk::format::Features;

/// Provisional versions, the status rows of their commits, and the redo that makes and stamps them.
pub const PROVISIONAL_VERSIONS: Features = Features { to_read: 1 << 0, to_write: 0 };
pub const RANGE_TOMBSTONES: Features = Features { to_read: 1 << 1, to_write: 0 };
/// The marks on nodes, and on the links to them.
pub const ALL_DEAD_MARKS: Features = Features { to_read: 1 << 2, to_write: 0 };
/// Values that share pages, and the maps of their granules.
pub const SHARED_PAGES: Features = Features { to_read: 1 << 3, to_write: 0 };
/// Values that are not in the log, and the redo that reserves their pages.
pub const WRITE_ONCE_VALUES: Features = Features { to_read: 1 << 4, to_write: 0 };
/// The redo that moves cells to a neighbouring leaf.
pub const SHIFTS: Features = Features { to_read: 1 << 5, to_write: 0 };
/// Cells with deadlines, and the index of those.
pub const DEADLINES: Features = Features { to_read: 1 << 6, to_write: 0 };
/// Rows that belong to no table: those of caches, queues and locks.
pub const STRUCTURES: Features = Features { to_read: 1 << 7, to_write: 0 };
/// Records with notes, and the rows of the consumers for whom the log is kept.
pub const HISTORY: Features = Features { to_read: 1 << 8, to_write: 0 };
/// The row that makes a database a replica, which only its follower may write.
pub const REPLICAS: Features = Features { to_read: 0, to_write: 1 << 0 };

pub const KNOWN: Features = PROVISIONAL_VERSIONS
    .with(RANGE_TOMBSTONES)
    .with(ALL_DEAD_MARKS)
    .with(SHARED_PAGES)
    .with(WRITE_ONCE_VALUES)
    .with(SHIFTS)
    .with(DEADLINES)
    .with(STRUCTURES)
    .with(HISTORY)
    .with(REPLICAS);
