//! A frame: room for one page, with the word that says whether its bytes can be trusted.
//!
//! Rules:
//! 1. The latch is the pin: a frame changes its page only under its exclusive latch.
//! 2. The bytes change only while the version says `CHANGING` or `UNREAD`, and the version never
//!    repeats. So whoever reads the same `READY` version before and after has read one state.
//! 3. A frame is dirty while its version differs from the one last written or read. It is thus
//!    dirty before its change is logged, and becomes clean only if unchanged since it was copied.
//! 4. A `CHANGING` frame whose latch is free is torn: its writer died. Only `mend` touches it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{BLOCK, BLOCK_HEADER, Block, Page, PageId, PageView};
use crate::latch::{Guard, Mode, RawLatch, Ticket};
use crate::os::sync::{AtomicU32, AtomicU64, fence};
use crate::position::Lsn;
use crate::shm::{Bytes, Client, shared_struct};

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum State {
    /// The bytes are not the page's: it has yet to be read from the file.
    Unread = 0,
    Ready = 1,
    Changing = 2,
}

/// A frame's count of changes, above its state.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Version(u64);

impl Version {
    #[inline]
    pub fn state(self) -> State {
        match self.0 & 3 {
            0 => State::Unread,
            1 => State::Ready,
            _ => State::Changing,
        }
    }

    #[inline]
    fn next(self, state: State) -> Self {
        Self((self.0 | 3) + 1 + state as u64)
    }
}

shared_struct! {
    #[repr(align(64))]
    pub struct Descriptor {
        pub latch: RawLatch,
        version: AtomicU64,
        /// One more than the number of the page that it holds, or zero.
        tag: AtomicU64,
        clean_version: AtomicU64,
        /// One more than the hash bucket whose chain it may be in, and than the next frame there.
        pub(super) bucket: AtomicU32,
        pub(super) next: AtomicU32,
        /// How many passes of the clock it survives unused.
        pub(super) usage: AtomicU32,
    }
}

/// From one frame to the next. The extra line spreads the pages' first bytes over all of the
/// processor's cache; at multiples of 8 KiB they would crowd into a few of its sets.
pub(super) const STRIDE: usize = BLOCK + 64;

const MOST_USAGE: u32 = 3;

impl Descriptor {
    #[inline]
    pub fn version(&self) -> Version {
        // Pairs with the release in `set_version`.
        Version(self.version.load(Acquire))
    }

    #[inline]
    fn set_version(&self, version: Version) {
        // Pairs with the acquire in `version`.
        self.version.store(version.0, Release);
    }

    #[inline]
    pub fn page(&self) -> Option<PageId> {
        // Pairs with the release in `set_page`.
        self.tag.load(Acquire).checked_sub(1).map(PageId)
    }

    #[inline]
    pub(super) fn set_page(&self, page: Option<PageId>) {
        // Pairs with the acquire in `page`.
        self.tag.store(page.map_or(0, |page| page.0 + 1), Release);
    }

    pub fn is_dirty(&self) -> bool {
        let version = self.version();
        // Pairs with the release in `set_clean`.
        version.state() != State::Unread && version.0 != self.clean_version.load(Acquire)
    }

    /// Records that the file holds the page as it was at `version`.
    pub(super) fn set_clean(&self, version: Version) {
        // Pairs with the acquire in `is_dirty`.
        self.clean_version.store(version.0, Release);
    }

    /// Notes a use. A page in steady use is not written to.
    #[inline]
    pub(super) fn touch(&self) {
        // Relaxed: a lost count only changes which page is evicted.
        let usage = self.usage.load(Relaxed);
        if usage < MOST_USAGE {
            self.usage.store(usage + 1, Relaxed);
        }
    }
}

/// A frame, as this process has it mapped.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub descriptor: &'a Descriptor,
    block: *mut u8,
}

impl<'a> Frame<'a> {
    #[inline]
    pub(super) fn new(descriptor: &'a Descriptor, blocks: &'a Bytes, index: usize) -> Self {
        Self { descriptor, block: blocks.at(index * STRIDE, BLOCK) }
    }

    #[inline]
    pub fn is(self, other: Frame<'_>) -> bool {
        self.block == other.block
    }

    #[inline]
    pub(super) fn view(self) -> PageView<'a> {
        // SAFETY: the block is mapped for `'a`, and a page follows its header.
        unsafe { PageView::new(self.block.add(BLOCK_HEADER)) }
    }

    /// Whether the frame is as it was at `version`, so that all read since then holds.
    #[inline]
    pub fn is_still(self, version: Version) -> bool {
        // Pairs with the fence in `Latched::set_state`: had we read a new byte, we would see this.
        fence(Acquire);
        self.descriptor.version.load(Relaxed) == version.0
    }

    /// Copies the block out without the latch. The copy counts only if the frame `is_still`.
    pub(super) fn copy_block(self, out: &mut Block) {
        // SAFETY: the block is mapped, and `out` is private memory of the same size.
        unsafe { out.as_mut_ptr().copy_from_nonoverlapping(self.block, BLOCK) };
    }

    /// Puts `block` in place of a torn page, or forgets the page. The write-back latch is held.
    pub(super) fn restore(self, block: Option<&Block>) {
        if let Some(block) = block {
            // SAFETY: by rule 4 nobody else writes the block or holds a reference to it.
            unsafe { self.block.copy_from_nonoverlapping(block.as_ptr(), BLOCK) };
        }
        let state = if block.is_some() { State::Ready } else { State::Unread };
        self.descriptor.set_version(self.descriptor.version().next(state));
    }
}

