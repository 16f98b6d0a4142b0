//! The standard anomalies, each tried between processes; and what must not count as a conflict.

use latchwork::{Db, Table};

use crate::peer::Peer;
use crate::support::Site;
use crate::{listed, open};

/// A table that holds `b=1 d=2`, and transactions that have begun on it.
fn begin<const PEERS: usize>() -> (Site, Db, Table, [Peer; PEERS]) {
    let site = Site::new();
    let (db, table) = open(&site);
    table.put("b", "1").unwrap();
    table.put("d", "2").unwrap();
    let peers = std::array::from_fn(|_| Peer::begin(&site));
    (site, db, table, peers)
}

#[test]
fn no_dirty_write() {
    let (_site, _, table, [mut one, mut two]) = begin();
    one.run("put b one");
    two.run("put b two");
    two.run("put d two");
    one.run("put d one");
    one.run("commit");
    assert_eq!(listed(table.iter()), "b=one d=one");
    two.run("commit");
    assert_eq!(listed(table.iter()), "b=two d=two");
}

#[test]
fn no_aborted_read() {
    let (_site, _, table, [mut one, mut two]) = begin();
    one.run("put b aborted");
    two.expect("get b", "1");
    assert_eq!(listed(table.iter()), "b=1 d=2");
    one.run("abort");
    two.expect("get b", "1");
    two.run("put d 3");
    two.run("commit");
    assert_eq!(listed(table.iter()), "b=1 d=3");
}

#[test]
fn no_intermediate_read() {
    let (site, _, _, [mut one, mut two]) = begin();
    one.run("put b draft");
    let mut three = Peer::begin(&site);
    two.expect("get b", "1");
    one.run("put b final");
    one.run("commit");
    two.expect("get b", "1");
    three.expect("get b", "1");
    Peer::begin(&site).expect("get b", "final");
}

#[test]
fn no_circular_information_flow() {
    let (_site, _, table, [mut one, mut two]) = begin();
    one.run("put b one");
    two.run("put d two");
    one.expect("get d", "2");
    two.expect("get b", "1");
    one.run("commit");
    two.expect("commit", "conflict");
    assert_eq!(listed(table.iter()), "b=one d=2");
}

#[test]
fn no_observed_transaction_vanishes() {
    let (site, _, _, [mut one, mut two]) = begin();
    one.run("put b one");
    one.run("put d one");
    two.run("put b two");
    one.run("commit");
    let mut three = Peer::begin(&site);
    three.expect("get b", "one");
    two.run("put d two");
    two.run("commit");
    three.expect("get d", "one");
    three.expect("scan a z", "b=one d=one");
    three.run("commit");
}

#[test]
fn no_lost_update() {
    let (_site, _, table, [mut one, mut two]) = begin();
    one.expect("get b", "1");
    two.expect("get b", "1");
    one.run("put b 11");
    two.run("put b 21");
    one.run("commit");
    two.expect("commit", "conflict");
    assert_eq!(listed(table.iter()), "b=11 d=2");
}

#[test]
fn no_read_skew() {
    let (_site, _, _, [mut reader, mut writer, mut mover]) = begin();
    reader.expect("get b", "1");
    writer.expect("get b", "1");
    mover.run("put b 0");
    mover.run("put d 3");
    mover.run("commit");
    reader.expect("get d", "2");
    reader.run("commit");
    writer.expect("get d", "2");
    writer.run("put sum 3");
    writer.expect("commit", "conflict");
}

#[test]
fn no_write_skew() {
    let (_site, _, table, [mut one, mut two]) = begin();
    for peer in [&mut one, &mut two] {
        peer.expect("get b", "1");
        peer.expect("get d", "2");
    }
    one.run("delete b");
    two.run("delete d");
    one.run("commit");
    two.expect("commit", "conflict");
    assert_eq!(listed(table.iter()), "d=2");
}

/// A transaction makes `read` and sees `seen`; another commits `change`; the first writes and commits.
#[track_caller]
fn race(read: &str, seen: &str, change: &str, outcome: &str) {
    let (_site, db, table, [mut one, mut two]) = begin();
    one.expect(read, seen);
    two.run(change);
    two.run("commit");
    // The evidence must outlast pruning.
    db.reclaim().unwrap();
    one.run("put ~ 0");
    one.expect("commit", outcome);
    assert_eq!(table.contains_key("~").unwrap(), outcome == "ok");
}

#[test]
fn no_phantom_in_a_forward_range() {
    for change in ["put a 0", "put c 0", "put e 0", "delete d"] {
        race("scan a f", "b=1 d=2", change, "conflict");
    }
    race("first", "b=1", "put a 0", "conflict");
    race("prefix b", "b=1", "put bb 0", "conflict");
    race("clear a f", "ok", "put c 0", "conflict");
}

#[test]
fn no_phantom_in_a_reverse_range() {
    for change in ["put a 0", "put c 0", "put e 0", "delete b"] {
        race("reverse a f", "d=2 b=1", change, "conflict");
    }
    race("last", "d=2", "put e 0", "conflict");
}

#[test]
fn no_phantom_in_an_empty_range() {
    race("scan m p", "", "put m 0", "conflict");
    race("reverse m p", "", "put o 0", "conflict");
    race("get m", "none", "put m 0", "conflict");
}

#[test]
fn a_change_just_outside_what_was_read_is_no_conflict() {
    race("get b", "1", "put d 0", "ok");
    race("get c", "none", "put cc 0", "ok");
    race("scan b d", "b=1", "put d 0", "ok");
    race("reverse c e", "d=2", "delete b", "ok");
    race("first", "b=1", "put ba 0", "ok");
    race("last", "d=2", "put c 0", "ok");
    race("put d 3", "ok", "put d 0", "ok");
}

#[test]
fn splits_and_merges_neither_make_a_conflict_nor_hide_one() {
    let (_site, db, table, [mut clear, mut haunted]) = begin();
    clear.expect("scan a c", "b=1");
    haunted.expect("scan c5000 c5001", "");
    (0..10_000).for_each(|n| table.put(format!("c{n:04}"), [0; 50]).unwrap());
    assert_eq!(table.delete_range("c".."d").unwrap(), 10_000);
    db.reclaim().unwrap();
    clear.run("put b 5");
    clear.run("commit");
    haunted.run("put d 5");
    haunted.expect("commit", "conflict");
}

#[test]
fn dropping_a_table_conflicts_with_its_readers() {
    let (_site, db, table, [mut reader, mut blind]) = begin();
    reader.expect("get b", "1");
    reader.run("put c 3");
    blind.run("put e 4");
    assert!(db.drop_table("t").unwrap());
    reader.expect("commit", "conflict");
    blind.run("commit");
    assert_eq!((listed(table.iter()), db.tables().unwrap()), ("e=4".into(), vec!["t".into()]));
}

#[test]
fn a_transaction_reads_its_own_writes_in_both_directions() {
    let (_site, _, _, [mut one]) = begin();
    ["put a 0", "delete b", "put c 3", "put d 4", "put e 5", "delete e"]
        .into_iter()
        .for_each(|order| one.run(order));
    one.expect("get b", "none");
    one.expect("scan a z", "a=0 c=3 d=4");
    one.expect("reverse a z", "d=4 c=3 a=0");
    one.run("clear c z");
    one.expect("last", "a=0");
}
