//! Past each limit, the error states it and nothing is left behind.

use latchwork::{Error, MAX_KEY_SIZE, MAX_TRANSACTION_SIZE, MAX_VALUE_SIZE};

use crate::support::{Site, sized};
use crate::{DONE, READY, STOP, assert_sound, listed, open, open_with, relaxed};

#[track_caller]
fn assert_past<T: std::fmt::Debug>(result: Result<T, Error>, expected: usize, words: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Limit { limit, .. } if limit == expected as u64), "{error:?}");
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn a_key_may_be_as_long_as_the_limit_and_no_longer() {
    let site = Site::new();
    let (db, table) = open(&site);
    let (key, words) = ([b'k'; MAX_KEY_SIZE + 1], "key is 2,001 bytes; the limit is 2,000");
    assert_past(table.put(key, ""), MAX_KEY_SIZE, words);
    assert_past(table.get(key), MAX_KEY_SIZE, words);
    assert_past(table.delete(key), MAX_KEY_SIZE, words);
    assert_past(table.add(key, 1), MAX_KEY_SIZE, words);
    assert_past(db.transact(|tx| tx.put(&table, "a", "").and(tx.put(&table, key, ""))), MAX_KEY_SIZE, words);
    assert_eq!(db.tables().unwrap(), [""; 0]);
    table.put(&key[1..], "v").unwrap();
    assert_eq!(table.get(&key[1..]).unwrap().unwrap(), b"v");
}

#[test]
fn a_value_may_be_as_long_as_the_limit_and_no_longer() {
    let site = Site::new();
    let (db, table) = open(&site);
    let mut value = vec![0; MAX_VALUE_SIZE + 1];
    let words = "value is 1,073,741,825 bytes; the limit is 1,073,741,824";
    assert_past(table.put("k", &value), MAX_VALUE_SIZE, words);
    assert_past(db.transact(|tx| tx.put(&table, "k", &value)), MAX_VALUE_SIZE, words);
    assert_eq!(db.tables().unwrap(), [""; 0]);

    value.truncate(sized(5 << 20, MAX_VALUE_SIZE));
    (0..value.len()).step_by(1000).for_each(|at| value[at] = (at % 251) as u8);
    table.put("k", &value).unwrap();
    assert!(table.get("k").unwrap().unwrap() == value);
    assert_sound(&db);
}

#[test]
fn a_transaction_past_its_limit_leaves_nothing() {
    let site = Site::new();
    let (db, table) = open(&site);
    let value = vec![0; MAX_VALUE_SIZE];
    let result = db.transact(|tx| ["a", "b"].iter().try_for_each(|key| tx.put(&table, key, &value)));
    assert_past(
        result,
        MAX_TRANSACTION_SIZE,
        "transaction is 2,147,483,650 bytes; the limit is 2,147,483,648",
    );
    assert_eq!(db.tables().unwrap(), [""; 0]);
}

#[test]
fn a_table_name_has_from_1_to_255_bytes() {
    let site = Site::new();
    let (db, _) = open(&site);
    assert!(matches!(db.table(""), Err(Error::Invalid { .. })));
    assert_past(db.table(&"n".repeat(256)), 255, "the limit is 255");
    db.create_table(&"n".repeat(255)).unwrap();
    assert_eq!(db.tables().unwrap(), ["n".repeat(255)]);
}

#[test]
fn one_client_too_many_is_refused_until_another_dies() {
    let site = Site::new();
    let (_db, table) = open_with(&site, relaxed().max_clients(2));
    table.put("first", "").unwrap();
    let second = site.spawn(0, |site, _| {
        let (_db, table) = open(site);
        table.put("second", "").unwrap();
        READY.add(site, 1);
        STOP.wait_for(site, 1);
    });
    READY.wait_for(&site, 1);
    let third = site.spawn(0, |site, _| {
        let put = |key| relaxed().open(site.path("db"))?.table("t")?.put(key, "");
        assert_past(put("refused"), 2, "too many clients; the limit is 2. Raise `max_clients`");
        READY.add(site, 1);
        DONE.wait_for(site, 1);
        put("third").unwrap();
    });
    READY.wait_for(&site, 2);
    second.kill();
    DONE.add(&site, 1);
    third.finish();
    assert_eq!(listed(table.iter()), "first= second= third=");
}

#[test]
fn one_snapshot_too_many_is_refused_until_another_ends() {
    let site = Site::new();
    let (db, table) = open_with(&site, relaxed().max_clients(2));
    let mut snapshots: Vec<_> = std::iter::from_fn(|| db.snapshot().ok()).take(10_000).collect();
    assert!(snapshots.len() >= 8);
    assert_past(db.begin(), snapshots.len(), "too many open snapshots");
    assert_past(table.first(), snapshots.len(), "`max_clients`");
    snapshots.pop();
    db.transact(|tx| tx.put(&table, "k", "v")).unwrap();
}
