//! What a table reads and writes: the database as it is now, a snapshot, or a transaction.

use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use latchwork::{Db, Iter, Snapshot, Table, Transaction, Ttl};
use pyo3::prelude::*;

use crate::failure::Failure;
use crate::gil;
use crate::resource::{Loan, Resource};

#[derive(Clone)]
pub enum Source {
    Live,
    Snapshot(Arc<Resource<Snapshot>>),
    Transaction(Arc<Shared>),
}

/// A transaction that threads take turns with.
pub struct Shared {
    pub transaction: Resource<Transaction>,
    /// The process that began it. In a child, the thread that has it on loan may not exist.
    pid: u32,
    /// Whether a thread has found it on loan. The interpreter lock orders the accesses.
    is_wanted: AtomicBool,
}

impl Shared {
    pub fn new(transaction: Resource<Transaction>) -> Arc<Self> {
        Arc::new(Self { transaction, pid: std::process::id(), is_wanted: AtomicBool::new(false) })
    }

    pub fn borrow<'a>(&'a self, py: Python<'a>) -> PyResult<Loan<'a, Transaction>> {
        // A thread that copies long values in a loop lets others run only while it has the loan. They would
        // never get their turn unless it paused for them.
        let mut gives_way = self.is_wanted.load(Relaxed);
        loop {
            if !gives_way && let Some(loan) = self.transaction.try_borrow(py)? {
                return Ok(loan);
            }
            if latchwork::is_in_attempt() {
                return Err(Failure::from(latchwork::Error::WouldBlock).into_exception(py));
            }
            self.is_wanted.store(!gives_way, Relaxed);
            gives_way = false;
            gil::call(py, || {
                if self.pid != std::process::id() {
                    return Err(latchwork::Error::Forked.into());
                }
                gil::release();
                std::thread::sleep(Duration::from_micros(200));
                Ok(())
            })?;
            py.check_signals()?;
        }
    }
}

/// A source, for the length of one call.
pub enum Access<'a> {
    Live,
    Snapshot(&'a Snapshot),
    Transaction(&'a mut Transaction),
}

impl Source {
    /// Runs `work` as a [`gil::call`].
    #[inline]
    pub fn call<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Access<'_>) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        match self {
            Self::Live => gil::call(py, || work(Access::Live)),
            Self::Snapshot(snapshot) => {
                let snapshot = snapshot.get(py)?;
                gil::call(py, move || work(Access::Snapshot(&snapshot)))
            }
            Self::Transaction(shared) => {
                let transaction = &mut *shared.borrow(py)?;
                gil::call(py, || work(Access::Transaction(transaction)))
            }
        }
    }
}

pub type KeyRange<'k> = (Bound<&'k [u8]>, Bound<&'k [u8]>);
pub const EVERYTHING: KeyRange<'_> = (Bound::Unbounded, Bound::Unbounded);

