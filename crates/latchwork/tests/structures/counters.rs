//! `add` and `add_blind` in a transaction.

use latchwork::{Error, Ttl};

use crate::steps::text;
use crate::support::{Child, Site};
use crate::{TICK, assert_invalid, open, open_frozen, pass};

#[test]
fn add_conflicts_with_another_and_add_blind_does_not() {
    let site = Site::new();
    let db = open(&site);
    let table = db.table("t").unwrap();
    let [mut reading, mut blind] = [(); 2].map(|()| db.begin().unwrap());
    assert_eq!(reading.add(&table, "n", 1).unwrap(), 1);
    blind.add_blind(&table, "n", 10).unwrap();
    blind.add_blind(&table, "n", 20).unwrap();
    table.add("n", 100).unwrap();
    assert!(matches!(reading.commit(), Err(Error::Conflict)));
    blind.commit().unwrap();
    assert_eq!(text(&table, "n").unwrap(), "130");
}

#[test]
fn transaction_sees_its_blind_adds_and_has_read_only_those_that_it_came_to() {
    let site = Site::new();
    let db = open(&site);
    let table = db.table("t").unwrap();
    for (changed, conflicts) in [("z", false), ("a", true)] {
        ["a", "z"].into_iter().for_each(|key| table.put(key, "1").unwrap());
        let mut tx = db.begin().unwrap();
        ["a", "z"].into_iter().for_each(|key| tx.add_blind(&table, key, 5).unwrap());
        assert_eq!(tx.first(&table).unwrap().unwrap().1, b"6");
        assert_eq!(tx.get(&table, "a").unwrap().unwrap(), b"6");
        table.add(changed, 1).unwrap();
        assert_eq!(tx.commit().is_err(), conflicts);
        assert_eq!(text(&table, changed).unwrap(), if conflicts { "2" } else { "7" });
    }
}

#[test]
fn each_iterator_sees_the_adds_and_writes_that_came_before_it() {
    let site = Site::new();
    let db = open(&site);
    let (table, mut tx) = (db.table("t").unwrap(), db.begin().unwrap());
    let mut iterators = Vec::new();
    for _ in 0..3 {
        tx.add_blind(&table, "n", 1).unwrap();
        iterators.push(tx.iter(&table));
    }
    tx.add_blind(&table, "other", 1).and_then(|()| tx.put(&table, "n", "put")).unwrap();
    iterators.push(tx.iter(&table));
    let firsts = iterators.iter_mut().map(|entries| entries.next().unwrap().unwrap().1);
    assert_eq!(Vec::from_iter(firsts), ["1", "2", "3", "put"].map(str::as_bytes));
}

#[test]
fn transaction_with_a_blind_add_still_validates_what_it_read() {
    let site = Site::new();
    let db = open(&site);
    let (table, mut tx) = (db.table("t").unwrap(), db.begin().unwrap());
    tx.get(&table, "read").unwrap();
    tx.add_blind(&table, "n", 1).unwrap();
    table.put("read", "changed").unwrap();
    assert!(matches!(tx.commit(), Err(Error::Conflict)));
    assert_eq!(text(&table, "n"), None);
}

#[test]
fn blind_add_to_what_is_no_number_fails_the_whole_commit() {
    let site = Site::new();
    let db = open(&site);
    let table = db.table("t").unwrap();
    for (value, words) in [("text", "not a 64-bit"), ("9223372036854775807", "overflows")] {
        let mut tx = db.begin().unwrap();
        tx.add_blind(&table, "n", 1).and_then(|()| tx.put(&table, "other", "")).unwrap();
        table.put("n", value).unwrap();
        assert_invalid(tx.commit(), words);
        assert_eq!(text(&table, "other"), None);
    }
}

#[test]
fn counter_keeps_the_deadline_of_its_first_add() {
    let site = Site::new();
    let db = open_frozen(&site);
    let table = db.table("t").unwrap().with_ttl(2 * TICK).unwrap();
    for (count, ticks_left) in [("1", 2), ("2", 1), ("1", 2)] {
        db.transact(|tx| tx.add_blind(&table, "n", 1)).unwrap();
        assert_eq!(
            (&text(&table, "n").unwrap()[..], table.ttl("n").unwrap()),
            (count, Ttl::Left(TICK * ticks_left))
        );
        pass(&db, TICK);
    }
}

#[test]
fn blind_adds_of_many_processes_all_commit_and_all_count() {
    let site = Site::new();
    let add = |site: &Site, _| {
        let db = open(site);
        let table = db.table("t").unwrap();
        for _ in 0..1000 {
            let mut tx = db.begin().unwrap();
            tx.add_blind(&table, "up", 1).and_then(|()| tx.add_blind(&table, "down", -1)).unwrap();
            tx.commit().unwrap();
            table.add("up", 1).unwrap();
        }
    };
    Vec::from_iter((0..6).map(|number| site.spawn(number, add))).into_iter().for_each(Child::finish);
    let table = open(&site).table("t").unwrap();
    assert_eq!(["up", "down"].map(|key| text(&table, key).unwrap()), ["12000", "-6000"]);
}
