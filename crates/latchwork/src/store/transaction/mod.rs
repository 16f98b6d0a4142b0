//! Transactions: reads from a snapshot, and writes that stay private until the commit.

mod ending;
mod internal;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use smallvec::SmallVec;

use super::clock::AT_ONCE;
use super::keys::{self, Bounds, FullKey, KeyRange, MAX_TRANSACTION_SIZE, PREFIX};
use super::late_steps::{BlindAdd, LateSteps};
use super::reads::{ReadSet, Reads};
use super::retries::Retries;
use super::snapshot::{Found, Sight};
use super::target::{Length, Number, Part, Short, Target};
use super::write_set::WriteSet;
use super::{Db, Durability, Entry, Iter, Snapshot, Table, Ttl, counter};
use crate::log::Lsn;
use crate::tree::{Deadline, Purpose, Span, may_copy};
use crate::{Error, Result};

/// Reads and writes, over any tables, that take effect together or not at all.
///
/// It sees the database as of its beginning, with its own writes. Those wait in this process's
/// memory until the commit; dropping the transaction forgets them. Transactions are strictly
/// serializable: the commit fails if a key or a range that it read has changed, or a key that it read has expired.
#[must_use = "a transaction does nothing unless it is committed"]
pub struct Transaction {
    snapshot: Snapshot,
    /// Iterators share it, and keep it as it was when they began.
    writes: Arc<WriteSet>,
    /// The same with the sums of the blind adds, kept up from when an iterator first needs that.
    with_sums: OnceLock<Arc<WriteSet>>,
    reads: Arc<Reads>,
    late_steps: LateSteps,
    terms: Terms,
}

/// What a commit must know besides the reads and the writes.
#[derive(Clone, Default)]
struct Terms {
    tables: SmallVec<[(Table, bool); 2]>,
    /// The prefixes of the queues in which it makes a job ready.
    queues: Vec<u64>,
    size: usize,
    /// `None` for a commit of the library's own, which need never reach the disk.
    durability: Option<Durability>,
    /// Whether a range was deleted. If it was empty already, a `Relaxed` commit may have emptied it.
    has_deleted_range: bool,
    has_deadlines: bool,
    uses_reserve: bool,
    is_sweep: bool,
}

impl Transaction {
    pub(crate) fn new(db: &Db, defers_sync: bool) -> Result<Self> {
        let terms = Terms { durability: Some(db.original().options.durability), ..Terms::default() };
        Self::begin(db, Sight::Live, Reads::new(ReadSet::EMPTY, defers_sync), terms)
    }

    fn begin(db: &Db, sight: Sight, reads: Reads, terms: Terms) -> Result<Self> {
        Ok(Self {
            snapshot: Snapshot::new(db, Purpose::Transaction, sight)?,
            writes: Arc::default(),
            with_sums: OnceLock::new(),
            reads: Arc::new(reads),
            late_steps: LateSteps::default(),
            terms,
        })
    }

    /// Chooses this commit's durability, in place of the [`Db`]'s. That of its tables plays no part.
    pub fn set_durability(&mut self, durability: Durability) {
        self.terms.durability = Some(durability);
    }

    /// The value of `key`.
    pub fn get(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        Ok(self.get_into(table, key, &mut value)?.then_some(value))
    }

    /// Puts the value of `key` in `buffer`, and says whether there is one. If not, `buffer` is empty.
    pub fn get_into(&self, table: &Table, key: impl AsRef<[u8]>, buffer: &mut Vec<u8>) -> Result<bool> {
        Ok(self.read(table, key.as_ref(), buffer)?.len.is_some())
    }

    /// See [`Table::get_part`].
    pub fn get_part(
        &self,
        table: &Table,
        key: impl AsRef<[u8]>,
        offset: usize,
        buffer: &mut [u8],
    ) -> Result<Option<usize>> {
        self.read(table, key.as_ref(), &mut Part::new(offset, buffer)).map(|found| found.len)
    }

    /// For bindings: returns the value's length, and puts a short value in `buffer`. Otherwise that is empty.
    #[doc(hidden)]
    pub fn get_if_short(&self, table: &Table, key: &[u8], buffer: &mut Vec<u8>) -> Result<Option<usize>> {
        let mut short = Short(buffer);
        self.read(table, key, &mut short).map(|found| short.finish(found.len))
    }

