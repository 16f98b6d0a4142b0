//! The file interface. Every byte that must outlive a power cut goes through it, so that tests can
//! put a disk behind it that fails, forgets and tears.
//!
//! What the library assumes of a disk:
//! 1. A sector of 512 bytes is written whole or not at all, and leaves its neighbours alone.
//! 2. Nothing is durable until its file is synced, nor a name until its directory is.
//! 3. A rename is atomic.
//! 4. After a failed sync, the bytes that it covered may be lost though they still read back.
//!
//! Each sync carries the place that asked for it, so that tests can leave one out at a time.

mod buffer;
pub mod format;
mod overlay;
mod real;
mod unchanged;

use std::fmt;
use std::io::{self, IoSliceMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use buffer::{ALIGN, Buffer};
pub use overlay::Overlay;
pub use real::RealDisk;
pub use unchanged::{Sentinel, Unchanged};

use crate::error::Context;
use crate::os::directory::OpenDirectory;
use crate::{Error, Result};

/// A filesystem.
pub trait Disk: Send + Sync {
    /// Opens a file that exists. `direct` asks to bypass the page cache, where that is possible.
    fn open(&self, path: &Path, direct: bool) -> io::Result<Box<dyn RawFile>>;
    /// Makes an empty file, in place of any other of that name.
    fn create(&self, path: &Path) -> io::Result<Box<dyn RawFile>>;
    /// Gives a file or a directory a name that is not in use.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Makes a directory whose parent exists.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// The names in a directory.
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
    /// Makes a directory's names durable.
    #[track_caller]
    fn sync_dir(&self, directory: &Path) -> io::Result<()>;
    /// The space that a file takes.
    fn disk_use(&self, path: &Path) -> io::Result<u64> {
        self.open(path, false)?.disk_use()
    }
    /// The identity of a new database. It decides the order of tables, so a seeded disk seeds it.
    fn new_identity(&self) -> u64 {
        crate::os::random()
    }
}

/// An open file of a [`Disk`].
pub trait RawFile: Send + Sync {
    /// Fills `buffer`, or as much as the file holds, and returns the count.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    /// A quicker `read_at`, which may read another file if the program has closed our descriptor.
    fn read_unproven_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read_at(buffer, offset)
    }
    /// [`read_at`](Self::read_at) into several buffers, one after another.
    fn read_scattered_at(&self, buffers: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<usize> {
        let mut filled = 0;
        for buffer in buffers {
            let count = self.read_at(buffer, offset + filled as u64)?;
            filled += count;
            if count < buffer.len() {
                break;
            }
        }
        Ok(filled)
    }
    /// Hints that a range is about to be read.
    fn read_ahead(&self, _offset: u64, _len: u64) {}
    /// Writes all of `bytes`.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// Writes all of `bytes` and makes them durable. It need not wait for the rest of the file.
    #[track_caller]
    fn write_durably_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_at(bytes, offset)?;
        self.sync(false)
    }
    /// Makes the contents and the length durable; with `metadata`, the times too.
    #[track_caller]
    fn sync(&self, metadata: bool) -> io::Result<()>;
    /// The length.
    fn size(&self) -> io::Result<u64>;
    /// Gives a range real space, growing the file if need be.
    fn allocate(&self, offset: u64, len: u64) -> io::Result<()>;
    /// Gives a range's space back.
    fn punch(&self, offset: u64, len: u64) -> io::Result<()>;
    /// Gives back all from `len` on.
    fn truncate(&self, len: u64) -> io::Result<()> {
        self.punch(len, self.size()?.saturating_sub(len))
    }
    /// The space that the file takes.
    fn disk_use(&self) -> io::Result<u64> {
        self.size()
    }
    /// What each offset, length and buffer address must be a multiple of. At most 4,096.
    fn block_size(&self) -> usize {
        1
    }
}

/// A [`Disk`] whose errors name their path.
#[derive(Clone)]
pub struct Files(pub Arc<dyn Disk>);

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Files").finish_non_exhaustive()
    }
}

impl Files {
    pub fn real() -> Self {
        Self::real_in(&Arc::<OpenDirectory>::default())
    }

    pub fn real_read_only() -> Self {
        Self(Arc::new(RealDisk::read_only(Arc::default())))
    }

    /// The real disk, on which the files of `directory` are reached through it.
    pub fn real_in(directory: &Arc<OpenDirectory>) -> Self {
        Self(Arc::new(RealDisk::writable(Arc::clone(directory))))
    }

    pub fn open(&self, path: &Path, direct: bool) -> Result<File> {
        Ok(File { raw: self.0.open(path, direct).during("open", path)?, path: path.into() })
    }

