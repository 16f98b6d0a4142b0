//! The page file, and the double-write file beside it.
//!
//! The page file is blocks of 8,192 bytes. The first holds the header; page `n` is in block `n + 1`:
//!
//! ```text
//! 0   checksum  u32   of the rest of the block, the page's number and the file's identity
//! 4   zero      u32
//! 8   position  u64   in the log, of the page's last change
//! 16  the page
//! ```
//!
//! The double-write file holds the last batch: a header sector; from offset 512, each page's number
//! (u64) and checksum (u32); from offset 16,384, the blocks. A batch counts only if it is whole.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{BLOCK, Block, PageId};
use crate::disk::format::{Features, Header, SECTOR, checksum, checksum_at, read, write};
use crate::disk::{Buffer, File, Files};
use crate::os::files::parent;
use crate::os::kill_point;
use crate::position::Lsn;
use crate::{Error, Result};

pub const MOST_IN_BATCH: usize = 1024;
const INDEX: usize = 2 * BLOCK;
const ENTRY: usize = 12;
const _: () = assert!(SECTOR + MOST_IN_BATCH * ENTRY <= INDEX);

/// What the file's owner keeps in the header, written with each checkpoint.
pub type OwnerData = [u8; 384];

/// The page file's header.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PageFileHeader {
    pub identity: u64,
    /// Which kind of program owns the file, so that others keep out. The fields after `sequence` are
    /// the owner's to set.
    pub owner: u64,
    pub sequence: u64,
    /// How many pages there are, if the owner counts them here.
    pub page_count: u64,
    /// Every change before this log position is in the file.
    pub redo: u64,
    /// The log was durable up to here, and no page in the file is newer.
    pub log_end: u64,
    pub owner_data: OwnerData,
    pub features: Features,
}

impl PageFileHeader {
    /// The header of a new file.
    pub fn new(identity: u64, owner: u64) -> Self {
        Self {
            identity,
            owner,
            sequence: 1,
            page_count: 0,
            redo: 0,
            log_end: 0,
            owner_data: [0; _],
            features: Features::NONE,
        }
    }
}

impl Header for PageFileHeader {
    const MAGIC: &'static [u8; 16] = b"latchwork pages\0";
    const VERSION: u32 = 1;

