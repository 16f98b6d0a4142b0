//! Shared memory is not ours alone: others remove it and fill it, and limits count it. So with disks.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::Barrier;

use latchwork::{Db, Durability, Options, Table};
use rustix::process::{Resource, Rlimit};

use crate::data::{
    LAYERS, OLD, REGIONS, assert_has, assert_holds, assert_says, close, key, make, open, put, put_many,
    put_megabytes, put_until_error, relaxed, small, try_open, value,
};
use crate::host::{
    ALICE, BOB, MIB, apart, become_user, case, disk_use, files_in_ram, fill, free_bytes, lacks_tool,
    make_directory, on_own_machine, run, unshare,
};
use crate::peer::Peer;
use crate::support::container::{self, lacks_root};
use crate::support::steps::assert_sound;
use crate::support::{Site, lacks};

/// What systemd does when a user logs out.
fn empty_dev_shm() {
    files_in_ram().into_iter().for_each(|file| fs::remove_file(file).unwrap());
}

#[test]
fn newcomers_join_a_removed_region_long_after_its_maker_has_left() {
    on_own_machine(|site, _| {
        for region in REGIONS {
            case(site, region, |path| {
                make_directory(path, ALICE, ALICE, 0o700);
                become_user(ALICE, &[]);
                let attach = |number: u64| {
                    Peer::start(|turns| {
                        let (db, table) = open(path, &region.options().durability(Durability::Relaxed));
                        assert_has(&table, "user", number);
                        put(&table, "user", number).unwrap();
                        match number {
                            0 => fs::remove_file(db.stats().unwrap().region.unwrap()).unwrap(),
                            _ => assert_eq!(db.stats().unwrap().processes.len(), 2),
                        }
                        apart(|| put(&table, "forked", number).unwrap());
                        turns.pause();
                        close((db, table)).unwrap();
                    })
                };
                let mut last = attach(0);
                for number in 1..5 {
                    let leave = if number % 2 == 0 { Peer::kill } else { Peer::finish };
                    leave(std::mem::replace(&mut last, attach(number)));
                }
                last.finish();
                assert_holds(path, &[("user", 5), ("forked", 5)]);
                assert_eq!(files_in_ram().len(), 0);
            });
        }
    });
}

#[test]
fn every_layer_lets_a_newcomer_in_after_a_logout() {
    on_own_machine(|site, _| {
        for layer in LAYERS {
            case(site, layer, |path| {
                let tally = layer.open(path).unwrap();
                tally.add().unwrap();
                empty_dev_shm();
                apart(|| layer.open(path).unwrap().add().unwrap());
                assert_eq!(tally.count().unwrap(), 2);
                tally.close().unwrap();
                assert_eq!(layer.count_at(path), 2);
            });
        }
    });
}

#[test]
fn a_newcomer_who_cannot_reach_a_removed_region_is_told_the_remedy() {
    on_own_machine(|site, _| {
        let path = site.path("db");
        make_directory(&path, 0, 0, 0o777);
        let user = Peer::start(|turns| {
            become_user(ALICE, &[]);
            let (_db, table) = open(&path, &small());
            turns.pause();
            put_many(&table, "after", 3);
        });
        empty_dev_shm();
        apart(|| {
            become_user(BOB, &[]);
            assert_says(&small().open(&path).unwrap_err(), "RemoveIPC");
        });
        assert_eq!(files_in_ram().len(), 0);
        user.finish();
        assert_holds(&path, &[("after", 3)]);
    });
}

#[test]
fn durable_commits_survive_a_logout_and_then_a_kill() {
    on_own_machine(|site, _| {
        let user = Peer::start(|turns| {
            let (_db, table) = open(&site.path("db"), &small());
            empty_dev_shm();
            put_many(&table, "durable", 20);
            turns.pause();
        });
        user.kill();
        assert_holds(&site.path("db"), &[("durable", 20)]);
    });
}

/// Holds 5,000 snapshots, and has 1,000 threads read at once.
fn serve_a_crowd(db: &Db, table: &Table, threads: usize) {
    let key = key(OLD.0, 0);
    let snapshots: Vec<_> = (0..4 * threads).map(|_| db.snapshot().unwrap()).collect();
    let barrier = Barrier::new(threads);
    let read = || {
        let found = table.get(&key);
        barrier.wait();
        found
    };
    let outcomes = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(read)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>, _>>()
    });
    assert!(outcomes.unwrap().iter().all(|found| *found == Some(value(&key))));
    assert!(snapshots.iter().all(|snapshot| snapshot.contains_key(table, &key).unwrap()));
}

