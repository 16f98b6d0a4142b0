//! The embedded peers, each behind the interface that the store workloads use.

mod berkeley;
mod firebird;
mod fjall;
mod lmdb;
mod redb;
mod rocksdb;
pub mod sqlite;

use std::path::Path;

use anyhow::Result;
use latchwork_bench::store::{Engine, Settings, ours};

/// latchwork's default, which every peer is given too.
pub const DEFAULT_CACHE: usize = 256 << 20;

pub fn engine(name: &str) -> Option<Engine> {
    Some(match name {
        "latchwork" => ours::ENGINE,
        "sqlite" => sqlite::ENGINE,
        "lmdb" => lmdb::ENGINE,
        "berkeleydb" => berkeley::ENGINE,
        "rocksdb" => rocksdb::ENGINE,
        "redb" => redb::ENGINE,
        "firebird" => firebird::ENGINE,
        "fjall" => fjall::ENGINE,
        _ => return None,
    })
}

pub fn versions() -> String {
    let (sqlite, lmdb, berkeley) = (rusqlite::version(), lmdb::version(), berkeley::version());
    let (rocksdb, firebird) = (rocksdb::version(), firebird::version());
    format!("SQLite {sqlite}, LMDB {lmdb}, Berkeley DB {berkeley}, RocksDB {rocksdb}, Firebird {firebird}")
}

fn cache_size(settings: &Settings) -> usize {
    settings.cache_size.unwrap_or(DEFAULT_CACHE)
}

fn c_path(path: &Path) -> Result<std::ffi::CString> {
    Ok(std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?)
}

/// The total size of the files in `directory` whose names end with `suffix`.
fn file_bytes(directory: &Path, suffix: &str) -> Result<u64> {
    let mut bytes = 0;
    for entry in directory.read_dir()? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().ends_with(suffix) {
            // A compaction may have just removed it.
            bytes += entry.metadata().map_or(0, |file| file.len());
        }
    }
    Ok(bytes)
}
