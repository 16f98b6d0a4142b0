//! Snapshots, and their horizon: the cached list of them by which old versions are judged.
//!
//! Each open snapshot publishes its position in a reader slot of the region.
//!
//! Rules:
//! 1. A new snapshot publishes "all from here on" before it picks its position.
//! 2. The list has a floor, read before the reader slots were. Any snapshot that it lacks is at or
//!    above the floor. So a stale list only keeps more.
//! 3. Every snapshot is below the ceiling. A commit may overwrite a version that is at or above the
//!    ceiling, if it finds that so once its record has a position: every later snapshot is past that record.
//!
//! It touches its own words and the reader slots, and reads the log's end. It takes no
//! latch but its own.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::error::Commas;
use crate::latch::{Mode, RawLatch};
use crate::latch_order::SNAPSHOT_LIST;
use crate::log::{Lsn, SharedLog};
use crate::os::kill_point;
use crate::os::sync::{AtomicU64, fence};
use crate::shm::{CacheLine, Client, ReaderSlot, ReaderSlots, Region, shared_struct};
use crate::tree::redo::record::STAMP_ALIGNMENT;
use crate::{Error, Result};

/// With more positions than this, the floor comes down instead.
const MOST_LISTED: usize = 8192;
/// The same, in a small region that finds no memory for more.
const FIRST_LISTED: usize = 256;
/// So much log pays for reading one reader slot.
const LOG_BYTES_PER_SLOT: u64 = 4;

// A reader slot holds a position with one of these.
const AT: u64 = 1;
const FROM_HERE_ON: u64 = 2;
/// Beside `AT`: it is a transaction's.
const VALIDATES: u64 = 4;
const SLOT_FLAGS: u64 = AT | FROM_HERE_ON | VALIDATES;
const _: () = assert!(SLOT_FLAGS < STAMP_ALIGNMENT, "a position leaves the flags' bits clear");

// The ceiling is just past the newest snapshot, or one of these.
const NO_SNAPSHOT: u64 = 0;
/// A snapshot has opened since the last refresh began.
const UNKNOWN: u64 = u64::MAX;
/// A refresh is reading the reader slots, or found one that had no position yet.
const MEASURING: u64 = u64::MAX - 1;

shared_struct! {
    pub struct SnapshotList {
        /// Every access is `SeqCst`, and so is ordered against the reader slots and the reservations.
        ceiling: CacheLine<AtomicU64>,
        /// Held to refresh the list.
        latch: RawLatch,
        /// A sequence lock over the fields below: odd while they are being written, or if their
        /// writer died.
        sequence: AtomicU64,
        refreshed_at: AtomicU64,
        floor: AtomicU64,
        oldest_transaction: AtomicU64,
        count: AtomicU64,
        positions: [AtomicU64; MOST_LISTED],
    }
}

impl SnapshotList {
    /// The bytes that only a long list touches.
    pub const DEFERRED: Range<usize> =
        std::mem::offset_of!(Self, positions) + FIRST_LISTED * size_of::<u64>()..size_of::<Self>();
}

/// The list as it is being read. Relaxed: `with_horizon` validates it afterwards.
pub struct Horizon<'a> {
    pub floor: Lsn,
    /// No transaction is, or will be, before this.
    pub oldest_transaction: Lsn,
    /// In ascending order.
    pub positions: &'a [AtomicU64],
}

impl Horizon<'_> {
    /// Whether any snapshot may see a version stamped `from` and superseded at `until`.
    pub fn sees(&self, from: Lsn, until: Lsn) -> bool {
        if until > self.floor {
            return true;
        }
        let too_old = self.positions.partition_point(|position| position.load(Relaxed) < from.0);
        self.positions.get(too_old).is_some_and(|position| position.load(Relaxed) < until.0)
    }

    /// How many positions before `limit` have a snapshot. `limit` is no higher than the floor.
    pub fn count_before(&self, limit: Lsn) -> usize {
        self.positions.partition_point(|position| position.load(Relaxed) < limit.0)
    }
}

/// What a snapshot is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Reading,
    /// Its commit must find each key that has changed since, even one that has come and gone.
    Transaction,
}

/// A snapshot for the library's own use, at a position that is yet to be taken. It ends when dropped.
pub struct FutureSnapshot<'r> {
    region: &'r Region,
    reader_slot: ReaderSlot,
    earliest: Lsn,
}

