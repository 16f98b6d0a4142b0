//! `--keys`: integers and tuples.

use crate::support::Scratch;

#[test]
fn integers_are_taken_and_printed_in_their_order() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("rows.csv"), "id,name\n10,ten\n 9 ,nine\n+300,many\n").unwrap();
    scratch.run("load db rows.csv --key id --value name --keys int").ok();
    scratch.run("put db -1 less --keys int").ok();
    assert_eq!(scratch.run("scan db --keys int --to 300").ok(), "-1\tless\n9\tnine\n10\tten\n");
    assert_eq!(
        scratch.run("scan db --keys int --from 11 --format jsonl").ok(),
        "{\"key\":300,\"value\":\"many\"}\n"
    );
    let table = scratch.open("db").table("main").unwrap().typed::<i32, String>();
    assert_eq!(table.get(9).unwrap().unwrap(), "nine");
}

#[test]
fn tuple_that_is_printed_names_its_key_again_and_a_prefix_goes_by_whole_parts() {
    let scratch = Scratch::new();
    let run = |arguments: &[&str]| {
        let output = scratch.command("").args(arguments).args(["--keys", "tuple"]).output().unwrap();
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
    };
    let keys = [
        r#"["a"]"#,
        r#"["a",null,[null,true],{"hex":"00ff"},{"uuid":"00010203-0405-0607-0809-0a0b0c0d0e0f"}]"#,
        r#"["a",{"int_hex":"-0100000000000000000000000000000000"},-7,1.0,1e300,{"float":"-inf"},{"float32":"1.5"}]"#,
        r#"["a\u0000\u001b"]"#,
    ];
    keys.iter().for_each(|key| assert_eq!(run(&["put", "db", key, "v"]).1, ""));
    let lines = keys.map(|key| format!("{key}\tv\n"));
    assert_eq!(run(&["scan", "db"]).0, lines.concat());
    assert_eq!(run(&["scan", "db", "--prefix", keys[0]]).0, lines[..3].concat());
    for bad in ["a", "('a',)", "[1,]", r#"[{"hex":"0"}]"#, &"[".repeat(100_000)] {
        assert!(run(&["get", "db", bad]).1.contains("JSON array"));
    }
    scratch.run("put db plain v").ok();
    assert!(run(&["scan", "db"]).1.contains("\"plain\" is not in the format"));
}
