//! `archive`, `recover`, `follow` and `promote`. The crate `latchwork-archive` does their work.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use chrono::{DateTime, Local, NaiveDateTime};
use latchwork::Options;
use latchwork_archive::{At, Operator, Settings, Survey};
use serde_json::json;

use crate::database::{Database, directory_parser};
use crate::failure::{Failure, Kind, Result};
use crate::progress::Progress;
use crate::units::{self, counted};
use crate::{escape, interrupt, output};

#[derive(clap::Args)]
pub struct Archive {
    #[command(flatten)]
    database: Database,
    /// s3://BUCKET/PATH or file:///PATH
    url: String,
    /// Ship new commits so often
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = parse_period)]
    every: Duration,
    /// Keep every moment of so long, such as 36h or 30d
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = parse_period)]
    retention: Duration,
    /// Take a new base backup so often, while there are commits
    #[arg(long, value_name = "TIME", default_value = "1d", value_parser = parse_period)]
    base_every: Duration,
    /// How much log the database keeps while the store cannot be reached [default: as before, or 4G]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    max_bytes: Option<usize>,
    /// End once every commit so far can be recovered
    #[arg(long)]
    once: bool,
    /// If the archive is another database's, fence that one and begin a new timeline
    #[arg(long)]
    take_over: bool,
}

#[derive(clap::Args)]
pub struct Recover {
    /// s3://BUCKET/PATH or file:///PATH
    url: String,
    /// Where the database goes; nothing may be there yet
    #[arg(value_name = "DEST", value_hint = clap::ValueHint::DirPath, value_parser = directory_parser())]
    #[arg(required_unless_present = "survey")]
    destination: Option<PathBuf>,
    /// Rebuild it as it was at this time, or after the commit at this position [default: the latest]
    #[arg(long, value_name = "TIME|POSITION", value_parser = parse_at)]
    at: Option<At>,
    /// Only list the moments that can be recovered
    #[arg(long, group = "survey", conflicts_with_all = ["destination", "at"])]
    list: bool,
    /// Only read and check all of the archive; exit with 1 if any of it is missing or damaged
    #[arg(long, group = "survey", conflicts_with_all = ["destination", "at"])]
    verify: bool,
    /// Print the list as one JSON object
    #[arg(long, requires = "survey")]
    json: bool,
}

#[derive(clap::Args)]
pub struct Follow {
    /// s3://BUCKET/PATH or file:///PATH
    url: String,
    /// The replica, which is made if nothing is there
    #[arg(value_name = "DEST", value_hint = clap::ValueHint::DirPath, value_parser = directory_parser())]
    destination: PathBuf,
    /// Size of the shared cache, such as 128M, if no other process has the replica open
    /// [default: up to 256M]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    cache_size: Option<usize>,
    /// Look for new commits so often
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = parse_period)]
    every: Duration,
    /// End once the replica has caught up
    #[arg(long)]
    once: bool,
}

#[derive(clap::Args)]
pub struct Promote {
    /// The replica
    #[arg(value_name = "DEST", value_hint = clap::ValueHint::DirPath, value_parser = directory_parser())]
    destination: PathBuf,
    /// Go on even if the archive cannot be read, or its writer cannot be fenced
    #[arg(long)]
    force: bool,
}

fn parse_period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text).ok().filter(|period| !period.is_zero());
    period.ok_or_else(|| "expected a time with its unit, such as 90s, 15m, 12h or 30d".into())
}

fn parse_at(text: &str) -> Result<At, String> {
    let (text, spelled) = (text.trim(), text.trim().replacen(' ', "T", 1));
    if let Ok(position) = text.parse() {
        return Ok(At::Position(position));
    } else if let Ok(time) = spelled.parse::<DateTime<Local>>() {
        return Ok(At::Time(time.into()));
    }
    let expected = "expected a time such as '2026-03-01 14:59:30' or 2026-03-01T13:59:30Z, or a position as --list and `changes` print them";
    let local = spelled
        .parse()
        .or_else(|_| NaiveDateTime::parse_from_str(&spelled, "%Y-%m-%dT%H:%M"))
        .map_err(|_| expected)?;
    let time = NaiveDateTime::and_local_timezone(&local, Local).single();
    Ok(At::Time(
        time.ok_or("the clocks changed at that time; add the offset from UTC, such as +01:00")?.into(),
    ))
}

/// The user at the terminal.
struct Terminal {
    /// That of the progress bar, if there is to be one.
    label: Option<&'static str>,
    progress: Mutex<Progress>,
}

