//! JSON values, by the standard library.
//!
//! Its Python functions need their module's globals, which are gone late in the interpreter's exit.
//! So we call the C encoder and scanner that those functions wrap, which need nothing.

use pyo3::exceptions::{PyRecursionError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::callback;

type Object<'py> = Bound<'py, PyAny>;

const WHITESPACE: &[u8] = b" \t\n\r";
const SEPARATORS: (&str, &str) = (",", ":");

pub struct Json {
    /// A `JSONEncoder` of compact, standard JSON, which other languages can read.
    encoder: Py<PyAny>,
    /// It is not a documented interface, so this is `None` where it does not work as we expect.
    make_encoder: Option<Py<PyAny>>,
    encode_string: Py<PyAny>,
    scan: Py<PyAny>,
    loads: Py<PyAny>,
    decode_error: Py<PyAny>,
}

impl Json {
    pub fn load(py: Python<'_>) -> PyResult<Self> {
        let (json, settings) = (py.import("json")?, PyDict::new(py));
        settings.set_item("separators", SEPARATORS)?;
        settings.set_item("ensure_ascii", false)?;
        settings.set_item("allow_nan", false)?;
        let encoding = json.getattr("encoder")?;
        let mut this = Self {
            encoder: json.call_method("JSONEncoder", (), Some(&settings))?.unbind(),
            make_encoder: encoding.getattr_opt("c_make_encoder")?.map(Bound::unbind),
            encode_string: encoding.getattr("encode_basestring")?.unbind(),
            scan: json.call_method0("JSONDecoder")?.getattr("scan_once")?.unbind(),
            loads: json.getattr("loads")?.unbind(),
            decode_error: json.getattr("JSONDecodeError")?.unbind(),
        };
        let expected = br#"{"separators":[",",":"],"ensure_ascii":false,"allow_nan":false}"#;
        if !this.encode(&settings).is_ok_and(|encoded| encoded == expected) {
            this.make_encoder = None;
        }
        Ok(this)
    }

    pub fn encode(&self, value: &Object<'_>) -> PyResult<Vec<u8>> {
        let py = value.py();
        let encoder = self.encoder.bind(py);
        let Some(make_encoder) = &self.make_encoder else {
            let text = callback::call(&encoder.getattr("encode")?, (value,))?;
            return Ok(text.cast::<PyString>()?.to_str()?.into());
        };
        let (ancestors, default) = (PyDict::new(py), encoder.getattr(intern!(py, "default"))?);
        let (indent, (comma, colon)) = (py.None(), SEPARATORS);
        let (sort_keys, skip_keys, allow_nan) = (false, false, false);
        let settings =
            (ancestors, default, &self.encode_string, indent, colon, comma, sort_keys, skip_keys, allow_nan);
        let chunks = callback::call(&callback::call(make_encoder.bind(py), settings)?, (value, 0))?;
        let mut encoded = Vec::new();
        for chunk in chunks.try_iter()? {
            encoded.extend(chunk?.cast::<PyString>()?.to_str()?.as_bytes());
        }
        Ok(encoded)
    }

    pub fn decode<'py>(&self, py: Python<'py>, bytes: &[u8]) -> PyResult<Object<'py>> {
        let is_space = |byte: &&u8| WHITESPACE.contains(byte);
        let text = PyString::from_bytes(py, bytes)?;
        // Each byte of whitespace is one character.
        let start = bytes.iter().take_while(is_space).count();
        let stop = text.len()? - bytes.iter().rev().take_while(is_space).count();
        let scanned = callback::call(self.scan.bind(py), (&text, start));
        match scanned.and_then(|scanned| scanned.extract::<(Object<'py>, usize)>()) {
            Ok((value, end)) if end == stop => Ok(value),
            _ => self.decode_invalid(&text),
        }
    }

    /// Has `loads` say what is wrong with `text`, unless the interpreter's exit has broken it.
    #[cold]
    fn decode_invalid<'py>(&self, text: &Bound<'py, PyString>) -> PyResult<Object<'py>> {
        let py = text.py();
        callback::call(self.loads.bind(py), (text,)).map_err(|error| {
            if !crate::interpreter::is_exiting()
                || error.is_instance_of::<PyValueError>(py)
                || error.is_instance_of::<PyRecursionError>(py)
            {
                return error;
            }
            // Its `__init__` is Python code too.
            let class = self.decode_error.bind(py);
            let made = class.call_method1("__new__", (class, "the stored value is not JSON"));
            made.map_or(error, PyErr::from_value)
        })
    }
}
