//! Features that a later release adds to the format: who may then open the database, and that
//! beginning to use one is atomic.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use latchwork::testing::{self, Fate, Features, TestOptions};
use latchwork::{Db, Durability, Error, Options, Result};

use crate::disk::{Image, SimulatedDisk};
use crate::layout::number;
use crate::sample::{self, path_of};
use crate::support::{Site, seeds, sized};
use crate::workload::{self, Contents, PATH};
use crate::world;

const TO_READ: Features = Features { to_read: 1 << 63, to_write: 0 };
const TO_WRITE: Features = Features { to_read: 0, to_write: 1 << 63 };

/// The options of a release that knows both.
fn later(options: Options) -> Options {
    options.knowing(TO_READ.with(TO_WRITE))
}

/// The version and the masks of the data file, from where `docs/format.md` puts them.
fn header_of(data: &[u8]) -> (u64, Features) {
    (number(data, 16, 4), Features { to_read: number(data, 456, 8), to_write: number(data, 464, 8) })
}

fn files_in(directory: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    let files =
        entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()));
    files.filter(|(name, _)| name != "latchwork.lock").collect()
}

fn use_feature(path: &Path, feature: Features) -> Db {
    let db = later(Options::new().durability(Durability::Relaxed)).without_threads().open(path).unwrap();
    testing::enable_features(&db, feature).unwrap();
    db.table("t").unwrap().put("key", "value").unwrap();
    db
}

#[track_caller]
fn assert_refused(opened: Result<Db>, words: &str) {
    let error = opened.expect_err("it opened");
    assert!(matches!(error, Error::Refused { .. }) && error.to_string().contains(words), "{error}");
}

#[test]
fn a_database_that_uses_no_feature_stays_at_version_1() {
    let site = Site::new();
    let db = later(Options::new()).open(site.path("db")).unwrap();
    db.table("t").unwrap().put("key", "value").unwrap();
    db.close().unwrap();
    assert_eq!(header_of(&fs::read(site.path("db/data")).unwrap()), (1, Features::NONE));
    assert_eq!(Db::open(site.path("db")).unwrap().table("t").unwrap().get("key").unwrap().unwrap(), b"value");
}

#[test]
fn an_unknown_feature_that_readers_need_keeps_everyone_out() {
    let site = Site::new();
    let path = site.path("db");
    use_feature(&path, TO_READ).close().unwrap();
    let before = files_in(&path);
    assert_eq!(header_of(&before["data"]), (2, TO_READ));
    assert_refused(Db::open(&path), "to read it; upgrade latchwork");
    assert_refused(Options::new().read_only(true).open(&path), "to read it; upgrade latchwork");
    assert!(files_in(&path) == before);
}

#[test]
fn an_unknown_feature_that_only_writers_need_lets_readers_in() {
    let site = Site::new();
    let path = site.path("db");
    use_feature(&path, TO_WRITE).close().unwrap();
    let before = files_in(&path);
    assert_eq!(header_of(&before["data"]), (2, TO_WRITE));
    assert_refused(Db::open(&path), "to write or copy it; upgrade latchwork, or only read it");
    let reader = Options::new().read_only(true).open(&path).unwrap();
    assert_eq!(reader.table("t").unwrap().get("key").unwrap().unwrap(), b"value");
    assert!(matches!(reader.backup(site.path("copy")), Err(Error::Refused { .. })));
    reader.close().unwrap();
    assert!(files_in(&path) == before);
}

#[test]
fn a_reader_that_lacks_a_feature_does_not_recover_for_those_who_have_it() {
    let site = Site::new();
    let path = site.path("db");
    let crash = |site: &Site, _| {
        let db = use_feature(&site.path("db"), TO_WRITE);
        db.sync().unwrap();
        testing::arm("mtr.marked", 0, Fate::Kill);
        db.table("t").unwrap().put("key", "torn").unwrap();
    };
    site.spawn(0, crash).expect_killed();
    let before = files_in(&path);
    let reader = Options::new().read_only(true).open(&path).unwrap();
    assert_eq!(reader.table("t").unwrap().get("key").unwrap().unwrap(), b"value");
    reader.close().unwrap();
    assert!(files_in(&path) == before);
    let db = later(Options::new()).open(&path).unwrap();
    assert_eq!(db.table("t").unwrap().get("key").unwrap().unwrap(), b"value");
}

