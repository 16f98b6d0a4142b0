//! `latchwork bench`, as a user runs it: every workload, bad input, and what it leaves behind.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

fn bench(directory: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_latchwork"));
    command.arg("bench").args(arguments.split(' ')).arg("--dir").arg(directory);
    command
}

fn is_empty(directory: &Path) -> bool {
    directory.read_dir().unwrap().next().is_none()
}

/// Runs a workload briefly with 1 client and with 3, and returns the second result.
fn results(arguments: &str) -> Value {
    let directory = tempfile::tempdir().unwrap();
    let arguments = format!("{arguments} --clients 1,3 --seconds 0.1 --json");
    let output = bench(directory.path(), &arguments).output().unwrap();
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    assert!(is_empty(directory.path()), "{arguments} left files");

    let text = String::from_utf8(output.stdout).unwrap();
    let mut lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines.len(), 2, "{text}");
    for (line, clients) in lines.iter().zip([1, 3]) {
        let number = |name: &str| line[name].as_f64().unwrap_or_else(|| panic!("no {name}: {line}"));
        assert_eq!(line["workload"], arguments.split(' ').next().unwrap());
        assert_eq!(line["clients"], clients);
        assert!(number("seconds") >= 0.1, "{line}");
        assert!((number("ops_per_second") * number("seconds") - number("ops")).abs() < 0.5, "{line}");
        // On a busy machine, so short a run may end before any operation does.
        if number("ops") > 0.0 && !line["p50_us"].is_null() {
            assert!(number("p50_us") <= number("p99_us") && number("p99_us") <= number("worst_us"));
        }
    }
    lines.pop().unwrap()
}

#[test]
fn put_runs_in_both_durability_modes() {
    assert_eq!(results("put --keys 2000")["durability"], "durable");
    assert_eq!(results("put --keys 2000 --durability relaxed")["durability"], "relaxed");
}

#[test]
fn only_a_cold_start_reports_the_longest_sync() {
    let cold = results("put --keys 2000 --cold");
    assert!(cold["longest_sync_us"].is_number() && cold["cold"] == true, "{cold}");
    let warm = results("put --keys 2000");
    assert!(warm.get("longest_sync_us").is_none(), "{warm}");
}

#[test]
fn get_runs_with_data_larger_than_the_cache() {
    assert_eq!(results("get --keys 25000 --cache-size 256K")["cache_size"], 256 << 10);
}

#[test]
fn incr_runs_as_an_add_and_as_a_transaction() {
    assert_eq!(results("incr")["transact"], false);
    assert_eq!(results("incr --transact --durability relaxed")["transact"], true);
}

#[test]
fn mixed_runs_with_skewed_keys() {
    let result = results("mixed --keys 2000 --reads 80 --distribution zipfian");
    assert_eq!((&result["reads"], &result["distribution"]), (&80.into(), &"zipfian".into()));
}

#[test]
fn chaos_reports_its_kills_and_pauses() {
    let result = results("chaos --keys 2000 --kill-every 0.02");
    let number = |name: &str| result[name].as_f64().unwrap();
    assert!(number("pause_p50_us") <= number("pause_worst_us"));
    assert!(number("kills") >= 1.0, "{result}");
}

#[test]
fn latch_is_exclusive_unless_asked_otherwise() {
    assert_eq!(results("latch")["reads"], 0);
    assert_eq!(results("latch --reads 95")["reads"], 95);
}

#[test]
fn progress_counts_the_waits_too() {
    assert!(results("progress")["waits_per_second"].is_number());
}

#[test]
fn log_runs_with_small_and_large_records() {
    let small = "--ring-size 128K --segment-size 1M";
    assert_eq!(results(&format!("log {small} --size 16 --durability relaxed"))["size"], 16);
    assert_eq!(results(&format!("log {small} --size 1M --sync-method fsync"))["size"], 1 << 20);
    assert_eq!(results(&format!("log {small} --sync-method fdatasync"))["durability"], "durable");
}

#[test]
fn pool_fits_unless_asked_otherwise() {
    assert_eq!(results("pool --cache-size 4M --optimistic")["data_size"], 3 << 20);
    assert_eq!(results("pool --cache-size 1M --data-size 10M --no-huge-pages")["huge_pages"], false);
}

#[test]
fn the_table_has_a_line_for_each_count_of_clients() {
    let directory = tempfile::tempdir().unwrap();
    let output = bench(directory.path(), "latch --clients 2,200 --seconds 0.05").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<Vec<&str>> = text.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(lines[1], ["clients", "ops/s", "p50", "p99", "worst", "starved"]);
    assert_eq!((lines.len(), lines[2][0], lines[3][0]), (4, "2", "200"), "{text}");
}

#[test]
fn bad_input_gets_one_message_and_status_2() {
    let directory = tempfile::tempdir().unwrap();
    for (place, arguments, message) in [
        ("", "put --clients 0", "from 1 to 4096"),
        ("", "put --clients 1,4097", "from 1 to 4096"),
        ("", "put --seconds 0", "positive number"),
        ("", "log --size 3", "from 16 to 1G"),
        ("", "log --ring-size 100K", "power of two"),
        ("", "latch --size 16", "--size"),
        ("missing", "latch", "choose another with --dir"),
    ] {
        let output = bench(&directory.path().join(place), arguments).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{arguments}: {errors}");
        assert!(errors.contains(message), "{arguments}: {errors}");
        assert!(output.stdout.is_empty() && is_empty(directory.path()), "{arguments}");
    }
}

fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "still not so: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The live processes whose arguments name `directory`.
fn processes(directory: &Path) -> Vec<i32> {
    let ids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let arguments = |id: &i32| fs::read_to_string(format!("/proc/{id}/cmdline")).unwrap_or_default();
    ids.filter(|id| arguments(id).contains(directory.to_str().unwrap())).collect()
}

fn shared_memory(process: i32) -> BTreeSet<PathBuf> {
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap_or_default();
    maps.lines().filter_map(|line| Some(line[line.find("/dev/shm/")?..].into())).collect()
}

/// Starts a long run, signals the parent or a client, and checks that nothing is left.
fn stop_with(signal: i32, parent: bool) -> std::process::Output {
    let directory = tempfile::tempdir().unwrap();
    let mut command =
        bench(directory.path(), "put --keys 2000 --durability relaxed --clients 3 --seconds 600");
    let child = command.stderr(Stdio::piped()).spawn().unwrap();
    let attached = || -> Vec<i32> {
        processes(directory.path()).into_iter().filter(|&id| !shared_memory(id).is_empty()).collect()
    };
    eventually("the host and 3 clients are attached", || attached().len() == 4);
    let regions = shared_memory(attached()[3]);

    let victim = if parent { child.id() as i32 } else { attached()[3] };
    // SAFETY: touches no memory, and the process is one that this test started.
    unsafe { libc::kill(victim, signal) };
    let output = child.wait_with_output().unwrap();
    eventually("all processes have ended", || processes(directory.path()).is_empty());
    assert!(is_empty(directory.path()));
    assert!(regions.iter().all(|region| !region.exists()), "{regions:?} is left");
    output
}

#[test]
fn ctrl_c_leaves_nothing_behind() {
    assert_eq!(stop_with(libc::SIGINT, true).status.signal(), Some(libc::SIGINT));
}

#[test]
fn killing_the_parent_leaves_nothing_behind() {
    assert_eq!(stop_with(libc::SIGKILL, true).status.signal(), Some(libc::SIGKILL));
}

#[test]
fn a_client_that_dies_fails_the_run() {
    let output = stop_with(libc::SIGKILL, false);
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("SIGKILL"));
}
