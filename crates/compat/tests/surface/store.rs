//! Databases, tables, transactions, snapshots and reports.

use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{process, thread};

use latchwork::latch::GroupStats;
use latchwork::{
    Blocked, CheckReport, Db, Durability, Error, Iter, KeyRange, MAX_KEY_SIZE, MAX_TRANSACTION_SIZE,
    MAX_VALUE_SIZE, Options, Result, Snapshot, SnapshotHolder, Stats, Table, TableSize, Transaction, Watcher,
};
use tempfile::TempDir;

use crate::{BRIEF, PATIENCE, scratch};

type Entry = (Vec<u8>, Vec<u8>);

fn entry(key: &str, value: &str) -> Option<Entry> {
    Some((key.into(), value.into()))
}

fn keys(entries: impl Iterator<Item = Result<Entry>>) -> String {
    entries.map(|entry| String::from_utf8(entry.unwrap().0).unwrap()).collect::<Vec<_>>().join(" ")
}

fn sample() -> Result<(TempDir, Db, Table)> {
    let directory = scratch();
    let db: Db = Db::open(directory.path().join("db"))?;
    let table: Table = db.table("t")?;
    table.put("a", "1")?;
    table.put(b"b1", b"22")?;
    table.put(String::from("b2"), Vec::from("333"))?;
    table.put(&b"c"[..], [])?;
    Ok((directory, db, table))
}

/// The reading calls, which take the table first on a snapshot or a transaction.
macro_rules! assert_reads_sample {
    ($reader:expr $(, $table:expr)?) => {
        assert_eq!($reader.get($($table,)? "a")?, Some::<Vec<u8>>("1".into()));
        assert_eq!($reader.get($($table,)? b"absent")?, None);
        let mut buffer: Vec<u8> = "left over".into();
        assert!($reader.get_into($($table,)? "b1", &mut buffer)?);
        assert_eq!(buffer, b"22");
        assert!(!$reader.get_into($($table,)? "absent", &mut buffer)?);
        assert!($reader.contains_key($($table,)? "c")? && !$reader.contains_key($($table,)? "b")?);
        let [all, range, prefix]: [Iter; 3] =
            [$reader.iter($($table)?), $reader.range($($table,)? "a".."b2"), $reader.prefix($($table,)? "b")];
        assert_eq!([keys(all), keys(range), keys(prefix.rev())], ["a b1 b2 c", "a b1", "b2 b1"]);
        assert_eq!([$reader.first($($table)?)?, $reader.last($($table)?)?], [entry("a", "1"), entry("c", "")]);
    };
}

#[test]
fn limits_have_not_shrunk() -> Result<()> {
    let [key, value, transaction]: [usize; 3] =
        const { [MAX_KEY_SIZE, MAX_VALUE_SIZE, MAX_TRANSACTION_SIZE] };
    assert!(key >= 2000 && value >= 1 << 30 && transaction >= 2 << 30);
    let (_directory, db, _) = sample()?;
    let table = db.table(&"n".repeat(255))?;
    table.put([], "empty")?;
    table.put([7; 2000], vec![8; 1 << 20])?;
    assert_eq!(
        [table.first()?, table.last()?],
        [entry("", "empty"), Some((vec![7; 2000], vec![8; 1 << 20]))]
    );
    Ok(())
}

#[test]
fn table_reads_and_writes() -> Result<()> {
    let (_directory, _db, table) = sample()?;
    assert_eq!(table.name(), "t");
    assert_reads_sample!(table);
    let TableSize { entries, key_bytes, value_bytes, .. } = table.size()?;
    assert_eq!([entries, key_bytes, value_bytes], [4_u64, 6, 6]);
    assert_eq!(TableSize::default().entries, 0);

    assert_eq!([table.add("n", 5_i64)?, table.add("n", -7)?], [5_i64, -2]);
    assert_eq!(table.get("n")?.unwrap(), b"-2");
    assert!(table.compare_and_swap("lock", None, Some(b"me"))?);
    assert!(!table.compare_and_swap("lock", Some(b"you"), None)?);
    assert!(table.compare_and_swap("lock", Some(b"me"), None)?);
    let relaxed: Table = table.with_durability(Durability::Relaxed);
    let () = relaxed.delete("n")?;
    relaxed.delete("absent")?;
    assert_eq!(table.delete_range("b".."c")?, 2_u64);
    assert_eq!(keys(table.iter()), "a c");
    Ok(())
}

