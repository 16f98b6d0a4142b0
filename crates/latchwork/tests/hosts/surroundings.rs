//! Other hosts: clocks that disagree, other programs' locks, limits on files, and kernels that lack a call.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use latchwork::testing::{self, Fate, TestOptions};
use latchwork::{Db, Durability, Error, Options, Table};
use rustix::fs::FlockOperation;
use rustix::process::Resource;

use crate::data::{
    CRASHED, DURABILITIES, LAYERS, LOCK, OLD, REGIONS, assert_has, assert_holds, assert_says, close, crash,
    make, open, put, put_many, put_until_error, relaxed, small, try_open, wait_until_in_files,
};
use crate::duties::{commit_and_exit, delete_all_and, fill_data_file, idler, wait_until_space_is_returned};
use crate::host::{
    MIB, apart, case, exit_at_once, files_in_ram, in_own_process, lacks_tool, on_own_machine, run, set_limit,
    unshare,
};
use crate::peer::{Bystander, Number, Peer};
use crate::support::fork::{self, expect_stopped, fork};
use crate::support::{Child, Site, files, lacks, wait_until};

/// Puts this forked process's monotonic clocks that many seconds ahead of the machine's.
fn set_clock_ahead(seconds: u64) {
    let now = || rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).tv_sec as u64;
    let before = now();
    unshare(libc::CLONE_NEWTIME);
    fs::write("/proc/self/timens_offsets", format!("monotonic {seconds} 0\nboottime {seconds} 0\n")).unwrap();
    let namespace = File::open("/proc/self/ns/time_for_children").unwrap();
    rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
    assert!(now() >= before + seconds);
}

fn with_time_namespaces(work: fn(&Site, u64)) {
    if !lacks("time namespaces", Path::new("/proc/self/ns/time").exists()) {
        on_own_machine(work);
    }
}

/// Runs `work` with two offsets of the clock, a year apart: first one is ahead, then the other.
fn both_ways(site: &Site, work: impl Fn(&Path, u64, u64)) {
    const YEAR: u64 = 365 * 24 * 3600;
    let start = |(one, other)| fork(|| case(site, (one, other), |path| work(path, one, other)));
    [(YEAR, 0), (0, YEAR)].map(start).into_iter().for_each(fork::join);
}

fn idler_ahead(path: &Path, seconds: u64) -> Peer {
    Peer::start(|turns| {
        set_clock_ahead(seconds);
        let idle = idler(path, &Options::new());
        turns.pause();
        idle.finish();
    })
}

/// Runs a transaction that conflicts until it has taken the turn.
fn lose_until_given_the_turn(db: &Db, table: &Table) {
    let outcome = db.transact(|transaction| {
        transaction.get(table, "contended")?;
        std::thread::scope(|scope| scope.spawn(|| table.add("contended", 1)).join().unwrap())?;
        transaction.put(table, "contended", "0")
    });
    unreachable!("it conflicts every time, but gave {outcome:?}");
}

#[test]
fn a_turn_taken_under_another_clock_holds_nobody_up_for_long() {
    with_time_namespaces(|site, _| {
        both_ways(site, |path, holders, ours| {
            let holder = fork(|| {
                set_clock_ahead(holders);
                let (db, table) = open(path, &relaxed());
                table.put("contended", "0").unwrap();
                // No thread of it may be stopped with a latch.
                db.sync().unwrap();
                latchwork::pause_threads();
                testing::arm("turn.held", 0, Fate::Stop);
                lose_until_given_the_turn(&db, &table);
            });
            expect_stopped(holder);
            set_clock_ahead(ours);
            let (db, table) = open(path, &relaxed());
            put_many(&table, "new", 10);
            // One that queues for the turn gives that up too.
            let mut attempts = 0;
            let outcome = db.transact(|transaction| {
                attempts += 1;
                transaction.get(&table, "ours")?;
                if attempts < 6 {
                    std::thread::scope(|scope| scope.spawn(|| table.add("ours", 1)).join().unwrap())?;
                }
                transaction.put(&table, "ours", "0")
            });
            outcome.unwrap();
            assert_eq!(attempts, 6);
            fork::kill(holder);
        });
    });
}

#[test]
fn a_slow_transaction_gets_its_turn_from_a_writer_under_another_clock() {
    with_time_namespaces(|site, _| {
        both_ways(site, |path, writers, ours| {
            let (commits, is_done) = (Number::new(), Number::new());
            let writer = fork(|| {
                set_clock_ahead(writers);
                let (_db, table) = open(path, &relaxed());
                while is_done.get() == 0 {
                    table.add("contended", 1).unwrap();
                    commits.add();
                }
            });
            set_clock_ahead(ours);
            let (db, table) = open(path, &relaxed());
            crate::support::wait_until("the writer commits", || commits.get() > 0);
            let mut attempts = 0;
            let outcome = db.transact(|transaction| {
                attempts += 1;
                // By then a turn would last for minutes.
                assert!(attempts < 20, "the writer does not defer to the turn");
                transaction.get(&table, "contended")?;
                std::thread::sleep(Duration::from_millis(50));
                transaction.put(&table, "slow", "done")
            });
            outcome.unwrap();
            is_done.set(1);
            fork::join(writer);
        });
    });
}

