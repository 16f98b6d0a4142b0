//! One region for each database, whatever becomes of `/dev/shm`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Barrier;

use latchwork::testing::{self, Fate, TestOptions};
use latchwork::{Db, Durability, Options};

use crate::container::{self, lacks_root, with_own_mounts, with_own_pids};
use crate::crew::{self, Commits, Crew, Sizes, audit, site_with};
use crate::files;
use crate::history::PERIOD;
use crate::steps::{
    assert_refused, assert_sound, follow, idle_until_killed, open, open_with, reach, text, wait_until_stopped,
};
use crate::support::{Site, sized, wait_until};

#[test]
fn processes_with_equal_ids_in_two_namespaces_share_a_database() {
    if lacks_root() {
        return;
    }
    let site = site_with(Sizes::Tiny, Commits::Relaxed);
    let db = crew::open(&site, 0).db;
    let wait_for_commits = |writer| {
        let wanted = crew::rounds(&site, writer) + PERIOD;
        wait_until("a contained writer commits", || crew::rounds(&site, writer) > wanted);
    };
    let survivor = with_own_pids(&site, 0, crew::write);
    // A victim outlives its wrapper by a moment, so each has a number of its own.
    for number in 1..sized(6, 90) {
        let victim = with_own_pids(&site, number, crew::write);
        [0, number].into_iter().for_each(wait_for_commits);
        assert!(db.stats().unwrap().processes.iter().filter(|&&pid| pid == 1).count() >= 2);
        victim.kill();
        wait_for_commits(0);
    }
    survivor.kill();
    wait_until("their deaths are noticed", || db.stats().unwrap().processes == [std::process::id()]);
    audit(&site);
}

#[test]
fn a_container_without_the_region_is_refused_until_the_remedy_is_applied() {
    if lacks_root() {
        return;
    }
    let site = Site::new();
    let (db, table) = open(&site);
    let be_refused = |site: &Site, _| {
        container::cover(site, "/dev/shm", "64m");
        for in_directory in [false, true] {
            let opened = Options::new().region_in_directory(in_directory).open(site.path("db"));
            assert_refused(opened, &["share /dev/shm", "LATCHWORK_REGION=directory"]);
        }
        assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
    };
    with_own_mounts(&site, 0, be_refused).finish();
    table.put("key", "outside").unwrap();
    drop((db, table));

    let mut command = site.command(&[], 0, |site, _| {
        let _held = open(site);
        reach(site, 1);
        idle_until_killed();
    });
    command.env("LATCHWORK_REGION", "directory");
    let mut first = crate::support::Child::start(command);
    follow(&site, &mut first, 1);
    let (db, table) = open(&site);
    let share = |site: &Site, _| {
        container::cover(site, "/dev/shm", "64m");
        let (db, table) = open(site);
        assert_eq!((db.stats().unwrap().processes.len(), text(&table, "key")), (3, Some("outside".into())));
        table.put("key", "inside").unwrap();
    };
    with_own_mounts(&site, 0, share).finish();
    assert_eq!(text(&table, "key").unwrap(), "inside");
    first.kill();
    assert_sound(&db);
}

/// Writes `megabytes` and reads them back, then has `clients` threads in the database at once.
fn use_heavily(site: &Site, megabytes: u32, clients: usize) -> latchwork::Stats {
    let (db, table) = open_with(site, Options::new().durability(Durability::Relaxed));
    let value = |key: u32| key.to_be_bytes().repeat(25_000);
    (0..10 * megabytes).for_each(|key| table.put(key.to_be_bytes(), value(key)).unwrap());
    assert!(table.iter().map(|entry| entry.unwrap().1).eq((0..10 * megabytes).map(value)));
    let barrier = Barrier::new(clients);
    std::thread::scope(|scope| {
        for _ in 0..clients {
            scope.spawn(|| {
                let outcome = (db.snapshot(), table.add("count", 1));
                barrier.wait();
                outcome.0.unwrap();
                outcome.1.unwrap();
            });
        }
    });
    assert_sound(&db);
    db.stats().unwrap()
}

#[test]
fn a_small_dev_shm_means_a_smaller_cache() {
    if lacks_root() {
        return;
    }
    let work = |site: &Site, _| {
        container::cover(site, "/dev/shm", "64m");
        let stats = use_heavily(site, 80, 2500);
        assert!(stats.region.unwrap().starts_with("/dev/shm"));
        assert!((12 << 20..32 << 20).contains(&stats.cache_size), "{}", stats.cache_size);
    };
    with_own_mounts(&Site::new(), 0, work).finish();
}

fn fill_dev_shm() {
    let mut filler = File::create("/dev/shm/filler").unwrap();
    while filler.write_all(&[1; 4096]).is_ok() {}
}

#[test]
fn a_full_or_missing_dev_shm_puts_the_region_in_the_directory() {
    if lacks_root() {
        return;
    }
    let work = |site: &Site, is_missing| {
        if is_missing == 1 {
            container::cover(site, "/dev", "64k");
        } else {
            container::cover(site, "/dev/shm", "1m");
            fill_dev_shm();
        }
        assert!(
            use_heavily(site, 4, 200).region.unwrap().starts_with(site.path("db").canonicalize().unwrap())
        );
    };
    [0, 1].into_iter().for_each(|is_missing| with_own_mounts(&Site::new(), is_missing, work).finish());
}

