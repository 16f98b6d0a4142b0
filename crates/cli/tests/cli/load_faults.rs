//! `load` refuses a bad file with one message, and stores nothing from it.

use std::io::Write;
use std::process::Stdio;

use crate::support::{Outcome, Scratch, pairs, seeded};

#[track_caller]
fn assert_refused(content: impl AsRef<[u8]>, flags: &str, parts: &[&str]) {
    let scratch = Scratch::new();
    scratch.write("input", content);
    let outcome = scratch.run(&format!("load db input {flags}"));
    outcome.says(2, parts);
    outcome.says(2, &["latchwork: input: ", "nothing was stored"]);
    assert!(!scratch.path("db").exists());
}

/// More good rows than one commit takes.
fn many_rows() -> String {
    let rows = (0..100_000).map(|index| format!("{index:06},x\n"));
    format!("id,v\n{}", String::from_iter(rows))
}

#[test]
fn a_missing_file_or_a_directory_is_named() {
    let scratch = Scratch::new();
    scratch.run("load db absent.csv --key id").says(2, &["absent.csv: no such file"]);
    scratch.run("load db . --key id").says(2, &["is a directory"]);
    assert!(!scratch.path("db").exists());
}

#[test]
fn an_unknown_column_lists_the_known_ones() {
    let known = r#""id", "name""#;
    assert_refused("id;name\n1;a\n", "--key sku", &["\"sku\"", known, "--no-header"]);
    assert_refused("Report\nid,name\n1,a\n", "--key sku", &["line 2", known]);
    assert_refused("id,name\n1,a\n", "--key id --value sku", &["--value", known]);
    assert_refused("{\"sku\":1}\n{\"id\":1,\"name\":2}", "--key sku", &["line 2", known]);
}

#[test]
fn a_data_row_that_holds_the_key_name_is_not_taken_for_the_header() {
    assert_refused("id,kind\n1,name\n2,b\n", "--key name", &["line 1", "\"kind\"", "--skip 1"]);
    assert_refused("id,kind,note\n1,name,\n2,b,c\n", "--key name", &["line 1", "--skip 1"]);
    assert_refused(",kind\n1,name\n2,b\n", "--key name", &["line 1", "--skip 1"]);
}

