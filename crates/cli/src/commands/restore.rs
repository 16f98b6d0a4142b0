//! `restore`: stores the tables of a dump.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::database::Database;
use crate::dump_format::order::Keep;
use crate::dump_format::read::Reader;
use crate::failure::{Failure, Result};
use crate::import::{self, Sink};
use crate::input::source::Source;
use crate::spelling::TableSpelling;
use crate::units::counted;
use crate::{escape, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    database: Database,
    /// The dump, or - for standard input
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
    /// Store a dump of one table under this name [default: the name in the dump, or main]
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    #[command(flatten)]
    spelling: TableSpelling,
    /// What to keep of keys that the other store did not sort by their bytes
    #[arg(long, value_name = "WHAT")]
    keep: Option<Keep>,
}

pub fn run(args: Args) -> Result<()> {
    let rename = args.table.as_ref().map(|name| args.spelling.table(name)).transpose()?;
    let source = Source::open(&args.file)?;
    let ((tables, notes), entries) = import::run(&args.database, &source, "entry", |bytes, sink| {
        let mut reader = Reader::new(bytes, args.keep);
        let tables = store_sections(&mut reader, rename.as_deref(), sink)?;
        Ok((tables.len() as u64, review(&reader, &tables)?))
    })?;
    for note in notes {
        output::remark(&format!("note: {}: {note}", source.name));
    }
    output::report(&format!("{} stored in {}", counted(entries, "entry"), counted(tables, "table")))
}

/// Returns the names that the tables have in the dump.
fn store_sections(reader: &mut Reader, rename: Option<&str>, sink: &mut Sink) -> Result<BTreeSet<String>> {
    let mut tables = BTreeSet::new();
    while let Some(section) = reader.next_section()? {
        let name = section.table.as_deref().unwrap_or("main");
        if rename.is_some() && tables.iter().any(|other| other != name) {
            let cause =
                "a second table starts here, and --table would mix it with the first; leave out --table";
            return Err(Failure::at_line(section.line, cause));
        }
        sink.select(rename.unwrap_or(name))?;
        let mut is_empty = true;
        while let Some(entry) = reader.next_entry(&section)? {
            sink.put(entry.line, entry.key, entry.value)?;
            is_empty = false;
        }
        if is_empty {
            // An unnamed database that only lists the named ones is no table.
            if section.table.is_none() && !reader.lmdb_databases.is_empty() {
                continue;
            }
            sink.create_table()?;
        }
        tables.insert(name.into());
    }
    Ok(tables)
}

/// Says what the user should know of a dump that has been read, or fails if it was the wrong one.
fn review(reader: &Reader, tables: &BTreeSet<String>) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    let is_missing = |name: &&Vec<u8>| !str::from_utf8(name).is_ok_and(|name| tables.contains(name));
    let missing = Vec::from_iter(reader.lmdb_databases.iter().filter(is_missing));
    if !missing.is_empty() {
        let records = format!(
            "LMDB's own records of its named databases {}; mdb_dump -a dumps their data",
            escape::list(missing.iter())
        );
        if tables.is_empty() {
            return Err(Failure::new(format!("this dump holds only {records}")));
        }
        notes.push(format!("left out {records}"));
    }
    if tables.is_empty() {
        notes.push("the dump is empty".into());
    }
    if let Some(line) = reader.doubtful_line {
        notes.push(format!(
            "line {line}: read \\\\ as one backslash, but mdb_dump 0.9.24 and older mean two; a dump made \
             without -p is exact"
        ));
    }
    Ok(notes)
}