#[test]
fn a_supervisor_syncs_for_a_worker_under_another_clock() {
    with_time_namespaces(|site, _| {
        both_ways(site, |path, supervisors, workers| {
            let idle = idler_ahead(path, supervisors);
            set_clock_ahead(workers);
            for number in 0..3 {
                commit_and_exit(path, number);
                wait_until_in_files(path, "worker", number);
            }
            idle.finish();
        });
    });
}

#[test]
fn a_relaxed_commit_finds_overdue_what_was_left_under_another_clock() {
    with_time_namespaces(|site, _| {
        both_ways(site, |path, workers, ours| {
            let survivor = Peer::start(|turns| {
                set_clock_ahead(ours);
                // With no thread, only a commit can make up for the worker's timer.
                let (_db, table) = open(path, &relaxed().without_threads());
                turns.pause();
                std::thread::sleep(Duration::from_millis(200));
                put(&table, "survivor", 0).unwrap();
                assert!(crate::data::is_in_files(path, "worker", 0));
            });
            set_clock_ahead(workers);
            commit_and_exit(path, 0);
            survivor.finish();
        });
    });
}

#[test]
fn a_supervisor_takes_over_upkeep_that_was_promised_under_another_clock() {
    with_time_namespaces(|site, _| {
        both_ways(site, |path, supervisors, workers| {
            fill_data_file(path);
            let idle = idler_ahead(path, supervisors);
            set_clock_ahead(workers);
            apart(|| delete_all_and(path, exit_at_once));
            wait_until_space_is_returned(path);
            idle.finish();
        });
    });
}

#[test]
fn a_dead_holder_is_noticed_after_a_waiter_under_another_clock_has_looked_for_deaths() {
    with_time_namespaces(|site, _| {
        both_ways(site, |path, earlier, later| {
            let waiters =
                [(earlier, Some(Duration::from_millis(300))), (later, None)].map(|(offset, timeout)| {
                    Peer::start(|turns| {
                        set_clock_ahead(offset);
                        let (_db, table) =
                            open(path, &timeout.map_or_else(relaxed, |timeout| relaxed().timeout(timeout)));
                        turns.pause();
                        let outcome = table.put("key", "a waiter's");
                        match timeout {
                            Some(_) => assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}"),
                            None => outcome.unwrap(),
                        }
                        turns.pause();
                    })
                });
            let holder = fork(|| {
                let (_db, table) = open(path, &Options::new());
                testing::arm("mtr.marked", 0, Fate::Stop);
                table.put("key", "the holder's").unwrap();
            });
            expect_stopped(holder);
            waiters[0].step();
            fork::kill(holder);
            waiters[1].step();
            waiters.into_iter().for_each(Peer::finish);
        });
    });
}

#[test]
fn a_program_works_under_flock_of_the_directory_or_any_of_its_files() {
    if lacks_tool("flock") {
        return;
    }
    for name in ["", LOCK, "data"] {
        for kind in ["--exclusive", "--shared"] {
            let site = Site::new();
            let path = site.path("db");
            put_many(&open(&path, &small()).1, OLD.0, 3);
            let locked = path.join(name);
            let command = site.command(&["flock", kind, locked.to_str().unwrap()], 0, |site, _| {
                let (db, table) = open(&site.path("db"), &small());
                apart(|| put_many(&table, "worker", 3));
                put_many(&table, "new", 3);
                close((db, table)).unwrap();
                assert_has(&open(&site.path("db"), &small().read_only(true)).1, "new", 3);
            });
            Child::start(command).finish();
            assert_holds(&path, &[(OLD.0, 3), ("worker", 3), ("new", 3)]);
        }
    }
}

#[test]
fn flock_is_granted_on_an_open_database_and_a_database_is_made_around_its_lock_file() {
    if lacks_tool("flock") {
        return;
    }
    let site = Site::new();
    let path = site.path("db");
    let flock = |name| run(Command::new("flock").arg("--nonblock").arg(path.join(name)).arg("true"));
    fs::create_dir(&path).unwrap();
    flock(LOCK);
    let (db, table) = open(&path, &small());
    ["", LOCK, "data"].into_iter().for_each(flock);
    put_many(&table, "new", 3);
    close((db, table)).unwrap();
    assert_holds(&path, &[("new", 3)]);
}

