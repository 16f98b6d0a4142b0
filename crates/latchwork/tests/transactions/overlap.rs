//! A large commit is stopped or killed at each of its stages, and others work around it.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use latchwork::testing::{Fate, TestOptions, arm, checkpoint};
use latchwork::{Db, Durability, Error, Options, Result, Table};

use crate::support::{Child, Site};
use crate::{
    DONE, READY, STOP, assert_sound, listed, once_stopped, open_with, relaxed, resume, stop_at, text,
};

/// Its commits of two keys or more are large, and nothing happens in its background.
fn options() -> Options {
    relaxed().without_threads().most_small_writes(1)
}

fn open(site: &Site) -> (Db, Table) {
    open_with(site, options())
}

/// A wait for a stopped process is an error.
fn open_impatiently(site: &Site) -> (Db, Table) {
    open_with(site, options().timeout(Duration::from_millis(100)))
}

/// A table whose keys `a`, `m` and `z` are 5, and many leaves apart.
fn spread(site: &Site) -> (Db, Table) {
    let (db, table) = open_impatiently(site);
    for side in ["f", "t"] {
        (0..150).for_each(|n| table.put(format!("{side}{n:03}"), [0; 1000]).unwrap());
    }
    ["a", "m", "z"].iter().for_each(|key| table.put(key, "5").unwrap());
    (db, table)
}

fn ends(table: &Table) -> [String; 2] {
    ["a", "z"].map(|key| text(table.get(key).unwrap()))
}

/// Sets `a` and `z`, after reading `guard` if there is one.
fn set_ends(db: &Db, table: &Table, guard: Option<&str>, value: &str) -> Result<()> {
    let mut tx = db.begin()?;
    guard.map(|guard| tx.get(table, guard)).transpose()?;
    ["a", "z"].iter().try_for_each(|key| tx.put(table, key, value))?;
    tx.commit()
}

/// Where an owner can be stopped holding no page, and whether it has read `m`.
#[derive(Clone, Copy, PartialEq, Debug)]
enum Stage {
    HalfWritten,
    Written,
    WrittenAfterReading,
    Validating,
    Committed,
    HalfStamped,
}
use Stage::{Committed, HalfStamped, HalfWritten, Validating, Written, WrittenAfterReading};

const STAGES: [(Stage, &str, u64); 6] = [
    (HalfWritten, "large.leaf_written", 0),
    (Written, "large.leaf_written", 1),
    (WrittenAfterReading, "large.leaf_written", 1),
    (Validating, "large.validating", 0),
    (Committed, "large.committed", 0),
    (HalfStamped, "large.leaf_resolved", 0),
];
const CONFLICTED: u64 = 5;

/// A process that is setting `a` and `z` to 100.
fn stopped_at(site: &Site, stage: Stage) -> Child {
    once_stopped(site.spawn(stage as u64, |site, stage| {
        let ((db, table), (stage, point, passes)) = (open(site), STAGES[stage as usize]);
        arm(point, passes, Fate::Stop);
        match set_ends(&db, &table, [WrittenAfterReading, Validating].contains(&stage).then_some("m"), "100")
        {
            Err(Error::Conflict) => site.counter(CONFLICTED).store(1, SeqCst),
            other => other.unwrap(),
        }
    }))
}

fn has_conflicted(site: &Site) -> bool {
    site.counter(CONFLICTED).load(SeqCst) == 1
}

#[test]
fn a_stopped_large_commit_holds_up_nobody_who_leaves_its_keys_alone() {
    for (stage, ..) in STAGES {
        let site = Site::new();
        let (db, table) = spread(&site);
        let owner = stopped_at(&site, stage);
        // These share its leaves, and split them.
        db.transact(|tx| (0..40).try_for_each(|n| tx.put(&table, format!("a{n}"), [1; 900]))).unwrap();
        assert_eq!(table.add("zz", 1).unwrap(), 1);
        let other = db.table("other").unwrap();
        other.put("big", vec![1; 3 << 20]).unwrap();
        assert!(db.drop_table("other").unwrap());
        db.reclaim().unwrap();
        // Only a reader of its keys waits, and only for an outcome.
        if stage != Validating {
            assert_eq!(table.delete_range("f".."g").unwrap(), 150);
            assert_sound(&db);
            db.backup(site.path("copy")).unwrap();
            let copy = Db::open(site.path("copy")).unwrap();
            assert_eq!(ends(&copy.table("t").unwrap()), ends(&table));
        }
        resume(owner);
        assert_eq!(ends(&table), ["100"; 2], "{stage:?}");
        assert_sound(&db);
    }
}

