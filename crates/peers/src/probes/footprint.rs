//! What latchwork costs when it does next to nothing: an idle process, and one short command.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use latchwork_bench::harness::now;
use latchwork_bench::store::ours::Ours;
use latchwork_bench::store::plan::{Mix, Plan};
use latchwork_bench::store::{Store, perform};
use latchwork_bench::verify;

use super::{Figure, Unit, apart, micros};
use crate::catalog::OURS;
use crate::fixtures::{Fixtures, Load};

pub const IDLE: [Figure; 4] = [
    Figure::new("wake_ups", "wake-ups in 2 s", Unit::Count).at_most(0.0),
    Figure::new("cpu_us", "processor time in 2 s", Unit::Micros),
    Figure::new("private_bytes", "private memory", Unit::Bytes).at_most(2e6),
    Figure::new("page_table_bytes", "page tables", Unit::Bytes),
];

/// A process reads and writes, is given time to tidy up, and then stays attached.
pub fn idle(fixtures: &Fixtures) -> Result<[f64; 4]> {
    let settings = fixtures.settings(fixtures.store(OURS, Load::Random)?.0);
    let plan = Plan::new(Mix::GetPut(5), fixtures.keys, false);
    apart(|| {
        let (mut store, stamp, mut buffer) = (Ours::open(&settings)?, now(), Vec::new());
        (0..10_000).try_for_each(|number| perform(&mut store, &plan, stamp, 0, number, &mut buffer))?;
        std::thread::sleep(Duration::from_secs(3));
        let before = usage()?;
        std::thread::sleep(Duration::from_secs(2));
        let after = usage()?;
        let status = fs::read_to_string("/proc/self/status")?;
        let page_tables = status.lines().find_map(|line| bytes(line, "VmPTE:")).context("no VmPTE")?;
        let figures = [after[0] - before[0], after[1] - before[1], private_bytes()?, page_tables];
        Box::new(store).close().map(|()| figures)
    })
}

/// The times that this process's other threads have gone to sleep, and the microseconds that all
/// of its threads have run.
fn usage() -> Result<[f64; 2]> {
    let [process, thread] = [libc::RUSAGE_SELF, libc::RUSAGE_THREAD].map(|who| {
        // SAFETY: `rusage` is integers, valid when zero, and the call writes only to it.
        unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            (libc::getrusage(who, &mut usage) == 0).then_some(usage)
        }
    });
    let (process, thread) = process.zip(thread).context("getrusage failed")?;
    let times = [process.ru_utime, process.ru_stime].map(|time| time.tv_sec * 1_000_000 + time.tv_usec);
    Ok([(process.ru_nvcsw - thread.ru_nvcsw) as f64, (times[0] + times[1]) as f64])
}

/// What this process has written to its private mappings since it was forked.
pub fn private_bytes() -> Result<f64> {
    let (mut total, mut dirty) = (0.0, 0.0);
    // Each mapping's flags come last.
    for line in fs::read_to_string("/proc/self/smaps")?.lines() {
        dirty = bytes(line, "Private_Dirty:").unwrap_or(dirty);
        if line.strip_prefix("VmFlags:").is_some_and(|flags| !flags.split(' ').any(|flag| flag == "ms")) {
            total += dirty;
        }
    }
    Ok(total)
}

fn bytes(line: &str, field: &str) -> Option<f64> {
    Some(line.strip_prefix(field)?.strip_suffix("kB")?.trim().parse::<f64>().ok()? * 1024.0)
}

const RUNS: usize = 21;

pub const COMMAND: [Figure; 2] = [
    Figure::new("median_us", "median of 21", Unit::Micros).at_most(20e3),
    Figure::new("longest_us", "longest", Unit::Micros),
];

/// `latchwork get` on a small database that nobody has open, from its start to its exit.
pub fn command(fixtures: &Fixtures, directory: &Path) -> Result<[f64; 2]> {
    let run = |arguments: &[&str]| {
        let output = Command::new(&fixtures.command).args(arguments).current_dir(directory).output();
        let output = output.with_context(|| {
            let name = fixtures.command.display();
            format!("{name}: cannot run it; `cargo build --release` makes it, or name it with --latchwork")
        })?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(output.stdout)
    };
    let rows: String = (0..1000).map(|row| format!("key{row},value{row}\n")).collect();
    fs::write(directory.join("rows.csv"), format!("key,value\n{rows}"))?;
    run(&["load", "db", "rows.csv", "--key", "key", "--value", "value"])?;
    let mut times = [0.0; RUNS];
    for (row, time) in times.iter_mut().enumerate() {
        let began = Instant::now();
        let value = run(&["get", "db", &format!("key{row}")])?;
        *time = micros(began.elapsed());
        verify!(value == format!("value{row}\n").as_bytes(), "`latchwork get` printed a wrong value");
    }
    times.sort_by(f64::total_cmp);
    Ok([times[RUNS / 2], times[RUNS - 1]])
}
