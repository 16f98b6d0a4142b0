//! A snapshot, read as the one commit that would make it from an empty database.
//!
//! Rules:
//! 1. Each table comes once, with its keys in order.
//! 2. Nothing is given out before all that it rests on is durable.
//! 3. A call that fails has changed nothing, and can be made again.

use std::collections::VecDeque;
use std::ops::Bound::{Excluded, Unbounded};

use super::entry::Entry;
use super::position::Mark;
use crate::Result;
use crate::store::{CEILING, Db, Kind, Sight, Snapshot, Table, catalog};
use crate::tree::Purpose;

/// One call reads about so many bytes.
const CHUNK: usize = 1 << 20;

/// A snapshot that is being read.
pub struct Base {
    snapshot: Snapshot,
    mark: Mark,
    tables: VecDeque<Table>,
    /// The last that has been given out, of the first of those.
    last_key: Option<Vec<u8>>,
}

impl Base {
    /// Of everything.
    pub fn take(db: &Db) -> Result<Self> {
        Self::of(db, |_, _| true)
    }

    pub(super) fn of(db: &Db, is_wanted: impl Fn(Kind, &str) -> bool) -> Result<Self> {
        let (snapshot, mut tables) = (Snapshot::new(db, Purpose::Reading, Sight::Hasty)?, VecDeque::new());
        // Only now, so that no commit in it has a later time.
        let mark = Mark { offset: snapshot.position().0, time: db.engine()?.clock.now().0 };
        for kind in Kind::NAMED.into_iter().chain([Kind::Locks]) {
            let names = if kind.is_named() { catalog::names(&snapshot, kind)? } else { vec![String::new()] };
            tables.extend(
                names.iter().filter(|name| is_wanted(kind, name)).map(|name| Table::new(db, kind, name)),
            );
        }
        db.sync().map(|()| Self { snapshot, mark, tables, last_key: None })
    }

    /// It holds every commit up to here.
    pub fn mark(&self) -> Mark {
        self.mark
    }

    /// See [`More`](super::More).
    pub fn more(&mut self, out: &mut Vec<u8>) -> Result<bool> {
        let (Some(table), start) = (self.tables.front(), out.len()) else { return Ok(false) };
        // A large commit before the snapshot may have been committed after it.
        let read = self.read(table, out).and_then(|last_key| table.db().sync().map(|()| last_key));
        self.last_key = read.inspect_err(|_| out.truncate(start))?;
        if self.last_key.is_none() {
            self.tables.pop_front();
        }
        Ok(true)
    }

    /// Returns the last key, unless the table has ended.
    fn read(&self, table: &Table, out: &mut Vec<u8>) -> Result<Option<Vec<u8>>> {
        let (kind, enough) = (table.kind(), out.len() + CHUNK);
        let mut entries = match &self.last_key {
            Some(last) => self.snapshot.range(table, (Excluded(last), Unbounded)),
            None => {
                Entry::Select(kind, table.name()).append_to(out);
                if kind.is_named() {
                    Entry::Create.append_to(out);
                }
                self.snapshot.prefix(table, if kind.is_named() { &[] } else { CEILING })
            }
        };
        while let Some((key, value, deadline)) = entries.next_with_deadline()? {
            // In a queue or a cache, other rows count on one that has expired.
            if kind != Kind::Table || !self.snapshot.has_expired(deadline) {
                Entry::Put { key, value, deadline }.append_to(out);
            }
            if out.len() >= enough {
                return Ok(Some(key.into()));
            }
        }
        Ok(None)
    }
}
