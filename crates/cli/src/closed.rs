//! Which of standard input and standard output were closed when the process started.
//!
//! Rust's runtime opens `/dev/null` in their place before `main`. Left at that, `put` would store an
//! empty value, and `dump` would succeed with no dump. So this looks earlier still.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::failure::{Failure, Result};

/// By descriptor. It is written while the process has one thread, so every access is relaxed.
static CLOSED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = look;

extern "C" fn look() {
    for (descriptor, closed) in (0..).zip(&CLOSED) {
        // SAFETY: `F_GETFD` touches no memory, and fails only on a descriptor that is not open.
        closed.store(unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == -1, Relaxed);
    }
}

pub fn check_stdin() -> Result<()> {
    match CLOSED[0].load(Relaxed) {
        true => Err(Failure::new("standard input is closed; redirect it from a file or a pipe")),
        false => Ok(()),
    }
}

pub fn check_stdout() -> Result<()> {
    match CLOSED[1].load(Relaxed) {
        true => Err(Failure::new("standard output is closed; redirect it to a file or a pipe")),
        false => Ok(()),
    }
}
