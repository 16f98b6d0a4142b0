//! What databases, transactions and snapshots have in common: each leads to every table.

use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::codec::Format;
use crate::failure::invalid;
use crate::table::Table;

/// A database, transaction or snapshot: the table `main`, and the way to the others.
#[pyclass(module = "latchwork", frozen, subclass, mapping, extends = Table)]
pub struct Scope;

impl Scope {
    pub fn over(main: Table) -> PyClassInitializer<Self> {
        PyClassInitializer::from(main).add_subclass(Self)
    }
}

#[pymethods]
impl Scope {
    /// Return a table, as this database, transaction or snapshot sees it.
    ///
    /// Give its name, with `keys` as "bytes" or "text" and `values` as "bytes", "text" or "json";
    /// both are "bytes" by default. Or give a table that is already open, whose formats are kept.
    /// A new table reads as empty, and comes to exist when a key is first put in it.
    #[pyo3(signature = (table, /, *, keys=None, values=None))]
    fn table(
        this: &Bound<'_, Self>,
        table: &Bound<'_, PyAny>,
        keys: Option<&str>,
        values: Option<&str>,
    ) -> PyResult<Table> {
        let (py, Table { handle, source, .. }) = (this.py(), this.as_super().get());
        let open = |name, format| {
            Ok(Table::open(py, Arc::clone(handle), name, format)?.seen_through(source.clone()))
        };
        if let Ok(name) = table.cast::<PyString>() {
            return open(
                name.to_str()?,
                Format::parse(py, keys.unwrap_or("bytes"), values.unwrap_or("bytes"))?,
            );
        }
        let Ok(table) = table.cast::<Table>().map(Bound::get) else {
            let found = table.get_type().name()?;
            return Err(PyTypeError::new_err(format!("a table is given as a str or a Table, not {found}")));
        };
        let format = Format::parse(
            py,
            keys.unwrap_or(table.format.keys.name()),
            values.unwrap_or(table.format.values.name()),
        )?;
        if Arc::ptr_eq(handle, &table.handle) {
            Ok(Table { format, source: source.clone(), ..table.clone() })
        } else if handle.path == table.handle.path {
            open(&table.name, format)
        } else {
            let (name, path) = (&table.name, table.handle.path.display());
            Err(invalid(py, format!("the table {name:?} belongs to {path}; get it from this database")))
        }
    }
}
