//! `dump` and `restore`, against each other and against the tools of LMDB and Berkeley DB.

use crate::support::{Entries, Scratch, Tables, main_table, pairs, seeded};

/// Several tables of random bytes, one of them empty and one larger than LMDB's default map.
/// LMDB takes keys of 1 to 511 bytes.
fn random_tables(allowed: impl Fn(&u8) -> bool) -> Tables {
    let mut random = seeded();
    let alphabet: Vec<u8> = (0..=255).chain([b'\\'; 20]).filter(allowed).collect();
    let mut bytes = |lengths| {
        let length = random.usize(lengths);
        Vec::from_iter((0..length).map(|_| alphabet[random.usize(..alphabet.len())]))
    };
    let small: Entries = (0..300).map(|_| (bytes(1..512), bytes(0..3))).collect();
    let large: Entries = (0..20).map(|_| (bytes(1..9), bytes(50_000..150_000))).collect();
    [("main".into(), small), ("large one".into(), large), ("empty".into(), Entries::new())].into()
}

const HEADER: &str = "VERSION=3\nformat=bytevalue\ndatabase=main\ntype=btree\nHEADER=END\n";

#[test]
fn a_dump_has_the_documented_form() {
    let scratch = Scratch::new();
    scratch.fill("db", &main_table([(b"a\\", b"\n\xff ")]));
    assert_eq!(scratch.run("dump db").ok(), format!("{HEADER} 615c\n 0aff20\nDATA=END\n"));
    assert_eq!(
        scratch.run("dump db -p --table main --unnamed").ok(),
        "VERSION=3\nformat=print\ntype=btree\nHEADER=END\n a\\5c\n \\0a\\ff \nDATA=END\n"
    );
    scratch.run("dump db --table absent").says(1, &["\"absent\" not found"]);
}

#[test]
fn any_bytes_and_any_table_names_come_back_exactly() {
    let scratch = Scratch::new();
    let mut tables = random_tables(|_| true);
    tables.insert("é\n\\41\x1b\u{9b} ".into(), [(vec![], vec![]), (vec![0; 2000], vec![0])].into());
    scratch.fill("db", &tables);
    for (flag, copy) in [("", "hex"), ("--printable", "printable")] {
        let dump = scratch.run(&format!("dump db {flag}")).ok();
        assert!(!dump.contains(|c: char| c.is_control() && c != '\n'));
        scratch.write("dump", &dump);
        assert!(scratch.run(&format!("restore {copy} dump")).ok().ends_with(" stored in 4 tables\n"));
        assert!(scratch.tables(copy) == tables);
        scratch.run_piped(&format!("restore {copy}-crlf -"), dump.replace('\n', "\r\n")).ok();
        assert!(scratch.tables(&format!("{copy}-crlf")) == tables);
    }
}

#[test]
fn data_goes_through_lmdb_and_back() {
    // The `mdb_dump -p` of LMDB 0.9.24 does not escape backslashes.
    for (ours, theirs) in [("", ""), ("-p", ""), ("", "-p")] {
        let scratch = Scratch::new();
        let tables = random_tables(|&byte| theirs.is_empty() || byte != b'\\');
        scratch.fill("db", &tables);
        let out = scratch.shell(&format!("latchwork dump db {ours} | mdb_load -n lmdb"));
        assert!(out.0.status.success(), "{}", out.stderr());
        scratch.shell(&format!("mdb_dump -n -a {theirs} lmdb | latchwork restore copy -")).ok();
        assert!(scratch.tables("copy") == tables, "dump {ours}, mdb_dump {theirs}");
    }
}

#[test]
fn data_goes_through_berkeley_db_and_back() {
    for flag in ["", "-p"] {
        let scratch = Scratch::new();
        let mut tables = random_tables(|_| true);
        tables.insert("é\\".into(), [(vec![1], vec![2])].into());
        scratch.fill("db", &tables);
        scratch.shell(&format!("latchwork dump db {flag} --no-mapsize | db_load bdb")).ok();
        scratch.shell(&format!("db_dump {flag} bdb | latchwork restore copy -")).ok();
        assert!(scratch.tables("copy") == tables);
    }
}

#[test]
fn an_unnamed_database_goes_to_main_or_the_named_table() {
    let scratch = Scratch::new();
    scratch.run("put db a 1").ok();
    scratch
        .shell("latchwork dump db --table main --unnamed | mdb_load -n lmdb; mdb_dump -n lmdb > dump")
        .ok();
    scratch.run("put copy b 2").ok();
    assert_eq!(scratch.run("restore copy dump").ok(), "1 entry stored in 1 table\n");
    assert_eq!(scratch.rows("copy"), pairs(&[("a", "1"), ("b", "2")]));
    scratch.run("restore copy dump --table other").ok();
    assert_eq!(scratch.run("scan copy --table other").ok(), "a\t1\n");
}

#[test]
fn the_bare_backslashes_of_an_old_mdb_dump_are_never_misread_in_silence() {
    let scratch = Scratch::new();
    let dump =
        |value| format!("VERSION=3\nformat=print\nmaxreaders=126\nHEADER=END\n k\n {value}\nDATA=END\n");
    for value in ["C:\\Users", "end\\", "\\41", "\\DA"] {
        scratch.run_piped("restore db -", dump(value)).says(2, &["line 6", "without -p"]);
    }
    scratch.run_piped("restore db -", dump("a\\\\b")).says(0, &["line 5", "without -p"]);
    assert_eq!(scratch.rows("db"), pairs(&[("k", "a\\b")]));
}

#[test]
fn a_dump_cut_short_anywhere_stores_nothing() {
    let scratch = Scratch::new();
    let dump = format!("{HEADER} 61\n 6263\n 64\n \nDATA=END");
    for length in 1..dump.len() {
        scratch.write("dump", &dump[..length]);
        scratch.run("restore db dump").says(2, &["dump: line ", "nothing was stored"]);
    }
    assert!(!scratch.path("db").exists());
}

#[test]
fn a_dump_that_would_lose_data_is_refused() {
    let scratch = Scratch::new();
    let other = HEADER.replace("main", "other");
    for (rest, flags, cause) in [
        (format!("{other} 61\n 31\n 61\n 32\nDATA=END\n"), "", "line 16: key \"a\" has several values"),
        (format!("{other} 6\n 31\nDATA=END\n"), "", "line 14: expected pairs"),
        (format!("{other} 6g\n 31\nDATA=END\n"), "", "line 14: expected pairs"),
        (format!("{other} {}\n 31\nDATA=END\n", "61".repeat(2001)), "", "limit of 2,000"),
        (format!("{other}DATA=END\n"), "--table t", "would mix"),
        (other.replace("btree", "recno"), "", "db_dump -k"),
        ("id,name\n".into(), "", "latchwork load"),
    ] {
        scratch.write("dump", format!("{HEADER} 61\n 62\nDATA=END\n{rest}"));
        scratch.run(&format!("restore db dump {flags}")).says(2, &[cause]);
        assert!(!scratch.path("db").exists());
    }
}
