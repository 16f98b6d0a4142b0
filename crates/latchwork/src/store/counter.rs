//! Counters: values that are 64-bit integers in decimal text, which `Table::add` changes in place.

use std::io::Write as _;
use std::path::Path;

use crate::tree::ShortValue;
use crate::{Error, Result};

/// The length of the longest, which is `i64::MIN`.
pub const MAX_LEN: u8 = 20;
/// No longer value is read to see whether it is a number with many leading zeros.
pub const MAX_READ_LEN: usize = 2048;

/// The sum of `amount` and the counter `old`, in the database at `path`. A missing one counts as 0.
pub fn add(path: &Path, old: Option<&[u8]>, amount: i64) -> Result<i64> {
    let number = old.map_or(Some(0), |bytes| str::from_utf8(bytes).ok()?.parse::<i64>().ok());
    let number = number.ok_or_else(|| not_a_number(path))?;
    number.checked_add(amount).ok_or_else(|| {
        Error::invalid(path, format!("cannot add: {number} + {amount} overflows a 64-bit integer"))
    })
}

/// For a value that is too long to be read as one.
pub fn not_a_number(path: &Path) -> Error {
    Error::invalid(path, "cannot add: the value is not a 64-bit decimal integer; put a number there first")
}

pub fn to_value(number: i64) -> ShortValue {
    let mut value = ShortValue::new();
    write!(value, "{number}").expect("a short value holds any counter");
    value
}
