//! Vacuum: removing the garbage that no write will. It goes in passes, and a pass in short steps, which
//! any client may take.
//!
//! Rules:
//! 1. A pass sweeps the abandoned commits, then the range tombstones, and then vacuums each leaf that has
//!    its bit set. It leaves what came after it began to the next, so it ends.
//! 2. What a snapshot has pinned for a whole pass is parked until a snapshot as old as that ends.
//! 3. Damage ends one sweep or one leaf, and keeps nothing else from being vacuumed.
//!
//! It touches the pass's state, the map of dead versions and the snapshots' horizon, and whatever `sweep`
//! and `vacuum_leaf` do.

use std::sync::atomic::Ordering::Relaxed;

use super::sweep::{self, Sweeper, Swept};
use super::vacuum_leaf::{Parking, vacuum_fully};
use crate::latch::Mode;
use crate::latch_order::VACUUM;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::{Heat, PAGE_SIZE};
use crate::tree::page::address::PageNo;
use crate::tree::page::bitmap::{self, PAGES_PER_MAP};
use crate::tree::page::cell::CommitId;
use crate::tree::page::node::StableNode;
use crate::tree::read::fetch::copy_page;
use crate::tree::read::maps::{map_count, read_map};
use crate::tree::read::system_rows::commits_with_rows;
use crate::tree::state::dead_versions::BITS;
use crate::tree::state::snapshots::Horizon;
use crate::tree::state::vacuum_pass::{Stage, VacuumPass};
use crate::tree::write::writer::Writer;
use crate::{Error, Result};

/// The most leaves in one step, for which the next client may have to wait.
pub const LEAVES_PER_STEP: u64 = 32;

pub struct Vacuum<'a> {
    pub writer: &'a Writer<'a>,
    pub pass: &'a VacuumPass,
}

