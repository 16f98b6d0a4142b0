//! Walking a range of keys at a snapshot, in either direction.
//!
//! Rules:
//! 1. A cursor works on a private copy of one leaf, and finds the next by its fence. So between
//!    calls it holds nothing, and splits, merges and deaths pass it by.
//! 2. Each leaf holds the place where it is entered, so even in a damaged tree a walk moves on.
//! 3. It goes no further than a cell that it does not know, whether or not its snapshot sees that one.
//!
//! It touches only what its `Reader` does.

use std::ops::Range;

use super::ahead;
use super::fetch::{copy_page, try_copy, unexpected_page};
use super::gaps::{Gap, LeadingGap};
use super::lookup::Value;
use super::range_tombstones::RangeTombstones;
use super::reader::Reader;
use super::search::{Direction, descend};
use super::skip::{Passed, Skipped, skip_all_dead};
use super::visible::{self, Irreducible};
use crate::Result;
use crate::log::Lsn;
use crate::pool::{Heat, OptimisticRead, Page, PageAsRead, PageId, PoolClient};
use crate::tree::page::cell::{Cell, Deadline, MAX_KEY, Meta, NEWEST, Place, VersionKey};
use crate::tree::page::node::{LEAF, Node, StableNode};

/// A range that goes on past this many leaves is a scan, and must not push the working set out.
const WARM_LEAVES: usize = 4;
/// Most keys are no longer than this past their prefix, and a copy of fixed size is two instructions.
const SHORT_SUFFIX: usize = 32;

pub enum Move {
    Entry,
    /// Load the next leaf, then move again. If the cursor has met damage, loading reports it.
    NeedsLeaf,
    End,
}

/// What comes after the cells that remain.
enum Next {
    /// The leaf that is entered here.
    Leaf(Place),
    /// An error, since the current leaf has a cell that is unknown.
    Damage,
    End,
}

pub struct Cursor {
    direction: Direction,
    snapshot: Lsn,
    next: Next,
    /// The key at which the range ends, in the direction of travel.
    limit: Vec<u8>,
    leaf: Box<Page>,
    leaf_id: PageId,
    /// Whether the copy differs from the leaf, by `visible::reduce`.
    is_leaf_edited: bool,
    /// Taken with the first leaf.
    range_tombstones: Option<RangeTombstones>,
    /// The cells of `leaf` that are in range and not yet looked at.
    remaining: Range<usize>,
    /// Whether a leaf has been loaded, and has given no entry so far.
    is_leaf_barren: bool,
    leaves_loaded: usize,
    /// What that count will be once the leaves that have been read ahead are loaded.
    leaves_read_ahead: usize,
    /// The current leaf, unless it has provisional versions.
    leaf_as_read: Option<PageAsRead>,
    leading_gap: LeadingGap,
    /// The lower fence of an inner page that was passed, and should be marked all dead.
    unmarked: Option<Place>,
    cell: Cell,
    /// The leaf's prefix, then the rest of the current key.
    key: Box<[u8; 2 * MAX_KEY]>,
    prefix_len: usize,
    /// The durable end, as of the last leaf.
    durable: Lsn,
    /// The position that must be durable before what has been passed is acted on.
    pub sync_needed: Lsn,
}

/// A leaf in which a cursor found no entry.
pub struct BarrenLeaf<'c> {
    pub copy: StableNode<'c>,
    /// Whether the copy lacks versions that the leaf has.
    pub is_edited: bool,
}

