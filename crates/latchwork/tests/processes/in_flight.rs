//! SIGKILL among processes that each have many commits in flight.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use latchwork::{Db, Error};

use crate::crew::{self, Commits, Sizes, site_with};
use crate::steps::assert_sound;
use crate::support::{Child, Site, block_on, seeds, sized, wait_until};

const WRITERS: u64 = 4;
const MOST_IN_FLIGHT: usize = 200;
/// A writer's commits go round so many keys, beside its count.
const KEYS: u64 = 500;

fn acknowledged(site: &Site, writer: u64) -> &AtomicU64 {
    site.counter(writer)
}

fn open(site: &Site) -> Db {
    crew::options(site, 0).open(site.path("db")).unwrap()
}

/// How many commits the writer has made. They must be all up to that one, and all that were acknowledged.
fn verified_count(site: &Site, db: &Db, writer: u64) -> u64 {
    let (table, known) = (db.table(&writer.to_string()).unwrap(), acknowledged(site, writer).load(SeqCst));
    let snapshot = db.snapshot().unwrap();
    let read = |key: &str| {
        let value = snapshot.get(&table, key).unwrap();
        value.map_or(0, |value| u64::from_le_bytes(value.try_into().unwrap()))
    };
    let count = read("count");
    assert!(count >= known, "writer {writer}: {count} of {known} commits");
    for commit in count.saturating_sub(KEYS) + 1..=count {
        assert_eq!(read(&(commit % KEYS).to_string()), commit, "writer {writer}");
    }
    count
}

fn write(site: &Site, writer: u64) {
    let db = open(site);
    let (table, mut in_flight) = (db.table(&writer.to_string()).unwrap(), VecDeque::new());
    for commit in verified_count(site, &db, writer) + 1.. {
        let pending = db.pipelined(|| {
            db.transact(|tx| {
                tx.put(&table, "count", commit.to_le_bytes())?;
                tx.put(&table, (commit % KEYS).to_string(), commit.to_le_bytes())?;
                Ok::<_, Error>(commit)
            })
        });
        in_flight.push_back(pending.unwrap());
        if in_flight.len() == MOST_IN_FLIGHT || in_flight[0].is_done() {
            let oldest = in_flight.pop_front().unwrap();
            let done = if writer.is_multiple_of(2) { oldest.wait() } else { block_on(oldest) };
            acknowledged(site, writer).store(done.unwrap(), SeqCst);
        }
    }
}

#[test]
fn no_acknowledged_commit_is_lost_to_kills_with_others_in_flight() {
    for sizes in [Sizes::Default, Sizes::Tiny] {
        for mut random in seeds(1).map(fastrand::Rng::with_seed) {
            let site = site_with(sizes, Commits::Durable);
            let mut writers: Vec<_> = (0..WRITERS).map(|writer| site.spawn(writer, write)).collect();
            for _ in 0..sized(40, 5000) {
                let victim = random.u64(..WRITERS);
                let wanted = acknowledged(&site, victim).load(SeqCst) + random.u64(1..300);
                wait_until("the victim commits", || {
                    assert!(writers.iter_mut().all(|writer| writer.ended().is_none()), "a writer failed");
                    acknowledged(&site, victim).load(SeqCst) >= wanted
                });
                if random.u8(..4) > 0 {
                    writers.remove(victim as usize).kill();
                    writers.insert(victim as usize, site.spawn(victim, write));
                    continue;
                }
                writers.drain(..).for_each(Child::kill);
                // So only what has reached the files is left.
                crate::files::remove_region(&site);
                writers.extend((0..WRITERS).map(|writer| site.spawn(writer, write)));
            }
            writers.into_iter().for_each(Child::kill);
            crate::files::remove_region(&site);
            let db = open(&site);
            (0..WRITERS).for_each(|writer| assert!(verified_count(&site, &db, writer) > 0));
            assert_sound(&db);
        }
    }
}
