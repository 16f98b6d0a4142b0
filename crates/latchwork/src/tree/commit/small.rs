//! Committing in one mini-transaction, which is how all but large commits go.
//!
//! 1. Bring the leaves in, and check that nothing read has changed since the snapshot.
//! 2. Latch the leaves that are written. Check their fences and room again.
//! 3. Append one record. Once it has its position, confirm that the leaves that were only read
//!    are as they were: any earlier commit to them had marked them by then.
//! 4. Confirm too what an earlier commit could have done without changing a leaf: that the drop epoch
//!    has not moved, and that each large commit whose versions we stepped over still has no position.
//!
//! So reading writes nothing shared, even here.
//!
//! It touches the leaves that it writes and the overflow pages of their values, and makes room in
//! those leaves through `write::split`.

use std::cell::Cell;

use smallvec::SmallVec;

use super::validate::{Finding, Span, SteppedOver, Validator};
use crate::Result;
use crate::log::Lsn;
use crate::pool::OptimisticRead;
use crate::shm::HOLDS;
use crate::tree::page::cell::VersionKey;
use crate::tree::page::node::{CAPACITY, LEAF, Node, StableNode};
use crate::tree::page::overflow;
use crate::tree::read::range_tombstones::RangeTombstones;
use crate::tree::read::search::find_leaf;
use crate::tree::redo::record::Note;
use crate::tree::state::drop_epoch::Epoch;
use crate::tree::write::all_dead;
use crate::tree::write::change::{Change, LeafBatch, Write, are_in_key_order};
use crate::tree::write::latch_plan::{LatchPlan, PageHandle};
use crate::tree::write::leaf::{self, VersionWriter};
use crate::tree::write::mtr::MiniTransaction;
use crate::tree::write::resolve::{resolve_key, wait_for_rival};
use crate::tree::write::split::make_room;
use crate::tree::write::values::{Form, ValuePlan};
use crate::tree::write::writer::Writer;

/// The most pages in one mini-transaction. The rest of a client's latches are for the log and upkeep.
const MOST_PAGES: usize = HOLDS - 24;
/// A commit writes, and reads, no more than one page in so many of the pool.
const POOL_SHARE: usize = 4;
/// The allocation maps that its overflow pages may lie in.
const OVERFLOW_MAPS: usize = 2;
/// What a record may take beyond its writes.
const RECORD_OVERHEAD: usize = 64;
/// What it may take for each page of a value beyond the bytes, with that page's bits in the maps.
const PIECE_OVERHEAD: usize = 48;
/// How often it may prune or split, for each page that it may hold.
const TRIES_FOR_ROOM_PER_PAGE: usize = 4;

/// From so many leaves, it guesses how many all its writes will take.
const SAMPLED_LEAVES: usize = 8;

/// What a commit has to do with the drop epoch.
#[derive(Clone, Copy)]
pub enum EpochUse {
    Ignore,
    /// It commits only in this epoch.
    Confirm(Epoch),
    /// It also ends that epoch.
    Advance {
        from: Epoch,
        adds_range_tombstone: bool,
    },
}

#[derive(Clone, Copy)]
pub struct SmallCommit<'c> {
    /// In key order, one for each key.
    pub writes: &'c [Write<'c>],
    pub reads: &'c [Span],
    pub snapshot: Lsn,
    pub is_durable: bool,
    /// Those of the epoch, unless it has only system rows.
    pub range_tombstones: &'c RangeTombstones,
    pub epoch: EpochUse,
    pub note: Option<Note<'c>>,
    /// Runs just before it takes its position, with its leaves marked as changing.
    pub on_marked: &'c dyn Fn(),
    /// Asked once it has its position. Unless so, the attempt comes to nothing.
    pub is_in_time: &'c dyn Fn() -> bool,
    /// Runs when the commit is about to become visible, and readers of its keys would wait for it.
    /// It may run for an attempt that comes to nothing.
    pub announce: &'c dyn Fn(),
}

pub enum Attempt {
    /// The log must be durable up to here for the commit to be.
    Done(Lsn),
    Conflict,
    Again,
    TooLarge,
}

