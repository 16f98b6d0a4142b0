//! Finding a region: the ways that there are, and what a lock file says.
//!
//! A lock file's contents name the region. They are never synced, since they mean nothing after a
//! reboot. Only the first opener writes them, while it holds the door alone.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Region;
use super::place::{self, Label};
use super::region::Backing;
use crate::disk::format::{Header, SECTOR};
use crate::error::Context;
use crate::os::{files, kill_point};
use crate::{Error, Result};

/// Raised whenever anything in a region moves or changes its meaning.
const LAYOUT_VERSION: u64 = 1;

/// How a region is found.
#[derive(Clone)]
pub enum Home {
    /// Through a lock file that names it.
    Named {
        lock: PathBuf,
        /// A directory that attached processes lock too, in case the lock file is removed.
        anchor: Option<PathBuf>,
        /// Whether a new region goes beside the lock file rather than in RAM.
        beside: bool,
    },
    /// It is this file, which is its own lock file and outlives its users.
    File(PathBuf),
    /// It is this process's alone. Writers that use `lock`, if there is one, are kept out.
    Private { lock: Option<PathBuf> },
}

impl Home {
    pub fn named(lock: PathBuf, anchor: Option<PathBuf>, beside: bool) -> Self {
        let beside = beside || std::env::var_os("LATCHWORK_REGION").is_some_and(|place| place == "directory");
        Self::Named { lock, anchor, beside }
    }
}

/// The contents of a lock file.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Directions {
    layout_version: u64,
    library_version: [u8; 32],
    /// Zero when there is no region.
    pub nonce: u64,
    is_beside: u64,
    /// A region from before a reboot, or named by a copy of its lock file, is ignored.
    boot: u64,
    lock_id: [u64; 2],
}

impl Header for Directions {
    const MAGIC: &'static [u8; 16] = b"latchwork lock\0\0";
    const VERSION: u32 = 1;
}

impl Directions {
    pub fn read(file: &File, path: &Path) -> Result<Self> {
        let mut sector = [0; SECTOR];
        let count = file.read_at(&mut sector, 0).during("read", path)?;
        Self::decode(&sector[..count], path)
    }

    fn write(file: &File, nonce: u64, is_beside: bool) -> io::Result<()> {
        let mut library_version = [0; 32];
        let version = env!("CARGO_PKG_VERSION").as_bytes();
        library_version[..version.len()].copy_from_slice(version);
        let (boot, lock_id) = (files::boot_id(), files::file_id(&file.metadata()?));
        let directions = Self {
            layout_version: LAYOUT_VERSION,
            library_version,
            nonce,
            is_beside: is_beside.into(),
            boot,
            lock_id,
        };
        file.write_all_at(&directions.encode(), 0)
    }

    fn region(&self, lock: &Path) -> PathBuf {
        if self.is_beside != 0 { place::beside(lock, self.nonce) } else { place::in_ram(self.nonce) }
    }
}

/// The region that others are attached to. Errors name `path`.
pub(super) fn find_live(file: &File, lock: &Path, path: &Path) -> Result<(Backing, Label)> {
    kill_point!("open.joining");
    let directions = Directions::read(file, lock)?;
    if directions.layout_version != LAYOUT_VERSION {
        let theirs = String::from_utf8_lossy(&directions.library_version);
        let reason = format!(
            "is in use by latchwork {} (region layout {}), and this is latchwork {} (layout {LAYOUT_VERSION}); close those processes first, or use one version",
            theirs.trim_end_matches('\0'),
            directions.layout_version,
            env!("CARGO_PKG_VERSION"),
        );
        return Err(Error::refused(path, reason));
    }
    place::open(&directions.region(lock), directions.nonce, true).map_err(|cause| {
        let reason = format!(
            "is in use, but its shared memory is out of reach ({cause}); share /dev/shm with its users, or close them all and set LATCHWORK_REGION=directory for each"
        );
        Error::refused(path, reason)
    })
}

/// The region in a file that is its own lock file; `None` if it has yet to be made.
pub(super) fn find_in_file(path: &Path) -> Result<Option<(Backing, Label)>> {
    // A second descriptor: a mapping would keep the first one's locks alive in a forked child.
    let file = files::read_write().open(path).during("open", path)?;
    let mut start = [0; 16];
    file.read_at(&mut start, 0).during("read", path)?;
    if file.metadata().during("measure", path)?.len() == 0 || &start == place::UNFINISHED {
        return Ok(None);
    }
    if &start != Label::MAGIC {
        return Err(Error::refused(
            path,
            "is not a latchwork region; name a new file, or one that latchwork made",
        ));
    }
    let label = Label::read(&file, path)?;
    Ok(Some((Backing { file, path: Some(path.into()) }, label)))
}

/// What the last users wrote, unless the machine has restarted since or the lock file is a copy.
fn last_directions(file: &File, lock: &Path) -> Option<Directions> {
    let directions = Directions::read(file, lock).ok().filter(|directions| directions.nonce != 0)?;
    let same_life =
        directions.boot == files::boot_id() && directions.lock_id == files::file_id(&file.metadata().ok()?);
    same_life.then_some(directions)
}

/// The region that the last users left behind. One of another version is refused, since its ring
/// may hold commits that only that version can salvage.
pub(super) fn find_abandoned(file: &File, lock: &Path) -> Result<Option<(Backing, Label)>> {
    let Some(directions) = last_directions(file, lock) else { return Ok(None) };
    match place::open(&directions.region(lock), directions.nonce, false) {
        Err(error @ Error::Refused { .. }) => Err(error),
        other => Ok(other.ok()),
    }
}

impl Region {
    /// Names this new region in the lock file, and removes what the last users left.
    pub(super) fn announce(&self) -> Result<()> {
        let Some((file, lock)) = self.locks.naming() else { return Ok(()) };
        kill_point!("open.recovered");
        let abandoned = last_directions(file, lock).map(|directions| directions.region(lock));
        let nonce = self.nonce();
        Directions::write(file, nonce, self.location() != Some(&place::in_ram(nonce)))
            .during("write", lock)?;
        let stale = [0, 1].map(|parity| place::beside(lock, parity)).into_iter();
        for path in stale.chain(abandoned) {
            if self.location() != Some(&path) {
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }

    pub(super) fn remove_file(&self) {
        if let (Home::Named { .. }, Some(path)) = (&self.locks.home, self.location()) {
            let _ = fs::remove_file(path);
        }
    }

    /// Fails if the lock file's path no longer leads to the file that we hold.
    pub fn check_home(&self) -> Result<()> {
        let Some((file, lock)) = self.locks.naming() else { return Ok(()) };
        let held = files::file_id(&file.metadata().during("measure", lock)?);
        let gone = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
        };
        // Any other error, such as a parent closed to us since, proves nothing.
        if fs::metadata(lock).map_or_else(|error| gone(&error), |found| files::file_id(&found) != held) {
            return Err(Error::refused(
                self.path(),
                "was removed or replaced while open; close it and open it again",
            ));
        }
        Ok(())
    }
}
