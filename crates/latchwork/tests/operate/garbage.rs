//! What deleting costs, and what it leaves behind. Work is counted in pages and bytes, never timed.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use latchwork::testing::{Fate, TestOptions, arm};
use latchwork::{Db, Durability, Error, Options, Table};

use crate::assert_sound;
use crate::support::{Site, seeds, sized};

const PAGE: u64 = 8192;

fn options() -> Options {
    Options::new().durability(Durability::Relaxed).without_threads()
}

fn open(site: &Site) -> (Db, Table) {
    let db = options().open(site.path("db")).unwrap();
    let table = db.table("t").unwrap();
    (db, table)
}

fn key(number: u64) -> [u8; 8] {
    number.to_be_bytes()
}

fn load(db: &Db, table: &Table, numbers: std::ops::Range<u64>, len: usize) {
    db.transact(|tx| numbers.clone().try_for_each(|number| tx.put(table, key(number), vec![1; len])))
        .unwrap();
}

/// An empty database has its map and its root.
const FEWEST_PAGES: u64 = 2;

fn pages_in_use(db: &Db) -> u64 {
    db.stats().map(|stats| stats.pages - stats.free_pages).unwrap()
}

struct Cost {
    pages_read: u64,
    bytes_logged: u64,
}

fn cost_of(db: &Db, work: impl FnOnce()) -> Cost {
    let before = db.stats().unwrap();
    work();
    let after = db.stats().unwrap();
    assert_eq!(before.checkpoints, after.checkpoints);
    Cost {
        pages_read: after.cache_hits + after.cache_misses - before.cache_hits - before.cache_misses,
        bytes_logged: after.log_since_checkpoint - before.log_since_checkpoint,
    }
}

#[test]
fn a_drop_or_a_clear_costs_the_same_for_any_size() {
    let removals: [fn(&Db, &Table); 2] =
        [|db, _| assert!(db.drop_table("t").unwrap()), |_, table| table.clear().unwrap()];
    for remove in removals {
        let site = Site::new();
        let (db, table) = open(&site);
        load(&db, &table, 0..sized(60_000, 3_000_000), 100);
        db.reclaim().unwrap();
        let cost = cost_of(&db, || remove(&db, &table));
        assert!(
            cost.pages_read < 100 && cost.bytes_logged < 300,
            "{}, {}",
            cost.pages_read,
            cost.bytes_logged
        );
        table.put(key(77), "newer").unwrap();
        assert_eq!(table.size().unwrap().entries, 1);
        db.reclaim().unwrap();
        assert_eq!((table.size().unwrap().entries, pages_in_use(&db)), (1, FEWEST_PAGES));
        assert_sound(&db);
    }
}

#[test]
fn a_range_is_counted_exactly_and_neither_it_nor_its_vacuum_logs_the_rows() {
    const ROWS: u64 = 40_000;
    let site = Site::new();
    let (db, table) = open(&site);
    load(&db, &table, 0..ROWS, 100);
    db.reclaim().unwrap();
    let cost = cost_of(&db, || assert_eq!(table.delete_range(key(10)..key(ROWS - 10)).unwrap(), ROWS - 20));
    assert!(cost.bytes_logged < 300, "{}", cost.bytes_logged);
    // A scan vacuums behind itself.
    let cost = cost_of(&db, || assert_eq!(table.size().unwrap().entries, 20));
    assert!(cost.bytes_logged < 8 * ROWS && pages_in_use(&db) < 20, "{}", cost.bytes_logged);
    assert_sound(&db);
}

#[test]
fn a_bound_longer_than_any_key_is_kept_exactly() {
    let site = Site::new();
    let (db, table) = open(&site);
    let long = |number: u64| [&[7; 1992][..], &key(number)].concat();
    (0..200).for_each(|number| table.put(long(number), "").unwrap());
    let past = |number| [long(number), vec![0; 3000]].concat();
    db.reclaim().unwrap();
    let handle = options().most_small_writes(1).open(site.path("db")).unwrap();
    assert_eq!(handle.table("t").unwrap().delete_range(past(9)..past(189)).unwrap(), 180);
    assert!(table.iter().map(|entry| entry.unwrap().0).eq((0..10).chain(190..200).map(long)));
}

