//! Reading and writing pages past the cache, for long values that would only sweep it.
//!
//! Rules:
//! 1. The pages do not change while they are read, and are the writer's alone while they are written.
//! 2. Such a write has no copy, and is not in the log. Its caller has made a record durable after which recovery
//!    touches nothing that those pages held before. It is durable itself when it returns.
//! 3. The cache stays true: no older state of the pages is written afterwards, or stays in a frame.
//!
//! It touches the page file, the frames of those pages, and their entries in the copy table.

use std::io::IoSliceMut;
use std::ops::Range;

use super::block::{BLOCK_HEADER, page_in};
use super::client::PoolClient;
use super::file::offset_of;
use super::frame::{FrameState, Latched};
use super::table::PageTable;
use super::write_back::WriteBack;
use super::{BLOCK, Block, PAGE_SIZE, PageId, file_sync};
use crate::Result;
use crate::disk::format::{checksum, checksum_of_both, read};
use crate::latch::Mode;
use crate::os::kill_point;

/// How much of each page's start is compared, and is not wanted.
const HEAD: usize = 8;

/// Some bytes of a page, and where they are to go.
pub struct Piece<'o> {
    pub id: PageId,
    pub start: usize,
    pub out: &'o mut [u8],
}

impl Piece<'_> {
    fn within(&self) -> Range<usize> {
        self.start..self.start + self.out.len()
    }

    /// Whether the kernel can put it straight in its place.
    fn is_all_past_head(&self) -> bool {
        self.within() == (HEAD..PAGE_SIZE)
    }
}

/// Whether the file is the only place where the page is.
pub fn is_uncached(pages: PoolClient<'_>, id: PageId) -> Result<bool> {
    Ok(PageTable(pages.pool).look_up_surely(pages.client, id)?.is_none())
}

/// Reads pieces of uncached neighbours with one call. False unless each page is intact and begins with `head`;
/// a read through the cache then says why.
pub fn read_pieces(pages: PoolClient<'_>, pieces: &mut [Piece<'_>], head: [u8; HEAD]) -> Result<bool> {
    let (file, log_end) = (&pages.pool.file, pages.hooks.end());
    // Before the read, as in `repair::read`.
    let in_file: Vec<_> = pieces.iter().map(|piece| pages.pool.copies().in_file(piece.id)).collect();
    let mut fronts = vec![[0; BLOCK_HEADER + HEAD]; pieces.len()];
    let mut spare_blocks = vec![[0; BLOCK]; pieces.iter().filter(|piece| !piece.is_all_past_head()).count()];

    let (offset, len) = (offset_of(pieces[0].id), pieces.len() * BLOCK);
    let (mut buffers, mut spares) = (Vec::with_capacity(2 * pieces.len()), spare_blocks.iter_mut());
    for (piece, front) in pieces.iter_mut().zip(&mut fronts) {
        if piece.is_all_past_head() {
            buffers.extend([IoSliceMut::new(front), IoSliceMut::new(piece.out)]);
        } else {
            buffers.extend(spares.next().map(|block| IoSliceMut::new(block)));
        }
    }
    if file.data().read_scattered_at(&mut buffers, offset)? < len {
        return Ok(false);
    }

    let mut spares = spare_blocks.iter();
    for ((piece, front), in_file) in pieces.iter_mut().zip(&mut fronts).zip(in_file) {
        let contents = if piece.is_all_past_head() {
            checksum_of_both(&front[4..], piece.out)
        } else {
            let block = spares.next().expect("each such piece has a block");
            front.copy_from_slice(&block[..BLOCK_HEADER + HEAD]);
            piece.out.copy_from_slice(&page_in(block)[piece.within()]);
            checksum(&block[4..])
        };
        let is_as_written = in_file.is_none_or(|in_file| in_file.admits(read(front, 0)));
        if file.fault_of(piece.id, front, contents, log_end).is_some()
            || !is_as_written
            || !front.ends_with(&head)
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Seals `blocks`, and writes them from the page `first` on.
pub fn write(
    pages: PoolClient<'_>,
    write_back: WriteBack<'_>,
    first: PageId,
    blocks: &mut [Block],
) -> Result<()> {
    let (pool, region) = (pages.pool, pages.client.region);
    let ids = (first.0..first.0 + blocks.len() as u64).map(PageId);
    let mut has_pending_writes = false;
    for (id, block) in ids.clone().zip(&mut *blocks) {
        pool.file.seal(id, block);
        // The frame first: it becomes clean only after its page has an entry.
        has_pending_writes |= latch_if_cached(pages, id)?
            .is_some_and(|it| it.frame().descriptor().is_dirty())
            || pool.copies().in_file(id).is_some();
    }
    region.expect_lease()?;
    if has_pending_writes {
        supersede_pending_writes(write_back, first, blocks)?;
    }
    file_sync::write_durably(write_back, first, blocks)?;
    region.expect_files_in_place()?;
    // A reader with a stale link may have brought a page in at any time.
    for id in ids {
        if let Some(mut latched) = latch_if_cached(pages, id)? {
            assert!(!latched.frame().descriptor().is_dirty(), "a page changed while it was being bypassed");
            latched.set_state(FrameState::Unread);
        }
    }
    Ok(())
}

/// Cleans the pages' frames, and forgets their copies. The file is written first: what it holds may be from before
/// a page was freed, and a reader with a stale link must not find that once the frame has gone.
fn supersede_pending_writes(write_back: WriteBack<'_>, first: PageId, blocks: &[Block]) -> Result<()> {
    let (pool, ids) = (write_back.pool, (first.0..first.0 + blocks.len() as u64).map(PageId));
    let _all = write_back.lock_all()?;
    pool.file.write(first, blocks).inspect_err(|error| pool.note_if_of_disk(error))?;
    kill_point!("pool.superseding");
    for id in ids {
        // A dirty frame keeps its page, since only we could make it clean.
        if let Some(frame) = PageTable(pool).look_up_surely(write_back.client, id)? {
            let (descriptor, version) = (frame.descriptor(), frame.descriptor().version());
            if descriptor.is_dirty() && descriptor.page() == Some(id) && frame.is_still(version) {
                descriptor.set_clean(version);
            }
        }
        pool.copies().remove(id);
    }
    Ok(())
}

/// Latches the page's frame, if it has one. A torn one is recovered first.
fn latch_if_cached(pages: PoolClient<'_>, id: PageId) -> Result<Option<Latched<'_>>> {
    while let Some(frame) = PageTable(pages.pool).look_up_surely(pages.client, id)? {
        if let Some(latched) = pages.relatch(frame, id, Mode::Exclusive)? {
            return Ok(Some(latched));
        }
    }
    Ok(None)
}
