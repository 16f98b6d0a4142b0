//! A directory that is held open, so that its files are reached through it and not by their paths.
//!
//! That keeps working after `chroot`, or under a parent that is closed to a process which has
//! dropped its privileges. And it never leads into another directory that has taken the name.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, Dir, Gid, Mode, OFlags, StatxFlags, Uid};
use rustix::io::Errno;

use super::acl::Acl;
use super::descriptor::{Descriptor, open_briefly};
use super::files::parent;

/// The default holds no directory, and reaches every file by its path.
#[derive(Default)]
pub struct OpenDirectory {
    path: PathBuf,
    descriptor: Option<Descriptor>,
}

/// Who may read a new file.
#[derive(Clone, Copy, PartialEq)]
pub enum Readers {
    /// Whoever may read the directory.
    OfDirectory,
    /// Only those who may write it.
    WritersOnly,
}

impl OpenDirectory {
    pub fn open(path: &Path) -> io::Result<Self> {
        let descriptor = Descriptor::open(CWD, path, OFlags::RDONLY | OFlags::DIRECTORY, Mode::empty())?;
        Ok(Self { path: path.into(), descriptor: Some(descriptor) })
    }

    /// The directory itself, if there is one.
    pub fn file(&self) -> io::Result<Option<&File>> {
        self.descriptor.as_ref().map(Descriptor::get).transpose()
    }

    /// The directory and the name that a system call needs to reach `path`.
    pub fn resolve<'p>(&self, path: &'p Path) -> io::Result<(BorrowedFd<'_>, &'p Path)> {
        Ok(match (&self.descriptor, path.strip_prefix(&self.path)) {
            (Some(descriptor), Ok(name)) => {
                (descriptor.get()?.as_fd(), if name == Path::new("") { Path::new(".") } else { name })
            }
            _ => (CWD, path),
        })
    }

    pub fn open_file(&self, path: &Path, flags: OFlags) -> io::Result<Descriptor> {
        /// The kernel breaks a lease after 45 s, unless it is told otherwise.
        const LONGEST_LEASE: Duration = Duration::from_secs(60);
        let ((directory, name), began) = (self.resolve(path)?, Instant::now());
        loop {
            match Descriptor::open(directory, name, flags, Mode::empty()) {
                // Under `O_NONBLOCK`: a file server holds a lease, and has now been asked to give it up.
                Err(error)
                    if error.kind() == io::ErrorKind::WouldBlock && began.elapsed() < LONGEST_LEASE =>
                {
                    std::thread::sleep(Duration::from_millis(10));
                }
                opened => return opened.and_then(|file| refresh_size(file.get()?).map(|()| file)),
            }
        }
    }

    /// Makes a new file with the owner and the permissions of its directory, so that one user's
    /// visit, root's above all, does not lock the others out.
    pub fn create_file(&self, path: &Path, readers: Readers) -> io::Result<Descriptor> {
        let like = match self.file()? {
            Some(directory) if parent(path) == self.path => Acl::of_file(directory)?,
            _ => Acl::of_path(parent(path))?,
        };
        let (directory, name) = self.resolve(path)?;
        let mode = Mode::from(if readers == Readers::WritersOnly { 0o600 } else { 0o666 });
        let file = Descriptor::open(directory, name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, mode)?;
        like.pass_on_to(file.get()?, readers == Readers::WritersOnly)
            .inspect_err(|_| drop(self.remove_file(path)))?;
        Ok(file)
    }

    pub fn remove_file(&self, path: &Path) -> io::Result<()> {
        let (directory, name) = self.resolve(path)?;
        Ok(rustix::fs::unlinkat(directory, name, AtFlags::empty())?)
    }

    /// The names in the directory at `path`.
    pub fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let (directory, name) = self.resolve(path)?;
        let mut names = Vec::new();
        for entry in Dir::new(open_briefly(directory, name, OFlags::RDONLY | OFlags::DIRECTORY)?)? {
            names.push(OsStr::from_bytes(entry?.file_name().to_bytes()).to_owned());
        }
        names.retain(|name| name != "." && name != "..");
        Ok(names)
    }

    /// Makes the names in the directory at `path` durable.
    pub fn sync(&self, path: &Path) -> io::Result<()> {
        match self.file()? {
            Some(directory) if path == self.path => directory.sync_all(),
            _ => open_briefly(CWD, path, OFlags::RDONLY | OFlags::DIRECTORY)?.sync_all(),
        }
    }

    /// Changes the owner of the directory or a file in it. A link is not followed.
    pub fn give_away(&self, path: &Path, uid: u32, gid: u32) -> io::Result<()> {
        let (directory, name) = self.resolve(path)?;
        let found = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        // A file with a second name may be anyone's, linked here in order to be given away.
        if (found.st_uid, found.st_gid) == (uid, gid) || path != self.path && found.st_nlink > 1 {
            return Ok(());
        }
        let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
        Ok(rustix::fs::chownat(directory, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

/// A shared folder caches a file's size for a while, and reads stop there, though the other side may
/// have grown the file since.
fn refresh_size(file: &File) -> io::Result<()> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
    match rustix::fs::statx(file, "", flags, StatxFlags::SIZE) {
        Ok(_) | Err(Errno::NOSYS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
