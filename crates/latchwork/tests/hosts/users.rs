//! Several users: readers, processes that drop root, and services that share a database.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use latchwork::testing::{self, Fate, TestOptions};
use latchwork::{Durability, Error, Options};
use rustix::fs::{Access, Gid, Uid};

use crate::data::{
    CRASHED, DURABILITIES, OLD, REGIONS, Region, assert_has, assert_holds, assert_says, close, crash, key,
    make, open, put, put_many, put_megabytes, put_until_error, relaxed, small, try_open, value,
    wait_until_in_files,
};
use crate::duties::{commit_and_exit, idler};
use crate::host::{
    ALICE, BOB, CAROL, apart, become_user, case, files_in_ram, lacks_tool, make_directory, on_own_machine,
    run, set_mode, unshare,
};
use crate::peer::{Bystander, Number, Peer};
use crate::support::fork::{self, expect_stopped, fork, join};
use crate::support::steps::assert_sound;
use crate::support::{Site, container, seeds, sized};

const STAFF: u32 = 54_400;

/// Why a process cannot write.
#[derive(Clone, Copy, Debug)]
enum Reader {
    AnotherUser,
    ReadOnlyMount,
}

const READERS: [Reader; 2] = [Reader::AnotherUser, Reader::ReadOnlyMount];

impl Reader {
    /// Makes this forked process such a reader, and returns its options.
    fn enter(self, site: &Site, path: &Path) -> Options {
        match self {
            Self::AnotherUser => become_user(BOB, &[]),
            Self::ReadOnlyMount => {
                unshare(libc::CLONE_NEWNS);
                container::make_read_only(site, path);
            }
        }
        small().read_only(true)
    }
}

fn for_readers(site: &Site, work: impl Fn(&Path, Reader)) {
    for reader in READERS {
        case(site, reader, |path| {
            make_directory(path, ALICE, ALICE, 0o755);
            make(path, &small());
            work(path, reader);
        });
    }
}

/// The owner opens, writes enough to rewrite every file, and closes, with no wait for anyone.
fn write_as_owner(path: &Path) {
    apart(|| {
        become_user(ALICE, &[]);
        let (db, table) = open(path, &small().durability(Durability::Relaxed));
        table.delete(key(OLD.0, 0)).unwrap();
        put_many(&table, "new", 1000);
        db.reclaim().unwrap();
        close((db, table)).unwrap();
    });
}

#[track_caller]
fn assert_needs_write_access(error: &Error) {
    assert!(matches!(error, Error::Refused { .. }), "{error:?}");
    assert_says(error, "write access");
}

#[test]
fn a_reader_does_not_hold_the_owner_up_and_then_reads_nothing_stale() {
    on_own_machine(|site, _| {
        for_readers(site, |path, reader| {
            let idle = Peer::start(|turns| {
                let options = reader.enter(site, path);
                let (db, table) = open(path, &options);
                assert_has(&table, OLD.0, OLD.1);
                let (snapshot, mut entries) = (db.snapshot().unwrap(), table.iter());
                entries.next().unwrap().unwrap();
                turns.pause();

                let deleted = key(OLD.0, 0);
                let counts = [
                    table.get(&deleted).map(|found| found.into_iter().count()),
                    table.contains_key(&deleted).map(usize::from),
                    table.prefix(&deleted).try_fold(0, |count, entry| entry.map(|_| count + 1)),
                    db.snapshot().and_then(|now| now.contains_key(&table, &deleted)).map(usize::from),
                    db.transact(|now| now.contains_key(&table, &deleted)).map(usize::from),
                    table.size().map(|size| usize::from(size.entries == OLD.1)),
                ];
                for count in counts {
                    count
                        .map_or_else(|error| assert_needs_write_access(&error), |count| assert_eq!(count, 0));
                }
                // What began before may go on showing its own moment.
                assert!(snapshot.get(&table, &deleted).map_or(true, |found| found == Some(value(&deleted))));
                assert!(entries.map_while(Result::ok).all(|(key, _)| key.starts_with(OLD.0.as_bytes())));
                assert_has(&open(path, &options).1, "new", 1000);
            });
            write_as_owner(path);
            idle.finish();
        });
    });
}

