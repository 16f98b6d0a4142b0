//! The one error type of the library.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A result whose error is [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message is one line, with the path, the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Error {
    /// Something that the transaction read has changed. Nothing was written.
    #[error("the transaction conflicts with another commit; run it again, or use `transact`")]
    Conflict,

    /// A wait outlasted the timeout. `holder` is the id of the process waited for, where known.
    #[error("{}: timed out after {waited:.0?} waiting for {what}{}", path.display(), HeldBy(*holder))]
    #[non_exhaustive]
    Timeout { path: PathBuf, what: &'static str, waited: Duration, holder: Option<u32> },

    /// The function given to [`Options::interrupt_when`](crate::Options::interrupt_when) ended a wait.
    #[error("the wait was interrupted")]
    Interrupted,

    /// The write was logged but is not known to be on disk. It takes effect whole or not at all.
    #[error("outcome unknown: {source}; read the data back to learn whether the write took effect")]
    #[non_exhaustive]
    OutcomeUnknown { source: Box<Error> },

    /// The operating system refused `action` on `path`.
    #[error("{}: cannot {action}: {source}{}", path.display(), remedy(source))]
    #[non_exhaustive]
    Io { path: PathBuf, action: &'static str, source: io::Error },

    /// A file does not hold what was written to it.
    #[error("{}: damaged at offset {offset}: {detail}; restore it from a backup", path.display())]
    #[non_exhaustive]
    Damaged { path: PathBuf, offset: u64, detail: String },

    /// There is no database at `path`, and the options forbid making one.
    #[error("{}: no such database; check the path, or write to it to create it", path.display())]
    #[non_exhaustive]
    NotFound { path: PathBuf },

    /// `path` cannot be opened safely: it holds something else, or cannot be shared from here.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Refused { path: PathBuf, reason: String },

    /// A key, value, transaction, record or count is past its `limit`. Nothing was written.
    #[error("{}: {detail}", path.display())]
    #[non_exhaustive]
    Limit { path: PathBuf, detail: String, limit: u64 },

    /// An argument or a call makes no sense. Nothing was written.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Invalid { path: PathBuf, reason: String },

    /// A write through a read-only handle, or to a replica.
    #[error("{}: {}", path.display(), why_read_only(*is_replica))]
    #[non_exhaustive]
    ReadOnly { path: PathBuf, is_replica: bool },

    /// The [changes](crate::changes) that a feed needs next are no longer kept.
    #[error("{}: {reason}; start again from a snapshot", path.display())]
    #[non_exhaustive]
    FellBehind { path: PathBuf, reason: String },

    /// The thread asked for a latch or a page that it holds, which would never end.
    #[error("{}: this thread already holds that latch; drop its guard first", path.display())]
    #[non_exhaustive]
    AlreadyHeld { path: PathBuf },

    /// A snapshot, iterator, transaction, watcher or [`Pending`](crate::Pending) was used in the child of a `fork`.
    #[error(
        "this snapshot, iterator, watcher or transaction belongs to the parent process; begin a new one after fork"
    )]
    Forked,

    /// A [`Job`](crate::Job) was acknowledged, given back or extended, but its claim had ended. Nothing was written.
    #[error(
        "the claim on this job has ended, and another consumer may have the job; extend a lease before it runs out, and finish a job only once"
    )]
    ClaimLost,

    /// A stored key or value is not of the type that its [typed table](crate::typed) has. `key` is as it is stored.
    #[error("{}: cannot decode the entry {} of the table {table:?}: {source}; open the table with the types that wrote it, or delete the key", path.display(), crate::typed::Shown(key))]
    #[non_exhaustive]
    Decode { path: PathBuf, table: String, key: Vec<u8>, source: Box<dyn std::error::Error + Send + Sync> },

    /// An attempt would have had to block. It never reaches a user.
    #[doc(hidden)]
    #[error("the call must be made again where it may block")]
    WouldBlock,

    /// For a hook of yours to fail with, such as [`pool::Options::sync_log_with`](crate::pool::Options::sync_log_with).
    #[error(transparent)]
    Hook(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    pub(crate) fn io(path: &Path, action: &'static str, source: impl Into<io::Error>) -> Self {
        match source.into().downcast() {
            Ok(Refusal(reason)) => Self::refused(path, reason),
            Err(source) => Self::Io { path: path.into(), action, source },
        }
    }

    pub(crate) fn damaged(path: &Path, offset: u64, detail: impl Into<String>) -> Self {
        Self::Damaged { path: path.into(), offset, detail: detail.into() }
    }

    pub(crate) fn refused(path: &Path, reason: impl Into<String>) -> Self {
        Self::Refused { path: path.into(), reason: reason.into() }
    }

    pub(crate) fn invalid(path: &Path, reason: impl Into<String>) -> Self {
        Self::Invalid { path: path.into(), reason: reason.into() }
    }

    pub(crate) fn limit(path: &Path, limit: usize, detail: String) -> Self {
        Self::Limit { path: path.into(), detail, limit: limit as u64 }
    }

    #[cold]
    pub(crate) fn too_large(path: &Path, what: &str, size: usize, limit: usize) -> Self {
        let detail = format!("{what} is {} bytes; the limit is {}", Commas(size), Commas(limit));
        Self::limit(path, limit, detail)
    }

    #[cfg(feature = "async")]
    pub(crate) fn no_thread(path: &Path) -> Self {
        Self::io(
            path,
            "start a thread",
            io::Error::other("the system refuses; raise the limit on processes (`ulimit -u`)"),
        )
    }

    pub(crate) fn outcome_unknown(self) -> Self {
        match self {
            Self::OutcomeUnknown { .. } => self,
            cause => Self::OutcomeUnknown { source: Box::new(cause) },
        }
    }

    /// The same error, for another of those whom one failure concerns.
    pub(crate) fn duplicate(&self) -> Self {
        match self {
            Self::Conflict => Self::Conflict,
            &Self::Timeout { ref path, what, waited, holder } => {
                Self::Timeout { path: path.clone(), what, waited, holder }
            }
            Self::Interrupted => Self::Interrupted,
            Self::OutcomeUnknown { source } => source.duplicate().outcome_unknown(),
            Self::Io { path, action, source } => {
                let by_text = || io::Error::new(source.kind(), source.to_string());
                Self::io(
                    path,
                    action,
                    source.raw_os_error().map_or_else(by_text, io::Error::from_raw_os_error),
                )
            }
            Self::Damaged { path, offset, detail } => Self::damaged(path, *offset, detail),
            Self::NotFound { path } => Self::NotFound { path: path.clone() },
            Self::Refused { path, reason } => Self::refused(path, reason),
            Self::Limit { path, detail, limit } => Self::limit(path, *limit as usize, detail.clone()),
            Self::Invalid { path, reason } => Self::invalid(path, reason),
            &Self::ReadOnly { ref path, is_replica } => Self::ReadOnly { path: path.clone(), is_replica },
            Self::FellBehind { path, reason } => {
                Self::FellBehind { path: path.clone(), reason: reason.clone() }
            }
            Self::AlreadyHeld { path } => Self::AlreadyHeld { path: path.clone() },
            Self::Forked => Self::Forked,
            Self::ClaimLost => Self::ClaimLost,
            Self::Decode { path, table, key, source } => Self::Decode {
                path: path.clone(),
                table: table.clone(),
                key: key.clone(),
                source: source.to_string().into(),
            },
            Self::WouldBlock => Self::WouldBlock,
            Self::Hook(source) => Self::Hook(source.to_string().into()),
        }
    }

    pub(crate) fn is_io(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == kind)
    }

    /// Whether the disk, or the user's share of it, is full.
    pub(crate) fn is_out_of_space(&self) -> bool {
        self.is_io(io::ErrorKind::StorageFull) || self.is_io(io::ErrorKind::QuotaExceeded)
    }

    /// Whether a file could not grow, for want of space or by this process's limit.
    pub(crate) fn is_past_the_room(&self) -> bool {
        self.is_out_of_space() || self.is_io(io::ErrorKind::FileTooLarge)
    }

    /// Whether this process has run out of descriptors, locks or memory for now.
    pub(crate) fn is_shortage(&self) -> bool {
        matches!(self, Self::Io { source, .. } if crate::os::machine::is_shortage(source))
    }

    /// Whether it proves nothing about its file, since the same call may well work in a moment.
    pub(crate) fn is_transient(&self) -> bool {
        self.is_shortage()
            || matches!(self, Self::Timeout { .. } | Self::Interrupted | Self::WouldBlock)
            || matches!(self, Self::Io { source, .. } if source.raw_os_error() == Some(libc::EIO))
    }
}

