//! The calls that read a key and then write it, atomically between processes.

use std::borrow::Cow;

use latchwork::Transaction;
use pyo3::prelude::*;

use super::{Entry, Object, Pair, Table};
use crate::codec::Codec;
use crate::gil;
use crate::source::{Access, Source};

impl Table {
    pub(super) fn look_up_or_put<'py>(
        &self,
        key: &Object<'py>,
        default: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let py = key.py();
        if let Some(value) = self.look_up(key)? {
            return Ok(value);
        }
        let default = default.unwrap_or_else(|| py.None().into_bound(py));
        let (key, default) = (self.format.key(key)?, self.format.value(&default)?);
        let found = self.atomically(py, |transaction, table| {
            let found = transaction.get(table, &key)?;
            if found.is_none() {
                transaction.put(table, &key, &*default)?;
            }
            Ok(found)
        })?;
        self.decode_value(py, &key, found.as_deref().unwrap_or(&default))
    }

    pub(super) fn swap(
        &self,
        py: Python<'_>,
        key: &Object<'_>,
        expected: Option<&Object<'_>>,
        new: Option<&Object<'_>>,
    ) -> PyResult<bool> {
        let key = self.format.key(key)?;
        let expected = expected.map(|value| self.format.value(value)).transpose()?;
        let new = new.map(|value| self.format.value(value)).transpose()?;
        // JSON, or a pair of functions, may have many spellings of one value. The stored one is learnt from a first attempt.
        let mut spelling = expected.as_deref().map(Cow::Borrowed);
        loop {
            let swapped = self.atomically(py, |transaction, table| {
                let found = transaction.get(table, &key)?;
                if found.as_deref() != spelling.as_deref() {
                    return Ok(Err(found));
                }
                Access::Transaction(transaction).write(table, &key, new.as_deref()).map(Ok)
            })?;
            let is_as_expected = |found: Option<&[u8]>| {
                let [found, expected] = match (&self.format.values, found, expected.as_deref()) {
                    (Codec::Json, found, expected) => [found, expected].map(|value| value.unwrap_or(b"null")),
                    (Codec::Pair(_), Some(found), Some(expected)) => [found, expected],
                    _ => return Ok(false),
                };
                self.decode_value(py, &key, found)?.eq(self.decode_value(py, &key, expected)?)
            };
            match swapped {
                Err(found) if is_as_expected(found.as_deref())? => spelling = found.map(Cow::Owned),
                swapped => return Ok(swapped.is_ok()),
            }
        }
    }

    /// Whether `key` was there.
    pub(super) fn remove(&self, py: Python<'_>, key: &Object<'_>) -> PyResult<bool> {
        let encoded = self.format.key(key)?;
        self.atomically(py, |transaction, table| {
            let found = transaction.contains_key(table, &encoded)?;
            if found {
                transaction.delete(table, &encoded)?;
            }
            Ok(found)
        })
    }

    /// Removes the entry that `find` gives, unless it cannot be decoded, which would lose it.
    pub(super) fn take(
        &self,
        py: Python<'_>,
        find: impl Fn(&Transaction, &latchwork::Table) -> latchwork::Result<Option<Entry>> + Sync,
    ) -> PyResult<Option<Pair>> {
        if matches!(self.source, Source::Transaction(_)) && self.format.runs_python() {
            return self.take_from_transaction(py, find);
        }
        let mut decoded = Ok(None);
        let taken = self.atomically(py, |transaction, table| {
            let Some((key, value)) = find(transaction, table)? else { return Ok(false) };
            gil::holding(|py| {
                decoded = self.decode_entry(py, &key, &value).map(Some);
                Ok(())
            })?;
            if decoded.is_ok() {
                transaction.delete(table, &key)?;
            }
            Ok(true)
        })?;
        if taken { decoded } else { Ok(None) }
    }

    fn decode_entry(&self, py: Python<'_>, key: &[u8], value: &[u8]) -> PyResult<Pair> {
        Ok((self.decode_key(py, key)?.unbind(), self.decode_value(py, key, value)?.unbind()))
    }

    /// Decodes between two calls. Decoding can run a finalizer, or switch to a greenlet, that uses
    /// the transaction; if we had it on loan then, the thread would wait for itself.
    fn take_from_transaction(
        &self,
        py: Python<'_>,
        find: impl Fn(&Transaction, &latchwork::Table) -> latchwork::Result<Option<Entry>> + Sync,
    ) -> PyResult<Option<Pair>> {
        while let Some(entry) = self.atomically(py, |transaction, table| Ok(find(transaction, table)?))? {
            let pair = self.decode_entry(py, &entry.0, &entry.1)?;
            let is_taken = self.atomically(py, |transaction, table| {
                let is_unchanged = transaction.get(table, &entry.0)?.as_ref() == Some(&entry.1);
                if is_unchanged {
                    transaction.delete(table, &entry.0)?;
                }
                Ok(is_unchanged)
            })?;
            if is_taken {
                return Ok(Some(pair));
            }
        }
        Ok(None)
    }
}
