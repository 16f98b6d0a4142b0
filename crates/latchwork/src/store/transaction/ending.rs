//! Ending a transaction: its late steps, and the commit of its writes.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Transaction;
use crate::log::Lsn;
use crate::store::commit::{self, CONFLICTS, Installed, Request};
use crate::store::reads::{ReadSet, Reads};
use crate::store::retries::Retries;
use crate::store::target::Length;
use crate::store::{Durability, Ended, Sight, expiry};
use crate::tree::{Deadline, Write};
use crate::{Error, Result};

impl Transaction {
    /// Ends the transaction, with its writes or without. It leaves what it read with `retries`.
    pub(in crate::store) fn install(self, keep_writes: bool, retries: &mut Retries<'_>) -> Result<Ended> {
        self.install_in_place(keep_writes, retries)
    }

    /// Ends it, and waits for the disk. After `WouldBlock` it is as it was; after anything else it must be dropped.
    #[cfg(feature = "async")]
    pub(crate) fn end_in_place(&self, keep_writes: bool) -> Result<()> {
        /// An attempt validates and writes no more keys.
        const MOST_IN_ATTEMPT: usize = 256;
        let engine = self.snapshot.engine()?;
        if self.reads.seen().set.spans.len() + self.writes.len() + self.late_steps.adds.len()
            > MOST_IN_ATTEMPT
        {
            engine.region.may_block()?;
        }
        let before = engine.region.is_in_attempt().then(|| self.reads.seen().clone());
        let ended = self.install_in_place(keep_writes, &mut Retries::new(engine));
        if let (Err(Error::WouldBlock), Some(before)) = (&ended, before) {
            *self.reads.seen() = before;
        }
        ended?.wait(engine)
    }

    fn install_in_place(&self, keep_writes: bool, retries: &mut Retries<'_>) -> Result<Ended> {
        let (engine, durability) = (self.snapshot.engine()?, self.terms.durability);
        let mut sync_needed = self.take_reads(&mut retries.reads);
        let commit = match keep_writes {
            true if !self.late_steps.is_empty() => self.commit_with_late_steps(retries).map(Some),
            true if !self.writes.is_empty() => self.commit_writes(&retries.reads).map(Some),
            _ => Ok(None),
        };
        match commit {
            Err(Error::Conflict) if self.snapshot.sight() == Sight::Live => {
                engine.access()?.client.count(CONFLICTS)
            }
            Ok(None)
                if keep_writes && self.terms.has_deleted_range && durability == Some(Durability::Durable) =>
            {
                // Not just to the snapshot: a large commit's record may lie past its position.
                sync_needed = engine.tree.log.end();
            }
            _ => {}
        }
        Ok(Ended { commit: commit?, durability, sync_needed })
    }

    /// Returns the wait that was put off.
    fn take_reads(&self, into: &mut ReadSet) -> Lsn {
        let mut seen = self.reads.seen();
        // The commit may wait, and an iterator on another thread must not wait for the mutex meanwhile.
        let has_iterators = Arc::strong_count(&self.reads) > 1;
        *into =
            if has_iterators { seen.set.clone() } else { std::mem::replace(&mut seen.set, ReadSet::EMPTY) };
        seen.deferred_sync.take().unwrap_or_default()
    }

    /// Moves the transaction on to a new snapshot, if all that it read is the same there, and takes its late steps in that.
    fn commit_with_late_steps(&self, retries: &mut Retries<'_>) -> Result<Installed> {
        let (engine, own_reads) = (self.snapshot.engine()?, retries.reads.clone());
        loop {
            let reads = Reads::new(own_reads.clone(), true);
            let mut moved = Self::begin(self.snapshot.db(), Sight::Live, reads, self.terms.clone())?;
            commit::expect_unchanged(engine, &own_reads.spans, self.snapshot.position(), own_reads.until)?;
            moved.writes = Arc::clone(&self.writes);
            for claim in &self.late_steps.claims {
                moved.read_stored(claim, &mut Length::default())?.len.ok_or(Error::ClaimLost)?;
            }
            for (key, add) in self.late_steps.all_adds() {
                moved.add(&add.table, key, add.amount)?;
            }
            moved.take_reads(&mut retries.reads);
            match moved.commit_writes(&retries.reads) {
                Err(Error::Conflict) => retries.prepare_another()?,
                outcome => return outcome,
            }
        }
    }

    fn commit_writes(&self, reads: &ReadSet) -> Result<Installed> {
        let (engine, terms) = (self.snapshot.engine()?, &self.terms);
        if reads.spans.is_empty() {
            // There is nothing to validate, so the versions that it supersedes need not be kept for it.
            self.snapshot.end_if_unshared();
        }
        let writes = self.writes.iter().map(|written| Write { key: written.key(), change: written.change() });
        let tables = terms.tables.iter().map(|(table, is_put_in)| (table, *is_put_in));
        let request = Request {
            writes: &writes.collect::<SmallVec<[_; 4]>>(),
            tables: &tables.collect::<SmallVec<[_; 2]>>(),
            reads: &reads.spans,
            snapshot: self.snapshot.position(),
            until: reads.until,
            queues: &terms.queues,
            first_deadline: Deadline::NEVER,
            uses_reserve: terms.uses_reserve,
            is_sweep: terms.is_sweep,
            durability: terms.durability.unwrap_or(Durability::Relaxed),
        };
        match terms.has_deadlines {
            true => expiry::install(engine, &request),
            false => commit::install(engine, &request),
        }
    }
}
