//! File descriptors that cannot be confused with the program's own.
//!
//! The descriptor table belongs to the program, which may start with 0 to 2 closed, or close every
//! descriptor and open files of its own under the same numbers.
//!
//! Rules:
//! 1. No file of ours is ever descriptor 0, 1 or 2, not even for a moment.
//! 2. A descriptor is used or closed only once it has proved to be ours. The proof is its file
//!    offset, which is set to a random tag: all our I/O is positional, so the offset never moves.
//! 3. A forked child keeps none of them, so that a process's locks end with that process.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{Mode, OFlags, SeekFrom};
use rustix::io::retry_on_intr;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::blocking;
use super::fork::{self, Generation};

const FIRST_UNRESERVED: RawFd = 3;
/// A tag has these bits set. Every filesystem can seek below 2 GiB, and few files rest at an odd
/// offset above 1 GiB.
const TAG_BITS: u64 = 1 << 30 | 1;

type Tags = BTreeMap<RawFd, u64>;

/// Held to open or close a descriptor, and across a fork.
static OPEN: Mutex<Tags> = Mutex::new(BTreeMap::new());

/// Whether a new descriptor has taken the number of one that we thought we had. Its file may be a
/// copy of that one's, with the same checksums. Relaxed: whoever opened the copy orders it.
static HAS_LOST_ANY: AtomicBool = AtomicBool::new(false);

thread_local! {
    static HELD_ACROSS_FORK: RefCell<Option<MutexGuard<'static, Tags>>> = const { RefCell::new(None) };
}

/// A descriptor that the library keeps open.
pub struct Descriptor {
    file: ManuallyDrop<File>,
    tag: u64,
    generation: Generation,
}

impl Descriptor {
    /// Opens `path`, relative to `directory` unless it is absolute.
    pub fn open(directory: BorrowedFd<'_>, path: &Path, flags: OFlags, mode: Mode) -> io::Result<Self> {
        Self::adopt(|| open_at(directory, path, flags, mode))
    }

    /// Keeps the descriptor that `open` makes, which must be closed on `exec`.
    pub fn adopt(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        let tag = super::random() >> 33 | TAG_BITS;
        let mut tags = lock_table();
        let file = above_standard_streams(open)?;
        if rustix::fs::seek(&file, SeekFrom::Start(tag))? != tag {
            return Err(io::Error::new(io::ErrorKind::NotSeekable, "it is no ordinary file"));
        }
        if tags.insert(file.as_raw_fd(), tag).is_some() {
            HAS_LOST_ANY.store(true, Relaxed);
        }
        super::kept_open::prepare();
        drop(tags);
        super::kept_open::make_room_after(file.as_raw_fd());
        Ok(Self { file: ManuallyDrop::new(file), tag, generation: Generation::current() })
    }

    /// The file, if the descriptor is still ours. Its offset must be left alone.
    pub fn get(&self) -> io::Result<&File> {
        if self.is_ours() {
            return Ok(&self.file);
        }
        Err(io::Error::other(
            "the program has closed latchwork's file descriptors; close them before opening it, or fork first",
        ))
    }

    /// The file, or whichever has taken its number. Only for a read that a checksum confirms.
    #[inline]
    pub fn get_unproven(&self) -> io::Result<&File> {
        if HAS_LOST_ANY.load(Relaxed) { self.get() } else { Ok(&self.file) }
    }

    fn is_ours(&self) -> bool {
        !self.generation.is_inherited() && has_tag(self.file.as_raw_fd(), self.tag)
    }

