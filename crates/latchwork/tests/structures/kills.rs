//! SIGKILL at random among processes that use all the structures at once.
//!
//! Each life of a process has a number. The test marks one as *doomed* before it kills it.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use fastrand::Rng;
use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Job, Queue};

use crate::steps::{assert_sound, text};
use crate::support::{Child, Site, files, seeds, sized, wait_until};
use crate::{TICK, options};

/// The first half push, and the others sleep until there is a job.
const MEMBERS: u64 = 6;
const BOUND: u64 = 60_000;

// The site's counters.
const HOLDER: u64 = 0;
const FENCE: u64 = 1;
const SEATS: [u64; 2] = [2, 3];
const ROUNDS: u64 = 10;
const PUSHED: u64 = 20;
const DOOMED: u64 = 30;

fn is_gone(site: &Site, life: u64) -> bool {
    life == 0 || life <= site.counter(DOOMED + life % MEMBERS).load(SeqCst)
}

fn open(site: &Site, member: u64) -> (Db, Queue) {
    let durability = if member.is_multiple_of(2) { Durability::Durable } else { Durability::Relaxed };
    let options = options().durability(durability).cache_size(2 << 20).log_sizes(256 << 10, 1 << 20);
    let db = options.checkpoint_every(2 << 20).open(site.path("db")).unwrap();
    let queue = db.queue("jobs").unwrap().with_max_attempts(u32::MAX).unwrap();
    (db, queue)
}

fn push(site: &Site, db: &Db, queue: &Queue, member: u64) {
    let (pushed, delay) = (db.table("pushed").unwrap(), TICK * fastrand::u32(..20).saturating_sub(18));
    let count = db.transact(|tx| {
        let count = tx.add(&pushed, member.to_string(), 1)?;
        queue
            .new_job(&format!("{member} {count}"))
            .delay(delay)
            .priority(fastrand::i32(..2).max(0))
            .push_in(tx)
            .map(|_| count)
    });
    let count = count.unwrap() as u64;
    let before = site.counter(PUSHED + member).swap(count, SeqCst);
    assert!(count > before || member % 2 == 1, "a durable push is lost");
}

fn finish(db: &Db, job: &Job) {
    let effects = db.table("effects").unwrap();
    db.transact(|tx| {
        tx.add_blind(&effects, job.value(), 1)?;
        job.ack_in(tx)
    })
    .unwrap();
}

fn take_turns(site: &Site, db: &Db, life: u64) {
    let held = db.lock("one").unwrap().acquire().unwrap();
    assert!(is_gone(site, site.counter(HOLDER).swap(life, SeqCst)), "a lock has two holders");
    assert!(site.counter(FENCE).swap(held.fence(), SeqCst) < held.fence(), "a fencing number has gone back");
    std::thread::yield_now();
    assert_eq!(site.counter(HOLDER).swap(0, SeqCst), life, "a lock has two holders");
    drop(held);

    let _held = db.semaphore("two", SEATS.len() as u32).unwrap().acquire().unwrap();
    let is_taken = |seat: &&AtomicU64| {
        seat.fetch_update(SeqCst, SeqCst, |other| is_gone(site, other).then_some(life)).is_ok()
    };
    let seat = SEATS
        .into_iter()
        .map(|seat| site.counter(seat))
        .find(is_taken)
        .expect("a semaphore has too many holders");
    std::thread::yield_now();
    let _ = seat.compare_exchange(life, 0, SeqCst, SeqCst);
}

fn use_cache(db: &Db) {
    let (cache, key, ttl) = (db.cache("cache").unwrap(), fastrand::u8(..), fastrand::bool().then_some(TICK));
    let value = vec![key; 30 * usize::from(key)];
    assert_eq!(
        cache.get_or_compute([key], ttl, || latchwork::Result::<_>::Ok(value.clone())).unwrap(),
        value
    );
    assert!(cache.stats().unwrap().bytes <= BOUND);
    db.table("sessions").unwrap().with_ttl(TICK).unwrap().put([key], value).unwrap();
}

fn live(site: &Site, life: u64) {
    let member = life % MEMBERS;
    let (db, queue) = open(site, member);
    loop {
        if member < MEMBERS / 2 {
            push(site, &db, &queue, member);
        } else if fastrand::u8(..10) == 0 {
            queue.claim().unwrap().release(Duration::ZERO).unwrap();
        } else {
            finish(&db, &queue.claim().unwrap());
        }
        take_turns(site, &db, life);
        use_cache(&db);
        site.counter(ROUNDS + member).fetch_add(1, SeqCst);
    }
}

fn kill(site: &Site, (life, child): (u64, Child)) -> u64 {
    site.counter(DOOMED + life % MEMBERS).store(life, SeqCst);
    child.kill();
    life
}

fn audit(site: &Site) {
    let (db, queue) = open(site, 1);
    while queue.stats().unwrap() != Default::default() {
        std::iter::from_fn(|| queue.claim_for(TICK).unwrap()).for_each(|job| finish(&db, &job));
    }
    let (pushed, effects, mut total) = (db.table("pushed").unwrap(), db.table("effects").unwrap(), 0);
    for member in 0..MEMBERS / 2 {
        let count: u64 = text(&pushed, &member.to_string()).unwrap().parse().unwrap();
        (1..=count)
            .for_each(|job| assert_eq!(text(&effects, &format!("{member} {job}")).as_deref(), Some("1")));
        total += count;
    }
    println!("{total} jobs");
    assert_eq!(effects.size().unwrap().entries, total);
    assert_eq!(db.locks().unwrap(), []);
    assert_sound(&db);
}

#[test]
fn each_job_takes_effect_once_no_lock_has_two_holders_and_the_cache_keeps_its_bound() {
    for mut rng in seeds(1).map(Rng::with_seed) {
        let site = Site::new();
        open(&site, 0).0.cache("cache").unwrap().set_max_bytes(BOUND).unwrap();
        let start = |life| (life, site.spawn(life, live));
        let mut members = Vec::from_iter((MEMBERS..2 * MEMBERS).map(start));
        for _ in 0..sized(200, 10_000) {
            let victim = rng.u64(..MEMBERS);
            let wanted = site.counter(ROUNDS + victim).load(SeqCst) + rng.u64(..3);
            wait_until("the victim works", || {
                assert!(members.iter_mut().all(|(_, child)| child.ended().is_none()), "a process failed");
                site.counter(ROUNDS + victim).load(SeqCst) >= wanted
            });
            if rng.u8(..50) > 0 {
                let life = kill(&site, members.remove(victim as usize));
                members.insert(victim as usize, start(life + MEMBERS));
                continue;
            }
            let lives = Vec::from_iter(members.drain(..).map(|member| kill(&site, member)));
            // So only what has reached the files is left.
            files::remove_region(&site);
            assert_sound(&open(&site, 0).0);
            members.extend(lives.into_iter().map(|life| start(life + MEMBERS)));
        }
        members.into_iter().for_each(|member| _ = kill(&site, member));
        audit(&site);
    }
}
