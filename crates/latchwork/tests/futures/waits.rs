//! Many futures that wait for jobs, locks and changes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use latchwork::Durability;

use crate::steps;
use crate::support::{Site, fork, wait_until};
use crate::{on_tokio, open, poll_once};

fn count_threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn thousands_of_waits_take_one_thread_and_another_process_ends_each() {
    const TASKS: u64 = 2000;
    /// More than one thread can sleep on.
    const TOPICS: u64 = 100;
    let site = Site::new();
    let mut waiter = site.spawn(0, |site, _| {
        let (before, db) = (count_threads(), open(site));
        let mut waits = Vec::from_iter((0..TASKS).map(|task| {
            let (queue, table) =
                (db.queue(&format!("q{}", task % TOPICS)), db.table(&format!("t{}", task % TOPICS)));
            let (queue, mut watcher) = (queue.unwrap(), table.unwrap().watch().unwrap());
            Box::pin(async move { tokio::join!(queue.claim_async(), watcher.wait_async()) })
        }));
        wait_until("only the supervisor and one more are left", || {
            waits.iter_mut().all(|wait| poll_once(wait.as_mut()).is_pending())
                && count_threads() == before + 2
        });
        steps::reach(site, 1);
        let mut jobs = on_tokio(async {
            let mut jobs = Vec::new();
            for task in Vec::from_iter(waits.into_iter().map(tokio::spawn)) {
                let (job, changed) = task.await.unwrap();
                jobs.push(changed.and(job).unwrap().value().to_vec());
            }
            jobs
        });
        jobs.sort();
        assert!(jobs.into_iter().eq((0..TASKS).map(u64::to_be_bytes)));
    });
    steps::follow(&site, &mut waiter, 1);
    let db = crate::options().durability(Durability::Relaxed).open(site.path("db")).unwrap();
    for task in 0..TASKS {
        db.queue(&format!("q{}", task % TOPICS)).unwrap().push(task.to_be_bytes()).unwrap();
    }
    (0..TOPICS).for_each(|topic| db.table(&format!("t{topic}")).unwrap().put("key", "").unwrap());
    waiter.finish();
}

#[test]
fn tasks_hold_a_semaphore_no_more_than_its_limit_at_a_time() {
    for limit in [1, 3] {
        let site = Site::new();
        let (lock, holders) = (open(&site).semaphore("s", limit).unwrap(), Arc::new(Mutex::new(0)));
        let hold = || {
            let (lock, holders) = (lock.clone(), Arc::clone(&holders));
            tokio::spawn(async move {
                let _held = lock.acquire_async().await.unwrap();
                *holders.lock().unwrap() += 1;
                tokio::task::yield_now().await;
                assert!(*holders.lock().unwrap() <= limit);
                *holders.lock().unwrap() -= 1;
            })
        };
        on_tokio(async {
            for task in Vec::from_iter((0..500).map(|_| hold())) {
                task.await.unwrap();
            }
        });
    }
}

#[test]
fn future_gets_the_job_and_the_lock_of_a_process_that_dies_and_a_job_whose_delay_ends() {
    let site = Site::new();
    let db = open(&site);
    let (queue, lock) = (db.queue("q").unwrap(), db.lock("l").unwrap());
    queue.push("held").unwrap();
    let mut holder = site.spawn(0, |site, _| {
        let _held = (
            open(site).queue("q").unwrap().claim().unwrap(),
            open(site).lock("l").unwrap().acquire().unwrap(),
        );
        steps::reach(site, 1);
        steps::idle_until_killed();
    });
    steps::follow(&site, &mut holder, 1);
    on_tokio(async {
        let kill = async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            holder.kill()
        };
        let (job, held, ()) = tokio::join!(queue.claim_async(), lock.acquire_async(), kill);
        assert_eq!(held.and(job).unwrap().attempts(), 2);
        let later = queue.new_job("later").delay(Duration::from_millis(50));
        assert_eq!(tokio::join!(queue.claim_async(), later.push_async()).0.unwrap().value(), b"later");
    });
}

#[test]
fn forked_child_has_helpers_and_sleepers_of_its_own() {
    let site = Site::new();
    let work = |site: &Site, _| {
        let queue = open(site).queue("q").unwrap();
        let exchange = || {
            futures_executor::block_on(async {
                tokio::join!(queue.claim_async(), queue.push_async("job")).0?.ack_async().await
            })
        };
        exchange().unwrap();
        fork::join(fork::fork(|| exchange().unwrap()));
        exchange().unwrap();
    };
    site.spawn(0, work).finish();
}

#[test]
fn consumers_of_queues_that_share_a_signal_each_get_their_job() {
    let site = Site::new();
    let db = crate::options().durability(Durability::Relaxed).open(site.path("db")).unwrap();
    // More than there are signals.
    let queues = Vec::from_iter((0..1200).map(|number| db.queue(&number.to_string()).unwrap()));
    on_tokio(async {
        let claim = |queue: latchwork::Queue| tokio::spawn(async move { queue.claim_async().await });
        let claims = Vec::from_iter(queues.iter().cloned().map(claim));
        tokio::time::sleep(Duration::from_millis(300)).await;
        for (queue, claim) in queues.iter().zip(claims).rev().take(60) {
            queue.push_async("job").await.unwrap();
            assert_eq!(claim.await.unwrap().unwrap().value(), b"job");
        }
    });
}
