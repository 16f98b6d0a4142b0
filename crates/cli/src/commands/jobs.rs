//! `push` and `claim`: one job of a queue at a time.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use latchwork::{Job, Queue};
use rustix::fs::{MemfdFlags, memfd_create};

use super::keys::{print_value, read_value};
use crate::database::{Database, Patience, parse_name};
use crate::failure::{Failure, Kind, Result};
use crate::{escape, output, program, units};

#[derive(clap::Args)]
pub struct Push {
    #[command(flatten)]
    database: Database,
    /// The queue
    #[arg(value_parser = parse_name)]
    queue: String,
    /// The job's value [default: all of standard input]
    #[arg(allow_negative_numbers = true)]
    value: Option<OsString>,
    /// Have it become ready only after so long
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_time, allow_negative_numbers = true)]
    delay: Option<Duration>,
    /// Ready jobs of a higher priority are claimed first
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
}

#[derive(clap::Args)]
pub struct Claim {
    #[command(flatten)]
    database: Database,
    /// The queue
    #[arg(value_parser = parse_name)]
    queue: String,
    #[command(flatten)]
    patience: Patience,
    /// Let another consumer have the job if it is unfinished after so long [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = units::parse_seconds, allow_negative_numbers = true)]
    lease: Option<Duration>,
    /// Keep the job aside if it is unfinished after so many claims [default: 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_attempts: Option<u32>,
    /// Add no newline
    #[arg(long, conflicts_with = "program")]
    raw: bool,
    /// A program, with its arguments, to do the job
    #[arg(last = true, value_hint = clap::ValueHint::CommandName)]
    program: Vec<OsString>,
}

pub fn push(Push { database, queue, value, delay, priority }: Push) -> Result<()> {
    let value = value.map_or_else(read_value, |value| Ok(value.into_vec()))?;
    let db = database.open_or_create()?;
    db.queue(&queue)?.new_job(&value).delay(delay.unwrap_or_default()).priority(priority).push()?;
    Ok(db.close()?)
}

pub fn claim(args: Claim) -> Result<()> {
    let db = args.database.open_or_create()?;
    let done = claim_from(db.queue(&args.queue)?, &args);
    let closed = db.close();
    done.and(closed.map_err(Into::into))
}

fn claim_from(mut queue: Queue, args: &Claim) -> Result<()> {
    if let Some(lease) = args.lease {
        queue = queue.with_lease(lease)?;
    }
    if let Some(count) = args.max_attempts {
        queue = queue.with_max_attempts(count)?;
    }
    let Some(job) = queue.claim_for(args.patience.with(&args.database))? else {
        return Err(Failure::of_kind(
            Kind::Negative,
            format!("no job is ready in the queue {}", escape::quoted(&args.queue)),
        ));
    };
    match if args.program.is_empty() {
        print_value(job.value(), args.raw)
    } else {
        run_on(&job, &args.program)
    } {
        Ok(()) => Ok(job.ack()?),
        Err(failure) => {
            // If this fails, the claim still ends with this process.
            _ = job.release(Duration::ZERO);
            match failure.kind {
                Kind::ClosedPipe => Err(Failure::new("standard output is closed, so the job was given back")),
                _ => Err(failure),
            }
        }
    }
}

fn run_on(job: &Job, words: &[OsString]) -> Result<()> {
    // Unlike a pipe, this needs nobody to feed it.
    let input = || {
        let mut file = File::from(memfd_create("job", MemfdFlags::CLOEXEC)?);
        file.write_all(job.value()).and_then(|()| file.rewind()).map(|()| file)
    };
    let input = input().map_err(|error| Failure::new(output::describe(&error)).within("the job's value"))?;
    let facts =
        [("LATCHWORK_JOB_ID", job.id().to_string()), ("LATCHWORK_JOB_ATTEMPTS", job.attempts().to_string())];
    program::run(program::command(words).stdin(input).envs(facts))
}
