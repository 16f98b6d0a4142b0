//! One process's attachment to a database: opening it, recovering it, and closing it.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use super::Options;
use super::directory::{self, DATA, Directory, LOCK};
use super::relaxed::Unsynced;
use super::turn::Turn;
use super::upkeep::Upkeep;
use super::watch::Watches;
use super::worker::Worker;
use crate::disk::{Files, Overlay, RealDisk};
use crate::error::Context;
use crate::log::{Survey, SyncMethod, Wal, WalPlace};
use crate::pool::{Cache, CachePlace, PageFile};
use crate::shm::{Door, Home, Line, Part, Region, Shape, shared_struct};
use crate::tree::{self, Access, Tree};
use crate::{Error, Result, latch};

shared_struct! {
    pub struct State {
        pub upkeep: Upkeep,
        pub unsynced: Line<Unsynced>,
        pub turn: Turn,
        pub watches: Watches,
    }
}

pub struct Engine {
    pub region: Arc<Region>,
    pub tree: Tree,
    pub state: Part<State>,
    pub options: Options,
    pub this: Weak<Engine>,
    /// Syncs the log, and keeps space ahead of it.
    pub flusher: Worker,
    /// Tidies, takes checkpoints, and gives space back.
    pub janitor: Worker,
    /// Whether it is known to the hook that syncs at exit.
    pub syncs_at_exit: AtomicBool,
    /// Whether the files cannot be written, so that changes go to memory and are not worth making.
    is_overlaid: bool,
}

impl Engine {
    pub fn open(path: &Path, options: &Options) -> Result<Arc<Self>> {
        if let Some(disk) = &options.tuning.disk {
            let directory = Directory { files: Files(Arc::clone(disk)), path: path.into() };
            return Self::open_in(
                Self::find(directory, options)?,
                Home::Private { lock: None },
                options,
                false,
            );
        }
        // Looked at through read-only descriptors, so that nothing foreign is touched.
        Self::find(
            Directory { files: Files(Arc::new(RealDisk { writable: false })), path: path.into() },
            options,
        )?;
        let mut directory =
            Directory { files: Files::real(), path: path.canonicalize().during("open", path)? };
        let lock = directory.join(LOCK);
        let home = Home::named(lock.clone(), Some(directory.path.clone()), options.region_in_directory);
        match Self::open_in(directory.clone(), home, options, false) {
            Err(error)
                if options.read_only
                    && (error.is_io(ErrorKind::ReadOnlyFilesystem)
                        || error.is_io(ErrorKind::PermissionDenied)) =>
            {
                directory.files = Files(Arc::new(Overlay::new(RealDisk { writable: false })));
                Self::open_in(directory, Home::Private { lock: Some(lock) }, options, true)
            }
            other => other,
        }
    }

    /// Makes sure that the directory exists, and holds a database or nothing.
    fn find(directory: Directory, options: &Options) -> Result<Directory> {
        if directory.path.as_os_str().is_empty() {
            return Err(Error::invalid(
                Path::new("\"\""),
                "the path is empty; name a directory for the database",
            ));
        }
        // Another process may be making the database as we look, so a refusal takes two looks.
        if !directory.holds_database().or_else(|_| directory.holds_database())? {
            if options.read_only || !options.create {
                return Err(Error::NotFound { path: directory.path });
            }
            if options.tuning.disk.is_none() {
                Door::check_local(&directory.path, &directory.path)?;
            }
            directory.files.create_dir(&directory.path)?;
        }
        Ok(directory)
    }

    fn open_in(directory: Directory, home: Home, options: &Options, is_overlaid: bool) -> Result<Arc<Self>> {
        const METHOD: SyncMethod = SyncMethod::Direct;
        let (tuning, data) = (&options.tuning, directory.join(DATA));
        let door = Door::open(&directory.path, home, latch::settings(options.patience.clone(), true))?;
        if door.is_first() && !directory.holds_database()? {
            if options.read_only || !options.create {
                return Err(Error::NotFound { path: directory.path });
            }
            directory.create(tuning.segment_size)?;
        }
        let (file, header) = PageFile::open(&directory.files, &data)?;
        let survey =
            door.is_first().then(|| Survey::take(directory.log(), METHOD, door.remains())).transpose()?;
        if let Some(survey) = &survey {
            directory::check_pair(&data, &directory.log().control_path(), &header, survey)?;
        }
        let sizes = [tuning.ring_size as u64, options.cache_size as u64, 0];
        door.enter(
            Shape { max_clients: options.max_clients as u64, sizes },
            |layout, shape| {
                let (store, tree) = (layout.one::<State>(), layout.one::<tree::State>());
                let (wal, note) = WalPlace::lay_out(layout, shape.sizes[0] as usize);
                ((store, tree, wal, CachePlace::lay_out(layout, shape.sizes[1] as usize)), note)
            },
            |region, (store, tree, wal, cache)| {
                let is_first = survey.is_some();
                let wal = match survey {
                    Some(survey) => survey.recover(region, &wal)?,
                    None => Wal::attach(region, &wal, directory.log(), METHOD),
                };
                if wal.identity() != header.identity {
                    return Err(Error::refused(
                        &data,
                        "was replaced while the database was open; close every process that has it open",
                    ));
                }
                let tree = Tree::attach(region, &tree, wal, Cache::attach(region, &cache, file));
                if is_first {
                    region.with_spare_client(|client| tree.access(client).recover(&header))?;
                }
                Ok(Arc::new_cyclic(|this| Self {
                    region: Arc::clone(region),
                    tree,
                    state: store.within(region.mapping()),
                    options: options.clone(),
                    this: this.clone(),
                    flusher: Worker::new("latchwork-sync"),
                    janitor: Worker::new("latchwork-upkeep"),
                    syncs_at_exit: AtomicBool::new(false),
                    is_overlaid,
                }))
            },
        )
    }

    #[inline]
    pub fn path(&self) -> &Path {
        self.region.path()
    }

    /// This thread's access. The caller has checked that the engine is not inherited.
    #[inline]
    pub fn access(&self) -> Result<Access<'_>> {
        Ok(self.tree.access(self.region.client()?))
    }

    /// Runs the library's own `work`, which does not count against `max_clients`.
    pub fn with_spare_access<T>(&self, work: impl FnOnce(Access<'_>) -> Result<T>) -> Result<T> {
        self.region.with_spare_client(|client| work(self.tree.access(client)))
    }

    pub fn sync(&self) -> Result<()> {
        self.with_spare_access(|access| self.tree.wal.flush(access.client, self.tree.wal.end()))
    }

    /// Syncs and leaves. The last process out takes a checkpoint, so that the next open is quick.
    pub fn close(&self) -> Result<()> {
        if !self.region.is_attached() {
            return Ok(());
        }
        self.flusher.stop();
        self.janitor.stop();
        if self.is_overlaid {
            return self.region.leave(|| Ok(()));
        }
        // Not just `sync`: others' `Relaxed` commits must stop relying on the timer that has ended.
        let sync = |access: Access<'_>| self.sync_relaxed(access.client);
        let synced = if self.options.read_only { Ok(()) } else { self.with_spare_access(sync) };
        self.hand_over_upkeep();
        synced.and(self.region.leave(|| {
            self.with_spare_access(|access| {
                self.final_upkeep(access)?;
                self.tree.wal.close(access.client)
            })
        }))
    }
}
