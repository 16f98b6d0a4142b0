//! The tree as its user sees it: [`Tree`] is one process's view, and [`Access`] one client's.
//!
//! Rules:
//! 1. Only these two hold the log, the pool and all the shared state. They do no job themselves, but
//!    hand each the parts that it needs.
//!
//! The methods of `Access` that close the gate, or wait for it, are with the commit path in `commit`.

use super::maintenance::check::{self, Findings};
use super::maintenance::checkpoint::{CheckpointOptions, Checkpointer};
use super::maintenance::vacuum::Vacuum;
use super::maintenance::{recovery, saved_hints};
use super::page::bitmap;
use super::page::cell::VersionKey;
use super::page::edit::NodeBuilder;
use super::page::node::LEAF;
use super::page::overflow::OverflowRef;
use super::read::cursor::Cursor;
use super::read::lookup::{self, Lookup};
use super::read::maps::{self, PageCounts};
use super::read::overflow;
use super::state::allocation_hints::AllocationHints;
use super::state::dead_versions::DeadVersionMap;
use super::state::gate::{Gate, GatePass};
use super::state::snapshots::{self, OldestSnapshot, OpenSnapshot, SnapshotList, Snapshots};
use super::write::mtr::WriteContext;
use crate::Result;
use crate::log::{Lsn, SharedLog};
use crate::pool::{self, Block, LogHooks, PageFileHeader, PoolClient, SharedPool, TornPage};
use crate::shm::{CacheLine, Client, Mapped, Offset, Region, shared_struct};

shared_struct! {
    pub struct TreeState {
        gate: Gate,
        snapshots: SnapshotList,
        hints: CacheLine<AllocationHints>,
        dead_versions: DeadVersionMap,
    }
}

/// A tree, with the log and the pool that it stands on.
pub struct Tree {
    pub log: SharedLog,
    pub pool: SharedPool,
    state: Mapped<TreeState>,
}

impl Tree {
    pub fn attach(region: &Region, offset: &Offset<TreeState>, log: SharedLog, pool: SharedPool) -> Self {
        Self { log, pool, state: offset.within(region.mapping()) }
    }

    /// The pages of an empty tree: its first allocation map, and its root.
    pub fn first_pages() -> [Block; 2] {
        let [mut map, mut root] = [[0; _]; 2];
        bitmap::format_first(pool::page_of(&mut map));
        NodeBuilder::new(pool::page_of(&mut root), LEAF, VersionKey::LOWEST, None);
        [map, root]
    }

    #[inline]
    pub fn access<'a>(&'a self, client: Client<'a>) -> Access<'a> {
        Access { tree: self, client }
    }

    #[inline]
    pub(super) fn gate(&self) -> &Gate {
        &self.state.gate
    }

    #[inline]
    pub(super) fn snapshots(&self) -> Snapshots<'_> {
        Snapshots { list: &self.state.snapshots, gate: self.gate(), log: &self.log }
    }

    /// The latest position at which every commit is whole. It never moves back.
    #[inline]
    pub fn visible_end(&self) -> Lsn {
        self.gate().visible_end(&self.log)
    }

    /// Whether a large commit is hidden though it will count, so that a reader must settle it first.
    #[inline]
    pub fn has_commit_in_doubt(&self) -> bool {
        self.gate().has_commit_in_doubt()
    }

    pub fn is_in_large_commit(&self) -> bool {
        !self.gate().is_open()
    }

    /// Whether a large commit has been left unfinished. If its owner is dead, that is cleared up after.
    pub fn has_abandoned_large_commit(&self, region: &Region) -> bool {
        let owner = || self.gate().latch.exclusive_holder();
        self.is_in_large_commit() && {
            owner().inspect(|&owner| region.reaper().reap_owner_of(owner));
            owner().is_none() && self.is_in_large_commit()
        }
    }

    pub fn take_snapshot(&self, region: &Region) -> Result<OpenSnapshot> {
        self.snapshots().open(region)
    }

    /// The oldest snapshot that a live process holds. Dead holders of older ones are cleared away.
    pub fn oldest_snapshot(&self, region: &Region) -> Option<OldestSnapshot> {
        snapshots::oldest(region)
    }

    /// Whether some leaf may hold dead versions.
    #[inline]
    pub fn needs_vacuum(&self) -> bool {
        !self.state.dead_versions.is_empty()
    }

    /// Whether enough pages have been freed to be worth returning their space to the filesystem.
    pub fn has_space_to_return(&self) -> bool {
        self.state.hints.has_space_to_return()
    }
}

impl LogHooks for Tree {
    fn sync_to(&self, client: Client<'_>, position: Lsn) -> Result<()> {
        self.log.flush(client, position)?;
        assert!(position.min(self.log.end()) <= self.log.durable(), "a page is ahead of the log");
        Ok(())
    }

    fn end(&self) -> Option<Lsn> {
        Some(self.log.end())
    }

