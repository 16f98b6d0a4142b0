//! The log's files: torn, damaged, or not a log's at all.

use std::fs;
use std::path::PathBuf;

use latchwork::log::{Log, Lsn};
use latchwork::{Db, Error};

use crate::records::*;
use crate::steps::*;
use crate::support::Site;

const SEGMENT_HEADER: u64 = 4096;
const RECORD_HEADER: u64 = 16;

fn first_segment(site: &Site) -> PathBuf {
    site.path("log/log.0000000000000000")
}

/// Leaves the files of a log that was never closed, without its shared memory, as a power cut does.
/// Each group is synced on its own. Returns the records' positions.
fn crashed(site: &Site, groups: &[&[&str]]) -> Vec<Lsn> {
    let log = small().open(site.path("live")).unwrap();
    let mut positions = Vec::new();
    for group in groups {
        positions.extend(group.iter().map(|word| log.append(word.as_bytes()).unwrap()));
        log.sync().unwrap();
    }
    copy(site, "live", "log");
    positions
}

fn copy(site: &Site, from: &str, to: &str) {
    fs::create_dir(site.path(to)).unwrap();
    for file in fs::read_dir(site.path(from)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), site.path(to).join(file.file_name())).unwrap();
    }
}

fn spoil(site: &Site, record: Lsn) {
    flip(&first_segment(site), SEGMENT_HEADER + record.get() + RECORD_HEADER);
}

#[test]
fn a_torn_tail_is_cut_and_what_lay_behind_it_never_returns() {
    let site = Site::new();
    let positions = crashed(&site, &[&["one"], &["two", "torn", "behind"]]);
    spoil(&site, positions[2]);
    let log = open(&site);
    assert_eq!(words(&log), "one two");
    // The log grows up to the intact record behind the tear, and crashes again.
    assert_eq!(log.append(b"anew").unwrap(), positions[2]);
    let old = fs::read(first_segment(&site)).unwrap();
    log.sync().unwrap();
    copy(&site, "log", "again");
    let (segment, behind) =
        (site.path("again/log.0000000000000000"), (SEGMENT_HEADER + positions[3].get()) as usize);
    fs::write(&segment, [&fs::read(&segment).unwrap()[..behind], &old[behind..]].concat()).unwrap();
    assert_eq!(words(&Log::open(site.path("again")).unwrap()), "one two anew");
}

#[test]
fn damage_before_a_later_group_is_reported_at_opening() {
    let site = Site::new();
    let positions = crashed(&site, &[&["one", "two"], &["three"]]);
    spoil(&site, positions[1]);
    let error = small().open(site.path("log")).unwrap_err();
    let Error::Damaged { path, offset, .. } = error else { panic!("{error}") };
    assert_eq!((path, offset), (first_segment(&site), SEGMENT_HEADER + positions[1].get()));
    spoil(&site, positions[1]);
    assert_eq!(words(&open(&site)), "one two three");
}

#[test]
fn any_flipped_byte_of_a_record_is_reported_to_its_reader() {
    let site = Site::new();
    let log = open(&site);
    let [first, second, third] = [b"12345678"; 3].map(|bytes| log.append(bytes).unwrap());
    log.close().unwrap();
    let log = open(&site);
    for offset in (second.get()..third.get()).map(|position| SEGMENT_HEADER + position) {
        flip(&first_segment(&site), offset);
        let mut reader = log.read_from(first).unwrap();
        assert!(reader.next().unwrap().is_ok());
        assert!(matches!(reader.next(), Some(Err(Error::Damaged { .. }))));
        assert!(reader.next().is_none());
        flip(&first_segment(&site), offset);
        assert_eq!(reader.map(Result::unwrap).count(), 2);
    }
}

#[test]
fn a_missing_segment_or_a_bad_control_file_is_damage() {
    let site = Site::new();
    open(&site).append(&noise(0, 3 * SMALLEST)).unwrap();
    fs::remove_file(first_segment(&site)).unwrap();
    let first = small().open(site.path("log")).and_then(|log| log.read_from(log.start()?)?.next().unwrap());
    fails_with(first, "log.0000000000000000: damaged");
    flip(&site.path("log/log.control"), 40);
    fails_with(small().open(site.path("log")), "log.control: damaged");
    fs::remove_file(site.path("log/log.control")).unwrap();
    fails_with(small().open(site.path("log")), "log.control");
}

#[test]
fn paths_that_hold_something_else_are_refused() {
    let site = Site::new();
    drop(Db::open(site.path("db")).unwrap());
    for name in ["", "counters", "db"] {
        fails_with(Log::open(site.path(name)), "is not a latchwork log");
    }
    assert!(Log::open(site.path("with/new/parents")).is_ok());
}
