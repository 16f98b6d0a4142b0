//! Committing in one step, which is how all but large commits go.
//!
//! 1. Bring the leaves in, and check that nothing read has changed since the snapshot.
//! 2. Latch the leaves that are written. Check their fences and room again.
//! 3. Append one record. Once it has its position, confirm that the leaves that were only read
//!    are as they were: any earlier commit to them had marked them by then.
//!
//! So reading writes nothing shared, even here.

use smallvec::SmallVec;

use super::Access;
use super::gate::Writer;
use super::node::{CAPACITY, Meta, NEWEST, Node, Target};
use super::overflow::{self, BYTES_PER_PAGE};
use super::space::PageNo;
use super::step::{Step, Want, Wants};
use super::writes::{self, Change, Manner, Write};
use crate::Result;
use crate::log::Lsn;
use crate::pool::{Glance, Heat};
use crate::shm::HOLDS;

/// The most pages in one step. The rest of a client's latches are for the log and the gate.
const MOST_PAGES: usize = HOLDS - 24;

/// The keys from `start` up to `end`, which a transaction has read.
#[derive(Clone, Default)]
pub struct Span {
    pub start: Vec<u8>,
    /// `None` for the one key `start`.
    pub end: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub struct Commit<'c> {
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

/// A leaf that was read, and the span for which it was.
struct Seen<'a, 'c> {
    leaf: Glance<'a>,
    span: &'c Span,
}

/// Whether any version of the part of `span` from `from` on, in this leaf, is newer than `snapshot`.
fn has_changed(leaf: Node<'_>, from: Target<'_>, span: &Span, snapshot: Lsn) -> bool {
    let first = leaf.seek(from);
    let Some(end) = &span.end else {
        return leaf.version_of(from.key, first).is_some_and(|cell| cell.stamp > snapshot);
    };
    let end = Target::newest(end);
    let last = if leaf.ends_after(end) { leaf.seek(end) } else { leaf.count() };
    (first..last).any(|index| leaf.cell(index).stamp > snapshot)
}

impl<'a> Access<'a> {
    /// Shows `visit` each leaf that now covers some of `span`, until it returns false. Returns
    /// false at once if anything there has changed since `snapshot`.
    pub(super) fn is_unchanged(
        self,
        span: &Span,
        snapshot: Lsn,
        mut visit: impl FnMut(Glance<'a>) -> bool,
    ) -> Result<bool> {
        let (mut key, mut next_key, mut stamp) = (None::<Vec<u8>>, Vec::new(), NEWEST);
        loop {
            let from = Target { key: key.as_ref().unwrap_or(&span.start), stamp };
            if span.end.as_ref().is_some_and(|end| from.key >= end.as_slice()) {
                return Ok(true);
            }
            let leaf = self.leaf(from)?;
            let node = Node(leaf.view());
            let changed = has_changed(node, from, span, snapshot);
            let next_stamp = span.end.as_ref().and_then(|_| node.copy_upper(&mut next_key));
            if !leaf.is_valid() {
                continue;
            }
            match next_stamp {
                // No snapshot would ever be new enough.
                _ if changed && has_changed(node, from, span, self.tree.wal.end()) && leaf.is_valid() => {
                    return Err(self.malformed(leaf.id));
                }
                _ if changed => return Ok(false),
                next if !visit(leaf) || next.is_none() => return Ok(true),
                next => stamp = next.unwrap_or(NEWEST),
            }
            std::mem::swap(key.get_or_insert_default(), &mut next_key);
        }
    }
}

impl<'a> Writer<'a> {
    #[inline]
    pub fn try_commit(self, commit: &Commit<'_>) -> Result<Attempt> {
        let most_pages = MOST_PAGES.min(self.tree.cache.capacity() / 4);
        let (mut logged, mut overflow_pages) = (0, 0);
        for write in commit.writes {
            let pages = write.overflow().map_or(0, |value| overflow::pages_for(value.len()) as usize);
            logged += write.key.len() + write.body_size() + pages * crate::pool::BLOCK;
            overflow_pages += pages;
        }
        if logged + 64 > self.tree.wal.max_payload()
            || logged > most_pages * CAPACITY
            || overflow_pages + 3 > most_pages
        {
            return Ok(Attempt::TooLarge);
        }

        let mut leaves = SmallVec::<[(Glance<'a>, &[Write<'_>]); 2]>::new();
        let (mut rest, mut tries_for_room) = (commit.writes, 0..4 * most_pages);
        while let Some(first) = rest.first() {
            let leaf = self.leaf(first.target())?;
            let (mut group, size) = writes::group(Node(leaf.view()), rest, CAPACITY);
            // More than a page of puts cannot fit. Deletes may well take no room at all.
            let overflows =
                size > CAPACITY && !group.iter().any(|write| matches!(write.change, Change::Delete));
            if size > CAPACITY && !overflows {
                (group, _) = writes::group(Node(leaf.view()), rest, usize::MAX);
            }
            if group.len() > 1 && !leaf.is_valid() {
                continue;
            }
            if overflows {
                self.make_room(rest)?;
                if !self.may_write() {
                    return Ok(Attempt::Again);
                }
                if tries_for_room.next().is_none() {
                    return Ok(Attempt::TooLarge);
                }
                continue;
            }
            // A group that was cut short by a fence which has since gone.
            if leaves.last().is_some_and(|(last, _)| last.id == leaf.id) {
                return Ok(Attempt::Again);
            }
            leaves.push((leaf, group));
            rest = &rest[group.len()..];
            if leaves.len() + overflow_pages + 2 > most_pages {
                return Ok(Attempt::TooLarge);
            }
        }

