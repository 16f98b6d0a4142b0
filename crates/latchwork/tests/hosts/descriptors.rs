//! The descriptor table is the program's: it may lack the standard streams, or be emptied at any time.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use latchwork::latch::Shared;
use latchwork::testing::TestOptions;
use latchwork::{Db, Durability, Options};

use crate::data::{
    DURABILITIES, LAYERS, Layer, OLD, REGIONS, Region, assert_has, assert_holds, assert_says, close, key,
    make, open, put, put_many, put_until_error, relaxed, small, value, wait_until_in_files,
};
use crate::host::{apart, case, exit_at_once, in_own_process, mount_overlay, on_own_machine};
use crate::peer::{Bystander, Number, Peer};
use crate::support::fork::{self, fork};
use crate::support::steps::{assert_sound, text};
use crate::support::{files, wait_until};

fn is_open(number: RawFd) -> bool {
    // SAFETY: `F_GETFD` takes no pointer, and only looks.
    unsafe { libc::fcntl(number, libc::F_GETFD) >= 0 }
}

/// Writes as a logger does, and says whether anything took the line.
fn log_a_line(stream: RawFd) -> bool {
    let line = b"worker started\n";
    // SAFETY: the pointer is to that many bytes.
    unsafe { libc::write(stream, line.as_ptr().cast(), line.len()) >= 0 }
}

/// Runs `work` with `streams` closed. Its failure is printed once they are back.
fn without_streams(streams: &[RawFd], work: impl FnOnce()) {
    let stderr = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), 500).unwrap();
    // SAFETY: nothing owns a standard stream, and the standard library bears their being closed.
    streams.iter().for_each(|&stream| assert_eq!(unsafe { libc::close(stream) }, 0));
    std::panic::set_hook(Box::new(move |panic| {
        _ = rustix::io::write(&stderr, format!("{panic}\n").as_bytes())
    }));
    work();
}

#[test]
fn closed_standard_streams_stay_closed_and_lead_to_no_file() {
    in_own_process(|site, _| {
        let choices: [&[RawFd]; 5] = [&[0], &[1], &[2], &[0, 2], &[0, 1, 2]];
        for (layer, streams) in LAYERS.into_iter().flat_map(|layer| choices.map(|streams| (layer, streams))) {
            case(site, (layer, streams), |path| {
                // The first makes the files, and the second finds them.
                let use_once = || {
                    let tally = layer.open(path).unwrap();
                    tally.add().unwrap();
                    assert!(!streams.iter().copied().any(log_a_line));
                    wait_until("the streams are closed", || !streams.iter().copied().any(is_open));
                    tally.add().unwrap();
                    tally.close().unwrap();
                    assert!(!streams.iter().copied().any(is_open));
                };
                (0..2).for_each(|_| apart(|| without_streams(streams, use_once)));
                assert_eq!(layer.count_at(path), 4);
            });
        }
    });
}

#[test]
fn a_thread_that_logs_to_closed_streams_throughout_never_hits_a_file() {
    in_own_process(|site, _| {
        case(site, "all layers", |path| {
            without_streams(&[0, 1, 2], || {
                static IS_DONE: AtomicBool = AtomicBool::new(false);
                let logger = std::thread::spawn(|| {
                    let attempts = std::iter::repeat_with(|| (0..3).any(log_a_line));
                    attempts.take_while(|_| !IS_DONE.load(SeqCst)).filter(|&is_taken| is_taken).count()
                });
                for layer in LAYERS {
                    let path = path.with_file_name(format!("{layer:?}"));
                    (0..5).for_each(|_| layer.open(&path).unwrap().add().unwrap());
                    assert_eq!(layer.count_at(&path), 5);
                }
                let (db, table) = open(path, &small().durability(Durability::Relaxed));
                put_many(&table, "new", 2000);
                db.backup(path.with_file_name("backup")).unwrap();
                close((db, table)).unwrap();
                IS_DONE.store(true, SeqCst);
                assert_eq!(logger.join().unwrap(), 0, "lines were written to a file");
                assert_holds(path, &[("new", 2000)]);
                assert_holds(&path.with_file_name("backup"), &[("new", 2000)]);
            });
        });
    });
}

/// The daemon's recipe.
fn close_everything() {
    // SAFETY: the only descriptors that anything here owns are the library's, which is under test.
    (3..1024).for_each(|number| _ = unsafe { libc::close(number) });
}

/// The program's own files, under the lowest free numbers.
struct OwnFiles(Vec<(PathBuf, File)>);