/// A leaf that is to be written, and the writes that belong in it.
struct WrittenLeaf<'a, 'c> {
    read: OptimisticRead<'a>,
    page: PageHandle,
    writes: &'c [Write<'c>],
}

/// A leaf that was read, and the span for which it was.
struct ReadLeaf<'a, 'c> {
    read: OptimisticRead<'a>,
    span: &'c Span,
}

#[inline]
pub fn try_commit(writer: &Writer<'_>, commit: &SmallCommit<'_>) -> Result<Attempt> {
    debug_assert!(are_in_key_order(commit.writes));
    let pool_share = writer.pages.pool.capacity() / POOL_SHARE;
    let most_pages = MOST_PAGES.min(pool_share);
    let (mut logged, mut extent_pages, mut has_overflow_values) = (0, 0, false);
    for write in commit.writes {
        logged += write.key.len() + write.size_without_key();
        let Some(value) = write.overflow_value() else { continue };
        has_overflow_values = true;
        logged += value.len() + overflow::most_shared_pages_for(value.len()) * PIECE_OVERHEAD;
        match Form::of(writer, value.len()) {
            Form::Shared => {}
            Form::Logged => extent_pages += overflow::pages_for(value.len()) as usize,
            Form::WriteOnce => return Ok(Attempt::TooLarge),
        }
    }
    let can_hold = |leaves: usize| leaves + extent_pages + OVERFLOW_MAPS <= most_pages;
    let noted = commit.note.map_or(0, |note| note.most_len + Note::OVERHEAD);
    if logged + noted + RECORD_OVERHEAD > writer.log.max_payload()
        || logged > most_pages * CAPACITY
        || !can_hold(1)
    {
        return Ok(Attempt::TooLarge);
    }

    let mut plan = LatchPlan::default();
    let mut written = SmallVec::<[WrittenLeaf<'_, '_>; 2]>::new();
    let (mut rest, mut tries_for_room) = (commit.writes, 0);
    while let Some(first) = rest.first() {
        let read = find_leaf(writer.pages, first.target())?;
        let leaf = Node::new(read.view());
        let LeafBatch { mut writes, size } = LeafBatch::take(leaf, rest, CAPACITY);
        // More than a page of puts cannot fit. Deletes may well take no room at all.
        let cannot_fit =
            size > CAPACITY && !writes.iter().any(|write| matches!(write.change, Change::Delete));
        if size > CAPACITY && !cannot_fit {
            writes = LeafBatch::take(leaf, rest, usize::MAX).writes;
        }
        if writes.len() > 1 && !read.is_valid() {
            continue;
        }
        if cannot_fit {
            make_room(writer, rest, commit.writes)?;
            tries_for_room += 1;
            if tries_for_room > TRIES_FOR_ROOM_PER_PAGE * most_pages {
                return Ok(Attempt::TooLarge);
            }
            continue;
        }
        // A batch that was cut short by a fence which has since gone.
        if written.last().is_some_and(|last| last.read.id == read.id) {
            return Ok(Attempt::Again);
        }
        written.push(WrittenLeaf { read, page: plan.add(&read), writes });
        rest = &rest[writes.len()..];
        // Finding out the slow way would cost a third of a large commit of scattered keys.
        let is_likely_too_large = written.len() == SAMPLED_LEAVES
            && commit.writes.len() / (commit.writes.len() - rest.len()) * SAMPLED_LEAVES > 2 * most_pages;
        if !can_hold(written.len()) || is_likely_too_large {
            return Ok(Attempt::TooLarge);
        }
    }

    let mut read_leaves = SmallVec::<[ReadLeaf<'_, '_>; 4]>::new();
    let mut validator = Validator::up_to_now(writer, commit.range_tombstones, commit.snapshot);
    let is_in_attempt = || writer.pages.client.region.is_in_attempt();
    let most_read = || if is_in_attempt() { most_pages } else { pool_share };
    for span in commit.reads {
        let remember = |read| {
            read_leaves.push(ReadLeaf { read, span });
            read_leaves.len() <= most_read()
        };
        if !validator.is_unchanged(span, remember)? {
            return Ok(Attempt::Conflict);
        }
        if read_leaves.len() > most_read() {
            return Ok(Attempt::TooLarge);
        }
    }

    let mut values = None;
    if has_overflow_values {
        let room = Room { extent_pages: extent_pages as u32, most_pages };
        if let Some(failure) =
            plan_values(writer, values.insert(ValuePlan::default()), &mut plan, &written, room)?
        {
            return Ok(failure);
        }
    }
    let mut mtr = MiniTransaction::new(writer);
    if !mtr.latch(&plan)? {
        return Ok(Attempt::Again);
    }
    if let Some(values) = &mut values
        && !values.claim(&mut mtr)?
    {
        return Ok(Attempt::Again);
    }
    if let Some(failure) = recheck_held_reads(&mtr, &written, &read_leaves, &mut validator) {
        return Ok(failure);
    }
    read_leaves.retain(|leaf| mtr.handle_of(leaf.read.id).is_none());

    let (snapshots, stepped_over) = (writer.snapshots, &mut validator.stepped_over);
    let mut versions = VersionWriter {
        provisional_for: None,
        is_durable: commit.is_durable,
        range_tombstones: commit.range_tombstones,
        ceiling: snapshots.ceiling(),
        oldest_replaced: None,
        placements: values.as_ref().map_or(&[], |values| &values.placements),
        has_stale_placement: false,
    };
    for &WrittenLeaf { ref read, page, writes } in &written {
        let covers = |write: &Write<'_>| mtr.node(page).covers(LEAF, write.target());
        let still_belong =
            mtr.is_unchanged_since(page, read) || (covers(&writes[0]) && covers(&writes[writes.len() - 1]));
        if !still_belong {
            return Ok(Attempt::Again);
        }
        let node = mtr.node(page);
        if (node.is_all_dead() || node.has_provisional())
            && let Some(obstacle) = obstacle_in(writer, node, writes, stepped_over)
        {
            drop(mtr);
            return obstacle.clear(writer).map(|()| Attempt::Again);
        }
        let written = match versions.write_leaf(&mut mtr, page, writes) {
            // A read-modify-write may have been shown a version that a new range tombstone deletes.
            Err(_) if matches!(commit.epoch, EpochUse::Confirm(epoch) if epoch != writer.drop_epoch.load()) =>
            {
                return Ok(Attempt::Again);
            }
            written => written?,
        };
        if written < writes.len() {
            drop(mtr);
            if !versions.has_stale_placement {
                make_room(writer, writes, commit.writes)?;
            }
            return Ok(Attempt::Again);
        }
    }
    let expected_epoch = Cell::new(None);
    let on_marked = || {
        (commit.on_marked)();
        if let EpochUse::Advance { from, adds_range_tombstone } = commit.epoch {
            expected_epoch.set(writer.drop_epoch.advance(from, adds_range_tombstone));
            writer.dead_versions.request_pass();
        }
    };
    let still_holds = || {
        let is_in_epoch = match commit.epoch {
            EpochUse::Ignore => true,
            // If nothing was to be changed, it has not advanced; if it failed to, the epoch has moved anyway.
            EpochUse::Confirm(epoch) | EpochUse::Advance { from: epoch, .. } => {
                writer.drop_epoch.load() == expected_epoch.get().unwrap_or(epoch)
            }
        };
        is_in_epoch
            && versions.oldest_replaced.is_none_or(|stamp| stamp >= snapshots.ceiling())
            && read_leaves.iter().all(|leaf| leaf.read.is_valid())
            && stepped_over.iter().all(|&id| writer.commits.is_writing(id))
            && (commit.is_in_time)()
    };
    Ok(mtr
        .commit_if(commit.note, on_marked, still_holds, commit.announce)?
        .map_or(Attempt::Again, Attempt::Done))
}

