//! Several deaths that leave holes side by side in the log.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use latchwork::testing::{self, Fate, TestOptions};
use latchwork::{Db, Durability, Options, Table};

use crate::steps::{assert_sound, open_with, text, wait_until_stopped};
use crate::support::{Child, Site};

const THREAD: u64 = 0;

/// Nothing syncs, so nothing pads a hole.
fn open(site: &Site) -> (Db, Table) {
    open_with(site, Options::new().durability(Durability::Relaxed).without_threads())
}

/// A process that has stopped just before it reserves room for its first record.
struct Poised {
    child: Child,
    thread: u64,
}

impl Poised {
    fn start(site: &Site, work: fn(&Site, u64)) -> Self {
        let mut child = site.spawn(0, work);
        wait_until_stopped(&mut child);
        Self { child, thread: site.counter(THREAD).load(SeqCst) }
    }

    /// Writes, stopping on the way. Once resumed, it dies at `point`.
    fn put(site: &Site, key: &str, size: usize, point: &'static str) {
        static POINT: OnceLock<&str> = OnceLock::new();
        extern "C" fn rearm(_: i32) {
            testing::arm(POINT.get().unwrap(), 0, Fate::Kill);
        }
        let (_db, table) = open(site);
        POINT.set(point).unwrap();
        // SAFETY: the handler runs only on this thread, at a kill point, where it holds no lock.
        let thread = unsafe {
            libc::signal(libc::SIGCONT, rearm as extern "C" fn(i32) as usize);
            libc::gettid()
        };
        site.counter(THREAD).store(thread as u64, SeqCst);
        testing::arm("mtr.marked", 0, Fate::Stop);
        table.put(key, vec![b'!'; size]).unwrap();
    }

    fn resume_and_die(self) {
        // SAFETY: the call takes no pointer, and names a thread of our own child.
        let result = unsafe { libc::syscall(libc::SYS_tgkill, self.child.id(), self.thread, libc::SIGCONT) };
        assert_eq!(result, 0);
        self.child.expect_killed();
    }
}

#[test]
fn a_large_commit_that_began_between_two_holes_is_undone() {
    for has_survivor in [true, false] {
        let site = Site::new();
        let (db, table) = open(&site);
        (0..1000).rev().for_each(|key| table.put(format!("{key:03}"), [b'.'; 100]).unwrap());
        // These leaves must not need to split, nor hold the list of tables, which each opener reads.
        ["250", "500", "750"].iter().for_each(|key| table.delete(key).unwrap());
        db.reclaim().unwrap();
        let survivor = Some((db, table)).filter(|_| has_survivor);

        let before = Poised::start(&site, |site, _| Poised::put(site, "250", 1, "log.reserved"));
        let after = Poised::start(&site, |site, _| Poised::put(site, "500", 1, "log.reserved"));
        before.resume_and_die();
        let large = Poised::start(&site, |site, _| Poised::put(site, "750", 1 << 20, "large.leaf_written"));
        after.resume_and_die();
        large.resume_and_die();

        let (db, table) = survivor.unwrap_or_else(|| open(&site));
        table.put("later", "value").unwrap();
        assert_eq!(["250", "500", "750"].map(|key| text(&table, key)), [None, None, None]);
        assert_sound(&db);
    }
}
