//! Group commit: one waiter writes and syncs the log for all.
//!
//! Rules:
//! 1. `durable` only grows, and only the holder of the write latch stores it.
//! 2. A group is always written from `durable` on. So what a failed or dead leader left in doubt
//!    is written again before it is synced again; a sync alone is never retried.
//! 3. A follower holds nothing. It sleeps on its group's event count. The leader wakes all of its
//!    own group, and one of the next, who leads.
//! 4. Appenders never wait in a lane, so the leader may wait for lanes under the write latch.
//! 5. A leader that fails for a reason of its own process fails alone: a follower leads in its place.
//! 6. A group is durable only if, after its sync, the files are still in place.
//!
//! It reads the ring, writes the segments, and moves the durable end.
#![allow(unsafe_code)]

use std::io;
use std::ops::Deref;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use super::Lsn;

use super::lanes::Lanes;
use super::state::LogCore;
use crate::disk::Buffer;
use crate::latch::{self, Guard, Mode};
use crate::latch_order::LOG_WRITE;
use crate::os::kill_point;
use crate::shm::{Client, EventCount, Wait};
use crate::{Error, Result};

/// Groups up to this size are copied together and written with one call.
const SCRATCH: usize = 32 << 10;

/// What a waiter does about records that a failed group has left in doubt.
#[derive(Clone, Copy, PartialEq)]
pub enum InDoubt {
    /// They are its own, so it reports the failure.
    Fail,
    Rewrite,
}

/// Twice the groups that have ended, plus one while a group is being written.
#[derive(Clone, Copy, PartialEq)]
struct Round(u64);

impl Round {
    fn is_writing(self) -> bool {
        self.0 % 2 == 1
    }

    /// The number of the group that is being written, or else of the next.
    fn group(self) -> u64 {
        self.0 / 2
    }

    /// The number of the first group that has not begun.
    fn next_group(self) -> u64 {
        self.0.div_ceil(2)
    }
}

/// The group commit of a log.
#[derive(Clone, Copy)]
pub struct GroupCommit<'l>(pub(super) &'l LogCore);

impl Deref for GroupCommit<'_> {
    type Target = LogCore;

    #[inline]
    fn deref(&self) -> &LogCore {
        self.0
    }
}

