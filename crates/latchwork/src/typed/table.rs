//! A table, and an iterator over it, with types.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Bound::{self, Excluded, Included};
use std::ops::RangeBounds;

use super::tuple::ESCAPE;
use super::{AsKey, Cause, Codec, Key, Prefix};
use crate::{Error, Iter, Result, Source, Table, Transaction};

/// A [`Table`] whose keys are of the type `K`, and whose values are in the format `C`. Made by [`Table::typed`].
///
/// The types belong to the handle, and are not stored. An entry that is not of them gives [`Error::Decode`].
pub struct TypedTable<K, C> {
    table: Table,
    types: PhantomData<fn() -> (K, C)>,
}

impl Table {
    /// A handle to the same table, with this one's durability and time to live, that has types.
    pub fn typed<K: Key, C: Codec>(&self) -> TypedTable<K, C> {
        TypedTable { table: self.clone(), types: PhantomData }
    }
}

impl<K: Key, C: Codec> TypedTable<K, C> {
    /// The same table as bytes, for the calls that take no key, such as `watch` and `clear`.
    pub fn untyped(&self) -> &Table {
        &self.table
    }

    /// The bytes that are stored for `key`, for the calls of the untyped table.
    pub fn encode_key(&self, key: impl AsKey<K>) -> Vec<u8> {
        key.encode()
    }

    /// The key and the value that a stored entry stands for.
    pub fn decode(&self, (key, value): (Vec<u8>, Vec<u8>)) -> Result<(K, C::Value)> {
        let decode = || Ok((K::decode(&key)?, C::decode(value)?));
        decode().map_err(|cause| self.undecodable(key, cause))
    }

    fn decode_value(&self, key: Vec<u8>, value: Option<Vec<u8>>) -> Result<Option<C::Value>> {
        value.map(C::decode).transpose().map_err(|cause| self.undecodable(key, cause))
    }

    fn undecodable(&self, key: Vec<u8>, source: Cause) -> Error {
        Error::Decode { path: self.table.db().path().into(), table: self.table.name().into(), key, source }
    }

    fn encode_value(&self, value: &C::Given) -> Result<Vec<u8>> {
        let reason = |cause| format!("cannot encode a value for the table {:?}: {cause}", self.table.name());
        C::encode(value).map_err(|cause| Error::invalid(self.table.db().path(), reason(cause)))
    }

    /// The value of `key`.
    pub fn get(&self, key: impl AsKey<K>) -> Result<Option<C::Value>> {
        self.get_in(self.table.db(), key)
    }

    /// The same, as a snapshot or a transaction has it.
    pub fn get_in(&self, source: &impl Source, key: impl AsKey<K>) -> Result<Option<C::Value>> {
        let key = key.encode();
        source.get(&self.table, &key).and_then(|value| self.decode_value(key, value))
    }

    /// Sets the value of `key`.
    pub fn put(&self, key: impl AsKey<K>, value: &C::Given) -> Result<()> {
        self.table.put(key.encode(), self.encode_value(value)?)
    }

    /// The same, if `transaction` commits.
    pub fn put_in(&self, transaction: &mut Transaction, key: impl AsKey<K>, value: &C::Given) -> Result<()> {
        transaction.put(&self.table, key.encode(), self.encode_value(value)?)
    }

    /// Removes `key`, if it is there.
    pub fn delete(&self, key: impl AsKey<K>) -> Result<()> {
        self.table.delete(key.encode())
    }

    /// The same, if `transaction` commits.
    pub fn delete_in(&self, transaction: &mut Transaction, key: impl AsKey<K>) -> Result<()> {
        transaction.delete(&self.table, key.encode())
    }

    /// Every entry, in key order, as of now.
    pub fn iter(&self) -> TypedIter<K, C> {
        self.iter_in(self.table.db())
    }

    /// The same, as a snapshot or a transaction has them.
    pub fn iter_in(&self, source: &impl Source) -> TypedIter<K, C> {
        TypedIter { table: self.clone(), entries: source.range(&self.table, ..) }
    }

