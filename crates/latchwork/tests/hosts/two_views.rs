//! One directory seen in two ways whose locks do not meet, as by a virtual machine and its host.
//! bindfs stands in for the shared folder.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use latchwork::{Db, Durability, Error, Result, Table};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::data::{
    CRASHED, LOCK, Layer, OLD, REGIONS, Region, assert_has, assert_holds, assert_says, close, crash, make,
    open, put, put_many, put_until_error, small, try_open,
};
use crate::host::{
    ALICE, Event, apart, become_user, case, files_in_ram, in_own_process, lacks_tool, make_directory,
    on_own_machine, set_boot_id,
};
use crate::peer::{Number, Peer};
use crate::support::fork::{fork, join};
use crate::support::{Child, Site, container, lacks, wait_until};

const CAUSE: &str = "shared folder";

/// A way to reach the directory.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Host,
    /// Through a FUSE mount on the host.
    Mount,
    SecondMount,
    /// Through a mount, with a `/dev/shm` and a boot id of its own.
    Guest,
    SecondGuest,
}

use Side::{Guest, Host, Mount, SecondGuest, SecondMount};

impl Side {
    fn root(self, site: &Site) -> PathBuf {
        site.path(&format!("{self:?}"))
    }

    /// Moves this forked process to the side, and returns its name for the host's `path`.
    fn enter(self, site: &Site, path: &Path) -> PathBuf {
        if matches!(self, Guest | SecondGuest) {
            set_boot_id(site, Some(&format!("{:032x}\n", 0xb007 + self as u32)));
            let ram = self.root(site).with_extension("ram");
            container::mount(site, &ram, Path::new("/dev/shm"), "", libc::MS_BIND, "");
        }
        self.root(site).join(path.strip_prefix(site.path("")).unwrap())
    }
}

/// Makes every side's view of the site. The servers end with the machine.
fn share(site: &Site) {
    let shared = site.path("");
    std::os::unix::fs::symlink(&shared, Host.root(site)).unwrap();
    for side in [Mount, SecondMount, Guest, SecondGuest] {
        let (root, ram) = (side.root(site), side.root(site).with_extension("ram"));
        [&root, &ram].into_iter().for_each(|directory| fs::create_dir(directory).unwrap());
        container::cover(site, &ram, "1g");
        let mut bindfs = Command::new("bindfs");
        bindfs.args(["-f", "-o", "subtype=virtiofs"]).args([&shared, &root]);
        let mut server = Child::start(bindfs);
        wait_until("the folder is shared", || {
            assert_eq!(server.ended(), None);
            root.metadata().unwrap().dev() != shared.metadata().unwrap().dev()
        });
        std::mem::forget(server);
    }
}

/// `work` must begin with [`share`].
fn with_fuse(work: fn(&Site, u64)) {
    if !container::lacks_root()
        && !lacks_tool("bindfs")
        && !lacks("FUSE", fs::File::open("/dev/fuse").is_ok())
    {
        on_own_machine(work);
    }
}

/// Runs `work` for each of the pairs, with the region in either place, all at the same time: most of
/// each case is a wait.
fn for_pairs(site: &Site, pairs: &[[Side; 2]], work: impl Fn(&Path, [Side; 2], Region)) {
    share(site);
    let cases = pairs.iter().flat_map(|&pair| REGIONS.map(|region| (pair, region)));
    let start = |(pair, region)| fork(|| case(site, (pair, region), |path| work(path, pair, region)));
    let outcomes: Vec<_> =
        cases.map(start).collect::<Vec<_>>().into_iter().map(crate::support::fork::wait).collect();
    assert!(outcomes.iter().all(|status| status.success()), "a case failed");
}

const WITH_THE_HOST: [[Side; 2]; 4] = [[Host, Mount], [Mount, Host], [Host, Guest], [Guest, Host]];
const WITHOUT_THE_HOST: [[Side; 2]; 2] = [[Mount, SecondMount], [Guest, SecondGuest]];

