//! `put`, `get`, `del` and `incr`: one key at a time.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use latchwork::MAX_VALUE_SIZE;

use crate::database::{Database, TableName, check_sizes};
use crate::failure::{Failure, Kind, Result};
use crate::input::source::Source;
use crate::output::{self, Output};
use crate::{escape, units};

#[derive(clap::Args)]
pub struct Target {
    #[command(flatten)]
    database: Database,
    /// The key
    #[arg(allow_negative_numbers = true)]
    key: OsString,
    #[command(flatten)]
    table: TableName,
}

impl Target {
    fn key(&self) -> Result<&[u8]> {
        let key = self.key.as_bytes();
        check_sizes(key, &[]).map_err(|cause| Failure::new(cause).within(self.database.path.display()))?;
        Ok(key)
    }
}

#[derive(clap::Args)]
pub struct Put {
    #[command(flatten)]
    target: Target,
    /// The value [default: all of standard input]
    #[arg(allow_negative_numbers = true)]
    value: Option<OsString>,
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
}

pub fn put(Put { target, value }: Put) -> Result<()> {
    let key = target.key()?;
    let value = match value {
        Some(value) => value.into_vec(),
        None => read_value()?,
    };
    let db = target.database.open_or_create()?;
    db.table(&target.table.name)?.put(key, value)?;
    Ok(db.close()?)
}

fn read_value() -> Result<Vec<u8>> {
    if std::io::stdin().is_terminal() {
        output::remark("reading the value from the terminal; end it with Ctrl-D");
    }
    let source = Source::open(Path::new("-"))?;
    let read = || {
        let (mut bytes, mut value) = (source.pass("reading")?, Vec::new());
        loop {
            let more = bytes.append_to(&mut value, 64 << 10)?;
            if value.len() > MAX_VALUE_SIZE {
                let limit = units::grouped(MAX_VALUE_SIZE as u64);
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
    let key = target.key()?;
    let db = target.database.open_to_read()?;
    let value = db.table(&target.table.name)?.get(key)?;
    db.close()?;
    let Some(value) = value else {
        let (key, table) = (escape::quoted(key), escape::quoted(&target.table.name));
        return Err(Failure::of_kind(Kind::Negative, format!("key {key} not found in table {table}")));
    };
    let mut output = Output::default();
    if std::io::stdout().is_terminal() {
        output.append(|out| escape::readable(&value, out))?;
    } else {
        output::print(&value)?;
    }
    output.append(|out| out.extend((!raw).then_some(b'\n')))?;
    output.flush()
}

pub fn del(target: Target) -> Result<()> {
    let key = target.key()?;
    let db = target.database.open_existing()?;
    db.table(&target.table.name)?.delete(key)?;
    Ok(db.close()?)
}

pub fn incr(Incr { target, by }: Incr) -> Result<()> {
    let key = target.key()?;
    let db = target.database.open_or_create()?;
    let sum = db.table(&target.table.name)?.add(key, by)?;
    let done = |failure: Failure| match failure.kind {
        Kind::ClosedPipe => failure,
        _ => failure.leaving(format!("the addition was made, and gave {sum}")),
    };
    output::print(format!("{sum}\n")).map_err(done)?;
    db.close().map_err(|error| done(error.into()))
}
