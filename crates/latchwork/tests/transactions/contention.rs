//! Hot keys: nothing is lost, and nobody starves.

use std::sync::mpsc::channel;
use std::time::Duration;

use latchwork::{Db, Error, Options, Table};

use crate::support::{Child, HANG, Site, sized, wait_until};
use crate::{DONE, READY, STOP, number, open, open_with, progress, text};

fn increment(db: &Db, table: &Table, key: &str) {
    db.transact(|tx| tx.put(table, key, (number(tx.get(table, key)?) + 1).to_string())).unwrap();
}

/// Begins once all have opened, and repeats `work` until it is told to stop.
fn repeat(site: &Site, child: u64, options: Options, work: impl Fn(&Db, &Table)) {
    let (db, table) = open_with(site, options);
    let mut watcher = db.table("start").unwrap().watch().unwrap();
    READY.add(site, 1);
    assert!(watcher.wait_for(HANG).unwrap());
    while STOP.get(site) == 0 {
        work(&db, &table);
        progress(child).add(site, 1);
    }
}

fn start(site: &Site, db: &Db, count: u64, work: fn(&Site, u64)) -> Vec<Child> {
    let children = (0..count).map(|child| site.spawn(child, work)).collect();
    READY.wait_for(site, count);
    db.table("start").unwrap().put("go", "").unwrap();
    children
}

/// Nobody lets up until the slowest has made `least` commits. Returns the commits of all.
fn stop_when_each_has_made(site: &Site, children: Vec<Child>, least: u64) -> u64 {
    let counts = || (0..children.len() as u64).map(|child| progress(child).get(site));
    wait_until("each has made progress", || counts().all(|count| count >= least));
    STOP.add(site, 1);
    let count = children.len() as u64;
    children.into_iter().for_each(Child::finish);
    (0..count).map(|child| progress(child).get(site)).sum()
}

#[test]
fn many_processes_add_to_one_key_through_transact() {
    let site = Site::new();
    let (db, table) = open(&site);
    let children = start(&site, &db, sized(64, 512), |site, child| {
        repeat(site, child, Options::new(), |db, table| increment(db, table, "hot"));
    });
    let total = stop_when_each_has_made(&site, children, 20);
    assert_eq!(number(table.get("hot").unwrap()), total);
}

#[test]
fn add_never_conflicts_and_is_exact() {
    let site = Site::new();
    let (db, table) = open(&site);
    let children = start(&site, &db, 16, |site, child| {
        repeat(site, child, Options::new(), |_, table| _ = table.add("hot", 3).unwrap());
    });
    let total = stop_when_each_has_made(&site, children, 50);
    assert_eq!(number(table.get("hot").unwrap()), 3 * total);
    assert_eq!(db.stats().unwrap().conflicts, 0);
}

#[test]
fn compare_and_swap_has_one_winner_for_each_value() {
    let site = Site::new();
    let (db, table) = open(&site);
    let children = start(&site, &db, 6, |site, child| {
        repeat(site, child, crate::relaxed(), |_, table| {
            let old = table.get("hot").unwrap();
            let new = (number(old.clone()) + 1).to_string();
            std::thread::yield_now();
            DONE.add(
                site,
                table.compare_and_swap("hot", old.as_deref(), Some(new.as_bytes())).unwrap().into(),
            );
        });
    });
    stop_when_each_has_made(&site, children, 100);
    assert_eq!(number(table.get("hot").unwrap()), DONE.get(&site));
}

#[test]
fn transactions_on_different_keys_of_one_page_never_conflict() {
    let site = Site::new();
    let (db, table) = open(&site);
    let children = start(&site, &db, 6, |site, child| {
        repeat(site, child, crate::relaxed(), |db, table| {
            // One key is read and written; another, on the same page, is only read.
            let (mut tx, key) = (db.begin().unwrap(), child.to_string());
            let next = number(tx.get(table, &key).unwrap()) + 1;
            assert!(tx.prefix(table, "absent").next().is_none());
            std::thread::yield_now();
            tx.put(table, &key, next.to_string()).unwrap();
            tx.commit().unwrap();
        });
    });
    let total = stop_when_each_has_made(&site, children, 100);
    assert_eq!(table.iter().map(|entry| number(Some(entry.unwrap().1))).sum::<u64>(), total);
}

#[test]
fn a_slow_transaction_finishes_amid_quick_writers() {
    let site = Site::new();
    let (db, table) = open(&site);
    finish_slowly_amid_quick_writers(&site, &db, &table);
}

#[test]
fn a_slow_transaction_finishes_while_the_turns_holder_hangs() {
    let site = Site::new();
    let (db, table) = open(&site);
    std::thread::scope(|scope| {
        let finish = || scope.spawn(|| finish_slowly_amid_quick_writers(&site, &db, &table)).join().unwrap();
        take_turn(&db, &db.table("other").unwrap(), finish);
    });
}

#[test]
fn a_quick_transaction_does_not_queue_behind_a_long_one_that_has_the_turn() {
    let site = Site::new();
    let (db, table) = open(&site);
    let impatient = Options::new().timeout(Duration::ZERO).open(site.path("db")).unwrap();
    let (other, mut attempts) = (db.table("other").unwrap(), 0);
    std::thread::scope(|scope| {
        db.transact(|tx| {
            attempts += 1;
            tx.get(&other, "hot")?;
            // Its budget doubles to minutes. Too few of its losses are within budget for all writers to defer.
            if attempts <= 20 {
                let rival = if attempts <= 14 { &db } else { &impatient };
                scope.spawn(move || rival.table("other")?.put("hot", "")).join().unwrap()?;
            } else {
                let (db, table, (finished, done)) = (&db, &table, channel());
                scope.spawn(move || (take_turn(db, table, || {}), finished.send(())));
                done.recv_timeout(HANG).expect("it waits for the turn");
            }
            tx.put(&other, "hot", "")
        })
        .unwrap();
    });
}

