//! A latch with the data that it guards, and the guards through which that data is reached.

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::file::{Attachment, LatchFile};
use super::held::{Guard, Ticket};
use super::raw::{Mode, RawLatch};
use crate::os::sync::AtomicU64;
use crate::shm::{Client, Rank, Region, Wait, WaitGroup};
use crate::{Error, Result};

/// Data that means the same in every process: no pointers, no padding, and valid for any bytes.
///
/// Integers, floats and arrays of them are plain. So is a `#[repr(C)]` struct that derives
/// `FromBytes`, `IntoBytes` and `Immutable` from the `zerocopy` crate, version 0.8.
pub trait Plain: FromBytes + IntoBytes + Immutable + Send + Sync + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Send + Sync + 'static> Plain for T {}

#[repr(C, align(64))]
pub(super) struct Cell<T> {
    latch: RawLatch,
    progress: AtomicU64,
    data: UnsafeCell<T>,
}

/// One reader-writer latch of an [`Array`](super::Array) or a [`Shared`](super::Shared).
///
/// Neither readers nor writers starve. Asking for a latch that the thread already holds, in either
/// mode, gives [`Error::AlreadyHeld`]. A thread may hold 128 latches of one file at once.
pub struct Latch<T> {
    file: Arc<LatchFile>,
    index: u32,
    group: u8,
    data: PhantomData<T>,
}

impl<T: Plain> Latch<T> {
    pub(super) fn new(file: &Arc<LatchFile>, index: usize, group: u8) -> Self {
        Self { file: Arc::clone(file), index: index as u32, group, data: PhantomData }
    }

    #[inline(always)]
    fn cell<'a>(&self, attachment: &'a Attachment) -> &'a Cell<T> {
        let address = attachment.cells.at(self.index as usize * size_of::<Cell<T>>(), size_of::<Cell<T>>());
        // SAFETY: the file was laid out for cells of this size and alignment, the attachment keeps
        // it mapped, and a cell is valid for any bytes.
        unsafe { &*address.cast::<Cell<T>>() }
    }

    #[inline]
    fn enter(&self) -> Result<(&Cell<T>, Client<'_>)> {
        let attachment = self.file.attachment()?;
        let cell = self.cell(attachment);
        let client = Client::current(&attachment.region)?;
        if cell.latch.is_held_by(client) {
            return Err(already_held(client.region));
        }
        Ok((cell, client))
    }

    #[inline(always)]
    fn wait<'r>(&self, client: Client<'r>, timeout: Option<Duration>) -> Wait<'r> {
        Wait::new(client, self.wait_group()).within(timeout)
    }

    #[inline(always)]
    fn wait_group(&self) -> WaitGroup {
        WaitGroup { index: self.group, name: "the latch", rank: Rank::NONE }
    }

    #[inline(always)]
    fn acquire(&self, mode: Mode, timeout: Option<Duration>) -> Result<Held<'_, T>> {
        let mut has_lost = false;
        if let Some(attachment) = self.file.attached()
            && let Some(client) = Client::recent(&attachment.region)
        {
            let cell = self.cell(attachment);
            if let Some(ticket) = cell.latch.take_at_once(client, mode) {
                return Ok(Held { cell, ticket });
            }
            has_lost = !client.slot.has_holds();
        }
        self.acquire_slowly(mode, timeout, has_lost)
    }

    #[inline(never)]
    fn acquire_slowly(&self, mode: Mode, timeout: Option<Duration>, has_lost: bool) -> Result<Held<'_, T>> {
        let (cell, client) = self.enter()?;
        let wait = || self.wait(client, timeout);
        // After a lost race, a second try at once would only pull the latch's line from its holder.
        let guard = match has_lost {
            false => cell.latch.acquire_with(client, mode, wait)?,
            true => cell.latch.acquire_while(wait(), mode, &|| true)?.expect("it is always wanted"),
        };
        Ok(Held::new(cell, guard))
    }

    #[inline]
    fn try_acquire(&self, mode: Mode) -> Result<Option<Held<'_, T>>> {
        let (cell, client) = self.enter()?;
        let mut guard = cell.latch.try_acquire(client, mode, self.wait_group())?;
        if guard.is_none() {
            // A caller that only ever tries must still get past a dead holder.
            client.region.reaper().check_liveness(cell.latch.obstacle(client, mode));
            guard = cell.latch.try_acquire(client, mode, self.wait_group())?;
        }
        Ok(guard.map(|guard| Held::new(cell, guard)))
    }

    /// Waits until no writer holds the latch, and takes it shared.
    #[inline(always)]
    pub fn read(&self) -> Result<ReadGuard<'_, T>> {
        Ok(ReadGuard { held: self.acquire(Mode::Shared, None)? })
    }

    /// Waits until nobody holds the latch, and takes it exclusively.
    #[inline(always)]
    pub fn write(&self) -> Result<WriteGuard<'_, T>> {
        Ok(WriteGuard::new(self.acquire(Mode::Exclusive, None)?))
    }

    /// [`read`](Self::read), or [`Error::Timeout`] after `timeout`.
    pub fn read_for(&self, timeout: Duration) -> Result<ReadGuard<'_, T>> {
        self.acquire(Mode::Shared, Some(timeout)).map(|held| ReadGuard { held })
    }

    /// [`write`](Self::write), or [`Error::Timeout`] after `timeout`.
    pub fn write_for(&self, timeout: Duration) -> Result<WriteGuard<'_, T>> {
        self.acquire(Mode::Exclusive, Some(timeout)).map(WriteGuard::new)
    }

    /// Takes the latch shared if that needs no wait.
    pub fn try_read(&self) -> Result<Option<ReadGuard<'_, T>>> {
        Ok(self.try_acquire(Mode::Shared)?.map(|held| ReadGuard { held }))
    }

    /// Takes the latch exclusively if that needs no wait.
    pub fn try_write(&self) -> Result<Option<WriteGuard<'_, T>>> {
        Ok(self.try_acquire(Mode::Exclusive)?.map(WriteGuard::new))
    }

    /// Takes the latch exclusively if it is free. Otherwise waits until it is, and returns `None`.
    ///
    /// This suits work that one holder does for all: after `None`, look whether it has been done.
    pub fn write_or_wait(&self) -> Result<Option<WriteGuard<'_, T>>> {
        let (cell, client) = self.enter()?;
        let guard = cell.latch.acquire_or_wait(self.wait(client, None))?;
        Ok(guard.map(|guard| WriteGuard::new(Held::new(cell, guard))))
    }

    /// Waits until the writer has [published](WriteGuard::publish) a value other than `seen` and
    /// zero, and returns it. Returns `None` if no writer holds the latch, or once it is released.
    pub fn wait_for_progress(&self, seen: u64) -> Result<Option<u64>> {
        let (cell, client) = self.enter()?;
        let (mut wait, mut last) = (self.wait(client, None), seen);
        loop {
            match cell.latch.wait_for_progress(&cell.progress, last, &mut wait)? {
                // Zero is a writer that is just leaving, or has just come.
                Some(value) if value == 0 || value == seen => last = value,
                outcome => return Ok(outcome),
            }
        }
    }
}

