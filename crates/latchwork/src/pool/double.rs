//! The double-write file: durable copies of the pages that are being overwritten in place.
//!
//! It is an array of *units* of 32 blocks. A unit's first block is its index: a header sector, and from
//! offset 512 each page's number (u64) and checksum (u32). The pages follow, as the page file has them.
//! Release 0.1.0 kept one batch of up to 1,024 pages, whose index took two blocks.
//!
//! Rules:
//! 1. A copy counts if it is intact, and is the one that its index names. The rest of its unit need not be.
//! 2. A unit has the sequence of the checkpoint that it follows, and is void once the page file has a later one.
//!
//! It touches only that file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::file::{is_sealed, stored_sum};
use super::{BLOCK, Block, PageId};
use crate::disk::format::{Header, SECTOR, checksum, read, read_again_if_damaged, write};
use crate::disk::{ALIGN, Buffer, File, Files};
use crate::os::kept_open::KeptOpen;
use crate::{Error, Result};

pub const PAGES_PER_UNIT: usize = 31;
const UNIT: usize = (1 + PAGES_PER_UNIT) * BLOCK;
const ENTRY: usize = 12;
const _: () = assert!(SECTOR + PAGES_PER_UNIT * ENTRY <= ALIGN);

/// Of version 1.
const OLD_INDEX: usize = 2 * BLOCK;
const OLD_MOST_PAGES: usize = 1024;
/// No file has a page past this.
const MOST_PAGES: u64 = 1 << 48;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct UnitHeader {
    identity: u64,
    sequence: u64,
    count: u32,
    index_checksum: u32,
}

impl Header for UnitHeader {
    const MAGIC: &'static [u8; 16] = b"latchwork double";
    const VERSION: u32 = 2;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
struct OldHeader(UnitHeader);

impl Header for OldHeader {
    const MAGIC: &'static [u8; 16] = UnitHeader::MAGIC;
    const VERSION: u32 = 1;
}

/// Where a copy should be.
#[derive(Clone, Copy)]
pub struct CopyRef {
    pub id: PageId,
    pub sequence: u64,
    sum: u32,
    offset: u64,
}

/// Blocks on their way to the files, laid out as units.
pub struct Units {
    buffer: Buffer,
}

impl Units {
    pub fn with_room(pages: usize) -> Self {
        Self { buffer: Buffer::zeroed(bytes_for(pages)) }
    }

    fn position(page: usize) -> usize {
        page + page / PAGES_PER_UNIT + 1
    }

    pub fn block_mut(&mut self, page: usize) -> &mut Block {
        &mut self.buffer.as_chunks_mut().0[Self::position(page)]
    }

