//! The file behind a region: its header, its space, and the locks that show who uses it.
//!
//! Rules:
//! 1. Each attached process holds one byte from `FIRST_PROCESS` on. The lock is on the region, so
//!    all who share the memory see it, whatever becomes of the names of files.
//! 2. Locks are on a description that is never mapped shared, since a forked child inherits that
//!    mapping and would keep them.
//! 3. Whoever has a named region open shares the byte `IN_USE`. A sweep holds it alone.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rustix::fs::{CWD, IFlags, MemfdFlags, Mode, OFlags, StatVfs};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::budget;
use super::layout::Layout;
use super::wait_limits::WaitLimits;
use crate::disk::format::{Header, SECTOR};
use crate::error::Context;
use crate::os::acl;
use crate::os::descriptor::{Descriptor, Retention};
use crate::os::directory::{OpenDirectory, Readers};
use crate::os::files::{self, FileId};
use crate::os::lock::{self, Kind};
use crate::os::machine::{BootId, Filesystem};
use crate::os::map::{Mapping, kernel_huge_page};
use crate::{Error, Result};

/// Slot numbers are 16 bits.
pub const MOST_CLIENTS: usize = 65_000;
pub const RAM: &str = "/dev/shm";
pub const FIRST_PROCESS: u64 = 64;
pub const PROCESS_BYTES: Range<u64> = FIRST_PROCESS..FIRST_PROCESS + MOST_CLIENTS as u64;

/// After the header of a region in RAM: the path that its lock file had, ended by a zero.
pub const LOCK_PATH: Range<usize> = SECTOR..SECTOR + 4096;

const PREFIX: &str = "latchwork-";
const IN_USE: u64 = 0;
/// What a region begins with until it is whole.
const UNFINISHED: &[u8; 16] = b"latchwork (new)\0";

/// The sizes that the first opener chose, from which every process derives the same layout.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegionShape {
    pub max_clients: u64,
    /// Their meaning is the user's.
    pub sizes: [u64; 3],
}

/// The user's words on where to find what is worth saving from the region once all its processes
/// have died. All zero if there is never anything.
pub type SalvageNote = [u64; 5];

/// The first sector of a region. Its version covers this sector and what `salvage_note` leads to; the
/// rest of the region has the version in the lock file.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RegionHeader {
    /// Tells this region from every other.
    pub nonce: u64,
    /// Zero once a sweep has cut the region down, so that nobody joins it.
    pub size: u64,
    /// Zero. Any other value lets release 0.1.0 remove the region of a database that was renamed.
    pub reserved: u64,
    pub shape: RegionShape,
    pub salvage_note: SalvageNote,
    /// The boot in which it was made, and the file that it was made as, which tells it from a copy.
    pub boot: BootId,
    pub id: FileId,
}

impl Header for RegionHeader {
    const MAGIC: &'static [u8; 16] = b"latchwork region";
    const VERSION: u32 = 1;
}

pub fn path_in_ram(nonce: u64) -> PathBuf {
    Path::new(RAM).join(format!("{PREFIX}{nonce:016x}"))
}

/// One of two names, so that a new region can be made while the last one is salvaged.
pub fn path_beside(lock: &Path, nonce: u64) -> PathBuf {
    let mut name = lock.as_os_str().to_owned();
    name.push(format!(".region{}", nonce % 2));
    name.into()
}

/// The path of each region in RAM, whoever owns it.
pub fn all_in_ram() -> io::Result<Vec<PathBuf>> {
    let names = OpenDirectory::default().list(Path::new(RAM))?;
    let nonces =
        names.iter().filter_map(|name| u64::from_str_radix(name.to_str()?.strip_prefix(PREFIX)?, 16).ok());
    Ok(nonces.map(path_in_ram).collect())
}

/// How a region is opened by its name. Anyone can plant a link or a pipe in `/dev/shm`.
pub fn by_name(access: OFlags) -> OFlags {
    access | OFlags::NOFOLLOW | OFlags::NONBLOCK
}