/// SIGXFSZ would end the process, and so fail the test.
const FILE_SIZE_LIMITS: [u64; 8] = [0, 512, 4096, 100_000, MIB, 6 * MIB, 12 * MIB, 20 * MIB];
const REMEDY: &str = "ulimit -f";

#[test]
fn a_file_of_the_programs_under_the_name_of_a_lock_file_is_left_alone() {
    const TEXT: &str = "the program's own";
    let site = Site::new();
    let (path, own) = (site.path("db"), site.path("pages.lock"));
    fs::write(&own, TEXT).unwrap();
    assert_says(&latchwork::pool::Pool::open(site.path("pages")).unwrap_err(), "move it away");
    make(&path, &small());
    for link in [std::os::unix::fs::symlink, fs::hard_link] {
        fs::remove_file(path.join(LOCK)).unwrap();
        link(own.clone(), path.join(LOCK)).unwrap();
        assert_says(&small().open(&path).unwrap_err(), "move it away");
    }
    assert_eq!(fs::read_to_string(&own).unwrap(), TEXT);
}

#[test]
fn opening_waits_for_a_file_server_to_give_up_its_lease() {
    in_own_process(|site, _| {
        case(site, "lease", |path| {
            make(path, &small());
            let server = Peer::start(|turns| {
                let file = File::open(path.join("data")).unwrap();
                // SAFETY: none of these takes a pointer.
                let fcntl =
                    |command, argument: i32| unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
                // SAFETY: as above. The signal that asks for the lease would end this process.
                unsafe { libc::signal(libc::SIGIO, libc::SIG_IGN) };
                assert_eq!(fcntl(libc::F_SETLEASE, libc::F_RDLCK), 0);
                turns.pause();
                wait_until("the lease is asked for", || fcntl(libc::F_GETLEASE, 0) == libc::F_UNLCK);
            });
            server.release();
            assert_holds(path, &[OLD]);
            server.finish();
        });
    });
}

#[test]
fn a_stopped_sweeper_holds_an_opener_up_no_longer_than_its_timeout() {
    on_own_machine(|site, _| {
        let path = site.path("db");
        crash(&path, &small(), || {});
        let region = File::options().write(true).open(&files_in_ram()[0]).unwrap();
        rustix::fs::fcntl_lock(&region, FlockOperation::LockExclusive).unwrap();
        apart(|| {
            let error = small().timeout(Duration::from_millis(50)).open(&path).unwrap_err();
            assert!(matches!(error, Error::Timeout { .. }), "{error}");
        });
        drop(region);
        assert_holds(&path, &CRASHED);
    });
}

#[test]
fn under_any_limit_on_file_size_a_store_works_or_names_the_limit_and_loses_nothing() {
    on_own_machine(|site, _| {
        for (limit, exists) in FILE_SIZE_LIMITS.into_iter().flat_map(|limit| [(limit, false), (limit, true)])
        {
            case(site, (limit, exists), |path| {
                unshare(libc::CLONE_NEWNS);
                crate::support::container::cover(site, path.parent().unwrap(), "256m");
                if exists {
                    crash(path, &Options::new(), || {});
                }
                let acknowledged = Number::new();
                apart(|| {
                    set_limit(Resource::Fsize, limit);
                    let outcome = try_open(path, &relaxed()).and_then(|(db, table)| {
                        for number in 0..300 {
                            table.put(crate::data::key("bulk", number), [7; 100_000])?;
                            put(&table, "new", number)?;
                            acknowledged.add();
                        }
                        db.reclaim()
                    });
                    assert_says(&outcome.unwrap_err(), REMEDY);
                });
                assert!(limit < 20 * MIB || acknowledged.get() > 100, "only {} commits", acknowledged.get());
                close(open(path, &small())).unwrap();
                assert_holds(path, &[("new", acknowledged.get())]);
                assert_holds(path, if exists { &CRASHED } else { &[] });
            });
        }
    });
}

#[test]
fn under_any_limit_on_file_size_each_layer_and_a_backup_work_or_name_the_limit() {
    on_own_machine(|site, _| {
        for limit in FILE_SIZE_LIMITS.into_iter().chain([64 * MIB]) {
            case(site, limit, |path| {
                make(path, &small());
                let (db, _table) = open(path, &small().without_threads());
                set_limit(Resource::Fsize, limit);
                let use_layer = |layer: crate::data::Layer| {
                    let tally = layer.open(&path.with_file_name(format!("{layer:?}")))?;
                    tally.add().and_then(|()| tally.close())
                };
                let backup = db.backup(path.with_file_name("backup"));
                for error in LAYERS.map(use_layer).into_iter().chain([backup]).filter_map(Result::err) {
                    assert!(limit < 64 * MIB, "{error}");
                    assert_says(&error, REMEDY);
                }
            });
        }
    });
}

