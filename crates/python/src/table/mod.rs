//! The mapping as Python sees it. Databases, transactions and snapshots are each one too.

mod batches;
mod calls;
mod exchanges;
mod look_up;
mod new_bytes;
mod parts;

use std::ops::Bound::{Excluded, Included};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use latchwork::Durability;
use latchwork::typed::tuple::ESCAPE;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyKeyError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};

pub use look_up::with_buffer;

use crate::codec::{Codec, Format, Place};
use crate::failure::{invalid, missing};
use crate::handle::{Handle, StoredTable, durability_name};
use crate::imports::{self, imports};
use crate::iterator::Entries;
use crate::source::{EVERYTHING, Source};
use crate::times::{parse_ttl, seconds_left};
use crate::watcher::Watcher;
use crate::{callback, gil, interpreter};

type Object<'py> = Bound<'py, PyAny>;
type Entry = (Vec<u8>, Vec<u8>);
type Pair = (Py<PyAny>, Py<PyAny>);

/// Copying more bytes than this, or a batch of more keys, is worth letting other threads run.
const MANY_BYTES: usize = 256 << 10;
const MANY_KEYS: usize = 256;

/// A mutable mapping, ordered by the bytes of its keys, that all processes share.
///
/// Each call is atomic. Each iterator sees the table as of the moment when it was made.
#[pyclass(module = "latchwork", frozen, subclass, mapping, generic, weakref)]
#[derive(Clone)]
pub struct Table {
    pub handle: Arc<Handle>,
    pub stored: Arc<StoredTable>,
    pub name: Arc<str>,
    pub format: Format,
    /// In place of the database's.
    pub durability: Option<Durability>,
    pub source: Source,
}

#[pymethods]
impl Table {
    /// The table's name.
    #[getter]
    fn name(&self) -> &str {
        &self.name
    }