#[test]
fn a_write_to_one_of_its_keys_is_before_it_until_it_has_a_position() {
    for (stage, ..) in STAGES {
        let site = Site::new();
        let (db, table) = spread(&site);
        let owner = stopped_at(&site, stage);
        let (sum, last) =
            (table.add("a", 1), if matches!(stage, Committed | HalfStamped) { "101" } else { "100" });
        match stage {
            Validating => assert!(matches!(sum, Err(Error::Timeout { .. })), "{sum:?}"),
            Committed | HalfStamped => assert_eq!(sum.unwrap(), 101),
            _ => assert_eq!(sum.unwrap(), 6),
        }
        resume(owner);
        assert_eq!(ends(&table), [last, "100"], "{stage:?}");
        assert_sound(&db);
    }
}

#[test]
fn a_small_commit_that_stepped_over_it_looks_again() {
    let site = Site::new();
    let (_db, table) = spread(&site);
    let owner = once_stopped(site.spawn(0, |site, _| {
        let (db, table) = open(site);
        arm("large.leaf_written", 1, Fate::Stop);
        let mut tx = db.begin().unwrap();
        ["m", "z"].iter().for_each(|key| tx.put(&table, key, "100").unwrap());
        tx.commit().unwrap();
    }));
    let adder = once_stopped(site.spawn(0, |site, _| {
        let (_db, table) = open(site);
        stop_at("mtr.marked");
        assert_eq!(table.add("m", 1).unwrap(), 101);
    }));
    let before = table.with_durability(Durability::Relaxed);
    owner.signal(libc::SIGCONT);
    // It commits, and then waits to stamp the leaf that the adder holds.
    crate::wait_until("the large commit counts", || before.get("z").is_ok_and(|value| text(value) == "100"));
    resume(adder);
    owner.finish();
    assert_eq!(text(table.get("m").unwrap()), "101");
}

#[test]
fn large_commits_to_the_same_keys_pass_each_other() {
    for (stage, last) in [(HalfWritten, "100"), (Written, "100"), (Committed, "200"), (HalfStamped, "200")] {
        let site = Site::new();
        let (db, table) = spread(&site);
        let owner = stopped_at(&site, stage);
        let before = db.snapshot().unwrap();
        set_ends(&db, &table, None, "200").unwrap();
        let between = db.snapshot().unwrap();
        resume(owner);
        assert_eq!(ends(&table), [last; 2], "{stage:?}");
        for key in ["a", "z"] {
            assert_eq!(text(before.get(&table, key).unwrap()), if last == "100" { "5" } else { "100" });
            assert_eq!(text(between.get(&table, key).unwrap()), "200");
        }
        assert_sound(&db);
    }
}

#[test]
fn many_large_commits_take_turns_at_a_key_whose_versions_fill_a_leaf() {
    for (key_len, value_len) in [(1, 2000), (2000, 20), (1000, 1000)] {
        let site = Site::new();
        let (db, table) = open(&site);
        let keys: Vec<_> = (0..4u8).map(|last| [vec![b'k'; key_len - 1], vec![last]].concat()).collect();
        let write = |fill: u8| {
            for _ in 0..60 {
                let mut tx = db.begin().unwrap();
                keys.iter().for_each(|key| tx.put(&table, key, vec![fill; value_len]).unwrap());
                tx.commit().unwrap();
                let values: Vec<_> = table.iter().map(|entry| entry.unwrap().1).collect();
                assert!(values.len() == 4 && values.iter().all(|value| *value == values[0]));
            }
        };
        std::thread::scope(|scope| (0..12).for_each(|fill| _ = scope.spawn(move || write(fill))));
        assert_sound(&db);
    }
}

#[test]
fn a_change_to_what_it_read_conflicts_only_before_its_position() {
    let changes: [fn(&Db, &Table); 3] = [
        |_, table| table.put("m", "6").unwrap(),
        |_, table| table.delete("m").unwrap(),
        |_, table| assert!(table.delete_range("b".."y").unwrap() > 300),
    ];
    for (stage, change) in
        [WrittenAfterReading, Validating].into_iter().flat_map(|it| changes.map(|change| (it, change)))
    {
        let site = Site::new();
        let (db, table) = spread(&site);
        let owner = stopped_at(&site, stage);
        change(&db, &table);
        db.reclaim().unwrap();
        resume(owner);
        assert_eq!(has_conflicted(&site), stage == WrittenAfterReading);
        assert_eq!(ends(&table), [if stage == Validating { "100" } else { "5" }; 2]);
        assert_sound(&db);
    }
}

