//! After a power cut, the state is a prefix of the history that holds every `Durable` commit.

use std::collections::BTreeMap;
use std::thread;

use fastrand::Rng;
use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Error, Options, Table};

use crate::disk::{Call, Image, SECTOR, SimulatedDisk};
use crate::guard::guarded;
use crate::history::{History, PERIOD};
use crate::sample::{self, FIRST_SEGMENT, path_of};
use crate::support::{seeds, sized};
use crate::workload::{self, Contents, PATH};
use crate::world::{self, World};
use crate::{Verdict, layout};

/// A database's life, with crashes that it goes on from, and many more that are tried on copies.
pub fn life(disk: &SimulatedDisk, seed: u64) -> Verdict {
    let mut world = World::new(disk, seed);
    for _ in 0..120 {
        world.step()?;
        for _ in 0..(world.moments() + world.rng.usize(..8)) / 8 {
            world.audit()?;
        }
        // Steps with more I/O are likelier to be cut short.
        if world.rng.usize(..200) < world.moments().min(30) {
            world.crash();
        }
    }
    world.verify()?;
    world.step_to_close()?;
    world.audit()
}

/// A creation that is cut short again and again, and the first commits after it.
pub fn birth(disk: &SimulatedDisk, seed: u64) -> Verdict {
    let mut world = World::new(disk, seed);
    for _ in 0..world.rng.u8(..5) {
        world.step()?;
        world.crash();
    }
    (0..3).try_for_each(|_| world.step().and_then(|()| world.audit()))
}

/// A backup is missing or whole at any moment, and there for good, with no log, once it has returned.
pub fn backup(disk: &SimulatedDisk, seed: u64) -> Verdict {
    const COPY: &str = "/backups/today/db";
    let db = workload::open(disk)?;
    let (contents, disk) = (sample::fill(&db, seed, 10), disk.clone().recording());
    db.backup(COPY)?;
    let moments = disk.take_moments();
    let last = moments.len() - 1;
    for index in (0..last).chain([last; 8]) {
        let image = disk.cut(&moments[index].image);
        match image.list(COPY) {
            Err(_) if index < last => continue,
            Ok(names) if names == ["data", "data.double", "latchwork.lock", "log.control"] => {}
            other => return Err(format!("the backup holds {other:?}").into()),
        }
        let copy = workload::options(&disk.sibling(image)).create(false).open(COPY)?;
        if Contents::read(&copy)? != contents {
            return Err("the backup differs".into());
        }
        world::check(&copy, &contents)?;
    }
    Ok(())
}

#[test]
fn state_after_a_power_cut_is_a_prefix_with_every_durable_commit() {
    let (mut cuts, mut calls) = (0, BTreeMap::<Call, u64>::new());
    for seed in seeds(u64::MAX) {
        let disk = SimulatedDisk::new(seed);
        guarded(&format!("seed {seed}"), {
            let disk = disk.clone();
            move || life(&disk, seed)
        });
        let ledger = disk.ledger();
        ledger.calls.iter().for_each(|(&call, count)| *calls.entry(call).or_default() += count);
        cuts += ledger.power_cuts;
        if cuts >= sized(2000, 100_000) {
            break;
        }
    }
    println!("{cuts} power cuts; calls: {calls:?}");
    for call in [Call::Rename, Call::Remove, Call::Allocate, Call::Punch] {
        assert!(calls.contains_key(&call), "the workload never reached {call:?}");
    }
}

#[test]
fn creation_can_be_cut_short_any_number_of_times() {
    for seed in seeds(sized(200, 5000)) {
        guarded(&format!("seed {seed}"), move || birth(&SimulatedDisk::new(seed), seed));
    }
}

/// Cuts the power just after the first commit that needs a feature.
pub fn first_feature(disk: &SimulatedDisk, _seed: u64) -> Verdict {
    let table = disk.opening(|| workload::options(disk).most_small_writes(2).open(PATH))?.table("t")?;
    ["a", "b", "c"].into_iter().try_for_each(|key| table.put(key, ""))?;
    table.clear()?;
    let after_cut = workload::open(&disk.sibling(disk.cut(&disk.image())))?;
    disk.kill(table);
    if after_cut.table("t")?.first()?.is_none() { Ok(()) } else { Err("a cleared table is back".into()) }
}

