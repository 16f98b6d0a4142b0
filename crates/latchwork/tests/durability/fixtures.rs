//! Files of format version 1, and with each feature, go on opening. Those of a later version are refused.
//!
//! The archives are what earlier code wrote, so they are never made again.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use flate2::read::GzDecoder;
use latchwork::latch::Shared;
use latchwork::log::Log;
use latchwork::pool::{PageId, Pool};
use latchwork::replication::Replica;
use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Error, Options, Result, Ttl};
use tempfile::TempDir;

use crate::disk::{SECTOR, SimulatedDisk};
use crate::layout;
use crate::mirror::Mirror;
use crate::sample::FIRST_SEGMENT;
use crate::support::Site;
use crate::workload::{self, PATH};

/// Each fixture is a directory: its archive, and how it is read and then written to.
struct Fixture {
    name: &'static str,
    sha256: &'static str,
    verify: fn(&Path) -> Result<()>,
    /// The files whose header has a version that opening must heed.
    versioned: &'static [&'static str],
}

/// The commit would have changed every row of `kept`. Some of its pages reached the data file.
const CRASHED_IN_A_LARGE_COMMIT: Fixture = Fixture {
    name: "v1/crashed-in-a-large-commit",
    sha256: "86d4d59ba8e9725eca20cd2793fa66c43e3cdec8a2053b1d6cf19c9ea5c4f3c1",
    verify: verify_store,
    versioned: &["data"],
};

const FIXTURES: [Fixture; 12] = [
    CRASHED_IN_A_LARGE_COMMIT,
    Fixture {
        name: "v1/closed-store",
        sha256: "871b32a606c18fc5df5a337f58910ac0f0a6c479a7652960c96d265e3ba3d395",
        verify: verify_store,
        versioned: &["data", "data.double", "log.control", FIRST_SEGMENT],
    },
    Fixture {
        name: "v1/crashed-store",
        sha256: "656ff9369e7c87b35674921200fb8a0c64b81282475f7a3c97ecf778f04f2fb9",
        verify: verify_store,
        versioned: &["data"],
    },
    Fixture {
        name: "v1/backup",
        sha256: "90f69e2f2fee0eacc4b6b3817329d0d931526805f77f7afe998dacfdd60ff056",
        verify: verify_store,
        versioned: &["data", "log.control"],
    },
    Fixture {
        name: "v1/log",
        sha256: "aa2445739030fb00d30f92156b90761a725b9ed854a9f123512de1fb2807afc4",
        verify: verify_log,
        versioned: &["log.control", FIRST_SEGMENT],
    },
    Fixture {
        name: "v1/pool",
        sha256: "cdc1b24500d7884e0feab8b9011af5fdf49e24a3dfe2c6cb4911cc74ca8fb575",
        verify: verify_pool,
        versioned: &["pages", "pages.double"],
    },
    Fixture {
        name: "v1/latch",
        sha256: "6d003ddf95258e4b7a96e145da613d080e28b03e851b67969d9a1c1f84df8b02",
        verify: verify_latch,
        versioned: &["counter"],
    },
    Fixture {
        name: "features/crashed-in-large-commits",
        sha256: "d4597e2d8285db5adf899344aae7bed20eb32772d460e8c4cc651573efa73138",
        verify: verify_features,
        versioned: &[],
    },
    Fixture {
        name: "features/crashed-with-values",
        sha256: "87e6821652bd0b3d29ea6cd9641f1774fc2634ae21fbcbbc7c9b08187e7f86b6",
        verify: verify_values,
        versioned: &["data.double"],
    },
    Fixture {
        name: "features/crashed-with-structures",
        sha256: "1c6d017f68220ae306948949a72f9e676190905028e927f7defe1a7c3f48dad6",
        verify: verify_structures,
        versioned: &[],
    },
    Fixture {
        name: "features/crashed-with-history",
        sha256: "64c38d6df3df895b558e92cf93fa7a536e248893cdf71451d97dfa1af7804a62",
        verify: verify_history,
        versioned: &[],
    },
    Fixture {
        name: "features/replica",
        sha256: "d34a4d8f7bd213ba0cbf76ada34b9d7372818035691e61c11ddf51e0f0194f97",
        verify: verify_replica,
        versioned: &[],
    },
];

