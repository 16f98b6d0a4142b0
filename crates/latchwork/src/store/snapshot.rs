//! Snapshots: the whole database at one moment.

use std::fmt;
use std::sync::Arc;

use super::engine::Engine;
use super::keys::{self, Bounds, FullKey, KeyRange};
use super::kind::Kind;
use super::target::{Length, Part, Short, Target};
use super::{Db, Entry, Iter, Table, Ttl, catalog};
use crate::log::Lsn;
use crate::shm::{ReaderSlot, ReaderSlots};
use crate::tree::{Copied, Deadline, Lookup, OpenSnapshot, Purpose, Value};
use crate::{Error, Result};

/// Every table as it was at one moment, whatever is committed afterwards, and whatever has expired since.
///
/// It holds no writer up and no log back. The database keeps the old versions that it sees until
/// it, its clones and its iterators are dropped. In a forked child it gives [`Error::Forked`].
#[derive(Clone)]
pub struct Snapshot(Arc<Open>);

struct Open {
    engine: Arc<Engine>,
    reader_slot: ReaderSlot,
    position: Lsn,
    sight: Sight,
    /// By which it judges deadlines.
    time: Deadline,
    /// Keeps the process attached.
    db: Db,
}

/// What a snapshot shows.
#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    /// What a user may see.
    Live,
    /// Also what has expired.
    Stored,
    /// The same, and at once, though it may not be on disk. For work whose only effect is a later commit.
    Hasty,
}

/// What a read of one key has found.
pub(super) struct Found {
    pub len: Option<usize>,
    /// `NEVER` if there is no value.
    pub deadline: Deadline,
    /// What must be durable before that is acted on.
    pub sync_needed: Lsn,
}

impl Drop for Open {
    fn drop(&mut self) {
        ReaderSlots(&self.engine.region).release(&self.reader_slot);
    }
}

impl Snapshot {
    pub(crate) fn new(db: &Db, purpose: Purpose, sight: Sight) -> Result<Self> {
        let engine = db.engine()?;
        engine.expect_current()?;
        loop {
            let time = engine.clock.now();
            let OpenSnapshot { reader_slot, position } =
                engine.tree.take_snapshot(&engine.region, purpose)?;
            let open =
                Open { engine: Arc::clone(engine), reader_slot, position, sight, time, db: db.clone() };
            // Or else it could see a commit that rests on the expiry of a key which it takes for live.
            if !engine.clock.has_overtaken(time) {
                return Ok(Self(Arc::new(open)));
            }
        }
    }

    #[inline]
    pub(super) fn sight(&self) -> Sight {
        self.0.sight
    }

    pub(crate) fn time(&self) -> Deadline {
        self.0.time
    }

    /// Whether it shows nothing of a version with this deadline.
    #[inline]
    pub(super) fn hides(&self, deadline: Deadline) -> bool {
        self.has_expired(deadline) && self.0.sight == Sight::Live
    }

    #[inline]
    pub(super) fn has_expired(&self, deadline: Deadline) -> bool {
        self.0.engine.clock.has_passed(deadline, self.0.time)
    }

    #[inline]
    pub(super) fn engine(&self) -> Result<&Engine> {
        if self.0.engine.region.is_inherited() { Err(Error::Forked) } else { Ok(&self.0.engine) }
    }

    /// The engine, if `table` is of its database.
    #[inline]
    pub(super) fn engine_for(&self, table: &Table) -> Result<&Engine> {
        if !self.0.db.is(table.db()) {
            let reason = format!(
                "the table {:?} belongs to {}; get it from this database",
                table.name(),
                table.db().path().display()
            );
            return Err(Error::invalid(self.0.db.path(), reason));
        }
        self.engine()
    }

    /// Stops keeping versions, unless an iterator shares it. Nothing is read through it afterwards.
    pub(super) fn end_if_unshared(&self) {
        if Arc::strong_count(&self.0) == 1 {
            ReaderSlots(&self.0.engine.region).withdraw(&self.0.reader_slot);
        }
    }

    pub(crate) fn db(&self) -> &Db {
        &self.0.db
    }

    #[inline]
    pub(super) fn position(&self) -> Lsn {
        self.0.position
    }