    fn __getitem__<'py>(&self, key: &Object<'py>) -> PyResult<Object<'py>> {
        self.look_up(key)?.ok_or_else(|| missing(key))
    }

    /// Return the value of `key`, or `default` if there is none.
    #[pyo3(signature = (key, /, default=None))]
    fn get<'py>(&self, key: &Object<'py>, default: Option<Object<'py>>) -> PyResult<Option<Object<'py>>> {
        Ok(self.look_up(key)?.or(default))
    }

    /// Return a list of the values of `keys` as of one moment, with `default` for each missing one.
    #[pyo3(signature = (keys, /, default=None))]
    fn get_many<'py>(
        &self,
        keys: &Object<'py>,
        default: Option<Object<'py>>,
    ) -> PyResult<Vec<Option<Object<'py>>>> {
        self.look_up_many(keys, default)
    }

    /// Return the length in bytes of the value of `key`, without reading it. Raise KeyError if there is none.
    #[pyo3(signature = (key, /))]
    fn value_len(&self, key: &Object<'_>) -> PyResult<usize> {
        let encoded = self.format.key(key)?;
        self.call(key.py(), |access, table| access.value_len(table, &encoded))?.ok_or_else(|| missing(key))
    }

    /// Return `size` bytes of the value of `key`, from `offset` on. Raise KeyError if there is none.
    ///
    /// Like a slice, the part ends where the value does, and with `size=None` goes that far. Only that part
    /// is read. To read several parts of one value while others may write it, use a snapshot.
    #[pyo3(signature = (key, /, offset=0, size=None))]
    fn get_part<'py>(&self, key: &Object<'py>, offset: i64, size: Option<i64>) -> PyResult<Object<'py>> {
        self.look_up_part(key, offset, size)?.ok_or_else(|| missing(key))
    }

    /// Copy the value of `key` to the start of `buffer`, and return the number of bytes copied.
    ///
    /// `buffer` is any writable, contiguous buffer, and no other thread may use it meanwhile. Raise
    /// KeyError if there is no value, and InvalidError if it does not fit; both leave `buffer` as it was.
    /// With an `offset`, copy the part of the value that begins there, as far as it fits.
    #[pyo3(signature = (key, buffer, /, *, offset=None))]
    fn get_into(&self, key: &Object<'_>, buffer: &Object<'_>, offset: Option<i64>) -> PyResult<usize> {
        self.look_up_into(key, buffer, offset)?.ok_or_else(|| missing(key))
    }

    fn __contains__(&self, py: Python<'_>, key: &Object<'_>) -> PyResult<bool> {
        let key = self.format.key(key)?;
        self.call(py, |access, table| access.contains_key(table, &key))
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        self.call(py, |access, table| {
            gil::release();
            access.count(table)
        })
    }

    /// Return about how many keys the table has now, from a sample of at most 200 pages. For a small table that is exact.
    fn estimate_len(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |_, table| Ok(table.estimate_size()?.entries))
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        self.call(py, |access, table| Ok(access.range(table, EVERYTHING).next_ref().transpose()?.is_some()))
    }

    fn __setitem__(&self, py: Python<'_>, key: &Object<'_>, value: &Object<'_>) -> PyResult<()> {
        self.set(py, key, value, None)
    }

    /// Store a value that expires after `ttl`, which is seconds or a timedelta. With None, it has no deadline.
    #[pyo3(signature = (key, value, /, ttl=None))]
    fn set(
        &self,
        py: Python<'_>,
        key: &Object<'_>,
        value: &Object<'_>,
        ttl: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let (key, value) = (self.format.key(key)?, self.format.value(value)?);
        self.write_expiring(py, ttl, |access, table| {
            release_to_copy(value.len());
            access.write(table, &key, Some(&value))
        })
    }

    /// Return the seconds that `key` has left, or None if it has no deadline. Raise KeyError if it is missing.
    #[pyo3(signature = (key, /))]
    fn ttl(&self, key: &Object<'_>) -> PyResult<Option<f64>> {
        let encoded = self.format.key(key)?;
        seconds_left(self.call(key.py(), |access, table| access.ttl(table, &encoded))?, key)
    }

    /// Give `key` a new time to live, or with None no deadline. Return whether it has a value.
    #[pyo3(signature = (key, /, ttl))]
    fn set_ttl(&self, py: Python<'_>, key: &Object<'_>, ttl: Option<&Object<'_>>) -> PyResult<bool> {
        let (key, ttl) = (self.format.key(key)?, parse_ttl(ttl)?);
        self.atomically(py, |transaction, table| Ok(transaction.set_ttl(table, &key, ttl)?))
    }

    /// Store a mapping's items, or an iterable's pairs, in one commit.
    #[pyo3(signature = (items, /))]
    fn put_many(&self, py: Python<'_>, items: &Object<'_>) -> PyResult<()> {
        self.put_all(py, &self.encode_items(items)?)
    }

    /// As `dict.update`, in one commit.
    #[pyo3(signature = (items=None, /, **named))]
    fn update(
        &self,
        py: Python<'_>,
        items: Option<&Object<'_>>,
        named: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let mut entries = Vec::new();
        for items in items.into_iter().chain(named.map(Bound::as_any)) {
            entries.append(&mut self.encode_items(items)?);
        }
        self.put_all(py, &entries)
    }

    /// Return the value of `key`, storing `default` first if there is none.
    ///
    /// Of the processes that race to set one key, all get the winner's value.
    #[pyo3(signature = (key, default=None, /))]
    fn setdefault<'py>(&self, key: &Object<'py>, default: Option<Object<'py>>) -> PyResult<Object<'py>> {
        self.look_up_or_put(key, default)
    }

    /// Add `amount` to the decimal integer at `key`, and return the sum. A missing key counts as 0.
    ///
    /// Outside a transaction, any number of processes add to one key without a conflict. A counter that
    /// this makes gets `ttl`, and one that is there keeps its deadline.
    #[pyo3(signature = (key, /, amount=1, *, ttl=None))]
    fn add(&self, py: Python<'_>, key: &Object<'_>, amount: i64, ttl: Option<&Object<'_>>) -> PyResult<i64> {
        let key = self.format.key(key)?;
        self.write_expiring(py, ttl, |access, table| access.add(table, &key, amount))
    }

    /// As `add`, but return nothing. In a transaction it adds at the commit, and so causes no conflict.
    #[pyo3(signature = (key, /, amount=1, *, ttl=None))]
    fn add_blind(
        &self,
        py: Python<'_>,
        key: &Object<'_>,
        amount: i64,
        ttl: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let key = self.format.key(key)?;
        self.write_expiring(py, ttl, |access, table| access.add_blind(table, &key, amount))
    }

    /// Set `key` to `new` if its value is `expected`, and return whether it was.
    ///
    /// None is no value: as `expected` it matches a missing key, and as `new` it removes the key.
    /// JSON values are compared once decoded, so None also matches a stored null.
    #[pyo3(signature = (key, /, expected, new))]
    fn compare_and_swap(
        &self,
        py: Python<'_>,
        key: &Object<'_>,
        expected: Option<&Object<'_>>,
        new: Option<&Object<'_>>,
    ) -> PyResult<bool> {
        self.swap(py, key, expected, new)
    }

    fn __delitem__(&self, py: Python<'_>, key: &Object<'_>) -> PyResult<()> {
        if self.remove(py, key)? { Ok(()) } else { Err(missing(key)) }
    }

    /// Remove `key` if it is there. Unlike `del`, this reads nothing, so it never conflicts.
    #[pyo3(signature = (key, /))]
    fn discard(&self, py: Python<'_>, key: &Object<'_>) -> PyResult<()> {
        let key = self.format.key(key)?;
        self.write(py, |access, table| access.write(table, &key, None))
    }

    /// Remove `key` and return its value. If there is none, return `default` or raise KeyError.
    ///
    /// Of the processes that race to pop one key, exactly one gets the value.
    #[pyo3(signature = (key, /, default=Fallback(None)))]
    fn pop<'py>(&self, key: &Object<'py>, default: Fallback) -> PyResult<Object<'py>> {
        let (py, encoded) = (key.py(), self.format.key(key)?);
        let popped = self.take(py, |transaction, table| {
            Ok(transaction.get(table, &encoded)?.map(|value| (encoded.to_vec(), value)))
        })?;
        let value = popped.map(|(_, value)| value).or(default.0);
        value.map(|value| value.into_bound(py)).ok_or_else(|| missing(key))
    }

    /// Remove and return the pair with the lowest key, or the highest. Raise KeyError if empty.
    #[pyo3(signature = (*, last=false))]
    fn popitem(&self, py: Python<'_>, last: bool) -> PyResult<Pair> {
        let popped = self.take(py, |transaction, table| match last {
            true => transaction.last(table),
            false => transaction.first(table),
        })?;
        popped.ok_or_else(|| PyKeyError::new_err("popitem(): the table is empty"))
    }

    /// Remove the keys from `start` up to, but without, `stop` in one commit. Return their number.
    fn delete_range(
        &self,
        py: Python<'_>,
        start: Option<&Object<'_>>,
        stop: Option<&Object<'_>>,
    ) -> PyResult<u64> {
        self.with_range(start, stop, |range| {
            self.write(py, |access, table| {
                gil::release();
                access.delete_range(table, range)
            })
        })
    }

    /// Remove every key, in one commit.
    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        self.write(py, |access, table| {
            gil::release();
            access.clear(table)
        })
    }

    /// Iterate over the (key, value) pairs from `start` up to, but without, `stop`.
    ///
    /// None is no bound. With `reverse`, the same pairs come highest first. With `keys_only`, no value is read.
    #[pyo3(signature = (start=None, stop=None, *, reverse=false, keys_only=false))]
    fn range(
        &self,
        py: Python<'_>,
        start: Option<&Object<'_>>,
        stop: Option<&Object<'_>>,
        reverse: bool,
        keys_only: bool,
    ) -> PyResult<Entries> {
        let entries = self.with_range(start, stop, |range| {
            self.call(py, |access, table| Ok(access.range(table, range).begun()?))
        })?;
        Ok(Entries::new(py, self, entries, keys_only, reverse))
    }

    /// As `range`, over the keys that begin with `prefix`. That of a tuple is its first parts, each whole.
    #[pyo3(signature = (prefix, /, *, reverse=false, keys_only=false))]
    fn prefix(
        &self,
        py: Python<'_>,
        prefix: &Object<'_>,
        reverse: bool,
        keys_only: bool,
    ) -> PyResult<Entries> {
        let prefix = self.format.key(prefix)?;
        let past_tuple = matches!(self.format.keys, Codec::Tuple).then(|| [&prefix[..], &[ESCAPE]].concat());
        let entries = self.call(py, |access, table| {
            let entries = match &past_tuple {
                Some(end) => access.range(table, (Included(&prefix), Excluded(end))),
                None => access.prefix(table, &prefix),
            };
            Ok(entries.begun()?)
        })?;
        Ok(Entries::new(py, self, entries, keys_only, reverse))
    }

    fn __iter__(&self, py: Python<'_>) -> PyResult<Entries> {
        self.range(py, None, None, false, true)
    }

    /// Iterate over the keys, highest first.
    fn __reversed__(&self, py: Python<'_>) -> PyResult<Entries> {
        self.range(py, None, None, true, true)
    }

    /// Return a view of the keys.
    fn keys<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        view(this, "Keys")
    }

    /// Return a view of the values, in the order of their keys.
    fn values<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        view(this, "Values")
    }

    /// Return a view of the (key, value) pairs.
    fn items<'py>(this: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        view(this, "Items")
    }

    /// Begin to watch for commits to this table, by any process.
    ///
    /// Watch, then look at the table, then wait: no change is missed in between.
    fn watch(&self, py: Python<'_>) -> PyResult<Watcher> {
        if !matches!(self.source, Source::Live) {
            return Err(invalid(py, "a snapshot or transaction sees no commits; watch the database's table"));
        }
        let watcher = self.call(py, |_, table| Ok(table.watch()?))?;
        Ok(Watcher::new(py, &self.handle, watcher))
    }

    fn __eq__(&self, py: Python<'_>, other: &Object<'_>) -> PyResult<Py<PyAny>> {
        if !is_mapping(other)? {
            return Ok(py.NotImplemented());
        }
        let dict = py.get_type::<PyDict>();
        let ours = dict.call1((self.range(py, None, None, false, false)?,))?;
        let theirs = callback::call(&dict, (callback::call_method(other, "items")?,))?;
        ours.eq(theirs)?.into_py_any(py)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.reduce(py, Some(&self.name))
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let (class, Self { name, handle, .. }) = (this.get_type().name()?, this.get());
        Ok(handle.describe(this.py(), class.to_str()?, name))
    }
}

