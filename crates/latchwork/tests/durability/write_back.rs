//! Pages that are written again and again on the strength of one copy, and values that are written only once.

use fastrand::Rng;
use latchwork::pool::{self, PageId};
use latchwork::testing::{self, TestOptions, pool_on};
use latchwork::{Db, Durability, Error};

use crate::disk::{Call, Fault, SimulatedDisk};
use crate::support::{seeds, sized};
use crate::workload::{self, PATH};

/// Of 1,000 bytes each, which is four times the cache.
const ROWS: u32 = 1000;

/// Nothing but its user syncs its log, or takes a checkpoint.
fn open(disk: &SimulatedDisk) -> Db {
    let options = workload::options(disk).log_sizes(4 << 20, 16 << 20).checkpoint_every(64 << 20);
    options.durability(Durability::Relaxed).open(PATH).unwrap()
}

fn write_round(db: &Db, round: u8) {
    let table = db.table("t").unwrap();
    (0..ROWS).for_each(|row| table.put(row.to_be_bytes(), [round; 1000]).unwrap());
}

/// The round of each row.
fn rounds(db: &Db) -> Vec<u8> {
    let rounds = db.table("t").unwrap().iter().map(|entry| entry.unwrap().1[0]).collect();
    assert_eq!(db.check().unwrap().problems, [""; 0]);
    rounds
}

/// Leaves every leaf with a copy, and the log durable, after round 1.
fn with_copies(disk: &SimulatedDisk) -> Db {
    let db = open(disk);
    write_round(&db, 0);
    testing::checkpoint(&db).unwrap();
    write_round(&db, 1);
    assert_eq!(rounds(&db), [1; ROWS as usize]);
    db.sync().unwrap();
    db
}

fn fail_once(disk: &SimulatedDisk, call: Call) {
    disk.set_fault(Some(Fault { after: 0, lasts: 1, errno: libc::EIO, only: Some(call) }));
}

#[test]
fn pages_that_ran_ahead_of_the_log_go_back_to_a_prefix_after_a_power_cut() {
    for seed in seeds(sized(2, 40)) {
        let disk = SimulatedDisk::new(seed);
        let db = with_copies(&disk);
        let written_before = testing::pages_written(&db).unwrap();
        write_round(&db, 2);
        assert!(testing::pages_written(&db).unwrap() > written_before + 50);
        for cut in 0..12 {
            if cut == 9 {
                testing::shed_copies(&db).unwrap();
            }
            let found = rounds(&open(&disk.sibling(disk.cut(&disk.image()))));
            let is_prefix = found.is_sorted_by(|earlier, later| earlier >= later);
            assert!(is_prefix && found.len() == ROWS as usize && !found.contains(&0), "{found:?}");
        }
    }
}

#[test]
fn a_page_whose_write_was_cut_short_is_whole_before_its_copy_goes() {
    for seed in seeds(sized(4, 40)) {
        let disk = SimulatedDisk::new(seed);
        let db = with_copies(&disk);
        write_round(&db, 2);
        db.sync().unwrap();
        let table = db.table("t").unwrap();
        // Like a death, this error casts no doubt on other pages.
        disk.set_fault(Some(Fault { after: 0, lasts: 1, errno: libc::EFBIG, only: Some(Call::Write) }));
        (0..ROWS).take_while(|_| disk.failures() == 0).for_each(|row| drop(table.get(row.to_be_bytes())));
        assert_eq!(disk.failures(), 1);
        testing::shed_copies(&db).unwrap();
        assert_eq!(rounds(&open(&disk.sibling(disk.cut(&disk.image())))), [2; ROWS as usize]);
    }
}

/// The simulated kernel forgets what it failed to write in one case in four.
#[test]
fn a_page_that_the_kernel_has_dropped_is_never_read_as_it_was_before() {
    for seed in seeds(sized(16, 200)) {
        let disk = SimulatedDisk::new(seed);
        let db = with_copies(&disk);
        write_round(&db, 2);
        // So that no page is dirty, and the checkpoint's first sync is that of the page file.
        assert_eq!(rounds(&db), [2; ROWS as usize]);
        db.sync().unwrap();
        fail_once(&disk, Call::Sync);
        assert!(matches!(testing::checkpoint(&db), Err(Error::Io { .. })));
        if seed % 2 == 0 {
            assert_eq!(rounds(&db), [2; ROWS as usize]);
        }
        testing::checkpoint(&db).unwrap();
        assert_eq!(rounds(&open(&disk.sibling(disk.cut(&disk.image())))), [2; ROWS as usize]);
    }
}

