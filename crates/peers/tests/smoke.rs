//! Runs every engine for a moment, and checks the report on results that are known.

// `check` lints while it builds.
#![cfg_attr(clippy, deny(warnings))]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::{Value, json};

/// A directory that the server's user can reach.
fn directory() -> tempfile::TempDir {
    let open = fs::Permissions::from_mode(0o755);
    tempfile::Builder::new().permissions(open).tempdir_in("/var/tmp").unwrap()
}

fn peers(directory: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_peers"));
    command.args(arguments.split(' ')).arg("--results").arg(directory.join("results.jsonl"));
    if arguments.starts_with("run") {
        command.args(["--keys", "10000", "--seconds", "0.05", "--dir"]).arg(directory.join("data"));
    }
    command.output().unwrap()
}

/// Runs the command, and returns the row and engine of each result so far.
fn measure(directory: &Path, arguments: &str) -> Vec<String> {
    let output = peers(directory, &format!("run --clients 2 {arguments}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = fs::read_to_string(directory.join("results.jsonl")).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter_map(|line| Some(format!("{} {}", line["row"].as_str()?, line["engine"].as_str()?))).collect()
}

#[test]
fn every_store_passes_its_verification() {
    let directory = directory();
    let engines = "latchwork,sqlite,lmdb,berkeleydb,rocksdb,redb,fjall,firebird";
    let rows = "put-*,get-12x,scan,load,ycsb-e,transfer,incr,size-sorted,batch-300,open,join";
    let cells = measure(directory.path(), &format!("--repeats 1 --rows {rows} --engines {engines}"));
    assert_eq!(cells.len(), (8 + 1 + 6) + 3 + 4 + 5 + 4 + 5 + 2 + 4 + 2 + 3 + 1, "{cells:?}");
}

#[test]
fn data_past_the_cache_and_larger_values_reach_the_headline() {
    let directory = directory();
    assert_eq!(measure(directory.path(), "--repeats 1 --rows past-*").len(), 3 * 2);
    let output = peers(directory.path(), "run --repeats 1 --rows value-* --targets");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let page = fs::read_to_string(directory.path().join("performance.md")).unwrap();
    let (headline, _) = page.split_once("<!-- /peers:headline").unwrap();
    for title in ["Past the cache: durable load", "Past the cache: relaxed put", "3 KB values: get"] {
        assert!(headline.contains(title), "{headline}");
    }
}

#[test]
fn the_sweep_takes_any_sizes_and_draws_three_plots() {
    let directory = directory();
    let cells = measure(directory.path(), "--repeats 1 --rows sweep-* --sizes 16,5000");
    assert_eq!(cells.len(), 3 * 2 * 4, "{cells:?}");
    let page = fs::read_to_string(directory.path().join("performance.md")).unwrap();
    assert_eq!(page.matches("\n| 5 KB | ").count(), 3, "{page}");
    for plot in ["plots/sweep-put.svg", "plots/sweep-get.svg", "plots/sweep-space.svg"] {
        assert!(page.contains(plot) && directory.path().join(plot).exists(), "{plot}");
    }
}

#[test]
fn cold_rows_say_how_much_was_cached() {
    let directory = directory();
    assert_eq!(measure(directory.path(), "--repeats 1 --rows cold-*,probe-cold").len(), 3 * 3 + 1);
    let page = fs::read_to_string(directory.path().join("performance.md")).unwrap();
    assert_eq!(page.matches("In the page cache").count(), 3, "{page}");
    assert!(page.contains("Cold data: recovery"), "{page}");
}

#[test]
fn every_layer_runs_beside_postgres_which_is_stopped_afterwards() {
    let directory = directory();
    let cells = measure(directory.path(), "--repeats 1 --rows latch,log-synced,log-1m-tmpfs,pool-fits");
    assert_eq!(cells.len(), 4 + 3 + 2 + 3, "{cells:?}");
    let cells = measure(directory.path(), "--repeats 1 --rows put-durable,incr --engines pgbench");
    assert_eq!(cells[12..], ["put-durable pgbench", "incr pgbench"]);
    let cluster = directory.path().join("data/postgres-10000");
    assert!(cluster.exists() && !cluster.join("postmaster.pid").exists());
}

#[test]
fn probes_fill_their_table() {
    let directory = directory();
    let rows = "probe-stall,probe-chaos,probe-idle,probe-recovery,probe-neighbours,probe-churn,probe-queue";
    let rows = format!("{rows},probe-outgrow,probe-overwrite");
    assert_eq!(measure(directory.path(), &format!("--repeats 1 --rows {rows}")).len(), 9);
    let page = fs::read_to_string(directory.path().join("performance.md")).unwrap();
    for figure in [
        "longest durable commit",
        "median pause",
        "private memory",
        "Recovery: ratio",
        "private memory, growth",
        "relaxed, whole directory",
    ] {
        assert!(page.contains(figure), "{page}");
    }
}

#[test]
fn the_command_probe_says_how_to_make_a_missing_command() {
    let directory = directory();
    let output = peers(directory.path(), "run --rows probe-command --latchwork missing");
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("`cargo build --release` makes it"));
}

#[test]
fn targets_and_extras_are_the_two_halves_of_a_row() {
    let directory = directory();
    let choice = "--repeats 1 --rows scan --engines latchwork,sqlite,lmdb";
    assert_eq!(measure(directory.path(), &format!("{choice} --targets")), ["scan latchwork", "scan lmdb"]);
    assert_eq!(measure(directory.path(), &format!("{choice} --extras"))[2..], ["scan sqlite"]);
    assert_eq!(measure(directory.path(), &format!("{choice} --no-save")).len(), 3);
}

#[test]
fn engines_take_turns_and_a_resumed_run_adds_only_what_is_missing() {
    let directory = directory();
    let choice = "--rows latch --engines pthread,parking_lot";
    measure(directory.path(), &format!("{choice} --repeats 1"));
    let cells = measure(directory.path(), &format!("{choice} --repeats 2 --resume"));
    assert_eq!(cells, ["latch pthread", "latch parking_lot", "latch parking_lot", "latch pthread"]);
}

#[test]
fn a_run_that_is_out_of_time_says_so_and_can_be_resumed() {
    let directory = directory();
    let choice = "--rows latch --engines pthread --repeats 1";
    let output = peers(directory.path(), &format!("run {choice} --minutes 1e-9"));
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("out of time"));
    assert_eq!(measure(directory.path(), &format!("{choice} --resume")), ["latch pthread"]);
}

