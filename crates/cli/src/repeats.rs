//! Counts the keys that occur more than once, in memory that does not grow with their number.
//!
//! Keys are reduced to 128-bit hashes, which are sorted in runs, spilled to a nameless file, and
//! merged at the end.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

type Hash = [u8; 16];

/// 2 MiB of hashes.
const RUN_LENGTH: usize = 1 << 17;

#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub distinct: u64,
    pub repeated: u64,
}

pub struct Repeats {
    directory: PathBuf,
    run_length: usize,
    run: Vec<Hash>,
    spill: Option<File>,
    spilled_runs: usize,
}

impl Repeats {
    /// Spills to the filesystem of `directory`, since the one for temporary files may be RAM.
    pub fn new(directory: &Path) -> Self {
        Self {
            directory: directory.into(),
            run_length: RUN_LENGTH,
            run: Vec::new(),
            spill: None,
            spilled_runs: 0,
        }
    }

    fn is_full(&self) -> bool {
        self.run.len() == self.run_length
    }

    pub fn add(&mut self, key: &[u8]) -> io::Result<()> {
        if self.is_full() {
            sort(&mut self.run);
            let spill = match &mut self.spill {
                Some(spill) => spill,
                none => none.insert(tempfile::tempfile_in(&self.directory)?),
            };
            spill.write_all(self.run.as_flattened())?;
            self.spilled_runs += 1;
            self.run.clear();
        }
        let mut hasher = DefaultHasher::new();
        hasher.write(key);
        let high = hasher.finish();
        hasher.write_u8(0);
        self.run.push((u128::from(high) << 64 | u128::from(hasher.finish())).to_ne_bytes());
        Ok(())
    }

    pub fn tally(mut self) -> io::Result<Tally> {
        sort(&mut self.run);
        let block = (self.run_length / (self.spilled_runs + 1)).max(16);
        let spilled = (0..self.spilled_runs).map(|index| Run {
            loaded: Vec::new().into_iter(),
            on_disk: index * self.run_length..(index + 1) * self.run_length,
        });
        let mut runs: Vec<_> = spilled.collect();
        runs.push(Run { loaded: self.run.into_iter(), on_disk: 0..0 });

        let mut heads = BinaryHeap::new();
        for (index, run) in runs.iter_mut().enumerate() {
            heads.extend(run.next(self.spill.as_ref(), block)?.map(|hash| Reverse((hash, index))));
        }
        let mut tally = Tally::default();
        let (mut previous, mut copies) = (None, 0u64);
        while let Some(Reverse((hash, index))) = heads.pop() {
            copies = if previous == Some(hash) { copies + 1 } else { 1 };
            previous = Some(hash);
            tally.distinct += u64::from(copies == 1);
            tally.repeated += u64::from(copies == 2);
            let next = runs[index].next(self.spill.as_ref(), block)?;
            heads.extend(next.map(|hash| Reverse((hash, index))));
        }
        Ok(tally)
    }
}

fn sort(run: &mut [Hash]) {
    run.sort_unstable_by_key(|&hash| u128::from_ne_bytes(hash));
}

struct Run {
    loaded: std::vec::IntoIter<Hash>,
    /// The part that is still in the file, counted in hashes.
    on_disk: std::ops::Range<usize>,
}

impl Run {
    fn next(&mut self, spill: Option<&File>, block: usize) -> io::Result<Option<u128>> {
        if let Some(spill) = spill
            && self.loaded.len() == 0
        {
            let mut hashes = vec![Hash::default(); block.min(self.on_disk.len())];
            let offset = self.on_disk.start * size_of::<Hash>();
            spill.read_exact_at(hashes.as_flattened_mut(), offset as u64)?;
            self.on_disk.start += hashes.len();
            self.loaded = hashes.into_iter();
        }
        Ok(self.loaded.next().map(u128::from_ne_bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tally_is_exact_however_the_keys_fall_into_runs() {
        for run_length in [1, 7, 100, 1300, RUN_LENGTH] {
            let mut repeats = Repeats { run_length, ..Repeats::new(&std::env::temp_dir()) };
            for key in (0..1000).chain(0..200).chain(0..100) {
                repeats.add(key.to_string().as_bytes()).unwrap();
            }
            assert_eq!(repeats.tally().unwrap(), Tally { distinct: 1000, repeated: 200 });
        }
    }
}