/// The creator is killed before it has synced the data file's name, and the next opener builds on it.
#[test]
fn power_cut_can_undo_a_creation_that_another_opener_has_seen() {
    let moments_of_opening = |disk: SimulatedDisk| {
        let disk = disk.recording();
        let db = workload::open(&disk).unwrap();
        db.table("t").unwrap().put("key", "").unwrap();
        disk.kill(db);
        disk.take_moments()
    };
    let disk = SimulatedDisk::new(0);
    let is_named = |image: &Image| image.list(PATH).is_ok_and(|names| names.contains(&"data".into()));
    let named = moments_of_opening(disk.clone()).into_iter().find(|moment| is_named(&moment.image));
    for moment in moments_of_opening(disk.sibling(named.unwrap().image)) {
        for _ in 0..20 {
            workload::open(&disk.sibling(disk.cut(&moment.image))).unwrap();
        }
    }
}

#[test]
fn backup_is_whole_or_missing_after_a_power_cut() {
    for seed in seeds(sized(3, 50)) {
        guarded(&format!("seed {seed}"), move || backup(&SimulatedDisk::new(seed), seed));
    }
}

/// Takes the next number and makes a key of it, in one commit.
fn append(db: &Db, durability: Durability, len: usize) -> Result<u32, Error> {
    let table = db.table("numbers")?;
    db.transact(|transaction| {
        transaction.set_durability(durability);
        let last = transaction.get(&table, "")?;
        let number = last.map_or(0, |last| u32::from_be_bytes(last.try_into().unwrap())) + 1;
        transaction.put(&table, "", number.to_be_bytes())?;
        transaction.put(&table, number.to_be_bytes(), vec![number as u8; len])?;
        Ok(number)
    })
}

/// How many numbers `append` has taken. Each must have its key, and no other may.
fn count_appended(db: &Db) -> Verdict<u32> {
    let entries = db.table("numbers")?.iter().collect::<Result<Vec<_>, _>>()?;
    let Some(((_, last), rest)) = entries.split_first() else { return Ok(0) };
    assert_eq!(*last, (rest.len() as u32).to_be_bytes());
    for (number, (key, value)) in (1u32..).zip(rest) {
        assert!(*key == number.to_be_bytes() && value.iter().all(|&byte| byte == number as u8));
    }
    assert_eq!(db.check()?.problems, [""; 0]);
    Ok(rest.len() as u32)
}

fn crowd(seed: u64) -> Verdict {
    let disk = SimulatedDisk::new(seed).recording();
    let options =
        Options::new().cache_size(256 << 10).log_sizes(64 << 10, 64 << 10).checkpoint_every(64 << 10);
    let db = options.disk(disk.shared()).open(PATH)?;
    let writer = |index: u64| {
        let (mut rng, mut acknowledged) = (Rng::with_seed(seed << 8 | index), Vec::new());
        for _ in 0..60 {
            let durability = if rng.bool() { Durability::Durable } else { Durability::Relaxed };
            let len = if rng.u8(..20) == 0 { 20_000 } else { rng.usize(..1500) };
            let number = append(&db, durability, len).unwrap();
            if durability == Durability::Durable {
                acknowledged.push((disk.calls(), number));
            }
        }
        acknowledged
    };
    let acknowledged: Vec<_> = thread::scope(|scope| {
        let writers: Vec<_> = (0..6).map(|index| scope.spawn(move || writer(index))).collect();
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });
    db.close()?;
    let (moments, mut rng) = (disk.take_moments(), Rng::with_seed(seed));
    for moment in (0..80).map(|_| &moments[rng.usize(..moments.len())]) {
        let copy = disk.sibling(disk.cut(&moment.image));
        let db = workload::open(&copy)?;
        let owed = acknowledged.iter().filter(|(calls, _)| *calls <= moment.calls).map(|&(_, number)| number);
        assert!(count_appended(&db)? >= owed.max().unwrap_or(0), "a durable commit is lost");
        copy.kill(db);
    }
    Ok(())
}

#[test]
fn concurrent_writers_and_background_upkeep_leave_a_prefix() {
    for seed in seeds(sized(3, 60)) {
        guarded(&format!("seed {seed}"), move || crowd(seed));
    }
}