/// With no thread, only the writers' own help can keep up.
#[test]
fn loading_and_dropping_for_ever_takes_bounded_space() {
    const BATCH: u64 = 2000;
    for drops in [true, false] {
        let site = Site::new();
        let (db, _) = open(&site);
        let churn = |writer: u64| {
            for round in 1..sized(30, 500) {
                let name = |round| if drops { format!("{writer}-{round}") } else { writer.to_string() };
                let table = db.table(&name(round)).unwrap();
                load(&db, &table, round * BATCH..(round + 1) * BATCH, 1000);
                match drops {
                    true => assert_eq!(db.drop_table(&name(round - 1)).unwrap(), round > 1),
                    false => assert_eq!(
                        table.delete_range(..key(round * BATCH)).unwrap(),
                        BATCH * (round - 1).min(1)
                    ),
                }
            }
        };
        let db = &db;
        std::thread::scope(|scope| (0..3).for_each(|writer| _ = scope.spawn(move || churn(writer))));
        let (pages, live) = (db.stats().unwrap().pages, 3 * 2 * BATCH * 1000);
        assert!(pages * PAGE < 2 * live + (40 << 20), "{pages} pages");
        assert_sound(db);
    }
}

#[test]
fn overwriting_a_large_value_for_ever_takes_bounded_space() {
    let site = Site::new();
    let db = options().checkpoint_every(1 << 30).open(site.path("db")).unwrap();
    (0..60).for_each(|fill| db.table("t").unwrap().put("k", vec![fill; 2 << 20]).unwrap());
    assert!(db.stats().unwrap().pages * PAGE < 32 << 20);
}

#[test]
fn a_queue_costs_the_same_beside_a_snapshot_or_a_transaction() {
    const DEPTH: u64 = 100;
    for holder in ["none", "snapshot", "transaction"] {
        let site = Site::new();
        let (db, table) = open(&site);
        let _held =
            ((holder == "snapshot").then(|| db.snapshot()), (holder == "transaction").then(|| db.begin()));
        load(&db, &table, 0..DEPTH, 100);
        let pass_through = |items: std::ops::Range<u64>| {
            for item in items {
                table.put(key(item + DEPTH), [1; 100]).unwrap();
                let pop = |tx: &mut latchwork::Transaction| {
                    assert_eq!(tx.first(&table)?.unwrap().0, key(item));
                    tx.delete(&table, key(item))
                };
                db.transact(pop).unwrap();
            }
        };
        let items = sized(30_000, 1_000_000);
        pass_through(0..items);
        latchwork::testing::checkpoint(&db).unwrap();
        let per_item = cost_of(&db, || pass_through(items..items + 1000)).pages_read / 1000;
        assert!(per_item < 60, "beside {holder}: {per_item} pages an item");
        // No snapshot sees those items. Only a transaction needs to know that they came and went.
        db.reclaim().unwrap();
        assert!(holder == "transaction" || pages_in_use(&db) < 10);
        assert_sound(&db);
    }
}

