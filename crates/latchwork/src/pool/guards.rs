//! The guards through which the pool on its own lends pages.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::block::{lsn_of, page_in};
use super::frame::{Latched, Reading};
use super::options::{from_stored, to_stored};
use super::{PAGE_SIZE, PageId};
use crate::position::Lsn;

/// Shared access to a page, which stays in the pool until this is dropped.
#[must_use = "the page is released when the guard is dropped"]
pub struct ReadGuard<'a> {
    id: PageId,
    reading: Reading<'a>,
}

impl<'a> ReadGuard<'a> {
    #[inline(always)]
    pub(super) fn new(id: PageId, reading: Reading<'a>) -> Self {
        Self { id, reading }
    }

    /// The page's number.
    pub fn id(&self) -> PageId {
        self.id
    }

    /// The position last given to [`WriteGuard::set_lsn`] for this page.
    pub fn lsn(&self) -> Option<Lsn> {
        from_stored(lsn_of(self.reading.block()))
    }
}

impl Deref for ReadGuard<'_> {
    type Target = [u8; PAGE_SIZE];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        page_in(self.reading.block())
    }
}

/// Exclusive access to a page, which counts as changed.
#[must_use = "the page is released when the guard is dropped"]
pub struct WriteGuard<'a> {
    id: PageId,
    /// `None` only while it is dropped.
    latched: Option<Latched<'a>>,
    /// A guard taken during a panic, in a destructor, is not cut short by that panic.
    was_panicking: bool,
}

impl<'a> WriteGuard<'a> {
    #[inline(always)]
    pub(super) fn new(id: PageId, mut latched: Latched<'a>) -> Self {
        latched.begin_change();
        Self { id, latched: Some(latched), was_panicking: std::thread::panicking() }
    }

    /// The page's number.
    pub fn id(&self) -> PageId {
        self.id
    }

    /// The position last given to [`set_lsn`](Self::set_lsn) for this page.
    pub fn lsn(&self) -> Option<Lsn> {
        from_stored(self.held().lsn())
    }

    /// Records the position of the log record that covers this change.
    /// See [`Options::sync_log_with`](super::Options::sync_log_with).
    pub fn set_lsn(&mut self, position: Lsn) {
        self.latched().set_lsn(to_stored(position));
    }

    #[inline(always)]
    pub(super) fn latched(&mut self) -> &mut Latched<'a> {
        self.latched.as_mut().expect("the guard is alive")
    }

    #[inline]
    fn held(&self) -> &Latched<'a> {
        self.latched.as_ref().expect("the guard is alive")
    }
}

impl Deref for WriteGuard<'_> {
    type Target = [u8; PAGE_SIZE];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        self.held().page()
    }
}

impl DerefMut for WriteGuard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.latched().page_mut()
    }
}

impl Drop for WriteGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.held().is_inherited() {
            // In a forked child, the latch is still the parent's.
            std::mem::forget(self.latched.take());
        } else if self.was_panicking || !std::thread::panicking() {
            // A panic leaves the page torn, as a death would.
            self.latched().end_change();
        }
    }
}

impl fmt::Debug for ReadGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadGuard").field(&self.id).finish()
    }
}

impl fmt::Debug for WriteGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteGuard").field(&self.id).finish()
    }
}