fn why_read_only(is_replica: bool) -> &'static str {
    match is_replica {
        true => {
            "is a replica, which cannot be written; write to its source, or run `latchwork promote` on it"
        }
        false => "opened read-only; open it without `read_only` to write",
    }
}

/// What to do about a limit of the process, which the system's own words do not name.
fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EFBIG) => "; raise the limit on the size of files (`ulimit -f`)",
        Some(libc::ENOMEM) => "; lower `cache_size`, or raise the limit on memory (`ulimit -v`)",
        Some(libc::ENOLCK) => "; the system has run out of file locks, or this filesystem has none",
        Some(libc::EMFILE) => "; raise the limit on open files (`ulimit -n`)",
        Some(libc::EACCES) => {
            "; use a user who may write the directory, and if the process drops its privileges after opening a database, give it the option `owner`"
        }
        _ => "",
    }
}

/// Names the path and the action of a failed system call.
pub(crate) trait Context<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn during(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error::io(path, action, source))
    }
}

/// An [`Error::Refused`] on its way up through code that returns `io::Error`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Refusal(pub &'static str);

/// Prints a number with thousands separators.
pub(crate) struct Commas(pub usize);

impl fmt::Display for Commas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            n @ ..1000 => write!(f, "{n}"),
            n => write!(f, "{},{:03}", Commas(n / 1000), n % 1000),
        }
    }
}

struct HeldBy(Option<u32>);

impl fmt::Display for HeldBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(pid) => write!(f, ", held by process {pid}; resume or end that process"),
            None => write!(f, "; try again, or raise the timeout"),
        }
    }
}
