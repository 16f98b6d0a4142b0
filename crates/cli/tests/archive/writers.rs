//! Two archivers, or two databases, on one URL never mix their histories.

use rustix::process::Signal;

use crate::site::{Site, on_both};
use crate::support::{Outcome, pairs};

#[test]
fn a_second_archiver_or_another_database_is_refused_and_fences_nobody() {
    on_both(|site| {
        site.must("put db k ours");
        site.must("put other k theirs");
        let mut archiver = site.archiving("db", "");
        site.run("archive other URL").says(2, &["another database", "--take-over"]);
        assert_eq!(site.open("other").consumers().unwrap(), []);
        if site.proxy().is_none() {
            site.run("archive db URL/").says(2, &[&format!("process {} is archiving", archiver.child.id())]);
        }
        site.must("put db k still");
        crate::site::wait_until_archived(&site.open("db"));
        site.expect_recovery_of("db");

        site.must("archive other URL --once --take-over");
        site.must("put db k too-late");
        assert!(archiver.end() == Some(2) && archiver.said().contains("has been fenced"));
        site.expect_recovery_of("other");
    });
}

#[test]
fn of_databases_that_race_for_an_empty_archive_one_wins() {
    on_both(|site| {
        let names = ["a", "b", "c", "d"];
        names.iter().for_each(|db| _ = site.must(&format!("put {db} k {db}")));
        let racers = names.map(|db| site.command(&format!("archive {db} URL --once")).spawn().unwrap());
        let winners = Vec::from_iter(
            names.into_iter().zip(racers.map(Outcome::of)).filter(|(_, it)| it.0.status.success()),
        );
        let [(winner, _)] = winners[..] else { panic!("{} winners", winners.len()) };
        site.expect_recovery_of(winner);
    });
}

/// The twin's commits have the same sizes, and so the same offsets.
#[test]
fn a_copy_that_has_gone_its_own_way_is_refused() {
    let site = Site::on_directory();
    site.must("put db k 0");
    site.shell("cp -a db early").ok();
    site.must("archive db URL --once --max-bytes 1M");
    site.shell(
        "cp -a db twin; cp -a db rolled-back; cp -a db behind; latchwork put db k 1; latchwork put twin k 2",
    )
    .ok();
    site.must("archive db URL --once");
    for copy in ["early", "behind"] {
        site.run_piped(&format!("put {copy} large"), vec![0; 3 << 20]).ok();
    }
    site.shell("cp -a twin longer; for n in 1 2 3 4 5 6 7 8 9; do latchwork put longer k $n; done").ok();
    for copy in ["twin", "longer", "rolled-back", "early", "behind"] {
        site.run(&format!("archive {copy} URL --once")).says(2, &["copy", "--take-over"]);
    }
    site.expect_recovery_of("db");

    let end = site.listed()["stretches"][0]["to"]["position"].as_str().unwrap().to_owned();
    site.must("archive rolled-back URL --once --take-over");
    site.shell("for n in 1 2 3 4 5 6 7 8 9; do latchwork put rolled-back k $n; done").ok();
    site.must("archive rolled-back URL --once");
    site.must(&format!("recover URL old --at {end}"));
    assert_eq!(site.rows("old"), pairs(&[("k", "1")]));
    site.run("archive db URL --once").says(2, &["--take-over"]);
}

/// Its other consumer keeps the history's name in use.
#[test]
fn a_position_that_a_rolled_back_database_uses_again_is_never_taken_for_the_other() {
    let site = Site::on_directory();
    site.must("put db k 0");
    site.must("changes db --consumer other --no-wait");
    site.must("archive db URL --once");
    site.shell("cp -a db rolled-back; for n in $(seq 40); do latchwork put db k $n; done").ok();
    site.must("archive db URL --once");
    let end = site.listed()["stretches"][0]["to"].clone();
    let [position, time] = ["position", "time"].map(|field| end[field].as_str().unwrap());

    site.must("archive rolled-back URL --once --take-over");
    site.must(&format!("recover URL by-position --at {position}"));
    assert_eq!(site.rows("by-position"), pairs(&[("k", "40")]));

    site.run_piped("put rolled-back large", vec![0; 1 << 20]).ok();
    site.must("archive rolled-back URL --once");
    site.run(&format!("recover URL unsure --at {position}")).says(2, &["both have", "give a time"]);
    site.must(&format!("recover URL by-time --at {time}"));
    assert_eq!(site.rows("by-time"), pairs(&[("k", "40")]));
}

/// The original logs much that is no commit before its base, where the copy then has commits.
#[test]
fn a_copy_that_has_every_archived_commit_goes_on_with_the_timeline() {
    let site = Site::on_directory();
    site.must("put db k 0");
    site.must("archive db URL --once");
    site.must("put db k 1");
    // Its lock makes the last commit, and is not raised again while this stays attached.
    let db = site.open("db");
    site.must("archive db URL --once");
    db.reclaim().unwrap();
    site.shell("cp -a db copy").ok();
    (0..50).for_each(|_| drop(db.lock("busy").unwrap().acquire().unwrap()));
    assert!(site.must("archive db URL --once --base-every 1ms").contains("took a base"));
    site.must("put copy k 2");
    assert_eq!(site.must("archive copy URL --once"), "");
    site.expect_recovery_of("copy");
}

#[test]
fn an_archiver_that_was_paused_is_still_fenced_after_retention_has_passed() {
    on_both(|site| {
        site.must("put db k old");
        let mut paused = site.archiving("db", "");
        paused.signal(Signal::STOP);
        for n in 0..3 {
            site.must(&format!("put new k {n}"));
            site.must("archive new URL --once --take-over --base-every 1ms --retention 1ms");
        }
        paused.signal(Signal::CONT);
        site.must("put db k late");
        assert!(paused.end() == Some(2) && paused.said().contains("has been fenced"));
        site.must("recover URL --verify");
        site.expect_recovery_of("new");
    });
}
