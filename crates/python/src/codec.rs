//! How Python's objects become the bytes that are stored, and come back.

use std::borrow::Cow;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use latchwork::MAX_VALUE_SIZE;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};

use crate::buffer::Buffer;
use crate::failure::{Failure, invalid};
use crate::imports::{self, imports};
use crate::{callback, interpreter, tuples};

#[derive(Clone)]
pub enum Codec {
    Bytes,
    Text,
    Json,
    Int,
    Tuple,
    Pair(Arc<Pair>),
}

/// The user's own functions.
pub struct Pair {
    encode: Py<PyAny>,
    decode: Py<PyAny>,
}

/// The argument `values`.
pub struct Values(pub Codec);

impl Values {
    pub const BYTES: Self = Self(Codec::Bytes);
}

impl FromPyObject<'_, '_> for Values {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        const CHOICES: &str = "use \"bytes\", \"text\" or \"json\", or a pair of functions, (encode, decode)";
        if let Ok(name) = object.cast::<PyString>() {
            let name = name.to_str()?;
            let named = Codec::among([Codec::Bytes, Codec::Text, Codec::Json], name);
            return named
                .map(Self)
                .ok_or_else(|| invalid(object.py(), format!("`values` is {name:?}; {CHOICES}")));
        }
        match object.extract::<(Bound<'_, PyAny>, Bound<'_, PyAny>)>() {
            Ok((encode, decode)) if encode.is_callable() && decode.is_callable() => {
                Ok(Self(Codec::Pair(Arc::new(Pair { encode: encode.unbind(), decode: decode.unbind() }))))
            }
            _ => Err(PyTypeError::new_err(format!(
                "`values` is of type {}; {CHOICES}",
                object.get_type().name()?
            ))),
        }
    }
}

/// A table's codecs.
#[derive(Clone)]
pub struct Format {
    pub keys: Codec,
    pub values: Codec,
}

impl Format {
    pub fn parse(py: Python<'_>, keys: &str, Values(values): Values) -> PyResult<Self> {
        let reason = || format!("`keys` is {keys:?}; use \"bytes\" or \"text\", or \"int\" or \"tuple\"");
        let keys = Codec::among([Codec::Bytes, Codec::Text, Codec::Int, Codec::Tuple], keys);
        Ok(Self { keys: keys.ok_or_else(|| invalid(py, reason()))?, values })
    }

    pub fn of_values(Values(values): Values) -> Self {
        Self { keys: Codec::Bytes, values }
    }

    /// Whether decoding an entry may run Python code.
    pub fn runs_python(&self) -> bool {
        matches!(self.keys, Codec::Tuple) || matches!(self.values, Codec::Json | Codec::Pair(_))
    }

    #[inline]
    pub fn key<'a>(&self, key: &'a Bound<'_, PyAny>) -> PyResult<Cow<'a, [u8]>> {
        self.keys.encode(key, "key")
    }

    #[inline]
    pub fn value<'a>(&self, value: &'a Bound<'_, PyAny>) -> PyResult<Value<'a>> {
        if matches!(self.values, Codec::Bytes)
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
    /// `None` for a pair.
    pub fn name(&self) -> Option<&'static str> {
        Some(match self {
            Self::Bytes => "bytes",
            Self::Text => "text",
            Self::Json => "json",
            Self::Int => "int",
            Self::Tuple => "tuple",
            Self::Pair(_) => return None,
        })
    }

    fn among<const N: usize>(choices: [Self; N], name: &str) -> Option<Self> {
        choices.into_iter().find(|codec| codec.name() == Some(name))
    }

    /// What gives this codec as an argument.
    pub fn as_argument(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Self::Pair(pair) => (&pair.encode, &pair.decode).into_py_any(py),
            named => named.name().into_py_any(py),
        }
    }

    /// Only what is immutable is borrowed, since other threads may run while the bytes are in use.
    #[inline]
    fn encode<'a>(&self, object: &'a Bound<'_, PyAny>, role: &str) -> PyResult<Cow<'a, [u8]>> {
        if let (Self::Bytes, Ok(bytes)) = (self, object.cast::<PyBytes>()) {
            return Ok(bytes.as_bytes().into());
        }
        if let (Self::Bytes | Self::Text, Ok(text)) = (self, object.cast_exact::<PyString>()) {
            return Ok(text.to_str()?.as_bytes().into());
        }
        self.encode_copy(object, role).map(Cow::Owned)
    }

    fn encode_copy(&self, object: &Bound<'_, PyAny>, role: &str) -> PyResult<Vec<u8>> {
        let py = object.py();
        let expected = match self {
            Self::Json => return imports(py).json.encode(object),
            Self::Int => return tuples::pack_int(object),
            Self::Tuple => return tuples::pack(object),
            Self::Pair(pair) => {
                let encoded = callback::call(pair.encode.bind(py), (object,))?;
                return Self::Bytes.encode(&encoded, "result of `encode`").map(Cow::into_owned);
            }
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
    pub fn decode<'py>(&self, py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Bytes => Ok(PyBytes::new(py, bytes).into_any()),
            Self::Text => Ok(PyString::from_bytes(py, bytes)?.into_any()),
            Self::Json => imports(py).json.decode(py, bytes),
            Self::Int => tuples::unpack_int(py, bytes),
            Self::Tuple => tuples::unpack(py, bytes),
            Self::Pair(pair) => callback::call(pair.decode.bind(py), (PyBytes::new(py, bytes),)),
        }
    }
}

/// A table, a cache or a queue, as an error names it.
pub struct Place<'p> {
    pub path: &'p Path,
    pub noun: &'static str,
    pub name: &'p str,
}

impl Place<'_> {
    /// Decodes what is stored here for the key that `key` gives.
    #[inline]
    pub fn decode<'py>(
        &self,
        py: Python<'py>,
        codec: &Codec,
        bytes: &[u8],
        key: impl FnOnce() -> Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        codec.decode(py, bytes).map_err(|cause| self.explain(codec, cause, &key()))
    }

    #[cold]
    fn explain(&self, codec: &Codec, cause: PyErr, key: &Bound<'_, PyAny>) -> PyErr {
        let py = key.py();
        let is_of_data = match codec {
            Codec::Pair(_) => cause.is_instance_of::<PyException>(py),
            _ => cause.is_instance_of::<PyValueError>(py),
        };
        if !is_of_data || interpreter::is_exiting() {
            return cause;
        }
        let facts = (cause.into_value(py), self.path.as_os_str(), self.noun, self.name, key);
        let made = imports::class(py, "undecodable").and_then(|make| callback::call(&make, facts));
        made.map_or_else(|error| error, PyErr::from_value)
    }
}
