//! `restore`: stores the tables of a dump.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::database::{Database, parse_table_name};
use crate::dump_format::read::Reader;
use crate::failure::{Failure, Result};
use crate::input::source::Source;
use crate::units::counted;
use crate::{import, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    database: Database,
    /// The dump, or - for standard input
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
    /// Store a dump of one table under this name [default: the name in the dump, or main]
    #[arg(long, value_name = "NAME", value_parser = parse_table_name)]
    table: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let source = Source::open(&args.file)?;
    let ((tables, doubtful_line), entries) = import::run(&args.database, &source, "entry", |bytes, sink| {
        let mut reader = Reader::new(bytes);
        let mut tables = BTreeSet::new();
        while let Some(section) = reader.next_section()? {
            tables.insert(section.table.clone().unwrap_or("main".into()));
            if args.table.is_some() && tables.len() > 1 {
                let cause =
                    "a second table starts here, and --table would mix it with the first; leave out --table";
                return Err(Failure::at_line(section.line, cause));
            }
            sink.select(args.table.as_deref().or(section.table.as_deref()).unwrap_or("main"))?;
            let mut is_empty = true;
            while let Some(entry) = reader.next_entry(&section)? {
                sink.put(entry.line, entry.key, entry.value)?;
                is_empty = false;
            }
            if is_empty {
                sink.create_table()?;
            }
        }
        Ok((tables.len() as u64, reader.doubtful_line))
    })?;
    if tables == 0 {
        output::remark(&format!("note: {}: the dump is empty", source.name));
    }
    if let Some(line) = doubtful_line {
        output::remark(&format!(
            "note: {}: line {line}: read \\\\ as one backslash, but mdb_dump 0.9.24 and older mean two; \
             a dump made without -p is exact",
            source.name
        ));
    }
    output::print(format!("{} stored in {}\n", counted(entries, "entry"), counted(tables, "table")))
}
