//! Duties belong to the database: what one process leaves undone, any other that may write does, even
//! an idle one. The tests watch the files and `/proc`, since a call to the library could do the work.

use std::fs;
use std::path::Path;
use std::time::Duration;

use latchwork::testing::{self, Fate};
use latchwork::{Db, Durability, Options, Table};

use crate::data::{
    assert_holds, close, is_in_files, key, open, put, put_many, put_megabytes, relaxed, value,
    wait_until_in_files,
};
use crate::host::{
    Event, MIB, apart, case, die, disk_use, exit_at_once, in_own_process, on_own_machine, unshare,
};
use crate::peer::{Number, Peer};
use crate::support::fork::{self, expect_killed, expect_stopped, fork};
use crate::support::steps::assert_sound;
use crate::support::wait_until;

/// A process that has the database open, and does nothing until it is told to close.
pub fn idler(path: &Path, options: &Options) -> Peer {
    Peer::start(|turns| {
        let opened = open(path, options);
        wait_until("its supervisor's thread starts", || !library_threads("self").is_empty());
        turns.pause();
        close(opened).unwrap();
    })
}

/// Has a worker make a `Relaxed` commit and end before its own timer fires.
pub fn commit_and_exit(path: &Path, number: u64) {
    apart(|| {
        let (_db, table) = open(path, &relaxed());
        put(&table, "worker", number).unwrap();
        exit_at_once();
    });
}

/// The name of each of the library's threads in a process, and how often it has left the processor.
fn library_threads(process: impl std::fmt::Display) -> Vec<(String, u64)> {
    let describe = |status: String| {
        let name =
            status.lines().next()?.strip_prefix("Name:\t").filter(|name| name.starts_with("latchwork"))?;
        let counts =
            status.lines().filter_map(|line| line.split_once("ctxt_switches:\t")?.1.parse::<u64>().ok());
        Some((name.to_owned(), counts.sum()))
    };
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    threads
        .filter_map(|thread| describe(fs::read_to_string(thread.ok()?.path().join("status")).ok()?))
        .collect()
}

#[test]
fn an_idle_parent_syncs_the_commits_of_workers_that_exit_at_once() {
    in_own_process(|site, _| {
        for durability in crate::data::DURABILITIES {
            case(site, durability, |path| {
                let (db, table) = open(path, &Options::new().durability(durability));
                for number in 0..3 {
                    let syncs = db.stats().unwrap().syncs;
                    apart(|| {
                        put(&table.with_durability(Durability::Relaxed), "worker", number).unwrap();
                        exit_at_once();
                    });
                    wait_until_in_files(path, "worker", number);
                    wait_until("what was written is synced", || db.stats().unwrap().syncs > syncs);
                }
            });
        }
    });
}

#[test]
fn an_idle_parent_syncs_for_a_worker_that_is_killed_at_any_point_of_its_own_sync() {
    in_own_process(|site, _| {
        for point in ["relaxed.syncing", "log.leading", "log.written", "log.synced"] {
            case(site, point, |path| {
                let (db, table) = open(path, &relaxed());
                // So that it is the worker who reaches the point, however slow the machine is.
                latchwork::pause_threads();
                expect_killed(fork(|| {
                    table.get("attach").unwrap();
                    testing::arm(point, 0, Fate::Kill);
                    put(&table, "worker", 0).unwrap();
                    crate::support::steps::idle_until_killed();
                }));
                latchwork::resume_threads();
                wait_until_in_files(path, "worker", 0);
                commit_and_exit(path, 1);
                wait_until_in_files(path, "worker", 1);
                assert_sound(&db);
            });
        }
    });
}

/// Stores some megabytes in the data file.
pub fn fill_data_file(path: &Path) {
    apart(|| put_megabytes(&open(path, &relaxed()).1, 6));
    assert!(disk_use(&path.join("data")) > 5 * MIB);
}

pub fn delete_all_and(path: &Path, end: fn() -> !) {
    let (_db, table) = open(path, &relaxed());
    assert_eq!(table.delete_range(..).unwrap(), 60);
    end()
}

#[track_caller]
pub fn wait_until_space_is_returned(path: &Path) {
    wait_until("the space is returned", || disk_use(&path.join("data")) < MIB);
}

