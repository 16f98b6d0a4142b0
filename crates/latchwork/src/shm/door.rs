//! The lock file: how processes agree on one region, and who is first in and last out.
//!
//! Byte 0 is the door. A joiner shares it; the first opener and every leaver hold it alone. The
//! bytes from `FIRST_PROCESS` on are one for each attached process. The contents name the region.
//! They are never synced, since they mean nothing after a reboot.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, MemfdFlags};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::place::{self, Label, Remains};
use super::region::{Backing, Basics};
use super::{Layout, MOST_CLIENTS, Patience, Region, RingNote, Settings, Shape};
use crate::disk::format::{Header, SECTOR};
use crate::error::Context;
use crate::os::files::{self, Readers};
use crate::os::fork::UnsharedFile;
use crate::os::lock::{self, Kind};
use crate::os::map::HUGE_PAGE;
use crate::os::{self, kill_point};
use crate::{Error, Result};

const DOOR: u64 = 0;
const FIRST_PROCESS: u64 = 64;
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

/// The locks of one attachment.
pub(super) struct Locks {
    home: Home,
    file: Option<UnsharedFile>,
    anchor: OnceLock<UnsharedFile>,
}

impl Locks {
    /// The lock file, if other processes may share the region.
    fn shared(&self) -> Option<&File> {
        self.file.as_ref().filter(|_| !matches!(self.home, Home::Private { .. }))?.get().ok()
    }

    pub fn try_take(&self, process: usize) -> io::Result<bool> {
        self.shared()
            .map_or(Ok(true), |file| lock::try_lock(file, FIRST_PROCESS + process as u64, Kind::Exclusive))
    }

    pub fn give_back(&self, process: usize) {
        self.shared().inspect(|file| lock::unlock(file, FIRST_PROCESS + process as u64));
    }

    /// Locks the anchor. The first opener makes sure that nobody else has.
    fn drop_anchor(&self, first: bool) -> Result<()> {
        let Home::Named { lock, anchor: Some(anchor), .. } = &self.home else { return Ok(()) };
        let held = UnsharedFile::open(|| File::open(anchor)).during("open", anchor)?;
        let flock = |operation| Ok(rustix::fs::flock(held.get()?, operation)?);
        let is_busy =
            |result: io::Result<()>| result.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        // A process that has just died drops its two locks one after the other, hence the patience.
        let began = Instant::now();
        while first && is_busy(flock(FlockOperation::NonBlockingLockExclusive)) {
            if began.elapsed() > Duration::from_secs(2) {
                let reason = "was removed or replaced while in use; close every process that has the directory open, then open it again";
                return Err(Error::refused(lock, reason));
            }
            os::sync::nap(os::sync::MILLISECOND);
        }
        // Best effort: the lock file alone is enough unless someone removes it.
        let _ = flock(FlockOperation::NonBlockingLockShared);
        let _ = self.anchor.set(held);
        Ok(())
    }
}

fn others_are_attached(file: &File, path: &Path) -> Result<bool> {
    lock::is_locked(file, FIRST_PROCESS..FIRST_PROCESS + MOST_CLIENTS as u64).during("lock", path)
}

/// Whether the others are gone in a moment. A dying process lets go of its files one by one.
fn others_are_dying(file: &File, path: &Path) -> Result<bool> {
    for _ in 0..100 {
        if !others_are_attached(file, path)? {
            return Ok(true);
        }
        os::sync::nap(os::sync::MILLISECOND);
    }
    Ok(false)
}

fn hold_door(file: &File, path: &Path, kind: Kind, patience: &Patience) -> Result<()> {
    if patience.timeout.is_none() && patience.interrupt.is_none() {
        return lock::lock(file, DOOR, kind).during("lock", path);
    }
    let began = Instant::now();
    while !lock::try_lock(file, DOOR, kind).during("lock", path)? {
        let waited = began.elapsed();
        if patience.timeout.is_some_and(|timeout| waited >= timeout) {
            let what = "another process to finish opening or closing";
            return Err(Error::Timeout { path: path.into(), what, waited, holder: None });
        }
        if patience.is_interrupted() {
            return Err(Error::Interrupted);
        }
        std::thread::sleep((waited / 4).clamp(Duration::from_micros(100), Duration::from_millis(20)));
    }
    Ok(())
}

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
        let locks = Locks { home, file: None, anchor: OnceLock::new() };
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
            (_, true) => self.abandoned = find_abandoned(file, lock),
            (Home::Named { .. }, false) => match self.find_live(file, lock) {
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
        self.locks.drop_anchor(self.first)
    }

    fn find_live(&self, file: &File, lock: &Path) -> Result<(Backing, Label)> {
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
            return Err(Error::refused(&self.path, reason));
        }
        place::open(&directions.region(lock), directions.nonce, true).map_err(|cause| {
            let reason = format!(
                "is in use, but its shared memory is out of reach ({cause}); share /dev/shm with its users, or close them all and set LATCHWORK_REGION=directory for each"
            );
            Error::refused(&self.path, reason)
        })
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

/// The region in a file that is its own lock file; `None` if it has yet to be made.
fn find_in_file(path: &Path) -> Result<Option<(Backing, Label)>> {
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

fn find_abandoned(file: &File, lock: &Path) -> Option<(Backing, Label)> {
    let directions = last_directions(file, lock)?;
    place::open(&directions.region(lock), directions.nonce, false).ok()
}

impl Region {
    /// Names this new region in the lock file, and removes what the last users left.
    fn announce(&self) -> Result<()> {
        let (Home::Named { lock, .. }, Some(file)) = (&self.locks.home, self.locks.shared()) else {
            return Ok(());
        };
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

    fn remove_file(&self) {
        if let (Home::Named { .. }, Some(path)) = (&self.locks.home, self.location()) {
            let _ = fs::remove_file(path);
        }
    }

    /// Fails if the lock file's path no longer leads to the file that we hold.
    pub fn check_home(&self) -> Result<()> {
        let (Home::Named { lock, .. }, Some(file)) = (&self.locks.home, self.locks.shared()) else {
            return Ok(());
        };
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
        if let Some(Ok(anchor)) = self.locks.anchor.get().map(UnsharedFile::get) {
            let _ = rustix::fs::flock(anchor, FlockOperation::Unlock);
        }
        lock::unlock(file, DOOR);
        result
    }
}
