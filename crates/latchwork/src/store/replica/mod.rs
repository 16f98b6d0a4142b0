//! A replica: a database that replays another's history as ordinary commits. For this project's archive: not a stable API.
//!
//! One row makes it a replica. The row's value is a *memo* of its follower's, which says how far that has got.
//!
//! Rules:
//! 1. Each local commit holds whole commits of the source, so readers are always at one of those.
//! 2. The memo changes in the same commit. A drop or a range is the exception: its memo follows, and until then it may
//!    be replayed again, which changes nothing.
//! 3. Only a follower's handle writes, and nothing is removed for having expired unless no reader could tell.
//! 4. The caller sees to it that one follower works at a time.

mod batch;
mod load;
mod rebase;
mod streamed;

use std::collections::HashMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::path::Path;

use self::batch::{Batch, Touched};
use super::commit::{self, Request};
use super::history::{Decoder, Entry, More, TOPIC, malformed};
use super::{Db, Durability, Kind, Options, Table, expiry};
use crate::Result;
use crate::tree::features::{REPLICAS, STRUCTURES};
use crate::tree::{Access, Copied, Deadline, Value, Write};

/// The memory for gathering commits, by default.
const BATCH_SIZE: usize = 16 << 20;
/// That for the commits which are merged into a new replica's base. With its buffers, a recovery stays under 200 MB.
const MERGED_SIZE: usize = 150_000_000;
/// However full that is, a commit of less is gathered.
const LEAST_STREAMED: usize = 1 << 20;

pub(super) fn has_row(access: Access<'_>) -> Result<bool> {
    let found = access.get(&TOPIC.to_be_bytes(), None, &mut Vec::new(), Copied::InLeaf)?;
    Ok(!matches!(found.value, Value::Absent))
}

/// `None` unless `db` is a replica.
pub fn memo(db: &Db) -> Result<Option<Vec<u8>>> {
    if db.engine()?.history.is_replica() { Table::new(db, Kind::History, "").get("") } else { Ok(None) }
}

fn table_to_write(db: &Db, kind: Kind, name: &str) -> Result<Table> {
    if kind != Kind::Table {
        db.engine()?.access()?.pages().enable_features(STRUCTURES)?;
    }
    Ok(Table::new(db, kind, name))
}

fn commit_batch(db: &Db, batch: &mut Batch, touched: Touched, is_growth: bool) -> Result<()> {
    let (engine, own_row) = (db.engine()?, Table::new(db, Kind::History, ""));
    // The history says when a table is listed, so none is said to be put in.
    let tables: Vec<_> =
        touched.values().map(|table| (table, false)).chain([(&own_row, is_growth)]).collect();
    let (installed, index_rows) = batch.drain(engine, |writes| {
        let installed = commit::install(engine, &Request::blind(writes, &tables, Durability::Relaxed))?;
        let is_of_index = |write: &&Write<'_>| Kind::of_key(write.key) == Some(Kind::Deadlines);
        Ok((installed, writes.iter().rev().take_while(is_of_index).count()))
    })?;
    expiry::help(&tables, index_rows as u64, installed.position());
    commit::make_durable(engine, installed, Durability::Relaxed)
}

/// A follower's handle.
pub struct Replica {
    db: Db,
    /// It commits once it has gathered so many bytes. A commit of more, or of more than by default, is streamed.
    pub batch_size: usize,
    batch: Batch,
    touched: Touched,
    /// As of the last commit that has been gathered, unless that is stored.
    memo: Option<Vec<u8>>,
    entries: Entries,
    /// That of a new replica, until its first commit.
    base: Option<Box<More<'static>>>,
}

/// Turns a commit's entries into writes.
#[derive(Default)]
struct Entries {
    decoder: Decoder,
    /// The handles of tables, by their kinds and names.
    tables: HashMap<Kind, HashMap<Box<str>, Table>>,
    selected: Option<Table>,
}