#[test]
fn pinned_deletions_are_crossed_only_once_wherever_they_lie() {
    const ROWS: u64 = 60_000;
    let deletions: [fn(&Db, &Table, std::ops::Range<u64>); 2] = [
        |db, table, gap| db.transact(|tx| gap.clone().try_for_each(|at| tx.delete(table, key(at)))).unwrap(),
        |_, table, gap| _ = table.delete_range(key(gap.start)..key(gap.end)).unwrap(),
    ];
    for delete in deletions {
        let site = Site::new();
        let (db, table) = open(&site);
        load(&db, &table, 0..ROWS, 100);
        let old = db.snapshot().unwrap();
        // Two rows stay.
        let (low, high) = (ROWS / 3, 2 * ROWS / 3);
        [0..low, low + 1..high, high + 1..ROWS].into_iter().for_each(|gap| delete(&db, &table, gap));
        let look = || {
            assert_eq!(table.first().unwrap().unwrap().0, key(low));
            assert_eq!(table.last().unwrap().unwrap().0, key(high));
            assert_eq!(table.range(key(low + 1)..).next().unwrap().unwrap().0, key(high));
            assert_eq!(table.range(..key(high)).next_back().unwrap().unwrap().0, key(low));
            db.transact(|tx| tx.put(&db.table("other")?, "count", tx.iter(&table).count().to_string()))
                .unwrap();
        };
        look();
        db.reclaim().unwrap();
        let cost = cost_of(&db, look);
        assert!(cost.pages_read < 300, "{} pages", cost.pages_read);
        assert_eq!(old.iter(&table).count() as u64, ROWS);

        // A reader that skipped a gap must notice a write into it.
        let mut tx = db.begin().unwrap();
        tx.put(&table, "count", tx.iter(&table).count().to_string()).unwrap();
        table.put(key(low / 2), "back").unwrap();
        assert!(matches!(tx.commit(), Err(Error::Conflict)));
        assert_eq!(table.first().unwrap().unwrap().0, key(low / 2));
        assert_sound(&db);

        drop(old);
        db.reclaim().unwrap();
        assert!(pages_in_use(&db) < 10);
        assert_sound(&db);
    }
}

#[test]
fn a_gap_that_was_crossed_before_never_hides_a_row_put_into_it() {
    const ROWS: u64 = 2000;
    for seed in seeds(sized(5, 200)) {
        let (site, mut rng) = (Site::new(), fastrand::Rng::with_seed(seed));
        let (db, table) = open(&site);
        load(&db, &table, 0..ROWS, 100);
        let _old = db.snapshot().unwrap();
        db.transact(|tx| (0..ROWS).try_for_each(|number| tx.delete(&table, key(number)))).unwrap();
        let mut live = BTreeSet::new();
        for _ in 0..300 {
            match live.pop_first() {
                Some(first) if live.len() > 1 || rng.bool() => table.delete(key(first)).unwrap(),
                first => {
                    let number = rng.u64(..ROWS);
                    table.put(key(number), "").unwrap();
                    live.extend(first.into_iter().chain([number]));
                }
            }
            db.sync().unwrap();
            let ends = [table.first(), table.last()].map(|end| end.unwrap().map(|(key, _)| key));
            assert_eq!(ends, [live.first(), live.last()].map(|end| end.map(|&number| key(number).to_vec())));
        }
    }
}

#[test]
fn closing_does_not_read_again_what_a_snapshot_pins() {
    let site = Site::new();
    let (db, table) = open(&site);
    load(&db, &table, 0..30_000, 100);
    let _old = db.snapshot().unwrap();
    db.transact(|tx| (0..30_000).step_by(2).try_for_each(|number| tx.delete(&table, key(number)))).unwrap();
    db.reclaim().unwrap();
    let cost = cost_of(&db, || {
        let (_db, table) = open(&site);
        table.delete(key(1)).unwrap();
    });
    assert!(cost.pages_read < 100, "{} pages", cost.pages_read);
}

#[test]
fn a_large_commit_that_is_undone_leaves_no_page_behind() {
    static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    fn stage(db: &Db, table: &Table) -> latchwork::Transaction {
        let mut tx = db.begin().unwrap();
        tx.get(table, "keep").unwrap();
        (0..15_000).for_each(|at| {
            tx.put(table, key(at), vec![7; if at % 999 == 0 { 90_000 } else { 1000 }]).unwrap()
        });
        tx
    }
    for cause in ["interrupt", "death", "death of all"] {
        let site = Site::new();
        let open_interruptibly =
            || options().interrupt_when(|| IS_INTERRUPTED.load(SeqCst)).open(site.path("db")).unwrap();
        open(&site).1.put("keep", "1").unwrap();
        let survivor = (cause != "death of all").then(open_interruptibly);
        if let Some(db) = survivor.as_ref().filter(|_| cause == "interrupt") {
            let tx = stage(db, &db.table("t").unwrap());
            IS_INTERRUPTED.store(true, SeqCst);
            assert!(matches!(tx.commit(), Err(Error::Interrupted)));
            IS_INTERRUPTED.store(false, SeqCst);
        } else {
            site.spawn(0, |site, _| {
                let (db, table) = open(site);
                arm("large.overflow_written", 100, Fate::Kill);
                stage(&db, &table).commit().unwrap();
            })
            .expect_killed();
        }
        let db = survivor.unwrap_or_else(open_interruptibly);
        db.reclaim().unwrap();
        assert_eq!((db.check().unwrap().entries, pages_in_use(&db)), (1, FEWEST_PAGES), "{cause}");
        assert_sound(&db);
    }
}