#[test]
fn the_second_side_to_open_is_refused_and_the_first_goes_on() {
    with_fuse(|site, _| {
        for_pairs(site, &WITH_THE_HOST, |path, [first, second], region| {
            let user = Peer::start(|turns| {
                let (db, table) = open(&first.enter(site, path), &region.options());
                put_many(&table, "before", 10);
                turns.pause();
                put_many(&table, "after", 10);
                close((db, table)).unwrap();
            });
            apart(|| {
                let path = second.enter(site, path);
                for options in [region.options(), small(), small().read_only(true)] {
                    assert_says(&options.open(&path).unwrap_err(), CAUSE);
                }
            });
            user.finish();
            assert_holds(path, &[("before", 10), ("after", 10)]);
        });
    });
}

/// Commits until there is an error, which must name the cause, or `should_stop`.
fn commit_on(
    opened: Result<(Db, Table)>,
    side: Side,
    acknowledged: Number,
    should_stop: impl Fn() -> bool,
) -> bool {
    let outcome = opened.and_then(|(db, table)| {
        while !should_stop() {
            put(&table, &format!("{side:?}"), acknowledged.get())?;
            acknowledged.add();
        }
        close((db, table))
    });
    outcome.inspect_err(|error| assert_says(error, CAUSE)).is_ok()
}

fn assert_holds_both(path: &Path, sides: [Side; 2], acknowledged: [Number; 2]) {
    let prefixes = sides.map(|side| format!("{side:?}"));
    assert_holds(path, &[0, 1].map(|index| (prefixes[index].as_str(), acknowledged[index].get())));
}

#[test]
fn of_two_shared_folders_one_gets_an_error_and_no_commit_is_lost() {
    with_fuse(|site, _| {
        for_pairs(site, &WITHOUT_THE_HOST, |path, sides, region| {
            let (acknowledged, failures) = ([Number::new(), Number::new()], Number::new());
            let start = |index: usize| {
                fork(|| {
                    let opened = try_open(&sides[index].enter(site, path), &region.options());
                    let should_stop = || failures.get() > 0 && acknowledged[index].get() >= 20;
                    if !commit_on(opened, sides[index], acknowledged[index], should_stop) {
                        failures.add();
                    }
                })
            };
            let first = start(0);
            wait_until("the first side commits", || acknowledged[0].get() > 0);
            [start(1), first].into_iter().for_each(join);
            assert_eq!(failures.get(), 1);
            assert_holds_both(path, sides, acknowledged);
        });
    });
}

fn open_at_once(site: &Site, path: &Path, sides: [Side; 2], region: Region) {
    let acknowledged = [Number::new(), Number::new()];
    let (ready, opened, failures) = (Number::new(), Number::new(), Number::new());
    let start = |index: usize| {
        fork(|| {
            let path = sides[index].enter(site, path);
            ready.add();
            while ready.get() < 2 {
                std::thread::yield_now();
            }
            let outcome = try_open(&path, &region.options());
            opened.add();
            wait_until("both have tried to open", || opened.get() == 2);
            if !commit_on(outcome, sides[index], acknowledged[index], || acknowledged[index].get() >= 10) {
                failures.add();
            }
        })
    };
    [start(0), start(1)].into_iter().for_each(join);
    assert!(failures.get() > 0, "both sides committed");
    if acknowledged.iter().any(|count| count.get() > 0) {
        assert_holds_both(path, sides, acknowledged);
    }
}

const AT_ONCE: [[Side; 2]; 4] = [[Host, Mount], [Host, Guest], [Mount, SecondMount], [Guest, SecondGuest]];

#[test]
fn two_sides_that_open_at_once_do_not_both_commit() {
    with_fuse(|site, _| {
        for_pairs(site, &AT_ONCE, |path, sides, region| {
            for round in 0..crate::support::sized(3, 50) {
                let path = path.with_extension(round.to_string());
                make(&path, &small());
                open_at_once(site, &path, sides, region);
                assert_holds(&path, &[OLD]);
            }
        });
    });
}

