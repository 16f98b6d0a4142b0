//! Pages, their numbers, and the block: a page with the header that the pool gives it.

use std::fmt;

use crate::disk::format::{read, write};
use crate::position::Lsn;

/// The bytes of a page that are its user's. With the pool's header, a page takes 8 KiB.
pub const PAGE_SIZE: usize = BLOCK - BLOCK_HEADER;
pub const BLOCK: usize = 8192;
pub const BLOCK_HEADER: usize = 16;

pub type Page = [u8; PAGE_SIZE];
/// A page with its header, as a frame and the file hold it.
pub type Block = [u8; BLOCK];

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
pub fn page_of(block: &mut Block) -> &mut Page {
    block.last_chunk_mut().expect("a page is shorter than a block")
}

#[inline(always)]
pub fn page_in(block: &Block) -> &Page {
    block.last_chunk().expect("a page is shorter than a block")
}

pub fn lsn_of(block: &Block) -> Lsn {
    Lsn(read(block, 8))
}

#[inline]
pub fn set_lsn(block: &mut Block, lsn: Lsn) {
    write(block, 8, lsn.0);
}
