//! Damage gives an error that names the file, or the right data: never wrong data, never a panic.

use std::fs;

use fastrand::Rng;
use latchwork::{Db, Error};

use crate::disk::{Image, SECTOR, SimulatedDisk};
use crate::guard::guarded;
use crate::layout::{self, BLOCK, SEGMENT_HEADER};
use crate::sample::{self, FIRST_SEGMENT, path_of};
use crate::support::{seeds, sized};
use crate::workload::{self, Commit, Contents, PATH};
use crate::{Verdict, world};

/// Reads, checks, writes and reopens.
fn exercise(disk: &SimulatedDisk, contents: &Contents) -> Verdict {
    let db = workload::open(disk)?;
    match Contents::read(&db) {
        Ok(found) => assert!(found == *contents, "wrong data"),
        Err(error) => {
            assert!(!db.check()?.is_ok(), "`check` misses this: {error}");
            return Err(error.into());
        }
    }
    world::check(&db, contents)?;
    let (mut rng, mut contents) = (Rng::with_seed(0), contents.clone());
    for commit in (0..3).map(|_| Commit::random(&mut rng)) {
        commit.run(&db)?;
        contents = contents.after(&commit);
    }
    db.close()?;
    assert!(Contents::read(&workload::open(disk)?)? == contents, "wrong data after writing");
    Ok(())
}

/// True if the damage, which is to the file `name`, was reported.
fn is_reported(case: &str, image: Image, name: &str, contents: &Contents) -> bool {
    let (contents, path) = (contents.clone(), path_of(name));
    guarded(&format!("{name}, {case}"), move || {
        match exercise(&SimulatedDisk::holding(image, 0), &contents) {
            Ok(()) => Ok(false),
            Err(error) if error.to_string().contains(&format!("{path}:")) => Ok(true),
            Err(error) => Err(error),
        }
    })
}

#[test]
fn damage_anywhere_in_a_closed_database_is_reported_or_harmless() {
    for seed in seeds(sized(1, 8)) {
        let ((image, contents), mut rng) = (sample::closed(seed), Rng::with_seed(seed));
        for name in image.list(PATH).unwrap() {
            let (path, mut reported) = (path_of(&name), 0);
            let bytes = image.read(&path);
            let mut attempt =
                |case: String, image| reported += u32::from(is_reported(&case, image, &name, &contents));

            let mut without = image.clone();
            without.remove(&path).unwrap();
            attempt("missing".into(), without);
            for start in (0..bytes.len()).step_by(sized(BLOCK, BLOCK / 2)) {
                let end = bytes.len().min(start + sized(BLOCK, BLOCK / 2));
                let at = rng.usize(start..end);
                attempt(
                    format!("flipped at {at}"),
                    image.with_bytes(&path, at, &[bytes[at] ^ 1 << rng.u8(..8)]),
                );
                attempt(
                    format!("zeroed from {start}"),
                    image.with_bytes(&path, start, &vec![0; end - start]),
                );
                let len = if start == 0 || rng.bool() { start } else { at };
                attempt(format!("cut to {len}"), image.with_file(&path, &bytes[..len]));
            }
            for at in (0..SECTOR.min(bytes.len())).filter(|&at| at < sized(40, SECTOR)) {
                attempt(
                    format!("flipped at {at}"),
                    image.with_bytes(&path, at, &[bytes[at] ^ 1 << rng.u8(..8)]),
                );
            }
            println!("{name}: {} bytes, {reported} reported", bytes.len());
            assert!(reported > 0 || !["data", "log.control"].contains(&name.as_str()));
        }
    }
}

#[test]
fn whole_page_in_the_wrong_place_is_reported() {
    let (image, contents) = sample::closed(0);
    let (path, root) = (path_of("data"), 1);
    let moved =
        image.with_bytes(&path, layout::block_of(root).start, &image.read(&path)[layout::block_of(2)]);
    assert!(is_reported("a page over the root", moved, "data", &contents));
}

#[test]
fn lock_file_of_a_closed_database_can_hold_anything_or_be_missing() {
    let root = tempfile::tempdir().unwrap();
    let (path, lock) = (root.path().join("db"), root.path().join("db/latchwork.lock"));
    let contents = sample::fill(&Db::open(&path).unwrap(), 0, 5);
    let good = fs::read(&lock).unwrap();
    let flipped: Vec<_> = good.iter().enumerate().map(|(at, byte)| byte ^ u8::from(at == 70)).collect();
    for bytes in [None, Some(&[][..]), Some(&good[..30]), Some(&[0; SECTOR]), Some(&flipped)] {
        bytes.map_or_else(|| fs::remove_file(&lock), |bytes| fs::write(&lock, bytes)).unwrap();
        assert!(Contents::read(&Db::open(&path).unwrap()).unwrap() == contents);
    }
}

#[test]
fn damage_to_the_synced_log_of_a_crashed_database_is_not_taken_for_a_torn_tail() {
    let ((image, contents), path) = (sample::crashed(0), path_of(FIRST_SEGMENT));
    let (bytes, mut rng) = (image.read(&path), Rng::with_seed(0));
    let records = layout::records(&bytes);
    // Nothing follows the last group to show that it was synced.
    let last = records.last().unwrap().start;
    let synced = last - layout::number(&bytes, last + 8, 4) as usize;
    let synced: Vec<_> = records.iter().filter(|record| record.end <= synced).collect();
    assert!(synced.len() > 20);
    for record in synced.into_iter().step_by(sized(3, 1)) {
        let at = rng.usize(record.clone());
        let flipped = image.with_bytes(&path, at, &[bytes[at] ^ 1 << rng.u8(..8)]);
        assert!(
            is_reported(&format!("flipped at {at}"), flipped, FIRST_SEGMENT, &contents),
            "flipped at {at}"
        );
        assert!(is_reported(
            &format!("cut to {at}"),
            image.with_file(&path, &bytes[..at]),
            FIRST_SEGMENT,
            &contents
        ));
    }
    let zeroed = image.with_bytes(&path, SEGMENT_HEADER, &vec![0; bytes.len() - SEGMENT_HEADER]);
    assert!(is_reported("zeroed", zeroed, FIRST_SEGMENT, &contents));
}

#[test]
fn missing_segment_of_a_crashed_database_is_reported() {
    let disk = SimulatedDisk::new(0);
    let db = workload::open(&disk).unwrap();
    db.table("t").unwrap().put("key", "value").unwrap();
    disk.kill(db);
    let mut image = disk.image();
    image.remove(path_of(FIRST_SEGMENT)).unwrap();
    let error = workload::open(&disk.sibling(image)).unwrap_err();
    assert!(matches!(&error, Error::Damaged { path, .. } if path.ends_with(FIRST_SEGMENT)), "{error}");
}
