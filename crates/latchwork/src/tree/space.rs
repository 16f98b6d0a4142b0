//! Which pages are in use: the allocation maps, and finding free pages in them.
//!
//! The file is groups of one map and the 65,280 pages that it covers. A map holds its kind, at
//! offset 8 the count of maps (u32; in the first only), and from offset 16 one bit for each page.
//! A bit changes in the same step that links or unlinks its page, so no crash leaks one.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::gate::Writer;
use super::step::{Step, Want};
use super::{Access, kind, overflow};
use crate::disk::format::{read, write};
use crate::os::kill_point;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::pool::{Era, Heat, PAGE_SIZE, Page, PageId};
use crate::shm::shared_struct;
use crate::{Error, Result};

pub const MAP_COUNT: usize = 8;
pub const BITS_AT: usize = 16;
/// The pages that one map covers.
pub const GROUP: usize = (PAGE_SIZE - BITS_AT) * 8;
/// A record names a page in 32 bits.
const MOST_MAPS: u32 = u32::MAX / (GROUP as u32 + 1) - 3;

/// A page's number among those that maps cover, so that a run of numbers can span a map.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub struct PageNo(pub u32);

impl PageNo {
    pub const ROOT: Self = Self(0);

    #[inline]
    pub fn id(self) -> PageId {
        PageId(u64::from(self.0) + u64::from(self.0 / GROUP as u32) + 1)
    }

    /// `None` for a map.
    pub fn of(id: PageId) -> Option<Self> {
        let group = id.0 / (GROUP as u64 + 1);
        (id != map_id(group as u32)).then(|| Self((id.0 - group - 1) as u32))
    }
}

pub fn map_id(map: u32) -> PageId {
    PageId(u64::from(map) * (GROUP as u64 + 1))
}

/// A run of pages.
#[derive(Clone, Copy)]
pub struct Extent {
    pub first: PageNo,
    pub count: u32,
}

impl Extent {
    pub fn one(page: PageNo) -> Self {
        Self { first: page, count: 1 }
    }

    pub fn for_value(first: PageNo, len: usize) -> Self {
        Self { first, count: overflow::pages_for(len) }
    }

    fn numbers(self) -> Range<u32> {
        self.first.0..self.first.0.saturating_add(self.count)
    }

    pub fn pages(self) -> impl Iterator<Item = PageNo> {
        self.numbers().map(PageNo)
    }

    /// From its first page to its last, with any map between them.
    fn ids(self) -> Range<PageId> {
        self.first.id()..PageId(PageNo(self.numbers().end - 1).id().0 + 1)
    }

    /// Each map that covers some of it, with the bits there.
    pub fn in_maps(self) -> impl Iterator<Item = (PageId, Range<usize>)> {
        let Range { start, end } = self.numbers();
        let (start, end) = (start as usize, end as usize);
        (start / GROUP..end.div_ceil(GROUP)).map(move |map| {
            let base = map * GROUP;
            (map_id(map as u32), start.max(base) - base..end.min(base + GROUP) - base)
        })
    }
}

/// Pages that looked free, and were given space in the file.
#[derive(Clone, Copy)]
pub struct Vacancy {
    pub extent: Extent,
    era: Era,
}

impl Vacancy {
    /// Whether the pages still have their space, or could be given it again. The caller holds their
    /// maps, so nobody gives it back from here on.
    pub fn has_space(self, access: Access<'_>) -> bool {
        self.era.lasts_until(access.pages().era()) || access.pages().claim(self.extent.ids()).is_ok()
    }
}

pub fn format_first_map(page: &mut Page) {
    page[0] = kind::MAP;
    write(page, MAP_COUNT, 1u32);
    set_bits(page, 0..1, true);
}

pub fn is_set(map: &Page, bit: usize) -> bool {
    map[BITS_AT + bit / 8] & 1 << (bit % 8) != 0
}

pub fn are_free(map: &Page, mut bits: Range<usize>) -> bool {
    bits.all(|bit| !is_set(map, bit))
}

pub fn set_bits(map: &mut Page, bits: Range<usize>, allocated: bool) -> Option<()> {
    for bit in (bits.end <= GROUP).then_some(bits)? {
        let (byte, mask) = (&mut map[BITS_AT + bit / 8], 1 << (bit % 8));
        *byte = if allocated { *byte | mask } else { *byte & !mask };
    }
    Some(())
}

