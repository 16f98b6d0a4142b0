//! A table, and the operations that are each a commit or a snapshot of their own.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::clear::{Goal, clear};
use super::clock::{AT_ONCE, check_time};
use super::commit::{self, Request};
use super::engine::Engine;
use super::keys::{self, FullKey, KeyRange, MAX_KEY_SIZE, MAX_VALUE_SIZE};
use super::kind::Kind;
use super::snapshot::Found;
use super::target::{Length, Part, Short, Target};
use super::{Db, Durability, Entry, Iter, Ttl, Watcher, counter, expiry};
use crate::log::Lsn;
use crate::tree::{Change, Deadline, Epoch, Lookup, OldValue, Stretch, Value, Write};
use crate::{Error, Result};

/// Beside a longer key, a counter with a deadline may not fit in its leaf.
const LONGEST_COUNTER_KEY: usize = MAX_KEY_SIZE - Deadline::SIZE;

/// An ordered map from byte strings to byte strings. Each call is a transaction of its own.
#[derive(Clone)]
pub struct Table {
    shared: Arc<Shared>,
    id: u64,
    kind: Kind,
    durability: Durability,
    ttl: Option<Duration>,
}

struct Shared {
    db: Db,
    name: Box<str>,
    /// The drop epoch in which the table was last seen in the catalog. Relaxed: it only saves a look-up.
    listed_in: AtomicU64,
}

/// How much a table holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableSize {
    /// The number of keys.
    pub entries: u64,
    /// The length of all keys together.
    pub key_bytes: u64,
    /// The length of all values together.
    pub value_bytes: u64,
}

impl Table {
    pub(crate) fn new(db: &Db, kind: Kind, name: &str) -> Self {
        let engine = db.original();
        let shared = Arc::new(Shared { db: db.clone(), name: name.into(), listed_in: AtomicU64::new(0) });
        Self {
            shared,
            id: kind.prefix(engine.tree.log.identity(), name),
            kind,
            durability: engine.options.durability,
            ttl: None,
        }
    }

    #[inline]
    pub(crate) fn db(&self) -> &Db {
        &self.shared.db
    }

    /// The prefix of its keys.
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn durability(&self) -> Durability {
        self.durability
    }

    /// That of a key which is put now through this handle.
    #[inline]
    pub(super) fn deadline(&self, engine: &Engine) -> Deadline {
        self.ttl.map_or(Deadline::NEVER, |ttl| engine.clock.after(ttl))
    }

    #[inline]
    pub(super) fn was_listed_in(&self, epoch: Epoch) -> bool {
        self.shared.listed_in.load(Relaxed) == epoch.0
    }

    pub(super) fn note_listed_in(&self, epoch: Epoch) {
        self.shared.listed_in.store(epoch.0, Relaxed);
    }

    /// Puts the prefix and `key` in `full`, which is empty.
    #[inline]
    pub(super) fn full_key(&self, key: &[u8], full: &mut FullKey) -> Result<()> {
        let fits =
            full.try_extend_from_slice(&self.id.to_be_bytes()).and_then(|()| full.try_extend_from_slice(key));
        fits.map_err(|_| Error::too_large(self.db().path(), "key", key.len(), MAX_KEY_SIZE))
    }

