//! The catalog: which tables, queues and caches exist.
//!
//! A table's prefix is a hash of its name, so using a table needs no look-up. The catalog is the
//! table with the prefix zero: its keys are prefixes, and its values are names. A table gets its
//! entry in the first commit that puts a key in it, and loses it when it is dropped. The rows of a queue or a
//! cache are a table of another [`Kind`].

use std::path::Path;

use super::commit::{self, Request};
use super::keys::{self, PREFIX};
use super::kind::Kind;
use super::{Iter, Snapshot, Table};
use crate::tree::{Access, Change, Write};
use crate::{Error, Result};

pub const CATALOG: u64 = 0;
const MAX_NAME_SIZE: usize = 255;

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
    let named = tables.filter(|table| table.kind().is_named());
    let mut entries: Vec<_> =
        named.map(|table| Entry { key: entry_key(table.id()), name: table.name() }).collect();
    entries.sort_unstable();
    entries
}

/// Lists `table` even if another kind has its name, as a copy must of two that were made at one moment.
pub fn list_unchecked(table: &Table) -> Result<()> {
    let (engine, entry) = (table.db().engine()?, Entry { key: entry_key(table.id()), name: table.name() });
    let installed = commit::install(engine, &Request::blind(&[entry.as_write()], &[], table.durability()))?;
    commit::make_durable(engine, installed, table.durability())
}

pub fn check_name(path: &Path, kind: Kind, name: &str) -> Result<()> {
    let noun = kind.noun();
    match name.len() {
        0 => Err(Error::invalid(path, format!("the {noun}'s name is empty; give it one"))),
        1..=MAX_NAME_SIZE => Ok(()),
        len => Err(Error::too_large(path, &format!("the {noun}'s name"), len, MAX_NAME_SIZE)),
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

/// Fails if anything but a `kind` is listed as `name`. Two that are made at once both come to be, and do each other no harm.
pub fn expect_no_other_kind(access: Access<'_>, kind: Kind, name: &str) -> Result<()> {
    for other in Kind::NAMED.into_iter().filter(|&other| other != kind) {
        if is_listed(access, other.prefix(access.tree.log.identity(), name), name)? {
            return Err(name_in_use(access.client.region.path(), name, other, kind));
        }
    }
    Ok(())
}

pub fn name_in_use(path: &Path, name: &str, by: Kind, wanted: Kind) -> Error {
    let (by, wanted) = (by.noun(), wanted.noun());
    Error::invalid(path, format!("{name:?} is in use as a {by}; give the {wanted} another name"))
}

/// The names of those of one `kind`, in order.
pub fn names(snapshot: &Snapshot, kind: Kind) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let [first, last] = kind.prefixes().map(u64::to_be_bytes);
    for entry in Iter::new(Ok(snapshot.clone()), keys::bounds(CATALOG, &(&first[..]..=&last[..]))) {
        names.push(String::from_utf8_lossy(&entry?.1).into());
    }
    names.sort_unstable();
    Ok(names)
}

/// The name that is listed with this `prefix`.
pub fn name_of(snapshot: &Snapshot, prefix: u64) -> Result<Option<String>> {
    let mut name = Vec::new();
    let found = snapshot.read(&entry_key(prefix), &mut name)?;
    Ok(found.len.map(|_| String::from_utf8_lossy(&name).into()))
}
