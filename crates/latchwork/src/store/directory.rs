//! A database's directory: recognising one, and making one atomically.
//!
//! The data file is drafted first and named last. So a directory with the draft is being made, and
//! one with a log but neither name has lost its data file.

use std::io::ErrorKind;
use std::path::PathBuf;

use crate::disk::Files;
use crate::disk::format::Header;
use crate::log::{LogDirectory, Lsn, ScannedLog};
use crate::os::kill_point;
use crate::pool::{PageFile, PageFileHeader};
use crate::tree::Tree;
use crate::{Error, Result};

/// In the header of the data file: a database owns it.
const OWNER: u64 = 1;

pub const LOCK: &str = "latchwork.lock";
pub const DATA: &str = "data";
const DRAFT: &str = "data.new";
/// Made after the draft is renamed, but a power cut can keep this name and undo the renaming.
const DOUBLE: &str = "data.double";
pub const RESERVE: &str = "data.reserve";

/// Whether a file of this name, in a database's directory, is the database's.
pub fn is_database_file(name: &str) -> bool {
    [DATA, DRAFT, DOUBLE, RESERVE].contains(&name)
        || name.starts_with(LOCK)
        || LogDirectory::is_log_file(name)
}

#[derive(Clone)]
pub struct DbDirectory {
    pub files: Files,
    pub path: PathBuf,
}

impl DbDirectory {
    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn log(&self) -> LogDirectory {
        LogDirectory { files: self.files.clone(), path: self.path.clone() }
    }

    /// Whether it holds a database. It is an error if it holds anything else. Changes nothing.
    pub fn holds_database(&self) -> Result<bool> {
        let names = match self.files.list(&self.path) {
            Err(error) if error.is_io(ErrorKind::NotFound) => return Ok(false),
            Err(error) if error.is_io(ErrorKind::NotADirectory) => {
                return Err(self.foreign("it is a file, and a database is a directory"));
            }
            other => other?,
        };
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        // Not by the listing, which can miss a name while it is being changed.
        let data = match self.files.open_if_exists(&self.join(DATA), false) {
            Err(error) if error.is_io(ErrorKind::IsADirectory) => {
                return Err(self.foreign("it holds other files"));
            }
            other => other?,
        };
        if let Some(data) = data {
            let mut magic = [0; 16];
            let is_ours = data.read_at(&mut magic, 0).is_ok() && &magic == PageFileHeader::MAGIC;
            // With its companions there, it is ours and damaged, which opening it will say.
            return if is_ours || has(LOCK) || has(LogDirectory::CONTROL) {
                Ok(true)
            } else {
                Err(self.foreign("it holds other files"))
            };
        }
        // A power cut can take the lock file's name, which is never synced by itself.
        let being_made = has(DRAFT) && (has(LOCK) || self.is_draft_ours());
        let is_ours = |name: &&String| {
            name.starts_with(LOCK)
                || *name == "lost+found"
                || being_made
                    && [DRAFT, DOUBLE, LogDirectory::DRAFT, LogDirectory::CONTROL].contains(&name.as_str())
        };
        match names.iter().find(|name| !is_ours(name)) {
            None => Ok(false),
            Some(_) if has(LogDirectory::CONTROL) && !has("log.lock") => {
                Err(Error::damaged(&self.join(DATA), 0, "the file is missing"))
            }
            Some(name) => Err(self.foreign(&format!("it holds other files, such as {name:?}"))),
        }
    }

    fn is_draft_ours(&self) -> bool {
        let mut magic = [0; 16];
        let read = self.files.open(&self.join(DRAFT), false).and_then(|draft| draft.read_at(&mut magic, 0));
        read.is_ok() && [PageFileHeader::MAGIC, &[0; 16]].contains(&&magic)
    }

    fn foreign(&self, why: &str) -> Error {
        Error::refused(
            &self.path,
            format!("is not a latchwork database: {why}; name a database, or a new or empty directory"),
        )
    }

    /// Makes an empty database. The open lock is held.
    pub fn create(&self, segment_size: u64) -> Result<()> {
        let (files, data, identity) = (&self.files, self.join(DATA), self.files.0.new_identity());
        files.sync_name(&self.path)?;
        // An earlier try may have got as far as the log, which must not outlast its draft.
        for left in [LogDirectory::DRAFT, LogDirectory::CONTROL].map(|name| self.join(name)) {
            if files.open_if_exists(&left, false)?.is_some() {
                files.remove(&left)?;
            }
        }
        if files.open_if_exists(&self.join(DRAFT), false)?.is_some() {
            files.sync_dir(&self.path)?;
        }
        PageFile::draft(files, &data, &PageFileHeader::new(identity, OWNER), &mut Tree::first_pages())?;
        files.sync_dir(&self.path)?;
        kill_point!("create.drafted");
        self.log().create(identity, segment_size)?;
        kill_point!("create.log_made");
        PageFile::publish(files, &data)
    }

    /// Refuses a data file and a log that are not of one database at one moment.
    pub fn expect_one_moment(&self, header: &PageFileHeader, scanned: &ScannedLog) -> Result<()> {
        let fault = if header.owner != OWNER {
            "is a pool's file, not a database's"
        } else if header.identity != scanned.identity() {
            "belongs to another database than the log beside it"
        } else if Lsn(header.redo) < scanned.start() {
            "is older than the log beside it"
        } else if Lsn(header.log_end.max(header.redo)) > scanned.end() {
            "is newer than the log beside it"
        } else {
            return Ok(());
        };
        let log = self.log().control_path();
        let reason =
            format!("{fault}, {}; put the files of one database, from one moment, together", log.display());
        Err(Error::refused(&self.join(DATA), reason))
    }
}
