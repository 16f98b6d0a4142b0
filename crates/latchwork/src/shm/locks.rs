//! The locks by which processes know of each other.
//!
//! Byte 0 of the lock file is the door. A joiner shares it; the first opener and every leaver hold
//! it alone. The bytes from `FIRST_PROCESS` on are one for each attached process.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::fs::FlockOperation;

use super::{Home, MOST_CLIENTS, Patience};
use crate::error::Context;
use crate::os::fork::UnsharedFile;
use crate::os::lock::{self, Kind};
use crate::os::sync::{MILLISECOND, nap};
use crate::{Error, Result};

pub const DOOR: u64 = 0;
const FIRST_PROCESS: u64 = 64;

/// The locks of one attachment.
pub struct Locks {
    pub home: Home,
    pub file: Option<UnsharedFile>,
    anchor: OnceLock<UnsharedFile>,
}

impl Locks {
    pub fn new(home: Home) -> Self {
        Self { home, file: None, anchor: OnceLock::new() }
    }

    /// The lock file, if other processes may share the region.
    pub fn shared(&self) -> Option<&File> {
        self.file.as_ref().filter(|_| !matches!(self.home, Home::Private { .. }))?.get().ok()
    }

    /// The lock file and its path, if it is what names the region.
    pub fn naming(&self) -> Option<(&File, &Path)> {
        let Home::Named { lock, .. } = &self.home else { return None };
        Some((self.shared()?, lock))
    }

    pub fn try_take(&self, process: usize) -> io::Result<bool> {
        self.shared()
            .map_or(Ok(true), |file| lock::try_lock(file, FIRST_PROCESS + process as u64, Kind::Exclusive))
    }

    pub fn is_taken(&self, process: usize) -> bool {
        let byte = FIRST_PROCESS + process as u64;
        self.shared().is_some_and(|file| lock::is_locked(file, byte..byte + 1).unwrap_or(true))
    }

    pub fn give_back(&self, process: usize) {
        self.shared().inspect(|file| lock::unlock(file, FIRST_PROCESS + process as u64));
    }

    /// Locks the anchor. The first opener makes sure that nobody else has.
    pub fn lock_anchor(&self, first: bool) -> Result<()> {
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
            nap(MILLISECOND);
        }
        // Best effort: the lock file alone is enough unless someone removes it.
        let _ = flock(FlockOperation::NonBlockingLockShared);
        let _ = self.anchor.set(held);
        Ok(())
    }

    pub fn unlock_anchor(&self) {
        if let Some(Ok(anchor)) = self.anchor.get().map(UnsharedFile::get) {
            let _ = rustix::fs::flock(anchor, FlockOperation::Unlock);
        }
    }
}

pub fn others_are_attached(file: &File, path: &Path) -> Result<bool> {
    lock::is_locked(file, FIRST_PROCESS..FIRST_PROCESS + MOST_CLIENTS as u64).during("lock", path)
}

/// Whether the others are gone in a moment. A dying process lets go of its files one by one.
pub fn others_are_dying(file: &File, path: &Path) -> Result<bool> {
    for _ in 0..100 {
        if !others_are_attached(file, path)? {
            return Ok(true);
        }
        nap(MILLISECOND);
    }
    Ok(false)
}

pub fn hold_door(file: &File, path: &Path, kind: Kind, patience: &Patience) -> Result<()> {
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
