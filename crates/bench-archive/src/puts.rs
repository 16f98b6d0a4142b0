//! `Durable` puts from 64 processes, by turns: with history off, with it on, and with an archiver too.

use std::process::Command;

use anyhow::{Context, Result};
use latchwork_bench::harness::sweep;
use latchwork_bench::store::plan::{Mix, Plan};
use latchwork_bench::store::{Settings, StoreWorkload, data, ours};

use crate::{Bench, summary};

const CLIENTS: usize = 64;
const KEYS: u64 = 1_000_000;

fn measure(bench: &Bench<'_>, is_fresh: bool) -> Result<f64> {
    let (path, memory) = (bench.path("db"), bench.path(""));
    let settings = Settings {
        path,
        memory,
        durable: true,
        cache_size: None,
        transactions: true,
        host: true,
        value_size: data::VALUE_SIZE,
        read_ahead: true,
    };
    let plan = Plan::new(Mix::GetPut(100), bench.scaled(KEYS), false);
    let workload = StoreWorkload {
        engine: ours::ENGINE,
        settings,
        plan,
        fresh: is_fresh,
        is_cold: false,
        audit_limit: 100_000,
    };
    let mut rate = 0.0;
    sweep(&workload, &[CLIENTS], bench.args.seconds, &mut |measurement| {
        rate = measurement.ops_per_second;
        Ok(())
    })?;
    Ok(rate)
}

/// By a command's own `bench`.
fn measure_with(bench: &Bench<'_>, mut command: Command) -> Result<f64> {
    let (seconds, keys) = (bench.args.seconds.as_secs_f64(), bench.scaled(KEYS));
    command.args(
        format!("bench put --json --clients {CLIENTS} --seconds {seconds} --keys {keys} --dir").split(' '),
    );
    let printed = command.arg(&bench.directory).output()?.stdout;
    serde_json::from_slice::<serde_json::Value>(&printed)?["ops_per_second"]
        .as_f64()
        .context("the command gave no rate")
}

pub fn run(bench: &Bench<'_>) -> Result<()> {
    let [mut off, mut on, mut archiving, mut before, mut now] = <[Vec<f64>; 5]>::default();
    measure(bench, true)?;
    for _ in 0..bench.args.runs {
        if let Some(program) = &bench.args.before {
            before.push(measure_with(bench, Command::new(program))?);
            now.push(measure_with(
                bench,
                Command::new(std::env::current_exe()?.with_file_name("latchwork")),
            )?);
        }
        off.push(measure(bench, false)?);
        // It reads nothing, so all the log is kept and no segment is recycled.
        bench.run("changes db --consumer idle --no-wait")?;
        on.push(measure(bench, false)?);
        bench.run("changes db --consumer idle --drop")?;
        bench.run("archive db URL --once --take-over")?;
        let archiver = bench.start("archive db URL")?;
        archiving.push(measure(bench, false)?);
        drop(archiver);
        let lacking = bench.run("archive db URL --once")?.seconds;
        anyhow::ensure!(
            lacking < bench.args.seconds.as_secs_f64() / 2.0 + 1.0,
            "the archiver did not keep up"
        );
        let mut forget = bench.command("changes db --drop --consumer")?;
        anyhow::ensure!(forget.arg(format!("archive {}", bench.url)).status()?.success(), "history stays on");
    }
    let report = |label: &str, rates: Vec<f64>, of: f64| {
        let (median, text) = summary(rates);
        println!("{label:<42}{text}, {:.0}%", 100.0 * median / of);
    };
    if !before.is_empty() {
        let of = summary(before.clone()).0;
        report("puts a second, the build before", before, of);
        report("puts a second, this build", now, of);
    }
    let of = summary(off.clone()).0;
    report("puts a second, history off", off, of);
    report("puts a second, history on", on, of);
    report("puts a second, archiving too", archiving, of);
    Ok(())
}
