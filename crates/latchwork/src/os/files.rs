//! Giving files their space, within the limits that the process is under.

use std::fs::{File, Metadata};
use std::io::{self, IoSlice, IoSliceMut};
use std::num::NonZeroU64;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::FallocateFlags;
use rustix::io::{Errno, ReadWriteFlags, retry_on_intr};
use rustix::process::{Resource, getrlimit};

/// Tells one file from every other on this machine: its device and inode.
pub type FileId = [u64; 2];

pub fn file_id(metadata: &Metadata) -> FileId {
    [metadata.dev(), metadata.ino()]
}

pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The size that `ulimit -f` allows a file, if it is set.
pub fn size_limit() -> Option<u64> {
    getrlimit(Resource::Fsize).current
}

/// Fails if a file may not reach `size`. The kernel would also send SIGXFSZ, which ends the program.
fn check_size(size: u64) -> io::Result<()> {
    if size_limit().is_some_and(|limit| size > limit) { Err(Errno::FBIG.into()) } else { Ok(()) }
}

/// Fills `buffer`, or as much as the file holds, and returns the count. A read that ends inside a
/// `block`, which is 1 unless the file bypasses the page cache, has met the end of the file.
#[inline]
pub fn read_at(file: &File, buffer: &mut [u8], offset: u64, block: usize) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() && filled.is_multiple_of(block) {
        match file.read_at(&mut buffer[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

/// Fills `buffers` in turn, or as much of them as the file holds, and returns the count.
pub fn read_scattered_at(file: &File, mut buffers: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<usize> {
    let mut filled = 0;
    while !buffers.is_empty() {
        let count = retry_on_intr(|| rustix::io::preadv(file, buffers, offset + filled as u64))?;
        if count == 0 {
            break;
        }
        filled += count;
        IoSliceMut::advance_slices(&mut buffers, count);
    }
    Ok(filled)
}

/// Has the kernel begin to read a range into its cache.
pub fn read_ahead(file: &File, offset: u64, len: u64) -> io::Result<()> {
    Ok(rustix::fs::fadvise(file, offset, NonZeroU64::new(len), rustix::fs::Advice::WillNeed)?)
}

/// Has the next read ask the filesystem, not this kernel's cache.
pub fn forget_cached(file: &File) -> io::Result<()> {
    Ok(rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?)
}

pub fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    check_size(offset + bytes.len() as u64)?;
    file.write_all_at(bytes, offset)
}

/// Writes `bytes` and syncs their range alone.
pub fn write_durably_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    check_size(offset + bytes.len() as u64)?;
    let mut written = 0;
    while written < bytes.len() {
        let (rest, at) = ([IoSlice::new(&bytes[written..])], offset + written as u64);
        match retry_on_intr(|| rustix::io::pwritev2(file, &rest, at, ReadWriteFlags::DSYNC)) {
            // A sandbox lacks the call or its flag.
            Err(Errno::NOSYS | Errno::OPNOTSUPP) => {
                return file.write_all_at(&rest[0], at).and_then(|()| file.sync_data());
            }
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            count => written += count?,
        }
    }
    Ok(())
}

pub fn set_len(file: &File, size: u64) -> io::Result<()> {
    check_size(size)?;
    file.set_len(size)
}

/// Gives a range of `file` real space, so that writing there cannot run out of it. False if the
/// filesystem cannot, and finds space only as it writes.
pub fn allocate(file: &File, offset: u64, len: u64) -> io::Result<bool> {
    check_size(offset + len)?;
    fallocate(file, FallocateFlags::empty(), offset, len)
}

/// Gives a range's space back, so that it reads as zeros. False if the filesystem cannot.
pub fn punch(file: &File, offset: u64, len: u64) -> io::Result<bool> {
    fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)
}

fn fallocate(file: &File, flags: FallocateFlags, offset: u64, len: u64) -> io::Result<bool> {
    if len == 0 {
        return Ok(true);
    }
    match retry_on_intr(|| rustix::fs::fallocate(file, flags, offset, len)) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}
