//! Resolving provisional versions: stamping those of commits that count, and removing the others.
//!
//! Rules:
//! 1. A key's provisional versions are stamped in the order of their positions, and before any later
//!    version is written. So those that remain are always newer than every stamped one.
//! 2. A stamp tells a reader what must be durable. So if a `Durable` commit's record lies past its
//!    position, its versions are stamped only once that record is on disk.
//! 3. A large commit that is still writing waits only for a rival on the key that it has come to. All
//!    write in key order, so that rival is further on, and no waits form a circle.
//!
//! It touches one leaf at a time, and whatever `Outcomes` and `prune` do.

use smallvec::SmallVec;

use super::change::{LeafBatch, Write};
use super::latch_plan::LatchPlan;
use super::mtr::MiniTransaction;
use super::prune;
use super::writer::Writer;
use crate::Result;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::OptimisticRead;
use crate::tree::page::cell::CommitId;
use crate::tree::page::node::{LEAF, Node, StableNode};
use crate::tree::read::outcomes::{Outcomes, Standing};
use crate::tree::read::search::find_leaf;
use crate::tree::state::commit_table::{Committed, Phase};

/// What must be seen to, with no page held, before a leaf's versions can be stamped.
enum Obstacle {
    Unknown(CommitId),
    Aborted(CommitId),
    Unsynced(Lsn),
}

/// What one mini-transaction is to stamp: at most one version of each key.
#[derive(Default)]
struct Stamping {
    /// In ascending order.
    indexes: SmallVec<[u16; 16]>,
    positions: SmallVec<[Lsn; 16]>,
    /// Whether some key has another version to stamp after that.
    has_more: bool,
}

impl Stamping {
    /// Adds the earliest of one key's provisional `versions` that counts.
    #[inline]
    fn add_key(
        &mut self,
        versions: impl Iterator<Item = (usize, CommitId)>,
        outcomes: &Outcomes<'_>,
        durable: impl Fn() -> Lsn,
    ) -> Result<(), Obstacle> {
        let mut earliest: Option<(usize, Committed)> = None;
        for (index, id) in versions {
            match outcomes.peek(id).ok_or(Obstacle::Unknown(id))? {
                Standing::Later => {}
                Standing::Aborted => return Err(Obstacle::Aborted(id)),
                Standing::Before(committed) => {
                    self.has_more |= earliest.is_some();
                    if earliest.is_none_or(|(_, other)| committed.position < other.position) {
                        earliest = Some((index, committed));
                    }
                }
            }
        }
        let Some((index, Committed { position, sync_needed })) = earliest else { return Ok(()) };
        if sync_needed > position && sync_needed > durable() {
            return Err(Obstacle::Unsynced(sync_needed));
        }
        self.indexes.push(index as u16);
        self.positions.push(position);
        Ok(())
    }
}

enum Round {
    Done,
    Again,
    /// Learn about this commit first.
    Unknown(CommitId),
}

/// Latches a leaf, and stamps what `choose` adds. That gives false if it is the wrong page.
#[inline]
fn run_round<'a>(
    writer: &'a Writer<'a>,
    read: &OptimisticRead<'a>,
    choose: impl FnOnce(StableNode<'_>, &mut Stamping) -> Result<bool, Obstacle>,
) -> Result<Round> {
    let mut plan = LatchPlan::default();
    let page = plan.add(read);
    let (mut mtr, mut stamping) = (MiniTransaction::new(writer), Stamping::default());
    if !mtr.latch(&plan)? {
        return Ok(Round::Again);
    }
    match choose(mtr.node(page), &mut stamping) {
        Ok(true) if stamping.indexes.is_empty() => return Ok(Round::Done),
        Ok(true) => {}
        Ok(false) => return Ok(Round::Again),
        Err(obstacle) => {
            drop(mtr);
            match obstacle {
                Obstacle::Unknown(id) => return Ok(Round::Unknown(id)),
                Obstacle::Aborted(id) => drop(prune::undo(writer, id.stamp(), read)?),
                Obstacle::Unsynced(end) => writer.log.flush(writer.pages.client, end)?,
            }
            return Ok(Round::Again);
        }
    }
    if !stamping.indexes.iter().all(|&index| mtr.node(page).is_in_heap(index.into())) {
        return Err(mtr.unexpected(page));
    }
    let mut indexes = &stamping.indexes[..];
    for run in stamping.positions.chunk_by(Lsn::eq) {
        mtr.redo(page).stamp(indexes.split_off(..run.len()).expect("each position has its index"), run[0]);
    }
    kill_point!("tree.stamping");
    Ok(if mtr.commit()?.is_some() && !stamping.has_more { Round::Done } else { Round::Again })
}

