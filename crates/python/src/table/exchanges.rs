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
        self.format.values.decode(py, found.as_deref().unwrap_or(&default))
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
        // JSON has many spellings of one value. The stored one is learnt from a first attempt.
        let mut spelling = expected.as_deref().map(Cow::Borrowed);
        loop {
            let swapped = self.atomically(py, |transaction, table| {
                let found = transaction.get(table, &key)?;
                if found.as_deref() != spelling.as_deref() {
                    return Ok(Err(found));
                }
                Access::Transaction(transaction).write(table, &key, new.as_deref()).map(Ok)
            })?;
            let decode = |value: Option<&[u8]>| Codec::Json.decode(py, value.unwrap_or(b"null"));
            match swapped {
                Err(found)
                    if self.format.values == Codec::Json
                        && decode(found.as_deref())?.eq(decode(expected.as_deref())?)? =>
                {
                    spelling = found.map(Cow::Owned);
                }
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
        if matches!(self.source, Source::Transaction(_)) && self.format.values == Codec::Json {
            return self.take_from_transaction(py, find);
        }
        let (format, mut decoded) = (self.format, Ok(None));
        let taken = self.atomically(py, |transaction, table| {
            let Some((key, value)) = find(transaction, table)? else { return Ok(false) };
            gil::holding(|py| {
                let decode = |codec: Codec, bytes| codec.decode(py, bytes).map(Bound::unbind);
                decoded =
                    decode(format.keys, &key).and_then(|key| Ok(Some((key, decode(format.values, &value)?))));
                Ok(())
            })?;
            if decoded.is_ok() {
                transaction.delete(table, &key)?;
            }
            Ok(true)
        })?;
        if taken { decoded } else { Ok(None) }
    }

    /// Decodes between two calls. Decoding JSON can run a finalizer, or switch to a greenlet, that uses
    /// the transaction; if we had it on loan then, the thread would wait for itself.
    fn take_from_transaction(
        &self,
        py: Python<'_>,
        find: impl Fn(&Transaction, &latchwork::Table) -> latchwork::Result<Option<Entry>> + Sync,
    ) -> PyResult<Option<Pair>> {
        while let Some(entry) = self.atomically(py, |transaction, table| Ok(find(transaction, table)?))? {
            let key = self.format.keys.decode(py, &entry.0)?;
            let value = self.format.values.decode(py, &entry.1)?;
            let is_taken = self.atomically(py, |transaction, table| {
                let is_unchanged = transaction.get(table, &entry.0)?.as_ref() == Some(&entry.1);
                if is_unchanged {
                    transaction.delete(table, &entry.0)?;
                }
                Ok(is_unchanged)
            })?;
            if is_taken {
                return Ok(Some((key.unbind(), value.unbind())));
            }
        }
        Ok(None)
    }
}
