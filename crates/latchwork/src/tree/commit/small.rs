//! Committing in one mini-transaction, which is how all but large commits go.
//!
//! 1. Bring the leaves in, and check that nothing read has changed since the snapshot.
//! 2. Latch the leaves that are written. Check their fences and room again.
//! 3. Append one record. Once it has its position, confirm that the leaves that were only read
//!    are as they were: any earlier commit to them had marked them by then.
//!
//! So reading writes nothing shared, even here.
//!
//! It touches the leaves that it writes and the overflow pages of their values, and makes room in
//! those leaves through `write::split`.

use smallvec::SmallVec;

use super::writer::Writer;
use crate::Result;
use crate::log::Lsn;
use crate::pool::{BLOCK, Heat, OptimisticRead};
use crate::shm::HOLDS;
use crate::tree::handle::Access;
use crate::tree::page::cell::{NEWEST, VersionKey};
use crate::tree::page::node::{CAPACITY, LEAF, Node};
use crate::tree::page::overflow::{self, BYTES_PER_PAGE};
use crate::tree::read::fetch::unexpected_page;
use crate::tree::read::search::find_leaf;
use crate::tree::write::allocate::find_free;
use crate::tree::write::change::{Change, LeafBatch, Write, are_in_key_order};
use crate::tree::write::latch_plan::{LatchPlan, PageHandle};
use crate::tree::write::leaf::VersionWriter;
use crate::tree::write::mtr::MiniTransaction;
use crate::tree::write::split::make_room;

/// The most pages in one mini-transaction. The rest of a client's latches are for the log and the gate.
const MOST_PAGES: usize = HOLDS - 24;
/// A commit writes, and reads, no more than one page in so many of the pool.
const POOL_SHARE: usize = 4;
/// The allocation maps that its overflow pages may lie in.
const OVERFLOW_MAPS: usize = 2;
/// What a record may take beyond its writes.
const RECORD_OVERHEAD: usize = 64;
/// How often it may prune or split, for each page that it may hold.
const TRIES_FOR_ROOM_PER_PAGE: usize = 4;

/// The keys from `start` up to `end`, which a transaction has read.
#[derive(Clone, Default)]
pub struct Span {
    pub start: Vec<u8>,
    /// `None` for the one key `start`.
    pub end: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub struct SmallCommit<'c> {
    /// In key order, one for each key.
    pub writes: &'c [Write<'c>],
    pub reads: &'c [Span],
    pub snapshot: Lsn,
    pub durable: bool,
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

/// Whether any version of the part of `span` from `from` on, in this leaf, is newer than `snapshot`.
fn has_changed(leaf: Node<'_>, from: VersionKey<'_>, span: &Span, snapshot: Lsn) -> bool {
    let first = leaf.seek(from);
    let Some(end) = &span.end else {
        return leaf.version_of(from.key, first).is_some_and(|cell| cell.stamp > snapshot);
    };
    let end = VersionKey::newest(end);
    let last = if leaf.ends_after(end) { leaf.seek(end) } else { leaf.count() };
    (first..last).any(|index| leaf.cell(index).stamp > snapshot)
}

/// Shows `visit` each leaf that now covers some of `span`, until it returns false. Returns false at
/// once if anything there has changed since `snapshot`.
pub(super) fn is_unchanged<'a>(
    access: Access<'a>,
    span: &Span,
    snapshot: Lsn,
    mut visit: impl FnMut(OptimisticRead<'a>) -> bool,
) -> Result<bool> {
    // Where the next leaf is entered. The span's start stands in for the first key, which saves a copy.
    let (mut key, mut stamp) = (None::<Vec<u8>>, NEWEST);
    let mut upper_key = Vec::new();
    loop {
        let from = VersionKey { key: key.as_ref().unwrap_or(&span.start), stamp };
        if span.end.as_ref().is_some_and(|end| from.key >= end.as_slice()) {
            return Ok(true);
        }
        let read = find_leaf(access.pages(), from)?;
        let leaf = Node::new(read.view());
        let changed = has_changed(leaf, from, span, snapshot);
        let upper_stamp = if span.end.is_some() { leaf.copy_upper(&mut upper_key) } else { None };
        let moves_on = upper_stamp.is_none() || leaf.ends_after(from);
        if !read.is_valid() {
            continue;
        }
        if !moves_on {
            // Its parent disagrees with its fence, and would lead us back here for ever.
            return Err(unexpected_page(access.pages(), read.id));
        }
        if changed {
            // With a version from beyond the log's end, no snapshot would ever be new enough.
            let is_damaged = has_changed(leaf, from, span, access.tree.log.end()) && read.is_valid();
            return if is_damaged { Err(unexpected_page(access.pages(), read.id)) } else { Ok(false) };
        }
        let goes_on = visit(read);
        match upper_stamp {
            Some(upper_stamp) if goes_on => stamp = upper_stamp,
            _ => return Ok(true),
        }
        std::mem::swap(key.get_or_insert_default(), &mut upper_key);
    }
}

