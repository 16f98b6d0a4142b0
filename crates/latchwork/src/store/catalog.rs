//! The catalog: which tables exist.
//!
//! A table's prefix is a hash of its name, so using a table needs no look-up. The catalog is the
//! table with the prefix zero: its keys are prefixes, and its values are names. A table gets its
//! entry in the first commit that puts a key in it, and loses it when it is dropped.

use std::hash::Hasher;
use std::path::Path;

use super::keys::{self, PREFIX};
use super::{Iter, Snapshot, Table};
use crate::tree::{Access, Change, Write};
use crate::{Error, Result};

pub const CATALOG: u64 = 0;
const MAX_NAME_SIZE: usize = 255;

/// The prefix of the table `name`: from 1 to 2^63. The key of the hash is the database's secret.
pub fn table_id(identity: u64, name: &str) -> u64 {
    let mut hasher = siphasher::sip::SipHasher13::new_with_keys(identity, 0);
    hasher.write(name.as_bytes());
    (hasher.finish() >> 1) + 1
}

pub fn entry_key(table: u64) -> [u8; 2 * PREFIX] {
    (u128::from(CATALOG) << 64 | u128::from(table)).to_be_bytes()
}

/// A table's row in the catalog.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry<'t> {
    key: [u8; 2 * PREFIX],
    name: &'t str,
}

impl Entry<'_> {
    pub fn as_write(&self) -> Write<'_> {
        Write { key: &self.key, change: Change::Put(self.name.as_bytes()) }
    }
}

/// In key order.
pub fn entries_of<'t>(tables: impl Iterator<Item = &'t Table>) -> Vec<Entry<'t>> {
    let mut entries: Vec<_> =
        tables.map(|table| Entry { key: entry_key(table.id()), name: table.name() }).collect();
    entries.sort_unstable();
    entries
}

pub fn check_name(path: &Path, name: &str) -> Result<()> {
    match name.len() {
        0 => Err(Error::invalid(path, "the table's name is empty; give it one")),
        1..=MAX_NAME_SIZE => Ok(()),
        len => Err(Error::too_large(path, "the table's name", len, MAX_NAME_SIZE)),
    }
}

/// Whether the table `name`, with the prefix `table`, is in the catalog now. An entry that is still
/// provisional does not count, and writing it again does no harm.
pub fn is_listed(access: Access<'_>, table: u64, name: &str) -> Result<bool> {
    let Some(listed) = access.get_stamped(&entry_key(table))? else { return Ok(false) };
    if listed != name.as_bytes() {
        let other = String::from_utf8_lossy(&listed);
        return Err(Error::invalid(
            access.client.region.path(),
            format!("the table names {name:?} and {other:?} have the same hash; choose another name"),
        ));
    }
    Ok(true)
}

/// The names of the tables, in order.
pub fn names(snapshot: &Snapshot) -> Result<Vec<String>> {
    let entries = Iter::new(Ok(snapshot.clone()), keys::bounds(CATALOG, &..));
    let mut names = entries
        .map(|entry| Ok(String::from_utf8_lossy(&entry?.1).into()))
        .collect::<Result<Vec<String>>>()?;
    names.sort_unstable();
    Ok(names)
}
