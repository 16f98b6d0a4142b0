//! A shared mapping of a file, placed so that the kernel can back it with huge pages.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::ptr::null_mut;

use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, Advice, MapFlags, MsyncFlags, ProtFlags};

/// The size of huge page that regions are laid out for: that of a kernel with pages of 4 KiB.
pub const HUGE_PAGE: usize = 2 << 20;
/// From Linux 6.1. The `libc` crate lacks it on some targets.
const MADV_COLLAPSE: i32 = 25;

/// This kernel's huge page is what one page of its page tables maps: 32 MiB with pages of 16 KiB, and 512 MiB with 64.
pub fn kernel_huge_page() -> usize {
    let page = rustix::param::page_size();
    page * (page / size_of::<u64>())
}

pub struct Mapping {
    /// The address space that was set aside; the file lies at `base`, within it.
    reserved: *mut u8,
    base: *mut u8,
    len: usize,
}

// SAFETY: it only hands out a raw address; its users answer for what they do there.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `len` bytes of `file` at a multiple of [`HUGE_PAGE`].
    pub fn new(file: &File, len: usize) -> io::Result<Self> {
        let unbacked = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let reserved: *mut u8 =
            unsafe { mm::mmap_anonymous(null_mut(), len + HUGE_PAGE, ProtFlags::empty(), unbacked) }?.cast();
        let base = reserved.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        let mapping = Self { reserved, base, len };
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: it replaces only a part of the space set aside above.
        unsafe { mm::mmap(base.cast(), len, access, flags, file, 0) }?;
        Ok(mapping)
    }

    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Gives `range` space on a filesystem that has no `fallocate`, leaving its contents alone: it
    /// takes a write fault on each page, where a full disk is an error and not SIGBUS. From Linux 5.14.
    pub fn populate(&self, range: Range<usize>) -> io::Result<()> {
        assert!(range.end <= self.len, "a range lies outside its mapping");
        let start = range.start - range.start % rustix::param::page_size();
        let (address, len) = (self.base.wrapping_add(start).cast(), range.end - start);
        // SAFETY: the range lies within the mapping, and the call leaves its contents alone.
        match retry_on_intr(|| unsafe { mm::madvise(address, len, Advice::LinuxPopulateWrite) }) {
            Err(Errno::FAULT) => return Err(Errno::NOSPC.into()),
            Err(Errno::INVAL) => {
                let cause = "the filesystem has no `fallocate`, and the kernel is older than Linux 5.14; keep shared memory in /dev/shm";
                return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
            }
            other => other?,
        }
        // SAFETY: as above. Some filesystems find the space only when they write the page.
        Ok(unsafe { mm::msync(address, len, MsyncFlags::SYNC) }?)
    }

    /// Asks for `range` to be moved to huge pages, and says whether it was.
    pub fn collapse(&self, range: Range<usize>) -> bool {
        // SAFETY: the range lies within the mapping, and the call leaves its contents alone.
        range.end <= self.len
            && unsafe { libc::madvise(self.base.add(range.start).cast(), range.len(), MADV_COLLAPSE) } == 0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the space set aside in `new`, and whatever points into it keeps us alive.
        let _ = unsafe { mm::munmap(self.reserved.cast(), self.len + HUGE_PAGE) };
    }
}
