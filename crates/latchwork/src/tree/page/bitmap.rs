//! The layout of an allocation map: a page with one bit for each page that it covers.
//!
//! ```text
//! 0   kind u8
//! 4   a link to its granule index u32
//! 8   the count of maps u32, in the first map only
//! 16  the bits, lowest first; a set bit is a page in use
//! ```
//!
//! Rules:
//! 1. A function that takes a `PageView` is safe on a page that is changing, or is no map at all.
//!
//! It touches only the page that it is given.

use std::ops::Range;

use super::kind::{KIND_AT, PageKind};
use crate::disk::format::write;
use crate::pool::{PAGE_SIZE, Page, PageView};

const MAP_COUNT_AT: usize = 8;
const BITS_AT: usize = 16;
const WORD_BITS: usize = u64::BITS as usize;

/// The pages that one map covers.
pub const PAGES_PER_MAP: usize = (PAGE_SIZE - BITS_AT) * 8;
const _: () = assert!(PAGES_PER_MAP.is_multiple_of(WORD_BITS), "a map is searched in whole words");

/// What a bit says of its page. A redo record holds these codes.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(u8)]
pub enum Allocation {
    Free = 0,
    InUse = 1,
}

impl Allocation {
    pub fn from_code(code: u8) -> Option<Self> {
        match code {
            0 => Some(Self::Free),
            1 => Some(Self::InUse),
            _ => None,
        }
    }
}

/// Makes a page of zeros the map of a new tree, in which only the root is in use.
pub fn format_first(map: &mut Page) {
    map[KIND_AT] = PageKind::Map as u8;
    set_map_count(map, 1);
    set_bits(map, 0..1, Allocation::InUse).expect("a map has a first bit");
}

pub fn map_count(first_map: PageView<'_>) -> u32 {
    first_map.u32_at(MAP_COUNT_AT)
}

pub fn set_map_count(first_map: &mut Page, count: u32) {
    write(first_map, MAP_COUNT_AT, count);
}

pub fn is_in_use(map: PageView<'_>, bit: usize) -> bool {
    debug_assert!(bit < PAGES_PER_MAP);
    map.u8_at(BITS_AT + bit / 8) & (1 << (bit % 8)) != 0
}

pub fn are_all(map: PageView<'_>, mut bits: Range<usize>, allocation: Allocation) -> bool {
    bits.all(|bit| is_in_use(map, bit) == (allocation == Allocation::InUse))
}

/// `None`, with nothing changed, if `bits` pass the map's end.
pub fn set_bits(map: &mut Page, bits: Range<usize>, allocation: Allocation) -> Option<()> {
    if bits.end > PAGES_PER_MAP {
        return None;
    }
    for bit in bits {
        let (byte, mask) = (&mut map[BITS_AT + bit / 8], 1 << (bit % 8));
        match allocation {
            Allocation::InUse => *byte |= mask,
            Allocation::Free => *byte &= !mask,
        }
    }
    Some(())
}

#[inline]
pub fn word(map: PageView<'_>, index: usize) -> u64 {
    map.u64_at(BITS_AT + index * size_of::<u64>())
}

/// How much of a map is in use.
#[derive(Default, PartialEq, Eq, Debug)]
pub struct Usage {
    pub in_use: u64,
    /// The pages up to the last one in use.
    pub spanned: u64,
}

pub fn usage(map: PageView<'_>) -> Usage {
    let mut usage = Usage::default();
    for index in 0..PAGES_PER_MAP / WORD_BITS {
        let word = word(map, index);
        if word != 0 {
            usage.in_use += u64::from(word.count_ones());
            usage.spanned = ((index + 1) * WORD_BITS) as u64 - u64::from(word.leading_zeros());
        }
    }
    usage
}

/// A first-fit search for consecutive free pages. They may run on from one map into the next.
pub struct FirstFit {
    wanted: u32,
    /// The numbers of the free pages that end where the search stands.
    free: Range<u32>,
}

impl FirstFit {
    pub fn new(from_page: u32, wanted: u32) -> Self {
        Self { wanted, free: from_page..from_page }
    }

    /// Searches on through `map`, whose first bit is for the page `base`. Returns the first page of
    /// the fit, if it ends in this map.
    pub fn search(&mut self, map: PageView<'_>, base: u32) -> Option<u32> {
        debug_assert!(self.free.end >= base, "the search skipped a map");
        while self.free.end < base + PAGES_PER_MAP as u32 {
            let bit = (self.free.end - base) as usize;
            let rest_of_word = word(map, bit / WORD_BITS) >> (bit % WORD_BITS);
            if rest_of_word & 1 == 1 {
                let past_used = self.free.end + rest_of_word.trailing_ones();
                self.free = past_used..past_used;
                continue;
            }
            let bits_left = (WORD_BITS - bit % WORD_BITS) as u32;
            self.free.end += rest_of_word.trailing_zeros().min(bits_left);
            if self.free.len() >= self.wanted as usize {
                return Some(self.free.start);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests;
