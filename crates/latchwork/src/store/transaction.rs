//! Transactions: reads from a snapshot, and writes that stay private until the commit.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

use super::commit::{self, Installed, Request};
use super::engine::Engine;
use super::keys::{self, Bounds, FullKey, KeyRange, MAX_TRANSACTION_SIZE, PREFIX};
use super::target::{Length, Part, Short, Target};
use super::write_set::WriteSet;
use super::{Db, Durability, Entry, Iter, Snapshot, Table};
use crate::log::Lsn;
use crate::tree::{Change, Purpose, Span, Write};
use crate::{Error, Result};

/// What a transaction and its iterators have read.
pub struct Reads {
    /// Never held through a wait: a binding may lock it while it holds its interpreter's lock.
    seen: Mutex<Seen>,
}

pub struct Seen {
    pub spans: Vec<Span>,
    /// The wait for what is not yet on disk, for as long as that is put off. An iterator may
    /// outlive its transaction, and must then wait by itself.
    deferred_sync: Option<Lsn>,
}

impl Reads {
    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sees to it that the log is durable up to `end` before the user acts on what was read.
    pub fn need_sync(&self, engine: &Engine, end: Lsn) -> Result<()> {
        if end <= engine.tree.log.durable() {
            return Ok(());
        }
        if let Some(deferred) = &mut self.seen().deferred_sync {
            *deferred = end.max(*deferred);
            return Ok(());
        }
        engine.wait_for_sync(end)
    }
}

/// Reads and writes, over any tables, that take effect together or not at all.
///
/// It sees the database as of its beginning, with its own writes. Those wait in this process's
/// memory until the commit; dropping the transaction forgets them. Transactions are strictly
/// serializable: the commit fails if a key or a range that it read has changed.
#[must_use = "a transaction does nothing unless it is committed"]
pub struct Transaction {
    snapshot: Snapshot,
    /// Iterators share it, and keep it as it was when they began.
    writes: Arc<WriteSet>,
    reads: Arc<Reads>,
    tables: SmallVec<[(Table, bool); 2]>,
    size: usize,
    durability: Durability,
    /// Whether a range was deleted. If it was empty already, a `Relaxed` commit may have emptied it.
    has_deleted_range: bool,
}

/// A transaction that has ended, and has yet to wait for the disk.
pub(super) struct Ended {
    commit: Option<(Installed, Durability)>,
    sync_needed: Lsn,
}

impl Ended {
    pub fn wait(self, engine: &Engine) -> Result<()> {
        match self.commit {
            Some((installed, durability)) => {
                commit::make_durable(engine, installed, durability)?;
                engine.wait_for_sync(self.sync_needed).map_err(Error::outcome_unknown)
            }
            None => engine.wait_for_sync(self.sync_needed),
        }
    }
}

impl Transaction {
    pub(super) fn new(db: &Db, defers_sync: bool) -> Result<Self> {
        Ok(Self {
            snapshot: Snapshot::new(db, Purpose::Transaction)?,
            writes: Arc::default(),
            reads: Arc::new(Reads {
                seen: Mutex::new(Seen { spans: Vec::new(), deferred_sync: defers_sync.then_some(Lsn(0)) }),
            }),
            tables: SmallVec::new(),
            size: 0,
            has_deleted_range: false,
            durability: db.original().options.durability,
        })
    }

    /// Chooses this commit's durability, in place of the [`Db`]'s. That of its tables plays no part.
    pub fn set_durability(&mut self, durability: Durability) {
        self.durability = durability;
    }

    /// The value of `key`.
    pub fn get(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        Ok(self.get_into(table, key, &mut value)?.then_some(value))
    }

    /// Puts the value of `key` in `buffer`, and says whether there is one. If not, `buffer` is empty.
    pub fn get_into(&self, table: &Table, key: impl AsRef<[u8]>, buffer: &mut Vec<u8>) -> Result<bool> {
        Ok(self.read(table, key.as_ref(), buffer)?.is_some())
    }

    /// See [`Table::get_part`].
    pub fn get_part(
        &self,
        table: &Table,
        key: impl AsRef<[u8]>,
        offset: usize,
        buffer: &mut [u8],
    ) -> Result<Option<usize>> {
        self.read(table, key.as_ref(), &mut Part::new(offset, buffer))
    }

    /// For bindings: returns the value's length, and puts a short value in `buffer`. Otherwise that is empty.
    #[doc(hidden)]
    pub fn get_if_short(&self, table: &Table, key: &[u8], buffer: &mut Vec<u8>) -> Result<Option<usize>> {
        let mut short = Short(buffer);
        self.read(table, key, &mut short).map(|len| short.finish(len))
    }

