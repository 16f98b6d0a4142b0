//! Granules, the 64 equal parts of a shared page, and the pages that say which are in use.
//!
//! ```text
//! granule map:    kind u8; at 8, its number u32; from 16, a word for each of 1,020 pages, a bit for each granule
//! granule index:  kind u8; from 16, links u32 to the 64 granule maps of one allocation map's pages
//! ```
//!
//! An allocation map links to its index from offset 4. Both kinds are made when first needed, and are never
//! freed. A link of zero is none.
//!
//! Rules:
//! 1. A page's word is not zero if and only if the page is shared, and then it is allocated.
//! 2. A value's granules all lie under one granule map.
//!
//! It touches only the page that it is given, and is safe on one that is changing.

use std::ops::Range;

use super::address::{Extent, PageNo};
use super::bitmap::{self, PAGES_PER_MAP};
use super::kind::PageKind;
use crate::disk::format::write;
use crate::pool::{Page, PageView};

/// In bytes.
pub const GRANULE: usize = 127;
pub const GRANULES_PER_PAGE: usize = u64::BITS as usize;
/// A granule map has as many bits as an allocation map.
pub const PAGES_PER_GRANULE_MAP: u32 = (PAGES_PER_MAP / GRANULES_PER_PAGE) as u32;
pub const LINKS_PER_INDEX: u32 = PAGES_PER_MAP as u32 / PAGES_PER_GRANULE_MAP;

const NUMBER_AT: usize = 8;
const INDEX_LINK_AT: usize = 4;
const LINKS_AT: usize = 16;

/// A run of granules, which may go on from one page into the next.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Granules {
    pub first_page: PageNo,
    /// On that page.
    pub first: usize,
    pub count: usize,
}

impl Granules {
    #[inline]
    pub fn count_for(len: usize) -> usize {
        len.div_ceil(GRANULE)
    }

    pub fn extent(self) -> Extent {
        Extent { first: self.first_page, count: (self.first + self.count).div_ceil(GRANULES_PER_PAGE) as u32 }
    }

    pub fn map_number(self) -> u32 {
        self.first_page.0 / PAGES_PER_GRANULE_MAP
    }

    /// Its bits in that map.
    pub fn bits(self) -> Range<usize> {
        let start = (self.first_page.0 % PAGES_PER_GRANULE_MAP) as usize * GRANULES_PER_PAGE + self.first;
        start..start + self.count
    }

    /// Whether a cell may name it.
    pub fn is_well_formed(self) -> bool {
        self.first < GRANULES_PER_PAGE && self.count > 0 && self.bits().end <= PAGES_PER_MAP
    }

    /// Its bits in the word of any page.
    pub fn mask_in(self, page: PageNo) -> u64 {
        let Some(index) = page.0.checked_sub(self.first_page.0) else { return 0 };
        let base = index as usize * GRANULES_PER_PAGE;
        let from = |granule: usize| {
            u32::try_from(granule.saturating_sub(base))
                .ok()
                .and_then(|bit| u64::MAX.checked_shl(bit))
                .unwrap_or(0)
        };
        from(self.first) & !from(self.first + self.count)
    }
}

/// What a new granule map begins with.
pub fn map_header(number: u32) -> [u8; NUMBER_AT + 4] {
    let mut header = [0; NUMBER_AT + 4];
    header[0] = PageKind::GranuleMap as u8;
    write(&mut header, NUMBER_AT, number);
    header
}

pub fn is_map_of_number(page: PageView<'_>, number: u32) -> bool {
    PageKind::GranuleMap.is_kind_of(page) && page.u32_at(NUMBER_AT) == number
}

/// The granules in use on a page that `map` covers.
#[inline]
pub fn word_of(map: PageView<'_>, page: PageNo) -> u64 {
    bitmap::word(map, (page.0 % PAGES_PER_GRANULE_MAP) as usize)
}

fn link_at(page: PageView<'_>, index: u32) -> Option<usize> {
    match PageKind::of(page)? {
        PageKind::Map if index == 0 => Some(INDEX_LINK_AT),
        PageKind::GranuleIndex if index < LINKS_PER_INDEX => Some(LINKS_AT + 4 * index as usize),
        _ => None,
    }
}

/// One of an index's links or, as the first, that of an allocation map.
pub fn link(page: PageView<'_>, index: u32) -> Option<PageNo> {
    Some(PageNo(page.u32_at(link_at(page, index)?))).filter(|&to| to != PageNo::ROOT)
}

/// `None` if the page has no such link.
pub fn set_link(page: &mut Page, index: u32, to: PageNo) -> Option<()> {
    link_at(PageView::of(page), index).map(|at| write(page, at, to.0))
}

/// A first-fit search for consecutive free granules.
pub struct FirstFit {
    wanted: usize,
    /// The free ones that end where the search stands.
    run: Granules,
}

impl FirstFit {
    pub fn new(wanted: usize) -> Self {
        Self { wanted, run: Granules { first_page: PageNo::ROOT, first: 0, count: 0 } }
    }

    /// Searches on through the next page, whose `free` granules have their bits set.
    #[inline]
    pub fn search(&mut self, page: PageNo, free: u64) -> Option<Granules> {
        let mut bit = 0;
        while bit < GRANULES_PER_PAGE {
            let rest = free >> bit;
            if rest & 1 == 0 {
                self.run.count = 0;
                bit += rest.trailing_zeros() as usize;
                continue;
            }
            if self.run.count == 0 {
                self.run = Granules { first_page: page, first: bit, count: 0 };
            }
            self.run.count += rest.trailing_ones() as usize;
            bit += rest.trailing_ones() as usize;
            if self.run.count >= self.wanted {
                return Some(Granules { count: self.wanted, ..self.run });
            }
        }
        None
    }
}

#[cfg(all(test, not(models)))]
mod tests {
    use super::*;

    #[test]
    fn first_fit_finds_the_first_run_that_is_long_enough() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let word = |rng: &mut fastrand::Rng| {
                [0, u64::MAX, rng.u64(..), !0 << rng.u32(..64), !0 >> rng.u32(..64)][rng.usize(..5)]
            };
            let (words, wanted) = ([(); 6].map(|()| word(&mut rng)), rng.usize(1..150));
            let is_free =
                |granule: usize| words.get(granule / 64).is_some_and(|word| word >> (granule % 64) & 1 == 1);
            let expected = (0..6 * 64).find(|&start| (start..start + wanted).all(is_free));
            let mut fit = FirstFit::new(wanted);
            let found = (0..).zip(words).find_map(|(page, free)| fit.search(PageNo(page), free));
            assert_eq!(found.map(|found| found.bits().start), expected);
            if let Some(found) = found {
                let masks = [0, 1, 2, 3, 4, 5].map(|page| found.mask_in(PageNo(page)));
                assert_eq!(masks.iter().map(|mask| mask.count_ones() as usize).sum::<usize>(), wanted);
                assert!(masks.iter().zip(words).all(|(mask, free)| mask & !free == 0));
            }
        }
    }
}
