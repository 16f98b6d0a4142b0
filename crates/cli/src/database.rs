//! The arguments that name a database and a table, and opening what they name.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use latchwork::{Db, Options};

use crate::failure::Result;
use crate::{interrupt, units};

#[derive(clap::Args)]
pub struct Database {
    /// The database's directory
    #[arg(value_name = "DB", value_hint = clap::ValueHint::DirPath, value_parser = directory_parser())]
    pub path: PathBuf,
    /// Size of the shared cache, such as 128M, if no other process has the database open
    /// [default: up to 256M]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size, display_order = 100)]
    cache_size: Option<usize>,
    /// Give up when another process holds this one up for so long [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, display_order = 101)]
    timeout: Option<Duration>,
}

/// How long to wait for a job or a lock.
#[derive(clap::Args)]
pub struct Patience {
    /// Give up at once if it is not to be had
    #[arg(long)]
    no_wait: bool,
}

impl Patience {
    pub fn with(&self, database: &Database) -> Duration {
        if self.no_wait { Duration::ZERO } else { database.timeout.unwrap_or(Duration::MAX) }
    }
}

/// Reads the name of a queue, a lock or a consumer, before a database is made for it.
pub fn parse_name(name: &str) -> Result<String, String> {
    match name.len() {
        1..=255 => Ok(name.into()),
        length => Err(format!("a name is 1 to 255 bytes, and this is {length}")),
    }
}

/// Reads the path of a database. Whoever writes `-` means a pipe, unless there is such a directory.
pub fn directory_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match path.as_os_str() == "-" && !path.exists() {
        true => Err("a database is a directory, and cannot go through a pipe; use dump and restore for \
                     that, or write ./- for a directory of this name"),
        false => Ok(path),
    })
}

/// Checks a name before a database is made for it.
pub fn check_table_name(name: Vec<u8>) -> Result<String, String> {
    match name.len() {
        1..=255 => String::from_utf8(name).map_err(|_| "the table's name is not UTF-8".into()),
        length => Err(format!("a table name is 1 to 255 bytes, and this is {length}")),
    }
}

impl Database {
    pub fn open_to_read(&self) -> Result<Db> {
        Ok(self.try_open_to_read()?)
    }

    /// For a caller that tells the library's errors apart.
    pub fn try_open_to_read(&self) -> latchwork::Result<Db> {
        self.options().read_only(true).open(&self.path)
    }

    pub fn open_existing(&self) -> Result<Db> {
        Ok(self.options().create(false).open(&self.path)?)
    }

    /// For a command that has work to finish after Ctrl-C.
    pub fn open_existing_uninterrupted(&self) -> Result<Db> {
        Ok(self.options().interrupt_when(|| false).create(false).open(&self.path)?)
    }

    pub fn open_or_create(&self) -> Result<Db> {
        Ok(self.options().open(&self.path)?)
    }

    /// The database's directory or, if it is not made yet, the nearest one above it.
    pub fn nearest_directory(&self) -> PathBuf {
        self.path.ancestors().find(|path| path.is_dir()).unwrap_or(".".as_ref()).into()
    }

    fn options(&self) -> Options {
        let mut options = Options::new().interrupt_when(interrupt::requested);
        if let Some(size) = self.cache_size {
            options = options.cache_size(size);
        }
        if let Some(timeout) = self.timeout {
            options = options.timeout(timeout);
        }
        options
    }
}

/// Refuses an entry that the store would refuse, before anything has been written.
pub fn check_sizes(key: &[u8], value: &[u8]) -> Result<(), String> {
    for (what, size, limit) in
        [("key", key.len(), latchwork::MAX_KEY_SIZE), ("value", value.len(), latchwork::MAX_VALUE_SIZE)]
    {
        if size > limit {
            let [size, limit] = [size, limit].map(units::grouped);
            return Err(format!("{what} is {size} bytes; the limit is {limit}"));
        }
    }
    Ok(())
}