#[test]
fn a_drop_that_meets_damage_keeps_no_later_one_from_being_vacuumed() {
    const MARK: &[u8] = b"the row whose leaf is damaged";
    let site = Site::new();
    let (db, table) = open(&site);
    load(&db, &table, 0..400, 1000);
    table.put(key(300), MARK).unwrap();
    load(&db, &db.table("later").unwrap(), 0..4000, 1000);
    drop((db, table));
    let mut data = std::fs::read(site.path("db/data")).unwrap();
    let at = data.windows(MARK.len()).position(|bytes| bytes == MARK).unwrap();
    data[at] ^= 1;
    std::fs::write(site.path("db/data"), data).unwrap();

    let (db, table) = open(&site);
    assert!(db.drop_table("t").unwrap() && db.drop_table("later").unwrap());
    let _ = db.reclaim();
    assert!(pages_in_use(&db) < 60, "{} pages", pages_in_use(&db));
    assert!(matches!(table.get(key(300)), Err(Error::Damaged { .. })));
}

#[test]
fn check_finds_no_fault_and_counts_one_moment_while_others_write() {
    const ROWS: u64 = 400;
    let site = Site::new();
    let db =
        Options::new().durability(Durability::Relaxed).cache_size(1 << 20).open(site.path("db")).unwrap();
    let is_over = AtomicBool::new(false);
    // Each commit moves all of a writer's rows, so the count is always the same.
    let write = |table: Table, len: usize| {
        for round in (1..).take_while(|_| !is_over.load(SeqCst)) {
            let mut tx = db.begin().unwrap();
            for row in 0..ROWS {
                tx.delete(&table, key((round - 1) * ROWS + row)).unwrap();
                tx.put(&table, key(round * ROWS + row), vec![1; if row % 100 == 0 { 10 * len } else { len }])
                    .unwrap();
            }
            tx.commit().unwrap();
        }
    };
    std::thread::scope(|scope| {
        for len in [50, 900, 3000] {
            let table = db.table(&len.to_string()).unwrap();
            load(&db, &table, 0..ROWS, len);
            scope.spawn(move || write(table, len));
        }
        let reports: Vec<_> = (0..sized(25, 1000)).map(|_| db.check()).collect();
        is_over.store(true, SeqCst);
        for report in reports.into_iter().map(Result::unwrap) {
            assert_eq!((report.entries, report.problems), (3 * ROWS, vec![]));
        }
    });
}

#[test]
fn a_dropped_table_leaves_no_root_with_one_child() {
    // Each database orders its tables, and so fills its leaves, in another way.
    for rows in (24..36).cycle().take(60) {
        let site = Site::new();
        let db = options().most_small_writes(2).open(site.path("db")).unwrap();
        let names = ["a", "b", "c"];
        for table in names.map(|name| db.table(name).unwrap()) {
            (0..rows).for_each(|row: u32| table.put(row.to_be_bytes(), [0; 100]).unwrap());
        }
        names.into_iter().for_each(|name| assert!(db.drop_table(name).unwrap()));
        db.reclaim().unwrap();
        let report = db.check().unwrap();
        assert_eq!(report.pages - report.free_pages, 2, "{rows} rows: more than a map and a root");
    }
}
