//! A cache of bounded size: the handle. `edit.rs` has how it evicts.

mod edit;
mod inspect;
mod marks;
mod rows;

use std::fmt;
use std::time::Duration;

pub use edit::sweep;
pub use inspect::{CacheStats, check, forget_counts};

use self::edit::{Progress, edit};
use self::marks::Marks;
use self::rows::{CONTENTS, ENTRY_OVERHEAD, EntryKey, entry_key, read_bound, split_number};
use super::Lock;
use super::rows::exclusively;
use crate::shm::Client;
use crate::store::counter;
use crate::tree::Deadline;
use crate::{Db, Durability, Error, Result, Table, Ttl};

/// Keys and values that all processes share, of which those least used make room for new ones. Made by
/// [`Db::cache`](crate::Db::cache).
///
/// Keys may be of any length. A `ttl` of `None` keeps an entry until it is evicted.
///
/// ```
/// # use std::time::Duration;
/// # let directory = tempfile::tempdir().unwrap();
/// # let db = latchwork::Db::open(directory.path().join("app.db"))?;
/// let pages = db.cache("pages")?;
/// pages.set_max_bytes(100 << 20)?;
/// let page = pages.get_or_compute("/about", Some(Duration::from_secs(60)), || {
///     Ok::<_, latchwork::Error>(b"<h1>About</h1>".to_vec()) // once, among all processes
/// })?;
/// assert_eq!(pages.get("/about")?, Some(page));
/// # Ok::<(), latchwork::Error>(())
/// ```
#[derive(Clone)]
pub struct Cache {
    rows: Table,
}

impl Cache {
    pub(super) fn new(rows: Table) -> Self {
        Self { rows }
    }

    /// The cache's name.
    pub fn name(&self) -> &str {
        self.rows.name()
    }

    #[cfg(feature = "async")]
    pub(crate) fn db(&self) -> &Db {
        self.rows.db()
    }

    /// A handle to the same cache whose writes have this durability.
    #[must_use]
    pub fn with_durability(&self, durability: Durability) -> Self {
        Self { rows: self.rows.with_durability(durability) }
    }

    /// Sets the bound for all processes, and evicts down to it. That of a new cache is 64 MiB.
    pub fn set_max_bytes(&self, max_bytes: u64) -> Result<()> {
        Self::check_max_bytes(self.rows.db(), max_bytes)?;
        if read_bound(&self.rows.db().snapshot()?, &self.rows)? == max_bytes {
            return Ok(());
        }
        edit(&self.rows, |edit| edit.move_bound_to(max_bytes))
    }

    /// Fails if no cache may have this bound. For this project's bindings.
    #[doc(hidden)]
    pub fn check_max_bytes(db: &Db, max_bytes: u64) -> Result<()> {
        let reason =
            || format!("`max_bytes` is {max_bytes}, which holds no entry; give the cache's size in bytes");
        if max_bytes > ENTRY_OVERHEAD { Ok(()) } else { Err(Error::invalid(db.path(), reason())) }
    }

