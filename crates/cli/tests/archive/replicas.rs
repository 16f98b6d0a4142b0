//! `follow` and `promote`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use latchwork::Db;
use rustix::process::Signal;

use crate::proxy::Fate;
use crate::site::{Site, on_both, wait_until_archived};
use crate::support::{Outcome, wait_until};

const HANG: Duration = Duration::from_secs(120);

/// It looks only when its watcher wakes it.
#[track_caller]
fn watch_for(replica: &Db, key: &str, value: &str) {
    let table = replica.table("main").unwrap();
    let mut watcher = table.watch().unwrap();
    while table.get(key).unwrap().as_deref() != Some(value.as_bytes()) {
        assert!(watcher.wait_for(HANG).unwrap(), "{key} never became {value}");
    }
}

#[test]
fn a_replica_follows_refuses_writes_and_takes_a_new_base_under_its_readers() {
    on_both(|site| {
        site.must("put db k 1 --table doomed");
        let (archiver, (follower, replica)) = (site.archiving("db", ""), site.following("replica"));
        site.must("put db k 2");
        watch_for(&replica, "k", "2");
        for write in
            ["put replica k 3", "push replica jobs job", "lock replica name -- true", "archive replica URL"]
        {
            site.run(write).says(2, &["is a replica", "promote"]);
        }
        assert!(site.run("stat replica").ok().contains(&format!("replica of            {}", site.url)));

        [archiver, follower].into_iter().for_each(|process| process.kill());
        let earlier = replica.snapshot().unwrap();
        site.open("db").drop_table("doomed").unwrap();
        for n in 3..6 {
            site.must(&format!("put db k {n}"));
            site.must("archive db URL --once --base-every 1ms --retention 1ms");
        }
        let follower = site.start("follow URL replica");
        watch_for(&replica, "k", "5");
        assert!(
            follower.said().contains("catching up from the base")
                && site.tables("replica") == site.tables("db")
        );
        assert_eq!(earlier.tables().unwrap(), ["doomed", "main"]);
    });
}

#[test]
fn a_follower_waits_for_a_first_base_and_refuses_another_archive() {
    let site = Site::on_directory();
    site.run("follow URL replica").says(2, &["no such directory"]);
    std::fs::create_dir(site.path("archive")).unwrap();
    site.run("follow URL replica --once").says(2, &["holds no base"]);
    let mut follower = site.start("follow URL replica");
    follower.wait_to_hear("holds no base");
    site.must("put db k ours");
    site.must("archive db URL --once");
    wait_until("the replica is made", || site.path("replica").exists());
    follower.signal(Signal::INT);
    assert_eq!(follower.end(), None);
    for n in 0..3 {
        site.must(&format!("put other k {n}"));
        site.must("archive other URL-other --once --base-every 1ms");
    }
    site.run("follow URL-other replica --once").says(2, &["is not the archive that"]);
    assert_eq!(site.run("get replica k").ok(), "ours\n");
}

#[test]
fn a_promotion_takes_every_archived_commit_fences_the_archiver_and_leads_other_replicas() {
    on_both(|site| {
        let db = site.open("db");
        let mut archiver = site.archiving("db", "");
        let ((mut follower, replica), (mut other_follower, other)) =
            (site.following("replica"), site.following("other"));
        let (counter, is_over) = (db.table("main").unwrap(), AtomicBool::new(false));
        let promoted = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    counter.add("n", 1).unwrap();
                    std::thread::sleep(Duration::from_millis(25));
                }
            });
            watch_for(&replica, "begun", &archiver.child.id().to_string());
            let promoted = site.run("promote replica");
            is_over.store(true, SeqCst);
            promoted
        });
        counter.add("n", 1).unwrap();
        assert!(archiver.end() == Some(2) && archiver.said().contains("has been fenced"));
        assert!(
            promoted.stdout().contains(&db.consumers().unwrap()[0].position.to_string()),
            "{}",
            promoted.stderr()
        );
        assert_eq!(follower.end(), Some(0));
        site.run("promote replica").says(2, &["is not a replica"]);
        site.run("archive db URL").says(2, &["promoted"]);
        site.run("promote other").says(2, &["another database has taken over", "--force"]);

        replica.table("main").unwrap().put("writer", "new").unwrap();
        other_follower.wait_to_hear("a new timeline has begun");
        site.must("archive replica URL --once");
        watch_for(&other, "writer", "new");
        assert!(site.tables("other") == site.tables("replica"));
        site.expect_recovery_of("replica");
    });
}

/// Its fence is on its way for so long that the run of that number is written, merged and deleted.
#[test]
fn a_promotion_whose_fence_comes_too_late_loses_nothing() {
    let Some(site) = Site::on_s3() else { return };
    let (db, proxy) = (site.open("db"), site.proxy().unwrap());
    let mut archiver = site.archiving("db", "");
    site.must("follow URL replica --once");
    let (is_held, deletes) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU32::new(0)));
    let (holding, deleted, mut first) = (Arc::clone(&is_held), Arc::clone(&deletes), None);
    proxy.judge_by(move |request| {
        deleted.fetch_add((request.contains("?delete") && holding.load(SeqCst)).into(), SeqCst);
        if request.starts_with("PUT") && request.contains("/runs/") && first.replace(()).is_none() {
            holding.store(true, SeqCst);
            return Fate::Parked;
        }
        Fate::Pass
    });
    let promotion = site.command("promote replica").spawn().unwrap();
    wait_until("the fence is on its way", || is_held.load(SeqCst));
    while deletes.load(SeqCst) == 0 {
        db.table("main").unwrap().add("n", 1).unwrap();
        wait_until_archived(&db);
    }
    wait_until("the merged runs are gone", || site.run("recover URL --verify").0.status.success());
    proxy.state().is_parking_over = true;
    Outcome::of(promotion).ok();
    assert!(site.tables("replica") == site.tables("db"));
    site.must("put db k late");
    assert_eq!(archiver.end(), Some(2));
}

#[test]
fn with_the_store_out_of_reach_only_a_forced_promotion_goes_through() {
    let Some(site) = Site::on_s3() else { return };
    site.must("put db k v");
    site.must("archive db URL --once");
    let (mut follower, replica) = site.following("replica");
    wait_until("it has caught up", || {
        latchwork_archive::replica_status(&replica).unwrap().unwrap().caught_up.is_some()
    });
    site.proxy().unwrap().judge_by(|_| Fate::Forbidden);
    follower.wait_to_hear("retrying");
    site.run("promote replica").says(2, &["403", "--force"]);
    site.run("put replica k w").says(2, &["is a replica"]);
    site.run("promote replica --force").says(0, &["stop the old archiver yourself"]);
    site.run("put replica k w").ok();
    assert_eq!(follower.end(), Some(0));
}

#[test]
fn the_failover_drill_of_the_docs_runs() {
    let page = include_str!("../../../../docs/archive.md");
    let drill = page
        .split_once("## A failover drill")
        .unwrap()
        .1
        .split_once("```sh\n")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0;
    on_both(|site| {
        let script = format!("trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{drill}");
        let outcome = Outcome(
            site.program("timeout")
                .args(["120", "bash", "-eu", "-c", &script])
                .env("URL", &site.url)
                .output()
                .unwrap(),
        );
        assert!(
            outcome.0.status.success() && outcome.stderr().contains("a replica that was promoted"),
            "{}",
            outcome.stderr()
        );
        assert!(outcome.stdout().ends_with("order:1\tpaid\norder:3\tpaid\n"), "{}", outcome.stdout());
    });
}
