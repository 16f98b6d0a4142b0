//! Writing a large commit's longest values straight to their pages, once.
//!
//! Rules:
//! 1. The records that reserve the pages are durable first. So no power cut brings back what the pages held, and
//!    recovery redoes nothing of that.
//! 2. The values are durable before the commit takes its position, even if it is `Relaxed`. Until then, a death
//!    leaves only provisional versions, and removing those frees the pages.
//!
//! It syncs the log, and writes the page file past the pool.

use std::collections::VecDeque;

use super::writer::Writer;
use crate::Result;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::{self, BLOCK, Block, PageId};
use crate::tree::page::address::PageNo;
use crate::tree::page::kind::PageKind;
use crate::tree::page::overflow::{BYTES_PER_PAGE, HEADER_LEN, header};

/// One write takes no more, since the log's syncs queue behind it at the disk.
const PAGES_PER_WRITE: usize = 512;

/// What remains to be written of a value.
#[derive(Clone, Copy)]
struct Unwritten<'v> {
    page: PageNo,
    bytes: &'v [u8],
}

#[derive(Default)]
pub struct WriteOnce<'v> {
    values: VecDeque<Unwritten<'v>>,
    /// The end of the last record that reserved some of their pages.
    reserved_at: Lsn,
    blocks: Vec<Block>,
}

impl<'v> WriteOnce<'v> {
    pub fn add(&mut self, first: PageNo, value: &'v [u8], reserved_at: Lsn) {
        self.values.push_back(Unwritten { page: first, bytes: value });
        self.reserved_at = reserved_at;
    }

    pub fn is_done(&self) -> bool {
        self.values.is_empty()
    }

    /// Writes the next run of neighbouring pages, which may hold several values, and returns their count. If it
    /// fails, it can be tried again.
    pub fn write_next(&mut self, writer: &Writer<'_>) -> Result<u32> {
        writer.log.flush(writer.pages.client, self.reserved_at)?;
        kill_point!("large.reserved");
        let first = self.values[0].page.id();
        let pieces = self
            .values
            .iter()
            .flat_map(|value| (value.page.0..).map(PageNo).zip(value.bytes.chunks(BYTES_PER_PAGE)));
        let run = (first.0..)
            .map(PageId)
            .zip(pieces)
            .take(PAGES_PER_WRITE)
            .take_while(|(id, (page, _))| *id == page.id());
        let pieces: Vec<_> = run.map(|(_, (_, piece))| piece).collect();
        if self.blocks.len() < pieces.len() {
            self.blocks = vec![[0; BLOCK]; pieces.len()];
        }
        for (block, piece) in self.blocks.iter_mut().zip(&pieces) {
            pool::set_lsn(block, self.reserved_at);
            let (head, rest) = pool::page_of(block).split_at_mut(HEADER_LEN);
            head.copy_from_slice(&header(PageKind::Overflow));
            rest[..piece.len()].copy_from_slice(piece);
            rest[piece.len()..].fill(0);
        }
        writer.pages.write_past_cache(first, &mut self.blocks[..pieces.len()])?;
        for piece in &pieces {
            let Unwritten { page, bytes } = self.values[0];
            self.values[0] = Unwritten { page: PageNo(page.0 + 1), bytes: &bytes[piece.len()..] };
            if self.values[0].bytes.is_empty() {
                self.values.pop_front();
            }
        }
        Ok(pieces.len() as u32)
    }
}