    pub fn open_if_exists(&self, path: &Path, direct: bool) -> Result<Option<File>> {
        match self.open(path, direct) {
            Err(error) if error.is_io(io::ErrorKind::NotFound) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Makes an empty file, in place of any other. Its name is not yet durable.
    pub fn create_empty(&self, path: &Path) -> Result<File> {
        Ok(File { raw: self.0.create(path).during("create", path)?, path: path.into() })
    }

    /// Makes a file that holds `bytes`, durably. Its name is not yet durable.
    #[track_caller]
    pub fn create(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let file = self.create_empty(path)?;
        file.write_at(bytes, 0)?;
        file.sync()
    }

    /// Makes a file that, at any moment and after any crash, holds all of `bytes` or is missing.
    #[track_caller]
    pub fn create_whole(&self, path: &Path, draft: &Path, bytes: &[u8]) -> Result<()> {
        self.create(draft, bytes)?;
        self.rename(draft, path)
    }

    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.0.rename(from, to).during("rename a file to it", to)
    }

    pub fn remove(&self, path: &Path) -> Result<()> {
        self.0.remove(path).during("remove", path)
    }

    /// Makes a directory, and its parents, where missing. `sync_name` makes them durable.
    pub fn create_dir(&self, path: &Path) -> Result<()> {
        let parent = crate::os::files::parent(path);
        match self.0.create_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && path.file_name().is_some()
                    && parent != Path::new(".") =>
            {
                self.create_dir(parent)?;
                match self.0.create_dir(path) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                    other => other.during("create the directory", path),
                }
            }
            other => other.during("create the directory", path),
        }
    }

    /// The space that a file takes: none, if it is missing.
    pub fn disk_use(&self, path: &Path) -> Result<u64> {
        match self.0.disk_use(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            other => other.during("measure", path),
        }
    }

    pub fn list(&self, directory: &Path) -> Result<Vec<String>> {
        self.0.list(directory).during("list", directory)
    }

    #[track_caller]
    pub fn sync_dir(&self, directory: &Path) -> Result<()> {
        self.0.sync_dir(directory).during("sync", directory)
    }

    /// Makes each name on the way to `path` durable, since whoever made it may not have.
    #[track_caller]
    pub fn sync_name(&self, path: &Path) -> Result<()> {
        use io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
        for name in path.ancestors().filter(|name| name.file_name().is_some()) {
            match self.sync_dir(crate::os::files::parent(name)) {
                // It is closed to this user, or on a filesystem that has nothing to sync.
                Err(Error::Io { source, .. })
                    if matches!(source.kind(), PermissionDenied | InvalidInput | ReadOnlyFilesystem) => {}
                other => other?,
            }
        }
        Ok(())
    }
}

/// A [`RawFile`] whose errors name its path.
pub struct File {
    raw: Box<dyn RawFile>,
    path: PathBuf,
}

impl File {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.raw.read_at(buffer, offset).during("read", &self.path)
    }

    /// See [`RawFile::read_unproven_at`].
    pub fn read_unproven_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.raw.read_unproven_at(buffer, offset).during("read", &self.path)
    }

    pub fn read_scattered_at(&self, buffers: &mut [IoSliceMut<'_>], offset: u64) -> Result<usize> {
        self.raw.read_scattered_at(buffers, offset).during("read", &self.path)
    }

    pub fn read_ahead(&self, offset: u64, len: u64) {
        self.raw.read_ahead(offset, len);
    }

    #[track_caller]
    pub fn write_durably_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.raw.write_durably_at(bytes, offset).during("write and sync", &self.path)
    }

    pub fn truncate(&self, len: u64) -> Result<()> {
        self.raw.truncate(len).during("give back space", &self.path)
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.raw.write_at(bytes, offset).during("write", &self.path)
    }

    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        self.raw.sync(false).during("sync", &self.path)
    }

    #[track_caller]
    pub fn sync_with_metadata(&self) -> Result<()> {
        self.raw.sync(true).during("sync", &self.path)
    }

    pub fn size(&self) -> Result<u64> {
        self.raw.size().during("measure", &self.path)
    }

    pub fn disk_use(&self) -> Result<u64> {
        self.raw.disk_use().during("measure", &self.path)
    }

    pub fn allocate(&self, offset: u64, len: u64) -> Result<()> {
        self.raw.allocate(offset, len).during("grow", &self.path)
    }

    /// Gives real space to a range that holds nothing, by writing zeros on a filesystem that cannot allocate ahead.
    pub fn claim(&self, offset: u64, len: u64) -> Result<()> {
        self.allocate(offset, len)?;
        if self.size()? < offset + len { self.write_zeros(offset, len) } else { Ok(()) }
    }

    pub fn write_zeros(&self, offset: u64, len: u64) -> Result<()> {
        self.write_at(&Buffer::zeroed(len as usize), offset)
    }

    pub fn punch(&self, offset: u64, len: u64) -> Result<()> {
        self.raw.punch(offset, len).during("give back space", &self.path)
    }

    pub fn block_size(&self) -> usize {
        self.raw.block_size()
    }

    pub fn damaged(&self, offset: u64, detail: impl Into<String>) -> Error {
        Error::damaged(&self.path, offset, detail)
    }
}
