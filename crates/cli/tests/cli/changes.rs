//! `changes`.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Scratch, signal, wait_until};

/// The lines, without their positions and times.
fn changes(printed: &str) -> Vec<Value> {
    let bare = |line| {
        let mut line: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
        assert!(
            line.remove("position").is_some() && line.remove("time").is_some() == (line["op"] == "commit")
        );
        Value::from(line)
    };
    printed.lines().map(bare).collect()
}

#[test]
fn a_consumer_gets_each_commit_once_as_lines_of_json() {
    let (scratch, commit) = (Scratch::new(), json!({"op": "commit"}));
    let read = |flags: &str| scratch.run(&format!("changes db --consumer c --no-wait {flags}")).ok();
    scratch.run("put db old 1").ok();
    let snapshot = changes(&read("--snapshot"));
    assert_eq!(
        snapshot[1],
        json!({"snapshot": true, "op": "put", "table": "main", "key": "old", "value": "1"})
    );
    // It keeps what the other acknowledges, for `--after`.
    scratch.run("changes db --consumer slow --no-wait").ok();
    scratch.run(r"put db --escaped \xff \x1b[2J").ok();
    scratch.run("del db old").ok();
    scratch.open("db").table("main").unwrap().clear().unwrap();
    scratch.open("db").drop_table("main").unwrap();
    let first = read("--limit 1");
    assert!(!first.contains('\x1b'));
    assert_eq!(
        changes(&first),
        [json!({"op": "put", "table": "main", "key_hex": "ff", "value": "\x1b[2J"}), commit.clone()]
    );
    let rest = [
        json!({"op": "delete", "table": "main", "key": "old"}),
        json!({"op": "delete_range", "table": "main", "start": ""}),
        json!({"op": "drop_table", "table": "main"}),
    ];
    let rest = Vec::from_iter(rest.into_iter().flat_map(|change| [change, commit.clone()]));
    assert_eq!((changes(&read("")), read("")), (rest.clone(), String::new()));

    let position = serde_json::from_str::<Value>(first.lines().next().unwrap()).unwrap()["position"].clone();
    assert_eq!(changes(&read(&format!("--after {}", position.as_str().unwrap()))), rest);
    scratch.run("put db k v --table other --ttl 60").ok();
    assert!(scratch.stat()["consumers"][0]["lag"].as_f64().unwrap() > 0.0);
    let text = scratch.run("stat db").ok();
    assert!(text.lines().any(|line| line.starts_with("consumer  ") && line.contains(" c: lag ")), "{text}");
    assert!(scratch.run("stat db --prometheus").ok().contains("consumer=\"c\"} "));
    assert!(changes(&read("--table other"))[1]["expires"].is_string());
    scratch.run("changes db --consumer c --drop").ok();
    scratch.run("changes db --consumer c --drop").says(1, &["no consumer"]);
}

#[test]
fn it_waits_for_commits_until_it_is_interrupted_and_then_leaves_nothing() {
    let scratch = Scratch::new();
    scratch.run("put db k old").ok();
    let mut child = scratch.command("changes db --snapshot").spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.nth(2).unwrap().contains("\"commit\""));
    scratch.run("put db k new").ok();
    assert!(lines.next().unwrap().ends_with("\"value\":\"new\"}"));
    signal(&child, Signal::INT);
    wait_until("it ends", || child.try_wait().unwrap().is_some());
    assert_eq!((child.wait().unwrap().signal(), &scratch.stat()["consumers"]), (Some(2), &json!([])));
}

#[test]
fn what_could_not_be_printed_is_not_acknowledged() {
    let scratch = Scratch::new();
    scratch
        .shell("latchwork put db a 1; latchwork changes db --consumer c --no-wait; latchwork put db b 2")
        .ok();
    scratch.shell("latchwork changes db --consumer c --no-wait >/dev/full").says(2, &["standard output"]);
    assert_eq!(changes(&scratch.run("changes db --consumer c --no-wait").ok()).len(), 2);
}

#[test]
fn a_consumer_that_has_fallen_behind_or_a_position_of_no_commit_is_an_error() {
    let scratch = Scratch::new();
    scratch.shell("latchwork put db a 1; latchwork changes db --consumer c --no-wait --max-bytes 1M").ok();
    scratch.run_piped("put db large", vec![0; 3 << 20]).ok();
    scratch.run("changes db --consumer c").says(2, &["fallen behind", "snapshot"]);
    assert!(scratch.run("stat db").ok().contains("c: has fallen behind"));
    scratch.run("changes db --after 0000000000000001:8").says(2, &["is not in its history"]);
    assert!(scratch.run("changes db --after yesterday").stderr().contains("a position is"));
    scratch.run("changes missing").says(2, &["no such database"]);
}
