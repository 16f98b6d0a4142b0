//! What a database's region holds, and how large it is made.

use super::alarms::Alarms;
use super::cleaner::CleanerState;
use super::clock::Clock;
use super::flusher::Unsynced;
use super::history::HistoryState;
use super::options::Options;
use super::reserve::ReserveState;
use super::structure_state::StructureOffsets;
use super::turn::Turn;
use super::upkeep::UpkeepState;
use super::watches::Watches;
use crate::disk::format::Features;
use crate::latch::RawLatch;
use crate::log::{self, LogOffsets};
use crate::os::election::Election;
use crate::pool::{CacheSize, PoolOffsets};
use crate::shm::{CacheLine, Contents, Layout, Offset, SalvageNote, WorthSaving};
use crate::tree;

/// Where memory is short, the log's ring takes one part in this many, down to the least.
const RING_SHARE: u64 = 8;
const LEAST_RING_SIZE: u64 = 1 << 20;

pub struct Offsets {
    pub upkeep: Offset<UpkeepState>,
    pub upkeep_latch: Offset<RawLatch>,
    pub unsynced: Offset<CacheLine<Unsynced>>,
    pub supervisors: Offset<CacheLine<Election>>,
    pub cleaner: Offset<CacheLine<CleanerState>>,
    pub reserve: Offset<ReserveState>,
    pub turn: Offset<Turn>,
    pub watches: Offset<Watches>,
    pub alarms: Offset<CacheLine<Alarms>>,
    pub clock: Offset<CacheLine<Clock>>,
    pub history: Offset<HistoryState>,
    pub structures: StructureOffsets,
    pub tree: Offset<tree::TreeState>,
    pub log: LogOffsets,
    pub pool: PoolOffsets,
}

impl Contents for Options {
    type Offsets = Offsets;
    const WORTH_SAVING: Option<WorthSaving> = Some(log::worth_saving);

    fn known_features(&self) -> Features {
        self.tuning.known_features
    }

    fn max_clients(&self) -> usize {
        self.max_clients
    }

    fn sizes(&self, budget: u64) -> [u64; 3] {
        let fitting_ring = 1 << (budget / RING_SHARE).max(LEAST_RING_SIZE).ilog2();
        let ring_size = (self.tuning.ring_size as u64).min(fitting_ring);
        let fixed =
            ring_size + (size_of::<tree::TreeState>() + size_of::<Watches>() + size_of::<Turn>()) as u64;
        let [cache_bytes, is_default] =
            CacheSize::new(self.cache_size, budget.saturating_sub(fixed)).to_words();
        [ring_size, cache_bytes, is_default]
    }

    fn lay_out(&self, layout: &mut Layout, [ring_size, cache_size @ ..]: [u64; 3]) -> (Offsets, SalvageNote) {
        let (upkeep, upkeep_latch) = (layout.one(), layout.one());
        let (unsynced, supervisors, cleaner) = (layout.one(), layout.one(), layout.one());
        let (reserve, turn, watches) = (layout.one(), layout.one(), layout.one());
        let (alarms, clock, structure_words) = (layout.one(), layout.one(), layout.one());
        let history = layout.one();
        let tree = tree::TreeState::lay_out(layout);
        let (log, note) = LogOffsets::lay_out(layout, ring_size as usize);
        let pool = PoolOffsets::lay_out(layout, CacheSize::from_words(cache_size));
        let structures = StructureOffsets::lay_out(layout, structure_words, cache_size[0] as usize);
        (
            Offsets {
                upkeep,
                upkeep_latch,
                unsynced,
                supervisors,
                cleaner,
                reserve,
                turn,
                watches,
                alarms,
                clock,
                history,
                structures,
                tree,
                log,
                pool,
            },
            note,
        )
    }
}
