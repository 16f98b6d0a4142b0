//! What the library's own commits ask of a transaction.

#[cfg(feature = "async")]
use std::sync::Arc;

use super::{Terms, Transaction};
use crate::Result;
use crate::store::keys::FullKey;
use crate::store::reads::{ReadSet, Reads};
use crate::store::retries::Retries;
use crate::store::target::Length;
use crate::store::{Db, Ended, Sight, Snapshot, Table};
use crate::tree::Deadline;

impl Transaction {
    /// One that sees what has expired, and asks for no sync unless it is given a durability.
    pub(crate) fn internal(db: &Db) -> Result<Self> {
        Self::begin(db, Sight::Hasty, Reads::new(ReadSet::EMPTY, true), Terms::default())
    }

    /// A handle that reads as this one would now, and whose reads count as this one's.
    #[cfg(feature = "async")]
    pub(crate) fn reader(&self) -> Self {
        Self {
            snapshot: self.snapshot.clone(),
            writes: Arc::clone(&self.writes),
            with_sums: Default::default(),
            reads: Arc::clone(&self.reads),
            late_steps: self.late_steps.clone(),
            terms: Terms::default(),
        }
    }

    /// What is read through this is not validated.
    pub(crate) fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// For one whose reads a latch keeps from changing.
    pub(crate) fn skip_validation(&self) {
        self.reads.seen().set.spans.clear();
    }

    /// Has the commit conflict unless it comes before `deadline`.
    pub(crate) fn commit_before(&self, deadline: Deadline) {
        self.reads.note_live_until(deadline);
    }

    /// For one that leads to space being freed, and so must work on a full disk.
    pub(crate) fn use_reserve(&mut self) {
        self.terms.uses_reserve = true;
    }

    /// Has the commit wake a consumer of the queue with this prefix.
    pub(crate) fn wake_consumer(&mut self, queue: u64) {
        if !self.terms.queues.contains(&queue) {
            self.terms.queues.push(queue);
        }
    }

    /// Has the commit end in `ClaimLost` unless `key` has a value by then, apart from what the transaction writes.
    pub(crate) fn require_claim(&mut self, table: &Table, key: &[u8]) -> Result<()> {
        let mut full = FullKey::new();
        self.full_key(table, key, &mut full)?;
        self.late_steps.claims.push(full.to_vec());
        Ok(())
    }

    /// The value of `key`, with its deadline.
    pub(crate) fn get_with_deadline(&self, table: &Table, key: &[u8]) -> Result<Option<(Vec<u8>, Deadline)>> {
        let mut value = Vec::new();
        let found = self.read(table, key, &mut value)?;
        Ok(found.len.map(|_| (value, found.deadline)))
    }

    /// That of a key which has its prefix, if it has a value.
    pub(in crate::store) fn stored_deadline(&self, key: &[u8]) -> Result<Option<Deadline>> {
        self.read_stored(key, &mut Length::default()).map(|found| found.len.map(|_| found.deadline))
    }

    /// Deletes a key whose deadline has passed. The transaction deletes no other key of a table.
    pub(in crate::store) fn expire(&mut self, table: &Table, key: &[u8]) -> Result<()> {
        self.terms.is_sweep = true;
        self.delete(table, key)
    }

    /// Waits now, even inside `pipelined`, until what it has read is on disk.
    pub(in crate::store) fn wait_for_reads(&self) -> Result<()> {
        let end = self.reads.seen().deferred_sync.unwrap_or_default();
        let engine = self.snapshot.engine()?;
        engine.tree.log.flush(engine.access()?.client, end)
    }

    /// Commits, and leaves the wait to the caller.
    pub(crate) fn end(self) -> Result<Ended> {
        let db = self.snapshot.db().clone();
        self.install(true, &mut Retries::new(db.engine()?))
    }
}
