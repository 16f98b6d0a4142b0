//! What can be read from: the database as it is now, a snapshot, or a transaction.

use super::{Db, Iter, KeyRange, Snapshot, Table, Transaction};
use crate::Result;

/// A [`Db`], a [`Snapshot`] or a [`Transaction`], for code that reads tables through any of them.
///
/// ```
/// use latchwork::{Result, Source, Table};
///
/// fn count(source: &impl Source, table: &Table) -> Result<usize> {
///     source.range(table, ..).try_fold(0, |count, entry| entry.map(|_| count + 1))
/// }
///
/// # let directory = tempfile::tempdir().unwrap();
/// # let db = latchwork::Db::open(directory.path().join("app.db"))?;
/// let (jobs, before) = (db.table("jobs")?, db.snapshot()?);
/// jobs.put("a", "1")?;
/// assert_eq!([count(&db, &jobs)?, count(&before, &jobs)?, count(&db.begin()?, &jobs)?], [1, 0, 1]);
/// # Ok::<(), latchwork::Error>(())
/// ```
pub trait Source: sealed::Sealed {
    /// The value of `key`.
    fn get(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>>;

    /// The entries whose keys are in `range`.
    fn range(&self, table: &Table, range: impl KeyRange) -> Iter;

    /// The entries whose keys begin with `prefix`.
    fn prefix(&self, table: &Table, prefix: impl AsRef<[u8]>) -> Iter;
}

mod sealed {
    pub trait Sealed {}
}

impl sealed::Sealed for Db {}

impl Source for Db {
    fn get(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        // A snapshot says what is wrong with a table of another database.
        if self.is(table.db()) { table.get(key) } else { self.snapshot()?.get(table, key) }
    }

    fn range(&self, table: &Table, range: impl KeyRange) -> Iter {
        self.snapshot().map_or_else(Iter::failed, |snapshot| snapshot.range(table, range))
    }

    fn prefix(&self, table: &Table, prefix: impl AsRef<[u8]>) -> Iter {
        self.snapshot().map_or_else(Iter::failed, |snapshot| snapshot.prefix(table, prefix))
    }
}

macro_rules! by_own_methods {
    ($($type:ty),*) => {$(
        impl sealed::Sealed for $type {}

        impl Source for $type {
            fn get(&self, table: &Table, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
                self.get(table, key)
            }

            fn range(&self, table: &Table, range: impl KeyRange) -> Iter {
                self.range(table, range)
            }

            fn prefix(&self, table: &Table, prefix: impl AsRef<[u8]>) -> Iter {
                self.prefix(table, prefix)
            }
        }
    )*};
}

by_own_methods!(Snapshot, Transaction);
