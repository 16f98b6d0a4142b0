//! Writes the parts of a dump.

use super::Form;
use crate::escape;

pub const FOOTER: &[u8] = b"DATA=END\n";

/// The `mapsize` that lets `mdb_load` hold this much, or None if its default of 1 MiB will do.
/// `db_load` refuses the keyword, so it is written only when needed.
pub fn map_size(tables: u64, entries: u64, bytes: u64) -> Option<u64> {
    // Pages may be half full, and a value just past a page's room takes twice its size.
    let estimate = 4 * (bytes + 16 * entries) + (32 << 10) * tables;
    (estimate > 512 << 10).then(|| (estimate + (64 << 20)).next_power_of_two())
}

pub fn header(table: Option<&str>, form: Form, map_size: Option<u64>, out: &mut Vec<u8>) {
    out.extend_from_slice(match form {
        Form::Hex => b"VERSION=3\nformat=bytevalue\n",
        Form::Printable => b"VERSION=3\nformat=print\n",
    });
    if let Some(table) = table {
        out.extend_from_slice(b"database=");
        // `mdb_load` takes the name as it stands, so only what must be is escaped.
        for c in table.chars() {
            let mut buffer = [0; 4];
            let bytes = c.encode_utf8(&mut buffer).as_bytes();
            if c == '\\' || escape::is_unsafe(c) {
                data(bytes, Form::Printable, out);
            } else {
                out.extend_from_slice(bytes);
            }
        }
        out.push(b'\n');
    }
    out.extend_from_slice(b"type=btree\n");
    if let Some(size) = map_size {
        out.extend_from_slice(format!("mapsize={size}\n").as_bytes());
    }
    out.extend_from_slice(b"HEADER=END\n");
}

/// Writes all or part of a key or value, without the space and line end around it.
pub fn data(bytes: &[u8], form: Form, out: &mut Vec<u8>) {
    if form == Form::Hex {
        return escape::hex(bytes, out);
    }
    for &byte in bytes {
        // A backslash is `\5c`, since `mdb_load` 0.9.24 misreads `\\` after another escape.
        if matches!(byte, b' '..=b'~') && byte != b'\\' {
            out.push(byte);
        } else {
            out.push(b'\\');
            out.extend_from_slice(&escape::hex_digits(byte));
        }
    }
}
