//! The layout of values too large for a leaf. Such a value has an extent to itself, or else lies in consecutive
//! granules of *shared* pages. Either kind of page has 8 bytes of header.
//!
//! ```text
//! reference to an extent:   first page u32, length u32
//! reference to granules:    first page u32, length u16, first granule there u16
//! ```
//!
//! Rules:
//! 1. A value's room is allocated in the mini-transaction that adds its cell, and freed in the one that
//!    removes it.
//! 2. An extent never changes in between. Granules change only along with their cell, and only if no snapshot
//!    sees it. So whoever reads a value holds such a snapshot, or else confirms the leaf afterwards.
//!
//! It touches only the page that it is given.

use std::ops::Range;

use super::address::{Extent, PageNo};
use super::cell::Meta;
use super::granule::{GRANULE, GRANULES_PER_PAGE, Granules};
use super::kind::PageKind;
use crate::disk::format::write;
use crate::pool::{PAGE_SIZE, PageView};

pub const HEADER_LEN: usize = 8;
pub const BYTES_PER_PAGE: usize = PAGE_SIZE - HEADER_LEN;
const BYTES_PER_SHARED_PAGE: usize = GRANULES_PER_PAGE * GRANULE;
const _: () = assert!(BYTES_PER_SHARED_PAGE <= BYTES_PER_PAGE);
/// An extent wastes at most a sixth on a value that is longer than this.
pub const MAX_SHARED: usize = 5 * BYTES_PER_SHARED_PAGE;
const _: () = assert!(MAX_SHARED <= u16::MAX as usize);

pub const fn header(kind: PageKind) -> [u8; HEADER_LEN] {
    [kind as u8, 0, 0, 0, 0, 0, 0, 0]
}

/// Of an extent.
pub fn pages_for(len: usize) -> u32 {
    len.div_ceil(BYTES_PER_PAGE) as u32
}

/// The most shared pages that a value can touch.
pub fn most_shared_pages_for(len: usize) -> usize {
    len.div_ceil(BYTES_PER_SHARED_PAGE) + 1
}

/// Where an overflow value lies.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct OverflowRef {
    pub first: PageNo,
    pub len: usize,
    /// Its first granule on that page, if it shares its pages.
    granule: Option<u16>,
}

/// The part of a value that lies in one page.
pub struct PagePart {
    pub page: PageNo,
    pub in_page: Range<usize>,
}

impl OverflowRef {
    /// What it takes of a cell.
    pub const SIZE: usize = 8;
    const FIRST_AT: usize = 0;
    const LEN_AT: usize = 4;
    const GRANULE_AT: usize = 6;

    pub fn in_extent(first: PageNo, len: usize) -> Self {
        Self { first, len, granule: None }
    }

    pub fn in_granules(granules: Granules, len: usize) -> Self {
        assert!(Granules::count_for(len) == granules.count, "a value does not suit its granules");
        Self { first: granules.first_page, len, granule: Some(granules.first as u16) }
    }

    #[inline]
    pub fn read(leaf: PageView<'_>, at: usize, meta: Meta) -> Self {
        let first = PageNo(leaf.u32_at(at + Self::FIRST_AT));
        if meta.is_shared() {
            let (len, granule) = (leaf.u16_at(at + Self::LEN_AT), leaf.u16_at(at + Self::GRANULE_AT));
            Self { first, len: len.into(), granule: Some(granule) }
        } else {
            Self::in_extent(first, leaf.u32_at(at + Self::LEN_AT) as usize)
        }
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let len = u32::try_from(self.len).expect("a value's length fits its reference");
        let mut bytes = [0; Self::SIZE];
        write(&mut bytes, Self::FIRST_AT, self.first.0);
        write(&mut bytes, Self::LEN_AT, len);
        if let Some(granule) = self.granule {
            assert!(self.len <= MAX_SHARED, "a value is too long to share its pages");
            write(&mut bytes, Self::GRANULE_AT, granule);
        }
        bytes
    }

    pub fn meta(self) -> Meta {
        if self.granule.is_some() { Meta::SHARED } else { Meta::OVERFLOW }
    }

    #[inline]
    pub fn page_kind(self) -> PageKind {
        if self.granule.is_some() { PageKind::Shared } else { PageKind::Overflow }
    }

    #[inline]
    pub fn granules(self) -> Option<Granules> {
        let first = self.granule?.into();
        Some(Granules { first_page: self.first, first, count: Granules::count_for(self.len) })
    }

    /// The pages that it touches.
    pub fn extent(self) -> Extent {
        self.granules().map_or(Extent { first: self.first, count: pages_for(self.len) }, Granules::extent)
    }

    /// Where some `bytes` of it lie.
    #[inline]
    pub fn parts(self, bytes: Range<usize>) -> impl Iterator<Item = PagePart> {
        let (per_page, skipped) = match self.granule {
            Some(granule) => (BYTES_PER_SHARED_PAGE, usize::from(granule) * GRANULE),
            None => (BYTES_PER_PAGE, 0),
        };
        let (start, end) = (skipped + bytes.start, skipped + bytes.end);
        let mut index = start / per_page;
        std::iter::from_fn(move || {
            let (base, page) = (index * per_page, PageNo(self.first.0.saturating_add(index as u32)));
            let in_data = start.saturating_sub(base)..end.saturating_sub(base).min(per_page);
            index += 1;
            (!in_data.is_empty())
                .then(|| PagePart { page, in_page: HEADER_LEN + in_data.start..HEADER_LEN + in_data.end })
        })
    }
}