    /// The entries whose keys are in `range`, as of now. A bound may be the first parts of a tuple, and then stands for all
    /// keys that begin so.
    pub fn range<P: Prefix<K>>(&self, range: impl RangeBounds<P>) -> TypedIter<K, C> {
        self.range_in(self.table.db(), range)
    }

    /// The same, as a snapshot or a transaction has them.
    pub fn range_in<P: Prefix<K>>(
        &self,
        source: &impl Source,
        range: impl RangeBounds<P>,
    ) -> TypedIter<K, C> {
        let past = |key: &P| [key.encode(), vec![if K::IS_TUPLE { ESCAPE } else { 0 }]].concat();
        let start = match range.start_bound() {
            Excluded(key) => Included(past(key)),
            other => other.map(P::encode),
        };
        let end: Bound<Vec<u8>> = match range.end_bound() {
            Included(key) => Excluded(past(key)),
            other => other.map(P::encode),
        };
        TypedIter { table: self.clone(), entries: source.range(&self.table, (start, end)) }
    }

    /// The entries whose keys begin with `prefix`, as of now.
    pub fn prefix(&self, prefix: impl Prefix<K>) -> TypedIter<K, C> {
        self.prefix_in(self.table.db(), prefix)
    }

    /// The same, as a snapshot or a transaction has them.
    pub fn prefix_in<P: Prefix<K>>(&self, source: &impl Source, prefix: P) -> TypedIter<K, C> {
        if K::IS_TUPLE {
            return self.range_in::<P>(source, (Included(&prefix), Included(&prefix)));
        }
        TypedIter { table: self.clone(), entries: source.prefix(&self.table, prefix.encode()) }
    }
}

#[cfg(feature = "async")]
impl<K: Key, C: Codec> TypedTable<K, C> {
    /// [`get`](Self::get), as a future.
    pub async fn get_async(&self, key: impl AsKey<K>) -> Result<Option<C::Value>> {
        let key = key.encode();
        self.table.get_async(&key).await.and_then(|value| self.decode_value(key, value))
    }

    /// [`get_in`](Self::get_in) of a transaction, as a future.
    pub async fn get_in_async(
        &self,
        transaction: &Transaction,
        key: impl AsKey<K>,
    ) -> Result<Option<C::Value>> {
        let key = key.encode();
        transaction.get_async(&self.table, &key).await.and_then(|value| self.decode_value(key, value))
    }

    /// [`put`](Self::put), as a future.
    pub async fn put_async(&self, key: impl AsKey<K>, value: &C::Given) -> Result<()> {
        self.table.put_async(key.encode(), self.encode_value(value)?).await
    }

    /// [`delete`](Self::delete), as a future.
    pub async fn delete_async(&self, key: impl AsKey<K>) -> Result<()> {
        self.table.delete_async(key.encode()).await
    }
}

impl<K, C> Clone for TypedTable<K, C> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), types: PhantomData }
    }
}

impl<K, C> fmt::Debug for TypedTable<K, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedTable").field(&self.table).finish()
    }
}

/// The entries of a range of a [`TypedTable`], from either end. It goes on past an entry that does not decode.
#[must_use = "an iterator reads nothing until it is consumed"]
pub struct TypedIter<K, C> {
    table: TypedTable<K, C>,
    entries: Iter,
}

impl<K, C> TypedIter<K, C> {
    /// The same entries as bytes, which [`TypedTable::decode`] takes. That is the way to a stream.
    pub fn untyped(self) -> Iter {
        self.entries
    }
}

impl<K: Key, C: Codec> Iterator for TypedIter<K, C> {
    type Item = Result<(K, C::Value)>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.entries.next()?.and_then(|entry| self.table.decode(entry)))
    }
}

impl<K: Key, C: Codec> DoubleEndedIterator for TypedIter<K, C> {
    fn next_back(&mut self) -> Option<Self::Item> {
        Some(self.entries.next_back()?.and_then(|entry| self.table.decode(entry)))
    }
}

impl<K, C> fmt::Debug for TypedIter<K, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedIter").field(&self.entries).finish()
    }
}
