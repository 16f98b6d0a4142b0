//! Measures history, the archive and replicas, through the `latchwork` command beside this program.

mod command;
mod lag;
mod puts;
mod recovery;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use latchwork_bench::harness::Scratch;
use latchwork_bench::units::parse_seconds;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Puts,
    Lag,
    Recovery,
}

#[derive(Parser)]
struct Args {
    /// [default: all]
    parts: Vec<Part>,
    /// Put the archives under this URL [default: in the scratch directory]
    #[arg(long)]
    url: Option<String>,
    /// Another build of the command, whose puts are measured by turns with this one's
    #[arg(long, value_name = "PROGRAM")]
    before: Option<PathBuf>,
    #[arg(long, default_value = "10", value_parser = parse_seconds)]
    seconds: Duration,
    #[arg(long, default_value = "3")]
    runs: usize,
    /// The share of the full numbers of rows and commits
    #[arg(long, default_value = "1")]
    scale: f64,
    /// Where the scratch directory is made
    #[arg(long, default_value = ".")]
    dir: PathBuf,
}

type Run = fn(&Bench<'_>) -> Result<()>;

/// One part's place to work.
struct Bench<'b> {
    args: &'b Args,
    directory: PathBuf,
    url: String,
}

impl Bench<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    fn scaled(&self, count: u64) -> u64 {
        (count as f64 * self.args.scale) as u64
    }
}

/// The median, with the range.
fn summary(mut figures: Vec<f64>) -> (f64, String) {
    figures.sort_by(f64::total_cmp);
    let median = figures[figures.len() / 2];
    let digits = if median < 100.0 { 2 } else { 0 };
    (
        median,
        format!("{median:.digits$} ({:.digits$} to {:.digits$})", figures[0], figures[figures.len() - 1]),
    )
}

fn main() -> Result<()> {
    let args = Args::parse();
    let scratch = Scratch::new(&args.dir, || {})?;
    let root = args.url.clone().unwrap_or_else(|| format!("file://{}/archives", scratch.disk.display()));
    // The first forks, and so must come before any thread.
    let parts: [(_, _, Run); 3] = [
        (Part::Puts, "puts", puts::run),
        (Part::Lag, "lag", lag::run),
        (Part::Recovery, "recovery", recovery::run),
    ];
    for (_, name, run) in
        parts.into_iter().filter(|(part, ..)| args.parts.is_empty() || args.parts.contains(part))
    {
        let directory = scratch.disk.join(name);
        std::fs::create_dir(&directory)?;
        let unique = scratch.disk.file_name().unwrap_or_default().display();
        run(&Bench { args: &args, url: format!("{root}/{unique}/{name}"), directory: directory.clone() })?;
        std::fs::remove_dir_all(directory)?;
    }
    Ok(())
}