#[test]
fn a_version_that_conflicts_is_kept_until_it_has_validated() {
    let site = Site::new();
    let (db, table) = spread(&site);
    let owner = once_stopped(site.spawn(0, |site, _| {
        let (db, table) = open(site);
        arm("large.leaf_written", 1, Fate::Stop);
        arm("large.validating", 0, Fate::Stop);
        assert!(matches!(set_ends(&db, &table, Some("m"), "100"), Err(Error::Conflict)));
    }));
    table.put("m", "before its position").unwrap();
    owner.signal(libc::SIGCONT);
    crate::wait_until("it has a position", || table.get("a").is_err());
    // Enough to have the leaf pruned again and again.
    (0..200).for_each(|_| table.put("m", [7; 1000]).unwrap());
    resume(once_stopped(owner));
    assert_eq!(ends(&table), ["5"; 2]);
    assert_sound(&db);
}

#[test]
fn a_get_that_a_range_tombstone_overtakes_finds_no_older_version() {
    let site = Site::new();
    let (db, table) = spread(&site);
    let _keeps_the_old_value = db.snapshot().unwrap();
    table.put("m", "newer").unwrap();
    let reader = once_stopped(site.spawn(0, |site, _| {
        let (_db, table) = open(site);
        stop_at("lookup.descending");
        assert_eq!(table.get("m").unwrap(), None);
    }));
    table.clear().unwrap();
    (0..2).for_each(|_| db.reclaim().unwrap());
    resume(reader);
}

#[test]
fn a_durable_delete_of_nothing_syncs_the_large_commit_that_left_it_nothing() {
    let site = Site::new();
    let (_db, _) = spread(&site);
    let (db, table) = open(&site);
    let owner = once_stopped(site.spawn(0, |site, _| {
        let (db, table) = open(site);
        let mut tx = db.begin().unwrap();
        assert_eq!(tx.delete_range(&table, .."g").unwrap(), 151);
        stop_at("large.validating");
        tx.commit().unwrap();
        std::mem::forget((db, table));
    }));
    let mut tx = db.begin().unwrap();
    tx.set_durability(Durability::Durable);
    db.sync().unwrap();
    resume(owner);
    assert_eq!(tx.delete_range(&table, .."g").unwrap(), 0);
    tx.commit().unwrap();
    // The files alone, as after a power cut.
    crate::support::files::copy(&site.path("db"), &site.path("copy"));
    assert_eq!(Db::open(site.path("copy")).unwrap().table("t").unwrap().get("a").unwrap(), None);
}

#[test]
fn a_relaxed_range_delete_counts_a_durable_commits_row_only_once_that_is_on_disk() {
    let site = Site::new();
    let (db, table) = open(&site);
    table.put("z", "").unwrap();
    db.sync().unwrap();
    let owner = once_stopped(site.spawn(0, |site, _| {
        let (db, table) = open_with(site, Options::new().without_threads());
        stop_at("commit.installed");
        set_ends(&db, &table, None, "100").unwrap();
    }));
    assert_eq!(table.delete_range(.."b").unwrap(), 1);
    // The files alone, as after a power cut.
    crate::support::files::copy(&site.path("db"), &site.path("copy"));
    assert_eq!(text(Db::open(site.path("copy")).unwrap().table("t").unwrap().get("z").unwrap()), "100");
    resume(owner);
}

#[test]
fn a_drop_takes_its_rows_only_if_it_has_a_position() {
    for (stage, ..) in STAGES.into_iter().filter(|(stage, ..)| *stage != WrittenAfterReading) {
        let site = Site::new();
        let (db, table) = spread(&site);
        let owner = stopped_at(&site, stage);
        match db.drop_table("t") {
            // Its first leaves are read, to see whether the table is small.
            Err(Error::Timeout { .. }) if stage == Validating => continue,
            dropped => assert!(dropped.unwrap()),
        }
        db.reclaim().unwrap();
        resume(owner);
        let is_after_drop = matches!(stage, HalfWritten | Written);
        for _ in ["before vacuum", "after"] {
            assert_eq!(listed(table.iter()), if is_after_drop { "a=100 z=100" } else { "" }, "{stage:?}");
            assert_eq!(db.tables().unwrap().len(), usize::from(is_after_drop));
            db.reclaim().unwrap();
        }
        assert_sound(&db);
    }
}

#[test]
fn a_put_that_a_drop_overtakes_lists_its_table_again() {
    let site = Site::new();
    let (db, table) = spread(&site);
    let writer = once_stopped(site.spawn(0, |site, _| {
        let (_db, table) = open(site);
        stop_at("mtr.marked");
        table.put("t000", "late").unwrap();
    }));
    assert!(db.drop_table("t").unwrap());
    resume(writer);
    assert_eq!((db.tables().unwrap(), listed(table.iter())), (vec!["t".into()], "t000=late".into()));
}

