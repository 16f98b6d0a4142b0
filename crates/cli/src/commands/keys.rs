//! `put`, `get`, `del` and `incr`: one key at a time.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use latchwork::{Db, MAX_VALUE_SIZE, Table};

use crate::database::{Database, check_sizes};
use crate::failure::{Failure, Kind, Result};
use crate::input::source::Source;
use crate::output::{self, Output};
use crate::spelling::Spelling;
use crate::typed_keys::Keys;
use crate::{escape, units};

#[derive(clap::Args)]
pub struct Target {
    #[command(flatten)]
    database: Database,
    /// The key
    #[arg(allow_negative_numbers = true)]
    key: OsString,
    #[command(flatten)]
    spelling: Spelling,
}

impl Target {
    fn table_and_key(&self) -> Result<(String, Vec<u8>)> {
        let key = self.spelling.key(&self.key)?;
        check_sizes(&key, &[]).map_err(|cause| Failure::new(cause).within(self.database.path.display()))?;
        Ok((self.spelling.table()?, key))
    }
}

#[derive(clap::Args)]
pub struct Put {
    #[command(flatten)]
    target: Target,
    /// The value [default: all of standard input]
    #[arg(allow_negative_numbers = true)]
    value: Option<OsString>,
    /// Have the key expire after so long [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, allow_negative_numbers = true)]
    ttl: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    target: Target,
    /// Add no newline
    #[arg(long)]
    raw: bool,
}

#[derive(clap::Args)]
pub struct Incr {
    #[command(flatten)]
    target: Target,
    /// How much to add; it may be negative
    #[arg(default_value_t = 1, allow_negative_numbers = true)]
    by: i64,
    /// If this makes the counter, have it expire after so long [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, allow_negative_numbers = true)]
    ttl: Option<Duration>,
}

fn table_with(db: &Db, name: &str, ttl: Option<Duration>) -> latchwork::Result<Table> {
    let table = db.table(name)?;
    ttl.map_or(Ok(table.clone()), |ttl| table.with_ttl(ttl))
}

pub fn put(Put { target, value, ttl }: Put) -> Result<()> {
    let (table, key) = target.table_and_key()?;
    let value = match value {
        Some(value) => target.spelling.bytes(&value)?,
        None => read_value()?,
    };
    let db = target.database.open_or_create()?;
    table_with(&db, &table, ttl)?.put(key, value)?;
    Ok(db.close()?)
}

pub fn read_value() -> Result<Vec<u8>> {
    if std::io::stdin().is_terminal() {
        output::remark("reading the value from the terminal; end it with Ctrl-D");
    }
    let source = Source::open(Path::new("-"))?;
    let read = || {
        let (mut bytes, mut value) = (source.pass("reading")?, Vec::new());
        loop {
            let more = bytes.append_to(&mut value, 64 << 10)?;
            if value.len() > MAX_VALUE_SIZE {
                let limit = units::grouped(MAX_VALUE_SIZE);
                return Err(Failure::new(format!("the value is longer than the limit of {limit} bytes")));
            }
            if !more {
                return Ok(value);
            }
        }
    };
    read().map_err(|failure| failure.within(&source.name))
}

pub fn get(Get { target, raw }: Get) -> Result<()> {
    let (table, key) = target.table_and_key()?;
    let db = target.database.open_to_read()?;
    let value = db.table(&table)?.get(&key)?;
    db.close()?;
    let Some(value) = value else {
        let (key, hint) = match target.spelling.keys {
            Keys::Bytes => (&key[..], target.spelling.hint(&key)),
            _ => (target.key.as_encoded_bytes(), ""),
        };
        let (key, table) = (escape::quoted(key), escape::quoted(&table));
        return Err(Failure::of_kind(Kind::Negative, format!("key {key} not found in table {table}{hint}")));
    };
    print_value(&value, raw)
}

/// A terminal gets control codes spelt out. Unless it is `raw`, a newline follows.
pub fn print_value(value: &[u8], raw: bool) -> Result<()> {
    let mut output = Output::default();
    if std::io::stdout().is_terminal() {
        output.append(|out| escape::readable(value, out))?;
    } else {
        output::print(value)?;
    }
    output.append(|out| out.extend((!raw).then_some(b'\n')))?;
    output.flush()
}

pub fn del(target: Target) -> Result<()> {
    let (table, key) = target.table_and_key()?;
    let db = target.database.open_existing()?;
    db.table(&table)?.delete(key)?;
    Ok(db.close()?)
}

pub fn incr(Incr { target, by, ttl }: Incr) -> Result<()> {
    let (table, key) = target.table_and_key()?;
    let db = target.database.open_or_create()?;
    let sum = table_with(&db, &table, ttl)?.add(key, by)?;
    let done = |failure: Failure| match failure.kind {
        Kind::ClosedPipe => failure,
        _ => failure.leaving(format!("the addition was made, and gave {sum}")),
    };
    output::print_unless_closed(format!("{sum}\n")).map_err(done)?;
    db.close().map_err(|error| done(error.into()))
}
