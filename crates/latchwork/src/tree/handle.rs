//! The tree as its user sees it: [`Tree`] is one process's view, and [`Access`] one client's.
//!
//! Rules:
//! 1. Only these two hold the log, the pool and all the shared state. They hand each job
//!    the parts that it needs, and put the steps of both recoveries in order.

use std::mem::offset_of;

use super::commit::system_rows::write_system_rows;
use super::features::WRITE_ONCE_VALUES;
use super::maintenance::check::{self, Counted, Findings};
use super::maintenance::checkpoint::{self, CheckpointOptions, Checkpointer};
use super::maintenance::revoked::Revoked;
use super::maintenance::vacuum::Vacuum;
use super::maintenance::{gated, recovery, saved_hints, vacuum_leaf};
use super::page::bitmap;
use super::page::cell::{CommitId, NOW, VersionKey};
use super::page::edit::NodeBuilder;
use super::page::node::LEAF;
use super::page::overflow::OverflowRef;
use super::read::cursor::Cursor;
use super::read::fetch::unexpected_page;
use super::read::lookup::{self, Copied, Lookup};
use super::read::maps::{self, PageCounts};
use super::read::overflow;
use super::read::range_tombstones::RangeTombstoneCache;
use super::read::reader::Reader;
use super::read::sample;
use super::read::search::find_leaf;
use super::read::system_rows::{self, Row};
use super::state::allocation_hints::AllocationHints;
use super::state::commit_table::{CommitTable, Phase};
use super::state::dead_versions::DeadVersionMap;
use super::state::drop_epoch::DropEpoch;
use super::state::snapshots::{
    self, FutureSnapshot, OldestSnapshot, OpenSnapshot, Purpose, SnapshotList, Snapshots,
};
use super::state::vacuum_pass::VacuumPass;
use super::write::all_dead;
use super::write::change::Write;
use super::write::writer::Writer;
use crate::disk::format::Features;
use crate::log::{Lsn, SharedLog};
use crate::pool::{self, Block, LogHooks, PageFileHeader, PoolClient, SharedPool, TornPage};
use crate::shm::{CacheLine, Client, Layout, Mapped, Offset, Region, shared_struct};
use crate::{Error, Result};

shared_struct! {
    pub struct TreeState {
        drop_epoch: CacheLine<DropEpoch>,
        commits: CommitTable,
        snapshots: SnapshotList,
        hints: CacheLine<AllocationHints>,
        vacuum: VacuumPass,
        dead_versions: DeadVersionMap,
    }
}

impl TreeState {
    pub fn lay_out(layout: &mut Layout) -> Offset<Self> {
        let state = layout.one();
        for (field, deferred) in [
            (offset_of!(Self, snapshots), SnapshotList::DEFERRED),
            (offset_of!(Self, dead_versions), DeadVersionMap::DEFERRED),
        ] {
            layout.defer(&state, field + deferred.start..field + deferred.end);
        }
        state
    }
}

/// A tree, with the log and the pool that it stands on.
pub struct Tree {
    pub log: SharedLog,
    pub pool: SharedPool,
    state: Mapped<TreeState>,
    range_tombstone_cache: RangeTombstoneCache,
}

impl Tree {
    pub fn attach(region: &Region, offset: &Offset<TreeState>, log: SharedLog, pool: SharedPool) -> Self {
        Self { log, pool, state: offset.within(region.mapping()), range_tombstone_cache: Default::default() }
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
    fn snapshots(&self) -> Snapshots<'_> {
        Snapshots { list: &self.state.snapshots, log: &self.log }
    }

    pub fn take_snapshot(&self, region: &Region, purpose: Purpose) -> Result<OpenSnapshot> {
        self.snapshots().open(region, purpose)
    }