    /// `count` blocks from that of `page` on, which lie in one unit.
    pub fn blocks(&self, page: usize, count: usize) -> &[Block] {
        assert!(page % PAGES_PER_UNIT + count <= PAGES_PER_UNIT, "a run passes the end of its unit");
        &self.buffer.as_chunks().0[Self::position(page)..][..count]
    }
}

/// What so many pages take, from the start of a unit.
pub fn bytes_for(pages: usize) -> usize {
    (pages + pages.div_ceil(PAGES_PER_UNIT)) * BLOCK
}

pub struct DoubleFile {
    files: Files,
    path: PathBuf,
    identity: u64,
    /// Opened on first use: most processes never write a page.
    file: KeptOpen<File>,
}

impl DoubleFile {
    pub fn new(files: &Files, path: PathBuf, identity: u64) -> Self {
        Self { files: files.clone(), path, identity, file: KeptOpen::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn file(&self) -> Result<Arc<File>> {
        match self.file.get() {
            Some(file) => Ok(file),
            None => self.files.open(&self.path, true).map(Arc::new).inspect(|file| self.file.keep(file)),
        }
    }

    pub fn hold_open(&self) -> Result<()> {
        self.file().map(drop)
    }

    /// Makes the file if it is missing. Its name is not yet durable. Nobody else is attached.
    pub fn ensure(&self) -> Result<()> {
        if self.files.open_if_exists(&self.path, false)?.is_none() {
            self.files.create_empty(&self.path)?;
        }
        Ok(())
    }

    /// Gives the file room for a batch of `pages`.
    pub fn claim(&self, pages: usize) -> Result<()> {
        self.file()?.allocate(0, bytes_for(pages) as u64)
    }

    /// Gives back all but the room for a batch of `pages`, and the first `units`.
    pub fn trim(&self, pages: usize, units: usize) -> Result<()> {
        let (file, len) = (self.file()?, bytes_for(pages).max(units * UNIT) as u64);
        if file.size()? > len { file.truncate(len) } else { Ok(()) }
    }

    /// Has a file whose copies are all void say so in the terms of version 1, which release 0.1.0 then opens.
    pub fn mark_void(&self) -> Result<()> {
        let (file, mut index) = (self.file()?, Buffer::zeroed(ALIGN));
        if UnitHeader::load(&file).is_err() {
            return Ok(());
        }
        let header = UnitHeader { identity: self.identity, sequence: 0, count: 0, index_checksum: 0 };
        index[..SECTOR].copy_from_slice(&OldHeader(header).encode());
        file.write_at(&index, 0)
    }

    /// Makes durable copies, in the units at `places`, of the sealed `blocks` of `ids`.
    pub fn write(&self, blocks: &mut Units, ids: &[PageId], places: &[usize], sequence: u64) -> Result<()> {
        assert!(places.len() == ids.len().div_ceil(PAGES_PER_UNIT), "a unit has no place");
        for (unit, ids) in blocks.buffer.chunks_mut(UNIT).zip(ids.chunks(PAGES_PER_UNIT)) {
            let (index, pages) = unit.split_at_mut(BLOCK);
            for (at, (id, block)) in ids.iter().zip(pages.as_chunks().0).enumerate() {
                write(index, SECTOR + at * ENTRY, id.0);
                write(index, SECTOR + at * ENTRY + 8, stored_sum(block));
            }
            let index_checksum = checksum(&index[SECTOR..][..ids.len() * ENTRY]);
            let header =
                UnitHeader { identity: self.identity, sequence, count: ids.len() as u32, index_checksum };
            index[..SECTOR].copy_from_slice(&header.encode());
        }
        let (file, mut unwritten) = (self.file()?, &blocks.buffer[..bytes_for(ids.len())]);
        for run in places.chunk_by(|before, after| before + 1 == *after) {
            let now;
            (now, unwritten) = unwritten.split_at(unwritten.len().min(run.len() * UNIT));
            file.write_at(now, (run[0] * UNIT) as u64)?;
        }
        file.sync()
    }

    /// How many units the file may hold.
    pub fn unit_count(&self) -> Result<usize> {
        Ok(self.file()?.size()?.div_ceil(UNIT as u64) as usize)
    }

    /// The copies that the index of a unit names. None, if that is torn or was never written.
    pub fn copies_in(&self, unit: usize) -> Result<Vec<CopyRef>> {
        match read_again_if_damaged(|| self.read_index(unit)) {
            Err(Error::Damaged { .. }) => Ok(Vec::new()),
            other => other,
        }
    }

    fn read_index(&self, unit: usize) -> Result<Vec<CopyRef>> {
        let (file, start) = (self.file()?, (unit * UNIT) as u64);
        let mut index = Buffer::zeroed(if unit == 0 { OLD_INDEX } else { ALIGN });
        let len = file.read_at(&mut index, start)?;
        let (header, index_len, most_pages) = match OldHeader::decode(&index[..len], &self.path) {
            Ok(OldHeader(header)) if unit == 0 => (header, OLD_INDEX, OLD_MOST_PAGES),
            _ => (UnitHeader::decode(&index[..len], &self.path)?, BLOCK, PAGES_PER_UNIT),
        };
        if header.identity != self.identity {
            let reason = "belongs to another file; put the files of one database together";
            return Err(Error::refused(&self.path, reason));
        }
        let entries = &index[SECTOR..][..most_pages.min(header.count as usize) * ENTRY];
        if header.count > 0 && checksum(entries) != header.index_checksum {
            return Err(file.damaged(start, "an index fails its checksum"));
        }
        let copy_at = |(at, entry): (usize, &[u8])| CopyRef {
            id: PageId(read(entry, 0)),
            sequence: header.sequence,
            sum: read(entry, 8),
            offset: start + (index_len + at * BLOCK) as u64,
        };
        Ok(entries.chunks(ENTRY).enumerate().map(copy_at).filter(|copy| copy.id.0 < MOST_PAGES).collect())
    }

    /// Reads a copy. False if it does not count.
    pub fn read(&self, copy: CopyRef, block: &mut Block) -> Result<bool> {
        let (file, mut buffer) = (self.file()?, Buffer::zeroed(BLOCK));
        // One bad read does not prove it torn.
        for _ in 0..2 {
            let is_whole = file.read_at(&mut buffer, copy.offset)? == BLOCK;
            block.copy_from_slice(&buffer);
            if is_whole && stored_sum(block) == copy.sum && is_sealed(self.identity, copy.id, block) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
