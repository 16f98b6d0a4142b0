//! Validation: checking, by key, that nothing a transaction has read has changed between its snapshot
//! and its position.
//!
//! Rules:
//! 1. A key has changed if it has a version in between, stamped or provisional, or if a range tombstone
//!    in between deletes the version that the snapshot saw.
//! 2. The transaction's snapshot keeps all of those from being pruned, but for a version that is
//!    superseded after its position. A large commit holds a second snapshot there.
//!
//! It touches only what its `Reader` does.

use smallvec::SmallVec;

use crate::Result;
use crate::log::Lsn;
use crate::pool::{Heat, OptimisticRead, PAGE_SIZE, Page, PageView, PoolClient};
use crate::tree::page::cell::{CommitId, NEWEST, NOW, Place, VersionKey};
use crate::tree::page::node::{LEAF, Node};
use crate::tree::read::fetch::{copy_page, unexpected_page};
use crate::tree::read::gaps::Gap;
use crate::tree::read::outcomes::{Outcomes, Standing};
use crate::tree::read::range_tombstones::RangeTombstones;
use crate::tree::read::reader::Reader;
use crate::tree::read::search::{Direction, find_leaf};
use crate::tree::read::skip::{Skipped, skip_all_dead};

/// The keys from `start` up to `end`, which a transaction has read.
#[derive(Clone, Default)]
pub struct Span {
    pub start: Vec<u8>,
    /// `None` for the one key `start`.
    pub end: Option<Vec<u8>>,
}

/// Large commits that had no position when their versions were met.
pub type SteppedOver = SmallVec<[CommitId; 2]>;

pub enum Finding {
    Unchanged,
    Changed,
    /// Learn about this commit, and look again.
    Unknown(CommitId),
}

pub struct Validator<'v, 'a> {
    reader: &'v Reader<'a>,
    range_tombstones: &'v RangeTombstones,
    snapshot: Lsn,
    /// `NOW` for a commit that has yet to take its position, and will then confirm what was seen here.
    position: Lsn,
    outcomes: Outcomes<'a>,
    /// The commit that is validating, if it has versions in the tree.
    own: Option<CommitId>,
    pub stepped_over: SteppedOver,
}

impl<'v, 'a> Validator<'v, 'a> {
    /// For a commit that has no position yet.
    #[inline]
    pub fn up_to_now(reader: &'v Reader<'a>, range_tombstones: &'v RangeTombstones, snapshot: Lsn) -> Self {
        let (outcomes, stepped_over) = (reader.outcomes(NOW), SteppedOver::new());
        Self { reader, range_tombstones, snapshot, position: NOW, outcomes, own: None, stepped_over }
    }

    /// For the large commit `own`. The range tombstones were taken after its `position`.
    pub fn up_to(self, position: Lsn, own: CommitId) -> Self {
        Self { position, outcomes: self.reader.outcomes(position), own: Some(own), ..self }
    }

