//! What can go wrong. Each message is one line, with the cause and the remedy.

use std::fmt;
use std::path::Path;

use crate::Moment;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Database(latchwork::Error),
    /// The store has refused a request, or failed for too long.
    #[error("{0}")]
    Store(String),
    /// `reached` is the last point before the object that can be recovered.
    #[error("{fault}; {}", Reached(reached))]
    Broken { fault: Fault, reached: Option<Moment> },
    /// The archive has nothing to recover yet.
    #[error("{0}")]
    Empty(String),
    #[error("{0}")]
    Refused(String),
    #[error("interrupted")]
    Stopped,
}

/// An object that is missing or damaged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// Its URL.
    pub object: String,
    pub what: &'static str,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.object, self.what)
    }
}

struct Reached<'r>(&'r Option<Moment>);

impl fmt::Display for Reached<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(moment) => write!(
                f,
                "the last point that can be reached is {moment}, which `latchwork recover --at {}` rebuilds",
                moment.position
            ),
            None => write!(f, "`latchwork recover --verify` shows what can still be reached"),
        }
    }
}

impl Error {
    pub(crate) fn io(path: &Path, action: &str, error: std::io::Error) -> Self {
        Self::Refused(format!("{}: cannot {action}: {error}", path.display()))
    }

    pub(crate) fn no_thread(error: std::io::Error) -> Self {
        Self::Refused(format!("cannot start a thread: {error}; raise the limit on processes (`ulimit -u`)"))
    }

    /// For carrying it through the library.
    pub(crate) fn into_hook(self) -> latchwork::Error {
        latchwork::Error::Hook(Box::new(self))
    }

    pub(crate) fn having_reached(self, moment: Moment) -> Self {
        match self {
            Self::Broken { fault, reached: None } => Self::Broken { fault, reached: Some(moment) },
            other => other,
        }
    }
}

impl From<latchwork::Error> for Error {
    fn from(error: latchwork::Error) -> Self {
        match error {
            latchwork::Error::Interrupted => Self::Stopped,
            latchwork::Error::Hook(carried) => carried
                .downcast()
                .map_or_else(|other| Self::Database(latchwork::Error::Hook(other)), |ours| *ours),
            other => Self::Database(other),
        }
    }
}
