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

mod cache;
mod evict;
mod fetch;
mod file;
mod frame;
mod guards;
mod handle;
mod mend;
mod options;
mod space;
mod table;
mod view;
mod write_back;

use std::fmt;

pub(crate) use cache::{
    CacheSize, DEFAULT_CACHE_SIZE, LogHooks, PAGE, PARTITION, PoolClient, PoolOffsets, SharedPool, TornPage,
    WRITE_BACK,
};
pub(crate) use fetch::{Heat, OptimisticRead};
pub(crate) use file::{OwnerData, PageFile, PageFileHeader};
pub(crate) use frame::{Frame, Latched, State};
pub use guards::{ReadGuard, WriteGuard};
pub use handle::{Pool, Stats};
pub use options::Options;
pub(crate) use options::check_cache_size;
pub(crate) use space::PunchSequence;
pub use view::PageView;

use crate::disk::format::{read, write};
use crate::position::Lsn;

/// The bytes of a page that are its user's. With the pool's header, a page takes 8 KiB.
pub const PAGE_SIZE: usize = BLOCK - BLOCK_HEADER;
pub(crate) const BLOCK: usize = 8192;
const BLOCK_HEADER: usize = 16;

pub(crate) type Page = [u8; PAGE_SIZE];
/// A page with its header, as a frame and the file hold it.
pub(crate) type Block = [u8; BLOCK];

/// The number of a page. A file's pages count from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub(crate) u64);

impl PageId {
    /// The page of this number.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// The page's number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl fmt::Display for PageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[inline]
pub(crate) fn page_of(block: &mut Block) -> &mut Page {
    block.last_chunk_mut().expect("a page is shorter than a block")
}

pub(crate) fn lsn_of(block: &Block) -> Lsn {
    Lsn(read(block, 8))
}

#[inline]
pub(crate) fn set_lsn(block: &mut Block, lsn: Lsn) {
    write(block, 8, lsn.0);
}
