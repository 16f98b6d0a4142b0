//! Log records that can be checked on their own.

use std::collections::BTreeMap;

use latchwork::log::{Log, Lsn, Options};

use crate::support::{HANG, Site};

pub const SMALLEST: usize = 64 << 10;
/// The longest record that is no chain, in the smallest ring.
pub const UNCHAINED: usize = SMALLEST / 4;

/// The smallest ring and segments, so that both wrap soon.
pub fn small() -> Options {
    Options::new().ring_size(SMALLEST).segment_size(SMALLEST as u64).timeout(HANG)
}

pub fn open(site: &Site) -> Log {
    small().open(site.path("log")).unwrap()
}

/// `len` bytes that depend on `seed`, and repeat at no power of two.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut unit = vec![0; len.min(1021)];
    fastrand::Rng::with_seed(seed).fill(&mut unit);
    let mut bytes = unit.repeat(len.div_ceil(1021));
    bytes.truncate(len);
    bytes
}

/// A writer's record of this number: most are short, and a few are chains.
pub fn record(writer: u64, number: u64) -> Vec<u8> {
    let name = writer << 32 | number;
    let mut random = fastrand::Rng::with_seed(name);
    let longest = [100_000, UNCHAINED, 2000, 2000].get(random.usize(..40)).copied().unwrap_or(100);
    [&name.to_le_bytes()[..], &noise(name, random.usize(..longest))].concat()
}

/// How many records of each writer have been read.
#[derive(Default)]
pub struct Counts(BTreeMap<u64, u64>);

impl Counts {
    /// Checks that `bytes` is the next record of its writer.
    pub fn add(&mut self, bytes: &[u8]) {
        let writer = u64::from_le_bytes(*bytes.first_chunk().unwrap()) >> 32;
        let count = self.0.entry(writer).or_default();
        assert!(bytes == record(writer, *count), "writer {writer}'s record {count} is lost or wrong");
        *count += 1;
    }

    pub fn of(&self, writer: u64) -> u64 {
        self.0.get(&writer).copied().unwrap_or(0)
    }

    pub fn read(log: &Log) -> Self {
        let mut counts = Self::default();
        everything(log).iter().for_each(|(_, bytes)| counts.add(bytes));
        counts
    }
}

/// Syncs, and reads the whole log.
pub fn everything(log: &Log) -> Vec<(Lsn, Vec<u8>)> {
    log.sync().unwrap();
    let records: Vec<_> = log.read_from(log.start().unwrap()).unwrap().map(Result::unwrap).collect();
    assert!(records.is_sorted_by(|before, after| before.0 < after.0));
    records
}

/// The records as text, for logs of short words.
pub fn words(log: &Log) -> String {
    everything(log)
        .into_iter()
        .map(|(_, bytes)| String::from_utf8(bytes).unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}