fn use_with_no_memory_left(path: &Path, threads: usize, is_busy: bool, use_up: impl FnOnce()) {
    let (db, table) = open(path, &relaxed());
    put_many(&table, OLD.0, OLD.1);
    if is_busy {
        put_megabytes(&table, 2);
    }
    use_up();
    assert_eq!(free_bytes("/dev/shm"), 0);
    serve_a_crowd(&db, &table, threads);
    apart(|| put_megabytes(&open(path, &relaxed()).1, 10));
    assert_sound(&db);
    close((db, table)).unwrap();
}

#[test]
fn a_small_dev_shm_that_fills_up_refuses_no_snapshot_thread_or_newcomer() {
    on_own_machine(|site, _| {
        container::cover(site, "/dev/shm", "64m");
        use_with_no_memory_left(&site.path("db"), 1250, false, || drop(fill(Path::new("/dev/shm"))));
    });
}

/// As good as a neighbour that takes gigabytes.
fn fill_large_dev_shm(site: &Site) {
    let ram = Path::new("/dev/shm");
    container::mount(site, ram, ram, "tmpfs", libc::MS_REMOUNT, "size=64m");
    fill(ram);
}

#[test]
fn a_large_dev_shm_that_fills_up_leaves_a_busy_database_room_for_five_hundred_more_clients() {
    on_own_machine(|site, _| {
        use_with_no_memory_left(&site.path("db"), 500, true, || fill_large_dev_shm(site))
    });
}

#[test]
fn a_small_region_that_cannot_grow_serves_reads_and_says_why_it_takes_no_more() {
    on_own_machine(|site, _| {
        let path = site.path("db");
        let handles = open(&path, &relaxed());
        put_many(&handles.1, OLD.0, OLD.1);
        put_megabytes(&handles.1, 2);
        close(handles).unwrap();
        let (db, table) = open(&path, &relaxed());
        fill_large_dev_shm(site);
        serve_a_crowd(&db, &table, 10);
        assert_sound(&db);
        for len in [5000, 400_000] {
            let error = (0..100).try_for_each(|_| table.put("long", vec![0; len])).unwrap_err();
            assert!(error.to_string().contains("make room in /dev/shm"), "{error}");
        }
        container::mount(
            site,
            Path::new("/dev/shm"),
            Path::new("/dev/shm"),
            "tmpfs",
            libc::MS_REMOUNT,
            "size=2g",
        );
        put_megabytes(&table, 10);
        assert!(db.stats().unwrap().cache_used > 4 << 20);
        assert_sound(&db);
    });
}

#[test]
fn two_hundred_small_databases_fit_in_a_megabyte_each_and_the_usual_limit_on_descriptors() {
    on_own_machine(|site, _| {
        let (directory, limit) = (quick_directory(site), Some(1024));
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        let open_and_write = |number: u32| {
            let (db, table) = open(&directory.join(number.to_string()), &Options::new());
            table.put("a", "1").unwrap();
            (db, table)
        };
        let all = Vec::from_iter((0..200).map(open_and_write));
        for (db, table) in &all {
            table.put("b", "2").unwrap();
            db.reclaim().unwrap();
            let bytes = db.stats().unwrap().region.unwrap().metadata().unwrap().blocks() * 512;
            assert!(bytes <= 1_000_000, "{bytes} bytes");
        }
        let _programs_own = Vec::from_iter((0..100).map(|_| File::open("/").unwrap()));
        all.into_iter().for_each(|handles| close(handles).unwrap());
    });
}

/// Keeps the site's `files` in memory, where many megabytes are quick to write.
fn quick_directory(site: &Site) -> std::path::PathBuf {
    fs::create_dir(site.path("files")).unwrap();
    container::cover(site, site.path("files"), "1g");
    site.path("files")
}

#[test]
fn one_database_leaves_half_of_a_containers_dev_shm_free() {
    on_own_machine(|site, _| {
        container::cover(site, "/dev/shm", "64m");
        let (db, table) = open(&quick_directory(site).join("db"), &relaxed());
        put_megabytes(&table, 70);
        assert!(db.stats().unwrap().cache_used > 8 * MIB);
        assert!(free_bytes("/dev/shm") >= 30 * MIB, "{} bytes are free", free_bytes("/dev/shm"));
    });
}