#[test]
fn others_see_no_error_when_one_process_has_a_limit_on_file_size() {
    in_own_process(|site, _| {
        for durability in DURABILITIES {
            case(site, durability, |path| {
                let (bystander, acknowledged) = (Bystander::start(path, &small()), Number::new());
                apart(|| {
                    set_limit(Resource::Fsize, 20_000);
                    let (_db, table) = open(path, &small().durability(durability));
                    let (count, error) = put_until_error(&table, "limited", 1000);
                    acknowledged.set(count);
                    error.inspect(|error| assert_says(error, REMEDY));
                    (0..50).for_each(|_| _ = table.put("failing", [0; 1000]));
                });
                assert_holds(path, &[bystander.finish(), ("limited", acknowledged.get())]);
            });
        }
    });
}

/// Has the kernel answer this process's system call `number` with `error`, if its second argument is
/// among `commands`.
fn withhold_call(number: libc::c_long, commands: std::ops::RangeInclusive<u32>, error: i32) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    // Offsets in `seccomp_data`. The second is of the argument's low half.
    const NUMBER_AT: u32 = 0;
    const SECOND_ARGUMENT_AT: u32 = if cfg!(target_endian = "little") { 24 } else { 28 };
    // A jump skips `jt` instructions if it holds, and `jf` if not.
    let instruction = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, NUMBER_AT, 0, 0),
        instruction(BPF_JMP | BPF_JEQ, number as u32, 0, 4),
        instruction(BPF_LD | BPF_W | BPF_ABS, SECOND_ARGUMENT_AT, 0, 0),
        instruction(BPF_JMP | BPF_JGE, *commands.start(), 0, 2),
        instruction(BPF_JMP | BPF_JGT, *commands.end(), 1, 0),
        instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | error as u32, 0, 0),
        instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the pointer is to a live program, which the kernel copies.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

fn withhold_ofd_locks() {
    withhold_call(libc::SYS_fcntl, libc::F_OFD_GETLK as u32..=libc::F_OFD_SETLKW as u32, libc::EINVAL);
}

const MISSING_LOCK: &str = "F_OFD_SETLK";

#[test]
fn every_layer_says_which_lock_the_kernel_lacks() {
    in_own_process(|site, _| {
        for layer in LAYERS {
            case(site, layer, |path| {
                // Before the files exist, and after.
                for count in 0..2 {
                    apart(|| {
                        withhold_ofd_locks();
                        assert_says(&layer.open(path).err().unwrap(), MISSING_LOCK);
                    });
                    assert_eq!(layer.count_at(path), count);
                    layer.open(path).unwrap().add().unwrap();
                }
            });
        }
    });
}

#[test]
fn a_process_without_those_locks_harms_no_database_that_is_open_or_was_killed() {
    on_own_machine(|site, _| {
        let (live, killed) = (site.path("live"), site.path("killed"));
        let bystander = Bystander::start(&live, &small());
        crash(&killed, &small(), || {});
        let before = files::contents(&killed);
        apart(|| {
            withhold_ofd_locks();
            for options in [small(), small().read_only(true), small().timeout(crate::support::HANG)] {
                for path in [&live, &killed] {
                    assert_says(&options.open(path).unwrap_err(), MISSING_LOCK);
                }
            }
        });
        assert!(files::contents(&killed) == before);
        assert_holds(&live, &[bystander.finish()]);
        assert_holds(&killed, &CRASHED);
    });
}

#[test]
fn a_store_works_on_a_kernel_without_the_calls_that_it_can_do_without() {
    on_own_machine(|site, _| {
        let calls = [
            ("statx", libc::SYS_statx),
            ("renameat2", libc::SYS_renameat2),
            ("fallocate", libc::SYS_fallocate),
            ("getxattr", libc::SYS_getxattr),
            ("fgetxattr", libc::SYS_fgetxattr),
            ("set_robust_list", libc::SYS_set_robust_list),
        ];
        for ((name, number), region) in calls.into_iter().zip(REGIONS.into_iter().cycle()) {
            case(site, name, |path| {
                withhold_call(number, 0..=u32::MAX, libc::ENOSYS);
                let idlers = [(); 2].map(|()| idler(path, &region.options()));
                let [first, second] = idlers;
                first.kill();
                commit_and_exit(path, 0);
                wait_until_in_files(path, "worker", 0);
                let (db, table) = open(path, &small().durability(Durability::Relaxed));
                put_many(&table, "new", 1500);
                db.reclaim().unwrap();
                second.finish();
                close((db, table)).unwrap();
                assert_holds(path, &[("worker", 1), ("new", 1500)]);
            });
        }
    });
}
