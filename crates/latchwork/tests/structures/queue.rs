//! Queues: the order of jobs, the ends of claims, and who is woken.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use latchwork::testing::TestOptions;
use latchwork::{Db, Error, Job, Queue};

use crate::steps::{self, assert_sound, text};
use crate::support::{Child, Site, seeds, sized, wait_until};
use crate::{HOUR, TICK, assert_invalid, begin, open, open_frozen, pass};

const MAX_ATTEMPTS: u32 = 3;
const LEASE_TICKS: u32 = 8;

struct Modelled {
    priority: i32,
    /// The tick at which it is ready, and its place among those of that tick: first the ones whose delay has ended.
    order: (u32, u64),
    attempts: u32,
    /// With the tick at which its lease ends.
    claim: Option<(Job, u32)>,
}

impl Modelled {
    fn has_failed(&self) -> bool {
        self.claim.is_none() && self.attempts == MAX_ATTEMPTS
    }
}

struct Model {
    db: Db,
    queue: Queue,
    jobs: BTreeMap<u64, Modelled>,
    /// Claims that have ended.
    stale: Vec<Job>,
    now: u32,
    arrivals: u64,
}

impl Model {
    fn order_after(&mut self, delay: u32) -> (u32, u64) {
        self.arrivals += 1;
        (self.now + delay, if delay == 0 { self.arrivals } else { 0 })
    }

    fn ready(&self) -> impl Iterator<Item = (&u64, &Modelled)> {
        self.jobs
            .iter()
            .filter(|(_, job)| job.claim.is_none() && !job.has_failed() && job.order.0 <= self.now)
    }

    fn any(&self, rng: &mut Rng, is_wanted: fn(&Modelled) -> bool) -> Option<u64> {
        rng.choice(Vec::from_iter(self.jobs.iter().filter(|(_, job)| is_wanted(job)).map(|(&id, _)| id)))
    }

    fn push(&mut self, rng: &mut Rng, delay: u32) {
        let priority = rng.choice([i32::MIN, -1, 0, 0, 0, i32::MAX]).unwrap();
        let (job, mut tx) =
            (self.queue.new_job("job").priority(priority).delay(TICK * delay), self.db.begin().unwrap());
        let id = match rng.u8(..5) {
            0 => return job.push_in(&mut tx).map(drop).unwrap(),
            1 => job.push_in(&mut tx).and_then(|id| tx.commit().map(|()| id)),
            _ => job.push(),
        };
        let order = self.order_after(delay);
        self.jobs.insert(id.unwrap(), Modelled { priority, order, attempts: 0, claim: None });
    }

    fn claim(&mut self) {
        let first =
            self.ready().min_by_key(|(_, job)| (-i64::from(job.priority), job.order)).map(|(&id, _)| id);
        let claimed = self.queue.claim_for(Duration::ZERO).unwrap();
        assert_eq!(claimed.as_ref().map(Job::id), first);
        if let Some(claimed) = claimed {
            let job = self.jobs.get_mut(&claimed.id()).unwrap();
            job.attempts += 1;
            assert_eq!((claimed.attempts(), claimed.value()), (job.attempts, &b"job"[..]));
            job.claim = Some((claimed, self.now + LEASE_TICKS));
        }
    }

    fn use_claim(&mut self, rng: &mut Rng, id: u64, delay: u32) {
        let job = self.jobs.get_mut(&id).unwrap();
        let (claim, _) = job.claim.take().unwrap();
        match rng.u8(..5) {
            0 => {
                claim.extend(TICK * (delay + 1)).unwrap();
                return job.claim = Some((claim, self.now + delay + 1));
            }
            1 | 2 => {
                claim.release(TICK * delay).unwrap();
                job.order = if delay == 0 { job.order } else { (self.now + delay, 0) };
            }
            choice => {
                if choice == 3 { claim.ack() } else { self.db.transact(|tx| claim.ack_in(tx)) }.unwrap();
                self.jobs.remove(&id);
            }
        }
        self.stale.push(claim);
    }