#[test]
fn a_reader_that_is_stopped_while_it_opens_does_not_hold_the_owner_up() {
    on_own_machine(|site, _| {
        for_readers(site, |path, reader| {
            let stopped = fork(|| {
                let options = reader.enter(site, path);
                testing::arm("open.region_mapped", 0, Fate::Stop);
                assert_has(&open(path, &options).1, "new", 1000);
            });
            expect_stopped(stopped);
            write_as_owner(path);
            fork::signal(stopped, libc::SIGCONT);
            join(stopped);
        });
    });
}

#[test]
fn a_reader_who_comes_while_the_owner_writes_gets_current_data_or_is_told_what_to_change() {
    on_own_machine(|site, _| {
        for region in REGIONS {
            for_readers(site, |path, reader| {
                let (_db, table) =
                    open(path, &region.options().durability(Durability::Relaxed).without_threads());
                put_many(&table, "unsynced", 10);
                apart(|| match try_open(path, &reader.enter(site, path)) {
                    Ok((_db, table)) => assert_has(&table, "unsynced", 10),
                    Err(error) => assert_needs_write_access(&error),
                });
            });
        }
    });
}

#[test]
fn a_reader_who_races_an_owner_that_comes_and_goes_never_reads_an_old_value() {
    on_own_machine(|site, _| {
        for_readers(site, |path, reader| {
            let (acknowledged, reads) = (Number::new(), Number::new());
            let racer = Peer::start(|turns| {
                let options = reader.enter(site, path);
                let read = || {
                    let (_db, table) = try_open(path, &options)?;
                    for _ in 0..200 {
                        let newest = acknowledged.get();
                        assert!(
                            newest == 0 || table.contains_key(key("new", newest - 1))?,
                            "a commit is missing"
                        );
                        reads.set(newest);
                    }
                    Ok(())
                };
                turns.pause_doing(|| read().unwrap_or_else(|error| assert_needs_write_access(&error)));
            });
            for number in 0..sized(25, 1000) {
                let (db, table) = open(path, &small().durability(Durability::Relaxed));
                put(&table, "new", number).unwrap();
                acknowledged.add();
                close((db, table)).unwrap();
                if number % 5 == 4 {
                    racer.wait_until("the reader gets in", || reads.get() > number);
                }
            }
            racer.finish();
        });
    });
}

#[test]
fn a_reader_who_asks_to_write_is_refused_and_changes_nothing() {
    on_own_machine(|site, _| {
        for_readers(site, |path, reader| {
            let before = crate::support::files::contents(path);
            apart(|| {
                let error = reader.enter(site, path).read_only(false).open(path).unwrap_err();
                assert!(matches!(error, Error::Io { .. } | Error::Refused { .. }), "{error:?}");
            });
            assert!(crate::support::files::contents(path) == before);
            assert_eq!(files_in_ram().len(), 0);
        });
    });
}

/// What a server does once it has opened its files.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Confinement {
    UserOnly,
    PrivateParent,
    Chroot,
}

const CONFINEMENTS: [Confinement; 3] =
    [Confinement::UserOnly, Confinement::PrivateParent, Confinement::Chroot];

impl Confinement {
    fn prepare(self, path: &Path) {
        fs::create_dir(path.with_file_name("jail")).unwrap();
        set_mode(path.parent().unwrap(), if self == Self::PrivateParent { 0o700 } else { 0o755 });
    }

    fn enter(self, path: &Path) {
        if self == Self::Chroot {
            std::os::unix::fs::chroot(path.with_file_name("jail")).unwrap();
            std::env::set_current_dir("/").unwrap();
        }
        become_user(ALICE, &[]);
    }
}

#[test]
fn small_writes_and_a_close_work_after_root_is_dropped() {
    on_own_machine(|site, _| {
        for confinement in CONFINEMENTS {
            for (durability, is_fresh) in DURABILITIES.into_iter().zip([true, false]) {
                case(site, (confinement, durability), |path| {
                    confinement.prepare(path);
                    if !is_fresh {
                        make(path, &Options::new());
                    }
                    apart(|| {
                        let (db, table) = open(path, &Options::new().durability(durability));
                        confinement.enter(path);
                        put_many(&table, "new", 1000);
                        assert_sound(&db);
                        assert!(db.stats().unwrap().commits >= 1000);
                        close((db, table)).unwrap();
                    });
                    assert_holds(path, &[("new", 1000)]);
                });
            }
        }
    });
}

