//! An object that is missing or damaged is named, with the last point that can be reached.

use std::fs;
use std::path::Path;

use crate::site::{Site, wait_until_archived};
use crate::support::pairs;

/// Commit `n` sets `n`. The second is too long for a run.
fn archive_of_four_commits() -> Site {
    let site = Site::on_directory();
    let db = site.open("db");
    let table = db.table("main").unwrap();
    table.put("n", "0").unwrap();
    site.must("archive db URL --once");
    for n in 1..=4 {
        let ballast = vec![0; if n == 2 { 5 << 20 } else { 1 }];
        db.transact(|tx| {
            tx.put(&table, "n", n.to_string()).and_then(|()| tx.put(&db.table("ballast")?, "k", &ballast))
        })
        .unwrap();
        site.must("archive db URL --once");
    }
    // So that the last commit's run is not the last object, whose loss nothing could show.
    site.must("archive db URL --once");
    site
}

fn name_of(object: &Path) -> &str {
    object.file_name().unwrap().to_str().unwrap()
}

#[test]
fn each_object_in_turn_is_named_if_it_is_removed_flipped_cut_or_misplaced() {
    let site = archive_of_four_commits();
    let mut runs = site.objects("runs");
    let last = fs::read(runs.pop().unwrap()).unwrap();
    // The first fence is before the base.
    let objects =
        [&runs[1..], &site.objects("run-parts"), &site.objects("bases"), &site.objects("base-parts")]
            .concat();
    let mut reached = Vec::new();
    for (index, object) in objects.iter().enumerate() {
        let (whole, is_of_base) = (fs::read(object).unwrap(), object.to_str().unwrap().contains("/base"));
        let mut flipped = whole.clone();
        flipped[index * 13 % whole.len()] ^= 4;
        let spoiled =
            [None, Some(flipped), Some(whole[..whole.len() * (index % 3) / 3].into()), Some(last.clone())];
        for spoiled in spoiled.into_iter().cycle().skip(index).step_by(2).take(2) {
            spoiled
                .as_ref()
                .map_or_else(|| fs::remove_file(object), |bytes| fs::write(object, bytes))
                .unwrap();
            if spoiled.is_none() && object.parent().unwrap().ends_with("bases") {
                site.run("recover URL copy").says(2, &["holds no base"]);
            } else {
                let (verified, recovered) = (site.run("recover URL --verify"), site.run("recover URL copy"));
                assert!(
                    verified.0.status.code() == Some(1) && verified.stdout().contains(name_of(object)),
                    "{}",
                    verified.stdout()
                );
                recovered.says(
                    2,
                    &[
                        name_of(object),
                        if is_of_base { "--verify" } else { "the last point that can be reached" },
                    ],
                );
                if let Some((_, at)) = recovered.stderr().split_once("--at ") {
                    site.run(&format!("recover URL copy --at {}", at.split('`').next().unwrap())).ok();
                    reached.push(site.rows("copy").remove(0).1);
                    site.remove("copy");
                }
            }
            assert!(!site.path("copy").exists());
            fs::write(object, &whole).unwrap();
        }
    }
    reached.dedup();
    assert_eq!(reached[..4], ["0", "1", "2", "3"]);
    assert!(site.run("recover URL --verify").ok().contains("ok: "));
}

/// Its head is right in all but the checksum of the run before.
#[test]
fn a_run_from_a_copy_of_the_archive_that_has_gone_its_own_way_is_named() {
    let site = archive_of_four_commits();
    site.shell("cp -a db twin; cp -a archive copied").ok();
    site.must("put db n 5");
    site.must("archive db URL --once");
    site.shell("mv archive original; mv copied archive").ok();
    site.must("put twin n 6");
    site.must("archive twin URL --once");
    let run = site.objects("runs").pop().unwrap();
    fs::copy(site.path("original/runs").join(name_of(&run)), &run).unwrap();
    site.run("recover URL copy").says(2, &[name_of(&run), "does not follow", "--at"]);
}

#[test]
fn a_damaged_base_is_passed_over_for_an_earlier_one_and_a_missing_run_for_a_later_one() {
    let site = archive_of_four_commits();
    site.must("archive db URL --once --base-every 1ms");
    let part = site.objects("base-parts").pop().unwrap();
    fs::rename(&part, site.path("aside")).unwrap();
    site.run("recover URL copy").says(0, &[name_of(&part), "using an earlier base"]);
    assert_eq!(site.rows("copy"), pairs(&[("n", "4")]));

    fs::rename(site.path("aside"), &part).unwrap();
    fs::remove_file(&site.objects("runs")[3]).unwrap();
    site.expect_recovery_of("db");
    assert_eq!(site.run("recover URL --list").0.status.code(), Some(1));
    assert_eq!(site.listed()["stretches"].as_array().unwrap().len(), 2);
}

#[test]
fn what_a_damaged_manifest_names_is_kept_until_retention_takes_it() {
    let site = archive_of_four_commits();
    let first = site.listed()["stretches"][0]["from"]["position"].as_str().unwrap().to_owned();
    site.must("archive db URL --once --base-every 1ms");
    let manifest = &site.objects("bases")[0];
    let intact = fs::read(manifest).unwrap();
    fs::write(manifest, "rot").unwrap();
    site.must("archive db URL --once");
    fs::write(manifest, intact).unwrap();
    site.must(&format!("recover URL copy --at {first}"));
    assert_eq!(site.rows("copy"), pairs(&[("n", "0")]));
}

#[test]
fn an_archiver_that_finds_a_run_missing_or_damaged_says_so_and_takes_a_new_base() {
    let site = archive_of_four_commits();
    fs::remove_file(&site.objects("runs")[3]).unwrap();
    assert!(site.must("archive db URL --once").contains("taking a new base"));
    site.expect_recovery_of("db");

    let (db, mut archiver) = (site.open("db"), site.archiving("db", ""));
    fs::write(site.objects("runs").last().unwrap(), "rot").unwrap();
    // Merging reads it.
    for _ in 0..150 {
        db.table("main").unwrap().add("n", 1).unwrap();
        wait_until_archived(&db);
        if archiver.said().contains("took a base") {
            break;
        }
    }
    archiver.wait_to_hear("is cut short; taking a new base");
    archiver.wait_to_hear("took a base");
    wait_until_archived(&db);
    site.expect_recovery_of("db");
}

#[test]
fn an_older_timeline_is_never_given_for_the_latest() {
    let site = archive_of_four_commits();
    site.must("put other k v");
    site.must("archive other URL --once --take-over");
    fs::remove_file(site.objects("bases").pop().unwrap()).unwrap();
    site.run("recover URL copy").says(2, &["no base of the newest timeline", "--at"]);
    assert_eq!(site.run("recover URL --verify").0.status.code(), Some(1));
}