#[test]
fn the_report_takes_medians_of_the_last_batch_and_keeps_the_prose() {
    let directory = directory();
    let runs = [
        (1, "latchwork", 1, 9e9),
        (2, "latchwork", 1, 100e6),
        (2, "latchwork", 1, 130e6),
        (2, "latchwork", 1, 900e6),
        (2, "postgres", 1, 100e6),
        (2, "latchwork", 256, 24.99e6),
        (1, "postgres", 256, 10e6),
    ];
    let lines = runs.map(|(batch, engine, clients, rate)| {
        let line = json!({"batch": batch, "row": "latch", "engine": engine, "clients": clients,
            "seconds": 1.0, "ops": 1, "ops_per_second": rate, "starved": 0});
        format!("{line}\n")
    });
    fs::write(directory.path().join("results.jsonl"), lines.concat()).unwrap();
    let page = directory.path().join("performance.md");
    fs::write(&page, "Before.\n<!-- peers:targets -->\nstale\n<!-- /peers:targets -->\nAfter.\n").unwrap();

    assert!(peers(directory.path(), "report").status.success());
    let text = fs::read_to_string(&page).unwrap();
    assert!(text.starts_with("Before.\n") && text.ends_with("\nAfter.\n") && !text.contains("stale"));
    assert!(text.contains("| 1 | 130M/s | PostgreSQL, 100M/s¹ | 1.30× | ≥ 1.2× | met |"), "{text}");
    assert!(text.contains("| 2.49× † | ≥ 2.5× | **missed** |"), "{text}");
    assert!(directory.path().join("plots/latch.svg").exists());

    fs::remove_file(&page).unwrap();
    assert!(peers(directory.path(), "report").status.success());
    let text = fs::read_to_string(&page).unwrap();
    assert!(text.contains("| latchwork | 1 | 130M/s | 100M to 900M |"), "{text}");
    // An add is bounded by one transfer for each record.
    assert!(
        text.lines().any(|line| line.starts_with("| Add | 100 ns |") && line.ends_with(" 10.0M |")),
        "{text}"
    );
}

#[test]
fn an_unknown_row_is_refused_before_anything_is_made() {
    let directory = directory();
    let output = peers(directory.path(), "run --rows putt");
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("no row is called putt"));
    assert!(directory.path().read_dir().unwrap().next().is_none());
}
