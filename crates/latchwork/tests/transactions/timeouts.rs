//! A stopped process holds others up only until their timeout, and only where it must.

use std::time::Duration;

use latchwork::testing::TestOptions;
use latchwork::{Error, Options};

use crate::support::{Child, Site};
use crate::{READY, STOP, listed, once_stopped, open, open_with, relaxed, resume, stop_at};

fn impatient() -> Options {
    relaxed().timeout(Duration::from_millis(30)).without_threads()
}

#[track_caller]
fn assert_waited_for<T: std::fmt::Debug>(result: Result<T, Error>, child: &Child) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Timeout { holder, .. } if holder == Some(child.id())), "{error:?}");
}

fn stop_holding_the_leaf(site: &Site) -> Child {
    once_stopped(site.spawn(0, |site, _| {
        let (_db, table) = open(site);
        stop_at("mtr.applying");
        table.put("k", "theirs").unwrap();
    }))
}

#[test]
fn a_wait_for_a_page_times_out_names_the_holder_and_writes_nothing() {
    let site = Site::new();
    let (db, table) = open_with(&site, impatient());
    let mut tx = db.begin().unwrap();
    tx.put(&table, "ours", "").unwrap();
    let holder = stop_holding_the_leaf(&site);
    assert_waited_for(table.get("k"), &holder);
    assert_waited_for(table.first(), &holder);
    assert_waited_for(table.put("ours", ""), &holder);
    assert_waited_for(db.transact(|tx| tx.put(&table, "ours", "")), &holder);
    assert_waited_for(tx.commit(), &holder);
    resume(holder);
    assert_eq!(listed(table.iter()), "k=theirs");
}

#[test]
fn a_wait_can_be_interrupted() {
    let site = Site::new();
    let (_db, table) = open_with(&site, relaxed().interrupt_when(|| true));
    let holder = stop_holding_the_leaf(&site);
    assert!(matches!(table.put("ours", ""), Err(Error::Interrupted)));
    resume(holder);
    assert!(matches!(table.watch().unwrap().wait(), Err(Error::Interrupted)));
}

#[test]
fn a_timeout_after_the_commit_is_logged_says_that_its_outcome_is_unknown() {
    let site = Site::new();
    let (_db, table) = open_with(&site, impatient());
    let leader = once_stopped(site.spawn(0, |site, _| {
        let (_db, table) = open_with(site, Options::new().without_threads());
        table.put("a", "").unwrap();
        stop_at("log.leading");
        table.put("b", "").unwrap();
    }));
    let result = table.with_durability(latchwork::Durability::Durable).put("c", "");
    assert!(matches!(result, Err(Error::OutcomeUnknown { .. })), "{result:?}");
    resume(leader);
    assert_eq!(listed(table.iter()), "a= b= c=");
}

#[test]
fn a_stopped_reader_holds_no_writer_up() {
    let site = Site::new();
    let (db, table) = open_with(&site, impatient());
    table.put("k", "old").unwrap();
    let reader = site.spawn(0, |site, _| {
        let (db, table) = open(site);
        let mut tx = db.begin().unwrap();
        tx.put(&table, "unfinished", "").unwrap();
        READY.add(site, 1);
        STOP.wait_for(site, 1);
        assert_eq!(listed(tx.iter(&table)), "k=old unfinished=");
    });
    READY.wait_for(&site, 1);
    reader.signal(libc::SIGSTOP);
    let reader = once_stopped(reader);
    STOP.add(&site, 1);
    (0..20_000).for_each(|n| table.put("k", n.to_string()).unwrap());
    db.drop_table("t").unwrap();
    db.reclaim().unwrap();
    resume(reader);
}
