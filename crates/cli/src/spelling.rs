//! Arguments that name a key, a value or a table. No argument can hold a zero byte, so there are
//! flags for spelling one as the commands print it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::database::check_table_name;
use crate::escape;
use crate::failure::{Failure, Result};
use crate::typed_keys::Keys;

/// The table of a command whose arguments are also keys or values.
#[derive(clap::Args)]
pub struct Spelling {
    /// The table
    #[arg(long, value_name = "NAME", default_value = "main")]
    table: String,
    /// Read keys, values and the table's name with the escapes that scan prints: \\ \t \n \r \xNN
    #[arg(long)]
    escaped: bool,
    /// Read keys and values as hexadecimal, as in scan's "key_hex"
    #[arg(long)]
    hex: bool,
    /// The format of the table's keys
    #[arg(long, value_name = "FORMAT", default_value = "bytes")]
    pub keys: Keys,
}

impl Spelling {
    pub fn table(&self) -> Result<String> {
        table_name(&self.table, self.escaped)
    }

    /// The key that an argument stands for.
    pub fn key(&self, argument: &OsStr) -> Result<Vec<u8>> {
        match self.keys {
            Keys::Bytes => self.bytes(argument),
            typed => typed.parse(argument.as_bytes()).map_err(Failure::new),
        }
    }

    /// The key or value that an argument stands for.
    pub fn bytes(&self, argument: &OsStr) -> Result<Vec<u8>> {
        match argument.as_bytes() {
            digits if self.hex => hex::decode(digits).map_err(|_| {
                Failure::new(format!("--hex: {} is not pairs of hexadecimal digits", escape::quoted(digits)))
            }),
            text if self.escaped => unescape(text),
            bytes => Ok(bytes.into()),
        }
    }

    /// What to add when a key is not found that looks copied from `scan`.
    pub fn hint(&self, key: &[u8]) -> &'static str {
        let has_escapes = !self.escaped && !self.hex && key.contains(&b'\\') && unescape(key).is_ok();
        if has_escapes { "; to name a key as scan prints it, add --escaped" } else { "" }
    }
}

/// The same for a command that takes no keys as arguments.
#[derive(clap::Args)]
pub struct TableSpelling {
    /// Read the name after --table, and nothing else, with the escapes \\ \t \n \r \xNN
    #[arg(long, requires = "table")]
    escaped: bool,
}

impl TableSpelling {
    pub fn table(&self, argument: &str) -> Result<String> {
        table_name(argument, self.escaped)
    }
}

fn table_name(argument: &str, escaped: bool) -> Result<String> {
    let name = if escaped { unescape(argument.as_bytes())? } else { argument.into() };
    check_table_name(name).map_err(|cause| Failure::new(cause).within("--table"))
}

/// Undoes [`escape::reversible`].
fn unescape(text: &[u8]) -> Result<Vec<u8>> {
    let bad = || {
        let text = String::from_utf8_lossy(text);
        Failure::new(format!(r"--escaped: a backslash in {text} starts none of \\, \t, \n, \r and \xNN"))
    };
    let (mut bytes, mut rest) = (Vec::new(), text);
    loop {
        let (byte, length) = match *rest {
            [] => return Ok(bytes),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b'x', high, low, ..] => (escape::unhex(high, low).ok_or_else(bad)?, 4),
            [b'\\', ..] => return Err(bad()),
            [byte, ..] => (byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}