#[cold]
fn already_held(region: &Region) -> Error {
    Error::AlreadyHeld { path: region.path().into() }
}

impl<T> fmt::Debug for Latch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Latch").field(&self.index).finish()
    }
}

/// What both guards are made of.
struct Held<'a, T> {
    cell: &'a Cell<T>,
    ticket: Ticket<'a>,
}

impl<'a, T> Held<'a, T> {
    fn new(cell: &'a Cell<T>, guard: Guard<'a>) -> Self {
        Self { cell, ticket: guard.into_ticket() }
    }

    /// In a forked child, the latch is still the parent's.
    #[inline(always)]
    fn is_inherited(&self) -> bool {
        self.ticket.region().is_inherited()
    }

    #[inline(always)]
    fn data(&self) -> &T {
        // SAFETY: the latch is held, so no other client writes the data.
        unsafe { &*self.cell.data.get() }
    }
}

/// Shared access to a latch's data, until it is dropped.
#[must_use = "the latch is released when the guard is dropped"]
pub struct ReadGuard<'a, T> {
    held: Held<'a, T>,
}

impl<T> ReadGuard<'_, T> {
    /// Whether a writer died or panicked, and no other has held the latch since.
    pub fn is_poisoned(this: &Self) -> bool {
        this.held.ticket.is_poisoned
    }
}

impl<T> Deref for ReadGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.held.data()
    }
}

impl<T> Drop for ReadGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.held.is_inherited() {
            // SAFETY: this kind of guard takes its latch in this mode, and ends here.
            unsafe { self.held.cell.latch.release(&self.held.ticket, Mode::Shared) };
        }
    }
}

/// Exclusive access to a latch's data, until it is dropped. A panic releases and poisons it.
#[must_use = "the latch is released when the guard is dropped"]
pub struct WriteGuard<'a, T> {
    held: Held<'a, T>,
    /// A guard taken during a panic, in a destructor, is not cut short by that panic.
    was_panicking: bool,
}

impl<'a, T> WriteGuard<'a, T> {
    #[inline(always)]
    fn new(held: Held<'a, T>) -> Self {
        if held.ticket.is_poisoned {
            held.cell.latch.forget_dead_writer(&held.ticket, &held.cell.progress);
        }
        Self { held, was_panicking: std::thread::panicking() }
    }

    /// Whether the writer before this one died or panicked, and so may have left the data half
    /// changed. Only this writer is told: it should check or repair the data.
    pub fn is_poisoned(this: &Self) -> bool {
        this.held.ticket.is_poisoned
    }

    /// Sets the progress value, and wakes those in [`Latch::wait_for_progress`]. Zero means none.
    pub fn publish(this: &Self, progress: u64) {
        if !this.held.is_inherited() {
            this.held.cell.latch.publish(&this.held.ticket, &this.held.cell.progress, progress);
        }
    }
}

impl<T> Deref for WriteGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.held.data()
    }
}

impl<T> DerefMut for WriteGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the latch is held exclusively, and this guard is borrowed exclusively.
        unsafe { &mut *self.held.cell.data.get() }
    }
}

impl<T> Drop for WriteGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.held.is_inherited() {
            // Pairs with the acquire in `wait_for_progress`.
            self.held.cell.progress.store(0, Release);
            if std::thread::panicking() && !self.was_panicking {
                self.held.cell.latch.set_poisoned(true);
            }
            // SAFETY: this kind of guard takes its latch in this mode, and ends here.
            unsafe { self.held.cell.latch.release(&self.held.ticket, Mode::Exclusive) };
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for ReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for WriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
