//! What the commands ask of a store, and what they do when it fails them.

use std::time::Duration;

use crate::minio::{KEY_ID, SECRET};
use crate::proxy::Fate;
use crate::site::{Site, wait_until_archived};
use crate::support::{Outcome, wait_until};

#[test]
fn an_idle_archiver_makes_no_request_and_one_in_an_outage_says_so_and_shows_its_lag() {
    let Some(site) = Site::on_s3() else { return };
    let (db, proxy) = (site.open("db"), site.proxy().unwrap());
    let mut archiver = site.archiving("db", "--retention 100ms");
    let is_quiet_for = |time| {
        let before = proxy.state().requests;
        // Locks are no commits of the archive's.
        drop(db.lock("busy").unwrap().acquire().unwrap());
        std::thread::sleep(time);
        proxy.state().requests == before
    };
    wait_until("it has tidied up", || is_quiet_for(Duration::from_secs(1)));
    assert!(is_quiet_for(Duration::from_secs(1)));
    assert!(site.run("stat db").ok().contains(&format!(
        "{}: up to date; process {}",
        site.url,
        archiver.child.id()
    )));

    for outage in [Fate::Dropped, Fate::Forbidden] {
        std::fs::write(&archiver.log, "").unwrap();
        proxy.judge_by(move |_| outage);
        db.table("main").unwrap().add("n", 1).unwrap();
        archiver.wait_to_hear("retrying");
        let lag = || site.stat()["consumers"][0]["lag"].as_f64().unwrap();
        assert!(lag() > 0.0 && lag() < lag());
        proxy.judge_by(|_| Fate::Pass);
        archiver.wait_to_hear("working again");
        wait_until_archived(&db);
        assert!(!archiver.said().contains(KEY_ID));
    }
    site.expect_recovery_of("db");
}

#[test]
fn a_create_whose_answer_is_lost_is_known_for_our_own() {
    let Some(site) = Site::on_s3() else { return };
    let mut seen = std::collections::HashSet::new();
    site.proxy()
        .unwrap()
        .judge_by(move |request| if seen.insert(request.to_owned()) { Fate::AnswerLost } else { Fate::Pass });
    for n in 0..2 {
        site.must(&format!("put db k {n}"));
        site.must("archive db URL --once");
    }
    site.expect_recovery_of("db");
}

#[test]
fn a_store_that_ignores_the_condition_on_a_create_is_refused() {
    let Some(site) = Site::on_s3() else { return };
    site.proxy().unwrap().judge_by(|_| Fate::Unconditional);
    site.must("put db k v");
    site.run("archive db URL").says(2, &["lets two clients create the same object"]);
    assert_eq!(site.open("db").consumers().unwrap(), []);
}

#[test]
fn a_wrong_setting_is_named_at_once_and_no_credential_is_ever_shown() {
    const TOKEN: &str = "session-token-42";
    let Some(site) = Site::on_s3() else { return };
    site.must("put db k v");
    let refuses = |url: &str, setting: (&str, &str), words: &str| {
        for args in [format!("archive db {url}"), format!("recover {url} copy"), format!("follow {url} copy")]
        {
            let outcome = Outcome(site.command(&args).env(setting.0, setting.1).output().unwrap());
            outcome.says(2, &[words]);
            assert!(
                ![KEY_ID, SECRET, TOKEN, "hunter2"].iter().any(|secret| outcome.stderr().contains(secret)),
                "{}",
                outcome.stderr()
            );
        }
    };
    let (port, none) = (site.proxy().unwrap().port, ("AWS_REGION", "us-east-1"));
    refuses("URL", ("AWS_SECRET_ACCESS_KEY", "hunter2"), "403 SignatureDoesNotMatch");
    refuses("URL", ("AWS_SESSION_TOKEN", "hunter2\n"), "a line's end");
    refuses("URL", ("AWS_ALLOW_HTTP", "false"), "AWS_ALLOW_HTTP");
    refuses(
        "URL",
        ("AWS_ENDPOINT_URL", &format!("http://me:hunter2@127.0.0.1:{port}")),
        "no credentials in it",
    );
    refuses("s3://no-such-bucket/app", none, "NoSuchBucket");
    for url in
        ["s3://me:hunter2@backups/app", "s3://me:/hunter2@backups/app", "s3://backups/app?token=hunter2"]
    {
        refuses(url, none, "AWS_SECRET_ACCESS_KEY");
    }
    for url in ["backups", "gs://hunter2/app", "file://relative/path", "s3://me:hunter2/x@backups"] {
        refuses(url, none, "file://");
    }
    site.run("archive s3://me:hunter2@backups/app db").says(2, &["the database comes first"]);
    site.proxy().unwrap().judge_by(|_| Fate::Forbidden);
    refuses("URL", ("AWS_SESSION_TOKEN", TOKEN), "403");
}

#[test]
fn a_recovery_does_not_list_the_archive_again_for_each_start_of_an_archiver() {
    let Some(site) = Site::on_s3() else { return };
    site.must("put db k v");
    (0..8).for_each(|_| _ = site.must("archive db URL --once"));
    let (sender, requests) = std::sync::mpsc::channel();
    site.proxy().unwrap().judge_by(move |request| {
        sender.send(request.to_owned()).unwrap();
        Fate::Pass
    });
    site.expect_recovery_of("db");
    let is_listing = |request: &String| request.contains("list-type") && request.contains("runs");
    assert_eq!(requests.try_iter().filter(is_listing).count(), 2);
}
