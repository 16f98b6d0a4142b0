//! Files of format version 1 go on opening, and those of a later version are refused.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use latchwork::latch::Shared;
use latchwork::log::{self, Log};
use latchwork::pool::{PageId, Pool};
use latchwork::testing::{self, TestOptions};
use latchwork::{Db, Durability, Error, Options, Result};
use tempfile::TempDir;

use crate::disk::SECTOR;
use crate::layout;
use crate::sample::FIRST_SEGMENT;
use crate::support::Site;

/// Each fixture is a directory: how it is filled, and how it is read and then written to.
struct Fixture {
    name: &'static str,
    make: fn(&Path) -> Result<()>,
    verify: fn(&Path) -> Result<()>,
    /// The files whose header has a version that opening must heed.
    versioned: &'static [&'static str],
}

const FIXTURES: [Fixture; 5] = [
    Fixture {
        name: "closed-store",
        make: |path| fill_store(path)?.close(),
        verify: verify_store,
        versioned: &["data", "data.double", "log.control", FIRST_SEGMENT],
    },
    Fixture { name: "crashed-store", make: make_crashed_store, verify: verify_store, versioned: &["data"] },
    Fixture { name: "log", make: make_log, verify: verify_log, versioned: &["log.control", FIRST_SEGMENT] },
    Fixture { name: "pool", make: make_pool, verify: verify_pool, versioned: &["pages", "pages.double"] },
    Fixture {
        name: "latch",
        make: |path| Shared::<u64>::open(path.join("counter"))?.write().map(|mut counter| *counter = 42),
        verify: verify_latch,
        versioned: &["counter"],
    },
];

fn entry(number: u32) -> (Vec<u8>, Vec<u8>) {
    (format!("key {number:03}").into(), vec![number as u8; if number == 7 { 20_000 } else { 300 }])
}

/// Uses every kind of page, and after the checkpoint splits, merges, prunes and commits in steps.
fn fill_store(path: &Path) -> Result<Db> {
    let db = Options::new().log_sizes(64 << 10, 1 << 20).without_threads().open(path)?;
    let (table, dropped) = (db.table("kept")?, db.table("dropped")?);
    db.create_table("empty")?;
    for (key, value) in (0..60).map(entry) {
        dropped.put(&key, &value)?;
        table.put(key, "old")?;
    }
    testing::checkpoint(&db)?;
    db.drop_table("dropped")?;
    (0..100).map(entry).try_for_each(|(key, value)| table.put(key, value))?;
    table.delete_range("key 090"..)?;
    Ok(db)
}

fn make_crashed_store(path: &Path) -> Result<()> {
    let live = tempfile::tempdir().unwrap();
    let _db = fill_store(live.path())?;
    for file in fs::read_dir(live.path()).unwrap().map(|entry| entry.unwrap()) {
        fs::copy(file.path(), path.join(file.file_name())).unwrap();
    }
    Ok(())
}

fn verify_store(path: &Path) -> Result<()> {
    let db = Options::new().create(false).open(path)?;
    assert_eq!(db.tables()?, ["empty", "kept"]);
    assert!(db.table("kept")?.iter().map(Result::unwrap).eq((0..90).map(entry)));
    db.table("kept")?.put("new", "value")?;
    assert_eq!(db.check()?.problems, [""; 0]);
    db.close()
}

/// The third is a chain of fragments.
fn records() -> [Vec<u8>; 4] {
    [b"dropped".into(), Vec::new(), vec![3; 40_000], b"last".into()]
}

fn make_log(path: &Path) -> Result<()> {
    let log = log::Options::new().ring_size(64 << 10).segment_size(64 << 10).open(path)?;
    let positions = records().iter().map(|record| log.append(record)).collect::<Result<Vec<_>>>()?;
    log.drop_before(positions[1])?;
    log.close()
}

fn verify_log(path: &Path) -> Result<()> {
    let log = Log::open(path)?;
    assert!(log.read_from(log.start()?)?.map(|record| record.unwrap().1).eq(records().into_iter().skip(1)));
    log.sync_to(log.append(b"new")?)?;
    log.close()
}

