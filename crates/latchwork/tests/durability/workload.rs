//! What a database should hold, and random commits that change it and the database alike.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use latchwork::testing::{TestOptions, checksum};
use latchwork::{Db, Durability, Options, Result};

use crate::disk::SimulatedDisk;

/// Its parents are missing at first.
pub const PATH: &str = "/srv/app/db";
pub const TABLES: [&str; 2] = ["short keys", "long keys"];
const KEYS: u16 = 600;

/// So small that a few commits wrap the ring, fill a segment, evict pages and bring a checkpoint.
pub fn options(disk: &SimulatedDisk) -> Options {
    let options = Options::new().cache_size(256 << 10).max_clients(8).log_sizes(64 << 10, 64 << 10);
    options.checkpoint_every(192 << 10).without_threads().disk(disk.shared())
}

pub fn open(disk: &SimulatedDisk) -> Result<Db> {
    disk.opening(|| options(disk).open(PATH))
}

/// Long keys make long separators, so that inner pages split and merge too.
pub fn key(table: usize, number: u16) -> Vec<u8> {
    let mut key = vec![b'k'; [2, 1500][table]];
    key.extend(number.to_be_bytes());
    key
}

/// Each table that exists, with its keys' numbers and checksums of their entries.
#[derive(Clone, Default, PartialEq)]
pub struct Contents([Option<BTreeMap<u16, u32>>; 2]);

fn digest(key: &[u8], value: &[u8]) -> u32 {
    checksum(value) ^ checksum(key).rotate_left(1)
}

impl Contents {
    pub fn read(db: &Db) -> Result<Self> {
        let (snapshot, mut contents) = (db.snapshot()?, Self::default());
        let listed = snapshot.tables()?;
        for (name, table) in TABLES.into_iter().zip(&mut contents.0) {
            *table = listed.iter().any(|listed| listed == name).then(BTreeMap::new);
            let mut entries = snapshot.iter(&db.table(name)?);
            while let Some((key, value)) = entries.next_ref().transpose()? {
                let number = key.last_chunk().map_or(u16::MAX, |&last| u16::from_be_bytes(last));
                table.get_or_insert_default().insert(number, digest(key, value));
            }
        }
        Ok(contents)
    }

    pub fn len(&self) -> usize {
        self.0.iter().flatten().map(BTreeMap::len).sum()
    }

    pub fn after(&self, commit: &Commit) -> Self {
        let mut contents = self.clone();
        match &commit.change {
            Change::Writes(writes) => {
                for (table, number, value) in writes {
                    match (value, &mut contents.0[*table]) {
                        (Some(value), entries) => {
                            entries
                                .get_or_insert_default()
                                .insert(*number, digest(&key(*table, *number), value));
                        }
                        (None, entries) => entries.iter_mut().for_each(|entries| _ = entries.remove(number)),
                    }
                }
            }
            Change::DeleteRange(table, numbers) => {
                contents.0[*table]
                    .iter_mut()
                    .for_each(|entries| entries.retain(|key, _| !numbers.contains(key)));
            }
            Change::DropTable(table) => contents.0[*table] = None,
        }
        contents
    }
}

enum Change {
    /// Each of another key.
    Writes(Vec<(usize, u16, Option<Vec<u8>>)>),
    DeleteRange(usize, Range<u16>),
    DropTable(usize),
}

pub struct Commit {
    change: Change,
    pub durability: Durability,
    /// A transaction first reads a key, so that it validates. A deletion is made under a snapshot, and
    /// scanned, so that its leaves are marked.
    reads: bool,
    /// Of what it puts. No test lasts so long.
    pub ttl: Option<Duration>,
}

fn bytes(rng: &mut Rng, lengths: Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(lengths)];
    rng.fill(&mut bytes);
    bytes
}

fn writes(rng: &mut Rng, count: Range<u16>, lengths: Range<usize>) -> Change {
    let (count, stride, table) = (rng.u16(count), rng.u16(1..4), rng.usize(..2));
    let first = rng.u16(..KEYS - count * stride);
    let write = |index| {
        let table = if rng.u8(..8) == 0 { 1 - table } else { table };
        (table, first + index * stride, (rng.u8(..6) > 0).then(|| bytes(rng, lengths.clone())))
    };
    Change::Writes((0..count).map(write).collect())
}

impl Commit {
    pub fn random(rng: &mut Rng) -> Self {
        let mut durability = if rng.bool() { Durability::Durable } else { Durability::Relaxed };
        let change = match rng.u8(..100) {
            0..25 => writes(rng, 1..2, 0..600),
            25..48 => writes(rng, 2..9, 0..500),
            // Values that share pages: of any size, and over a few keys with one size, which take each other's place.
            48..58 => writes(rng, 1..5, 900..12_000),
            58..66 => Change::Writes(vec![(0, rng.u16(..3), Some(bytes(rng, 2930..3040)))]),
            // Extents that are logged, and that are written once; the latter also over each other's pages.
            66..71 => writes(rng, 1..3, 12_000..34_000),
            71..76 => writes(rng, 1..4, 30_000..60_000),
            76..80 => Change::Writes(vec![(0, rng.u16(3..5), Some(bytes(rng, 20_000..60_000)))]),
            // Large commits, of many leaves.
            80..91 => writes(rng, 40..150, 100..500),
            91..99 => {
                let first = rng.u16(..KEYS);
                Change::DeleteRange(rng.usize(..2), first..first + rng.u16(1..KEYS))
            }
            _ => {
                durability = Durability::Durable;
                Change::DropTable(rng.usize(..2))
            }
        };
        Self { change, durability, reads: rng.u8(..3) == 0, ttl: None }
    }

    pub fn run(&self, db: &Db) -> Result<()> {
        let table = |index: usize| {
            let table = db.table(TABLES[index])?.with_durability(self.durability);
            self.ttl.map_or(Ok(table.clone()), |ttl| table.with_ttl(ttl))
        };
        let pinning_and_scanning = |index: usize, delete: &dyn Fn() -> Result<()>| {
            let _snapshot = self.reads.then(|| db.snapshot()).transpose()?;
            delete()?;
            // The commit has been made, whatever becomes of this.
            let _ = self.reads.then(|| table(index).map(|table| table.iter().count()));
            Ok(())
        };
        match &self.change {
            Change::Writes(writes) => match &writes[..] {
                [(index, number, Some(value))] => table(*index)?.put(key(*index, *number), value),
                [(index, number, None)] => table(*index)?.delete(key(*index, *number)),
                _ => {
                    let (tables, mut transaction) = ([table(0)?, table(1)?], db.begin()?);
                    transaction.set_durability(self.durability);
                    if self.reads {
                        transaction.get(&tables[0], key(0, 0))?;
                    }
                    for (index, number, value) in writes {
                        let (table, key) = (&tables[*index], key(*index, *number));
                        match value {
                            Some(value) => transaction.put(table, key, value)?,
                            None => transaction.delete(table, key)?,
                        }
                    }
                    transaction.commit()
                }
            },
            Change::DeleteRange(index, numbers) => pinning_and_scanning(*index, &|| {
                table(*index)?.delete_range(key(*index, numbers.start)..key(*index, numbers.end)).map(drop)
            }),
            Change::DropTable(index) => {
                pinning_and_scanning(*index, &|| db.drop_table(TABLES[*index]).map(drop))
            }
        }
    }
}
