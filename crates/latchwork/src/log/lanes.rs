//! The lanes, through which records enter the ring: take a lane, reserve, copy, release.
//!
//! Rules:
//! 1. Room, in the ring and on disk, is there before a position is reserved. So an appender never
//!    waits while it holds a lane, and a full disk fails an append cleanly.
//! 2. A lane's progress value leaves `IDLE` before the reservation, and returns to it after the
//!    copy. A free lane with another value has lost its appender, and there may be a hole.
//! 3. A record's start is in its lane before it is reserved. Any end of the log may have been noted,
//!    by a leader or a checkpoint, so padding must begin anew wherever a dead appender's record did.
//!
//! It touches the lanes, the reserved end and the ring, and no file.
#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use zerocopy::IntoBytes;

use super::Lsn;
use super::record::{self, HEADER, Kind, RecordHeader};

use super::state::{FILLING, IDLE, LANES, Lane, LogCore};
use crate::Result;
use crate::latch::{Guard, Mode};
use crate::latch_order::LOG_LANE;
use crate::os::kill_point;
use crate::os::sync::{self, PATIENT_ROUND};
use crate::shm::{Client, Wait};

/// The round of `spin` that a client repeats for as long as it keeps losing the reservation.
const LONGEST_BACK_OFF: u32 = PATIENT_ROUND + 2;

pub enum Appended {
    At(Range<Lsn>),
    /// Nothing was done. Call `make_room`, holding no page, and try again.
    NoRoom,
    /// The condition failed, and the record became padding.
    Declined,
}

/// All the lanes of a log.
#[derive(Clone, Copy)]
pub struct Lanes<'l>(pub(super) &'l LogCore);

impl Deref for Lanes<'_> {
    type Target = LogCore;

    #[inline]
    fn deref(&self) -> &LogCore {
        self.0
    }
}

impl<'l> Lanes<'l> {
    /// Appends a record, whose payload has the checksum `sum`, if there is room, and if `condition`
    /// holds once its position is fixed.
    #[inline]
    pub fn insert(
        &self,
        client: Client<'l>,
        kind: Kind,
        (payload, sum): (&[u8], u32),
        condition: impl FnOnce() -> bool,
    ) -> Result<Appended> {
        assert!(payload.len() <= self.max_payload(), "a record outgrew the ring");
        let size = record::footprint(payload.len());
        let (lane, _held) = self.take_lane(client)?;
        let Some((start, durable)) = self.reserve(lane, size) else {
            // Pairs with the acquire in `wait_until_filled`.
            lane.progress.store(IDLE, Release);
            return Ok(Appended::NoRoom);
        };
        kill_point!("log.reserved");
        let range = start..start + size;
        assert!(range.end <= self.ring_limit(durable), "a record would overwrite one that is not durable");
        debug_assert!(range.end <= self.prepared(), "a record has no room in the files");
        debug_assert!(lane.progress.load(Relaxed) == start.0 | FILLING, "a lane does not show its record");
        let accepted = condition();
        let header = if accepted {
            // SAFETY: these positions are reserved for us, and our lane shows that they are filling.
            unsafe { self.ring.write(start + HEADER, payload) };
            kill_point!("log.copying");
            RecordHeader::new(self.salt, start, kind, payload.len(), sum, durable)
        } else {
            RecordHeader::padding(self.salt, &range)
        };
        // SAFETY: as for the payload.
        unsafe { self.ring.write(start, header.as_bytes()) };
        kill_point!("log.copied");
        // Pairs with the acquire in `wait_until_filled`.
        lane.progress.store(IDLE, Release);
        Ok(if accepted { Appended::At(range) } else { Appended::Declined })
    }

