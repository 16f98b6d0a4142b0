//! Running Python code from a native call.
//!
//! Before 3.14, CPython stops a daemon thread at exit with `pthread_exit`, the next time that the
//! thread wants the interpreter lock. That unwinds the stack, and our frames would then drop Python's
//! objects without the lock and crash the process. So whatever may run Python code goes through here,
//! where such a thread sleeps until the process ends, as it does by itself from 3.14 on. PyO3 does the
//! same for `PyEval_RestoreThread`.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::mem::{forget, transmute};

use pyo3::IntoPyObjectExt;
use pyo3::ffi::{PyIter_Next, PyObject, PyObject_CallObject};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::imports::imports;

type Object<'py> = Bound<'py, PyAny>;
type Raw = *mut PyObject;

/// `function(*arguments)`.
pub fn call<'py>(
    function: &Object<'py>,
    arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>>,
) -> PyResult<Object<'py>> {
    type Call = unsafe extern "C-unwind" fn(Raw, Raw) -> Raw;
    let (py, arguments) = (function.py(), arguments.into_pyobject_or_pyerr(function.py())?);
    // SAFETY: the two signatures differ only in that the second admits to unwinding. We are attached,
    // both objects are alive, and the result is a new reference, or null with an exception set.
    unsafe {
        let call = transmute::<unsafe extern "C" fn(Raw, Raw) -> Raw, Call>(PyObject_CallObject);
        let result = stop_unwinding(call, |call| call(function.as_ptr(), arguments.as_ptr()));
        Bound::from_owned_ptr_or_err(py, result)
    }
}

/// `object.name()`.
pub fn call_method<'py>(object: &Object<'py>, name: &str) -> PyResult<Object<'py>> {
    call(&object.getattr(name)?, ())
}

/// `[convert(item) for item in iterable]`.
pub fn convert_each<'py, T>(
    iterable: &Object<'py>,
    convert: impl Fn(Object<'py>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    type Next = unsafe extern "C-unwind" fn(Raw) -> Raw;
    let py = iterable.py();
    let (iterator, mut converted) = (call(imports(py).iter.bind(py), (iterable,))?, Vec::new());
    loop {
        // SAFETY: the two signatures differ only in that the second admits to unwinding. We are attached,
        // `iter` has checked that this is an iterator, and the result is a new reference or null.
        let item = unsafe {
            let next = transmute::<unsafe extern "C" fn(Raw) -> Raw, Next>(PyIter_Next);
            Bound::from_owned_ptr_or_opt(py, stop_unwinding(next, |next| next(iterator.as_ptr())))
        };
        match item {
            Some(item) => converted.push(convert(item)?),
            None => return PyErr::take(py).map_or(Ok(converted), Err),
        }
    }
}

/// Runs `invoke(function)`. If that unwinds, the thread sleeps for good.
pub fn stop_unwinding<F, T>(function: F, invoke: impl FnOnce(F) -> T) -> T {
    struct Sleep;
    impl Drop for Sleep {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let sleep = Sleep;
    // PyO3 declares the function as one that never unwinds. If the optimiser saw which function this
    // is, it would remove the guard.
    let result = invoke(black_box(function));
    forget(sleep);
    result
}
