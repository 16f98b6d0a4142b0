//! Appending: take a lane, reserve, copy, release.
//!
//! Rules:
//! 1. Room, in the ring and on disk, is there before a position is reserved. So an appender never
//!    waits while it holds a lane, and a full disk fails an append cleanly.
//! 2. A lane's progress value leaves `IDLE` before the reservation, and returns to it after the
//!    copy. A free lane with another value has lost its appender, and there may be a hole.
//! 3. A record's start is in its lane before it is reserved. Any end of the log may have been noted,
//!    by a leader or a checkpoint, so padding must begin anew wherever a dead appender's record did.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use zerocopy::IntoBytes;

use super::Lsn;
use super::record::{self, HEADER, Header, Kind};
use super::wal::{FILLING, IDLE, LANE, LANES, Lane, SYNC, SharedLog};
use crate::Result;
use crate::disk::ALIGN;
use crate::disk::format::checksum;
use crate::latch::{Guard, Mode};
use crate::os::kill_point;
use crate::os::sync::{self, PATIENT_ROUND};
use crate::shm::Client;

pub enum Appended {
    At(Range<Lsn>),
    /// Nothing was done. Call `make_room`, holding no page, and try again.
    NoRoom,
    /// The condition failed, and the record became padding.
    Declined,
}

impl SharedLog {
    /// Appends a record, waiting for room as long as it takes.
    #[inline]
    pub(super) fn append(&self, client: Client<'_>, kind: Kind, payload: &[u8]) -> Result<Range<Lsn>> {
        let sum = checksum(payload);
        loop {
            match self.insert(client, kind, (payload, sum), || true)? {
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
        self.insert(client, Kind::Whole, (payload, checksum(payload)), condition)
    }

    #[inline]
    fn insert(
        &self,
        client: Client<'_>,
        kind: Kind,
        (payload, sum): (&[u8], u32),
        condition: impl FnOnce() -> bool,
    ) -> Result<Appended> {
        assert!(payload.len() <= self.max_payload(), "a record outgrew the ring");
        let size = record::footprint(payload.len());
        let (lane, _held) = self.take_lane(client)?;
        let Some((start, durable)) = self.reserve(lane, size) else {
            // Pairs with the acquire in `wait_for_lanes`.
            lane.progress.store(IDLE, Release);
            return Ok(Appended::NoRoom);
        };
        kill_point!("log.reserved");
        let range = start..start + size;
        let accepted = condition();
        let header = if accepted {
            self.ring.write(start + HEADER, payload);
            kill_point!("log.copying");
            Header::new(self.salt, start, kind, payload.len(), sum, durable)
        } else {
            Header::padding(self.salt, &range)
        };
        self.ring.write(start, header.as_bytes());
        kill_point!("log.copied");
        // Pairs with the acquire in `wait_for_lanes`.
        lane.progress.store(IDLE, Release);
        Ok(if accepted { Appended::At(range) } else { Appended::Declined })
    }

    /// Tries every lane before it waits for one, so that a descheduled holder delays nobody.
    #[inline(always)]
    fn take_lane<'a>(&'a self, client: Client<'a>) -> Result<(&'a Lane, Guard<'a>)> {
        let lane_at = |step: usize| &*self.state.lanes[(usize::from(client.id.0) + step) % LANES];
        let is_sound = |lane: &Lane, held: &Guard<'_>| {
            // Relaxed: the latch orders it.
            let sound = lane.progress.load(Relaxed) == IDLE;
            if sound && held.is_poisoned() {
                held.forget_dead_writer(&lane.progress);
            }
            sound
        };
        loop {
            for lane in (0..LANES).map(lane_at) {
                if let Some(held) = lane.latch.try_acquire(client, Mode::Exclusive)?
                    && is_sound(lane, &held)
                {
                    return Ok((lane, held));
                }
            }
            let held = lane_at(0).latch.acquire(client, Mode::Exclusive, LANE)?;
            if is_sound(lane_at(0), &held) {
                return Ok((lane_at(0), held));
            }
            drop(held);
            self.pad_holes(client)?;
        }
    }

    /// Returns the record's position, and the durable end as it was before.
    #[inline]
    fn reserve(&self, lane: &Lane, size: usize) -> Option<(Lsn, Lsn)> {
        let durable = self.durable();
        let limit = self.limit(durable);
        let mut round = PATIENT_ROUND + 1;
        loop {
            let start = self.end().0;
            // Pairs with the acquire in `wait_for_lanes`. Nobody is woken: the release is soon enough.
            lane.progress.store(start | FILLING, Release);
            let end = Some(start + size as u64).filter(|&end| end <= limit.0)?;
            // Pairs with the load in `SharedLog::end`.
            if self.state.reserved.compare_exchange(start, end, SeqCst, Relaxed).is_ok() {
                return Some((Lsn(start), durable));
            }
            // The winner appends several records in the time that moving the counter would take.
            sync::spin(&mut round);
        }
    }

