//! Removing expired keys from tables, by an index of their deadlines.
//!
//! ```text
//! row:  the deadline u64, a hash of the key u64  ->  the key, with its table's prefix
//! ```
//!
//! Rules:
//! 1. The commit that gives a key a deadline puts its row. Nothing else that changes the key touches the index, so a
//!    row may be *stale*.
//! 2. A *sweep* removes the rows that are due, with the keys that still have those deadlines. Readers never depend on it.
//! 3. A *revision* goes round the index and removes stale rows. It goes from late deadlines to early ones, so that new
//!    rows cannot keep it from coming round.
//! 4. Writers do both, in proportion to the rows that they put or make stale. So the index is bounded by the keys that
//!    have deadlines. A writer that finds another at the same batch leaves it to that one.

use std::hash::Hasher;

use smallvec::SmallVec;

use super::clock::AT_ONCE;
use super::commit::{self, Installed, Request};
use super::engine::Engine;
use super::keys::{FullKey, PREFIX};
use super::kind::Kind;
use super::{Db, Snapshot, Table, Transaction, catalog};
use crate::log::Lsn;
use crate::os::sync::SECOND;
use crate::tree::features::DEADLINES;
use crate::tree::{Change, Deadline, Write};
use crate::{Error, Result};

/// One commit looks at so many rows.
const BATCH: usize = 32;
/// The writer of one row in so many helps, with at most so many batches of each kind.
const HELP_EVERY: u64 = 64;
const BATCHES_PER_HELP: usize = 8;
/// A revision goes on while one row in so many is stale.
const WORTHWHILE_SHARE: usize = 4;
/// Writers sweep only what the supervisor has left for so long.
const OVERDUE: u64 = 2 * SECOND;
/// The row whose value is the key before which the revision goes on. It sorts before all others.
const REVISION: &[u8] = b"";
const FIRST_ROW: &[u8] = &[0];

type RowKey = [u8; 16];

fn row_key(deadline: Deadline, key: &[u8]) -> RowKey {
    let mut hasher = siphasher::sip::SipHasher13::new();
    hasher.write(key);
    (u128::from(deadline.0) << 64 | u128::from(hasher.finish())).to_be_bytes()
}

/// That of a row which is too short is long past.
fn deadline_of(row: &[u8]) -> Deadline {
    Deadline(row.first_chunk().map_or(0, |bytes| u64::from_be_bytes(*bytes)))
}

/// [`commit::install`], for a request that gives some keys deadlines.
pub fn install(engine: &Engine, request: &Request<'_>) -> Result<Installed> {
    commit::admit(engine)?;
    let (installed, rows) = with_index_rows(engine, request.writes, |writes, first_deadline| {
        let installed = commit::install(engine, &Request { writes, first_deadline, ..*request })?;
        Ok((installed, writes.len() - request.writes.len()))
    })?;
    help(request.tables, rows as u64, installed.position());
    Ok(installed)
}

