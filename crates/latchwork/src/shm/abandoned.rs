//! Regions whose processes have all died: finding one to salvage, and sweeping up the rest.
//!
//! Rules:
//! 1. A region is passed over only when it is proved to be missing, unreadable by anyone, or not
//!    ours. An error that proves nothing fails the open, since the region may hold acknowledged work.
//! 2. Nothing proves that a database is gone: it may have been renamed, or moved to another disk. So
//!    a sweep never discards what is worth saving. It cuts the region down to that.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::OFlags;

use super::lock_file::LockFile;
use super::region_file::{self, LOCK_PATH, RegionFile, SalvageNote, by_name};
use super::wait_limits::WaitLimits;
use super::{lease, locate};
use crate::error::Context;
use crate::os::directory::OpenDirectory;
use crate::os::files::parent;
use crate::os::machine::BootId;
use crate::{Error, Result};

/// Whether an abandoned region is as its processes left it.
#[derive(Clone, Copy, PartialEq)]
pub enum Integrity {
    Intact,
    /// It is a file on disk that has been through a reboot or a copy, so its pages are of any age.
    Stale,
    /// It is a file on disk, and the system does not tell whether there has been a reboot.
    Unknown,
}

impl Integrity {
    fn on_disk(is_copy: bool, is_same_boot: Option<bool>) -> Self {
        match is_same_boot {
            Some(true) if !is_copy => Self::Intact,
            None if !is_copy => Self::Unknown,
            _ => Self::Stale,
        }
    }
}

pub struct Abandoned {
    file: RegionFile,
    pub integrity: Integrity,
}

impl Abandoned {
    pub fn path(&self) -> &Path {
        self.file.path.as_deref().unwrap_or(Path::new(""))
    }

    pub fn note(&self) -> SalvageNote {
        self.file.header.salvage_note
    }

    /// Fills `buffer` from `offset`. False if the region ends first.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<bool> {
        if i64::try_from(offset.saturating_add(buffer.len() as u64)).is_err() {
            return Ok(false);
        }
        match self.file.get().and_then(|file| file.read_exact_at(buffer, offset)) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
            other => other.map(|()| true).during("read", self.path()),
        }
    }
}

/// Where the last users of some files may have left their region.
pub struct Search<'a> {
    pub directory: &'a OpenDirectory,
    pub lock_path: &'a Path,
    /// `None` if it is missing, and we may not make it.
    pub lock: Option<&'a LockFile>,
    pub wait_limits: &'a WaitLimits,
    /// What the user opened, for messages.
    pub owner: &'a Path,
}

impl Search<'_> {
    /// What `salvage` makes of the first abandoned region that it knows for its own.
    pub fn find<T>(&self, salvage: impl Fn(&Abandoned) -> Result<Option<T>>) -> Result<Option<T>> {
        let Some((lock, header)) = self.lock.zip(self.lock.map(LockFile::header).transpose()?.flatten())
        else {
            return self.find_unnamed(salvage);
        };
        let is_copy = header.lock_id != lock.id;
        let is_same_boot = header.boot.is_same_as(BootId::current().during("read the boot id", self.owner)?);
        let file = match locate::to_read(lock, &header) {
            Ok(file) => file,
            Err(error) if error.is_transient() => return Err(error),
            Err(error) if error.is_io(ErrorKind::NotFound) || matches!(error, Error::Damaged { .. }) => {
                return Ok(None);
            }
            Err(_) if is_copy || is_same_boot == Some(false) => return Ok(None),
            // It is of another version, which alone can salvage it.
            Err(error @ Error::Refused { .. }) => return Err(error),
            Err(cause) => {
                let reason = format!(
                    "was not closed, and its last commits may be in shared memory that is out of reach ({cause}); open it once as that file's owner or as root, or remove that file to give them up"
                );
                return Err(Error::refused(self.owner, reason));
            }
        };
        let on_disk = Integrity::on_disk(is_copy, is_same_boot);
        // After a reboot, anyone could have made a file of that name in RAM.
        let needs_trust = header.is_beside == 0 && is_same_boot == Some(false);
        self.offer(file, on_disk, needs_trust, is_copy, &salvage)
    }

    /// Looks at every region that could be ours, since someone has removed the lock file.
    fn find_unnamed<T>(&self, salvage: impl Fn(&Abandoned) -> Result<Option<T>>) -> Result<Option<T>> {
        let in_ram = match region_file::all_in_ram() {
            Err(error) if !is_out_of_reach(&error) => {
                return Err(error).during("list", Path::new(region_file::RAM));
            }
            paths => paths.unwrap_or_default().into_iter().map(|path| (path, true)),
        };
        let boot = BootId::current().during("read the boot id", self.owner)?;
        let beside = [0, 1].map(|parity| (region_file::path_beside(self.lock_path, parity), false));
        for (path, needs_trust) in beside.into_iter().chain(in_ram) {
            // A stranger's file is not even locked, since that could wait for ever.
            if needs_trust && !self.trusts_owner_of(&path)? {
                continue;
            }
            let opened = self.directory.open_file(&path, by_name(OFlags::RDONLY)).during("open", &path);
            let salvaged = match opened
                .and_then(|descriptor| RegionFile::share(descriptor, &path, self.wait_limits))
            {
                Ok(file) => {
                    let on_disk =
                        Integrity::on_disk(file.header.id != file.id, file.header.boot.is_same_as(boot));
                    self.offer(file, on_disk, needs_trust, true, &salvage)?
                }
                Err(error) if error.is_io(ErrorKind::NotFound) || matches!(error, Error::Damaged { .. }) => {
                    None
                }
                // Of the many in RAM, nothing says that one which is closed to us, or of another
                // version, is ours.
                Err(error) if needs_trust && !error.is_transient() => None,
                Err(error) => return Err(error),
            };
            if salvaged.is_some() {
                return Ok(salvaged);
            }
        }
        Ok(None)
    }

    /// `may_be_copy` unless our lock file is the very one in which the region was named.
    fn offer<T>(
        &self,
        file: RegionFile,
        on_disk: Integrity,
        needs_trust: bool,
        may_be_copy: bool,
        salvage: &impl Fn(&Abandoned) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let integrity = || -> io::Result<Option<Integrity>> {
            // One that is in use is the original's, and our files are a copy.
            if file.has_other_processes()? || needs_trust && !self.trusts(file.get()?.metadata()?.uid())? {
                return Ok(None);
            }
            Ok(Some(if file.is_in_memory()? { Integrity::Intact } else { on_disk }))
        };
        let integrity = integrity().during("examine its last shared memory", self.owner)?;
        match integrity.map(|integrity| Abandoned { file, integrity }) {
            Some(region) if !(may_be_copy && self.is_copy_of_files_of(&region)?) => salvage(&region),
            _ => Ok(None),
        }
    }

    /// Whether `region` is still named by a lock file other than ours, where it was made. If that has
    /// gone, our files may be the very ones, moved.
    fn is_copy_of_files_of(&self, region: &Abandoned) -> Result<bool> {
        let mut path = [0; LOCK_PATH.end - LOCK_PATH.start];
        region.read_at(&mut path, LOCK_PATH.start as u64)?;
        let path = Path::new(OsStr::from_bytes(path.split(|&byte| byte == 0).next().unwrap_or_default()));
        let original = match LockFile::open_to_read(&Arc::default(), path, self.wait_limits) {
            Ok(Some(original)) => original,
            Err(error) if !is_out_of_reach(&error) => return Err(error).during("open", path),
            // Salvaging for a copy would do less harm than not doing so for the original.
            _ => return Ok(false),
        };
        let is_named = original.header()?.is_some_and(|header| header.nonce == region.file.header.nonce);
        // Two views of one file have two ids. Our lease, which is new, tells such a view from a copy.
        Ok(is_named && !self.lock.map_or(Ok(false), |ours| lease::are_equal(ours, &original))?)
    }

    /// Whether the user `uid` could write our files anyway.
    fn trusts(&self, uid: u32) -> io::Result<bool> {
        Ok([0, rustix::process::geteuid().as_raw()].contains(&uid)
            || parent(self.lock_path).metadata()?.uid() == uid)
    }

    fn trusts_owner_of(&self, path: &Path) -> Result<bool> {
        match path.symlink_metadata() {
            Err(error) if is_out_of_reach(&error) => Ok(false),
            found => found.and_then(|found| self.trusts(found.uid())).during("measure", path),
        }
    }
}

