//! A disk for a reader who holds no lock, and so may find a writer at work at any time.
//!
//! The reader names a sentinel: a file whose first sector every writer changes before it changes
//! anything else. What was read counts only if the sentinel is still as it was.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::format::SECTOR;
use super::{Disk, RawFile};
use crate::error::Refusal;
use crate::os::descriptor::Descriptor;
use crate::os::directory::OpenDirectory;
use crate::os::files;
use crate::os::machine::Filesystem;

pub struct Sentinel {
    descriptor: Descriptor,
    /// Whether a writer may be on the other side of a cache.
    is_in_shared_folder: bool,
    sector: [u8; SECTOR],
}

impl Sentinel {
    pub const CHANGED: &str = "a process that may write has opened it since, and joining its users needs write access; open it again, or read a backup";

    pub fn new(directory: &OpenDirectory, path: &Path) -> io::Result<Self> {
        let descriptor = directory.open_file(path, OFlags::RDONLY | OFlags::NONBLOCK)?;
        let is_in_shared_folder = Filesystem::of_file(descriptor.get()?)? == Filesystem::SharedFolder;
        let sentinel = Self { descriptor, is_in_shared_folder, sector: [0; SECTOR] };
        Ok(Self { sector: sentinel.read()?, ..sentinel })
    }

    fn read(&self) -> io::Result<[u8; SECTOR]> {
        let (file, mut sector) = (self.descriptor.get()?, [0; SECTOR]);
        if self.is_in_shared_folder {
            files::forget_cached(file)?;
        }
        files::read_at(file, &mut sector, 0, 1).map(|_| sector)
    }

    pub fn has_changed(&self) -> io::Result<bool> {
        Ok(self.read()? != self.sector)
    }

    /// Passes on `outcome`, even an error, only if no writer can have caused it.
    fn confirm<T>(&self, outcome: io::Result<T>) -> io::Result<T> {
        if self.has_changed()? { Err(io::Error::other(Refusal(Self::CHANGED))) } else { outcome }
    }
}

/// A disk or a file that can only be read, and only until the sentinel changes.
pub struct Unchanged<T> {
    pub below: T,
    pub sentinel: Arc<Sentinel>,
}

fn read_only<T>() -> io::Result<T> {
    Err(io::ErrorKind::ReadOnlyFilesystem.into())
}

impl<D: Disk> Disk for Unchanged<D> {
    fn open(&self, path: &Path, direct: bool) -> io::Result<Box<dyn RawFile>> {
        let below = self.sentinel.confirm(self.below.open(path, direct))?;
        Ok(Box::new(Unchanged { below, sentinel: Arc::clone(&self.sentinel) }))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        self.sentinel.confirm(self.below.list(directory))
    }

    fn create(&self, _path: &Path) -> io::Result<Box<dyn RawFile>> {
        read_only()
    }

    fn rename(&self, _from: &Path, _to: &Path) -> io::Result<()> {
        read_only()
    }

    fn remove(&self, _path: &Path) -> io::Result<()> {
        read_only()
    }

    fn create_dir(&self, _path: &Path) -> io::Result<()> {
        read_only()
    }

    fn sync_dir(&self, _directory: &Path) -> io::Result<()> {
        read_only()
    }
}

impl RawFile for Unchanged<Box<dyn RawFile>> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.sentinel.confirm(self.below.read_at(buffer, offset))
    }

    fn size(&self) -> io::Result<u64> {
        self.sentinel.confirm(self.below.size())
    }

    fn write_at(&self, _bytes: &[u8], _offset: u64) -> io::Result<()> {
        read_only()
    }

    fn sync(&self, _metadata: bool) -> io::Result<()> {
        read_only()
    }

    fn allocate(&self, _offset: u64, _len: u64) -> io::Result<()> {
        read_only()
    }

    fn punch(&self, _offset: u64, _len: u64) -> io::Result<()> {
        read_only()
    }
}