#[test]
fn several_databases_share_half_of_a_containers_dev_shm_and_then_take_the_least() {
    /// The least cache, the least ring, and the tables.
    const LEAST_REGION: u64 = (4 + 1 + 1) * MIB;
    on_own_machine(|site, _| {
        let directory = quick_directory(site);
        for opens_all_first in [true, false] {
            container::cover(site, "/dev/shm", "64m");
            let mut opened = Vec::new();
            for number in 0..4 {
                opened.push(open(&directory.join(format!("{opens_all_first}-{number}")), &relaxed()));
                if !opens_all_first {
                    put_megabytes(&opened[number].1, 25);
                }
            }
            opened.iter().filter(|_| opens_all_first).for_each(|(_, table)| put_megabytes(table, 25));
            let free = free_bytes("/dev/shm");
            assert!(
                free >= 32 * MIB - 3 * LEAST_REGION,
                "{free} bytes are free; all opened first: {opens_all_first}"
            );
        }
    });
}

#[test]
fn a_default_cache_stops_growing_when_a_neighbour_moves_in() {
    on_own_machine(|site, _| {
        container::cover(site, "/dev/shm", "64m");
        let (_db, table) = open(&quick_directory(site).join("db"), &relaxed());
        fs::write("/dev/shm/neighbour", vec![1; 24 << 20]).unwrap();
        put_megabytes(&table, 40);
        assert!(free_bytes("/dev/shm") >= 16 * MIB, "{} bytes are free", free_bytes("/dev/shm"));
    });
}

/// Shows this forked process control groups that are only files: its `membership`, and each of `files`
/// under `/sys/fs/cgroup`. The machine's own are covered, and stay as they are.
fn pretend_cgroups(site: &Site, membership: &str, files: &[(&str, &str)]) {
    unshare(libc::CLONE_NEWNS);
    container::cover(site, "/sys/fs/cgroup", "1m");
    let root = Path::new("/sys/fs/cgroup");
    for (name, text) in files.iter().chain(&[("membership", membership)]) {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        fs::write(root.join(name), format!("{text}\n")).unwrap();
    }
    container::mount(site, &root.join("membership"), Path::new("/proc/self/cgroup"), "", libc::MS_BIND, "");
}

type Cgroups = (&'static str, &'static [(&'static str, &'static str)]);

const LIMIT: &str = "100663296";
const NO_LIMIT_IN_VERSION_1: &str = "9223372036854771712";

#[test]
fn the_default_cache_respects_a_cgroups_limit_of_either_version() {
    const LIMITED: [Cgroups; 7] = [
        ("0::/", &[("memory.max", LIMIT)]),
        ("0::/a.slice/b.service", &[("a.slice/b.service/memory.max", LIMIT), ("a.slice/memory.max", "max")]),
        ("0::/a.slice/b.service", &[("a.slice/b.service/memory.max", "max"), ("a.slice/memory.max", LIMIT)]),
        ("0::/a:b", &[("a:b/memory.max", "max"), ("a:b/memory.high", LIMIT)]),
        ("5:cpu:/\n4:memory:/job\n0::/", &[("memory/job/memory.limit_in_bytes", LIMIT)]),
        // A container sees its own group at the root of the mount.
        ("4:memory:/docker/0123", &[("memory/memory.limit_in_bytes", LIMIT)]),
        (
            "4:cpu,memory:/a/b",
            &[
                ("memory/a/b/memory.limit_in_bytes", NO_LIMIT_IN_VERSION_1),
                ("memory/a/memory.limit_in_bytes", LIMIT),
            ],
        ),
    ];
    on_own_machine(|site, _| {
        for (membership, files) in LIMITED {
            case(site, (membership, files), |path| {
                pretend_cgroups(site, membership, files);
                let stats = Db::open(path).unwrap().stats().unwrap();
                assert!((8 * MIB..=32 * MIB).contains(&stats.cache_size), "{}", stats.cache_size);
                let chosen = Options::new().cache_size(80 << 20).open(path).unwrap();
                assert_eq!(chosen.stats().unwrap().cache_size, 80 * MIB);
            });
        }
    });
}

