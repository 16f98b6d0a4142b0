//! The table of large commits in flight: how far each has got.
//!
//! Rules:
//! 1. An owner holds its entry's latch from before its status row is written until it can no longer
//!    change that row's outcome. So a commit that is not in the table has its outcome in its row, for good.
//! 2. A commit shows as `Ordering` before it reserves its position. So whoever has a position, or a
//!    snapshot, and then finds a commit `Writing`, is before that commit.
//! 3. Whoever gets an entry's latch may clear the entry. The table is thus only ever a short cut to the
//!    rows, and a death leaves nothing in it to repair.
//!
//! It touches only its own words.

use std::sync::atomic::Ordering::SeqCst;

use crate::Result;
use crate::latch::{Guard, Mode, RawLatch};
use crate::latch_order::LARGE_COMMIT;
use crate::log::{Lsn, SharedLog};
use crate::os::sync::AtomicU64;
use crate::shm::{CacheLine, Client, Region, Wait, shared_struct};
use crate::tree::page::cell::CommitId;

// The low bits of an entry's state. Above them is the commit's id. A vacant entry's state is zero.
const WRITING: u64 = 1;
const ORDERING: u64 = 2;
const VALIDATING: u64 = 3;
const COMMITTED: u64 = 4;
const PHASE_BITS: u32 = 3;
const PHASE: u64 = (1 << PHASE_BITS) - 1;

shared_struct! {
    /// Every access is `SeqCst`, or is followed by such a fence, and so is ordered against the log's
    /// reservations.
    struct Entry {
        latch: RawLatch,
        /// The latch's progress value.
        state: AtomicU64,
        /// These two are stored before the state that gives them a meaning, and read between two loads of it.
        position: AtomicU64,
        sync_needed: AtomicU64,
    }
}

shared_struct! {
    pub struct CommitTable {
        entries: [CacheLine<Entry>; CommitId::ENTRIES],
    }
}

/// A commit that counts.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Committed {
    /// The stamp that its versions get.
    pub position: Lsn,
    /// The position that must be durable before anyone acts on them.
    pub sync_needed: Lsn,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Phase {
    /// It has no position yet.
    Writing,
    /// It is taking its position, which lasts only as long as an append.
    Ordering,
    /// It has this position, and is checking what it read.
    Validating(Lsn),
    /// Its versions are being stamped.
    Committed(Committed),
}

fn state_of(id: CommitId, phase: u64) -> u64 {
    id.number() << PHASE_BITS | phase
}

impl CommitTable {
    /// Takes an entry for a new commit, which is `Writing`.
    pub fn claim<'a>(&'a self, client: Client<'a>, log: &SharedLog) -> Result<OwnEntry<'a>> {
        let mut wait = Wait::new(client, LARGE_COMMIT);
        loop {
            for index in
                (0..CommitId::ENTRIES).map(|step| (usize::from(client.id.0) + step) % CommitId::ENTRIES)
            {
                let entry = &*self.entries[index];
                if let Some(held) = entry.try_vacate(client)? {
                    // The last commit here has logged since it read the end, or else nothing bears its id.
                    let own = OwnEntry { id: CommitId::new(log.end(), index), entry, held };
                    own.publish(Phase::Writing);
                    return Ok(own);
                }
            }
            // Not for any one entry, whose commit may be of any size.
            if wait.nap()? {
                client.region.reaper().reap_some();
            }
        }
    }

    /// `None` if its owner has left.
    #[inline]
    pub fn phase_of(&self, id: CommitId) -> Option<Phase> {
        let entry = &self.entries[id.entry()];
        loop {
            // Pairs with the store in `OwnEntry::publish`.
            let state = entry.state.load(SeqCst);
            if state & !PHASE != state_of(id, 0) {
                return None;
            }
            let (position, sync_needed) = match state & PHASE {
                WRITING => return Some(Phase::Writing),
                ORDERING => return Some(Phase::Ordering),
                _ => (Lsn(entry.position.load(SeqCst)), Lsn(entry.sync_needed.load(SeqCst))),
            };
            if entry.state.load(SeqCst) == state {
                return match state & PHASE {
                    VALIDATING => Some(Phase::Validating(position)),
                    COMMITTED => Some(Phase::Committed(Committed { position, sync_needed })),
                    _ => None,
                };
            }
        }
    }

