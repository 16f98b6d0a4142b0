//! Commits that return at once, with a handle for their sync.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use latchwork::log::Log;
use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Error, Options, Pending, Table};

use crate::support::{Child, Site, block_on, wait_until};
use crate::{once_stopped, open_with, relaxed, resume, stop_at, text};

/// The table has been written once. No sync ends until the child, which leads a group, is resumed or killed.
fn with_syncs_held_up(site: &Site, options: Options) -> (Db, Table, Child) {
    let (db, table) = open_with(site, options);
    table.put("first", "").unwrap();
    let leader = once_stopped(site.spawn(0, |site, _| {
        let (_db, table) = open_with(site, Options::new().without_threads());
        stop_at("log.leading");
        table.put("theirs", "").unwrap();
    }));
    (db, table, leader)
}

#[derive(Default)]
struct Wakes(AtomicU64);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

fn poll<T>(
    pending: &mut Pending<T>,
    waker: &Arc<impl Wake + Send + Sync + 'static>,
) -> Poll<latchwork::Result<T>> {
    Pin::new(pending).poll(&mut Context::from_waker(&Waker::from(Arc::clone(waker))))
}

#[test]
fn ten_thousand_waits_on_one_thread_share_a_few_syncs_and_outlast_their_leader() {
    let site = Site::new();
    let (db, table, leader) = with_syncs_held_up(&site, Options::new());
    let (wakes, syncs) = (Arc::<Wakes>::default(), db.stats().unwrap().syncs);
    let mut waits = Vec::from_iter((0..10_000).map(|_| db.pipelined(|| table.add("count", 1)).unwrap()));
    assert!(waits.iter_mut().all(|pending| !pending.is_done() && poll(pending, &wakes).is_pending()));
    assert!(waits.is_sorted_by(|earlier, later| earlier.position() < later.position()));
    assert_eq!(wakes.0.load(SeqCst), 0);

    leader.kill();
    wait_until("each is woken", || wakes.0.load(SeqCst) == 10_000);
    for (mut pending, sum) in waits.into_iter().zip(1..) {
        assert!(matches!(poll(&mut pending, &wakes), Poll::Ready(Ok(found)) if found == sum));
        assert!(matches!(pending.wait(), Err(Error::Invalid { .. })));
    }
    assert!(db.stats().unwrap().syncs - syncs <= 2);
}

#[test]
fn every_kind_of_commit_returns_before_its_sync() {
    let site = Site::new();
    let (db, table, leader) = with_syncs_held_up(&site, Options::new());
    let commits: [fn(&Db, &Table) -> latchwork::Result<()>; 9] = [
        |_, table| table.put("a", "1"),
        |_, table| table.add("a", 1).map(|sum| assert_eq!(sum, 2)),
        |_, table| table.compare_and_swap("a", Some(b"2"), Some(b"3")).map(|swapped| assert!(swapped)),
        |db, table| db.transact(|tx| tx.put(table, "b", tx.get(table, "a")?.unwrap())),
        |db, table| db.begin().and_then(|mut tx| tx.put(table, "c", "4").and_then(|()| tx.commit())),
        |_, table| table.delete("a"),
        |_, table| table.delete_range("c".."d").map(|count| assert_eq!(count, 1)),
        |db, _| db.create_table("other").map(drop),
        |db, _| db.drop_table("other").map(|existed| assert!(existed)),
    ];
    let waits = commits.map(|commit| db.pipelined(|| commit(&db, &table)).unwrap());
    assert!(waits.iter().all(|pending| pending.position().is_some() && !pending.is_done()));
    resume(leader);
    waits.into_iter().for_each(|pending| pending.wait().unwrap());
    assert_eq!(["a", "b", "c"].map(|key| text(table.get(key).unwrap())), ["none", "3", "none"]);
}

#[test]
fn nobody_is_given_a_pipelined_commit_before_it_is_on_disk() {
    let site = Site::new();
    let (db, table, leader) = with_syncs_held_up(&site, Options::new());
    let (_, impatient) = open_with(&site, Options::new().timeout(Duration::from_millis(20)));
    let written = db.pipelined(|| table.put("k", "new")).unwrap();
    assert!(matches!(impatient.get("k"), Err(Error::Timeout { .. })));
    let reads: [fn(&Db, &Table) -> latchwork::Result<bool>; 3] = [
        |_, table| table.contains_key("k"),
        |db, table| db.snapshot()?.contains_key(table, "k"),
        |_, table| Ok(table.prefix("k").next().transpose()?.is_some()),
    ];
    let reads = reads.map(|read| db.pipelined(|| read(&db, &table)).unwrap());
    assert!(reads.iter().all(|read| read.position().is_none() && !read.is_done()));
    assert!(db.pipelined(|| table.contains_key("first")).unwrap().is_done());
    resume(leader);
    assert!(reads.into_iter().all(|read| block_on(read).unwrap()) && written.is_done());
}

