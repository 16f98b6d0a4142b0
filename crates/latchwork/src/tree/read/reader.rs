//! What one client needs to read versions.

use super::fetch::unexpected_page;
use super::outcomes::Outcomes;
use super::range_tombstones::{RangeTombstoneCache, RangeTombstones};
use super::search::find_leaf;
use crate::Result;
use crate::log::{Lsn, SharedLog};
use crate::pool::PoolClient;
use crate::tree::page::cell::VersionKey;
use crate::tree::page::node::{LEAF, Node};
use crate::tree::state::commit_table::CommitTable;
use crate::tree::state::drop_epoch::DropEpoch;

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub pages: PoolClient<'a>,
    pub log: &'a SharedLog,
    pub commits: &'a CommitTable,
    pub drop_epoch: &'a DropEpoch,
    pub range_tombstone_cache: &'a RangeTombstoneCache,
}

impl<'a> Reader<'a> {
    /// The list as it is now. No page is held.
    #[inline]
    pub fn range_tombstones(&self) -> Result<RangeTombstones> {
        self.range_tombstone_cache.current(self.pages, self.drop_epoch)
    }

    /// For a loop that tries a leaf again: fails if the parent leads to a leaf that does not cover `target`.
    #[cold]
    pub fn expect_sound_leaf(&self, target: VersionKey<'_>) -> Result<()> {
        let read = find_leaf(self.pages, target)?;
        let is_damaged = !Node::new(read.view()).covers(LEAF, target) && read.is_valid();
        if is_damaged { Err(unexpected_page(self.pages, read.id)) } else { Ok(()) }
    }

    /// For a client whose position or snapshot is `up_to`.
    #[inline]
    pub fn outcomes(&self, up_to: Lsn) -> Outcomes<'a> {
        Outcomes::new(self.pages, self.commits, up_to)
    }
}