/// Takes a new database's log to a little before the end of its first segment.
fn write_to_near_a_segments_end(db: &latchwork::Db, table: &latchwork::Table) {
    while db.stats().unwrap().log_since_checkpoint < (4 << 20) - 100_000 {
        table.put("filler", vec![fastrand::u8(..); 30_000]).unwrap();
    }
}

fn with_short_segments() -> Options {
    relaxed().log_sizes(1 << 20, 4 << 20)
}

#[test]
fn small_writes_work_after_root_is_dropped_though_it_opened_near_a_segments_end() {
    on_own_machine(|site, _| {
        case(site, "opened late", |path| {
            apart(|| {
                let (db, table) = open(path, &with_short_segments().without_threads());
                write_to_near_a_segments_end(&db, &table);
            });
            apart(|| {
                let (db, table) = open(path, &with_short_segments());
                become_user(ALICE, &[]);
                put_many(&table, "new", 1000);
                close((db, table)).unwrap();
            });
            assert_holds(path, &[("new", 1000)]);
        });
    });
}

#[test]
fn small_writes_work_after_root_is_dropped_though_it_wrote_up_to_a_segments_end() {
    on_own_machine(|site, _| {
        case(site, "loaded first", |path| {
            apart(|| {
                let (db, table) = open(path, &with_short_segments());
                write_to_near_a_segments_end(&db, &table);
                db.sync().unwrap();
                become_user(ALICE, &[]);
                put_many(&table, "new", 300);
                close((db, table)).unwrap();
            });
            assert_holds(path, &[("new", 300)]);
        });
    });
}

#[test]
fn a_write_that_needs_root_back_names_the_option_and_loses_nothing() {
    on_own_machine(|site, _| {
        for (confinement, durability) in CONFINEMENTS.into_iter().zip(DURABILITIES.into_iter().cycle()) {
            case(site, (confinement, durability), |path| {
                let acknowledged = Number::new();
                confinement.prepare(path);
                apart(|| {
                    let (_db, table) = open(path, &small().durability(durability));
                    confinement.enter(path);
                    let (count, error) = put_until_error(&table, "new", 5000);
                    acknowledged.set(count);
                    assert_says(&error.unwrap(), "`owner`");
                });
                assert_holds(path, &[("new", acknowledged.get())]);
            });
        }
    });
}

#[test]
fn a_worker_that_drops_root_before_its_first_use_is_told_of_the_option() {
    on_own_machine(|site, _| {
        let (_db, table) = open(&site.path("db"), &small());
        apart(|| {
            become_user(ALICE, &[]);
            assert_says(&put(&table, "new", 0).unwrap_err(), "`owner`");
        });
    });
}

#[test]
fn others_see_no_error_when_one_process_has_dropped_root() {
    on_own_machine(|site, _| {
        let (path, acknowledged) = (site.path("db"), Number::new());
        // It is first, and so the supervisor.
        let dropper = Peer::start(|turns| {
            let (_db, table) = open(&path, &small());
            become_user(ALICE, &[]);
            turns.pause();
            acknowledged.set(put_until_error(&table, "dropper", 1000).0);
            (0..50).for_each(|_| _ = table.put("failing", ""));
            turns.pause();
        });
        let bystander = Bystander::start(&path, &small());
        dropper.step();
        apart(|| put_many(&open(&path, &small().durability(Durability::Relaxed)).1, "root", 1000));
        let bystanders = bystander.finish();
        let idle = idler(&path, &small());
        commit_and_exit(&path, 0);
        wait_until_in_files(&path, "worker", 0);
        idle.finish();
        dropper.finish();
        assert_holds(&path, &[bystanders, ("root", 1000), ("dropper", acknowledged.get())]);
    });
}

