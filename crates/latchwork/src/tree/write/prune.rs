//! Pruning: removing from one leaf the versions that nobody can see.
//!
//! Rules:
//! 1. A version goes when no snapshot sees it, if it is superseded, or is deleted by a range tombstone
//!    that is as durable as was asked. But a key's newest stays while a transaction is older than it.
//! 2. A tombstone goes when it is as durable as was asked, older than every transaction, and the last
//!    version of its key that stays.
//! 3. An overflow value's pages are freed along with its cell.
//! 4. If not all can go at once, the oldest go first, so that no version is bared under a tombstone.
//!
//! It touches one leaf and a few allocation maps and granule maps, and reads and refreshes the snapshots' horizon.

use arrayvec::ArrayVec;

use super::granules::GranuleChanges;
use super::latch_plan::{LatchPlan, PageHandle};
use super::mtr::MiniTransaction;
use super::writer::Writer;
use crate::Result;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::{OptimisticRead, PageView};
use crate::tree::page::bitmap::Allocation;
use crate::tree::page::cell::{Cell, NEWEST, NOW};
use crate::tree::page::granule;
use crate::tree::page::kind::PageKind;
use crate::tree::page::node::{MAX_CELLS, StableNode};
use crate::tree::page::overflow::OverflowRef;
use crate::tree::page::system_row;
use crate::tree::read::fetch::unexpected_page;
use crate::tree::read::maps::{GranuleMap, find_granule_map};
use crate::tree::read::range_tombstones::RangeTombstones;
use crate::tree::state::snapshots::Horizon;

/// The most maps that one pruning latches; any one value has at most four.
const MOST_MAPS_HELD: usize = 6;
/// When no more than one cell in so many can go, a fresher horizon is worth asking for.
const POOR_YIELD: usize = 8;

/// Of cells in a leaf, ascending.
type Indexes = ArrayVec<u16, MAX_CELLS>;

/// Removes what no snapshot sees from a page, if it is a leaf. False if there was nothing to remove.
pub fn prune<'a>(writer: &'a Writer<'a>, page: &OptimisticRead<'a>) -> Result<bool> {
    let range_tombstones = writer.range_tombstones()?;
    remove_versions(writer, page, |leaf| dead_versions(writer, leaf, &range_tombstones))
}

/// Whether `prune` is worth calling on the leaf of which this is a copy.
pub fn would_remove_any(writer: &Writer<'_>, copy: StableNode<'_>) -> Result<bool> {
    Ok(!dead_versions(writer, copy, &writer.range_tombstones()?)?.is_empty())
}

/// Removes the versions of an aborted large commit from a page, if it is a leaf. False if there
/// was nothing to remove.
pub fn undo<'a>(writer: &'a Writer<'a>, stamp: Lsn, page: &OptimisticRead<'a>) -> Result<bool> {
    remove_versions(writer, page, |leaf| {
        let stamped = (0..leaf.count()).filter(|&index| leaf.cell(index).stamp == stamp);
        Ok(stamped.map(|index| index as u16).collect())
    })
}

/// Removes some or all of the cells that `choose` names. True means that another call may find more.
fn remove_versions<'a>(
    writer: &'a Writer<'a>,
    read: &OptimisticRead<'a>,
    choose: impl Fn(StableNode<'_>) -> Result<Indexes>,
) -> Result<bool> {
    let mut plan = LatchPlan::default();
    let page = plan.add(read);
    loop {
        let mut mtr = MiniTransaction::new(writer);
        if !mtr.latch(&plan)? {
            return Ok(true);
        }
        let leaf = mtr.node(page);
        if PageKind::of(leaf.view).is_none() || (leaf.is_leaf() && !leaf.has_only_known_cells()) {
            return Err(mtr.unexpected(page));
        }
        let indexes = if leaf.is_leaf() { choose(leaf)? } else { Indexes::new() };
        if indexes.is_empty() {
            return Ok(false);
        }
        let mut granules = GranuleChanges::default();
        let removed = match free_overflow_values(&mut mtr, page, &indexes, &mut granules)? {
            None => &indexes[..],
            Some(Unmapped { value, position }) => {
                let maps_held = plan.page_count() - 1;
                if maps_held == 0 || maps_held + value.extent().in_maps().count() < MOST_MAPS_HELD {
                    drop(mtr);
                    add_maps_of(writer, &mut plan, value, read)?;
                    continue;
                }
                &indexes[position + 1..]
            }
        };
        if removed.is_empty() {
            // The leaf has changed, and the maps that we hold are of no use.
            return Ok(true);
        }
        granules.free(writer, &mut mtr)?;
        mtr.redo(page).remove(removed);
        kill_point!("tree.pruning");
        mtr.commit()?;
        return Ok(true);
    }
}

/// An overflow value whose maps are not held.
struct Unmapped {
    value: OverflowRef,
    /// Of its cell, among those that are to go.
    position: usize,
}

