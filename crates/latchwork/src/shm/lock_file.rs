//! The lock file: it orders opening and closing, shows that there are users, and names their region.
//!
//! Rules:
//! 1. Byte 0 is the open lock. The first opener and the last leavers hold it alone, and all others share it.
//! 2. Each attached process shares the byte `ATTACHED`, and a byte of the directory if that is the
//!    database's own. The second is still there if someone removes the lock file.
//! 3. Only the first opener writes the header. It is never synced: it means nothing after a reboot.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rustix::fs::{AtFlags, FileType, OFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::region_file::{self, FIRST_PROCESS, PROCESS_BYTES, RegionFile};
use super::wait_limits::WaitLimits;
use crate::disk::format::Header;
use crate::error::Context;
use crate::os::descriptor::{Descriptor, Retention};
use crate::os::directory::{OpenDirectory, Readers};
use crate::os::files::{self, FileId};
use crate::os::lock::{self, Kind};
use crate::os::machine::{BootId, Filesystem};
use crate::{Error, Result};

const OPEN_LOCK: u64 = 0;
/// Release 0.1.0 gives each process a byte from here on, so either release sees the other's users.
const ATTACHED: u64 = FIRST_PROCESS;
const IN_DIRECTORY: u64 = 0;
const OPENING_OR_CLOSING: &str = "another process to finish opening or closing";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LockFileHeader {
    /// Processes share a region only if theirs are equal.
    pub layout_version: u64,
    pub library_version: [u8; 32],
    /// That of the region.
    pub nonce: u64,
    pub is_beside: u64,
    pub boot: BootId,
    /// Of this file, which tells it from a copy, and of the region.
    pub lock_id: FileId,
    pub region_id: FileId,
}

impl Header for LockFileHeader {
    const MAGIC: &'static [u8; 16] = b"latchwork lock\0\0";
    const VERSION: u32 = 1;
}

pub struct LockFile {
    descriptor: Descriptor,
    retention: Mutex<Option<Retention>>,
    pub directory: Arc<OpenDirectory>,
    pub path: PathBuf,
    pub id: FileId,
    pub is_in_shared_folder: bool,
    pub wait_limits: WaitLimits,
    /// The root directory under which `path` had its meaning.
    root: Option<FileId>,
}

