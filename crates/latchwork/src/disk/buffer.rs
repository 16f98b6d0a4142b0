//! A byte buffer that direct I/O accepts.

use std::ops::{Deref, DerefMut};

use memmap2::{MmapMut, MmapOptions};

/// The largest block size that a file may ask for.
pub const ALIGN: usize = 4096;

/// From this size on, a buffer has a mapping of its own. The allocator would keep its memory for good, in each
/// thread of each process that has once written a batch of pages.
const LEAST_MAPPED: usize = 256 << 10;

/// Bytes at an address that is a multiple of [`ALIGN`].
pub struct Buffer(Memory);

enum Memory {
    Heap { bytes: Vec<u8>, skip: usize },
    Mapped(MmapMut),
}

impl Buffer {
    pub fn zeroed(len: usize) -> Self {
        if len >= LEAST_MAPPED
            && let Ok(mapping) = MmapOptions::new().len(len).populate().map_anon()
        {
            return Self(Memory::Mapped(mapping));
        }
        let mut bytes = vec![0; len + ALIGN];
        let skip = bytes.as_ptr().addr().wrapping_neg() % ALIGN;
        bytes.truncate(skip + len);
        Self(Memory::Heap { bytes, skip })
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Self(Memory::Heap { bytes: Vec::new(), skip: 0 })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Memory::Heap { bytes, skip } => &bytes[*skip..],
            Memory::Mapped(mapping) => mapping,
        }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Memory::Heap { bytes, skip } => &mut bytes[*skip..],
            Memory::Mapped(mapping) => mapping,
        }
    }
}
