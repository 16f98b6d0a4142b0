//! What the tests store, and how they see that it is there.

use std::fs;
use std::path::Path;

use latchwork::latch::Shared;
use latchwork::log::Log;
use latchwork::pool::Pool;
use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Error, Options, Result, Table};

use crate::host::{apart, die};
use crate::support::fork::{expect_killed, fork};
use crate::support::steps::assert_sound;
use crate::support::wait_until;

pub const LOCK: &str = "latchwork.lock";
pub const DURABILITIES: [Durability; 2] = [Durability::Durable, Durability::Relaxed];

/// Where a database's shared memory lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Region {
    InRam,
    Beside,
}

pub const REGIONS: [Region; 2] = [Region::InRam, Region::Beside];

impl Region {
    /// Small, so that a region on disk is quick to make.
    pub fn options(self) -> Options {
        small().region_in_directory(self == Self::Beside)
    }
}

/// A few megabytes of writes take such a database through new segments, evictions and checkpoints.
pub fn small() -> Options {
    let options = Options::new().cache_size(512 << 10).max_clients(64);
    options.log_sizes(256 << 10, 256 << 10).checkpoint_every(512 << 10)
}

pub fn relaxed() -> Options {
    Options::new().durability(Durability::Relaxed)
}

pub fn try_open(path: &Path, options: &Options) -> Result<(Db, Table)> {
    let db = options.open(path)?;
    let table = db.table("main")?;
    Ok((db, table))
}

#[track_caller]
pub fn open(path: &Path, options: &Options) -> (Db, Table) {
    try_open(path, options).unwrap()
}

pub fn close((db, table): (Db, Table)) -> Result<()> {
    drop(table);
    db.close()
}

pub fn key(prefix: &str, number: u64) -> String {
    format!("{prefix} {number:06}")
}

/// A kilobyte that names its key.
pub fn value(key: &str) -> Vec<u8> {
    format!("<{key}>").bytes().cycle().take(1000).collect()
}

pub fn put(table: &Table, prefix: &str, number: u64) -> Result<()> {
    let key = key(prefix, number);
    table.put(&key, value(&key))
}

#[track_caller]
pub fn put_many(table: &Table, prefix: &str, count: u64) {
    for number in 0..count {
        put(table, prefix, number).unwrap();
    }
}

/// Puts up to `count` entries. Returns how many were acknowledged, and the error that ended it.
pub fn put_until_error(table: &Table, prefix: &str, count: u64) -> (u64, Option<Error>) {
    let failure = (0..count).find_map(|number| Some((number, put(table, prefix, number).err()?)));
    failure.map_or((count, None), |(number, error)| (number, Some(error)))
}

/// Puts about that many megabytes, in large values.
#[track_caller]
pub fn put_megabytes(table: &Table, megabytes: u64) {
    let table = table.with_durability(Durability::Relaxed);
    for number in 0..10 * megabytes {
        table.put(key("bulk", number), vec![number as u8; 100_000]).unwrap();
    }
}

#[track_caller]
pub fn assert_has(table: &Table, prefix: &str, count: u64) {
    let is_there = |key: &String| table.get(key).unwrap() == Some(value(key));
    let missing: Vec<_> = (0..count).map(|number| key(prefix, number)).filter(|key| !is_there(key)).collect();
    assert!(missing.is_empty(), "{} of {count} commits are lost, from {:?} on", missing.len(), missing[0]);
}

/// Opens the database anew, and finds it sound and with that many entries of each prefix.
#[track_caller]
pub fn assert_holds(path: &Path, entries: &[(&str, u64)]) {
    let (db, table) = open(path, &small().create(false));
    for &(prefix, count) in entries {
        assert_has(&table, prefix, count);
    }
    assert_sound(&db);
}

#[track_caller]
pub fn assert_says(error: &Error, words: &str) {
    assert!(error.to_string().contains(words), "the error does not say {words:?}: {error}");
}