#[test]
fn space_is_returned_though_the_supervisor_has_dropped_root() {
    on_own_machine(|site, _| {
        let path = site.path("db");
        close(open(&path, &small())).unwrap();
        let dropper = Peer::start(|turns| {
            let _opened = open(&path, &Options::new());
            become_user(ALICE, &[]);
            turns.pause();
        });
        let idle = idler(&path, &Options::new());
        apart(|| {
            let (db, table) = open(&path, &relaxed());
            put_megabytes(&table, 6);
            db.reclaim().unwrap();
            table.delete_range(..).unwrap();
            db.sync().unwrap();
            crate::host::exit_at_once();
        });
        crate::duties::wait_until_space_is_returned(&path);
        [dropper, idle].into_iter().for_each(Peer::finish);
    });
}

#[test]
fn with_an_owner_everything_works_after_root_is_dropped() {
    on_own_machine(|site, _| {
        for (confinement, region) in
            CONFINEMENTS.into_iter().flat_map(|each| REGIONS.map(|region| (each, region)))
        {
            case(site, (confinement, region), |path| {
                confinement.prepare(path);
                // Root's files, which the option must give away too.
                make(path, &small());
                apart(|| {
                    let (db, table) =
                        open(path, &region.options().durability(Durability::Relaxed).owner(ALICE, ALICE));
                    confinement.enter(path);
                    put_many(&table, "new", 2000);
                    db.reclaim().unwrap();
                    assert_sound(&db);
                    close((db, table)).unwrap();
                });
                assert_holds(path, &[OLD, ("new", 2000)]);
                assert_eq!(files_in_ram().len(), 0);
            });
        }
    });
}

/// A server forks its workers, which give up root before or after the fork.
fn fork_workers_with_an_owner(path: &Path, confinement: Confinement, region: Region) {
    confinement.prepare(path);
    apart(|| {
        let (db, table) = open(path, &region.options().durability(Durability::Relaxed).owner(ALICE, ALICE));
        apart(|| {
            confinement.enter(path);
            put_many(&table, "dropped after", 1000);
        });
        confinement.enter(path);
        apart(|| put_many(&table, "dropped before", 1000));
        close((db, table)).unwrap();
    });
    assert_holds(path, &[("dropped after", 1000), ("dropped before", 1000)]);
}

#[test]
fn with_an_owner_forked_workers_write_after_root_is_dropped() {
    on_own_machine(|site, _| {
        for region in REGIONS {
            case(site, region, |path| fork_workers_with_an_owner(path, Confinement::UserOnly, region));
        }
    });
}

#[test]
fn an_owner_is_given_no_file_outside_the_database() {
    on_own_machine(|site, _| {
        use std::os::unix::fs::MetadataExt;
        let (path, outside) = (site.path("db"), site.path("outside"));
        make(&path, &small());
        fs::write(&outside, "root's").unwrap();
        fs::write(path.join("notes"), "root's").unwrap();
        std::os::unix::fs::symlink(&outside, path.join("latchwork.lock.link")).unwrap();
        fs::hard_link(&outside, path.join("latchwork.lock.second")).unwrap();
        close(open(&path, &small().owner(ALICE, ALICE))).unwrap();
        let owners = [outside, path.join("notes"), site.path(""), path.join("data")];
        assert_eq!(owners.map(|path| path.metadata().unwrap().uid()), [0, 0, 0, ALICE]);
    });
}

const USERS: [u32; 3] = [ALICE, BOB, CAROL];
const GROUPS: [u32; 3] = [STAFF, STAFF + 1, STAFF + 2];
/// No directory names this user or this group.
const STRANGER: u32 = 54_999;

/// Gives `path` a random owner, group, mode and list, and describes them.
fn make_random_directory(path: &Path, random: &mut fastrand::Rng, digits: &[u32]) -> String {
    let (user, group) =
        (random.choice([0, ALICE, BOB]).unwrap(), random.choice([0, STAFF, STAFF + 1]).unwrap());
    let mode = 0o700 | random.choice(digits).unwrap() << 3 | random.choice(digits).unwrap();
    make_directory(path, user, group, mode);
    let names =
        USERS.map(|user| format!("u:{user}")).into_iter().chain(GROUPS.map(|group| format!("g:{group}")));
    let mut entries = Vec::new();
    for name in names.chain(["m:".into()]) {
        if random.u8(..6) == 0 {
            entries.push(format!("{name}:{}", random.choice(digits).unwrap()));
        }
    }
    if !entries.is_empty() {
        run(Command::new("setfacl").args(["-m", &entries.join(",")]).arg(path));
    }
    format!("{user}:{group} {mode:o} {entries:?}")
}

