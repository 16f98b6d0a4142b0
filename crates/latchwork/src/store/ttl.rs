//! A key's time to live.

use std::time::Duration;

use super::clock::time_between;
use super::snapshot::Found;
use crate::tree::Deadline;

/// How long a key has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ttl {
    /// It has no value, or has expired.
    Missing,
    /// It has no deadline.
    Forever,
    /// It expires after this long.
    Left(Duration),
}

impl Ttl {
    pub(super) fn of(found: &Found, time: Deadline) -> Self {
        match found.len {
            None => Self::Missing,
            Some(_) if found.deadline == Deadline::NEVER => Self::Forever,
            Some(_) => Self::Left(time_between(time, found.deadline)),
        }
    }
}