    /// The value of `key`. This logs nothing.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        Ok(self.get_into(key, &mut value)?.then_some(value))
    }

    /// Puts the value of `key` in `buffer`, and says whether there is one. If not, `buffer` is empty.
    pub fn get_into(&self, key: impl AsRef<[u8]>, buffer: &mut Vec<u8>) -> Result<bool> {
        let (key, engine) = (entry_key(key.as_ref()), self.rows.db().engine()?);
        let is_hit = self.read(&key, buffer)?;
        let (marks, client) = (Marks::of(engine, self.rows.id())?, Client::current(&engine.region)?);
        if is_hit {
            marks.visit(&key);
            marks.count(client, |counts| &counts.hits, 1);
        } else {
            marks.count(client, |counts| &counts.misses, 1);
        }
        Ok(is_hit)
    }

    fn read(&self, key: &EntryKey, buffer: &mut Vec<u8>) -> Result<bool> {
        Ok(self.rows.get_into(key, buffer)? && split_number(&self.rows, buffer).map(|_| true)?)
    }

    /// [`get`](Self::get), which counts neither as a use nor in the statistics. For this project's bindings.
    #[doc(hidden)]
    pub fn peek(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        Ok(self.read(&entry_key(key), &mut value)?.then_some(value))
    }

    /// The time that `key` has left to live. This counts neither as a use nor in the statistics.
    pub fn ttl(&self, key: impl AsRef<[u8]>) -> Result<Ttl> {
        self.rows.ttl(entry_key(key.as_ref()))
    }

    /// Stores a value, and evicts others to make room. One that is larger than the cache is [`Error::Limit`].
    pub fn set(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>, ttl: Option<Duration>) -> Result<()> {
        let (key, deadline) = (entry_key(key.as_ref()), self.deadline(ttl)?);
        edit(&self.rows, |edit| edit.store(&key, edit.find(&key)?, value.as_ref(), deadline))
    }

    /// [`set`](Self::set), unless `key` has a value. Of the processes that race to, exactly one gets true.
    pub fn set_if_absent(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
        ttl: Option<Duration>,
    ) -> Result<bool> {
        let (key, deadline) = (entry_key(key.as_ref()), self.deadline(ttl)?);
        edit(&self.rows, |edit| match edit.find(&key)? {
            Some(old) if edit.is_live(&old) => Ok(Progress::Done(false)),
            old => Ok(edit.store(&key, old, value.as_ref(), deadline)?.giving(true)),
        })
    }

    /// Gives `key` a new time to live, and says whether it has a value. That counts as a use.
    pub fn touch(&self, key: impl AsRef<[u8]>, ttl: Option<Duration>) -> Result<bool> {
        let (key, deadline) = (entry_key(key.as_ref()), self.deadline(ttl)?);
        edit(&self.rows, |edit| match edit.find(&key)? {
            Some(old) if edit.is_live(&old) => {
                let value = edit.value_of(&old)?;
                edit.rely_on(&old);
                Ok(edit.store(&key, Some(old), &value, deadline)?.giving(true))
            }
            _ => Ok(Progress::Done(false)),
        })
    }

    /// Adds to a counter as [`Table::add`] does, and returns the sum. A counter that this makes gets `ttl`, and one that
    /// is there keeps its deadline. Like any entry, it may be evicted.
    pub fn add(&self, key: impl AsRef<[u8]>, amount: i64, ttl: Option<Duration>) -> Result<i64> {
        let sum = self.add_or_make(key.as_ref(), amount, Some(self.deadline(ttl)?))?;
        Ok(sum.expect("a missing counter is made"))
    }

    /// [`add`](Self::add), unless `key` is missing. For this project's bindings.
    #[doc(hidden)]
    pub fn add_if_present(&self, key: &[u8], amount: i64) -> Result<Option<i64>> {
        self.add_or_make(key, amount, None)
    }

    /// A missing counter is made only if there is a deadline for it.
    fn add_or_make(&self, key: &[u8], amount: i64, deadline_if_new: Option<Deadline>) -> Result<Option<i64>> {
        let key = entry_key(key);
        edit(&self.rows, |edit| {
            let old = edit.find(&key)?;
            let (sum, deadline) = match (old.as_ref().filter(|old| edit.is_live(old)), deadline_if_new) {
                (Some(old), _) => {
                    (counter::add(self.rows.db().path(), Some(&edit.value_of(old)?), amount)?, old.deadline)
                }
                (None, Some(deadline)) => (amount, deadline),
                (None, None) => return Ok(Progress::Done(None)),
            };
            Ok(edit.store(&key, old, &counter::to_value(sum), deadline)?.giving(Some(sum)))
        })
    }

    /// Removes `key`, and says whether it had a value.
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<bool> {
        let key = entry_key(key.as_ref());
        edit(&self.rows, |edit| {
            let old = edit.find(&key)?;
            let was_live = old.as_ref().is_some_and(|old| edit.is_live(old));
            edit.delete(&key, old).map(|()| Progress::Done(was_live))
        })
    }

    /// Removes every entry, in one commit and in a time that does not depend on their number.
    pub fn clear(&self) -> Result<()> {
        exclusively(&self.rows, || self.rows.clear_range(CONTENTS))
    }

    /// The value of `key`, which `compute` makes if it is missing. Of all the processes that miss it, one computes while
    /// the others wait, and if that one fails or dies, the next does. A value that is larger than the cache is returned
    /// but not stored, and so is one whose key has been set meanwhile.
    pub fn get_or_compute<E: From<Error>>(
        &self,
        key: impl AsRef<[u8]>,
        ttl: Option<Duration>,
        compute: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        let key = key.as_ref();
        self.check_ttl(ttl)?;
        if let Some(value) = self.get(key)? {
            return Ok(value);
        }
        let _computing = self.lock_for(key).acquire()?;
        if let Some(value) = self.peek(key)? {
            return Ok(value);
        }
        let value = compute()?;
        match self.set_if_absent(key, &value, ttl) {
            Ok(_) | Err(Error::Limit { .. }) => Ok(value),
            Err(error) => Err(error.into()),
        }
    }

    /// The lock under which the value of `key` is computed. For this project's bindings.
    #[doc(hidden)]
    pub fn lock_for(&self, key: &[u8]) -> Lock {
        Lock::hidden(self.rows.db(), &[&self.rows.id().to_be_bytes()[..], &entry_key(key)].concat())
    }

    /// Its size, and how well it does.
    pub fn stats(&self) -> Result<CacheStats> {
        inspect::stats(&self.rows)
    }

    /// Fails if [`set`](Self::set) would, for this `ttl`. For this project's bindings.
    #[doc(hidden)]
    pub fn check_ttl(&self, ttl: Option<Duration>) -> Result<()> {
        self.deadline(ttl).map(drop)
    }

    fn deadline(&self, ttl: Option<Duration>) -> Result<Deadline> {
        self.rows.db().engine()?.clock.deadline_for(self.rows.db().path(), ttl)
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("db", &self.rows.db().path()).field("name", &self.name()).finish()
    }
}