/// What the kernel answers to `ask` for that user in those groups.
fn asking_as<T: Send>(user: u32, groups: &[u32], ask: impl FnOnce() -> T + Send) -> T {
    let in_own_thread = || {
        let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw).collect();
        rustix::thread::set_thread_groups(&groups).unwrap();
        rustix::thread::set_thread_gid(Gid::from_raw(STRANGER)).unwrap();
        rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
        ask()
    };
    std::thread::scope(|scope| scope.spawn(in_own_thread).join().unwrap())
}

/// Every user, in every combination of the groups.
fn everyone() -> impl Iterator<Item = (u32, Vec<u32>)> {
    let groups = |chosen: usize| (0..3).filter(|bit| chosen >> bit & 1 == 1).map(|bit| GROUPS[bit]).collect();
    USERS.into_iter().chain([STRANGER]).flat_map(move |user| (0..8).map(move |chosen| (user, groups(chosen))))
}

fn check_who_may_open_the_region(site: &Site, _: u64) {
    fs::create_dir(site.path("trees")).unwrap();
    container::cover(site, site.path("trees"), "256m");
    let in_ram = Number::new();
    for seed in seeds(sized(120, 3000)) {
        let mut random = fastrand::Rng::with_seed(seed);
        let top = site.path(&format!("trees/{seed}"));
        let (parent, path) = (top.join("parent"), top.join("parent/db"));
        let tree = [
            make_random_directory(&top, &mut random, &[0, 1, 5, 5, 5, 5, 7]),
            make_random_directory(&parent, &mut random, &[0, 1, 4, 5, 5, 5, 7]),
            make_random_directory(&path, &mut random, &[0, 3, 5, 6, 7, 7, 7]),
        ];
        let may = |user, groups: &[u32], wanted| {
            asking_as(user, groups, || rustix::fs::access(&path, wanted).is_ok())
        };
        let writing = Access::WRITE_OK | Access::EXEC_OK;
        let able = everyone().filter(|(user, groups)| may(*user, groups, writing | Access::READ_OK));
        let able: Vec<_> = able.collect();
        let (opener, its_groups) = random.choice(able).filter(|_| random.bool()).unwrap_or((0, Vec::new()));

        let region = if random.u8(..4) == 0 { Region::Beside } else { Region::InRam };
        let holder = Peer::start(|turns| {
            become_user(opener, &its_groups);
            let _opened = open(&path, &region.options().without_threads());
            turns.pause();
        });
        let file = open(&path, &small().without_threads()).0.stats().unwrap().region.unwrap();
        if file.starts_with("/dev/shm") {
            in_ram.add();
        }
        // Whoever makes a file may open it, in whatever groups.
        for (user, groups) in everyone().filter(|(user, groups)| *user != opener || *groups == its_groups) {
            let opens = |write: bool| File::options().read(!write).write(write).open(&file).is_ok();
            let found = asking_as(user, &groups, || [opens(false), opens(true)]);
            assert_eq!(
                found,
                [may(user, &groups, writing); 2],
                "LATCHWORK_SEED={seed}: reading and writing {file:?}, made by {opener} in {its_groups:?}, \
                 as {user} in {groups:?}, under {tree:#?}"
            );
        }
        holder.finish();
        fs::remove_dir_all(top).unwrap();
    }
    assert!(in_ram.get() > 0 || std::env::var_os("LATCHWORK_SEED").is_some());
}

#[test]
fn a_region_is_open_to_exactly_those_who_can_reach_and_write_the_directory() {
    if !lacks_tool("setfacl") {
        on_own_machine(check_who_may_open_the_region);
    }
}

