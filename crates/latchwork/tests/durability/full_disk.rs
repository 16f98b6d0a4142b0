//! A real filesystem fills: commits fail with that cause, reads go on, and writes resume with room.
//! Deleting works all the while.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;

use latchwork::{Db, Durability, Error, Options, Table};

use crate::support::{Child, Site};

const TMPFS: u64 = 0;
const EXT4: u64 = 1;

fn succeeds(program: &str, arguments: &[&str], paths: &[&Path]) -> bool {
    Command::new(program).args(arguments).args(paths).output().is_ok_and(|output| output.status.success())
}

fn mount(site: &Site, kind: u64) -> bool {
    let (point, image) = (site.path("mount"), site.path("image"));
    fs::create_dir(&point).unwrap();
    if kind == TMPFS {
        return succeeds("mount", &["-t", "tmpfs", "-o", "size=24m", "tmpfs"], &[&point]);
    }
    File::create(&image).unwrap().set_len(32 << 20).unwrap();
    succeeds("mkfs.ext4", &["-q", "-b", "4096"], &[&image])
        && succeeds("mount", &["-o", "loop"], &[&image, &point])
}

/// Takes all the room that is left.
fn stuff(ballast: &mut File) {
    for len in [1 << 20, 4096] {
        while ballast.write_all(&vec![1; len]).is_ok() {}
    }
}

fn value(number: u32) -> Vec<u8> {
    vec![number as u8; if number % 50 == 49 { 100_000 } else { 900 }]
}

/// Puts the keys from `next` on until one fails, as it must for lack of room.
fn write_until_full(db: &Db, next: &mut u32) {
    let table = db.table("t").unwrap();
    loop {
        let durability = if next.is_multiple_of(20) { Durability::Durable } else { Durability::Relaxed };
        match table.with_durability(durability).put(next.to_be_bytes(), value(*next)) {
            Ok(()) => *next += 1,
            Err(Error::Io { source, .. }) if source.kind() == ErrorKind::StorageFull => return,
            Err(other) => panic!("{other}"),
        }
    }
}

fn expect_all(db: &Db, count: u32) {
    let entries = db.table("t").unwrap().iter().map(Result::unwrap);
    assert!(entries.eq((0..count).map(|number| (number.to_be_bytes().to_vec(), value(number)))));
}

fn fill_and_free(site: &Site, kind: u64) {
    if !mount(site, kind) {
        return;
    }
    site.counter(0).store(1, SeqCst);
    let (path, ballast_path) = (site.path("mount/db"), site.path("mount/ballast"));
    // Small, so that reading needs frames which only writing back can free.
    let open = || Options::new().cache_size(512 << 10).open(&path);
    let mut ballast = File::create(&ballast_path).unwrap();
    stuff(&mut ballast);
    let error = open().unwrap_err();
    assert!(error.to_string().contains("No space left"), "{error}");

    let (mut next, mut db) = (0, None);
    for round in 0..6 {
        ballast.set_len(ballast.metadata().unwrap().len() - (2 << 20) - round * 100_000).unwrap();
        ballast.sync_all().unwrap();
        let (before, handle) = (next, db.take().unwrap_or_else(|| open().unwrap()));
        write_until_full(&handle, &mut next);
        assert!(next > before, "writes did not resume");
        let mut crumbs = File::options().append(true).create(true).open(site.path("mount/crumbs")).unwrap();
        stuff(&mut crumbs);
        write_until_full(&handle, &mut next);
        expect_all(&handle, next);
        handle.sync().unwrap();
        db = Some(handle);
        if round % 2 == 1 {
            drop(db.take());
            stuff(&mut crumbs);
            expect_all(db.insert(open().unwrap()), next);
        }
    }
    drop(ballast);
    fs::remove_file(ballast_path).unwrap();
    fs::remove_file(site.path("mount/crumbs")).unwrap();
    let db = db.unwrap();
    assert_eq!(db.check().unwrap().problems, [""; 0]);
    db.close().unwrap();
    expect_all(&open().unwrap(), next);
}