/// What became of an entry.
enum Gathered {
    Write,
    /// It is a commit of its own: the range from a start up to any end, or with neither, the table.
    Removal(Table, Option<(Vec<u8>, Option<Vec<u8>>)>),
    End,
}

impl Entries {
    fn begin(&mut self) {
        self.decoder.reset();
        self.selected = None;
    }

    #[inline]
    fn gather(
        &mut self,
        db: &Db,
        more: &mut More<'_>,
        batch: &mut Batch,
        touched: &mut Touched,
    ) -> Result<Gathered> {
        let Some(entry) = self.decoder.next(db.path(), more)? else { return Ok(Gathered::End) };
        match (entry, &self.selected) {
            (Entry::Select(kind, name), _) => {
                let tables = self.tables.entry(kind).or_default();
                let table = match tables.get(name) {
                    Some(table) => table.clone(),
                    None => tables.entry(name.into()).or_insert(table_to_write(db, kind, name)?).clone(),
                };
                touched.entry(table.id()).or_insert_with(|| table.clone());
                self.selected = Some(table);
            }
            (_, None) => return Err(malformed(db.path())),
            (Entry::Create, Some(table)) => batch.list(table, true),
            (Entry::Put { key, value, deadline }, Some(table)) => {
                batch.write(table.id(), key, Some(value), deadline)
            }
            (Entry::Delete(key) | Entry::Expire(key), Some(table)) => {
                batch.write(table.id(), key, None, Deadline::NEVER)
            }
            (Entry::Drop, Some(table)) => return Ok(Gathered::Removal(table.clone(), None)),
            (Entry::DeleteRange { start, end }, Some(table)) => {
                return Ok(Gathered::Removal(table.clone(), Some((start.into(), end.map(Vec::from)))));
            }
        }
        Ok(Gathered::Write)
    }
}

impl Replica {
    /// Makes one from `base`, at a `path` that nobody else knows until its first [`commit`](Self::commit) is over. That
    /// reads the base, and if it fails, the replica is of no use.
    pub fn create(path: &Path, options: Options, base: Box<More<'static>>, memo: &[u8]) -> Result<Self> {
        let replica =
            Self { base: Some(base), memo: Some(memo.into()), ..Self::attach(path, options.create(true))? };
        let engine = replica.db.engine()?;
        engine.access()?.pages().enable_features(REPLICAS)?;
        engine.history.set_replica(true);
        Ok(replica)
    }

    /// Opens a database, which may have ceased to be a replica. See [`memo`](Self::memo).
    pub fn open(path: &Path, options: Options) -> Result<Self> {
        Self::attach(path, options.create(false))
    }

    fn attach(path: &Path, options: Options) -> Result<Self> {
        let db = Options { is_follower: true, ..options }.durability(Durability::Relaxed).open(path)?;
        let (batch, touched, entries) = Default::default();
        Ok(Self { db, batch_size: BATCH_SIZE, batch, touched, memo: None, entries, base: None })
    }

    /// The database.
    pub fn db(&self) -> &Db {
        &self.db
    }

    /// Forgets what has been gathered, and returns the memo that is stored. `None` if it is no replica, and must not be written.
    pub fn memo(&mut self) -> Result<Option<Vec<u8>>> {
        (self.batch, self.touched, self.memo) = Default::default();
        let memo = memo(&self.db)?;
        if memo.is_none() && self.db.engine()?.history.is_replica() {
            // A promotion was cut short.
            self.open_to_writers()?;
        }
        Ok(memo)
    }

    /// Makes it equal to a base, in one commit.
    pub fn rebase(&mut self, more: &mut More<'_>, memo: &[u8]) -> Result<()> {
        self.commit()?;
        streamed::commit(self.db.engine()?, self.batch_size, |stream| {
            rebase::write_differences(&self.db, stream, more)?;
            stream.batch.write(TOPIC, &[], Some(memo), Deadline::NEVER);
            Ok(())
        })?;
        self.settle()
    }

    /// Stamps what streamed commits have left provisional. Until then, a table that one has dropped would pass for listed.
    fn settle(&self) -> Result<()> {
        self.db.engine()?.upkeep.reclaimer.vacuum_now()
    }