/// Whether the entry is in the log or the data file, and not only in shared memory.
pub fn is_in_files(path: &Path, prefix: &str, number: u64) -> bool {
    let needle = format!("<{}>", key(prefix, number));
    let entries = fs::read_dir(path).unwrap().map(Result::unwrap);
    let mut files = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with(LOCK));
    // A segment may be recycled as we look.
    files.any(|file| String::from_utf8_lossy(&fs::read(file.path()).unwrap_or_default()).contains(&needle))
}

#[track_caller]
pub fn wait_until_in_files(path: &Path, prefix: &str, number: u64) {
    wait_until(&format!("{} is in the files", key(prefix, number)), || is_in_files(path, prefix, number));
}

/// What [`crash`] acknowledges.
pub const CRASHED: [(&str, u64); 2] = [("synced", 20), ("unsynced", 50)];

/// Has a process `prepare` itself, and be killed with commits that only its region holds.
pub fn crash(path: &Path, options: &Options, prepare: impl FnOnce()) {
    expect_killed(fork(|| {
        prepare();
        let (db, table) = open(path, &options.clone().durability(Durability::Relaxed).without_threads());
        let [(synced, synced_count), (unsynced, unsynced_count)] = CRASHED;
        put_many(&table, synced, synced_count);
        db.sync().unwrap();
        put_many(&table, unsynced, unsynced_count);
        assert!(!is_in_files(path, unsynced, unsynced_count - 1));
        die();
    }));
}

/// Makes a closed database with the entries of `OLD`.
pub fn make(path: &Path, options: &Options) {
    apart(|| put_many(&open(path, &options.clone().durability(Durability::Relaxed)).1, OLD.0, OLD.1));
}

pub const OLD: (&str, u64) = ("old", 30);

/// One of the four things that a program can open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    Store,
    Log,
    Pool,
    Latch,
}

pub const LAYERS: [Layer; 4] = [Layer::Store, Layer::Log, Layer::Pool, Layer::Latch];

/// A count that is kept in one of the layers.
pub enum Tally {
    Store(Db, Table),
    Log(Log),
    Pool(Pool),
    Latch(Shared<u64>),
}

impl Layer {
    pub fn open(self, path: &Path) -> Result<Tally> {
        Ok(match self {
            Self::Store => try_open(path, &Options::new()).map(|(db, table)| Tally::Store(db, table))?,
            Self::Log => Tally::Log(Log::open(path)?),
            Self::Pool => Tally::Pool(Pool::open(path)?),
            Self::Latch => Tally::Latch(Shared::open(path)?),
        })
    }

    #[track_caller]
    pub fn count_at(self, path: &Path) -> u64 {
        self.open(path).unwrap().count().unwrap()
    }
}

impl Tally {
    /// Adds one, as durably as the layer can.
    pub fn add(&self) -> Result<()> {
        match self {
            Self::Store(_, table) => table.add("count", 1).map(drop),
            Self::Log(log) => log.sync_to(log.append(b"one more")?),
            Self::Pool(pool) => pool.allocate().map(drop).and_then(|()| pool.flush()),
            Self::Latch(count) => count.write().map(|mut count| *count += 1),
        }
    }

    pub fn count(&self) -> Result<u64> {
        match self {
            Self::Store(_, table) => Ok(table.add("count", 0)? as u64),
            Self::Log(log) => log.read_from(log.start()?)?.try_fold(0, |count, next| next.map(|_| count + 1)),
            Self::Pool(pool) => pool.page_count(),
            Self::Latch(count) => count.read().map(|count| *count),
        }
    }

    pub fn close(self) -> Result<()> {
        match self {
            Self::Store(db, table) => close((db, table)),
            Self::Log(log) => log.close(),
            Self::Pool(pool) => pool.close(),
            Self::Latch(_) => Ok(()),
        }
    }
}
