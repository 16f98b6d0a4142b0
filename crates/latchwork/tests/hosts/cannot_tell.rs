//! "Cannot tell" is never taken for "nothing there": after a kill, whatever has happened to the
//! directory or the opener, an open brings back every acknowledged commit or fails and keeps them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use latchwork::testing::{self, Fate, TestOptions};
use latchwork::{Db, Durability, Error, Options, Result, Table};
use rustix::process::Resource;

use crate::bad_reads::{BadReads, FAULTS, Fault};
use crate::data::{
    CRASHED, LAYERS, LOCK, REGIONS, Region, assert_has, assert_holds, assert_says, close, crash, key, open,
    put, put_many, put_megabytes, relaxed, small, try_open, value,
};
use crate::host::{
    ALICE, BOB, MIB, apart, become_user, case, die, disk_use, files_in_ram, in_own_process, lacks_tool,
    make_directory, on_own_machine, run, set_boot_id, set_limit,
};
use crate::peer::{Number, Peer};
use crate::support::fork::{self, expect_killed, expect_stopped, fork};
use crate::support::{Site, container, files};

/// Making any region sweeps the abandoned ones.
fn sweep() {
    let directory = tempfile::tempdir().unwrap();
    small().open(directory.path().join("unrelated")).unwrap().close().unwrap();
}

/// An open that succeeds shows all that `crash` acknowledged. Returns the error of one that does not.
#[track_caller]
fn whole_or_error(opened: Result<(Db, Table)>) -> Option<Error> {
    opened.map(|(_db, table)| CRASHED.map(|(prefix, count)| assert_has(&table, prefix, count))).err()
}

/// Crashes a database and has `disturb` move it to the path that it is given, with the region in either
/// place, and with a sweep before, after or never. Nothing may be lost, nor left in `/dev/shm`.
fn survives(site: &Site, disturb: fn(&Site, &Path, &Path)) {
    for region in REGIONS {
        for (sweeps_before, sweeps_after) in [(0, 0), (1, 0), (0, 2)] {
            case(site, (region, sweeps_before, sweeps_after), |path| {
                let moved = path.with_file_name("elsewhere").join("db");
                fs::create_dir(moved.parent().unwrap()).unwrap();
                crash(path, &region.options(), || {});
                (0..sweeps_before).for_each(|_| sweep());
                disturb(site, path, &moved);
                (0..sweeps_after).for_each(|_| sweep());
                assert_holds(&moved, &CRASHED);
            });
        }
    }
}

#[test]
fn unsynced_commits_survive_a_rename() {
    on_own_machine(|site, _| {
        survives(site, |_, from, to| fs::rename(from, to).unwrap());
        assert_eq!(files_in_ram(), [""; 0].map(Path::new));
    });
}

#[test]
fn unsynced_commits_survive_a_new_database_under_their_old_name() {
    on_own_machine(|site, _| {
        survives(site, |_, from, to| {
            fs::rename(from, to).unwrap();
            assert_eq!(open(from, &small()).1.iter().count(), 0);
        });
    });
}

#[test]
fn unsynced_commits_survive_a_move_to_another_filesystem() {
    on_own_machine(|site, _| {
        survives(site, |site, from, to| {
            crate::host::unshare(libc::CLONE_NEWNS);
            container::cover(site, to.parent().unwrap(), "64m");
            run(Command::new("mv").args([from, to]));
        });
    });
}

#[test]
fn unsynced_commits_survive_the_opening_of_a_copy() {
    on_own_machine(|site, _| {
        survives(site, |_, from, to| {
            let copy = from.with_file_name("copy");
            files::copy(from, &copy);
            assert_holds(&copy, &CRASHED[..1]);
            fs::rename(from, to).unwrap();
        });
    });
}

#[test]
fn unsynced_commits_survive_a_copy_under_their_old_name() {
    on_own_machine(|site, _| {
        survives(site, |_, from, to| {
            fs::rename(from, to).unwrap();
            files::copy(to, from);
        });
    });
}

#[test]
fn unsynced_commits_survive_the_loss_of_the_lock_file() {
    on_own_machine(|site, _| {
        survives(site, |_, from, to| {
            fs::remove_file(from.join(LOCK)).unwrap();
            fs::rename(from, to).unwrap();
        });
        survives(site, |_, from, to| {
            fs::write(from.join(LOCK), "12345\n").unwrap();
            fs::rename(from, to).unwrap();
        });
    });
}