impl Cursor {
    pub fn new(keys: Range<&[u8]>, direction: Direction, snapshot: Lsn) -> Self {
        let (from, limit) = match direction {
            Direction::Forward => (keys.start, keys.end),
            Direction::Backward => (keys.end, keys.start),
        };
        Self {
            direction,
            snapshot,
            next: if keys.is_empty() { Next::End } else { Next::Leaf(Place::newest(from)) },
            limit: limit.to_vec(),
            leaf: Box::new([0; _]),
            leaf_id: PageId(0),
            is_leaf_edited: false,
            range_tombstones: None,
            remaining: 0..0,
            is_leaf_barren: false,
            leaves_loaded: 0,
            leaves_read_ahead: 0,
            leaf_as_read: None,
            leading_gap: LeadingGap::Unknown,
            unmarked: None,
            cell: Cell { stamp: NEWEST, meta: Meta::inline(0), key: 0..0 },
            key: Box::new([0; _]),
            prefix_len: 0,
            durable: Lsn(0),
            sync_needed: Lsn(0),
        }
    }

    #[inline(always)]
    pub fn advance(&mut self) -> Move {
        let leaf = StableNode::new(&self.leaf);
        loop {
            let index = match self.direction {
                Direction::Forward => self.remaining.next(),
                Direction::Backward => self.remaining.next_back(),
            };
            let Some(index) = index else {
                return if matches!(self.next, Next::End) { Move::End } else { Move::NeedsLeaf };
            };
            let cell = leaf.cell(index);
            if !cell.meta.is_known() {
                return self.stop_at_damage();
            }
            if !leaf.is_visible(index, self.snapshot) {
                continue;
            }
            if cell.stamp > self.durable {
                self.sync_needed = self.sync_needed.max(cell.sync_needed());
            }
            if !cell.meta.is_tombstone() {
                self.stand_on(cell);
                return Move::Entry;
            }
        }
    }

    #[cold]
    fn stop_at_damage(&mut self) -> Move {
        self.remaining = 0..0;
        self.next = Next::Damage;
        Move::NeedsLeaf
    }

    /// Makes `cell` the current entry.
    #[inline(always)]
    fn stand_on(&mut self, cell: Cell) {
        let (start, len) = (cell.key.start, cell.key.len().min(MAX_KEY));
        let suffix = &mut self.key[self.prefix_len..];
        let short = self.leaf.get(start..).and_then(<[u8]>::first_chunk::<SHORT_SUFFIX>);
        match (short, suffix.first_chunk_mut()) {
            (Some(from), Some(to)) if len <= SHORT_SUFFIX => *to = *from,
            _ => StableNode::new(&self.leaf).view.copy_to(start, &mut suffix[..len]),
        }
        self.cell = Cell { key: start..start + len, ..cell };
        self.is_leaf_barren = false;
    }

