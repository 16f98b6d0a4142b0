//! Opening and closing, by many processes and in odd ways.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use latchwork::{Db, Durability, Options};
use tracing::{Event, Level, Metadata, span};

use crate::files;
use crate::steps::{assert_sound, follow, open, open_with, reach, text, wait_for};
use crate::support::{Child, Site, sized, wait_until};

#[test]
fn two_hundred_processes_create_one_database_at_once() {
    let site = Site::new();
    let work = |site: &Site, number: u64| {
        site.counter(0).fetch_add(1, SeqCst);
        // A lock, unlike polling, lets them all go in one instant.
        std::fs::File::open(site.path("start")).unwrap().lock_shared().unwrap();
        let (_db, table) = open(site);
        table.put(number.to_string(), "").unwrap();
        table.add("count", 1).unwrap();
    };
    let start = std::fs::File::create(site.path("start")).unwrap();
    start.lock().unwrap();
    let children: Vec<_> = (0..200).map(|number| site.spawn(number, work)).collect();
    wait_until("all have started", || site.counter(0).load(SeqCst) == 200);
    start.unlock().unwrap();
    children.into_iter().for_each(Child::finish);
    let (db, table) = open(&site);
    assert_eq!((table.iter().count(), text(&table, "count")), (201, Some("200".into())));
    assert_sound(&db);
}

#[test]
fn no_write_is_lost_between_last_closes_and_first_opens() {
    let (site, rounds) = (Site::new(), sized(60, 3000));
    let work = |site: &Site, rounds: u64| {
        for _ in 0..rounds {
            let (db, table) = open_with(site, Options::new().durability(Durability::Relaxed));
            table.add("count", 1).unwrap();
            // The count of commits starts anew with each region.
            site.counter(0).fetch_add((db.stats().unwrap().commits == 1).into(), SeqCst);
            drop(table);
            db.close().unwrap();
            std::thread::sleep(Duration::from_micros(fastrand::u64(..10_000)));
        }
    };
    [(); 4].map(|()| site.spawn(rounds, work)).into_iter().for_each(Child::finish);
    assert!(!files::region(&site).unwrap().exists(), "the last close left its region");
    let (db, table) = open(&site);
    assert_eq!(text(&table, "count"), Some((4 * rounds).to_string()));
    assert_sound(&db);
    println!("{} first opens", site.counter(0).load(SeqCst));
}

/// Fails unless another process finds this one attached and alive.
fn assert_seen_from_outside(site: &Site) {
    let look = |site: &Site, pid: u64| {
        let (db, table) = open(site);
        assert!(db.stats().unwrap().processes.contains(&(pid as u32)));
        table.put("outside", "seen").unwrap();
    };
    site.spawn(std::process::id().into(), look).finish();
}

#[test]
fn a_handle_works_after_another_to_the_same_directory_is_closed() {
    let site = Site::new();
    let (db, table) = open(&site);
    std::os::unix::fs::symlink(site.path("db"), site.path("link")).unwrap();
    let other = Db::open(site.path("link")).unwrap();
    other.table("main").unwrap().put("key", "by the link").unwrap();
    other.close().unwrap();
    assert_seen_from_outside(&site);
    assert_eq!(text(&table, "key").unwrap(), "by the link");
    assert_eq!(text(&table, "outside").unwrap(), "seen");
    table.put("key", "directly").unwrap();
    assert_sound(&db);
}

#[test]
fn reading_the_files_as_plain_files_loses_no_lock() {
    let site = Site::new();
    let (db, table) = open(&site);
    table.put("key", "value").unwrap();
    assert!(files::contents(&site.path("db")).len() >= 4);
    drop(std::fs::File::open(files::region(&site).unwrap()).unwrap());
    assert_seen_from_outside(&site);
    assert_eq!(text(&table, "outside").unwrap(), "seen");
    assert_sound(&db);
}

/// Counts warnings and errors.
struct Warnings(Arc<AtomicU64>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN
    }
    fn event(&self, _: &Event<'_>) {
        self.0.fetch_add(1, SeqCst);
    }
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn exiting_without_closing_loses_nothing_and_draws_no_warning() {
    let site = Site::new();
    let write_and_exit = |site: &Site, _| {
        let (db, table) = open_with(site, Options::new().durability(Durability::Relaxed));
        let _snapshot = db.snapshot().unwrap();
        table.add("count", 1).unwrap();
        std::process::exit(0);
    };
    site.spawn(0, write_and_exit).finish();
    // The exit synced, so the commit no longer depends on the region.
    files::remove_region(&site);
    let warnings = Arc::new(AtomicU64::new(0));
    tracing::subscriber::with_default(Warnings(Arc::clone(&warnings)), || {
        let (db, table) = open(&site);
        site.spawn(0, write_and_exit).finish();
        assert_eq!(table.add("count", 1).unwrap(), 3);
        let stats = db.stats().unwrap();
        assert_eq!((stats.processes, stats.oldest_snapshot), (vec![std::process::id()], None));
    });
    assert_eq!(warnings.load(SeqCst), 0);
}

#[test]
fn opening_does_not_wait_for_a_long_transaction() {
    let site = Site::new();
    let mut child = site.spawn(0, |site, _| {
        let (db, table) = open(site);
        db.transact(|tx| {
            tx.get(&table, "slow")?;
            tx.put(&table, "slow", "done")?;
            reach(site, 1);
            wait_for(site, 2);
            Ok::<_, latchwork::Error>(())
        })
        .unwrap();
    });
    follow(&site, &mut child, 1);
    // The transaction ends only after this has opened, written and closed.
    site.spawn(0, |site, _| open(site).1.put("quick", "done").unwrap()).finish();
    reach(&site, 2);
    child.finish();
    assert_eq!(open(&site).1.iter().count(), 2);
}
