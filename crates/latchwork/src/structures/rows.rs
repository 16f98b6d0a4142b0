//! What all structures do with their rows: change them one client at a time, and read them as records.

use zerocopy::FromBytes;

use crate::latch::{Guard, Mode};
use crate::latch_order::STRUCTURE;
use crate::os::kill_point;
use crate::store::{Ended, Sight, commit};
use crate::tree::Purpose;
use crate::{Db, Error, Result, Snapshot, Table, Transaction};

pub fn latch(rows: &Table) -> Result<Guard<'_>> {
    let engine = rows.db().engine()?;
    // First, so that nobody waits behind us for a checkpoint.
    let client = commit::admit(engine)?.client;
    let held = engine.structures.latch_of(rows.id()).acquire(client, Mode::Exclusive, STRUCTURE)?;
    kill_point!("structure.latched");
    Ok(held)
}

/// Runs `work` in a transaction of the library's own, and commits, all under the latch of `rows`. It runs again only if
/// it has read a row that is changed without the latch.
pub fn serially<T>(rows: &Table, work: impl FnMut(&mut Transaction) -> Result<T>) -> Result<(T, Ended)> {
    commit_under(&latch(rows)?, rows, work)
}

/// The same, for one who holds the latch.
pub fn commit_under<T>(
    _held: &Guard<'_>,
    rows: &Table,
    mut work: impl FnMut(&mut Transaction) -> Result<T>,
) -> Result<(T, Ended)> {
    loop {
        let mut transaction = Transaction::internal(rows.db())?;
        let value = work(&mut transaction)?;
        match transaction.end() {
            Err(Error::Conflict) => {}
            ended => return Ok((value, ended?)),
        }
    }
}

/// [`serially`], for work that need not wait for what it read to be on disk, since its commit is its only effect.
pub fn hastily<T>(rows: &Table, work: impl FnMut(&mut Transaction) -> Result<T>) -> Result<T> {
    let (value, ended) = serially(rows, work)?;
    ended.without_waiting(rows.db().engine()?).map(|()| value)
}

/// [`serially`], with the durability of `rows`.
pub fn durably<T>(rows: &Table, mut work: impl FnMut(&mut Transaction) -> Result<T>) -> Result<T> {
    let (value, ended) = serially(rows, |transaction| {
        transaction.set_durability(rows.durability());
        work(transaction)
    })?;
    ended.wait(rows.db().engine()?).map(|()| value)
}

/// Runs `work`, which commits by itself, under the latch of `rows`. Its wait for the disk comes afterwards.
pub fn exclusively<T>(rows: &Table, work: impl FnOnce() -> Result<T>) -> Result<T> {
    rows.db().wait_at_end(|| latch(rows).and_then(|_held| work()))
}

/// The rows as they are stored now, though they may not be on disk.
pub fn glance(db: &Db) -> Result<Snapshot> {
    Snapshot::new(db, Purpose::Reading, Sight::Hasty)
}

pub fn parse<T: FromBytes>(rows: &Table, bytes: &[u8]) -> Result<T> {
    T::read_from_bytes(bytes).map_err(|_| damaged(rows, "has a row of the wrong length"))
}

/// The error for rows that disagree. They have no one place in the file.
#[cold]
pub fn damaged(rows: &Table, fault: &str) -> Error {
    Error::damaged(rows.db().path(), 0, format!("the {} {:?} {fault}", rows.kind().noun(), rows.name()))
}

pub fn ensure(rows: &Table, holds: bool, fault: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(damaged(rows, fault)) }
}
