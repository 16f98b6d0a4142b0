//! The log on its own: opening it, and the calls that it offers.

use std::fmt;
use std::io::ErrorKind;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use super::chain;
use super::record::Kind;
use super::scan::Scan;
use super::{
    Awaited, LogDirectory, LogOffsets, LogOwner, Lsn, Options, Pending, Reader, ScannedLog, SharedLog,
    SyncMethod, Syncer,
};
use crate::disk::Files;
use crate::error::Context;
use crate::os::directory::OpenDirectory;
use crate::os::fork::PerProcess;
use crate::shm::{
    self, Client, Contents, DEFAULT_MAX_CLIENTS, Layout, LockLocation, OpenLock, Region, SalvageNote,
    Sharing, WaitLimits, WorthSaving,
};
use crate::{Error, Result, latch, os};

/// The longest record: 1 GiB.
pub const MAX_RECORD_SIZE: usize = 1 << 30;

const METHODS: [SyncMethod; 3] = [SyncMethod::Direct, SyncMethod::Fdatasync, SyncMethod::Fsync];

/// A log in a directory. Clones share one attachment, and work in a forked child.
#[derive(Clone)]
pub struct Log(Arc<PerProcess<Attachment>>);

pub(super) struct Attachment {
    attached: Arc<AttachedLog>,
    syncer: Arc<Syncer>,
    options: Options,
}

pub(super) struct AttachedLog {
    pub region: Arc<Region>,
    pub log: SharedLog,
}

impl LogOwner for AttachedLog {
    fn region(&self) -> &Region {
        &self.region
    }

    fn log(&self) -> &SharedLog {
        &self.log
    }
}

impl Deref for Attachment {
    type Target = AttachedLog;

    #[inline]
    fn deref(&self) -> &AttachedLog {
        &self.attached
    }
}

impl Contents for Options {
    type Offsets = (LogOffsets, SyncMethod);
    const WORTH_SAVING: Option<WorthSaving> = Some(super::worth_saving);

    fn max_clients(&self) -> usize {
        DEFAULT_MAX_CLIENTS
    }

    fn sizes(&self, _budget: u64) -> [u64; 3] {
        [self.ring_size, self.sync_method as u64, 0]
    }

    fn lay_out(&self, layout: &mut Layout, [ring_size, method, _]: [u64; 3]) -> (Self::Offsets, SalvageNote) {
        let (offsets, note) = LogOffsets::lay_out(layout, ring_size as usize);
        ((offsets, METHODS[method as usize % METHODS.len()]), note)
    }
}

impl Attachment {
    fn open(path: &Path, options: &Options) -> Result<Self> {
        let files = options.disk.clone().unwrap_or_else(Files::real);
        files.create_dir(path)?;
        let path =
            if options.disk.is_some() { path.into() } else { path.canonicalize().during("open", path)? };
        let not_a_log =
            || Error::refused(&path, "is not a latchwork log; name a new or empty directory, or a log");
        let names = files
            .list(&path)
            .map_err(|error| if error.is_io(ErrorKind::NotADirectory) { not_a_log() } else { error })?;
        let has = |names: &[String], wanted: &str| names.iter().any(|name| name == wanted);
        let ours = |name: &String| {
            LogDirectory::is_log_file(name) || name.starts_with("log.lock") || name == "lost+found"
        };
        // A database has a log too, which only the database may write.
        if !has(&names, "log.lock") && !names.iter().all(ours) {
            return Err(not_a_log());
        }

        let (files, sharing) = match options.disk {
            Some(_) => (files, Sharing::Private),
            None => {
                let directory = Arc::new(OpenDirectory::open(&path).during("open", &path)?);
                let (files, lock) = (Files::real_in(&directory), path.join("log.lock"));
                (
                    files,
                    Sharing::Named(LockLocation {
                        directory,
                        lock,
                        owns_directory: true,
                        is_region_beside: false,
                    }),
                )
            }
        };
        let wait_limits = WaitLimits { timeout: options.timeout, interrupt: None };
        let open_lock = OpenLock::take(&path, sharing, options, latch::settings(wait_limits, true))?;
        let directory = LogDirectory { files: files.clone(), path: path.clone() };
        let scanned = open_lock.is_first().then(|| {
            if !has(&files.list(&path)?, LogDirectory::CONTROL) && directory.list()?.is_empty() {
                files.sync_name(&path)?;
                directory.create(os::random(), options.segment_size)?;
            }
            ScannedLog::scan(directory.clone(), options.sync_method, Some(&open_lock))
        });
        let scanned = scanned.transpose()?;
        open_lock.enter(options, |region, (offsets, method)| {
            let log = match scanned {
                Some(scanned) => scanned.recover(region, &offsets)?,
                None => SharedLog::attach(region, &offsets, directory, method),
            };
            if options.disk.is_none() && os::may_drop_privileges() {
                // If this fails, the append that needs the files will say so.
                let _ = Client::with_spare(region, |client| log.space().hold_files_open(client));
            }
            let attached = Arc::new(AttachedLog { region: Arc::clone(region), log });
            Ok(Self { syncer: Syncer::new(attached.clone(), true), attached, options: options.clone() })
        })
    }