#[test]
fn a_database_without_its_lock_file_takes_its_own_region_among_many() {
    on_own_machine(|site, _| {
        let paths = ["a", "b", "c"].map(|name| site.path(name));
        for path in &paths {
            crash(path, &small(), || {});
            fs::remove_file(path.join(LOCK)).unwrap();
        }
        paths.iter().for_each(|path| assert_holds(path, &CRASHED));
    });
}

#[test]
fn unsynced_commits_survive_a_sweep_wherever_they_lie_in_the_ring() {
    on_own_machine(|site, _| {
        // Steps shorter than the unsynced commits, all round the ring, so that some wrap.
        for before in (0..280).step_by(35) {
            case(site, before, |path| {
                apart(|| put_many(&open(path, &small().durability(Durability::Relaxed)).1, "old", before));
                crash(path, &small(), || {});
                sweep();
                assert_holds(path, &[CRASHED[0], CRASHED[1], ("old", before)]);
            });
        }
    });
}

#[test]
fn unsynced_commits_survive_a_rename_while_open_and_then_a_close() {
    on_own_machine(|site, _| {
        let (db, table) = open(&site.path("db"), &relaxed().without_threads());
        put_many(&table, "unsynced", 50);
        fs::rename(site.path("db"), site.path("moved")).unwrap();
        drop((db, table));
        sweep();
        assert_holds(&site.path("moved"), &[("unsynced", 50)]);
    });
}

#[test]
fn a_new_owner_gets_the_unsynced_commits_or_is_told_who_can() {
    on_own_machine(|site, _| {
        for (region, crasher) in REGIONS.into_iter().flat_map(|region| [(region, 0), (region, ALICE)]) {
            case(site, (region, crasher), |path| {
                make_directory(path, crasher, crasher, 0o755);
                crash(path, &region.options(), || become_user(crasher, &[]));
                run(Command::new("chown").arg("-R").arg(format!("{BOB}:{BOB}")).arg(path));
                // The region's owner may no longer write the directory.
                apart(|| {
                    become_user(crasher, &[]);
                    sweep();
                });
                apart(|| {
                    become_user(BOB, &[]);
                    for read_only in [true, false] {
                        let refusal = whole_or_error(try_open(path, &small().read_only(read_only)));
                        assert_eq!(refusal.is_some(), region == Region::InRam, "{refusal:?}");
                        refusal.inspect(|error| assert_says(error, "as root"));
                    }
                });
                assert_holds(path, &CRASHED);
                apart(|| {
                    become_user(BOB, &[]);
                    assert_holds(path, &CRASHED);
                });
            });
        }
    });
}

#[test]
fn a_user_who_may_only_read_gets_the_unsynced_commits_or_is_told_who_can() {
    on_own_machine(|site, _| {
        for region in REGIONS {
            case(site, region, |path| {
                make_directory(path, 0, 0, 0o755);
                crash(path, &region.options(), || {});
                apart(|| {
                    become_user(ALICE, &[]);
                    let refusal = whole_or_error(try_open(path, &small().read_only(true)));
                    refusal.inspect(|error| assert_says(error, "as root"));
                });
                assert_holds(path, &CRASHED);
            });
        }
    });
}

#[test]
fn a_region_in_the_directory_that_cannot_be_read_is_not_passed_over_for_want_of_a_lock_file() {
    on_own_machine(|site, _| {
        let path = site.path("db");
        make_directory(&path, 0, 0, 0o755);
        crash(&path, &Region::Beside.options(), || {});
        fs::remove_file(path.join(LOCK)).unwrap();
        apart(|| {
            become_user(ALICE, &[]);
            whole_or_error(try_open(&path, &small().read_only(true)));
        });
        assert_holds(&path, &CRASHED);
    });
}

/// Runs `work` with just `count` descriptors to spare.
fn with_free_descriptors<T>(count: usize, work: impl FnOnce() -> T) -> T {
    set_limit(Resource::Nofile, 64);
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/").ok()).collect();
    taken.truncate(taken.len() - count);
    work()
}

