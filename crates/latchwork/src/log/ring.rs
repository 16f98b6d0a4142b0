//! The log's buffer: a plain ring of shared bytes, indexed by position.
//!
//! Rules:
//! 1. Bytes are written only by the holder of the lane that reserved them.
//! 2. They are read only once no lane is still filling them.
//! 3. They are reserved again only once durable, so the holder of the write latch, or of every
//!    lane, may read all above the durable end.
#![allow(unsafe_code)]

use std::ops::Range;

use super::Lsn;
use crate::Result;
use crate::shm::{Bytes, Region};

pub struct Ring(pub Bytes);

impl Ring {
    /// A power of two.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The offset of `at`, and how many of `len` bytes come before the ring wraps.
    #[inline]
    fn place(&self, at: Lsn, len: usize) -> (usize, usize) {
        let offset = at.0 as usize & (self.size() - 1);
        (offset, len.min(self.size() - offset))
    }

    /// Gives the positions of `range` space in a small region.
    pub fn claim(&self, region: &Region, range: Range<Lsn>) -> Result<()> {
        let len = ((range.end - range.start) as usize).min(self.size());
        let (offset, before_wrap) = self.place(range.start, len);
        let mut parts =
            [(offset, before_wrap), (0, len - before_wrap)].into_iter().filter(|&(_, len)| len > 0);
        parts.try_for_each(|(offset, len)| region.space.claim_bytes(self.0.at(offset, len), len))
    }

    /// # Safety
    /// Nobody else touches these positions meanwhile, and no slice from `read` covers them: rule 1.
    #[inline]
    pub unsafe fn write(&self, at: Lsn, bytes: &[u8]) {
        let (offset, before_wrap) = self.place(at, bytes.len());
        let copy = |offset, part: &[u8]| {
            // SAFETY: `at` checks the bounds, and the caller answers for the rest.
            unsafe { self.0.at(offset, part.len()).copy_from_nonoverlapping(part.as_ptr(), part.len()) }
        };
        if before_wrap == bytes.len() {
            copy(offset, bytes);
        } else {
            copy(offset, &bytes[..before_wrap]);
            copy(0, &bytes[before_wrap..]);
        }
    }

    /// The bytes of `range`, in the two parts that a wrap makes of them.
    ///
    /// # Safety
    /// Nobody writes these positions while the slices live: rules 2 and 3.
    pub unsafe fn read(&self, range: Range<Lsn>) -> [&[u8]; 2] {
        let len = (range.end - range.start) as usize;
        let (offset, before_wrap) = self.place(range.start, len);
        // SAFETY: `at` checks the bounds, and the caller answers for the rest.
        [(offset, before_wrap), (0, len - before_wrap)]
            .map(|(offset, len)| unsafe { std::slice::from_raw_parts(self.0.at(offset, len), len) })
    }
}