impl Vacuum<'_> {
    /// Vacuums up to so many `leaves`. True if that ended a pass, or none was wanted.
    pub fn step(&self, leaves: u64) -> Result<bool> {
        let (pass, dead_versions) = (self.pass, self.writer.dead_versions);
        let _held = pass.latch.acquire(self.writer.pages.client, Mode::Exclusive, VACUUM)?;
        dead_versions.restore_abandoned_bit();
        let mut budget = leaves;
        loop {
            let (has_ended, next) = match pass.stage() {
                Stage::Idle if !self.begin_pass()? => return Ok(true),
                Stage::Idle => (Ok(true), Stage::AbandonedCommits),
                Stage::AbandonedCommits => (self.sweep_commits(&mut budget), Stage::RangeTombstones),
                Stage::RangeTombstones => (self.sweep_ranges(&mut budget), Stage::Leaves),
                Stage::Leaves => (self.vacuum_leaves(&mut budget), Stage::Idle),
            };
            if matches!(has_ended, Err(Error::Damaged { .. })) && next != Stage::Idle {
                pass.enter(next);
            }
            if !has_ended? {
                pass.repay(leaves);
                return Ok(false);
            }
            pass.enter(next);
            if next == Stage::Idle {
                pass.repay(u64::MAX);
                return self.end_pass().map(|()| true);
            }
        }
    }

    /// Applies rule 2. False if there is nothing to do.
    fn begin_pass(&self) -> Result<bool> {
        let (Self { writer, pass }, client) = (self, self.writer.pages.client);
        if !writer.dead_versions.is_pass_wanted() && !writer.dead_versions.has_parked() {
            return Ok(false);
        }
        writer.commits.vacate_abandoned(client)?;
        writer.snapshots.refresh_horizon(client)?;
        let pinning = |horizon: &Horizon<'_>, up_to: Lsn| {
            [horizon.count_before(up_to) as u64, horizon.oldest_transaction.min(up_to).0]
        };
        let (parked_up_to, last_floor) =
            (Lsn(pass.parked_up_to.load(Relaxed)), Lsn(pass.floor.load(Relaxed)));
        let (still_pinning, now_pinning, floor) = writer.snapshots.with_horizon(client, |horizon| {
            (pinning(horizon, parked_up_to), pinning(horizon, last_floor.min(horizon.floor)), horizon.floor)
        })?;
        let saved = [&pass.pinning_positions, &pass.pinning_transaction];
        if still_pinning != saved.map(|word| word.load(Relaxed)) {
            pass.forget_pinned_sweep();
            if writer.dead_versions.has_parked() {
                pass.swept_up_to.store(0, Relaxed);
                writer.dead_versions.unpark();
            }
        }
        pass.parked_up_to.store(last_floor.min(floor).0, Relaxed);
        saved.into_iter().zip(now_pinning).for_each(|(word, value)| word.store(value, Relaxed));
        pass.floor.store(floor.0, Relaxed);
        Ok(writer.dead_versions.is_pass_wanted())
    }

    fn parking(&self) -> Parking {
        let has_lasting_snapshot = self.pass.pinning_positions.load(Relaxed) > 0;
        Parking { up_to: Lsn(self.pass.parked_up_to.load(Relaxed)), has_lasting_snapshot }
    }

    /// Runs the sweep with this `stamp`, unless it has met damage in this pass.
    fn unless_damaged(&self, stamp: Lsn, sweep: impl FnOnce() -> Result<Swept>) -> Result<Swept> {
        if stamp.0 > self.pass.damaged_up_to.load(Relaxed) {
            match sweep() {
                Err(error @ Error::Damaged { .. }) => tracing::warn!(%error, "vacuum failed"),
                swept => return swept,
            }
            self.pass.damaged_up_to.store(stamp.0, Relaxed);
        }
        Ok(Swept::Damaged)
    }

    // Each stage gives false if it runs out of budget.

    fn sweep_commits(&self, budget: &mut u64) -> Result<bool> {
        let Self { writer, pass } = *self;
        let too_new = CommitId::new(Lsn(pass.floor.load(Relaxed)), 0);
        for id in commits_with_rows(writer.pages)? {
            if id < too_new && writer.commits.phase_of(id).is_none() {
                match self.unless_damaged(id.stamp(), || Sweeper { writer, pass, budget }.sweep_commit(id))? {
                    Swept::OutOfBudget => return Ok(false),
                    Swept::Blocked => break,
                    Swept::Finished | Swept::Pinned | Swept::Damaged => {}
                }
            }
        }
        Ok(true)
    }

    fn sweep_ranges(&self, budget: &mut u64) -> Result<bool> {
        let Self { writer, pass } = *self;
        let all = writer.range_tombstones()?;
        let due = pass.swept_up_to.load(Relaxed) + 1..=pass.floor.load(Relaxed);
        let mut unswept: Vec<_> =
            all.all().iter().filter(|tombstone| due.contains(&tombstone.stamp.0)).collect();
        unswept.sort_unstable_by_key(|tombstone| tombstone.stamp);
        for tombstone in unswept {
            let may_park = self.parking().has_lasting_snapshot && tombstone.stamp <= self.parking().up_to;
            if !may_park && sweep::pins(writer, tombstone)? {
                // That snapshot is likely to have ended by the next pass.
                break;
            }
            let sweep = || Sweeper { writer, pass, budget }.sweep_range(tombstone, &all);
            match self.unless_damaged(tombstone.stamp, sweep)? {
                Swept::OutOfBudget => return Ok(false),
                Swept::Finished | Swept::Damaged => {}
                Swept::Pinned if may_park && writer.dead_versions.park(writer.pages.client.region, None) => {
                    pass.swept_up_to.store(tombstone.stamp.0, Relaxed);
                }
                Swept::Pinned | Swept::Blocked => break,
            }
        }
        Ok(true)
    }

    fn vacuum_leaves(&self, budget: &mut u64) -> Result<bool> {
        let (dead_versions, next_bit) = (self.writer.dead_versions, &self.pass.next_bit);
        let page_count = map_count(self.writer.pages)? as usize * PAGES_PER_MAP;
        while let Some(bit) = dead_versions.next_set(next_bit.load(Relaxed) as usize) {
            if *budget == 0 {
                return Ok(false);
            }
            *budget -= 1;
            dead_versions.begin_vacuum_of(bit);
            kill_point!("tree.vacuuming");
            let mut pages_of_bit = (bit..page_count).step_by(BITS);
            let vacuumed = pages_of_bit.try_for_each(|page| self.vacuum_page(PageNo(page as u32)));
            if vacuumed.is_err() {
                dead_versions.set(bit);
            }
            dead_versions.end_vacuum_of(bit);
            if matches!(vacuumed, Ok(()) | Err(Error::Damaged { .. })) {
                next_bit.store(bit as u32 + 1, Relaxed);
            }
            vacuumed?;
        }
        Ok(true)
    }

    /// Vacuums a page, if it is a leaf.
    fn vacuum_page(&self, page: PageNo) -> Result<()> {
        let pages = self.writer.pages;
        // Not validated: it only saves reading a page that is free.
        if !bitmap::is_in_use(read_map(pages, page.map())?.view(), page.bit()) {
            return Ok(());
        }
        let mut copy = [0; PAGE_SIZE];
        match copy_page(pages, page.id(), Heat::Cold, &mut copy) {
            // It may be allocated to a value and not yet written. Real damage is for readers to report.
            Err(Error::Damaged { .. }) => return Ok(()),
            other => other?,
        };
        let node = StableNode::new(&copy);
        if node.is_leaf() { vacuum_fully(self.writer, node.lower(), self.parking()) } else { Ok(()) }
    }

    fn end_pass(&self) -> Result<()> {
        let writer = self.writer;
        writer.dead_versions.withdraw_request_unless(|| {
            let swept_up_to = Lsn(self.pass.swept_up_to.load(Relaxed));
            // The table first: an owner has its entry before it has a row.
            Ok(!writer.commits.is_empty()
                || !commits_with_rows(writer.pages)?.is_empty()
                || writer.range_tombstones()?.all().iter().any(|tombstone| tombstone.stamp > swept_up_to))
        })
    }
}