    #[inline]
    pub(super) fn check_value(&self, value: &[u8]) -> Result<()> {
        if value.len() <= MAX_VALUE_SIZE {
            Ok(())
        } else {
            Err(Error::too_large(self.db().path(), "value", value.len(), MAX_VALUE_SIZE))
        }
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// A handle to the same table whose own writes have this durability.
    #[must_use]
    pub fn with_durability(&self, durability: Durability) -> Self {
        Self { durability, ..self.clone() }
    }

    /// A handle to the same table whose puts expire after `ttl`, as do the counters that it makes. That holds in a
    /// transaction too. A put through any other handle leaves its key with no deadline.
    ///
    /// An expired key is absent for every call, and its space returns by itself. A `ttl` over 100 years is [`Error::Invalid`].
    ///
    /// ```
    /// # use std::time::Duration;
    /// # let directory = tempfile::tempdir().unwrap();
    /// # let db = latchwork::Db::open(directory.path().join("app.db"))?;
    /// let requests = db.table("requests")?.with_ttl(Duration::from_secs(60))?;
    /// let count = requests.add("alice", 1)?; // of this minute, which the first began
    /// assert_eq!(count, 1);
    /// # Ok::<(), latchwork::Error>(())
    /// ```
    pub fn with_ttl(&self, ttl: Duration) -> Result<Self> {
        Ok(Self { ttl: Some(check_time(self.db().path(), "time to live", ttl)?), ..self.clone() })
    }

    /// The time that `key` has left to live.
    pub fn ttl(&self, key: impl AsRef<[u8]>) -> Result<Ttl> {
        self.db().snapshot()?.ttl(self, key)
    }

    /// Gives `key` a new time to live, or with `None` no deadline, and says whether it has a value. The value is
    /// written again.
    pub fn set_ttl(&self, key: impl AsRef<[u8]>, ttl: Option<Duration>) -> Result<bool> {
        self.transact(|transaction| transaction.set_ttl(self, key.as_ref(), ttl))
    }

    fn transact<T>(&self, mut work: impl FnMut(&mut super::Transaction) -> Result<T>) -> Result<T> {
        commit::check_writable(self.db().engine()?)?;
        self.db().transact(|transaction| {
            transaction.set_durability(self.durability);
            work(transaction)
        })
    }

    /// The value of `key`.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        Ok(self.get_into(key, &mut value)?.then_some(value))
    }

    /// Puts the value of `key` in `buffer`, and says whether there is one. If not, `buffer` is empty.
    pub fn get_into(&self, key: impl AsRef<[u8]>, buffer: &mut Vec<u8>) -> Result<bool> {
        Ok(self.read(key.as_ref(), buffer)?.is_some())
    }

    /// Copies the value of `key`, from `offset` on, to `buffer`, as far as both go. The rest of `buffer` is left as
    /// it is. Returns the length of the whole value, of which only that part is read.
    ///
    /// To read several parts of one value while others may write it, use a [`Snapshot`](super::Snapshot).
    pub fn get_part(&self, key: impl AsRef<[u8]>, offset: usize, buffer: &mut [u8]) -> Result<Option<usize>> {
        self.read(key.as_ref(), &mut Part::new(offset, buffer))
    }

    /// For bindings: returns the value's length, and puts a short value in `buffer`. Otherwise that is empty.
    #[doc(hidden)]
    pub fn get_if_short(&self, key: &[u8], buffer: &mut Vec<u8>) -> Result<Option<usize>> {
        let mut short = Short(buffer);
        self.read(key, &mut short).map(|len| short.finish(len))
    }

    /// The length of the value of `key`. A large value is not read.
    pub fn value_len(&self, key: impl AsRef<[u8]>) -> Result<Option<usize>> {
        self.read(key.as_ref(), &mut Length::default())
    }

    /// Whether `key` has a value. A large value is not read.
    pub fn contains_key(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        Ok(self.value_len(key)?.is_some())
    }

    fn read<T: Target>(&self, key: &[u8], target: &mut T) -> Result<Option<usize>> {
        let mut full = FullKey::new();
        self.full_key(key, &mut full)?;
        let engine = self.db().engine()?;
        engine.expect_current()?;
        let access = engine.access()?;
        let mut expired = None;
        let Lookup { value, sync_needed, .. } = loop {
            let found = access.get(&full, None, target.buffer(), T::COPIED)?;
            if expired == Some(found.deadline) {
                break Lookup { value: Value::Absent, ..found };
            }
            if found.deadline == Deadline::NEVER
                || !engine.clock.has_passed(found.deadline, engine.clock.now())
            {
                break found;
            }
            // It may have been extended before its deadline, and after our look.
            expired = Some(found.deadline);
        };
        if matches!(value, Value::Overflow(value) if target.wants_overflow(value.len)) {
            // Only a snapshot keeps its pages from being reused as we read them.
            return self.db().snapshot()?.read_durably(self, key, target).map(|Found { len, .. }| len);
        }
        engine.wait_for_sync(sync_needed)?;
        target.take(access, value)
    }