#[test]
fn an_idle_process_returns_the_space_that_a_worker_freed_before_it_exited() {
    in_own_process(|site, _| {
        case(site, "exit", |path| {
            fill_data_file(path);
            let idle = idler(path, &Options::new());
            apart(|| delete_all_and(path, exit_at_once));
            wait_until_space_is_returned(path);
            idle.finish();
        });
    });
}

#[test]
fn an_idle_process_finishes_the_upkeep_in_which_a_worker_was_killed() {
    in_own_process(|site, _| {
        let points = ["tree.vacuuming", "checkpoint.begun", "checkpoint.returning_space"];
        let finish_after = |point| {
            case(site, point, |path| {
                fill_data_file(path);
                let idle = idler(path, &Options::new());
                // So that it is the worker who reaches the point.
                fork::signal(idle.pid, libc::SIGSTOP);
                expect_stopped(idle.pid);
                expect_killed(fork(|| {
                    testing::arm(point, 0, Fate::Kill);
                    delete_all_and(path, crate::support::steps::idle_until_killed);
                }));
                fork::signal(idle.pid, libc::SIGCONT);
                wait_until_space_is_returned(path);
                idle.finish();
                assert_holds(path, &[]);
            });
        };
        points.map(|point| fork(|| finish_after(point))).into_iter().for_each(fork::join);
    });
}

#[test]
fn an_idle_process_drops_the_log_that_a_worker_left() {
    in_own_process(|site, _| {
        case(site, "log", |path| {
            let idle = idler(path, &Options::new());
            apart(|| {
                let (_db, table) = open(path, &relaxed());
                put_megabytes(&table, 20);
                exit_at_once();
            });
            wait_until("the first segment is dropped", || !path.join("log.0000000000000000").exists());
            idle.finish();
        });
    });
}

fn die_in_a_large_commit(path: &Path, point: &'static str, passes: u64) {
    expect_killed(fork(|| {
        let (db, table) = open(path, &relaxed());
        let mut transaction = db.begin().unwrap();
        for key in (0..1000).map(|number| key("large", number)) {
            transaction.put(&table, &key, value(&key)).unwrap();
        }
        testing::arm(point, passes, Fate::Kill);
        transaction.commit().unwrap();
    }));
}

#[test]
fn an_idle_process_undoes_the_large_commit_of_a_dead_worker() {
    in_own_process(|site, _| {
        case(site, "undone", |path| {
            let idle = Peer::start(|turns| {
                let (db, table) = open(path, &Options::new());
                testing::arm("large.sweeping", 0, Fate::Stop);
                turns.pause();
                assert_eq!(table.iter().count(), 0);
                assert_sound(&db);
            });
            die_in_a_large_commit(path, "large.leaf_written", 50);
            expect_stopped(idle.pid);
            fork::signal(idle.pid, libc::SIGCONT);
            idle.finish();
        });
    });
}

#[test]
fn an_idle_process_makes_visible_the_large_commit_that_a_dead_worker_had_logged() {
    in_own_process(|site, _| {
        case(site, "finished", |path| {
            let idle = idler(path, &Options::new());
            let (_db, reader) = open(path, &Options::new().read_only(true));
            die_in_a_large_commit(path, "large.committed", 0);
            wait_until("the commit is visible", || reader.iter().count() == 1000);
            idle.finish();
        });
    });
}

/// Stops `peer`, runs `work`, and resumes it.
fn while_stopped(peer: &Peer, work: impl FnOnce()) {
    fork::signal(peer.pid, libc::SIGSTOP);
    expect_stopped(peer.pid);
    work();
    fork::signal(peer.pid, libc::SIGCONT);
}

#[test]
fn a_deputy_syncs_for_workers_while_the_supervisor_is_stopped() {
    in_own_process(|site, _| {
        case(site, "stopped", |path| {
            let supervisor = idler(path, &Options::new());
            wait_until_asleep(&[&supervisor]);
            // Its thread is ahead of the deputy's in the queue, and dies with it.
            let worker = Peer::start(|turns| {
                let (_db, table) = open(path, &relaxed());
                turns.pause();
                put(&table, "worker", 0).unwrap();
                exit_at_once();
            });
            wait_until_asleep(&[&worker]);
            let deputy = idler(path, &Options::new());
            wait_until_asleep(&[&deputy]);
            while_stopped(&supervisor, || {
                worker.finish();
                wait_until_in_files(path, "worker", 0);
            });
            // The office has changed hands, and may change back.
            for (number, stopped) in (1..).zip([&deputy, &supervisor, &deputy]) {
                // The last commit shows in the files before its leader lets go of the log's write latch.
                wait_until_asleep(&[stopped]);
                while_stopped(stopped, || {
                    commit_and_exit(path, number);
                    wait_until_in_files(path, "worker", number);
                });
            }
            [supervisor, deputy].into_iter().for_each(Peer::finish);
        });
    });
}

