//! Backups: a snapshot, loaded in key order into a new database that is named only when whole.

use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::directory::{DATA, DbDirectory, LOCK, RESERVE};
use super::kind::Kind;
use super::snapshot::Sight;
use super::{Db, Durability, Options, Snapshot, Table, catalog};
use crate::disk::Files;
use crate::disk::format::Features;
use crate::error::Context;
use crate::os::{self, files::parent};
use crate::pool::PageFile;
use crate::shm::LOCK_FILE_SIZE;
use crate::tree::Purpose;
use crate::tree::features::STRUCTURES;
use crate::{Error, Result};

/// How much is copied in one commit, counting what each entry takes in memory.
const BATCH: usize = 8 << 20;
const ENTRY_OVERHEAD: usize = 128;

pub fn write(source: &Db, destination: &Path) -> Result<()> {
    let exists =
        || Error::refused(destination, "already exists, and a backup never overwrites; name a new directory");
    let name =
        destination.file_name().filter(|_| destination.symlink_metadata().is_err()).ok_or_else(exists)?;
    let files = source.original().options.tuning.disk.clone().map_or_else(Files::real, Files);
    files.create_dir(parent(destination))?;
    let draft = parent(destination).join(format!("{}.partial-{:08x}", name.display(), os::random() as u32));
    let draft = DbDirectory { files: files.clone(), path: draft };
    // Even inside the caller's `pipelined`, the copy gets no name while the source could lose some of it.
    let copy_durably = || source.pipelined(|| copy(source, &draft))?.wait();
    let written = files.create_dir(&draft.path).and_then(|()| copy_durably()).and_then(|()| {
        files
            .rename(&draft.path, destination)
            .map_err(|error| if error.is_io(ErrorKind::AlreadyExists) { exists() } else { error })
    });
    if written.is_err() {
        let _ = fs::remove_dir_all(&draft.path);
    }
    written.and_then(|()| files.sync_name(destination))
}

fn copy(source: &Db, draft: &DbDirectory) -> Result<()> {
    let (engine, snapshot) = (source.engine()?, Snapshot::new(source, Purpose::Reading, Sight::Stored)?);
    // The copy is made by ordinary commits, which would not keep up what an unknown feature needs.
    let features = engine.tree.pool.file().header()?.features;
    features.expect_writable(engine.options.tuning.known_features, engine.path())?;
    // The copy is no more readable than the original. Only the real disk has modes.
    if engine.options.tuning.disk.is_none() {
        let mode = source.path().metadata().during("measure", source.path())?.permissions().mode();
        fs::set_permissions(&draft.path, Permissions::from_mode(mode | 0o700))
            .during("set its mode", &draft.path)?;
    }
    let mut options = Options::new().durability(Durability::Relaxed).cache_size(32 << 20).max_clients(1);
    // Through the plain disk, with a region of its own: nobody else has any business here.
    options.tuning.disk = Some(draft.files.0.clone());
    let target = options.open(&draft.path)?;
    if STRUCTURES.without(features) == Features::NONE {
        target.engine()?.access()?.pages().enable_features(STRUCTURES)?;
    }
    for kind in Kind::NAMED {
        for name in catalog::names(&snapshot, kind)? {
            let to = Table::new(&target, kind, &name);
            catalog::list_unchecked(&to)?;
            copy_rows(&snapshot, &Table::new(source, kind, &name), &to)?;
        }
    }
    // No lock is held in the copy, but its fencing numbers must go on growing.
    let [from, to] = [source, &target].map(|db| Table::new(db, Kind::Locks, ""));
    copy_rows(&snapshot, &from, &to)?;
    drop((from, to));
    let pages = target.stats()?.pages;
    target.close()?;
    trim(draft, pages)
}

fn copy_rows(snapshot: &Snapshot, from: &Table, to: &Table) -> Result<()> {
    let (mut entries, mut batch, mut size) = (snapshot.iter(from), to.db().begin()?, 0);
    while let Some((key, value, deadline)) = entries.next_with_deadline()? {
        // In a queue or a cache, other rows count on one that has expired.
        if deadline > snapshot.time() || from.kind() != Kind::Table {
            batch.put_until(to, key, value, deadline)?;
            size += key.len() + value.len() + ENTRY_OVERHEAD;
        }
        if size >= BATCH {
            batch.commit()?;
            (batch, size) = (to.db().begin()?, 0);
            if snapshot.engine()?.region.is_interrupted() {
                return Err(Error::Interrupted);
            }
        }
    }
    batch.commit()
}

/// Takes from the closed draft all but its `pages`, and adds the files that an open would make, so
/// that it opens on a full disk too.
fn trim(draft: &DbDirectory, pages: u64) -> Result<()> {
    if draft.files.open_if_exists(&draft.join(RESERVE), false)?.is_some() {
        draft.files.remove(&draft.join(RESERVE))?;
    }
    let log_end = draft.log().skip_to_next_segment()?;
    PageFile::trim(&draft.files, &draft.join(DATA), pages, log_end)?;
    draft.files.create_empty(&draft.join(LOCK))?.write_at(&[0; LOCK_FILE_SIZE], 0)?;
    draft.files.sync_dir(&draft.path)
}