impl LockFile {
    /// Opens the file, making it if it is missing.
    pub fn open(directory: &Arc<OpenDirectory>, path: &Path, wait_limits: &WaitLimits) -> io::Result<Self> {
        let open = || directory.open_file(path, OFlags::RDWR);
        let opened = match open() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                match directory.create_file(path, Readers::OfDirectory) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => open(),
                    created => created,
                }
            }
            opened => opened,
        };
        Self::new(opened?, directory, path, wait_limits)
    }

    /// Opens the file only to look at it. `None` if it is missing.
    pub fn open_to_read(
        directory: &Arc<OpenDirectory>,
        path: &Path,
        wait_limits: &WaitLimits,
    ) -> io::Result<Option<Self>> {
        match directory.open_file(path, OFlags::RDONLY | OFlags::NONBLOCK) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => Self::new(opened?, directory, path, wait_limits).map(Some),
        }
    }

    fn new(
        descriptor: Descriptor,
        directory: &Arc<OpenDirectory>,
        path: &Path,
        wait_limits: &WaitLimits,
    ) -> io::Result<Self> {
        let file = descriptor.get()?;
        Ok(Self {
            id: files::file_id(&file.metadata()?),
            is_in_shared_folder: Filesystem::of_file(file)? == Filesystem::SharedFolder,
            descriptor,
            retention: Mutex::default(),
            directory: Arc::clone(directory),
            path: path.into(),
            wait_limits: wait_limits.clone(),
            root: root_id(),
        })
    }

    /// Refuses a file that holds something else and may be somebody's. In a directory of our own, only
    /// one with a name elsewhere may be.
    pub fn expect_ours(&self, owns_directory: bool) -> Result<()> {
        let (directory, name) = self.directory.resolve(&self.path).during("measure", &self.path)?;
        let entry =
            rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).during("measure", &self.path)?;
        if owns_directory && FileType::from_raw_mode(entry.st_mode).is_file() && entry.st_nlink == 1 {
            return Ok(());
        }
        let mut start = [0; LockFileHeader::MAGIC.len()];
        self.call("read", |file| files::read_at(file, &mut start, 0, 1))?;
        if start == [0; _] || start == *LockFileHeader::MAGIC {
            return Ok(());
        }
        Err(Error::refused(&self.path, "is not latchwork's lock file, which needs this name; move it away"))
    }

    /// Calls `call` on the file, and names `action` if that fails.
    pub fn call<T>(&self, action: &'static str, call: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        self.descriptor.get().and_then(call).during(action, &self.path)
    }

    /// Waits for the open lock: shared if `others_are_there` says so both before and under it, or else alone. Returns
    /// whether it is shared. A timeout names `owner`.
    ///
    /// It polls, since the kernel would let those who share the lock keep out for good one who no longer needs it alone.
    pub fn take_open_lock(&self, owner: &Path, others_are_there: impl Fn() -> Result<bool>) -> Result<bool> {
        let mut is_shared = false;
        self.wait_limits.poll(owner, OPENING_OR_CLOSING, || {
            is_shared = others_are_there()?;
            if !is_shared {
                return self.try_open_lock(Kind::Exclusive);
            }
            if !self.try_open_lock(Kind::Shared)? {
                return Ok(false);
            }
            Ok(others_are_there()? || self.release_open_lock().map(|()| false)?)
        })?;
        Ok(is_shared)
    }

    fn try_open_lock(&self, kind: Kind) -> Result<bool> {
        self.call("lock", |file| lock::try_lock(file, OPEN_LOCK, kind))
    }

    pub fn release_open_lock(&self) -> Result<()> {
        self.call("unlock", |file| lock::unlock(file, OPEN_LOCK))
    }

    /// Waits, taking no lock, until no process is the first to open or is closing.
    pub fn wait_out_open_lock(&self, owner: &Path) -> Result<()> {
        let is_held = |file: &File| lock::is_locked(file, OPEN_LOCK..OPEN_LOCK + 1, Kind::Shared);
        self.wait_limits.poll(owner, OPENING_OR_CLOSING, || Ok(!self.call("lock", is_held)?))
    }

    pub fn has_other_users(&self) -> Result<bool> {
        self.call("lock", |file| lock::is_locked(file, PROCESS_BYTES, Kind::Exclusive))
    }

    /// Shows that this process is attached, until `hide_user`. The open lock is held.
    pub fn show_user(&self, owns_directory: bool) -> Result<()> {
        let retention = self.descriptor.retain_locks().during("map", &self.path)?;
        *self.retention.lock().unwrap_or_else(PoisonError::into_inner) = Some(retention);
        self.call("lock", |file| lock::lock(file, ATTACHED, Kind::Shared))?;
        if owns_directory && let Ok(Some(directory)) = self.directory.file() {
            // The lock file is enough unless someone removes it.
            false_if_unsupported(lock::try_lock(directory, IN_DIRECTORY, Kind::Shared))
                .during("lock", &self.path)?;
        }
        Ok(())
    }

    /// Ends all this process's locks, the open lock last. A call fails only if the program has closed
    /// the descriptor, and its locks then end with the retention.
    pub fn hide_user(&self) {
        if let Ok(Some(directory)) = self.directory.file() {
            let _ = lock::unlock(directory, IN_DIRECTORY);
        }
        let _ = self.call("unlock", |file| lock::unlock(file, ATTACHED));
        let _ = self.release_open_lock();
        self.retention.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// The header at `offset`. `None` if there is none: with no users, the file may hold anything.
    pub fn read<H: Header>(&self, offset: u64) -> Result<Option<H>> {
        if self.is_in_shared_folder {
            // This side's cache would hide what the other has written.
            self.call("read", files::forget_cached)?;
        }
        match H::read_at(self.descriptor.get().during("read", &self.path)?, offset, &self.path) {
            Err(Error::Damaged { .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    pub fn write(&self, header: &impl Header, offset: u64) -> Result<()> {
        self.call("write", |file| {
            files::write_at(file, &header.encode(), offset)?;
            // This side's cache would keep it from the other.
            if self.is_in_shared_folder { file.sync_data() } else { Ok(()) }
        })
    }

    pub fn header(&self) -> Result<Option<LockFileHeader>> {
        self.read(0)
    }

    pub fn region_path(&self, header: &LockFileHeader) -> PathBuf {
        match header.is_beside {
            0 => region_file::path_in_ram(header.nonce),
            _ => region_file::path_beside(&self.path, header.nonce),
        }
    }

    pub fn name_region(&self, region: &RegionFile, layout_version: u64) -> Result<()> {
        let (mut library_version, version) = ([0; 32], env!("CARGO_PKG_VERSION").as_bytes());
        library_version[..version.len()].copy_from_slice(version);
        let nonce = region.header.nonce;
        let header = LockFileHeader {
            layout_version,
            library_version,
            nonce,
            is_beside: (region.path != Some(region_file::path_in_ram(nonce))).into(),
            boot: BootId::current().during("read the boot id", &self.path)?,
            lock_id: self.id,
            region_id: region.id,
        };
        self.write(&header, 0)
    }

    /// Whether its path still leads to this file.
    pub fn is_in_place(&self) -> Result<bool> {
        use std::os::unix::fs::MetadataExt;
        let is_elsewhere = match self.path.metadata() {
            Ok(found) if files::file_id(&found) == self.id => return Ok(true),
            Ok(_) => true,
            Err(error) => matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
        };
        if is_elsewhere && root_id() == self.root {
            return Ok(false);
        }
        // After `chroot`, or under a parent that is closed to us now, the path tells nothing.
        self.call("measure", |file| Ok(file.metadata()?.nlink() > 0))
    }
}

/// Fails if `directory` has users, though its lock file at `lock` shows none.
pub fn expect_no_users_of(directory: &OpenDirectory, lock: &Path) -> Result<()> {
    // A process that has just died drops its locks one after the other.
    const DYING: Duration = Duration::from_secs(2);
    let Some(directory) = directory.file().during("lock", lock)? else { return Ok(()) };
    let is_locked = || lock::is_locked(directory, IN_DIRECTORY..IN_DIRECTORY + 1, Kind::Exclusive);
    match WaitLimits::within(DYING)
        .poll(lock, "", || Ok(!false_if_unsupported(is_locked()).during("lock", lock)?))
    {
        Err(Error::Timeout { .. }) => {
            let reason = "was removed or replaced while in use; close every process that has the directory open, then open it again";
            Err(Error::refused(lock, reason))
        }
        other => other,
    }
}

/// Some filesystems lock no directory, for anyone.
fn false_if_unsupported(answer: io::Result<bool>) -> io::Result<bool> {
    answer.or_else(|error| if error.kind() == ErrorKind::Unsupported { Ok(false) } else { Err(error) })
}

fn root_id() -> Option<FileId> {
    Path::new("/").metadata().ok().map(|root| files::file_id(&root))
}
