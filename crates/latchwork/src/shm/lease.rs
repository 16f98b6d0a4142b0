//! Keeping apart two views of one directory whose locks do not meet, such as a virtual machine's
//! shared folder and the host's own disk.
//!
//! The first opener writes a lease in the lock file, and the last to close clears it. There are two:
//! one for openers that reach the file directly, and one for those in a shared folder.
//!
//! Rules:
//! 1. An opener writes its own lease, then reads the other kind. So of two that come at once, at
//!    least one sees the other. It goes on only if that lease is clear, or its holder is proved dead.
//! 2. Two shared folders use the same lease, and one that was never cleared may be this side's own,
//!    from before a restart. So unless its holder is proved alive, the lease is taken over.
//! 3. Whoever takes it then waits, for writes that are under way to land. And a process in a shared
//!    folder confirms its lease before it writes and after it syncs, so the loser acknowledges nothing.

use std::path::Path;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::locate;
use super::lock_file::LockFile;
use crate::disk::format::{Header, SECTOR};
use crate::error::Context;
use crate::os::files::FileId;
use crate::os::kill_point;
use crate::os::machine::BootId;
use crate::os::sync::{MILLISECOND, SECOND, nap};
use crate::{Error, Result};

/// The two lie in different pages of any size, since a shared folder's cache may write a whole page back.
const DIRECT_AT: u64 = SECTOR as u64;
const SHARED_FOLDER_AT: u64 = 64 << 10;
/// The length of a lock file that a direct opener need not grow.
pub const LOCK_FILE_SIZE: usize = DIRECT_AT as usize + SECTOR;

/// The waits of rule 3: for another opener that found the lease clear too, and for a holder.
const RACE_GRACE: u64 = 20 * MILLISECOND;
const TAKEOVER_GRACE: u64 = SECOND;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Lease {
    /// That of the holder's region, or zero.
    nonce: u64,
    boot: BootId,
    /// The lock file as the holder sees it.
    lock_id: FileId,
}

impl Header for Lease {
    const MAGIC: &'static [u8; 16] = b"latchwork lease\0";
    const VERSION: u32 = 1;
}

#[derive(PartialEq)]
enum Holder {
    Gone,
    Alive,
    Unknown,
}

impl Lease {
    fn new(lock: &LockFile, nonce: u64) -> Result<Self> {
        let boot = BootId::current().during("read the boot id", &lock.path)?;
        Ok(Self { nonce, boot, lock_id: lock.id })
    }

    fn read(lock: &LockFile, offset: u64) -> Result<Self> {
        Ok(lock.read(offset)?.unwrap_or_else(Self::new_zeroed))
    }

    /// What has become of its holder. No lock of the file shows a user.
    fn holder(&self, lock: &LockFile) -> Result<Holder> {
        if self.nonce == 0 {
            return Ok(Holder::Gone);
        }
        let ours = Self::new(lock, 0)?;
        if self.boot.is_same_as(ours.boot) == Some(true) && self.lock_id == ours.lock_id {
            return Ok(Holder::Gone);
        }
        // A region in RAM is one file under every view, so its locks can be believed.
        let in_ram = lock.header()?.filter(|header| header.nonce == self.nonce && header.is_beside == 0);
        let Some(header) = in_ram else { return Ok(Holder::Unknown) };
        match locate::to_read(lock, &header) {
            Ok(region) if region.has_other_processes().during("lock", &lock.path)? => Ok(Holder::Alive),
            Ok(_) => Ok(Holder::Gone),
            Err(error) if error.is_transient() => Err(error),
            // Even a missing one may have users: its name may have been removed, or be in another `/dev/shm`.
            Err(_) => Ok(Holder::Unknown),
        }
    }
}

/// Where this view's lease lies, and where the other kind's.
fn offsets(lock: &LockFile) -> (u64, u64) {
    if lock.is_in_shared_folder { (SHARED_FOLDER_AT, DIRECT_AT) } else { (DIRECT_AT, SHARED_FOLDER_AT) }
}

