//! What databases, transactions and snapshots have in common: each leads to every table.

use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::codec::{Format, Values};
use crate::failure::invalid;
use crate::handle::parse_durability;
use crate::source::Source;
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
    /// Give its name, or a table that is already open, whose settings are kept. A new table reads as empty, and comes to
    /// exist when a key is first put in it.
    ///
    /// keys: "bytes", which is the default, "text", "int" or "tuple".
    /// values: "bytes", which is the default, "text", "json", or a pair of functions, (encode, decode).
    /// durability: that of its writes outside any transaction, in place of the database's.
    #[pyo3(signature = (table, /, *, keys=None, values=None, durability=None))]
    fn table(
        this: &Bound<'_, Self>,
        table: &Bound<'_, PyAny>,
        keys: Option<&str>,
        values: Option<Values>,
        durability: Option<&str>,
    ) -> PyResult<Table> {
        let (py, Table { handle, source, .. }) = (this.py(), this.as_super().get());
        let durability = durability.map(|name| parse_durability(py, name)).transpose()?;
        if durability.is_some() && !matches!(source, Source::Live) {
            return Err(invalid(
                py,
                "a transaction is one commit; give `durability` to `transaction` or `transact`",
            ));
        }
        let open = |name, format, durability| {
            Ok(Table::open(py, Arc::clone(handle), name, format, durability)?.seen_through(source.clone()))
        };
        if let Ok(name) = table.cast::<PyString>() {
            let format = Format::parse(py, keys.unwrap_or("bytes"), values.unwrap_or(Values::BYTES))?;
            return open(name.to_str()?, format, durability);
        }
        let Ok(table) = table.cast::<Table>().map(Bound::get) else {
            let found = table.get_type().name()?;
            return Err(PyTypeError::new_err(format!("a table is given as a str or a Table, not {found}")));
        };
        let keys = keys.or(table.format.keys.name()).expect("the formats of keys have names");
        let format = Format::parse(py, keys, values.unwrap_or_else(|| Values(table.format.values.clone())))?;
        if Arc::ptr_eq(handle, &table.handle) && durability.is_none() {
            Ok(Table { format, source: source.clone(), ..table.clone() })
        } else if handle.path == table.handle.path {
            open(&table.name, format, durability.or(table.durability))
        } else {
            let (name, path) = (&table.name, table.handle.path.display());
            Err(invalid(py, format!("the table {name:?} belongs to {path}; get it from this database")))
        }
    }
}
