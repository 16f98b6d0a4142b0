//! `scan`: prints or counts a range of entries, from one snapshot.

use std::ffi::OsString;
use std::ops::Bound;

use latchwork::typed::tuple::ESCAPE;

use crate::database::Database;
use crate::failure::{Failure, Result};
use crate::output::{self, Output};
use crate::progress::Progress;
use crate::spelling::Spelling;
use crate::typed_keys::Keys;
use crate::{escape, interrupt};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    spelling: Spelling,
    /// Only keys that start with this
    #[arg(long, allow_negative_numbers = true)]
    prefix: Option<OsString>,
    /// Only keys from this one on
    #[arg(long, value_name = "KEY", allow_negative_numbers = true)]
    from: Option<OsString>,
    /// Only keys before this one
    #[arg(long, value_name = "KEY", allow_negative_numbers = true)]
    to: Option<OsString>,
    /// Go through the same keys from last to first
    #[arg(long)]
    reverse: bool,
    /// Stop after this many entries
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Print only the number of entries
    #[arg(long)]
    count: bool,
    /// How to print the entries
    #[arg(long, default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Jsonl,
    Csv,
}

pub fn run(args: Args) -> Result<()> {
    let (table, bounds) = (args.spelling.table()?, args.bounds()?);
    let db = args.database.open_to_read()?;
    let mut entries = db.table(&table)?.range(bounds);
    let mut output = Output::default();
    if args.format == Format::Csv && !args.count {
        output.append(|out| out.extend_from_slice(b"key,value\n"))?;
    }
    let progress = match args.count || output::goes_to_file() {
        true => Progress::bytes("scanning", None),
        false => Progress::default(),
    };
    let (mut count, mut typed) = (0, Vec::new());
    while args.limit != Some(count) {
        interrupt::check()?;
        let entry = if args.reverse { entries.next_back_ref() } else { entries.next_ref() };
        let (key, value) = match entry {
            None => break,
            Some(Ok(entry)) => entry,
            Some(Err(error)) => return output.flush().and(Err(error.into())),
        };
        count += 1;
        progress.advance(key.len() + value.len());
        if args.count {
            continue;
        }
        typed.clear();
        let key = match args.spelling.keys {
            Keys::Bytes => Key::Bytes(key),
            keys => match keys.print(key, &mut typed) {
                Ok(()) => Key::Json(&typed),
                Err(cause) => {
                    return output.flush().and(Err(Failure::new(cause).within(args.database.path.display())));
                }
            },
        };
        output.append(|out| args.format.write(key, value, out))?;
    }
    drop((progress, entries));
    if args.count {
        output.append(|out| out.extend(format!("{count}\n").bytes()))?;
    }
    output.flush()?;
    Ok(db.close()?)
}

type KeyBounds = (Bound<Vec<u8>>, Bound<Vec<u8>>);

impl Args {
    /// The keys that all of `--prefix`, `--from` and `--to` allow.
    fn bounds(&self) -> Result<KeyBounds> {
        let key = |key: &Option<OsString>| key.as_ref().map(|key| self.spelling.key(key)).transpose();
        let (prefix, from, to) = (key(&self.prefix)?, key(&self.from)?, key(&self.to)?);
        let past_prefix = prefix.as_deref().and_then(|prefix| match self.spelling.keys {
            Keys::Bytes => successor(prefix),
            _ => Some([prefix, &[ESCAPE]].concat()),
        });
        let start = prefix.max(from).unwrap_or_default();
        let end = past_prefix.into_iter().chain(to).min();
        let end = end.map_or(Bound::Unbounded, |end| Bound::Excluded(end.max(start.clone())));
        Ok((Bound::Included(start), end))
    }
}

/// The first key after all those that start with `prefix`.
fn successor(prefix: &[u8]) -> Option<Vec<u8>> {
    let last = prefix.iter().rposition(|&byte| byte != u8::MAX)?;
    Some([&prefix[..last], &[prefix[last] + 1]].concat())
}

#[derive(Clone, Copy)]
enum Key<'k> {
    Bytes(&'k [u8]),
    /// It has no control code.
    Json(&'k [u8]),
}

impl Format {
    fn write(self, key: Key<'_>, value: &[u8], out: &mut Vec<u8>) {
        match (self, key) {
            (Self::Text, Key::Bytes(key)) => escape::reversible(key, out),
            (Self::Text, Key::Json(key)) => out.extend_from_slice(key),
            (Self::Csv, Key::Bytes(key) | Key::Json(key)) => escape::csv_cell(key, out),
            (Self::Jsonl, Key::Bytes(key)) => escape::json_member(b"{\"key", key, out),
            (Self::Jsonl, Key::Json(key)) => out.extend(b"{\"key\":".iter().chain(key)),
        }
        match self {
            Self::Text => {
                out.push(b'\t');
                escape::reversible(value, out);
            }
            Self::Csv => {
                out.push(b',');
                escape::csv_cell(value, out);
            }
            Self::Jsonl => {
                escape::json_member(b",\"value", value, out);
                out.push(b'}');
            }
        }
        out.push(b'\n');
    }
}
