//! Seeing inside a database: its statistics, and the check of its files.

use std::path::PathBuf;
use std::time::Duration;

use super::catalog::CATALOG;
use super::commit::{COMMITS, CONFLICTS};
use super::engine::Engine;
use super::expiry::Index;
use super::kind::LAST_TABLE;
use super::snapshot::Sight;
use super::{Db, Snapshot};
use crate::latch::GroupStats;
use crate::pool::{self, HITS, MISSES};
use crate::shm::{Activity, Sleeper};
use crate::tree::{Counted, Purpose};
use crate::{Result, latch_order, tree};

/// A database's sizes and activity. Counters cover all processes, since the first of those now
/// attached opened it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The disk space that the data files take.
    pub data_bytes: u64,
    /// The disk space that the log takes.
    pub log_bytes: u64,
    /// The pages, of 8 KiB, up to the last one in use.
    pub pages: u64,
    /// How many of those are free.
    pub free_pages: u64,
    /// The bytes of log that recovery would read.
    pub log_since_checkpoint: u64,
    /// The cache size in force, in bytes.
    pub cache_size: u64,
    /// How much of it has been used.
    pub cache_used: u64,
    /// Pages found in the cache.
    pub cache_hits: u64,
    /// Pages read from the file.
    pub cache_misses: u64,
    /// Commits that went through, other than those that only read.
    pub commits: u64,
    /// Commits turned back by a conflict.
    pub conflicts: u64,
    /// Syncs of the log. Each covers a group of commits.
    pub syncs: u64,
    /// The longest that writing and syncing one group took, which tells the disk's stalls from others.
    pub longest_sync: Duration,
    /// Processes that died holding or awaiting a latch, and were cleared up after.
    pub resets: u64,
    /// Checkpoints taken.
    pub checkpoints: u64,
    /// The limit in force.
    pub max_clients: u64,
    /// The file behind the shared memory; `None` if this process has it to itself.
    pub region: Option<PathBuf>,
    /// Whether the shared memory is on huge pages. A small database does not ask for them.
    pub huge_pages: bool,
    /// The ids of the attached processes, each as its own PID namespace knows it.
    pub processes: Vec<u32>,
    /// Who holds the oldest snapshot, iterator or transaction.
    pub oldest_snapshot: Option<SnapshotHolder>,
    /// The waits in each group of latches.
    pub waits: Vec<GroupStats>,
    /// The clients that are asleep in such a wait now.
    pub blocked: Vec<Blocked>,
}

/// The holder of a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotHolder {
    /// Its process.
    pub pid: u32,
    /// How much has been logged since the snapshot was taken.
    pub log_bytes_behind: u64,
}

/// A client that waits for another.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Blocked {
    /// Its process.
    pub pid: u32,
    /// The name of the group of latches that it waits in.
    pub group: String,
    /// The process that it waits for, where there is just one.
    pub holder: Option<u32>,
}

/// What [`Db::check`](super::Db::check) found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "damage is reported in the report, not as an error"]
pub struct CheckReport {
    /// The pages, of 8 KiB, up to the last one in use.
    pub pages: u64,
    /// How many of those are free.
    pub free_pages: u64,
    /// The keys in all tables.
    pub entries: u64,
    /// The first hundred faults, each with its file and offset.
    pub problems: Vec<String>,
}

impl CheckReport {
    /// Whether nothing is wrong.
    pub fn is_ok(&self) -> bool {
        self.problems.is_empty()
    }
}

pub fn stats(engine: &Engine) -> Result<Stats> {
    let (region, tree, pool) = (&engine.region, &engine.tree, &engine.tree.pool);
    region.reaper().reap_some();
    let tree::PageCounts { spanned: pages, free: free_pages } =
        engine.with_spare_access(|access| access.page_counts())?;
    let holder = |tree::OldestSnapshot { pid, position }| SnapshotHolder {
        pid,
        log_bytes_behind: tree.log.end() - position,
    };
    let blocked = |Sleeper { pid, group_index, holder }| {
        Some(Blocked { pid, group: latch_order::COUNTED.get(group_index)?.name.into(), holder })
    };
    Ok(Stats {
        data_bytes: pool.file().disk_use()?,
        log_bytes: tree.log.space().disk_use()?,
        pages,
        free_pages,
        log_since_checkpoint: tree.log.end() - pool.redo(),
        cache_size: (pool.capacity() * pool::BLOCK) as u64,
        cache_used: (pool.frames_used() * pool::BLOCK) as u64,
        cache_hits: Activity(region).total(HITS),
        cache_misses: Activity(region).total(MISSES),
        commits: Activity(region).total(COMMITS),
        conflicts: Activity(region).total(CONFLICTS),
        syncs: tree.log.syncs(),
        longest_sync: tree.log.longest_sync(),
        resets: region.resets(),
        checkpoints: pool.checkpoints(),
        max_clients: region.max_clients() as u64,
        region: region.location().map(Into::into),
        huge_pages: region.space.has_huge_pages(),
        oldest_snapshot: tree.oldest_snapshot(region).map(holder),
        processes: Activity(region).pids(),
        waits: latch_order::COUNTED
            .iter()
            .map(|group| GroupStats::read(region, group.index.into(), group.name))
            .collect(),
        blocked: Activity(region).sleepers().filter_map(blocked).collect(),
    })
}

/// Checks the tree and its tables.
pub fn check(db: &Db) -> Result<CheckReport> {
    let engine = db.engine()?;
    let access = engine.access()?;
    let counted =
        Counted { keys: [CATALOG + 1, LAST_TABLE + 1].map(u64::to_be_bytes), time: engine.clock.now() };
    let tree::Findings { entries, mut problems } = access.check(counted)?;
    if problems.is_empty() && engine.alarms.may_have_deadlines() {
        Index::of(db)?.check(&Snapshot::new(db, Purpose::Reading, Sight::Hasty)?, &mut problems)?;
    }
    let tree::PageCounts { spanned: pages, free: free_pages } = access
        .page_counts()
        .or_else(|error| if problems.is_empty() { Err(error) } else { Ok(Default::default()) })?;
    Ok(CheckReport { pages, free_pages, entries, problems })
}