impl OwnFiles {
    const TEXT: &[u8] = b"the program's own\n";

    fn beside(path: &Path) -> Self {
        let create = |number| {
            let path = path.with_file_name(format!("own-{}-{number}", std::process::id()));
            let mut file = File::create_new(&path).unwrap();
            file.write_all(Self::TEXT).unwrap();
            (path, file)
        };
        Self((0..24).map(create).collect())
    }

    #[track_caller]
    fn assert_untouched(&self) {
        for (path, file) in &self.0 {
            assert!(is_open(file.as_raw_fd()), "{path:?} was closed");
            assert_eq!(
                file.metadata().unwrap().ino(),
                path.metadata().unwrap().ino(),
                "{path:?} was replaced"
            );
            assert!(fs::read(path).unwrap() == Self::TEXT, "{path:?} was written to");
            assert_eq!((&*file).stream_position().unwrap(), Self::TEXT.len() as u64);
            let facts = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd())).unwrap();
            assert!(!facts.contains("lock:"), "{path:?} was locked");
        }
    }
}

#[test]
fn a_forked_daemon_that_closes_everything_just_works() {
    in_own_process(|site, _| {
        for (durability, region) in DURABILITIES.into_iter().zip(REGIONS) {
            case(site, (durability, region), |path| {
                let mut held = Some(open(path, &region.options().durability(durability)));
                put_many(&held.as_ref().unwrap().1, "parent", 10);
                apart(|| {
                    close_everything();
                    let (own, (db, table)) = (OwnFiles::beside(path), held.take().unwrap());
                    put_many(&table, "daemon", 600);
                    db.reclaim().unwrap();
                    apart(|| {
                        put_many(&table, "worker", 10);
                        own.assert_untouched();
                    });
                    close((db, table)).unwrap();
                    own.assert_untouched();
                });
                put_many(&held.as_ref().unwrap().1, "later", 10);
                close(held.unwrap()).unwrap();
                assert_holds(path, &[("parent", 10), ("daemon", 600), ("worker", 10), ("later", 10)]);
            });
        }
    });
}

#[test]
fn a_child_forked_before_or_after_everything_was_closed_works_in_every_layer() {
    in_own_process(|site, _| {
        for (layer, parent_closes) in LAYERS.into_iter().flat_map(|layer| [(layer, false), (layer, true)]) {
            case(site, (layer, parent_closes), |path| {
                apart(|| {
                    let tally = layer.open(path).unwrap();
                    tally.add().unwrap();
                    let become_daemon = || {
                        close_everything();
                        OwnFiles::beside(path)
                    };
                    let inherited = parent_closes.then(become_daemon);
                    apart(|| {
                        let own = inherited.unwrap_or_else(become_daemon);
                        tally.add().unwrap();
                        tally.close().unwrap();
                        own.assert_untouched();
                    });
                });
                assert_eq!(layer.count_at(path), 2);
            });
        }
    });
}

#[test]
fn closing_everything_without_a_fork_harms_no_file_and_loses_no_commit() {
    in_own_process(|site, _| {
        for region in REGIONS {
            for (durability, reuses) in
                DURABILITIES.into_iter().flat_map(|each| [(each, false), (each, true)])
            {
                case(site, (region, durability, reuses), |path| {
                    let acknowledged = Number::new();
                    apart(|| {
                        let (db, table) = open(path, &region.options().without_threads());
                        put_many(&table.with_durability(Durability::Relaxed), "before", 1000);
                        close_everything();
                        let own = reuses.then(|| OwnFiles::beside(path));
                        let (count, error) =
                            put_until_error(&table.with_durability(durability), "after", 1000);
                        acknowledged.set(count);
                        assert!(
                            durability == Durability::Relaxed || count == 0,
                            "{count} were called durable"
                        );
                        let mut errors =
                            vec![error.unwrap(), db.sync().unwrap_err(), db.reclaim().unwrap_err()];
                        for key in (0..1000).map(|number| key("before", number)) {
                            match table.get(&key) {
                                Ok(found) => assert_eq!(found, Some(value(&key))),
                                Err(error) => errors.push(error),
                            }
                        }
                        errors.extend(db.stats().err());
                        errors.push(close((db, table)).unwrap_err());
                        errors
                            .iter()
                            .for_each(|error| assert_says(error, "closed latchwork's file descriptors"));
                        own.inspect(OwnFiles::assert_untouched);
                    });
                    assert_holds(path, &[("before", 1000), ("after", acknowledged.get())]);
                });
            }
        }
    });
}

