//! `dump`: writes tables, from one snapshot, in the text format of LMDB and Berkeley DB.

use latchwork::{Db, Snapshot};

use crate::database::Database;
use crate::dump_format::{Form, write};
use crate::failure::{Failure, Kind, Result};
use crate::output::{self, Output};
use crate::progress::Progress;
use crate::spelling::TableSpelling;
use crate::units::counted;
use crate::{escape, interrupt};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    database: Database,
    /// Dump only this table [default: all]
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    #[command(flatten)]
    spelling: TableSpelling,
    /// Write ASCII as it is, and only other bytes in hexadecimal
    #[arg(long, short)]
    printable: bool,
    /// Leave out the table's name, so that it loads as the unnamed database of the other store
    #[arg(long, requires = "table")]
    unnamed: bool,
    /// Leave out the mapsize line, which mdb_load needs for a large dump and db_load refuses
    #[arg(long)]
    no_mapsize: bool,
}

pub fn run(args: Args) -> Result<()> {
    let table = args.table.as_ref().map(|name| args.spelling.table(name)).transpose()?;
    let db = args.database.open_to_read()?;
    dump(&db, table, &args)?;
    Ok(db.close()?)
}

fn dump(db: &Db, table: Option<String>, args: &Args) -> Result<()> {
    let snapshot = db.snapshot()?;
    let mut names = snapshot.tables()?;
    if let Some(name) = table {
        if !names.contains(&name) {
            let cause = format!("table {} not found; latchwork stat lists the tables", escape::quoted(name));
            return Err(Failure::of_kind(Kind::Negative, cause));
        }
        names = vec![name];
    }
    let progress = |label, total| match output::goes_to_file() {
        true => Progress::bytes(label, total),
        false => Progress::default(),
    };
    let (mut total, mut map_size) = (None, None);
    if !args.no_mapsize {
        let (entries, bytes) = measure(db, &snapshot, &names, &progress("measuring", None))?;
        (total, map_size) = (Some(bytes), write::map_size(names.len() as u64, entries, bytes));
    }

    let progress = progress("dumping", total);
    let form = if args.printable { Form::Printable } else { Form::Hex };
    let (mut output, mut deadlines) = (Output::default(), 0);
    for name in &names {
        let name_shown = (!args.unnamed).then_some(name.as_str());
        output.append(|out| write::header(name_shown, form, map_size, out))?;
        let mut entries = snapshot.iter(&db.table(name)?);
        while let Some(entry) = entries.next_ref() {
            let (key, value) = entry?;
            for bytes in [key, value] {
                output.append(|out| out.push(b' '))?;
                for part in bytes.chunks(64 << 10) {
                    output.append(|out| write::data(part, form, out))?;
                }
                output.append(|out| out.push(b'\n'))?;
            }
            progress.advance(key.len() + value.len());
            deadlines += u64::from(entries.has_deadline());
        }
        output.append(|out| out.extend_from_slice(write::FOOTER))?;
    }
    output.flush()?;
    drop(progress);
    let mut left_out = vec![(deadlines, "deadline")];
    if args.table.is_none() {
        left_out.extend([(db.queues()?.len() as u64, "queue"), (db.caches()?.len() as u64, "cache")]);
    }
    let left_out: Vec<_> =
        left_out.iter().filter(|(count, _)| *count > 0).map(|&(count, noun)| counted(count, noun)).collect();
    if !left_out.is_empty() {
        output::remark(&format!(
            "the dump leaves out {}; latchwork backup keeps everything",
            left_out.join(", ")
        ));
    }
    Ok(())
}

/// Counts the entries and bytes that the dump will hold.
fn measure(db: &Db, snapshot: &Snapshot, names: &[String], progress: &Progress) -> Result<(u64, u64)> {
    let (mut count, mut bytes) = (0, 0);
    for name in names {
        let mut entries = snapshot.iter(&db.table(name)?);
        while let Some(entry) = entries.next_ref() {
            interrupt::check()?;
            let (key, value) = entry?;
            count += 1;
            bytes += (key.len() + value.len()) as u64;
            progress.advance(key.len() + value.len());
        }
    }
    Ok((count, bytes))
}
