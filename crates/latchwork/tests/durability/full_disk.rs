//! A real filesystem fills: commits fail with that cause, reads go on, and writes resume with room.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;

use latchwork::{Db, Durability, Error, Options};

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

fn in_private_namespace(kind: u64) {
    let site = Site::new();
    if succeeds("unshare", &["--mount", "true"], &[]) {
        Child::start(site.command(&["unshare", "--mount"], kind, fill_and_free)).finish();
    }
    crate::support::lacks("root, to mount a filesystem", site.counter(0).load(SeqCst) != 0);
}

#[test]
fn full_tmpfs_fails_commits_until_there_is_room() {
    in_private_namespace(TMPFS);
}

#[test]
fn full_ext4_fails_commits_until_there_is_room() {
    in_private_namespace(EXT4);
}
