//! Getting and putting many keys in one call.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyMapping;

use super::{Entry, MANY_BYTES, MANY_KEYS, Object, Table};
use crate::gil;

impl Table {
    pub(super) fn look_up_many<'py>(
        &self,
        keys: &Object<'py>,
        default: Option<Object<'py>>,
    ) -> PyResult<Vec<Option<Object<'py>>>> {
        let py = keys.py();
        if self.format.key(keys).is_ok() {
            return Err(PyTypeError::new_err("get_many takes an iterable of keys; use get for one key"));
        }
        let keys = convert_each(keys, |key| Ok(self.format.key(&key)?.into_owned()))?;
        let values: Vec<_> = self.at_one_moment(py, |access, table| {
            if keys.len() > MANY_KEYS {
                gil::release();
            }
            let read = |key: &Vec<u8>| {
                let mut value = Vec::new();
                Ok(access.get_into(table, key, &mut value)?.then_some(value))
            };
            keys.iter().map(read).collect()
        })?;
        let decode = |value: Option<Vec<u8>>| match value {
            Some(value) => self.format.values.decode(py, &value).map(Some),
            None => Ok(default.clone()),
        };
        values.into_iter().map(decode).collect()
    }

    pub(super) fn encode_items(&self, items: &Object<'_>) -> PyResult<Vec<Entry>> {
        let encode = |key: &Object<'_>, value: &Object<'_>| {
            Ok((self.format.key(key)?.into_owned(), self.format.value(value)?.into_owned()))
        };
        let pairs = if items.is_instance_of::<PyMapping>() {
            items.call_method0("items")?
        } else if items.hasattr("keys")? {
            let with_value = |key: Object<'_>| encode(&key, &items.get_item(&key)?);
            return convert_each(&items.call_method0("keys")?, with_value);
        } else {
            items.clone()
        };
        let encode_pair = |pair: Object<'_>| {
            let [key, value] = pair.extract::<[Object<'_>; 2]>()?;
            encode(&key, &value)
        };
        convert_each(&pairs, encode_pair)
    }

    pub(super) fn put_all(&self, py: Python<'_>, entries: &[Entry]) -> PyResult<()> {
        self.atomically(py, |transaction, table| {
            if entries.len() > MANY_KEYS || entries.iter().any(|(_, value)| value.len() > MANY_BYTES) {
                gil::release();
            }
            Ok(entries.iter().try_for_each(|(key, value)| transaction.put(table, key, value))?)
        })
    }
}

/// Not `collect`: that asks for a length hint, which imports a module, and so fails during shutdown.
fn convert_each<'py, T>(
    iterable: &Object<'py>,
    convert: impl Fn(Object<'py>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let mut converted = Vec::new();
    for item in iterable.try_iter()? {
        converted.push(convert(item?)?);
    }
    Ok(converted)
}
