//! `peers`: measures latchwork beside other systems, and writes the tables and plots.
//! `docs/benchmarks.md` has the method and each peer's settings.

// `check` lints while it builds.
#![cfg_attr(clippy, deny(warnings))]

mod catalog;
mod cold;
mod fixtures;
mod locks;
mod machine;
mod many_cores;
mod measure;
mod okay;
mod opening;
mod page_cache;
mod pipelined;
mod postgres;
mod probes;
mod report;
mod results;
mod schedule;
mod stores;
mod values;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, value_parser};
use latchwork_bench::harness::{describe, interruptibly};
use latchwork_bench::units::parse_seconds;

use fixtures::Fixtures;
use results::Results;

/// Measures latchwork beside other systems.
#[derive(Parser)]
#[command(name = "peers", args_override_self = true)]
enum Command {
    /// Shows the rows, with their engines and client counts
    List,
    /// Loads the data that `run` would otherwise load first; nothing is timed
    Prepare(Choice),
    /// Measures, appends to the results, and then does as `report`
    Run(RunArgs),
    /// Prints the targets, and writes the tables and plots from the results
    Report(Output),
}

#[derive(Args)]
struct Choice {
    /// Rows to measure; `log-*` matches by prefix [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<String>,
    /// Engines to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    engines: Vec<String>,
    /// Client counts [default: each row's own]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u16).range(1..=4096))]
    clients: Vec<u16>,
    /// Only the cells that a target depends on
    #[arg(long)]
    targets: bool,
    /// Only the other cells
    #[arg(long, conflicts_with = "targets")]
    extras: bool,
    /// Keys in each store; the pool rows scale with it
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(10_000..=1_000_000_000))]
    keys: u64,
    /// The sizes of the values in the `sweep-*` rows, in bytes [default: from 16 B to 64 MB]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(16..=100_000_000))]
    sizes: Vec<u32>,
    /// Where loaded data is kept from run to run
    #[arg(long, default_value = "/var/tmp/latchwork-peers")]
    dir: PathBuf,
    /// The directory that holds PostgreSQL 18's bin/ [default: $LATCHWORK_POSTGRES, or where `setup` puts it]
    #[arg(long)]
    postgres: Option<PathBuf>,
    /// The command that `probe-command` times [default: the repository's release build]
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/release/latchwork"), hide_default_value = true)]
    latchwork: PathBuf,
}

impl Choice {
    fn catalog(&self) -> Vec<catalog::Row> {
        let sizes: Vec<usize> = self.sizes.iter().map(|&size| size as usize).collect();
        catalog::rows(&sizes)
    }

    fn fixtures(&self) -> Result<Fixtures> {
        let postgres =
            self.postgres.clone().or_else(|| std::env::var_os("LATCHWORK_POSTGRES").map(Into::into));
        Fixtures::new(
            &self.dir,
            self.keys,
            &postgres.unwrap_or_else(|| "/opt/latchwork-postgres".into()),
            &self.latchwork,
        )
    }
}

#[derive(Args)]
struct RunArgs {
    #[command(flatten)]
    choice: Choice,
    /// The measured time of each run [default: 10, or 15 in the long rows]
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// Takes the place of `--seconds` in the long rows, which must include checkpoints and compactions
    #[arg(long, value_parser = parse_seconds)]
    long_seconds: Option<Duration>,
    /// Runs of each cell, of which the median counts
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..))]
    repeats: u8,
    /// Begin nothing new after this many minutes; `--resume` measures the rest
    #[arg(long, value_parser = parse_minutes)]
    minutes: Option<Duration>,
    /// Add to the last run's results, skipping what it has measured, instead of replacing them
    #[arg(long)]
    resume: bool,
    /// Only print the figures: neither read nor write any results, pages or plots
    #[arg(long, conflicts_with_all = ["resume", "page"])]
    no_save: bool,
    #[command(flatten)]
    output: Output,
}

impl RunArgs {
    fn duration(&self, row: &catalog::Row) -> Duration {
        if row.is_long {
            self.long_seconds.or(self.seconds).unwrap_or(Duration::from_secs(15))
        } else {
            self.seconds.unwrap_or(Duration::from_secs(10))
        }
    }
}

#[derive(Args)]
struct Output {
    /// The results, as JSON Lines
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/results.jsonl"), hide_default_value = true)]
    results: PathBuf,
    /// Pages to fill between their markers; the plots go beside the first [default: performance.md beside the results]
    #[arg(long)]
    page: Vec<PathBuf>,
}

fn parse_minutes(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse::<f64>().ok().filter(|&minutes| minutes > 0.0).map(|minutes| minutes * 60.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("give a positive number")
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::List => {
            for row in catalog::rows(&[]) {
                let clients = [row.clients, row.own_clients].concat();
                println!("{:<20} {}\n{:<20} {clients:?} {}", row.name, row.title, "", row.engines.join(" "));
            }
            Ok(())
        }
        Command::Prepare(choice) => schedule::prepare(&choice),
        Command::Run(args) if args.no_save => {
            let mut results = Results::default();
            let outcome = schedule::run(&args, &mut results);
            report::print(&results);
            outcome
        }
        Command::Run(args) => {
            let mut results = Results::read(&args.output.results)?;
            let before = results.records.len();
            let outcome = schedule::run(&args, &mut results);
            if results.records.len() > before {
                report::write(&results, &args.output)?;
            }
            outcome
        }
        Command::Report(output) => report::write(&Results::read(&output.results)?, &output),
    }
}

fn main() -> ExitCode {
    // libpq's variables could lead a connection away from the private server.
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
        // SAFETY: there is only one thread.
        unsafe { std::env::remove_var(name) };
    }
    // The server's user must be able to read what we write for it.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let command = Command::parse();
    match interruptibly(|| run(command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("peers: {}", describe(&error));
            ExitCode::from(2)
        }
    }
}