#[test]
fn every_form_of_range_selects_its_keys() -> Result<()> {
    fn within(table: &Table, range: impl KeyRange) -> String {
        keys(table.range(range))
    }
    let (_directory, _db, table) = sample()?;
    assert_eq!(within(&table, ..), "a b1 b2 c");
    assert_eq!(within(&table, "b1".."c"), "b1 b2");
    assert_eq!(within(&table, b"b1"..=b"b2"), "b1 b2");
    assert_eq!(within(&table, Vec::from("b2")..), "b2 c");
    assert_eq!(within(&table, ..String::from("b1")), "a");
    assert_eq!(within(&table, ..="b1"), "a b1");
    assert_eq!(within(&table, (Bound::Excluded("b1"), Bound::Unbounded)), "b2 c");
    assert_eq!(within(&table, "c".."a"), "");
    Ok(())
}

#[test]
fn iterator_lends_from_both_ends_and_sees_one_moment() -> Result<()> {
    let (_directory, _db, table) = sample()?;
    let mut entries: Iter = table.iter();
    table.delete("b1")?;
    let front: (&[u8], &[u8]) = entries.next_ref().unwrap()?;
    assert_eq!(front, (&b"a"[..], &b"1"[..]));
    let back: (&[u8], &[u8]) = entries.next_back_ref().unwrap()?;
    assert_eq!(back, (&b"c"[..], &b""[..]));
    assert_eq!(keys(&mut entries), "b1 b2");
    assert!(entries.next().is_none() && entries.next_back().is_none());
    Ok(())
}

#[test]
fn tables_come_and_go() -> Result<()> {
    let (directory, db, table) = sample()?;
    let path: &Path = db.path();
    assert_eq!(path, directory.path().join("db"));
    assert_eq!(db.table("unwritten")?.first()?, None);
    let _: Table = db.create_table("empty")?;
    let names: Vec<String> = db.tables()?;
    assert_eq!(names, ["empty", "t"]);
    assert!(db.drop_table("t")? && !db.drop_table("t")?);
    assert_eq!((db.tables()?, table.first()?), (vec!["empty".into()], None));
    Ok(())
}

#[test]
fn snapshot_keeps_its_moment() -> Result<()> {
    let (_directory, db, table) = sample()?;
    let snapshot: Snapshot = db.snapshot()?;
    db.drop_table("t")?;
    assert_reads_sample!(snapshot, &table);
    let names: Vec<String> = snapshot.clone().tables()?;
    assert_eq!(names, ["t"]);
    Ok(())
}

#[test]
fn transaction_commits_or_rolls_back() -> Result<()> {
    let (_directory, db, table) = sample()?;
    let mut tx: Transaction = db.begin()?;
    let shared: &Transaction = &tx;
    assert_reads_sample!(shared, &table);
    let () = tx.set_durability(Durability::Relaxed);
    let () = tx.put(&table, "d", "4")?;
    let () = tx.delete(&table, "a")?;
    assert_eq!(tx.delete_range(&table, "b".."c")?, 2_u64);
    assert_eq!([keys(tx.iter(&table)), keys(table.iter())], ["c d", "a b1 b2 c"]);
    // An iterator does not borrow its transaction.
    for found in tx.range(&table, "d"..) {
        tx.put(&table, "e", found?.1)?;
    }
    let () = tx.commit()?;
    db.begin()?.put(&table, "dropped", "")?;
    assert_eq!(keys(table.iter()), "c d e");
    Ok(())
}

#[test]
fn transact_runs_again_on_a_conflict_and_passes_on_the_callers_error() -> Result<()> {
    #[derive(Debug, PartialEq)]
    struct Ours(String);
    impl From<Error> for Ours {
        fn from(error: Error) -> Self {
            Self(error.to_string())
        }
    }
    let (_directory, db, table) = sample()?;
    let mut runs = 0;
    let copied = db.transact(|tx: &mut Transaction| {
        let value = tx.get(&table, "a")?.unwrap();
        runs += 1;
        if runs == 1 {
            thread::scope(|scope| scope.spawn(|| table.put("a", "changed")).join().unwrap())?;
        }
        tx.put(&table, "copy", &value).map(|()| value)
    })?;
    assert_eq!((runs, copied), (2, "changed".into()));

    let outcome: Result<(), Ours> = db.transact(|tx| {
        tx.delete(&table, "copy")?;
        Err(Ours("no".into()))
    });
    assert_eq!((outcome, table.contains_key("copy")?), (Err(Ours("no".into())), true));
    Ok(())
}

