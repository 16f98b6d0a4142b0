//! Getting one key: the path that must be fastest.

use std::cell::Cell;

use pyo3::prelude::*;

use super::new_bytes::NewBytes;
use super::{MANY_BYTES, Object, Table};
use crate::codec::Codec;

thread_local! {
    /// Where a value lands on its way to Python, so that a get allocates only its result.
    static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Lends `work` the thread's buffer, with whatever was left in it.
#[inline]
pub fn with_buffer<T>(work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let mut buffer = BUFFER.take();
    let outcome = work(&mut buffer);
    if buffer.capacity() <= MANY_BYTES {
        BUFFER.set(buffer);
    }
    outcome
}

impl Table {
    #[inline]
    pub(super) fn look_up<'py>(&self, key: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        let (py, key, codec) = (key.py(), self.format.key(key)?, &self.format.values);
        with_buffer(|buffer| {
            let mut long = NewBytes::default();
            let is_in_buffer = self.call(py, |access, table| {
                if !matches!(codec, Codec::Bytes) {
                    return access.get_into(table, &key, buffer);
                }
                match access.get_if_short(table, &key, buffer)? {
                    Some(len) if len > buffer.len() => {
                        long.read(&access, table, &key, 0, usize::MAX).map(|()| false)
                    }
                    len => Ok(len.is_some()),
                }
            })?;
            if is_in_buffer { self.decode_value(py, &key, buffer).map(Some) } else { long.finish(py) }
        })
    }
}