    /// Sets the value of `key`. It has no deadline, unless this handle is [`with_ttl`](Self::with_ttl).
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.check_value(value.as_ref())?;
        match self.deadline(self.db().engine()?) {
            AT_ONCE => self.delete(key),
            deadline => self.write(key.as_ref(), Change::put(value.as_ref(), deadline)),
        }
    }

    /// Removes `key`, if it is there.
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<()> {
        self.write(key.as_ref(), Change::Delete)
    }

    /// Adds `amount` to the value of `key`, which is decimal text, and returns the sum.
    ///
    /// A missing key counts as 0, and one that is there keeps its deadline. However many clients add to one key, none
    /// conflicts. A value that is no 64-bit integer, or a sum that overflows one, is [`Error::Invalid`].
    pub fn add(&self, key: impl AsRef<[u8]>, amount: i64) -> Result<i64> {
        let key = key.as_ref();
        match if key.len() <= LONGEST_COUNTER_KEY { self.add_in_place(key, amount)? } else { None } {
            Some(sum) => Ok(sum),
            None => self.transact(|transaction| transaction.add(self, key, amount)),
        }
    }

    /// Adds under the latch of the key's leaf. `None`, with nothing written, if its deadline would have to change.
    fn add_in_place(&self, key: &[u8], amount: i64) -> Result<Option<i64>> {
        let engine = self.db().engine()?;
        let (sum, sync_needed) = (Cell::new(None), Cell::new(Lsn(0)));
        let modify = |old: OldValue<'_>, old_sync_needed| {
            sum.set(match old {
                OldValue::Absent if self.ttl.is_none() => Some(amount),
                OldValue::Inline(old, deadline) if engine.clock.is_before(deadline) => {
                    Some(counter::add(engine.path(), Some(old), amount)?)
                }
                _ => None,
            });
            sync_needed.set(old_sync_needed);
            Ok(sum.get().map(counter::to_value))
        };
        let mut full = FullKey::new();
        self.full_key(key, &mut full)?;
        let change =
            Change::ReadModifyWrite { modify: &modify, max_len: counter::MAX_LEN + Deadline::SIZE as u8 };
        let (writes, tables) = ([Write { key: &full, change }], [(self, true)]);
        let installed = commit::install(engine, &Request::blind(&writes, &tables, self.durability))?;
        if sum.get().is_none() {
            // The transaction that follows will wait for the disk.
            commit::call_for_upkeep(engine, installed);
            return Ok(None);
        }
        commit::make_durable(engine, installed, self.durability)?;
        engine.wait_for_sync(sync_needed.get()).map_err(Error::outcome_unknown)?;
        Ok(sum.get())
    }

    fn write(&self, key: &[u8], change: Change<'_>) -> Result<()> {
        let mut full = FullKey::new();
        self.full_key(key, &mut full)?;
        let (engine, writes) = (self.db().engine()?, [Write { key: &full, change }]);
        let tables = [(self, !matches!(change, Change::Delete))];
        let request = Request::blind(&writes, &tables, self.durability);
        let installed = match change {
            Change::PutUntil(..) => expiry::install(engine, &request)?,
            _ => commit::install(engine, &request)?,
        };
        commit::make_durable(engine, installed, self.durability)
    }

    /// Sets `key` to `new` if its value is `expected`, and says whether it was. `None` is no value.
    pub fn compare_and_swap(
        &self,
        key: impl AsRef<[u8]>,
        expected: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<bool> {
        let key = key.as_ref();
        self.transact(|transaction| {
            if transaction.get(self, key)?.as_deref() != expected {
                return Ok(false);
            }
            match new {
                Some(value) => transaction.put(self, key, value),
                None => transaction.delete(self, key),
            }
            .map(|()| true)
        })
    }

    /// Removes every key of `range`, in one commit of any size, and returns how many there were.
    ///
    /// Counting them takes time, but holds nobody up.
    pub fn delete_range(&self, range: impl KeyRange) -> Result<u64> {
        clear(self.db().engine()?, self, &keys::bounds(self.id, &range), Goal::Count)
    }

    /// Removes every key, in one commit and in a time that does not depend on their number.
    pub fn clear(&self) -> Result<()> {
        self.clear_range(..)
    }

    /// [`clear`](Self::clear), for a range.
    pub(crate) fn clear_range(&self, range: impl KeyRange) -> Result<()> {
        clear(self.db().engine()?, self, &keys::bounds(self.id, &range), Goal::Clear).map(drop)
    }

    /// Removes every key, and its entry in the catalog. False if it had none.
    pub(crate) fn drop_whole(&self) -> Result<bool> {
        Ok(clear(self.db().engine()?, self, &keys::bounds(self.id, &..), Goal::Drop)? > 0)
    }

    /// Enters it in the catalog.
    pub(crate) fn list(&self) -> Result<()> {
        let engine = self.db().engine()?;
        let installed = commit::install(engine, &Request::blind(&[], &[(self, true)], self.durability))?;
        commit::make_durable(engine, installed, self.durability)
    }

    /// Every entry, in key order, as of now. Use `.rev()` for the other direction.
    pub fn iter(&self) -> Iter {
        self.range(..)
    }

    /// The entries whose keys are in `range`, as of now.
    pub fn range(&self, range: impl KeyRange) -> Iter {
        Iter::new(self.db().snapshot(), keys::bounds(self.id, &range))
    }

    /// The entries whose keys begin with `prefix`, as of now.
    pub fn prefix(&self, prefix: impl AsRef<[u8]>) -> Iter {
        Iter::new(self.db().snapshot(), keys::prefix_bounds(self.id, prefix.as_ref()))
    }

    /// The entry with the lowest key.
    pub fn first(&self) -> Result<Option<Entry>> {
        self.iter().next().transpose()
    }

    /// The entry with the highest key.
    pub fn last(&self) -> Result<Option<Entry>> {
        self.iter().next_back().transpose()
    }

    /// Counts the entries and their bytes, by reading every key.
    pub fn size(&self) -> Result<TableSize> {
        self.size_of(self.iter())
    }

    /// [`size`](Self::size), from a sample of at most 200 pages. For a table with no more it is exact, and for keys and
    /// values of like sizes it is within a few percent.
    pub fn estimate_size(&self) -> Result<TableSize> {
        let (snapshot, mut sums) = (self.db().snapshot()?, [0.0; 3]);
        for Stretch { keys, weight } in
            snapshot.engine()?.access()?.sample_leaves(keys::bounds(self.id, &..))?
        {
            let part = self.size_of(snapshot.iter_over(self, keys))?;
            for (sum, count) in sums.iter_mut().zip([part.entries, part.key_bytes, part.value_bytes]) {
                *sum += weight * count as f64;
            }
        }
        let [entries, key_bytes, value_bytes] = sums.map(|sum| sum.round() as u64);
        Ok(TableSize { entries, key_bytes, value_bytes })
    }

    fn size_of(&self, mut entries: Iter) -> Result<TableSize> {
        let mut size = TableSize::default();
        while let Some((key, value_len)) = entries.next_key()? {
            if size.entries.is_multiple_of(4096) && self.db().original().region.is_interrupted() {
                return Err(Error::Interrupted);
            }
            size.entries += 1;
            size.key_bytes += key.len() as u64;
            size.value_bytes += value_len as u64;
        }
        Ok(size)
    }

    /// Begins to watch for commits to this table, by any process.
    pub fn watch(&self) -> Result<Watcher> {
        Watcher::new(self)
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("db", &self.db().path()).field("name", &self.name()).finish()
    }
}