#[test]
fn a_pool_with_no_log_keeps_its_pages_through_a_failed_sync_or_says_that_it_has_not() {
    const PAGES: u64 = 100;
    let (mut kept, mut lost) = (0, 0);
    for seed in seeds(sized(24, 400)) {
        let disk = SimulatedDisk::new(seed);
        let open = |disk: &SimulatedDisk| {
            pool_on(pool::Options::new().cache_size(256 << 10), disk.shared()).open("/pages").unwrap()
        };
        let (pool, ids) = (open(&disk), (0..PAGES).map(PageId::new));
        ids.clone().for_each(|_| pool.allocate().unwrap().fill(1));
        pool.flush().unwrap();
        for round in [2, 3] {
            ids.clone().for_each(|id| pool.write(id).unwrap().fill(round));
        }
        fail_once(&disk, Call::Sync);
        pool.flush().unwrap_err();
        for id in ids.clone() {
            assert!(matches!(pool.read(id).map(|page| page[0]), Ok(3) | Err(Error::Damaged { .. })));
        }
        let is_flushed = pool.flush().is_ok();
        *if is_flushed { &mut kept } else { &mut lost } += 1;
        let after_cut = open(&disk.sibling(disk.cut(&disk.image())));
        assert!(ids.clone().all(|id| after_cut.read(id).unwrap()[0] == 3 || !is_flushed));
    }
    assert!(kept > 0 && lost > 0 || std::env::var_os("LATCHWORK_SEED").is_some());
}

/// Writes what is then deleted, so that a long value takes its pages.
type EarlierLife = fn(&Db);

const EARLIER_LIVES: [EarlierLife; 4] = [
    // The log since the redo point holds these pages whole, and they have copies.
    |db| write_round(db, 0),
    |db| (0..10u32).for_each(|row| db.table("t").unwrap().put(row.to_be_bytes(), [1; 90_000]).unwrap()),
    // Redo of their deletion would read these.
    |db| {
        write_round(db, 0);
        testing::checkpoint(db).unwrap();
    },
    |db| db.table("t").unwrap().put(0u32.to_be_bytes(), vec![1; 700_000]).unwrap(),
];

#[test]
fn recovery_lays_nothing_over_a_value_that_was_written_once() {
    for (seed, earlier_life) in seeds(sized(1, 20)).flat_map(|seed| EARLIER_LIVES.map(|life| (seed, life))) {
        let (disk, mut value) = (SimulatedDisk::new(seed), vec![0; 600_000]);
        let db = open(&disk);
        Rng::with_seed(seed).fill(&mut value);
        earlier_life(&db);
        let table = db.table("t").unwrap();
        (0..ROWS).for_each(|row| table.delete(row.to_be_bytes()).unwrap());
        db.sync().unwrap();
        testing::vacuum(&db).unwrap();
        let pages_before = db.stats().unwrap().pages - db.stats().unwrap().free_pages;
        let disk = disk.recording();
        table.with_durability(Durability::Durable).put("long", &value).unwrap();
        assert!(pages_before < 10 && db.stats().unwrap().pages < 130, "the value took no freed pages");

        let moments = disk.take_moments();
        for (index, moment) in moments.iter().enumerate().flat_map(|moment| [moment; 3]) {
            let db = open(&disk.sibling(disk.cut(&moment.image)));
            let found: Vec<_> = db.table("t").unwrap().iter().map(|entry| entry.unwrap().1).collect();
            assert!(found == [&value[..]] || found.is_empty() && index + 1 < moments.len());
            assert_eq!(db.check().unwrap().problems, [""; 0]);
        }

        // Nor does the copy of an earlier life stand in for a damaged page.
        let (image, path) = (disk.cut(&disk.image()), format!("{PATH}/data"));
        let at = image.read(&path).windows(32).position(|bytes| *bytes == value[300_000..300_032]).unwrap();
        let damaged = open(&disk.sibling(image.with_bytes(&path, at, &[!value[300_000]])));
        let error = damaged.table("t").unwrap().get("long").map(drop).unwrap_err();
        assert!(error.to_string().contains("fails its checksum"), "{error}");
    }
}

#[test]
fn no_frame_keeps_what_lay_under_a_value_that_was_written_once() {
    let db = open(&SimulatedDisk::new(0));
    let (table, value) = (db.table("t").unwrap(), vec![2; 600_000]);
    table.put("key", [1; 90_000]).unwrap();
    table.delete("key").unwrap();
    testing::vacuum(&db).unwrap();
    table.put("key", &value).unwrap();
    assert!(db.stats().unwrap().pages < 80, "the value took no freed pages");
    assert!(table.get("key").unwrap() == Some(value));
}
