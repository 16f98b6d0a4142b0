//! The log in a region, as the store and the public [`Log`](super::Log) use it.
//!
//! It waits for room before an append, and hands all else to its jobs: the lanes, group commit, and
//! the space in the files.

use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::Relaxed;

use super::group_commit::{GroupCommit, InDoubt};
use super::lanes::{Appended, Lanes};
use super::record::{self, Kind};
use super::scan::Scan;
use super::segments::LogDirectory;
use super::space::LogSpace;
use super::state::{LogCore, LogOffsets};
use super::{Lsn, SyncMethod};
use crate::disk::format::checksum;
use crate::latch::Mode;
use crate::latch_order::LOG_ROOM;
use crate::shm::{Client, Region, Wait};
use crate::{Error, Result};

/// A log that has taken this much since it was opened makes its region busy.
const BUSY_BYTES: u64 = 1 << 20;
/// Until then, the ring of a small region claims as much as it has had, and at least this.
const LEAST_RING_CLAIM: u64 = 16 << 10;

pub struct SharedLog(LogCore);

impl Deref for SharedLog {
    type Target = LogCore;

    #[inline]
    fn deref(&self) -> &LogCore {
        &self.0
    }
}

impl SharedLog {
    /// Joins a log that has been recovered.
    pub fn attach(
        region: &Region,
        offsets: &LogOffsets,
        directory: LogDirectory,
        method: SyncMethod,
    ) -> Self {
        Self(LogCore::attach(region, offsets, directory, method))
    }

    pub fn space(&self) -> LogSpace<'_> {
        LogSpace(self)
    }

    /// Appends a record, waiting for room as long as it takes.
    #[inline]
    pub(super) fn append(&self, client: Client<'_>, kind: Kind, payload: &[u8]) -> Result<Range<Lsn>> {
        let sum = checksum(payload);
        loop {
            match Lanes(self).insert(client, kind, (payload, sum), || true)? {
                Appended::At(range) => return Ok(range),
                _ => self.make_room(client, payload.len())?,
            }
        }
    }

    /// Appends a record if there is room, and if `condition` holds once its position is fixed.
    #[inline]
    pub fn try_append(
        &self,
        client: Client<'_>,
        payload: &[u8],
        condition: impl FnOnce() -> bool,
    ) -> Result<Appended> {
        Lanes(self).insert(client, Kind::Whole, (payload, checksum(payload)), condition)
    }

    /// Makes room for a record of `len` bytes. Others may take it first.
    #[cold]
    pub fn make_room(&self, client: Client<'_>, len: usize) -> Result<()> {
        client.region.may_block()?;
        let durable = self.durable();
        let end = self.end();
        let needed = end + record::footprint(len);
        if self.is_in_doubt(durable) {
            self.flush(client, end)?;
        } else if needed > self.ring_limit(durable) {
            self.wait_for_ring(client, len)?;
        }
        let appended = needed - Lsn(self.state.epoch_start.load(Relaxed));
        if appended > BUSY_BYTES {
            client.region.become_busy();
        }
        if needed > self.ring_claimed() {
            self.claim_ring(client.region, needed + appended.max(LEAST_RING_CLAIM) as usize)?;
        }
        self.space().prepare(client, needed)
    }

    /// Gives the ring space up to `wanted`. Several clients may do so at once.
    fn claim_ring(&self, region: &Region, wanted: Lsn) -> Result<()> {
        let (from, mut reached) = (self.ring_claimed(), Lsn(u64::MAX));
        if region.space.is_small() {
            let claimed = self.ring.claim(region, from..wanted);
            claimed.map_err(|error| if error.is_out_of_space() { region.memory_is_full() } else { error })?;
            if wanted - Lsn(self.state.epoch_start.load(Relaxed)) < self.ring_size() as u64 {
                reached = wanted;
            }
        }
        self.state.positions.ring_claimed.fetch_max(reached.0, Relaxed);
        Ok(())
    }

    /// Waits for the next group to free some of the ring. Appenders queue for that, since waking
    /// them all would be for nothing when the room that one group frees lasts for only a few.
    fn wait_for_ring(&self, client: Client<'_>, len: usize) -> Result<()> {
        let before = self.durable();
        // The holder may be stopped, so a waiter that finds a group done at a tick leaves the queue.
        let held =
            self.state
                .room_latch
                .acquire_while(Wait::new(client, LOG_ROOM), Mode::Exclusive, &|| self.durable() == before)?;
        let durable = self.durable();
        if held.is_some() && self.end() + record::footprint(len) > self.ring_limit(durable) {
            self.flush(client, durable + 1)?;
        }
        Ok(())
    }

    /// Writes again what a failed group left in doubt, as an append would.
    pub fn settle_doubt(&self, client: Client<'_>) -> Result<()> {
        if self.is_in_doubt(self.durable()) { self.flush(client, self.end()) } else { Ok(()) }
    }

    /// Waits until the caller's own record, which ends at `end`, is durable. Any failure, of its
    /// group or of the wait, leaves the outcome unknown.
    #[inline]
    pub fn commit(&self, client: Client<'_>, end: Lsn) -> Result<()> {
        if self.durable() >= end {
            return Ok(());
        }
        GroupCommit(self).join(client, end, InDoubt::Fail).map_err(Error::outcome_unknown)
    }

    /// Makes the log durable up to `end`, writing again whatever is in doubt.
    #[inline]
    pub fn flush(&self, client: Client<'_>, end: Lsn) -> Result<()> {
        if self.durable() >= end { Ok(()) } else { GroupCommit(self).join(client, end, InDoubt::Rewrite) }
    }

    /// Syncs, and records that the log ends here. Nobody else is attached.
    pub fn close(&self, client: Client<'_>) -> Result<()> {
        self.flush(client, self.end())?;
        self.space().record_closed()
    }

    /// Shows `visit` the payloads of about so many `bytes` of the durable log, from the record at `from` on.
    /// Returns how far it got. A replay will report what it could not read.
    pub fn look_ahead(&self, from: Lsn, bytes: usize, mut visit: impl FnMut(&[u8])) -> Lsn {
        let mut scan = Scan::from(from);
        while scan.position < from + bytes
            && let Ok(Some(record)) = scan.next(self, self.durable())
        {
            if record.kind == Kind::Whole {
                visit(record.payload);
            }
        }
        scan.position
    }

    /// Calls `visit` with the end and the payload of each record from `from` up to `to`.
    pub fn replay(
        &self,
        from: Lsn,
        to: Lsn,
        mut visit: impl FnMut(Lsn, &[u8]) -> Result<bool>,
    ) -> Result<()> {
        let mut scan = Scan::from(from);
        while let Some(record) = scan.next(self, to)? {
            if record.kind == Kind::Whole && !visit(record.end, record.payload)? {
                return Err(self.segments.damaged(record.start, "the log record does not fit the data file"));
            }
        }
        Ok(())
    }
}
