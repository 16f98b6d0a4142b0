//! A stopped process holds up the futures that need what it holds, and no thread that polls them.

use std::time::Duration;

use latchwork::testing::{Fate, arm};
use tokio::time::timeout;

use crate::steps::{assert_sound, wait_until_stopped};
use crate::support::{Site, wait_until};
use crate::{on_tokio, open};

const POINTS: [&str; 5] = ["mtr.marked", "log.reserved", "log.leading", "structure.latched", "mtr.applied"];

#[test]
fn runtime_runs_on_and_shuts_down_while_its_calls_wait_for_a_stopped_process() {
    for point in 0..POINTS.len() as u64 {
        let site = Site::new();
        let db = open(&site);
        let (table, queue, lock) = (db.table("t").unwrap(), db.queue("q").unwrap(), db.lock("l").unwrap());
        table.put("key", "value").unwrap();
        let mut stopped = site.spawn(point, |site, point| {
            let queue = open(site).queue("q").unwrap();
            arm(POINTS[point as usize], 0, Fate::Stop);
            queue.push("job").and_then(|_| queue.claim()).map(drop).unwrap();
        });
        wait_until_stopped(&mut stopped);
        let late = on_tokio(async {
            let limit = Duration::from_millis(100);
            let (put, get, job, held) = tokio::join!(
                timeout(limit, table.put_async("key", "new")),
                timeout(limit, table.get_async("key")),
                timeout(limit, queue.claim_async()),
                timeout(limit, lock.acquire_async()),
            );
            // It is still waiting at the shutdown.
            let queue = queue.clone();
            tokio::spawn(async move { queue.claim_async().await });
            [put.is_err(), get.is_err(), job.is_err(), held.is_err()]
        });
        assert!(late.contains(&true), "{}", POINTS[point as usize]);
        stopped.kill();
        on_tokio(table.put_async("key", "last")).unwrap();
        wait_until("the lock is free", || db.locks().unwrap().is_empty());
        assert_sound(&db);
    }
}

#[test]
fn reader_that_may_not_write_does_not_wait_on_its_own_thread_for_a_stopped_sync() {
    let site = Site::new();
    open(&site).table("t").unwrap().put("key", "old").unwrap();
    let mut stopped = site.spawn(0, |site, _| {
        let table = open(site).table("t").unwrap();
        table.put("key", "older").unwrap();
        arm("log.leading", 0, Fate::Stop);
        table.put("key", "new").unwrap();
    });
    wait_until_stopped(&mut stopped);
    let table = crate::options().read_only(true).open(site.path("db")).unwrap().table("t").unwrap();
    assert!(on_tokio(async { timeout(Duration::from_millis(50), table.get_async("key")).await }).is_err());
    stopped.signal(libc::SIGCONT);
    assert_eq!(on_tokio(table.get_async("key")).unwrap().unwrap(), b"new");
}
