//! Byte locks that belong to an open file description.
//!
//! Unlike classic record locks, these survive the closing of other descriptors of the same file,
//! and exclude each other within one process. See fcntl(2).

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

#[derive(Clone, Copy)]
pub enum Kind {
    Shared = libc::F_RDLCK as isize,
    Exclusive = libc::F_WRLCK as isize,
    Unlocked = libc::F_UNLCK as isize,
}

/// Locks one byte. False if another description's lock is in the way.
pub fn try_lock(file: &File, byte: u64, kind: Kind) -> io::Result<bool> {
    match call(file, libc::F_OFD_SETLK, byte..byte + 1, kind) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
        other => other.map(|_| true),
    }
}

/// Locks one byte, however long that takes.
pub fn lock(file: &File, byte: u64, kind: Kind) -> io::Result<()> {
    call(file, libc::F_OFD_SETLKW, byte..byte + 1, kind).map(drop)
}

pub fn unlock(file: &File, byte: u64) -> io::Result<()> {
    call(file, libc::F_OFD_SETLK, byte..byte + 1, Kind::Unlocked).map(drop)
}

/// Whether another description holds a lock on any of `bytes` that keeps out one of this `kind`.
pub fn is_locked(file: &File, bytes: Range<u64>, kind: Kind) -> io::Result<bool> {
    Ok(call(file, libc::F_OFD_GETLK, bytes, kind)?.l_type != Kind::Unlocked as libc::c_short)
}

fn call(file: &File, command: i32, bytes: Range<u64>, kind: Kind) -> io::Result<libc::flock> {
    if command == libc::F_OFD_SETLKW {
        super::blocking::announce()
    } else {
        super::blocking::announce_brief()
    }
    loop {
        // SAFETY: `flock` is plain integers, for which zero is valid.
        let mut request: libc::flock = unsafe { std::mem::zeroed() };
        request.l_type = kind as _;
        request.l_whence = libc::SEEK_SET as _;
        request.l_start = bytes.start as _;
        request.l_len = (bytes.end - bytes.start) as _;
        // SAFETY: the descriptor is open, and these commands take a pointer to one `flock`.
        if unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut request) } == 0 {
            return Ok(request);
        }
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::EINTR) => {}
            // Our arguments are valid, so it is the command that the kernel does not know.
            Some(libc::EINVAL | libc::ENOSYS | libc::EOPNOTSUPP) => return Err(unsupported()),
            _ => return Err(error),
        }
    }
}

pub fn unsupported() -> io::Error {
    io::Error::new(
        io::ErrorKind::Unsupported,
        "this kernel or filesystem has no open file description locks (F_OFD_SETLK), as under gVisor; use a Linux kernel and a local filesystem",
    )
}
