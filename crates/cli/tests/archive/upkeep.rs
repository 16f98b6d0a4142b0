//! Merging, compression, new bases and retention.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use crate::proxy::Fate;
use crate::site::{Site, on_both, wait_until_archived};
use crate::support::wait_until;

#[test]
fn small_runs_are_merged_under_a_follower_and_every_commit_stays() {
    on_both(|site| {
        let db = site.open("db");
        let (_archiver, (follower, replica)) = (site.archiving("db", ""), site.following("replica"));
        let (table, mut tenth) = (db.table("main").unwrap(), None);
        for n in 1..=135 {
            table.put("n", n.to_string().repeat(20_000)).unwrap();
            wait_until_archived(&db);
            tenth = tenth.or((n == 10).then(|| db.consumers().unwrap()[0].position));
        }
        wait_until("the replica has it", || {
            replica.table("main").unwrap().get("n").unwrap() == table.get("n").unwrap()
        });
        if site.proxy().is_none() {
            wait_until("the first block is merged", || site.objects("runs").len() < 90);
            let bytes: u64 =
                site.objects("runs").iter().filter_map(|run| run.metadata().ok()).map(|run| run.len()).sum();
            assert!(bytes < 100_000, "{bytes} bytes for 6 MB of repeats");
        }
        site.must(&format!("recover URL tenth --at {}", tenth.unwrap()));
        assert_eq!(site.run("get tenth n").ok(), "10".repeat(20_000) + "\n");
        site.expect_recovery_of("db");
        assert_eq!(follower.said(), "");
    });
}

#[test]
fn what_is_past_retention_goes_and_what_is_within_it_stays() {
    let site = Site::on_directory();
    let commit_and_archive = |n: u32, retention: &str| {
        site.open("db").table("main").unwrap().put("n", vec![n as u8; 5 << 20]).unwrap();
        site.must(&format!("archive db URL --once --base-every 1ms --retention {retention}"));
        site.listed()["stretches"][0]["bases"].as_array().unwrap().len()
    };
    assert_eq!([1, 2, 3].map(|n| commit_and_archive(n, "1h")), [1, 2, 3]);
    // Files that are not the archive's, a dead process's draft, and the part of a base that was never finished.
    site.shell("cd archive; touch -d yesterday 'runs/notes#1' 'runs/000000000099-000000000099#1' base-parts/000000000002-0000000000000001-00000000").ok();
    std::thread::sleep(Duration::from_millis(2));
    assert_eq!(commit_and_archive(4, "1ms"), 1);
    assert_eq!(
        [site.objects("bases").len(), site.objects("base-parts").len(), site.objects("run-parts").len()],
        [1, 2, 0]
    );
    // The four fences, the run before the base, and the user's file.
    assert_eq!(site.objects("runs").len(), 6, "{:?}", site.objects("runs"));
    assert!(site.path("archive/runs/notes#1").exists());
    site.run("recover URL --verify").ok();
    site.expect_recovery_of("db");
}

#[test]
fn an_archiver_that_has_fallen_behind_says_so_and_begins_a_new_timeline() {
    let site = Site::on_directory();
    site.must("put db k before");
    site.must("archive db URL --once --max-bytes 1M");
    site.run_piped("put db large", vec![0; 3 << 20]).ok();
    assert!(site.run("stat db").ok().contains("has fallen behind, and must start again; NOT RUNNING"));
    assert!(site.must("archive db URL --once").contains("fell behind"));
    assert_eq!(site.listed()["stretches"].as_array().unwrap().len(), 2);
    site.expect_recovery_of("db");
}

/// Replayed over the base, it would take a replica's readers back in time.
#[test]
fn a_commit_that_is_in_a_base_and_in_a_later_run_is_passed_over() {
    let Some(site) = Site::on_s3() else { return };
    let proxy = site.proxy().unwrap();
    site.must("put db k 0");
    site.must("archive db URL --once");
    site.must("put db k 1");
    let [runs, parts_read] = <[Arc<AtomicU32>; 2]>::default();
    let counts = [&runs, &parts_read].map(Arc::clone);
    proxy.judge_by(move |request| {
        counts[1].fetch_add((request.starts_with("GET") && request.contains("/run-parts/")).into(), SeqCst);
        // The first is the fence. The base is taken once the second is written.
        let is_run = request.starts_with("PUT") && request.contains("/runs/");
        if is_run && counts[0].fetch_add(1, SeqCst) == 1 { Fate::Parked } else { Fate::Pass }
    });
    let mut archiver = site.start("archive db URL --once --base-every 1ms");
    wait_until("it ships a run", || runs.load(SeqCst) == 2);
    site.run_piped("put db large", vec![0; 5 << 20]).ok();
    proxy.state().is_parking_over = true;
    assert!(archiver.end() == Some(0) && archiver.said().contains("took a base"));
    site.expect_recovery_of("db");
    assert_eq!(parts_read.load(SeqCst), 0);
}
