//! The iterator over a table's keys or pairs.

use latchwork::Iter;
use pyo3::prelude::*;

use crate::gil;
use crate::resource::Resource;
use crate::source::Source;
use crate::table::Table;

/// An iterator over a table as of one moment. Like a generator, it serves one thread at a time.
#[pyclass(module = "latchwork", frozen, generic)]
pub struct Entries {
    entries: Resource<Box<Iter>>,
    table: Table,
    is_of_keys: bool,
    reverse: bool,
}

impl Entries {
    pub fn new(py: Python<'_>, table: &Table, entries: Iter, is_of_keys: bool, reverse: bool) -> Self {
        // It must not keep the table's snapshot or transaction, which may otherwise end before it.
        let (entries, table) =
            (table.handle.registry.keep(py, Box::new(entries)), table.seen_through(Source::Live));
        Self { entries, table, is_of_keys, reverse }
    }
}

#[pymethods]
impl Entries {
    fn __iter__<'py>(this: Bound<'py, Self>) -> Bound<'py, Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut loan = self.entries.borrow_alone(py, "iterator")?;
        let (entries, reverse) = (&mut *loan, self.reverse);
        if self.is_of_keys {
            let key = gil::call(py, move || Ok(entries.next_key_only(reverse)?))?;
            return key.map(|key| self.table.decode_key(py, key)).transpose();
        }
        let entry = gil::call(py, move || {
            Ok(if reverse { entries.next_back_ref() } else { entries.next_ref() }.transpose()?)
        })?;
        let Some((key, value)) = entry else { return Ok(None) };
        let pair = (self.table.decode_key(py, key)?, self.table.decode_value(py, key, value)?);
        Ok(Some(pair.into_pyobject(py)?.into_any()))
    }

    /// End it, from any thread, so that the old versions which it sees can go. A later `next` raises ClosedError.
    fn close(&self, py: Python<'_>) {
        self.entries.end(py);
    }
}