#[test]
fn a_cgroup_with_no_limit_that_can_be_read_leaves_the_default_cache_alone() {
    const UNLIMITED: [Cgroups; 5] = [
        ("0::/", &[("memory.max", "max")]),
        ("0::/a", &[("b/memory.max", LIMIT)]),
        ("0::/", &[("memory.max", "")]),
        ("4:memory:/", &[("memory/memory.limit_in_bytes", NO_LIMIT_IN_VERSION_1)]),
        ("nonsense", &[]),
    ];
    on_own_machine(|site, _| {
        for (membership, files) in UNLIMITED {
            case(site, (membership, files), |path| {
                pretend_cgroups(site, membership, files);
                assert_eq!(Db::open(path).unwrap().stats().unwrap().cache_size, 256 * MIB);
            });
        }
    });
}

#[test]
fn a_region_stays_within_a_third_of_a_cgroups_limit_however_much_is_written() {
    on_own_machine(|site, _| {
        let path = quick_directory(site).join("db");
        apart(|| {
            pretend_cgroups(site, "0::/", &[("memory.max", LIMIT)]);
            let (db, table) = open(&path, &relaxed());
            put_megabytes(&table, 50);
            let used = disk_use(&db.stats().unwrap().region.unwrap());
            assert!((16 * MIB..=34 * MIB).contains(&used), "{used}");
        });
    });
}

#[test]
fn a_default_cache_stops_growing_when_others_in_its_cgroup_take_shared_memory() {
    on_own_machine(|site, _| {
        let path = quick_directory(site).join("db");
        apart(|| {
            pretend_cgroups(site, "0::/", &[("memory.max", LIMIT)]);
            let (db, table) = open(&path, &relaxed());
            fs::write("/sys/fs/cgroup/memory.stat", "anon 4096\nshmem 50000000\nshmem_thp 0\n").unwrap();
            put_megabytes(&table, 20);
            assert!(db.stats().unwrap().cache_used <= 6 * MIB, "{}", db.stats().unwrap().cache_used);
        });
    });
}

fn with_loop_devices(work: fn(&Site, u64)) {
    if !lacks_root()
        && !lacks_tool("mkfs.ext2")
        && !lacks("loop devices", File::open("/dev/loop-control").is_ok())
    {
        on_own_machine(work);
    }
}

/// Mounts a small filesystem: ext4, or ext2, which has no `fallocate`. Its loop device is freed when
/// the mount ends.
fn mount_disk(site: &Site, kind: &str, megabytes: u64) -> std::path::PathBuf {
    let (image, root) = (quick_directory(site).join("image"), site.path("disk"));
    File::create(&image).unwrap().set_len(megabytes * MIB).unwrap();
    fs::create_dir(&root).unwrap();
    run(Command::new(format!("mkfs.{kind}")).args(["-q", "-m", "0", "-b", "4096"]).arg(&image));
    run(Command::new("mount").args(["-t", kind, "-o", "loop"]).args([&image, &root]));
    let probe = tempfile::tempfile_in(&root).unwrap();
    let allocated = rustix::fs::fallocate(&probe, rustix::fs::FallocateFlags::empty(), 0, 1);
    assert_eq!(allocated.is_ok(), kind == "ext4");
    root
}

const FULL: &str = "No space left";

fn fill_the_disk_under_a_region(root: &Path) {
    let path = root.join("db");
    apart(|| put_many(&open(&path, &relaxed()).1, OLD.0, 12_000));
    apart(|| {
        let (db, table) = open(&path, &relaxed().region_in_directory(true));
        let filler = fill(root);
        // These touch parts of the region that nothing has yet: the cache, the slots and the ring.
        assert_has(&table, OLD.0, 12_000);
        serve_a_crowd(&db, &table, 1250);
        let (count, error) = put_until_error(&table, "full", 50_000);
        assert_says(&error.unwrap(), FULL);
        fs::remove_file(filler).unwrap();
        put_many(&table, "later", 100);
        close((db, table)).unwrap();
        assert_holds(&path, &[(OLD.0, 12_000), ("full", count), ("later", 100)]);
    });
}

#[test]
fn a_region_on_a_disk_without_fallocate_raises_no_sigbus_when_that_fills_up() {
    with_loop_devices(|site, _| fill_the_disk_under_a_region(&mount_disk(site, "ext2", 96)));
}

#[test]
fn a_region_on_a_disk_with_fallocate_raises_no_sigbus_when_that_fills_up() {
    with_loop_devices(|site, _| fill_the_disk_under_a_region(&mount_disk(site, "ext4", 112)));
}