    #[inline]
    pub fn is_writing(&self, id: CommitId) -> bool {
        self.phase_of(id) == Some(Phase::Writing)
    }

    /// Waits for as long as the commit is in a phase that `is_awaited`, and its owner lives.
    #[cold]
    pub fn wait_while(
        &self,
        client: Client<'_>,
        id: CommitId,
        is_awaited: impl Fn(Phase) -> bool,
    ) -> Result<()> {
        let (entry, mut wait) = (&self.entries[id.entry()], Wait::new(client, LARGE_COMMIT));
        loop {
            // Before the phase, so that we never sleep on a later state than the one that we judged.
            let seen = entry.state.load(SeqCst);
            if !self.phase_of(id).is_some_and(&is_awaited) {
                return Ok(());
            }
            entry.latch.wait_for_progress(&entry.state, seen, &mut wait)?;
            if entry.state.load(SeqCst) == seen && entry.try_vacate(client)?.is_none() {
                // Its owner has died, and another client is clearing the entry.
                wait.nap()?;
            }
        }
    }

    /// The entries of owners that have died.
    fn abandoned<'a>(&'a self, region: &'a Region) -> impl Iterator<Item = &'a CacheLine<Entry>> {
        self.entries.iter().filter(|entry| entry.is_in_use()).filter(|entry| {
            entry.latch.exclusive_holder().inspect(|&owner| region.reaper().reap_owner_of(owner));
            entry.latch.exclusive_holder().is_none() && entry.is_in_use()
        })
    }

    pub fn has_abandoned(&self, region: &Region) -> bool {
        self.abandoned(region).next().is_some()
    }

    pub fn vacate_abandoned(&self, client: Client<'_>) -> Result<()> {
        self.abandoned(client.region).try_for_each(|entry| entry.try_vacate(client).map(drop))
    }

    pub fn is_empty(&self) -> bool {
        !self.entries.iter().any(|entry| entry.is_in_use())
    }
}

impl Entry {
    fn is_in_use(&self) -> bool {
        self.state.load(SeqCst) != 0
    }

    /// Takes the latch if it is free, and clears what a dead owner left.
    fn try_vacate<'a>(&'a self, client: Client<'a>) -> Result<Option<Guard<'a>>> {
        let held = self.latch.try_acquire(client, Mode::Exclusive, LARGE_COMMIT)?;
        Ok(held.inspect(|held| self.latch.forget_dead_writer(held.ticket(), &self.state)))
    }
}

/// An entry, held by its commit's owner. Dropping it leaves the outcome to the status row.
pub struct OwnEntry<'a> {
    pub id: CommitId,
    entry: &'a Entry,
    held: Guard<'a>,
}

impl OwnEntry<'_> {
    /// Moves to `phase`, and wakes those who wait for that.
    pub fn publish(&self, phase: Phase) {
        let entry = self.entry;
        let code = match phase {
            Phase::Writing => WRITING,
            Phase::Ordering => ORDERING,
            Phase::Validating(position) => {
                entry.position.store(position.0, SeqCst);
                VALIDATING
            }
            Phase::Committed(Committed { position, sync_needed }) => {
                entry.position.store(position.0, SeqCst);
                entry.sync_needed.store(sync_needed.0, SeqCst);
                COMMITTED
            }
        };
        // Pairs with the load in `phase_of`. It ends with a `SeqCst` fence.
        entry.latch.publish(self.held.ticket(), &entry.state, state_of(self.id, code));
    }
}

impl Drop for OwnEntry<'_> {
    fn drop(&mut self) {
        // Pairs with the load in `phase_of`. The release of the latch wakes those who wait.
        self.entry.state.store(0, SeqCst);
    }
}