/// Resolves, as far as `outcomes` reaches, the keys of those `writes` that lie in the leaf of the first.
/// Returns how many they are. `likely_leaf` may be any page, and is tried before a descent.
pub fn resolve_keys<'a>(
    writer: &'a Writer<'a>,
    writes: &[Write<'_>],
    mut likely_leaf: Option<OptimisticRead<'a>>,
    outcomes: &mut Outcomes<'_>,
) -> Result<usize> {
    outcomes.assert_position_is_past(writer.log.end());
    loop {
        let read = likely_leaf.take().map_or_else(|| find_leaf(writer.pages, writes[0].target()), Ok)?;
        let mut count = 0;
        let round = run_round(writer, &read, |leaf, stamping| {
            let is_right_leaf = leaf.covers(LEAF, writes[0].target());
            if is_right_leaf {
                count = LeafBatch::take(*leaf, writes, usize::MAX).writes.len();
                for write in &writes[..count] {
                    stamping.add_key(leaf.provisional_versions_of(write.key), outcomes, || {
                        writer.log.durable()
                    })?;
                }
            }
            Ok(is_right_leaf)
        })?;
        match round {
            Round::Done => return Ok(count),
            Round::Again => writer.expect_sound_leaf(writes[0].target())?,
            Round::Unknown(id) => outcomes.learn(id, read.id)?,
        }
    }
}

/// Brings a page, if it is a leaf, closer to having every key resolved as far as `outcomes` reaches. False if
/// that would wait for a commit's owner.
pub fn resolve_leaf<'a>(
    writer: &'a Writer<'a>,
    read: &OptimisticRead<'a>,
    outcomes: &mut Outcomes<'_>,
) -> Result<bool> {
    outcomes.assert_position_is_past(writer.log.end());
    let round = run_round(writer, read, |leaf, stamping| {
        let versions: Vec<_> = leaf.provisional_versions().filter(|_| leaf.is_leaf()).collect();
        for of_key in versions.chunk_by(|one, next| leaf.have_same_key(one.0, next.0)) {
            stamping.add_key(of_key.iter().copied(), outcomes, || writer.log.durable())?;
        }
        Ok(true)
    })?;
    match round {
        Round::Unknown(id) => outcomes.learn_without_waiting(id, read.id),
        Round::Done | Round::Again => Ok(true),
    }
}

/// Resolves every version of a write's key whose commit has a position by now.
#[cold]
pub fn resolve_key(writer: &Writer<'_>, write: &Write<'_>) -> Result<()> {
    resolve_keys(writer, std::slice::from_ref(write), None, &mut writer.outcomes(writer.log.end())).map(drop)
}

/// For a write that has no room beside the provisional versions of its key: waits until one has gone.
#[cold]
pub fn wait_for_rival(writer: &Writer<'_>, write: &Write<'_>) -> Result<()> {
    resolve_key(writer, write)?;
    let read = find_leaf(writer.pages, write.target())?;
    // The oldest is likely to be the first to finish.
    let rival = Node::new(read.view()).provisional_versions_of(write.key).last();
    if let Some((_, id)) = rival.filter(|_| read.is_valid()) {
        writer.commits.wait_while(writer.pages.client, id, |phase| !matches!(phase, Phase::Committed(_)))?;
    }
    resolve_key(writer, write)
}