impl FutureSnapshot<'_> {
    pub fn fix_at(&self, position: Lsn) {
        assert!(position >= self.earliest, "a snapshot is before what it published");
        // Pairs with the loads in `ReaderSlots::published`. Either value is right for a refresh to see.
        ReaderSlots(self.region).word(&self.reader_slot).store(position.0 | AT, Release);
    }

    /// Fixes it after every commit before the record that ends at `end`, and before that one.
    pub fn fix_just_before(&self, end: Lsn) -> Lsn {
        let position = Lsn(end.0 - STAMP_ALIGNMENT);
        self.fix_at(position);
        position
    }
}

impl Drop for FutureSnapshot<'_> {
    fn drop(&mut self) {
        ReaderSlots(self.region).release(&self.reader_slot);
    }
}

/// A snapshot, which lasts until its reader slot is released.
pub struct OpenSnapshot {
    pub reader_slot: ReaderSlot,
    pub position: Lsn,
}

pub struct OldestSnapshot {
    /// The process that holds it.
    pub pid: u32,
    pub position: Lsn,
}

/// One process's access to the snapshots of a tree.
#[derive(Clone, Copy)]
pub struct Snapshots<'a> {
    pub list: &'a SnapshotList,
    pub log: &'a SharedLog,
}

impl Snapshots<'_> {
    pub fn open(self, region: &Region, purpose: Purpose) -> Result<OpenSnapshot> {
        let (reader_slot, earliest) = self.keep_all_from_here_on(region)?;
        let position = self.log.end();
        debug_assert!(position >= earliest, "a snapshot is before what it published");
        debug_assert!(position < self.ceiling(), "a refresh missed a snapshot");
        let flags = if purpose == Purpose::Transaction { AT | VALIDATES } else { AT };
        // Pairs with the loads in `ReaderSlots::published`. Either value is right for a refresh to see.
        ReaderSlots(region).word(&reader_slot).store(position.0 | flags, Release);
        Ok(OpenSnapshot { reader_slot, position })
    }

    /// It may be fixed at any end that the log has after this call.
    pub fn open_future<'r>(self, region: &'r Region) -> Result<FutureSnapshot<'r>> {
        let (reader_slot, earliest) = self.keep_all_from_here_on(region)?;
        Ok(FutureSnapshot { region, reader_slot, earliest })
    }

    /// Rule 1. Returns the position that was published.
    #[inline]
    fn keep_all_from_here_on(self, region: &Region) -> Result<(ReaderSlot, Lsn)> {
        let reader_slot = ReaderSlots(region).claim()?.ok_or_else(|| too_many_snapshots(region))?;
        let (earliest, ceiling) = (self.log.end(), &self.list.ceiling);
        // Pairs with the loads in `ReaderSlots::published`: a refresh sees this, or we see its floor.
        ReaderSlots(region).word(&reader_slot).store(earliest.0 | FROM_HERE_ON, SeqCst);
        kill_point!("snapshot.opening");
        if ceiling.load(SeqCst) != UNKNOWN {
            ceiling.store(UNKNOWN, SeqCst);
        }
        Ok((reader_slot, earliest))
    }

    /// No snapshot sees a version that is stamped at or above this. Only a refresh lowers it.
    #[inline]
    pub fn ceiling(self) -> Lsn {
        // Pairs with the store in `keep_all_from_here_on`.
        Lsn(self.list.ceiling.load(SeqCst))
    }

    /// It may be false for a while after the last snapshot has ended.
    #[inline]
    pub fn none_exists(self) -> bool {
        self.ceiling() == Lsn(NO_SNAPSHOT)
    }

    /// Runs `judge`, perhaps several times, and returns what it made of a whole list.
    pub fn with_horizon<T>(self, client: Client<'_>, mut judge: impl FnMut(&Horizon<'_>) -> T) -> Result<T> {
        let list = self.list;
        loop {
            // Pairs with the last store in `publish`.
            let sequence = list.sequence.load(Acquire);
            let positions = &list.positions[..(list.count.load(Relaxed) as usize).min(MOST_LISTED)];
            let [floor, oldest_transaction] =
                [&list.floor, &list.oldest_transaction].map(|word| Lsn(word.load(Relaxed)));
            let verdict = judge(&Horizon { floor, oldest_transaction, positions });
            // Pairs with the fence in `publish`.
            fence(Acquire);
            if sequence % 2 == 1 {
                self.refresh_horizon(client)?;
            } else if list.sequence.load(Relaxed) == sequence {
                return Ok(verdict);
            }
        }
    }

    /// Refreshes the list, if enough has been logged since last time to pay for reading the reader
    /// slots. True if it did.
    pub fn refresh_horizon_if_due(self, client: Client<'_>) -> Result<bool> {
        // Relaxed: it only decides when to refresh.
        let logged = self.log.end() - Lsn(self.list.refreshed_at.load(Relaxed));
        let is_due = logged > LOG_BYTES_PER_SLOT * ReaderSlots(client.region).used() as u64;
        if is_due {
            self.refresh_horizon(client)?;
        }
        Ok(is_due)
    }

    pub fn refresh_horizon(self, client: Client<'_>) -> Result<()> {
        let ceiling = &self.list.ceiling;
        let _held = self.list.latch.acquire(client, Mode::Exclusive, SNAPSHOT_LIST)?;
        let mut floor = self.log.end();
        // Pairs with the load in `keep_all_from_here_on`: a snapshot that our pass misses finds this value,
        // and turns it to `UNKNOWN` before it picks its position. Only the latch's holder turns it back.
        let old_ceiling = ceiling
            .fetch_update(SeqCst, SeqCst, |seen| (seen == UNKNOWN).then_some(MEASURING))
            .map_or_else(|unchanged| unchanged, |_| MEASURING);
        let (mut positions, mut new_ceiling, mut oldest_transaction) = (Vec::new(), NO_SNAPSHOT, floor);
        for (_, published) in ReaderSlots(client.region).published() {
            let position = Lsn(published & !SLOT_FLAGS);
            if published & AT != 0 {
                positions.push(position);
                new_ceiling = new_ceiling.max(position.0 + 1);
            } else {
                floor = floor.min(position);
                new_ceiling = MEASURING;
            }
            if published & VALIDATES != 0 {
                oldest_transaction = oldest_transaction.min(position);
            }
        }
        if new_ceiling < old_ceiling {
            let _ = ceiling.compare_exchange(old_ceiling, new_ceiling, SeqCst, SeqCst);
        }
        positions.sort_unstable();
        positions.dedup();
        let has_room =
            positions.len() <= FIRST_LISTED || client.region.space.has_room_for(&self.list.positions);
        let most_listed = if has_room { MOST_LISTED } else { FIRST_LISTED };
        if let Some(&first_unlisted) = positions.get(most_listed) {
            floor = floor.min(first_unlisted);
            positions.truncate(most_listed);
        }
        self.publish(floor, oldest_transaction.min(floor), &positions);
        Ok(())
    }

    /// Writes the list. Its latch is held.
    fn publish(self, floor: Lsn, oldest_transaction: Lsn, positions: &[Lsn]) {
        assert!(positions.len() <= MOST_LISTED && positions.is_sorted(), "the list cannot be searched");
        assert!(floor <= self.log.end(), "the floor is above a snapshot that is yet to come");
        let list = self.list;
        let sequence = list.sequence.load(Relaxed) | 1;
        list.sequence.store(sequence, Relaxed);
        // Pairs with the fence in `with_horizon`.
        fence(Release);
        list.floor.store(floor.0, Relaxed);
        list.oldest_transaction.store(oldest_transaction.0, Relaxed);
        kill_point!("snapshot.listing");
        list.count.store(positions.len() as u64, Relaxed);
        for (listed, position) in list.positions.iter().zip(positions) {
            listed.store(position.0, Relaxed);
        }
        list.refreshed_at.store(self.log.end().0, Relaxed);
        // Pairs with the acquire in `with_horizon`.
        list.sequence.store(sequence + 1, Release);
    }
}

#[cold]
fn too_many_snapshots(region: &Region) -> Error {
    let limit = ReaderSlots(region).capacity();
    let detail = format!(
        "too many open snapshots, iterators and transactions; the limit is {}, four for each of `max_clients`",
        Commas(limit)
    );
    Error::limit(region.path(), limit, detail)
}

/// The oldest snapshot that a live process holds. Dead holders of older ones are cleared away.
pub fn oldest(region: &Region) -> Option<OldestSnapshot> {
    let mut by_age: Vec<_> = ReaderSlots(region)
        .published()
        .map(|(index, published)| (Lsn(published & !SLOT_FLAGS), index))
        .collect();
    by_age.sort_unstable();
    for (position, index) in by_age {
        if let Some(pid) = ReaderSlots(region).live_holder(index) {
            return Some(OldestSnapshot { pid, position });
        }
    }
    None
}