/// Rule 1: gives `write` the `writes` with their rows, and the first deadline that must be swept.
pub fn with_index_rows<T>(
    engine: &Engine,
    writes: &[Write<'_>],
    write: impl FnOnce(&[Write<'_>], Deadline) -> Result<T>,
) -> Result<T> {
    engine.access()?.pages().enable_features(DEADLINES)?;
    engine.alarms.note_deadlines();
    let (prefix, mut first_deadline) = (Kind::Deadlines.prefix(0, ""), Deadline::NEVER);
    let mut rows = SmallVec::<[([u8; PREFIX + size_of::<RowKey>()], &[u8]); 2]>::new();
    for Write { key, change } in writes {
        let Change::PutUntil(_, deadline) = *change else { continue };
        match Kind::of_key(key) {
            Some(Kind::Table) => {
                let mut row = [0; _];
                row[..PREFIX].copy_from_slice(&prefix.to_be_bytes());
                row[PREFIX..].copy_from_slice(&row_key(deadline, key));
                rows.push((row, key));
            }
            // It has an index of its own.
            Some(Kind::Cache) => {}
            // A lease is never swept.
            _ => continue,
        }
        first_deadline = first_deadline.min(deadline);
    }
    rows.sort_unstable();
    rows.dedup_by_key(|(row, _)| *row);
    let puts = rows.iter().map(|(row, key)| Write { key: row, change: Change::Put(key) });
    write(&writes.iter().copied().chain(puts).collect::<SmallVec<[_; 4]>>(), first_deadline)
}

/// Rule 4, for the commit to `tables` at `position`, which has put or made stale so many `rows`.
#[cold]
pub fn help(tables: &[(&Table, bool)], rows: u64, position: Lsn) {
    let Some((table, _)) = tables.iter().find(|(table, _)| table.kind() == Kind::Table) else { return };
    // Rounded by chance, so that no count need outlast a process.
    let chance = siphasher::sip::SipHasher13::new().hash(&position.0.to_le_bytes()) % HELP_EVERY;
    match (0..(rows + chance) / HELP_EVERY).try_for_each(|_| Index::of(table.db())?.help()) {
        Ok(()) | Err(Error::Conflict) => {}
        Err(Error::WouldBlock) => {
            table.db().engine().into_iter().for_each(|engine| engine.chores.start_revision())
        }
        Err(error) => tracing::debug!(%error, "a commit could not help to remove expired keys"),
    }
}

pub struct Index<'d> {
    db: &'d Db,
    engine: &'d Engine,
    rows: Table,
}

/// What one batch of a revision came to.
struct Revised {
    stale: usize,
    has_come_round: bool,
}

impl<'d> Index<'d> {
    /// The first round may have been under way.
    pub const ROUNDS_FOR_ALL: u32 = 2;

    pub fn of(db: &'d Db) -> Result<Self> {
        Ok(Self { db, engine: db.engine()?, rows: Table::new(db, Kind::Deadlines, "") })
    }

    /// For the supervisor. Returns the first deadline that is left.
    pub fn sweep_a_batch(&self) -> Result<Deadline> {
        let now = self.engine.clock.now();
        match self.sweep(now) {
            Err(Error::Conflict) => Ok(AT_ONCE),
            next => Ok(next?.unwrap_or(Deadline::NEVER)),
        }
    }

    /// True if the revision has come round.
    pub fn revise_a_batch(&self) -> Result<bool> {
        match self.revise() {
            Err(Error::Conflict) => Ok(false),
            revised => Ok(revised?.has_come_round),
        }
    }

    /// Rule 4.
    fn help(&self) -> Result<()> {
        self.sweep_briefly(Deadline(self.engine.clock.now().0.saturating_sub(OVERDUE)))?;
        for _ in 0..BATCHES_PER_HELP {
            if self.revise()?.stale < BATCH / WORTHWHILE_SHARE {
                break;
            }
        }
        Ok(())
    }

    /// Removes all that has expired, and every stale row.
    pub fn clean(&self) -> Result<()> {
        let (now, mut rounds) = (self.engine.clock.now(), 0);
        while self.sweep_a_batch()? <= now {
            self.expect_no_interrupt()?;
        }
        while rounds < Self::ROUNDS_FOR_ALL {
            rounds += u32::from(self.revise_a_batch()?);
            self.expect_no_interrupt()?;
        }
        Ok(())
    }

    /// Sweeps a few batches of what was due at `time`.
    fn sweep_briefly(&self, time: Deadline) -> Result<()> {
        for _ in 0..BATCHES_PER_HELP {
            if self.sweep(time)?.is_none_or(|next| next > time) {
                break;
            }
        }
        Ok(())
    }

    fn expect_no_interrupt(&self) -> Result<()> {
        if self.engine.region.is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Sweeps a batch of what was due at `time`, and returns the first deadline that is left.
    fn sweep(&self, time: Deadline) -> Result<Option<Deadline>> {
        self.attempt(|transaction| {
            let mut last_table = None;
            for (count, entry) in transaction.snapshot().range(&self.rows, FIRST_ROW..).enumerate() {
                let (row, key) = entry?;
                let deadline = deadline_of(&row);
                if count == BATCH || !self.engine.clock.has_passed(deadline, time) {
                    return Ok(Some(deadline));
                }
                if transaction.stored_deadline(&key)? == Some(deadline) {
                    let table = self.table_of(transaction.snapshot(), &key, &mut last_table)?;
                    transaction.expire(table, &key[PREFIX..])?;
                }
                self.remove_row(transaction, &row)?;
            }
            Ok(None)
        })
    }

    /// The table of a stored `key`, which is likely to be the `last`.
    fn table_of<'t>(
        &self,
        snapshot: &Snapshot,
        key: &[u8],
        last: &'t mut Option<Table>,
    ) -> Result<&'t Table> {
        let prefix = key.first_chunk().map_or(catalog::CATALOG, |prefix| u64::from_be_bytes(*prefix));
        let table = match last.take().filter(|table| table.id() == prefix) {
            Some(table) => table,
            None => {
                let unlisted = || Error::damaged(self.engine.path(), 0, "a key belongs to no table");
                Table::new(self.db, Kind::Table, &catalog::name_of(snapshot, prefix)?.ok_or_else(unlisted)?)
            }
        };
        Ok(last.insert(table))
    }

    fn revise(&self) -> Result<Revised> {
        self.attempt(|transaction| {
            let snapshot = transaction.snapshot().clone();
            let from = snapshot.get(&self.rows, REVISION)?;
            let rows = snapshot.range(&self.rows, FIRST_ROW..from.as_deref().unwrap_or(&[u8::MAX]));
            let rows: Vec<_> = rows.rev().take(BATCH).collect::<Result<_>>()?;
            let mut revised = Revised { stale: 0, has_come_round: rows.len() < BATCH };
            for (row, key) in &rows {
                // The key is not validated: whoever gives it this deadline again also puts this row again.
                if snapshot.stored_deadline(key)? != Some(deadline_of(row)) {
                    self.remove_row(transaction, row)?;
                    revised.stale += 1;
                }
            }
            match rows.last() {
                Some((last, _)) if !revised.has_come_round => transaction.put(&self.rows, REVISION, last)?,
                _ if from.is_some() => transaction.delete(&self.rows, REVISION)?,
                _ => {}
            }
            Ok(revised)
        })
    }

    fn remove_row(&self, transaction: &mut Transaction, row: &[u8]) -> Result<()> {
        transaction.contains_key(&self.rows, row)?;
        transaction.delete(&self.rows, row)
    }

    /// A conflict means that a row of the batch has been dealt with, or has gone stale.
    fn attempt<T>(&self, work: impl FnOnce(&mut Transaction) -> Result<T>) -> Result<T> {
        let mut transaction = Transaction::internal(self.db)?;
        transaction.use_reserve();
        let value = work(&mut transaction)?;
        // A reader of our tombstone would not wait for the `Durable` put that it hides.
        transaction.wait_for_reads()?;
        transaction.end()?.without_waiting(self.engine).map(|()| value)
    }

    /// Says which keys of `snapshot`, which judges no deadline, would never be swept.
    pub fn check(&self, snapshot: &Snapshot, problems: &mut Vec<String>) -> Result<()> {
        for name in snapshot.tables()? {
            let table = Table::new(self.db, Kind::Table, &name);
            let (mut entries, mut key, mut unindexed) = (snapshot.iter(&table), FullKey::new(), 0u64);
            while let Some((users_key, _)) = entries.next_key()? {
                key.clear();
                table.full_key(users_key, &mut key)?;
                let deadline = entries.deadline();
                if deadline != Deadline::NEVER
                    && !snapshot.contains_key(&self.rows, row_key(deadline, &key))?
                {
                    unindexed += 1;
                }
            }
            self.expect_no_interrupt()?;
            if unindexed > 0 {
                let path = self.engine.path().display();
                problems.push(format!(
                    "{path}: {unindexed} keys of the table {name:?} are not in the index of deadlines"
                ));
            }
        }
        Ok(())
    }
}
