//! The log's shared state, and one process's view of it.
//!
//! Positions only grow, and stand in this order: start, durable, reserved, prepared.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use super::record::Salt;
use super::ring::Ring;
use super::salvage::RingNote;
use super::segments::{LogDirectory, Segments};
use super::{Lsn, SyncMethod};
use crate::disk::{ALIGN, Buffer};
use crate::latch::RawLatch;
use crate::os::sync::AtomicU64;
use crate::shm::{Bytes, CacheLine, EventCount, Layout, Mapped, Offset, Region, SalvageNote, shared_struct};

/// How many clients may copy records in at once.
pub const LANES: usize = 16;

shared_struct! {
    pub struct Lane {
        pub latch: RawLatch,
        /// The progress value: `IDLE`, or with `FILLING` the record's start, or a try at it.
        pub progress: AtomicU64,
    }
}

pub const IDLE: u64 = 0;
pub const FILLING: u64 = 2;

shared_struct! {
    /// What every append reads, and only a leader or a preparer writes.
    pub struct Positions {
        pub durable: AtomicU64,
        /// The files have room up to here.
        pub prepared: AtomicU64,
        /// The ring has space up to here.
        pub ring_claimed: AtomicU64,
        /// The end of the last group whose write or sync failed, and the system's error number.
        pub failed: AtomicU64,
        pub failure: AtomicU64,
        pub identity: AtomicU64,
        pub epoch: AtomicU64,
    }
}

shared_struct! {
    /// The state of group commit; see `group_commit.rs`.
    pub struct Leadership {
        pub write_latch: RawLatch,
        /// Twice the groups that have ended, plus one while a group is being written.
        pub round: AtomicU64,
        /// The end of that group.
        pub target: AtomicU64,
        /// The most nanoseconds that a group's write and sync have taken. Relaxed: it is only reported.
        pub longest_sync: AtomicU64,
        /// Members of even and of odd groups sleep on these.
        pub event_counts: [EventCount; 2],
        /// Readers that follow the durable end sleep on this.
        pub durable_moved: EventCount,
    }
}

shared_struct! {
    pub struct LogState {
        /// The end of the last record reserved: the one word that all appenders write.
        pub reserved: CacheLine<AtomicU64>,
        pub positions: CacheLine<Positions>,
        pub lanes: [CacheLine<Lane>; LANES],
        pub leadership: CacheLine<Leadership>,
        /// Held to make, recycle or remove segments, and to write the control file.
        pub space_latch: RawLatch,
        /// Held to wait for room in the ring.
        pub room_latch: RawLatch,
        /// Held throughout the appending of a chain.
        pub chain_latch: RawLatch,
        /// No chain has a fragment past this position.
        pub chains_end: AtomicU64,
        /// Records before this position are dropped.
        pub start: AtomicU64,
        /// Where the current epoch began.
        pub epoch_start: AtomicU64,
        /// Not zero once the control file durably names that epoch. Relaxed: the space latch orders it.
        pub has_begun_epoch: AtomicU64,
        pub segment_size: AtomicU64,
    }
}

/// Where the log lies in a region.
pub struct LogOffsets {
    state: Offset<LogState>,
    ring: Offset<Bytes>,
}

impl LogOffsets {
    pub fn lay_out(layout: &mut Layout, ring_size: usize) -> (Self, SalvageNote) {
        let place = Self { state: layout.one(), ring: layout.bytes(ring_size, ring_size, 4096) };
        layout.defer(&place.ring, 0..ring_size);
        let state = place.state.offset();
        let positions = state + std::mem::offset_of!(LogState, positions);
        let note = RingNote {
            epoch_at: (positions + std::mem::offset_of!(Positions, epoch)) as u64,
            durable_at: (positions + std::mem::offset_of!(Positions, durable)) as u64,
            reserved_at: (state + std::mem::offset_of!(LogState, reserved)) as u64,
            ring_at: place.ring.offset() as u64,
            ring_size: ring_size as u64,
        };
        (place, zerocopy::transmute!(note))
    }