fn make_pool(path: &Path) -> Result<()> {
    let pool = Pool::open(path.join("pages"))?;
    (1..=3).try_for_each(|byte| pool.allocate().map(|mut page| page.fill(byte)))?;
    pool.close()
}

fn verify_pool(path: &Path) -> Result<()> {
    let pool = Pool::open(path.join("pages"))?;
    assert_eq!(pool.page_count()?, 3);
    for number in 0..3 {
        assert!(pool.read(PageId::new(number))?.iter().all(|&byte| u64::from(byte) == number + 1));
    }
    drop(pool.allocate()?);
    pool.close()
}

fn verify_latch(path: &Path) -> Result<()> {
    assert_eq!(*Shared::<u64>::open(path.join("counter"))?.write()?, 42);
    Ok(())
}

impl Fixture {
    fn archive(&self) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/v1/{}.tar.gz", self.name))
    }

    fn unpack(&self) -> TempDir {
        let directory = tempfile::tempdir().unwrap();
        tar::Archive::new(GzDecoder::new(File::open(self.archive()).unwrap())).unpack(&directory).unwrap();
        directory
    }
}

#[test]
fn files_of_version_1_open() {
    for fixture in FIXTURES {
        (fixture.verify)(fixture.unpack().path()).unwrap_or_else(|error| {
            panic!("{}: {error}\nthe format has changed; see docs/format.md", fixture.name);
        });
    }
}

#[test]
fn later_version_is_refused_with_both_versions_named() {
    for fixture in FIXTURES {
        for name in fixture.versioned {
            let directory = fixture.unpack();
            let path = directory.path().canonicalize().unwrap().join(name);
            let mut bytes = fs::read(&path).unwrap();
            layout::set_number(&mut bytes, 16, 4, 2);
            layout::seal_header(&mut bytes);
            fs::write(&path, &bytes).unwrap();
            let error = (fixture.verify)(path.parent().unwrap()).unwrap_err();
            let message = error.to_string();
            assert!(matches!(&error, Error::Refused { path: named, .. } if *named == path), "{message}");
            assert!(message.contains("format version 2") && message.contains("reads version 1"), "{message}");
            assert!(fs::read(&path).unwrap() == bytes, "{name} was changed");
        }
    }
}

/// Ignoring it would lose the acknowledged commits that only its ring holds.
#[test]
fn abandoned_region_of_a_later_version_is_refused() {
    let site = Site::new();
    let child = site.spawn(0, |site, _| {
        let options = Options::new().cache_size(256 << 10).region_in_directory(true).without_threads();
        let db = options.durability(Durability::Relaxed).open(site.path("db")).unwrap();
        db.table("t").unwrap().put("key", "value").unwrap();
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
    });
    child.expect_killed();
    let region = File::options().read(true).write(true).open(site.path("db/latchwork.lock.region0")).unwrap();
    let mut header = [0; SECTOR];
    region.read_exact_at(&mut header, 0).unwrap();
    let mut open_as = |version| {
        layout::set_number(&mut header, 16, 4, version);
        layout::seal_header(&mut header);
        region.write_all_at(&header, 0).unwrap();
        Db::open(site.path("db"))
    };
    let message = open_as(2).unwrap_err().to_string();
    assert!(message.contains("region0: has format version 2"), "{message}");
    assert_eq!(open_as(1).unwrap().table("t").unwrap().get("key").unwrap().unwrap(), b"value");
}

#[test]
#[ignore = "rewrites the fixtures"]
fn regenerate() {
    for fixture in FIXTURES {
        let directory = tempfile::tempdir().unwrap();
        (fixture.make)(directory.path()).unwrap();
        fs::create_dir_all(fixture.archive().parent().unwrap()).unwrap();
        let file = File::create(fixture.archive()).unwrap();
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::best()));
        archive.mode(tar::HeaderMode::Deterministic);
        archive.sparse(false);
        archive.append_dir_all("", directory.path()).unwrap();
        archive.into_inner().unwrap().finish().unwrap();
    }
}