#[test]
fn watcher_wakes_for_a_commit() -> Result<()> {
    let (_directory, _db, table) = sample()?;
    let mut watcher: Watcher = table.watch()?;
    assert!(!watcher.wait_for(BRIEF)?);
    table.put("x", "")?;
    assert!(watcher.wait_for(PATIENCE)?);
    table.put("y", "")?;
    watcher.wait()
}

#[test]
fn options_take_effect() -> Result<()> {
    assert_eq!(Durability::default(), Durability::Durable);
    let directory = scratch();
    let path = directory.path().join("db");
    let options: Options = Options::new()
        .durability(Durability::Relaxed)
        .cache_size(4_usize << 20)
        .max_clients(100_usize)
        .timeout(PATIENCE)
        .interrupt_when(|| false)
        .read_only(false)
        .create(true)
        .region_in_directory(true);
    let db = options.open(&path)?;
    db.table("t")?.put("k", "v")?;
    let () = db.sync()?;
    let stats = db.stats()?;
    assert_eq!((stats.cache_size, stats.max_clients), (4 << 20, 100));
    assert!(stats.region.unwrap().starts_with(&path));
    let () = db.close()?;
    for options in [options, Options::default().create(false), Options::new().read_only(true)] {
        assert_eq!(options.open(&path)?.table("t")?.get("k")?.unwrap(), b"v");
    }
    Ok(())
}

#[test]
fn stats_have_their_fields() -> Result<()> {
    let (_directory, db, table) = sample()?;
    let mut loser = db.begin()?;
    loser.get(&table, "a")?;
    loser.put(&table, "b", "")?;
    table.put("a", "")?;
    assert!(loser.commit().is_err());
    let _snapshot = db.snapshot()?;
    table.put("a", "later")?;

    let stats: Stats = db.stats()?;
    let positive: [u64; 8] = [
        stats.data_bytes,
        stats.log_bytes,
        stats.pages,
        stats.cache_size,
        stats.cache_used,
        stats.cache_hits,
        stats.syncs,
        stats.max_clients,
    ];
    assert!(!positive.contains(&0), "{stats:?}");
    assert!(stats.log_since_checkpoint + stats.checkpoints > 0_u64);
    assert!(stats.free_pages < stats.pages && stats.cache_misses < stats.cache_hits);
    assert!(stats.commits >= 6_u64);
    assert_eq!([stats.conflicts, stats.resets], [1_u64, 0]);
    let (region, _): (Option<PathBuf>, bool) = (stats.region, stats.huge_pages);
    assert!(region.unwrap().exists());
    let processes: Vec<u32> = stats.processes;
    assert_eq!(processes, [process::id()]);
    let SnapshotHolder { pid, log_bytes_behind, .. } = stats.oldest_snapshot.unwrap();
    assert!(pid == process::id() && log_bytes_behind > 0_u64);
    let wait = |GroupStats { name, waits, wait_time, .. }| (name, waits, wait_time);
    let waits: Vec<(String, u64, Duration)> = Vec::into_iter(stats.waits).map(wait).collect();
    assert!(waits.iter().any(|(name, ..)| name == "page"), "{waits:?}");
    let client = |Blocked { pid, group, holder, .. }| (pid, group, holder);
    let blocked: Vec<(u32, String, Option<u32>)> = Vec::into_iter(stats.blocked).map(client).collect();
    assert!(blocked.iter().all(|(pid, ..)| *pid == process::id()), "{blocked:?}");
    Ok(())
}

#[test]
fn backup_check_and_reclaim() -> Result<()> {
    let (directory, db, table) = sample()?;
    table.put("large", vec![1; 1 << 20])?;
    table.delete("large")?;
    let () = db.reclaim()?;
    let report: CheckReport = db.check()?;
    assert!(report.is_ok());
    let CheckReport { pages, free_pages, entries, problems, .. } = report;
    assert!(free_pages < pages && pages > 0_u64);
    assert_eq!((entries, problems), (4_u64, Vec::<String>::new()));

    let () = db.backup(directory.path().join("copy"))?;
    let copy = Db::open(directory.path().join("copy"))?.table("t")?;
    assert_reads_sample!(copy);
    Ok(())
}