#[test]
fn a_timeout_leaves_the_outcome_unknown_however_it_is_waited_for() {
    let site = Site::new();
    let (_db, _table, leader) = with_syncs_held_up(&site, Options::new());
    let (db, table) = open_with(&site, Options::new().timeout(Duration::from_millis(20)));
    let put = || db.pipelined(|| table.put("k", "new"));
    let failing = db.pipelined(|| table.put("k", "new").and(Err::<(), _>(Error::Conflict)));
    for outcome in [put().and_then(Pending::wait), put().and_then(block_on), failing.map(drop)] {
        let Err(Error::OutcomeUnknown { source, .. }) = outcome else { panic!("{outcome:?}") };
        assert!(matches!(*source, Error::Timeout { holder, .. } if holder == Some(leader.id())), "{source}");
    }
    let read = db.pipelined(|| table.get("k")).and_then(block_on);
    assert!(matches!(read, Err(Error::Timeout { .. })), "{read:?}");
    resume(leader);
}

#[test]
fn only_the_latest_waker_is_woken_and_one_that_panics_leaves_nobody_asleep() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("as this test wants");
        }
    }
    let site = Site::new();
    let (db, table, leader) = with_syncs_held_up(&site, Options::new());
    let [mut first, mut dropped, mut last] =
        ["a", "b", "c"].map(|key| db.pipelined(|| table.put(key, "")).unwrap());
    let (stale, latest) = (Arc::<Wakes>::default(), Arc::<Wakes>::default());
    assert!(poll(&mut first, &Arc::new(Panics)).is_pending() && poll(&mut dropped, &stale).is_pending());
    assert!(poll(&mut last, &stale).is_pending() && poll(&mut last, &latest).is_pending());
    drop(dropped);
    assert_eq!(Arc::strong_count(&stale), 1);
    resume(leader);
    wait_until("the last is woken", || latest.0.load(SeqCst) == 1);
    assert_eq!(stale.0.load(SeqCst), 0);
    assert!(table.contains_key("b").unwrap());
}

#[test]
fn a_waker_may_close_the_database() {
    #[derive(Default)]
    struct Task(Mutex<Option<Pending>>, AtomicU64);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.0.lock().unwrap().take().unwrap().wait().unwrap();
            self.1.store(1, SeqCst);
        }
    }
    let site = Site::new();
    let (db, table, leader) = with_syncs_held_up(&site, Options::new());
    let (mut pending, task) = (db.pipelined(|| table.put("k", "")).unwrap(), Arc::<Task>::default());
    assert!(poll(&mut pending, &task).is_pending());
    *task.0.lock().unwrap() = Some(pending);
    drop((db, table));
    resume(leader);
    wait_until("the task has ended", || task.1.load(SeqCst) == 1);
    assert_eq!(open_with(&site, relaxed()).0.stats().unwrap().processes.len(), 1);
}

#[test]
fn closing_does_not_wait_for_a_waker_that_waits_for_the_closer() {
    struct Task(Mutex<()>, AtomicU64);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            self.1.store(1, SeqCst);
            drop(self.0.lock());
        }
    }
    let site = Site::new();
    let (db, table, leader) = with_syncs_held_up(&site, Options::new());
    let (mut pending, task) =
        (db.pipelined(|| table.put("k", "")).unwrap(), Arc::new(Task(Mutex::new(()), 0.into())));
    let _held = task.0.lock().unwrap();
    assert!(poll(&mut pending, &task).is_pending());
    resume(leader);
    wait_until("the waker runs", || task.1.load(SeqCst) == 1);
    let closer = std::thread::spawn(move || drop((pending, table, db)));
    wait_until("the database has closed", || closer.is_finished());
}

#[test]
fn an_enclosing_call_waits_for_the_commits_of_one_inside_it() {
    let site = Site::new();
    let (db, table, leader) = with_syncs_held_up(&site, Options::new());
    let waits = [Ok(()), Err(Error::Conflict)].map(|ending| {
        let inner = || db.pipelined(|| table.put("k", "").and(ending));
        db.pipelined(|| Ok::<_, Error>(inner().is_ok())).unwrap()
    });
    assert!(waits.iter().all(|pending| pending.position().is_some() && !pending.is_done()));
    let panicking = || db.pipelined(|| table.put("k", "").inspect(|()| panic!("as this test wants")));
    let survived =
        db.pipelined(|| Ok::<_, Error>(catch_unwind(AssertUnwindSafe(panicking)).is_err())).unwrap();
    assert!(!survived.is_done());
    resume(leader);
    assert!(survived.wait().unwrap());
    assert_eq!(
        waits.map(|pending| std::thread::spawn(|| pending.wait()).join().unwrap().unwrap()),
        [true, false]
    );
}

