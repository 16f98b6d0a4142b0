//! How transactions end, where they can be kept, and what they refuse.

use std::panic::{AssertUnwindSafe, catch_unwind};

use latchwork::{Db, Error, Iter, Options, Snapshot, Table, Transaction, Watcher};

use crate::support::Site;
use crate::{READY, STOP, listed, open, open_with, text};

#[test]
fn a_transaction_rolls_back_on_drop_error_and_panic() {
    #[derive(Debug)]
    enum Failure {
        Mine,
        Database,
    }
    impl From<Error> for Failure {
        fn from(_: Error) -> Self {
            Self::Database
        }
    }
    let site = Site::new();
    let (db, table) = open(&site);
    db.begin().unwrap().put(&table, "dropped", "").unwrap();
    let failed = db.transact(|tx| {
        tx.put(&table, "failed", "")?;
        Err::<(), _>(Failure::Mine)
    });
    assert!(matches!(failed, Err(Failure::Mine)));
    let panicking = |tx: &mut Transaction| -> Result<(), Error> {
        tx.put(&table, "panicked", "")?;
        panic!("on purpose")
    };
    assert!(catch_unwind(AssertUnwindSafe(|| db.transact(panicking))).is_err());

    assert_eq!(db.tables().unwrap(), [""; 0]);
    assert_eq!(db.stats().unwrap().oldest_snapshot, None);
    table.put("after", "1").unwrap();
    assert_eq!(listed(table.iter()), "after=1");
}

#[test]
fn a_killed_process_leaves_neither_its_writes_nor_its_snapshot() {
    let site = Site::new();
    let (db, table) = open(&site);
    let child = site.spawn(0, |site, _| {
        let (db, table) = open(site);
        let mut tx = db.begin().unwrap();
        tx.put(&table, "k", "v").unwrap();
        READY.add(site, 1);
        STOP.wait_for(site, 1);
    });
    READY.wait_for(&site, 1);
    assert_eq!(db.stats().unwrap().oldest_snapshot.unwrap().pid, child.id());
    child.kill();
    assert_eq!(db.stats().unwrap().oldest_snapshot, None);
    assert_eq!(listed(table.iter()), "");
}

#[test]
fn transact_runs_again_on_a_conflict_and_returns_the_last_result() {
    let site = Site::new();
    let (db, table) = open(&site);
    let mut seen = Vec::new();
    let result = db.transact(|tx| {
        seen.push(text(tx.get(&table, "k")?));
        if seen.len() == 1 {
            tx.put(&table, "from the first attempt", "")?;
            site.spawn(0, |site, _| open(site).1.put("k", "theirs").unwrap()).finish();
        }
        tx.put(&table, "copy", seen.last().unwrap()).map(|()| seen.len())
    });
    assert_eq!((result.unwrap(), seen), (2, vec!["none".into(), "theirs".into()]));
    assert_eq!(listed(table.iter()), "copy=theirs k=theirs");
}

#[test]
fn handles_are_owned_and_can_be_sent_and_shared() {
    fn is_portable<T: Send + Sync + Unpin + std::fmt::Debug + 'static>() {}
    is_portable::<(Db, Table, Options, Snapshot, Transaction, Iter, Watcher, Error)>();

    let site = Site::new();
    let (db, table) = open(&site);
    table.put("a", "1").unwrap();
    let (mut tx, snapshot, entries) = std::thread::spawn({
        let table = table.clone();
        move || (db.begin().unwrap(), db.snapshot().unwrap(), table.iter())
    })
    .join()
    .unwrap();
    tx.put(&table, "b", "2").unwrap();
    std::thread::spawn(|| tx.commit().unwrap()).join().unwrap();
    assert_eq!((listed(snapshot.iter(&table)), listed(table.iter())), ("a=1".into(), "a=1 b=2".into()));
    drop((snapshot, table));
    assert_eq!(listed(entries), "a=1");
}

#[test]
fn a_transaction_may_write_while_it_iterates() {
    let site = Site::new();
    let (db, table) = open(&site);
    ["a", "b"].iter().for_each(|key| table.put(key, "1").unwrap());
    db.transact(|tx| {
        tx.put(&table, "c", "1")?;
        tx.iter(&table).try_for_each(|entry| {
            let (key, value) = entry?;
            tx.delete(&table, &key)?;
            tx.put(&table, [&key[..], b"+"].concat(), value)
        })
    })
    .unwrap();
    assert_eq!(listed(table.iter()), "a+=1 b+=1 c+=1");
}

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Invalid { .. }) && error.to_string().contains(words), "{error}");
}

#[test]
fn a_table_of_another_database_is_refused() {
    let (here, there) = (Site::new(), Site::new());
    let ((db, own), (_, foreign)) = (open(&here), open(&there));
    let (mut tx, snapshot, words) =
        (db.begin().unwrap(), db.snapshot().unwrap(), "get it from this database");
    assert_invalid(tx.put(&foreign, "k", "v"), words);
    assert_invalid(tx.get(&foreign, "k"), words);
    assert_invalid(tx.delete_range(&foreign, ..), words);
    assert_invalid(tx.first(&foreign), words);
    assert_invalid(snapshot.get(&foreign, "k"), words);
    assert_invalid(snapshot.iter(&foreign).next().unwrap(), words);

    let (_, through_second_handle) = open(&here);
    tx.put(&through_second_handle, "k", "v").unwrap();
    tx.commit().unwrap();
    assert_eq!((listed(own.iter()), listed(foreign.iter())), ("k=v".into(), String::new()));
}

#[test]
fn inside_transact_only_the_transaction_may_write() {
    let (site, elsewhere) = (Site::new(), Site::new());
    let ((db, table), (_, through_second_handle), (_, foreign)) =
        (open(&site), open(&site), open(&elsewhere));
    let words = "write through the transaction";
    db.transact(|tx| {
        assert_invalid(table.put("k", "v"), words);
        assert_invalid(through_second_handle.delete("k"), words);
        assert_invalid(table.add("k", 1), words);
        assert_invalid(table.compare_and_swap("k", None, None), words);
        assert_invalid(table.delete_range(..), words);
        assert_invalid(db.create_table("u"), words);
        assert_invalid(db.drop_table("t"), words);
        assert_invalid(db.transact(|inner| inner.put(&table, "k", "v")), words);
        assert_eq!(table.get("k")?, None);
        foreign.put("k", "v")?;
        tx.put(&table, "own", "1")
    })
    .unwrap();
    assert_eq!((listed(table.iter()), listed(foreign.iter())), ("own=1".into(), "k=v".into()));
}

#[test]
fn a_read_only_handle_reads_and_refuses_every_write() {
    let site = Site::new();
    open(&site).1.put("k", "1").unwrap();
    let (db, table) = open_with(&site, Options::new().read_only(true));
    let refusals = [
        table.put("k", "2"),
        table.delete("k"),
        table.add("k", 1).map(drop),
        table.compare_and_swap("k", Some(b"1"), None).map(drop),
        table.delete_range(..).map(drop),
        db.create_table("u").map(drop),
        db.drop_table("t").map(drop),
        db.transact(|tx| tx.put(&table, "k", "2")),
    ];
    assert!(refusals.iter().all(|refusal| matches!(refusal, Err(Error::ReadOnly { .. }))), "{refusals:?}");
    assert_eq!(text(db.transact(|tx| tx.get(&table, "k")).unwrap()), "1");
}