#[test]
fn a_timer_that_fires_after_everything_was_closed_harms_no_file() {
    in_own_process(|site, _| {
        case(site, "relaxed", |path| {
            apart(|| {
                let (db, table) = open(path, &relaxed());
                put_many(&table, "before", 1);
                close_everything();
                let own = OwnFiles::beside(path);
                // Several times the timer. Nothing shows that it has fired and failed.
                std::thread::sleep(std::time::Duration::from_millis(300));
                drop((db, table));
                own.assert_untouched();
            });
            assert_holds(path, &[("before", 1)]);
        });
    });
}

#[test]
fn a_log_or_a_pool_acknowledges_nothing_once_everything_was_closed() {
    in_own_process(|site, _| {
        for layer in [Layer::Log, Layer::Pool] {
            case(site, layer, |path| {
                apart(|| {
                    let tally = layer.open(path).unwrap();
                    tally.add().unwrap();
                    close_everything();
                    let own = OwnFiles::beside(path);
                    assert_says(&tally.add().unwrap_err(), "closed latchwork's file descriptors");
                    assert!(tally.close().is_err());
                    own.assert_untouched();
                });
                assert!((1..=2).contains(&layer.count_at(path)));
            });
        }
    });
}

/// One process closes everything while it holds a snapshot, and others come and go.
fn close_everything_among_others(path: &Path, region: Region) {
    let (options, acknowledged) = (region.options(), Number::new());
    // It is first, and so the supervisor.
    let closer = Peer::start(|turns| {
        let (db, table) = open(path, &options);
        table.put("key", "old").unwrap();
        let snapshot = db.snapshot().unwrap();
        turns.pause();
        close_everything();
        let own = OwnFiles::beside(path);
        // Another process's sync may cover one of these, and it is then rightly acknowledged.
        acknowledged.set(put_until_error(&table, "closer", 50).0);
        (0..50).for_each(|_| _ = table.put("failing", ""));
        turns.pause();
        if let Ok(found) = snapshot.get(&table, "key") {
            assert_eq!(found.unwrap(), b"old");
        }
        drop((snapshot, table, db));
        own.assert_untouched();
    });
    let bystander = Bystander::start(path, &options);
    closer.step();
    let bystanders = bystander.finish();
    // Each of these would be the last to close, or the first to open, if the closer were dead.
    for _ in 0..2 {
        let (db, table) = open(path, &options);
        table.put("key", "new").unwrap();
        db.reclaim().unwrap();
        let stats = db.stats().unwrap();
        assert!(stats.processes.contains(&(closer.pid as u32)), "it was taken for dead");
        assert_eq!((stats.resets, stats.oldest_snapshot.unwrap().pid), (0, closer.pid as u32));
        close((db, table)).unwrap();
    }
    closer.finish();
    assert_holds(path, &[bystanders, ("closer", acknowledged.get())]);
}

#[test]
fn others_see_no_error_and_no_death_when_one_process_closes_everything() {
    in_own_process(|site, _| {
        for region in REGIONS {
            case(site, region, |path| close_everything_among_others(path, region));
        }
    });
}

#[test]
fn on_overlayfs_a_process_that_closes_everything_is_not_taken_for_dead() {
    on_own_machine(|site, _| {
        case(site, "overlay", |path| {
            mount_overlay(site, path);
            close_everything_among_others(&path.join("db"), Region::InRam);
        });
    });
}

fn close_everything_under_a_latch(path: &Path) {
    let holder = Peer::start(|turns| {
        let shared = Shared::<u64>::open(path).unwrap();
        let mut held = shared.write().unwrap();
        close_everything();
        turns.pause();
        *held += 1;
    });
    let shared = Shared::<u64>::open(path).unwrap();
    let waited = shared.write_for(std::time::Duration::from_millis(300)).map(drop);
    assert!(matches!(waited, Err(latchwork::Error::Timeout { .. })), "two hold the latch: {waited:?}");
    holder.finish();
    assert_eq!(*shared.write().unwrap(), 1);
}

#[test]
fn a_latch_stays_held_by_a_process_that_closes_everything() {
    in_own_process(|site, _| case(site, "plain", close_everything_under_a_latch));
}

