//! `check` finds structures whose rows disagree.

use latchwork::testing::rows;
use latchwork::{Db, Table};

use crate::steps::assert_sound;
use crate::support::Site;
use crate::{HOUR, open};

/// Deletes the first of the `rows` with this `prefix`, and expects `check` to say `words`.
fn assert_loss_is_found(rows: fn(&Db) -> Table, prefix: &[u8], words: &str) {
    let site = Site::new();
    let db = open(&site);
    db.queue("q").unwrap().push("job").unwrap();
    db.cache("c").unwrap().set("key", "value", Some(HOUR)).unwrap();
    db.table("t").unwrap().with_ttl(HOUR).unwrap().put("key", "value").unwrap();
    let _held = db.lock("l").unwrap().acquire().unwrap();
    assert_sound(&db);

    let rows = rows(&db);
    rows.delete(rows.prefix(prefix).next_back().unwrap().unwrap().0).unwrap();
    let problems = db.check().unwrap().problems;
    assert!(matches!(&problems[..], [problem] if problem.contains(words)), "{prefix:?}: {problems:?}");
}

#[test]
fn check_reports_each_row_that_a_structure_has_lost() {
    type Rows = fn(&Db) -> Table;
    let (queue, cache): (Rows, Rows) = (|db| rows::of_queue(db, "q"), |db| rows::of_cache(db, "c"));
    assert_loss_is_found(queue, b"j", "has no body");
    assert_loss_is_found(queue, b"r", "stands nowhere");
    assert_loss_is_found(cache, b"d", "deadline that it would miss");
    assert_loss_is_found(cache, b"e", "not as its order lists it");
    assert_loss_is_found(cache, b"o", "its order does not list");
    assert_loss_is_found(cache, b"s", "the cache \"c\"");
    assert_loss_is_found(rows::of_locks, &[u8::MAX], "could be given again");
    assert_loss_is_found(rows::of_deadlines, b"", "not in the index of deadlines");
}
