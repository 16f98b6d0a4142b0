//! The consumers: a system row for each, which says how far it has got.
//!
//! Rules:
//! 1. History is on while any row exists: it is switched on before the first is written, and off after the last has gone.
//!    So whoever finds its row still there has missed nothing.
//! 2. Rows change only under the consumers' latch.
//! 3. A new row begins at its own stamp. A checkpoint that has not seen the row has an earlier redo point, and so keeps
//!    the log from there.
//! 4. A consumer with no name lasts as long as its feed, or its process.

use std::time::Duration;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::position::Position;
use super::{retention, tail, wake_feeds};
use crate::latch::{Guard, Mode};
use crate::latch_order::CONSUMERS;
use crate::log::Lsn;
use crate::shm::{Owner, Region};
use crate::store::clock::time_between;
use crate::store::engine::Engine;
use crate::store::space::Need;
use crate::store::storage::Storage;
use crate::store::{Db, commit};
use crate::tree::{Access, CONSUMER_ROWS, Change, SystemRow, Write};
use crate::{Error, Result, os};

const MAX_NAME_SIZE: usize = 255;
/// No name begins with this, since names are UTF-8.
const UNNAMED: u8 = u8::MAX;

/// A row's value. As stored, an offset of zero stands for the row's stamp.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Row {
    /// The history, and the offset at which it began. All rows have the same.
    pub history: U64,
    pub since: U64,
    /// Drawn anew whenever the consumer is given a new start, or other tables.
    pub token: U64,
    /// The last commit that it has acknowledged, or its start.
    pub acknowledged: U64,
    /// Where it reads on. Nothing that it wants lies between the two.
    pub resume: U64,
    /// A hash of which tables it wants.
    pub filter: U64,
    pub max_bytes: U64,
    /// Not zero until it has acknowledged the snapshot that it began with.
    pub needs_snapshot: u8,
    /// Of a consumer with no name.
    pub owner: Owner,
}

impl Row {
    /// One that begins where it is written, in the history of the `other` rows, if there are any.
    pub fn new(other: Option<&Row>, max_bytes: u64) -> Self {
        let (history, since) = other.map_or((os::random().into(), U64::ZERO), |row| (row.history, row.since));
        Self { history, since, token: os::random().into(), max_bytes: max_bytes.into(), ..Self::new_zeroed() }
    }

    pub fn resume(&self) -> Lsn {
        Lsn(self.resume.get())
    }

    /// Where it would read on if it wanted the tables of `other`. What it has passed over may then be wanted.
    pub fn resume_as(&self, other: &Self) -> Lsn {
        Lsn(if self.filter == other.filter { self.resume } else { self.acknowledged }.get())
    }

    fn read(stored: &SystemRow) -> Option<Self> {
        let mut row = Self::read_from_bytes(&stored.value).ok()?;
        for offset in [&mut row.since, &mut row.acknowledged, &mut row.resume] {
            if *offset == 0 {
                offset.set(stored.stamp.0);
            }
        }
        Some(row)
    }
}

/// A row's key.
#[derive(Clone, PartialEq)]
pub struct Key(Vec<u8>);

impl Key {
    pub fn named(engine: &Engine, name: &str) -> Result<Self> {
        match name.len() {
            0 => Err(Error::invalid(engine.path(), "the consumer's name is empty; give it one")),
            1..=MAX_NAME_SIZE => Ok(Self([CONSUMER_ROWS.start, name.as_bytes()].concat())),
            len => Err(Error::too_large(engine.path(), "the consumer's name", len, MAX_NAME_SIZE)),
        }
    }

    pub fn unnamed() -> Self {
        Self([CONSUMER_ROWS.start, &[UNNAMED], &os::random().to_le_bytes()].concat())
    }

    pub fn name(&self) -> Option<&str> {
        str::from_utf8(&self.0[CONSUMER_ROWS.start.len()..]).ok()
    }

    /// For errors.
    pub fn describe(&self) -> String {
        self.name().map_or("the feed".into(), |name| format!("the consumer {name:?}"))
    }

    /// Rule 4.
    pub fn is_of_the_dead(&self, row: &Row, region: &Region) -> bool {
        self.name().is_none() && row.owner.is_dead(region)
    }
}

/// Every row, in order of names.
pub fn all(access: Access<'_>) -> Result<Vec<(Key, Row)>> {
    let read = |stored: SystemRow| {
        let row = Row::read(&stored).ok_or_else(|| access.damage_at(&stored.key))?;
        Ok((Key(stored.key), row))
    };
    access.system_rows(CONSUMER_ROWS)?.into_iter().map(read).collect()
}

pub fn find(access: Access<'_>, key: &Key) -> Result<Option<Row>> {
    let stored = access.system_rows(&key.0..&[&key.0[..], &[0]].concat())?.pop();
    stored.map(|stored| Row::read(&stored).ok_or_else(|| access.damage_at(&stored.key))).transpose()
}

