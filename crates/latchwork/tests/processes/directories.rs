//! Directories that are remote, read-only, another user's, gone, or not a database's.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::time::Duration;

use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Error, Options};

use crate::container::{self, lacks_root, with_own_mounts};
use crate::crew::{self, Commits, Crew, Sizes, audit, site_with};
use crate::history::PERIOD;
use crate::steps::{assert_refused, assert_sound, follow, idle_until_killed, open, open_with, reach, text};
use crate::support::{Site, lacks};
use crate::{files, fuse};

#[test]
fn a_network_filesystem_is_refused() {
    if lacks_root() || lacks(fuse::DEVICE, fs::File::open(fuse::DEVICE).is_ok()) {
        return;
    }
    let work = |site: &Site, _| {
        fs::create_dir(site.path("remote")).unwrap();
        fuse::mount(site, &site.path("remote"), "sshfs");
        for path in ["remote", "remote/not/yet/made"] {
            assert_refused(Db::open(site.path(path)), &["network filesystem", "sshfs", "local disk"]);
        }
    };
    with_own_mounts(&Site::new(), 0, work).finish();
}

#[test]
fn a_read_only_mount_is_read_whole_however_it_was_left() {
    if lacks_root() {
        return;
    }
    for ending in ["closed", "killed", "killed and rebooted"] {
        let site =
            site_with(Sizes::Tiny, if ending == "killed" { Commits::Relaxed } else { Commits::Durable });
        let mut crew = Crew::start(&site, 3, 0);
        crew.wait_until("the writers commit", |crew| crew.rounds(0) > 2 * PERIOD);
        if ending == "closed" {
            crew.finish()
        } else {
            crew.kill_all()
        }
        if ending == "killed and rebooted" {
            files::remove_region(&site);
            fs::remove_file(site.path("db/latchwork.lock")).unwrap();
        }
        let before = files::contents(&site.path("db"));
        let read = |site: &Site, _| {
            container::make_read_only(site, &site.path("db"));
            let error = Db::open(site.path("db")).unwrap_err();
            assert!(error.to_string().contains("Read-only file system"), "{error}");
            let db = crew::options(site, 0).read_only(true).open(site.path("db")).unwrap();
            assert_eq!(db.stats().unwrap().region, None);
            let history = crew::history_in(site, db);
            crew::audit_through(site, &history);
            assert!(matches!(history.items.put("key", ""), Err(Error::ReadOnly { .. })));
        };
        with_own_mounts(&site, 0, read).finish();
        assert!(files::contents(&site.path("db")) == before, "{ending}");
        audit(&site);
    }
}

#[test]
fn a_visit_by_root_does_not_lock_the_owner_out() {
    const USER: u32 = 54_321;
    /// Makes new segments, and takes checkpoints.
    fn write(site: &Site) -> Db {
        let (db, table) = open_with(site, Options::new().log_sizes(64 << 10, 64 << 10));
        table.put("long", vec![1; 300_000]).unwrap();
        db.reclaim().unwrap();
        table.put("long", vec![2; 300_000]).unwrap();
        table.add("visits", 1).unwrap();
        db
    }
    fn write_as_user(site: &Site, _: u64) {
        // SAFETY: these take no pointer but the null one of an empty list.
        let result =
            unsafe { libc::setgroups(0, std::ptr::null()) | libc::setgid(USER) | libc::setuid(USER) };
        assert_eq!(result, 0);
        assert_sound(&write(site));
    }
    if lacks_root() {
        return;
    }
    let site = Site::new();
    fs::set_permissions(site.path(""), Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(site.path("db")).unwrap();
    chown(site.path("db"), Some(USER), Some(USER)).unwrap();
    drop(write(&site));
    site.spawn(0, write_as_user).finish();
    // The owner joins root's region, and then recovers from root's death.
    let mut root = site.spawn(0, |site, _| {
        let _db = write(site);
        reach(site, 1);
        idle_until_killed();
    });
    follow(&site, &mut root, 1);
    site.spawn(0, write_as_user).finish();
    root.kill();
    site.spawn(0, write_as_user).finish();
    assert_eq!(text(&open(&site).1, "visits").unwrap(), "5");
}

#[test]
fn commits_fail_within_a_second_of_the_directory_being_deleted() {
    for durability in [Durability::Durable, Durability::Relaxed] {
        let site = Site::new();
        let (_db, table) = open_with(&site, Options::new().durability(durability));
        table.put("key", "kept").unwrap();
        let deleted = std::time::Instant::now();
        fs::rename(site.path("db"), site.path("deleted")).unwrap();
        fs::remove_dir_all(site.path("deleted")).unwrap();
        // Only the clock before a commit counts, so a slow machine cannot fail this.
        let error = loop {
            let is_late = deleted.elapsed() > Duration::from_secs(1);
            match table.put("key", "vanishes") {
                Ok(()) => assert!(!is_late, "{durability:?} commits go on vanishing"),
                Err(error) => break error,
            }
            std::thread::sleep(Duration::from_millis(5));
        };
        assert!(error.to_string().contains("removed or replaced"), "{error}");
        assert!(table.put("key", "vanishes").is_err());
    }
}

#[test]
fn a_directory_put_in_place_of_an_open_one_is_left_alone() {
    for durability in [Durability::Durable, Durability::Relaxed] {
        let site = Site::new();
        let options = Options::new().log_sizes(64 << 10, 64 << 10).durability(durability);
        open_with(&site, options.clone()).1.put("key", "restored").unwrap();
        files::copy(&site.path("db"), &site.path("copy"));
        let before = files::contents(&site.path("copy"));
        let (db, table) = open_with(&site, options);
        table.put("key", "replaced").unwrap();
        db.sync().unwrap();
        fs::rename(site.path("db"), site.path("old")).unwrap();
        fs::rename(site.path("copy"), site.path("db")).unwrap();
        assert!(db.reclaim().is_err());
        assert!(table.put("long", vec![1; 300_000]).is_err());
        drop((db, table));
        assert!(files::contents(&site.path("db")) == before, "the replacement was written to");
        assert_eq!(text(&open(&site).1, "key").unwrap(), "restored");
    }
}

#[test]
fn a_file_or_a_directory_of_other_things_is_refused_and_untouched() {
    for name in ["notes.txt", "data", "data.new", "log.txt"] {
        let site = Site::new();
        fs::create_dir(site.path("db")).unwrap();
        let file = site.path("db").join(name);
        fs::write(&file, "somebody's work, which is longer than a header's magic").unwrap();
        let before = files::contents(&site.path("db"));
        for path in [site.path("db"), file] {
            assert_refused(Db::open(path), &["is not a latchwork database"]);
        }
        assert_eq!(files::contents(&site.path("db")), before);
    }
}
