//! Sleeping until a table changes in another process.

use std::time::Duration;

use latchwork::{Db, Table};

use crate::support::{HANG, Site};
use crate::{number, once_stopped, open, open_with, relaxed, resume, stop_at};

const CHANGES: [fn(&Db, &Table); 6] = [
    |_, table| table.put("k", "v").unwrap(),
    |_, table| _ = table.add("n", 1).unwrap(),
    |_, table| table.delete("k").unwrap(),
    |db, table| db.transact(|tx| tx.put(table, "k", vec![0; 3 << 20])).unwrap(),
    |_, table| _ = table.delete_range("n"..).unwrap(),
    |db, _| _ = db.drop_table("t").unwrap(),
];

#[test]
fn each_kind_of_change_ends_one_wait() {
    let site = Site::new();
    let (_db, table) = open(&site);
    let mut watcher = table.watch().unwrap();
    for change in 0..CHANGES.len() as u64 {
        let child = site.spawn(change, |site, change| {
            let (db, table) = open(site);
            CHANGES[change as usize](&db, &table);
        });
        assert!(watcher.wait_for(HANG).unwrap(), "change {change}");
        child.finish();
        assert!(!watcher.wait_for(Duration::ZERO).unwrap(), "change {change}");
    }
}

#[test]
fn reads_rollbacks_and_other_tables_end_no_wait() {
    let site = Site::new();
    // The handle's timeout is for waits on other processes, not for this.
    let (db, table) = open_with(&site, relaxed().timeout(Duration::MAX));
    let mut watcher = table.watch().unwrap();
    table.get("k").unwrap();
    db.begin().unwrap().put(&table, "k", "v").unwrap();
    db.table("other").unwrap().put("k", "v").unwrap();
    assert!(!watcher.wait_for(Duration::from_millis(20)).unwrap());
    table.put("k", "v").unwrap();
    assert!(watcher.wait_for(Duration::MAX).unwrap());
}

#[test]
fn a_commit_under_way_is_in_the_next_snapshot_or_ends_the_wait() {
    const POINTS: [&str; 6] =
        ["mtr.marked", "log.reserved", "log.copying", "mtr.applied", "large.ordering", "large.leaf_written"];
    for (point, name) in POINTS.iter().enumerate() {
        let site = Site::new();
        let (db, table) = open(&site);
        let _earlier = table.watch().unwrap();
        let writer = once_stopped(site.spawn(point as u64, |site, point| {
            let ((_db, table), point) = (open(site), POINTS[point as usize]);
            stop_at(point);
            table.put("k", vec![0; if point.starts_with("large") { 3 << 20 } else { 1 }]).unwrap();
        }));
        let (mut watcher, snapshot) = (table.watch().unwrap(), db.snapshot().unwrap());
        resume(writer);
        let is_noticed =
            snapshot.contains_key(&table, "k").unwrap() || watcher.wait_for(Duration::ZERO).unwrap();
        assert!(is_noticed, "missed at {name}");
    }
}

#[test]
fn processes_that_take_turns_by_watching_lose_no_change() {
    const PLAYERS: u64 = 3;
    const MOVES: u64 = 3000;
    let site = Site::new();
    let play = |site: &Site, player| {
        let (_db, table) = open(site);
        let mut watcher = table.watch().unwrap();
        loop {
            match number(table.first().unwrap().map(|(_, value)| value)) {
                MOVES => break,
                moves if moves % PLAYERS == player => _ = table.add("moves", 1).unwrap(),
                _ => assert!(watcher.wait_for(HANG).unwrap()),
            }
        }
    };
    let players: Vec<_> = (0..PLAYERS).map(|player| site.spawn(player, play)).collect();
    players.into_iter().for_each(|player| player.finish());
}
