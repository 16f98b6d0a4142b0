//! Ctrl-C and its kin: note the signal, let the command close the database, then die of it.
//!
//! The handler does not restart system calls, so a blocked read or write notices too. It runs
//! once: a second signal ends the process on the spot, which the database survives.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use crate::failure::{Failure, Kind, Result};

/// The signal that arrived, or 0. It publishes no other data, so every access is relaxed.
static SIGNAL: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: c_int) {
    SIGNAL.store(signal, Relaxed);
}

pub fn install() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: all zeros is a valid `sigaction` with an empty mask, the pointers are to a live
        // local or null, and the handler only stores to an atomic.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            // `nohup` and background jobs ask for a signal to be ignored.
            if action.sa_sigaction != libc::SIG_IGN {
                action.sa_sigaction = note as extern "C" fn(c_int) as usize;
                action.sa_flags = libc::SA_RESETHAND;
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
    }
}

/// Makes a write past `ulimit -f` fail like any other, here and in forked children, instead of killing.
pub fn ignore_file_size_signal() {
    // SAFETY: ignoring a signal installs no handler and touches no memory.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Undoes that, for a child that is about to become another program.
pub fn heed_file_size_signal() {
    // SAFETY: the default action needs no handler, and touches no memory.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_DFL) };
}

pub fn arrived() -> Option<rustix::process::Signal> {
    rustix::process::Signal::from_named_raw(SIGNAL.load(Relaxed))
}

pub fn requested() -> bool {
    SIGNAL.load(Relaxed) != 0
}

pub fn check() -> Result<()> {
    if requested() {
        return Err(Failure::quiet(Kind::Interrupted));
    }
    Ok(())
}

/// Dies of the signal that arrived, if any, so that a shell stops the loop around us as well.
pub fn pass_on() {
    if requested() {
        raise(SIGNAL.load(Relaxed));
    }
}

/// Stops this process until the shell resumes it, as Ctrl-Z does.
pub fn suspend() {
    raise(libc::SIGTSTP);
}

fn raise(signal: c_int) {
    // SAFETY: `raise` has no preconditions.
    unsafe { libc::raise(signal) };
}
