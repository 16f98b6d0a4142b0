//! `top`: a live view of a database's rates and waits.

mod history;
mod terminal;
mod view;

use std::time::{Duration, Instant};

use crate::database::Database;
use crate::failure::Result;
use crate::{interrupt, units};
use history::{History, Sample};
use terminal::{Event, Terminal};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    database: Database,
    /// Time between samples
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = units::parse_seconds)]
    interval: Duration,
}

/// How soon a new window size or a signal is noticed.
const REACTION: Duration = Duration::from_millis(100);

pub fn run(args: Args) -> Result<()> {
    let db = args.database.open_to_read()?;
    let mut terminal = Terminal::enter()?;
    let title = args.database.path.display().to_string();
    let style = view::Style::from_environment();
    let mut history = History::new(Sample::of(&db)?);
    let mut sampled = Instant::now();
    loop {
        interrupt::check()?;
        let (columns, rows) = terminal.size();
        terminal.show(view::render(&title, &history, columns, rows, style))?;
        let until_sample = args.interval.saturating_sub(sampled.elapsed());
        match terminal.wait(until_sample.min(REACTION)) {
            Some(Event::Quit) => break,
            Some(Event::Suspend) => {
                drop(terminal);
                interrupt::suspend();
                terminal = Terminal::enter()?;
            }
            None => {}
        }
        if sampled.elapsed() >= args.interval {
            let (sample, now) = (Sample::of(&db)?, Instant::now());
            history.push(sample, now - sampled);
            sampled = now;
        }
    }
    drop(terminal);
    Ok(db.close()?)
}