pub struct RegionFile {
    descriptor: Descriptor,
    retention: Mutex<Option<Retention>>,
    /// `None` for memory that only this process can reach.
    pub path: Option<PathBuf>,
    pub id: FileId,
    pub header: RegionHeader,
    /// Whether this process made it, and left the deferred parts without space.
    pub was_made_small: bool,
}

/// A region's file, with the second description through which it is about to be mapped.
pub struct Unmapped {
    pub file: RegionFile,
    to_map: Descriptor,
}

impl RegionFile {
    fn new(descriptor: Descriptor, path: Option<&Path>, header: RegionHeader) -> io::Result<Self> {
        let id = files::file_id(&descriptor.get()?.metadata()?);
        let path = path.map(Into::into);
        Ok(Self { descriptor, retention: Mutex::default(), path, id, header, was_made_small: false })
    }

    /// Reads the header of the region that `descriptor` has open at `path`.
    fn read(descriptor: Descriptor, path: &Path) -> Result<Self> {
        let file = descriptor.get().during("read", path)?;
        let header = RegionHeader::read_at(file, 0, path)?;
        let size = file.metadata().during("measure", path)?.len();
        if size < header.size || !(1..=MOST_CLIENTS as u64).contains(&header.shape.max_clients) {
            return Err(Error::damaged(path, size, "the region is shorter than its header says"));
        }
        Self::new(descriptor, Some(path), header).during("measure", path)
    }

    /// Takes on a named region, and keeps sweeps off it.
    pub fn share(descriptor: Descriptor, path: &Path, wait_limits: &WaitLimits) -> Result<Self> {
        let try_share = || descriptor.get().and_then(|file| lock::try_lock(file, IN_USE, Kind::Shared));
        wait_limits.poll(path, "another process to finish sweeping", || try_share().during("lock", path))?;
        Self::read(descriptor, path)
    }

    /// Takes on a named region for a sweep. `None` if anyone has it open.
    pub fn seize(descriptor: Descriptor, path: &Path) -> Result<Option<Self>> {
        let seized = descriptor.get().and_then(|file| lock::try_lock(file, IN_USE, Kind::Exclusive));
        seized.during("lock", path)?.then(|| Self::read(descriptor, path)).transpose()
    }

    /// The region in a file that is its own lock file; `None` if it has yet to be made.
    pub fn open_in_place(path: &Path) -> Result<Option<Unmapped>> {
        let open = || OpenDirectory::default().open_file(path, OFlags::RDWR);
        let (descriptor, mut start) = (open().during("open", path)?, [0; 16]);
        let len =
            descriptor.get().and_then(|file| files::read_at(file, &mut start, 0, 1)).during("read", path)?;
        if len == 0 || &start == UNFINISHED {
            return Ok(None);
        }
        if &start != RegionHeader::MAGIC {
            let reason = "is not a latchwork region; name a new file, or one that latchwork made";
            return Err(Error::refused(path, reason));
        }
        Self::read(descriptor, path)?.with_second(open).during("open", path).map(Some)
    }

    /// Adds the description to map, which `open` must open on the same file.
    pub fn with_second(self, open: impl FnOnce() -> io::Result<Descriptor>) -> io::Result<Unmapped> {
        let to_map = open()?;
        if files::file_id(&to_map.get()?.metadata()?) != self.id {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Unmapped { file: self, to_map })
    }

    /// Makes a region in RAM, open to those who can reach the directory of `lock` and write it.
    pub fn create_in_ram(header: RegionHeader, layout: &Layout, lock: &Path) -> io::Result<Unmapped> {
        let path = path_in_ram(header.nonce);
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        let descriptor = Descriptor::open(CWD, &path, flags, Mode::RUSR | Mode::WUSR)?;
        let made =
            Self::set_up(descriptor, &OpenDirectory::default(), &path, header, layout).and_then(|region| {
                let file = region.file.descriptor.get()?;
                files::write_at(file, lock.as_os_str().as_bytes(), LOCK_PATH.start as u64)?;
                match acl::open_to_writers_of(&files::parent(lock).canonicalize()?, file)? {
                    true => Ok(region),
                    false => Err(io::Error::other("no permissions there can match those of the directory")),
                }
            });
        made.inspect_err(|_| drop(std::fs::remove_file(&path)))
    }

