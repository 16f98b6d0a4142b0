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
    Get,
    Add,
    Insert,
    EmitMessage,
    TransactionId,
    Builtin(&'static str),
}

impl Script {
    /// A query whose answer grows with each transaction that writes.
    fn odometer(self) -> Option<&'static str> {
        match self {
            Self::Get | Self::Builtin("select-only") => None,
            Self::Add => Some("SELECT sum FROM counters"),
            Self::Insert => Some("SELECT count(*) FROM inserts"),
            // An update that finds no row takes no transaction id.
            _ => Some("SELECT txid_current()"),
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
         CREATE TABLE counters AS SELECT 0::int8 AS sum;
         CREATE TABLE inserts (number int8)"
    ))?;
    output(pgbench(postgres).args(["-i", "-I", "dtGp", "-s", &keys.div_ceil(100_000).to_string()]))?;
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
    connection.query("TRUNCATE inserts")?;
    connection.query("VACUUM counters")?;
    let mut command = pgbench(postgres);
    let sql = match script {
        Script::Put => {
            "UPDATE rows SET value = lpad(:other::text, 100, 'x') WHERE key = md5(:key::text)::uuid"
        }
        // `\gset` fails unless there is exactly one row.
        Script::Get => "SELECT value FROM rows WHERE key = md5(:key::text)::uuid \\gset",
        Script::Add => "UPDATE counters SET sum = sum + 1",
        Script::Insert => "INSERT INTO inserts VALUES (:key)",
        Script::EmitMessage => "SELECT pg_logical_emit_message(true, 'bench', repeat('x', 256))",
        Script::TransactionId => "SELECT txid_current()",
        Script::Builtin(_) => "",
    };
    if let Script::Builtin(name) = script {
        command.args(["-b", name]);
    } else {
        let path = postgres.private.join("script.sql");
        std::fs::write(
            &path,
            format!("\\set key random(1, {keys})\n\\set other random(1, {keys})\n{sql}\n"),
        )?;
        command.arg("-f").arg(path);
    }
    // pgbench leaves the time to connect out of its rate, but not out of its limit.
    let limit = (seconds + clients.saturating_sub(16) as f64 * 0.004).ceil();
    let threads = std::thread::available_parallelism()?.get().min(clients);
    command.args(["-n", "-M", "prepared", "-c", &clients.to_string()]);
    command.args(["-j", &threads.to_string(), "-T", &limit.to_string()]);
    command.env("PGOPTIONS", format!("-c synchronous_commit={}", if durable { "on" } else { "off" }));

    let odometer =
        || script.odometer().map(|sql| anyhow::Ok(connection.query(sql)?.parse::<u64>()?)).transpose();
    let before = odometer()?;
    let printed = output(&mut command)?;
    let figure = |label: &str| -> Result<f64> {
        let rest = printed.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(rest.with_context(|| format!("pgbench printed no `{label}`"))?.parse()?)
    };
    let done = figure("actually processed: ")?;
    if let Some((before, after)) = before.zip(odometer()?) {
        let found = after - before;
        verify!(found >= done as u64, "pgbench counted {done} transactions, but {found} are there");
    }
    Ok(Measurement::of_rate(clients, done as u64, done / figure("tps = ")?))
}
