//! Snapshots, and the cached list of them by which old versions are judged.
//!
//! Rules:
//! 1. A new snapshot publishes "all from here on" before it picks its position.
//! 2. The list has a floor, read before the marks were. Any snapshot that it lacks is at or above
//!    the floor. So a stale list only keeps more.
//! 3. `in_use` is `NONE` only while no snapshot exists. A commit that finds it so, once its record
//!    has a position, may overwrite: every later snapshot is past that record.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::{Access, Tree};
use crate::Result;
use crate::latch::{Mode, RawLatch};
use crate::log::Lsn;
use crate::os::kill_point;
use crate::os::sync::{AtomicU32, AtomicU64, fence};
use crate::shm::{Group, Line, Mark, Region, shared_struct};

pub const SNAPSHOTS: Group = Group { index: 7, name: "snapshot list" };

/// With more positions than this, the floor comes down instead.
const LISTED: usize = 8192;

// A mark is a position with one of these.
const AT: u64 = 1;
const FROM_HERE_ON: u64 = 2;

const NONE: u32 = 0;
const SOME: u32 = 1;
const COUNTING: u32 = 2;

shared_struct! {
    pub struct Snapshots {
        /// Every access is `SeqCst`, and so is ordered against the marks and the reservations.
        in_use: Line<AtomicU32>,
        /// Held to refresh the list.
        latch: RawLatch,
        /// Odd while the list is being written, or if its writer died.
        sequence: AtomicU64,
        refreshed_at: AtomicU64,
        floor: AtomicU64,
        count: AtomicU64,
        positions: [AtomicU64; LISTED],
    }
}

/// The list as it is being read. Relaxed: `with_horizon` validates it afterwards.
pub struct Horizon<'a> {
    floor: Lsn,
    positions: &'a [AtomicU64],
}

impl Horizon<'_> {
    /// Whether any snapshot may see a version stamped `from` and superseded at `until`.
    pub fn sees(&self, from: Lsn, until: Lsn) -> bool {
        let first = || self.positions.partition_point(|position| position.load(Relaxed) < from.0);
        until > self.floor
            || self.positions.get(first()).is_some_and(|position| position.load(Relaxed) < until.0)
    }

    /// No snapshot is, or will be, before this.
    pub fn oldest(&self) -> Lsn {
        self.positions.first().map_or(self.floor, |position| Lsn(position.load(Relaxed)).min(self.floor))
    }
}

impl Tree {
    /// Opens a snapshot, which lasts until its mark is released.
    pub fn take_snapshot(&self, region: &Region) -> Result<(Mark, Lsn)> {
        let mark = region.claim_mark()?;
        let (word, in_use) = (region.mark(&mark), &self.state.snapshots.in_use);
        // Pairs with the loads in `Region::marks`: a refresh sees this, or we see its floor.
        word.store(self.visible_end().0 | FROM_HERE_ON, SeqCst);
        kill_point!("snapshot.opening");
        if in_use.load(SeqCst) != SOME {
            in_use.store(SOME, SeqCst);
        }
        let position = self.visible_end();
        // Either value is right for a refresh to see.
        word.store(position.0 | AT, Release);
        Ok((mark, position))
    }

    #[inline]
    pub(super) fn has_no_snapshot(&self) -> bool {
        self.state.snapshots.in_use.load(SeqCst) == NONE
    }

    /// The process that holds the oldest snapshot, and its position. Dead holders are cleared away.
    pub fn oldest_snapshot(&self, region: &Region) -> Option<(u32, Lsn)> {
        let mut marks: Vec<_> =
            region.marks().map(|(index, value)| (value & !(AT | FROM_HERE_ON), index)).collect();
        marks.sort_unstable();
        marks
            .into_iter()
            .find_map(|(position, index)| Some((region.live_holder_of_mark(index)?, Lsn(position))))
    }
}

impl Access<'_> {
    /// Runs `judge`, perhaps several times, and returns what it made of a whole list.
    pub(super) fn with_horizon<T>(self, mut judge: impl FnMut(&Horizon<'_>) -> T) -> Result<T> {
        let list = &self.tree.state.snapshots;
        loop {
            // Pairs with the last store in `refresh_horizon`.
            let sequence = list.sequence.load(Acquire);
            let positions = &list.positions[..(list.count.load(Relaxed) as usize).min(LISTED)];
            let verdict = judge(&Horizon { floor: Lsn(list.floor.load(Relaxed)), positions });
            // Pairs with the fence in `refresh_horizon`.
            fence(Acquire);
            if sequence % 2 == 1 {
                self.refresh_horizon()?;
            } else if list.sequence.load(Relaxed) == sequence {
                return Ok(verdict);
            }
        }
    }

    /// Refreshes the list, if enough has been logged since last time to pay for reading the marks.
    pub(super) fn refresh_horizon_if_due(self) -> Result<bool> {
        let logged = self.tree.wal.end() - Lsn(self.tree.state.snapshots.refreshed_at.load(Relaxed));
        let due = logged > 4 * self.client.region.marks_used() as u64;
        due.then(|| self.refresh_horizon()).transpose().map(|_| due)
    }

    pub(super) fn refresh_horizon(self) -> Result<()> {
        let (tree, list) = (self.tree, &self.tree.state.snapshots);
        let _held = list.latch.acquire(self.client, Mode::Exclusive, SNAPSHOTS)?;
        let mut floor = tree.visible_end().0;
        // A snapshot that our pass misses finds this value, and turns it back to `SOME`.
        let counting =
            list.in_use.fetch_update(SeqCst, SeqCst, |seen| (seen != NONE).then_some(COUNTING)).is_ok();
        let (mut positions, mut any) = (Vec::new(), false);
        for (_, mark) in self.client.region.marks() {
            any = true;
            let position = mark & !(AT | FROM_HERE_ON);
            if mark & AT != 0 { positions.push(position) } else { floor = floor.min(position) }
        }
        if counting && !any {
            let _ = list.in_use.compare_exchange(COUNTING, NONE, SeqCst, SeqCst);
        }
        positions.sort_unstable();
        positions.dedup();
        floor = positions.get(LISTED).map_or(floor, |&unlisted| floor.min(unlisted));
        positions.truncate(LISTED);

        let sequence = list.sequence.load(Relaxed) | 1;
        list.sequence.store(sequence, Relaxed);
        // Pairs with the fence in `with_horizon`.
        fence(Release);
        list.floor.store(floor, Relaxed);
        kill_point!("snapshot.listing");
        list.count.store(positions.len() as u64, Relaxed);
        list.positions.iter().zip(positions).for_each(|(listed, position)| listed.store(position, Relaxed));
        list.refreshed_at.store(tree.wal.end().0, Relaxed);
        // Pairs with the acquire in `with_horizon`.
        list.sequence.store(sequence + 1, Release);
        Ok(())
    }
}
