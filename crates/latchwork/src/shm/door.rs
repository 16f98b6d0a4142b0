//! Entering a region and leaving it: who is first in, and who is last out.
//!
//! Rules:
//! 1. The first opener holds the door alone until the files are recovered and its region is named.
//!    If it dies before, the next is first in its turn, and finds what the last users left.
//! 2. A joiner shares the door until it holds its own byte, so no leaver takes itself for the last.
//! 3. The last to leave holds the door alone until the files are in order and the region is gone.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::MemfdFlags;

use super::home::{find_abandoned, find_in_file, find_live};
use super::locks::{DOOR, Locks, hold_door, others_are_attached, others_are_dying};
use super::place::{self, Label, Remains};
use super::region::{Backing, Basics};
use super::{Home, Layout, Region, RingNote, Settings, Shape};
use crate::error::Context;
use crate::os::files::{self, Readers};
use crate::os::fork::UnsharedFile;
use crate::os::lock::{self, Kind};
use crate::os::map::HUGE_PAGE;
use crate::os::{self, kill_point};
use crate::{Error, Result};

/// A process on its way in, holding the door.
pub struct Door {
    path: PathBuf,
    settings: Settings,
    locks: Locks,
    /// The region that others are attached to or, for a file region, that the file holds.
    found: Option<(Backing, Label)>,
    first: bool,
    /// The region that the last users left behind.
    abandoned: Option<(Backing, Label)>,
}

impl Door {
    /// Waits for the door of `home`. Errors name `path`.
    pub fn open(path: &Path, home: Home, settings: Settings) -> Result<Self> {
        let lock_path = match &home {
            Home::Named { lock, .. } | Home::File(lock) => Some(lock.clone()),
            Home::Private { lock } => lock.clone(),
        };
        let locks = Locks::new(home);
        let mut door = Self { path: path.into(), settings, locks, found: None, first: true, abandoned: None };
        if let Some(lock) = lock_path {
            door.knock(&lock)?;
        }
        Ok(door)
    }

    /// Refuses `path` if `directory` is, or would be made, on a network filesystem.
    pub fn check_local(path: &Path, directory: &Path) -> Result<()> {
        let nearest = directory.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
        let Some(name) = files::network_filesystem(nearest) else { return Ok(()) };
        let reason = format!(
            "is on a network filesystem ({name}), where processes cannot share memory; move it to a local disk"
        );
        Err(Error::refused(path, reason))
    }

    fn knock(&mut self, lock: &Path) -> Result<()> {
        Self::check_local(&self.path, files::parent(lock))?;
        let private = matches!(self.locks.home, Home::Private { .. });
        let held = match UnsharedFile::open(|| if private { File::open(lock) } else { open_or_create(lock) })
        {
            Err(error) if private && error.kind() == io::ErrorKind::NotFound => return Ok(()),
            other => other.during("open", lock)?,
        };
        let file = held.get().during("open", lock)?;
        let patience = &self.settings.patience;
        hold_door(file, &self.path, Kind::Shared, patience)?;
        // Those whom we queue behind may attach, and we then join them one at a time.
        if !others_are_attached(file, lock)? && !private {
            lock::unlock(file, DOOR);
            hold_door(file, &self.path, Kind::Exclusive, patience)?;
        }
        self.first = !others_are_attached(file, lock)?;
        if self.first && !private && !lock::try_lock(file, DOOR, Kind::Exclusive).during("lock", lock)? {
            // They all died after we looked, and we only share the door.
            drop(held);
            return self.knock(lock);
        }
        match (&self.locks.home, self.first) {
            (Home::File(_), _) => self.found = find_in_file(lock)?,
            (_, true) => self.abandoned = find_abandoned(file, lock)?,
            (Home::Named { .. }, false) => match find_live(file, lock, &self.path) {
                // They all died after we looked, and their region has been swept away.
                Err(_) if others_are_dying(file, lock)? => {
                    drop(held);
                    return self.knock(lock);
                }
                found => self.found = Some(found?),
            },
            (Home::Private { .. }, false) => {
                let reason = "is in use, and joining its users needs write access to it; open it with that access, or read a backup";
                return Err(Error::refused(&self.path, reason));
            }
        }
        self.locks.file = Some(held);
        self.locks.lock_anchor(self.first)
    }

    /// Whether nobody else is attached, so that the files must be recovered.
    pub fn is_first(&self) -> bool {
        self.first
    }

    /// The shape of the region that exists, if one does.
    pub fn shape(&self) -> Option<Shape> {
        self.found.as_ref().map(|(_, label)| label.shape)
    }

