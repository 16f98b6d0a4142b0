//! Checkpoints, and returning the space of free pages to the filesystem.
//!
//! Rules:
//! 1. The redo point is the log's reserved end: every change before it has marked its pages dirty. It never
//!    moves back, and the log is durable up to it before the header names it.
//! 2. A page's space goes back only if it was free at a redo point that is now durable. Redo then
//!    never reads it: any later life of it begins with an image.
//! 3. A hole is made only under the page's map, while that still shows it free. Whoever claimed the
//!    space before that, and allocates the page after, sees the punch sequence move and claims it again.
//!
//! It touches the pool, its file, the start of the log and the allocation hints. It changes no page,
//! and latches no page but a map, shared. One client runs it at a time.

use super::saved_hints;
use crate::Result;
use crate::latch::Mode;
use crate::latch_order::VACUUM;
use crate::log::{Lsn, SharedLog};
use crate::os::kill_point;
use crate::pool::{BLOCK, Heat, OptimisticRead, OwnerData, PAGE_SIZE, Page, PageId, PageView, PoolClient};
use crate::tree::page::address::map_id;
use crate::tree::page::bitmap::{self, PAGES_PER_MAP};
use crate::tree::page::kind::PageKind;
use crate::tree::read::fetch::try_copy;
use crate::tree::read::maps::{map_count, read_map};
use crate::tree::state::allocation_hints::AllocationHints;
use crate::tree::state::dead_versions::DeadVersionMap;
use crate::tree::state::drop_epoch::DropEpoch;
use crate::tree::state::vacuum_pass::VacuumPass;

/// How many holes are made under one hold of a map, which keeps allocation waiting.
const HOLES_AT_ONCE: usize = 16;

#[derive(Clone, Copy)]
pub struct CheckpointOptions<'o> {
    /// Where the log must be kept from, given the redo point. It is asked before the log is synced.
    pub keep_from: &'o dyn Fn(Lsn) -> Result<Lsn>,
    /// So much of the log that is dropped keeps its files, for reuse. With none, the double-write file shrinks too.
    pub spare_log_bytes: u64,
    /// Whether the space of free pages is returned to the filesystem.
    pub return_space: bool,
}

pub struct Checkpointer<'a> {
    pub pages: PoolClient<'a>,
    pub log: &'a SharedLog,
    pub drop_epoch: &'a DropEpoch,
    pub hints: &'a AllocationHints,
    pub vacuum: &'a VacuumPass,
    pub dead_versions: &'a DeadVersionMap,
}

/// A copy of an allocation map. It is the map as of the redo point if `read` is still valid by then.
struct MapCopy<'a> {
    number: u32,
    read: OptimisticRead<'a>,
    bytes: Box<Page>,
}

impl<'a> Checkpointer<'a> {
    /// Writes every dirty page, and drops the log before them, unless `go_on` says no first.
    pub fn run(&self, options: CheckpointOptions<'_>, go_on: &dyn Fn() -> bool) -> Result<()> {
        let Self { pages, log, hints, .. } = *self;
        let client = pages.client;
        // Nobody waits for a snapshot, so nothing else would notice that its holder has died.
        client.region.reaper().reap_some();

        let mut maps = if options.return_space { self.copy_maps()? } else { Vec::new() };
        let maps_copied = maps.len();
        let unreturned_pages = hints.unreturned_pages();
        let redo = log.end();
        maps.retain(|map| map.read.is_valid());
        kill_point!("checkpoint.begun");

        if !pages.write_all(go_on)? {
            return Ok(());
        }
        kill_point!("checkpoint.pages_written");

        let kept = (options.keep_from)(redo)?.min(redo);
        let returns_all_space = maps_copied > 0 && maps.len() == maps_copied;
        let returned_pages = if returns_all_space { unreturned_pages } else { 0 };
        let saved_hints = self.save_hints(hints.unreturned_pages().saturating_sub(returned_pages))?;
        let durable = log.durable();
        assert!(redo >= pages.pool.redo(), "the redo point moves back");
        assert!(redo <= durable, "the redo point is ahead of the log");
        pages.write_header(|header| {
            header.redo = redo.0;
            header.log_end = header.log_end.max(durable.0);
            header.owner_data = saved_hints;
        })?;
        log.space().drop_before(client, kept, kept, options.spare_log_bytes)?;
        if options.spare_log_bytes == 0 {
            pages.space().shed_copies()?;
        }
        hints.restart_searches();
        tracing::debug!(path = %client.region.path().display(), redo = redo.0, "checkpoint");
        maps.iter().try_for_each(|map| self.return_space(map, redo))?;
        // Only now, so that a death or an error leaves the work to the next checkpoint.
        hints.reduce_unreturned_pages(returned_pages);
        Ok(())
    }