        let mut seen = SmallVec::<[Seen<'a, '_>; 4]>::new();
        let most_seen = self.tree.cache.capacity() / 4;
        for span in commit.reads {
            let note = |leaf| {
                seen.push(Seen { leaf, span });
                seen.len() <= most_seen
            };
            if !self.is_unchanged(span, commit.snapshot, note)? {
                return Ok(self.conflict());
            }
            if seen.len() > most_seen {
                return Ok(Attempt::TooLarge);
            }
        }
        self.latch_and_log(commit, &leaves, seen, overflow_pages as u32)
    }

    /// If the gate has closed, the newer version may be of a large commit that will not finish.
    fn conflict(self) -> Attempt {
        if self.may_write() { Attempt::Conflict } else { Attempt::Again }
    }

    #[inline]
    fn latch_and_log(
        self,
        commit: &Commit<'_>,
        leaves: &[(Glance<'a>, &[Write<'_>])],
        mut seen: SmallVec<[Seen<'a, '_>; 4]>,
        overflow_pages: u32,
    ) -> Result<Attempt> {
        let mut wants: Wants<'a> = leaves.iter().map(|(leaf, _)| Want::from(leaf)).collect();
        let mut vacancy = None;
        if overflow_pages > 0 {
            let Some(free) = self.find_free(overflow_pages)? else { return Ok(Attempt::Again) };
            for page in free.extent.pages() {
                wants.push(self.want_blank(page, Heat::Warm)?);
            }
            self.want_maps(free.extent, &mut wants)?;
            vacancy = Some(free);
        }
        let extent = vacancy.map(|vacancy| vacancy.extent);
        let mut step = Step::new(self);
        if !step.latch(&wants)? || vacancy.is_some_and(|vacancy| !step.allocate(vacancy)) {
            return Ok(Attempt::Again);
        }

        for Seen { leaf, span } in &seen {
            let Some(held) = step.index_of(leaf.id).filter(|&held| !step.is_as_seen(held, leaf)) else {
                continue;
            };
            // Its neighbours have been written, which is no conflict. Look again, by key.
            let (node, start) = (step.node(held), Target::newest(&span.start));
            let is_all_here = held < leaves.len()
                && node.covers(0, start)
                && span.end.as_ref().is_none_or(|end| node.ends_after(Target::newest(end)));
            if !is_all_here {
                return Ok(Attempt::Again);
            }
            if has_changed(*node, start, span, commit.snapshot) {
                return Ok(self.conflict());
            }
        }
        seen.retain(|seen| step.index_of(seen.leaf.id).is_none());

        let mut manner = Manner {
            flags: if commit.durable { Meta::DURABLE } else { 0 },
            may_replace: self.tree.has_no_snapshot(),
            replaced: false,
            next_overflow: extent.map_or(PageNo::ROOT, |extent| extent.first),
        };
        for (held, (leaf, group)) in leaves.iter().enumerate() {
            let covers = |write: &Write<'_>| step.node(held).covers(0, write.target());
            if !(step.is_as_seen(held, leaf) || covers(&group[0]) && covers(&group[group.len() - 1])) {
                return Ok(Attempt::Again);
            }
            if self.write_leaf(&mut step, held, group, &mut manner)? < group.len() {
                drop(step);
                return self.make_room(group).map(|()| Attempt::Again);
            }
        }
        if extent.is_some() {
            let pieces = commit
                .writes
                .iter()
                .filter_map(Write::overflow)
                .flat_map(|value| value.chunks(BYTES_PER_PAGE));
            pieces
                .enumerate()
                .for_each(|(at, bytes)| overflow::write_page(step.change(leaves.len() + at).1, bytes));
        }
        let still_holds = || {
            (!manner.replaced || self.tree.has_no_snapshot()) && seen.iter().all(|seen| seen.leaf.is_valid())
        };
        Ok(step.commit_if(commit.announce, still_holds)?.map_or(Attempt::Again, Attempt::Done))
    }
}
