//! What can go wrong without the interpreter lock, and the exception that each becomes.

use std::io::ErrorKind;

use latchwork::Error;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;

use crate::{callback, imports};

pub enum Failure {
    Library(Box<Error>),
    Closed,
    Ended,
    CommitPassed,
    SnapshotWritten,
    Reentered,
    Invalid(String),
    Limit(String),
    TimedOut(String),
    Damaged(Vec<String>),
    /// Python code raised an exception, which is kept where the lock guards it.
    Abandoned,
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        Self::Library(Box::new(error))
    }
}

/// An `InvalidError`.
pub fn invalid(py: Python<'_>, reason: impl Into<String>) -> PyErr {
    Failure::Invalid(reason.into()).into_exception(py)
}

#[cold]
pub fn missing(key: &Bound<'_, PyAny>) -> PyErr {
    // Or else a tuple would be taken for the arguments.
    PyKeyError::new_err((key.clone().unbind(),))
}

impl Failure {
    #[cold]
    pub fn into_exception(self, py: Python<'_>) -> PyErr {
        let (class, message) = self.describe();
        let exception = imports::class(py, class).and_then(|class| match self.errno() {
            Some(errno) => callback::call(&class, (errno, message)),
            None => callback::call(&class, (message,)),
        });
        exception.map_or_else(|error| error, PyErr::from_value)
    }

    fn describe(&self) -> (&'static str, String) {
        let (class, message) = match self {
            Self::Library(error) => return (class_of(error), error.to_string()),
            Self::Invalid(reason) => ("InvalidError", reason.as_str()),
            Self::Limit(reason) => ("LimitError", reason.as_str()),
            Self::TimedOut(reason) => ("WaitTimeoutError", reason.as_str()),
            Self::Damaged(problems) => return ("DamagedError", problems.join("\n")),
            Self::Closed => ("ClosedError", "the database is closed; open it again"),
            Self::Ended => (
                "ClosedError",
                "this transaction, snapshot, iterator, watcher or feed has ended; begin a new one",
            ),
            Self::CommitPassed => (
                "ClosedError",
                "this commit is too large to be kept, and its feed has gone on; read it before you ask for the next",
            ),
            Self::SnapshotWritten => {
                ("ReadOnlyError", "a snapshot cannot be written; write to the database, or use a transaction")
            }
            Self::Reentered => (
                "Error",
                "a signal handler cannot use a database while the call that it interrupted is waiting; \
                 set a flag or raise an exception instead",
            ),
            Self::Abandoned => ("Error", "the call was given up"),
        };
        (class, message.into())
    }

    fn errno(&self) -> Option<i32> {
        let Self::Library(error) = self else { return None };
        match &**error {
            Error::Io { source, .. } => source.raw_os_error(),
            Error::NotFound { .. } => Some(rustix::io::Errno::NOENT.raw_os_error()),
            _ => None,
        }
    }
}

fn class_of(error: &Error) -> &'static str {
    match error {
        Error::Conflict => "ConflictError",
        Error::Timeout { .. } => "WaitTimeoutError",
        Error::OutcomeUnknown { .. } => "OutcomeUnknownError",
        Error::NotFound { .. } => "NotFoundError",
        Error::Io { source, .. } if source.kind() == ErrorKind::NotFound => "NotFoundError",
        Error::Io { source, .. } if source.kind() == ErrorKind::PermissionDenied => "AccessError",
        Error::Io { .. } => "StorageError",
        Error::Refused { .. } => "RefusedError",
        Error::Damaged { .. } => "DamagedError",
        Error::Limit { .. } => "LimitError",
        Error::Invalid { .. } => "InvalidError",
        Error::ReadOnly { .. } => "ReadOnlyError",
        Error::ClaimLost => "ClaimLostError",
        Error::FellBehind { .. } => "FellBehindError",
        Error::WouldBlock => "WouldBlock",
        Error::Forked => "ForkedError",
        _ => "Error",
    }
}
