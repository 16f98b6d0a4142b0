//! A backup is consistent and compact, and appears whole or not at all.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering::SeqCst;

use latchwork::testing::{Fate, arm};
use latchwork::{Db, Durability, Error, Options};

use crate::support::{Site, sized, wait_until};
use crate::{assert_sound, disk_use};

const WRITERS: u64 = 64;
/// The counter that ends the writers. Those below it count each one's transfers.
const STOP: u64 = WRITERS;
const ACCOUNTS: u64 = 2_000;
const OPENING_BALANCE: i64 = 100;

/// Long, so that the accounts span many leaves.
fn account(number: u64) -> String {
    format!("{number:06}{}", "-".repeat(200))
}

fn number(value: Option<Vec<u8>>) -> i64 {
    value.map_or(0, |value| i64::from_le_bytes(value.try_into().unwrap()))
}

fn transfer_until_stopped(site: &Site, writer: u64) {
    let db = Db::open(site.path("db")).unwrap();
    let [accounts, tallies] = ["accounts", "tallies"].map(|name| db.table(name).unwrap());
    let mut random = fastrand::Rng::with_seed(writer);
    while site.counter(STOP).load(SeqCst) == 0 {
        let [from, to] = [(); 2].map(|()| account(random.u64(..ACCOUNTS)));
        let amount = random.i64(1..50);
        let changes =
            [(&accounts, from, -amount), (&accounts, to, amount), (&tallies, writer.to_string(), 1)];
        db.transact(|tx| {
            changes.iter().try_for_each(|(table, key, change)| {
                let old = number(tx.get(table, key)?);
                tx.put(table, key, (old + change).to_le_bytes())
            })
        })
        .unwrap();
        site.counter(writer).fetch_add(1, SeqCst);
    }
}

#[test]
fn a_backup_taken_during_the_transfers_of_64_processes_has_the_exact_total() {
    let site = Site::new();
    let db = Db::open(site.path("db")).unwrap();
    let accounts = db.table("accounts").unwrap();
    db.transact(|tx| {
        (0..ACCOUNTS).try_for_each(|n| tx.put(&accounts, account(n), OPENING_BALANCE.to_le_bytes()))
    })
    .unwrap();
    let writers = Vec::from_iter((0..WRITERS).map(|writer| site.spawn(writer, transfer_until_stopped)));
    let acknowledged = || Vec::from_iter((0..WRITERS).map(|writer| site.counter(writer).load(SeqCst)));

    let mut copies = Vec::new();
    for round in 0..sized(3, 50) {
        let earlier = acknowledged();
        wait_until("every writer moves on", || {
            acknowledged().iter().zip(&earlier).all(|(now, then)| now > then)
        });
        let (path, before) = (site.path(&format!("copy{round}")), acknowledged());
        db.backup(&path).unwrap();
        assert_sound(&db);
        copies.push((path, before));
    }
    site.counter(STOP).store(1, SeqCst);
    writers.into_iter().for_each(|writer| writer.finish());

    for (path, before) in copies {
        let copy = Options::new().create(false).open(path).unwrap();
        assert_sound(&copy);
        let [accounts, tallies] = ["accounts", "tallies"].map(|name| copy.table(name).unwrap());
        let balances = Vec::from_iter(accounts.iter().map(|entry| number(Some(entry.unwrap().1))));
        assert_eq!(balances.len() as u64, ACCOUNTS);
        assert_eq!(balances.iter().sum::<i64>(), ACCOUNTS as i64 * OPENING_BALANCE);
        for (writer, transfers) in before.into_iter().enumerate() {
            assert!(number(tallies.get(writer.to_string()).unwrap()) >= transfers as i64);
        }
    }
}

/// A database whose one table has 8 MB, written in no order.
fn scattered(site: &Site) -> Db {
    let db = Options::new().durability(Durability::Relaxed).open(site.path("db")).unwrap();
    let table = db.table("t").unwrap();
    for index in 0..32_000u64 {
        table.put(index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes(), [7; 242]).unwrap();
    }
    db
}

#[test]
fn a_backup_is_compact_and_no_more_readable_than_its_source() {
    let site = Site::new();
    let db = scattered(&site);
    db.create_table("empty").unwrap();
    fs::set_permissions(db.path(), Permissions::from_mode(0o700)).unwrap();
    let path = site.path("new/copy");
    db.backup(&path).unwrap();

    assert!(disk_use(&path) < 10_000_000, "{} bytes", disk_use(&path));
    for file in path.read_dir().unwrap().map(|file| file.unwrap().path()).chain([path.clone()]) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0, "{}", file.display());
    }
    let copy = Db::open(&path).unwrap();
    assert_eq!(copy.tables().unwrap(), ["empty", "t"]);
    let entries = |db: &Db| db.table("t").unwrap().iter().map(Result::unwrap);
    assert!(entries(&copy).eq(entries(&db)));

    copy.table("t").unwrap().put("k", "v").unwrap();
    copy.close().unwrap();
    let copy = Db::open(&path).unwrap();
    assert_eq!(copy.table("t").unwrap().get("k").unwrap().unwrap(), b"v");
    assert_sound(&copy);
}

#[test]
fn a_backup_that_is_killed_or_interrupted_never_appears() {
    let site = Site::new();
    let db = scattered(&site);
    let interrupted = Options::new().interrupt_when(|| true).open(db.path()).unwrap();
    assert!(matches!(interrupted.backup(site.path("out/copy")), Err(Error::Interrupted)));
    assert_eq!(site.path("out").read_dir().unwrap().count(), 0);
    assert!(matches!(interrupted.table("t").unwrap().size(), Err(Error::Interrupted)));

    let killed = site.spawn(0, |site, _| {
        let db = Db::open(site.path("db")).unwrap();
        arm("checkpoint.header_written", 0, Fate::Kill);
        db.backup(site.path("out/copy")).unwrap();
    });
    killed.expect_killed();
    assert!(!site.path("out/copy").exists());
    db.backup(site.path("out/copy")).unwrap();
}

#[test]
fn a_backup_leaves_alone_a_directory_that_takes_its_name_meanwhile() {
    let site = Site::new();
    let db = Db::open(site.path("db")).unwrap();
    db.table("t").unwrap().put("k", "v").unwrap();
    let child = site.spawn(0, |site, _| {
        let db = Db::open(site.path("db")).unwrap();
        arm("create.drafted", 0, Fate::Stop);
        let error = db.backup(site.path("out/copy")).unwrap_err();
        assert!(error.to_string().contains("never overwrites"), "{error}");
    });
    crate::wait_until_stopped(&child);
    fs::create_dir(site.path("out/copy")).unwrap();
    child.signal(libc::SIGCONT);
    child.finish();
    assert_eq!(site.path("out").read_dir().unwrap().count(), 1);
    assert_eq!(site.path("out/copy").read_dir().unwrap().count(), 0);
}