/// Whether `error` says that a path leads nowhere for this process, as opposed to a failure on the way.
fn is_out_of_reach(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied)
}

/// The byte ranges of an abandoned region that hold something worth saving.
pub type WorthSaving = fn(&Abandoned) -> Result<Vec<Range<u64>>>;

/// Gives back the memory of this user's regions in RAM that nobody uses. Without `worth_saving`, one
/// that has a salvage note is left alone. So is any that gives an error: a later sweep tries again.
///
/// Of those that take little memory it looks at only a few, so that opening costs little more beside many databases.
pub fn sweep(worth_saving: Option<WorthSaving>) {
    const LITTLE_BLOCKS: u64 = (1 << 20) / 512;
    const MOST_LITTLE: usize = 8;
    let (mut paths, user) =
        (region_file::all_in_ram().unwrap_or_default(), rustix::process::geteuid().as_raw());
    let first = crate::os::random() as usize % paths.len().max(1);
    paths.rotate_left(first);
    let mut little = 0;
    for path in paths {
        let Some(found) = path.symlink_metadata().ok().filter(|found| found.uid() == user) else { continue };
        little += usize::from(found.blocks() <= LITTLE_BLOCKS);
        if found.blocks() > LITTLE_BLOCKS || little <= MOST_LITTLE {
            let _ = sweep_one(&path, worth_saving);
        }
    }
}

/// [`sweep`] for the region at `path` alone, whoever owns it.
pub fn sweep_one(path: &Path, worth_saving: Option<WorthSaving>) -> Result<()> {
    /// No maker takes this long to write a header.
    const NEVER_FINISHED: Duration = Duration::from_secs(600);
    /// One with more may have lost its sweeper halfway.
    const BLOCKS_WHEN_CUT_DOWN: u64 = 256;
    let found = path.symlink_metadata().during("measure", path)?;
    if !found.is_file() {
        return Ok(());
    }
    let remove = || std::fs::remove_file(path).during("remove", path);
    let descriptor = OpenDirectory::default().open_file(path, by_name(OFlags::RDWR)).during("open", path)?;
    // The lock is kept until the name is gone, so that no joiner takes it for a live region.
    let region = match RegionFile::seize(descriptor, path) {
        Ok(Some(file)) => Abandoned { file, integrity: Integrity::Intact },
        Err(Error::Damaged { .. }) => {
            let age = found.modified().ok().and_then(|modified| modified.elapsed().ok());
            return if age > Some(NEVER_FINISHED) { remove() } else { Ok(()) };
        }
        other => return other.map(drop),
    };
    let kept = match worth_saving {
        _ if region.note() == SalvageNote::default() => Vec::new(),
        Some(worth_saving) => worth_saving(&region)?,
        None => return Ok(()),
    };
    let is_worth_keeping = !kept.is_empty();
    if region.file.header.size != 0 || found.blocks() > BLOCKS_WHEN_CUT_DOWN {
        region.file.cut_down(kept).during("give back space", path)?;
    }
    if is_worth_keeping { Ok(()) } else { remove() }
}
