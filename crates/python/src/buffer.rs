//! The memory of other objects, through Python's buffer protocol.
//!
//! Rules:
//! 1. A buffer's bytes are its items in C order, as `tobytes` gives them, whatever its layout.
//! 2. An export keeps the memory in place, but not unchanged: even a read-only buffer may be a view of
//!    what another thread writes. So it is copied for a write, unless it is a view of `bytes`.
//! 3. Nothing is written over references to Python objects.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;

use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyMemoryView};

use crate::callback::stop_unwinding;
use crate::failure::invalid;

/// The stable ABI has these from 3.11 on, so PyO3 hides them from a wheel for 3.10. That one earlier
/// version exports the same functions, with the same struct.
mod ffi {
    use std::ffi::{c_char, c_int, c_void};

    use pyo3::ffi::PyObject;

    pub const FORMAT: c_int = 0x4;
    /// `PyBUF_INDIRECT`.
    pub const ANY_LAYOUT: c_int = 0x118;

    /// `Py_buffer`.
    #[repr(C)]
    pub struct View {
        pub buf: *mut c_void,
        obj: *mut PyObject,
        pub len: isize,
        itemsize: isize,
        pub readonly: c_int,
        ndim: c_int,
        pub format: *const c_char,
        shape: *mut isize,
        strides: *mut isize,
        suboffsets: *mut isize,
        internal: *mut c_void,
    }

    // These may run `__buffer__` and `__release_buffer__`.
    unsafe extern "C-unwind" {
        pub fn PyObject_GetBuffer(object: *mut PyObject, view: *mut View, flags: c_int) -> c_int;
        pub fn PyBuffer_Release(view: *mut View);
    }

    unsafe extern "C" {
        pub fn PyObject_CheckBuffer(object: *mut PyObject) -> c_int;
        pub fn PyBuffer_IsContiguous(view: *const View, order: c_char) -> c_int;
        pub fn PyBuffer_ToContiguous(to: *mut u8, view: *const View, len: isize, order: c_char) -> c_int;
        pub fn PyBuffer_FromContiguous(
            view: *const View,
            from: *const u8,
            len: isize,
            order: c_char,
        ) -> c_int;
    }
}

const C_ORDER: c_char = b'C' as c_char;
const FORTRAN_ORDER: c_char = b'F' as c_char;

/// An object's memory, exported until this is dropped.
pub struct Buffer<'a, 'py> {
    object: &'a Bound<'py, PyAny>,
    /// An exporter may point into it, so it must not move.
    view: Box<ffi::View>,
    holds_objects: bool,
}