    /// Returns once the log is durable up to here, and so holds the work that the hints no longer ask for.
    fn save_hints(&self, unreturned_pages: u64) -> Result<OwnerData> {
        let held = self.vacuum.latch.acquire(self.pages.client, Mode::Exclusive, VACUUM)?;
        // Each is set before such a row has its position, and cleared only after the row has gone.
        let may_have_system_rows =
            self.drop_epoch.load().has_range_tombstones() || self.dead_versions.is_pass_wanted();
        let saved = saved_hints::save(unreturned_pages, self.dead_versions, may_have_system_rows);
        drop(held);
        self.log.flush(self.pages.client, self.log.end()).map(|()| saved)
    }

    fn copy_maps(&self) -> Result<Vec<MapCopy<'a>>> {
        let mut maps = Vec::new();
        for number in 0..map_count(self.pages)? {
            let mut map =
                MapCopy { number, read: read_map(self.pages, number)?, bytes: Box::new([0; PAGE_SIZE]) };
            // The caller validates the read, once it has its redo point.
            try_copy(&map.read, &mut map.bytes);
            maps.push(map);
        }
        Ok(maps)
    }

    /// Makes holes of the pages that one map shows free both now and at `redo`.
    fn return_space(&self, at_redo: &MapCopy<'_>, redo: Lsn) -> Result<()> {
        let pages = self.pages;
        assert!(pages.pool.redo() >= redo, "space is returned before its redo point is durable");
        let map = map_id(at_redo.number);
        let page_of_bit = |bit: usize| PageId(map.0 + 1 + bit as u64);
        // The file's header has its first block.
        let pages_in_file = (pages.pool.file().data().size()? / BLOCK as u64).saturating_sub(1);
        let end = PAGES_PER_MAP.min(pages_in_file.saturating_sub(page_of_bit(0).0) as usize);
        let mut next = 0;
        while next < end {
            let now = pages.latch(map, Mode::Shared, Heat::Warm)?;
            kill_point!("checkpoint.returning_space");
            let is_free = |bit: usize| {
                !bitmap::is_in_use(PageView::of(&at_redo.bytes), bit)
                    && !bitmap::is_in_use(PageView::of(now.page()), bit)
            };
            for _ in 0..HOLES_AT_ONCE {
                let Some(start) = (next..end).find(|&bit| is_free(bit)) else { return Ok(()) };
                next = (start..end).find(|&bit| !is_free(bit)).unwrap_or(end);
                pages.space().punch(page_of_bit(start)..page_of_bit(next))?;
            }
        }
        Ok(())
    }
}

/// For a full disk: gives back the room in the double-write file that one batch of this tree cannot need.
pub fn trim_double(pages: PoolClient<'_>) -> Result<()> {
    // While this is held, nobody allocates from it or adds a second.
    let first_map = pages.latch(map_id(0), Mode::Shared, Heat::Warm)?;
    let view = PageView::of(first_map.page());
    if PageKind::Map.is_kind_of(view) && bitmap::map_count(view) == 1 {
        return pages.space().trim_double(1 + bitmap::usage(view).in_use);
    }
    drop(first_map);
    pages.space().trim_double(PAGES_PER_MAP as u64)
}
