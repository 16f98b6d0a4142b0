//! Keeping the library's threads out of sight at `os.fork`, where CPython 3.12 and later warn of threads.
//!
//! Rules:
//! 1. The threads come back even if the parent only sleeps from then on, since they cover for dead
//!    workers. Where that is in doubt, they come back at once, and CPython may warn.
//! 2. The callbacks are native, so no signal handler can run in one and cut it short.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::without_provenance_mut;

use pyo3::ffi::{Py_AddPendingCall, Py_REFCNT, PyEval_GetFrame};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyCFunction};

use crate::gil;
use crate::imports::imports;

static AFTER_FORK: PyOnceLock<Py<PyCFunction>> = PyOnceLock::new();

thread_local! {
    static IS_PAUSED: Cell<bool> = const { Cell::new(false) };
    /// Whether the system call has succeeded since the pause. CPython's callbacks are not told.
    static HAS_FORKED: Cell<bool> = const { Cell::new(false) };
}

pub fn install(py: Python<'_>) -> PyResult<()> {
    extern "C" fn clear_errno() {
        // SAFETY: the address is that of this thread's `errno`, which lives as long as the thread.
        unsafe { *libc::__errno_location() = 0 };
    }
    extern "C" fn note_outcome() {
        HAS_FORKED.set(std::io::Error::last_os_error().raw_os_error() == Some(0));
    }
    // SAFETY: the hooks are plain functions, and CPython never unloads a module. If this fails,
    // every fork counts as failed, which rule 1 allows.
    unsafe { libc::pthread_atfork(Some(clear_errno), Some(note_outcome), None) };
    let (before, after) = (wrap_pyfunction!(before_fork, py)?, wrap_pyfunction!(after_fork_in_parent, py)?);
    let after = AFTER_FORK.get_or_init(py, || after.unbind()).bind(py);
    let callbacks = [("before", &before), ("after_in_parent", after)];
    py.import("os")?.call_method("register_at_fork", (), Some(&callbacks.into_py_dict(py)?)).map(drop)
}

#[pyfunction]
fn before_fork(py: Python<'_>) {
    // A fork from another thread warns whatever we do, and one from `subprocess` never does.
    IS_PAUSED.set(gil::is_main_thread() && !is_called_by_subprocess(py).unwrap_or(false));
    if IS_PAUSED.get() {
        gil::uninterrupted(py, latchwork::pause_threads);
        HAS_FORKED.set(false);
    }
}

#[pyfunction]
fn after_fork_in_parent(py: Python<'_>) {
    if !IS_PAUSED.take() {
        return;
    }
    // The interpreter runs pending calls when a call returns to a frame, but not when it raises.
    let returns_to_python = HAS_FORKED.get() && current_frame(py).is_some();
    if returns_to_python && counts_threads_after_callbacks(py).unwrap_or(false) {
        resume_after_callbacks(references_to_callback(py));
    } else {
        latchwork::resume_threads();
    }
}

/// It runs the callbacks when it has a `preexec_fn`.
fn is_called_by_subprocess(py: Python<'_>) -> PyResult<bool> {
    let Some(frame) = current_frame(py) else { return Ok(false) };
    frame.getattr("f_globals")?.get_item("__name__")?.eq("subprocess")
}

/// True of 3.13.0 to 3.13.9, and of 3.14.0. The others count before `after_in_parent`.
fn counts_threads_after_callbacks(py: Python<'_>) -> PyResult<bool> {
    let sys = imports(py).modules.bind(py).as_any().get_item("sys")?;
    let [major, minor, micro, _level] = sys.getattr("hexversion")?.extract::<u32>()?.to_be_bytes();
    Ok(matches!((major, minor, micro), (3, 13, 0..=9) | (3, 14, 0)))
}

/// Has the interpreter resume the threads once it runs Python code outside the fork's callbacks.
///
/// A later module's callback, if it is in Python, makes a pending call run too early. CPython goes
/// through a copy of its list of callbacks, so ours keeps its `references` until the last has returned.
fn resume_after_callbacks(references: usize) {
    extern "C" fn pending(references: *mut c_void) -> c_int {
        if Python::attach(references_to_callback) == references.addr() {
            resume_after_callbacks(references.addr());
        } else {
            latchwork::resume_threads();
        }
        0
    }
    // SAFETY: it may be called at any time, and the argument is never dereferenced.
    if unsafe { Py_AddPendingCall(Some(pending), without_provenance_mut(references)) } != 0 {
        latchwork::resume_threads();
    }
}

fn references_to_callback(py: Python<'_>) -> usize {
    let callback = AFTER_FORK.get(py).expect("it is set before it is registered");
    // SAFETY: we are attached, and the static keeps the object alive.
    unsafe { Py_REFCNT(callback.as_ptr()) }.cast_unsigned()
}

fn current_frame(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    // SAFETY: we are attached, and the result is a borrowed reference or null.
    unsafe { Bound::from_borrowed_ptr_or_opt(py, PyEval_GetFrame().cast()) }
}
