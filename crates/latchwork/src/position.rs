//! Positions in a log. The log hands them out, and the pool stamps pages with them.

use std::fmt;
use std::ops::{Add, Sub};

/// A position in a log's byte stream. A later record has a greater one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub(crate) u64);

impl Lsn {
    /// The position that [`get`](Self::get) gave as a number.
    pub const fn new(position: u64) -> Self {
        Self(position)
    }

    /// The position as a number, to store or to send.
    pub const fn get(self) -> u64 {
        self.0
    }

    #[inline]
    pub(crate) fn align_down(self, to: usize) -> Self {
        Self(self.0 - self.0 % to as u64)
    }

    pub(crate) fn align_up(self, to: usize) -> Self {
        Self(self.0.next_multiple_of(to as u64))
    }
}

/// The position so many bytes on. It is not, in general, that of a record.
impl Add<usize> for Lsn {
    type Output = Self;

    #[inline]
    fn add(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(bytes as u64))
    }
}

/// The bytes from one position to another; zero if the second is the later.
impl Sub for Lsn {
    type Output = u64;

    #[inline]
    fn sub(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