#[test]
fn a_deputy_syncs_for_a_supervisor_that_is_stopped_after_hearing_of_its_own_commit() {
    in_own_process(|site, _| {
        case(site, "stopped late", |path| {
            let supervisor = Peer::start(|turns| {
                let (_db, table) = open(path, &relaxed());
                turns.pause();
                testing::arm("relaxed.syncing", 0, Fate::Stop);
                put(&table, "supervisor", 0).unwrap();
                crate::support::steps::idle_until_killed();
            });
            wait_until_asleep(&[&supervisor]);
            let deputy = idler(path, &Options::new());
            wait_until_asleep(&[&deputy]);
            supervisor.release();
            expect_stopped(supervisor.pid);
            wait_until_in_files(path, "supervisor", 0);
            supervisor.kill();
            deputy.finish();
        });
    });
}

/// Processes leave in the order in which they came, so each is the supervisor when it does.
fn hand_down(path: &Path, leave: impl Fn(Peer)) {
    let idlers: Vec<_> = (0..5).map(|_| idler(path, &Options::new())).collect();
    let last = idler(path, &Options::new());
    for (number, idle) in (0..).zip(idlers) {
        // It leaves with this commit's alert, which it has had no time to act on.
        commit_and_exit(path, 2 * number);
        leave(idle);
        wait_until_in_files(path, "worker", 2 * number);
        commit_and_exit(path, 2 * number + 1);
        wait_until_in_files(path, "worker", 2 * number + 1);
    }
    last.finish();
}

#[test]
fn each_supervisor_that_is_killed_has_a_successor() {
    in_own_process(|site, _| case(site, "killed", |path| hand_down(path, Peer::kill)));
}

#[test]
fn each_supervisor_that_closes_has_a_successor() {
    in_own_process(|site, _| case(site, "closed", |path| hand_down(path, Peer::finish)));
}

#[test]
fn the_one_survivor_of_many_deaths_at_once_becomes_the_supervisor() {
    in_own_process(|site, _| {
        for survivor in [1, 4, 7] {
            case(site, survivor, |path| {
                let mut idlers: Vec<_> = (0..8).map(|_| idler(path, &Options::new())).collect();
                let survivor = idlers.remove(survivor);
                idlers.iter().for_each(|idle| fork::signal(idle.pid, libc::SIGKILL));
                commit_and_exit(path, 0);
                wait_until_in_files(path, "worker", 0);
                survivor.finish();
            });
        }
    });
}

#[test]
fn a_supervisor_that_starts_another_program_has_a_successor() {
    in_own_process(|site, _| {
        case(site, "exec", |path| {
            let first = Peer::start(|turns| {
                let _opened = open(path, &Options::new());
                turns.pause();
                let mut sleep = std::process::Command::new("sleep");
                panic!("{}", std::os::unix::process::CommandExt::exec(sleep.arg("600")));
            });
            let second = idler(path, &Options::new());
            first.release();
            let name = format!("/proc/{}/comm", first.pid);
            first.wait_until("it is another program", || fs::read_to_string(&name).unwrap() == "sleep\n");
            commit_and_exit(path, 0);
            wait_until_in_files(path, "worker", 0);
            first.kill();
            second.finish();
        });
    });
}

#[test]
fn a_reader_that_came_first_leaves_the_duties_to_a_writer() {
    in_own_process(|site, _| {
        case(site, "reader", |path| {
            close(open(path, &Options::new())).unwrap();
            let _reader = open(path, &Options::new().read_only(true));
            let writer = idler(path, &Options::new());
            commit_and_exit(path, 0);
            wait_until_in_files(path, "worker", 0);
            assert_eq!(library_threads("self"), []);
            writer.finish();
        });
    });
}

