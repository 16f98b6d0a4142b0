//! `pgbench` against the private server: what a user gets by running a server instead. These
//! figures include a socket, a parser and an executor.

use std::process::Command;

use anyhow::{Context, Result};
use latchwork_bench::harness::Measurement;
use latchwork_bench::verify;

use super::server::{Installation, PORT, USER, output};

#[derive(Clone, Copy, PartialEq)]
pub enum Script {
    Put,
    Add,
}

impl Script {
    fn sql(self) -> &'static str {
        match self {
            Self::Put => {
                "UPDATE rows SET value = lpad(:other::text, 100, 'x') WHERE key = md5(:key::text)::uuid"
            }
            Self::Add => "UPDATE counters SET sum = sum + 1",
        }
    }

    /// A query whose answer grows with each transaction.
    fn odometer(self) -> &'static str {
        match self {
            // An update that finds no row takes no transaction id.
            Self::Put => "SELECT txid_current()",
            Self::Add => "SELECT sum FROM counters",
        }
    }
}

fn pgbench(postgres: &Installation) -> Command {
    let mut command = postgres.command("pgbench");
    command.arg("-h").arg(&postgres.private).args(["-p", PORT, "-U", USER]);
    command.env("PGDATABASE", "postgres");
    command
}

pub fn create_tables(postgres: &Installation, keys: u64) -> Result<()> {
    let connection = postgres.connect()?;
    connection.query(&format!(
        "CREATE TABLE rows WITH (fillfactor = 90) AS
         SELECT md5(i::text)::uuid AS key, lpad('', 100, 'x') AS value
         FROM generate_series(1, {keys}) i;
         ALTER TABLE rows ADD PRIMARY KEY (key);
         CREATE TABLE counters AS SELECT 0::int8 AS sum"
    ))?;
    connection.query("VACUUM (FREEZE, ANALYZE)").map(drop)
}

/// Runs one script against a server that is already up.
pub fn run(
    postgres: &Installation,
    script: Script,
    durable: bool,
    keys: u64,
    clients: usize,
    seconds: f64,
) -> Result<Measurement> {
    let connection = postgres.connect()?;
    connection.query("VACUUM counters")?;
    let mut command = pgbench(postgres);
    let (path, sql) = (postgres.private.join("script.sql"), script.sql());
    std::fs::write(&path, format!("\\set key random(1, {keys})\n\\set other random(1, {keys})\n{sql}\n"))?;
    command.arg("-f").arg(path);
    // pgbench leaves the time to connect out of its rate, but not out of its limit.
    let limit = (seconds + clients.saturating_sub(16) as f64 * 0.004).ceil();
    let threads = std::thread::available_parallelism()?.get().min(clients);
    command.args(["-n", "-M", "prepared", "-c", &clients.to_string()]);
    command.args(["-j", &threads.to_string(), "-T", &limit.to_string()]);
    command.env("PGOPTIONS", format!("-c synchronous_commit={}", if durable { "on" } else { "off" }));

    let odometer = || anyhow::Ok(connection.query(script.odometer())?.parse::<u64>()?);
    let before = odometer()?;
    let printed = output(&mut command)?;
    let figure = |label: &str| -> Result<f64> {
        let rest = printed.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(rest.with_context(|| format!("pgbench printed no `{label}`"))?.parse()?)
    };
    let done = figure("actually processed: ")?;
    let found = odometer()? - before;
    verify!(found >= done as u64, "pgbench counted {done} transactions, but {found} are there");
    Ok(Measurement::of_rate(clients, done as u64, done / figure("tps = ")?))
}