    /// Replays one commit, or only gathers it for the next [`commit`](Self::commit). After an error, call [`memo`](Self::memo).
    pub fn replay(&mut self, more: &mut More<'_>, memo: &[u8]) -> Result<()> {
        let start = self.batch.extent();
        // One that is streamed is first copied out of the batch, and there must be room for both.
        let room = MERGED_SIZE.saturating_sub(self.batch.gathered_size()) / 2;
        let longest = self.batch_size.min(room.clamp(LEAST_STREAMED, BATCH_SIZE));
        self.entries.begin();
        loop {
            let gathered = self.entries.gather(&self.db, more, &mut self.batch, &mut self.touched);
            match gathered.inspect_err(|_| drop(self.batch.split_off(start)))? {
                Gathered::Write if self.batch.size_since(start) < longest => {}
                Gathered::Write => {
                    let (first, touched) = (self.batch.split_off(start), self.touched.clone());
                    return self.commit().and_then(|()| self.stream_rest(first, touched, more, memo));
                }
                Gathered::Removal(table, range) => {
                    self.commit()?;
                    match range {
                        None => table.drop_whole().map(drop),
                        Some((start, end)) => {
                            table.clear_range((Included(start), end.map_or(Unbounded, Excluded)))
                        }
                    }?;
                    self.set_memo(memo);
                    return self.commit();
                }
                Gathered::End => break,
            }
        }
        self.set_memo(memo);
        let is_full = match self.base {
            Some(_) => self.batch.gathered_size() >= MERGED_SIZE,
            None => self.batch.size() >= self.batch_size,
        };
        if is_full { self.commit() } else { Ok(()) }
    }

    fn stream_rest(
        &mut self,
        first: Batch,
        touched: Touched,
        more: &mut More<'_>,
        memo: &[u8],
    ) -> Result<()> {
        streamed::commit(self.db.engine()?, self.batch_size.min(BATCH_SIZE), |stream| {
            (stream.batch, stream.touched) = (first, touched);
            loop {
                stream.keep_up()?;
                match self.entries.gather(&self.db, more, &mut stream.batch, &mut stream.touched)? {
                    Gathered::Write => {}
                    Gathered::Removal(..) => return Err(malformed(self.db.path())),
                    Gathered::End => break,
                }
            }
            stream.batch.write(TOPIC, &[], Some(memo), Deadline::NEVER);
            Ok(())
        })
    }

    /// Has the next [`commit`](Self::commit) store `memo`.
    #[inline]
    pub fn set_memo(&mut self, memo: &[u8]) {
        memo.clone_into(self.memo.get_or_insert_default());
    }

    /// Commits what has been gathered.
    pub fn commit(&mut self) -> Result<()> {
        let Some(memo) = self.memo.take() else { return Ok(()) };
        let is_growth = self.batch.has_puts();
        self.batch.write(TOPIC, &[], Some(&memo), Deadline::NEVER);
        self.entries.tables.clear();
        let touched = std::mem::take(&mut self.touched);
        match self.base.take() {
            Some(mut base) => load::load(&self.db, &mut base, &mut std::mem::take(&mut self.batch)),
            None => commit_batch(&self.db, &mut self.batch, touched, is_growth),
        }
    }

    /// Makes it an ordinary database, durably.
    pub fn promote(&mut self) -> Result<()> {
        self.commit()?;
        self.settle()?;
        Table::new(&self.db, Kind::History, "").delete("")?;
        self.open_to_writers()
    }

    fn open_to_writers(&self) -> Result<()> {
        let engine = self.db.engine()?;
        engine.sync()?;
        engine.history.set_replica(false);
        if engine.alarms.may_have_deadlines() {
            engine.set_sweep_alarm(engine.clock.now());
        }
        Ok(())
    }

    /// Commits what has been gathered, and closes the database.
    pub fn close(mut self) -> Result<()> {
        self.commit()?;
        drop((self.touched, self.entries));
        self.db.close()
    }
}