impl Access<'_> {
    #[inline]
    pub fn get_into(&self, table: &Table, key: &[u8], buffer: &mut Vec<u8>) -> Result<bool, Failure> {
        Ok(match self {
            Self::Live => table.get_into(key, buffer),
            Self::Snapshot(snapshot) => snapshot.get_into(table, key, buffer),
            Self::Transaction(transaction) => transaction.get_into(table, key, buffer),
        }?)
    }

    /// The value's length. `buffer` has the value if that is short, and is otherwise empty.
    #[inline]
    pub fn get_if_short(
        &self,
        table: &Table,
        key: &[u8],
        buffer: &mut Vec<u8>,
    ) -> Result<Option<usize>, Failure> {
        Ok(match self {
            Self::Live => table.get_if_short(key, buffer),
            Self::Snapshot(snapshot) => snapshot.get_if_short(table, key, buffer),
            Self::Transaction(transaction) => transaction.get_if_short(table, key, buffer),
        }?)
    }

    /// The length of the whole value.
    pub fn get_part(
        &self,
        table: &Table,
        key: &[u8],
        offset: usize,
        out: &mut [u8],
    ) -> Result<Option<usize>, Failure> {
        Ok(match self {
            Self::Live => table.get_part(key, offset, out),
            Self::Snapshot(snapshot) => snapshot.get_part(table, key, offset, out),
            Self::Transaction(transaction) => transaction.get_part(table, key, offset, out),
        }?)
    }

    pub fn value_len(&self, table: &Table, key: &[u8]) -> Result<Option<usize>, Failure> {
        Ok(match self {
            Self::Live => table.value_len(key),
            Self::Snapshot(snapshot) => snapshot.value_len(table, key),
            Self::Transaction(transaction) => transaction.value_len(table, key),
        }?)
    }

    /// Runs `reads` where no value changes between them: here, or for the live table in a snapshot.
    pub fn unchanging<T>(
        &self,
        db: &Db,
        reads: impl FnOnce(&Access<'_>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        match self {
            Self::Live => reads(&Access::Snapshot(&db.snapshot()?)),
            _ => reads(self),
        }
    }

    pub fn contains_key(&self, table: &Table, key: &[u8]) -> Result<bool, Failure> {
        Ok(self.value_len(table, key)?.is_some())
    }

    pub fn range(&self, table: &Table, range: KeyRange<'_>) -> Iter {
        match self {
            Self::Live => table.range(range),
            Self::Snapshot(snapshot) => snapshot.range(table, range),
            Self::Transaction(transaction) => transaction.range(table, range),
        }
    }

    pub fn prefix(&self, table: &Table, prefix: &[u8]) -> Iter {
        match self {
            Self::Live => table.prefix(prefix),
            Self::Snapshot(snapshot) => snapshot.prefix(table, prefix),
            Self::Transaction(transaction) => transaction.prefix(table, prefix),
        }
    }

    pub fn count(&self, table: &Table) -> Result<usize, Failure> {
        if let Self::Live = self {
            return Ok(table.size()?.entries as usize);
        }
        let (mut entries, mut count) = (self.range(table, EVERYTHING), 0);
        while entries.next_ref().transpose()?.is_some() {
            count += 1;
        }
        Ok(count)
    }

    /// Sets `key`, or with `None` removes it, without reading it.
    #[inline]
    pub fn write(self, table: &Table, key: &[u8], value: Option<&[u8]>) -> Result<(), Failure> {
        Ok(match (self, value) {
            (Self::Live, Some(value)) => table.put(key, value),
            (Self::Live, None) => table.delete(key),
            (Self::Snapshot(_), _) => return Err(Failure::SnapshotWritten),
            (Self::Transaction(transaction), Some(value)) => transaction.put(table, key, value),
            (Self::Transaction(transaction), None) => transaction.delete(table, key),
        }?)
    }

    pub fn delete_range(self, table: &Table, range: KeyRange<'_>) -> Result<u64, Failure> {
        match self {
            Self::Live => Ok(table.delete_range(range)?),
            Self::Snapshot(_) => Err(Failure::SnapshotWritten),
            Self::Transaction(transaction) => Ok(transaction.delete_range(table, range)?),
        }
    }

    pub fn clear(self, table: &Table) -> Result<(), Failure> {
        match self {
            Self::Live => Ok(table.clear()?),
            other => other.delete_range(table, (Bound::Unbounded, Bound::Unbounded)).map(drop),
        }
    }

    pub fn add(self, table: &Table, key: &[u8], amount: i64) -> Result<i64, Failure> {
        match self {
            Self::Live => Ok(table.add(key, amount)?),
            Self::Snapshot(_) => Err(Failure::SnapshotWritten),
            Self::Transaction(transaction) => Ok(transaction.add(table, key, amount)?),
        }
    }

    pub fn add_blind(self, table: &Table, key: &[u8], amount: i64) -> Result<(), Failure> {
        match self {
            Self::Transaction(transaction) => Ok(transaction.add_blind(table, key, amount)?),
            other => other.add(table, key, amount).map(drop),
        }
    }

    pub fn ttl(&self, table: &Table, key: &[u8]) -> Result<Ttl, Failure> {
        Ok(match self {
            Self::Live => table.ttl(key),
            Self::Snapshot(snapshot) => snapshot.ttl(table, key),
            Self::Transaction(transaction) => transaction.ttl(table, key),
        }?)
    }
}