impl Table {
    pub fn open(
        py: Python<'_>,
        handle: Arc<Handle>,
        name: &str,
        format: Format,
        durability: Option<Durability>,
    ) -> PyResult<Self> {
        let stored = Arc::new(handle.table(py, name, durability)?);
        Ok(Self { handle, stored, name: name.into(), format, durability, source: Source::Live })
    }

    #[inline]
    fn place(&self) -> Place<'_> {
        Place { path: &self.handle.path, noun: "table", name: &self.name }
    }

    #[inline]
    pub fn decode_key<'py>(&self, py: Python<'py>, key: &[u8]) -> PyResult<Object<'py>> {
        self.place().decode(py, &self.format.keys, key, || PyBytes::new(py, key).into_any())
    }

    #[inline]
    pub fn decode_value<'py>(&self, py: Python<'py>, key: &[u8], value: &[u8]) -> PyResult<Object<'py>> {
        let key = || self.format.keys.decode(py, key).unwrap_or_else(|_| PyBytes::new(py, key).into_any());
        self.place().decode(py, &self.format.values, value, key)
    }

    /// The same table, as `source` has it.
    pub fn seen_through(&self, source: Source) -> Self {
        Self { source, ..self.clone() }
    }

    /// How another process opens the table `name` of this database, or the database itself.
    pub fn reduce<'py>(&self, py: Python<'py>, name: Option<&str>) -> PyResult<Bound<'py, PyTuple>> {
        if !matches!(self.source, Source::Live) {
            return Err(PyTypeError::new_err(
                "cannot pickle a transaction or snapshot; pass the database instead",
            ));
        }
        let (Handle { path, settings, .. }, Format { keys, values }) = (&*self.handle, &self.format);
        self.call(py, |_, _| Ok(()))?;
        // As a `str`, anything but ASCII would name another file in a process with another locale.
        let path = match path.as_os_str() {
            path if path.is_ascii() => path.into_bound_py_any(py)?,
            path => PyBytes::new(py, path.as_bytes()).into_any(),
        };
        let durability = self.durability.map(durability_name);
        (&imports(py).reopen, (path, settings, name, keys.name(), values.as_argument(py)?, durability))
            .into_pyobject(py)
    }
}

/// An optional argument for which None is a value like any other.
struct Fallback(Option<Py<PyAny>>);

impl FromPyObject<'_, '_> for Fallback {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self(Some(object.to_owned().unbind())))
    }
}

/// Lets other threads run for the rest of the call, if it is about to copy many bytes.
#[inline]
pub fn release_to_copy(bytes: usize) {
    if bytes > MANY_BYTES {
        gil::release();
    }
}

fn view<'py>(table: &Bound<'py, Table>, class: &str) -> PyResult<Object<'py>> {
    callback::call(&imports::class(table.py(), class)?, (table,))
}

fn is_mapping(object: &Object<'_>) -> PyResult<bool> {
    if object.is_instance_of::<PyDict>() || object.is_instance_of::<Table>() {
        return Ok(true);
    }
    let (py, imports) = (object.py(), imports(object.py()));
    match callback::call(imports.isinstance.bind(py), (object, &imports.mapping)) {
        // The check is Python code, which needs the globals of `abc`.
        Err(_) if interpreter::is_exiting() => Ok(false),
        answer => answer?.is_truthy(),
    }
}
