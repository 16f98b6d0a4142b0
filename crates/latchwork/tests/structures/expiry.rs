//! Keys with a time to live.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use latchwork::testing::{self, TestOptions};
use latchwork::{Db, Error, Table, Ttl};

use crate::steps::assert_sound;
use crate::support::{Site, seeds, sized, wait_until};
use crate::{HOUR, TICK, assert_invalid, open, open_frozen, options, pages_used, pass};

/// The live keys, each with its value and the ticks that it has left.
#[derive(Clone, Default)]
struct Model(BTreeMap<Vec<u8>, (Vec<u8>, Option<u32>)>);

impl Model {
    fn entries(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        self.0.iter().map(|(key, (value, _))| (key.clone(), value.clone())).collect()
    }

    fn ttl(&self, key: &[u8]) -> Ttl {
        self.0
            .get(key)
            .map_or(Ttl::Missing, |(_, left)| left.map_or(Ttl::Forever, |ticks| Ttl::Left(TICK * ticks)))
    }

    fn tick(&mut self) {
        self.0.retain(|_, (_, left)| {
            left.as_mut().is_none_or(|ticks| std::mem::replace(ticks, *ticks - 1) > 1)
        });
    }
}

fn step(db: &Db, plain: &Table, model: &mut Model, rng: &mut Rng) {
    let (key, ticks) =
        (vec![rng.u8(..40); rng.choice([1, 1, 2000]).unwrap()], (rng.u8(..4) > 0).then(|| rng.u32(1..30)));
    let table = ticks.map_or(plain.clone(), |ticks| plain.with_ttl(TICK * ticks).unwrap());
    let old = model.0.get(&key).cloned();
    match rng.u8(..100) {
        0..30 => {
            let value = vec![b'x'; rng.choice([0, 9, 1095, 2030, 5000, 60_000]).unwrap()];
            if rng.bool() { table.put(&key, &value) } else { db.transact(|tx| tx.put(&table, &key, &value)) }
                .unwrap();
            model.0.insert(key.clone(), (value, ticks));
        }
        30..50 => {
            let sum = if rng.bool() { table.add(&key, 2) } else { db.transact(|tx| tx.add(&table, &key, 2)) };
            let (number, left) = old.map_or((Some(0), ticks), |(value, left)| {
                (String::from_utf8(value).unwrap().parse::<i64>().ok(), left)
            });
            assert_eq!(sum.ok(), number.map(|number| number + 2));
            number.inspect(|number| _ = model.0.insert(key.clone(), ((number + 2).to_string().into(), left)));
        }
        50..60 => {
            assert_eq!(plain.set_ttl(&key, ticks.map(|ticks| TICK * ticks)).unwrap(), old.is_some());
            model.0.entry(key.clone()).and_modify(|(_, left)| *left = ticks);
        }
        60..68 => {
            assert_eq!(table.compare_and_swap(&key, None, Some(b"7")).unwrap(), old.is_none());
            model.0.entry(key.clone()).or_insert((b"7".into(), ticks));
        }
        68..72 => {
            if rng.bool() {
                plain.delete(&key)
            } else {
                plain.with_ttl(Duration::ZERO).unwrap().put(&key, "")
            }
            .unwrap();
            model.0.remove(&key);
        }
        72..75 => {
            let (range, before) = (key.clone()..vec![key[0] + 9], model.0.len());
            model.0.retain(|key, _| !range.contains(key));
            assert_eq!(plain.delete_range(range).unwrap(), (before - model.0.len()) as u64);
        }
        75 => db.reclaim().unwrap(),
        _ => {
            pass(db, TICK);
            model.tick();
        }
    }
    assert_eq!(plain.ttl(&key).unwrap(), model.ttl(&key));
    assert_eq!(plain.get(&key).unwrap().as_ref(), model.0.get(&key).map(|(value, _)| value));
}

#[test]
fn table_and_its_snapshots_agree_with_a_model() {
    for mut rng in seeds(sized(4, 200)).map(Rng::with_seed) {
        let site = Site::new();
        let db = open_frozen(&site);
        let (table, mut model) = (db.table("t").unwrap(), Model::default());
        for _ in 0..20 {
            let held = rng.bool().then(|| (db.snapshot().unwrap(), model.clone()));
            (0..40).for_each(|_| step(&db, &table, &mut model, &mut rng));
            assert!(table.iter().map(Result::unwrap).eq(model.entries()));
            assert!(table.iter().rev().map(Result::unwrap).eq(model.entries().into_iter().rev()));
            assert_eq!(
                [table.size().unwrap().entries, db.check().unwrap().entries],
                [model.0.len() as u64; 2]
            );
            if let Some((snapshot, then)) = held {
                assert!(snapshot.iter(&table).map(Result::unwrap).eq(then.entries()));
                then.0.keys().for_each(|key| assert_eq!(snapshot.ttl(&table, key).unwrap(), then.ttl(key)));
            }
        }
        assert_sound(&db);
    }
}

