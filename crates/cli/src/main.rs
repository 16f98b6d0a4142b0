//! The `latchwork` command: reads the arguments, runs what they name, and sets the exit status.

mod args;
mod bench;
mod closed;
mod commands;
mod database;
mod dump_format;
mod escape;
mod failure;
mod followers;
mod import;
mod input;
mod interrupt;
mod output;
mod program;
mod progress;
mod prometheus;
mod repeats;
mod spelling;
mod structures;
mod top;
mod typed_keys;
mod units;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use args::{Cli, Command};
use commands::{archive, changes, dump, jobs, keys, load, lock, maintenance, restore, scan, stat};
use failure::Result;

fn main() -> ExitCode {
    interrupt::ignore_file_size_signal();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => return run(print_help, help),
    };
    match cli.command {
        Command::Put(args) => run(keys::put, args),
        Command::Get(args) => run(keys::get, args),
        Command::Del(args) => run(keys::del, args),
        Command::Incr(args) => run(keys::incr, args),
        Command::Scan(args) => run(scan::run, args),
        Command::Push(args) => run(jobs::push, args),
        Command::Claim(args) => run(jobs::claim, args),
        Command::Lock(args) => run(lock::run, args),
        Command::Load(args) => run(load::run, args),
        Command::Dump(args) => run(dump::run, args),
        Command::Restore(args) => run(restore::run, args),
        Command::Stat(args) => run(stat::run, args),
        Command::Top(args) => run(top::run, args),
        Command::Check(args) => run(maintenance::check, args),
        Command::Backup(args) => run(maintenance::backup, args),
        Command::Changes(args) => run(changes::run, args),
        Command::Archive(args) => run(archive::archive, args),
        Command::Recover(args) => run(archive::recover, args),
        Command::Follow(args) => run(archive::follow, args),
        Command::Promote(args) => run(archive::promote, args),
        // It forks, and looks after Ctrl-C itself.
        Command::Bench(args) => bench::run(args),
        Command::Completions { shell } => run(completions, shell),
    }
}

/// Runs a command with Ctrl-C under control, and reports how it ended.
fn run<A>(command: fn(A) -> Result<()>, args: A) -> ExitCode {
    interrupt::install();
    let status = command(args).map_or_else(
        |failure| {
            if !failure.message.is_empty() {
                output::remark(&failure.message);
            }
            failure.exit_status()
        },
        |()| 0,
    );
    interrupt::pass_on();
    status.into()
}

fn print_help(help: clap::Error) -> Result<()> {
    help.print().map_err(|error| output::failure(&error))
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "latchwork", &mut script);
    output::print(script)
}
