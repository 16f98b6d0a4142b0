//! The store against a `BTreeMap`, with a pool and a ring so small that it splits, evicts, wraps,
//! takes checkpoints and reopens all the time.

mod support;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::Path;

use fastrand::Rng;
use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Iter, Options, Snapshot, Table};

type Map = BTreeMap<Vec<u8>, Vec<u8>>;
type Bounds = (Bound<Vec<u8>>, Bound<Vec<u8>>);
const NAMES: [&str; 3] = ["a", "b", "c"];

struct Run {
    rng: Rng,
    /// Each run has its own mix of key lengths, value lengths and key counts.
    key_padding: usize,
    key_count: u32,
    longest_value: usize,
    db: Db,
    tables: Vec<Table>,
    oracle: [Map; 3],
    snapshots: Vec<(Snapshot, [Map; 3])>,
}

fn open(path: &Path, seed: u64) -> (Db, Vec<Table>) {
    let options = Options::new().durability(Durability::Relaxed).cache_size(256 << 10);
    let options = options.log_sizes(128 << 10, 256 << 10).checkpoint_every(1 << 20);
    let options = if seed % 3 == 1 { options.most_small_writes(2) } else { options };
    let db = if seed % 2 == 1 { options } else { options.without_threads() }.open(path).unwrap();
    let tables = NAMES.iter().map(|name| db.table(name).unwrap()).collect();
    (db, tables)
}

fn in_bounds<'a>(
    map: &'a Map,
    bounds: &'a Bounds,
) -> impl DoubleEndedIterator<Item = (&'a Vec<u8>, &'a Vec<u8>)> {
    map.iter().filter(|(key, _)| std::ops::RangeBounds::contains(bounds, *key))
}

impl Run {
    fn key(&mut self) -> Vec<u8> {
        let number = if self.rng.u8(..5) == 0 { self.rng.u32(..3) } else { self.rng.u32(..self.key_count) };
        let padding = vec![b'p'; self.key_padding];
        match number % 7 {
            _ if number == 0 => Vec::new(),
            0 => [&number.to_be_bytes()[..], &padding].concat(),
            1 => vec![255; number as usize % 5],
            2 => vec![0; number as usize % 6],
            _ => [&padding, &number.to_be_bytes()[..]].concat(),
        }
    }

    fn value(&mut self) -> Vec<u8> {
        let len = match self.rng.u8(..100) {
            0 => self.rng.usize(..self.longest_value),
            1..10 => self.rng.usize(..2100),
            10..20 => 0,
            _ => self.rng.usize(..120),
        };
        let mut value = vec![0; len];
        self.rng.fill(&mut value);
        value
    }

    fn bounds(&mut self) -> Bounds {
        let mut bound = || match self.rng.u8(..5) {
            0 => Bound::Unbounded,
            1 | 2 => Bound::Included(self.key()),
            _ => Bound::Excluded(self.key()),
        };
        (bound(), bound())
    }

    /// Consumes `actual` from one end or both.
    fn compare(&mut self, mut actual: Iter, map: &Map, bounds: &Bounds) {
        let (mut expected, backwards) = (in_bounds(map, bounds), self.rng.u8(..3));
        for _ in 0..self.rng.usize(1..400) {
            let (actual, expected) = match self.rng.u8(..2) < backwards {
                true => (actual.next_back(), expected.next_back()),
                false => (actual.next(), expected.next()),
            };
            assert!(actual.transpose().unwrap() == expected.map(|(key, value)| (key.clone(), value.clone())));
        }
    }

    fn transaction(&mut self) {
        let (mut transaction, mut oracle) = (self.db.begin().unwrap(), self.oracle.clone());
        let length = match self.rng.u8(..64) {
            0 => 2000,
            1..8 => 300,
            _ => self.rng.usize(..8),
        };
        // An iterator that the transaction goes on writing under.
        let mut early = None;
        for _ in 0..length {
            let (index, key) = (self.rng.usize(..3), self.key());
            let table = self.tables[index].clone();
            match self.rng.u8(..40) {
                0 => {
                    let bounds = self.bounds();
                    self.compare(transaction.range(&table, bounds.clone()), &oracle[index], &bounds);
                }
                1 if self.rng.u8(..4) == 0 => {
                    let new = (transaction.iter(&table), oracle[index].clone());
                    if let Some((entries, map)) = early.replace(new) {
                        self.compare(entries, &map, &(Bound::Unbounded, Bound::Unbounded));
                    }
                }
                1..6 => assert!(transaction.get(&table, &key).unwrap().as_ref() == oracle[index].get(&key)),
                6..16 => {
                    transaction.delete(&table, &key).unwrap();
                    oracle[index].remove(&key);
                }
                _ => {
                    let value = self.value();
                    transaction.put(&table, &key, &value).unwrap();
                    oracle[index].insert(key, value);
                }
            }
        }
        if self.rng.u8(..8) > 0 {
            transaction.commit().unwrap();
            self.oracle = oracle;
        }
    }

