//! Opening a database, from a path to an [`Engine`]. The steps follow each other down this file.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::chores::Chores;
use super::cleaner::Cleaner;
use super::directory::{self, DATA, DbDirectory, LOCK, RESERVE};
use super::engine::Engine;
use super::flusher::Flusher;
use super::held_files::HeldFiles;
use super::layout::Offsets;
use super::options::Options;
use super::reclaimer::Reclaimer;
use super::reserve::Reserve;
use super::storage::Storage;
use super::supervisor::Supervisor;
use super::upkeep::Upkeep;
use super::{history, process};
use crate::disk::format::Features;
use crate::disk::{Files, Overlay, RealDisk, Sentinel, Unchanged};
use crate::error::Context;
use crate::log::{ScannedLog, SharedLog, SyncMethod, Syncer};
use crate::os::directory::OpenDirectory;
use crate::pool::{EvictionPolicy, PageFile, PageFileHeader, SharedPool};
use crate::shm::{self, Client, LockLocation, OpenLock, Region, Sharing};
use crate::tree::Tree;
use crate::tree::features::DEADLINES;
use crate::{Error, Result, latch};

const SYNC_METHOD: SyncMethod = SyncMethod::Direct;

pub fn open(path: &Path, options: &Options) -> Result<Arc<Engine>> {
    if let Some(disk) = &options.tuning.disk {
        let directory = DbDirectory { files: Files(Arc::clone(disk)), path: path.into() };
        find_or_make_directory(&directory, options)?;
        return attach(&directory, Sharing::Private, options, None);
    }
    // Through read-only descriptors, so that nothing foreign is touched.
    find_or_make_directory(&DbDirectory { files: Files::real_read_only(), path: path.into() }, options)?;

    let path = path.canonicalize().during("open", path)?;
    let location = LockLocation {
        directory: Arc::new(OpenDirectory::open(&path).during("open", &path)?),
        lock: path.join(LOCK),
        owns_directory: true,
        is_region_beside: options.region_in_directory,
    };
    if let Some((uid, gid)) = options.owner.filter(|_| !options.read_only) {
        give_away(&location.directory, &path, uid, gid)?;
    }
    let directory = DbDirectory { files: Files::real_in(&location.directory), path };
    if is_only_readable(&directory, options)? {
        return observe(&directory, &location, options);
    }
    match attach(&directory, Sharing::Named(location.clone()), options, None) {
        Ok(engine) => {
            engine.held_files.begin(&engine, !options.read_only);
            Ok(engine)
        }
        Err(error) if options.read_only && is_for_lack_of_writing(&error) => {
            observe(&directory, &location, options)
        }
        Err(error) => Err(error),
    }
}

/// Makes sure that the directory exists, and holds a database or nothing.
fn find_or_make_directory(directory: &DbDirectory, options: &Options) -> Result<()> {
    if directory.path.as_os_str().is_empty() {
        return Err(Error::invalid(
            Path::new("\"\""),
            "the path is empty; name a directory for the database",
        ));
    }
    // Another process may be making the database as we look, so a refusal takes two looks.
    if directory.holds_database().or_else(|_| directory.holds_database())? {
        return Ok(());
    }
    expect_may_create(directory, options)?;
    if options.tuning.disk.is_none() {
        shm::expect_local(&directory.path, &directory.path)?;
    }
    directory.files.create_dir(&directory.path)
}

fn expect_may_create(directory: &DbDirectory, options: &Options) -> Result<()> {
    if options.create && !options.read_only {
        Ok(())
    } else {
        Err(Error::NotFound { path: directory.path.clone() })
    }
}

/// Gives the directory and the database's files to another user. New files follow the directory.
fn give_away(directory: &OpenDirectory, path: &Path, uid: u32, gid: u32) -> Result<()> {
    const ACTION: &str = "give it to the `owner`";
    directory.give_away(path, uid, gid).during(ACTION, path)?;
    let names = directory.list(path).during("list", path)?;
    for name in names.iter().filter(|name| name.to_str().is_some_and(directory::is_database_file)) {
        match directory.give_away(&path.join(name), uid, gid) {
            // A segment of the log has been recycled since.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            other => other.during(ACTION, &path.join(name))?,
        }
    }
    Ok(())
}

/// Whether a read-only handle must not join or recover, which both write, for want of a feature.
fn is_only_readable(directory: &DbDirectory, options: &Options) -> Result<bool> {
    if !options.read_only {
        return Ok(false);
    }
    let (_, header) = PageFile::open(&Files::real_read_only(), &directory.join(DATA))?;
    Ok(header.features.without(options.tuning.known_features).to_write != 0)
}

/// Joins the database's users or, as the first, makes or recovers it.
fn attach(
    directory: &DbDirectory,
    sharing: Sharing,
    options: &Options,
    sentinel: Option<Arc<Sentinel>>,
) -> Result<Arc<Engine>> {
    let is_shared = matches!(sharing, Sharing::Named(_));
    let open_lock = OpenLock::take(
        &directory.path,
        sharing,
        options,
        latch::settings(options.wait_limits.clone(), true),
    )?;
    if open_lock.is_first() && !directory.holds_database()? {
        expect_may_create(directory, options)?;
        directory.create(options.tuning.segment_size)?;
    }
    let (file, header) = PageFile::open(&directory.files, &directory.join(DATA))?;
    // Any process that could begin to use another feature has another layout version, and is refused.
    match sentinel {
        Some(_) => header.features.expect_readable(options.tuning.known_features, &directory.path)?,
        None => header.features.expect_writable(options.tuning.known_features, &directory.path)?,
    }
    let is_first = open_lock.is_first();
    let scanned = is_first.then(|| find_end_of_log(directory, &open_lock, &header)).transpose()?;
    let engine = open_lock.enter(options, |region, offsets| {
        let tree = attach_tree(directory, region, &offsets, (file, &header), scanned)?;
        let engine = assemble(directory, region, &offsets, tree, options, sentinel);
        if is_first {
            history::start(&engine, header.features)?;
        }
        Ok(engine)
    })?;
    if DEADLINES.without(header.features) == Features::NONE {
        engine.alarms.note_deadlines();
    }
    if engine.region.has_found_crowd() {
        // It only saves time later.
        let _ = engine.with_spare_access(|access| {
            access.pages().grow_for_file();
            Ok(())
        });
    }
    if is_shared && !options.read_only && options.tuning.threads {
        process::register(&engine);
        // Without a thread, this process does its own duties, and no other's.
        engine.supervisor.worker.request(Duration::ZERO);
    }
    Ok(engine)
}

