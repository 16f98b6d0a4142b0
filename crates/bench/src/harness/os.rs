//! The system calls that the harness needs: a clock, futexes, shared mappings and signals.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use rustix::thread::futex;

/// Nanoseconds on a clock that all processes share.
#[inline]
pub fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Sleeps until `word`, which only grows, is at least `value`.
pub fn wait_until(word: &AtomicU32, value: u32) {
    loop {
        // Pairs with the store in `raise`.
        let seen = word.load(Ordering::Acquire);
        if seen >= value {
            return;
        }
        // However the wait ends, the word is looked at again.
        _ = futex::wait(word, futex::Flags::empty(), seen, None);
    }
}

/// Raises `word` to `value` and wakes all who wait on it.
pub fn raise(word: &AtomicU32, value: u32) {
    // Pairs with the load in `wait_until`.
    word.fetch_max(value, Ordering::Release);
    _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// Zeroed memory that forked children share.
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping only hands out a raw pointer; its users synchronise their own accesses.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` bytes: of `file`, which must be empty, if unrelated processes need them too.
    pub fn new(len: usize, file: Option<&File>) -> Result<Self> {
        let (flags, descriptor) = match file {
            Some(file) => {
                file.set_len(len as u64)?;
                (libc::MAP_SHARED, file.as_raw_fd())
            }
            None => (libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1),
        };
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, descriptor, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error()).context("cannot map shared memory");
        }
        let start = NonNull::new(start.cast()).context("cannot map shared memory")?;
        Ok(Self { start, len })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and borrows of it have ended.
        unsafe { libc::munmap(self.start().cast(), self.len) };
    }
}

pub const STOP_SIGNALS: [i32; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// The signal that asked us to stop, or 0. It guards no other data.
static CAUGHT: AtomicI32 = AtomicI32::new(0);

/// Runs `work`, during which Ctrl-C makes every wait of the harness fail. Once `work` has cleaned
/// up and returned, the process dies of that signal, as its shell expects.
pub fn interruptibly<T>(work: impl FnOnce() -> T) -> T {
    extern "C" fn note(signal: i32) {
        CAUGHT.store(signal, Ordering::Relaxed);
    }
    for signal in STOP_SIGNALS {
        // SAFETY: the handler only stores to an atomic.
        unsafe {
            // Under `nohup`, a hang-up stays ignored.
            let before = libc::signal(signal, note as *const () as libc::sighandler_t);
            if signal == libc::SIGHUP && before == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
    let result = work();
    let signal = CAUGHT.load(Ordering::Relaxed);
    if signal != 0 {
        // SAFETY: neither call touches memory.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    result
}

pub fn check_interrupt() -> Result<()> {
    ensure!(CAUGHT.load(Ordering::Relaxed) == 0, "interrupted");
    Ok(())
}
