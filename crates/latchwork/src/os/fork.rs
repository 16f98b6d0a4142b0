//! Fork: a generation that tells a child from its parent, and values that a child makes anew.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::Result;

// Relaxed: it changes only in a new child, which has one thread.
static GENERATION: AtomicU64 = AtomicU64::new(0);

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

/// Has forks change the generation. Call it before making anything that a child must not use.
pub fn watch() {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
    }
    install_once(&IS_INSTALLED, None, None, Some(in_child));
}

type Hook = Option<unsafe extern "C" fn()>;

/// Installs fork hooks unless `is_installed`. They must bear running twice, since two threads may
/// both install them. A `Once` would not do: a child forked in the middle of one waits for ever.
pub(super) fn install_once(is_installed: &AtomicBool, before: Hook, in_parent: Hook, in_child: Hook) {
    // Relaxed: the C library's own lock orders the installation against a fork.
    if !is_installed.load(Relaxed) {
        // SAFETY: the hooks are plain functions that live as long as the program.
        let result = unsafe { libc::pthread_atfork(before, in_parent, in_child) };
        // Its one error is a lack of memory, which ends a Rust program anywhere else too.
        assert_eq!(result, 0, "no memory for the fork hooks");
        is_installed.store(true, Relaxed);
    }
}

/// A value that each forked descendant makes anew on first use. The ancestors' stay, unused.
pub struct PerProcess<T> {
    value: T,
    generation: Generation,
    next: OnceLock<Box<PerProcess<T>>>,
}

/// A static of which each process has its own.
#[cfg(feature = "async")]
pub struct ProcessLocal<T>(OnceLock<PerProcess<T>>);

#[cfg(feature = "async")]
impl<T> ProcessLocal<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn get_or_make(&self, make: impl Fn() -> T) -> &T {
        self.0.get_or_init(|| PerProcess::new(make())).get(|_| Ok(make())).expect("making it cannot fail")
    }

    pub fn get(&self) -> Option<&T> {
        self.0.get()?.current()
    }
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