#[test]
fn neither_a_backup_nor_an_iterator_carries_an_unsynced_commit_out_of_the_closure() {
    let site = Site::new();
    let (db, table) = open_with(&site, Options::new().most_small_writes(1));
    ["a", "b", "c", "d", "e"].into_iter().for_each(|key| table.put(key, "").unwrap());
    // The first range tombstone also syncs the data file's header.
    table.delete_range("d"..).unwrap();
    let (_db, _table, leader) = with_syncs_held_up(&site, Options::new());
    let (impatient, its_table) = open_with(&site, Options::new().timeout(Duration::from_millis(20)));
    let _deleted = db.pipelined(|| table.delete_range("b".."d")).unwrap();

    let mut entries = its_table.iter();
    let _first = impatient.pipelined(|| entries.next().unwrap()).unwrap();
    assert!(matches!(entries.next(), Some(Err(Error::Timeout { .. }))));
    // A transaction's iterator reads one stored entry ahead of its own writes.
    let (_written, mut tx) = (db.pipelined(|| table.put("y", "")).unwrap(), impatient.begin().unwrap());
    tx.put(&its_table, "x", "").unwrap();
    let mut entries = tx.range(&its_table, "x"..);
    let _own = impatient.pipelined(|| entries.next().unwrap()).unwrap();
    assert!(matches!(entries.next(), Some(Err(Error::Timeout { .. }))));
    assert!(matches!(
        impatient.pipelined(|| impatient.backup(site.path("copy"))),
        Err(Error::Timeout { .. })
    ));
    assert!(!site.path("copy").exists());
    resume(leader);
}

#[test]
fn a_handle_outlasts_a_pause_of_the_threads() {
    let site = Site::new();
    let work = |site: &Site, _| {
        let (db, table) = open_with(site, Options::new());
        let before = db.pipelined(|| table.put("a", "")).unwrap();
        latchwork::pause_threads();
        let during = db.pipelined(|| table.put("b", "")).unwrap();
        latchwork::resume_threads();
        let after = db.pipelined(|| table.put("c", "")).unwrap();
        [before, during, after].into_iter().for_each(|pending| block_on(pending).unwrap());
    };
    site.spawn(0, work).finish();
}

#[test]
fn a_relaxed_commit_has_a_position_and_nothing_to_wait_for() {
    let site = Site::new();
    let (db, table) = open_with(&site, relaxed().without_threads());
    let syncs = db.stats().unwrap().syncs;
    let pending = db.pipelined(|| table.put("k", "")).unwrap();
    assert!(pending.is_done() && pending.position().is_some());
    assert_eq!(db.stats().unwrap().syncs, syncs);
    // With no thread to wait for it, a `Durable` one waits for itself.
    assert!(db.pipelined(|| table.with_durability(Durability::Durable).put("k", "")).unwrap().is_done());
    assert_eq!(db.stats().unwrap().syncs, syncs + 1);
}

#[test]
fn other_databases_and_other_threads_wait_as_usual() {
    let sites = [Site::new(), Site::new()];
    let [(db, table), (other_db, other)] =
        sites.each_ref().map(|site| open_with(site, Options::new().without_threads()));
    let pending = db.pipelined(|| {
        other.put("k", "")?;
        std::thread::scope(|scope| scope.spawn(|| table.put("k", "")).join().unwrap())?;
        Ok::<_, Error>([&db, &other_db].map(|db| db.stats().unwrap().syncs))
    });
    let pending = pending.unwrap();
    assert_eq!(pending.position(), None);
    assert_eq!(pending.wait().unwrap(), [1, 1]);
}

#[test]
fn a_large_commit_reports_the_position_at_which_it_took_effect() {
    let site = Site::new();
    let (db, table) = open_with(&site, relaxed());
    table.put("read", "old").unwrap();
    let large = once_stopped(site.spawn(0, |site, _| {
        let (db, table) = open_with(site, relaxed().most_small_writes(1));
        let mut tx = db.begin().unwrap();
        let old = tx.get(&table, "read").unwrap().unwrap();
        ["a", "b"].into_iter().for_each(|key| tx.put(&table, key, &old).unwrap());
        stop_at("large.validating");
        site.counter(0).store(db.pipelined(|| tx.commit()).unwrap().position().unwrap().get(), SeqCst);
    }));
    let later = db.pipelined(|| table.put("read", "new")).unwrap().position().unwrap();
    resume(large);
    assert_eq!(text(table.get("a").unwrap()), "old");
    assert!(site.counter(0).load(SeqCst) < later.get());
}

#[test]
fn the_log_on_its_own_syncs_in_the_background() {
    let site = Site::new();
    let log = Log::open(site.path("log")).unwrap();
    let start = |record: u32| log.start_sync_to(log.append(&record.to_le_bytes()).unwrap()).unwrap();
    for (record, pending) in Vec::from_iter((0..1000).map(start)).into_iter().enumerate() {
        let position = pending.position().unwrap();
        if record % 2 == 0 { block_on(pending) } else { pending.wait() }.unwrap();
        assert!(log.durable_end().unwrap() > position);
    }
    let position = start(1000).position().unwrap();
    wait_until("a sync that nobody waits for ends", || log.durable_end().unwrap() > position);
}
