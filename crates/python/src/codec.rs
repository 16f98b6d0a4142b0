//! How Python's objects become the bytes that are stored, and come back.

use std::borrow::Cow;
use std::ops::{Deref, Range};

use latchwork::MAX_VALUE_SIZE;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};

use crate::buffer::Buffer;
use crate::failure::{Failure, invalid};
use crate::imports::imports;

#[derive(Clone, Copy, PartialEq)]
pub enum Codec {
    Bytes,
    Text,
    Json,
}

/// A table's codecs.
#[derive(Clone, Copy)]
pub struct Format {
    pub keys: Codec,
    pub values: Codec,
}

impl Format {
    pub fn parse(py: Python<'_>, keys: &str, values: &str) -> PyResult<Self> {
        let named = |name| [Codec::Bytes, Codec::Text, Codec::Json].into_iter().find(|c| c.name() == name);
        let Some(keys) = named(keys).filter(|&codec| codec != Codec::Json) else {
            return Err(invalid(py, format!("`keys` is {keys:?}; use \"bytes\" or \"text\"")));
        };
        let Some(values) = named(values) else {
            return Err(invalid(py, format!("`values` is {values:?}; use \"bytes\", \"text\" or \"json\"")));
        };
        Ok(Self { keys, values })
    }

    #[inline]
    pub fn key<'a>(self, key: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
        self.keys.encode(key, "key")
    }

    #[inline]
    pub fn value<'a>(self, value: &'a Bound<'_, PyAny>) -> PyResult<Value<'a>> {
        if self.values == Codec::Bytes
            && !value.is_instance_of::<PyBytes>()
            && !value.is_instance_of::<PyString>()
            && let Some(buffer) = Buffer::of(value)?
        {
            return Value::of_buffer(value, &buffer);
        }
        self.values.encode(value, "value").map(Value::Whole)
    }
}

/// An encoded value. It may hold a Python object, so work in a call only borrows it.
pub enum Value<'a> {
    Whole(Cow<'a, [u8]>),
    Slice(PyBackedBytes, Range<usize>),
}

impl Value<'_> {
    fn of_buffer(object: &Bound<'_, PyAny>, buffer: &Buffer<'_, '_>) -> PyResult<Self> {
        let refuse = |cause: &str, remedy: &str| {
            let found = object.get_type().name()?;
            Err(PyTypeError::new_err(format!("cannot store this {found}, which {cause}; {remedy}")))
        };
        // To make a memoryview is to ask for the raw bytes, whatever they are.
        if !object.is_instance_of::<PyMemoryView>() {
            if buffer.holds_objects() {
                return refuse("holds Python objects", "convert it to an array of numbers or bytes");
            } else if buffer.is_numpy_scalar() {
                return refuse("is a NumPy scalar", "store its `tobytes()`, or convert it to str");
            }
        }
        // The library would say so too, but only after we had copied what may be a huge mapped file.
        if buffer.len() > MAX_VALUE_SIZE {
            let len = buffer.len();
            let reason = format!("value is {len} bytes; the limit is {MAX_VALUE_SIZE}, so store it in parts");
            return Err(Failure::Limit(reason).into_exception(object.py()));
        }
        Ok(match buffer.within_bytes() {
            Some((bytes, range)) => Self::Slice(bytes, range),
            None => Self::Whole(buffer.to_vec()?.into()),
        })
    }

    pub fn into_owned(self) -> Vec<u8> {
        match self {
            Self::Whole(bytes) => bytes.into_owned(),
            slice => slice.to_vec(),
        }
    }
}

impl Deref for Value<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Whole(bytes) => bytes,
            Self::Slice(bytes, range) => &bytes[range.clone()],
        }
    }
}

impl Codec {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bytes => "bytes",
            Self::Text => "text",
            Self::Json => "json",
        }
    }

    /// Only what is immutable is borrowed, since other threads may run while the bytes are in use.
    #[inline]
    fn encode<'a>(self, object: &'a Bound<'_, PyAny>, role: &str) -> PyResult<Cow<'a, [u8]>> {
        if let (Self::Bytes, Ok(bytes)) = (self, object.cast::<PyBytes>()) {
            return Ok(bytes.as_bytes().into());
        }
        if let (Self::Bytes | Self::Text, Ok(text)) = (self, object.cast_exact::<PyString>()) {
            return Ok(text.to_str()?.as_bytes().into());
        }
        self.encode_copy(object, role).map(Cow::Owned)
    }

    fn encode_copy(self, object: &Bound<'_, PyAny>, role: &str) -> PyResult<Vec<u8>> {
        let py = object.py();
        let expected = match self {
            Self::Json => return imports(py).json.encode(object),
            _ if object.is_instance_of::<PyString>() => {
                return Ok(object.cast::<PyString>()?.to_str()?.into());
            }
            Self::Text => "str",
            Self::Bytes => {
                if let Ok(array) = object.cast::<PyByteArray>() {
                    return Ok(array.to_vec());
                } else if object.is_instance_of::<PyMemoryView>() {
                    return Ok(object.call_method0("tobytes")?.cast::<PyBytes>()?.as_bytes().into());
                }
                "bytes or str"
            }
        };
        let remedy =
            if role == "value" { "; convert it, or open the table with values=\"json\"" } else { "" };
        let found = object.get_type().name()?;
        Err(PyTypeError::new_err(format!("a {role} of this table must be {expected}, not {found}{remedy}")))
    }

    #[inline]
    pub fn decode<'py>(self, py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Bytes => Ok(PyBytes::new(py, bytes).into_any()),
            Self::Text => Ok(PyString::from_bytes(py, bytes)?.into_any()),
            Self::Json => imports(py).json.decode(py, bytes),
        }
    }
}