#[test]
fn supervisors_with_equal_thread_ids_in_several_namespaces_succeed_each_other() {
    on_own_machine(|site, _| {
        for order in [[0, 1, 2, 3], [3, 2, 1, 0], [1, 0, 3, 2]] {
            case(site, order, |path| {
                let contained_idler = |_| {
                    Peer::start(|turns| {
                        unshare(libc::CLONE_NEWPID);
                        let idle = idler(path, &Options::new());
                        turns.pause();
                        idle.kill();
                        // With its first process gone, the namespace takes no thread or process more.
                        exit_at_once();
                    })
                };
                let mut idlers: Vec<_> = (0..5).map(contained_idler).map(Some).collect();
                for (number, victim) in (0..).zip(order) {
                    idlers[victim].take().unwrap().finish();
                    commit_and_exit(path, number);
                    wait_until_in_files(path, "worker", number);
                }
                idlers.into_iter().flatten().for_each(Peer::finish);
            });
        }
    });
}

#[test]
fn vacuum_finishes_once_a_snapshot_ends_or_its_holder_dies() {
    in_own_process(|site, _| {
        let finish_after = |is_killed: bool| {
            case(site, is_killed, |path| {
                fill_data_file(path);
                let idle = idler(path, &Options::new());
                let holder = Peer::start(|turns| {
                    let (db, table) = open(path, &Options::new().read_only(true));
                    let snapshot = db.snapshot().unwrap();
                    turns.pause();
                    assert_eq!(snapshot.iter(&table).map(Result::unwrap).count(), 60);
                    drop(snapshot);
                    turns.pause();
                });
                apart(|| delete_all_and(path, exit_at_once));
                // Long enough for the supervisor to try, and to find that nothing can go yet.
                std::thread::sleep(Duration::from_millis(2500));
                assert!(disk_use(&path.join("data")) > 5 * MIB);
                if is_killed {
                    fork::signal(holder.pid, libc::SIGKILL);
                } else {
                    holder.step();
                }
                wait_until_space_is_returned(path);
                idle.finish();
            });
        };
        [false, true].map(|is_killed| fork(|| finish_after(is_killed))).into_iter().for_each(fork::join);
    });
}

/// Waits for a stretch, longer than any period of the library's, in which none of its threads runs.
fn wait_until_asleep(peers: &[&Peer]) {
    let survey = || peers.iter().map(|peer| library_threads(peer.pid)).collect::<Vec<_>>();
    let (mut last, mut since) = (survey(), std::time::Instant::now());
    assert!(last.iter().all(|threads| !threads.is_empty()));
    wait_until("no thread wakes", || {
        std::thread::sleep(Duration::from_millis(100));
        let now = survey();
        if now != last {
            (last, since) = (now, std::time::Instant::now());
        }
        since.elapsed() > Duration::from_millis(2500)
    });
}

#[test]
fn an_idle_database_wakes_no_thread_whatever_came_before() {
    in_own_process(|site, _| {
        let pasts: [Event; 4] = [
            ("nothing", |_| {}),
            ("a worker's commit", |path| commit_and_exit(path, 0)),
            ("a worker's deletions", |path| apart(|| delete_all_and(path, exit_at_once))),
            ("a worker's death", |path| die_in_a_large_commit(path, "large.leaf_written", 50)),
        ];
        let sleep_after = |(name, past): Event| {
            case(site, name, |path| {
                fill_data_file(path);
                let idlers = [(); 2].map(|()| idler(path, &Options::new()));
                let writer = Peer::start(|turns| {
                    let (db, _table) = open(path, &relaxed());
                    put_many(&db.table("other").unwrap(), "writer", 1);
                    turns.pause();
                });
                past(path);
                wait_until_asleep(&[&idlers[0], &idlers[1], &writer]);
                idlers.into_iter().chain([writer]).for_each(Peer::finish);
            });
        };
        pasts.map(|past| fork(|| sleep_after(past))).into_iter().for_each(fork::join);
    });
}

#[test]
fn a_page_cleaner_comes_with_evictions_and_sleeps_once_they_end() {
    in_own_process(|site, _| {
        let has_cleaner = || library_threads("self").iter().any(|(name, _)| name == "latchwork-clean");
        let writer = Peer::start(|turns| {
            let (_roomy, table) = open(&site.path("roomy"), &relaxed());
            put_megabytes(&table, 4);
            assert!(!has_cleaner());
            let (db, table) = open(&site.path("tight"), &relaxed().cache_size(1 << 20));
            (0..8000u32).for_each(|row| table.put(row.reverse_bits().to_be_bytes(), [1; 500]).unwrap());
            wait_until("the cleaner starts", has_cleaner);
            turns.pause();
            assert_eq!(db.check().unwrap().problems, [""; 0]);
        });
        wait_until_asleep(&[&writer]);
        writer.finish();
    });
}

