//! Everything that the native code needs from Python modules, fetched when the package is imported.
//!
//! Rules, both so that a finalizer can use a database while the interpreter exits:
//! 1. No call depends on an import, even one that PyO3 makes, because importing fails by then.
//! 2. We keep classes and functions, and never look them up in a module, because the interpreter sets
//!    the globals of modules to `None`.

use pyo3::PyTypeInfo;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PySequence};

use crate::json::Json;

pub struct Imports {
    /// The exception classes and the view classes, by name.
    classes: Py<PyDict>,
    pub json: Json,
    pub change: Py<PyAny>,
    pub fspath: Py<PyAny>,
    pub getitem: Py<PyAny>,
    pub import_module: Py<PyAny>,
    pub isinstance: Py<PyAny>,
    pub iter: Py<PyAny>,
    /// The databases that keep attachments for unpickled copies.
    pub keepers: Py<PyDict>,
    pub mapping: Py<PyAny>,
    pub path: Py<PyAny>,
    pub reopen: Py<PyAny>,
    pub reopen_structure: Py<PyAny>,
    pub timedelta: Py<PyAny>,
    /// `sys.modules`.
    pub modules: Py<PyDict>,
}

static IMPORTS: PyOnceLock<Imports> = PyOnceLock::new();

pub fn load(py: Python<'_>) -> PyResult<()> {
    let get = |module: &str, name: &str| py.import(module)?.getattr(name).map(Bound::unbind);
    let classes = py.import("latchwork._errors")?.dict().copy()?;
    classes.update(py.import("latchwork._views")?.dict().as_mapping())?;
    classes.set_item("log", get("latchwork._events", "log")?)?;
    // PyO3 imports this when it first reports that something is not a pair.
    PySequence::type_object(py);
    let imports = Imports {
        classes: classes.unbind(),
        json: Json::load(py)?,
        change: get("latchwork._changes", "Change")?,
        fspath: get("os", "fspath")?,
        getitem: get("operator", "getitem")?,
        import_module: get("importlib", "import_module")?,
        isinstance: get("builtins", "isinstance")?,
        iter: get("builtins", "iter")?,
        keepers: get("latchwork._pickling", "KEEPERS")?.extract(py)?,
        mapping: get("collections.abc", "Mapping")?,
        path: get("pathlib", "Path")?,
        reopen: get("latchwork._pickling", "reopen")?,
        reopen_structure: get("latchwork._pickling", "reopen_structure")?,
        timedelta: get("datetime", "timedelta")?,
        modules: get("sys", "modules")?.extract(py)?,
    };
    IMPORTS.get_or_init(py, || imports);
    Ok(())
}

#[inline]
pub fn imports(py: Python<'_>) -> &'static Imports {
    IMPORTS.get(py).expect("importing the package loads them")
}

/// A class or a function of `_errors.py`, `_events.py` or `_views.py`.
pub fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    imports(py).classes.bind(py).as_any().get_item(name)
}
