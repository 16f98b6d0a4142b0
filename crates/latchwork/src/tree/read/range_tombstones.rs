//! Range tombstones, and each process's copy of the list of them.
//!
//! One deletes every version in its range that is older than itself, without touching a leaf. Vacuum
//! removes those versions later, and then the tombstone.
//!
//! Rules:
//! 1. A reader takes the list after its snapshot, and before it reads a leaf. The list then has every
//!    tombstone that the snapshot sees, unless nothing is left for that one to delete.
//! 2. A list that still has a tombstone which has gone is as good as a new one.
//!
//! It touches the drop epoch, the system rows, and this process's copy.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use smallvec::SmallVec;

use super::fetch::unexpected_page;
use super::system_rows;
use crate::Result;
use crate::log::Lsn;
use crate::pool::PoolClient;
use crate::tree::page::node::StableNode;
use crate::tree::page::system_row::{self, KeyBounds};
use crate::tree::state::drop_epoch::{DropEpoch, Epoch};

pub struct RangeTombstone {
    /// It names the tombstone's rows.
    pub number: u64,
    pub keys: KeyBounds,
    pub stamp: Lsn,
    /// The position that must be durable before anyone acts on it.
    pub sync_needed: Lsn,
}

struct List {
    /// By their start, and then their end.
    sorted: Vec<RangeTombstone>,
    /// For each, the index of the one up to there that ends last.
    furthest: Vec<usize>,
}

impl List {
    fn new(mut sorted: Vec<RangeTombstone>) -> Self {
        sorted.sort_by(|one, other| {
            (&one.keys.start, &one.keys.end).cmp(&(&other.keys.start, &other.keys.end))
        });
        let furthest = (0..sorted.len()).scan(0, |furthest, index| {
            if sorted[index].keys.end > sorted[*furthest].keys.end {
                *furthest = index;
            }
            Some(*furthest)
        });
        Self { furthest: furthest.collect(), sorted }
    }
}

/// The range tombstones as of one epoch.
#[derive(Clone)]
pub struct RangeTombstones {
    pub epoch: Epoch,
    list: Option<Arc<List>>,
}

impl RangeTombstones {
    /// For keys that none can cover.
    pub const NONE: Self = Self { epoch: Epoch(0), list: None };

    #[cfg(test)]
    pub fn of(tombstones: Vec<RangeTombstone>) -> Self {
        Self { epoch: Epoch(1), list: Some(Arc::new(List::new(tombstones))) }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_none()
    }

    pub fn all(&self) -> &[RangeTombstone] {
        self.list.as_ref().map_or(&[], |list| &list.sorted)
    }

    /// Those that hold some key from `first` to `last`, both included. `None` is past every key.
    pub fn overlapping<'t>(
        &'t self,
        first: &[u8],
        last: Option<&[u8]>,
    ) -> impl Iterator<Item = &'t RangeTombstone> {
        let (sorted, furthest) = (self.all(), self.list.as_ref().map_or(&[][..], |list| &list.furthest));
        let begun =
            sorted.partition_point(|tombstone| last.is_none_or(|last| *tombstone.keys.start <= *last));
        let reaches = move |index: usize| *sorted[index].keys.end > *first;
        (0..begun)
            .rev()
            .take_while(move |&index| reaches(furthest[index]))
            .filter(move |&index| reaches(index))
            .map(|index| &sorted[index])
    }

    /// What has become, by `snapshot`, of the version of `key` with this `stamp`.
    #[inline]
    pub fn verdict_on(&self, key: &[u8], stamp: Lsn, snapshot: Lsn) -> Verdict {
        if self.is_empty() { Verdict::default() } else { self.search(key, stamp, snapshot) }
    }

    #[inline(never)]
    fn search(&self, key: &[u8], stamp: Lsn, snapshot: Lsn) -> Verdict {
        let is_between = |tombstone: &&RangeTombstone| stamp < tombstone.stamp && tombstone.stamp <= snapshot;
        let deleting = self.overlapping(key, Some(key)).filter(is_between);
        let sync_needed = deleting.map(|tombstone| tombstone.sync_needed).max();
        Verdict { is_deleted: sync_needed.is_some(), sync_needed: sync_needed.unwrap_or_default() }
    }

    /// Those that lie over `leaf`, and are `wanted`.
    pub fn over<'t>(
        &'t self,
        leaf: StableNode<'_>,
        wanted: impl Fn(&RangeTombstone) -> bool,
    ) -> LeafCover<'t> {
        if self.is_empty() {
            return LeafCover::default();
        }
        let overlapping = self.overlapping(leaf.lower().key, leaf.upper().map(|upper| upper.key));
        let with_indexes = |tombstone: &'t RangeTombstone| {
            (leaf.indexes_of(&tombstone.keys.start..&tombstone.keys.end), tombstone)
        };
        LeafCover(overlapping.filter(|tombstone| wanted(tombstone)).map(with_indexes).collect())
    }
}

