//! `recover`: the latest state, and any earlier one.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use latchwork::Ttl;
use latchwork_archive::format_time;
use rustix::process::Signal;

use crate::site::{Site, on_both};
use crate::support::{Outcome, pairs, peak_private_memory};

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_recovery_to_the_second_before_a_drop_has_the_table() {
    on_both(|site| {
        let db = site.open("db");
        let mut archiver = site.archiving("db", "");
        let orders = db.table("orders").unwrap();
        (0..1000u32).for_each(|id| {
            orders.with_durability(latchwork::Durability::Relaxed).put(id.to_be_bytes(), [1; 300]).unwrap()
        });
        let before = site.tables("db");
        std::thread::sleep(Duration::from_millis(1100));
        db.drop_table("orders").unwrap();
        let dropped_at = SystemTime::now();
        db.table("main").unwrap().put("after", "").unwrap();
        // It ships what is left.
        archiver.signal(Signal::TERM);
        assert_eq!(archiver.end(), None);

        site.expect_recovery_of("db");
        site.must(&format!("recover URL before --at {}", format_time(dropped_at - Duration::from_secs(1))));
        assert!(before["orders"].len() == 1000 && site.tables("before") == before);
        site.run("put before it is-writable").ok();
    });
}

#[test]
fn each_position_and_each_time_of_a_commit_gives_the_state_after_it() {
    let site = Site::on_directory();
    site.must("put db n 0");
    site.must("changes db --consumer c --no-wait");
    for n in 1..=6 {
        // Two commits to a run, and a base for each.
        if n % 2 == 1 {
            site.must("archive db URL --once --base-every 1ms");
        }
        site.must(&format!("put db n {n}"));
    }
    site.must("archive db URL --once");
    let printed = site.run("changes db --consumer c --no-wait").ok();
    let commits = printed
        .lines()
        .skip(1)
        .step_by(2)
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    for (n, commit) in (1..).zip(commits) {
        for at in [&commit["position"], &commit["time"]].map(|at| at.as_str().unwrap()) {
            site.run(&format!("recover URL at --at {at}")).ok();
            assert_eq!(site.rows("at"), pairs(&[("n", &n.to_string())]));
            site.remove("at");
        }
    }
    let listed = site.listed();
    let [stretch] = &listed["stretches"].as_array().unwrap()[..] else { panic!("{listed}") };
    assert_eq!(stretch["bases"].as_array().unwrap().len(), 3);
    for (end, n) in [("from", "0"), ("to", "6")] {
        let time = stretch[end]["time"].as_str().unwrap();
        assert!(site.run("recover URL --list").ok().contains(time));
        // As the clock on the wall had it, in a zone without summer time.
        let local =
            chrono::DateTime::parse_from_rfc3339(time).unwrap().naive_utc() + chrono::TimeDelta::hours(9);
        Outcome(
            site.command(&format!("recover URL {end} --at"))
                .arg(local.to_string())
                .env("TZ", "JST-9")
                .output()
                .unwrap(),
        )
        .ok();
        assert_eq!(site.rows(end), pairs(&[("n", n)]));
    }
    let history = stretch["to"]["position"].as_str().unwrap().split_once(':').unwrap().0;
    for at in [
        "2020-01-01T00:00:00Z",
        "1950-01-01T00:00:00Z",
        &format!("{history}:99999999"),
        "0000000000000001:800",
    ] {
        site.run(&format!("recover URL none --at {at}")).says(2, &["does not have", "--list"]);
    }
    assert!(site.run("recover URL none --at tuesday").stderr().contains("expected a time"));
    assert!(!site.path("none").exists() && !site.path("none.latchwork-partial").exists());
}

#[test]
fn queues_caches_and_deadlines_arrive_but_locks_and_claims_do_not_hold() {
    on_both(|site| {
        let db = site.open("db");
        let (queue, cache) = (db.queue("jobs").unwrap(), db.cache("pages").unwrap());
        let mut held = Vec::new();
        // Once in the base, and once in runs.
        for round in ["base", "runs"] {
            db.table("sessions").unwrap().with_ttl(HOUR).unwrap().put(round, "").unwrap();
            db.table("large").unwrap().put(round, round.repeat(2_500_000)).unwrap();
            cache.set(round, "page", Some(HOUR)).unwrap();
            queue.new_job(round).delay(HOUR).push().and_then(|_| queue.push(round)).unwrap();
            held.push((queue.claim().unwrap(), db.lock(round).unwrap().acquire().unwrap()));
            site.must("archive db URL --once");
        }
        site.expect_recovery_of("db");
        site.must("recover URL copy");
        let copy = site.open("copy");
        let (queue, cache) = (copy.queue("jobs").unwrap(), copy.cache("pages").unwrap());
        for (round, (_, lock)) in ["base", "runs"].into_iter().zip(&held) {
            assert!(matches!(
                [copy.table("sessions").unwrap().ttl(round).unwrap(), cache.ttl(round).unwrap()],
                [Ttl::Left(_), Ttl::Left(_)]
            ));
            let job = queue.claim_for(Duration::ZERO).unwrap().unwrap();
            assert_eq!(job.value(), round.as_bytes());
            job.ack().unwrap();
            assert!(
                copy.lock(round).unwrap().acquire_for(Duration::ZERO).unwrap().unwrap().fence()
                    > lock.fence()
            );
        }
        assert_eq!((queue.stats().unwrap().delayed, copy.consumers().unwrap()), (2, vec![]));
    });
}