impl<'a, 'py> Buffer<'a, 'py> {
    /// `None` if the object is not a buffer.
    pub fn of(object: &'a Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        // SAFETY: we are attached, and the object is alive.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
            return Ok(None);
        }
        let (view, holds_objects) = match export(object, ffi::ANY_LAYOUT | ffi::FORMAT) {
            Ok(view) => {
                // SAFETY: a format that is not null is a C string, which lasts as long as the export.
                let format = (!view.format.is_null()).then(|| unsafe { CStr::from_ptr(view.format) });
                (view, format.is_some_and(|format| has_object_code(format.to_bytes())))
            }
            // No format describes some of NumPy's types, such as `datetime64`.
            Err(error) => {
                let has_object = object.getattr("dtype").and_then(|dtype| dtype.getattr("hasobject"));
                let holds_objects = has_object.map_err(|_| error)?.is_truthy()?;
                (export(object, ffi::ANY_LAYOUT)?, holds_objects)
            }
        };
        Ok(Some(Self { object, view, holds_objects }))
    }

    /// In bytes.
    pub fn len(&self) -> usize {
        self.view.len as usize
    }

    /// Whether its bytes are addresses, which mean nothing to another process.
    pub fn holds_objects(&self) -> bool {
        self.holds_objects
    }

    pub fn is_numpy_scalar(&self) -> bool {
        let is_generic = |class: Bound<'_, PyAny>| {
            let is = |name, text| class.getattr(name).and_then(|found| found.eq(text)).unwrap_or(false);
            is("__name__", "generic") && is("__module__", "numpy")
        };
        self.view.readonly != 0 && self.object.get_type().mro().iter().any(is_generic)
    }

    fn is_in(&self, order: c_char) -> bool {
        // SAFETY: the view is exported.
        unsafe { ffi::PyBuffer_IsContiguous(&*self.view, order) != 0 }
    }

    /// The `bytes` object of which this is a plain slice, and where in it.
    pub fn within_bytes(&self) -> Option<(PyBackedBytes, Range<usize>)> {
        if !self.object.is_instance_of::<PyMemoryView>() || self.view.readonly == 0 || !self.is_in(C_ORDER) {
            return None;
        }
        let bytes = PyBackedBytes::from(self.object.getattr("obj").ok()?.cast_into_exact::<PyBytes>().ok()?);
        let start = self.view.buf.addr().checked_sub(bytes.as_ptr().addr())?;
        let range = start..start.checked_add(self.len())?;
        (range.end <= bytes.len()).then_some((bytes, range))
    }

    pub fn to_vec(&self) -> PyResult<Vec<u8>> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(self.len()).map_err(|_| PyMemoryError::new_err(()))?;
        if self.len() > 0 {
            // SAFETY: we are attached, the view is exported, and the call fills the room just reserved.
            unsafe {
                if ffi::PyBuffer_ToContiguous(copy.as_mut_ptr(), &*self.view, self.view.len, C_ORDER) != 0 {
                    return Err(PyErr::fetch(self.object.py()));
                }
                copy.set_len(self.len());
            }
        }
        Ok(copy)
    }

    /// Lets `write` change the bytes of `object`, which must be a writable, contiguous buffer.
    pub fn write_to<T>(
        object: &'a Bound<'py, PyAny>,
        write: impl FnOnce(&mut [u8]) -> PyResult<T>,
    ) -> PyResult<T> {
        let buffer = Self::writable(object)?;
        if buffer.len() == 0 {
            return write(&mut []);
        }
        if buffer.is_in(C_ORDER) {
            // SAFETY: the export keeps so many writable bytes in place, and any value is valid for them.
            // As with `readinto`, the caller keeps other threads off them. Nothing of ours aliases them,
            // since we borrow only what is immutable.
            return write(unsafe { std::slice::from_raw_parts_mut(buffer.view.buf.cast(), buffer.len()) });
        }
        let mut copy = buffer.to_vec()?;
        let outcome = write(&mut copy)?;
        // SAFETY: we are attached, the view is exported and writable, and the copy is as long as it.
        match unsafe { ffi::PyBuffer_FromContiguous(&*buffer.view, copy.as_ptr(), buffer.view.len, C_ORDER) }
        {
            0 => Ok(outcome),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    fn writable(object: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        let (cause, remedy) = match Self::of(object)? {
            None => ("is not a buffer", "a bytearray, or a NumPy array"),
            Some(buffer) if buffer.view.readonly != 0 => ("is read-only", "a bytearray, or a writable array"),
            Some(buffer) if buffer.holds_objects => ("holds Python objects", "an array of numbers or bytes"),
            Some(buffer) if buffer.is_in(C_ORDER) || buffer.is_in(FORTRAN_ORDER) => return Ok(buffer),
            Some(_) => {
                let reason = "the buffer is not contiguous; read into one that is, and assign from that";
                return Err(invalid(object.py(), reason));
            }
        };
        let found = object.get_type().name()?;
        Err(PyTypeError::new_err(format!("cannot read into this {found}, which {cause}; pass {remedy}")))
    }
}

impl Drop for Buffer<'_, '_> {
    fn drop(&mut self) {
        let release: unsafe extern "C-unwind" fn(_) = ffi::PyBuffer_Release;
        // SAFETY: we are attached, and the view was exported and has not been released.
        stop_unwinding(release, |release| unsafe { release(&raw mut *self.view) });
    }
}

fn export(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Box<ffi::View>> {
    // SAFETY: it has only integers and raw pointers.
    let mut view = Box::new(unsafe { std::mem::zeroed::<ffi::View>() });
    let get: unsafe extern "C-unwind" fn(_, _, _) -> _ = ffi::PyObject_GetBuffer;
    // SAFETY: we are attached, the object is alive, and the view is ours to fill.
    match stop_unwinding(get, |get| unsafe { get(object.as_ptr(), &raw mut *view, flags) }) {
        0 => Ok(view),
        _ => Err(PyErr::fetch(object.py())),
    }
}

/// Whether a format of PEP 3118 has an `O` outside the names of its fields, which stand between colons.
fn has_object_code(format: &[u8]) -> bool {
    format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O'))
}