#[test]
fn the_outcome_of_a_dead_owners_commit_never_changes() {
    let deaths = [
        ("large.begun", false),
        ("large.leaf_written", false),
        ("large.ordering", false),
        ("large.ordered", false),
        ("large.validating", false),
        ("large.decided", true),
        ("large.committed", true),
        ("large.leaf_resolved", true),
        ("large.resolved", true),
    ];
    for (index, has_read, has_survivor) in (0..4 * deaths.len()).map(|n| (n / 4, n & 1 == 1, n & 2 == 2)) {
        let (point, counts) = deaths[index];
        if !has_read && ["large.validating", "large.decided"].contains(&point) {
            continue;
        }
        let site = Site::new();
        let survivor = Some(spread(&site)).filter(|_| has_survivor);
        std::fs::write(site.path("point"), point).unwrap();
        site.spawn(has_read.into(), |site, has_read| {
            let (db, table) = open(site);
            arm(&std::fs::read_to_string(site.path("point")).unwrap(), 0, Fate::Kill);
            set_ends(&db, &table, (has_read == 1).then_some("m"), "100").unwrap();
        })
        .expect_killed();
        // One that has read nothing commits as it takes its position.
        let expected = [if counts || !has_read && point == "large.ordered" { "100" } else { "5" }; 2];
        let (db, table) = survivor.unwrap_or_else(|| open(&site));
        let afterwards: [&dyn Fn(); 4] = [
            &|| {},
            &|| db.table("other").unwrap().put("unrelated", "").unwrap(),
            &|| checkpoint(&db).unwrap(),
            &|| db.reclaim().unwrap(),
        ];
        for event in afterwards {
            event();
            assert_eq!(ends(&table), expected, "{point}, has read: {has_read}");
            assert_eq!(text(table.first().unwrap().map(|(_, value)| value)), expected[0]);
            assert_sound(&db);
        }
    }
}

#[test]
fn a_small_commit_never_acts_on_the_version_of_one_that_dies() {
    let site = Site::new();
    let (db, table) = spread(&site);
    site.spawn(0, |site, _| {
        let (db, table) = open(site);
        arm("large.leaf_written", 1, Fate::Kill);
        set_ends(&db, &table, None, &i64::MAX.to_string()).unwrap();
    })
    .expect_killed();
    assert_eq!(table.add("a", 1).unwrap(), 6);
    assert!(table.compare_and_swap("z", Some(b"5"), None).unwrap());
    db.reclaim().unwrap();
    assert_eq!(ends(&table), ["6", "none"]);
}

#[test]
fn a_commit_under_way_holds_back_neither_the_redo_point_nor_a_recovery() {
    for stage in [Written, Validating, Committed, HalfStamped] {
        let site = Site::new();
        let (db, _) = spread(&site);
        let owner = stopped_at(&site, stage);
        checkpoint(&db).unwrap();
        assert_eq!(db.stats().unwrap().log_since_checkpoint, 0);
        // The files alone, as after a power cut.
        crate::support::files::copy(&site.path("db"), &site.path("copy"));
        owner.kill();
        let copy = options().open(site.path("copy")).unwrap();
        for _ in ["before vacuum", "after"] {
            let expected = if matches!(stage, Committed | HalfStamped) { "100" } else { "5" };
            assert_eq!(ends(&copy.table("t").unwrap()), [expected; 2], "{stage:?}");
            assert_sound(&copy);
            copy.reclaim().unwrap();
        }
    }
}

#[test]
fn only_writers_to_what_it_read_defer_to_a_transaction_that_has_the_turn() {
    let site = Site::new();
    let (db, table) = spread(&site);
    let holder = site.spawn(0, |site, _| {
        let ((db, table), mut attempts) = (open(site), 0);
        db.transact(|tx| {
            tx.get(&table, "a")?;
            tx.get(&table, "z")?;
            assert_eq!(tx.range(&table, "f010".."f020").count(), 10);
            attempts += 1;
            // Each attempt outlasts its budget, which so grows to seconds.
            if attempts <= 14 {
                std::thread::scope(|scope| scope.spawn(|| table.put("a", "theirs")).join().unwrap())?;
            } else if DONE.get(site) == 0 {
                READY.add(site, 1);
                STOP.wait_for(site, 1);
                DONE.add(site, 1);
            }
            tx.put(&table, "result", "")
        })
        .unwrap();
    });
    READY.wait_for(&site, 1);
    let deferrals = || db.stats().unwrap().waits.iter().find(|group| group.name == "turn").unwrap().waits;
    let before = deferrals();
    ["m", "f009", "f021", "zz"].iter().for_each(|key| table.put(key, "").unwrap());
    db.table("other").unwrap().put("a", "").unwrap();
    assert_eq!(table.delete_range("zz"..).unwrap(), 1);
    assert_eq!(deferrals(), before);
    ["z", "f015"].iter().for_each(|key| table.put(key, "").unwrap());
    assert_eq!(deferrals(), before + 2);
    STOP.add(&site, 1);
    holder.finish();
}
