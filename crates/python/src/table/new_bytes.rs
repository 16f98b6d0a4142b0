//! Reading a long value straight into the `bytes` object that is returned.
//!
//! Rules:
//! 1. The object is not zeroed first, so Python gets it only once every byte has been written.
//! 2. A [`NewBytes`] is made and dropped outside the call that fills it, where the lock is held.
#![allow(unsafe_code)]

use pyo3::ffi::{PyBytes_AsString, PyBytes_FromStringAndSize};
use pyo3::prelude::*;

use super::{Object, release_to_copy};
use crate::failure::Failure;
use crate::gil;
use crate::handle::Stored;
use crate::source::Access;

#[derive(Default)]
pub struct NewBytes {
    object: Option<PyResult<Py<PyAny>>>,
    is_filled: bool,
}

impl NewBytes {
    /// Reads up to `size` bytes of the value of `key`, from `offset` on.
    #[inline(never)]
    pub fn read(
        &mut self,
        access: &Access<'_>,
        table: &Stored,
        key: &[u8],
        offset: usize,
        size: usize,
    ) -> Result<(), Failure> {
        assert!(self.object.is_none(), "it holds one value");
        access.unchanging(&table.db, |access| {
            let Some(len) = access.value_len(table, key)? else { return Ok(()) };
            let count = len.saturating_sub(offset).min(size);
            let Some(start) = gil::holding(|py| Ok(self.allocate(py, count)))? else { return Ok(()) };
            release_to_copy(count);
            // SAFETY: the object has so many bytes, and nobody else has it unless it is empty. Foreign code
            // allocated them, so to the compiler they are arbitrary bytes, not undefined ones. Nothing
            // depends on what they were: `get_part` writes each before it reads it.
            let out = unsafe { std::slice::from_raw_parts_mut(start, count) };
            let len_read = access.get_part(table, key, offset, out)?;
            assert_eq!(len_read, Some(len), "a value changed within a snapshot");
            self.is_filled = true;
            Ok(())
        })
    }

    /// Where the bytes go, or `None` if there is no memory for them.
    fn allocate(&mut self, py: Python<'_>, len: usize) -> Option<*mut u8> {
        // SAFETY: we are attached. The result is a new `bytes` for us to fill, or null with an exception set.
        let object = unsafe {
            Bound::from_owned_ptr_or_err(py, PyBytes_FromStringAndSize(std::ptr::null(), len as isize))
        };
        let object = self.object.insert(object.map(Bound::unbind)).as_ref().ok()?;
        // SAFETY: we are attached, and it is a `bytes`.
        Some(unsafe { PyBytes_AsString(object.as_ptr()) }.cast())
    }

    /// `None` if the key had no value.
    pub fn finish(self, py: Python<'_>) -> PyResult<Option<Object<'_>>> {
        let Some(object) = self.object.transpose()? else { return Ok(None) };
        assert!(self.is_filled, "a read that failed has no result");
        Ok(Some(object.into_bound(py)))
    }
}
