//! The page file.
//!
//! It is blocks of 8,192 bytes. The first holds the header; page `n` is in block `n + 1`:
//!
//! ```text
//! 0   checksum  u32   of the rest of the block, the page's number and the file's identity
//! 4   zero      u32
//! 8   position  u64   in the log, of the page's last change
//! 16  the page
//! ```

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{OnceLock, PoisonError, RwLock};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::double::DoubleFile;
use super::{BLOCK, Block, PageId};
use crate::disk::format::{Features, Header, checksum, checksum_at, read, write};
use crate::disk::{File, Files};
use crate::os::files::parent;
use crate::position::Lsn;
use crate::{Error, Result};

const READ_AHEAD_PAGES: usize = 16;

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

pub struct PageFile {
    files: Files,
    data: File,
    identity: u64,
    pub(super) double: DoubleFile,
    /// Opened on first use.
    durable_writer: OnceLock<DurableWriter>,
}

/// A second descriptor of the file, for writes that sync themselves. The kernel reports a failed
/// write-back once on each descriptor, so through the first they could take a checkpoint's report.
struct DurableWriter {
    file: File,
    /// Shared for each write. Threads can still take each other's report, so each looks at `failures`
    /// once the writes that overlapped its own have ended.
    writing: RwLock<()>,
    /// `SeqCst`, to stay on its side of the system calls.
    failures: AtomicU64,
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

/// What a block should begin with, given the CRC of the rest of it.
fn placed(identity: u64, id: PageId, contents: u32) -> u32 {
    checksum_at(contents, [identity, id.0, 0])
}

/// The checksum that a block holds.
pub(super) fn stored_sum(block: &Block) -> u32 {
    read(block, 0)
}

pub(super) fn is_sealed(identity: u64, id: PageId, block: &Block) -> bool {
    stored_sum(block) == placed(identity, id, checksum(&block[4..]))
}

fn seal(identity: u64, id: PageId, block: &mut Block) {
    let sum = placed(identity, id, checksum(&block[4..]));
    write(block, 0, sum);
}

impl PageFile {
    /// Writes a new page file, under a draft name, with `pages` as its first pages.
    pub fn draft(files: &Files, path: &Path, header: &PageFileHeader, pages: &mut [Block]) -> Result<()> {
        let mut bytes = header.encode().to_vec();
        bytes.resize(BLOCK, 0);
        for (id, block) in pages.iter_mut().enumerate() {
            seal(header.identity, PageId(id as u64), block);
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
        let identity = header.identity;
        let double = DoubleFile::new(files, side_path(path, ".double"), identity);
        Ok((Self { files: files.clone(), data, identity, double, durable_writer: OnceLock::new() }, header))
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
        self.fault_of(id, block, checksum(&block[4..]), log_end)
            .map_or(Ok(()), |fault| Err(self.damaged(id, fault)))
    }

    /// What is wrong with a block that begins with `front`, given the CRC of all that follows its checksum.
    #[inline]
    pub(super) fn fault_of(
        &self,
        id: PageId,
        front: &[u8],
        contents: u32,
        log_end: Option<Lsn>,
    ) -> Option<&'static str> {
        if read::<u32>(front, 0) != placed(self.identity, id, contents) {
            Some("fails its checksum")
        } else if read::<u32>(front, 4) != 0 {
            Some("has flags that this release does not know")
        } else if log_end.is_some_and(|end| Lsn(read(front, 8)) > end) {
            Some("is newer than the log, as if the files were of two moments")
        } else {
            None
        }
    }

    /// Has the kernel begin to read some pages, each run of neighbours at once.
    pub fn read_ahead(&self, ids: &[PageId]) {
        for run in ids.chunk_by(|before, after| before.0 + 1 == after.0) {
            // The kernel reads only so much for one call.
            for part in run.chunks(READ_AHEAD_PAGES) {
                self.data.read_ahead(offset_of(part[0]), (part.len() * BLOCK) as u64);
            }
        }
    }

    /// Gives a block its checksum.
    pub(super) fn seal(&self, id: PageId, block: &mut Block) {
        seal(self.identity, id, block);
    }

    /// Writes sealed blocks in place, from the page `first` on.
    pub(super) fn write(&self, first: PageId, blocks: &[Block]) -> Result<()> {
        self.data.write_at(blocks.as_flattened(), offset_of(first))
    }

    /// The same, and makes them durable.
    pub(super) fn write_durably(&self, first: PageId, blocks: &[Block]) -> Result<()> {
        let DurableWriter { file, writing, failures } = self.durable_writer()?;
        let failures_before = failures.load(SeqCst);
        let ours = writing.read().unwrap_or_else(PoisonError::into_inner);
        let written = file.write_durably_at(blocks.as_flattened(), offset_of(first));
        failures.fetch_add(written.is_err().into(), SeqCst);
        drop(ours);
        written?;
        drop(writing.write());
        if failures.load(SeqCst) == failures_before {
            return Ok(());
        }
        Err(Error::io(file.path(), "write and sync", rustix::io::Errno::IO))
    }

    fn durable_writer(&self) -> Result<&DurableWriter> {
        if let Some(writer) = self.durable_writer.get() {
            return Ok(writer);
        }
        let file = self.files.open(self.data.path(), false)?;
        Ok(self.durable_writer.get_or_init(|| DurableWriter {
            file,
            writing: RwLock::new(()),
            failures: AtomicU64::new(0),
        }))
    }

    /// Whether this process can write durably. One that has dropped its privileges may not be able to.
    pub fn can_write_durably(&self) -> bool {
        self.durable_writer().is_ok()
    }

    /// Gives back the space of the pages from `first` on, so that they read as zeros.
    pub(super) fn discard_from(&self, first: PageId) -> Result<()> {
        let (start, size) = (offset_of(first), self.data.size()?);
        if size > start { self.data.punch(start, size - start) } else { Ok(()) }
    }

    /// Makes the names of both files durable: also those that an earlier opener made, and died before syncing.
    pub fn sync_names(&self) -> Result<()> {
        self.files.sync_dir(parent(self.data.path()))
    }

    /// Opens the double-write file now, for a process that may soon lose the right to.
    pub fn hold_files_open(&self) -> Result<()> {
        self.double.hold_open()
    }

    /// Takes from a closed file all space but that of its first `pages`, and records that its log,
    /// of which it needs nothing, now ends at `log_end`.
    pub fn trim(files: &Files, path: &Path, pages: u64, log_end: Lsn) -> Result<()> {
        let (file, header) = Self::open(files, path)?;
        file.discard_from(PageId(pages))?;
        file.write_header(&PageFileHeader { redo: log_end.0, log_end: log_end.0, ..header })?;
        file.data.sync()?;
        files.create_empty(file.double.path()).map(drop)
    }

    /// Keeps the header true to the log that its pages rest on, so that an older log beside them is refused.
    pub(super) fn raise_log_end(&self, position: Lsn) -> Result<()> {
        let header = self.header()?;
        // Even if it reads as raised: after a failed sync, the kernel may hold what the disk does not.
        self.write_header(&PageFileHeader { log_end: position.0.max(header.log_end), ..header })
    }

    pub fn header(&self) -> Result<PageFileHeader> {
        PageFileHeader::load(&self.data)
    }

    pub(super) fn write_header(&self, header: &PageFileHeader) -> Result<()> {
        self.data.write_at(&header.encode(), 0)
    }

    pub fn disk_use(&self) -> Result<u64> {
        Ok(self.data.disk_use()? + self.files.disk_use(self.double.path())?)
    }
}
