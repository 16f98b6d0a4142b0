//! Which interpreters the module can serve. It refuses the others when they import it.
#![allow(unsafe_code)]

use pyo3::exceptions::PyImportError;
use pyo3::ffi::{Py_IsInitialized, PyInterpreterState_Get, PyInterpreterState_GetID};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// This must come before any class is made: PyO3 keeps classes in statics, for the whole process,
/// and they would outlive the interpreter that they belong to.
pub fn check(py: Python<'_>) -> PyResult<()> {
    static FIRST_SYS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    const MAIN: i64 = 0;

    // SAFETY: `py` shows that the thread is attached, so it has an interpreter.
    if unsafe { PyInterpreterState_GetID(PyInterpreterState_Get()) } != MAIN {
        return Err(PyImportError::new_err(
            "latchwork does not support sub-interpreters; import it in the main interpreter \
             (with mod_wsgi, set `WSGIApplicationGroup %{GLOBAL}`)",
        ));
    }
    let sys = py.import("sys")?;
    if !FIRST_SYS.get_or_init(py, || sys.clone().unbind()).is(&sys) {
        return Err(PyImportError::new_err(
            "latchwork does not support an interpreter that was finalized and initialized again; \
             start a new process",
        ));
    }
    // A free-threaded build has turned the lock on for us by now, unless it was told not to.
    if let Some(is_gil_enabled) = sys.getattr_opt("_is_gil_enabled")?
        && !is_gil_enabled.call0()?.is_truthy()?
    {
        return Err(PyImportError::new_err(
            "latchwork needs the GIL, even in a free-threaded build; run without PYTHON_GIL=0 or -X gil=0",
        ));
    }
    Ok(())
}

/// Whether the interpreter has run its `atexit` functions, and is taking its modules apart.
pub fn is_exiting() -> bool {
    // SAFETY: it may be called at any time.
    unsafe { Py_IsInitialized() == 0 }
}
