//! Leaving a region: who is last out.
//!
//! Rules:
//! 1. A leaver says that it is leaving, and then looks for a live process that has not. If it finds one, it is not
//!    the last, and leaves beside any number of others. It shares the open lock until it has gone. If that
//!    process then dies, fails to finish opening, or gives its own wait up, nobody is last, and the next to open recovers.
//! 2. Any other leaver holds the open lock alone, so those have gone, and it can tell whether it is the last.
//! 3. The last holds it until the files are in order and the region is gone.

use super::lock_file::LockFile;
use super::open::Contents;
use super::region::Region;
use super::{abandoned, lease, region_file};
use crate::error::Context;
use crate::os::kill_point;
use crate::{Error, Result};

/// Leaves `region`. If nobody else is attached, `finish` puts the files in order first, and the region
/// is removed. If that fails, the region stays for the next opener to salvage.
pub fn leave<C: Contents>(region: &Region, finish: impl FnOnce() -> Result<()>) -> Result<()> {
    if !region.is_attached() {
        return Ok(());
    }
    let result = match &region.lock {
        Some(lock) => finish_if_last(region, lock, finish),
        None => finish().map(|()| Left::InOrder),
    };
    region.reaper().leave_place();
    region.lock.as_deref().inspect(|lock| lock.hide_user());
    if let Ok(Left::RegionBehind) = result {
        // The files may only have been renamed, so what is worth saving stays for their next opener. A
        // name beside the lock file may be another's by now.
        let _ = abandoned::sweep_one(&region_file::path_in_ram(region.nonce()), C::WORTH_SAVING);
    }
    result.map(drop)
}

enum Left {
    InOrder,
    /// The files have gone, or the region is another user's, which we may not remove.
    RegionBehind,
}

fn finish_if_last(region: &Region, lock: &LockFile, finish: impl FnOnce() -> Result<()>) -> Result<Left> {
    if lock.take_open_lock(region.path(), || Ok(region.reaper().announce_leaving()))? {
        kill_point!("close.leaving");
        return Ok(Left::InOrder);
    }
    if lock.has_other_users()? || region.file.has_other_processes().during("lock", region.path())? {
        return Ok(Left::InOrder);
    }
    match region.expect_files_in_place() {
        Ok(()) => {}
        // Whatever has taken their place must not be finished.
        Err(Error::Refused { .. }) => return Ok(Left::RegionBehind),
        Err(error) => return Err(error),
    }
    region.reaper().reap_all();
    // If we died with the log marked closed, this byte could outlast the open lock by a moment, and the
    // next opener would join us rather than recover.
    region.processes.own().inspect(|own| region.file.release_process(own.0));
    kill_point!("close.last");
    finish()?;
    kill_point!("close.finished");
    let left = if remove_region(region) { Left::InOrder } else { Left::RegionBehind };
    lease::clear(lock).map(|()| left)
}

/// False if it stays.
pub(super) fn remove_region(region: &Region) -> bool {
    let named = region.lock.as_ref().zip(region.location());
    named.is_none_or(|(lock, path)| lock.directory.remove_file(path).is_ok())
}