    /// Tries every lane before it waits for one, so that a descheduled holder delays nobody.
    #[inline(always)]
    fn take_lane(&self, client: Client<'l>) -> Result<(&'l Lane, Guard<'l>)> {
        let lane_at = |step: usize| &*self.0.state.lanes[(usize::from(client.id.0) + step) % LANES];
        let is_sound = |lane: &Lane, held: &Guard<'_>| {
            // Relaxed: the latch orders it.
            let sound = lane.progress.load(Relaxed) == IDLE;
            if sound && held.is_poisoned() {
                lane.latch.forget_dead_writer(held.ticket(), &lane.progress);
            }
            sound
        };
        loop {
            for lane in (0..LANES).map(lane_at) {
                if let Some(held) = lane.latch.try_acquire(client, Mode::Exclusive, LOG_LANE)?
                    && is_sound(lane, &held)
                {
                    return Ok((lane, held));
                }
            }
            let held = lane_at(0).latch.acquire(client, Mode::Exclusive, LOG_LANE)?;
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
            // Pairs with the acquire in `wait_until_filled`. Nobody is woken: the release is soon enough.
            lane.progress.store(start | FILLING, Release);
            let end = Some(start + size as u64).filter(|&end| end <= limit.0)?;
            // Pairs with the load in `SharedLog::end`.
            if self.state.reserved.compare_exchange(start, end, SeqCst, Relaxed).is_ok() {
                return Some((Lsn(start), durable));
            }
            // The winner appends several records in the time that moving the counter would take.
            sync::spin(&mut round);
            round = round.min(LONGEST_BACK_OFF);
        }
    }

    /// How far records may reach. While a failed group is in doubt, nowhere.
    #[inline]
    fn limit(&self, durable: Lsn) -> Lsn {
        if self.is_in_doubt(durable) {
            return Lsn(0);
        }
        self.prepared().min(self.ring_claimed()).min(self.ring_limit(durable))
    }

    /// Waits until every record that begins before `target` is whole.
    pub fn wait_until_filled(&self, client: Client<'_>, target: Lsn) -> Result<()> {
        for lane in &self.state.lanes {
            loop {
                // Pairs with the releases in `insert` and `pad_holes`.
                let progress = lane.progress.load(Acquire);
                if progress == IDLE || progress > target.0 {
                    break;
                }
                lane.latch.wait_for_progress(&lane.progress, progress, &mut Wait::new(client, LOG_LANE))?;
                // If the value has not moved after all, the lane's appender may have died.
                if lane.progress.load(Acquire) == progress {
                    let held = lane.latch.acquire(client, Mode::Exclusive, LOG_LANE)?;
                    if lane.progress.load(Relaxed) != IDLE {
                        drop(held);
                        self.pad_holes(client)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Turns what dead appenders left unfinished into padding.
    #[cold]
    pub(super) fn pad_holes(&self, client: Client<'_>) -> Result<()> {
        let lanes = &self.state.lanes;
        let held = lanes.iter().map(|lane| lane.latch.acquire(client, Mode::Exclusive, LOG_LANE));
        let held = held.collect::<Result<Vec<_>>>()?;
        // Relaxed: the lanes' latches order these.
        if lanes.iter().all(|lane| lane.progress.load(Relaxed) == IDLE) {
            return Ok(());
        }
        let start = self.durable();
        // SAFETY: with every lane held, nothing in the ring changes.
        let bytes = unsafe { self.ring.read(start..self.end()) }.concat();
        // One that died before it reserved left the start of another's record, which does no harm.
        let mut starts = lanes.each_ref().map(|lane| Lsn(lane.progress.load(Relaxed) & !FILLING));
        starts.sort_unstable();
        for hole in record::holes(&bytes, start, self.salt) {
            let mut from = hole.start;
            for to in starts.into_iter().filter(|start| hole.contains(start)).chain([hole.end]) {
                if to - from >= HEADER as u64 {
                    kill_point!("reset.padding");
                    // SAFETY: we hold every lane, and no leader reads a hole before its lane is idle.
                    unsafe {
                        self.ring.write(from, RecordHeader::padding(self.salt, &(from..to)).as_bytes())
                    };
                    from = to;
                }
            }
        }
        // This sets each value to `IDLE`, and pairs with the acquire in `wait_until_filled`.
        lanes
            .iter()
            .zip(&held)
            .for_each(|(lane, held)| lane.latch.forget_dead_writer(held.ticket(), &lane.progress));
        Ok(())
    }
}