#[test]
fn no_count_of_free_descriptors_loses_unsynced_commits() {
    on_own_machine(|site, _| {
        for region in REGIONS {
            for (read_only, has_lock_file) in [(false, true), (true, true), (false, false)] {
                case(site, (region, read_only, has_lock_file), |path| {
                    crash(path, &region.options(), || {});
                    if !has_lock_file {
                        fs::remove_file(path.join(LOCK)).unwrap();
                    }
                    let is_enough = |&count: &usize| {
                        let options = small().read_only(read_only).without_threads();
                        let opened = with_free_descriptors(count, || try_open(path, &options));
                        if let Ok((db, _)) = &opened {
                            assert!(db.stats().unwrap().region.unwrap().starts_with("/dev/shm"));
                        }
                        whole_or_error(opened).inspect(|error| assert_says(error, "ulimit -n")).is_none()
                    };
                    assert!((0..32).find(is_enough).unwrap() > 0);
                    assert_holds(path, &CRASHED);
                });
            }
        }
    });
}

#[test]
fn a_sweep_that_is_short_of_descriptors_keeps_unsynced_commits() {
    on_own_machine(|site, _| {
        crash(&site.path("db"), &small(), || {});
        let is_enough =
            |&count: &usize| with_free_descriptors(count, || small().open(site.path("other")).is_ok());
        assert!((0..32).find(is_enough).unwrap() > 0);
        assert_holds(&site.path("db"), &CRASHED);
    });
}

/// Fails the first of an opener's system `calls` with `error`, then in a new database the second, and
/// so on to the last. Unlike a limit, this lets the calls after it succeed.
fn fail_each_call_in_turn(site: &Site, calls: &str, error: &str) {
    let failed = Number::new();
    for nth in 1.. {
        case(site, (calls, error, nth), |path| {
            crate::host::unshare(libc::CLONE_NEWNS);
            container::cover(site, path.parent().unwrap(), "64m");
            crash(path, &small(), || {});
            let opener = Peer::start(|turns| {
                turns.pause();
                let opened = try_open(path, &small().without_threads());
                turns.pause();
                whole_or_error(opened);
            });
            let mut strace = Command::new("strace");
            strace.args(["-p", &opener.pid.to_string(), "-e", &format!("trace={calls}"), "-e"]);
            strace.arg(format!("inject={calls}:error={error}:when={nth}")).stderr(Stdio::piped());
            let mut strace = strace.spawn().unwrap();
            let (mut output, mut trace) = (BufReader::new(strace.stderr.take().unwrap()), String::new());
            output.read_line(&mut trace).unwrap();
            assert!(trace.contains("attached"), "{trace}");
            opener.step();
            fork::signal(strace.id() as i32, libc::SIGTERM);
            output.read_to_string(&mut trace).unwrap();
            strace.wait().unwrap();
            if trace.contains("(INJECTED)") {
                failed.add();
            }
            opener.finish();
            assert_holds(path, &CRASHED);
        });
        if failed.get() < nth {
            break;
        }
    }
    assert!(failed.get() > 3, "hardly any {calls} was made");
}

#[test]
fn one_moment_without_descriptors_at_any_point_of_an_open_loses_nothing() {
    if !lacks_tool("strace") {
        on_own_machine(|site, _| fail_each_call_in_turn(site, "openat", "EMFILE"));
    }
}

#[test]
fn one_failed_read_or_stat_at_any_point_of_an_open_loses_nothing() {
    if !lacks_tool("strace") {
        on_own_machine(|site, _| {
            fail_each_call_in_turn(site, "pread64", "EIO");
            fail_each_call_in_turn(site, "statx", "ENOMEM");
        });
    }
}

const THIS_BOOT: Option<&str> = Some("0b5e7a1c-1111-4222-8333-944455556666\n");
const NEXT_BOOT: Option<&str> = Some("7d0c99e2-aaaa-4bbb-8ccc-9dddeeeeffff\n");
/// The boot id at the kill and at the next open. Some containers mask the file with an empty one.
const UNKNOWN_BOOTS: [[Option<&str>; 2]; 4] =
    [[None, THIS_BOOT], [THIS_BOOT, None], [None, None], [Some(""), Some("")]];

#[test]
fn unsynced_commits_with_no_gap_survive_any_boot_ids() {
    on_own_machine(|site, _| {
        for region in REGIONS {
            for [then, now] in UNKNOWN_BOOTS.into_iter().chain([[THIS_BOOT, NEXT_BOOT]]) {
                case(site, (region, then, now), |path| {
                    crash(path, &region.options(), || set_boot_id(site, then));
                    set_boot_id(site, now);
                    sweep();
                    assert_holds(path, &CRASHED);
                });
            }
        }
    });
}

