//! The layout of values too large for a leaf. Each lies in one extent, after 8 bytes of header on
//! each page, and its cell holds a reference: the first page (u32) and the length (u32).
//!
//! Rules:
//! 1. The extent is allocated in the mini-transaction that adds its cell, and freed in the one that
//!    removes it.
//! 2. It never changes in between, and whoever reads it holds a snapshot that keeps the cell.
//!
//! It touches only the page that it is given.

use super::address::{Extent, PageNo};
use super::kind::PageKind;
use crate::disk::format::write;
use crate::pool::{PAGE_SIZE, PageView};

pub const HEADER: [u8; 8] = [PageKind::Overflow as u8, 0, 0, 0, 0, 0, 0, 0];
pub const BYTES_PER_PAGE: usize = PAGE_SIZE - HEADER.len();

pub fn pages_for(len: usize) -> u32 {
    len.div_ceil(BYTES_PER_PAGE) as u32
}

/// Where an overflow value lies.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct OverflowRef {
    pub first: PageNo,
    pub len: usize,
}

impl OverflowRef {
    /// What it takes of a cell.
    pub const SIZE: usize = 8;
    const FIRST_AT: usize = 0;
    const LEN_AT: usize = 4;

    pub fn read(leaf: PageView<'_>, at: usize) -> Self {
        Self { first: PageNo(leaf.u32_at(at + Self::FIRST_AT)), len: leaf.u32_at(at + Self::LEN_AT) as usize }
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let len = u32::try_from(self.len).expect("a value's length fits its reference");
        let mut bytes = [0; Self::SIZE];
        write(&mut bytes, Self::FIRST_AT, self.first.0);
        write(&mut bytes, Self::LEN_AT, len);
        bytes
    }

    pub fn extent(self) -> Extent {
        Extent { first: self.first, count: pages_for(self.len) }
    }
}