    fn rebuild(&self, client: Client<'_>, redo: Lsn, pages: &mut [TornPage]) -> Result<()> {
        // This turns the dead writer's record into padding, unless it was whole.
        let end = self.log.end();
        self.log.flush(client, end)?;
        self.log.replay(redo, end, |end, bytes| Ok(recovery::redo_on_torn_pages(pages, bytes, end)))?;
        for page in pages {
            self.state.dead_versions.insert(page.id);
        }
        Ok(())
    }
}

/// One client's access to the tree.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub tree: &'a Tree,
    pub client: Client<'a>,
}

impl<'a> Access<'a> {
    #[inline]
    pub fn pages(self) -> PoolClient<'a> {
        PoolClient { pool: &self.tree.pool, client: self.client, hooks: self.tree }
    }

    #[inline]
    pub(super) fn write_context(self, pass: GatePass<'a>) -> WriteContext<'a> {
        let TreeState { hints, dead_versions, .. } = &*self.tree.state;
        WriteContext { pages: self.pages(), log: &self.tree.log, pass, hints, dead_versions }
    }

    /// Brings the pages up to the end of the log, and starts the tree's shared state in a new region.
    /// Nobody else is attached.
    pub fn recover(self, header: &PageFileHeader) -> Result<()> {
        let TreeState { gate, hints, dead_versions, .. } = &*self.tree.state;
        self.pages().recover(header)?;
        saved_hints::restore(&header.owner_data, hints, dead_versions);
        let unfinished = recovery::redo_all(self.pages(), &self.tree.log, dead_versions, Lsn(header.redo))?;
        gate.start(unfinished);
        Ok(())
    }

    /// Reads `key` as of an open snapshot, or as it is now, into `out`.
    #[inline]
    pub fn get(self, key: &[u8], snapshot: Option<Lsn>, out: &mut Vec<u8>) -> Result<Lookup> {
        debug_assert!(
            snapshot.is_none() || !self.tree.snapshots().none_exists(),
            "a snapshot is not counted"
        );
        lookup::get(self.pages(), self.tree.gate(), key, snapshot, out, || self.hold_gate_open().map(drop))
    }

    /// Puts the bytes of `value` in `out`. The caller holds a snapshot that sees it.
    pub fn read_overflow(self, value: OverflowRef, out: &mut Vec<u8>) -> Result<()> {
        overflow::read(self.pages(), value, out)
    }

    /// Gives `cursor` its next leaf.
    pub fn load_leaf(self, cursor: &mut Cursor) -> Result<()> {
        cursor.load_leaf(self.pages(), &self.tree.log)
    }

    pub fn page_counts(self) -> Result<PageCounts> {
        maps::page_counts(self.pages())
    }

    /// `None` while the gate is closed.
    fn try_begin_vacuum(self) -> Option<Vacuum<'a>> {
        let pass = self.tree.gate().try_pass()?;
        Some(Vacuum { context: self.write_context(pass), snapshots: self.tree.snapshots() })
    }

    /// Vacuums each leaf that needs it, until `go_on` says no or the gate closes. One client at a time.
    pub fn vacuum(self, go_on: &dyn Fn() -> bool) -> Result<()> {
        self.try_begin_vacuum().map_or(Ok(()), |vacuum| vacuum.run(go_on))
    }

    /// Vacuums the leaf that `cursor` has finished, if that gave it no entry.
    pub fn vacuum_behind(self, cursor: &Cursor) {
        if let Some(leaf) = cursor.barren_leaf()
            && let Some(vacuum) = self.try_begin_vacuum()
            && let Err(error) = vacuum.run_behind_scan(leaf)
        {
            // The read goes on regardless: a full disk must not fail it.
            tracing::debug!(%error, "a leaf was left with its dead versions");
        }
    }

    fn checkpointer(self) -> Checkpointer<'a> {
        let TreeState { gate, hints, dead_versions, .. } = &*self.tree.state;
        Checkpointer { pages: self.pages(), log: &self.tree.log, gate, hints, dead_versions }
    }

    /// Writes every dirty page, and drops the log before them. One client at a time.
    pub fn checkpoint(self, options: CheckpointOptions, go_on: &dyn Fn() -> bool) -> Result<()> {
        self.checkpointer().run(options, None, go_on)
    }

    /// Vacuums, takes a checkpoint and returns all free space. Behind a closed gate nothing is
    /// vacuumed or found free, so this holds it open until it has its redo point.
    pub fn reclaim(self, go_on: &dyn Fn() -> bool) -> Result<()> {
        let held_open = self.hold_gate_open()?;
        self.vacuum(go_on)?;
        let options = CheckpointOptions { spare_log_bytes: 0, return_space: true };
        self.checkpointer().run(options, Some(held_open), go_on)
    }

    /// Verifies the whole tree, and counts the live entries from `first_key` on.
    pub fn check(self, first_key: &[u8]) -> Result<Findings> {
        check::check(self.pages(), &self.tree.log, first_key, || self.close_gate())
    }
}
