//! What the holder of the turn has read, in shared memory, so that only its writers defer to it.
//!
//! Rules:
//! 1. It may hold keys that were not read, and never lacks one that was put in it.
//! 2. It only makes conflicts rarer, so it is read as it is being written, and every access is `Relaxed`.
//!
//! It touches only its own words.

use std::sync::atomic::Ordering::Relaxed;

use super::keys::PREFIX;
use crate::disk::format::checksum;
use crate::os::sync::{AtomicU32, AtomicU64};
use crate::shm::shared_struct;
use crate::tree::Span;

/// Keys are compared by so many words of their first bytes.
const KEY_WORDS: usize = 8;
const MOST_RANGES: usize = 64;
const BLOOM_WORDS: usize = 1024;

type ShortKey = [u64; KEY_WORDS];

shared_struct! {
    struct SharedRange {
        first: [AtomicU64; KEY_WORDS],
        last: [AtomicU64; KEY_WORDS],
        is_sparse: AtomicU32,
    }
}

shared_struct! {
    pub struct ReadFilter {
        count: AtomicU32,
        ranges: [SharedRange; MOST_RANGES],
        /// A Bloom filter, with two bits for each key that was read by itself.
        bloom: [AtomicU64; BLOOM_WORDS],
    }
}

/// From its first key to its last. If it `is_sparse`, it holds only those that are in the Bloom filter.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct KeyRange {
    is_sparse: bool,
    first: ShortKey,
    last: ShortKey,
}

/// How much more than was read a filter holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Breadth {
    Keys,
    Tables,
    Everything,
}

/// It sorts as its key does, or equal.
fn shorten(key: &[u8]) -> ShortKey {
    let mut bytes = [0; KEY_WORDS * 8];
    let len = key.len().min(bytes.len());
    bytes[..len].copy_from_slice(&key[..len]);
    std::array::from_fn(|word| u64::from_be_bytes(bytes.as_chunks().0[word]))
}

fn bloom_bits(key: &[u8]) -> [(usize, u64); 2] {
    let hash = u64::from(checksum(key)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    [hash >> 48, hash >> 32].map(|bits| (bits as usize / 64 % BLOOM_WORDS, 1 << (bits % 64)))
}

const _: () = assert!(PREFIX == 8, "a short key's first word is its table");

fn range_of(span: &Span, breadth: Breadth) -> KeyRange {
    let (first, last) = (shorten(&span.start), shorten(span.end.as_ref().unwrap_or(&span.start)));
    let whole =
        |table: Option<u64>, fill| std::array::from_fn(|word| table.filter(|_| word == 0).unwrap_or(fill));
    let table = (breadth == Breadth::Tables).then_some(first[0]);
    match breadth {
        Breadth::Keys => KeyRange { is_sparse: span.end.is_none(), first, last },
        _ => KeyRange { is_sparse: false, first: whole(table, 0), last: whole(table, u64::MAX) },
    }
}

/// Joins ranges until they fit: first those that must or may as well be, then those in one table, then any.
fn coalesce(mut ranges: Vec<KeyRange>) -> Vec<KeyRange> {
    ranges.sort_unstable();
    for round in 0..3 {
        ranges.dedup_by(|next, kept| {
            let is_same_table = next.first[0] == kept.first[0];
            let is_near =
                next.first <= kept.last || is_same_table && (kept.is_sparse || round == 1) || round == 2;
            let joins = next.is_sparse == kept.is_sparse && is_near;
            if joins {
                kept.last = kept.last.max(next.last);
            }
            joins
        });
        if ranges.len() <= MOST_RANGES {
            break;
        }
    }
    ranges
}

impl ReadFilter {
    pub fn clear(&self) {
        self.count.store(0, Relaxed);
        self.bloom.iter().for_each(|word| word.store(0, Relaxed));
    }

    pub fn add(&self, spans: &[Span], breadth: Breadth) {
        for span in spans.iter().filter(|span| span.end.is_none()) {
            bloom_bits(&span.start)
                .into_iter()
                .for_each(|(word, bit)| _ = self.bloom[word].fetch_or(bit, Relaxed));
        }
        let ranges =
            coalesce(self.ranges().chain(spans.iter().map(|span| range_of(span, breadth))).collect());
        for (shared, range) in self.ranges.iter().zip(&ranges) {
            let words = shared.first.iter().zip(range.first).chain(shared.last.iter().zip(range.last));
            words.for_each(|(word, value)| word.store(value, Relaxed));
            shared.is_sparse.store(range.is_sparse.into(), Relaxed);
        }
        self.count.store(ranges.len() as u32, Relaxed);
    }

    fn ranges(&self) -> impl Iterator<Item = KeyRange> {
        let load = |words: &[AtomicU64; KEY_WORDS]| words.each_ref().map(|word| word.load(Relaxed));
        self.ranges.iter().take(self.count.load(Relaxed) as usize).map(move |shared| KeyRange {
            is_sparse: shared.is_sparse.load(Relaxed) != 0,
            first: load(&shared.first),
            last: load(&shared.last),
        })
    }

    /// Whether it may hold a key from the first to the last of any of these.
    pub fn meets_any<'k>(&self, mut written: impl Iterator<Item = (&'k [u8], &'k [u8])>) -> bool {
        let ranges: Vec<_> = self.ranges().collect();
        written.any(|(first_key, last_key)| {
            let (first, last) = (shorten(first_key), shorten(last_key));
            let is_set = |(word, bit): (usize, u64)| self.bloom[word].load(Relaxed) & bit != 0;
            let passes_bloom = || first_key != last_key || bloom_bits(first_key).into_iter().all(is_set);
            ranges.iter().any(|range| {
                range.first <= last && first <= range.last && (!range.is_sparse || passes_bloom())
            })
        })
    }
}
