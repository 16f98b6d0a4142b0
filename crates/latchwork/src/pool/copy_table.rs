//! The copy table: which pages have a copy in the double-write file, and what has been written over each since.
//!
//! Copies come in *generations*. A generation is *closed* when the next begins, and is *retired* once the page
//! file has been synced after that. Its entries and its units are then free. So at most two are live.
//!
//! Rules:
//! 1. Entries come, go and change their generation only under the write-back latch.
//! 2. What an entry says of the page file changes only under the page's stripe, or with all writers kept out.
//! 3. Each change is one store, so a death leaves the table whole.
//!
//! It touches only its own words. A latch orders each access but a reader's, and the page's frame orders that:
//! an entry is stored before the frame is clean, and is loaded after the frame has been given up.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::PageId;
use super::double::PAGES_PER_UNIT;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::shm::shared_struct;

const WAYS: usize = 8;
pub type Bucket = [AtomicU64; WAYS];

/// All that is used until the pool has had to evict a dirty page. It holds any one batch of neighbours.
pub const FIRST_BUCKETS: usize = if cfg!(models) { 1 } else { 256 };
/// A full-sized table has entries for this many times the pool's frames, up to 4 GiB of pages.
const PAGES_PER_FRAME: usize = 64;
const MOST_BUCKETS: usize = if cfg!(models) { 2 } else { 1 << 16 };
const UNIT_WORDS: usize = (2 * MOST_BUCKETS * WAYS / PAGES_PER_UNIT).div_ceil(64);

pub fn buckets_for(frames: usize) -> usize {
    (frames * PAGES_PER_FRAME / WAYS).next_power_of_two().clamp(2 * FIRST_BUCKETS, MOST_BUCKETS)
}

shared_struct! {
    pub struct Generations {
        /// Twice the number of the open generation, less one while the one before it is live.
        phase: AtomicU64,
        /// Not zero once the whole table is in use.
        is_full_sized: AtomicU32,
        /// The most units that one generation has had.
        most_units: AtomicU32,
        /// The units of the even generation, and of the odd.
        units: [[AtomicU64; UNIT_WORDS]; 2],
    }
}

/// What the page file holds of a page that has a copy.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum InFile {
    /// What it held at its last sync.
    Synced,
    /// Anything: a write is under way, or has been cut short.
    Unknown,
    /// The block with this checksum, unless the kernel has failed to write that and has dropped it.
    Written(u32),
}

impl InFile {
    /// Whether an intact block with this checksum is the one that the file should hold.
    pub fn admits(self, sum: u32) -> bool {
        self == Self::Synced || self == Self::Written(sum)
    }
}

/// From the top: a checksum (32 bits), the page's number above its bucket's (29), the generation's parity, and
/// a state (2). Zero is no entry.
#[derive(Clone, Copy)]
struct Entry(u64);

impl Entry {
    const STATE: u64 = 3;
    const PARITY: u64 = 4;
    const TAG_SHIFT: u32 = 3;
    const TAG: u64 = u32::MAX as u64 & !(Self::PARITY | Self::STATE);

    fn tag(self) -> u64 {
        (self.0 & Self::TAG) >> Self::TAG_SHIFT
    }

    fn parity(self) -> usize {
        usize::from(self.0 & Self::PARITY != 0)
    }

    fn in_file(self) -> Option<InFile> {
        match self.0 & Self::STATE {
            0 => None,
            1 => Some(InFile::Synced),
            2 => Some(InFile::Unknown),
            _ => Some(InFile::Written((self.0 >> 32) as u32)),
        }
    }

    fn with_parity(self, parity: usize) -> Self {
        Self(self.0 & !Self::PARITY | (parity as u64 * Self::PARITY))
    }

    fn with(self, in_file: InFile) -> Self {
        let state = match in_file {
            InFile::Synced => 1,
            InFile::Unknown => 2,
            InFile::Written(sum) => 3 | u64::from(sum) << 32,
        };
        Self(self.0 & (Self::TAG | Self::PARITY) | state)
    }
}

#[derive(Clone, Copy)]
pub struct CopyTable<'a> {
    pub generations: &'a Generations,
    pub buckets: &'a [Bucket],
}

impl<'a> CopyTable<'a> {
    pub fn is_full_sized(self) -> bool {
        // Pairs with the release in `use_full_size`.
        self.generations.is_full_sized.load(Acquire) != 0
    }

    /// The table is empty, and all of it has space.
    pub fn use_full_size(self) {
        assert!(self.live_units().next().is_none(), "entries would be lost");
        // Pairs with the acquire in `is_full_sized`.
        self.generations.is_full_sized.store(1, Release);
    }

