//! What a page is, which its first byte says.
//!
//! Rules:
//! 1. A code is never reused, and a page with an unknown code is damaged.
//!
//! It touches only the page that it is given.

use crate::pool::PageView;

/// Where every page has its kind.
pub const KIND_AT: usize = 0;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u8)]
pub enum PageKind {
    Free = 0,
    /// A leaf or an inner page.
    Node = 1,
    /// A piece of a value that is too large for a leaf.
    Overflow = 2,
    /// An allocation bitmap.
    Map = 3,
    /// Granules of several values.
    Shared = 4,
    /// A bitmap of the granules in use.
    GranuleMap = 5,
    /// The links to the granule maps of one allocation map's pages.
    GranuleIndex = 6,
}

impl PageKind {
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        match code {
            0 => Some(Self::Free),
            1 => Some(Self::Node),
            2 => Some(Self::Overflow),
            3 => Some(Self::Map),
            4 => Some(Self::Shared),
            5 => Some(Self::GranuleMap),
            6 => Some(Self::GranuleIndex),
            _ => None,
        }
    }

    /// `None` if the page's code is unknown.
    #[inline]
    pub fn of(page: PageView<'_>) -> Option<Self> {
        Self::from_code(page.u8_at(KIND_AT))
    }

    #[inline]
    pub fn is_kind_of(self, page: PageView<'_>) -> bool {
        page.u8_at(KIND_AT) == self as u8
    }
}