impl GroupCommit<'_> {
    fn round(&self) -> Round {
        // Pairs with the stores in `lead`.
        Round(self.state.leadership.round.load(SeqCst))
    }

    /// Waits until the log is durable up to `end`, leading a group if nobody else does.
    pub fn join(&self, client: Client<'_>, end: Lsn, in_doubt: InDoubt) -> Result<()> {
        client.region.may_block()?;
        latch::assert_may_wait(client, LOG_WRITE);
        let (leadership, positions) = (&self.state.leadership, &self.state.positions);
        let end = end.min(self.end());
        let mut wait = Wait::new(client, LOG_WRITE);
        // The group that we last slept for.
        let mut group = None;
        let result = loop {
            // All of these pair with the stores in `lead`.
            let round = self.round();
            if self.durable() >= end {
                break Ok(());
            }
            if in_doubt == InDoubt::Fail && positions.failed.load(Acquire) >= end.0 {
                let cause = io::Error::from_raw_os_error(positions.failure.load(Relaxed) as i32);
                break Err(Error::io(client.region.path(), "write and sync the log", cause));
            }
            match leadership.write_latch.try_acquire(client, Mode::Exclusive, LOG_WRITE) {
                Ok(Some(held)) if self.durable() < end => break self.lead(held),
                Ok(Some(held)) => {
                    // Somebody may have found the latch taken, and now sleeps for a leader.
                    drop(held);
                    self.event_count(self.round().next_group()).notify_one();
                    break Ok(());
                }
                Ok(None) => {}
                Err(error) => break Err(error),
            }
            let too_late = round.is_writing() && leadership.target.load(SeqCst) < end.0;
            let event_count = self.event_count(*group.insert(round.group() + u64::from(too_late)));
            let token = event_count.prepare_wait();
            let leader = leadership.write_latch.exclusive_holder();
            if leader.is_some()
                && self.round() == round
                && let Err(error) = event_count.sleep(token, &mut wait, leader)
            {
                break Err(error);
            }
        };
        // If our group has not begun, we may be the one who was woken to lead it.
        if let Some(group) = group.filter(|&group| self.round().next_group() <= group) {
            self.event_count(group).notify_one();
        }
        result
    }

    fn event_count(&self, group: u64) -> &EventCount {
        &self.state.leadership.event_counts[group as usize % 2]
    }

    /// Writes and syncs all that is reserved, then wakes the group.
    fn lead(&self, held: Guard<'_>) -> Result<()> {
        let (leadership, positions, client) = (&self.state.leadership, &self.state.positions, held.client());
        assert!(held.is_of(&leadership.write_latch), "a group is led without the write latch");
        // Already odd if the last leader died. All stores here pair with the loads in `join`.
        let round = Round(leadership.round.load(Relaxed) | 1);
        // Before the target is chosen: whoever still saw an even round is covered by it.
        leadership.round.store(round.0, SeqCst);
        let target = self.end();
        leadership.target.store(target.0, SeqCst);
        kill_point!("log.leading");
        let result = Lanes(self).wait_until_filled(client, target).and_then(|()| {
            let began = Instant::now();
            let written = client.region.expect_lease().and_then(|()| self.write_out(&held, target));
            leadership.longest_sync.fetch_max(crate::os::sync::nanos(began.elapsed()), Relaxed);
            // Files that are gone are the cause of whatever else failed.
            client
                .region
                .expect_files_in_place()
                .and(written)
                .inspect_err(|error| self.note_failure(target, error))
        });
        if result.is_ok() {
            kill_point!("log.synced");
            positions.durable.store(target.0, Release);
        }
        leadership.round.store(round.0 + 1, SeqCst);
        drop(held);
        kill_point!("log.waking");
        self.event_count(round.next_group()).notify_one();
        self.event_count(round.group()).notify_all();
        leadership.durable_moved.notify_all();
        result
    }

    fn note_failure(&self, target: Lsn, error: &Error) {
        let number = if let Error::Io { source, .. } = error { source.raw_os_error() } else { None };
        // With no number, it is not the disk that failed.
        let is_of_process =
            matches!(number, None | Some(libc::EACCES | libc::EPERM | libc::EROFS | libc::EFBIG))
                || error.is_shortage();
        match number {
            Some(number) if !is_of_process => {
                self.state.positions.failure.store(number as u64, Relaxed);
                // Pairs with the acquires in `join` and `is_in_doubt`.
                self.state.positions.failed.store(target.0, Release);
            }
            _ => self.failed_here.store(target.0, Relaxed),
        }
    }

    /// Writes and syncs the records from the durable end up to `to`, which are whole.
    fn write_out(&self, _leading: &Guard<'_>, to: Lsn) -> Result<()> {
        let from = self.durable();
        assert!(from <= to && to <= self.prepared(), "a group lies outside the files' room");
        assert!(to <= self.ring_limit(from), "a group has been overwritten in the ring");
        // SAFETY: no lane is filling anything below `to`, and nothing from the durable end's block on
        // is reserved again until we, who hold the write latch, move that end.
        let read_ring = |range| unsafe { self.ring.read(range) };
        let mut scratch = self.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        if scratch.is_empty() {
            *scratch = Buffer::zeroed(SCRATCH);
        }
        self.segments.write_and_sync(from..to, |range, block, write| {
            // The last block's tail belongs to appenders, so that block always goes through a copy.
            let whole = range.end.align_down(block);
            let fits = (range.end - range.start) as usize <= SCRATCH;
            let copied_from = if fits { range.start } else { whole };
            let [first, second] = read_ring(range.start..copied_from);
            write(first)?;
            write(second)?;
            let [first, second] = read_ring(copied_from..range.end);
            let len = first.len() + second.len();
            scratch[..first.len()].copy_from_slice(first);
            scratch[first.len()..len].copy_from_slice(second);
            scratch[len..len.next_multiple_of(block)].fill(0);
            write(&scratch[..len.next_multiple_of(block)])
        })
    }

    /// Waits until the durable end is past `position`. False if `timeout` ends first.
    pub(super) fn wait_until_durable_past(
        &self,
        client: Client<'_>,
        position: Lsn,
        timeout: Option<Duration>,
    ) -> Result<bool> {
        let durable_moved = &self.state.leadership.durable_moved;
        let mut wait = Wait::new(client, LOG_WRITE).idle().within(timeout);
        loop {
            let token = durable_moved.prepare_wait();
            if self.durable() > position {
                return Ok(true);
            }
            match durable_moved.sleep(token, &mut wait, None) {
                Err(Error::Timeout { .. }) => return Ok(false),
                other => other?,
            };
        }
    }
}
