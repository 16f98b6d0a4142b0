//! A frame: room for one page, with the word that says whether its bytes can be trusted.
//!
//! Rules:
//! 1. The latch is the pin: a frame changes its page only under its exclusive latch.
//! 2. The bytes change only while the version says `CHANGING` or `UNREAD`, and the version never
//!    repeats. So whoever reads the same `READY` version before and after has read one state.
//! 3. A frame is dirty while its version differs from the one last written or read. It is thus
//!    dirty before its change is logged, and becomes clean only if unchanged since it was copied.
//! 4. A `CHANGING` frame whose latch is free is torn: its writer died. Only single-page
//!    recovery touches it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::block::{self, BLOCK, BLOCK_HEADER, Block, Page, PageId, lsn_of, page_in};
use super::view::PageView;
use crate::latch::{Guard, Mode, RawLatch, Ticket};
use crate::os::sync::{AtomicU32, AtomicU64, fence};
use crate::position::Lsn;
use crate::shm::{Bytes, Client, shared_struct};

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum FrameState {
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
    pub fn state(self) -> FrameState {
        match self.0 & 3 {
            0 => FrameState::Unread,
            1 => FrameState::Ready,
            _ => FrameState::Changing,
        }
    }

    #[inline]
    fn next(self, state: FrameState) -> Self {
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
        version.state() != FrameState::Unread && version.0 != self.clean_version.load(Acquire)
    }

    /// Whether the frame, as it was at `version`, is newer than all that it has written or read.
    pub(super) fn is_newer_than_file(&self, version: Version) -> bool {
        // Pairs with the release in `set_clean`.
        version.0 > self.clean_version.load(Acquire)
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
    descriptor: &'a Descriptor,
    block: *mut u8,
}

impl<'a> Frame<'a> {
    #[inline]
    pub(super) fn new(descriptors: &'a [Descriptor], blocks: &'a Bytes, index: usize) -> Self {
        Self { descriptor: &descriptors[index], block: blocks.at(index * STRIDE, BLOCK) }
    }

    #[inline(always)]
    pub fn descriptor(self) -> &'a Descriptor {
        self.descriptor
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

    /// Copies the block out without the latch, and returns its page. `None` unless the frame is ready, and is
    /// still at `version`.
    pub(super) fn copy_as_of(self, version: Version, out: &mut Block) -> Option<PageId> {
        if version.state() != FrameState::Ready {
            return None;
        }
        // SAFETY: the block is mapped, and `out` is private memory of the same size.
        unsafe { out.as_mut_ptr().copy_from_nonoverlapping(self.block, BLOCK) };
        self.descriptor.page().filter(|_| self.is_still(version))
    }

    /// # Safety
    /// The latch is held, and the frame is not torn, for as long as the reference lives.
    #[inline(always)]
    unsafe fn block(&self) -> &Block {
        // SAFETY: the block is mapped, and by rules 1 and 4 nobody else writes it.
        unsafe { &*self.block.cast() }
    }

    /// Puts `block` in place of a torn page, or forgets the page.
    ///
    /// # Safety
    /// The frame is torn, and has been since the caller took the write-back latch, which it holds.
    pub(super) unsafe fn restore(self, block: Option<&Block>) {
        assert!(self.descriptor.version().state() == FrameState::Changing, "a whole page is overwritten");
        if let Some(block) = block {
            // SAFETY: by rule 4 nobody else writes the block or holds a reference to it.
            unsafe { self.block.copy_from_nonoverlapping(block.as_ptr(), BLOCK) };
        }
        let state = if block.is_some() { FrameState::Ready } else { FrameState::Unread };
        self.descriptor.set_version(self.descriptor.version().next(state));
    }
}

/// A ready frame whose latch is held shared. It is a [`Latched`] that stays in registers.
pub(super) struct Reading<'a> {
    frame: Frame<'a>,
    ticket: Ticket<'a>,
}

