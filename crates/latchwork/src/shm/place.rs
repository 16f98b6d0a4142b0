//! Region files: making one, salvaging its ring, and removing those that are abandoned.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::home::Directions;
use super::region::{Backing, LABEL_SIZE};
use super::{Layout, MOST_CLIENTS, RingNote, Shape};
use crate::disk::format::{Header, SECTOR};
use crate::error::Context;
use crate::os::files::{self, Readers};
use crate::os::fork::UnsharedFile;
use crate::os::lock::{self, Kind};
use crate::{Error, Result};

const RAM: &str = "/dev/shm";
const PREFIX: &str = "latchwork-";
/// Every process that maps a region in RAM shares a lock on this byte of it. A sweep holds it alone.
const IN_USE: u64 = 0;
/// What a region begins with until it is whole.
pub const UNFINISHED: &[u8; 16] = b"latchwork (new)\0";

/// The first sector of a region. Its version covers the ring's layout and this sector's; the rest
/// of the region has the version in the lock file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Label {
    pub nonce: u64,
    pub size: u64,
    /// The `view_id` under which the lock file's path, which follows this sector, has its meaning.
    pub view: u64,
    pub shape: Shape,
    pub ring: RingNote,
}

impl Header for Label {
    const MAGIC: &'static [u8; 16] = b"latchwork region";
    const VERSION: u32 = 1;
}

impl Label {
    pub fn read(file: &File, path: &Path) -> Result<Self> {
        let mut sector = [0; SECTOR];
        let count = file.read_at(&mut sector, 0).during("read", path)?;
        let label = Self::decode(&sector[..count], path)?;
        let size = file.metadata().during("measure", path)?.len();
        if size < label.size || !(1..=MOST_CLIENTS as u64).contains(&label.shape.max_clients) {
            return Err(Error::damaged(path, size, "the region is shorter than its header says"));
        }
        Ok(label)
    }
}

/// The part of a dead region's log that may not have reached the disk.
pub struct Remains {
    pub epoch: u64,
    pub start: u64,
    pub bytes: Vec<u8>,
}

pub fn in_ram(nonce: u64) -> PathBuf {
    Path::new(RAM).join(format!("{PREFIX}{nonce:016x}"))
}

/// One of two names, so that a new region can be made while the last one is salvaged.
pub fn beside(lock: &Path, nonce: u64) -> PathBuf {
    let mut name = lock.as_os_str().to_owned();
    name.push(format!(".region{}", nonce % 2));
    name.into()
}

/// Sizes a new, empty region, and claims the space that it needs at once.
pub fn format(file: &File, label: &Label, layout: &Layout, lock: &Path) -> io::Result<()> {
    file.write_all_at(UNFINISHED, 0)?;
    file.set_len(label.size)?;
    for range in layout.eager.iter().filter(|range| !range.is_empty()) {
        files::allocate(file, range.start as u64, range.len() as u64)?;
    }
    let lock = lock.as_os_str().as_bytes();
    file.write_all_at(&lock[..lock.len().min(LABEL_SIZE - SECTOR)], SECTOR as u64)?;
    file.write_all_at(&label.encode(), 0)
}

pub fn create(path: &Path, label: &Label, layout: &Layout, lock: &Path) -> io::Result<Backing> {
    let _ = fs::remove_file(path);
    let file = files::create_like(path, files::parent(lock), Readers::WritersOnly)?;
    lock::lock(&file, IN_USE, Kind::Shared)
        .and_then(|()| format(&file, label, layout, lock))
        .inspect_err(|_| drop(fs::remove_file(path)))?;
    Ok(Backing { file, path: Some(path.into()) })
}

