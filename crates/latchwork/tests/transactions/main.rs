//! Transactions and snapshots, between real processes.

#[path = "../support/mod.rs"]
mod support;

mod allocation;
mod anomalies;
mod checker;
mod contention;
mod durability;
mod endings;
mod growth;
mod large;
mod limits;
mod overlap;
mod peer;
mod pipelined;
mod races;
mod tables;
mod timeouts;
mod watch;

use std::sync::atomic::Ordering::SeqCst;

use latchwork::testing::{Fate, arm};
use latchwork::{Db, Durability, Iter, Options, Table};
use support::{Child, Site, wait_until};

/// The site's database, and its table `t`.
fn open_with(site: &Site, options: Options) -> (Db, Table) {
    let db = options.open(site.path("db")).unwrap();
    let table = db.table("t").unwrap();
    (db, table)
}

fn relaxed() -> Options {
    Options::new().durability(Durability::Relaxed)
}

fn open(site: &Site) -> (Db, Table) {
    open_with(site, relaxed())
}

fn text(value: Option<Vec<u8>>) -> String {
    value.map_or("none".into(), |value| String::from_utf8(value).unwrap())
}

fn number(value: Option<Vec<u8>>) -> u64 {
    value.map_or(0, |value| text(Some(value)).parse().unwrap())
}

/// Entries as `a=1 b=2`.
fn listed(entries: impl Iterator<Item = <Iter as Iterator>::Item>) -> String {
    let pairs = entries.map(Result::unwrap).map(|(key, value)| [key, value].join(&b'='));
    text(Some(pairs.collect::<Vec<_>>().join(&b' ')))
}

#[track_caller]
fn assert_sound(db: &Db) {
    assert_eq!(db.check().unwrap().problems, [""; 0]);
}

/// Has this process stop itself when it next reaches `point`.
fn stop_at(point: &str) {
    arm(point, 0, Fate::Stop);
}

fn once_stopped(child: Child) -> Child {
    let status = format!("/proc/{}/status", child.id());
    wait_until("the child stops", || {
        let status = std::fs::read_to_string(&status).unwrap();
        assert!(!status.contains("State:\tZ"), "the child ended instead of stopping");
        status.contains("State:\tT")
    });
    child
}

#[track_caller]
fn resume(child: Child) {
    child.signal(libc::SIGCONT);
    child.finish();
}

/// A counter of the site, by which processes tell each other how far they are.
#[derive(Clone, Copy)]
struct Tally(u64);

impl Tally {
    fn get(self, site: &Site) -> u64 {
        site.counter(self.0).load(SeqCst)
    }

    fn add(self, site: &Site, amount: u64) {
        site.counter(self.0).fetch_add(amount, SeqCst);
    }

    #[track_caller]
    fn wait_for(self, site: &Site, count: u64) {
        wait_until("the others get there", || self.get(site) >= count);
    }
}

const READY: Tally = Tally(0);
const STOP: Tally = Tally(1);
const DONE: Tally = Tally(2);

/// What the child with that number has done.
fn progress(child: u64) -> Tally {
    Tally(8 + child)
}