impl<'a> Reading<'a> {
    /// Latches a frame if that needs no wait, and it holds the page `id`, ready.
    #[inline(always)]
    pub fn at_once(frame: Frame<'a>, client: Client<'a>, id: PageId) -> Option<Self> {
        let descriptor = frame.descriptor;
        let reading = Self { frame, ticket: descriptor.latch.take_at_once(client, Mode::Shared)? };
        (descriptor.version().state() == FrameState::Ready && descriptor.page() == Some(id))
            .then_some(reading)
    }

    #[inline(always)]
    pub fn block(&self) -> &Block {
        // SAFETY: we hold the latch, and the frame is ready.
        unsafe { self.frame.block() }
    }
}

impl Drop for Reading<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // In a forked child, the latch is still the parent's.
        if !self.ticket.region().is_inherited() {
            // SAFETY: both ways of making this take the frame's latch shared, and it ends here.
            unsafe { self.frame.descriptor.latch.release(&self.ticket, Mode::Shared) };
        }
    }
}

/// A frame whose latch is held, and which is not torn.
pub struct Latched<'a> {
    frame: Frame<'a>,
    /// The state before `begin_change`.
    before: FrameState,
    guard: Guard<'a>,
}

impl<'a> Latched<'a> {
    /// `None` if the frame is torn.
    #[inline]
    pub(super) fn new(frame: Frame<'a>, guard: Guard<'a>) -> Option<Self> {
        assert!(guard.is_of(&frame.descriptor.latch), "a frame is used under another's latch");
        let before = frame.descriptor.version().state();
        (before != FrameState::Changing).then_some(Self { frame, before, guard })
    }

    #[inline]
    pub fn frame(&self) -> Frame<'a> {
        self.frame
    }

    #[inline(always)]
    pub(super) fn is_inherited(&self) -> bool {
        self.guard.ticket().region().is_inherited()
    }

    pub(super) fn into_reading(self) -> Reading<'a> {
        assert!(
            self.mode() == Mode::Shared && self.version().state() == FrameState::Ready,
            "it is not only read"
        );
        Reading { frame: self.frame, ticket: self.guard.into_ticket() }
    }

    #[inline]
    pub fn version(&self) -> Version {
        self.frame.descriptor.version()
    }

    #[inline]
    pub(super) fn mode(&self) -> Mode {
        self.guard.ticket().mode()
    }

    #[inline]
    fn block(&self) -> &Block {
        // SAFETY: we hold the latch, and the frame is not torn.
        unsafe { self.frame.block() }
    }

    #[inline]
    pub fn page(&self) -> &Page {
        page_in(self.block())
    }

    /// The position of the last logged change.
    pub fn lsn(&self) -> Lsn {
        lsn_of(self.block())
    }

    #[inline]
    pub(super) fn set_state(&mut self, state: FrameState) {
        assert!(self.mode() == Mode::Exclusive, "a frame changed under a shared latch");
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
        self.set_state(FrameState::Changing);
    }

    /// Ends a change that changed nothing.
    pub fn cancel_change(&mut self) {
        self.set_state(self.before);
    }

    #[inline]
    pub fn end_change(&mut self) {
        debug_assert!(self.version().state() == FrameState::Changing, "a change ends that never began");
        self.set_state(FrameState::Ready);
    }

    /// Ends the reading of the page from the file.
    pub(super) fn end_read(&mut self) {
        self.frame.descriptor.set_clean(self.version().next(FrameState::Ready));
        self.set_state(FrameState::Ready);
    }

    #[inline]
    pub(super) fn block_mut(&mut self) -> &mut Block {
        assert!(
            self.mode() == Mode::Exclusive && self.version().state() != FrameState::Ready,
            "a page changed unannounced"
        );
        // SAFETY: the latch is exclusive. Optimistic readers hold no reference, and will discard
        // what they read.
        unsafe { &mut *self.frame.block.cast() }
    }

    #[inline]
    pub fn page_mut(&mut self) -> &mut Page {
        block::page_of(self.block_mut())
    }

    #[inline]
    pub fn set_lsn(&mut self, lsn: Lsn) {
        block::set_lsn(self.block_mut(), lsn);
    }
}