    pub fn are_unchanged(&mut self, spans: &[Span]) -> Result<bool> {
        for span in spans {
            if !self.is_unchanged(span, |_| true)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Shows `visit` each page that the answer rests on, until that returns false. Returns false at once
    /// if anything in `span` has changed.
    pub fn is_unchanged(
        &mut self,
        span: &Span,
        mut visit: impl FnMut(OptimisticRead<'a>) -> bool,
    ) -> Result<bool> {
        let pages = self.reader.pages;
        // Where the next leaf is entered. The span's start stands in for the first, which saves a copy.
        let (mut place, mut upper_key, mut was_outrun) = (None::<Place>, Vec::new(), false);
        loop {
            let from = place.as_ref().map_or(VersionKey::newest(&span.start), Place::as_ref);
            if span.end.as_ref().map_or(from.key > &span.start, |end| from.key >= end) {
                return Ok(true);
            }
            if let Some(known) =
                span.end.as_ref().and_then(|_| Gap::find(pages, from, Direction::Forward, self.snapshot))
            {
                if !known.reads.into_iter().all(&mut visit) {
                    return Ok(true);
                }
                place = Some(known.gap.ends(Direction::Forward)[1].clone());
                continue;
            }
            let mut read = find_leaf(pages, from)?;
            // The leaf's writers may be quicker than any look at it.
            let copy =
                if std::mem::take(&mut was_outrun) { copy_if_covering(pages, &mut read, from) } else { None };
            let leaf = Node::new(copy.as_deref().map_or(read.view(), PageView::of));
            if let Some(end) = span.end.as_ref().filter(|_| leaf.is_all_dead()) {
                let (mut further, mut goes_on) = (Place { key: from.key.to_vec(), stamp: from.stamp }, true);
                let towards = (Direction::Forward, VersionKey::newest(end));
                match skip_all_dead(pages, &mut further, towards, self.snapshot, |passed| {
                    goes_on &= visit(passed.read)
                })? {
                    Skipped::Nothing => {}
                    Skipped::Some if goes_on => {
                        place = Some(further);
                        continue;
                    }
                    Skipped::Some | Skipped::Everything => return Ok(true),
                }
            }
            let finding = self.examine(leaf, from, span);
            // A key's newest version tells all, unless versions after our position hide what we need.
            let needs_more = span.end.is_some() || self.position != NOW;
            let upper_stamp = if needs_more { leaf.copy_upper(&mut upper_key) } else { None };
            let moves_on = upper_stamp.is_none() || leaf.ends_after(from);
            if copy.is_none() && !read.is_valid() {
                was_outrun = true;
                continue;
            }
            match finding {
                // Its parent disagrees with its fence, and would lead us back here for ever.
                _ if !moves_on => return Err(unexpected_page(pages, read.id)),
                Finding::Unknown(id) => {
                    self.outcomes.learn(id, read.id)?;
                    continue;
                }
                Finding::Changed => return self.expect_no_future_version(&read).map(|()| false),
                Finding::Unchanged => {}
            }
            let goes_on = visit(read);
            match upper_stamp.filter(|_| goes_on) {
                Some(stamp) => {
                    place.get_or_insert_with(|| Place::newest(&[])).set(VersionKey { key: &upper_key, stamp })
                }
                None => return Ok(true),
            }
        }
    }

    /// Looks at the part of `span` from `from` on that lies in this leaf.
    #[inline]
    pub fn examine(&mut self, leaf: Node<'_>, from: VersionKey<'_>, span: &Span) -> Finding {
        let first = leaf.seek(from);
        let past_last = match span.end.as_deref().map(VersionKey::newest) {
            Some(end) if leaf.ends_after(end) => leaf.seek(end),
            Some(_) => leaf.count(),
            None => (first..).find(|&index| leaf.version_of(&span.start, index).is_none()).unwrap_or(first),
        };
        for index in first..past_last {
            let stamp = leaf.cell(index).stamp;
            let committed_at = match CommitId::of(stamp) {
                None => stamp,
                Some(id) if Some(id) == self.own => continue,
                Some(id) => match self.outcomes.peek(id) {
                    None => return Finding::Unknown(id),
                    Some(Standing::Before(committed)) => committed.position,
                    Some(Standing::Aborted) => continue,
                    Some(Standing::Later) => {
                        if !self.stepped_over.contains(&id) {
                            self.stepped_over.push(id);
                        }
                        continue;
                    }
                },
            };
            let is_between = self.snapshot < committed_at && committed_at <= self.position;
            if is_between
                || !self.range_tombstones.is_empty() && self.is_deleted_since(leaf, index, committed_at)
            {
                return Finding::Changed;
            }
        }
        Finding::Unchanged
    }

    /// Whether a range tombstone in between is the first to delete the version at `index`. The snapshot
    /// may have seen a newer version than that, and then the conflict is needless but harmless.
    #[cold]
    fn is_deleted_since(&self, leaf: Node<'_>, index: usize, committed_at: Lsn) -> bool {
        let (cell, mut key) = (leaf.cell(index), Vec::new());
        leaf.copy_key(&cell, &mut key);
        let is_deleted_by =
            |position| self.range_tombstones.verdict_on(&key, committed_at, position).is_deleted;
        committed_at <= self.snapshot
            && !cell.meta.is_tombstone()
            && is_deleted_by(self.position)
            && !is_deleted_by(self.snapshot)
    }

    /// With a version from beyond the log's end, no snapshot would ever be new enough.
    fn expect_no_future_version(&self, read: &OptimisticRead<'_>) -> Result<()> {
        let leaf = Node::new(read.view());
        let stamps = (0..leaf.count()).map(|index| leaf.cell(index).stamp);
        let newest = stamps.filter(|&stamp| stamp <= NOW || stamp == NEWEST).max().unwrap_or_default();
        let is_damaged = newest > self.reader.log.end() && read.is_valid();
        if is_damaged { Err(unexpected_page(self.reader.pages, read.id)) } else { Ok(()) }
    }
}

/// A copy of the page of `read`, if that still covers `from`. `read` is then that of the copy.
#[cold]
fn copy_if_covering<'a>(
    pages: PoolClient<'a>,
    read: &mut OptimisticRead<'a>,
    from: VersionKey<'_>,
) -> Option<Box<Page>> {
    let mut copy = Box::new([0; PAGE_SIZE]);
    let copied = copy_page(pages, read.id, Heat::Warm, &mut copy).ok()?;
    Node::new(PageView::of(&copy)).covers(LEAF, from).then(|| {
        *read = copied;
        copy
    })
}
