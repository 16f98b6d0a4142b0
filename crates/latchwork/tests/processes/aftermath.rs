//! What a death or a panic could leave undone without losing any data.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use latchwork::testing::{self, Fate, TestOptions};
use latchwork::{Db, Durability, Options};

use crate::steps::{assert_sound, idle_until_killed, open, open_with, text, wait_until_stopped};
use crate::support::{Site, wait_until};

#[test]
fn space_is_reclaimed_though_its_vacuum_dies() {
    let site = Site::new();
    let (db, table) = open_with(&site, Options::new().without_threads());
    table.put("long", vec![1; 4 << 20]).unwrap();
    table.delete("long").unwrap();
    let vacuum = |site: &Site, _| {
        testing::arm("tree.vacuuming", 0, Fate::Kill);
        open(site).0.reclaim().unwrap();
    };
    site.spawn(0, vacuum).expect_killed();
    db.reclaim().unwrap();
    let stats = db.stats().unwrap();
    assert!(stats.pages - stats.free_pages < 10, "{stats:?}");
}

#[test]
fn relaxed_commits_are_synced_after_a_panic_in_the_background() {
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    let work = |site: &Site, _| {
        let (db, table) = open_with(site, Options::new().durability(Durability::Relaxed));
        std::panic::set_hook(Box::new(|_| HAS_PANICKED.store(true, SeqCst)));
        testing::arm("relaxed.syncing", 0, Fate::Panic);
        table.put("key", "first").unwrap();
        wait_until("the timer's thread panics", || HAS_PANICKED.load(SeqCst));
        drop(std::panic::take_hook());
        // The first may find a commit overdue, and sync by itself.
        for _ in 0..3 {
            let syncs = db.stats().unwrap().syncs;
            table.put("key", "later").unwrap();
            wait_until("the commit is synced", || db.stats().unwrap().syncs > syncs);
        }
    };
    Site::new().spawn(0, work).finish();
}

#[test]
fn a_panic_in_the_function_that_interrupts_a_wait_harms_no_other_waiter() {
    let site = Site::new();
    let (db, table) = open(&site);
    table.put("key", "first").unwrap();
    // Before the holder stops: opening a table reads the page that it will hold.
    let (_panicky_db, panicky) = open_with(&site, Options::new().interrupt_when(|| panic!("as it should")));
    let mut holder = site.spawn(0, |site, _| {
        let (_db, table) = open(site);
        testing::arm("mtr.marked", 0, Fate::Stop);
        table.put("key", "the holder's").unwrap();
    });
    wait_until_stopped(&mut holder);
    for _ in 0..3 {
        assert!(catch_unwind(AssertUnwindSafe(|| panicky.put("key", "never"))).is_err());
    }
    holder.signal(libc::SIGCONT);
    holder.finish();
    assert_eq!(text(&table, "key").unwrap(), "the holder's");
    assert_sound(&db);
}

/// Has another process make a `Relaxed` commit and `leave`, at once makes one too, and sees it synced.
fn commit_behind_a_leaver(leave: fn(&Site, u64)) {
    let site = Site::new();
    let (db, table) = open_with(&site, Options::new().durability(Durability::Relaxed));
    // A commit that comes late finds the first one overdue, so a slow machine only weakens the test.
    for _ in 0..5 {
        site.spawn(0, leave).finish();
        let syncs = db.stats().unwrap().syncs;
        table.put("key", "the stayer's").unwrap();
        wait_until("the commit is synced", || db.stats().unwrap().syncs > syncs);
    }
}

#[test]
fn a_relaxed_commit_does_not_rely_on_the_timer_of_a_process_that_has_left() {
    fn commit(site: &Site) -> Db {
        let (db, table) = open_with(site, Options::new().durability(Durability::Relaxed));
        table.put("key", "the leaver's").unwrap();
        db
    }
    commit_behind_a_leaver(|site, _| commit(site).close().unwrap());
    commit_behind_a_leaver(|site, _| std::mem::forget(commit(site)));
}

#[test]
fn a_relaxed_commit_syncs_what_a_dead_timer_left_overdue() {
    let site = Site::new();
    let (db, table) = open_with(&site, Options::new().durability(Durability::Relaxed).without_supervisor());
    let die = |site: &Site, _| {
        let (_db, table) = open_with(site, Options::new().durability(Durability::Relaxed));
        testing::arm("relaxed.syncing", 0, Fate::Kill);
        table.put("key", "the dead one's").unwrap();
        idle_until_killed();
    };
    site.spawn(0, die).expect_killed();
    std::thread::sleep(Duration::from_millis(200));
    let syncs = db.stats().unwrap().syncs;
    table.put("key", "the survivor's").unwrap();
    assert!(db.stats().unwrap().syncs > syncs);
}