#[derive(Default)]
pub struct Verdict {
    pub is_deleted: bool,
    /// The position that must be durable before that is acted on.
    pub sync_needed: Lsn,
}

/// The range tombstones over one leaf, each with the indexes of the cells in its range.
#[derive(Default)]
pub struct LeafCover<'t>(SmallVec<[(Range<usize>, &'t RangeTombstone); 2]>);

impl LeafCover<'_> {
    pub fn sync_needed(&self) -> Lsn {
        self.0.iter().map(|(_, tombstone)| tombstone.sync_needed).max().unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The stamp of the first that deletes the cell at `index`, which has this `stamp`.
    #[inline]
    pub fn deleted_at(&self, index: usize, stamp: Lsn) -> Option<Lsn> {
        let covering = self.0.iter().filter(|(indexes, _)| indexes.contains(&index));
        covering.map(|(_, tombstone)| tombstone.stamp).filter(|&deleted_at| deleted_at > stamp).min()
    }
}

/// One process's copy. Its mutex is never held through a wait.
#[derive(Default)]
pub struct RangeTombstoneCache(Mutex<Option<RangeTombstones>>);

impl RangeTombstoneCache {
    #[cfg(all(test, models))]
    pub fn forget(&self) {
        *self.0.lock().unwrap() = None;
    }

    #[inline]
    pub fn current(&self, pages: PoolClient<'_>, drop_epoch: &DropEpoch) -> Result<RangeTombstones> {
        match drop_epoch.load() {
            epoch if epoch.has_range_tombstones() => self.as_of(epoch, pages, drop_epoch),
            epoch => Ok(RangeTombstones { epoch, list: None }),
        }
    }

    #[inline(never)]
    fn as_of(&self, epoch: Epoch, pages: PoolClient<'_>, drop_epoch: &DropEpoch) -> Result<RangeTombstones> {
        let cached = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(tombstones) = cached().clone().filter(|tombstones| tombstones.epoch == epoch) {
            return Ok(tombstones);
        }
        let found = read_all(pages)?;
        if found.is_empty() {
            drop_epoch.note_none_left(epoch);
        }
        let tombstones =
            RangeTombstones { epoch, list: (!found.is_empty()).then(|| Arc::new(List::new(found))) };
        *cached() = Some(tombstones.clone());
        Ok(tombstones)
    }
}

/// A row without its partner is of a tombstone that came or went during the scan, and is left out.
fn read_all(pages: PoolClient<'_>) -> Result<Vec<RangeTombstone>> {
    let (mut found, mut last_start) = (Vec::new(), None);
    for row in system_rows::scan(pages, system_row::RANGE_TOMBSTONE_ROWS)? {
        let (number, is_end) = system_row::parse_range_tombstone_key(&row.key)
            .ok_or_else(|| unexpected_page(pages, row.page))?;
        if !is_end {
            last_start = Some((number, row.value));
        } else if let Some((_, start)) = last_start.take().filter(|(started, _)| *started == number) {
            let (stamp, sync_needed) = (row.stamp, row.sync_needed);
            found.push(RangeTombstone { number, keys: start..row.value, stamp, sync_needed });
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeds::for_each_seed;
    use crate::tree::page::cell::NOW;
    use crate::tree::page::sample::{LAST_STAMP, random_key, random_leaf, versions_in};

    #[test]
    fn a_version_is_deleted_by_the_first_later_tombstone_over_its_key() {
        for_each_seed(200, |rng| {
            let mut random_tombstone = |number| RangeTombstone {
                number,
                keys: if rng.u8(..8) == 0 { vec![] } else { random_key(rng) }..random_key(rng),
                stamp: Lsn(rng.u64(..LAST_STAMP)),
                sync_needed: Lsn(0),
            };
            let tombstones = RangeTombstones::of((0..6).map(&mut random_tombstone).collect());
            let page = random_leaf(rng, 60);
            let cover = tombstones.over(StableNode::new(&page), |_| true);
            for (index, version) in versions_in(&page).iter().enumerate() {
                let over_key =
                    tombstones.all().iter().filter(|tombstone| tombstone.keys.contains(&version.key));
                let expected =
                    over_key.map(|tombstone| tombstone.stamp).filter(|&at| at > version.stamp).min();
                assert_eq!(cover.deleted_at(index, version.stamp), expected);
                assert_eq!(
                    tombstones.verdict_on(&version.key, version.stamp, NOW).is_deleted,
                    expected.is_some()
                );
            }
        });
    }
}
