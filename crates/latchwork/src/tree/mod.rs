//! The B+tree: versioned leaves, page allocation, and the redo records that change them.
//!
//! Rules:
//! 1. Readers take no latch. They read a page optimistically, and confirm its parent afterwards.
//! 2. Every change is a mini-transaction ([`write::mtr`]): latch the pages, mark them changing, append
//!    one record, apply it, release. Recovery applies the same record with the same code.
//! 3. So a mini-transaction that has its position is either applied or still holds its pages, and the
//!    log's reserved end is both a snapshot and a redo point.
//! 4. A version is stamped with the end of its record. It is visible to snapshots from there on.
//!    That of a large commit is provisional at first, and is stamped with that commit's position later.
//! 5. Whatever a page or a record holds, the result is data or an error. An assertion is only ever
//!    about what this code itself computed.
//!
//! Each module uses only those before it, except that a commit which keeps failing runs the check:
//!
//! | Module | Job |
//! |---|---|
//! | [`features`] | What has been added to the format since version 1 |
//! | [`page`] | The formats of pages |
//! | [`redo`] | The formats of log records, and applying one to a page |
//! | [`state`] | Shared memory: commits in flight, the drop epoch, snapshots, and the progress of vacuum |
//! | [`read`] | Searches, lookups and cursors |
//! | [`mod@write`] | Mini-transactions: allocation, new versions, stamping, pruning, splits and merges |
//! | [`commit`] | Small and large commits, and validation |
//! | [`maintenance`] | Vacuum, checkpoints, recovery and checking |
//! | [`handle`] | [`Tree`] and [`Access`], which hand each job what it needs |

mod commit;
pub mod features;
mod handle;
mod maintenance;
mod page;
mod read;
mod redo;
mod state;
mod write;

pub use commit::large::{LargeCommit, Position};
pub use commit::retry;
pub use commit::small::{self, Attempt, EpochUse, SmallCommit};
pub use commit::validate::{Span, Validator};
pub use handle::{Access, Tree, TreeState};
pub use maintenance::check::{Counted, Findings};
pub use maintenance::checkpoint::CheckpointOptions;
pub use maintenance::vacuum::LEAVES_PER_STEP;
pub use page::cell::{CommitId, Deadline, MAX_KEY};
pub use page::overflow::OverflowRef;
pub use page::system_row::{CONSUMER_ROWS, range_tombstone_keys, stored_bound};
pub use read::cursor::{Cursor, Move};
pub use read::lookup::{Copied, Lookup, Value};
pub use read::maps::PageCounts;
pub use read::overflow::may_copy;
pub use read::sample::Stretch;
pub use read::search::Direction;
pub use read::system_rows::Row as SystemRow;
pub use redo::record::{Note, note_in};
pub use state::drop_epoch::Epoch;
pub use state::snapshots::{OldestSnapshot, OpenSnapshot, Purpose};
pub use write::change::{Change, OldValue, ShortValue, Write};
pub use write::writer::Writer;
