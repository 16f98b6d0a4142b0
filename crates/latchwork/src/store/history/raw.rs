//! One consumer's reading of the history, as the bytes of each commit. For this project's archive: not a stable API.
//!
//! Rules:
//! 1. It reads no further than the log reached before it last found its row. So history was on throughout.
//! 2. Its start is durable before anything is given out.

use std::sync::Arc;

use super::base::Base;
use super::consumers::{self, Editing, Key, Row};
use super::options::{FeedOptions, Start};
use super::position::Position;
use super::retention;
use super::tail::{Step, Tail};
use crate::log::{Lsn, Scan};
use crate::shm::Owner;
use crate::store::engine::Engine;
use crate::store::{Db, Kind, Table, Watcher, commit};
use crate::tree::features::HISTORY;
use crate::{Error, Result};

const DEFAULT_MAX_BYTES: u64 = 4 << 30;
const LEAST_MAX_BYTES: u64 = 1 << 20;
/// A consumer that has passed so much log with nothing in it says so.
const WORTH_PASSING: u64 = 256 << 10;

/// The commits of all tables, queues and caches.
pub struct RawFeed {
    db: Db,
    engine: Arc<Engine>,
    key: Key,
    row: Row,
    tail: Tail,
    /// The snapshot that it begins with, and whether that has been given out.
    base: Option<(Base, bool)>,
}

fn fell_behind(engine: &Engine, key: &Key) -> Error {
    let reason = format!(
        "{} has fallen behind by more than its `max_bytes`, or than the disk had room for, and the changes that it needs are gone",
        key.describe()
    );
    Error::FellBehind { path: engine.path().into(), reason }
}

/// The row of a consumer that is to go on after `position`. `fresh` is a new one.
fn row_after(engine: &Engine, key: &Key, position: Position, fresh: Row, old: Option<Row>) -> Result<Row> {
    let (log, offset) = (&engine.tree.log, Lsn(position.offset()));
    if fresh.history != position.history() {
        let reason = format!(
            "{position} is not in its history: it is of another database, or from before a restore, a promotion or a time with no consumer"
        );
        return Err(Error::FellBehind { path: engine.path().into(), reason });
    }
    let resume = old.filter(|old| old.acknowledged == offset.0).map_or(offset, |old| old.resume_as(&fresh));
    engine.sync()?;
    let durable = log.durable();
    let is_a_place = offset.0 >= fresh.since.get() && resume <= durable && resume.0.is_multiple_of(8);
    let read = is_a_place.then(|| Scan::from(resume).next(log, durable).map(drop));
    match read {
        Some(_) if resume < log.start() => Err(fell_behind(engine, key)),
        None | Some(Err(Error::Damaged { .. })) => Err(Error::invalid(
            engine.path(),
            format!("no commit has the position {position}; give one that a feed gave"),
        )),
        Some(read) => read.map(|()| Row { acknowledged: offset.0.into(), resume: resume.0.into(), ..fresh }),
    }
}

/// Finds, makes or restarts the consumer.
fn register(engine: &Engine, key: &Key, options: &FeedOptions) -> Result<Row> {
    if let Some(max_bytes @ ..LEAST_MAX_BYTES) = options.max_bytes {
        let reason = format!("`max_bytes` is {max_bytes}; give the size in bytes, of at least 1 MiB");
        return Err(Error::invalid(engine.path(), reason));
    }
    commit::admit(engine)?;
    let editing = Editing::begin(engine)?;
    let others = editing.remove(None)?;
    let old = others.iter().find(|(other, _)| other == key).map(|(_, row)| *row);
    let max_bytes = options.max_bytes.or(old.map(|old| old.max_bytes.get())).unwrap_or(DEFAULT_MAX_BYTES);
    // An archiver that begins anew may be on a copy, so if it is alone its positions get a history of their own.
    let is_of_history =
        |(other, _): &&(Key, Row)| other != key || !matches!(options.start, Start::Now { .. });
    let mut fresh = Row::new(others.iter().find(is_of_history).map(|(_, row)| row), max_bytes);
    fresh.filter = options.filter().into();
    if key.name().is_none() {
        fresh.owner = Owner::current(&engine.region)?;
    }
    let row = match (options.start, old) {
        (Start::Now { keeps_token: true }, Some(old)) => Row { token: old.token, ..fresh },
        (Start::Resume, None) | (Start::Now { .. }, _) => fresh,
        (Start::After(position), _) => row_after(engine, key, position, fresh, old)?,
        (Start::Resume, Some(old)) if old.needs_snapshot == 0 => match old.resume_as(&fresh) {
            resume if resume < engine.tree.log.start() => return Err(fell_behind(engine, key)),
            _ if old.filter == fresh.filter => Row { max_bytes: fresh.max_bytes, ..old },
            resume => Row { acknowledged: old.acknowledged, resume: resume.0.into(), ..fresh },
        },
        (Start::Resume | Start::Snapshot, _) => Row { needs_snapshot: 1, ..fresh },
    };
    editing.access.pages().enable_features(HISTORY)?;
    editing.put(engine, key, &row)
}

