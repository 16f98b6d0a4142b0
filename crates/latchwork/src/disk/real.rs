//! The real disk.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{AtFlags, OFlags, RenameFlags, StatxFlags};
use rustix::io::Errno;

use super::{ALIGN, Disk, RawFile};
use crate::os::descriptor::Descriptor;
use crate::os::directory::{OpenDirectory, Readers};
use crate::os::{blocking, files};

/// The unit of `st_blocks`.
const STAT_BLOCK: u64 = 512;

pub struct RealDisk {
    /// Files in it are reached through it, and all others by their paths.
    directory: Arc<OpenDirectory>,
    /// How files that exist are opened.
    access: OFlags,
}

struct RealFile {
    descriptor: Descriptor,
    block_size: usize,
}

impl RealDisk {
    pub fn writable(directory: Arc<OpenDirectory>) -> Self {
        Self { directory, access: OFlags::RDWR }
    }

    pub fn read_only(directory: Arc<OpenDirectory>) -> Self {
        Self { directory, access: OFlags::RDONLY }
    }
}

impl Disk for RealDisk {
    fn open(&self, path: &Path, direct: bool) -> io::Result<Box<dyn RawFile>> {
        // Opening a pipe that has a file's name would otherwise wait for its writer.
        let descriptor = self.directory.open_file(path, self.access | OFlags::NONBLOCK)?;
        let block_size = if direct { make_direct(descriptor.get()?) } else { None };
        Ok(Box::new(RealFile { descriptor, block_size: block_size.unwrap_or(1) }))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn RawFile>> {
        match self.remove(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let descriptor = self.directory.create_file(path, Readers::OfDirectory)?;
        Ok(Box::new(RealFile { descriptor, block_size: 1 }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        blocking::announce();
        let ((from_in, from), (to_in, to)) = (self.directory.resolve(from)?, self.directory.resolve(to)?);
        match rustix::fs::renameat_with(from_in, from, to_in, to, RenameFlags::NOREPLACE) {
            // The filesystem or the kernel lacks the flag.
            Err(Errno::INVAL | Errno::NOSYS) => {
                match rustix::fs::statat(to_in, to, AtFlags::SYMLINK_NOFOLLOW) {
                    Err(Errno::NOENT) => Ok(rustix::fs::renameat(from_in, from, to_in, to)?),
                    Err(error) => Err(error.into()),
                    Ok(_) => Err(Errno::EXIST.into()),
                }
            }
            other => Ok(other?),
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        blocking::announce();
        self.directory.remove_file(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        blocking::announce();
        std::fs::create_dir(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        Ok(self.directory.list(directory)?.iter().map(|name| name.to_string_lossy().into()).collect())
    }

    fn sync_dir(&self, directory: &Path) -> io::Result<()> {
        blocking::announce();
        self.directory.sync(directory)
    }

    fn disk_use(&self, path: &Path) -> io::Result<u64> {
        let (directory, name) = self.directory.resolve(path)?;
        Ok(rustix::fs::statat(directory, name, AtFlags::empty())?.st_blocks as u64 * STAT_BLOCK)
    }
}

/// Turns direct I/O on where the filesystem states its block size for it, and returns that size.
fn make_direct(file: &File) -> Option<usize> {
    let facts = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    let block_size = facts.stx_dio_offset_align.max(facts.stx_dio_mem_align) as usize;
    let usable = facts.stx_dio_offset_align != 0 && ALIGN.is_multiple_of(block_size);
    (usable && rustix::fs::fcntl_setfl(file, OFlags::DIRECT).is_ok()).then_some(block_size)
}

impl RealFile {
    fn file(&self) -> io::Result<&File> {
        blocking::announce();
        self.descriptor.get()
    }
}

impl RawFile for RealFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        files::read_at(self.file()?, buffer, offset, self.block_size)
    }

    fn read_unproven_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        blocking::announce();
        files::read_at(self.descriptor.get_unproven()?, buffer, offset, self.block_size)
    }

    fn read_scattered_at(&self, buffers: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<usize> {
        files::read_scattered_at(self.file()?, buffers, offset)
    }

    fn read_ahead(&self, offset: u64, len: u64) {
        // It is only a hint, and the read itself will report what is wrong.
        let _ = self.file().and_then(|file| files::read_ahead(file, offset, len));
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        files::write_at(self.file()?, bytes, offset)
    }

    fn write_durably_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        files::write_durably_at(self.file()?, bytes, offset)?;
        // As in `sync`.
        self.file().map(drop)
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.file()?.set_len(len)
    }

    fn sync(&self, metadata: bool) -> io::Result<()> {
        if metadata { self.file()?.sync_all() } else { self.file()?.sync_data() }?;
        // Another thread may have closed the descriptor between our look and the call.
        self.file().map(drop)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.descriptor.get()?.metadata()?.len())
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        // A filesystem that cannot finds space as it writes, and a full disk is an error then.
        files::allocate(self.file()?, offset, len).map(drop)
    }

    fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        files::punch(self.file()?, offset, len).map(drop)
    }

    fn disk_use(&self) -> io::Result<u64> {
        Ok(self.descriptor.get()?.metadata()?.blocks() * STAT_BLOCK)
    }

    fn block_size(&self) -> usize {
        self.block_size
    }
}