#[derive(Clone, Copy)]
struct Room {
    /// What the values that do not share pages need.
    extent_pages: u32,
    /// Of the mini-transaction.
    most_pages: usize,
}

/// Finds room for the overflow values of the `written` leaves. `None` if it has.
#[inline(never)]
fn plan_values<'a, 'c>(
    writer: &Writer<'a>,
    values: &mut ValuePlan<'c>,
    plan: &mut LatchPlan<'a>,
    written: &[WrittenLeaf<'a, 'c>],
    room: Room,
) -> Result<Option<Attempt>> {
    if room.extent_pages > 0 && !values.find_extent(writer, plan, room.extent_pages, Form::Logged)? {
        return Ok(Some(Attempt::Again));
    }
    for (leaf, write) in written.iter().flat_map(|leaf| leaf.writes.iter().map(move |write| (leaf, write))) {
        let Some(value) = write.overflow_value() else { continue };
        let is_shared = Form::of(writer, value.len()) == Form::Shared;
        // One that fails to take its old place may have added those pages too.
        let most_added = match is_shared {
            true => 2 * overflow::most_shared_pages_for(value.len()) + OVERFLOW_MAPS - 1,
            false => overflow::pages_for(value.len()) as usize,
        };
        if plan.page_count() + most_added > room.most_pages {
            return Ok(Some(Attempt::TooLarge));
        }
        if !is_shared {
            values.add_logged(writer, plan, value)?;
        } else if !values.add_in_place(writer, plan, (&leaf.read, write.key), value)?
            && !values.add_shared(writer, plan, value)?
        {
            return Ok(Some(Attempt::Again));
        }
    }
    Ok(None)
}

