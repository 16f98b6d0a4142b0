//! The insides of the `latchwork` command. They are a library only so that the comparative
//! benchmarks can share code with it: nothing here is a stable interface.
#![doc(hidden)]

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// An embedded key-value store that many processes write at once.
#[derive(Parser)]
#[command(name = "latchwork", version, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {}

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    match Cli::parse().command {
        Some(command) => match command {},
        None => ExitCode::SUCCESS,
    }
}