impl Writer<'_> {
    #[inline]
    pub fn try_commit(self, commit: &SmallCommit<'_>) -> Result<Attempt> {
        debug_assert!(are_in_key_order(commit.writes));
        let pool_share = self.tree.pool.capacity() / POOL_SHARE;
        let most_pages = MOST_PAGES.min(pool_share);
        let (mut logged, mut overflow_pages) = (0, 0);
        for write in commit.writes {
            let pages = write.overflow_value().map_or(0, |value| overflow::pages_for(value.len()) as usize);
            logged += write.key.len() + write.size_without_key() + pages * BLOCK;
            overflow_pages += pages;
        }
        let can_hold = |leaves: usize| leaves + overflow_pages + OVERFLOW_MAPS <= most_pages;
        if logged + RECORD_OVERHEAD > self.tree.log.max_payload()
            || logged > most_pages * CAPACITY
            || !can_hold(1)
        {
            return Ok(Attempt::TooLarge);
        }

        let context = self.context();
        let mut plan = LatchPlan::default();
        let mut written = SmallVec::<[WrittenLeaf<'_, '_>; 2]>::new();
        let (mut rest, mut tries_for_room) = (commit.writes, 0);
        while let Some(first) = rest.first() {
            let read = find_leaf(context.pages, first.target())?;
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
                make_room(&context, self.tree.snapshots(), rest)?;
                if !self.may_write() {
                    return Ok(Attempt::Again);
                }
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
            if !can_hold(written.len()) {
                return Ok(Attempt::TooLarge);
            }
        }

        let mut read_leaves = SmallVec::<[ReadLeaf<'_, '_>; 4]>::new();
        for span in commit.reads {
            let remember = |read| {
                read_leaves.push(ReadLeaf { read, span });
                read_leaves.len() <= pool_share
            };
            if !is_unchanged(*self, span, commit.snapshot, remember)? {
                return Ok(self.conflict());
            }
            if read_leaves.len() > pool_share {
                return Ok(Attempt::TooLarge);
            }
        }

        let (mut free, mut blank_pages) = (None, SmallVec::<[PageHandle; 16]>::new());
        if overflow_pages > 0 {
            let Some(found) = find_free(&context, overflow_pages as u32)? else { return Ok(Attempt::Again) };
            for page in found.extent.pages() {
                blank_pages.push(plan.add_blank(context.pages, page.id(), Heat::Warm)?);
            }
            plan.add_maps(context.pages, found.extent)?;
            free = Some(found);
        }
        let mut mtr = MiniTransaction::new(&context);
        if !mtr.latch(&plan)? {
            return Ok(Attempt::Again);
        }
        if let Some(free) = free
            && !mtr.allocate(free)?
        {
            return Ok(Attempt::Again);
        }
        if let Some(failure) = self.recheck_held_reads(&mtr, &written, &read_leaves, commit.snapshot) {
            return Ok(failure);
        }
        read_leaves.retain(|leaf| mtr.handle_of(leaf.read.id).is_none());

        let snapshots = self.tree.snapshots();
        let mut versions = VersionWriter {
            is_durable: commit.durable,
            may_replace: snapshots.none_exists(),
            has_replaced: false,
            overflow_pages: free.map(|free| free.extent),
        };
        for &WrittenLeaf { ref read, page, writes } in &written {
            let covers = |write: &Write<'_>| mtr.node(page).covers(LEAF, write.target());
            let still_belong = mtr.is_unchanged_since(page, read)
                || (covers(&writes[0]) && covers(&writes[writes.len() - 1]));
            if !still_belong {
                return Ok(Attempt::Again);
            }
            if versions.write_leaf(&mut mtr, page, writes)? < writes.len() {
                drop(mtr);
                make_room(&context, snapshots, writes)?;
                return Ok(Attempt::Again);
            }
        }
        if overflow_pages > 0 {
            let values = commit.writes.iter().filter_map(Write::overflow_value);
            for (piece, &page) in values.flat_map(|value| value.chunks(BYTES_PER_PAGE)).zip(&blank_pages) {
                mtr.redo(page).overflow_image(piece);
            }
        }
        let still_holds = || {
            (!versions.has_replaced || snapshots.none_exists())
                && read_leaves.iter().all(|leaf| leaf.read.is_valid())
        };
        Ok(mtr.commit_if(still_holds, commit.announce)?.map_or(Attempt::Again, Attempt::Done))
    }

    /// Validates the reads of those leaves that `mtr` holds. `None` if they all stand.
    #[inline]
    fn recheck_held_reads(
        self,
        mtr: &MiniTransaction<'_>,
        written: &[WrittenLeaf<'_, '_>],
        read_leaves: &[ReadLeaf<'_, '_>],
        snapshot: Lsn,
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
            if has_changed(*leaf, start, span, snapshot) {
                return Some(self.conflict());
            }
        }
        None
    }

    /// If the gate has closed, the newer version may be of a large commit that will not finish.
    fn conflict(self) -> Attempt {
        if self.may_write() { Attempt::Conflict } else { Attempt::Again }
    }
}