/// The right to change rows.
pub struct Editing<'e> {
    storage: &'e Storage,
    pub access: Access<'e>,
    _held: Guard<'e>,
}

impl<'e> Editing<'e> {
    pub fn begin(engine: &'e Engine) -> Result<Self> {
        engine.region.may_block()?;
        let access = engine.access()?;
        let held = engine.history.latch.acquire(access.client, Mode::Exclusive, CONSUMERS)?;
        Ok(Self { storage: engine, access, _held: held })
    }

    /// `None` if another has it.
    pub fn try_begin(storage: &'e Storage, access: Access<'e>) -> Result<Option<Self>> {
        let held = storage.history.latch.try_acquire(access.client, Mode::Exclusive, CONSUMERS)?;
        Ok(held.map(|held| Self { storage, access, _held: held }))
    }

    /// Returns the row as it then reads.
    pub fn put(&self, engine: &Engine, key: &Key, row: &Row) -> Result<Row> {
        self.storage.tree.switch_history(true);
        let write = Write { key: &key.0, change: Change::Put(row.as_bytes()) };
        // Acknowledging frees log, so it must work on a full disk.
        engine.space().run(self.access, Need::Removal, || self.access.write_system_row(write))?;
        engine.upkeep.notice_growth(engine.tree.log.end());
        find(self.access, key)?.ok_or_else(|| self.access.damage_at(&key.0))
    }

    /// Removes the rows of the dead, and that of `doomed`. Returns those that are left.
    pub fn remove(&self, doomed: Option<&Key>) -> Result<Vec<(Key, Row)>> {
        let is_doomed =
            |(key, row): &(Key, Row)| Some(key) == doomed || key.is_of_the_dead(row, &self.storage.region);
        let (removed, left): (Vec<_>, _) = all(self.access)?.into_iter().partition(is_doomed);
        for (key, _) in removed {
            self.access.write_system_row(Write { key: &key.0, change: Change::Delete })?;
        }
        self.storage.tree.switch_history(!left.is_empty());
        Ok(left)
    }
}

/// Removes a consumer, and the log that was kept for it alone. False if there was none.
pub fn remove(engine: &Engine, key: &Key) -> Result<bool> {
    let editing = Editing::begin(engine)?;
    let (access, existed) = (editing.access, find(editing.access, key)?.is_some());
    engine.space().run(access, Need::Removal, || editing.remove(Some(key)))?;
    drop(editing);
    wake_feeds(engine);
    engine.tree.log.flush(access.client, engine.tree.log.end())?;
    retention::release(access, 1, 0).map(|()| existed)
}

/// A named consumer of a database's changes. From [`Db::consumers`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Consumer {
    /// Its name. That of an archiver is `archive` and its URL.
    pub name: String,
    /// The last commit that it has acknowledged, or where it began.
    pub position: Position,
    /// The age of the oldest commit that it has yet to acknowledge. Zero if there is none, or that is no longer kept.
    pub lag: Duration,
    /// How much has been logged since that commit.
    pub behind_bytes: u64,
    /// How far it may fall behind.
    pub max_bytes: u64,
    /// Whether it has fallen further, and must start again from a snapshot.
    pub has_fallen_behind: bool,
}

impl Db {
    /// The named consumers of its [changes](crate::changes), in order, and how far behind each is.
    pub fn consumers(&self) -> Result<Vec<Consumer>> {
        let engine = self.engine()?;
        if !engine.tree.has_history() {
            return Ok(Vec::new());
        }
        engine.region.may_block()?;
        let (log, mut consumers) = (&engine.tree.log, Vec::new());
        for (key, row) in engine.with_spare_access(all)? {
            let Some(name) = key.name() else { continue };
            let oldest = tail::time_of_first_commit(engine, row.resume());
            let has_fallen_behind = row.resume() < log.start();
            let oldest = if has_fallen_behind { None } else { oldest? };
            consumers.push(Consumer {
                name: name.into(),
                position: Position::new(row.history.get(), row.acknowledged.get()),
                lag: oldest.map_or(Duration::ZERO, |time| time_between(time, engine.clock.now())),
                behind_bytes: if oldest.is_some() || has_fallen_behind {
                    log.end() - row.resume()
                } else {
                    0
                },
                max_bytes: row.max_bytes.get(),
                has_fallen_behind,
            });
        }
        Ok(consumers)
    }

    /// Forgets a consumer, and says whether it existed. History is switched off with the last.
    pub fn drop_consumer(&self, name: &str) -> Result<bool> {
        let engine = self.engine()?;
        commit::check_writable(engine)?;
        remove(engine, &Key::named(engine, name)?)
    }
}