#[test]
fn another_process_syncs_for_a_supervisor_that_has_closed_everything() {
    in_own_process(|site, _| {
        case(site, "idle peer", |path| {
            let closer = Peer::start(|turns| {
                let (_db, table) = open(path, &relaxed());
                put(&table.with_durability(Durability::Durable), "closer", 0).unwrap();
                turns.pause();
                close_everything();
                put(&table, "closer", 1).unwrap();
                turns.pause();
                exit_at_once();
            });
            let _idle = open(path, &Options::new());
            closer.step();
            wait_until_in_files(path, "closer", 1);
            closer.finish();
        });
    });
}

/// Opens `first`, closes everything, and opens `second` under the same numbers. Both hold more than the
/// cache does. Whatever is done with the first handle must neither show nor harm the second.
fn open_under_the_same_numbers(first: &Path, second: &Path) {
    let options = small().without_threads();
    let (old_db, old_table) = open(first, &options);
    close_everything();
    let (db, table) = open(second, &options);
    for key in (0..2000).map(|number| key("first", number)) {
        if let Ok(found) = old_table.get(&key) {
            assert!(found == Some(value(&key)), "{key} was read from the other database");
        }
    }
    assert!(old_table.put("stray", "").is_err());
    drop((old_db, old_table));
    put_many(&table, "second", 20);
    assert_sound(&db);
    assert!(first == second || text(&table, "stray").is_none());
    close((db, table)).unwrap();
    assert_holds(first, &[("first", 2000)]);
    assert_holds(second, &[("second", 20)]);
}

fn make_larger_than_the_cache(path: &Path, prefix: &str) {
    apart(|| put_many(&open(path, &small().durability(Durability::Relaxed)).1, prefix, 2000));
}

#[test]
fn a_second_database_under_the_same_numbers_is_neither_read_nor_harmed() {
    in_own_process(|site, _| {
        case(site, "another", |path| {
            let other = path.with_file_name("other");
            make_larger_than_the_cache(path, "first");
            make_larger_than_the_cache(&other, "other");
            open_under_the_same_numbers(path, &other);
        });
        case(site, "the same again", |path| {
            make_larger_than_the_cache(path, "first");
            open_under_the_same_numbers(path, path);
        });
    });
}

#[test]
fn an_older_copy_under_the_same_numbers_is_not_read_in_place_of_the_database() {
    in_own_process(|site, _| {
        case(site, "copy", |path| {
            let copy = path.with_file_name("copy");
            apart(|| {
                let (_db, table) = open(path, &small().durability(Durability::Relaxed));
                (0..2000).for_each(|number| table.put(key("first", number), [b'?'; 1000]).unwrap());
            });
            files::copy(path, &copy);
            make_larger_than_the_cache(path, "first");
            open_under_the_same_numbers(path, &copy);
        });
    });
}

#[test]
fn a_program_that_is_started_inherits_no_descriptor() {
    in_own_process(|site, _| {
        let inherited = || Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
        let before = inherited();
        let tallies = LAYERS.map(|layer| layer.open(&site.path(&format!("{layer:?}"))).unwrap());
        tallies.iter().for_each(|tally| tally.add().unwrap());
        assert_eq!(inherited(), before);
    });
}

#[test]
fn closing_gives_every_descriptor_back() {
    in_own_process(|site, _| {
        let count = || fs::read_dir("/proc/self/fd").unwrap().count();
        let before = count();
        make(&site.path("db"), &small());
        let (db, table) = open(&site.path("db"), &small().durability(Durability::Relaxed));
        assert_has(&table, OLD.0, OLD.1);
        put_many(&table, "new", 2000);
        db.backup(site.path("backup")).unwrap();
        close((db, table)).unwrap();
        assert!(Db::open(site.path("counters")).is_err());
        assert_eq!(count(), before);
    });
}

#[test]
fn a_signal_that_the_program_blocks_is_not_taken_by_our_threads() {
    in_own_process(|site, _| {
        let program = fork(|| {
            let (_db, table) = open(&site.path("db"), &relaxed());
            put_many(&table, "new", 1);
            // SAFETY: a signal set is plain integers, and each call gets valid pointers or null.
            let taken = unsafe {
                let mut set = std::mem::zeroed();
                libc::sigemptyset(&raw mut set);
                libc::sigaddset(&raw mut set, libc::SIGTERM);
                libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
                libc::kill(libc::getpid(), libc::SIGTERM);
                libc::sigwaitinfo(&raw const set, std::ptr::null_mut())
            };
            assert_eq!(taken, libc::SIGTERM);
        });
        fork::join(program);
    });
}
