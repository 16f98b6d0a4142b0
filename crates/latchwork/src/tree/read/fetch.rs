//! Taking a private copy of a page, and reporting a page that is not what it should be.
//!
//! Rules:
//! 1. What an optimistic read shows is damage only if that read is still valid afterwards.
//!
//! It touches only the pool. It takes one shared latch, when an optimistic read has failed.

use crate::latch::Mode;
use crate::pool::{Heat, OptimisticRead, Page, PageId, PoolClient};
use crate::{Error, Result};

/// The error for a page with a good checksum whose contents make no sense where it was found.
#[cold]
pub fn unexpected_page(pages: PoolClient<'_>, id: PageId) -> Error {
    pages.pool.file().damaged(id, "is not the tree page that it should be")
}

/// Copies the page of an optimistic read. False if it has changed since that began.
pub fn try_copy(read: &OptimisticRead<'_>, out: &mut Page) -> bool {
    read.view().copy_to(0, out);
    read.is_valid()
}

/// Copies a page as it is now, however busy its writers keep it. The copy is current for as long as the
/// read that this returns is valid.
pub fn copy_page<'a>(
    pages: PoolClient<'a>,
    id: PageId,
    heat: Heat,
    out: &mut Page,
) -> Result<OptimisticRead<'a>> {
    let read = pages.read_optimistic(id, heat)?;
    if try_copy(&read, out) {
        return Ok(read);
    }
    let latched = pages.latch(id, Mode::Shared, heat)?;
    *out = *latched.page();
    Ok(OptimisticRead { id, frame: latched.frame(), version: latched.version() })
}
