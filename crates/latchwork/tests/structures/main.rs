//! Expiry, counters in transactions, caches, queues and locks.

#[path = "../support/mod.rs"]
mod support;

mod cache;
mod check;
mod counters;
mod expiry;
mod kills;
mod lock;
mod names;
mod queue;

use std::fmt::Debug;
use std::time::Duration;

use latchwork::testing::{self, TestOptions};
use latchwork::{Db, Durability, Error, Options, Result};
use support::{Site, steps};

const TICK: Duration = Duration::from_millis(10);
const HOUR: Duration = Duration::from_secs(3600);

/// A lost wake-up is then a hang.
fn options() -> Options {
    Options::new().durability(Durability::Relaxed).without_own_looks()
}

fn open(site: &Site) -> Db {
    options().open(site.path("db")).unwrap()
}

/// One whose clock stands still for 45 s, but for [`pass`], which may add up to 14 s.
fn open_frozen(site: &Site) -> Db {
    let db = open(site);
    pass(&db, Duration::from_secs(45));
    db
}

fn pass(db: &Db, time: Duration) {
    testing::advance_clock(db, time).unwrap();
}

#[track_caller]
fn assert_invalid<T: Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Invalid { .. }) && error.to_string().contains(words), "{error}");
}

/// Runs `work` on a thread that a failing test need not wait for. The function that is returned gives its result.
fn begin<T: Send + 'static, W: FnOnce() -> T + Send + 'static>(work: W) -> impl FnOnce() -> T {
    let thread = std::thread::spawn(work);
    move || {
        support::wait_until("a thread ends", || thread.is_finished());
        thread.join().unwrap()
    }
}

fn pages_used(db: &Db) -> u64 {
    db.stats().map(|stats| stats.pages - stats.free_pages).unwrap()
}
