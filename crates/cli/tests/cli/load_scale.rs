//! `load` on real and large input. `LATCHWORK_LONG=1` adds the run of 1.5 GB.

use std::fs::File;
use std::io::{BufWriter, Write};

use crate::support::{Outcome, Scratch, peak_private_memory};

const REGISTRY: &str = "/usr/share/ieee-data/oui.csv";

/// Cuts the registry into eight parts with every row's text as it is, and writes what Python
/// reads in it. The rows of one key stay in one part, so that their order is defined.
const SPLIT_REGISTRY: &str = r#"
import csv, json, sys, zlib
lines = list(open(sys.argv[1], encoding="utf-8", newline=""))
reader = csv.reader(lines)
header = next(reader)
parts, expected, start = [[lines[0]] for _ in range(8)], {}, 1
for cells in reader:
    row = dict(zip(header, cells, strict=True))
    expected[row["Assignment"]] = row
    parts[zlib.crc32(row["Assignment"].encode()) % 8] += lines[start:reader.line_num]
    start = reader.line_num
for index, part in enumerate(parts):
    with open(f"part{index}.csv", "w", encoding="utf-8", newline="") as file:
        file.writelines(part)
json.dump(expected, sys.stdout)
"#;

#[test]
fn eight_processes_load_the_ieee_registry_as_python_reads_it() {
    let scratch = Scratch::new();
    let python = scratch.program("python3").args(["-c", SPLIT_REGISTRY, REGISTRY]).output();
    let expected: serde_json::Map<_, _> = serde_json::from_str(&Outcome(python.unwrap()).ok()).unwrap();
    assert!(expected.len() > 30_000);

    let start = |part| scratch.command(&format!("load db part{part}.csv --key Assignment")).spawn().unwrap();
    for child in Vec::from_iter((0..8).map(start)) {
        Outcome::of(child).ok();
    }
    let rows = scratch.rows("db");
    assert_eq!(rows.len(), expected.len());
    for (key, value) in rows {
        assert_eq!(serde_json::from_str::<serde_json::Value>(&value).unwrap(), expected[&key]);
    }
    assert!(scratch.run("check db").ok().starts_with(&format!("ok: {} entries", expected.len())));
}

/// Scattered over the key space, and different for each `index`.
fn key(index: u64) -> String {
    format!("{:016x}", index.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn text(key: &str, repeats: usize) -> String {
    format!("{key}, ").repeat(repeats)
}

fn generate(scratch: &Scratch, name: &str, rows: std::ops::Range<u64>, repeats: usize) {
    let mut file = BufWriter::new(File::create(scratch.path(name)).unwrap());
    writeln!(file, "id,text").unwrap();
    for key in rows.map(key) {
        writeln!(file, "{key},\"{}\"", text(&key, repeats)).unwrap();
    }
    file.flush().unwrap();
}

#[test]
fn memory_stays_flat_at_ten_times_the_file_size() {
    let scratch = Scratch::new();
    let [small, large] = [5_000, 50_000].map(|rows| {
        generate(&scratch, "input", 0..rows, 55);
        // Both outgrow this pool, so that both need the buffer through which pages are written.
        let load = scratch.command(&format!("load db{rows} input --key id --cache-size 2M")).spawn();
        peak_private_memory(vec![load.unwrap()])
    });
    assert!(large < small + (10 << 20), "{small} bytes for 5 MB, and {large} for 50 MB");
}

#[test]
fn memory_stays_flat_while_the_rows_of_a_pipe_wait_on_an_unnamed_column() {
    let scratch = Scratch::new();
    let [small, large] = [5_000, 50_000].map(|rows| {
        generate(&scratch, "input", 0..rows, 55);
        let load = format!("exec latchwork load db{rows} <(sed 's/$/,/' input) --key id --cache-size 2M");
        peak_private_memory(vec![scratch.program("bash").args(["-c", &load]).spawn().unwrap()])
    });
    assert!(large < small + (10 << 20), "{small} bytes for 5 MB, and {large} for 50 MB");
    assert_eq!(scratch.run("scan db50000 --count").ok(), "50000\n");
    assert_eq!(scratch.shell("ls -A").ok(), "db5000\ndb50000\ninput\n");
}

#[test]
fn eight_processes_load_far_more_than_the_pool_in_little_memory() {
    const REPEATS: usize = 27;
    let (bytes, pool) = match std::env::var_os("LATCHWORK_LONG") {
        Some(_) => (1_500_000_000, "128M"),
        None => (24_000_000, "2M"),
    };
    let rows_each = bytes / 8 / text(&key(0), REPEATS + 1).len() as u64;
    let scratch = Scratch::new();
    for part in 0..8 {
        generate(&scratch, &format!("part{part}"), part * rows_each..(part + 1) * rows_each, REPEATS);
    }
    let start = |args: String| scratch.command(&format!("{args} --cache-size {pool}")).spawn().unwrap();
    let loads = (0..8).map(|part| start(format!("load db part{part} --key id")));
    let peak = peak_private_memory(loads.collect()).max(peak_private_memory(vec![start("check db".into())]));
    println!("peak private memory: {peak} bytes");
    assert!(peak < 100_000_000);

    let mut expected: Vec<_> = (0..8 * rows_each).map(key).collect();
    expected.sort_unstable();
    let mut stored = scratch.open("db").table("main").unwrap().iter().map(Result::unwrap);
    for key in expected {
        let value = format!(r#"{{"id":"{key}","text":"{}"}}"#, text(&key, REPEATS));
        assert_eq!(stored.next(), Some((key.into(), value.into())));
    }
    assert_eq!(stored.next(), None);
}