/// Frees the pages of the cells at `indexes`, from the last back by rule 4, as far as the maps are held.
fn free_overflow_values(
    mtr: &mut MiniTransaction<'_>,
    page: PageHandle,
    indexes: &[u16],
    changes: &mut GranuleChanges,
) -> Result<Option<Unmapped>> {
    for (position, &index) in indexes.iter().enumerate().rev() {
        let leaf = mtr.node(page);
        let cell = leaf.cell(index.into());
        if !cell.meta.is_overflow() {
            continue;
        }
        let value = leaf.overflow(&cell);
        let unmapped = Ok(Some(Unmapped { value, position }));
        match value.granules() {
            Some(granules) if !granules.is_well_formed() => return Err(mtr.unexpected(page)),
            _ if !mtr.holds_maps_of(value.extent()) => return unmapped,
            None => mtr.free(value.extent())?,
            Some(granules) => {
                let is_its_map = |held: PageView<'_>| granule::is_map_of_number(held, granules.map_number());
                let Some(map) = mtr.handle_where(is_its_map) else { return unmapped };
                if !changes.flip(mtr, map, granules, Allocation::InUse) {
                    return Err(mtr.unexpected(map));
                }
            }
        }
    }
    Ok(None)
}

fn add_maps_of<'a>(
    writer: &Writer<'a>,
    plan: &mut LatchPlan<'a>,
    value: OverflowRef,
    leaf: &OptimisticRead<'a>,
) -> Result<()> {
    plan.add_maps(writer.pages, value.extent())?;
    match value
        .granules()
        .map(|granules| find_granule_map(writer.pages, granules.map_number()))
        .transpose()?
    {
        Some(GranuleMap::Exists(map)) => _ = plan.add_once(&map),
        Some(_) => return Err(unexpected_page(writer.pages, leaf.id)),
        None => {}
    }
    Ok(())
}

fn dead_versions(
    writer: &Writer<'_>,
    leaf: StableNode<'_>,
    range_tombstones: &RangeTombstones,
) -> Result<Indexes> {
    let (snapshots, client) = (writer.snapshots, writer.pages.client);
    let look = || {
        snapshots.with_horizon(client, |horizon| judge(leaf, horizon, range_tombstones, writer.log.durable()))
    };
    let verdict = look()?;
    let is_poor = verdict.dead.len() <= leaf.count() / POOR_YIELD;
    if is_poor && verdict.any_pinned && snapshots.refresh_horizon_if_due(client)? {
        return Ok(look()?.dead);
    }
    Ok(verdict.dead)
}

struct Verdict {
    /// The cells that nobody can see.
    dead: Indexes,
    /// Whether a superseded version or a tombstone had to stay, which a fresher horizon might let go.
    any_pinned: bool,
}

/// Applies rules 1 and 2. `durable` is the log's durable end.
fn judge(
    leaf: StableNode<'_>,
    horizon: &Horizon<'_>,
    range_tombstones: &RangeTombstones,
    durable: Lsn,
) -> Verdict {
    let mut verdict = Verdict { dead: Indexes::new(), any_pinned: false };
    let cover = range_tombstones.over(leaf, |tombstone| tombstone.sync_needed <= durable);
    let first_system_row = leaf.indexes_of(system_row::FIRST_KEY..system_row::FIRST_KEY).start;
    // Whether a version stays that is older than the one at `index`, and of its key.
    let mut older_stays = false;
    for index in (0..leaf.count()).rev() {
        let (cell, superseded_at) = (leaf.cell(index), leaf.superseded_at(index));
        let until = superseded_at.into_iter().chain(cover.deleted_at(index, cell.stamp)).min();
        let is_dead = match until {
            Some(until) => Some(
                !horizon.sees(cell.stamp, until)
                    && (superseded_at.is_some() || cell.stamp <= horizon.oldest_transaction),
            ),
            None if cell.meta.is_tombstone() && cell.stamp <= NOW => Some(
                (cell.stamp <= horizon.oldest_transaction || index >= first_system_row)
                    && cell.sync_needed() <= durable
                    && !older_stays
                    && !goes_on_in_next_leaf(leaf, &cell),
            ),
            None => None,
        };
        match is_dead {
            Some(true) => verdict.dead.push(index as u16),
            Some(false) => verdict.any_pinned = true,
            None => {}
        }
        older_stays = superseded_at.is_some() && (older_stays || is_dead != Some(true));
    }
    verdict.dead.reverse();
    verdict
}

/// Whether the leaf's only garbage is a tombstone that must stay, as its key goes on past the upper fence.
pub fn leaves_only_a_fence_tombstone(leaf: StableNode<'_>) -> bool {
    let is_fence_tombstone =
        |last: Cell| last.meta.is_tombstone() && last.stamp <= NOW && goes_on_in_next_leaf(leaf, &last);
    leaf.deaths_left_behind().count() == 1 && leaf.cells().last().is_some_and(is_fence_tombstone)
}

/// Whether older versions of the cell's key may lie past the upper fence.
fn goes_on_in_next_leaf(leaf: StableNode<'_>, cell: &Cell) -> bool {
    leaf.upper().is_some_and(|upper| upper.stamp != NEWEST && upper.key == leaf.key(cell))
}

#[cfg(test)]
mod tests;
