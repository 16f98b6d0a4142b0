//! The `tracing` events for recovery, resets, checkpoints and long waits.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Mutex, Once};

use latchwork::Db;
use latchwork::testing::{Fate, arm};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::support::{Site, wait_until};
use crate::wait_until_stopped;

type Fields = BTreeMap<&'static str, String>;

static EVENTS: Mutex<Vec<(Level, Fields)>> = Mutex::new(Vec::new());

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target().starts_with("latchwork")
    }

    fn event(&self, event: &Event<'_>) {
        let mut fields = Fields::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            _ = fields.insert(field.name(), format!("{value:?}"))
        });
        EVENTS.lock().unwrap().push((*event.metadata().level(), fields));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        unreachable!("no span is enabled")
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Opens the site's database, with this process's events recorded.
fn open(site: &Site) -> Db {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| tracing::subscriber::set_global_default(Recorder).unwrap());
    Db::open(site.path("db")).unwrap()
}

/// The events so far about `db` that have this level and message.
fn events(db: &Db, level: Level, message: &str) -> Vec<Fields> {
    let path = db.path().display().to_string();
    let is_wanted = |(at, fields): &&(Level, Fields)| {
        *at == level && fields["message"] == message && fields.get("path") == Some(&path)
    };
    EVENTS.lock().unwrap().iter().filter(is_wanted).map(|(_, fields)| fields.clone()).collect()
}

/// Commits once, and meets `fate` in a second commit, with the key's page latched.
fn put_until(site: &Site, fate: Fate) {
    let table = Db::open(site.path("db")).unwrap().table("t").unwrap();
    table.put("k", "first").unwrap();
    arm("mtr.marked", 0, fate);
    table.put("k", "second").unwrap();
}

#[test]
fn recovery_is_reported_and_a_clean_open_is_not() {
    let site = Site::new();
    site.spawn(0, |site, _| put_until(site, Fate::Kill)).expect_killed();
    open(&site).close().unwrap();
    let db = open(&site);
    let [event] = &events(&db, Level::INFO, "redoing the log")[..] else { panic!("not one recovery") };
    assert!(event["bytes"].parse::<u64>().unwrap() > 0);
}

#[test]
fn a_reset_is_reported_with_the_dead_process() {
    let site = Site::new();
    let db = open(&site);
    let child = site.spawn(0, |site, _| put_until(site, Fate::Kill));
    let pid = child.id();
    child.expect_killed();
    assert_eq!(db.table("t").unwrap().get("k").unwrap().unwrap(), b"first");
    let [event] = &events(&db, Level::INFO, "reset the latches of a dead process")[..] else {
        panic!("not one reset")
    };
    assert_eq!(event["pid"], pid.to_string());
    assert_eq!(db.stats().unwrap().resets, 1);
}

#[test]
fn each_checkpoint_is_reported() {
    let site = Site::new();
    let db = open(&site);
    for count in 1..=2 {
        db.table("t").unwrap().put("k", "v").unwrap();
        db.reclaim().unwrap();
        assert_eq!(events(&db, Level::DEBUG, "checkpoint").len(), count);
        assert_eq!(db.stats().unwrap().checkpoints, count as u64);
    }
}

#[test]
fn a_long_wait_is_reported_and_listed_with_the_holder() {
    let site = Site::new();
    let db = open(&site);
    let table = db.table("t").unwrap();
    let child = site.spawn(0, |site, _| put_until(site, Fate::Stop));
    wait_until_stopped(&child);
    let waiter = std::thread::spawn(move || table.put("k", "third").unwrap());

    let holder = child.id();
    wait_until("the wait is reported", || !events(&db, Level::WARN, "long wait").is_empty());
    assert_eq!(events(&db, Level::WARN, "long wait")[0]["holder"], holder.to_string());
    wait_until("the wait is listed", || {
        let blocked = db.stats().unwrap().blocked;
        blocked.iter().any(|client| (client.pid, client.holder) == (std::process::id(), Some(holder)))
    });
    child.signal(libc::SIGCONT);
    child.finish();
    waiter.join().unwrap();
    assert!(db.stats().unwrap().waits.iter().any(|group| group.wait_time.as_secs() >= 1));
}
