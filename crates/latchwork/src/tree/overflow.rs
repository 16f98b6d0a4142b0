//! Values too large for a leaf. Each lies in one run of pages, after 8 bytes of header on each.
//!
//! The run is allocated in the step that adds its cell, and freed in the step that removes it. It
//! never changes in between, and whoever reads it holds a snapshot that keeps the cell.

use super::ops::Draft;
use super::space::Extent;
use super::{Access, kind};
use crate::Result;
use crate::pool::{Heat, PAGE_SIZE};

const HEADER: [u8; 8] = [kind::OVERFLOW, 0, 0, 0, 0, 0, 0, 0];
pub const BYTES_PER_PAGE: usize = PAGE_SIZE - HEADER.len();
/// A cell that claims a longer value gets no more memory for it, at first, than the file's size.
const TRUSTED_LEN: usize = 4 << 20;

pub fn pages_for(len: usize) -> u32 {
    len.div_ceil(BYTES_PER_PAGE) as u32
}

pub fn write_page(draft: &mut Draft, bytes: &[u8]) {
    draft.image([&HEADER, bytes], &[]);
}

impl Access<'_> {
    /// Puts the `len` bytes of `extent` in `out`.
    pub fn read_overflow(self, extent: Extent, len: usize, out: &mut Vec<u8>) -> Result<()> {
        let heat =
            if extent.count as usize > self.tree.cache.capacity() / 64 { Heat::Cold } else { Heat::Warm };
        out.clear();
        let believed = if len > TRUSTED_LEN { self.tree.cache.file().data().size()? as usize } else { len };
        // If this fails or falls short, the vector grows as pages prove to be there.
        let _ = out.try_reserve_exact(len.min(believed));
        for page in extent.pages() {
            let done = out.len();
            loop {
                let glance = self.pages().glance(page.id(), heat)?;
                let is_overflow = glance.view().u8_at(0) == kind::OVERFLOW;
                glance.view().append_to(HEADER.len()..HEADER.len() + BYTES_PER_PAGE.min(len - done), out);
                match (glance.is_valid(), is_overflow) {
                    (true, true) => break,
                    (true, false) => return Err(self.malformed(page.id())),
                    (false, _) => out.truncate(done),
                }
            }
        }
        Ok(())
    }
}
