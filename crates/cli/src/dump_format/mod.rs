//! The text format of LMDB's `mdb_dump` and Berkeley DB's `db_dump`. Each table is a section:
//!
//! ```text
//! VERSION=3
//! format=bytevalue      or "print": ASCII as it is, other bytes as \ and two hex digits
//! database=jobs         absent for a file's one unnamed database
//! type=btree
//! HEADER=END
//!  6b6579               a key, after one space
//!  76616c7565           its value
//! DATA=END
//! ```

mod lmdb;
pub mod order;
pub mod read;
pub mod write;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Hex,
    Printable,
}