    /// The length of the value of `key`. A large value is not read.
    pub fn value_len(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<usize>> {
        self.read(table, key.as_ref(), &mut Length::default()).map(|found| found.len)
    }

    /// The time that `key` had left to live when the transaction began.
    pub fn ttl(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Ttl> {
        Ok(Ttl::of(&self.read(table, key.as_ref(), &mut Length::default())?, self.snapshot.time()))
    }

    /// Whether `key` has a value. A large value is not read.
    pub fn contains_key(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<bool> {
        Ok(self.value_len(table, key)?.is_some())
    }

    fn read(&self, table: &Table, key: &[u8], target: &mut impl Target) -> Result<Found> {
        let mut full = FullKey::new();
        self.full_key(table, key, &mut full)?;
        let mut take_own = |value: Option<&[u8]>, deadline| {
            target.take_bytes(value.unwrap_or_default());
            Ok(Found { len: value.map(<[u8]>::len), deadline, sync_needed: Lsn(0) })
        };
        if let Some(own) = self.writes.get(&full) {
            return take_own(own.value(), own.deadline);
        }
        if let Some(add) = self.late_steps.adds.get(&full[..]) {
            let mut old = Number::default();
            let found = self.read_stored(&full, &mut old)?;
            let (sum, deadline) = self.sum(&old, &found, &add.table, add.amount)?;
            return take_own(Some(&counter::to_value(sum)[..]).filter(|_| deadline != AT_ONCE), deadline);
        }
        self.read_stored(&full, target)
    }

    /// Reads a key that has its prefix, past the transaction's own writes.
    fn read_stored(&self, key: &[u8], target: &mut impl Target) -> Result<Found> {
        let found = self.snapshot.read(key, target)?;
        let mut seen = self.reads.seen();
        seen.set.spans.push(Span { start: key.to_vec(), end: None });
        if self.snapshot.sight() == Sight::Live {
            seen.set.until = found.deadline.min(seen.set.until);
        }
        drop(seen);
        self.reads.need_sync(self.snapshot.engine()?, found.sync_needed).map(|()| found)
    }

    #[inline]
    fn full_key(&self, table: &Table, key: &[u8], full: &mut FullKey) -> Result<()> {
        self.snapshot.engine_for(table)?;
        table.full_key(key, full)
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
        match self.writes_with_sums() {
            Ok(writes) => self.snapshot.iter_over(table, bounds).within(writes, &self.reads),
            Err(error) => Iter::new(Err(error), bounds),
        }
    }

    /// What an iterator lays over the snapshot.
    fn writes_with_sums(&self) -> Result<&Arc<WriteSet>> {
        if self.late_steps.adds.is_empty() {
            return Ok(&self.writes);
        } else if let Some(kept) = self.with_sums.get() {
            return Ok(kept);
        }
        let mut writes = Arc::clone(&self.writes);
        self.late_steps.adds.keys().try_for_each(|key| self.show_sum(key, &mut writes))?;
        Ok(self.with_sums.get_or_init(|| writes))
    }

    /// Puts in `writes` what the blind add to `key` comes to. The key counts as read only if an iterator comes to it.
    fn show_sum(&self, key: &[u8], writes: &mut Arc<WriteSet>) -> Result<()> {
        let (add, mut old) = (&self.late_steps.adds[key], Number::default());
        let found = self.snapshot.read(key, &mut old)?;
        let (sum, deadline) = self.sum(&old, &found, &add.table, add.amount)?;
        let value = Some(counter::to_value(sum)).filter(|_| deadline != AT_ONCE);
        Arc::make_mut(writes).insert(key, value.as_deref(), deadline);
        Ok(())
    }

    /// The entry with the lowest key.
    pub fn first(&self, table: &Table) -> Result<Option<Entry>> {
        self.iter(table).next().transpose()
    }

    /// The entry with the highest key.
    pub fn last(&self, table: &Table) -> Result<Option<Entry>> {
        self.iter(table).next_back().transpose()
    }

    /// Sets the value of `key`, with the time to live of `table` if it has one. Writing a key without reading it never conflicts.
    pub fn put(&mut self, table: &Table, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.put_until(table, key.as_ref(), value.as_ref(), table.deadline(self.snapshot.engine()?))
    }

    pub(crate) fn put_until(
        &mut self,
        table: &Table,
        key: &[u8],
        value: &[u8],
        deadline: Deadline,
    ) -> Result<()> {
        table.check_value(value)?;
        if deadline == AT_ONCE {
            self.delete(table, key)
        } else {
            self.write(table, key, Some(value), deadline)
        }
    }

    /// Removes `key`, if it is there.
    pub fn delete(&mut self, table: &Table, key: impl AsRef<[u8]>) -> Result<()> {
        self.write(table, key.as_ref(), None, Deadline::NEVER)
    }

    /// See [`Table::set_ttl`]. The key counts as read.
    pub fn set_ttl(&mut self, table: &Table, key: impl AsRef<[u8]>, ttl: Option<Duration>) -> Result<bool> {
        let engine = self.snapshot.engine()?;
        let deadline = engine.clock.deadline_for(engine.path(), ttl)?;
        let Some(value) = self.get(table, key.as_ref())? else { return Ok(false) };
        self.put_until(table, key.as_ref(), &value, deadline).map(|()| true)
    }

    /// Adds to a counter as [`Table::add`] does, and returns the sum. So the key counts as read, and another's add to it
    /// is a conflict.
    pub fn add(&mut self, table: &Table, key: impl AsRef<[u8]>, amount: i64) -> Result<i64> {
        let mut old = Number::default();
        let found = self.read(table, key.as_ref(), &mut old)?;
        let (sum, deadline) = self.sum(&old, &found, table, amount)?;
        self.put_until(table, key.as_ref(), &counter::to_value(sum), deadline).map(|()| sum)
    }

    /// Adds to the counter as it is at the commit. That never conflicts, unless the transaction also reads the key.
    ///
    /// If the value is then no integer, or the sum overflows, the commit fails with [`Error::Invalid`].
    pub fn add_blind(&mut self, table: &Table, key: impl AsRef<[u8]>, amount: i64) -> Result<()> {
        let mut full = FullKey::new();
        self.full_key(table, key.as_ref(), &mut full)?;
        self.expect_writable()?;
        if self.writes.get(&full).is_some() {
            return self.add(table, key, amount).map(drop);
        }
        let add = self.late_steps.adds.entry(full.to_vec());
        let add = add.or_insert_with(|| BlindAdd { table: table.clone(), amount: 0 });
        add.amount = counter::add(table.db().path(), Some(&counter::to_value(add.amount)), amount)?;
        // If there is no sum, the next iterator says why.
        if let Some(mut kept) = self.with_sums.take()
            && self.show_sum(&full, &mut kept).is_ok()
        {
            self.with_sums = kept.into();
        }
        Ok(())
    }

    fn sum(&self, old: &Number, found: &Found, table: &Table, amount: i64) -> Result<(i64, Deadline)> {
        let engine = self.snapshot.engine()?;
        match found.len {
            None => Ok((amount, table.deadline(engine))),
            Some(len) if len > counter::MAX_READ_LEN => Err(counter::not_a_number(engine.path())),
            Some(_) => Ok((counter::add(engine.path(), Some(&old.0), amount)?, found.deadline)),
        }
    }

    /// Removes every key of `range`, which counts as read, and returns how many there were.
    pub fn delete_range(&mut self, table: &Table, range: impl KeyRange) -> Result<u64> {
        let bounds = keys::bounds(table.id(), &range);
        let (mut entries, mut keys, mut size) = (self.iter_over(table, bounds), Vec::new(), self.terms.size);
        while let Some((key, _)) = entries.next_key()? {
            size += key.len();
            check_size(table, size)?;
            keys.push(key.to_vec());
        }
        drop(entries);
        self.terms.has_deleted_range = true;
        keys.iter().try_for_each(|key| self.delete(table, key))?;
        Ok(keys.len() as u64)
    }

    fn expect_writable(&self) -> Result<()> {
        self.snapshot.engine()?.expect_writable()
    }

    fn write(&mut self, table: &Table, key: &[u8], value: Option<&[u8]>, deadline: Deadline) -> Result<()> {
        let mut full = FullKey::new();
        may_copy(&self.snapshot.engine_for(table)?.region, value.map_or(0, <[u8]>::len))?;
        self.expect_writable()?;
        table.full_key(key, &mut full)?;
        let size_of = |value: Option<&[u8]>| full.len() - PREFIX + value.map_or(0, <[u8]>::len);
        let (writes, terms) = (Arc::make_mut(&mut self.writes), &mut self.terms);
        let mut size = terms.size + size_of(value);
        if size > MAX_TRANSACTION_SIZE {
            check_size(table, size - writes.get(full.as_slice()).map_or(0, |old| size_of(old.value())))?;
        }
        size -= writes.insert(&full, value, deadline).map_or(0, |old| size_of(old.value()));
        terms.size = size;
        terms.has_deadlines |= deadline != Deadline::NEVER;
        match terms.tables.binary_search_by_key(&table.id(), |(known, _)| known.id()) {
            Ok(index) => terms.tables[index].1 |= value.is_some(),
            Err(index) => terms.tables.insert(index, (table.clone(), value.is_some())),
        }
        self.late_steps.adds.remove(&full[..]);
        if let Some(kept) = self.with_sums.get_mut() {
            Arc::make_mut(kept).insert(&full, value, deadline);
        }
        Ok(())
    }

    /// Makes the writes visible together, and as durable as was asked.
    ///
    /// [`Error::Conflict`] means that something read has changed, and nothing was written. A
    /// transaction with no writes never conflicts.
    pub fn commit(self) -> Result<()> {
        let db = self.snapshot.db().clone();
        let engine = self.snapshot.engine().and_then(|_| db.engine())?;
        let ended = self.install(true, &mut Retries::new(engine))?;
        ended.wait(engine)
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