/// Kills two processes. One has reserved room in the ring and left it empty; the other has been
/// acknowledged ten commits before that gap and ten behind it.
fn crash_with_a_gap(site: &Site, path: &Path, region: Region, boot_id: Option<&str>) {
    expect_killed(fork(|| {
        set_boot_id(site, boot_id);
        let (db, table) = open(path, &region.options().durability(Durability::Relaxed).without_threads());
        // These keep the two writers' leaves apart.
        put_many(&table, "filler", 40);
        db.sync().unwrap();
        put_many(&table, "in front", 10);
        let appender = fork(|| {
            table.get("a").unwrap();
            testing::arm("log.reserved", 0, Fate::Stop);
            table.put("a", "never acknowledged").unwrap();
        });
        expect_stopped(appender);
        put_many(&table, "past", 10);
        fork::kill(appender);
        die();
    }));
}

const AROUND_THE_GAP: [(&str, u64); 3] = [("filler", 40), ("in front", 10), ("past", 10)];

#[test]
fn commits_behind_a_gap_survive_where_no_restart_can_have_made_it() {
    on_own_machine(|site, _| {
        let in_ram =
            UNKNOWN_BOOTS.into_iter().chain([[THIS_BOOT, NEXT_BOOT]]).map(|ids| (Region::InRam, ids));
        for (region, [then, now]) in in_ram.chain([(Region::Beside, [THIS_BOOT; 2])]) {
            case(site, (region, then, now), |path| {
                crash_with_a_gap(site, path, region, then);
                set_boot_id(site, now);
                sweep();
                assert_holds(path, &AROUND_THE_GAP);
            });
        }
    });
}

/// A region in a directory that is itself in memory has seen no restart, whatever the boot ids.
fn lacks_disk() -> bool {
    let kind = rustix::fs::statfs(std::env::temp_dir()).unwrap().f_type;
    crate::support::lacks("a temporary directory on disk", kind != libc::TMPFS_MAGIC)
}

#[test]
fn a_gap_in_a_region_on_disk_ends_the_log_after_a_restart() {
    if lacks_disk() {
        return;
    }
    on_own_machine(|site, _| {
        case(site, "restart", |path| {
            crash_with_a_gap(site, path, Region::Beside, THIS_BOOT);
            set_boot_id(site, NEXT_BOOT);
            assert_holds(path, &AROUND_THE_GAP[..2]);
            assert_eq!(open(path, &small()).1.prefix("past").count(), 0);
        });
    });
}

#[test]
fn a_gap_in_a_region_on_disk_is_refused_while_a_boot_id_is_unknown() {
    if lacks_disk() {
        return;
    }
    on_own_machine(|site, _| {
        for [then, now] in UNKNOWN_BOOTS {
            case(site, (then, now), |path| {
                crash_with_a_gap(site, path, Region::Beside, then);
                set_boot_id(site, now);
                let before = files::contents(path);
                let error = small().open(path).unwrap_err();
                assert_says(&error, "boot id");
                let is_kept =
                    |(name, bytes)| name == Path::new(LOCK) || fs::read(path.join(name)).unwrap() == bytes;
                assert!(before.into_iter().all(is_kept));
                // The two remedies that the error gives.
                if then == THIS_BOOT {
                    set_boot_id(site, then);
                    assert_holds(path, &AROUND_THE_GAP);
                } else {
                    let Error::Refused { path: region, .. } = error else { panic!("{error:?}") };
                    fs::remove_file(region).unwrap();
                    assert_holds(path, &AROUND_THE_GAP[..1]);
                }
            });
        }
    });
}

#[test]
fn a_sweep_gives_back_the_memory_of_a_database_that_was_killed_and_deleted() {
    on_own_machine(|site, _| {
        for unsynced in [0, 20] {
            expect_killed(fork(|| {
                let (db, table) = open(&site.path("db"), &relaxed().without_threads());
                put_megabytes(&table, 12);
                db.sync().unwrap();
                put_many(&table, "unsynced", unsynced);
                die();
            }));
            let region = files::region(site).unwrap();
            assert!(disk_use(&region) > 12 * MIB);
            fs::remove_dir_all(site.path("db")).unwrap();
            sweep();
            match unsynced {
                0 => assert!(!region.exists()),
                _ => assert!(disk_use(&region) < MIB / 8, "{} bytes are kept", disk_use(&region)),
            }
        }
    });
}

