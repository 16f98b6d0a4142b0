//! Paths as arguments.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::callback;
use crate::imports::imports;

/// A `str`, `bytes` or `os.PathLike`. PyO3's own conversion refuses `bytes`.
pub struct AnyPath(pub PathBuf);

impl FromPyObject<'_, '_> for AnyPath {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let path = callback::call(imports(py).fspath.bind(py), (object,))?;
        Ok(Self(match path.cast::<PyBytes>() {
            Ok(bytes) => OsStr::from_bytes(bytes.as_bytes()).into(),
            Err(_) => path.extract::<OsString>()?.into(),
        }))
    }
}