    /// How far records may reach. While a failed group is in doubt, nowhere.
    #[inline]
    fn limit(&self, durable: Lsn) -> Lsn {
        // Pairs with the store in `prepare`.
        let prepared = Lsn(self.state.positions.prepared.load(Acquire));
        if self.is_in_doubt(durable) { Lsn(0) } else { prepared.min(self.ring_limit(durable)) }
    }

    /// The block that holds the durable end is written again with the next group, so it stays.
    #[inline]
    fn ring_limit(&self, durable: Lsn) -> Lsn {
        durable.align_down(ALIGN) + self.ring.size()
    }

    #[inline]
    fn is_in_doubt(&self, durable: Lsn) -> bool {
        // Pairs with the store in `lead`.
        self.state.positions.failed.load(Acquire).max(self.failed_here.load(Relaxed)) > durable.0
    }

    /// Whether the log is unsynced because this process, in particular, could not write it.
    pub fn is_unwritable_here(&self) -> bool {
        self.failed_here.load(Relaxed) > self.durable().0
    }

    /// Writes again what a failed group left in doubt, as an append would.
    pub fn settle_doubt(&self, client: Client<'_>) -> Result<()> {
        if self.is_in_doubt(self.durable()) { self.flush(client, self.end()) } else { Ok(()) }
    }

    /// Makes room for a record of `len` bytes. Others may take it first.
    #[cold]
    pub fn make_room(&self, client: Client<'_>, len: usize) -> Result<()> {
        let durable = self.durable();
        let end = self.end();
        let needed = end + record::footprint(len);
        if self.is_in_doubt(durable) {
            self.flush(client, end)?;
        } else if needed > self.ring_limit(durable) {
            self.wait_for_ring(client, len)?;
        }
        if end - Lsn(self.state.epoch_start.load(Relaxed)) > 1 << 20 {
            client.region.ask_for_huge_pages();
        }
        self.prepare(client, needed)
    }

    /// Waits for the next group to free some of the ring. Appenders queue for that, since waking
    /// them all would be for nothing when the room that one group frees lasts for only a few.
    fn wait_for_ring(&self, client: Client<'_>, len: usize) -> Result<()> {
        let before = self.durable();
        // The holder may be stopped, so a waiter that finds a group done at a tick leaves the queue.
        let held = self
            .state
            .room_latch
            .acquire_while(client, Mode::Exclusive, SYNC, &|| self.durable() == before)?;
        let durable = self.durable();
        if held.is_some() && self.end() + record::footprint(len) > self.ring_limit(durable) {
            self.flush(client, durable + 1)?;
        }
        Ok(())
    }

    /// Turns what dead appenders left unfinished into padding.
    #[cold]
    pub(super) fn pad_holes(&self, client: Client<'_>) -> Result<()> {
        let lanes = &self.state.lanes;
        let held = lanes.iter().map(|lane| lane.latch.acquire(client, Mode::Exclusive, LANE));
        let held = held.collect::<Result<Vec<_>>>()?;
        // Relaxed: the lanes' latches order these.
        if lanes.iter().all(|lane| lane.progress.load(Relaxed) == IDLE) {
            return Ok(());
        }
        // With every lane held, nothing in the ring changes.
        let start = self.durable();
        let bytes = self.ring.read(start..self.end()).concat();
        // One that died before it reserved left the start of another's record, which does no harm.
        let mut starts = lanes.each_ref().map(|lane| Lsn(lane.progress.load(Relaxed) & !FILLING));
        starts.sort_unstable();
        for hole in record::holes(&bytes, start, self.salt) {
            let mut from = hole.start;
            for to in starts.into_iter().filter(|start| hole.contains(start)).chain([hole.end]) {
                if to - from >= HEADER as u64 {
                    kill_point!("reset.padding");
                    self.ring.write(from, Header::padding(self.salt, &(from..to)).as_bytes());
                    from = to;
                }
            }
        }
        // This sets each value to `IDLE`, and pairs with the acquire in `wait_for_lanes`.
        lanes.iter().zip(&held).for_each(|(lane, held)| held.forget_dead_writer(&lane.progress));
        Ok(())
    }
}