    pub fn future_snapshot<'r>(&self, region: &'r Region) -> Result<FutureSnapshot<'r>> {
        self.snapshots().open_future(region)
    }

    /// For a model, which puts the region back as it was.
    #[cfg(all(test, models))]
    pub fn forget_what_is_cached(&self) {
        self.range_tombstone_cache.forget();
        super::read::gaps::Gap::forget_all();
    }

    /// The oldest snapshot that a live process holds. Dead holders of older ones are cleared away.
    pub fn oldest_snapshot(&self, region: &Region) -> Option<OldestSnapshot> {
        snapshots::oldest(region)
    }

    #[inline]
    pub fn has_history(&self) -> bool {
        self.state.drop_epoch.load().has_history()
    }

    /// See [`DropEpoch::switch_history`].
    pub fn switch_history(&self, is_on: bool) {
        self.state.drop_epoch.switch_history(is_on);
    }

    /// Whether there may be garbage that is not parked, or a large commit that may leave some.
    #[inline]
    pub fn needs_vacuum(&self) -> bool {
        self.state.dead_versions.is_pass_wanted()
    }

    /// Whether some garbage waits for a snapshot to end.
    pub fn has_parked_garbage(&self) -> bool {
        self.state.dead_versions.has_parked()
    }

    /// Counts `pages` that have been allocated, and returns how many leaves their allocator must vacuum.
    pub fn vacuum_owed_for(&self, pages: u32) -> u64 {
        if self.needs_vacuum() { self.state.vacuum.charge_for(pages) } else { 0 }
    }

    pub fn is_vacuum_behind(&self) -> bool {
        self.needs_vacuum() && self.state.vacuum.is_behind()
    }

    /// Whether a large commit's owner has died, and vacuum has yet to notice.
    pub fn has_abandoned_commit(&self, region: &Region) -> bool {
        self.state.commits.has_abandoned(region)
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

    fn lets_pages_run_ahead(&self) -> bool {
        true
    }

    fn can_redo(&self) -> bool {
        true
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
    pub fn reader(self) -> Reader<'a> {
        let Tree { log, state, range_tombstone_cache, .. } = self.tree;
        Reader {
            pages: self.pages(),
            log,
            commits: &state.commits,
            drop_epoch: &state.drop_epoch,
            range_tombstone_cache,
        }
    }

    #[inline]
    pub fn writer(self) -> Writer<'a> {
        let TreeState { hints, dead_versions, .. } = &*self.tree.state;
        let (reader, snapshots) = (self.reader(), self.tree.snapshots());
        Writer {
            reader,
            snapshots,
            hints,
            dead_versions,
            pages_allocated: 0.into(),
            deadlines_ended: 0.into(),
        }
    }

    /// Brings the pages up to the end of the log, and starts the tree's shared state in a new region.
    /// Nobody else is attached.
    pub fn recover(self, header: &PageFileHeader) -> Result<()> {
        let (TreeState { drop_epoch, hints, dead_versions, .. }, log) = (&*self.tree.state, &self.tree.log);
        if Lsn(header.redo) < log.end() {
            // Redo changes the data file, which a process that only observes learns from the new epoch.
            log.space().begin_epoch(self.client)?;
        }
        let has_write_once_values = WRITE_ONCE_VALUES.without(header.features) == Features::NONE;
        let revoked = has_write_once_values.then(|| Revoked::gather(log, Lsn(header.redo))).transpose()?;
        let revoked = revoked.unwrap_or_default();
        self.pages().recover(header, &|page| revoked.up_to(page) > Lsn(0))?;
        // Otherwise the log does this before its first append. In a new database that is too late: no other name
        // may become durable before the data file's.
        if log.has_begun_epoch() || log.end() == Lsn(0) {
            self.tree.pool.file().sync_names()?;
        }
        saved_hints::restore(&header.owner_data, hints, dead_versions);
        let unfinished = recovery::redo_all(self.pages(), log, dead_versions, Lsn(header.redo), &revoked)?;
        let may_have_system_rows = header.features != Features::NONE
            && (saved_hints::may_have_system_rows(&header.owner_data) || Lsn(header.redo) < log.end());
        drop_epoch.start(may_have_system_rows);
        if may_have_system_rows {
            dead_versions.request_pass();
        }
        unfinished.map_or(Ok(()), |stamp| gated::undo(&self.writer(), stamp))
    }

    /// Reads `key` as of an open snapshot, or as it is now. See [`lookup::get`].
    #[inline]
    pub fn get(self, key: &[u8], snapshot: Option<Lsn>, out: &mut Vec<u8>, copied: Copied) -> Result<Lookup> {
        debug_assert!(
            snapshot.is_none_or(|position| position < self.tree.snapshots().ceiling()),
            "a snapshot is not counted"
        );
        lookup::get(&self.reader(), key, snapshot.unwrap_or(NOW), out, copied)
    }

    /// See [`lookup::get_stamped`].
    pub fn get_stamped(self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        lookup::get_stamped(self.pages(), key)
    }

    /// Puts the bytes of `value` in `out`. The caller holds a snapshot that sees it.
    pub fn read_overflow(self, value: OverflowRef, out: &mut Vec<u8>) -> Result<()> {
        overflow::read(self.pages(), value, out)
    }

    /// Fills `out` with those from `offset` on, likewise.
    pub fn read_overflow_part(self, value: OverflowRef, offset: usize, out: &mut [u8]) -> Result<()> {
        overflow::read_part(self.pages(), value, offset, out)
    }

    /// See [`system_rows::scan`].
    pub fn system_rows(self, keys: std::ops::Range<&[u8]>) -> Result<Vec<Row>> {
        system_rows::scan(self.pages(), keys)
    }

    pub fn write_system_row(self, write: Write<'_>) -> Result<()> {
        write_system_rows(&self.writer(), &[write])
    }

    /// Whether a large commit that has its position may yet commit. If not, any record that commits it is in the log.
    pub fn is_undecided(self, id: CommitId) -> Result<bool> {
        let commits = &self.tree.state.commits;
        commits.vacate_abandoned(self.client)?;
        Ok(matches!(commits.phase_of(id), Some(Phase::Ordering | Phase::Validating(_))))
    }

    /// Gives `cursor` its next leaf.
    pub fn load_leaf(self, cursor: &mut Cursor) -> Result<()> {
        cursor.load_leaf(&self.reader())
    }

    /// The error for a scan that has given `key` out of order.
    pub fn damage_at(self, key: &[u8]) -> Error {
        let leaf = find_leaf(self.pages(), VersionKey::newest(key));
        leaf.map_or_else(|error| error, |leaf| unexpected_page(self.pages(), leaf.id))
    }

    pub fn page_counts(self) -> Result<PageCounts> {
        maps::page_counts(self.pages())
    }

    pub fn trim_double(self) -> Result<()> {
        checkpoint::trim_double(self.pages())
    }

    /// Vacuums up to so many `leaves`. True if that ended a pass, or none was wanted.
    pub fn vacuum_step(self, leaves: u64) -> Result<bool> {
        Vacuum { writer: &self.writer(), pass: &self.tree.state.vacuum }.step(leaves)
    }

    /// Sees to it that the next scan need not cross what `cursor` has just found to hold no entry.
    pub fn vacuum_behind(self, cursor: &mut Cursor) {
        let marked =
            cursor.take_unmarked().map_or(Ok(()), |lower| all_dead::mark(&self.writer(), lower.as_ref()));
        let vacuumed =
            cursor.barren_leaf().map_or(Ok(()), |leaf| vacuum_leaf::vacuum_behind_scan(&self.writer(), leaf));
        if let Err(error) = marked.and(vacuumed) {
            // The read goes on regardless: a full disk must not fail it.
            tracing::debug!(%error, "a leaf was left with its dead versions");
        }
    }

    /// Writes every dirty page, and drops the log before them. One client at a time.
    pub fn checkpoint(self, options: CheckpointOptions<'_>, go_on: &dyn Fn() -> bool) -> Result<()> {
        let TreeState { drop_epoch, hints, vacuum, dead_versions, .. } = &*self.tree.state;
        Checkpointer { pages: self.pages(), log: &self.tree.log, drop_epoch, hints, vacuum, dead_versions }
            .run(options, go_on)
    }

    /// See [`sample::leaves`].
    pub fn sample_leaves(self, keys: std::ops::Range<Vec<u8>>) -> Result<Vec<sample::Stretch>> {
        sample::leaves(self.pages(), keys)
    }

    /// Verifies the whole tree.
    pub fn check(self, counted: Counted) -> Result<Findings> {
        check::check(&self.reader(), self.tree.snapshots(), counted)
    }
}