#[test]
fn opening_on_a_nearly_full_disk_without_fallocate_works_or_says_that_it_is_full() {
    with_loop_devices(|site, _| {
        let root = mount_disk(site, "ext2", 48);
        make(&root.join("db"), &Options::new());
        for free in [0, 64 << 10, MIB, 6 * MIB, 10 * MIB, 14 * MIB, 24 * MIB] {
            let filler = File::options().write(true).open(fill(&root)).unwrap();
            filler.set_len(filler.metadata().unwrap().len() - free).unwrap();
            apart(|| {
                let options = relaxed().region_in_directory(true);
                let outcome = try_open(&root.join("db"), &options).and_then(|(db, table)| {
                    assert_has(&table, OLD.0, OLD.1);
                    (0..3000).map(|_| db.snapshot()).collect::<Result<Vec<_>, _>>()
                });
                assert!(free < 24 * MIB || outcome.is_ok());
                outcome.err().inspect(|error| assert_says(error, FULL));

                let latches = latchwork::latch::Array::<[u64; 512]>::open(root.join("latches"), 500);
                match latches {
                    Ok(latches) => latches.iter().for_each(|latch| latch.write().unwrap().fill(1)),
                    Err(error) => assert_says(&error, FULL),
                }
                let _ = fs::remove_file(root.join("latches"));
            });
        }
        assert_holds(&root.join("db"), &[OLD]);
    });
}

/// Makes a backup in `root`, fills that disk, and reads the backup.
fn read_a_backup_on_a_full_disk(site: &Site, root: &Path, read_only: bool) {
    let (source, backup) = (site.path("source"), root.join(format!("backup-{read_only}")));
    make(&source, &Options::new());
    Db::open(source).unwrap().backup(&backup).unwrap();
    let filler = fill(root);
    for _ in 0..2 {
        let (db, table) = open(&backup, &Options::new().read_only(read_only));
        assert_has(&table, OLD.0, OLD.1);
        assert_sound(&db);
        close((db, table)).unwrap();
    }
    fs::remove_file(filler).unwrap();
    put_many(&open(&backup, &Options::new()).1, "new", 3);
    assert_holds(&backup, &[OLD, ("new", 3)]);
}

fn small_disk(site: &Site) -> std::path::PathBuf {
    fs::create_dir(site.path("disk")).unwrap();
    container::cover(site, site.path("disk"), "16m");
    site.path("disk")
}

#[test]
fn a_backup_that_was_never_opened_is_read_on_a_full_disk() {
    on_own_machine(|site, _| {
        let root = small_disk(site);
        [true, false].into_iter().for_each(|read_only| read_a_backup_on_a_full_disk(site, &root, read_only));
    });
}

#[test]
fn a_backup_that_was_never_opened_is_read_on_a_full_disk_without_fallocate() {
    with_loop_devices(|site, _| {
        let root = mount_disk(site, "ext2", 24);
        [true, false].into_iter().for_each(|read_only| read_a_backup_on_a_full_disk(site, &root, read_only));
    });
}

#[test]
fn a_backup_is_read_when_both_its_disk_and_dev_shm_are_full() {
    on_own_machine(|site, _| {
        let root = small_disk(site);
        container::cover(site, "/dev/shm", "16m");
        make(&site.path("source"), &small());
        small().open(site.path("source")).unwrap().backup(root.join("backup")).unwrap();
        fill(&root);
        fill(Path::new("/dev/shm"));
        assert_has(&open(&root.join("backup"), &Options::new().read_only(true)).1, OLD.0, OLD.1);
    });
}

#[test]
fn a_backup_of_version_1_is_read_on_a_full_disk() {
    on_own_machine(|site, _| {
        let (root, archive) = (small_disk(site), include_bytes!("../fixtures/v1/backup.tar.gz"));
        let path = root.join("backup");
        tar::Archive::new(flate2::read::GzDecoder::new(&archive[..])).unpack(&path).unwrap();
        let count = |db: Db| db.table("kept").unwrap().iter().map(Result::unwrap).count();
        let filler = fill(&root);
        for read_only in [true, false, true] {
            match Options::new().read_only(read_only).open(&path) {
                Err(error) if !read_only => assert_says(&error, FULL),
                opened => assert_eq!(count(opened.unwrap()), 90),
            }
        }
        fs::remove_file(filler).unwrap();
        assert_eq!(count(Db::open(&path).unwrap()), 90);
    });
}