#[test]
fn a_sweep_leaves_alone_what_is_in_use_or_not_ours() {
    on_own_machine(|site, _| {
        let user = Peer::start(|turns| {
            let tallies = LAYERS.map(|layer| layer.open(&site.path(&format!("{layer:?}"))).unwrap());
            tallies.iter().for_each(|tally| tally.add().unwrap());
            turns.pause();
            tallies.iter().for_each(|tally| assert_eq!(tally.count().unwrap(), 1));
        });
        fs::write("/dev/shm/latchwork-notes", "a neighbour's").unwrap();
        let survey = || files_in_ram().into_iter().map(|path| (disk_use(&path), path)).collect::<Vec<_>>();
        fork::signal(user.pid, libc::SIGSTOP);
        expect_stopped(user.pid);
        let before = survey();
        sweep();
        assert_eq!(survey(), before);
        fork::signal(user.pid, libc::SIGCONT);
        user.finish();
    });
}

fn on(disk: &BadReads) -> Options {
    small().without_threads().disk(Arc::new(disk.clone()))
}

fn is_data(name: &str) -> bool {
    name == "data"
}

fn is_double_write(name: &str) -> bool {
    name == "data.double"
}

fn is_segment(name: &str) -> bool {
    name.starts_with("log.0")
}

/// One read, or that one and all that follow.
fn reads_from(first: u64, is_lasting: bool) -> Range<u64> {
    first..if is_lasting { u64::MAX } else { first + 1 }
}

/// Calls `attempt` with each of the `faults`, starting at each read in turn, until it says that none
/// was spoiled.
fn spoil_each_read(faults: &[Fault], is_lasting: bool, attempt: impl Fn(Fault, Range<u64>) -> bool) {
    for &fault in faults {
        let is_spoiled = |&first: &u64| {
            let attempt = std::panic::AssertUnwindSafe(|| attempt(fault, reads_from(first, is_lasting)));
            std::panic::catch_unwind(attempt).unwrap_or_else(|_| panic!("with {fault:?} from read {first}"))
        };
        assert!((0..).take_while(is_spoiled).count() > 0, "nothing was read");
    }
}

/// Leaves a page half changed, whose last commit is only in the log, and rebuilds it with bad reads.
fn rebuild_a_page(site: &Site, is_target: fn(&str) -> bool, is_lasting: bool) {
    spoil_each_read(&FAULTS, is_lasting, |fault, reads| {
        let (disk, directory) = (BadReads::default(), tempfile::tempdir_in(site.path("")).unwrap());
        let (db, table) = open(directory.path(), &on(&disk));
        table.put(key("new", 0), "stale").unwrap();
        testing::checkpoint(&db).unwrap();
        put_many(&table, "new", 3);

        testing::arm("mtr.marked", 0, Fate::Panic);
        std::panic::set_hook(Box::new(|_| {}));
        let outcome = std::thread::scope(|scope| scope.spawn(|| table.put("other", "")).join());
        drop(std::panic::take_hook());
        assert!(outcome.is_err());

        disk.spoil(fault, is_target, reads);
        for key in (0..3).map(|number| key("new", number)) {
            if let Ok(found) = table.get(&key) {
                assert!(found == Some(value(&key)), "{key} is stale");
            }
        }
        // This must not drop the log that the page still needs.
        let _ = testing::checkpoint(&db);
        let was_spoiled = disk.heal();
        assert_has(&table, "new", 3);
        close((db, table)).unwrap();
        assert_holds(directory.path(), &[("new", 3)]);
        was_spoiled
    });
}

#[test]
fn one_bad_read_while_a_page_is_rebuilt_loses_no_commit() {
    in_own_process(|site, _| {
        [is_data, is_segment].into_iter().for_each(|files| rebuild_a_page(site, files, false))
    });
}

#[test]
fn a_page_that_cannot_be_read_for_a_while_is_rebuilt_once_it_can() {
    in_own_process(|site, _| {
        [is_data, is_segment].into_iter().for_each(|files| rebuild_a_page(site, files, true))
    });
}

