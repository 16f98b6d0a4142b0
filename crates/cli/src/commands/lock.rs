//! `lock`: runs a program under a lock.

use std::ffi::OsString;

use latchwork::Lock;

use crate::database::{Database, Patience, parse_name};
use crate::failure::{Failure, Kind, Result};
use crate::{escape, program};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    database: Database,
    /// The lock
    #[arg(value_parser = parse_name)]
    name: String,
    #[command(flatten)]
    patience: Patience,
    /// Let so many hold it at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    limit: u16,
    /// The program, with its arguments
    #[arg(last = true, required = true, value_hint = clap::ValueHint::CommandName)]
    program: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let db = args.database.open_or_create()?;
    let done = run_under(db.semaphore(&args.name, args.limit.into())?, &args);
    let closed = db.close();
    done.and(closed.map_err(Into::into))
}

fn run_under(lock: Lock, args: &Args) -> Result<()> {
    let Some(held) = lock.acquire_for(args.patience.with(&args.database))? else {
        let holder = lock.stats()?.and_then(|stats| stats.holders.first().copied());
        let holder = holder.map(|pid| format!(" by process {pid}")).unwrap_or_default();
        let cause =
            format!("the lock {} is held{holder}, so the program was not run", escape::quoted(&args.name));
        return Err(Failure::of_kind(Kind::Negative, cause));
    };
    program::run(program::command(&args.program).env("LATCHWORK_FENCE", held.fence().to_string()))
}