    fn step(&mut self, rng: &mut Rng) {
        let delay = if rng.u8(..3) == 0 { rng.u32(1..6) } else { 0 };
        match (rng.u8(..100), self.any(rng, |job| job.claim.is_some()), self.any(rng, Modelled::has_failed)) {
            (0..18, ..) => self.push(rng, delay),
            (18..55, ..) => self.claim(),
            (55..72, Some(id), _) => self.use_claim(rng, id, delay),
            (72..74, _, Some(id)) => {
                assert!(self.queue.discard(id).unwrap() && self.jobs.remove(&id).is_some())
            }
            (74..77, _, Some(id)) => {
                assert!(self.queue.retry(id).unwrap() && !self.queue.retry(id).unwrap());
                let order = self.order_after(0);
                self.jobs.entry(id).and_modify(|job| (job.order, job.attempts) = (order, 0));
            }
            _ => {
                pass(&self.db, TICK);
                self.now += 1;
                // This uses up the tick's first nanosecond, in which a job would tie with those whose delay has just ended.
                assert!(!self.queue.retry(0).unwrap());
                let ended =
                    self.jobs.values_mut().filter_map(|job| job.claim.take_if(|(_, end)| *end <= self.now));
                self.stale.extend(ended.map(|(claim, _)| claim));
            }
        }
        self.verify();
    }

    fn verify(&mut self) {
        for claim in self.stale.drain(..) {
            for outcome in [claim.ack(), claim.release(Duration::ZERO), claim.extend(HOUR)] {
                assert!(matches!(outcome, Err(Error::ClaimLost)), "{outcome:?}");
            }
        }
        let failed = Vec::from_iter(self.jobs.iter().filter(|(_, job)| job.has_failed()).map(|(&id, _)| id));
        let claimed = self.jobs.values().filter(|job| job.claim.is_some()).count();
        let (stats, ready) = (self.queue.stats().unwrap(), self.ready().count());
        let expected = [ready, claimed, failed.len(), self.jobs.len() - ready - claimed - failed.len()];
        assert_eq!(
            [stats.ready, stats.claimed, stats.failed, stats.delayed],
            expected.map(|count| count as u64)
        );
        // This also gives back the jobs whose leases have ended, which a claim does only every so often.
        assert_eq!(Vec::from_iter(self.queue.failed().unwrap().map(|job| job.unwrap().id)), failed);
    }
}

#[test]
fn queue_agrees_with_a_model() {
    for mut rng in seeds(sized(4, 200)).map(Rng::with_seed) {
        let site = Site::new();
        let db = open_frozen(&site);
        let queue = db
            .queue("q")
            .unwrap()
            .with_lease(TICK * LEASE_TICKS)
            .unwrap()
            .with_max_attempts(MAX_ATTEMPTS)
            .unwrap();
        let mut model = Model { db, queue, jobs: BTreeMap::new(), stale: Vec::new(), now: 0, arrivals: 0 };
        (0..800).for_each(|_| model.step(&mut rng));
        assert_sound(&model.db);
    }
}

#[test]
fn effects_do_not_commit_once_the_lease_has_ended() {
    let site = Site::new();
    let db = open_frozen(&site);
    let (queue, table) = (db.queue("q").unwrap().with_lease(TICK).unwrap(), db.table("t").unwrap());
    queue.push("job").unwrap();
    let (job, mut tx) = (queue.claim().unwrap(), db.begin().unwrap());
    tx.put(&table, "effect", "late").and_then(|()| job.ack_in(&mut tx)).unwrap();
    pass(&db, TICK);
    assert!(matches!(tx.commit(), Err(Error::ClaimLost)));
    assert_eq!(text(&table, "effect"), None);
}

#[test]
fn extending_a_lease_and_pushing_make_no_transaction_conflict() {
    let site = Site::new();
    let db = open(&site);
    let queue = db.queue("q").unwrap();
    queue.push("first").unwrap();
    let (job, mut tx) = (queue.claim().unwrap(), db.begin().unwrap());
    job.ack_in(&mut tx).and_then(|()| queue.new_job("third").push_in(&mut tx)).unwrap();
    job.extend(HOUR).and_then(|()| queue.push("second")).unwrap();
    assert_eq!(queue.claim().unwrap().value(), b"second");
    tx.commit().unwrap();
    assert_eq!(queue.claim().unwrap().value(), b"third");
}

#[test]
fn sleeping_consumer_gets_a_job_when_its_delay_or_lease_ends_or_its_holder_dies() {
    let site = Site::new();
    let queue = open(&site).queue("q").unwrap();
    let claim = |queue: Queue| begin(move || queue.claim().unwrap());
    let (began, delayed) = (Instant::now(), claim(queue.with_lease(5 * TICK).unwrap()));
    queue.new_job("job").delay(5 * TICK).push().unwrap();
    assert_eq!(delayed().attempts(), 1);
    assert!(began.elapsed() >= 5 * TICK);

    let mut holder = site.spawn(0, |site, _| {
        let job = open(site).queue("q").unwrap().claim().unwrap();
        assert_eq!(job.attempts(), 2);
        steps::reach(site, 1);
        steps::idle_until_killed();
    });
    steps::follow(&site, &mut holder, 1);
    let heir = claim(queue.clone());
    std::thread::sleep(10 * TICK);
    assert_eq!(queue.stats().unwrap().claimed, 1);
    holder.kill();
    assert_eq!(heir().attempts(), 3);
}