#[test]
fn two_sides_that_create_a_database_at_once_do_not_both_commit() {
    with_fuse(|site, _| {
        for_pairs(site, &AT_ONCE, |path, sides, region| {
            for round in 0..crate::support::sized(3, 50) {
                open_at_once(site, &path.with_extension(round.to_string()), sides, region);
            }
        });
    });
}

#[test]
fn processes_on_one_side_share_the_database() {
    with_fuse(|site, _| {
        for_pairs(site, &[[Guest, Guest]], |path, [side, _], region| {
            let prefixes = ["a", "b", "c"];
            apart(|| {
                let path = side.enter(site, path);
                let (db, table) = open(&path, &region.options().durability(Durability::Relaxed));
                prefixes.map(|prefix| fork(|| put_many(&table, prefix, 400))).into_iter().for_each(join);
                db.reclaim().unwrap();
                close((db, table)).unwrap();
            });
            assert_holds(path, &prefixes.map(|prefix| (prefix, 400)));
        });
    });
}

#[test]
fn two_sides_take_turns_and_each_sees_what_the_other_wrote() {
    with_fuse(|site, _| {
        for_pairs(site, &[[Host, Guest], [Mount, SecondMount]], |path, sides, region| {
            let prefixes = ["0", "1", "2", "3", "4", "5"];
            for (turn, side) in sides.into_iter().cycle().take(prefixes.len()).enumerate() {
                apart(|| {
                    let options = region.options().durability(Durability::Relaxed);
                    let (db, table) = open(&side.enter(site, path), &options);
                    prefixes[..turn].iter().for_each(|prefix| assert_has(&table, prefix, 150));
                    put_many(&table, prefixes[turn], 150);
                    close((db, table)).unwrap();
                });
            }
            assert_holds(path, &prefixes.map(|prefix| (prefix, 150)));
        });
    });
}

fn crash_on(site: &Site, side: Side, path: &Path, region: Region) {
    apart(|| crash(&side.enter(site, path), &region.options(), || {}));
}

/// After a kill on one side, the other gets every commit or a refusal, and the first gets them all.
fn open_after_a_kill(site: &Site, path: &Path, [killed, other]: [Side; 2], region: Region) {
    crash_on(site, killed, path, region);
    apart(|| match try_open(&other.enter(site, path), &region.options()) {
        Ok((_db, table)) => CRASHED.into_iter().for_each(|(prefix, count)| assert_has(&table, prefix, count)),
        Err(error) => assert_says(&error, CAUSE),
    });
    apart(|| assert_holds(&killed.enter(site, path), &CRASHED));
    apart(|| assert_holds(&other.enter(site, path), &CRASHED));
}

#[test]
fn a_kill_on_one_side_loses_nothing_whichever_side_opens_next() {
    with_fuse(|site, _| {
        let pairs = [&WITH_THE_HOST[..], &[[Mount, SecondMount]]].concat();
        for_pairs(site, &pairs, |path, sides, region| open_after_a_kill(site, path, sides, region));
    });
}

#[test]
fn a_guest_that_was_killed_and_restarted_opens_with_its_synced_commits() {
    with_fuse(|site, _| {
        for_pairs(site, &[[Guest, SecondGuest]], |path, [before, after], region| {
            crash_on(site, before, path, region);
            apart(|| assert_holds(&after.enter(site, path), &CRASHED[..1]));
        });
    });
}

#[test]
fn removing_the_lock_file_as_the_refusal_says_lets_the_other_side_in() {
    with_fuse(|site, _| {
        for_pairs(site, &[[Guest, Host]], |path, [killed, _], region| {
            crash_on(site, killed, path, region);
            assert_says(&small().open(path).unwrap_err(), &format!("remove {}", path.join(LOCK).display()));
            fs::remove_file(path.join(LOCK)).unwrap();
            assert_holds(path, &CRASHED[..1]);
        });
    });
}

