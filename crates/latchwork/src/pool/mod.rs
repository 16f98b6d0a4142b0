//! A buffer pool that any number of processes share: checksummed pages of one file, cached in
//! shared memory.
//!
//! ```
//! use latchwork::pool::Pool;
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let path = directory.path().join("pages");
//! let pool = Pool::open(&path)?;
//! let id = {
//!     let mut page = pool.allocate()?;
//!     page[..8].copy_from_slice(&42u64.to_le_bytes());
//!     page.id()
//! };
//! assert_eq!(pool.read(id)?[0], 42);
//! assert_eq!(pool.read_optimistic(id, |page| page.u64_at(0))?, 42);
//! pool.flush()?;
//! # Ok::<(), latchwork::Error>(())
//! ```
//!
//! If a process is killed, or panics, while it holds a [`WriteGuard`], that page goes back to what
//! the file holds: every change to it since it was last written is lost, by whichever process.
//! [`Options::rebuild_with`] lets a log make them good. If every process dies, all changes since the
//! last [`Pool::flush`] may be lost. No page is ever torn.

mod block;
mod bypass;
mod checkpoint;
mod client;
mod copy_table;
mod double;
mod evict;
mod file;
mod file_sync;
mod frame;
mod growth;
mod guards;
mod handle;
mod options;
mod page_recovery;
mod repair;
mod shared;
mod space;
mod table;
mod view;
mod write_back;

pub(crate) use block::{BLOCK, Block, Page, lsn_of, page_of, set_lsn};
pub use block::{PAGE_SIZE, PageId};
pub(crate) use bypass::Piece;
pub(crate) use client::{OptimisticRead, PageAsRead, PoolClient};
pub(crate) use evict::Heat;
pub(crate) use file::{OwnerData, PageFile, PageFileHeader};
pub(crate) use frame::{Frame, FrameState, Latched};
pub use guards::{ReadGuard, WriteGuard};
pub use handle::{Pool, Stats};
pub use options::Options;
pub(crate) use options::check_cache_size;
pub(crate) use shared::{
    CacheSize, DEFAULT_CACHE_SIZE, EvictionPolicy, HITS, LogHooks, MISSES, PoolOffsets, SharedPool, TornPage,
};
pub(crate) use space::PunchSequence;
pub use view::PageView;
