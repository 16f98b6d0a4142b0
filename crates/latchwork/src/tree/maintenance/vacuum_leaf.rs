//! Vacuuming one leaf: pruning it, merging it if that leaves it sparse, and marking it if all that
//! stays is dead. Any client may, at any time.
//!
//! It touches the map of dead versions, and whatever `prune`, `merge` and `all_dead` do.

use crate::Result;
use crate::log::Lsn;
use crate::pool::{Heat, OptimisticRead, PAGE_SIZE};
use crate::tree::page::cell::VersionKey;
use crate::tree::page::node::{LEAF, Node, StableNode};
use crate::tree::read::cursor::BarrenLeaf;
use crate::tree::read::fetch::copy_page;
use crate::tree::read::search::{Side, descend};
use crate::tree::write::all_dead;
use crate::tree::write::merge::{merge_around, merge_into_previous};
use crate::tree::write::prune::{self, prune};
use crate::tree::write::writer::Writer;

pub fn find_cold_leaf<'a>(writer: &Writer<'a>, target: VersionKey<'_>) -> Result<OptimisticRead<'a>> {
    descend(writer.pages, target, LEAF, Side::From, Heat::Cold)
}

/// What to do about garbage that cannot be removed.
#[derive(Clone, Copy)]
pub struct Parking {
    /// What died by here has stayed for a whole pass.
    pub up_to: Lsn,
    /// Whether some snapshot is before that, whose end will unpark it.
    pub has_lasting_snapshot: bool,
}

/// Vacuums the leaf of `target`. If dead versions stay, it keeps its bit, or has it parked.
pub fn vacuum_fully(writer: &Writer<'_>, target: VersionKey<'_>, parking: Parking) -> Result<()> {
    // A tombstone that stays for want of a sync is not pinned.
    let park_up_to = parking.up_to.min(writer.log.durable());
    // A merge can bring a key's versions together, or give a page the neighbour that it lacked.
    while prune(writer, &find_cold_leaf(writer, target)?)? || merge_around(writer, target)? {}
    let (id, mut copy) = (find_cold_leaf(writer, target)?.id, [0; PAGE_SIZE]);
    copy_page(writer.pages, id, Heat::Cold, &mut copy)?;
    let leaf = StableNode::new(&copy);
    match leaf.deaths_left_behind().max().filter(|_| leaf.is_leaf()) {
        None => {}
        Some(latest) if latest > park_up_to => writer.dead_versions.insert(id),
        // Only a merge frees that, and then sets the bit.
        Some(_) if !parking.has_lasting_snapshot && prune::leaves_only_a_fence_tombstone(leaf) => {}
        // A snapshot that was being opened has lowered the horizon's floor for a moment.
        Some(_) if !parking.has_lasting_snapshot => writer.dead_versions.insert(id),
        Some(_) => {
            if !writer.dead_versions.park(writer.pages.client.region, Some(id)) {
                writer.dead_versions.insert(id);
            }
            mark_if_all_dead(writer, leaf)?;
        }
    }
    Ok(())
}

/// Marks the leaf of which this is a copy, if that is worth trying.
pub fn mark_if_all_dead(writer: &Writer<'_>, copy: StableNode<'_>) -> Result<()> {
    let is_worth_trying = copy.count() > 0
        && !copy.is_all_dead()
        && all_dead::dead_since(copy, &writer.range_tombstones()?, writer.log.durable()).is_some();
    if is_worth_trying { all_dead::mark(writer, copy.lower()) } else { Ok(()) }
}

/// For a walk over leaves that have just been pruned. The next leaf may be about to be emptied too, so
/// merging with it is left to vacuum.
pub fn merge_in_passing(writer: &Writer<'_>, target: VersionKey<'_>) -> Result<()> {
    let read = find_cold_leaf(writer, target)?;
    // Not validated: a wrong guess costs one attempt, or leaves one page sparse.
    if Node::new(read.view()).is_sparse() {
        // First, so that no death leaves it for good. The bit of a page that is freed costs little.
        writer.dead_versions.insert(read.id);
        if merge_into_previous(writer, target)? {
            // The parent may now be sparse too, and vacuum reaches it only through a leaf that is still there.
            writer.dead_versions.insert(find_cold_leaf(writer, target)?.id);
        }
    }
    Ok(())
}

/// Sees to it that the next scan need not cross a leaf in which this one found no entry.
pub fn vacuum_behind_scan(writer: &Writer<'_>, barren: BarrenLeaf<'_>) -> Result<()> {
    let (target, mut copy) = (barren.copy.lower(), [0; PAGE_SIZE]);
    let leaf = if barren.is_edited {
        copy_page(writer.pages, find_cold_leaf(writer, target)?.id, Heat::Cold, &mut copy)?;
        StableNode::new(&copy)
    } else if barren.copy.needs_vacuum() {
        barren.copy
    } else {
        return Ok(());
    };
    if !leaf.is_leaf() {
        Ok(())
    } else if prune::would_remove_any(writer, leaf)? {
        prune(writer, &find_cold_leaf(writer, target)?)?;
        merge_in_passing(writer, target)
    } else {
        mark_if_all_dead(writer, leaf)
    }
}