/// A database with its supervisor, sync and upkeep threads.
fn open_and_work(path: &Path) -> (Db, Table) {
    let (db, table) = open(path, &relaxed());
    put_megabytes(&table, 1);
    table.delete_range(..).unwrap();
    wait_until("every thread starts", || library_threads("self").len() >= 3);
    (db, table)
}

fn pause_threads() {
    latchwork::pause_threads();
    wait_until("the threads end", || library_threads("self").is_empty());
}

#[test]
fn paused_threads_are_gone_and_take_up_their_work_when_resumed() {
    in_own_process(|site, _| {
        let paths = ["a", "b"].map(|name| site.path(name));
        let opened = [open_and_work(&paths[0]), open_and_work(&paths[1])];
        for number in 0..3 {
            opened.iter().for_each(|(_, table)| put(table, "pending", number).unwrap());
            pause_threads();
            latchwork::resume_threads();
            paths.iter().for_each(|path| wait_until_in_files(path, "pending", number));
            // The supervisor is back too.
            commit_and_exit(&paths[1], number);
            wait_until_in_files(&paths[1], "worker", number);
        }
    });
}

#[test]
fn a_relaxed_commit_syncs_by_itself_while_threads_are_paused() {
    in_own_process(|site, _| {
        let (db, table) = open_and_work(&site.path("db"));
        put(&table, "armed", 0).unwrap();
        pause_threads();
        // That timer would stay in charge until the threads resume, even with nothing left to sync.
        db.sync().unwrap();
        latchwork::sync_before_exit();
        put(&table, "paused", 0).unwrap();
        assert!(is_in_files(&site.path("db"), "paused", 0));
        assert_eq!(library_threads("self"), []);
        close((db, table)).unwrap();
        latchwork::resume_threads();
        assert_eq!(library_threads("self"), []);
    });
}

#[test]
fn a_supervisor_that_is_paused_has_a_successor() {
    in_own_process(|site, _| {
        let path = site.path("db");
        let _opened = open_and_work(&path);
        let idle = idler(&path, &Options::new());
        pause_threads();
        commit_and_exit(&path, 0);
        wait_until_in_files(&path, "worker", 0);
        idle.finish();
    });
}

#[test]
fn a_child_forked_during_a_pause_has_threads_once_it_uses_the_database() {
    in_own_process(|site, _| {
        let path = site.path("db");
        let (_db, table) = open_and_work(&path);
        pause_threads();
        apart(|| {
            latchwork::resume_threads();
            assert_eq!(library_threads("self"), []);
            table.get("attach").unwrap();
            commit_and_exit(&path, 0);
            wait_until_in_files(&path, "worker", 0);
        });
    });
}

#[test]
fn the_last_process_syncs_every_database_when_it_exits_or_says_that_it_will() {
    in_own_process(|site, _| {
        let endings: [(&str, fn() -> !); 2] = [
            ("exit", || std::process::exit(0)),
            ("sync_before_exit", || {
                latchwork::sync_before_exit();
                exit_at_once()
            }),
        ];
        for (name, end) in endings {
            case(site, name, |path| {
                let paths = ["a", "b"].map(|name| path.with_file_name(name));
                let is_orphan = Number::new();
                // The worker inherits its handles from a parent that then dies.
                let (orphan_ended, orphan_lives) = std::io::pipe().unwrap();
                expect_killed(fork(|| {
                    let opened = paths.each_ref().map(|path| open(path, &relaxed()));
                    fork(|| {
                        wait_until("the parent dies", || is_orphan.get() == 1);
                        opened.iter().for_each(|(_, table)| _ = table.get("attach").unwrap());
                        opened.iter().for_each(|(_, table)| put(table, "last", 0).unwrap());
                        end();
                    });
                    die();
                }));
                drop(orphan_lives);
                is_orphan.set(1);
                std::io::read_to_string(orphan_ended).unwrap();
                for path in &paths {
                    assert!(is_in_files(path, "last", 0));
                    assert_holds(path, &[("last", 1)]);
                }
            });
        }
    });
}