#[test]
fn nothing_is_ever_overwritten_but_an_empty_directory() {
    let site = Site::on_directory();
    site.must("put db k archived");
    site.must("archive db URL --once");
    site.must("put db k newer");
    site.shell("echo precious >file; mkdir full kept; cp file full; cp file kept; ln -s nowhere link; ln -s kept trap.latchwork-partial").ok();
    for name in ["db", "file", "full", "link", "trap", "."] {
        for command in ["recover", "follow --once"] {
            site.run(&format!("{command} URL {name}")).says(2, &[]);
        }
    }
    assert_eq!(
        site.shell("cat file full/* kept/*; latchwork get db k").ok(),
        "precious\n".repeat(3) + "newer\n"
    );
    site.shell("mkdir -m 700 empty; mkdir empty.latchwork-partial; echo left >empty.latchwork-partial/data")
        .ok();
    site.must("recover URL empty");
    assert_eq!(site.rows("empty"), pairs(&[("k", "archived")]));
    assert_eq!(site.path("empty").metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

/// It has every kind of object and of entry, and a second timeline. It is never made again.
#[test]
fn an_archive_of_format_version_1_is_recovered() {
    let site = Site::on_directory();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/archive/v1.tar.gz");
    assert!(
        site.shell(&format!("tar -xzf {fixture}; sha256sum {fixture}"))
            .ok()
            .starts_with("21809ef3081d3446dfe453b3d7fc3c5427126aad42e7acb5cb3cc756a6eb72e1")
    );
    site.run("recover URL --verify").ok();
    let end_of_first = site.listed()["stretches"][0]["to"]["position"].as_str().unwrap().to_owned();
    site.must(&format!("recover URL first --at {end_of_first}"));
    site.must("recover URL latest");
    for (db, rows) in
        [("first", &[("count", "100"), ("timed", "1")][..]), ("latest", &[("count", "101"), ("timed", "1")])]
    {
        assert_eq!(site.rows(db), pairs(rows));
        assert_eq!(site.tables(db)["large"][&b"k"[..]], vec![0; 5 << 20]);
        let db = site.open(db);
        assert_eq!(db.tables().unwrap(), ["large", "main", "ranged"]);
        assert_eq!(db.queue("jobs").unwrap().claim().unwrap().value(), b"job");
        assert_eq!(db.cache("pages").unwrap().get("k").unwrap().unwrap(), b"page");
    }
}

/// Both fill what is merged into the base. Then one has a commit that must be streamed, and one short rows with deadlines.
#[test]
fn a_recovery_takes_under_200_mb_of_private_memory_whatever_the_commits() {
    for has_deadlines in [false, true] {
        let (site, mut keys) =
            (Site::on_directory(), (0u64..).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        let db = site.open("db");
        let (plain, expiring) =
            (db.table("plain").unwrap(), db.table("expiring").unwrap().with_ttl(HOUR).unwrap());
        site.must("archive db URL --once");
        let mut write = |table, commits: usize, rows: usize, value: &[u8]| {
            for _ in 0..commits {
                let keys = Vec::from_iter(keys.by_ref().take(crate::sized(rows / 100, rows)));
                db.transact(|tx| keys.iter().try_for_each(|key| tx.put(table, key.to_be_bytes(), value)))
                    .unwrap();
            }
        };
        write(&plain, 143, 1000, &[1; 1000]);
        match has_deadlines {
            true => write(&expiring, 300, 10_000, b""),
            false => write(&plain, 1, 40_000, &[2; 1000]),
        }
        site.must("archive db URL --once");
        let peak = peak_private_memory(vec![site.command("recover URL copy").spawn().unwrap()]);
        println!("peak private memory: {peak} bytes");
        assert!(peak < 200_000_000 && site.tables("copy") == site.tables("db"));
    }
}
