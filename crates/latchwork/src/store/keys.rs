//! Keys as the tree has them, and ranges of them.
//!
//! All tables share one tree. A key there is its table's prefix of 8 bytes, then the user's key.
//! A leaf stores only what its keys do not share, so the prefix costs next to nothing.

use std::ops::{Bound, Range, RangeBounds, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use arrayvec::ArrayVec;

use crate::tree::MAX_KEY;

pub const PREFIX: usize = 8;
/// The longest key: 2,000 bytes.
pub const MAX_KEY_SIZE: usize = MAX_KEY - PREFIX;
/// The longest value: 1 GiB.
pub const MAX_VALUE_SIZE: usize = 1 << 30;
/// The most that one transaction writes, keys and values together: 2 GiB.
pub const MAX_TRANSACTION_SIZE: usize = 2 << 30;

/// A key with its table's prefix, on the stack.
pub type FullKey = ArrayVec<u8, MAX_KEY>;

/// Keys with their prefix, from the start up to the end.
pub type Bounds = Range<Vec<u8>>;

/// A range of keys: `..`, `a..b`, `a..=b`, `a..`, `..b`, `..=b`, or a pair of [`Bound`]s.
///
/// One whose start is after its end is empty.
pub trait KeyRange: sealed::Sealed {}

mod sealed {
    use std::ops::Bound;

    pub trait Sealed {
        fn key_bounds(&self) -> [Bound<&[u8]>; 2];
    }
}

macro_rules! key_ranges {
    ($($range:ty),*) => {$(
        impl<K: AsRef<[u8]>> KeyRange for $range {}
        impl<K: AsRef<[u8]>> sealed::Sealed for $range {
            fn key_bounds(&self) -> [Bound<&[u8]>; 2] {
                [self.start_bound(), self.end_bound()].map(|bound| bound.map(K::as_ref))
            }
        }
    )*};
}
key_ranges!(Range<K>, RangeInclusive<K>, RangeFrom<K>, RangeTo<K>, RangeToInclusive<K>, (Bound<K>, Bound<K>));

impl KeyRange for RangeFull {}
impl sealed::Sealed for RangeFull {
    fn key_bounds(&self) -> [Bound<&[u8]>; 2] {
        [Bound::Unbounded; 2]
    }
}

/// The keys of `range` in the table whose prefix is `table`.
pub fn bounds(table: u64, range: &impl KeyRange) -> Bounds {
    let at = |key: &[u8], past: &[u8]| [&table.to_be_bytes(), key, past].concat();
    let [start, end] = range.key_bounds();
    let start = match start {
        Bound::Included(key) => at(key, &[]),
        Bound::Excluded(key) => at(key, &[0]),
        Bound::Unbounded => at(&[], &[]),
    };
    let end = match end {
        Bound::Included(key) => at(key, &[0]),
        Bound::Excluded(key) => at(key, &[]),
        Bound::Unbounded => (table + 1).to_be_bytes().into(),
    };
    let end = if end < start { start.clone() } else { end };
    start..end
}

/// The keys that begin with `prefix` in the table whose prefix is `table`.
pub fn prefix_bounds(table: u64, prefix: &[u8]) -> Bounds {
    let start = [&table.to_be_bytes(), prefix].concat();
    let mut end = start.clone();
    // A table's prefix never begins with all ones, so some byte can be raised.
    while end.pop_if(|last| *last == u8::MAX).is_some() {}
    end.last_mut().into_iter().for_each(|last| *last += 1);
    start..end
}
