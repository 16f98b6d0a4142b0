//! A byte buffer that direct I/O accepts.

use std::ops::{Deref, DerefMut};

/// The largest block size that a file may ask for.
pub const ALIGN: usize = 4096;

/// Bytes at an address that is a multiple of [`ALIGN`].
#[derive(Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    skip: usize,
}

impl Buffer {
    pub fn zeroed(len: usize) -> Self {
        let mut bytes = vec![0; len + ALIGN];
        let skip = bytes.as_ptr().addr().wrapping_neg() % ALIGN;
        bytes.truncate(skip + len);
        Self { bytes, skip }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.skip..]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.skip..]
    }
}