    pub(super) fn state(&self, region: &Region) -> Mapped<LogState> {
        self.state.within(region.mapping())
    }
}

/// What every job of the log works on: its state, its ring and its files.
pub struct LogCore {
    pub(super) state: Mapped<LogState>,
    pub(super) ring: Ring,
    pub(super) segments: Segments,
    pub(super) salt: Salt,
    /// Where this process's leader puts a small group together.
    pub(super) scratch: Mutex<Buffer>,
    /// The end of the last group that this process could not write, though another might. Relaxed: it
    /// only turns this process's next commits away sooner.
    pub(super) failed_here: std::sync::atomic::AtomicU64,
}

impl LogCore {
    /// Joins a log that has been recovered.
    pub(super) fn attach(
        region: &Region,
        offsets: &LogOffsets,
        directory: LogDirectory,
        method: SyncMethod,
    ) -> Self {
        let state = offsets.state(region);
        // Relaxed: set before the open lock opened, and never changed.
        let salt = Salt {
            identity: state.positions.identity.load(Relaxed),
            epoch: state.positions.epoch.load(Relaxed) as u32,
        };
        let segments = Segments::new(directory, salt.identity, state.segment_size.load(Relaxed), method);
        Self {
            state,
            ring: Ring(offsets.ring.within(region.mapping())),
            segments,
            salt,
            scratch: Mutex::default(),
            failed_here: 0.into(),
        }
    }

    pub fn identity(&self) -> u64 {
        self.salt.identity
    }

    /// The end of the last record reserved.
    #[inline]
    pub fn end(&self) -> Lsn {
        // Pairs with the exchange in `reserve`: we see all that earlier appenders did before it.
        Lsn(self.state.reserved.load(SeqCst))
    }

    #[inline]
    pub fn durable(&self) -> Lsn {
        // Pairs with the store in `lead`.
        Lsn(self.state.positions.durable.load(Acquire))
    }

    /// The block that holds the durable end is written again with the next group, so it stays.
    #[inline]
    pub(super) fn ring_limit(&self, durable: Lsn) -> Lsn {
        durable.align_down(ALIGN) + self.ring.size()
    }

    #[inline]
    pub(super) fn is_in_doubt(&self, durable: Lsn) -> bool {
        // Pairs with the store in `note_failure`.
        self.state.positions.failed.load(Acquire).max(self.failed_here.load(Relaxed)) > durable.0
    }

    /// Whether the log is unsynced because this process, in particular, could not write it.
    pub fn is_unwritable_here(&self) -> bool {
        self.failed_here.load(Relaxed) > self.durable().0
    }

    /// The files have room up to here.
    #[inline]
    pub(super) fn prepared(&self) -> Lsn {
        // Pairs with the store in `prepare`.
        Lsn(self.state.positions.prepared.load(Acquire))
    }

    /// The ring has space up to here.
    #[inline]
    pub(super) fn ring_claimed(&self) -> Lsn {
        // Relaxed: the kernel orders a claim against the page faults that follow.
        Lsn(self.state.positions.ring_claimed.load(Relaxed))
    }

    /// False while the files are as the last process to close them left them.
    pub fn has_begun_epoch(&self) -> bool {
        self.state.has_begun_epoch.load(Relaxed) != 0
    }

    pub fn start(&self) -> Lsn {
        // Pairs with the store in `drop_before`.
        Lsn(self.state.start.load(Acquire))
    }

    #[inline]
    pub fn ring_size(&self) -> usize {
        self.ring.size()
    }

    /// The longest payload that one record holds.
    #[inline]
    pub fn max_payload(&self) -> usize {
        self.ring.size() / 4
    }

    /// How many groups have been written since the region was made.
    pub fn syncs(&self) -> u64 {
        self.state.leadership.round.load(Relaxed) / 2
    }

    pub fn longest_sync(&self) -> std::time::Duration {
        std::time::Duration::from_nanos(self.state.leadership.longest_sync.load(Relaxed))
    }
}
