//! Fork: a generation that tells a child from its parent, and descriptors that a child never keeps.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::Result;

// Relaxed: it changes only in a new child, which has one thread.
static GENERATION: AtomicU64 = AtomicU64::new(0);
static UNSHARED: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static FORKING: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { RefCell::new(None) };
}

/// Names this process among its forked ancestors and descendants.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Generation(u64);

impl Generation {
    #[inline]
    pub fn current() -> Self {
        Self(GENERATION.load(Relaxed))
    }

    /// Whether what was made in this generation belongs to an ancestor.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self != Self::current()
    }
}

fn unshared() -> MutexGuard<'static, Vec<RawFd>> {
    UNSHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Installs the fork hooks. Call it before making anything that a child must not use.
pub fn watch() {
    // Not a `Once`: a child forked in the middle of one would wait on it for ever. Two threads may
    // both install the hooks, which bear running twice.
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn before() {
        let _ = FORKING.try_with(|held| {
            held.borrow_mut().get_or_insert_with(unshared);
        });
    }
    extern "C" fn in_parent() {
        let _ = FORKING.try_with(|held| held.take());
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        if let Ok(Some(mut descriptors)) = FORKING.try_with(|held| held.take()) {
            for descriptor in descriptors.drain(..) {
                // SAFETY: its `UnsharedFile` is now inherited, so never uses or closes it again.
                unsafe { libc::close(descriptor) };
            }
        }
    }
    // Relaxed: the C library's own lock orders the installation against a fork.
    if !INSTALLED.load(Relaxed) {
        // SAFETY: the hooks are plain functions that live as long as the program.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        INSTALLED.store(true, Relaxed);
    }
}

/// A file that is closed in a forked child, so that its locks end with this process.
pub struct UnsharedFile {
    file: ManuallyDrop<File>,
    generation: Generation,
}

impl UnsharedFile {
    /// Runs `open` while no thread can fork.
    pub fn open(open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        watch();
        let mut descriptors = unshared();
        let file = open()?;
        descriptors.push(file.as_raw_fd());
        Ok(Self { file: ManuallyDrop::new(file), generation: Generation::current() })
    }

    pub fn get(&self) -> io::Result<&File> {
        match self.generation.is_inherited() {
            true => Err(io::Error::from_raw_os_error(libc::EBADF)),
            false => Ok(&self.file),
        }
    }
}

impl Drop for UnsharedFile {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            let mut descriptors = unshared();
            descriptors.retain(|&descriptor| descriptor != self.file.as_raw_fd());
            // SAFETY: dropped once, here, and the fork hook no longer knows the descriptor.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// A value that each forked descendant makes anew on first use. The ancestors' stay, unused.
pub struct PerProcess<T> {
    value: T,
    generation: Generation,
    next: OnceLock<Box<PerProcess<T>>>,
}

impl<T> PerProcess<T> {
    pub fn new(value: T) -> Self {
        watch();
        Self { value, generation: Generation::current(), next: OnceLock::new() }
    }

    /// The value of the process that made this, for what never changes.
    pub fn original(&self) -> &T {
        &self.value
    }

    /// This process's value, if it has made one.
    #[inline(always)]
    pub fn current(&self) -> Option<&T> {
        let mut last = self;
        while last.generation.is_inherited() {
            last = last.next.get()?;
        }
        Some(&last.value)
    }

    /// This process's value, which `remake` builds from an ancestor's if there is none yet.
    #[inline(always)]
    pub fn get(&self, remake: impl FnOnce(&T) -> Result<T>) -> Result<&T> {
        match self.current() {
            Some(value) => Ok(value),
            None => self.descend(remake),
        }
    }

    #[cold]
    #[inline(never)]
    fn descend(&self, remake: impl FnOnce(&T) -> Result<T>) -> Result<&T> {
        let mut last = self;
        while let Some(next) = last.next.get() {
            last = next;
        }
        if !last.generation.is_inherited() {
            return Ok(&last.value);
        }
        // Built outside the cell, so that a fork meanwhile does not leave it locked.
        let fresh = Box::new(Self::new(remake(&last.value)?));
        Ok(&last.next.get_or_init(|| fresh).value)
    }

    /// This process's value, if it has made one.
    pub fn into_current(self) -> Option<T> {
        match self.generation.is_inherited() {
            true => self.next.into_inner()?.into_current(),
            false => Some(self.value),
        }
    }
}

/// Has `hook` run when the process exits normally.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the hook is a plain function that lives as long as the program.
    unsafe { libc::atexit(hook) };
}

/// Runs `spawn` with signals blocked, so that a thread which it starts never takes one that the
/// program expects on its own threads.
pub fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: signal sets are plain integers, and each call gets valid pointers to them.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        spawned
    }
}
