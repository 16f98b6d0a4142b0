//! Counters: values that are 64-bit integers in decimal text, which `Table::add` changes in place.

use std::io::Write as _;
use std::path::Path;

use crate::tree::{OldValue, ShortValue};
use crate::{Error, Result};

/// The length of the longest, which is `i64::MIN`.
pub const MAX_LEN: u8 = 20;

/// The sum of `amount` and the counter `old`, in the database at `path`. A missing one counts as 0.
pub fn add(path: &Path, old: OldValue<'_>, amount: i64) -> Result<i64> {
    let number = match old {
        OldValue::Absent => Some(0),
        OldValue::Inline(bytes) => str::from_utf8(bytes).ok().and_then(|text| text.parse::<i64>().ok()),
        OldValue::Overflow => None,
    };
    let Some(number) = number else {
        let reason = "cannot add: the value is not a 64-bit decimal integer; put a number there first";
        return Err(Error::invalid(path, reason));
    };
    number.checked_add(amount).ok_or_else(|| {
        Error::invalid(path, format!("cannot add: {number} + {amount} overflows a 64-bit integer"))
    })
}

pub fn to_value(number: i64) -> ShortValue {
    let mut value = ShortValue::new();
    write!(value, "{number}").expect("a short value holds any counter");
    value
}