/// Large commits to the same keys overlap with small ones, drops, range deletes and snapshots.
fn heavy_crowd(seed: u64) -> Verdict {
    const LARGE: usize = 28_000;
    let disk = SimulatedDisk::new(seed).recording();
    let options =
        Options::new().cache_size(512 << 10).log_sizes(64 << 10, 128 << 10).checkpoint_every(256 << 10);
    let history = History::new(options.disk(disk.shared()).open(PATH)?, LARGE);
    let write = |writer: u64| {
        let commit =
            |commit| history.commit(writer, commit).map(|()| (disk.calls(), writer, commit)).unwrap();
        (1..=3 * PERIOD).map(commit).collect::<Vec<_>>()
    };
    let acknowledged: Vec<_> = thread::scope(|scope| {
        let writers = [0, 1, 8, 16].map(|writer| scope.spawn(move || write(writer)));
        writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
    });
    drop(history);
    let (moments, mut rng) = (disk.take_moments(), Rng::with_seed(seed));
    for moment in (0..sized(40, 200)).map(|_| &moments[rng.usize(..moments.len())]) {
        let copy = disk.sibling(disk.cut(&moment.image));
        let history = History::new(workload::open(&copy)?, LARGE);
        let counts = history.verify(Table::iter, || {});
        for (_, writer, commit) in acknowledged.iter().filter(|(calls, ..)| *calls <= moment.calls) {
            assert!(counts.get(writer) >= Some(commit), "a durable commit is lost");
        }
        assert_eq!(history.db.check()?.problems, [""; 0]);
        history.db.reclaim()?;
        assert_eq!(history.verify(Table::iter, || {}), counts, "vacuum has changed an outcome");
        assert_eq!(history.db.check()?.problems, [""; 0]);
    }
    Ok(())
}

#[test]
fn overlapping_large_commits_and_drops_are_whole_or_absent_after_a_power_cut() {
    for seed in seeds(sized(2, 50)) {
        guarded(&format!("seed {seed}"), move || heavy_crowd(seed));
    }
}

#[test]
fn durable_delete_holds_even_if_a_relaxed_one_left_it_nothing_to_do() {
    let deletes: [fn(&Table); 2] =
        [|table| table.delete("key").unwrap(), |table| _ = table.delete_range(..).unwrap()];
    for delete in deletes {
        let disk = SimulatedDisk::new(0);
        let table = workload::open(&disk).unwrap().table("t").unwrap();
        table.put("key", "value").unwrap();
        table.with_durability(Durability::Relaxed).delete("key").unwrap();
        delete(&table);
        let after_cut = workload::open(&disk.sibling(disk.cut(&disk.image()))).unwrap();
        assert_eq!(after_cut.table("t").unwrap().get("key").unwrap(), None);
    }
}

/// The later commits lie intact behind a hole, and new ones of the same size grow right up to them.
#[test]
fn commits_cut_with_a_torn_tail_never_return() {
    // Its writes are not rounded up to blocks, so none wipes the old records out.
    let disk = SimulatedDisk::new(0);
    let write = |db: &Db, keys: std::ops::Range<u8>, byte: u8| {
        let table = db.table("t").unwrap().with_durability(Durability::Relaxed);
        keys.for_each(|key| table.put([key], [byte; 700]).unwrap());
        db.sync().unwrap();
    };
    let read = |db: &Db| db.table("t").unwrap().iter().map(|entry| entry.unwrap().1[0]).collect::<Vec<_>>();
    let (db, segment) = (workload::open(&disk).unwrap(), path_of(FIRST_SEGMENT));
    write(&db, 0..1, 1);
    write(&db, 1..10, 2);
    disk.kill(db);
    let records = layout::records(&disk.image().read(&segment));
    disk.restore(disk.image().with_bytes(&segment, records[1].start.next_multiple_of(SECTOR), &[0; SECTOR]));

    let db = workload::open(&disk).unwrap();
    assert_eq!(read(&db), [1]);
    write(&db, 1..8, 3);
    disk.kill(db);
    assert_eq!(layout::records(&disk.image().read(&segment)), records, "the old records do not follow on");

    disk.restore(disk.cut(&disk.image()));
    assert_eq!(read(&workload::open(&disk).unwrap()), [1, 3, 3, 3, 3, 3, 3, 3]);
}
