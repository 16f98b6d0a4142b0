//! Reading a value from its overflow pages.
//!
//! Rules:
//! 1. The caller holds a snapshot that sees the value, so its pages are not freed meanwhile.
//! 2. The length comes from a cell, which may be damaged, so it alone never decides a large allocation.
//!
//! It touches only the pool.

use super::fetch::unexpected_page;
use crate::Result;
use crate::pool::{Heat, PageId, PoolClient};
use crate::tree::page::kind::PageKind;
use crate::tree::page::overflow::{BYTES_PER_PAGE, HEADER, OverflowRef};

/// A cell that claims a longer value gets no more memory for it, at first, than the file's size.
const TRUSTED_LEN: usize = 4 << 20;
/// A value that would fill more than one part in so many of the pool is read as a scan is.
const WARM_SHARE: usize = 64;

/// Puts the bytes of `value` in `out`.
pub fn read(pages: PoolClient<'_>, value: OverflowRef, out: &mut Vec<u8>) -> Result<()> {
    let (extent, pool) = (value.extent(), pages.pool);
    let heat = if extent.count as usize > pool.capacity() / WARM_SHARE { Heat::Cold } else { Heat::Warm };
    let believed_len =
        if value.len > TRUSTED_LEN { value.len.min(pool.file().data().size()? as usize) } else { value.len };
    out.clear();
    // If this fails or falls short, the vector grows as pages prove to be there.
    let _ = out.try_reserve_exact(believed_len);
    for page in extent.pages() {
        append_piece(pages, page.id(), BYTES_PER_PAGE.min(value.len - out.len()), heat, out)?;
    }
    Ok(())
}

fn append_piece(pages: PoolClient<'_>, id: PageId, len: usize, heat: Heat, out: &mut Vec<u8>) -> Result<()> {
    let len_before = out.len();
    loop {
        let read = pages.read_optimistic(id, heat)?;
        let is_overflow = PageKind::Overflow.is_kind_of(read.view());
        read.view().append_to(HEADER.len()..HEADER.len() + len, out);
        if read.is_valid() {
            return if is_overflow { Ok(()) } else { Err(unexpected_page(pages, id)) };
        }
        out.truncate(len_before);
    }
}
