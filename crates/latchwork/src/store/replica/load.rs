//! Filling a new replica from a base, with the commits that follow it merged in. So each page is written once and in
//! order, where replaying those afterwards would read and write most pages again.

use std::collections::BTreeSet;

use super::batch::{Batch, Touched};
use super::{commit_batch, table_to_write};
use crate::Result;
use crate::store::history::{Decoder, Entry, More, malformed};
use crate::store::keys::PREFIX;
use crate::store::{Db, Table};
use crate::tree::{Change, Deadline};

const BATCH_SIZE: usize = 4 << 20;

struct Loading<'l> {
    db: &'l Db,
    batch: Batch,
    /// In key order, one for each key; and the first of them that the base's current table has not passed.
    later: &'l Batch,
    next: usize,
}

impl Loading<'_> {
    #[inline]
    fn put(&mut self, prefix: u64, key: &[u8], value: &[u8], deadline: Deadline) -> Result<()> {
        self.batch.write(prefix, key, Some(value), deadline);
        if self.batch.size() >= BATCH_SIZE { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<()> {
        commit_batch(self.db, &mut self.batch, Touched::new(), true)
    }

    /// The next of the later writes: its prefix, its key and its change.
    #[inline]
    fn peek(later: &Batch, index: usize) -> Option<(u64, &[u8], Change<'_>)> {
        let write = later.get(index)?;
        let (prefix, key) = write.key.split_first_chunk::<PREFIX>()?;
        Some((u64::from_be_bytes(*prefix), key, write.change))
    }

    /// Takes the later writes under `prefix`, up to the key `last` if there is one. True if one of them is of that key.
    #[inline]
    fn take_later(&mut self, prefix: u64, last: Option<&[u8]>) -> Result<bool> {
        while let Some((_, key, change)) = Self::peek(self.later, self.next)
            .filter(|&(of, key, _)| of == prefix && last.is_none_or(|last| key <= last))
        {
            self.next += 1;
            if let Change::Put(value) | Change::PutUntil(value, _) = change {
                self.put(prefix, key, value, change.deadline())?;
            }
            if last == Some(key) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Writes what `base` gives to the empty `db`, as the `later` writes leave it. It takes many commits.
pub fn load(db: &Db, base: &mut More<'_>, later: &mut Batch) -> Result<()> {
    later.sort();
    let mut loading = Loading { db, batch: Batch::default(), later, next: 0 };
    let (mut decoder, mut current, mut merged) = (Decoder::default(), None::<Table>, BTreeSet::new());
    while let Some(entry) = decoder.next(db.path(), base)? {
        match (entry, &current) {
            (Entry::Select(kind, name), last) => {
                last.iter().try_for_each(|last| loading.take_later(last.id(), None).map(drop))?;
                let prefix = current.insert(table_to_write(db, kind, name)?).id();
                loading.next = later.position_of(prefix);
                merged.insert(prefix);
            }
            (Entry::Create, Some(table)) => loading.batch.list(table, true),
            (Entry::Put { key, value, deadline }, Some(table)) => {
                if !loading.take_later(table.id(), Some(key))? {
                    loading.put(table.id(), key, value, deadline)?;
                }
            }
            _ => return Err(malformed(db.path())),
        }
    }
    current.iter().try_for_each(|last| loading.take_later(last.id(), None).map(drop))?;
    // What the base has no table for, which includes the catalog's new entries.
    loading.next = 0;
    while let Some((prefix, ..)) = Loading::peek(later, loading.next) {
        if merged.contains(&prefix) {
            loading.next = later.position_of(prefix + 1);
        } else {
            loading.take_later(prefix, None)?;
        }
    }
    loading.commit()
}
