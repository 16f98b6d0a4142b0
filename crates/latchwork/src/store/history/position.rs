//! Places in a history.

use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

/// A commit's place: which history it is in, and how far into that.
///
/// A database begins a new history whenever its first consumer comes, so one that has been restored or promoted has its
/// own. Positions of different histories have no order. As text, one looks like `5f0c1e9ab27d4c33:1048576`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Position {
    history: u64,
    offset: u64,
}

impl Position {
    /// For this project's archive.
    #[doc(hidden)]
    pub fn new(history: u64, offset: u64) -> Self {
        Self { history, offset }
    }

    /// The random number that names the history.
    pub fn history(self) -> u64 {
        self.history
    }

    /// A number that grows from each commit of the history to the next, though not by one.
    pub fn offset(self) -> u64 {
        self.offset
    }
}

impl PartialOrd for Position {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        (self.history == other.history).then(|| self.offset.cmp(&other.offset))
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}:{}", self.history, self.offset)
    }
}

/// The text is not that of a [`Position`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a position is 16 hexadecimal digits, a colon and a number, such as 5f0c1e9ab27d4c33:1048576")]
#[non_exhaustive]
pub struct ParsePositionError;

impl FromStr for Position {
    type Err = ParsePositionError;

    fn from_str(text: &str) -> Result<Self, ParsePositionError> {
        let parse = |(history, offset): (&str, &str)| {
            let history = u64::from_str_radix(history, 16).ok().filter(|_| history.len() == 16)?;
            Some(Self { history, offset: offset.parse().ok()? })
        };
        text.trim().split_once(':').and_then(parse).ok_or(ParsePositionError)
    }
}

/// A commit's place in a history that is known, and its time in nanoseconds since 1970. A copy of a database that has
/// gone its own way may have a commit at the same offset, but not with the same time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the struct's comment covers them")]
pub struct Mark {
    pub offset: u64,
    pub time: u64,
}

pub fn system_time(nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
}
