//! Points in an archive's history.

use std::fmt;
use std::time::{Duration, SystemTime};

use chrono::{DateTime, SecondsFormat, Utc};
use latchwork::changes::Position;
use latchwork::replication::Mark;

/// A state that the database was in: that after a commit, or at a base.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment {
    pub position: Position,
    pub time: SystemTime,
}

impl Moment {
    pub(crate) fn new(history: u64, mark: Mark) -> Self {
        Self { position: Position::new(history, mark.offset), time: time_of(mark.time) }
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", format_time(self.time), self.position)
    }
}

/// Which state is wanted.
#[derive(Clone, Copy, Debug)]
pub enum At {
    Latest,
    /// That before the first commit with a later time.
    Time(SystemTime),
    Position(Position),
}

impl At {
    /// Whether the commit, or the base, at `moment` goes too far.
    pub(crate) fn excludes(self, moment: Moment) -> bool {
        match self {
            Self::Latest => false,
            Self::Time(time) => moment.time > time,
            Self::Position(position) => {
                moment.position.partial_cmp(&position).is_none_or(|order| order.is_gt())
            }
        }
    }

    /// Whether nothing after `moment` need even be read.
    pub(crate) fn is_at(self, moment: Moment) -> bool {
        matches!(self, Self::Position(position) if position == moment.position)
    }
}

/// In RFC 3339. It is rounded up, so that recovering to the printed time of a commit includes that commit.
pub fn format_time(time: SystemTime) -> String {
    DateTime::<Utc>::from(time + Duration::from_nanos(999)).to_rfc3339_opts(SecondsFormat::Micros, true)
}

pub fn time_of(nanos: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos)
}

/// In nanoseconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// Zero for a time that is yet to come.
pub fn age_of(nanos: u64) -> Duration {
    time_of(nanos).elapsed().unwrap_or_default()
}
