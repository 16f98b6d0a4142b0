//! Moves the entries of a file into a database: all of them, or none if the file is bad.
//!
//! Rules:
//! 1. A file is read to its end before anything is written. A pipe cannot be, so a failure says
//!    how many entries were stored, and those are always the first.
//! 2. Entries are committed in batches of bounded size, so memory stays flat and other writers
//!    get their turns.
//! 3. What is reported as stored has been synced.

use latchwork::{Db, Durability, Table, Transaction};

use crate::database::{Database, check_sizes};
use crate::failure::{Failure, Kind, Result};
use crate::input::source::{Bytes, Source};
use crate::units;

const BATCH_SIZE: usize = 4 << 20;
/// What a waiting write takes in memory, beside its key and value.
const ENTRY_OVERHEAD: usize = 100;

/// Calls `read` for each pass over `source`, and returns what the last gave and the number of
/// entries stored. `noun` is what the input calls an entry.
pub fn run<T>(
    database: &Database,
    source: &Source,
    noun: &str,
    mut read: impl FnMut(Bytes, &mut Sink) -> Result<T>,
) -> Result<(T, u64)> {
    let mut sink = Sink {
        database,
        checking: true,
        db: None,
        table_name: String::new(),
        batch: None,
        stored: 0,
        failed: false,
    };
    // A path that is not a database is refused before a long check, but none is made before it.
    if database.path.read_dir().map_or(database.path.exists(), |mut list| list.next().is_some()) {
        sink.db()?;
    }
    let mut passes = || {
        if source.can_be_read_twice() {
            read(source.pass("checking")?, &mut sink)?;
        }
        sink.checking = false;
        let outcome = read(source.pass("storing")?, &mut sink)?;
        sink.writing(Sink::commit)?;
        sink.writing(Sink::db)?;
        Ok::<_, Failure>(outcome)
    };
    let outcome = passes().map_err(|failure| match sink.failed {
        true => failure,
        false => failure.within(&source.name),
    });
    let stored = sink.stored;
    let first = units::counted(stored, noun);
    if let Err(error) = sink.close() {
        let failure = outcome.err().unwrap_or(error.into());
        return Err(match stored {
            0 => failure,
            _ => failure.leaving(format!("the first {first} may not all be on disk")),
        });
    }
    outcome.map(|outcome| (outcome, stored)).map_err(|failure| match (failure.kind, stored) {
        (Kind::OutcomeUnknown, _) => failure.leaving(format!("at least {first} stored")),
        (_, 0) if source.can_be_read_twice() => failure.leaving("nothing was stored"),
        (_, 0) => failure.leaving(format!("{first} stored")),
        _ => failure.leaving(format!("{first} stored, from the start of the input")),
    })
}

/// Takes the entries of one pass.
pub struct Sink<'a> {
    database: &'a Database,
    checking: bool,
    db: Option<Db>,
    table_name: String,
    batch: Option<Batch>,
    stored: u64,
    /// The failure is the database's, not the input's.
    failed: bool,
}

struct Batch {
    transaction: Transaction,
    table: Table,
    entries: u64,
    size: usize,
}

impl Sink<'_> {
    /// Whether this is the pass that stores nothing.
    pub fn is_checking(&self) -> bool {
        self.checking
    }

    /// Directs the entries that follow to a table.
    pub fn select(&mut self, table: &str) -> Result<()> {
        self.writing(Self::commit)?;
        self.table_name = table.into();
        Ok(())
    }

    /// Has the selected table listed even if it gets no entries.
    pub fn create_table(&mut self) -> Result<()> {
        if !self.checking {
            self.writing(|sink| Ok(sink.db()?.create_table(&sink.table_name)?))?;
        }
        Ok(())
    }

    pub fn put(&mut self, line: u64, key: &[u8], value: &[u8]) -> Result<()> {
        check_sizes(key, value).map_err(|cause| Failure::at_line(line, cause))?;
        if self.checking {
            return Ok(());
        }
        self.writing(|sink| sink.add_to_batch(key, value))
    }

    /// Runs a step whose failure is no fault of the input.
    pub fn writing<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        step(self).inspect_err(|_| self.failed = true)
    }

    fn db(&mut self) -> Result<Db> {
        match &self.db {
            Some(db) => Ok(db.clone()),
            None => Ok(self.db.insert(self.database.open_or_create()?).clone()),
        }
    }

    fn add_to_batch(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let batch = match &mut self.batch {
            Some(batch) => batch,
            None => {
                let db = self.db()?;
                let table = db.table(&self.table_name)?;
                let mut transaction = db.begin()?;
                transaction.set_durability(Durability::Relaxed);
                self.batch.insert(Batch { transaction, table, entries: 0, size: 0 })
            }
        };
        batch.transaction.put(&batch.table, key, value)?;
        batch.entries += 1;
        batch.size += key.len() + value.len() + ENTRY_OVERHEAD;
        if batch.size >= BATCH_SIZE {
            self.commit()?;
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        if let Some(batch) = self.batch.take() {
            // The batch has read nothing, so it cannot conflict.
            batch.transaction.commit()?;
            self.stored += batch.entries;
        }
        Ok(())
    }

    /// Drops the unfinished batch, and syncs the rest.
    fn close(mut self) -> latchwork::Result<()> {
        self.batch = None;
        self.db.map_or(Ok(()), Db::close)
    }
}
