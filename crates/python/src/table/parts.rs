//! Reading a part of a value, and reading into the caller's buffer. Both give the bytes that are stored,
//! whatever the table's format.

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::look_up::with_buffer;
use super::new_bytes::NewBytes;
use super::{Object, Table, release_to_copy};
use crate::buffer::Buffer;
use crate::failure::{Failure, invalid};
use crate::handle::Stored;
use crate::source::Access;

/// Up to this size, copying a part twice costs less than asking for the value's length first.
const SHORT_PART: usize = 16 << 10;

impl Table {
    pub(super) fn look_up_part<'py>(
        &self,
        key: &Object<'py>,
        offset: i64,
        size: Option<i64>,
    ) -> PyResult<Option<Object<'py>>> {
        let (py, key) = (key.py(), self.format.key(key)?);
        let (offset, size) = (parse_offset(py, offset)?, parse_size(py, size)?);
        if size > SHORT_PART {
            let mut part = NewBytes::default();
            self.call(py, |access, table| part.read(&access, table, &key, offset, size))?;
            return part.finish(py);
        }
        with_buffer(|buffer| {
            buffer.resize(size, 0);
            let count = self.call(py, |access, table| read_part(&access, table, &key, offset, buffer))?;
            Ok(count.map(|count| PyBytes::new(py, &buffer[..count]).into_any()))
        })
    }

    /// The number of bytes written.
    pub(super) fn look_up_into(
        &self,
        key: &Object<'_>,
        buffer: &Object<'_>,
        offset: Option<i64>,
    ) -> PyResult<Option<usize>> {
        let (py, key) = (key.py(), self.format.key(key)?);
        let offset = offset.map(|offset| parse_offset(py, offset)).transpose()?;
        Buffer::write_to(buffer, |out| {
            self.call(py, |access, table| match offset {
                Some(offset) => read_part(&access, table, &key, offset, out),
                None => with_buffer(|short| read_whole(&access, table, &key, short, out)),
            })
        })
    }
}

/// Fills `out` as far as the value goes, and says how far that is.
fn read_part(
    access: &Access<'_>,
    table: &latchwork::Table,
    key: &[u8],
    offset: usize,
    out: &mut [u8],
) -> Result<Option<usize>, Failure> {
    release_to_copy(out.len());
    Ok(access.get_part(table, key, offset, out)?.map(|len| len.saturating_sub(offset).min(out.len())))
}

/// Leaves `out` as it is unless all of the value fits.
fn read_whole(
    access: &Access<'_>,
    table: &Stored,
    key: &[u8],
    short: &mut Vec<u8>,
    out: &mut [u8],
) -> Result<Option<usize>, Failure> {
    let Some(len) = access.get_if_short(table, key, short)? else { return Ok(None) };
    if len == short.len() {
        room_for(len, out)?.copy_from_slice(short);
        return Ok(Some(len));
    }
    access.unchanging(&table.db, |access| {
        let Some(len) = access.value_len(table, key)? else { return Ok(None) };
        read_part(access, table, key, 0, room_for(len, out)?)
    })
}

fn room_for(len: usize, out: &mut [u8]) -> Result<&mut [u8], Failure> {
    let room = out.len();
    out.get_mut(..len).ok_or_else(|| {
        Failure::Invalid(format!(
            "the value is {len} bytes, and the buffer only {room}; \
             pass a longer one, or `offset=0` to read only what fits"
        ))
    })
}

fn parse_offset(py: Python<'_>, offset: i64) -> PyResult<usize> {
    let reason = || format!("`offset` is {offset}; count from 0 up, or from `value_len(key)` down");
    usize::try_from(offset).map_err(|_| invalid(py, reason()))
}

fn parse_size(py: Python<'_>, size: Option<i64>) -> PyResult<usize> {
    let Some(size) = size else { return Ok(usize::MAX) };
    let reason = || format!("`size` is {size}; use a number from 0 up, or None for the rest of the value");
    usize::try_from(size).map_err(|_| invalid(py, reason()))
}
