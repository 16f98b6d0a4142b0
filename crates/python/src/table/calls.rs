//! Running a table's work in the library, against its source.

use std::ops::Bound::{Excluded, Included, Unbounded};

use latchwork::Transaction;
use pyo3::prelude::*;

use super::{Object, Table};
use crate::failure::Failure;
use crate::handle::Stored;
use crate::source::{Access, KeyRange, Source};
use crate::times::parse_ttl;

impl Table {
    #[inline]
    pub(super) fn call<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Access<'_>, &Stored) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let table = self.stored.get(py)?;
        self.source.call(py, move |access| work(access, &table))
    }

    /// [`call`](Self::call), for work that writes.
    #[inline]
    pub(super) fn write<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Access<'_>, &latchwork::Table) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let Source::Live = self.source else { return self.call(py, |access, table| work(access, table)) };
        let caller = self.handle.before_commit(py)?;
        let table = self.stored.get(py)?;
        self.handle.commit_as(py, caller, move || work(Access::Live, &table))
    }

    /// [`write`](Self::write), through a handle that gives what it puts this time to live.
    pub(super) fn write_expiring<T>(
        &self,
        py: Python<'_>,
        ttl: Option<&Object<'_>>,
        work: impl FnOnce(Access<'_>, &latchwork::Table) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        match parse_ttl(ttl)? {
            None => self.write(py, work),
            Some(ttl) => self.write(py, |access, table| work(access, &table.with_ttl(ttl)?)),
        }
    }

    /// Runs `work` with the encoded keys from `start` up to, but without, `stop`.
    pub(super) fn with_range<T>(
        &self,
        start: Option<&Object<'_>>,
        stop: Option<&Object<'_>>,
        work: impl FnOnce(KeyRange<'_>) -> PyResult<T>,
    ) -> PyResult<T> {
        let start = start.map(|key| self.format.key(key)).transpose()?;
        let stop = stop.map(|key| self.format.key(key)).transpose()?;
        let range =
            (start.as_deref().map_or(Unbounded, Included), stop.as_deref().map_or(Unbounded, Excluded));
        work(range)
    }

    /// Runs `work` in the source's snapshot or transaction, or else in a snapshot of its own.
    pub(super) fn at_one_moment<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(Access<'_>, &latchwork::Table) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let Source::Live = self.source else { return self.call(py, |access, table| work(access, table)) };
        let table = self.stored.get(py)?;
        self.handle.call(py, move |db| work(Access::Snapshot(&db.snapshot()?), &table))
    }

    /// Runs `work` in the source's transaction, or else in one of its own, as often as that takes.
    pub(super) fn atomically<T>(
        &self,
        py: Python<'_>,
        mut work: impl FnMut(&mut Transaction, &latchwork::Table) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        if let Source::Live = self.source {
            let (table, durability) = (self.stored.get(py)?, self.durability);
            return self.handle.write(py, move |db| {
                db.transact(|transaction| {
                    durability.inspect(|&durability| transaction.set_durability(durability));
                    work(transaction, &table)
                })
            });
        }
        self.call(py, |access, table| match access {
            Access::Transaction(transaction) => work(transaction, table),
            _ => Err(Failure::SnapshotWritten),
        })
    }
}