    fn step(&mut self) {
        let (index, key) = (self.rng.usize(..3), self.key());
        let table = self.tables[index].clone();
        match self.rng.u16(..1000) {
            0 => {
                self.db.drop_table(NAMES[index]).unwrap();
                self.oracle[index].clear();
                assert!(!self.db.tables().unwrap().contains(&NAMES[index].to_string()));
            }
            1..3 => {
                let bounds = self.bounds();
                let doomed: Vec<_> =
                    in_bounds(&self.oracle[index], &bounds).map(|(key, _)| key.clone()).collect();
                assert_eq!(table.delete_range(bounds).unwrap(), doomed.len() as u64);
                doomed.iter().for_each(|key| drop(self.oracle[index].remove(key)));
            }
            3..5 => self.db.reclaim().unwrap(),
            5..25 if self.snapshots.len() < 12 => {
                self.snapshots.push((self.db.snapshot().unwrap(), self.oracle.clone()))
            }
            5..30 if self.rng.u8(..20) == 0 => self.snapshots.clear(),
            5..60 if !self.snapshots.is_empty() => {
                let (snapshot, oracle) = self.snapshots.swap_remove(self.rng.usize(..self.snapshots.len()));
                assert!(snapshot.get(&table, &key).unwrap().as_ref() == oracle[index].get(&key));
                let bounds = self.bounds();
                self.compare(snapshot.range(&table, bounds.clone()), &oracle[index], &bounds);
                self.snapshots.extend((self.rng.u8(..3) > 0).then_some((snapshot, oracle)));
            }
            5..80 => {
                let (bounds, map) = (self.bounds(), std::mem::take(&mut self.oracle[index]));
                self.compare(table.range(bounds.clone()), &map, &bounds);
                self.oracle[index] = map;
            }
            80..100 => self.transaction(),
            100..250 => assert!(table.get(&key).unwrap().as_ref() == self.oracle[index].get(&key)),
            250..450 => {
                table.delete(&key).unwrap();
                self.oracle[index].remove(&key);
            }
            _ => {
                let value = self.value();
                table.put(&key, &value).unwrap();
                self.oracle[index].insert(key, value);
            }
        }
    }

    fn verify(&self) {
        for (table, map) in self.tables.iter().zip(&self.oracle) {
            assert!(table.iter().collect::<Result<Map, _>>().unwrap() == *map);
            assert!(map.is_empty() || self.db.tables().unwrap().contains(&table.name().to_string()));
        }
        let report = self.db.check().unwrap();
        assert_eq!(report.problems, [""; 0]);
        assert_eq!(report.entries, self.oracle.iter().map(|map| map.len() as u64).sum::<u64>());
    }
}

fn run(seed: u64) {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(seed));
    let (db, tables) = open(directory.path(), seed);
    let mut run = Run {
        key_padding: [0, 12, 300, 1996][seed as usize % 4],
        key_count: [30, 400, 3000][rng.usize(..3)],
        longest_value: [3000, 40_000, 200_000][rng.usize(..3)],
        rng,
        db,
        tables,
        oracle: Default::default(),
        snapshots: Vec::new(),
    };
    for _ in 0..3 {
        (0..3000).for_each(|_| run.step());
        run.verify();
        assert!(run.db.stats().unwrap().checkpoints > 0);
        run.snapshots.clear();
        run.tables.clear();
        run.db.close().unwrap();
        (run.db, run.tables) = open(directory.path(), seed);
        run.verify();
    }
    NAMES.iter().for_each(|name| _ = run.db.drop_table(name).unwrap());
    run.db.reclaim().unwrap();
    let report = run.db.check().unwrap();
    assert!(report.is_ok());
    assert!(report.pages - report.free_pages <= 4, "an empty database keeps pages: {report:?}");
}

#[test]
fn store_behaves_as_a_btreemap() {
    support::seeds(support::sized(8, 400)).for_each(run);
}
