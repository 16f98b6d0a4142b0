//! `check` and `backup`.

use std::path::PathBuf;

use crate::database::{Database, directory_parser};
use crate::failure::{Failure, Kind, Result};
use crate::progress::Progress;
use crate::units::counted;
use crate::{escape, output};

#[derive(clap::Args)]
pub struct Backup {
    #[command(flatten)]
    database: Database,
    /// Where the copy goes; nothing may be there yet
    #[arg(value_name = "DEST", value_hint = clap::ValueHint::DirPath, value_parser = directory_parser())]
    destination: PathBuf,
}

pub fn backup(args: Backup) -> Result<()> {
    let db = args.database.open_to_read()?;
    let progress = Progress::spinner("copying");
    db.backup(&args.destination)?;
    drop(progress);
    Ok(db.close()?)
}

pub fn check(database: Database) -> Result<()> {
    let progress = Progress::spinner("checking");
    let checked = database.try_open_to_read().and_then(|db| {
        let report = db.check()?;
        db.close()?;
        Ok(report)
    });
    drop(progress);
    let problems = match checked {
        Ok(report) if report.is_ok() => {
            let (entries, pages) = (counted(report.entries, "entry"), counted(report.pages, "page"));
            return output::report(&format!("ok: {entries}, {pages}, {} free", report.free_pages));
        }
        Ok(report) => report.problems,
        // Damage that stops the check from starting is a finding like any other.
        Err(error @ latchwork::Error::Damaged { .. }) => vec![error.to_string()],
        Err(error) => return Err(error.into()),
    };
    // The verdict stands even if nobody reads the list.
    _ = output::print(String::from_iter(problems.iter().map(|line| escape::one_line(line) + "\n")));
    let (path, found) = (database.path.display(), counted(problems.len() as u64, "problem"));
    Err(Failure::of_kind(Kind::Negative, format!("{path}: the check found {found}; restore from a backup")))
}