fn assert_second_side_is_refused(site: &Site, layer: Layer) {
    for [first, second] in [[Host, Guest], [Guest, Host]] {
        case(site, (layer, first), |path| {
            let user = Peer::start(|turns| {
                let tally = layer.open(&first.enter(site, path)).unwrap();
                tally.add().unwrap();
                turns.pause();
                tally.add().unwrap();
            });
            apart(|| assert_says(&layer.open(&second.enter(site, path)).err().expect("both are in"), CAUSE));
            user.finish();
            assert_eq!(layer.count_at(path), 2);
        });
    }
}

#[test]
fn a_log_or_a_pool_is_refused_to_the_second_side() {
    with_fuse(|site, _| {
        share(site);
        [Layer::Log, Layer::Pool].into_iter().for_each(|layer| assert_second_side_is_refused(site, layer));
    });
}

#[test]
fn a_holder_whose_region_was_removed_and_whose_descriptors_are_hidden_still_counts() {
    with_fuse(|site, _| {
        share(site);
        case(site, "hidden", |path| {
            make_directory(path, ALICE, ALICE, 0o755);
            let holder = Peer::start(|turns| {
                become_user(ALICE, &[]);
                // As any daemon is after `setuid`.
                set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
                let _opened = open(path, &small());
                turns.pause();
            });
            files_in_ram().into_iter().for_each(|region| fs::remove_file(region).unwrap());
            apart(|| {
                become_user(ALICE, &[]);
                assert_says(&small().open(Mount.enter(site, path)).unwrap_err(), CAUSE);
            });
            holder.finish();
        });
    });
}

/// Ways for a directory to go.
const ENDINGS: [Event; 3] = [
    ("removed", |path| fs::remove_dir_all(path).unwrap()),
    ("renamed", |path| fs::rename(path, path.with_extension("old")).unwrap()),
    ("replaced", |path| {
        fs::remove_dir_all(path).unwrap();
        make(path, &small());
    }),
];

#[track_caller]
fn assert_gone(outcome: Result<(), Error>) {
    assert_says(&outcome.expect_err("a commit was acknowledged"), "removed or replaced");
}

#[test]
fn the_first_durable_commit_after_the_directory_has_gone_fails() {
    in_own_process(|site, _| {
        for (name, end) in ENDINGS {
            for region in REGIONS {
                case(site, (name, region), |path| {
                    let (db, table) = open(path, &region.options());
                    put_many(&table, "before", 3);
                    end(path);
                    assert_gone(put(&table, "after", 0));
                    assert_gone(db.sync());
                    assert_gone(table.delete_range(..).map(drop));
                });
            }
            case(site, (name, Layer::Log), |path| {
                let log = Layer::Log.open(path).unwrap();
                log.add().unwrap();
                end(path);
                assert_gone(log.add());
            });
        }
    });
}

#[test]
fn no_member_of_a_group_is_acknowledged_after_the_directory_has_gone() {
    in_own_process(|site, _| {
        case(site, "four writers", |path| {
            let (_db, table) = open(path, &latchwork::Options::new());
            let (commits, is_gone) = (Number::new(), Number::new());
            let write = || {
                loop {
                    let began_too_late = is_gone.get() == 1;
                    match put(&table, "key", commits.add()) {
                        Ok(()) => assert!(!began_too_late, "a commit was acknowledged"),
                        Err(_) if began_too_late => break,
                        Err(_) => {}
                    }
                }
            };
            let writers = [(); 4].map(|()| fork(write));
            wait_until("the writers commit", || commits.get() > 100);
            fs::rename(path, path.with_extension("old")).unwrap();
            fs::remove_dir_all(path.with_extension("old")).unwrap();
            is_gone.set(1);
            writers.into_iter().for_each(join);
        });
    });
}

#[test]
fn a_guest_is_acknowledged_no_durable_commit_after_the_host_has_removed_the_directory() {
    with_fuse(|site, _| {
        for_pairs(site, &[[Guest, Host]], |path, [guest, _], region| {
            let (_db, table) = open(&guest.enter(site, path), &region.options());
            put_many(&table, "before", 3);
            fs::remove_dir_all(path).unwrap();
            assert_eq!(put_until_error(&table, "after", 20).0, 0, "commits were acknowledged");
        });
    });
}