fn open_plain(path: &Path, write: bool) -> io::Result<File> {
    // Anyone can plant a link or a pipe in /dev/shm.
    File::options().read(true).write(write).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

/// Opens the region at `path`, which must be the one that `nonce` names.
pub fn open(path: &Path, nonce: u64, write: bool) -> Result<(Backing, Label)> {
    let file = open_plain(path, write).during("open", path)?;
    lock::lock(&file, IN_USE, Kind::Shared).during("lock", path)?;
    // A sweep may have come between the opening and the lock.
    if file.metadata().during("measure", path)?.nlink() == 0 {
        return Err(Error::io(path, "open", io::ErrorKind::NotFound));
    }
    let label = Label::read(&file, path)?;
    if label.nonce != nonce {
        return Err(Error::damaged(path, 0, "it is another region than the lock file names"));
    }
    Ok((Backing { file, path: Some(path.into()) }, label))
}

fn word_at(file: &File, offset: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| u64::from_le_bytes(bytes))
}

/// The positions that a region's ring holds and the disk may not.
fn unsynced(file: &File, ring: &RingNote) -> Option<std::ops::Range<u64>> {
    let range = word_at(file, ring.durable_at)?..word_at(file, ring.reserved_at)?;
    (!range.is_empty() && range.end - range.start <= ring.ring_size).then_some(range)
}

pub fn remains(file: &File, ring: &RingNote) -> Option<Remains> {
    let range = unsynced(file, ring)?;
    let mut bytes = vec![0; (range.end - range.start) as usize];
    let offset = range.start % ring.ring_size;
    let before_wrap = bytes.len().min((ring.ring_size - offset) as usize);
    let (first, second) = bytes.split_at_mut(before_wrap);
    file.read_exact_at(first, ring.ring_at + offset).ok()?;
    file.read_exact_at(second, ring.ring_at).ok()?;
    Some(Remains { epoch: word_at(file, ring.epoch_at)?, start: range.start, bytes })
}

/// Removes this user's regions that nobody maps, and whose ring is durable or whose owner is gone.
pub fn sweep() {
    let regions = fs::read_dir(RAM).into_iter().flatten().flatten();
    for entry in regions.filter(|entry| entry.file_name().as_bytes().starts_with(PREFIX.as_bytes())) {
        let path = entry.path();
        // The lock is kept until the name is gone, so that nobody joins a region that has none.
        if let Some((file, nonce)) = lock_if_unused(&path)
            && is_abandoned(&file, &path, nonce) == Some(true)
        {
            let _ = fs::remove_file(path);
        }
    }
}

/// The region at `path` and its nonce, if it is this user's and nobody maps it.
fn lock_if_unused(path: &Path) -> Option<(UnsharedFile, u64)> {
    let nonce = u64::from_str_radix(path.file_name()?.to_str()?.strip_prefix(PREFIX)?, 16).ok()?;
    let held = UnsharedFile::open(|| open_plain(path, true)).ok()?;
    let file = held.get().ok()?;
    let metadata = file.metadata().ok()?;
    let ours = metadata.is_file() && metadata.uid() == rustix::process::geteuid().as_raw();
    (ours && path == in_ram(nonce) && lock::try_lock(file, IN_USE, Kind::Exclusive).ok()?)
        .then_some((held, nonce))
}

fn is_abandoned(file: &UnsharedFile, path: &Path, nonce: u64) -> Option<bool> {
    let file = file.get().ok()?;
    let metadata = file.metadata().ok()?;
    let label = match Label::read(file, path) {
        Ok(label) => label,
        // Its maker died before labelling it, or is about to lock it.
        Err(Error::Damaged { .. }) => return Some(metadata.modified().ok()?.elapsed().ok()?.as_secs() > 600),
        Err(_) => return None,
    };
    if unsynced(file, &label.ring).is_none() {
        return Some(true);
    }
    let mut name = [0; LABEL_SIZE - SECTOR];
    file.read_exact_at(&mut name, SECTOR as u64).ok()?;
    let lock = Path::new(OsStr::from_bytes(name.split(|&byte| byte == 0).next()?));
    // Under another view of the filesystem, a missing path proves nothing.
    (label.view != 0 && label.view == files::view_id()).then(|| match open_plain(lock, false) {
        Ok(lock_file) => Directions::read(&lock_file, lock).is_ok_and(|named| named.nonce != nonce),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    })
}