/// Takes the lease for the region `nonce`, and returns the one before, for [`restore`]. The open lock
/// is held alone. Errors name `owner`.
pub fn take(lock: &LockFile, nonce: u64, owner: &Path) -> Result<Lease> {
    let (own, other) = offsets(lock);
    expect_gone(lock, other, owner)?;
    let previous = Lease::read(lock, own)?;
    let grace = match lock.is_in_shared_folder.then(|| previous.holder(lock)).transpose()? {
        None => None,
        Some(Holder::Gone) => Some(RACE_GRACE),
        Some(Holder::Unknown) => Some(TAKEOVER_GRACE),
        Some(Holder::Alive) => return Err(open_elsewhere(lock, Holder::Alive, owner)),
    };
    kill_point!("open.taking_lease");
    lock.write(&Lease::new(lock, nonce)?, own)?;
    grace.inspect(|&grace| nap(grace));
    confirm(lock, nonce, owner)?;
    if expect_gone(lock, other, owner).inspect_err(|_| restore(lock, nonce, &previous))?.nonce != 0 {
        // Once the lock file names our region, nothing could prove its holder dead.
        lock.write(&Lease::new_zeroed(), other)?;
    }
    Ok(previous)
}

/// Fails if another view may have the files open. It changes nothing.
pub fn expect_no_other_view(lock: &LockFile, owner: &Path) -> Result<()> {
    expect_gone(lock, SHARED_FOLDER_AT, owner)?;
    if lock.is_in_shared_folder { expect_gone(lock, DIRECT_AT, owner).map(drop) } else { Ok(()) }
}

fn expect_gone(lock: &LockFile, offset: u64, owner: &Path) -> Result<Lease> {
    let lease = Lease::read(lock, offset)?;
    match lease.holder(lock)? {
        Holder::Gone => Ok(lease),
        holder => Err(open_elsewhere(lock, holder, owner)),
    }
}

/// Fails if another view has taken over the lease of the region `nonce`.
pub fn confirm(lock: &LockFile, nonce: u64, owner: &Path) -> Result<()> {
    if !lock.is_in_shared_folder || Lease::read(lock, SHARED_FOLDER_AT)?.nonce == nonce {
        return Ok(());
    }
    let reason = "has been opened through another shared folder or mount, where this side's locks do not reach; use it from one side only, and open it again";
    Err(Error::refused(owner, reason))
}

/// Puts `previous` back in place of the lease of the region `nonce`, after an open that failed.
pub fn restore(lock: &LockFile, nonce: u64, previous: &Lease) {
    // If this fails too, another view is refused until this one has opened and closed.
    let _ = confirm(lock, nonce, &lock.path).and_then(|()| lock.write(previous, offsets(lock).0));
}

/// Whether two lock files hold the same leases.
pub fn are_equal(one: &LockFile, other: &LockFile) -> Result<bool> {
    let nonces = |lock| {
        Ok::<_, Error>([Lease::read(lock, DIRECT_AT)?.nonce, Lease::read(lock, SHARED_FOLDER_AT)?.nonce])
    };
    Ok(nonces(one)? == nonces(other)?)
}

/// Ends the lease of the last process to close.
pub fn clear(lock: &LockFile) -> Result<()> {
    lock.write(&Lease::new_zeroed(), offsets(lock).0)
}

fn open_elsewhere(lock: &LockFile, holder: Holder, owner: &Path) -> Error {
    const WHERE: &str = "on the other side of a shared folder or FUSE mount, where locks do not meet";
    let reason = match holder {
        Holder::Alive => format!("is open {WHERE}; use it from one side at a time"),
        _ => format!(
            "is open, or was not closed, {WHERE}; close it there, or if no process has it open anywhere, remove {}",
            lock.path.display()
        ),
    };
    Error::refused(owner, reason)
}
