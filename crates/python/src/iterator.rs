//! The iterator over a table's keys or pairs.

use latchwork::Iter;
use pyo3::prelude::*;

use crate::codec::Format;
use crate::gil;
use crate::resource::Resource;
use crate::table::Table;

/// What is yielded of each entry.
#[derive(Clone, Copy)]
pub enum Part {
    Key,
    Pair,
}

/// An iterator over a table as of one moment. Like a generator, it serves one thread at a time.
#[pyclass(module = "latchwork")]
pub struct Entries {
    entries: Resource<Box<Iter>>,
    format: Format,
    part: Part,
    reverse: bool,
}

impl Entries {
    pub fn new(py: Python<'_>, table: &Table, entries: Iter, part: Part, reverse: bool) -> Self {
        Self {
            entries: table.handle.registry.keep(py, Box::new(entries)),
            format: table.format,
            part,
            reverse,
        }
    }
}

#[pymethods]
impl Entries {
    fn __iter__<'py>(this: Bound<'py, Self>) -> Bound<'py, Self> {
        this
    }

    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut loan = self.entries.borrow(py)?;
        let (entries, reverse) = (&mut *loan, self.reverse);
        let entry = gil::call(py, move || {
            Ok(if reverse { entries.next_back_ref() } else { entries.next_ref() }.transpose()?)
        })?;
        let Some((key, value)) = entry else { return Ok(None) };
        let key = self.format.keys.decode(py, key)?;
        Ok(Some(match self.part {
            Part::Key => key,
            Part::Pair => (key, self.format.values.decode(py, value)?).into_pyobject(py)?.into_any(),
        }))
    }
}