/// A ready frame whose latch is held shared, until `release`.
#[derive(Clone, Copy)]
pub(super) struct Reading<'a> {
    frame: Frame<'a>,
    pub ticket: Ticket<'a>,
}

impl<'a> Reading<'a> {
    /// Latches a frame if that needs no wait, and it holds the page `id`, ready.
    #[inline(always)]
    pub fn at_once(frame: Frame<'a>, client: Client<'a>, id: PageId) -> Option<Self> {
        let descriptor = frame.descriptor;
        let reading = Self { frame, ticket: descriptor.latch.take_at_once(client, Mode::Shared)? };
        if descriptor.version().state() == State::Ready && descriptor.page() == Some(id) {
            return Some(reading);
        }
        reading.release();
        None
    }

    #[inline(always)]
    pub fn page(&self) -> &Page {
        // SAFETY: the latch is held and the frame is not torn, so nobody writes the page.
        unsafe { &*self.frame.block.add(BLOCK_HEADER).cast() }
    }

    /// The position of the last logged change.
    pub fn lsn(&self) -> Lsn {
        // SAFETY: as in `page`, for the whole block.
        super::lsn_of(unsafe { &*self.frame.block.cast() })
    }

    #[inline(always)]
    pub fn release(self) {
        self.frame.descriptor.latch.release(self.ticket, Mode::Shared);
    }
}

/// A frame whose latch is held, and which is not torn.
pub struct Latched<'a> {
    pub frame: Frame<'a>,
    exclusive: bool,
    /// The state before `begin_change`.
    before: State,
    pub(super) guard: Guard<'a>,
}

impl<'a> Latched<'a> {
    /// `None` if the frame is torn.
    #[inline]
    pub(super) fn new(frame: Frame<'a>, guard: Guard<'a>, exclusive: bool) -> Option<Self> {
        let before = frame.descriptor.version().state();
        (before != State::Changing).then_some(Self { frame, exclusive, before, guard })
    }

    /// Leaves the release to the caller. The frame is ready.
    pub(super) fn into_reading(self) -> Reading<'a> {
        Reading { frame: self.frame, ticket: self.guard.into_ticket() }
    }

    #[inline]
    pub fn version(&self) -> Version {
        self.frame.descriptor.version()
    }

    #[inline]
    pub(super) fn mode(&self) -> Mode {
        if self.exclusive { Mode::Exclusive } else { Mode::Shared }
    }

    #[inline]
    pub fn page(&self) -> &Page {
        // SAFETY: the latch is held and the frame is not torn, so nobody else writes the page.
        unsafe { &*self.frame.block.add(BLOCK_HEADER).cast() }
    }

    /// The position of the last logged change.
    pub fn lsn(&self) -> Lsn {
        // SAFETY: as in `page`; the header's second word is aligned.
        Lsn(unsafe { self.frame.block.cast::<u64>().add(1).read() })
    }

    #[inline]
    pub(super) fn set_state(&mut self, state: State) {
        assert!(self.exclusive, "a frame changed under a shared latch");
        self.frame.descriptor.set_version(self.version().next(state));
        // Pairs with the fence in `is_still`, and keeps the changes behind the version for a
        // survivor that finds them half made.
        fence(Release);
    }

    /// Turns optimistic readers away, and makes the frame dirty. Unless `end_change` or
    /// `cancel_change` follows, the frame is left torn.
    #[inline]
    pub fn begin_change(&mut self) {
        self.before = self.version().state();
        self.set_state(State::Changing);
    }

    /// Ends a change that changed nothing.
    pub fn cancel_change(&mut self) {
        self.set_state(self.before);
    }

    #[inline]
    pub fn end_change(&mut self) {
        self.set_state(State::Ready);
    }

    /// Ends the reading of the page from the file.
    pub(super) fn end_read(&mut self) {
        self.frame.descriptor.set_clean(self.version().next(State::Ready));
        self.set_state(State::Ready);
    }

    #[inline]
    pub(super) fn block_mut(&mut self) -> &mut Block {
        assert!(self.exclusive && self.version().state() != State::Ready, "a page changed unannounced");
        // SAFETY: the latch is exclusive. Optimistic readers hold no reference, and will discard
        // what they read.
        unsafe { &mut *self.frame.block.cast() }
    }

    #[inline]
    pub fn page_mut(&mut self) -> &mut Page {
        super::page_of(self.block_mut())
    }

    #[inline]
    pub fn set_lsn(&mut self, lsn: Lsn) {
        super::set_lsn(self.block_mut(), lsn);
    }
}