    /// The length of the value of `key`. A large value is not read.
    pub fn value_len(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<usize>> {
        self.read(table, key.as_ref(), &mut Length::default())
    }

    /// Whether `key` has a value. A large value is not read.
    pub fn contains_key(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<bool> {
        Ok(self.value_len(table, key)?.is_some())
    }

    fn read(&self, table: &Table, key: &[u8], target: &mut impl Target) -> Result<Option<usize>> {
        let (engine, mut full) = (self.snapshot.engine_for(table)?, FullKey::new());
        table.full_key(key, &mut full)?;
        if let Some(own) = self.writes.get(full.as_slice()) {
            target.take_bytes(own.value().unwrap_or_default());
            return Ok(own.value().map(<[u8]>::len));
        }
        let (len, sync_needed) = self.snapshot.read(&full, target)?;
        self.reads.seen().spans.push(Span { start: full.to_vec(), end: None });
        self.reads.need_sync(engine, sync_needed).map(|()| len)
    }

    /// Every entry, in key order. Only the part that is consumed counts as read.
    ///
    /// An iterator has the writes made before it began, so the transaction may write meanwhile.
    pub fn iter(&self, table: &Table) -> Iter {
        self.range(table, ..)
    }

    /// The entries whose keys are in `range`. See [`iter`](Self::iter).
    pub fn range(&self, table: &Table, range: impl KeyRange) -> Iter {
        self.iter_over(table, keys::bounds(table.id(), &range))
    }

    /// The entries whose keys begin with `prefix`. See [`iter`](Self::iter).
    pub fn prefix(&self, table: &Table, prefix: impl AsRef<[u8]>) -> Iter {
        self.iter_over(table, keys::prefix_bounds(table.id(), prefix.as_ref()))
    }

    fn iter_over(&self, table: &Table, bounds: Bounds) -> Iter {
        self.snapshot.iter_over(table, bounds).within(&self.writes, &self.reads)
    }

    /// The entry with the lowest key.
    pub fn first(&self, table: &Table) -> Result<Option<Entry>> {
        self.iter(table).next().transpose()
    }

    /// The entry with the highest key.
    pub fn last(&self, table: &Table) -> Result<Option<Entry>> {
        self.iter(table).next_back().transpose()
    }

    /// Sets the value of `key`. Writing a key without reading it never conflicts.
    pub fn put(&mut self, table: &Table, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        table.check_value(value.as_ref())?;
        self.write(table, key.as_ref(), Some(value.as_ref()))
    }

    /// Removes `key`, if it is there.
    pub fn delete(&mut self, table: &Table, key: impl AsRef<[u8]>) -> Result<()> {
        self.write(table, key.as_ref(), None)
    }

    /// Removes every key of `range`, which counts as read, and returns how many there were.
    pub fn delete_range(&mut self, table: &Table, range: impl KeyRange) -> Result<u64> {
        let bounds = keys::bounds(table.id(), &range);
        let (mut entries, mut keys, mut size) = (self.iter_over(table, bounds), Vec::new(), self.size);
        while let Some((key, _)) = entries.next_key()? {
            size += key.len();
            check_size(table, size)?;
            keys.push(key.to_vec());
        }
        drop(entries);
        self.has_deleted_range = true;
        keys.iter().try_for_each(|key| self.delete(table, key))?;
        Ok(keys.len() as u64)
    }

    fn write(&mut self, table: &Table, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let (engine, mut full) = (self.snapshot.engine_for(table)?, FullKey::new());
        if engine.options.read_only {
            return Err(Error::ReadOnly { path: engine.path().into() });
        }
        table.full_key(key, &mut full)?;
        let size_of = |value: Option<&[u8]>| full.len() - PREFIX + value.map_or(0, <[u8]>::len);
        let writes = Arc::make_mut(&mut self.writes);
        let mut size = self.size + size_of(value);
        if size > MAX_TRANSACTION_SIZE {
            check_size(table, size - writes.get(full.as_slice()).map_or(0, |old| size_of(old.value())))?;
        }
        size -= writes.insert(&full, value).map_or(0, |old| size_of(old.value()));
        self.size = size;
        match self.tables.binary_search_by_key(&table.id(), |(known, _)| known.id()) {
            Ok(index) => self.tables[index].1 |= value.is_some(),
            Err(index) => self.tables.insert(index, (table.clone(), value.is_some())),
        }
        Ok(())
    }

    /// Makes the writes visible together, and as durable as was asked.
    ///
    /// [`Error::Conflict`] means that something read has changed, and nothing was written. A
    /// transaction with no writes never conflicts.
    pub fn commit(self) -> Result<()> {
        let db = self.snapshot.db().clone();
        self.install(true, &mut Vec::new())?.wait(db.engine()?)
    }

    /// Ends the transaction, with its writes or without. It leaves what it read in `spans`.
    pub(super) fn install(self, keep_writes: bool, spans: &mut Vec<Span>) -> Result<Ended> {
        let (engine, position) = (self.snapshot.engine()?, self.snapshot.position());
        let mut seen = self.reads.seen();
        let mut ended = Ended { commit: None, sync_needed: seen.deferred_sync.take().unwrap_or_default() };
        // The commit may wait, and an iterator on another thread must not wait for the mutex meanwhile.
        let has_iterators = Arc::strong_count(&self.reads) > 1;
        *spans = if has_iterators { seen.spans.clone() } else { std::mem::take(&mut seen.spans) };
        drop(seen);
        if keep_writes && !self.writes.is_empty() {
            if spans.is_empty() {
                // There is nothing to validate, so the versions that it supersedes need not be kept for it.
                self.snapshot.end_if_unshared();
            }
            let writes = self.writes.iter().map(|written| Write {
                key: written.key(),
                change: written.value().map_or(Change::Delete, Change::Put),
            });
            let request = Request {
                writes: &writes.collect::<SmallVec<[_; 4]>>(),
                tables: &self
                    .tables
                    .iter()
                    .map(|(table, is_put_in)| (table, *is_put_in))
                    .collect::<SmallVec<[_; 2]>>(),
                reads: spans,
                snapshot: position,
                durability: self.durability,
            };
            ended.commit = Some((commit::install(engine, &request)?, self.durability));
        } else if keep_writes && self.has_deleted_range && self.durability == Durability::Durable {
            // Not just to the snapshot: a large commit's record may lie past its position.
            ended.sync_needed = engine.tree.log.end();
        }
        Ok(ended)
    }
}

fn check_size(table: &Table, size: usize) -> Result<()> {
    if size <= MAX_TRANSACTION_SIZE {
        Ok(())
    } else {
        Err(Error::too_large(table.db().path(), "transaction", size, MAX_TRANSACTION_SIZE))
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction")
            .field("snapshot", &self.snapshot)
            .field("writes", &self.writes.len())
            .finish()
    }
}
