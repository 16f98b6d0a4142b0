//! Runs: the commits in one, and which objects hold which.
//!
//! ```text
//! body, for each commit:  offset u64, time u64, length u32, its entries
//! ```
//!
//! The offset and the time are differences from the last commit's in the run, modulo 2^64, so that they compress.

use std::cmp::Reverse;

use latchwork::replication::Mark;

use crate::object::BARE_SIZE;
use crate::store::Store;
use crate::{Result, names};

/// No object holds more runs.
pub const WIDEST_SPAN: u64 = 4096;
const FRAME_HEAD_LEN: usize = 20;

/// A run's body that is being written.
#[derive(Default)]
pub struct Frames {
    pub bytes: Vec<u8>,
    pub last: Mark,
}

impl Frames {
    pub fn push(&mut self, mark: Mark, entries: &[u8]) {
        self.bytes.extend(mark.offset.wrapping_sub(self.last.offset).to_le_bytes());
        self.bytes.extend(mark.time.wrapping_sub(self.last.time).to_le_bytes());
        self.bytes.extend((entries.len() as u32).to_le_bytes());
        self.bytes.extend_from_slice(entries);
        self.last = mark;
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.last = Mark::default();
    }
}

/// Takes the first commit off `body`, given the `last`, and returns its entries. `None` if it is cut short.
pub fn take_frame<'b>(body: &mut &'b [u8], last: &mut Mark) -> Option<&'b [u8]> {
    let head = body.split_off(..FRAME_HEAD_LEN)?;
    let number = |at: usize| head[at..].first_chunk().copied().map(u64::from_le_bytes);
    *last = Mark { offset: last.offset.wrapping_add(number(0)?), time: last.time.wrapping_add(number(8)?) };
    body.split_off(..u32::from_le_bytes(*head.last_chunk()?) as usize)
}

/// An object that holds runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub first: u64,
    pub last: u64,
    pub size: u64,
}

impl Span {
    pub fn name(&self) -> String {
        names::runs(self.first, self.last)
    }

    pub fn is_fence(&self) -> bool {
        self.size == BARE_SIZE
    }
}

/// By their first runs, and then the widest first. They may overlap.
#[derive(Default)]
pub struct Listing(pub Vec<Span>);

impl Listing {
    /// It has at least the objects that hold the run before `number`, or any later one.
    pub fn from(store: &Store, number: u64) -> Result<Self> {
        let after = number.checked_sub(WIDEST_SPAN + 1).map(|first| names::runs(first, first));
        let span = |(name, size): (String, u64)| {
            names::parse_runs(&name).map(|(first, last)| Span { first, last, size })
        };
        let mut spans: Vec<_> =
            store.list(names::RUNS, after.as_deref())?.into_iter().filter_map(span).collect();
        spans.sort_unstable_by_key(|span| (span.first, Reverse(span.last)));
        Ok(Self(spans))
    }

    /// Zero if there is none.
    pub fn last(&self) -> u64 {
        self.0.iter().map(|span| span.last).fold(0, u64::max)
    }

    /// The object with run `number` that goes on furthest, and is the widest of those.
    pub fn holding(&self, number: u64) -> Option<Span> {
        let earlier = &self.0[..self.0.partition_point(|span| span.first <= number)];
        let near = earlier.iter().rev().take_while(|span| span.first + WIDEST_SPAN > number);
        near.filter(|span| span.last >= number).max_by_key(|span| span.last).copied()
    }

    /// The first of the runs from `first` to `last` that no object holds.
    pub fn first_missing(&self, mut first: u64, last: u64) -> Option<u64> {
        while first <= last {
            let Some(span) = self.holding(first) else { return Some(first) };
            first = span.last + 1;
        }
        None
    }
}
