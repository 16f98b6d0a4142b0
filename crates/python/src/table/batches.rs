//! Getting and putting many keys in one call.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use super::{Entry, MANY_BYTES, MANY_KEYS, Object, Table, is_mapping};
use crate::callback::{call, call_method, convert_each};
use crate::codec::Codec;
use crate::gil;
use crate::imports::imports;

impl Table {
    pub(super) fn look_up_many<'py>(
        &self,
        keys: &Object<'py>,
        default: Option<Object<'py>>,
    ) -> PyResult<Vec<Option<Object<'py>>>> {
        let py = keys.py();
        if !matches!(self.format.keys, Codec::Tuple) && self.format.key(keys).is_ok() {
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
        let decode = |(key, value): (&Vec<u8>, Option<Vec<u8>>)| match value {
            Some(value) => self.decode_value(py, key, &value).map(Some),
            None => Ok(default.clone()),
        };
        keys.iter().zip(values).map(decode).collect()
    }

    pub(super) fn encode_items(&self, items: &Object<'_>) -> PyResult<Vec<Entry>> {
        let encode = |key: &Object<'_>, value: &Object<'_>| {
            Ok((self.format.key(key)?.into_owned(), self.format.value(value)?.into_owned()))
        };
        let py = items.py();
        let pairs = if is_mapping(items)? {
            call_method(items, "items")?
        } else if items.hasattr("keys")? {
            let with_value = |key| encode(&key, &call(imports(py).getitem.bind(py), (items, &key))?);
            return convert_each(&call_method(items, "keys")?, with_value);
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
