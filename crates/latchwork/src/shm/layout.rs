//! Laying typed parts out in a region, and reaching them safely.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::os::election::Election;
use crate::os::map::Mapping;
use crate::os::sync::{AtomicU16, AtomicU32, AtomicU64};

/// A type that may live in a region.
///
/// # Safety
/// It is made of atomics alone, so any bytes are a valid value and other processes may change them.
pub unsafe trait Shareable: Sync {
    /// Changes with the type's definition, and with that of any type in it.
    const FINGERPRINT: u64;
}

/// Adds `word` to a fingerprint.
pub const fn mix(fingerprint: u64, word: u64) -> u64 {
    (fingerprint.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Adds `name` to a fingerprint. A library's hasher would not run at compile time.
pub const fn mix_name(mut fingerprint: u64, name: &str) -> u64 {
    let mut rest = name.as_bytes();
    while let [first, later @ ..] = rest {
        (fingerprint, rest) = (mix(fingerprint, *first as u64), later);
    }
    fingerprint
}

macro_rules! made_of_atomics {
    ($($type:ident),*) => {$(
        // SAFETY: each is made of atomics.
        unsafe impl Shareable for $type {
            const FINGERPRINT: u64 = mix_name(size_of::<Self>() as u64, stringify!($type));
        }
    )*};
}
made_of_atomics!(AtomicU16, AtomicU32, AtomicU64, Election);

// SAFETY: an atomic. Outside the models' build it is the type above.
#[cfg(all(test, models))]
unsafe impl Shareable for std::sync::atomic::AtomicU16 {
    const FINGERPRINT: u64 = 0;
}

// SAFETY: made of shareable elements alone.
unsafe impl<T: Shareable, const N: usize> Shareable for [T; N] {
    const FINGERPRINT: u64 = mix(T::FINGERPRINT, N as u64);
}

// SAFETY: made of one shareable field.
unsafe impl<T: Shareable> Shareable for CacheLine<T> {
    const FINGERPRINT: u64 = mix(T::FINGERPRINT, size_of::<Self>() as u64);
}

/// A value with a cache line to itself.
#[repr(C, align(64))]
pub struct CacheLine<T>(T);

impl<T> Deref for CacheLine<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Declares a struct that may live in a region, and checks that each of its fields may.
macro_rules! shared_struct {
    ($(#[$meta:meta])* $vis:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_vis:vis $field:ident: $type:ty),* $(,)?
    }) => {
        #[repr(C)]
        $(#[$meta])*
        $vis struct $name { $($(#[$field_meta])* $field_vis $field: $type),* }

        #[allow(unsafe_code)]
        // SAFETY: the bounds make every field shareable.
        unsafe impl $crate::shm::Shareable for $name where $($type: $crate::shm::Shareable),* {
            const FINGERPRINT: u64 = {
                let mut fingerprint = size_of::<Self>() as u64;
                $(
                    fingerprint = $crate::shm::mix_name(fingerprint, stringify!($field));
                    fingerprint = $crate::shm::mix(fingerprint, <$type as $crate::shm::Shareable>::FINGERPRINT);
                )*
                fingerprint
            };
        }
    };
}
pub(crate) use shared_struct;

/// Hands out the offsets of a region's parts. Every process gets the same ones from the same calls.
#[derive(Default)]
pub struct Layout {
    pub(super) size: usize,
    /// What must have real space before the region is used. The rest is claimed as it is needed.
    pub(super) eager: Vec<Range<usize>>,
    /// The parts of that, in order, which a small region does without.
    deferred: Vec<Range<usize>>,
    /// Of the type, the offset and the length of each part.
    pub(super) fingerprint: u64,
}

/// Where a part lies in a region.
pub struct Offset<T: ?Sized> {
    offset: usize,
    count: usize,
    part: PhantomData<T>,
}

impl Layout {
    pub fn one<T: Shareable>(&mut self) -> Offset<T> {
        let Offset { offset, .. } = self.many::<T>(1);
        Offset { offset, count: 1, part: PhantomData }
    }

    pub fn many<T: Shareable>(&mut self, count: usize) -> Offset<[T]> {
        self.many_lazy(count, count)
    }

    /// `count` elements, of which only the first `eager` have space until more is claimed.
    pub fn many_lazy<T: Shareable>(&mut self, count: usize, eager: usize) -> Offset<[T]> {
        self.fingerprint = mix(self.fingerprint, T::FINGERPRINT);
        let offset = self.take(count * size_of::<T>(), eager * size_of::<T>(), align_of::<T>());
        Offset { offset, count, part: PhantomData }
    }

    /// `len` plain bytes, of which only the first `eager` have space until more is claimed.
    pub fn bytes(&mut self, len: usize, eager: usize, align: usize) -> Offset<Bytes> {
        Offset { offset: self.take(len, eager, align), count: len, part: PhantomData }
    }

    /// Lets a small region leave some eager `bytes` of `part` without space. Their user claims them before it
    /// touches them.
    pub fn defer<T: ?Sized>(&mut self, part: &Offset<T>, bytes: Range<usize>) {
        if !bytes.is_empty() {
            self.deferred.push(part.offset + bytes.start..part.offset + bytes.end);
            self.deferred.sort_by_key(|range| range.start);
        }
    }

    /// What is eager, and not deferred.
    pub(super) fn least(&self) -> Vec<Range<usize>> {
        let mut least = Vec::new();
        for eager in &self.eager {
            let mut from = eager.start;
            for deferred in self.deferred.iter().filter(|deferred| eager.contains(&deferred.start)) {
                least.push(from..deferred.start);
                from = deferred.end;
            }
            least.push(from..eager.end);
        }
        least.retain(|range| !range.is_empty());
        least
    }

    fn take(&mut self, len: usize, eager: usize, align: usize) -> usize {
        let offset = self.size.next_multiple_of(align.max(64));
        self.size = offset + len;
        self.fingerprint = mix(mix(self.fingerprint, offset as u64), len as u64);
        match self.eager.last_mut() {
            Some(last) if offset - last.end < 4096 => last.end = offset + eager.min(len),
            // An empty range would be rounded up to a huge page.
            _ if eager == 0 => {}
            _ => self.eager.push(offset..offset + eager.min(len)),
        }
        offset
    }
}

impl<T: ?Sized> Offset<T> {
    pub fn offset(&self) -> usize {
        self.offset
    }

    fn address(&self, mapping: &Mapping, len: usize) -> NonNull<u8> {
        assert!(self.offset + len <= mapping.len(), "a part lies outside its region");
        NonNull::new(mapping.base().wrapping_add(self.offset)).expect("a mapping is not at zero")
    }
}

impl<T: Shareable> Offset<T> {
    pub fn within(&self, mapping: &Arc<Mapping>) -> Mapped<T> {
        let pointer = self.address(mapping, size_of::<T>()).cast();
        Mapped { pointer, _mapping: Arc::clone(mapping) }
    }
}

impl<T: Shareable> Offset<[T]> {
    pub fn within(&self, mapping: &Arc<Mapping>) -> Mapped<[T]> {
        let first = self.address(mapping, self.count * size_of::<T>()).cast();
        Mapped { pointer: NonNull::slice_from_raw_parts(first, self.count), _mapping: Arc::clone(mapping) }
    }
}

impl Offset<Bytes> {
    pub fn within(&self, mapping: &Arc<Mapping>) -> Bytes {
        let start = self.address(mapping, self.count);
        Bytes { start, len: self.count, _mapping: Arc::clone(mapping) }
    }
}

/// A typed part of a region, which it keeps mapped.
pub struct Mapped<T: ?Sized> {
    pointer: NonNull<T>,
    _mapping: Arc<Mapping>,
}

// SAFETY: it acts as a `&T`.
unsafe impl<T: ?Sized + Sync> Send for Mapped<T> {}
// SAFETY: it acts as a `&T`.
unsafe impl<T: ?Sized + Sync> Sync for Mapped<T> {}

impl<T: ?Sized> Mapped<T> {
    /// One of its fields.
    pub fn part<P: Shareable>(&self, field: fn(&T) -> &P) -> Mapped<P> {
        Mapped { pointer: field(self).into(), _mapping: Arc::clone(&self._mapping) }
    }
}

impl<T: ?Sized> Deref for Mapped<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `Offset` made it, or what it is part of: aligned, inside a mapping that we keep, of a shareable type.
        unsafe { self.pointer.as_ref() }
    }
}

/// Plain bytes of a region, which it keeps mapped. Its owner's protocol says who may touch which.
pub struct Bytes {
    start: NonNull<u8>,
    len: usize,
    _mapping: Arc<Mapping>,
}

// SAFETY: it only hands out a raw address.
unsafe impl Send for Bytes {}
// SAFETY: it only hands out a raw address.
unsafe impl Sync for Bytes {}

impl Bytes {
    /// The address of `len` bytes at `offset`.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.len, "bytes lie outside their part");
        self.start.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }
}

#[cfg(all(test, not(models)))]
mod tests {
    use super::*;

    fn fingerprint<T: Shareable>(ring_bytes: usize) -> u64 {
        let mut layout = Layout::default();
        layout.one::<[CacheLine<T>; 2]>();
        layout.bytes(ring_bytes, 0, 64);
        layout.fingerprint
    }

    #[test]
    fn a_small_region_has_all_that_is_eager_and_not_deferred() {
        let mut layout = Layout::default();
        let (first, second) = (layout.bytes(640, 640, 64), layout.bytes(64_000, 6400, 64));
        let third = layout.bytes(640, 640, 64);
        layout.defer(&second, 0..6400);
        layout.defer(&first, 64..128);
        layout.defer(&third, 640..640);
        assert_eq!(layout.least(), [0..64, 128..640, 64_640..65_280]);
    }

    #[test]
    #[allow(dead_code, reason = "only the definitions count")]
    fn any_change_to_a_layout_changes_its_fingerprint() {
        shared_struct! { struct Original { first: AtomicU32, second: AtomicU32 } }
        shared_struct! { struct Same { first: AtomicU32, second: AtomicU32 } }
        shared_struct! { struct Swapped { second: AtomicU32, first: AtomicU32 } }
        shared_struct! { struct Narrower { first: AtomicU32, second: AtomicU16 } }
        shared_struct! { struct Longer { first: AtomicU32, second: AtomicU32, third: AtomicU32 } }
        let original = fingerprint::<Original>(4096);
        assert_eq!(fingerprint::<Same>(4096), original);
        let changed = [
            fingerprint::<Swapped>(4096),
            fingerprint::<Narrower>(4096),
            fingerprint::<Longer>(4096),
            fingerprint::<Original>(4160),
        ];
        assert!(!changed.contains(&original), "{changed:?}");
    }
}