    /// What the last users' ring held beyond its durable mark, if they all died.
    pub fn remains(&self) -> Option<Remains> {
        self.abandoned.as_ref().and_then(|(backing, label)| place::remains(&backing.file, &label.ring))
    }

    /// Joins the region, or makes one of the shape `wanted`. `lay_out` places the caller's parts,
    /// and `attach` reaches them and, in the first opener, recovers the files.
    pub fn enter<P, T>(
        mut self,
        wanted: Shape,
        lay_out: impl FnOnce(&mut Layout, &Shape) -> (P, RingNote),
        attach: impl FnOnce(&Arc<Region>, P) -> Result<T>,
    ) -> Result<T> {
        let shape = self.shape().unwrap_or(wanted);
        let mut layout = Layout::default();
        let basics = Basics::lay_out(&mut layout, &shape);
        let (places, ring) = lay_out(&mut layout, &shape);
        if layout.size > 4 * HUGE_PAGE && !matches!(self.locks.home, Home::File(_)) {
            layout.size = layout.size.next_multiple_of(HUGE_PAGE);
        }
        let (backing, label) = match self.found.take() {
            Some((_, label)) if label.size != layout.size as u64 => {
                return Err(Error::refused(&self.path, "is in use as something else; check the path"));
            }
            Some(found) => found,
            None => {
                // The lowest bit picks the name beside the lock file that is not taken.
                let taken = self.abandoned.as_ref().map_or(1, |(_, label)| label.nonce % 2);
                let nonce = (os::random() | 2) & !1 | (1 - taken);
                let label = Label { nonce, size: layout.size as u64, view: files::view_id(), shape, ring };
                (self.create(&label, &layout)?, label)
            }
        };
        let region = Region::map(
            &self.path,
            (backing, label.nonce),
            (shape, basics, layout),
            self.settings,
            self.locks,
        )?;
        let entered = (|| {
            if self.first {
                region.forget_everyone();
            }
            region.enrol()?;
            kill_point!("open.region_mapped");
            let attached = attach(&region, places)?;
            Ok((self.first.then(|| region.announce()).transpose(), attached))
        })();
        let announced = matches!(entered, Ok((Ok(_), _)));
        if !announced {
            // Before the door opens, so that nobody takes us for a live user.
            region.withdraw();
            if self.first {
                region.remove_file();
            }
        }
        region.locks.shared().inspect(|file| lock::unlock(file, DOOR));
        entered.and_then(|(announced, attached)| announced.map(|_| attached))
    }

    fn create(&self, label: &Label, layout: &Layout) -> Result<Backing> {
        match &self.locks.home {
            Home::Named { lock, beside, .. } => {
                place::sweep();
                let create = |path: PathBuf| {
                    place::create(&path, label, layout, lock).during("make the region", &path)
                };
                let in_ram = (!beside).then(|| create(place::in_ram(label.nonce)).ok()).flatten();
                in_ram.map_or_else(|| create(place::beside(lock, label.nonce)), Ok)
            }
            Home::File(path) => {
                let file = files::read_write().open(path).during("open", path)?;
                place::format(&file, label, layout, Path::new("")).during("make the region", path)?;
                Ok(Backing { file, path: Some(path.clone()) })
            }
            Home::Private { .. } => {
                let file = rustix::fs::memfd_create("latchwork", MemfdFlags::CLOEXEC).map(File::from);
                let file = file.during("make the region", &self.path)?;
                file.set_len(label.size).during("make the region", &self.path)?;
                Ok(Backing { file, path: None })
            }
        }
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    match files::read_write().open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            match files::create_like(path, files::parent(path), Readers::OfDirectory) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => files::read_write().open(path),
                other => other,
            }
        }
        other => other,
    }
}

impl Region {
    /// Leaves the region. If nobody else is attached, `finish` puts the files in order first, and
    /// the region is removed. If that fails, the region stays for the next opener to salvage.
    pub fn leave(&self, finish: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.is_attached() {
            return Ok(());
        }
        let Some(file) = self.locks.shared() else {
            let result = finish();
            self.withdraw();
            return result;
        };
        let result = hold_door(file, self.path(), Kind::Exclusive, &self.settings.patience).and_then(|()| {
            if others_are_attached(file, self.path())? {
                return Ok(());
            }
            // Files that are gone need no finishing, and their replacements must not get any.
            if self.check_home().is_ok() {
                self.reap_all();
                kill_point!("close.last");
                finish()?;
                kill_point!("close.finished");
            }
            self.remove_file();
            Ok(())
        });
        self.withdraw();
        self.locks.unlock_anchor();
        lock::unlock(file, DOOR);
        result
    }
}