#[test]
fn a_region_under_a_private_parent_is_closed_though_its_directory_is_open_to_all() {
    on_own_machine(|site, _| {
        make_directory(&site.path("home"), ALICE, ALICE, 0o700);
        make_directory(&site.path("home/db"), ALICE, ALICE, 0o777);
        std::os::unix::fs::symlink(site.path("home/db"), site.path("link")).unwrap();
        for path in ["home/db", "link"] {
            let (db, _table) = open(&site.path(path), &small());
            let region = db.stats().unwrap().region.unwrap();
            assert!(region.starts_with("/dev/shm"));
            assert_eq!(
                [ALICE, BOB].map(|user| asking_as(user, &[], || File::open(&region).is_ok())),
                [true, false]
            );
        }
    });
}

/// Alice and Bob, each in `groups` and with a strict umask, share a directory that `create` makes.
fn share_between_two_users(path: &Path, region: Region, groups: &[u32], create: impl Fn(&Path)) {
    let options = region.options().durability(Durability::Relaxed);
    let enter = |user| {
        become_user(user, groups);
        rustix::process::umask(rustix::fs::Mode::from(0o077));
    };
    for [first, second] in [[ALICE, BOB], [BOB, ALICE]] {
        let path = &path.with_extension(first.to_string());
        create(path);
        let opener = Peer::start(|turns| {
            enter(first);
            let (db, table) = open(path, &options);
            put_many(&table, "first", 600);
            turns.pause();
            assert_has(&table, "second", 600);
            close((db, table)).unwrap();
        });
        let joiner = Peer::start(|turns| {
            enter(second);
            let (db, table) = open(path, &options);
            put_many(&table, "second", 600);
            turns.pause();
            db.reclaim().unwrap();
            close((db, table)).unwrap();
        });
        apart(|| {
            become_user(CAROL, &[]);
            assert!(options.clone().read_only(true).open(path).is_err());
            assert!(files_in_ram().iter().all(|region| File::open(region).is_err()));
        });
        [opener, joiner].into_iter().for_each(Peer::finish);
        crash(path, &options, || enter(first));
        apart(|| {
            enter(second);
            assert_holds(path, &[CRASHED[0], CRASHED[1], ("first", 600), ("second", 600)]);
        });
    }
}

#[test]
fn two_users_of_one_group_share_a_database() {
    on_own_machine(|site, _| {
        for (region, owner, mode) in
            [(Region::InRam, 0, 0o2770), (Region::InRam, ALICE, 0o770), (Region::Beside, 0, 0o770)]
        {
            case(site, (region, owner, mode), |path| {
                share_between_two_users(path, region, &[STAFF], |path| {
                    make_directory(path, owner, STAFF, mode)
                });
            });
        }
    });
}

#[test]
fn two_users_of_an_access_control_list_share_a_database() {
    if lacks_tool("setfacl") {
        return;
    }
    on_own_machine(|site, _| {
        let both = format!("u:{ALICE}:rwx,u:{BOB}:rwx");
        for (region, owner, list) in [
            (Region::InRam, 0, both.clone()),
            (Region::InRam, ALICE, format!("u:{BOB}:rwx")),
            (Region::Beside, 0, format!("{both},d:u:{ALICE}:rwx,d:u:{BOB}:rwx")),
        ] {
            case(site, (region, owner, &list), |path| {
                share_between_two_users(path, region, &[], |path| {
                    make_directory(path, owner, owner, 0o700);
                    run(Command::new("setfacl").args(["-m", &list]).arg(path));
                });
            });
        }
    });
}

#[test]
fn a_region_that_another_user_made_takes_no_memory_after_the_last_close() {
    on_own_machine(|site, _| {
        let path = site.path("db");
        make_directory(&path, 0, STAFF, 0o2770);
        let attach = |user| {
            Peer::start(|turns| {
                become_user(user, &[STAFF]);
                let (db, table) = open(&path, &relaxed());
                put_megabytes(&table, 4);
                turns.pause();
                close((db, table)).unwrap();
            })
        };
        [attach(ALICE), attach(BOB)].into_iter().for_each(Peer::finish);
        let left: u64 = files_in_ram().iter().map(|region| crate::host::disk_use(region)).sum();
        assert!(left < 64 << 10, "{left} bytes are left in /dev/shm");
    });
}