/// Runs `work` on another thread, while this one has the turn and has long spent its budget.
fn beside_a_hung_holder(db: &Db, work: impl Fn() + Sync) {
    take_turn(db, &db.table("other").unwrap(), || {
        std::thread::sleep(Duration::from_millis(300));
        std::thread::scope(|scope| scope.spawn(&work).join().unwrap());
    });
}

#[test]
fn a_writer_waits_for_a_borrower_of_the_turn_only_until_it_ends_or_dies() {
    for is_killed in [false, true] {
        let site = Site::new();
        let (db, table) = open(&site);
        beside_a_hung_holder(&db, || {
            let borrower = site.spawn(0, |site, _| {
                let ((db, table), mut attempts) = (open(site), 0);
                let impatient = Options::new().timeout(Duration::ZERO).open(site.path("db")).unwrap();
                let rival = impatient.table(table.name()).unwrap();
                db.transact(|tx| {
                    attempts += 1;
                    tx.get(&table, "hot")?;
                    // Its budget doubles to hours.
                    if attempts <= 25 {
                        std::thread::scope(|scope| scope.spawn(|| rival.put("hot", "")).join().unwrap())?;
                    } else {
                        READY.add(site, 1);
                        STOP.wait_for(site, 1);
                    }
                    tx.put(&table, "hot", "borrower")
                })
                .unwrap();
            });
            READY.wait_for(&site, 1);
            let (table, (finished, done)) = (table.clone(), channel());
            std::thread::spawn(move || finished.send(table.put("hot", "writer").is_ok()));
            assert!(done.recv_timeout(Duration::from_millis(200)).is_err(), "it does not defer");
            if is_killed {
                borrower.kill();
            } else {
                STOP.add(&site, 1);
                borrower.finish();
            }
            assert_eq!(done.recv_timeout(HANG), Ok(true), "it waits out the budget");
        });
        assert_eq!(text(table.get("hot").unwrap()), "writer");
    }
}

#[test]
fn a_borrower_whose_attempts_take_a_second_finishes_amid_other_borrowers() {
    let site = Site::new();
    let (db, table) = open(&site);
    beside_a_hung_holder(&db, || {
        let mut attempts = 0;
        std::thread::scope(|scope| {
            db.transact(|tx| {
                attempts += 1;
                assert!(attempts < 10, "it starves");
                tx.get(&table, "hot")?;
                std::thread::sleep(Duration::from_millis(800));
                let (db, own) = (&db, db.table(&format!("rival {attempts}"))?);
                scope.spawn(move || take_turn(db, &own, || {})).join().unwrap();
                scope.spawn(|| table.put("hot", "").unwrap());
                std::thread::sleep(Duration::from_millis(200));
                tx.put(&table, "hot", "")
            })
            .unwrap();
        });
    });
}

fn finish_slowly_amid_quick_writers(site: &Site, db: &Db, table: &Table) {
    let children = start(site, db, 3, |site, child| {
        repeat(site, child, crate::relaxed(), |_, table| _ = table.add("hot", 1).unwrap());
    });
    progress(0).wait_for(site, 1);
    let mut attempts = 0;
    db.transact(|tx| {
        attempts += 1;
        assert!(attempts < 50, "it starves");
        let seen = number(tx.get(table, "hot")?);
        std::thread::sleep(Duration::from_millis(50));
        tx.put(table, "hot", (seen + 1_000_000_000).to_string())
    })
    .unwrap();
    let total = stop_when_each_has_made(site, children, 1);
    assert_eq!(number(table.get("hot").unwrap()), total + 1_000_000_000);
}

/// Loses to another thread until it has the turn, and then runs `during_turn`.
fn take_turn(db: &Db, table: &Table, during_turn: impl Fn()) {
    let mut attempts = 0;
    db.transact(|tx| {
        attempts += 1;
        tx.get(table, "hot")?;
        match attempts {
            ..6 => std::thread::scope(|scope| _ = scope.spawn(|| table.add("hot", 1).unwrap())),
            _ => during_turn(),
        }
        tx.put(table, "hot", "overwritten")?;
        Ok::<_, Error>(())
    })
    .unwrap();
}

#[test]
fn a_turn_whose_holder_hangs_dies_or_panics_holds_nobody_up() {
    let site = Site::new();
    let (db, table) = open(&site);
    let holder = site.spawn(0, |site, _| {
        let (db, table) = open(site);
        take_turn(&db, &table, || {
            READY.add(site, 1);
            STOP.wait_for(site, 1);
        });
    });
    READY.wait_for(&site, 1);
    take_turn(&db, &db.table("other").unwrap(), || {});
    increment(&db, &table, "hot");
    holder.kill();
    assert!(
        std::thread::scope(|scope| scope.spawn(|| take_turn(&db, &table, || panic!("on purpose"))).join())
            .is_err()
    );
    assert_eq!(text(table.get("hot").unwrap()), "11");
    take_turn(&db, &table, || {});
    assert_eq!(text(table.get("hot").unwrap()), "overwritten");
}
