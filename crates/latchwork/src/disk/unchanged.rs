//! A disk for a reader who holds no lock, and so may find a writer at work at any time.
//!
//! The reader names a sentinel: a file whose first sector every writer changes before it changes
//! anything else. What was read counts only if the sentinel is still as it was.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::format::SECTOR;
use super::{Disk, RawFile};

pub struct Sentinel {
    file: Box<dyn RawFile>,
    sector: [u8; SECTOR],
}

impl Sentinel {
    pub const CHANGED: &str = "a process that may write has opened it since, and joining its users needs write access; open it again, or read a backup";

    pub fn new(disk: &dyn Disk, path: &Path) -> io::Result<Self> {
        let file = disk.open(path, false)?;
        Ok(Self { sector: first_sector(&*file)?, file })
    }

    pub fn has_changed(&self) -> io::Result<bool> {
        Ok(first_sector(&*self.file)? != self.sector)
    }

    /// Passes on `outcome`, even an error, only if no writer can have caused it.
    fn confirm<T>(&self, outcome: io::Result<T>) -> io::Result<T> {
        if self.has_changed()? { Err(io::Error::other(Self::CHANGED)) } else { outcome }
    }
}

fn first_sector(file: &dyn RawFile) -> io::Result<[u8; SECTOR]> {
    let mut sector = [0; SECTOR];
    file.read_at(&mut sector, 0).map(|_| sector)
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
