//! The keys of the formats "int" and "tuple", to and from the library's tuple encoding.

use latchwork::typed::tuple::{self, DEEPEST, Element, LONGEST_INTEGER};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::callback;
use crate::failure::Failure;
use crate::imports::imports;

type Object<'py> = Bound<'py, PyAny>;

pub fn pack_int(key: &Object<'_>) -> PyResult<Vec<u8>> {
    let element = integer(key)?.ok_or_else(|| wrong_type(key, "a key of this table must be an int"))?;
    Ok(tuple::pack(&[element]))
}

pub fn pack(key: &Object<'_>) -> PyResult<Vec<u8>> {
    let parts = key.cast::<PyTuple>().map_err(|_| wrong_type(key, "a key of this table must be a tuple"))?;
    Ok(tuple::pack(&elements(parts, 1)?))
}

fn wrong_type(object: &Object<'_>, rule: &str) -> PyErr {
    object
        .get_type()
        .name()
        .map_or_else(|error| error, |found| PyTypeError::new_err(format!("{rule}, not {found}")))
}

fn past_limit(py: Python<'_>, reason: String) -> PyErr {
    Failure::Limit(reason).into_exception(py)
}

fn elements(parts: &Bound<'_, PyTuple>, depth: usize) -> PyResult<Vec<Element>> {
    if depth > DEEPEST {
        return Err(past_limit(
            parts.py(),
            format!("a key has over {DEEPEST} tuples inside each other; flatten it"),
        ));
    }
    parts.iter().map(|part| element(&part, depth)).collect()
}

fn element(part: &Object<'_>, depth: usize) -> PyResult<Element> {
    Ok(if let Ok(text) = part.cast::<PyString>() {
        Element::Text(text.to_str()?.into())
    } else if let Ok(truth) = part.cast::<PyBool>() {
        Element::Bool(truth.is_true())
    } else if let Ok(number) = part.cast::<PyFloat>() {
        Element::Double(number.value())
    } else if let Ok(bytes) = part.cast::<PyBytes>() {
        Element::Bytes(bytes.as_bytes().into())
    } else if part.is_none() {
        Element::Null
    } else if let Ok(parts) = part.cast::<PyTuple>() {
        Element::Tuple(elements(parts, depth + 1)?)
    } else if let Ok(parts) = part.cast::<PyList>() {
        Element::Tuple(elements(&parts.to_tuple(), depth + 1)?)
    } else if let Some(number) = integer(part)? {
        number
    } else if part.is_instance(&uuid_class(part.py())?)? {
        Element::Uuid(part.getattr("int")?.extract::<u128>()?.to_be_bytes())
    } else {
        return Err(wrong_type(
            part,
            "a part of a key must be None, a bool, int, float, str, bytes, UUID or tuple",
        ));
    })
}

/// `None` unless it is an `int`, or stands for one as NumPy's do.
fn integer(object: &Object<'_>) -> PyResult<Option<Element>> {
    let py = object.py();
    let number = match object.cast::<PyInt>() {
        Ok(_) => object.clone(),
        Err(_) if object.hasattr("__index__")? => callback::call_method(object, "__index__")?,
        Err(_) => return Ok(None),
    };
    if let Ok(small) = number.extract::<i64>() {
        return Ok(Some(Element::Int(small.into())));
    }
    let magnitude = number.abs()?.call_method1("to_bytes", (LONGEST_INTEGER, "big"));
    let too_long = |_| {
        past_limit(py, format!("an integer in a key takes over {LONGEST_INTEGER} bytes; store it as bytes"))
    };
    let magnitude = magnitude.map_err(too_long)?.cast::<PyBytes>()?.as_bytes().into();
    Ok(Some(Element::LongInt { is_negative: number.lt(0)?, magnitude }))
}

/// Most programs have no need of the module.
fn uuid_class(py: Python<'_>) -> PyResult<Object<'_>> {
    let module = match imports(py).modules.bind(py).get_item("uuid")? {
        Some(module) => module,
        None => callback::call(imports(py).import_module.bind(py), ("uuid",))?,
    };
    module.getattr("UUID")
}

pub fn unpack_int<'py>(py: Python<'py>, key: &[u8]) -> PyResult<Object<'py>> {
    match tuple::unpack(key).as_deref() {
        Ok([number @ (Element::Int(_) | Element::LongInt { .. })]) => object(py, number),
        _ => Err(PyValueError::new_err("the key is not an integer")),
    }
}

pub fn unpack<'py>(py: Python<'py>, key: &[u8]) -> PyResult<Object<'py>> {
    object(py, &Element::Tuple(tuple::unpack(key).map_err(|error| PyValueError::new_err(error.to_string()))?))
}

fn object<'py>(py: Python<'py>, element: &Element) -> PyResult<Object<'py>> {
    match element {
        Element::Null => Ok(py.None().into_bound(py)),
        Element::Bytes(bytes) => Ok(PyBytes::new(py, bytes).into_any()),
        Element::Text(text) => text.into_bound_py_any(py),
        Element::Tuple(parts) => {
            let parts = parts.iter().map(|part| object(py, part)).collect::<PyResult<Vec<_>>>()?;
            PyTuple::new(py, parts).map(Bound::into_any)
        }
        Element::Int(number) => i64::try_from(*number)
            .map_or_else(|_| number.into_bound_py_any(py), |small| small.into_bound_py_any(py)),
        Element::LongInt { is_negative, magnitude } => {
            let number =
                py.get_type::<PyInt>().call_method1("from_bytes", (PyBytes::new(py, magnitude), "big"))?;
            if *is_negative { number.neg() } else { Ok(number) }
        }
        Element::Float(number) => number.into_bound_py_any(py),
        Element::Double(number) => number.into_bound_py_any(py),
        Element::Bool(truth) => truth.into_bound_py_any(py),
        Element::Uuid(bytes) => callback::call(&uuid_class(py)?, (py.None(), PyBytes::new(py, bytes))),
    }
}