impl Terminal {
    fn new(label: Option<&'static str>) -> Arc<Self> {
        Arc::new(Self { label, progress: Mutex::default() })
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` with a progress bar, which is gone afterwards.
    fn showing<T>(label: &'static str, work: impl FnOnce(Arc<Self>) -> T) -> T {
        let terminal = Self::new(Some(label));
        let outcome = work(Arc::clone(&terminal));
        *terminal.progress() = Progress::default();
        outcome
    }
}

impl Operator for Terminal {
    fn remark(&self, message: &str) {
        self.progress().beside(|| output::remark(message));
    }

    fn wants_stop(&self) -> bool {
        interrupt::requested()
    }

    fn expect(&self, bytes: u64) {
        self.label.into_iter().for_each(|label| *self.progress() = Progress::bytes(label, Some(bytes)));
    }

    fn fetched(&self, bytes: u64) {
        self.progress().advance(bytes as usize);
    }
}

fn options() -> Options {
    Options::new().interrupt_when(interrupt::requested)
}

pub fn archive(args: Archive) -> Result<()> {
    let Archive { every: ship_every, retention, base_every, once: is_once, take_over: takes_over, .. } = args;
    let settings = Settings {
        ship_every,
        retention,
        base_every,
        max_bytes: args.max_bytes.map(|bytes| bytes as u64),
        takes_over,
        is_once,
    };
    if args.database.path.to_string_lossy().contains("://") {
        return Err(Failure::new("the database comes first, and then the archive's URL"));
    }
    let db = args.database.open_existing_uninterrupted()?;
    latchwork_archive::archive(&db, &args.url, &settings, Terminal::new(None))?;
    Ok(db.close()?)
}

/// Otherwise glibc keeps the freed buffers of several objects for each thread.
fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes no pointer, and no other thread is allocating yet.
    let _ = unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

pub fn recover(args: Recover) -> Result<()> {
    share_one_heap();
    let Some(destination) = &args.destination else {
        let survey = match args.verify {
            true => {
                Terminal::showing("verifying", |terminal| latchwork_archive::verify(&args.url, terminal))?
            }
            false => latchwork_archive::list(&args.url, Terminal::new(None))?,
        };
        return report(&survey, &args);
    };
    let at = args.at.unwrap_or(At::Latest);
    let moment = Terminal::showing("recovering", |terminal| {
        latchwork_archive::recover(&args.url, destination, at, &options(), terminal)
    })?;
    output::report(&format!("recovered as of {moment}"))
}

fn report(survey: &Survey, args: &Recover) -> Result<()> {
    let printed = output::print(if args.json { survey_as_json(survey) } else { survey_as_text(survey) });
    match survey.faults.len() as u64 {
        0 if args.verify && !args.json => {
            printed.and_then(|()| output::report("ok: every base and every commit can be read"))
        }
        0 => printed,
        // The verdict stands even if nobody reads the list.
        faults => Err(Failure::of_kind(
            Kind::Negative,
            format!(
                "found {} missing or damaged, so only the moments that are listed can be recovered",
                counted(faults, "object")
            ),
        )),
    }
}

fn survey_as_text(survey: &Survey) -> String {
    let mut text = String::new();
    for stretch in &survey.stretches {
        text += &format!("timeline {}\n", stretch.timeline);
        for (index, (moment, bytes)) in stretch.bases.iter().enumerate() {
            text += &format!(
                "  {:<5}{moment}, a base of {}\n",
                if index == 0 { "from" } else { "" },
                units::size(*bytes)
            );
        }
        text += &format!("  to   {}\n", stretch.last);
    }
    text.extend(survey.faults.iter().map(|fault| escape::one_line(&fault.to_string()) + "\n"));
    text
}

fn survey_as_json(survey: &Survey) -> String {
    let moment = |it: &latchwork_archive::Moment| json!({"time": latchwork_archive::format_time(it.time), "position": it.position.to_string()});
    let stretches = survey.stretches.iter().map(|stretch| {
        let bases = Vec::from_iter(stretch.bases.iter().map(|(base, bytes)| json!({"at": moment(base), "bytes": bytes})));
        json!({"timeline": stretch.timeline, "from": bases[0]["at"], "to": moment(&stretch.last), "bases": bases})
    });
    let faults = survey.faults.iter().map(|fault| json!({"object": fault.object, "fault": fault.what}));
    format!("{}\n", json!({"stretches": Vec::from_iter(stretches), "faults": Vec::from_iter(faults)}))
}

pub fn follow(args: Follow) -> Result<()> {
    let options = args.cache_size.into_iter().fold(options(), Options::cache_size);
    Ok(latchwork_archive::follow(
        &args.url,
        &args.destination,
        (!args.once).then_some(args.every),
        &options,
        Terminal::new(None),
    )?)
}

pub fn promote(args: Promote) -> Result<()> {
    let moment = latchwork_archive::promote(&args.destination, args.force, &options(), Terminal::new(None))?;
    output::report(&format!("promoted as of {moment}; now run `latchwork archive` on it"))
}
