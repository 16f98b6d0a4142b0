//! The real disk.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, OFlags, RenameFlags, StatxFlags};

use super::{ALIGN, Disk, RawFile};
use crate::os::blocking;
use crate::os::files::{self, Readers};

pub struct RealDisk {
    /// Whether files that exist are opened for writing too.
    pub writable: bool,
}

struct RealFile {
    file: File,
    block_size: usize,
}

impl Disk for RealDisk {
    fn open(&self, path: &Path, direct: bool) -> io::Result<Box<dyn RawFile>> {
        blocking::announce();
        let file = OpenOptions::new().read(true).write(self.writable).open(path)?;
        let block_size = direct.then(|| make_direct(&file)).flatten().unwrap_or(1);
        Ok(Box::new(RealFile { file, block_size }))
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn RawFile>> {
        blocking::announce();
        // If the old file stays, creating the new one fails and says why.
        let _ = fs::remove_file(path);
        let file = files::create_like(path, files::parent(path), Readers::OfDirectory)?;
        Ok(Box::new(RealFile { file, block_size: 1 }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        blocking::announce();
        match rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
            // The filesystem lacks the flag.
            Err(rustix::io::Errno::INVAL) if to.symlink_metadata().is_err() => fs::rename(from, to),
            other => Ok(other?),
        }
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        blocking::announce();
        fs::remove_file(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        blocking::announce();
        fs::create_dir(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        blocking::announce();
        fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn sync_dir(&self, directory: &Path) -> io::Result<()> {
        blocking::announce();
        File::open(directory)?.sync_all()
    }
}

/// Turns direct I/O on where the filesystem states its block size for it, and returns that size.
fn make_direct(file: &File) -> Option<usize> {
    let facts = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
    let block_size = facts.stx_dio_offset_align.max(facts.stx_dio_mem_align) as usize;
    let usable = facts.stx_dio_offset_align != 0 && ALIGN.is_multiple_of(block_size);
    (usable && rustix::fs::fcntl_setfl(file, OFlags::DIRECT).is_ok()).then_some(block_size)
}

impl RawFile for RealFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        blocking::announce();
        let mut filled = 0;
        // A direct read that ends inside a block has met the end of the file.
        while filled < buffer.len() && filled.is_multiple_of(self.block_size) {
            match self.file.read_at(&mut buffer[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        blocking::announce();
        self.file.write_all_at(bytes, offset)
    }

    fn sync(&self, metadata: bool) -> io::Result<()> {
        blocking::announce();
        if metadata { self.file.sync_all() } else { self.file.sync_data() }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn allocate(&self, offset: u64, len: u64) -> io::Result<()> {
        blocking::announce();
        files::allocate(&self.file, offset, len)
    }

    fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        blocking::announce();
        files::punch(&self.file, offset, len)
    }

    fn disk_use(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.blocks() * 512)
    }

    fn block_size(&self) -> usize {
        self.block_size
    }
}