    /// Reads a key that has its prefix.
    pub(super) fn read(&self, key: &[u8], target: &mut impl Target) -> Result<Found> {
        let access = self.engine()?.access()?;
        let Lookup { value, deadline, sync_needed } =
            access.get(key, Some(self.position()), target.buffer(), Copied::InLeaf)?;
        let (value, deadline) =
            if self.hides(deadline) { (Value::Absent, Deadline::NEVER) } else { (value, deadline) };
        Ok(Found { len: target.take(access, value)?, deadline, sync_needed })
    }

    pub(super) fn read_durably(&self, table: &Table, key: &[u8], target: &mut impl Target) -> Result<Found> {
        let (engine, mut full) = (self.engine_for(table)?, FullKey::new());
        table.full_key(key, &mut full)?;
        let found = self.read(&full, target)?;
        if self.sight() != Sight::Hasty {
            engine.wait_for_sync(found.sync_needed)?;
        }
        Ok(found)
    }

    /// `NEVER` if `key` has no value.
    pub(crate) fn deadline_of(&self, table: &Table, key: &[u8]) -> Result<Deadline> {
        self.read_durably(table, key, &mut Length::default()).map(|found| found.deadline)
    }

    /// That of a key which has its prefix, if it has a value.
    pub(super) fn stored_deadline(&self, key: &[u8]) -> Result<Option<Deadline>> {
        self.read(key, &mut Length::default()).map(|found| found.len.map(|_| found.deadline))
    }

    pub(super) fn iter_over(&self, table: &Table, bounds: Bounds) -> Iter {
        Iter::new(self.engine_for(table).map(|_| self.clone()), bounds)
    }

    /// The names of the tables that existed, in order.
    pub fn tables(&self) -> Result<Vec<String>> {
        catalog::names(self, Kind::Table)
    }

    /// The value of `key`.
    pub fn get(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        Ok(self.get_into(table, key, &mut value)?.then_some(value))
    }

    /// Puts the value of `key` in `buffer`, and says whether there is one. If not, `buffer` is empty.
    pub fn get_into(&self, table: &Table, key: impl AsRef<[u8]>, buffer: &mut Vec<u8>) -> Result<bool> {
        Ok(self.read_durably(table, key.as_ref(), buffer)?.len.is_some())
    }

    /// See [`Table::get_part`].
    pub fn get_part(
        &self,
        table: &Table,
        key: impl AsRef<[u8]>,
        offset: usize,
        buffer: &mut [u8],
    ) -> Result<Option<usize>> {
        self.read_durably(table, key.as_ref(), &mut Part::new(offset, buffer)).map(|found| found.len)
    }

    /// For bindings: returns the value's length, and puts a short value in `buffer`. Otherwise that is empty.
    #[doc(hidden)]
    pub fn get_if_short(&self, table: &Table, key: &[u8], buffer: &mut Vec<u8>) -> Result<Option<usize>> {
        let mut short = Short(buffer);
        self.read_durably(table, key, &mut short).map(|found| short.finish(found.len))
    }

    /// The length of the value of `key`. A large value is not read.
    pub fn value_len(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<usize>> {
        self.read_durably(table, key.as_ref(), &mut Length::default()).map(|found| found.len)
    }

    /// The time that `key` had left to live.
    pub fn ttl(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Ttl> {
        Ok(Ttl::of(&self.read_durably(table, key.as_ref(), &mut Length::default())?, self.time()))
    }

    /// Whether `key` has a value. A large value is not read.
    pub fn contains_key(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<bool> {
        Ok(self.value_len(table, key)?.is_some())
    }

    /// Every entry, in key order.
    pub fn iter(&self, table: &Table) -> Iter {
        self.range(table, ..)
    }

    /// The entries whose keys are in `range`.
    pub fn range(&self, table: &Table, range: impl KeyRange) -> Iter {
        self.iter_over(table, keys::bounds(table.id(), &range))
    }

    /// The entries whose keys begin with `prefix`.
    pub fn prefix(&self, table: &Table, prefix: impl AsRef<[u8]>) -> Iter {
        self.iter_over(table, keys::prefix_bounds(table.id(), prefix.as_ref()))
    }

    /// The entry with the lowest key.
    pub fn first(&self, table: &Table) -> Result<Option<Entry>> {
        self.iter(table).next().transpose()
    }

    /// The entry with the highest key.
    pub fn last(&self, table: &Table) -> Result<Option<Entry>> {
        self.iter(table).next_back().transpose()
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("db", &self.0.db.path()).field("position", &self.position()).finish()
    }
}
