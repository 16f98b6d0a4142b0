//! `changes`: prints a database's commits as JSON Lines.

use std::time::{Duration, Instant};

use latchwork::Db;
use latchwork::changes::{Change, Commit, Feed, Position};
use latchwork_archive::format_time;

use crate::database::{Database, parse_name};
use crate::failure::{Failure, Kind, Result};
use crate::output::Output;
use crate::spelling::TableSpelling;
use crate::{escape, interrupt, units};

/// A consumer that is catching up acknowledges at least so often.
const ACKNOWLEDGE_EVERY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    database: Database,
    /// Resume as this consumer, and have changes kept for it [default: only from now, until this ends]
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    consumer: Option<String>,
    /// Only this table; it may be given several times
    #[arg(long, value_name = "NAME")]
    table: Vec<String>,
    #[command(flatten)]
    spelling: TableSpelling,
    /// Begin after the commit at this position
    #[arg(long, value_name = "POSITION", conflicts_with = "snapshot")]
    after: Option<Position>,
    /// Begin anew, with all that the tables hold
    #[arg(long)]
    snapshot: bool,
    /// End once there is nothing more to print
    #[arg(long)]
    no_wait: bool,
    /// End after this many commits
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// How much log is kept for the consumer at most [default: as before, or 4G]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_bytes: Option<usize>,
    /// Forget the consumer, and stop keeping changes for it
    #[arg(long, requires = "consumer", conflicts_with_all = ["table", "after", "snapshot", "limit", "max_bytes"])]
    drop: bool,
}

pub fn run(args: Args) -> Result<()> {
    let db = args.database.open_existing()?;
    match &args.consumer {
        Some(name) if args.drop && !db.drop_consumer(name)? => {
            let message = format!(
                "{}: no consumer {}; `latchwork stat` lists them",
                args.database.path.display(),
                escape::quoted(name)
            );
            return Err(Failure::of_kind(Kind::Negative, message));
        }
        _ if args.drop => {}
        _ => print_commits(&mut args.open(&db)?, &args)?,
    }
    Ok(db.close()?)
}

impl Args {
    fn open(&self, db: &Db) -> Result<Feed> {
        let mut options = db.changes();
        if let Some(name) = &self.consumer {
            options = options.consumer(name);
        }
        if !self.table.is_empty() {
            options = options
                .tables(self.table.iter().map(|name| self.spelling.table(name)).collect::<Result<Vec<_>>>()?);
        }
        if let Some(bytes) = self.max_bytes {
            options = options.max_bytes(bytes as u64);
        }
        Ok(match self.after {
            Some(position) => options.after(position),
            None if self.snapshot => options.with_snapshot(),
            None => options,
        }
        .open()?)
    }
}

/// A commit is acknowledged only once all of it has been written out.
fn print_commits(feed: &mut Feed, args: &Args) -> Result<()> {
    let (mut output, mut count, mut acknowledged_at, mut patience) =
        (Output::default(), 0, Instant::now(), Duration::ZERO);
    while args.limit != Some(count) {
        interrupt::check()?;
        let commit = feed.next_commit_within(patience).map_err(Failure::from);
        let is_idle = matches!(commit, Ok(None));
        if let Err(failure) =
            commit.and_then(|commit| commit.map_or(Ok(()), |commit| print_commit(commit, &mut output)))
        {
            return output.flush().and(Err(failure));
        }
        if is_idle && args.no_wait {
            break;
        } else if is_idle || acknowledged_at.elapsed() >= ACKNOWLEDGE_EVERY {
            output.flush()?;
            feed.ack()?;
            acknowledged_at = Instant::now();
        }
        (count, patience) = if is_idle { (count, Duration::MAX) } else { (count + 1, Duration::ZERO) };
    }
    output.flush()?;
    Ok(feed.ack()?)
}

fn print_commit(commit: Commit<'_>, output: &mut Output) -> Result<()> {
    let (position, time) = (commit.position(), format_time(commit.time()));
    let snapshot = if commit.is_snapshot() { ",\"snapshot\":true" } else { "" };
    let opening = format!("{{\"position\":\"{position}\"{snapshot}");
    for change in commit {
        let change = change?;
        output.append(|out| {
            out.extend(opening.bytes());
            write_change(&change, out);
        })?;
    }
    output.append(|out| out.extend(format!("{opening},\"op\":\"commit\",\"time\":\"{time}\"}}\n").bytes()))
}

fn write_change(change: &Change, out: &mut Vec<u8>) {
    let (op, members) = match change {
        Change::CreateTable { .. } => ("create_table", [None, None]),
        Change::DropTable { .. } => ("drop_table", [None, None]),
        Change::Put { key, value, .. } => ("put", [Some((",\"key", key)), Some((",\"value", value))]),
        Change::Delete { key, .. } => ("delete", [Some((",\"key", key)), None]),
        Change::Expire { key, .. } => ("expire", [Some((",\"key", key)), None]),
        Change::DeleteRange { start, end, .. } => {
            ("delete_range", [Some((",\"start", start)), end.as_ref().map(|end| (",\"end", end))])
        }
        _ => unreachable!("the library is of this release"),
    };
    out.extend(format!(",\"op\":\"{op}\",\"table\":").bytes());
    escape::json_string(change.table(), out);
    members
        .into_iter()
        .flatten()
        .for_each(|(opening, bytes)| escape::json_member(opening.as_bytes(), bytes, out));
    if let Change::Put { expires: Some(time), .. } = change {
        out.extend(format!(",\"expires\":\"{}\"", format_time(*time)).bytes());
    }
    out.extend(b"}\n");
}