#[test]
fn an_ambiguity_names_what_settles_it() {
    assert_refused("Id,ID\n1,2\n", "--key id", &["\"Id\" or \"ID\"", "exactly"]);
    assert_refused("id,a,a\n1,2,3\n", "--key id", &["two columns are named \"a\""]);
    assert_refused(r#"{"id":1,"id":2}"#, "--key id", &["two fields are named \"id\""]);
    assert_refused("a;1,5\nb;2,5\n", "--no-header --key 1", &["--delimiter"]);
}

#[test]
fn a_row_of_the_wrong_width_is_reported_with_its_line() {
    for end in ["\n", "\r\n", "\r"] {
        let start = "id,v\n1,\"two\nlines\"\n\n".replace('\n', end);
        assert_refused(format!("{start}2"), "--key id", &["line 5", "1 cell,", "has 2"]);
        assert_refused(format!("{start}2,a,b"), "--key id", &["line 5", "3 cells"]);
    }
    assert_refused("id,name,note\n1,a,\n2,Smith, Jo,\n", "--key id", &["line 3", "4 cells"]);
}

#[test]
fn bad_quoting_is_reported_where_it_starts() {
    assert_refused("id,v\n1,a\n2,\"b\n3,c\n", "--key id", &["line 3", "unclosed quote"]);
    assert_refused("id,v\n1,\"a\n2,b\n3,\"c\"\n", "--key id", &["line 2", "unclosed quote", "line 4"]);
    assert_refused("id\tv\n1\t\"a\" b\n", "--key id", &["line 2", "--no-quotes"]);
    assert_refused("\"a\"b,1\nc,2\n", "--no-header --key 1", &["line 1", "--no-quotes"]);
    assert_refused("\"id\"x,v\n1,2\n", "--key id", &["line 1", "--no-quotes"]);
}

#[test]
fn a_row_with_no_usable_key_is_refused() {
    assert_refused("id,price\n,$\n1,2\n", "--key id", &["line 2", "\"id\" is empty", "units"]);
    for (key, what) in
        [("null", "null"), ("\"\"", "empty"), ("[1]", "an array"), (r#""\ud800""#, "surrogate")]
    {
        assert_refused(format!("{{\"id\":{key}}}"), "--key id", &["line 1", what]);
    }
    assert_refused(format!("id\n{}\n", "k".repeat(2001)), "--key id", &["line 2", "2,001", "2,000"]);
}

#[test]
fn text_around_the_data_is_named() {
    assert_refused("```csv\nid,v\n1,2\n```\n", "--key id", &["line 4", "code fence"]);
    assert_refused("```json\n{\"id\":1}\n```\n", "--key id", &["line 1", "code fence"]);
    assert_refused("// export\n{\"id\":1}\n", "--key id", &["line 1", "comments", "--skip"]);
}

#[test]
fn malformed_json_is_reported_with_its_line() {
    for (bad, cause) in [
        ("{\"id\":2,}", "trailing comma"),
        ("{\"id\":2,\"n\":NaN}", "no NaN or Infinity"),
        ("{\"id\":2,\"n\":-Infinity}", "no NaN or Infinity"),
        ("{\"id\":2\n{\"id\":3}", "expected `,` or `}`"),
        ("{\"id\":\"2}\n{\"id\":3}", "invalid JSON"),
        ("{\"id\":2", "cut short"),
        ("42", "must be a JSON object"),
        ("[{\"id\":2}", "no closing ]"),
        ("[{\"id\":2} {\"id\":3}]", "expected a comma"),
    ] {
        assert_refused(format!("{{\"id\":1}}\n{bad}"), "--key id", &["line 2", cause]);
    }
}

#[test]
fn json_may_nest_to_the_limit_and_no_further() {
    let nested = |depth| format!("{{\"id\":1,\"a\":{}{}}}", "[".repeat(depth), "]".repeat(depth));
    Scratch::new().run_piped("load db - --key id", nested(127)).ok();
    assert_refused(nested(128), "--key id", &["line 1", "limit of 128"]);
}

#[test]
fn an_encoding_that_cannot_be_told_asks_for_the_flag() {
    for (encoding, text) in [
        (encoding_rs::WINDOWS_1251, "Привет, мир"),
        (encoding_rs::SHIFT_JIS, "カタカナ"),
        (encoding_rs::GBK, "你好世界"),
    ] {
        assert_refused(
            encoding.encode(&format!("id,v\n1,\"{text}\"\n")).0,
            "--key id",
            &["line 2", "--encoding"],
        );
    }
    assert_refused(b"id,v\n1,caf\xc3\xa9\n2,caf\xe9\n", "--key id", &["line 3", "--encoding"]);
    let late = [b"id,v\n1,caf\xe9\n", many_rows().as_bytes(), b"2,caf\xc3\xa9\n"].concat();
    assert_refused(late, "--key id", &["line 100004", "--encoding"]);
    assert_refused(b"\xff\xfei\0d\0\n\0a", "--key id", &["line 2", "UTF-16LE"]);
}

#[test]
fn what_is_not_a_table_is_called_by_its_name() {
    Scratch::new().run_piped("load db - --key id", "").says(2, &["empty"]);
    assert_refused(b"PK\x03\x04\x14\0", "--key id", &["workbook", "CSV"]);
    assert_refused(b"\x1f\x8b\x08\0", "--key id", &["compressed"]);
    assert_refused("VERSION=3\nformat=print\n", "--key id", &["latchwork restore"]);
}

#[test]
fn a_fault_on_the_last_line_leaves_the_database_as_it_was() {
    let scratch = Scratch::new();
    scratch.run("put db 000001 old").ok();
    scratch.write("input", many_rows() + "bad\n");
    for script in ["latchwork load db input --key id", "latchwork load db - --key id < input"] {
        scratch.shell(script).says(2, &["line 100002", "nothing was stored"]);
        assert_eq!(scratch.rows("db"), pairs(&[("000001", "old")]));
    }
}

#[test]
fn a_fault_in_a_pipe_says_how_many_rows_were_stored() {
    let scratch = Scratch::new();
    let outcome = scratch.run_piped("load db - --key id", many_rows() + "bad\n");
    let rows = scratch.rows("db");
    outcome.says(2, &["standard input: line 100002", &format!("({} rows stored", rows.len())]);
    assert_eq!(rows.last().unwrap().0, format!("{:06}", rows.len() - 1));
}

#[test]
fn an_endless_row_is_refused_at_the_limit() {
    for (start, filler, cause) in [
        ("id,v\n1,\"a", "2,b\n", "--max-row-size"),
        ("{\"id\":\"", "x", "--max-row-size"),
        ("{\"id\":", "[", "limit of 128"),
        ("id,v\n1", ",", "limit of 65,536"),
    ] {
        let scratch = Scratch::new();
        let mut child = scratch.command("load db - --key id").stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        stdin.write_all(start.as_bytes()).unwrap();
        let block = filler.repeat((1 << 20) / filler.len());
        let accepted = (0..64).take_while(|_| stdin.write_all(block.as_bytes()).is_ok()).count();
        drop(stdin);
        Outcome::of(child).says(2, &[cause, "0 rows stored"]);
        assert!(accepted <= 17, "it read {accepted} MiB");
    }
}

#[test]
fn the_row_limit_can_be_moved() {
    let content = format!("id,v\n1,{}\n", "x".repeat(2000));
    assert_refused(&content, "--key id --max-row-size 1K", &["line 2", "1.0 KiB"]);
    Scratch::new().run_piped("load db - --key id --max-row-size 2K", content).ok();
}

#[test]
fn mangled_input_ends_in_a_result_or_one_message() {
    let mut random = seeded();
    let scratch = Scratch::new();
    let _kept_open = scratch.open("db");
    let samples = [
        ("load db input --key id", "sep=,\nT\nid, é,\n1, \"a\"\"\r\nb\",\n"),
        ("load db input --key 1 --no-header", "é;\"b\"\r\nc;d"),
        ("load db input --key id", "[{\"id\":\"é\\u00e9\",\n\"é\":[1.5,{}]},{\"id\":2}]"),
        ("restore db input", "VERSION=3\nformat=print\ndatabase=é\nHEADER=END\n a\\\\\n \\00\nDATA=END\n"),
    ];
    for (args, sample) in samples.iter().cycle().take(300) {
        let mut bytes = sample.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let (at, other) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
            match random.u8(..4) {
                0 => bytes[at] = random.u8(..),
                1 => bytes.insert(at, bytes[other]),
                2 => bytes.truncate(at + 1),
                _ => bytes.swap(at, other),
            }
        }
        scratch.write("input", &bytes);
        let outcome = scratch.run(args);
        if !outcome.0.status.success() {
            outcome.says(2, &["nothing was stored"]);
        }
    }
}

#[test]
fn a_fault_in_a_row_that_waits_on_an_unnamed_column_has_its_own_line() {
    let scratch = Scratch::new();
    let csv = format!("id,\n1,\n{},\n3,x\n", "k".repeat(2001));
    scratch.run_piped("load db - --key id", csv).says(2, &["line 3: key is 2,001 bytes", "0 rows stored"]);
}
