//! One name is one table, cache, queue or lock; and what a backup and a reader see of them.

use std::time::Duration;

use latchwork::{Db, Error, Options, Result};

use crate::steps::assert_sound;
use crate::support::Site;
use crate::{HOUR, assert_invalid, open};

type Opener = fn(&Db, &str) -> Result<()>;

const KINDS: [(&str, Opener); 4] = [
    ("table", |db, name| db.create_table(name).map(drop)),
    ("cache", |db, name| db.cache(name).map(drop)),
    ("queue", |db, name| db.queue(name).map(drop)),
    ("lock", |db, name| db.lock(name).map(drop)),
];

#[test]
fn name_that_is_in_use_as_another_kind_is_refused_until_that_is_dropped() {
    let site = Site::new();
    let db = open(&site);
    for (first, open_first) in &KINDS[..3] {
        open_first(&db, first).unwrap();
        for (_, open_second) in KINDS.iter().filter(|(second, _)| second != first) {
            assert_invalid(open_second(&db, first), &format!("in use as a {first}"));
        }
    }
    assert_eq!(
        [db.tables(), db.caches(), db.queues()].map(Result::unwrap),
        [["table"], ["cache"], ["queue"]]
    );
    assert!(db.drop_queue("queue").unwrap() && !db.drop_queue("queue").unwrap());
    db.cache("queue").unwrap();

    let _held = db.lock("lock").unwrap().acquire().unwrap();
    assert_invalid(db.queue("lock"), "in use as a lock");
    assert_invalid(db.cache("main"), "in use as a table");
    assert_invalid(db.queue(""), "empty");
}

#[test]
fn handle_to_a_new_table_cannot_write_once_its_name_is_taken() {
    let site = Site::new();
    let db = open(&site);
    let table = db.table("name").unwrap();
    db.queue("name").unwrap();
    assert_invalid(table.put("key", "value"), "in use as a queue");
}

#[test]
fn backup_keeps_caches_and_queues_but_no_claim_or_lock() {
    let site = Site::new();
    let db = open(&site);
    let (cache, queue) = (db.cache("c").unwrap(), db.queue("q").unwrap());
    cache.set_max_bytes(5000).and_then(|()| cache.set("key", "value", Some(HOUR))).unwrap();
    ["claimed", "ready"].into_iter().for_each(|value| _ = queue.push(value).unwrap());
    queue.new_job("delayed").delay(HOUR).push().unwrap();
    let _held = (queue.claim().unwrap(), db.lock("l").unwrap().acquire().unwrap());
    db.backup(site.path("copy")).unwrap();

    let reader = Options::new().read_only(true).open(site.path("copy")).unwrap();
    let (cache, queue) = (reader.cache("c").unwrap(), reader.queue("q").unwrap());
    assert_eq!(
        (cache.get("key").unwrap().unwrap(), cache.stats().unwrap().max_bytes),
        (b"value".into(), 5000)
    );
    assert_eq!(queue.stats().map(|stats| (stats.ready, stats.delayed, stats.claimed)).unwrap(), (2, 1, 0));
    assert_eq!(reader.locks().unwrap(), []);
    assert!(matches!(queue.claim(), Err(Error::ReadOnly { .. })));
    assert_sound(&reader);
    drop((cache, queue, reader));

    let queue = Db::open(site.path("copy")).unwrap().queue("q").unwrap();
    let claims = std::iter::from_fn(|| queue.claim_for(Duration::ZERO).unwrap());
    assert_eq!(
        Vec::from_iter(claims.map(|job| (job.value().to_vec(), job.attempts()))),
        [(b"claimed".into(), 2), (b"ready".into(), 1)]
    );
}