    /// Makes the file's locks outlast the program's closing of the descriptor.
    pub fn retain_locks(&self) -> io::Result<Retention> {
        // No fork may come between the two calls.
        let _tags = lock_table();
        // SAFETY: a new mapping, at an address of the kernel's choice, which is never touched.
        let page = unsafe { mm::mmap(null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, self.get()?, 0) }?;
        let retention = Retention { address: page.expose_provenance(), generation: self.generation };
        // SAFETY: it concerns only that mapping.
        unsafe { mm::madvise(page, 1, Advice::LinuxDontFork) }?;
        Ok(retention)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.generation.is_inherited() {
            return;
        }
        let mut tags = lock_table();
        if tags.get(&self.file.as_raw_fd()) == Some(&self.tag) {
            tags.remove(&self.file.as_raw_fd());
        }
        if self.is_ours() {
            // SAFETY: dropped once, here, and the fork hook no longer knows the descriptor.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// A mapping whose only use is to hold an open file description, and with it its locks, until it is
/// dropped or the process ends. A forked child does not get it. On overlayfs it holds nothing.
pub struct Retention {
    address: usize,
    generation: Generation,
}

impl Drop for Retention {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            // SAFETY: the mapping is ours, and nothing points into it. It fails only on a bad range.
            let _ = unsafe { mm::munmap(std::ptr::with_exposed_provenance_mut(self.address), 1) };
        }
    }
}

/// Opens a file to read it through and close it at once, so that it needs no tag.
pub fn open_briefly(directory: BorrowedFd<'_>, path: &Path, flags: OFlags) -> io::Result<File> {
    let _tags = lock_table();
    above_standard_streams(|| open_at(directory, path, flags, Mode::empty()))
}

/// The contents of a small file, such as one in `/proc`. Names in it need not be UTF-8.
pub fn read_text(path: impl AsRef<Path>) -> io::Result<String> {
    let mut bytes = Vec::new();
    open_briefly(rustix::fs::CWD, path.as_ref(), OFlags::RDONLY)?.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn open_at(directory: BorrowedFd<'_>, path: &Path, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOCTTY;
    Ok(retry_on_intr(|| rustix::fs::openat(directory, path, flags, mode))?)
}

/// Runs `open` with each closed standard stream plugged. A plug is an `O_PATH` descriptor, on which
/// reads and writes fail as they do on a closed one.
fn above_standard_streams(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<File> {
    // SAFETY: `F_GETFL` takes no pointer, and only looks.
    let flags_of = |number: RawFd| unsafe { libc::fcntl(number, libc::F_GETFL) };
    let plug = || rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let plugs: Vec<_> =
        (0..FIRST_UNRESERVED).filter(|&number| flags_of(number) < 0).map(|_| plug()).collect();
    let opened = match plugs.iter().find_map(|plug| plug.as_ref().err()) {
        Some(&error) => Err(error.into()),
        None => open(),
    };
    for plug in plugs.into_iter().flatten() {
        // Another thread may have closed the plug, or put a stream of its own in its place.
        if flags_of(plug.as_raw_fd()).max(0) & libc::O_PATH == 0 {
            let _ = plug.into_raw_fd();
        }
    }
    match opened? {
        // Another thread closed a stream just now.
        low if low.as_raw_fd() < FIRST_UNRESERVED => {
            Ok(rustix::io::fcntl_dupfd_cloexec(&low, FIRST_UNRESERVED)?.into())
        }
        descriptor => Ok(descriptor.into()),
    }
}

fn has_tag(number: RawFd, tag: u64) -> bool {
    // SAFETY: it takes no pointer, and moves the offset of whatever has this number by nothing.
    unsafe { libc::lseek(number, 0, libc::SEEK_CUR) as u64 == tag }
}

fn lock_table() -> MutexGuard<'static, Tags> {
    blocking::announce();
    close_in_forked_children();
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn close_in_forked_children() {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn before() {
        let _ = HELD_ACROSS_FORK.try_with(|held| {
            held.borrow_mut().get_or_insert_with(|| OPEN.lock().unwrap_or_else(PoisonError::into_inner));
        });
    }
    extern "C" fn in_parent() {
        let _ = HELD_ACROSS_FORK.try_with(|held| held.take());
    }
    extern "C" fn in_child() {
        let Ok(Some(mut tags)) = HELD_ACROSS_FORK.try_with(|held| held.take()) else { return };
        for (number, tag) in std::mem::take(&mut *tags) {
            if has_tag(number, tag) {
                // SAFETY: it is ours, and its `Descriptor` is inherited, so never uses it again.
                unsafe { libc::close(number) };
            }
        }
    }
    fork::watch();
    fork::install_once(&IS_INSTALLED, Some(before), Some(in_parent), Some(in_child));
}
