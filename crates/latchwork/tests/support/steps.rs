//! Keeping a test and its children in step, and the few calls that most tests make.

use std::fmt::Debug;
use std::sync::atomic::Ordering::SeqCst;

use latchwork::{Db, Error, Options, Result, Table};

use super::{Child, Site, wait_until};

const STEP: u64 = 99;

/// Tells the other processes that the test has come to `step`.
pub fn reach(site: &Site, step: u64) {
    site.counter(STEP).fetch_max(step, SeqCst);
}

pub fn has_reached(site: &Site, step: u64) -> bool {
    site.counter(STEP).load(SeqCst) >= step
}

#[track_caller]
pub fn wait_for(site: &Site, step: u64) {
    wait_until(&format!("step {step}"), || has_reached(site, step));
}

/// Waits for `child` to reach `step`, and fails at once if it fails first.
#[track_caller]
pub fn follow(site: &Site, child: &mut Child, step: u64) {
    wait_until(&format!("a child reaches step {step}"), || {
        assert!(child.ended().is_none_or(|status| status.success()), "a child failed");
        has_reached(site, step)
    });
}

/// Waits for `child` to stop, as at a kill point.
#[track_caller]
pub fn wait_until_stopped(child: &mut Child) {
    wait_until("a child stops", || {
        assert_eq!(child.ended(), None);
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        status.contains("State:\tT")
    });
}

pub fn idle_until_killed() -> ! {
    std::thread::sleep(2 * super::HANG);
    panic!("nobody killed this process");
}

/// The site's database, and one table of it.
pub fn open(site: &Site) -> (Db, Table) {
    open_with(site, Options::new())
}

pub fn open_with(site: &Site, options: Options) -> (Db, Table) {
    let db = options.open(site.path("db")).unwrap();
    let table = db.table("main").unwrap();
    (db, table)
}

pub fn text(table: &Table, key: &str) -> Option<String> {
    table.get(key).unwrap().map(|value| String::from_utf8(value).unwrap())
}

#[track_caller]
pub fn assert_sound(db: &Db) {
    assert_eq!(db.check().unwrap().problems, [""; 0]);
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T>, words: &[&str]) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Refused { .. }), "{error:?}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}
