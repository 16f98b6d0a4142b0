//! The cache as Python sees it. `_memoize.py` has the decorator.

use latchwork::Error;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyTuple};

use super::{Lock, Object, Opened};
use crate::codec::{Codec, Format, Values};
use crate::database::Database;
use crate::failure::{invalid, missing};
use crate::handle::parse_durability;
use crate::imports::imports;
use crate::table::{release_to_copy, with_buffer};
use crate::times::{parse_ttl, seconds_left};
use crate::{callback, gil, reports};

/// Keys and values that all processes share, of which those least used make room for new ones.
///
/// Made by `Database.cache`. Keys are bytes or str, of any length. A `ttl` is seconds or a timedelta;
/// with None, an entry stays until it is evicted.
#[pyclass(module = "latchwork", frozen, mapping, generic, weakref)]
pub struct Cache {
    opened: Opened<latchwork::Cache>,
    format: Format,
    durability: Option<String>,
}

impl Cache {
    pub fn open(
        database: &Bound<'_, Database>,
        name: &str,
        max_bytes: Option<i128>,
        values: Values,
        durability: Option<&str>,
    ) -> PyResult<Self> {
        let py = database.py();
        let format = Format::of_values(values);
        let chosen = durability.map(|name| parse_durability(py, name)).transpose()?;
        let bound = |bytes| {
            u64::try_from(bytes)
                .map_err(|_| invalid(py, format!("`max_bytes` is {bytes}; give the cache's size in bytes")))
        };
        let max_bytes = max_bytes.map(bound).transpose()?;
        let opened = Opened::new(database, name, |db| {
            max_bytes.map_or(Ok(()), |bytes| latchwork::Cache::check_max_bytes(db, bytes))?;
            let cache = db.cache(name)?;
            max_bytes.map_or(Ok(()), |bytes| cache.set_max_bytes(bytes))?;
            Ok(chosen.map_or(cache.clone(), |durability| cache.with_durability(durability)))
        })?;
        Ok(Self { opened, format, durability: durability.map(Into::into) })
    }

    #[inline]
    fn look_up<'py>(&self, key: &Object<'py>, codec: &Codec) -> PyResult<Option<Object<'py>>> {
        let (py, encoded) = (key.py(), self.format.key(key)?);
        with_buffer(|buffer| {
            let is_hit = self.opened.call(py, |cache| cache.get_into(&encoded, buffer))?;
            is_hit.then(|| self.opened.place("cache").decode(py, codec, buffer, || key.clone())).transpose()
        })
    }
}

#[pymethods]
impl Cache {
    /// The cache's name.
    #[getter]
    fn name(&self) -> &str {
        &self.opened.name
    }

    /// Return the value of `key`, or `default` if there is none.
    #[pyo3(signature = (key, /, default=None))]
    fn get<'py>(&self, key: &Object<'py>, default: Option<Object<'py>>) -> PyResult<Option<Object<'py>>> {
        Ok(self.look_up(key, &self.format.values)?.or(default))
    }