    fn features(&self) -> Features {
        self.features
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct BatchHeader {
    identity: u64,
    /// That of the checkpoint which the batch follows.
    sequence: u64,
    count: u32,
    index_checksum: u32,
}

impl Header for BatchHeader {
    const MAGIC: &'static [u8; 16] = b"latchwork double";
    const VERSION: u32 = 1;
}

/// Blocks on their way to the file, laid out as the double-write file has them.
pub struct Batch {
    buffer: Buffer,
    pub ids: Vec<PageId>,
}

impl Batch {
    pub fn with_room(pages: usize) -> Self {
        Self { buffer: Buffer::zeroed(INDEX + pages * BLOCK), ids: Vec::with_capacity(pages) }
    }

    /// The block that the next id will belong to.
    pub fn next_block(&mut self) -> &mut Block {
        &mut self.buffer[INDEX..].as_chunks_mut().0[self.ids.len()]
    }

    fn blocks(&self) -> &[Block] {
        &self.buffer[INDEX..].as_chunks().0[..self.ids.len()]
    }

    pub fn latest_change(&self) -> Lsn {
        self.blocks().iter().map(super::lsn_of).max().unwrap_or_default()
    }
}

pub struct PageFile {
    files: Files,
    data: File,
    identity: u64,
    /// Opened on first use: most processes never write a page.
    double: OnceLock<File>,
}

/// The path of a file that belongs to the page file at `path`.
pub fn side_path(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub fn offset_of(id: PageId) -> u64 {
    (id.0 + 1) * BLOCK as u64
}

fn sum(identity: u64, id: PageId, block: &Block) -> u32 {
    checksum_at(checksum(&block[4..]), [identity, id.0, 0])
}

impl PageFile {
    /// Writes a new page file, under a draft name, with `pages` as its first pages.
    pub fn draft(files: &Files, path: &Path, header: &PageFileHeader, pages: &mut [Block]) -> Result<()> {
        let mut bytes = header.encode().to_vec();
        bytes.resize(BLOCK, 0);
        for (id, block) in pages.iter_mut().enumerate() {
            let sum = sum(header.identity, PageId(id as u64), block);
            write(block, 0, sum);
            bytes.extend_from_slice(block);
        }
        files.create(&side_path(path, ".new"), &bytes)
    }

    /// Gives the draft its name, which is what makes the file exist.
    pub fn publish(files: &Files, path: &Path) -> Result<()> {
        files.rename(&side_path(path, ".new"), path)?;
        files.sync_dir(parent(path))
    }

    pub fn open(files: &Files, path: &Path) -> Result<(Self, PageFileHeader)> {
        let data = files.open(path, false)?;
        let header = PageFileHeader::load(&data)?;
        Ok((Self { files: files.clone(), data, identity: header.identity, double: OnceLock::new() }, header))
    }

    pub fn data(&self) -> &File {
        &self.data
    }

    pub fn damaged(&self, id: PageId, detail: &str) -> Error {
        self.data.damaged(offset_of(id), format!("page {} {detail}", id.0))
    }

    pub(super) fn read(&self, id: PageId, block: &mut Block, log_end: Option<Lsn>) -> Result<()> {
        // One bad read proves no damage, and the quick kind may not even be of our file.
        let quickly = self.data.read_unproven_at(block, offset_of(id));
        match quickly.and_then(|len| self.expect_intact(id, &block[..len], log_end)) {
            Ok(()) => Ok(()),
            Err(error @ Error::Io { .. }) => self.data.size().and(Err(error)),
            Err(_) => {
                let len = self.data.read_at(block, offset_of(id))?;
                self.expect_intact(id, &block[..len], log_end)
            }
        }
    }

    fn expect_intact(&self, id: PageId, bytes: &[u8], log_end: Option<Lsn>) -> Result<()> {
        let Ok(block) = <&Block>::try_from(bytes) else {
            return Err(self.damaged(id, "is past the end of the file"));
        };
        if read::<u32>(block, 0) != sum(self.identity, id, block) {
            return Err(self.damaged(id, "fails its checksum"));
        }
        if read::<u32>(block, 4) != 0 {
            return Err(self.damaged(id, "has flags that this release does not know"));
        }
        if log_end.is_some_and(|end| super::lsn_of(block) > end) {
            return Err(self.damaged(id, "is newer than the log, as if the files were of two moments"));
        }
        Ok(())
    }

    fn double_path(&self) -> PathBuf {
        side_path(self.data.path(), ".double")
    }

    fn double(&self) -> Result<&File> {
        match self.double.get() {
            Some(file) => Ok(file),
            None => self.files.open(&self.double_path(), true).map(|file| self.double.get_or_init(|| file)),
        }
    }

    /// Gives back the space of the pages from `first` on, so that they read as zeros.
    pub(super) fn discard_from(&self, first: PageId) -> Result<()> {
        let (start, size) = (offset_of(first), self.data.size()?);
        if size > start { self.data.punch(start, size - start) } else { Ok(()) }
    }

    /// Opens the double-write file now, for a process that may soon lose the right to.
    pub fn hold_files_open(&self) -> Result<()> {
        self.double().map(drop)
    }

    /// Makes the double-write file if it is missing. Nobody else is attached.
    pub(super) fn ensure_double(&self) -> Result<()> {
        let path = self.double_path();
        if self.files.open_if_exists(&path, false)?.is_none() {
            self.files.create_empty(&path)?;
        }
        // Also for names that an opener made, and died before syncing.
        self.files.sync_dir(parent(&path))
    }

    /// Takes from a closed file all space but that of its first `pages`, and records that its log,
    /// of which it needs nothing, now ends at `log_end`.
    pub fn trim(files: &Files, path: &Path, pages: u64, log_end: Lsn) -> Result<()> {
        let (file, header) = Self::open(files, path)?;
        file.discard_from(PageId(pages))?;
        file.write_header(&PageFileHeader { redo: log_end.0, log_end: log_end.0, ..header })?;
        files.create_empty(&file.double_path()).map(drop)
    }

    /// Gives the double-write file room for batches of `pages`.
    pub(super) fn claim_double(&self, pages: usize) -> Result<()> {
        let (double, len) = (self.double()?, (INDEX + pages * BLOCK) as u64);
        if double.disk_use()? < len { double.allocate(0, len) } else { Ok(()) }
    }

    /// Gives back its room for more than that. No batch is in flight.
    pub(super) fn trim_double(&self, pages: usize) -> Result<()> {
        let (double, len) = (self.double()?, (INDEX + pages * BLOCK) as u64);
        if double.disk_use()? > len {
            double.punch(len, double.size()?.saturating_sub(len).max(1))
        } else {
            Ok(())
        }
    }

    /// Seals each block of `batch`, and makes a durable copy of them all.
    pub(super) fn write_copy(&self, batch: &mut Batch, sequence: u64) -> Result<()> {
        let (index, blocks) = batch.buffer.split_at_mut(INDEX);
        for (at, (&id, block)) in batch.ids.iter().zip(blocks.as_chunks_mut().0).enumerate() {
            let sum = sum(self.identity, id, block);
            write(block, 0, sum);
            write(index, SECTOR + at * ENTRY, id.0);
            write(index, SECTOR + at * ENTRY + 8, sum);
        }
        let count = batch.ids.len();
        assert!((1..=MOST_IN_BATCH).contains(&count), "recovery would not read such a batch");
        let index_checksum = checksum(&index[SECTOR..][..count * ENTRY]);
        let header = BatchHeader { identity: self.identity, sequence, count: count as u32, index_checksum };
        index[..SECTOR].copy_from_slice(&header.encode());
        let double = self.double()?;
        double.write_at(&batch.buffer[..INDEX + count * BLOCK], 0)?;
        double.sync()
    }

    /// Writes a sealed batch in place, durably, each run of neighbours with one call. If the header
    /// `tracks_log_end`, that is raised first.
    pub(super) fn write_in_place(&self, batch: &Batch, tracks_log_end: bool) -> Result<()> {
        if tracks_log_end {
            self.raise_log_end(batch.latest_change())?;
        }
        let mut blocks = batch.blocks();
        for run in batch.ids.chunk_by(|before, after| before.0 + 1 == after.0) {
            let now;
            (now, blocks) = blocks.split_at(run.len());
            self.data.write_at(now.as_flattened(), offset_of(run[0]))?;
            kill_point!("pool.writing");
        }
        self.data.sync()
    }

    /// Keeps the header true to its pages, so that an older log beside them is refused.
    fn raise_log_end(&self, position: Lsn) -> Result<()> {
        let header = self.header()?;
        // Even if it reads as raised: after a failed sync, the kernel may hold what the disk does not.
        self.data.write_at(&PageFileHeader { log_end: position.0.max(header.log_end), ..header }.encode(), 0)
    }

    /// The batch in the double-write file, if it is whole, with the checkpoint that it follows.
    pub(super) fn read_copy(&self, since_sequence: u64) -> Result<Option<(Batch, u64)>> {
        // One bad read does not prove it torn.
        match self.read_copy_once(since_sequence)? {
            None => self.read_copy_once(since_sequence),
            whole => Ok(whole),
        }
    }

    fn read_copy_once(&self, since_sequence: u64) -> Result<Option<(Batch, u64)>> {
        let double = self.double()?;
        let header = match BatchHeader::load(double) {
            Err(Error::Damaged { .. }) => return Ok(None),
            other => other?,
        };
        if header.identity != self.identity {
            return Err(Error::refused(
                double.path(),
                "belongs to another file; put the files of one database together",
            ));
        }
        let count = header.count as usize;
        if header.sequence < since_sequence || !(1..=MOST_IN_BATCH).contains(&count) {
            return Ok(None);
        }
        let mut batch = Batch::with_room(count);
        let complete = double.read_at(&mut batch.buffer, 0)? == batch.buffer.len();
        let index = &batch.buffer[SECTOR..][..count * ENTRY];
        batch.ids = index.chunks(ENTRY).map(|entry| PageId(read(entry, 0))).collect();
        let is_intact = |((&id, block), entry): ((&PageId, &Block), &[u8])| {
            id.0 < 1 << 48 && [read::<u32>(block, 0), read(entry, 8)] == [sum(self.identity, id, block); 2]
        };
        let whole = complete
            && checksum(index) == header.index_checksum
            && batch.ids.iter().zip(batch.blocks()).zip(index.chunks(ENTRY)).all(is_intact);
        Ok(whole.then_some((batch, header.sequence)))
    }

    pub fn header(&self) -> Result<PageFileHeader> {
        PageFileHeader::load(&self.data)
    }

    #[track_caller]
    pub(super) fn write_header(&self, header: &PageFileHeader) -> Result<()> {
        self.data.write_at(&header.encode(), 0)?;
        self.data.sync()
    }

    pub fn disk_use(&self) -> Result<u64> {
        Ok(self.data.disk_use()? + self.files.disk_use(&self.double_path())?)
    }
}