#[test]
fn a_dev_shm_that_fills_up_later_raises_no_sigbus() {
    if lacks_root() {
        return;
    }
    let site = site_with(Sizes::Default, Commits::Mixed);
    let work = |site: &Site, _| {
        container::cover(site, "/dev/shm", "32m");
        let history = crew::open(site, 0);
        fill_dev_shm();
        let mut crew = Crew::start(site, 3, 1);
        crew.wait_until("the pool turns over", |crew| crew.rounds(0) > 4 * PERIOD);
        crew.replace(&[0, 1]);
        crew.finish();
        crew::audit_through(site, &history);
        assert!(history.db.stats().unwrap().cache_size < 8 << 20);
    };
    with_own_mounts(&site, 0, work).finish();
}

#[test]
fn removing_the_region_while_in_use_never_makes_a_second() {
    let site = Site::new();
    let (db, table) = open(&site);
    fs::remove_file(db.stats().unwrap().region.unwrap()).unwrap();
    let join = |site: &Site, _| {
        let (db, table) = open(site);
        assert_eq!(db.stats().unwrap().processes.len(), 2);
        table.put("key", "the newcomer's").unwrap();
    };
    site.spawn(0, join).finish();
    assert_eq!(text(&table, "key").unwrap(), "the newcomer's");
    table.put("key", "after").unwrap();
    drop(table);
    db.close().unwrap();
    assert_eq!(text(&open(&site).1, "key").unwrap(), "after");
}

#[test]
fn removing_the_lock_file_while_in_use_never_makes_a_second_region() {
    let site = Site::new();
    let (db, table) = open(&site);
    table.put("key", "before").unwrap();
    fs::remove_file(site.path("db/latchwork.lock")).unwrap();
    site.spawn(0, |site, _| assert_refused(Db::open(site.path("db")), &["removed or replaced"])).finish();
    drop((db, table));
    assert_eq!(text(&open(&site).1, "key").unwrap(), "before");
}

#[test]
fn a_joiner_gets_in_though_the_users_die_and_their_region_is_swept() {
    let site = Site::new();
    let mut user = site.spawn(0, |site, _| {
        let (_db, table) = open(site);
        table.put("key", "value").unwrap();
        reach(site, 1);
        idle_until_killed();
    });
    follow(&site, &mut user, 1);
    let mut joiner = site.spawn(0, |site, _| {
        testing::arm("open.joining", 0, Fate::Stop);
        assert_eq!(text(&open(site).1, "key").unwrap(), "value");
    });
    wait_until_stopped(&mut joiner);
    user.kill();
    // Making any region sweeps the abandoned ones.
    wait_until("the region is swept", || {
        open(&Site::new());
        !files::region(&site).unwrap().exists()
    });
    joiner.signal(libc::SIGCONT);
    joiner.finish();
}

/// Leaves a region whose ring holds a commit that the files lack.
fn crash_with_an_unsynced_commit(site: &Site) {
    let crash = |site: &Site, _| {
        let (_db, table) = open_with(site, Options::new().cache_size(1 << 20).without_threads());
        table.put("durable", "before the crash").unwrap();
        testing::arm("commit.installed", 0, Fate::Kill);
        table.put("unsynced", "").unwrap();
    };
    site.spawn(0, crash).expect_killed();
}

#[test]
fn a_crashed_region_that_is_damaged_is_rebuilt_from_the_files() {
    let damages: [fn(&File); 3] = [
        |region| region.set_len(10_000).unwrap(),
        |region| region.write_all_at(&[0xa5; 100], 0).unwrap(),
        |region| {
            region.write_all_at(&vec![0xa5; region.metadata().unwrap().len() as usize - 8192], 8192).unwrap()
        },
    ];
    for damage in damages {
        let site = Site::new();
        crash_with_an_unsynced_commit(&site);
        let region = files::region(&site).unwrap();
        damage(&File::options().write(true).open(&region).unwrap());
        let (db, table) = open(&site);
        assert_eq!(text(&table, "durable").unwrap(), "before the crash");
        table.put("after", "").unwrap();
        assert_sound(&db);
        assert!(!region.exists(), "the old region was left behind");
    }
}

#[test]
fn a_crashed_region_is_not_applied_to_files_of_another_moment() {
    let site = Site::new();
    open(&site).1.put("durable", "in the copy").unwrap();
    files::copy(&site.path("db"), &site.path("copy"));
    fs::remove_file(site.path("copy/latchwork.lock")).unwrap();
    crash_with_an_unsynced_commit(&site);
    files::copy(&site.path("copy"), &site.path("db"));
    let (db, table) = open(&site);
    assert_eq!((text(&table, "durable").unwrap().as_str(), table.iter().count()), ("in the copy", 1));
    assert_sound(&db);
}

#[test]
fn a_region_of_another_layout_is_refused_with_both_versions_named() {
    let site = Site::new();
    let (_db, table) = open(&site);
    // As a later version would have written it: the layout, the version's name, the checksum.
    let mut sector = fs::read(site.path("db/latchwork.lock")).unwrap();
    sector[24] += 1;
    sector[32..64].fill(0);
    sector[32..38].copy_from_slice(b"99.1.0");
    sector[20..24].fill(0);
    let checksum = testing::checksum(&sector[..512]);
    sector[20..24].copy_from_slice(&checksum.to_le_bytes());
    fs::write(site.path("db/latchwork.lock"), sector).unwrap();
    let be_refused = |site: &Site, _| {
        assert_refused(Db::open(site.path("db")), &["99.1.0", env!("CARGO_PKG_VERSION")]);
    };
    site.spawn(0, be_refused).finish();
    table.put("key", "value").unwrap();
}