/// Reads the log to its end, with what dead users left in their ring. Nothing is changed yet.
fn find_end_of_log(
    directory: &DbDirectory,
    open_lock: &OpenLock,
    header: &PageFileHeader,
) -> Result<ScannedLog> {
    let scanned = ScannedLog::scan(directory.log(), SYNC_METHOD, Some(open_lock))?;
    directory.expect_one_moment(header, &scanned)?;
    Ok(scanned)
}

/// With a `scanned`, which the first opener has, this makes the log durable and redoes it.
fn attach_tree(
    directory: &DbDirectory,
    region: &Arc<Region>,
    offsets: &Offsets,
    (file, header): (PageFile, &PageFileHeader),
    scanned: Option<ScannedLog>,
) -> Result<Tree> {
    let is_first = scanned.is_some();
    let log = match scanned {
        Some(scanned) => scanned.recover(region, &offsets.log)?,
        None => SharedLog::attach(region, &offsets.log, directory.log(), SYNC_METHOD),
    };
    if log.identity() != header.identity {
        let reason = "was replaced while the database was open; close every process that has it open";
        return Err(Error::refused(&directory.join(DATA), reason));
    }
    let tree = Tree::attach(
        region,
        &offsets.tree,
        log,
        SharedPool::attach(region, &offsets.pool, file, EvictionPolicy::default()),
    );
    if is_first {
        Client::with_spare(region, |client| tree.access(client).recover(header))?;
    }
    Ok(tree)
}

/// Hands each job its part of the region. No thread starts yet.
fn assemble(
    directory: &DbDirectory,
    region: &Arc<Region>,
    offsets: &Offsets,
    tree: Tree,
    options: &Options,
    sentinel: Option<Arc<Sentinel>>,
) -> Arc<Engine> {
    let (mapping, tuning) = (region.mapping(), &options.tuning);
    let storage = Arc::new(Storage {
        region: Arc::clone(region),
        tree,
        supervisors: offsets.supervisors.within(mapping),
        alarms: offsets.alarms.within(mapping),
        watches: offsets.watches.within(mapping),
        history: offsets.history.within(mapping),
    });
    let flusher = Flusher::new(&storage, offsets.unsynced.within(mapping), tuning.threads);
    let reserve = Reserve {
        state: offsets.reserve.within(mapping),
        files: directory.files.clone(),
        path: directory.join(RESERVE),
    };
    let reclaimer = Reclaimer {
        storage: Arc::clone(&storage),
        latch: offsets.upkeep_latch.within(mapping),
        reserve,
        intervals: tuning.checkpoint_interval.clone(),
    };
    let cleaner = Cleaner::new(&storage, offsets.cleaner.within(mapping), tuning.threads);
    let upkeep =
        Upkeep::new(&storage, &flusher, cleaner, offsets.upkeep.within(mapping), reclaimer, tuning.threads);
    // A handle that only reads has no threads, but for the syncer, which a future needs.
    let has_threads = tuning.threads && !options.read_only;
    Arc::new_cyclic(|this| {
        let chores = Chores::new(this, crate::structures::DUTIES, has_threads);
        Engine {
            supervisor: Supervisor::new(&storage, &flusher, &upkeep, &chores, tuning.supervisor),
            syncer: Syncer::new(storage.clone(), options.tuning.threads),
            storage,
            options: options.clone(),
            turn: offsets.turn.within(mapping),
            clock: offsets.clock.within(mapping),
            structures: offsets.structures.within(mapping),
            chores,
            flusher,
            upkeep,
            sentinel,
            held_files: HeldFiles::none(),
        }
    })
}

fn is_for_lack_of_writing(error: &Error) -> bool {
    use ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    [ReadOnlyFilesystem, PermissionDenied, StorageFull, QuotaExceeded]
        .into_iter()
        .any(|kind| error.is_io(kind))
}

/// Opens files that cannot be written: recovery's changes go to memory, and no lock is taken. Every
/// writer's first change is a new epoch in the log's control file, so that is the sentinel.
fn observe(directory: &DbDirectory, location: &LockLocation, options: &Options) -> Result<Arc<Engine>> {
    const TRIES: usize = 3;
    let control = directory.log().control_path();
    for _ in 0..TRIES {
        let below = RealDisk::read_only(Arc::clone(&location.directory));
        // Before we look for users, so that any who come later change it.
        let sentinel = Arc::new(Sentinel::new(&location.directory, &control).during("open", &control)?);
        let files = Files(Arc::new(Overlay::new(Unchanged { below, sentinel: Arc::clone(&sentinel) })));
        let overlaid = DbDirectory { files, path: directory.path.clone() };
        let attached =
            attach(&overlaid, Sharing::Observer(location.clone()), options, Some(Arc::clone(&sentinel)));
        if !sentinel.has_changed().during("read", &control)? {
            return attached;
        }
    }
    Err(Error::refused(&directory.path, Sentinel::CHANGED))
}
