//! Making a replica equal to a base, by writing only the differences. Both sides are read in key order, table by table.

use std::collections::BTreeSet;

use super::streamed::Stream;
use super::table_to_write;
use crate::Result;
use crate::store::history::{Decoder, Entry, More, malformed};
use crate::store::{Db, Iter, Kind, Sight, Snapshot, Table, catalog};
use crate::tree::{Deadline, Purpose};

/// One of the replica's tables, from its first key that the base has not passed.
struct Local {
    table: Table,
    entries: Iter,
    next: Option<(Vec<u8>, Vec<u8>, Deadline)>,
}

impl Local {
    fn new(snapshot: &Snapshot, table: Table) -> Result<Self> {
        let mut local = Self { entries: snapshot.iter(&table), table, next: None };
        local.advance().map(|()| local)
    }

    fn advance(&mut self) -> Result<()> {
        self.next = self
            .entries
            .next_with_deadline()?
            .map(|(key, value, deadline)| (key.into(), value.into(), deadline));
        Ok(())
    }

    fn write(
        &self,
        stream: &mut Stream<'_, '_>,
        key: &[u8],
        value: Option<&[u8]>,
        deadline: Deadline,
    ) -> Result<()> {
        stream.touched.entry(self.table.id()).or_insert_with(|| self.table.clone());
        stream.batch.write(self.table.id(), key, value, deadline);
        stream.keep_up()
    }

    /// Deletes its keys before `limit`, or all that are left.
    fn delete_before(&mut self, stream: &mut Stream<'_, '_>, limit: Option<&[u8]>) -> Result<()> {
        while let Some((key, ..)) =
            self.next.as_ref().filter(|(key, ..)| limit.is_none_or(|limit| &key[..] < limit))
        {
            self.write(stream, key, None, Deadline::NEVER)?;
            self.advance()?;
        }
        Ok(())
    }

    fn put(
        &mut self,
        stream: &mut Stream<'_, '_>,
        key: &[u8],
        value: &[u8],
        deadline: Deadline,
    ) -> Result<()> {
        self.delete_before(stream, Some(key))?;
        let old = self.next.take_if(|(old_key, ..)| old_key == key);
        if old.is_some() {
            self.advance()?;
        }
        match old {
            Some((_, old_value, old_deadline)) if old_value == value && old_deadline == deadline => Ok(()),
            _ => self.write(stream, key, Some(value), deadline),
        }
    }
}

/// Writes to `stream` what turns `db` into the base that `more` gives.
pub fn write_differences(db: &Db, stream: &mut Stream<'_, '_>, more: &mut More<'_>) -> Result<()> {
    let (snapshot, mut unseen) = (Snapshot::new(db, Purpose::Reading, Sight::Hasty)?, BTreeSet::new());
    for kind in Kind::NAMED {
        unseen.extend(catalog::names(&snapshot, kind)?.into_iter().map(|name| (kind, name)));
    }
    let (mut decoder, mut current) = (Decoder::default(), None::<Local>);
    while let Some(entry) = decoder.next(db.path(), more)? {
        match (entry, &mut current) {
            (Entry::Select(kind, name), last) => {
                last.iter_mut().try_for_each(|last| last.delete_before(stream, None))?;
                current = Some(Local::new(&snapshot, table_to_write(db, kind, name)?)?);
            }
            (Entry::Create, Some(Local { table, .. })) => {
                if !unseen.remove(&(table.kind(), table.name().into())) {
                    stream.batch.list(table, true);
                }
            }
            (Entry::Put { key, value, deadline }, Some(local)) => local.put(stream, key, value, deadline)?,
            _ => return Err(malformed(db.path())),
        }
    }
    current.iter_mut().try_for_each(|last| last.delete_before(stream, None))?;
    for (kind, name) in unseen {
        let table = Table::new(db, kind, &name);
        stream.batch.list(&table, false);
        Local::new(&snapshot, table)?.delete_before(stream, None)?;
    }
    Ok(())
}
