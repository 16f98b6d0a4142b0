//! How Python's objects become the bytes that are stored, and come back.

use std::borrow::Cow;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};

use crate::failure::invalid;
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
    pub fn value<'a>(self, value: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
        self.values.encode(value, "value")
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
        if let (Self::Bytes, Ok(bytes)) = (self, object.cast_exact::<PyBytes>()) {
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
                if let Ok(bytes) = object.cast::<PyBytes>() {
                    return Ok(bytes.as_bytes().into());
                } else if let Ok(array) = object.cast::<PyByteArray>() {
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
