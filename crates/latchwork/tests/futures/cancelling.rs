//! A future may be dropped at any await.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::Duration;

use fastrand::Rng;
use latchwork::Error;

use crate::steps::assert_sound;
use crate::support::{Site, seeds, sized, wait_until};
use crate::{open, open_cramped, poll_once};

/// Polls `future` at most so many `times`, and drops it, either at once or when it is next woken.
fn cancel_after<T>(times: u32, rng: &mut Rng, future: impl Future<Output = T>) -> Option<T> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(std::thread::current()))));
    for left in (0..times).rev() {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(outcome);
        } else if left > 0 || rng.bool() {
            std::thread::park_timeout(Duration::from_millis(2));
        }
    }
    None
}

#[test]
fn dropping_at_every_await_loses_no_job_holds_no_lock_and_tears_no_commit() {
    for mut rng in seeds(sized(2, 50)).map(Rng::with_seed) {
        let site = Site::new();
        let db = open_cramped(&site);
        let (queue, lock) = (db.queue("q").unwrap().with_max_attempts(1).unwrap(), db.lock("l").unwrap());
        let (table, mut claimed, mut cancelled) = (db.table("t").unwrap(), Vec::new(), 0);
        for number in 0..300u32 {
            let (times, value) = (1 + number % 4, vec![1; rng.usize(..20_000)]);
            let pushed = db.transact_async(async |mut tx| {
                tx.get_async(&table, rng.clone().u32(..300).to_be_bytes()).await?;
                tx.put(&table, number.to_be_bytes(), &value)?;
                queue.new_job(&[&number.to_be_bytes()[..], &value].concat()).push_in(&mut tx)
            });
            let _ = cancel_after(times, &mut rng.clone(), pushed).map(Result::<_, Error>::unwrap);
            match cancel_after(rng.u32(1..4), &mut rng, queue.claim_async()) {
                Some(job) => claimed.push(job.unwrap()),
                None => cancelled += 1,
            }
            if let Some(held) = cancel_after(rng.u32(1..4), &mut rng, lock.acquire_async()) {
                cancel_after(rng.u32(..3), &mut rng, held.unwrap().release_async());
            }
        }
        assert!(cancelled > 0);
        wait_until("all that was dropped is undone", || {
            claimed.extend(queue.claim_for(Duration::ZERO).unwrap());
            claimed.len() as u64 == table.size().unwrap().entries && db.locks().unwrap().is_empty()
        });
        let mut numbers = Vec::from_iter(claimed.iter().map(|job| job.value()[..4].to_vec()));
        numbers.sort();
        assert!(table.iter().map(|entry| entry.unwrap().0).eq(numbers));
        assert!(claimed.iter().all(|job| job.attempts() == 1));
        assert_sound(&db);
    }
}

#[test]
fn consumer_that_is_dropped_once_woken_passes_its_wake_up_on() {
    let site = Site::new();
    let db =
        latchwork::testing::TestOptions::without_supervisor(crate::options()).open(site.path("db")).unwrap();
    let queue = db.queue("q").unwrap();
    let (mut first, mut second) = (Box::pin(queue.claim_async()), Box::pin(queue.claim_async()));
    for _ in 0..50 {
        assert!(poll_once(first.as_mut()).is_pending() && poll_once(second.as_mut()).is_pending());
        std::thread::sleep(Duration::from_millis(1));
    }
    queue.push("job").unwrap();
    std::thread::sleep(Duration::from_millis(50));
    drop(first);
    assert_eq!(crate::on_tokio(second).unwrap().value(), b"job");
}

#[test]
fn wait_for_a_change_that_is_dropped_misses_none() {
    let site = Site::new();
    let table = open(&site).table("t").unwrap();
    let mut watcher = table.watch().unwrap();
    let mut waiting = Box::pin(watcher.wait_async());
    assert!(poll_once(waiting.as_mut()).is_pending());
    table.put("key", "value").unwrap();
    drop(waiting);
    assert!(poll_once(pin!(watcher.wait_async())).is_ready());
    assert!(poll_once(pin!(watcher.wait_async())).is_pending());
}