    fn __getitem__<'py>(&self, key: &Object<'py>) -> PyResult<Object<'py>> {
        self.look_up(key, &self.format.values)?.ok_or_else(|| missing(key))
    }

    fn __contains__(&self, py: Python<'_>, key: &Object<'_>) -> PyResult<bool> {
        let key = self.format.key(key)?;
        self.opened.call(py, |cache| Ok(cache.ttl(&key)? != latchwork::Ttl::Missing))
    }

    /// Return the seconds that `key` has left, or None if it has no deadline. Raise KeyError if it is missing.
    #[pyo3(signature = (key, /))]
    fn ttl(&self, key: &Object<'_>) -> PyResult<Option<f64>> {
        let encoded = self.format.key(key)?;
        seconds_left(self.opened.call(key.py(), |cache| cache.ttl(&encoded))?, key)
    }

    /// Store a value, and evict others to make room. Raise LimitError if it is larger than the cache.
    #[pyo3(signature = (key, value, /, ttl=None))]
    fn set(
        &self,
        py: Python<'_>,
        key: &Object<'_>,
        value: &Object<'_>,
        ttl: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let (key, value, ttl) = (self.format.key(key)?, self.format.value(value)?, parse_ttl(ttl)?);
        self.opened.write(py, |cache| {
            release_to_copy(value.len());
            cache.set(&key, &*value, ttl)
        })
    }

    fn __setitem__(&self, py: Python<'_>, key: &Object<'_>, value: &Object<'_>) -> PyResult<()> {
        self.set(py, key, value, None)
    }

    /// As `set`, unless `key` has a value. Return whether it was stored: True for one of those that race.
    #[pyo3(signature = (key, value, /, ttl=None))]
    fn set_if_absent(
        &self,
        py: Python<'_>,
        key: &Object<'_>,
        value: &Object<'_>,
        ttl: Option<&Object<'_>>,
    ) -> PyResult<bool> {
        let (key, value, ttl) = (self.format.key(key)?, self.format.value(value)?, parse_ttl(ttl)?);
        self.opened.write(py, |cache| {
            release_to_copy(value.len());
            cache.set_if_absent(&key, &*value, ttl)
        })
    }

    /// Give `key` a new time to live, and return whether it has a value. That counts as a use.
    #[pyo3(signature = (key, /, ttl=None))]
    fn touch(&self, py: Python<'_>, key: &Object<'_>, ttl: Option<&Object<'_>>) -> PyResult<bool> {
        let (key, ttl) = (self.format.key(key)?, parse_ttl(ttl)?);
        self.opened.write(py, |cache| cache.touch(&key, ttl))
    }

    /// Add `amount` to the decimal integer at `key`, and return the sum. A missing key counts as 0, and gets `ttl`.
    #[pyo3(signature = (key, /, amount=1, *, ttl=None))]
    fn add(&self, py: Python<'_>, key: &Object<'_>, amount: i64, ttl: Option<&Object<'_>>) -> PyResult<i64> {
        let (key, ttl) = (self.format.key(key)?, parse_ttl(ttl)?);
        self.opened.write(py, |cache| cache.add(&key, amount, ttl))
    }

    /// Remove `key`, and return whether it had a value.
    #[pyo3(signature = (key, /))]
    fn delete(&self, py: Python<'_>, key: &Object<'_>) -> PyResult<bool> {
        let key = self.format.key(key)?;
        self.opened.write(py, |cache| cache.delete(&key))
    }

    fn __delitem__(&self, py: Python<'_>, key: &Object<'_>) -> PyResult<()> {
        if self.delete(py, key)? { Ok(()) } else { Err(missing(key)) }
    }

    /// Remove every entry, in one commit.
    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        self.opened.write(py, |cache| {
            gil::release();
            cache.clear()
        })
    }

    /// Return its size and bound, and the hits, misses and evictions of all processes.
    fn stat<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        reports::cache(py, &self.opened.call(py, latchwork::Cache::stats)?)
    }

    /// Return a decorator that keeps a function's results here, each for `ttl`.
    ///
    /// Of all the processes that miss a result, one computes it while the others wait. If that one
    /// raises or dies, the next takes over.
    ///
    /// name: tells the function from others in this cache; by default its module and qualified name.
    /// key: is called with the arguments, and returns what identifies the result. By default they all do.
    /// serializer: has `dumps` and `loads`, as `pickle` does. Without one, results must be Python literals.
    #[pyo3(signature = (ttl=None, *, name=None, key=None, serializer=None))]
    fn memoize<'py>(
        this: &Bound<'py, Self>,
        ttl: Option<Object<'py>>,
        name: Option<&str>,
        key: Option<Object<'py>>,
        serializer: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        if ttl.as_ref().is_some_and(Bound::is_callable) {
            return Err(pyo3::exceptions::PyTypeError::new_err(
                "write `@cache.memoize()`, with its parentheses",
            ));
        }
        // So that a bad one fails here, and not after the first computation.
        let (py, time) = (this.py(), parse_ttl(ttl.as_ref())?);
        this.get().opened.call(py, |cache| cache.check_ttl(time))?;
        // Only now, since what it imports takes longer than all the rest of the package.
        let module = callback::call(imports(py).import_module.bind(py), ("latchwork._memoize",))?;
        callback::call(&module.getattr("memoizer")?, (this, ttl, name, key, serializer))
    }

    /// For Django's `incr`: `add`, or None if `key` is missing.
    fn _add_if_present(&self, py: Python<'_>, key: &Object<'_>, amount: i64) -> PyResult<Option<i64>> {
        let key = self.format.key(key)?;
        self.opened.write(py, |cache| cache.add_if_present(&key, amount))
    }

    /// For `memoize`: `get`, of bytes.
    fn _load<'py>(&self, key: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        self.look_up(key, &Codec::Bytes)
    }

    /// The same, which is not counted.
    fn _peek<'py>(&self, py: Python<'py>, key: &[u8]) -> PyResult<Option<Bound<'py, PyBytes>>> {
        Ok(self.opened.call(py, |cache| cache.peek(key))?.map(|value| PyBytes::new(py, &value)))
    }

    /// For `memoize`: `set_if_absent`, of bytes, unless they are too many.
    fn _offer(&self, py: Python<'_>, key: &[u8], value: &[u8], ttl: Option<&Object<'_>>) -> PyResult<()> {
        let ttl = parse_ttl(ttl)?;
        self.opened.write(py, |cache| {
            release_to_copy(value.len());
            match cache.set_if_absent(key, value, ttl) {
                Err(Error::Limit { .. }) => Ok(()),
                other => other.map(drop),
            }
        })
    }

    /// For `memoize`: the lock under which the value of `key` is computed.
    fn _lock_for(&self, py: Python<'_>, key: &[u8]) -> PyResult<Lock> {
        let cache = self.opened.inner.get(py)?;
        let opened =
            Opened::new(self.opened.database.bind(py), self.name(), move |_| Ok(cache.lock_for(key)))?;
        Ok(Lock::new(opened, 1, None))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let options = [
            ("values", self.format.values.as_argument(py)?),
            ("durability", self.durability.as_deref().into_py_any(py)?),
        ];
        self.opened.reduce("cache", options.into_py_dict(py)?)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        self.opened.describe(py, "Cache")
    }
}
