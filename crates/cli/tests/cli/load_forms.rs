//! `load` reads a file the same however it was saved.

use crate::support::{Scratch, pairs, seeded};

const CSV: &str = "id,name,price\n007,\"Müller, Jo\",1.50\nb2,\"say \"\"hi\"\"\",1e3\nc3,Zoë €,\n";
const CSV_ROWS: [(&str, &str); 3] = [
    ("007", r#"{"id":"007","name":"Müller, Jo","price":"1.50"}"#),
    ("b2", r#"{"id":"b2","name":"say \"hi\"","price":"1e3"}"#),
    ("c3", r#"{"id":"c3","name":"Zoë €","price":""}"#),
];
const JSON_ROWS: [(&str, &str); 2] = [
    ("12345678901234567890123", r#"{"id":12345678901234567890123,"n":1.50,"t":[{"a b":"} \" ]"}]}"#),
    ("zoë", r#"{"id":"zo\u00eb","n":1E400,"name":"Zoë €"}"#),
];

fn jsonl() -> String {
    format!("{}\n{}\n", JSON_ROWS[0].1, JSON_ROWS[1].1)
}

/// Loads `content` from a file and from a pipe, and returns the notes.
#[track_caller]
fn assert_loads(content: impl AsRef<[u8]>, flags: &str, rows: &[(&str, &str)]) -> String {
    let (scratch, content) = (Scratch::new(), content.as_ref());
    scratch.write("input", content);
    let from_file = scratch.run(&format!("load file.db input {flags}"));
    let from_pipe = scratch.run_piped(&format!("load pipe.db - {flags}"), content);
    for (outcome, db) in [(&from_file, "file.db"), (&from_pipe, "pipe.db")] {
        assert!(outcome.0.status.success(), "{}", outcome.stderr());
        assert_eq!(scratch.rows(db), pairs(rows));
    }
    from_file.stderr()
}

#[track_caller]
fn assert_like_clean_csv(content: impl AsRef<[u8]>) -> String {
    assert_loads(content, "--key id", &CSV_ROWS)
}

fn with_delimiter(delimiter: &str) -> String {
    CSV.replace(',', delimiter).replace(&format!("Müller{delimiter}"), "Müller,")
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

#[test]
fn cells_are_never_retyped_and_json_is_kept_as_given() {
    assert_eq!(assert_like_clean_csv(CSV), "");
    assert_eq!(assert_loads(jsonl(), "--key id", &JSON_ROWS), "");
    let spaced = r#"{ "id": 1.0,  "a": [1, 2] }"#;
    assert_loads(spaced, "--key id", &[("1.0", spaced)]);
    assert_loads("id,a\n k , v \n", "--key id", &[(" k ", r#"{"id":" k ","a":" v "}"#)]);
}

#[test]
fn marks_and_utf16_change_nothing() {
    for (text, rows) in [(CSV, &CSV_ROWS[..]), (&jsonl(), &JSON_ROWS)] {
        let marked = format!("\u{feff}{text}");
        assert_eq!(assert_loads(&marked, "--key id", rows), "");
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_loads(utf16(&marked, order), "--key id", rows);
            assert_loads(utf16(text, order), "--key id", rows);
        }
    }
}

#[test]
fn windows_1252_is_read_and_noted() {
    for (text, rows) in [(CSV, &CSV_ROWS[..]), (&jsonl(), &JSON_ROWS)] {
        let notes = assert_loads(encoding_rs::WINDOWS_1252.encode(text).0, "--key id", rows);
        assert!(notes.contains("Windows-1252") && notes.contains("--encoding"), "{notes}");
    }
}

#[test]
fn an_encoding_is_still_found_after_megabytes_of_ascii() {
    let start = format!("k,v\n{}", format!("a,{}\n", "x".repeat(1000)).repeat(2000));
    for last in [&b"a,caf\xe9"[..], "a,café".as_bytes()] {
        assert_loads([start.as_bytes(), last].concat(), "--key k --value v", &[("a", "café")]);
    }
}

#[test]
fn a_named_encoding_is_used() {
    let bytes = encoding_rs::SHIFT_JIS.encode("k,v\n表,ソ\n").0;
    assert_loads(bytes, "--key k --value v --encoding shift_jis", &[("表", "ソ")]);
}

#[test]
fn line_ends_and_empty_rows_change_nothing() {
    for end in ["\r\n", "\r", "\n\n", "\n  \n"] {
        assert_like_clean_csv(CSV.replace('\n', end));
        assert_loads(jsonl().replace('\n', end), "--key id", &JSON_ROWS);
    }
    assert_like_clean_csv(CSV.trim_end());
    assert_eq!(assert_like_clean_csv(format!("\n{}", CSV.replace('\n', "\n,,\n"))), "");
}

#[test]
fn the_delimiter_is_found() {
    for delimiter in [";", "\t", "|", ", ", "; "] {
        assert_like_clean_csv(with_delimiter(delimiter));
    }
    assert_like_clean_csv(format!("sep=:\r\n{}", with_delimiter(":")));
    assert_loads(with_delimiter("^"), "--key id --delimiter ^", &CSV_ROWS);
    assert_loads("id;a, b, c\n1;2,5\n", "--key id", &[("1", r#"{"id":"1","a, b, c":"2,5"}"#)]);
}

#[test]
fn a_title_above_the_header_is_passed_over_and_noted() {
    for title in [
        "Price list\n\n",
        "Price list,,\n,,\n",
        "# Exported: today\n# Source: shop\n",
        "Details,,Values\n",
        "\"Spring\" price list\n",
        "ID\n",
        "Sorted by,id\n",
    ] {
        let notes = assert_like_clean_csv(format!("{title}{CSV}"));
        let line = title.lines().count() + 1;
        assert!(notes.contains(&format!("line {line} for the header")), "{notes}");
    }
    assert_like_clean_csv(format!("Prices, in euros, net, 2024\n{}", with_delimiter(";")));
    assert_loads(format!("a,\"b,c\r\nd,e,f\r\n{CSV}"), "--key id --skip 2", &CSV_ROWS);
}

#[test]
fn names_match_in_another_case_and_with_stray_spaces() {
    assert_loads(CSV, "--key ID", &CSV_ROWS);
    assert_loads(jsonl(), "--key Id", &JSON_ROWS);
    assert_like_clean_csv(CSV.replace("id,name,price", "id ,name ,price\u{a0}"));
    assert_loads("id,ID\na,b\n", "--key ID --value id", &[("b", "a")]);
}

#[test]
fn empty_columns_at_the_edges_are_left_out() {
    assert_like_clean_csv(CSV.replace('\n', ",\n"));
    assert_like_clean_csv(CSV.replace('\n', ",\n").replace("price,", "price"));
    assert_like_clean_csv(CSV.replace("price", "price,,"));
    assert_like_clean_csv(String::from_iter(CSV.lines().map(|line| format!(",{line}\n"))));
    assert_loads(",id\n0,a\n", "--key id", &[("a", r#"{"1":"0","id":"a"}"#)]);
}

#[test]
fn an_unnamed_column_that_holds_data_anywhere_is_in_every_row() {
    for (csv, first, second) in [
        ("id,q,\n1,x,y\n2,,\n", r#"{"id":"1","q":"x","3":"y"}"#, r#"{"id":"2","q":"","3":""}"#),
        (",id\n,1\nx,2", r#"{"1":"","id":"1"}"#, r#"{"1":"x","id":"2"}"#),
        ("id; ;q\r1; ;\r2;x;\r", r#"{"id":"1","2":" ","q":""}"#, r#"{"id":"2","2":"x","q":""}"#),
        (",id,,,\n,1,a,,\n,2,, ,b\n", r#"{"id":"1","3":"a","5":""}"#, r#"{"id":"2","3":"","5":"b"}"#),
        ("id,,\n1,\"\"\"\n\",\n2,\"\",\n", r#"{"id":"1","2":"\"\n"}"#, r#"{"id":"2","2":""}"#),
    ] {
        assert_loads(csv, "--key id", &[("1", first), ("2", second)]);
    }
}

#[test]
fn an_unnamed_column_may_have_its_first_data_after_megabytes() {
    let text = "x".repeat(1000);
    let keys = Vec::from_iter((0..6000).map(|index| format!("{index:04}")));
    // The early rows may also stop short of the column, and a margin may stay empty to the end.
    for (header_end, early_end, late_end) in [(",", ",", ",late"), (",", "", ",late"), (",,", ",,", ",late,")]
    {
        let mut csv = format!("id,text{header_end}\n0000,replaced{early_end}\n");
        let mut rows = Vec::new();
        for key in &keys {
            let (end, cell) = if key == "5990" { (late_end, "late") } else { (early_end, "") };
            csv += &format!("{key},{text}{end}\n");
            rows.push(format!(r#"{{"id":"{key}","text":"{text}","3":"{cell}"}}"#));
        }
        let rows = Vec::from_iter(keys.iter().zip(&rows).map(|(key, row)| (key.as_str(), row.as_str())));
        assert_loads(csv, "--key id", &rows);
    }
}

#[test]
fn columns_keep_the_order_of_the_file_wherever_the_key_is() {
    assert_loads("z,a,id\n1,2,k\n", "--key id", &[("k", r#"{"z":"1","a":"2","id":"k"}"#)]);
}

#[test]
fn a_json_array_loads_like_its_lines() {
    let [a, b] = JSON_ROWS.map(|(_, row)| row);
    assert_loads(format!("[{a},{b}]"), "--key id", &JSON_ROWS);
    assert_loads(format!("{a},\n\u{feff}{b},\n"), "--key id", &JSON_ROWS);
    let indented = format!("[\r\n  {a},\r\n  {b}\r\n]").replace("\":", "\": ").replace(",\"", ",\r\n    \"");
    assert_loads(indented, "--key id", &JSON_ROWS);
}

#[test]
fn a_file_with_no_header_has_numbered_columns() {
    let rows = [("a", r#"{"1":"a","2":"1"}"#), ("b", r#"{"1":"b","2":"2,5"}"#)];
    assert_loads("a;1\nb;2,5\n", "--no-header --key 1", &rows);
    assert_loads("a\nb\n", "--no-header --key 1 --value 1", &[("a", "a"), ("b", "b")]);
}

#[test]
fn one_column_can_be_the_value() {
    assert_loads(CSV, "--key id --value Price", &[("007", "1.50"), ("b2", "1e3"), ("c3", "")]);
    let json = r#"{"k":"a","v":"x\ny"} {"k":"b","v":[1.10]}"#;
    assert_loads(json, "--key k --value v", &[("a", "x\ny"), ("b", "[1.10]")]);
}

#[test]
fn quotes_can_be_ordinary_characters() {
    assert_loads("k\tv\na\t\"Hi\" she said\n", "--key k --value v --no-quotes", &[("a", "\"Hi\" she said")]);
}

#[test]
fn rows_that_may_not_be_data_are_stored_and_noted() {
    let notes = assert_loads(
        "k,v\na,1\nk,v\nTotal,1\n",
        "--key k --value v",
        &[("Total", "1"), ("a", "1"), ("k", "v")],
    );
    assert!(notes.contains("line 3 repeats the header"), "{notes}");
    assert!(notes.contains("line 4 looks like a row of totals"), "{notes}");
}

#[test]
fn a_header_or_an_array_with_no_rows_stores_none() {
    assert_loads("id,name\n", "--key id", &[]);
    assert_loads("[ ]", "--key id", &[]);
}

#[test]
fn a_repeated_key_keeps_its_last_row_and_is_reported() {
    let scratch = Scratch::new();
    let report = scratch.run_piped("load db - --key k --value v", "k,v\na,1\nb,2\na,3\na,4\n").ok();
    assert_eq!(report, "4 rows stored in table main: 2 keys, 1 repeated (the last row of each was kept)\n");
    assert_eq!(scratch.rows("db"), pairs(&[("a", "4"), ("b", "2")]));
}

#[test]
fn emoji_and_nuls_neither_hide_unmarked_utf16_nor_suggest_it() {
    for value in ["ok 😀".repeat(50), "ok\0".repeat(50)] {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_loads(utf16(&format!("k,v\n1,{value}\n"), order), "--key k --value v", &[("1", &value)]);
        }
    }
    let padded = format!("a{}b", "\0".repeat(201));
    assert_loads(format!("k,v\n1,{padded}\n"), "--key k --value v", &[("1", &padded)]);
}

#[test]
fn random_cells_survive_wherever_the_buffers_end() {
    let mut random = seeded();
    let pieces = ["\"", ",", "\r\n", "\n", "\r", "é", "😀", "\\", " ", "}", "\0", "plain text"];
    let mut row = |index| {
        let length = if random.u8(..) == 0 { 20_000 } else { random.usize(..200) };
        (format!("{index:05}"), String::from_iter((0..length).map(|_| pieces[random.usize(..pieces.len())])))
    };
    let rows: Vec<_> = (0..4000).map(&mut row).collect();
    let rows: Vec<_> = rows.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
    let csv = rows.iter().map(|(key, value)| format!("{key},\"{}\"\r\n", value.replace('"', "\"\"")));
    let csv = format!("k,v\r\n{}", String::from_iter(csv));
    let json = rows.iter().map(|(key, value)| serde_json::json!({"k": key, "n": -1.5e-9, "v": value}));
    let json = serde_json::to_vec_pretty(&Vec::from_iter(json)).unwrap();
    for content in [utf16(&csv, u16::to_le_bytes), csv.into(), json] {
        assert_loads(content, "--key k --value v", &rows);
    }
}
