//! `restore` of what other stores have and latchwork has not: orders of keys, and records of their own.

use crate::support::{Scratch, Tables, main_table, pairs};

/// One section of a dump. `settings` are lines of its header.
fn section(settings: &str, entries: &[(impl AsRef<[u8]>, impl AsRef<[u8]>)]) -> String {
    let line = |bytes: &[u8]| format!(" {}\n", String::from_iter(bytes.iter().map(|b| format!("{b:02x}"))));
    let data =
        String::from_iter(entries.iter().map(|(key, value)| line(key.as_ref()) + &line(value.as_ref())));
    format!("VERSION=3\nformat=bytevalue\ntype=btree\n{settings}HEADER=END\n{data}DATA=END\n")
}

/// A scratch directory in which LMDB itself has stored these sections, in the file `lmdb`.
fn lmdb_of(sections: &[String]) -> Scratch {
    let scratch = Scratch::new();
    for section in sections {
        scratch.write("section", section);
        scratch.shell("mdb_load -n -f section lmdb").ok();
    }
    scratch
}

#[test]
fn integer_keys_keep_their_order_or_their_bytes_as_asked() {
    for width in [4, 8] {
        let numbers = [1u64, 2, 256, 70_000];
        let native = numbers.map(|number| (number.to_le_bytes()[..width].to_vec(), number.to_string()));
        let ordered = numbers.map(|number| (number.to_be_bytes()[8 - width..].to_vec(), number.to_string()));
        let scratch = lmdb_of(&[
            section("database=main\nintegerkey=1\n", &native),
            section("database=plain\n", &[("ab", "v")]),
        ]);
        scratch.shell("mdb_dump -n -a lmdb > dump").ok();
        scratch.run("restore db dump").says(2, &["integerkey", "--keep order", "--keep bytes"]);
        assert!(!scratch.path("db").exists());
        for (keep, entries) in [("order", ordered), ("bytes", native)] {
            scratch.run(&format!("restore {keep} dump --keep {keep}")).ok();
            let mut expected = main_table(entries);
            expected.insert("plain".into(), [("ab".into(), "v".into())].into());
            assert_eq!(scratch.tables(keep), expected);
        }
    }
}

#[test]
fn integer_keys_from_a_big_endian_machine_are_not_turned_round() {
    let scratch = Scratch::new();
    scratch.write("dump", section("integerkey=1\n", &[1u32, 256].map(|number| (number.to_be_bytes(), ""))));
    scratch.run("restore db dump --keep order").says(2, &["line 8", "big-endian", "--keep bytes"]);
}

#[test]
fn reversed_keys_keep_the_order_that_lmdb_gave_them() {
    let entries = ["b.org", "org", "a.org", "z.com", "g"].map(|key| (key, key));
    let scratch = lmdb_of(&[section("reversekey=1\n", &entries)]);
    scratch.shell("mdb_dump -n -p lmdb > dump").ok();
    scratch.run("restore db dump").says(2, &["reversekey", "--keep order", "--keep bytes"]);
    scratch.run("restore db dump --keep order").ok();
    let theirs = scratch.shell("grep '^ ' dump | uniq | cut -c2-").ok();
    assert_eq!(scratch.shell("latchwork scan db | cut -f2").ok(), theirs);
    assert_eq!(scratch.run("get db gro.a").ok(), "a.org\n");
}

#[test]
fn record_numbers_are_not_stored_out_of_order_unasked() {
    for kind in ["recno", "queue -c re_len=2"] {
        let scratch = Scratch::new();
        let records = scratch.shell("seq 11 22").ok();
        scratch.shell(&format!("seq 11 22 | db_load -T -t {kind} bdb; db_dump -k bdb > dump")).ok();
        scratch.run("restore db dump").says(2, &["\"10\"", "--keep order", "--keep bytes"]);
        scratch.run("restore order dump --keep order").ok();
        assert_eq!(scratch.shell("latchwork scan order | cut -f2").ok(), records);
        assert_eq!(scratch.run("get order 0000000010").ok(), "20\n");
        scratch.run("restore bytes dump --keep bytes").ok();
        assert_eq!(scratch.run("get bytes 10").ok(), "20\n");

        scratch.shell(&format!("seq 11 12 | db_load -T -t {kind} few; db_dump -k few > dump")).ok();
        scratch.run("restore db dump").ok();
        assert_eq!(scratch.rows("db"), pairs(&[("1", "11"), ("2", "12")]));
    }
}

