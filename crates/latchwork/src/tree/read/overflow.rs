//! Reading a value from its overflow pages.
//!
//! Rules:
//! 1. The caller holds a snapshot that sees the value, or else trusts neither the bytes nor an error until it has
//!    confirmed the value's leaf.
//! 2. The length comes from a cell, which may be damaged, so it alone never decides a large allocation.
//! 3. A long value comes into the pool only while half of that has never been used, so it pushes nothing out.
//!    Otherwise what the pool lacks of it goes from the file to the caller.
//!
//! It touches only the pool.

use super::fetch::unexpected_page;
use crate::Result;
use crate::pool::{BLOCK, Heat, Piece, PoolClient};
use crate::shm::Region;
use crate::tree::page::kind::PageKind;
use crate::tree::page::overflow::{MAX_SHARED, OverflowRef, PagePart, header};

/// A cell that claims a longer value is believed only if the file is that long.
const TRUSTED_LEN: usize = 4 << 20;
/// A value that would fill more than one part in so many of the pool never enters it.
const POOL_SHARE: usize = 16;
/// So many pages are read with one call, and are still in the processor's cache for their checksums.
const PAGES_PER_READ: usize = 32;

/// Fails in an attempt, if copying so many bytes would hold an event loop up.
#[inline]
pub fn may_copy(region: &Region, len: usize) -> Result<()> {
    const LONGEST_IN_ATTEMPT: usize = 1 << 20;
    if len > LONGEST_IN_ATTEMPT { region.may_block() } else { Ok(()) }
}

/// Puts the bytes of `value` in `out`.
#[inline]
pub fn read(pages: PoolClient<'_>, value: OverflowRef, out: &mut Vec<u8>) -> Result<()> {
    may_copy(pages.client.region, value.len)?;
    if value.len > TRUSTED_LEN && value.len as u64 > pages.pool.file().data().size()? {
        out.clear();
        return Err(pages
            .pool
            .file()
            .damaged(value.first.id(), "begins a value that is longer than the file"));
    }
    if value.len > out.capacity() {
        // Fresh zeros cost nothing.
        *out = vec![0; value.len];
    }
    out.resize(value.len, 0);
    read_part(pages, value, 0, out).inspect_err(|_| out.clear())
}

/// Fills `out` with the bytes of `value` from `offset` on.
#[inline]
pub fn read_part(pages: PoolClient<'_>, value: OverflowRef, offset: usize, mut out: &mut [u8]) -> Result<()> {
    assert!(offset + out.len() <= value.len, "a part passes the end of its value");
    may_copy(pages.client.region, out.len())?;
    let mut pieces = value.parts(offset..offset + out.len()).map(move |PagePart { page, in_page }| Piece {
        id: page.id(),
        start: in_page.start,
        out: out.split_off_mut(..in_page.len()).expect("the parts add up"),
    });
    let (capacity, is_short) = (pages.pool.capacity(), value.len <= MAX_SHARED);
    if !is_short && (value.len / BLOCK > capacity / POOL_SHARE || pages.pool.frames_used() > capacity / 2) {
        return read_long(pages, pieces, value.page_kind());
    }
    let (heat, mut next) = (if is_short { Heat::Warm } else { Heat::Cold }, pieces.next());
    let prefetch =
        |piece: &Piece<'_>| pages.prefetch_bytes(piece.id, piece.start..piece.start + piece.out.len());
    next.iter().for_each(prefetch);
    while let Some(mut piece) = next {
        next = pieces.next().inspect(prefetch);
        read_cached(pages, &mut piece, value.page_kind(), heat)?;
    }
    Ok(())
}

#[inline(never)]
fn read_long<'o>(
    pages: PoolClient<'_>,
    pieces: impl Iterator<Item = Piece<'o>>,
    kind: PageKind,
) -> Result<()> {
    let mut run = Vec::<Piece<'_>>::new();
    let read_run = |run: &mut Vec<Piece<'_>>| {
        if !run.is_empty() && !pages.read_past_cache(run, header(kind))? {
            run.iter_mut().try_for_each(|piece| read_cached(pages, piece, kind, Heat::Cold))?;
        }
        run.clear();
        Ok(())
    };
    for mut piece in pieces {
        if run.len() == PAGES_PER_READ || run.last().is_some_and(|last| last.id.0 + 1 != piece.id.0) {
            read_run(&mut run)?;
        }
        if pages.is_uncached(piece.id)? {
            run.push(piece);
        } else {
            read_cached(pages, &mut piece, kind, Heat::Cold)?;
        }
    }
    read_run(&mut run)
}

#[inline]
fn read_cached(pages: PoolClient<'_>, piece: &mut Piece<'_>, kind: PageKind, heat: Heat) -> Result<()> {
    loop {
        let read = pages.read_optimistic(piece.id, heat)?;
        let is_of_kind = kind.is_kind_of(read.view());
        read.view().copy_to(piece.start, piece.out);
        if read.is_valid() {
            return if is_of_kind { Ok(()) } else { Err(unexpected_page(pages, piece.id)) };
        }
    }
}
