//! Group commit: one waiter writes and syncs the log for all.
//!
//! Rules:
//! 1. `durable` only grows, and only the holder of the write latch stores it.
//! 2. A group is always written from `durable` on. So what a failed or dead leader left in doubt
//!    is written again before it is synced again; a sync alone is never retried.
//! 3. A follower holds nothing. It sleeps on its group's event count, and the leader rings that for all,
//!    and the next group's for one, who leads.
//! 4. Appenders never wait in a lane, so the leader may wait for lanes under the write latch.
//! 5. A leader that fails for a reason of its own process fails alone: a follower leads in its place.
//! 6. A group is durable only if, after its sync, the files are still in place.

use std::io;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::Lsn;
use super::wal::{IDLE, LANE, SYNC, SharedLog};
use crate::disk::Buffer;
use crate::latch::{Guard, Mode};
use crate::os::kill_point;
use crate::shm::{Client, EventCount, Wait};
use crate::{Error, Result};

/// Groups up to this size are copied together and written with one call.
const SCRATCH: usize = 32 << 10;

impl SharedLog {
    /// Waits until the caller's own record, which ends at `end`, is durable. Any failure, of its
    /// group or of the wait, leaves the outcome unknown.
    #[inline]
    pub fn commit(&self, client: Client<'_>, end: Lsn) -> Result<()> {
        if self.durable() >= end {
            return Ok(());
        }
        self.join_group(client, end, false).map_err(Error::outcome_unknown)
    }

    /// Makes the log durable up to `end`, writing again whatever is in doubt.
    #[inline]
    pub fn flush(&self, client: Client<'_>, end: Lsn) -> Result<()> {
        if self.durable() >= end { Ok(()) } else { self.join_group(client, end, true) }
    }

    fn join_group(&self, client: Client<'_>, end: Lsn, rewrite: bool) -> Result<()> {
        let (leadership, positions) = (&self.state.leadership, &self.state.positions);
        let end = end.min(self.end());
        let mut wait = Wait::new(client, SYNC);
        // The group that we last slept for.
        let mut group = None;
        let result = loop {
            // All of these pair with the stores in `lead`.
            let round = leadership.round.load(SeqCst);
            if self.durable() >= end {
                break Ok(());
            }
            if !rewrite && positions.failed.load(Acquire) >= end.0 {
                let cause = io::Error::from_raw_os_error(positions.failure.load(Relaxed) as i32);
                break Err(Error::io(client.region.path(), "write and sync the log", cause));
            }
            match leadership.write_latch.try_acquire(client, Mode::Exclusive) {
                Ok(Some(held)) if self.durable() < end => break self.lead(held),
                Ok(Some(held)) => {
                    // Somebody may have found the latch taken, and now sleeps for a leader.
                    drop(held);
                    self.event_count(leadership.round.load(SeqCst).div_ceil(2)).notify_one();
                    break Ok(());
                }
                Ok(None) => {}
                Err(error) => break Err(error),
            }
            let too_late = round % 2 == 1 && leadership.target.load(SeqCst) < end.0;
            let event_count = self.event_count(*group.insert(round / 2 + u64::from(too_late)));
            let token = event_count.prepare_wait();
            let leader = leadership.write_latch.exclusive_holder();
            if leader.is_some()
                && leadership.round.load(SeqCst) == round
                && let Err(error) = event_count.sleep(token, &mut wait, leader)
            {
                break Err(error);
            }
        };
        // If our group has not begun, we may be the one who was woken to lead it.
        if let Some(group) = group.filter(|group| leadership.round.load(SeqCst) <= 2 * group) {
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
        // Already odd if the last leader died. All stores here pair with the loads in `join_group`.
        let round = leadership.round.load(Relaxed) | 1;
        // Before the target is chosen: whoever still saw an even round is covered by it.
        leadership.round.store(round, SeqCst);
        let target = self.end();
        leadership.target.store(target.0, SeqCst);
        kill_point!("log.leading");
        let result = self.wait_for_lanes(client, target).and_then(|()| {
            let written = client.region.expect_lease().and_then(|()| self.write_out(self.durable(), target));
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
        leadership.round.store(round + 1, SeqCst);
        drop(held);
        kill_point!("log.waking");
        self.event_count(round / 2 + 1).notify_one();
        self.event_count(round / 2).notify_all();
        leadership.durable_moved.notify_all();
        result
    }

    /// Waits until every record that begins before `target` is whole.
    pub fn wait_for_lanes(&self, client: Client<'_>, target: Lsn) -> Result<()> {
        for lane in &self.state.lanes {
            loop {
                // Pairs with the releases in `insert` and `pad_holes`.
                let progress = lane.progress.load(Acquire);
                if progress == IDLE || progress > target.0 {
                    break;
                }
                lane.latch.wait_for_progress(&lane.progress, progress, &mut Wait::new(client, LANE))?;
                // If the value has not moved after all, the lane's appender may have died.
                if lane.progress.load(Acquire) == progress {
                    let held = lane.latch.acquire(client, Mode::Exclusive, LANE)?;
                    if lane.progress.load(Relaxed) != IDLE {
                        drop(held);
                        self.pad_holes(client)?;
                    }
                }
            }
        }
        Ok(())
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
                // Pairs with the acquires in `join_group` and `is_in_doubt`.
                self.state.positions.failed.store(target.0, Release);
            }
            _ => self.failed_here.store(target.0, Relaxed),
        }
    }

    fn write_out(&self, from: Lsn, to: Lsn) -> Result<()> {
        let mut scratch = self.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        if scratch.is_empty() {
            *scratch = Buffer::zeroed(SCRATCH);
        }
        self.segments.write_and_sync(from..to, |range, block, write| {
            // The last block's tail belongs to appenders, so that block always goes through a copy.
            let whole = range.end.align_down(block);
            let fits = (range.end - range.start) as usize <= SCRATCH;
            let copied_from = if fits { range.start } else { whole };
            let [first, second] = self.ring.read(range.start..copied_from);
            write(first)?;
            write(second)?;
            let [first, second] = self.ring.read(copied_from..range.end);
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
        let mut wait = Wait::new(client, SYNC).idle().within(timeout);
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
