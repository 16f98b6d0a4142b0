//! How a feed is opened.

use std::collections::BTreeSet;

use siphasher::sip::SipHasher13;

use super::feed::Feed;
use super::position::Position;
use super::raw::RawFeed;
use crate::Result;
use crate::store::{Db, Kind, catalog};

#[derive(Clone, Copy, Debug)]
pub enum Start {
    /// Where the consumer left off, or now if it is new.
    Resume,
    Now {
        keeps_token: bool,
    },
    After(Position),
    Snapshot,
}

/// The settings for opening a [`Feed`]. Made by [`Db::changes`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FeedOptions {
    pub(super) db: Db,
    pub(super) consumer: Option<String>,
    pub(super) tables: Option<BTreeSet<String>>,
    pub(super) start: Start,
    pub(super) max_bytes: Option<u64>,
}

impl Db {
    /// Begins to describe a feed of this database's [changes](crate::changes). By default it has all tables, from now on.
    pub fn changes(&self) -> FeedOptions {
        FeedOptions { db: self.clone(), consumer: None, tables: None, start: Start::Resume, max_bytes: None }
    }
}

impl FeedOptions {
    /// Names the consumer, with 1 to 255 bytes. The database then remembers what it has [acknowledged](Feed::ack), keeps
    /// all later changes for it, and resumes there. Without a name, changes are kept only while the feed is open.
    pub fn consumer(mut self, name: impl Into<String>) -> Self {
        self.consumer = Some(name.into());
        self
    }

    /// Gives only the changes to these tables, which need not exist yet. A commit with none is passed over.
    pub fn tables(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tables = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Begins after the commit at `position`, wherever the consumer had got to.
    pub fn after(mut self, position: Position) -> Self {
        self.start = Start::After(position);
        self
    }

    /// Begins anew, with a [snapshot](super::Commit::is_snapshot) of the tables. Until the consumer has acknowledged
    /// that, each of its feeds begins with one.
    pub fn with_snapshot(mut self) -> Self {
        self.start = Start::Snapshot;
        self
    }

    /// How much log is kept for the consumer, before it has [fallen behind](crate::Error::FellBehind): at least 1 MiB.
    /// By default it is what the consumer last had, or 4 GiB.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = Some(bytes);
        self
    }

    /// Opens the feed, and switches history on if it is off. That is a write, so a read-only handle cannot.
    pub fn open(&self) -> Result<Feed> {
        for name in self.tables.iter().flatten() {
            catalog::check_name(self.db.path(), Kind::Table, name)?;
        }
        Feed::new(RawFeed::open(self, |kind, name| self.wants(kind, name))?, self.clone())
    }

    /// For this project's archive: everything, as bytes.
    #[doc(hidden)]
    pub fn open_raw(&self) -> Result<RawFeed> {
        RawFeed::open(self, |_, _| true)
    }

    /// For this project's archive: begins anew, from now.
    #[doc(hidden)]
    pub fn restarting(mut self, keeps_token: bool) -> Self {
        self.start = Start::Now { keeps_token };
        self
    }

    /// Zero for all tables.
    pub(super) fn filter(&self) -> u64 {
        let add = |hash: u64, name: &String| SipHasher13::new_with_keys(hash, 0).hash(name.as_bytes());
        self.tables.as_ref().map_or(0, |tables| tables.iter().fold(1, add))
    }

    pub(super) fn wants(&self, kind: Kind, name: &str) -> bool {
        kind == Kind::Table && self.tables.as_ref().is_none_or(|tables| tables.contains(name))
    }
}