fn entry(number: u32) -> (Vec<u8>, Vec<u8>) {
    (format!("key {number:03}").into(), vec![number as u8; if number == 7 { 20_000 } else { 300 }])
}

/// The stores use every kind of page. The crashed one's log splits, merges, prunes and commits in steps.
fn verify_store(path: &Path) -> Result<()> {
    verify_open_store(Options::new().create(false).open(path)?)
}

fn verify_open_store(db: Db) -> Result<()> {
    assert_eq!(db.tables()?, ["empty", "kept"]);
    assert!(db.table("kept")?.iter().map(Result::unwrap).eq((0..90).map(entry)));
    db.table("kept")?.put("new", "value")?;
    assert_eq!(db.check()?.problems, [""; 0]);
    db.close()
}

/// Its file and its log both hold each of the first three features. Table `kept` was killed in two large
/// commits, of which the second counts and is half stamped. `ranged` has a range tombstone over marked leaves.
fn verify_features(path: &Path) -> Result<()> {
    let db = Options::new().create(false).without_threads().open(path)?;
    for _ in ["before vacuum", "after"] {
        assert!(db.table("kept")?.iter().map(Result::unwrap).eq((0..90).map(entry)));
        assert!(db.table("ranged")?.iter().map(Result::unwrap).eq([0, 100, 199].map(entry)));
        assert_eq!(db.check()?.problems, [""; 0]);
        db.reclaim()?;
    }
    assert!(db.stats().map(|stats| stats.pages - stats.free_pages)? < 20);
    db.close()
}

/// Keys out of order, with values of each form.
fn sized_entry(number: u32) -> (Vec<u8>, Vec<u8>) {
    let len = [(1..=8, 3000), (9..=9, 30_000), (10..=10, 100_000), (11..=11, 600_000)]
        .into_iter()
        .find(|(numbers, _)| numbers.contains(&(number % 400)));
    (number.reverse_bits().to_be_bytes().into(), vec![number as u8; len.map_or(700, |(_, len)| len)])
}

/// Its file and its log both hold shifts, shared pages and write-once values, one of which lies over pages that the
/// log has earlier images of. A leaf is torn, and has its copy in a unit of the double-write file.
fn verify_values(path: &Path) -> Result<()> {
    let db = Options::new().create(false).open(path)?;
    let mut expected = Vec::from_iter((0..800).map(sized_entry));
    expected.sort();
    assert!(db.table("t")?.iter().map(Result::unwrap).eq(expected));
    assert_eq!(db.check()?.problems, [""; 0]);
    db.close()
}

/// Its file and its log both hold keys with deadlines. Its process died holding a lock and a job. What has not expired
/// was given 99 years.
fn verify_structures(path: &Path) -> Result<()> {
    let db = Options::new().create(false).open(path)?;
    assert_eq!(db.check()?.problems, [""; 0]);
    let (table, cache, queue) = (db.table("sessions")?, db.cache("pages")?, db.queue("jobs")?);
    assert!(table.iter().map(Result::unwrap).eq((0..10).map(entry)));
    assert!(matches!(table.ttl(entry(7).0)?, Ttl::Left(_)));
    assert_eq!(
        [cache.get("short")?, cache.get([b'k'; 500])?, cache.get("expired")?],
        [Some(b"1".into()), Some(b"2".into()), None]
    );
    assert_eq!(cache.stats().map(|stats| (stats.entries, stats.max_bytes))?, (2, 100_000));
    assert_eq!(queue.failed()?.map(|job| job.unwrap().value).collect::<Vec<_>>(), [b"failed"]);
    for value in ["urgent", "claimed", "ready"] {
        let job = queue.claim_for(Duration::ZERO)?.unwrap();
        assert_eq!(job.value(), value.as_bytes());
        job.ack()?;
    }
    assert_eq!(queue.stats().map(|stats| (stats.ready, stats.delayed))?, (0, 1));
    assert!(db.lock("report")?.acquire_for(Duration::ZERO)?.is_some());
    db.reclaim()?;
    assert_eq!(db.check()?.problems, [""; 0]);
    db.close()
}