/// Masks are read at open, so one that is attached already would miss a feature that another begins to use.
#[test]
fn processes_that_know_different_features_never_share_a_region() {
    let site = Site::new();
    let (today, later) = (Options::new(), later(Options::new()));
    for (first, second) in [(&today, &later), (&later, &today)] {
        let host = first.open(site.path("db")).unwrap();
        assert_refused(second.open(site.path("db")), "version");
        host.table("t").unwrap().put("key", "value").unwrap();
    }
}

#[test]
fn each_feature_is_named_in_the_header_from_its_first_use_and_no_sooner() {
    let site = Site::new();
    let db = Db::open(site.path("db")).unwrap();
    let (table, header) = (db.table("t").unwrap(), || header_of(&fs::read(site.path("db/data")).unwrap()));
    let load = |count: u32| (0..count).for_each(|key| table.put(key.to_be_bytes(), [1; 1000]).unwrap());
    load(20);
    assert!(db.drop_table("t").unwrap() && db.check().unwrap().is_ok());
    db.reclaim().unwrap();
    load(200);
    assert_eq!(header(), (1, Features::NONE));

    let mut large = db.begin().unwrap();
    (200..2200u32).for_each(|key| large.put(&table, key.to_be_bytes(), [1; 1000]).unwrap());
    large.commit().unwrap();
    assert_eq!(header(), (2, Features { to_read: 0b001, to_write: 0 }));
    let _pinning = db.snapshot().unwrap();
    table.clear().unwrap();
    assert_eq!(header().1.to_read & 0b011, 0b011);
    assert_eq!(table.first().unwrap(), None);
    assert_eq!(header(), (2, Features { to_read: 0b111, to_write: 0 }));

    let other = db.table("other").unwrap();
    other.put("logged", vec![1; 100_000]).unwrap();
    assert_eq!(header().1.to_read & 0b011_000, 0);
    other.put("shared", vec![1; 3000]).unwrap();
    assert_eq!(header().1.to_read & 0b011_000, 0b001_000);
    other.put("written once", vec![1; 1 << 20]).unwrap();
    assert_eq!(header().1.to_read & 0b011_000, 0b011_000);
    (0..200u32).for_each(|key| other.put(key.reverse_bits().to_be_bytes(), [1; 500]).unwrap());
    assert_eq!(header(), (2, Features { to_read: 0b111_111, to_write: 0 }));
    other.with_ttl(std::time::Duration::from_secs(60)).unwrap().put("expiring", "").unwrap();
    assert_eq!(header().1.to_read >> 6, 0b01);
    db.queue("queue").unwrap();
    assert_eq!(header().1.to_read >> 6, 0b11);
}

#[test]
fn checkpoints_and_later_features_keep_a_feature() {
    let site = Site::new();
    let db = use_feature(&site.path("db"), TO_READ);
    testing::checkpoint(&db).unwrap();
    testing::enable_features(&db, TO_WRITE).unwrap();
    db.close().unwrap();
    assert_eq!(header_of(&fs::read(site.path("db/data")).unwrap()), (2, TO_READ.with(TO_WRITE)));
}

#[test]
fn a_power_cut_leaves_a_database_whole_and_upgraded_or_not() {
    for seed in seeds(sized(5, 100)) {
        let disk = SimulatedDisk::new(seed);
        let db = disk.opening(|| later(workload::options(&disk)).open(PATH)).unwrap();
        let contents = sample::fill(&db, seed, 10);
        db.sync().unwrap();
        let disk = disk.recording();
        testing::enable_features(&db, TO_READ).unwrap();
        let moments = disk.take_moments();
        let is_upgraded_after_cut = |image: &Image| {
            let image = disk.cut(image);
            let (_, features) = header_of(&image.read(path_of("data")));
            let today = workload::open(&disk.sibling(image.clone()));
            assert_eq!(today.is_ok(), features.to_read & TO_READ.to_read == 0);
            let db = later(workload::options(&disk.sibling(image))).open(PATH).unwrap();
            assert!(Contents::read(&db).unwrap() == contents);
            world::check(&db, &contents).unwrap();
            today.is_err()
        };
        assert!(!is_upgraded_after_cut(&moments[0].image));
        for _ in 0..8 {
            moments.iter().for_each(|moment| _ = is_upgraded_after_cut(&moment.image));
            assert!(is_upgraded_after_cut(&disk.image()), "the feature is in use before its bit is durable");
        }
    }
}
