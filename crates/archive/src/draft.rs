//! A database that is being built beside its destination, and gets that name only when it is whole.
//!
//! Rules:
//! 1. Nothing is ever replaced but an empty directory.
//! 2. The draft's name is fixed, and its builder holds a lock on it. So the next try removes what a killed one left.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use latchwork::Options;
use latchwork::replication::Replica;

use crate::blob::Parts;
use crate::chain::Cursor;
use crate::object::Head;
use crate::replica::Memo;
use crate::store::Store;
use crate::{Error, Result, names};

/// Nobody reads a draft, so its commits may be larger than a replica's. Each then finds more of its keys on each page.
const BATCH_SIZE: usize = 96 << 20;

pub struct Draft {
    destination: PathBuf,
    path: PathBuf,
    lock: File,
    is_published: bool,
}

/// Whether a database could be put at `path`.
pub fn is_vacant(path: &Path) -> bool {
    match path.symlink_metadata() {
        Ok(found) => found.is_dir() && path.read_dir().is_ok_and(|mut entries| entries.next().is_none()),
        Err(_) => true,
    }
}

fn occupied(path: &Path) -> Error {
    Error::Refused(format!(
        "{}: already exists, and a database is never overwritten; name a new directory",
        path.display()
    ))
}

impl Draft {
    pub fn begin(destination: &Path) -> Result<Self> {
        let destination =
            std::path::absolute(destination).map_err(|error| Error::io(destination, "use it", error))?;
        let (Some(parent), Some(name), true) =
            (destination.parent(), destination.file_name(), is_vacant(&destination))
        else {
            return Err(occupied(&destination));
        };
        let path = parent.join(format!("{}.latchwork-partial", name.display()));
        let failed = |error| Error::io(&path, "make the directory", error);
        let lock = fs::create_dir_all(&path).and_then(|()| File::open(&path)).map_err(failed)?;
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        // Its last holder may have renamed it since we opened it.
        let is_in_place = || lock.metadata().map(identity).ok() == path.symlink_metadata().map(identity).ok();
        match lock.try_lock() {
            Ok(()) if is_in_place() => {}
            Err(TryLockError::Error(error)) => return Err(failed(error)),
            _ => {
                return Err(Error::Refused(format!(
                    "{}: another process is building it; name another directory",
                    destination.display()
                )));
            }
        }
        let is_mount = destination
            .metadata()
            .is_ok_and(|found| lock.metadata().is_ok_and(|ours| ours.dev() != found.dev()));
        let draft = Self { destination, path, lock, is_published: false };
        match is_mount {
            true => Err(Error::Refused(format!(
                "{}: is a mount point; name a directory inside it",
                draft.destination.display()
            ))),
            false => Ok(draft),
        }
    }

    /// Begins it from `base`, in place of whatever it held. The first commit reads that.
    pub fn create(&self, store: &Store, base: &Head, options: &Options) -> Result<Replica> {
        // First, so that the data is never more readable than the directory that it replaces.
        if let Ok(empty) = self.destination.metadata() {
            self.lock
                .set_permissions(empty.permissions())
                .map_err(|error| Error::io(&self.path, "set its mode", error))?;
        }
        let emptied = self
            .path
            .read_dir()
            .and_then(|mut entries| entries.try_for_each(|entry| fs::remove_file(entry?.path())));
        emptied.map_err(|error| Error::io(&self.path, "empty the directory", error))?;
        let (mut parts, mut memo) = (Parts::of(store, names::BASE_PARTS, *base)?, Memo::new(store.url()));
        let more = Box::new(move |out: &mut _| parts.more(out));
        let mut replica =
            Replica::create(&self.path, options.clone(), more, memo.at(&Cursor::at_base(base)))?;
        replica.batch_size = BATCH_SIZE;
        Ok(replica)
    }

    pub fn publish(mut self, replica: Replica) -> Result<()> {
        replica.close()?;
        // A directory can only take the place of an empty one.
        fs::rename(&self.path, &self.destination).map_err(|error| match error.kind() {
            ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists | ErrorKind::NotADirectory => {
                occupied(&self.destination)
            }
            _ => Error::io(&self.destination, "rename a directory to it", error),
        })?;
        self.is_published = true;
        let parent = self.path.parent().expect("it was made from its parent");
        File::open(parent)
            .and_then(|parent| parent.sync_all())
            .map_err(|error| Error::io(parent, "sync", error))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_published {
            // If it stays, the next try removes it.
            let _ = fs::remove_dir_all(&self.path);
        }
        let _ = self.lock.unlock();
    }
}