/// Each way of deleting works while a neighbour takes every byte that comes free.
fn delete_when_full(site: &Site, kind: u64) {
    if !mount(site, kind) {
        return;
    }
    site.counter(0).store(1, SeqCst);
    let open = || Options::new().durability(Durability::Relaxed).open(site.path("mount/db")).unwrap();
    type Removal = fn(&Db, &Table, u32, &mut dyn FnMut());
    let removals: [Removal; 5] = [
        |db, _, _, _| assert!(db.drop_table("t").unwrap()),
        |_, table, _, _| table.clear().unwrap(),
        |_, table, count, _| assert_eq!(table.delete_range(..).unwrap(), u64::from(count)),
        |_, table, count, neighbour| {
            for number in (0..count).map(|number| number * 7919 % count).chain(0..count) {
                table.delete(number.to_be_bytes()).unwrap();
                (number % 500 == 0).then(&mut *neighbour);
            }
        },
        |db, table, count, neighbour| {
            for _ in 0..count.div_ceil(100) {
                db.transact(|tx| tx.iter(table).take(100).try_for_each(|entry| tx.delete(table, entry?.0)))
                    .unwrap();
                neighbour();
            }
        },
    ];
    for (round, remove) in removals.into_iter().enumerate() {
        let mut ballast = File::create(site.path("mount/ballast")).unwrap();
        ballast.sync_all().unwrap();
        let (mut db, mut count) = (open(), 0);
        for _ in 0..3 {
            write_until_full(&db, &mut count);
            stuff(&mut ballast);
        }
        if round % 2 == 1 {
            drop(db);
            stuff(&mut ballast);
            db = open();
        }
        let table = db.table("t").unwrap();
        remove(&db, &table, count, &mut || stuff(&mut ballast));
        assert_eq!(table.first().unwrap(), None);
        db.reclaim().unwrap();
        let report = db.check().unwrap();
        assert!(report.is_ok() && report.pages - report.free_pages < 10, "{report:?}");
    }
}

fn commit_too_much(site: &Site, kind: u64) {
    if !mount(site, kind) {
        return;
    }
    site.counter(0).store(1, SeqCst);
    let free_bytes = || rustix::fs::statvfs(site.path("mount")).map(|it| it.f_bavail * it.f_frsize).unwrap();
    for (rows, len) in [(20_000u32, 2000), (400_000, 100), (1, 40 << 20)] {
        let db = Db::open(site.path("mount/db")).unwrap();
        let table = db.table("t").unwrap();
        table.put("keep", "1").unwrap();
        let (before, mut tx) = (free_bytes(), db.begin().unwrap());
        (0..rows).for_each(|row| tx.put(&table, row.to_be_bytes(), vec![7; len]).unwrap());
        let error = tx.commit().unwrap_err();
        assert!(
            matches!(&error, Error::Io { source, .. } if source.kind() == ErrorKind::StorageFull),
            "{error}"
        );
        rustix::fs::syncfs(File::open(site.path("mount")).unwrap()).unwrap();
        assert!(free_bytes() + (2 << 20) > before, "{} bytes are free, of {before}", free_bytes());
        table.put("after", vec![1; 1 << 20]).unwrap();
        table.delete("after").unwrap();
        let report = db.check().unwrap();
        assert!(report.is_ok() && report.entries == 1, "{report:?}");
    }
}

fn in_private_namespace(kind: u64, work: fn(&Site, u64)) {
    let site = Site::new();
    if succeeds("unshare", &["--mount", "true"], &[]) {
        Child::start(site.command(&["unshare", "--mount"], kind, work)).finish();
    }
    crate::support::lacks("root, to mount a filesystem", site.counter(0).load(SeqCst) != 0);
}

#[test]
fn full_tmpfs_fails_commits_until_there_is_room() {
    in_private_namespace(TMPFS, fill_and_free);
}

#[test]
fn full_ext4_fails_commits_until_there_is_room() {
    in_private_namespace(EXT4, fill_and_free);
}

#[test]
fn deleting_works_on_a_full_disk() {
    [TMPFS, EXT4].into_iter().for_each(|kind| in_private_namespace(kind, delete_when_full));
}

#[test]
fn space_that_a_checkpoint_frees_goes_to_a_short_reserve() {
    let site = Site::new();
    let (open, reserve) = (|| Db::open(site.path("db")).unwrap(), site.path("db/data.reserve"));
    open().table("t").unwrap().put("key", vec![1; 4 << 20]).unwrap();
    fs::remove_file(&reserve).unwrap();
    let db = open();
    db.table("t").unwrap().delete("key").unwrap();
    db.reclaim().unwrap();
    assert!(fs::metadata(reserve).unwrap().blocks() > 0);
}

#[test]
fn a_commit_larger_than_the_disk_fails_and_leaves_the_database_as_it_was() {
    [TMPFS, EXT4].into_iter().for_each(|kind| in_private_namespace(kind, commit_too_much));
}
