//! Times to live, delays and leases, as Python gives and gets them.

use std::time::Duration;

use latchwork::Ttl;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::callback;
use crate::failure::{invalid, missing};
use crate::imports::imports;

type Object<'py> = Bound<'py, PyAny>;

/// The argument `name`: seconds, or a `timedelta`. The library refuses what is too long.
pub fn parse_time(name: &str, time: &Object<'_>) -> PyResult<Duration> {
    let py = time.py();
    let seconds = match time.is_instance(imports(py).timedelta.bind(py))? {
        true => callback::call_method(time, "total_seconds")?.extract::<f64>(),
        false => time.extract::<f64>(),
    };
    let seconds = match seconds {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            let found = time.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "`{name}` must be seconds or a timedelta, not {found}"
            )));
        }
        // It is an int that no float holds.
        Err(_) => f64::INFINITY,
        Ok(seconds) => seconds,
    };
    Duration::try_from_secs_f64(seconds).map_err(|_| {
        invalid(py, format!("`{name}` is {seconds:?}; give the seconds from now, from 0 up to 100 years"))
    })
}

#[inline]
pub fn parse_ttl(ttl: Option<&Object<'_>>) -> PyResult<Option<Duration>> {
    ttl.map(|ttl| parse_time("ttl", ttl)).transpose()
}

/// The seconds that `key` has left, or `None` for ever.
pub fn seconds_left(ttl: Ttl, key: &Object<'_>) -> PyResult<Option<f64>> {
    match ttl {
        Ttl::Missing => Err(missing(key)),
        Ttl::Forever => Ok(None),
        Ttl::Left(time) => Ok(Some(time.as_secs_f64())),
    }
}
