//! `load`: stores the rows of a CSV, TSV or JSON file.

use std::path::PathBuf;

use crate::database::Database;
use crate::failure::{Failure, Result};
use crate::input::Lookahead;
use crate::input::source::Source;
use crate::repeats::Repeats;
use crate::spelling::TableSpelling;
use crate::typed_keys::Keys;
use crate::units::counted;
use crate::{escape, import, input, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    database: Database,
    /// The file, or - for standard input
    #[arg(value_hint = clap::ValueHint::FilePath)]
    file: PathBuf,
    #[command(flatten)]
    input: input::Options,
    /// The table
    #[arg(long, value_name = "NAME", default_value = "main")]
    table: String,
    #[command(flatten)]
    spelling: TableSpelling,
    /// The format in which the keys are stored
    #[arg(long, value_name = "FORMAT", default_value = "bytes")]
    keys: Keys,
}

pub fn run(args: Args) -> Result<()> {
    let table = args.spelling.table(&args.table)?;
    let source = Source::open(&args.file)?;
    let mut lookahead = match source.can_be_read_twice() {
        true => Lookahead::FirstPass(Default::default()),
        false => Lookahead::HoldRows(args.database.nearest_directory()),
    };
    let scratch_failed = |error| {
        let cause = format!("cannot use a scratch file: {}", output::describe(&error));
        Failure::new(cause).within(args.database.path.display())
    };
    let ((notes, tally), rows) = import::run(&args.database, &source, "row", |bytes, sink| {
        let mut repeats = Repeats::new(&args.database.path);
        sink.select(&table)?;
        let notes = input::read_rows(bytes, &args.file, &args.input, &mut lookahead, &mut |row| {
            let typed = (args.keys != Keys::Bytes).then(|| args.keys.parse(row.key)).transpose();
            let typed = typed.map_err(|cause| Failure::at_line(row.line, cause))?;
            let key = typed.as_deref().unwrap_or(row.key);
            sink.put(row.line, key, row.value)?;
            if sink.is_checking() {
                return Ok(());
            }
            sink.writing(|_| repeats.add(key).map_err(scratch_failed))
        })?;
        Ok((notes, sink.writing(|_| repeats.tally().map_err(scratch_failed))?))
    })?;
    for note in notes {
        output::remark(&format!("note: {}: {note}", source.name));
    }
    output::report(&format!(
        "{} stored in table {}: {}, {} repeated{}",
        counted(rows, "row"),
        escape::one_line(&table),
        counted(tally.distinct, "key"),
        tally.repeated,
        if tally.repeated > 0 { " (the last row of each was kept)" } else { "" },
    ))
}