/// Or else a key that one had seen expired would come back.
#[test]
fn commit_conflicts_if_a_key_that_it_read_has_expired() {
    for (most_small_writes, iterates) in [(usize::MAX, false), (usize::MAX, true), (0, false)] {
        let site = Site::new();
        let db = options().most_small_writes(most_small_writes).open(site.path("db")).unwrap();
        pass(&db, Duration::from_secs(45));
        let table = db.table("t").unwrap();
        table.with_ttl(TICK).unwrap().put("session", "alice").unwrap();
        let mut extension = db.begin().unwrap();
        let value = match iterates {
            true => extension.first(&table).unwrap().unwrap().1,
            false => extension.get(&table, "session").unwrap().unwrap(),
        };
        extension.put(&table, "session", value).unwrap();
        pass(&db, TICK);
        assert_eq!(table.get("session").unwrap(), None);
        assert!(matches!(extension.commit(), Err(Error::Conflict)));
        assert_eq!(table.get("session").unwrap(), None);
    }
}

fn fill(db: &Db, table: &Table, count: u32) {
    for first in (0..count).step_by(100) {
        db.transact(|tx| {
            (first..first + 100).try_for_each(|key| tx.put(table, format!("{key:0200}"), [7; 500]))
        })
        .unwrap();
    }
}

#[track_caller]
fn wait_until_nearly_empty(db: &Db) {
    wait_until("the space returns", || {
        testing::vacuum(db).unwrap();
        pages_used(db) < 20
    });
    assert_sound(db);
}

#[test]
fn space_of_expired_keys_returns_with_nobody_reading_though_their_writer_is_killed() {
    let site = Site::new();
    let db = open(&site);
    let writer = site.spawn(0, |site, _| {
        let db = options().without_threads().open(site.path("db")).unwrap();
        fill(&db, &db.table("t").unwrap().with_ttl(Duration::from_secs(1)).unwrap(), 3000);
        crate::steps::reach(site, 1);
        crate::steps::idle_until_killed();
    });
    crate::steps::wait_for(&site, 1);
    writer.kill();
    assert!(db.stats().unwrap().pages > 100);
    wait_until_nearly_empty(&db);
}

#[test]
fn keys_that_expired_while_the_database_was_closed_are_swept_after_it_opens() {
    let site = Site::new();
    let db = options().without_threads().open(site.path("db")).unwrap();
    fill(&db, &db.table("t").unwrap().with_ttl(Duration::from_secs(1)).unwrap(), 1000);
    db.close().unwrap();
    wait_until_nearly_empty(&open(&site));
}

#[test]
fn deadlines_of_a_dropped_table_leave_the_index() {
    let site = Site::new();
    let db = open(&site);
    fill(&db, &db.table("t").unwrap().with_ttl(HOUR).unwrap(), 3000);
    db.drop_table("t").unwrap();
    wait_until_nearly_empty(&db);
}

#[test]
fn index_stays_small_while_deadlines_are_replaced_or_removed() {
    let site = Site::new();
    let db = options().without_threads().open(site.path("db")).unwrap();
    let (table, key) =
        (db.table("t").unwrap().with_ttl(HOUR).unwrap(), |number: u32| format!("{number:0200}"));
    (0..20_000).for_each(|number| table.put(key(number % 10), "").unwrap());
    (10..10_000).for_each(|number| table.put(key(number), "").unwrap());
    (10..10_000).for_each(|number| table.delete(key(number)).unwrap());
    testing::vacuum(&db).unwrap();
    // Each of the two would leave over 280.
    assert!(pages_used(&db) < 100, "{}", pages_used(&db));
}

#[test]
fn deadlines_survive_a_restart_and_a_backup() {
    let site = Site::new();
    let db = open(&site);
    db.table("t").unwrap().with_ttl(HOUR).unwrap().put("key", "value").unwrap();
    db.table("t").unwrap().with_ttl(TICK).unwrap().put("gone", "value").unwrap();
    std::thread::sleep(TICK);
    db.backup(site.path("copy")).unwrap();
    db.close().unwrap();
    for name in ["db", "copy"] {
        let db = Db::open(site.path(name)).unwrap();
        let table = db.table("t").unwrap();
        assert!(matches!(table.ttl("key").unwrap(), Ttl::Left(left) if left < HOUR && left > HOUR / 2));
        assert_eq!(table.get("gone").unwrap(), None);
        assert_sound(&db);
    }
}

#[test]
fn absurd_time_to_live_is_refused() {
    let site = Site::new();
    let table = open(&site).table("t").unwrap();
    assert_invalid(table.with_ttl(Duration::MAX), "100 years");
    assert_invalid(table.set_ttl("key", Some(HOUR * 24 * 366 * 100)), "100 years");
}
