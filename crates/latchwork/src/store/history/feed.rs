//! The public feed: commits, and their changes.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::decoded::{Filled, Header, Steps};
use super::options::FeedOptions;
use super::position::Position;
use super::raw::RawFeed;
use crate::Result;
use crate::store::{Db, Watcher};

/// One thing that a commit did to a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Change {
    /// The table exists from now on. It may have existed before.
    CreateTable { table: Arc<str> },
    /// The table is gone, with all its keys.
    DropTable { table: Arc<str> },
    /// `key` has this value, until it `expires`. An add to a counter is a put of the sum.
    #[non_exhaustive]
    Put { table: Arc<str>, key: Vec<u8>, value: Vec<u8>, expires: Option<SystemTime> },
    /// `key` has no value. It may have had none before.
    #[non_exhaustive]
    Delete { table: Arc<str>, key: Vec<u8> },
    /// `key` has been removed, a moment after its deadline.
    #[non_exhaustive]
    Expire { table: Arc<str>, key: Vec<u8> },
    /// No key has a value from `start` up to `end`, which is not included; or with no `end`, from `start` on.
    #[non_exhaustive]
    DeleteRange { table: Arc<str>, start: Vec<u8>, end: Option<Vec<u8>> },
}

impl Change {
    /// The name of the table.
    pub fn table(&self) -> &str {
        match self {
            Self::CreateTable { table }
            | Self::DropTable { table }
            | Self::Put { table, .. }
            | Self::Delete { table, .. }
            | Self::Expire { table, .. }
            | Self::DeleteRange { table, .. } => table,
        }
    }
}

/// A database's commits, whole and in order. Made by [`FeedOptions::open`].
///
/// It gives only what is durable. Asked for a `Relaxed` commit that is not, it syncs the log.
pub struct Feed {
    pub(crate) db: Db,
    pub(crate) steps: Steps,
    pub(crate) watcher: Watcher,
    start: Position,
}

/// One commit, which is an iterator over its changes. They are read as they are needed, so one of any size takes little
/// memory. Those that are left when it is dropped are passed over.
///
/// After an error, the same change is tried again.
#[must_use = "its changes are read by iterating"]
pub struct Commit<'f> {
    pub(crate) feed: &'f mut Feed,
    pub(crate) header: Header,
}

impl Feed {
    pub(super) fn new(raw: RawFeed, options: FeedOptions) -> Result<Self> {
        let (db, watcher, start) = (options.db.clone(), raw.watch()?, raw.acknowledged());
        Ok(Self { db, steps: Steps::new(raw, options), watcher, start })
    }

    /// The position after which it began. A snapshot lies a little later.
    pub fn start(&self) -> Position {
        self.start
    }

    /// The next commit. It sleeps until there is one.
    pub fn next_commit(&mut self) -> Result<Commit<'_>> {
        Ok(self.next_commit_within(Duration::MAX)?.expect("a wait with no end ends with a commit"))
    }

    /// [`next_commit`](Self::next_commit), unless `timeout` ends first. With a timeout of zero, it still gives each
    /// commit that had returned, except behind a large one that is under way.
    pub fn next_commit_within(&mut self, timeout: Duration) -> Result<Option<Commit<'_>>> {
        let began = Instant::now();
        loop {
            if let Some(header) = self.steps.take_commit() {
                return Ok(Some(Commit { feed: self, header }));
            }
            let filled = self.steps.fill()?;
            let left = timeout.saturating_sub(began.elapsed());
            if filled != Filled::Some && left.is_zero() {
                return Ok(None);
            } else if filled == Filled::Nothing {
                self.watcher.wait_for(left)?;
            }
        }
    }

    /// Says that every commit given so far has been dealt with, so that the consumer resumes after those.
    ///
    /// It is a `Relaxed` write, so a power cut may have the last few given again.
    pub fn ack(&mut self) -> Result<()> {
        self.steps.ack(self.steps.given())
    }

    /// For this project's bindings.
    #[doc(hidden)]
    pub fn into_steps(self) -> (Steps, Watcher) {
        (self.steps, self.watcher)
    }
}

impl Commit<'_> {
    /// Its place in the history.
    pub fn position(&self) -> Position {
        self.header.position
    }

    /// When it was made. Commits that overlap may have their times a little out of order.
    pub fn time(&self) -> SystemTime {
        self.header.time
    }

    /// Whether it is the snapshot with which the feed begins. That creates each table and puts each key, in order, and
    /// takes the place of all that the consumer had.
    pub fn is_snapshot(&self) -> bool {
        self.header.is_snapshot
    }
}

impl Iterator for Commit<'_> {
    type Item = Result<Change>;

    fn next(&mut self) -> Option<Result<Change>> {
        loop {
            if let Some(change) = self.feed.steps.take_change() {
                return change.map(Ok);
            } else if let Err(error) = self.feed.steps.fill() {
                return Some(Err(error));
            }
        }
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed").field("db", &self.db.path()).field("start", &self.start).finish()
    }
}

impl fmt::Debug for Commit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Commit").field(&self.header.position).finish()
    }
}