shared_struct! {
    /// Relaxed throughout: these are hints, and the maps decide.
    pub struct Space {
        /// Where to begin looking for a run of 1, 2 to 3, 4 to 7 … pages.
        search_from: [AtomicU32; 18],
        /// Pages freed, less pages allocated, since space was last given back.
        pub loose: AtomicU64,
    }
}

impl Space {
    pub fn note(&self, extent: Extent, allocated: bool) {
        let count = u64::from(extent.count);
        if allocated {
            let _ = self
                .loose
                .fetch_update(Relaxed, Relaxed, |loose| (loose > 0).then(|| loose.saturating_sub(count)));
        } else {
            self.loose.fetch_add(count, Relaxed);
            for from in &self.search_from {
                from.fetch_min(extent.first.0, Relaxed);
            }
        }
    }

    /// Has searches begin at the start again, since a hint can pass a free page by.
    pub fn forget_hints(&self) {
        self.search_from.iter().for_each(|from| from.store(0, Relaxed));
    }
}

impl Access<'_> {
    pub(super) fn map_count(self) -> Result<u32> {
        loop {
            let first = self.pages().glance(map_id(0), Heat::Warm)?;
            let (kind, count) = (first.view().u8_at(0), first.view().u32_at(MAP_COUNT));
            if first.is_valid() {
                let sound = kind == kind::MAP && (1..=MOST_MAPS).contains(&count);
                return if sound { Ok(count) } else { Err(self.malformed(first.id)) };
            }
        }
    }

    /// How many pages the file spans, maps included, and how many of those are free.
    pub fn page_counts(self) -> Result<(u64, u64)> {
        let (mut spanned, mut used, mut map) = (0, 0, [0; PAGE_SIZE]);
        for number in 0..self.map_count()? {
            self.copy_surely(map_id(number), Heat::Warm, &mut map)?;
            let words = map[BITS_AT..].as_chunks::<8>().0.iter().map(|&word| u64::from_le_bytes(word));
            used += 1 + words.clone().map(|word| u64::from(word.count_ones())).sum::<u64>();
            let last = words.enumerate().rfind(|&(_, word)| word != 0);
            spanned = map_id(number).0
                + 1
                + last.map_or(0, |(at, word)| (at as u64 + 1) * 64 - u64::from(word.leading_zeros()));
        }
        Ok((spanned, spanned - used))
    }
}

impl Writer<'_> {
    /// Room for a run of `count` pages. `None` if the step must be tried again.
    pub(super) fn find_free(self, count: u32) -> Result<Option<Vacancy>> {
        let hint = &self.tree.state.space.search_from[count.ilog2().min(17) as usize];
        let (from, maps) = (hint.load(Relaxed), self.map_count()?);
        // Nothing read here is validated: `Step::allocate` has the last word.
        let mut run = from..from;
        for map in from / GROUP as u32..maps {
            let view = self.pages().glance(map_id(map), Heat::Warm)?.view();
            let base = map * GROUP as u32;
            while run.end < base + GROUP as u32 {
                let bit = run.end - base;
                let (word, left) =
                    (view.u64_at(BITS_AT + bit as usize / 64 * 8) >> (bit % 64), 64 - bit % 64);
                if word & 1 == 1 {
                    let next = run.end + word.trailing_ones();
                    run = next..next;
                    continue;
                }
                run.end += word.trailing_zeros().min(left);
                if run.len() >= count as usize {
                    if run.start >= from + 64 {
                        let _ = hint.compare_exchange(from, run.start, Relaxed, Relaxed);
                    }
                    let (extent, era) = (Extent { first: PageNo(run.start), count }, self.pages().era());
                    self.pages().claim(extent.ids())?;
                    kill_point!("tree.claimed");
                    return Ok(Some(Vacancy { extent, era }));
                }
            }
        }
        self.add_map(maps).map(|()| None)
    }

    fn add_map(self, maps: u32) -> Result<()> {
        if maps >= MOST_MAPS {
            return Err(Error::limit(
                self.client.region.path(),
                1 << 45,
                "the database is full; the limit is 32 TiB".into(),
            ));
        }
        let id = map_id(maps);
        self.pages().claim(id..PageId(id.0 + 1))?;
        let wants =
            [Want::from(&self.pages().glance(map_id(0), Heat::Warm)?), self.want_blank_id(id, Heat::Warm)?];
        let mut step = Step::new(self);
        if step.latch(&wants)? && read::<u32>(step.page(0), MAP_COUNT) == maps {
            step.change(0).1.maps(maps + 1);
            step.change(1).1.image([&[kind::MAP], &[]], &[]);
            step.commit()?;
        }
        Ok(())
    }
}