    fn in_use(self) -> &'a [Bucket] {
        if self.is_full_sized() { self.buckets } else { &self.buckets[..FIRST_BUCKETS] }
    }

    /// A page's bucket, and its tag there.
    fn place_of(self, id: PageId) -> (&'a Bucket, u64) {
        let buckets = self.in_use();
        let tag = id.0 >> buckets.len().trailing_zeros();
        (&buckets[(id.0 ^ scatter(tag)) as usize & (buckets.len() - 1)], tag)
    }

    fn find(self, id: PageId) -> Option<(&'a AtomicU64, Entry)> {
        let (bucket, tag) = self.place_of(id);
        let mut entries = bucket.iter().map(|word| (word, Entry(word.load(Relaxed))));
        entries.find(|(_, entry)| entry.0 != 0 && entry.tag() == tag)
    }

    fn open_parity(self) -> usize {
        self.generations.phase.load(Relaxed).div_ceil(2) as usize % 2
    }

    /// `None` if the page has no live copy.
    pub fn in_file(self, id: PageId) -> Option<InFile> {
        self.find(id)?.1.in_file()
    }

    /// Whether the page has a copy in the open generation, and so may be overwritten.
    pub fn has_open_copy(self, id: PageId) -> bool {
        self.find(id).is_some_and(|(_, entry)| entry.parity() == self.open_parity())
    }

    /// Notes a durable copy in the open generation. False if the page's bucket is full.
    pub fn add(self, id: PageId) -> bool {
        let (bucket, tag) = self.place_of(id);
        let new = Entry(tag << Entry::TAG_SHIFT).with(InFile::Synced);
        assert!(new.tag() == tag, "a page's number is too large for the copy table");
        let free = || Some((bucket.iter().find(|word| word.load(Relaxed) == 0)?, new));
        let Some((word, entry)) = self.find(id).or_else(free) else { return false };
        // An entry of the open generation may be a writer's just now.
        if word.load(Relaxed) == 0 || entry.parity() != self.open_parity() {
            word.store(entry.with_parity(self.open_parity()).0, Relaxed);
        }
        true
    }

    pub fn set_in_file(self, id: PageId, in_file: InFile) {
        let (word, entry) = self.find(id).expect("a page is overwritten with no copy of it");
        // Release keeps it in order with the write, for whoever follows our death.
        word.store(entry.with(in_file).0, Release);
    }

    pub fn remove(self, id: PageId) {
        self.find(id).inspect(|(word, _)| word.store(0, Relaxed));
    }

    /// Each page that has a live copy.
    pub fn entries(self) -> impl Iterator<Item = (PageId, InFile)> {
        let buckets = self.in_use();
        let id_of = move |index: u64, tag: u64| {
            PageId(
                tag << buckets.len().trailing_zeros() | (index ^ scatter(tag)) & (buckets.len() as u64 - 1),
            )
        };
        buckets.iter().zip(0..).flat_map(move |(bucket, index)| {
            let entries = bucket.iter().map(|word| Entry(word.load(Relaxed)));
            entries.filter_map(move |entry| Some((id_of(index, entry.tag()), entry.in_file()?)))
        })
    }

    // Units.

    fn live_words(self) -> impl Iterator<Item = (usize, u64)> {
        let [even, odd] = &self.generations.units;
        even.iter().zip(odd).map(|(even, odd)| even.load(Relaxed) | odd.load(Relaxed)).enumerate()
    }

    pub fn live_units(self) -> impl Iterator<Item = usize> {
        self.live_words().flat_map(set_bits)
    }

    pub fn live_unit_count(self) -> usize {
        self.live_words().map(|(_, word)| word.count_ones() as usize).sum()
    }

    /// The lowest `count` free units. `None` if the generations must be retired first.
    pub fn find_units(self, count: usize) -> Option<Vec<usize>> {
        // A pool that holds its data seldom writes a page twice, so its file keeps to one batch.
        let most_units =
            if self.is_full_sized() { 2 * self.buckets.len() * WAYS / PAGES_PER_UNIT } else { 0 };
        let free: Vec<_> =
            self.live_words().flat_map(|(index, word)| set_bits((index, !word))).take(count).collect();
        let has_room = free.len() == count && free.iter().all(|&unit| unit < most_units);
        (count == 0 || has_room || self.live_units().next().is_none()).then_some(free)
    }

    pub fn take_units(self, units: &[usize]) {
        let words = &self.generations.units[self.open_parity()];
        for unit in units {
            words[unit / 64].fetch_or(1 << (unit % 64), Relaxed);
        }
        let taken = words.iter().map(|word| word.load(Relaxed).count_ones()).sum();
        self.generations.most_units.fetch_max(taken, Relaxed);
    }

    /// About the most pages that have been copied for one checkpoint.
    pub fn most_pages(self) -> usize {
        self.generations.most_units.load(Relaxed) as usize * PAGES_PER_UNIT
    }

    // Generations.

    /// It is a hint, unless the sync latch is held.
    pub fn generations_retired(self) -> u64 {
        self.generations.phase.load(Relaxed) / 2
    }

    pub fn has_closed_generation(self) -> bool {
        self.generations.phase.load(Relaxed) % 2 == 1
    }

    /// Nobody is writing in place.
    pub fn close_generation(self) {
        assert!(!self.has_closed_generation(), "three generations are live");
        self.generations.phase.fetch_add(1, Relaxed);
    }

    /// The page file has been synced since it was closed.
    pub fn retire_closed_generation(self) {
        assert!(self.has_closed_generation(), "the open generation is retired");
        let closed = 1 - self.open_parity();
        let is_closed = |word: &&AtomicU64| match Entry(word.load(Relaxed)) {
            Entry(0) => false,
            entry => entry.parity() == closed,
        };
        // Releases keep these in order, for whoever follows our death.
        self.in_use().as_flattened().iter().filter(is_closed).for_each(|word| word.store(0, Release));
        self.generations.units[closed].iter().for_each(|word| word.store(0, Release));
        self.generations.phase.fetch_add(1, Release);
    }
}

/// Keeps pages that lie a multiple of the table's size apart from sharing a bucket.
fn scatter(tag: u64) -> u64 {
    tag.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}

/// The numbers of the set bits in one word of a bitmap.
fn set_bits((index, word): (usize, u64)) -> impl Iterator<Item = usize> {
    let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(move |rest| index * 64 + rest.trailing_zeros() as usize)
}
