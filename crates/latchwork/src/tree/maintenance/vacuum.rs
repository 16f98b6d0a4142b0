//! Vacuum: pruning the leaves that no write will, and merging those that this leaves sparse.
//!
//! Rules:
//! 1. One client at a time goes over the map of dead versions. Any client may vacuum a single leaf.
//! 2. It stops when the gate closes. A leaf that it has not finished, or whose dead versions a
//!    snapshot still pins, keeps its bit.
//!
//! It touches the map of dead versions and the snapshots' horizon, and whatever `prune` and `merge` do.

use crate::os::kill_point;
use crate::pool::{Heat, PAGE_SIZE};
use crate::tree::page::address::PageNo;
use crate::tree::page::bitmap::{self, PAGES_PER_MAP};
use crate::tree::page::cell::VersionKey;
use crate::tree::page::node::{LEAF, StableNode};
use crate::tree::read::fetch::copy_page;
use crate::tree::read::maps::{map_count, read_map};
use crate::tree::read::search::{Side, descend};
use crate::tree::state::dead_versions::BITS;
use crate::tree::state::snapshots::Snapshots;
use crate::tree::write::merge::merge_around;
use crate::tree::write::mtr::WriteContext;
use crate::tree::write::prune::prune;
use crate::{Error, Result};

pub struct Vacuum<'a> {
    pub context: WriteContext<'a>,
    pub snapshots: Snapshots<'a>,
}

impl Vacuum<'_> {
    /// Vacuums each leaf that has its bit set, until `go_on` says no or the gate closes.
    pub fn run(&self, go_on: &dyn Fn() -> bool) -> Result<()> {
        let WriteContext { pages, pass, dead_versions, .. } = self.context;
        if dead_versions.is_empty() {
            return Ok(());
        }
        self.snapshots.refresh_horizon(pages.client)?;
        let page_count = map_count(pages)? as usize * PAGES_PER_MAP;
        dead_versions.restore_abandoned_bit();
        for bit in dead_versions.set_bits() {
            if !go_on() || !pass.is_valid() {
                return Ok(());
            }
            dead_versions.begin_vacuum_of(bit);
            kill_point!("tree.vacuuming");
            let mut pages_of_bit = (bit..page_count).step_by(BITS);
            let vacuumed = pages_of_bit.try_for_each(|page| self.vacuum_page(PageNo(page as u32)));
            if vacuumed.is_err() || !pass.is_valid() {
                dead_versions.set(bit);
            }
            dead_versions.end_vacuum_of(bit);
            vacuumed?;
        }
        dead_versions.refresh_any();
        Ok(())
    }

    /// Vacuums a leaf in which a scan found no entry, if any of its tombstones can go. A queue's
    /// reader then does not cross it again. `copy` is the scan's.
    pub fn run_behind_scan(&self, copy: StableNode<'_>) -> Result<()> {
        let client = self.context.pages.client;
        let tombstones = copy.cells().filter(|cell| cell.meta.is_tombstone());
        let Some(earliest) = tombstones.map(|cell| cell.stamp).min() else { return Ok(()) };
        let can_go = || self.snapshots.with_horizon(client, |horizon| earliest <= horizon.oldest());
        if can_go()? || (self.snapshots.refresh_horizon_if_due(client)? && can_go()?) {
            self.vacuum_leaf(copy.lower())?;
        }
        Ok(())
    }

    /// Vacuums a page, if it is a leaf.
    fn vacuum_page(&self, page: PageNo) -> Result<()> {
        let pages = self.context.pages;
        // Not validated: it only saves reading a page that is free.
        if !bitmap::is_in_use(read_map(pages, page.map())?.view(), page.bit()) {
            return Ok(());
        }
        let mut copy = [0; PAGE_SIZE];
        match copy_page(pages, page.id(), Heat::Cold, &mut copy) {
            // It may be allocated to a value and not yet written. Real damage is for readers to report.
            Err(Error::Damaged { .. }) => return Ok(()),
            other => other?,
        }
        let node = StableNode::new(&copy);
        if node.is_leaf() { self.vacuum_leaf(node.lower()) } else { Ok(()) }
    }

    /// Prunes the leaf of `target`, and merges it if that leaves it sparse.
    fn vacuum_leaf(&self, target: VersionKey<'_>) -> Result<()> {
        let context = &self.context;
        let find_leaf = || descend(context.pages, target, LEAF, Side::From, Heat::Cold);
        // A merge can bring a key's versions together, or give a page the neighbour that it lacked.
        while context.pass.is_valid() {
            if !prune(context, self.snapshots, &find_leaf()?)? && !merge_around(context, target)? {
                break;
            }
        }
        let (id, mut copy) = (find_leaf()?.id, [0; PAGE_SIZE]);
        copy_page(context.pages, id, Heat::Cold, &mut copy)?;
        if StableNode::new(&copy).needs_vacuum() {
            context.dead_versions.insert(id);
        }
        Ok(())
    }
}
