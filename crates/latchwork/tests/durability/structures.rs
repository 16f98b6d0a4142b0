//! What a power cut leaves of queues, locks, caches and deadlines.

use std::time::Duration;

use fastrand::Rng;
use latchwork::{Db, Durability, Job, Result, testing};

use crate::Verdict;
use crate::disk::SimulatedDisk;
use crate::guard::guarded;
use crate::support::{seeds, sized};
use crate::workload;

const BOUND: u64 = 20_000;
const MOMENT: Duration = Duration::from_millis(1);

/// What a caller has been told.
#[derive(Clone, Copy)]
enum Promise {
    Pushed(u32),
    Fence(u64),
}

/// Its effect is a count of how often it has been done.
fn finish(db: &Db, job: &Job, durability: Durability) -> Result<()> {
    let effects = db.table("effects")?;
    db.transact(|tx| {
        tx.set_durability(durability);
        tx.add_blind(&effects, job.value(), 1)?;
        job.ack_in(tx)
    })
}

fn step(db: &Db, number: u32, rng: &mut Rng) -> Result<Option<Promise>> {
    let durability = if rng.u8(..3) == 0 { Durability::Durable } else { Durability::Relaxed };
    let queue = db.queue("jobs")?.with_durability(durability);
    match rng.u8(..10) {
        0..3 => {
            queue.push(number.to_be_bytes())?;
            return Ok((durability == Durability::Durable).then_some(Promise::Pushed(number)));
        }
        3..6 => match (queue.claim_for(Duration::ZERO)?, rng.u8(..5)) {
            (Some(job), 1..) => finish(db, &job, durability)?,
            (Some(job), _) if rng.bool() => job.release(Duration::ZERO)?,
            _ => {}
        },
        6 => {
            let lock = db.lock("lock")?;
            let fences = (0..rng.usize(1..100)).map(|_| lock.acquire().map(|held| held.fence()));
            return Ok(fences.collect::<Result<Vec<_>>>()?.pop().map(Promise::Fence));
        }
        7 => {
            db.table("sessions")?.with_durability(durability).with_ttl(MOMENT)?.put([rng.u8(..)], "alice")?;
            db.reclaim()?;
        }
        _ => {
            let (cache, ttl) = (db.cache("cache")?.with_durability(durability), rng.bool().then_some(MOMENT));
            cache.set([rng.u8(..20)], vec![1; rng.usize(..BOUND as usize / 2)], ttl)?;
            testing::advance_clock(db, MOMENT)?;
        }
    }
    Ok(None)
}

fn audit(db: &Db, promises: impl Iterator<Item = Promise>) -> Verdict {
    assert_eq!(db.check()?.problems, [""; 0]);
    assert!(db.cache("cache")?.stats()?.bytes <= BOUND);
    let (queue, effects) = (db.queue("jobs")?, db.table("effects")?);
    while let Some(job) = queue.claim_for(Duration::ZERO)? {
        finish(db, &job, Durability::Relaxed)?;
    }
    assert!(effects.iter().all(|entry| entry.unwrap().1 == b"1"), "a job has taken effect twice");
    let fence =
        db.lock("lock")?.acquire_for(Duration::ZERO)?.ok_or("a lock has outlasted its holder")?.fence();
    for promise in promises {
        match promise {
            Promise::Pushed(number) => assert!(effects.contains_key(number.to_be_bytes())?, "a job is lost"),
            Promise::Fence(earlier) => assert!(earlier < fence, "a fencing number has gone back"),
        }
    }
    Ok(())
}

fn life(seed: u64) -> Verdict {
    let (disk, mut rng, mut promises) = (SimulatedDisk::new(seed), Rng::with_seed(seed), Vec::new());
    let db = workload::open(&disk)?;
    db.cache("cache")?.set_max_bytes(BOUND)?;
    // So that after a cut the clock has gone back, and is no help to the fencing numbers.
    testing::advance_clock(&db, Duration::from_secs(50))?;
    let disk = disk.recording();
    for number in 0..100 {
        promises.extend(step(&db, number, &mut rng)?.map(|promise| (disk.calls(), promise)));
    }
    let moments = disk.take_moments();
    disk.kill(db);
    for moment in (0..50).map(|_| &moments[rng.usize(..moments.len())]) {
        let copy = disk.sibling(disk.cut(&moment.image));
        let db = workload::open(&copy)?;
        audit(&db, promises.iter().filter(|(calls, _)| *calls <= moment.calls).map(|&(_, promise)| promise))?;
        copy.kill(db);
    }
    Ok(())
}

#[test]
fn each_job_takes_effect_once_fences_grow_and_the_cache_keeps_its_bound_after_a_power_cut() {
    for seed in seeds(sized(4, 200)) {
        guarded(&format!("seed {seed}"), move || life(seed));
    }
}

#[test]
fn durable_delete_from_a_cache_holds_even_if_a_relaxed_one_left_it_nothing_to_do() {
    let disk = SimulatedDisk::new(0);
    let cache = workload::open(&disk).unwrap().cache("cache").unwrap();
    cache.set("key", "stale", None).unwrap();
    assert!(
        cache.with_durability(Durability::Relaxed).delete("key").unwrap() && !cache.delete("key").unwrap()
    );
    let after_cut = workload::open(&disk.sibling(disk.cut(&disk.image()))).unwrap();
    assert_eq!(after_cut.cache("cache").unwrap().get("key").unwrap(), None);
}
