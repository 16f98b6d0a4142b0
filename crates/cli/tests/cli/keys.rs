//! `put`, `get`, `del`, `incr` and `scan`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::{Outcome, Scratch, main_table, pairs};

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

#[test]
fn any_key_and_value_can_be_named_as_scan_printed_them() {
    let scratch = Scratch::new();
    let all: Vec<u8> = (0..=255).collect();
    let keys = [
        &b""[..],
        b"\0",
        b"\0\0\0\x01",
        b"-\t\r\n",
        br"\x41\n\",
        "é\u{202e}".as_bytes(),
        &all,
        &[0xff; 2000],
    ];
    let tables = main_table(keys.map(|key| (key, [key, b"\0"].concat())));
    scratch.fill("db", &tables);
    let run = |args: &str, more: &[&str]| Outcome(scratch.command(args).args(more).output().unwrap());
    for (line, (key, value)) in scratch.run("scan db").ok().lines().zip(&tables["main"]) {
        let (printed_key, printed_value) = line.split_once('\t').unwrap();
        assert_eq!(&run("get db --raw --escaped --", &[printed_key]).0.stdout, value, "{key:?}");
        for bound in ["from", "prefix"] {
            let first = run("scan db --escaped --limit 1", &[&format!("--{bound}={printed_key}")]);
            assert_eq!(first.ok(), format!("{line}\n"));
        }
        run("put copy --escaped --", &[printed_key, printed_value]).ok();
        run("del db --escaped --", &[printed_key]).ok();
        assert_eq!(run("incr counts --escaped --", &[printed_key]).ok(), "1\n");
    }
    assert_eq!(scratch.tables("copy"), tables);
    assert_eq!(scratch.run("scan db").ok(), "");
    assert_eq!(scratch.tables("counts"), main_table(keys.map(|key| (key, "1"))));
    assert_eq!(scratch.run(r"scan copy --escaped --to \x00\x00\x00\x01 --count").ok(), "2\n");
}

#[test]
fn a_key_can_be_named_in_the_hexadecimal_of_json_lines() {
    let scratch = Scratch::new();
    scratch.run("put db ff00 80 --hex --table ab").ok();
    let printed = scratch.run("scan db --table ab --format jsonl --hex --prefix FF --to ff01").ok();
    assert_eq!(printed, "{\"key_hex\":\"ff00\",\"value_hex\":\"80\"}\n");
    assert_eq!(scratch.run("get db ff00 --hex --raw --table ab").0.stdout, [0x80]);
}

#[test]
fn a_table_can_be_named_as_stat_printed_it() {
    let scratch = Scratch::new();
    let name = "\0\n".to_owned() + &"\x1b".repeat(253);
    scratch.fill("db", &[(name.clone(), Default::default())].into());
    let stat = scratch.run("stat db").ok();
    let table = format!("--escaped --table {}", stat.lines().nth(1).unwrap().split(' ').next().unwrap());
    scratch.run(&format!("put db a 1 {table}")).ok();
    scratch.run_piped(&format!("load db - --key k --value v {table}"), "k,v\nb,2\n").ok();
    assert_eq!(scratch.run(&format!("scan db {table}")).ok(), "a\t1\nb\t2\n");
    let dump = scratch.run(&format!("dump db --unnamed {table}")).ok();
    scratch.run_piped(&format!("restore copy - {table}"), dump).ok();
    assert_eq!(scratch.tables("copy"), scratch.tables("db"));
    assert_eq!(Vec::from_iter(scratch.tables("db").into_keys()), [name]);
}

#[test]
fn a_backslash_is_ordinary_without_the_flag_and_in_standard_input() {
    let scratch = Scratch::new();
    scratch.run(r"put db \x41 \n").ok();
    scratch.run_piped(r"put db \x41 --escaped", r"\t").ok();
    assert_eq!(scratch.rows("db"), pairs(&[("A", r"\t"), (r"\x41", r"\n")]));
    scratch.run(r"get db \x00").says(1, &["not found", "--escaped"]);
}

#[test]
fn a_bad_spelling_is_refused_before_a_database_is_made() {
    let scratch = Scratch::new();
    for bad in [r"a\", r"\x4", r"\xg0", r"\x+1", r"C:\Users", r"\0"] {
        for args in [format!("{bad} v"), format!("k {bad}"), format!("k v --table {bad}")] {
            scratch.run(&format!("put db {args} --escaped")).says(2, &["--escaped", r"\xNN"]);
        }
    }
    scratch.run(r"put db k v --escaped --table \xff").says(2, &["UTF-8"]);
    scratch.run(&format!("put db k v --table {}", "t".repeat(256))).says(2, &["1 to 255 bytes"]);
    scratch.run("put db f 00 --hex").says(2, &["--hex", "pairs"]);
    assert!(!scratch.path("db").exists());
}
