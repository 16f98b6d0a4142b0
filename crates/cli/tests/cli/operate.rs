//! `stat`, `check` and `backup`, on closed and on live databases.

use std::fs::{DirEntry, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::Signal;
use serde_json::json;

use crate::support::{Scratch, main_table, signal, wait_until};

#[test]
fn stat_shows_the_tables_the_counters_and_who_holds_the_oldest_snapshot() {
    let scratch = Scratch::new();
    let db = scratch.open("db");
    scratch.run("put db a 1 --table jobs").ok();
    let before = scratch.stat()["commits"].as_u64().unwrap();
    let _snapshot = db.snapshot().unwrap();
    scratch.run("put db key value --table jobs").ok();

    let (stats, me) = (scratch.stat(), std::process::id());
    assert_eq!(stats["tables"], json!([{"name": "jobs", "entries": 2, "key_bytes": 4, "value_bytes": 6}]));
    assert_eq!(stats["commits"], before + 1);
    assert_eq!(stats["oldest_snapshot"]["pid"], me);
    assert!(stats["processes"].as_array().unwrap().contains(&me.into()));
    assert!(std::fs::exists(stats["region"].as_str().unwrap()).unwrap());

    let text = scratch.run("stat db").ok();
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    for expected in ["jobs 2 4 B 6 B".into(), format!("oldest snapshot process {me},")] {
        assert!(words.contains(&expected), "{text}");
    }
}

#[test]
fn stat_as_text_has_a_line_for_every_field_of_the_json() {
    let scratch = Scratch::new();
    scratch.run("put db k v").ok();
    let text = scratch.run("stat db").ok();
    for field in scratch.stat().as_object().unwrap().keys() {
        let label = match field.as_str() {
            "tables" => "table",
            "data_bytes" | "pages" | "free_pages" => "data file",
            "log_bytes" => "log files",
            "cache_size" | "cache_used" => "cache",
            // Only groups that have had a wait are listed.
            "waits" => continue,
            // Each has a table while there are any, which `structures.rs` tests.
            "queues" | "caches" | "locks" => continue,
            // Each has a line while there is one, which `changes.rs` and the archive's suite test.
            "consumers" | "replica" => continue,
            field => &field.replace('_', " "),
        };
        assert!(text.lines().any(|line| line.starts_with(&format!("{label}  "))), "no {field} in: {text}");
    }
}

/// A process that would not end by itself if the test failed.
struct Endless(Child);

impl Drop for Endless {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
fn stat_shows_who_is_blocked_and_by_whom() {
    let scratch = Scratch::new();
    let db = scratch.open("db");
    let load = "exec latchwork load db <(seq inf | sed 's/.*\\(...\\)/\\1/') --no-header --key 1";
    let holder = Endless(scratch.program("bash").args(["-c", load]).spawn().unwrap());
    // The load is stopped again and again, until that catches it in the middle of a commit.
    wait_until("a put is blocked by the stopped load", || {
        signal(&holder.0, Signal::STOP);
        let mut put = scratch.command("put db 500 v --timeout 3").spawn().unwrap();
        let (waiter, mut line) = (format!("process {} ", put.id()), None);
        wait_until("the put has ended or is blocked", || {
            let text = scratch.run("stat db --timeout 1").stdout();
            line = text
                .lines()
                .find(|line| line.starts_with("blocked") && line.contains(&waiter))
                .map(String::from);
            line.is_some() || put.try_wait().unwrap().is_some()
        });
        signal(&holder.0, Signal::CONT);
        put.wait().unwrap();
        line.is_some_and(|line| line.ends_with(&format!("held by process {}", holder.0.id())))
    });
    drop(holder);
    db.close().unwrap();
    assert!(scratch.run("stat db").ok().contains("\nblocked               none\n"));
}

/// How many regions in RAM are the database's. Each holds its lock file's path near its start.
fn regions_of(db: &Path) -> usize {
    let lock = db.canonicalize().unwrap().join("latchwork.lock");
    let is_ours = |entry: &DirEntry| {
        let mut start = [0; 4096];
        entry.file_name().as_bytes().starts_with(b"latchwork-")
            && File::open(entry.path()).and_then(|file| file.read_at(&mut start, 0)).is_ok()
            && memchr::memmem::find(&start, lock.as_os_str().as_bytes()).is_some()
    };
    std::fs::read_dir("/dev/shm").unwrap().flatten().filter(is_ours).count()
}

#[test]
fn a_command_on_a_closed_database_leaves_no_shared_memory_behind() {
    let scratch = Scratch::new();
    let db = scratch.open("db");
    assert_eq!(regions_of(&scratch.path("db")), 1);
    db.close().unwrap();
    for args in
        ["put db k v", "get db k", "get db absent", "incr db k", "scan db", "stat db", "backup db copy"]
    {
        assert!(scratch.run(args).0.status.code().is_some());
        assert_eq!(regions_of(&scratch.path("db")), 0, "{args}");
    }
    assert_eq!(scratch.run("get copy k").ok(), "v\n");
}

#[test]
fn check_fails_on_damage_and_says_where_it_is() {
    let scratch = Scratch::new();
    scratch.fill("source", &main_table((0..2000).map(|index| (format!("key{index}"), "a fine value"))));
    // A backup has all of its data in pages, and none only in the log.
    scratch.run("backup source db").ok();
    assert!(scratch.run("check db").ok().starts_with("ok: 2000 entries"));
    for file in scratch.shell("grep -rl 'a fine value' db").ok().lines() {
        let bytes = std::fs::read(scratch.path(file)).unwrap();
        let file = File::options().write(true).open(scratch.path(file)).unwrap();
        let at = memchr::memmem::find(&bytes, b"a fine value").unwrap();
        file.write_all_at(b"a foul", at as u64).unwrap();
    }
    let outcome = scratch.run("check db");
    outcome.says(1, &["db: the check found"]);
    assert!(outcome.stdout().contains("offset"), "{}", outcome.stdout());
    let scan = scratch.run("scan db");
    scan.says(2, &["offset"]);
    assert!(!scan.stdout().contains("foul"));
}

#[test]
fn a_backup_never_overwrites() {
    let scratch = Scratch::new();
    scratch.run("put db k old").ok();
    scratch.run("backup db copy").ok();
    scratch.run("put db k new").ok();
    scratch.run("backup db copy").says(2, &["copy"]);
    assert_eq!(scratch.run("get copy k").ok(), "old\n");
}

#[test]
fn backups_and_dumps_taken_during_transfers_have_the_exact_total() {
    let scratch = Scratch::new();
    let db = scratch.open("db");
    let tables = ["debit", "credit"].map(|name| db.create_table(name).unwrap());
    let done = AtomicBool::new(false);
    let transfer = |amount: i64| {
        let mut tx = db.begin().unwrap();
        tx.put(&tables[0], (amount % 500).to_string(), (-amount).to_string()).unwrap();
        tx.put(&tables[1], (amount % 500).to_string(), amount.to_string()).unwrap();
        tx.commit().unwrap();
    };
    transfer(1);
    let copying = std::thread::scope(|scope| {
        // The flag carries no other data, so it is relaxed on both sides.
        scope.spawn(|| (2..).take_while(|_| !done.load(Relaxed)).for_each(transfer));
        let copying = scratch.shell(
            "for n in 1 2 3; do
                latchwork backup db backup$n; latchwork dump db | latchwork restore restored$n -
                latchwork check db; latchwork check backup$n
            done",
        );
        done.store(true, Relaxed);
        copying
    });
    copying.ok();
    for copy in (1..=3).flat_map(|n| [format!("backup{n}"), format!("restored{n}")]) {
        let values = scratch.tables(&copy).into_values().flat_map(|table| table.into_values());
        let amounts: Vec<i64> =
            values.map(|value| str::from_utf8(&value).unwrap().parse().unwrap()).collect();
        assert!(!amounts.is_empty() && amounts.iter().sum::<i64>() == 0, "{copy}");
    }
}

#[test]
fn stat_gives_prometheus_each_series_once_whatever_the_names() {
    let scratch = Scratch::new();
    let db = scratch.open("db");
    db.table("a\"b\\c\nd\x1b").unwrap().put("key", "value").unwrap();
    let (queue, cache) = (db.queue("mail").unwrap(), db.cache("pages").unwrap());
    (0..3).for_each(|_| _ = queue.push("job").unwrap());
    let _held = (queue.claim().unwrap(), db.lock("report").unwrap().acquire().unwrap());
    assert_eq!(cache.get("missing").unwrap(), None);

    let text = scratch.run("stat db --prometheus").ok();
    let text = text.replace(&format!("database=\"{}\"", db.path().display()), "DB");
    for line in [
        "# TYPE latchwork_commits_total counter",
        "# TYPE latchwork_processes gauge",
        "latchwork_processes{DB} 2",
        "latchwork_held_locks{DB} 1",
        r#"latchwork_queue_ready_jobs{DB,queue="mail"} 2"#,
        r#"latchwork_queue_claimed_jobs{DB,queue="mail"} 1"#,
        r#"latchwork_cache_misses_total{DB,cache="pages"} 1"#,
        r#"latchwork_table_value_bytes{DB,table="a\"b\\c\nd\\u001b"} 5"#,
    ] {
        assert!(text.lines().any(|found| found == line), "{line} is not in {text}");
    }
    let mut series = std::collections::HashSet::new();
    for (name, value) in text.lines().filter(|line| !line.starts_with('#')).flat_map(|it| it.rsplit_once(' '))
    {
        assert!(series.insert(name) && value.parse::<f64>().is_ok(), "{name} {value}");
    }
    assert!(!scratch.run("stat db --prometheus --no-tables").ok().contains("table=\""));
    assert_eq!(scratch.run("stat db --prometheus --json").0.status.code(), Some(2));
}

/// The steps of "Restoring" in docs/operating.md.
#[test]
fn restored_database_has_the_backup_and_nothing_of_the_killed_one_that_it_replaces() {
    let scratch = Scratch::new();
    scratch.run("put db key old").ok();
    scratch.run("backup db saved").ok();
    let mut consumer = scratch.command("claim db jobs").spawn().unwrap();
    wait_until("it has the database open", || scratch.stat()["processes"].as_array().unwrap().len() == 2);
    scratch.run("put db key new").ok();
    consumer.kill().unwrap();
    consumer.wait().unwrap();

    scratch.run("check saved").ok();
    std::fs::rename(scratch.path("db"), scratch.path("db.old")).unwrap();
    scratch.run("backup saved db").ok();
    assert_eq!([scratch.run("get db key").ok(), scratch.run("get db.old key").ok()], ["old\n", "new\n"]);
}
