//! How far the current pass of vacuum has got, so that any client can take its next step; and how much
//! of it the writers owe.
//!
//! Rules:
//! 1. The latch orders every field but the debt, so all are `Relaxed`. Each is stored only once it is
//!    true, so after a death some work is merely done again.
//! 2. While a pass is wanted, each page that is allocated adds to the debt, and each leaf that anyone
//!    vacuums takes from it. So garbage grows by no more than a fraction of what a pass must read.
//!
//! It touches only its own words.

use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::latch::RawLatch;
use crate::log::Lsn;
use crate::os::sync::{AtomicU16, AtomicU32, AtomicU64, fence};
use crate::shm::{CacheLine, shared_struct};
use crate::tree::page::cell::{MAX_KEY, Place};

/// The leaves owed for one page allocated.
const LEAVES_PER_PAGE: u64 = 4;
/// Writers help only beyond this debt, which is that of 16 MiB.
const ALLOWED_DEBT: u64 = 2048 * LEAVES_PER_PAGE;

shared_struct! {
    pub struct VacuumPass {
        debt: CacheLine<AtomicU64>,
        pub latch: RawLatch,
        stage: AtomicU32,
        /// In the stage of the leaves, the first bit that has not been seen to.
        pub next_bit: AtomicU32,
        /// In the other stages, the stamp up to which the sweeps that remain have met damage.
        pub damaged_up_to: AtomicU64,
        /// The horizon's floor as this pass began.
        pub floor: AtomicU64,
        /// That of the pass before. Garbage up to there that is still pinned is *parked*: it is not
        /// looked at again until a snapshot before this ends.
        pub parked_up_to: AtomicU64,
        /// How many positions before that had a snapshot, and the oldest with a transaction.
        pub pinning_positions: AtomicU64,
        pub pinning_transaction: AtomicU64,
        /// Range tombstones up to this stamp have been swept, and are parked.
        pub swept_up_to: AtomicU64,
        /// The stamp of the range tombstone or the commit that is being swept, or zero.
        sweep_of: AtomicU64,
        sweep_has_pinned: AtomicU32,
        sweep_key_len: AtomicU32,
        sweep_stamp: AtomicU64,
        sweep_key: [AtomicU16; MAX_KEY + 1],
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Idle,
    AbandonedCommits,
    RangeTombstones,
    Leaves,
}

/// How far a sweep over a range of keys has got.
pub struct SweepProgress {
    pub next: Place,
    /// Whether it has passed a version that a snapshot keeps.
    pub has_pinned: bool,
}

impl VacuumPass {
    pub fn stage(&self) -> Stage {
        let stages = [Stage::Idle, Stage::AbandonedCommits, Stage::RangeTombstones, Stage::Leaves];
        stages.get(self.stage.load(Relaxed) as usize).copied().unwrap_or(Stage::Idle)
    }

    pub fn enter(&self, stage: Stage) {
        self.next_bit.store(0, Relaxed);
        self.damaged_up_to.store(0, Relaxed);
        // Release keeps it behind the stores before it, for whoever follows our death.
        self.stage.store(stage as u32, Release);
    }

    /// `None` unless the sweep for `stamp` was the last to be saved.
    pub fn sweep_of(&self, stamp: Lsn) -> Option<SweepProgress> {
        (self.sweep_of.load(Relaxed) == stamp.0).then(|| {
            let bytes = self.sweep_key.iter().take(self.sweep_key_len.load(Relaxed) as usize);
            let key = bytes.map(|byte| byte.load(Relaxed) as u8).collect();
            let next = Place { key, stamp: Lsn(self.sweep_stamp.load(Relaxed)) };
            SweepProgress { next, has_pinned: self.sweep_has_pinned.load(Relaxed) != 0 }
        })
    }

    pub fn save_sweep(&self, stamp: Lsn, progress: &SweepProgress) {
        self.forget_sweep();
        // With the release below, it keeps the stores in order for whoever follows our death.
        fence(Release);
        for (saved, &byte) in self.sweep_key.iter().zip(&progress.next.key) {
            saved.store(byte.into(), Relaxed);
        }
        self.sweep_key_len.store(progress.next.key.len() as u32, Relaxed);
        self.sweep_stamp.store(progress.next.stamp.0, Relaxed);
        self.sweep_has_pinned.store(progress.has_pinned.into(), Relaxed);
        self.sweep_of.store(stamp.0, Release);
    }

    pub fn forget_sweep(&self) {
        self.sweep_of.store(0, Relaxed);
    }

    /// For when a snapshot has ended, which may be the one that pinned what a sweep has passed.
    pub fn forget_pinned_sweep(&self) {
        if self.sweep_has_pinned.load(Relaxed) != 0 {
            self.forget_sweep();
        }
    }

    /// Adds the debt for `pages`, and returns how many leaves their allocator must vacuum now.
    pub fn charge_for(&self, pages: u32) -> u64 {
        let owed = u64::from(pages) * LEAVES_PER_PAGE;
        (self.debt.fetch_add(owed, Relaxed) + owed).saturating_sub(ALLOWED_DEBT).min(owed)
    }

    /// Whether an allocator would have to vacuum.
    pub fn is_behind(&self) -> bool {
        self.debt.load(Relaxed) >= ALLOWED_DEBT
    }

    pub fn repay(&self, leaves: u64) {
        let _ = self.debt.fetch_update(Relaxed, Relaxed, |debt| Some(debt.saturating_sub(leaves)));
    }
}
