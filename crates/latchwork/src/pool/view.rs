//! The one way to read a page that another client may be changing.
#![allow(unsafe_code)]

use std::cmp::Ordering;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use super::{PAGE_SIZE, Page};

/// A page that may be changing as it is read.
///
/// Each read copies bytes out, so they may be torn: decide nothing for good until the read has been
/// validated. Nothing here panics: a read that would pass the page's end gives arbitrary bytes.
#[derive(Clone, Copy)]
pub struct PageView<'a> {
    start: *const u8,
    page: PhantomData<&'a Page>,
}

impl<'a> PageView<'a> {
    /// # Safety
    /// `start` points at `PAGE_SIZE` bytes that stay mapped for `'a`.
    #[inline]
    pub(super) unsafe fn new(start: *const u8) -> Self {
        Self { start, page: PhantomData }
    }

    #[inline]
    pub(crate) fn of(page: &'a Page) -> Self {
        Self { start: page.as_ptr(), page: PhantomData }
    }

    #[inline]
    fn read<T: Copy + zerocopy::FromBytes>(self, offset: usize) -> T {
        #[repr(C, packed)]
        #[derive(Clone, Copy)]
        struct Unaligned<T>(T);
        // SAFETY: the clamp keeps the read inside the page, and any bytes are a `T`. It is
        // volatile, so the compiler assumes nothing of bytes that a writer races with.
        unsafe {
            self.start.add(offset.min(PAGE_SIZE - size_of::<T>())).cast::<Unaligned<T>>().read_volatile().0
        }
    }

    /// The byte at `offset`.
    #[inline]
    pub fn u8_at(self, offset: usize) -> u8 {
        self.read(offset)
    }

    /// The little-endian number at `offset`, which need not be aligned.
    #[inline]
    pub fn u16_at(self, offset: usize) -> u16 {
        self.read(offset)
    }

    /// The little-endian number at `offset`, which need not be aligned.
    #[inline]
    pub fn u32_at(self, offset: usize) -> u32 {
        self.read(offset)
    }

    /// The little-endian number at `offset`, which need not be aligned.
    #[inline]
    pub fn u64_at(self, offset: usize) -> u64 {
        self.read(offset)
    }

    /// Copies the bytes at `offset` to `out`.
    #[inline]
    pub fn copy_to(self, offset: usize, out: &mut [u8]) {
        let range = inside(offset..offset.saturating_add(out.len()));
        // SAFETY: the range is inside the page and no longer than `out`, which cannot overlap it.
        unsafe { out.as_mut_ptr().copy_from_nonoverlapping(self.start.add(range.start), range.len()) };
    }

    #[inline]
    pub(crate) fn append_to(self, range: Range<usize>, out: &mut Vec<u8>) {
        let range = inside(range);
        out.reserve(range.len());
        // SAFETY: the range is inside the page, and the copy fills the room just reserved.
        unsafe {
            out.as_mut_ptr()
                .add(out.len())
                .copy_from_nonoverlapping(self.start.add(range.start), range.len());
            out.set_len(out.len() + range.len());
        }
    }

    /// How the bytes of `range` sort against `other`.
    #[inline]
    pub(crate) fn compare(self, range: Range<usize>, other: &[u8]) -> Ordering {
        let common = range.len().min(other.len());
        let differ = |at: usize| {
            let theirs = u64::from_be_bytes(*other[at..].first_chunk()?);
            let ours = self.u64_at(range.start + at).swap_bytes();
            (ours != theirs).then(|| ours.cmp(&theirs))
        };
        let order = match common.checked_sub(8) {
            // The last word overlaps the one before it.
            Some(last) => (0..last).step_by(8).find_map(differ).or_else(|| differ(last)),
            None => {
                (0..common).map(|at| self.u8_at(range.start + at).cmp(&other[at])).find(|order| order.is_ne())
            }
        };
        order.unwrap_or_else(|| range.len().cmp(&other.len()))
    }

    /// Starts bringing the cache line at `offset` in.
    #[inline]
    pub(crate) fn prefetch(self, offset: usize) {
        prefetch(self.start.wrapping_add(offset));
    }
}

/// Starts bringing the cache line at an address in.
#[inline]
pub(super) fn prefetch<T>(_line: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint, and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
    }
}

#[inline]
fn inside(range: Range<usize>) -> Range<usize> {
    let end = range.end.min(PAGE_SIZE);
    range.start.min(end)..end
}

impl fmt::Debug for PageView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PageView").finish_non_exhaustive()
    }
}
