//! Seeded fuzzing of the parsers. Each mutant gets a good checksum, so that it reaches them.
//!
//! Such a file may say anything, so any data and any error will do: but no panic, hang or huge
//! allocation, whatever is then done with the database.

use std::fs;
use std::os::unix::fs::FileExt;

use fastrand::Rng;
use latchwork::latch::Shared;
use latchwork::{Db, Error, Options};

use crate::disk::{Image, SECTOR, SimulatedDisk};
use crate::guard::guarded;
use crate::layout::{self, FIELDS, PAGE_HEADER, RECORD_HEADER, number, set_number};
use crate::sample::{self, FIRST_SEGMENT, path_of};
use crate::support::{seeds, sized};
use crate::workload::{self, Commit, Contents, PATH, TABLES};

/// Changes a few numbers, most often near the start, where the structure is.
fn mutate(bytes: &mut [u8], rng: &mut Rng) {
    for _ in 0..rng.u8(1..4) {
        let len = [1, 1, 2, 2, 4, 8][rng.usize(..6)].min(bytes.len());
        let reach = [16, 64, 256, usize::MAX][rng.usize(..4)].min(bytes.len() - len);
        let at = rng.usize(..=reach) / len * len;
        let old = number(bytes, at, len);
        let new = match rng.u8(..7) {
            0 => 0,
            1 => u64::MAX,
            2 => old.wrapping_add(rng.u64(1..=8)),
            3 => old.wrapping_sub(rng.u64(1..=8)),
            4 => old ^ 1 << rng.usize(..8 * len),
            5 => rng.u64(..64),
            _ => rng.u64(..),
        };
        set_number(bytes, at, len, new);
    }
}

/// Does everything to the database, whatever fails. True if anything did.
fn exercise(image: Image, rng: &mut Rng) -> bool {
    let disk = SimulatedDisk::holding(image, rng.u64(..));
    let Ok(db) = workload::open(&disk) else { return true };
    let mut failed = Contents::read(&db).is_err() | !db.check().is_ok_and(|report| report.is_ok());
    for (index, table) in
        TABLES.iter().enumerate().filter_map(|(index, name)| Some((index, db.table(name).ok()?)))
    {
        failed |= table.iter().rev().any(|entry| entry.is_err());
        failed |= (0..600).step_by(37).any(|number| table.get(workload::key(index, number)).is_err());
    }
    (0..8).for_each(|_| failed |= Commit::random(rng).run(&db).is_err());
    failed | db.stats().is_err() | db.reclaim().is_err() | db.close().is_err()
}

/// Runs a mutant for each seed. Some must be rejected and some not, or they miss the parser.
fn fuzz(count: u64, mutant: impl Fn(&mut Rng) -> Image) {
    let mut outcomes = [0; 2];
    for seed in seeds(count) {
        let mut rng = Rng::with_seed(seed);
        let image = mutant(&mut rng);
        outcomes[usize::from(guarded(&format!("seed {seed}"), move || Ok(exercise(image, &mut rng))))] += 1;
    }
    assert_both_outcomes(outcomes);
}

fn assert_both_outcomes([accepted, rejected]: [u64; 2]) {
    println!("{accepted} accepted and {rejected} rejected");
    let is_replay = accepted + rejected == 1;
    assert!(is_replay || accepted.min(rejected) > 0);
}

#[test]
fn forged_pages_cause_no_panic() {
    let ((image, _), path) = (sample::closed(1), path_of("data"));
    let data = image.read(&path);
    let is_overflow = |page: usize| data[layout::block_of(page)][PAGE_HEADER] == 2;
    let pages: Vec<_> = layout::written_pages(&data).into_iter().filter(|&page| !is_overflow(page)).collect();
    fuzz(sized(400, 20_000), |rng| {
        // The map and the root are on every path.
        let page = if rng.u8(..4) == 0 { rng.usize(..2) } else { pages[rng.usize(..pages.len())] };
        let mut block = data[layout::block_of(page)].to_vec();
        let cell = number(&block, PAGE_HEADER + 44 + 8 * rng.usize(..4), 2) as usize % 8000;
        mutate(&mut block[PAGE_HEADER + if rng.u8(..3) == 0 { cell } else { 0 }..], rng);
        layout::seal_block(&mut block, layout::identity(&data), page);
        image.with_bytes(&path, layout::block_of(page).start, &block)
    });
}