    /// Makes a region beside the lock file, where the directory's parents shelter it.
    pub fn create_beside(
        header: RegionHeader,
        layout: &Layout,
        directory: &OpenDirectory,
        path: &Path,
    ) -> io::Result<Unmapped> {
        match directory.remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other?,
        }
        let made = directory.create_file(path, Readers::WritersOnly);
        made.and_then(|descriptor| Self::set_up(descriptor, directory, path, header, layout))
            .inspect_err(|_| drop(directory.remove_file(path)))
    }

    fn set_up(
        descriptor: Descriptor,
        directory: &OpenDirectory,
        path: &Path,
        header: RegionHeader,
        layout: &Layout,
    ) -> io::Result<Unmapped> {
        lock::lock(descriptor.get()?, IN_USE, Kind::Shared)?;
        let mut region = Self::new(descriptor, Some(path), header)?
            .with_second(|| directory.open_file(path, by_name(OFlags::RDWR)))?;
        // A kernel may take the lock and yet let every description of one process share it.
        if !lock::is_locked(region.to_map.get()?, IN_USE..IN_USE + 1, Kind::Exclusive)? {
            return Err(lock::unsupported());
        }
        region.file.was_made_small = region.file.is_in_memory()? && !region.file.could_fill_up();
        region.file.format(layout).map(|()| region)
    }

    /// Makes a region of a file that is its own lock file.
    pub fn create_in_place(header: RegionHeader, layout: &Layout, path: &Path) -> io::Result<Unmapped> {
        let open = || OpenDirectory::default().open_file(path, OFlags::RDWR);
        let region = Self::new(open()?, Some(path), header)?;
        region.format(layout)?;
        region.with_second(open)
    }

    /// Makes a region that only this process can reach.
    pub fn create_private(header: RegionHeader) -> io::Result<Unmapped> {
        let create = || Descriptor::adopt(|| Ok(rustix::fs::memfd_create("latchwork", MemfdFlags::CLOEXEC)?));
        let to_map = create()?;
        files::set_len(to_map.get()?, header.size)?;
        // With nobody to lock it for, and memory that needs no claiming, any file serves.
        Ok(Unmapped { file: Self::new(create()?, None, header)?, to_map })
    }

    /// Sizes a new, empty region, and claims the space that it needs at once.
    fn format(&self, layout: &Layout) -> io::Result<()> {
        let file = self.descriptor.get()?;
        // On btrfs, a page that is written again would otherwise need new space. Others lack the flag.
        let _ = rustix::fs::ioctl_getflags(file)
            .and_then(|flags| rustix::fs::ioctl_setflags(file, flags | IFlags::NOCOW));
        files::write_at(file, UNFINISHED, 0)?;
        files::set_len(file, self.header.size)?;
        for range in if self.was_made_small { layout.least() } else { layout.eager.clone() } {
            let range = if self.was_made_small { range } else { self.widen_to_folios(range)? };
            if !files::allocate(file, range.start as u64, range.len() as u64)? {
                write_zeros(file, range.start.max(UNFINISHED.len())..range.end)?;
            }
        }
        files::write_at(
            file,
            &RegionHeader { boot: BootId::current()?, id: self.id, ..self.header }.encode(),
            0,
        )
    }

    /// A write to a mapped file on disk needs space for the whole folio around it, which can be as
    /// large as a huge page.
    fn widen_to_folios(&self, range: Range<usize>) -> io::Result<Range<usize>> {
        if self.is_in_memory()? {
            return Ok(range);
        }
        let folio = kernel_huge_page();
        Ok(range.start - range.start % folio
            ..range.end.next_multiple_of(folio).min(self.header.size as usize))
    }

    /// The file, unless the program has closed our descriptor.
    pub fn get(&self) -> io::Result<&File> {
        self.descriptor.get()
    }

    /// The file, if other processes can reach it.
    fn shared(&self) -> io::Result<Option<&File>> {
        self.path.as_ref().map(|_| self.get()).transpose()
    }

    /// Gives `range` of the file, which `mapping` shows, real space.
    pub fn allocate(&self, mapping: &Mapping, range: Range<usize>) -> io::Result<()> {
        let range = self.widen_to_folios(range)?;
        match self.shared()? {
            Some(file) if !files::allocate(file, range.start as u64, range.len() as u64)? => {
                mapping.populate(range)
            }
            _ => Ok(()),
        }
    }

    /// The size and the free space of its filesystem. `None` if that has no limit, or does not tell.
    pub fn filesystem_space(&self) -> Option<StatVfs> {
        rustix::fs::fstatvfs(self.shared().ok()??).ok().filter(|space| space.f_blocks > 0)
    }

    /// Whether its filesystem has so little room that a neighbour could well take it all.
    pub fn could_fill_up(&self) -> bool {
        const AMPLE: u64 = 1 << 30;
        self.filesystem_space().is_some_and(|space| budget::free_bytes(&space) < AMPLE)
    }

    /// Whether its pages are memory, which no kernel can evict and no power cut can leave half written.
    pub fn is_in_memory(&self) -> io::Result<bool> {
        Ok(Filesystem::of_file(self.get()?)? == Filesystem::Memory)
    }

    /// Whether any process other than this attachment holds its byte.
    pub fn has_other_processes(&self) -> io::Result<bool> {
        self.shared()?.map_or(Ok(false), |file| lock::is_locked(file, PROCESS_BYTES, Kind::Exclusive))
    }

    pub fn try_take_process(&self, index: usize) -> io::Result<bool> {
        self.shared()?.map_or(Ok(true), |file| lock::try_lock(file, process_byte(index), Kind::Exclusive))
    }

    pub fn is_process_taken(&self, index: usize) -> io::Result<bool> {
        let byte = process_byte(index);
        self.shared()?.map_or(Ok(false), |file| lock::is_locked(file, byte..byte + 1, Kind::Exclusive))
    }

    /// If this fails, the byte stays taken until `end_locks`, and others wait as for a live process.
    pub fn release_process(&self, index: usize) {
        if let Ok(Some(file)) = self.shared() {
            let _ = lock::unlock(file, process_byte(index));
        }
    }

    /// Lets our locks end, even if the program has closed the descriptor.
    pub fn end_locks(&self) {
        if let Ok(Some(file)) = self.shared() {
            let _ = lock::unlock(file, IN_USE);
        }
        self.retention.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// Gives back the space of all but the header and the ranges `kept`, and bars joining.
    pub fn cut_down(&self, mut kept: Vec<Range<u64>>) -> io::Result<()> {
        let file = self.get()?;
        let size = file.metadata()?.len();
        files::write_at(file, &RegionHeader { size: 0, ..self.header }.encode(), 0)?;
        kept.sort_by_key(|range| range.start);
        let mut from = LOCK_PATH.end as u64;
        for range in kept.into_iter().chain(std::iter::once(size..size)) {
            files::punch(file, from, range.start.saturating_sub(from))?;
            from = from.max(range.end);
        }
        Ok(())
    }
}

impl Unmapped {
    /// Maps the region. From here on, its locks outlast the program's closing of our descriptor.
    pub fn map(self) -> io::Result<(RegionFile, Mapping)> {
        let Self { mut file, to_map } = self;
        file.retention = Mutex::new(file.path.as_ref().map(|_| file.descriptor.retain_locks()).transpose()?);
        let mapping = Mapping::new(to_map.get()?, file.header.size as usize)?;
        Ok((file, mapping))
    }
}

fn process_byte(index: usize) -> u64 {
    FIRST_PROCESS + index as u64
}

fn write_zeros(file: &File, range: Range<usize>) -> io::Result<()> {
    const AT_ONCE: usize = 1 << 20;
    let zeros = vec![0; AT_ONCE];
    let mut starts = range.clone().step_by(AT_ONCE);
    starts.try_for_each(|start| files::write_at(file, &zeros[..AT_ONCE.min(range.end - start)], start as u64))
}