#[test]
fn job_wakes_one_of_many_consumers_however_long_it_takes() {
    const CONSUMERS: u64 = 40;
    const JOBS: u64 = 10;
    static SLEEPS: AtomicU64 = AtomicU64::new(0);
    static WAKE_UPS: AtomicU64 = AtomicU64::new(0);
    let site = Site::new();
    let queue = open(&site).queue("q").unwrap();
    let consume = |queue: Queue| {
        let mut waiting = queue.begin_claim().unwrap();
        let mut job = waiting.look(false).unwrap().or_else(|| waiting.look(false).unwrap());
        SLEEPS.fetch_add(1, SeqCst);
        while job.is_none() {
            waiting.sleep(Duration::MAX);
            WAKE_UPS.fetch_add(1, SeqCst);
            job = waiting.look(false).unwrap();
        }
        std::thread::sleep(10 * TICK);
        job.unwrap().into_job().ack().unwrap();
    };
    let consumers =
        Vec::from_iter((0..CONSUMERS).map(|_| queue.clone()).map(|queue| begin(move || consume(queue))));
    wait_until("all are about to sleep", || SLEEPS.load(SeqCst) == CONSUMERS);
    std::thread::sleep(20 * TICK);
    for _ in 0..JOBS {
        queue.push("job").unwrap();
        wait_until("the job is done", || {
            queue.stats().map(|stats| stats.ready + stats.claimed).unwrap() == 0
        });
    }
    // A consumer that is slow to run has the alarm wake a second.
    assert!((JOBS..=3 * JOBS).contains(&WAKE_UPS.load(SeqCst)), "{WAKE_UPS:?}");
    (JOBS..CONSUMERS).for_each(|_| _ = queue.push("job").unwrap());
    consumers.into_iter().for_each(|end| end());
}

#[test]
fn each_consumer_gets_each_producers_jobs_in_order_and_nobody_conflicts() {
    const JOBS: u64 = 500;
    let site = Site::new();
    let db = open(&site);
    let work = |site: &Site, number| {
        let (queue, mut last) = (open(site).queue("q").unwrap(), BTreeMap::new());
        for count in 0..JOBS {
            if number % 2 == 0 {
                queue.push(format!("{number} {count:05}")).unwrap();
            } else {
                let job = queue.claim().unwrap();
                assert!(
                    last.insert(job.value()[0], job.value().to_vec())
                        .is_none_or(|last| last[..] < *job.value())
                );
                job.ack().unwrap();
            }
        }
    };
    Vec::from_iter((0..8).map(|number| site.spawn(number, work))).into_iter().for_each(Child::finish);
    assert_eq!(db.queue("q").unwrap().stats().unwrap(), Default::default());
    assert_eq!(db.stats().unwrap().conflicts, 0);
}

#[test]
fn job_that_nobody_saw_keeps_its_attempt_though_its_process_closes_at_once() {
    let site = Site::new();
    let db = crate::options().without_threads().open(site.path("db")).unwrap();
    let queue = db.queue("q").unwrap().with_max_attempts(1).unwrap();
    queue.push("job").unwrap();
    let unseen = queue.begin_claim().unwrap().look(true).unwrap();
    // Where it cannot be put back at once.
    let mut unseen = Some(unseen.unwrap());
    db.transact(|_| Ok::<_, Error>(unseen.take().map(drop))).unwrap();
    drop((queue, db));
    assert_eq!(open(&site).queue("q").unwrap().stats().unwrap().ready, 1);
}

#[test]
fn bad_settings_are_refused() {
    let site = Site::new();
    let queue = open(&site).queue("q").unwrap();
    assert_invalid(queue.with_lease(Duration::ZERO), "lease is 0");
    assert_invalid(queue.with_max_attempts(0), "at least one");
    assert_invalid(queue.new_job("").delay(Duration::MAX).push(), "100 years");
    assert!(queue.claim_for(Duration::ZERO).unwrap().is_none());
}