/// Validates the reads of those leaves that `mtr` holds. `None` if they all stand.
#[inline]
fn recheck_held_reads(
    mtr: &MiniTransaction<'_>,
    written: &[WrittenLeaf<'_, '_>],
    read_leaves: &[ReadLeaf<'_, '_>],
    validator: &mut Validator<'_, '_>,
) -> Option<Attempt> {
    for ReadLeaf { read, span } in read_leaves {
        let Some(page) = mtr.handle_of(read.id) else { continue };
        if mtr.is_unchanged_since(page, read) {
            continue;
        }
        // Its neighbours have been written, which is no conflict. Look again, by key.
        let (leaf, start) = (mtr.node(page), VersionKey::newest(&span.start));
        let is_all_here = written.iter().any(|leaf| leaf.page == page)
            && leaf.covers(LEAF, start)
            && span.end.as_ref().is_none_or(|end| leaf.ends_after(VersionKey::newest(end)));
        if !is_all_here {
            return Some(Attempt::Again);
        }
        match validator.examine(*leaf, start, span) {
            Finding::Unchanged => {}
            Finding::Changed => return Some(Attempt::Conflict),
            Finding::Unknown(_) => return Some(Attempt::Again),
        }
    }
    None
}

/// What must be seen to, with no page held, before a write can go into its leaf.
enum Obstacle<'c> {
    AllDead(&'c Write<'c>),
    /// Its key has a provisional version whose commit may come before ours.
    Unresolved(&'c Write<'c>),
    NoRoomBesideRivals(&'c Write<'c>),
}

impl Obstacle<'_> {
    #[cold]
    fn clear(self, writer: &Writer<'_>) -> Result<()> {
        match self {
            Self::AllDead(write) => all_dead::unmark(writer, write.target()),
            Self::Unresolved(write) => resolve_key(writer, write),
            Self::NoRoomBesideRivals(write) => wait_for_rival(writer, write),
        }
    }
}

#[inline(never)]
fn obstacle_in<'c>(
    writer: &Writer<'_>,
    leaf: StableNode<'_>,
    writes: &'c [Write<'c>],
    stepped_over: &mut SteppedOver,
) -> Option<Obstacle<'c>> {
    if leaf.is_all_dead() {
        return Some(Obstacle::AllDead(&writes[0]));
    }
    for write in writes {
        for (_, id) in leaf.provisional_versions_of(write.key) {
            if !writer.commits.is_writing(id) {
                return Some(Obstacle::Unresolved(write));
            }
            if !stepped_over.contains(&id) {
                stepped_over.push(id);
            }
        }
        if !leaf::fits_beside_rivals(leaf, write, false) {
            return Some(Obstacle::NoRoomBesideRivals(write));
        }
    }
    None
}
