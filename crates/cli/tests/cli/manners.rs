//! What every command owes its user: help, exit statuses, closed pipes and Ctrl-C.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::{Outcome, Scratch, main_table, signal, wait_until};

const READERS: [&str; 7] =
    ["get db k", "scan db", "dump db", "stat db", "top db", "check db", "backup db copy"];

/// More output than a pipe holds.
fn large_database() -> Scratch {
    let scratch = Scratch::new();
    scratch.fill("db", &main_table([("k", "v".repeat(2 << 20))]));
    scratch
}

#[test]
fn every_command_has_help_with_an_example() {
    let scratch = Scratch::new();
    let help = scratch.run("--help").ok();
    let list =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> = list.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).collect();
    assert!(commands.len() >= 13, "{help}");
    for command in commands.into_iter().filter(|&command| !["help", ""].contains(&command)) {
        let help = scratch.run(&format!("{command} --help")).ok();
        let examples = help.split_once("Example").map_or("", |(_, examples)| examples);
        assert!(examples.contains(&format!("latchwork {command} ")), "{help}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"source <(latchwork completions bash)
        COMP_WORDS=(latchwork res) COMP_CWORD=1; _latchwork latchwork res latchwork; echo "${COMPREPLY[@]}"
        COMP_WORDS=(latchwork scan --rev) COMP_CWORD=2; _latchwork latchwork --rev scan; echo "${COMPREPLY[@]}""#;
    assert_eq!(Scratch::new().shell(script).ok(), "restore\n--reverse\n");
}

#[test]
fn commands_that_store_nothing_never_create_a_database() {
    let scratch = Scratch::new();
    for args in READERS.iter().chain(&["del db k"]) {
        scratch.run(args).says(2, &["db"]);
        assert_eq!(scratch.path("").read_dir().unwrap().count(), 0, "{args}");
    }
}

#[test]
fn a_path_that_is_not_a_database_is_refused_and_left_alone() {
    for file in ["db", "db/notes.txt"] {
        let scratch = Scratch::new();
        std::fs::create_dir_all(scratch.path(file).parent().unwrap()).unwrap();
        scratch.write(file, "precious");
        scratch.write("rows.csv", "id\n1\n");
        for args in READERS.iter().chain(&["put db k v", "incr db k", "load db rows.csv --key id"]) {
            scratch.run(args).says(2, &["db"]);
        }
        assert_eq!(scratch.shell("find db -type f -print -exec cat {} +").ok(), format!("{file}\nprecious"));
    }
}

#[test]
fn a_closed_pipe_is_a_quiet_end_and_a_full_disk_is_an_error() {
    let scratch = large_database();
    for args in ["get db k", "scan db", "dump db"] {
        assert_eq!(scratch.shell(&format!("latchwork {args} | head -c 1")).ok().len(), 1);
        scratch.shell(&format!("latchwork {args} > /dev/full")).says(2, &["standard output", "No space"]);
    }
}

#[test]
fn ctrl_c_ends_a_command_that_is_blocked_on_its_output() {
    let scratch = large_database();
    let mut child = scratch.command("scan db").spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    signal(&child, Signal::INT);
    wait_until("it has ended", || child.try_wait().unwrap().is_some());
    let outcome = Outcome::of(child);
    assert_eq!((outcome.0.status.signal(), outcome.stderr()), (Some(libc::SIGINT), "".into()));
}

#[test]
fn an_interrupted_load_says_what_it_stored_and_leaves_a_sound_database() {
    for sent in [Signal::INT, Signal::TERM] {
        let scratch = Scratch::new();
        let mut child = scratch.command("load db - --key id").stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let rows = (0..8000).map(|index| format!("{index},{}\n", "x".repeat(1000)));
        write!(stdin, "id,v\n{}", String::from_iter(rows)).unwrap();
        signal(&child, sent);
        let outcome = Outcome::of(child);
        assert_eq!(outcome.0.status.signal(), Some(sent.as_raw()));
        let stored = scratch.rows("db").len();
        assert!(stored > 0 && outcome.stderr().contains(&format!("interrupted ({stored} rows stored")));
        scratch.run("check db").ok();
    }
}

#[test]
fn a_dash_or_an_empty_path_never_becomes_a_directory() {
    let scratch = Scratch::new();
    scratch.shell("latchwork put db k v; latchwork dump db > dump; printf 'id\\n1\\n' > rows").ok();
    for args in ["backup db @", "put @ k v", "incr @ k", "load @ rows --key id", "restore @ dump"] {
        for (path, says) in [("-", "./-"), ("''", "required")] {
            let outcome = scratch.shell(&format!("latchwork {}", args.replace('@', path)));
            assert_eq!(outcome.0.status.code(), Some(2), "{args}");
            assert!(outcome.stderr().contains(says), "{}", outcome.stderr());
            assert_eq!(scratch.shell("ls -A").ok(), "db\ndump\nrows\n");
        }
    }
    scratch.run("backup db ./-").ok();
    assert_eq!(scratch.run("get - k").ok(), "v\n");
}

#[test]
fn a_limit_on_file_size_is_an_error_and_not_a_signal() {
    let scratch = large_database();
    let limited = |kib: u32, args: &str| scratch.shell(&format!("ulimit -f {kib}; latchwork {args}"));
    for args in ["--help", "completions bash"] {
        limited(0, &format!("{args} > out")).says(2, &["standard output", "ulimit -f"]);
    }
    limited(0, "put new k v").says(2, &["new"]);
    limited(0, "bench put --keys 10 --clients 1 --seconds 0.1").says(2, &[]);
    for args in ["get db k", "put new k v", "bench put --keys 10 --clients 1 --seconds 0.1"] {
        assert_eq!(limited(0, &format!("{args} &> out")).0.status.code(), Some(2), "{args}");
    }

    // With the shared memory made by another process, the limit is met in the command's own files.
    let _db = scratch.open("db");
    for args in ["get db k", "scan db", "dump db"] {
        limited(1000, &format!("{args} > out")).says(2, &["ulimit -f"]);
    }
    limited(1000, "backup db copy").says(2, &[]);
    assert_eq!(scratch.shell("find . -name 'copy*'").ok(), "");
    scratch.run("check db").ok();
}

#[test]
fn a_closed_descriptor_is_an_error_only_where_data_would_pass_through_it() {
    let scratch = Scratch::new();
    scratch.shell("latchwork put db k v; latchwork dump db > dump; printf 'id\\n1\\n' > rows").ok();
    let status = |args: &str| scratch.shell(&format!("latchwork {args} <&- >&- 2>&-")).0.status.code();
    for args in ["put db k", "load db - --key id", "restore db -"] {
        scratch.shell(&format!("latchwork {args} <&-")).says(2, &["standard input", "closed"]);
        assert_eq!(status(args), Some(2), "{args}");
    }
    assert_eq!(scratch.run("get db k").ok(), "v\n");
    for args in ["get db k", "scan db", "dump db", "stat db", "bench latch --clients 1 --seconds 0.1"] {
        scratch.shell(&format!("latchwork {args} >&-")).says(2, &["standard output", "closed"]);
        assert_eq!(status(args), Some(2), "{args}");
    }
    for args in
        ["put db a 1", "incr db a", "load db rows --key id", "restore db dump", "check db", "backup db copy"]
    {
        assert_eq!(status(args), Some(0), "{args}");
    }
    assert_eq!(scratch.run("scan copy").ok(), "1\t{\"id\":\"1\"}\na\t2\nk\tv\n");
}

#[test]
fn a_report_that_cannot_be_written_still_says_what_was_stored() {
    let scratch = Scratch::new();
    let load = scratch.shell("printf 'id\\n1\\n' | latchwork load db - --key id > /dev/full");
    load.says(2, &["No space", "1 row stored"]);
    let restore = scratch.shell("latchwork dump db | latchwork restore copy - > /dev/full");
    restore.says(2, &["No space", "1 entry stored"]);
}