    /// The current entry's key.
    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.key[..self.prefix_len + self.cell.key.len()]
    }

    /// Where the current entry's value is, and its bytes, which are empty if it lies in overflow pages.
    #[inline]
    pub fn value(&self) -> (Value, &[u8]) {
        let leaf = StableNode::new(&self.leaf);
        if self.cell.meta.is_overflow() {
            return (Value::Overflow(leaf.overflow(&self.cell)), &[]);
        }
        (Value::Inline, leaf.bytes(self.cell.payload()))
    }

    /// The current entry's, whether or not it has passed.
    #[inline]
    pub fn deadline(&self) -> Deadline {
        StableNode::new(&self.leaf).deadline(&self.cell)
    }

    pub fn leaves_loaded(&self) -> usize {
        self.leaves_loaded
    }

    /// The current leaf, if it has given no entry.
    #[inline]
    pub(in crate::tree) fn barren_leaf(&self) -> Option<BarrenLeaf<'_>> {
        self.is_leaf_barren
            .then(|| BarrenLeaf { copy: StableNode::new(&self.leaf), is_edited: self.is_leaf_edited })
    }

    /// The lower fence of an inner page that has been passed, and should be marked all dead.
    pub(in crate::tree) fn take_unmarked(&mut self) -> Option<Place> {
        self.unmarked.take()
    }

    /// At the start, crosses a gap that is remembered. Later, widens the gap by a leaf that gave no entry.
    fn follow_leading_gap(&mut self, pages: PoolClient<'_>) {
        let Next::Leaf(next) = &mut self.next else { return };
        if let LeadingGap::Unknown = self.leading_gap {
            let Some(known) = Gap::find(pages, next.as_ref(), self.direction, self.snapshot) else {
                return self.leading_gap = LeadingGap::At(next.clone());
            };
            next.set(known.gap.ends(self.direction)[1].as_ref());
            if !self.direction.is_before(next.as_ref(), VersionKey::newest(&self.limit)) {
                self.next = Next::End;
            }
            return self.leading_gap = LeadingGap::Remembered(known.gap);
        }
        let is_open = self.is_leaf_barren && !matches!(self.leading_gap, LeadingGap::Ended);
        let is_settled = || StableNode::new(&self.leaf).cells().all(|cell| cell.stamp <= self.snapshot);
        match self.leaf_as_read.filter(|_| is_open && self.sync_needed <= self.durable && is_settled()) {
            Some(leaf) => self.leading_gap.widen(pages, (self.direction, self.snapshot), next, &[leaf]),
            None => self.leading_gap = LeadingGap::Ended,
        }
    }

    /// Copies the next leaf that may hold an entry, and reduces it to what the snapshot sees. False if
    /// there is none.
    fn copy_next_leaf(&mut self, reader: &Reader<'_>) -> Result<bool> {
        let (pages, direction, snapshot) = (reader.pages, self.direction, self.snapshot);
        let from = match &mut self.next {
            Next::Leaf(from) => from,
            Next::Damage => return Err(unexpected_page(pages, self.leaf_id)),
            Next::End => return Ok(false),
        };
        let range_tombstones = match &mut self.range_tombstones {
            Some(taken) => taken,
            none => none.insert(reader.range_tombstones()?),
        };
        let heat = if self.leaves_loaded < WARM_LEAVES { Heat::Warm } else { Heat::Cold };
        let mut outcomes = reader.outcomes(snapshot);
        loop {
            let read = copy_leaf(pages, from.as_ref(), direction, heat, &mut self.leaf)?;
            let leaf = StableNode::new(&self.leaf);
            (self.leaf_id, self.leaf_as_read) = (read.id, (!leaf.has_provisional()).then(|| read.as_read()));
            if leaf.is_all_dead() {
                let mut passed_pages = Vec::new();
                let note = |passed: Passed<'_>| {
                    passed_pages.push(passed.read.as_read());
                    if passed.lacks_mark {
                        // Not validated: marking checks for itself.
                        let mut key = Vec::new();
                        let stamp = Node::new(passed.read.view()).copy_lower_of_link(0, &mut key);
                        self.unmarked = Some(Place { key, stamp });
                    }
                };
                match skip_all_dead(
                    pages,
                    from,
                    (direction, VersionKey::newest(&self.limit)),
                    snapshot,
                    note,
                )? {
                    Skipped::Nothing => {}
                    Skipped::Some => {
                        self.leading_gap.widen(pages, (direction, snapshot), from, &passed_pages);
                        continue;
                    }
                    Skipped::Everything => {
                        self.next = Next::End;
                        return Ok(false);
                    }
                }
            }
            // Within a key, the fence leaves that key's provisional versions in the leaf before it.
            let past_from;
            let keys = match direction {
                Direction::Forward => &from.key[..]..&self.limit[..],
                Direction::Backward if from.stamp == NEWEST => &self.limit[..]..&from.key[..],
                Direction::Backward => {
                    past_from = [&from.key[..], &[0]].concat();
                    &self.limit[..]..&past_from[..]
                }
            };
            match visible::reduce(&mut self.leaf, keys, snapshot, &outcomes, range_tombstones) {
                Ok(reduced) => {
                    self.is_leaf_edited = reduced.is_edited;
                    self.sync_needed = self.sync_needed.max(reduced.sync_needed);
                    return Ok(true);
                }
                Err(Irreducible::Unknown(id)) => outcomes.learn(id, self.leaf_id)?,
                Err(Irreducible::Malformed) => return Err(unexpected_page(pages, self.leaf_id)),
            }
        }
    }

    /// Moves on to the next leaf.
    pub(in crate::tree) fn load_leaf(&mut self, reader: &Reader<'_>) -> Result<()> {
        self.follow_leading_gap(reader.pages);
        self.is_leaf_barren = false;
        let (true, Next::Leaf(place)) = (self.copy_next_leaf(reader)?, &mut self.next) else { return Ok(()) };
        let (pages, from, limit) = (reader.pages, place.as_ref(), VersionKey::newest(&self.limit));
        let leaf = StableNode::new(&self.leaf);
        if !is_entered_at(leaf, from, self.direction) || leaf.prefix_len() > MAX_KEY {
            return Err(unexpected_page(pages, self.leaf_id));
        }
        // The fence by which we leave this leaf, unless the range ends first.
        let exit = match self.direction {
            Direction::Forward => leaf.upper().filter(|upper| upper.order(limit).is_lt()),
            Direction::Backward => Some(leaf.lower()).filter(|lower| lower.order(limit).is_gt()),
        };
        // The limit may be the upper fence itself, and like any fence it shares the prefix.
        self.remaining = match (self.direction, exit) {
            (Direction::Forward, Some(_)) => leaf.seek(from)..leaf.count(),
            (Direction::Forward, None) => leaf.seek(from)..leaf.seek(limit),
            (Direction::Backward, Some(_)) => 0..leaf.seek(from),
            (Direction::Backward, None) => leaf.seek(limit)..leaf.seek(from),
        };
        match exit {
            Some(fence) => place.set(fence),
            None => self.next = Next::End,
        }
        self.prefix_len = leaf.prefix().len();
        self.key[..self.prefix_len].copy_from_slice(leaf.prefix());
        self.durable = reader.log.durable();
        self.is_leaf_barren = true;
        self.leaves_loaded += 1;
        if self.leaves_loaded > 1 && pages.take_slow_read() {
            self.read_ahead(pages);
        }
        Ok(())
    }

    /// The longer a walk has gone on, the further it is likely to go.
    #[cold]
    fn read_ahead(&mut self, pages: PoolClient<'_>) {
        ahead::values(pages, StableNode::new(&self.leaf), self.remaining.clone());
        if let (Next::Leaf(from), true) = (&self.next, self.leaves_loaded >= self.leaves_read_ahead) {
            let count = ahead::leaves(pages, from.as_ref(), self.direction, 2 * self.leaves_loaded);
            self.leaves_read_ahead = self.leaves_loaded + count;
        }
    }
}

/// Copies the leaf that a walk enters at `from`, and says which it is.
fn copy_leaf<'a>(
    pages: PoolClient<'a>,
    from: VersionKey<'_>,
    direction: Direction,
    heat: Heat,
    out: &mut Page,
) -> Result<OptimisticRead<'a>> {
    loop {
        let read = descend(pages, from, LEAF, direction.side(), heat)?;
        if try_copy(&read, out) {
            return Ok(read);
        }
        // Its writers may be quicker than any copy. Take it as it is, if it is still the one.
        if let Ok(read) = copy_page(pages, read.id, heat, out)
            && is_entered_at(StableNode::new(out), from, direction)
        {
            return Ok(read);
        }
    }
}

/// Whether `leaf` holds what lies just after `from` or, going backward, just before it.
fn is_entered_at(leaf: StableNode<'_>, from: VersionKey<'_>, direction: Direction) -> bool {
    match direction {
        Direction::Forward => leaf.covers(LEAF, from),
        Direction::Backward => {
            leaf.is_leaf()
                && leaf.lower().order(from).is_lt()
                && leaf.upper().is_none_or(|upper| from.order(upper).is_le())
        }
    }
}
