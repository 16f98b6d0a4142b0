//! What a table offers beyond get and put, and the list of tables.

use std::ops::Bound::{Excluded, Unbounded};

use latchwork::Error;

use crate::support::Site;
use crate::{assert_sound, listed, open, text};

#[test]
fn compare_and_swap_inserts_replaces_and_deletes_only_on_a_match() {
    let site = Site::new();
    let (_, table) = open(&site);
    let swap = |expected, new| (table.compare_and_swap("k", expected, new).unwrap(), listed(table.iter()));
    assert_eq!(swap(Some(b""), Some(b"1")), (false, "".into()));
    assert_eq!(swap(None, Some(b"1")), (true, "k=1".into()));
    assert_eq!(swap(None, Some(b"2")), (false, "k=1".into()));
    assert_eq!(swap(Some(b"1"), Some(b"2")), (true, "k=2".into()));
    assert_eq!(swap(Some(b"1"), None), (false, "k=2".into()));
    assert_eq!(swap(Some(b"2"), None), (true, "".into()));
}

#[test]
fn add_keeps_decimal_text_and_refuses_what_is_no_number_or_overflows() {
    let site = Site::new();
    let (_, table) = open(&site);
    assert_eq!([5, -7].map(|amount| table.add("n", amount).unwrap()), [5, -2]);
    assert_eq!(text(table.get("n").unwrap()), "-2");
    let longest_key = [b'k'; latchwork::MAX_KEY_SIZE];
    assert_eq!([i64::MIN, 1].map(|amount| table.add(longest_key, amount).unwrap()), [i64::MIN, i64::MIN + 1]);
    for value in ["", "1.5", "x", &"1".repeat(9000), &i64::MAX.to_string()] {
        table.put("bad", value).unwrap();
        assert!(matches!(table.add("bad", 1), Err(Error::Invalid { .. })));
        assert_eq!(text(table.get("bad").unwrap()), value);
    }
}

#[test]
fn ranges_ends_and_prefixes_stay_inside_their_table() {
    let site = Site::new();
    let (db, table) = open(&site);
    (0..20).for_each(|n| db.table(&n.to_string()).unwrap().put("other", "").unwrap());
    assert_eq!((table.first().unwrap(), table.last().unwrap()), (None, None));
    ["", "a", "ab", "b"].iter().for_each(|key| table.put(key, "1").unwrap());
    assert_eq!(listed(table.range(..)), "=1 a=1 ab=1 b=1");
    assert_eq!(listed(table.range("a"..="ab").rev()), "ab=1 a=1");
    assert_eq!(listed(table.range((Excluded("a"), Unbounded))), "ab=1 b=1");
    assert_eq!(listed(table.range("b".."a")), "");
    assert_eq!(listed(table.prefix("a")), "a=1 ab=1");
    assert_eq!(listed(table.range("a".repeat(9000)..)), "ab=1 b=1");
    table.put([255, 255], "top").unwrap();
    assert_eq!(table.prefix([255]).count(), 1);
    assert_eq!(table.first().unwrap().unwrap().0, b"");
    assert_eq!(table.last().unwrap().unwrap().1, b"top");
    assert_eq!(table.iter().next_back_ref().unwrap().unwrap(), (&[255, 255][..], &b"top"[..]));
    let size = table.size().unwrap();
    assert_eq!((size.entries, size.key_bytes, size.value_bytes), (5, 6, 7));
}

#[test]
fn deleting_a_range_counts_its_keys_and_spares_a_snapshot() {
    let site = Site::new();
    let (db, table) = open(&site);
    let key = u32::to_be_bytes;
    db.transact(|tx| (0..20_000).try_for_each(|n| tx.put(&table, key(n), [7; 40]))).unwrap();
    let before = db.snapshot().unwrap();
    assert_eq!(table.delete_range(key(10)..key(20)).unwrap(), 10);
    assert_eq!(table.delete_range(key(5)..key(19_999)).unwrap(), 19_984);
    assert_eq!(table.delete_range(key(5)..key(19_999)).unwrap(), 0);
    db.reclaim().unwrap();
    assert_eq!((table.iter().count(), before.iter(&table).count()), (6, 20_000));
    assert_sound(&db);
}

#[test]
fn a_table_exists_from_its_first_put_until_any_process_drops_it() {
    let site = Site::new();
    let (db, table) = open(&site);
    table.delete("k").unwrap();
    assert_eq!(db.tables().unwrap(), [""; 0]);
    assert!(!db.drop_table("t").unwrap());
    table.put("k", "1").unwrap();
    table.put("k", "2").unwrap();
    db.create_table("empty").unwrap();
    let before = db.snapshot().unwrap();

    site.spawn(0, |site, _| assert!(open(site).0.drop_table("t").unwrap())).finish();
    assert_eq!((db.tables().unwrap(), listed(table.iter())), (vec!["empty".into()], "".into()));
    assert_eq!(before.tables().unwrap(), ["empty", "t"]);
    assert_eq!(listed(before.iter(&table)), "k=2");
    table.put("again", "3").unwrap();
    assert_eq!(db.tables().unwrap(), ["empty", "t"]);
}

#[test]
fn a_table_with_keys_is_listed_however_puts_and_drops_race() {
    let site = Site::new();
    let (db, table) = open(&site);
    let writer = site.spawn(0, |site, _| {
        let (_, table) = open(site);
        while crate::STOP.get(site) == 0 {
            table.put("k", "v").unwrap();
            crate::DONE.add(site, 1);
        }
    });
    crate::DONE.wait_for(&site, 1);
    for _ in 0..3000 {
        db.drop_table("t").unwrap();
        let snapshot = db.snapshot().unwrap();
        assert_eq!(snapshot.iter(&table).count(), snapshot.tables().unwrap().len());
    }
    crate::STOP.add(&site, 1);
    writer.finish();
}
