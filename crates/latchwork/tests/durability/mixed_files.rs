//! Files of two databases, or of two moments, in one directory are refused, by name.

use std::fs;

use latchwork::testing::{self, TestOptions};
use latchwork::{Db, Error};

use crate::disk::{Image, SimulatedDisk};
use crate::sample::{self, FIRST_SEGMENT, path_of};
use crate::workload::{self, Contents, PATH};

/// Opens `base` with the file `name` taken from `other`, and reads it.
fn mix(base: &Image, other: &Image, name: &str) -> Result<Contents, Error> {
    let image = base.with_file(path_of(name), &other.read(path_of(name)));
    Contents::read(&workload::open(&SimulatedDisk::holding(image, 0))?)
}

#[track_caller]
fn expect_refusal(outcome: Result<Contents, Error>, name: &str) {
    match outcome {
        Err(error @ (Error::Refused { .. } | Error::Damaged { .. })) => {
            assert!(error.to_string().contains(&path_of(name)), "{name}: {error}");
        }
        other => panic!("{name}: {:?}", other.map(|contents| contents.len())),
    }
}

/// The disk after each of three runs of commits, with `between` done after each.
fn moments(seed: u64, between: fn(Db) -> Option<Db>) -> [Image; 3] {
    let (disk, mut kept) = (SimulatedDisk::new(seed), None);
    let options = workload::options(&disk).log_sizes(64 << 10, 16 << 20).checkpoint_every(16 << 20);
    [0, 1, 2].map(|run| {
        let db = kept.take().unwrap_or_else(|| options.open(PATH).unwrap());
        sample::fill(&db, run, 60);
        kept = between(db);
        disk.image()
    })
}

const CLOSE: fn(Db) -> Option<Db> = |db| db.close().map(|()| None).unwrap();
const CHECKPOINT: fn(Db) -> Option<Db> = |db| testing::checkpoint(&db).map(|()| Some(db)).unwrap();

#[test]
fn file_of_another_database_is_refused() {
    for between in [CLOSE, CHECKPOINT, Some] {
        let ([ours, ..], [theirs, ..]) = (moments(1, between), moments(2, between));
        for name in ["data", "data.double", "log.control", FIRST_SEGMENT] {
            // A foreign control file makes every other file the odd one.
            let named = if name == "log.control" { "log." } else { name };
            expect_refusal(mix(&ours, &theirs, name), named);
        }
    }
}

#[test]
fn file_from_across_a_checkpoint_is_refused() {
    let [old, _, new] = moments(1, CLOSE);
    for name in ["data", "log.control"] {
        expect_refusal(mix(&old, &new, name), name);
        expect_refusal(mix(&new, &old, name), name);
    }
    let [old, _, new] = moments(1, CHECKPOINT);
    expect_refusal(mix(&old, &new, "data"), "data");
    expect_refusal(mix(&new, &old, "data"), "data");
    expect_refusal(mix(&old, &new, "log.control"), FIRST_SEGMENT);
    expect_refusal(mix(&new, &old, FIRST_SEGMENT), FIRST_SEGMENT);
}

/// No checkpoint lies between, but evicted pages hold commits that the older log lacks.
#[test]
fn pages_newer_than_the_log_are_refused_at_open() {
    let [old, _, new] = moments(1, Some);
    for name in ["data", "data.double"] {
        let image = old.with_file(path_of(name), &new.read(path_of(name)));
        expect_refusal(
            workload::open(&SimulatedDisk::holding(image, 0)).map(|_| Contents::default()),
            "data",
        );
    }
    // The other way round, the log brings the old pages up to date.
    assert!(mix(&new, &old, "data.double").unwrap() == mix(&new, &new, "data").unwrap());
}

#[test]
fn open_handle_never_writes_to_a_directory_that_took_its_place() {
    let root = tempfile::tempdir().unwrap();
    let [path, other, moved] = ["db", "other", "moved"].map(|name| root.path().join(name));
    Db::open(&other).unwrap().table("t").unwrap().put("key", "other").unwrap();
    let db = Db::open(&path).unwrap();
    db.table("t").unwrap().put("key", "first").unwrap();
    fs::rename(&path, moved).unwrap();
    fs::rename(&other, &path).unwrap();
    let files = || {
        ["data", "data.double", "log.control", FIRST_SEGMENT].map(|name| fs::read(path.join(name)).unwrap())
    };
    let before = files();
    assert!(matches!(db.reclaim(), Err(Error::Refused { .. })));
    drop(db);
    assert!(files() == before);
}

/// A handle opens a segment, by name, when it first leads a group.
#[test]
fn open_handle_never_writes_to_a_copy_that_took_its_place() {
    let root = tempfile::tempdir().unwrap();
    let [path, copy, moved] = ["db", "copy", "moved"].map(|name| root.path().join(name));
    let [first, second] = [(); 2].map(|()| Db::open(&path).unwrap().table("t").unwrap());
    first.put("key", "first").unwrap();
    fs::create_dir(&copy).unwrap();
    for file in fs::read_dir(&path).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.join(file.file_name())).unwrap();
    }
    let before = fs::read(copy.join(FIRST_SEGMENT)).unwrap();
    first.put("key", "again").unwrap();
    fs::rename(&path, moved).unwrap();
    fs::rename(&copy, &path).unwrap();
    assert!(second.put("key", "second").is_err());
    assert!(fs::read(path.join(FIRST_SEGMENT)).unwrap() == before);
}

/// The data file has not changed, and the later commits are of an epoch that it does not know.
#[test]
fn control_file_from_an_earlier_opening_is_refused() {
    for is_closed in [true, false] {
        let disk = SimulatedDisk::new(0);
        let [old, new] = [is_closed, false].map(|is_closed| {
            let db = workload::open(&disk).unwrap();
            (0..3).for_each(|key| db.table("t").unwrap().put([key], "value").unwrap());
            if is_closed {
                db.close().unwrap()
            } else {
                disk.kill(db)
            }
            disk.image()
        });
        expect_refusal(mix(&new, &old, "log.control"), "log.control");
    }
}

#[test]
fn leftover_draft_of_a_segment_does_no_harm() {
    let disk = SimulatedDisk::new(0);
    drop(workload::open(&disk).unwrap());
    disk.restore(disk.image().with_file(path_of("log.new"), b"half a header"));
    let contents = sample::fill(&workload::open(&disk).unwrap(), 0, 20);
    assert!(Contents::read(&workload::open(&disk).unwrap()).unwrap() == contents);
    assert!(!disk.image().list(PATH).unwrap().contains(&"log.new".into()));
}
