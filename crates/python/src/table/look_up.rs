//! Getting one key: the path that must be fastest.

use std::cell::Cell;

use pyo3::prelude::*;

use super::{MANY_BYTES, Object, Table};

thread_local! {
    /// Where a value lands on its way to Python, so that a get allocates only its result.
    static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

impl Table {
    #[inline]
    pub(super) fn look_up<'py>(&self, key: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        let (py, key, mut buffer) = (key.py(), self.format.key(key)?, BUFFER.take());
        let found = self.call(py, |access, table| access.get_into(table, &key, &mut buffer))?;
        let value = found.then(|| self.format.values.decode(py, &buffer));
        if buffer.capacity() <= MANY_BYTES {
            BUFFER.set(buffer);
        }
        value.transpose()
    }
}
