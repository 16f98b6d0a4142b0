//! `put`, `get`, `del`, `incr` and `scan`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::{Outcome, Scratch, main_table};

#[test]
fn a_key_is_put_read_and_deleted_in_its_own_table() {
    let scratch = Scratch::new();
    assert_eq!(scratch.run("put db k one").ok(), "");
    scratch.run("put db k -2 --table other --cache-size 1M").ok();
    assert_eq!(scratch.run("get db k").ok(), "one\n");
    assert_eq!(scratch.run("get db k --raw --table other").ok(), "-2");
    scratch.run("del db k").ok();
    scratch.run("del db k").ok();
    let missing = scratch.run("get db k");
    missing.says(1, &["\"k\" not found"]);
    assert_eq!(missing.stdout(), "");
    assert_eq!(scratch.run("get db k --table other").ok(), "-2\n");
}

#[test]
fn any_bytes_go_in_by_standard_input_and_come_out_of_a_pipe() {
    let scratch = Scratch::new();
    let value: Vec<u8> = (0..=255).cycle().take(300_000).collect();
    scratch.run_piped("put db k", &value).ok();
    assert!(scratch.run("get db k --raw").0.stdout == value);
    for key in [&b""[..], b"\xff\n"].map(OsStr::from_bytes) {
        Outcome(scratch.command("put db").arg(key).output().unwrap()).ok();
        assert_eq!(Outcome(scratch.command("get db").arg(key).output().unwrap()).ok(), "\n");
    }
}

#[test]
fn a_key_past_the_limit_is_refused_before_a_database_is_made() {
    let scratch = Scratch::new();
    scratch.run(&format!("put db {} v", "k".repeat(2001))).says(2, &["2,001 bytes", "limit is 2,000"]);
    assert!(!scratch.path("db").exists());
    scratch.run(&format!("put db {} v", "k".repeat(2000))).ok();
}

#[test]
fn incr_counts_from_zero_and_refuses_what_it_cannot_add() {
    let scratch = Scratch::new();
    assert_eq!(scratch.run("incr db n").ok(), "1\n");
    assert_eq!(scratch.run("incr db n -5").ok(), "-4\n");
    scratch.run(&format!("incr db n {}", i64::MIN)).says(2, &["overflow"]);
    scratch.run("put db word abc").ok();
    scratch.run("incr db word").says(2, &["db"]);
    assert_eq!(scratch.run("scan db").ok(), "n\t-4\nword\tabc\n");
}

#[test]
fn concurrent_incrs_each_print_a_different_number() {
    let scratch = Scratch::new();
    let children: Vec<_> = (0..32).map(|_| scratch.command("incr db n").spawn().unwrap()).collect();
    let printed = |child| Outcome::of(child).ok().trim().parse().unwrap();
    let mut sums: Vec<u32> = children.into_iter().map(printed).collect();
    sums.sort_unstable();
    assert_eq!(sums, Vec::from_iter(1..=32));
}

#[test]
fn scan_gives_the_keys_that_all_its_flags_allow() {
    let scratch = Scratch::new();
    scratch.fill("db", &main_table(["a", "b", "b1", "b2", "c"].map(|key| (key, ""))));
    for (flags, keys) in [
        ("", "a b b1 b2 c"),
        ("--prefix b", "b b1 b2"),
        ("--from b1 --to c", "b1 b2"),
        ("--prefix b --from a --to b2", "b b1"),
        ("--prefix b --from b1 --to z --reverse", "b2 b1"),
        ("--reverse --limit 2", "c b2"),
        ("--from c --to a", ""),
        ("--limit 0", ""),
        ("--table unwritten", ""),
    ] {
        let printed = scratch.run(&format!("scan db {flags}")).ok();
        assert_eq!(printed.replace("\t\n", " ").trim_end(), keys, "{flags}");
        let count = scratch.run(&format!("scan db --count {flags}")).ok();
        assert_eq!(count, format!("{}\n", keys.split_whitespace().count()));
    }
}

#[test]
fn a_prefix_may_end_in_the_highest_byte() {
    let scratch = Scratch::new();
    scratch.fill(
        "db",
        &main_table([&b"a\xfe"[..], b"a\xff", b"a\xff\xff", b"b", b"\xff\x01"].map(|key| (key, ""))),
    );
    assert_eq!(scratch.shell(r"latchwork scan db --count --prefix $'a\xff'").ok(), "2\n");
    assert_eq!(scratch.shell(r"latchwork scan db --count --prefix $'\xff'").ok(), "1\n");
}

#[test]
fn printf_turns_scanned_text_back_into_the_bytes() {
    let scratch = Scratch::new();
    let value: Vec<u8> = (0..=255).chain(*b"\\x41\\c\x01a").collect();
    scratch.fill("db", &main_table([("k\t\n", &value)]));
    assert!(scratch.shell(r#"printf %b "$(latchwork scan db | cut -f2)""#).0.stdout == value);
}

#[test]
fn scan_writes_json_lines_and_spreadsheet_safe_csv() {
    let scratch = Scratch::new();
    scratch.fill("db", &main_table([(&b"-1"[..], &b"=A1"[..]), (b"\xff", b"\"\xc3\xa9\",\n\x1b")]));
    let jsonl = r#"{"key":"-1","value":"=A1"}
{"key_hex":"ff","value":"\"é\",\n\u001b"}
"#;
    assert_eq!(scratch.run("scan db --format jsonl").ok(), jsonl);
    assert_eq!(scratch.run("scan db --format csv").ok(), "key,value\n-1,'=A1\n\\xff,\"\"\"é\"\",\n\\x1b\"\n");
}