#[test]
fn settings_for_duplicates_matter_only_where_a_key_has_some() {
    for setting in ["", "dupfixed=1\n", "integerdup=1\n", "reversedup=1\n"] {
        let settings = format!("database=main\ndupsort=1\n{setting}");
        let restore = "mdb_dump -n -a lmdb | latchwork restore db -";
        let unique = lmdb_of(&[section(&settings, &[("a", "1234"), ("b", "1234")])]);
        unique.shell(restore).ok();
        assert_eq!(unique.rows("db"), pairs(&[("a", "1234"), ("b", "1234")]));
        let repeated = lmdb_of(&[section(&settings, &[("a", "1234"), ("a", "5678")])]);
        repeated.shell(restore).says(2, &["several values"]);
    }
}

#[test]
fn values_without_keys_are_not_paired_up() {
    let scratch = Scratch::new();
    scratch.run_piped("restore db -", section("keys=0\n", &[("a", "b")])).says(2, &["no keys"]);
}

/// Named databases whose records differ: empty, deep, with overflow pages, and with flags.
fn named_databases() -> Vec<String> {
    let many = Vec::from_iter((0..2000).map(|index| (format!("{index:04}"), [0; 30])));
    vec![
        section("database=empty\n", &many[..0]),
        section("database=deep\n", &many),
        section("database=large\n", &[("k", [0; 9000])]),
        section("database=fixed\ndupsort=1\ndupfixed=1\n", &[("k", "1234")]),
    ]
}

#[test]
fn a_dump_of_nothing_but_lmdbs_records_of_named_databases_is_refused() {
    let scratch = lmdb_of(&named_databases());
    for flag in ["", "-p"] {
        let outcome = scratch.shell(&format!("mdb_dump -n {flag} lmdb | latchwork restore db -"));
        outcome.says(2, &[r#""deep", "empty", "fixed", "large""#, "mdb_dump -a"]);
        assert!(!scratch.path("db").exists());
    }
    scratch.shell("(mdb_dump -n lmdb; mdb_dump -n -a lmdb) | latchwork restore db -").ok();
    assert_eq!(Vec::from_iter(scratch.tables("db").into_keys()), ["deep", "empty", "fixed", "large"]);
}

#[test]
fn data_beside_lmdbs_records_is_stored_without_them() {
    // As long as a record, and in part like one.
    let data = [("ones", [0xff; 48]), ("text", [b'x'; 48]), ("zeros", [0; 48])];
    let scratch = lmdb_of(&[vec![section("", &data)], named_databases()].concat());
    let outcome = scratch.shell("mdb_dump -n lmdb | latchwork restore db -");
    outcome.says(0, &["note", "\"deep\"", "mdb_dump -a"]);
    assert_eq!(outcome.stdout(), "3 entries stored in 1 table\n");
    assert_eq!(scratch.tables("db"), main_table(data));
}

#[test]
fn a_value_like_lmdbs_record_is_data_wherever_lmdb_keeps_none() {
    let entries = [("k", [&[0; 40][..], &[0xff; 8]].concat())];
    let expected: Tables = main_table(entries.clone());
    let scratch = lmdb_of(&[section("database=main\n", &entries)]);
    scratch.shell("mdb_dump -n -a lmdb | latchwork restore db -").ok();
    scratch.shell("latchwork dump db --table main --unnamed | latchwork restore copy -").ok();
    assert_eq!(scratch.tables("copy"), expected);
}

#[test]
fn the_records_of_a_32_bit_lmdb_are_known_too() {
    let record = [0u32, 1 << 16, 0, 1, 0, 5, 2].map(u32::to_le_bytes).concat();
    let dump = section("maxreaders=126\n", &[("jobs", record)]);
    Scratch::new().run_piped("restore db -", dump).says(2, &["\"jobs\"", "mdb_dump -a"]);
}