/// Opens copies of the files in `image` with bad reads. Each has `entries`, at the latest once it heals.
/// Returns the errors of the opens that failed.
fn recover(
    image: &Path,
    entries: (&str, u64),
    is_target: fn(&str) -> bool,
    faults: &[Fault],
    is_lasting: bool,
) -> Vec<String> {
    let errors = std::cell::RefCell::new(Vec::new());
    spoil_each_read(faults, is_lasting, |fault, reads| {
        let (disk, copy) = (BadReads::default(), tempfile::tempdir_in(image.parent().unwrap()).unwrap());
        files::copy(image, copy.path());
        disk.spoil(fault, is_target, reads);
        let opened = try_open(copy.path(), &on(&disk));
        let was_spoiled = disk.heal();
        if let Ok((_db, table)) = opened.inspect_err(|error| errors.borrow_mut().push(error.to_string())) {
            for key in (0..entries.1).map(|number| key(entries.0, number)) {
                assert!(table.get(&key).map_or(true, |found| found == Some(value(&key))), "{key} is lost");
            }
        }
        let (db, table) = open(copy.path(), &on(&disk));
        assert_has(&table, entries.0, entries.1);
        crate::support::steps::assert_sound(&db);
        was_spoiled
    });
    errors.into_inner()
}

/// Leaves files whose `Durable` commits are only in the log.
fn kill_after_durable_commits(path: &Path, count: u64) -> (&'static str, u64) {
    expect_killed(fork(|| {
        let (_db, table) = open(path, &on(&BadReads::default()));
        put_many(&table, "durable", count);
        die();
    }));
    ("durable", count)
}

#[test]
fn one_bad_read_in_recovery_does_not_cut_the_log_short() {
    in_own_process(|site, _| {
        // Behind a lone commit, no later record shows that the log went on.
        for count in [1, 60] {
            let image = site.path(&count.to_string());
            recover(&image, kill_after_durable_commits(&image, count), |_| true, &FAULTS, false);
        }
    });
}

#[test]
fn a_log_that_cannot_be_read_for_a_while_is_whole_once_it_can() {
    in_own_process(|site, _| {
        let entries = kill_after_durable_commits(&site.path("image"), 60);
        recover(&site.path("image"), entries, is_segment, &[Fault::Error], true);
    });
}

#[test]
fn a_log_that_reads_wrongly_for_a_while_is_whole_once_it_reads_well() {
    in_own_process(|site, _| {
        let entries = kill_after_durable_commits(&site.path("image"), 60);
        recover(&site.path("image"), entries, is_segment, &[Fault::FlippedBits, Fault::Zeros], true);
    });
}

/// Leaves files with a torn page, whose one good copy is in the double-write file.
fn tear_a_page(path: &Path) -> (&'static str, u64) {
    const FIRST_PAGE_NUMBER_AT: usize = 512;
    const ENTRY: usize = 12;
    const PAGE: u64 = 8192;
    expect_killed(fork(|| {
        let (db, table) = open(path, &on(&BadReads::default()));
        put_many(&table, "durable", 40);
        testing::checkpoint(&db).unwrap();
        (0..40).step_by(3).for_each(|number| put(&table, "durable", number).unwrap());
        testing::arm("pool.copied", 0, Fate::Kill);
        testing::checkpoint(&db).unwrap();
    }));
    let copies = fs::read(path.join("data.double")).unwrap();
    let page = u64::from_le_bytes(*copies[FIRST_PAGE_NUMBER_AT + 3 * ENTRY..].first_chunk().unwrap());
    let data = File::options().write(true).open(path.join("data")).unwrap();
    data.write_all_at(&[0xa5; 512], (page + 1) * PAGE + PAGE / 2).unwrap();
    ("durable", 40)
}

#[test]
fn one_bad_read_of_the_double_write_file_leaves_no_page_torn() {
    in_own_process(|site, _| {
        let entries = tear_a_page(&site.path("image"));
        let errors = recover(&site.path("image"), entries, is_double_write, &FAULTS, false);
        assert!(errors.iter().all(|error| error.contains("Input/output error")), "{errors:?}");
    });
}

#[test]
fn a_double_write_file_that_reads_badly_for_a_while_is_kept_for_the_torn_page() {
    in_own_process(|site, _| {
        let entries = tear_a_page(&site.path("image"));
        recover(&site.path("image"), entries, is_double_write, &FAULTS, true);
    });
}