    fn close(&self) -> Result<()> {
        let (region, log) = (&self.region, &self.log);
        if !region.is_attached() {
            return Ok(());
        }
        self.syncer.worker.stop();
        let synced = Client::with_spare(region, |client| log.flush(client, log.end()));
        synced.and(shm::leave::<Options>(region, || Client::with_spare(region, |client| log.close(client))))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, "closing the log failed");
        }
    }
}

impl Log {
    /// Opens the log in the directory `path`, which is made if it is missing.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().open(path)
    }

    pub(super) fn open_with(path: &Path, options: &Options) -> Result<Self> {
        Ok(Self(Arc::new(PerProcess::new(Attachment::open(path, options)?))))
    }

    #[inline]
    pub(super) fn attachment(&self) -> Result<&Attachment> {
        self.0.get(|inherited| Attachment::open(inherited.region.path(), &inherited.options))
    }

    #[inline]
    pub(super) fn enter(&self) -> Result<(&SharedLog, Client<'_>)> {
        let attachment = self.attachment()?;
        Ok((&attachment.log, Client::current(&attachment.region)?))
    }

    /// Appends a record of up to [`MAX_RECORD_SIZE`] bytes, and returns its position.
    ///
    /// The record then survives the kill of any process. It survives a power cut, and readers see
    /// it, once it is synced: by any later sync, when the ring fills, or when a process closes.
    #[inline]
    pub fn append(&self, record: &[u8]) -> Result<Lsn> {
        let (log, client) = self.enter()?;
        let appended = match record.len() {
            len if len <= log.max_payload() => log.append(client, Kind::Whole, record),
            ..=MAX_RECORD_SIZE => chain::append(log, client, record),
            len => Err(Error::too_large(client.region.path(), "record", len, MAX_RECORD_SIZE)),
        };
        appended.map(|range| range.start)
    }

    /// Waits until the record at `position`, and all before it, are on disk.
    ///
    /// Callers that wait at the same time share one sync. If that fails, each gets
    /// [`Error::OutcomeUnknown`], and the next append or [`sync`](Self::sync) writes them again.
    pub fn sync_to(&self, position: Lsn) -> Result<()> {
        let (log, client) = self.enter()?;
        log.commit(client, position + 1)
    }

    /// [`sync_to`](Self::sync_to), but it returns at once, with a handle to wait for, poll or `.await`.
    pub fn start_sync_to(&self, position: Lsn) -> Result<Pending> {
        let syncer = &self.attachment()?.syncer;
        let awaited = Awaited { end: position + 1, position: Some(position) };
        Ok(Pending::new((), awaited, syncer, self.0.clone()))
    }

    /// Waits until every record appended so far is on disk.
    pub fn sync(&self) -> Result<()> {
        let (log, client) = self.enter()?;
        log.flush(client, log.end())
    }

    /// The first position that can be read.
    pub fn start(&self) -> Result<Lsn> {
        Ok(self.attachment()?.log.start())
    }

    /// The position after the last record appended.
    pub fn end(&self) -> Result<Lsn> {
        Ok(self.attachment()?.log.end())
    }

    /// The position after the last record that is on disk.
    pub fn durable_end(&self) -> Result<Lsn> {
        Ok(self.attachment()?.log.durable())
    }

    /// Reads the durable records from `position` on. The position is one that this log gave.
    pub fn read_from(&self, position: Lsn) -> Result<Reader> {
        self.check_position(position)?;
        Ok(Reader::new(self.clone(), position))
    }

    /// Drops the records before `position`, for good, and recycles their files. The position is one
    /// that this log gave; if it is already dropped, nothing happens.
    pub fn drop_before(&self, position: Lsn) -> Result<()> {
        let (log, client) = self.enter()?;
        let start = log.start();
        if position <= start {
            return Ok(());
        }
        self.check_position(position)?;
        let dropped = (|| {
            let end = log.end();
            log.flush(client, if position == end { end } else { position + 1 })?;
            if position != end {
                // A start within a record would leave the rest of the log unreadable.
                Scan::from(position).next(log, log.durable()).map_err(|error| match error {
                    Error::Damaged { .. } => self.no_record_at(position),
                    other => other,
                })?;
            }
            // About as much as was used since the last drop will be used before the next.
            log.space().drop_before(
                client,
                position,
                chain::needed_from(log, client, position)?,
                (2 * (position - start)).min(1 << 30),
            )
        })();
        // Another process may have dropped what we were reading.
        dropped.or_else(|error| if log.start() >= position { Ok(()) } else { Err(error) })
    }

    pub(super) fn check_position(&self, position: Lsn) -> Result<()> {
        let AttachedLog { region, log } = &**self.attachment()?;
        if position < log.start() {
            let reason =
                format!("position {position} has been dropped; the log now starts at {}", log.start());
            return Err(Error::invalid(region.path(), reason));
        }
        if position > log.end() || !position.0.is_multiple_of(8) {
            return Err(self.no_record_at(position));
        }
        Ok(())
    }

    fn no_record_at(&self, position: Lsn) -> Error {
        let reason =
            format!("no intact record begins at position {position}; use a position that this log gave");
        Error::invalid(self.0.original().region.path(), reason)
    }

    /// Syncs, and reports what dropping the handle could only log.
    pub fn close(self) -> Result<()> {
        match Arc::try_unwrap(self.0) {
            Ok(last) => last.into_current().map_or(Ok(()), |attachment| attachment.close()),
            Err(shared) => Self(shared).sync(),
        }
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Log").field(&self.0.original().region.path()).finish()
    }
}