impl RawFeed {
    /// A snapshot has only what `is_wanted`.
    pub(super) fn open(options: &FeedOptions, is_wanted: impl Fn(Kind, &str) -> bool) -> Result<Self> {
        let (db, engine) = (options.db.clone(), Arc::clone(options.db.engine()?));
        let key =
            options.consumer.as_ref().map_or_else(|| Ok(Key::unnamed()), |name| Key::named(&engine, name))?;
        let row = register(&engine, &key, options)?;
        // From here, dropping it removes a consumer with no name.
        let mut feed = Self { db, engine, key, row, tail: Tail::after(row.resume()), base: None };
        if row.needs_snapshot != 0 {
            let base = Base::of(&feed.db, is_wanted)?;
            (feed.tail, feed.base) = (Tail::after(Lsn(base.mark().offset)), Some((base, false)));
        }
        super::wake_feeds(&feed.engine);
        feed.engine.sync().map(|()| feed)
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub(super) fn is_named(&self) -> bool {
        self.key.name().is_some()
    }

    /// Whether the last commit given out is the snapshot.
    pub(super) fn is_at_snapshot(&self) -> bool {
        self.base.is_some()
    }

    /// The last that has been acknowledged, or its start.
    pub fn acknowledged(&self) -> Position {
        Position::new(self.row.history.get(), self.row.acknowledged.get())
    }

    /// A random number that stays the same unless the consumer is made to draw another.
    pub fn token(&self) -> u64 {
        self.row.token.get()
    }

    /// Every commit up to this offset has been given out.
    pub fn offset(&self) -> u64 {
        self.tail.position().0
    }

    /// Its waits end when a refresh is worth it.
    pub fn watch(&self) -> Result<Watcher> {
        Table::new(&self.db, Kind::History, "").watch()
    }

    /// Brings every commit so far within reach, by waiting until it is durable.
    pub fn refresh(&mut self) -> Result<()> {
        let (log, access) = (&self.engine.tree.log, self.engine.access()?);
        log.flush(access.client, log.end())?;
        let limit = log.durable();
        self.expect_ours(consumers::find(access, &self.key)?)?;
        self.tail.limit = limit;
        Ok(())
    }

    fn expect_ours(&self, found: Option<Row>) -> Result<Row> {
        found.filter(|row| row.token == self.row.token).ok_or_else(|| {
            let reason =
                "has been dropped or started anew since this feed was opened; use one feed at a time";
            Error::invalid(self.engine.path(), format!("{} {reason}", self.key.describe()))
        })
    }

    /// Passes over what is left of the last commit.
    #[inline]
    pub fn next_commit(&mut self) -> Result<Step> {
        if let Some((base, is_given @ false)) = &mut self.base {
            *is_given = true;
            return Ok(Step::Commit(base.mark()));
        }
        self.base = None;
        self.tail.next_commit(&self.engine).map_err(|error| self.explain(error))
    }

    /// See [`More`](super::More).
    #[inline]
    pub fn more(&mut self, out: &mut Vec<u8>) -> Result<bool> {
        match &mut self.base {
            Some((base, _)) => base.more(out),
            None => self.tail.more(&self.engine, out).map_err(|error| self.explain(error)),
        }
    }

    #[cold]
    fn explain(&self, error: Error) -> Error {
        if self.tail.position() < self.engine.tree.log.start() {
            fell_behind(&self.engine, &self.key)
        } else {
            error
        }
    }

    /// Whether it has read far past where the consumer would resume.
    pub fn has_passed_much(&self) -> bool {
        self.tail.position() - self.row.resume() >= WORTH_PASSING
    }

    /// Says that the consumer has dealt with the commit at `offset`, and wants nothing else before `resume`.
    pub fn acknowledge(&mut self, offset: u64, resume: u64) -> Result<()> {
        assert!(offset <= resume && resume <= self.offset(), "what has not been read is acknowledged");
        let (engine, editing) = (&self.engine, Editing::begin(&self.engine)?);
        let (access, old) = (editing.access, self.expect_ours(consumers::find(editing.access, &self.key)?)?);
        // Another feed of this name may be further on.
        let [acknowledged, resume] =
            [(offset, old.acknowledged), (resume, old.resume)].map(|(new, old)| new.max(old.get()).into());
        self.row = editing.put(engine, &self.key, &Row { acknowledged, resume, needs_snapshot: 0, ..old })?;
        drop(editing);
        engine.flusher.sync_later(access.client)?;
        let reclaimer = &engine.upkeep.reclaimer;
        retention::release(access, 2 * reclaimer.intervals.start(), *reclaimer.intervals.start())
    }
}

/// The token of the consumer `name`, and the offset that it has acknowledged, even if it has fallen behind.
pub fn standing_of(db: &Db, name: &str) -> Result<Option<(u64, u64)>> {
    let engine = db.engine()?;
    let row = consumers::find(engine.access()?, &Key::named(engine, name)?)?;
    Ok(row.map(|row| (row.token.get(), row.acknowledged.get())))
}

impl Drop for RawFeed {
    fn drop(&mut self) {
        if !self.is_named() && !self.engine.region.is_inherited() {
            let key = self.key.clone();
            self.engine.chores.add(move |db| consumers::remove(db.engine()?, &key).map(drop));
        }
    }
}