/// Its consumer has yet to acknowledge an add, a large commit and a delete.
fn verify_history(path: &Path) -> Result<()> {
    let db = Options::new().create(false).open(path)?;
    db.table("main")?.put("new", "value")?;
    let (mut feed, mut mirror) = (db.changes().consumer("c").open()?, Mirror::default());
    mirror
        .0
        .insert("main".into(), [(b"a".into(), b"1".into()), (b"acknowledged".into(), b"1".into())].into());
    for _ in 0..4 {
        mirror.apply(feed.next_commit_within(Duration::ZERO)?.unwrap())?;
    }
    assert!(mirror == Mirror::read(&db)? && mirror.0["large"][&b"k"[..]].len() == 600 << 10);
    assert_eq!(db.check()?.problems, [""; 0]);
    drop(feed);
    db.close()
}

fn verify_replica(path: &Path) -> Result<()> {
    let table = Options::new().create(false).open(path)?.table("main")?;
    assert!(table.get("k")?.is_some() && matches!(table.delete("k"), Err(Error::ReadOnly { .. })));
    Replica::open(path, Options::new())?.promote()?;
    table.delete("k")
}

/// The third is a chain of fragments.
fn records() -> [Vec<u8>; 4] {
    [b"dropped".into(), Vec::new(), vec![3; 40_000], b"last".into()]
}

fn verify_log(path: &Path) -> Result<()> {
    let log = Log::open(path)?;
    assert!(log.read_from(log.start()?)?.map(|record| record.unwrap().1).eq(records().into_iter().skip(1)));
    log.sync_to(log.append(b"new")?)?;
    log.close()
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
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/{}.tar.gz", self.name))
    }

    fn unpack(&self) -> TempDir {
        let directory = tempfile::tempdir().unwrap();
        tar::Archive::new(GzDecoder::new(File::open(self.archive()).unwrap())).unpack(&directory).unwrap();
        directory
    }
}

#[test]
fn archives_of_version_1_are_unchanged() {
    for fixture in FIXTURES {
        let printed =
            Command::new("sha256sum").stdin(File::open(fixture.archive()).unwrap()).output().unwrap();
        let printed = String::from_utf8(printed.stdout).unwrap();
        assert_eq!(printed, format!("{}  -\n", fixture.sha256), "restore {} from git", fixture.name);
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
fn undoing_a_large_commit_of_version_1_can_be_cut_short_at_any_moment() {
    let (unpacked, empty) = (CRASHED_IN_A_LARGE_COMMIT.unpack(), SimulatedDisk::new(0));
    for directory in Path::new(PATH).ancestors().collect::<Vec<_>>().into_iter().rev().skip(1) {
        empty.shared().create_dir(directory).unwrap();
        empty.shared().sync_dir(directory.parent().unwrap()).unwrap();
    }
    let files = fs::read_dir(unpacked.path()).unwrap().map(Result::unwrap);
    let image = files.fold(empty.image(), |image, file| {
        image.with_file(Path::new(PATH).join(file.file_name()), &fs::read(file.path()).unwrap())
    });
    let disk = empty.sibling(image).recording();
    workload::open(&disk).unwrap().close().unwrap();
    let moments = disk.take_moments();
    assert!(moments.len() > 20);
    for moment in moments {
        let (killed, cut) = (moment.image.clone(), disk.cut(&moment.image));
        for image in [killed, cut] {
            verify_open_store(workload::open(&disk.sibling(image)).unwrap()).unwrap();
        }
    }
}

#[test]
fn later_version_is_refused_with_both_versions_named() {
    for fixture in FIXTURES {
        for name in fixture.versioned {
            let directory = fixture.unpack();
            let path = directory.path().canonicalize().unwrap().join(name);
            let mut bytes = fs::read(&path).unwrap();
            let known = if name.ends_with(".double") { 2 } else { 1 };
            layout::set_number(&mut bytes, 16, 4, known + 1);
            layout::seal_header(&mut bytes);
            fs::write(&path, &bytes).unwrap();
            let error = (fixture.verify)(path.parent().unwrap()).unwrap_err();
            let message = error.to_string();
            assert!(matches!(&error, Error::Refused { path: named, .. } if *named == path), "{message}");
            let named = [format!("format version {}", known + 1), format!("reads version {known}")];
            assert!(named.iter().all(|version| message.contains(version)), "{message}");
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