#[test]
fn forged_log_records_cause_no_panic() {
    let ((image, _), path) = (sample::crashed(1), path_of(FIRST_SEGMENT));
    let segment = image.read(&path);
    let records = layout::records(&segment);
    fuzz(sized(400, 20_000), |rng| {
        let place = records[rng.usize(..records.len())].clone();
        let mut record = segment[place.clone()].to_vec();
        mutate(&mut record[if rng.u8(..8) == 0 { 0 } else { RECORD_HEADER }..], rng);
        layout::seal_record(&mut record, layout::identity(&segment), place.start);
        image.with_bytes(&path, place.start, &record)
    });
}

fn forge_header(file: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut sector = file[..SECTOR].to_vec();
    mutate(&mut sector[FIELDS + 8 * rng.usize(..8)..], rng);
    layout::seal_header(&mut sector);
    sector
}

#[test]
fn forged_headers_cause_no_panic() {
    let images = [sample::closed(1).0, sample::crashed(1).0];
    let headers: Vec<_> = images
        .iter()
        .flat_map(|image| image.list(PATH).unwrap().into_iter().map(move |name| (image, path_of(&name))))
        .filter_map(|(image, path)| Some((image, image.read(&path).get(..SECTOR)?.to_vec(), path)))
        .collect();
    fuzz(sized(300, 10_000), |rng| {
        let (image, header, path) = &headers[rng.usize(..headers.len())];
        image.with_bytes(path, 0, &forge_header(header, rng))
    });
}

#[test]
fn forged_lock_files_cause_no_panic() {
    let root = tempfile::tempdir().unwrap();
    let (path, lock) = (root.path().join("db"), root.path().join("db/latchwork.lock"));
    // So that a region which a forgery disowns goes with the directory.
    let options = Options::new().cache_size(256 << 10).max_clients(8).region_in_directory(true);
    let mut user = Some(options.open(&path).unwrap());
    user.as_ref().unwrap().table("t").unwrap().put("key", "value").unwrap();
    let good = fs::read(&lock).unwrap();
    let count = sized(100, 2000);
    for (round, seed) in (0..).zip(seeds(count)) {
        // First for a joiner, who follows it; then for a first opener, who looks for an abandoned region.
        user.take_if(|_| round >= count * 4 / 5);
        fs::write(&lock, forge_header(&good, &mut Rng::with_seed(seed))).unwrap();
        let (options, path, is_first) = (options.clone(), path.clone(), user.is_none());
        guarded(&format!("seed {seed}"), move || {
            match options.open(path).and_then(|db: Db| db.table("t")?.get("key")) {
                Err(_) if !is_first => {}
                read => assert_eq!(read?.unwrap(), b"value"),
            }
            Ok(())
        });
    }
}

#[test]
fn a_forged_latch_file_is_refused_untouched_or_works() {
    const STORED: u64 = 41;
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("counter");
    *Shared::<u64>::open(&path).unwrap().write().unwrap() = STORED;
    let (good, file) = (fs::read(&path).unwrap(), fs::File::options().write(true).open(&path).unwrap());
    let mut outcomes = [0; 2];
    for seed in seeds(sized(100, 2000)) {
        let mut forged = good.clone();
        forged[..SECTOR].copy_from_slice(&forge_header(&good, &mut Rng::with_seed(seed)));
        file.write_all_at(&forged, 0).unwrap();
        let path = path.clone();
        let is_refused = guarded(&format!("seed {seed}"), move || match Shared::<u64>::open(&path) {
            Ok(counter) => {
                *counter.write()? += 1;
                assert_eq!(*counter.read()?, STORED + 1);
                Ok(false)
            }
            Err(error) => {
                assert!(matches!(error, Error::Refused { .. } | Error::Damaged { .. }), "{error:?}");
                assert!(fs::read(&path)? == forged, "a refused file was changed");
                Ok(true)
            }
        });
        outcomes[usize::from(is_refused)] += 1;
    }
    assert_both_outcomes(outcomes);
}
