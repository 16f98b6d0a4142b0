//! Walking a range of keys at a snapshot, in either direction.
//!
//! A cursor works on a private copy of one leaf, and finds the next by its fence. So between calls
//! it holds nothing, and splits, merges and deaths pass it by.

use std::ops::Range;

use super::Access;
use super::node::{Cell, Meta, NEWEST, Still, Target};
use super::search::{Side, Value, sync_needed};
use crate::Result;
use crate::log::Lsn;
use crate::pool::{Heat, Page};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Backward,
}

pub enum Move {
    Entry,
    /// Call `load`, then move again.
    NeedsLeaf,
    End,
}

pub struct Cursor {
    direction: Direction,
    snapshot: Lsn,
    /// Where the next leaf is entered; `None` once there is none.
    from: Option<(Vec<u8>, Lsn)>,
    /// The key at which the range ends, in the direction of travel.
    limit: Vec<u8>,
    leaf: Box<Page>,
    /// The cells of `leaf` that are in range and not yet looked at.
    remaining: Range<usize>,
    /// Whether `leaf` has given an entry, and how many leaves there have been.
    fruitful: bool,
    leaves: usize,
    cell: Cell,
    /// The leaf's prefix, then the rest of the current key.
    key: Box<[u8; 2 * super::MAX_KEY]>,
    prefix_len: usize,
    /// The durable end, as of the last leaf.
    durable: Lsn,
    /// The position that must be durable before what has been passed is acted on.
    pub sync_needed: Lsn,
}

impl Cursor {
    pub fn new(keys: Range<&[u8]>, direction: Direction, snapshot: Lsn) -> Self {
        let (from, limit) =
            if direction == Direction::Forward { (keys.start, keys.end) } else { (keys.end, keys.start) };
        Self {
            direction,
            snapshot,
            from: (keys.start < keys.end).then(|| (from.to_vec(), NEWEST)),
            limit: limit.to_vec(),
            leaf: Box::new([0; _]),
            remaining: 0..0,
            fruitful: true,
            leaves: 0,
            cell: Cell { stamp: NEWEST, meta: Meta(0), key: 0..0 },
            key: Box::new([0; _]),
            prefix_len: 0,
            durable: Lsn(0),
            sync_needed: Lsn(0),
        }
    }

    #[inline(always)]
    pub fn advance(&mut self) -> Move {
        let leaf = Still::new(&self.leaf);
        loop {
            let next = if self.direction == Direction::Forward {
                self.remaining.next()
            } else {
                self.remaining.next_back()
            };
            let Some(index) = next else {
                return if self.from.is_some() { Move::NeedsLeaf } else { Move::End };
            };
            let cell = leaf.cell(index);
            if cell.stamp > self.snapshot
                || leaf.superseded_at(index).is_some_and(|until| until <= self.snapshot)
            {
                continue;
            }
            if cell.stamp > self.durable {
                self.sync_needed = self.sync_needed.max(sync_needed(&cell));
            }
            if cell.meta.has(Meta::TOMBSTONE) {
                continue;
            }
            let (start, len) = (cell.key.start, cell.key.len().min(super::MAX_KEY));
            // Most keys are short, and a copy of fixed size is two instructions.
            match (
                self.leaf.get(start..).and_then(<[u8]>::first_chunk::<32>),
                self.key[self.prefix_len..].first_chunk_mut(),
            ) {
                (Some(bytes), Some(key)) if len <= 32 => *key = *bytes,
                _ => leaf.0.copy_to(start, &mut self.key[self.prefix_len..][..len]),
            }
            (self.cell, self.fruitful) = (Cell { key: start..start + len, ..cell }, true);
            return Move::Entry;
        }
    }

    /// The current entry's key.
    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.key[..self.prefix_len + self.cell.key.len()]
    }

    /// The current entry's value, which is empty if it lies in overflow pages.
    #[inline]
    pub fn value(&self) -> (Value, &[u8]) {
        let leaf = Still::new(&self.leaf);
        if self.cell.meta.has(Meta::OVERFLOW) {
            let (extent, len) = leaf.overflow(&self.cell);
            return (Value::Overflow(extent, len), &[]);
        }
        (Value::Inline, leaf.bytes(self.cell.value()))
    }

    /// Copies the next leaf. With `may_tidy`, first clears the last one away if it was all litter,
    /// so that a queue's reader does not cross it again.
    pub fn load(&mut self, access: Access<'_>, may_tidy: bool) -> Result<()> {
        if may_tidy && !self.fruitful {
            self.tidy(access);
        }
        let Some((key, stamp)) = &mut self.from else { return Ok(()) };
        let (from, limit) = (Target { key, stamp: *stamp }, Target::newest(&self.limit));
        let forward = self.direction == Direction::Forward;
        let side = if forward { Side::From } else { Side::Before };
        // A range that goes on for a while is a scan.
        let heat = if self.leaves < 4 { Heat::Warm } else { Heat::Cold };
        let id = loop {
            let glance = access.descend(from, 0, side, heat)?;
            if access.copy(&glance, &mut self.leaf) {
                break glance.id;
            }
            // Its writers may be quicker than any copy. Take it as it is, if it is still the one.
            if access.copy_surely(glance.id, heat, &mut self.leaf).is_ok()
                && holds(Still::new(&self.leaf), from, forward)
            {
                break glance.id;
            }
        };
        let leaf = Still::new(&self.leaf);
        if !holds(leaf, from, forward) || leaf.prefix_len() > super::MAX_KEY {
            return Err(access.malformed(id));
        }
        let next = if forward {
            leaf.upper().filter(|upper| upper.order(limit).is_lt())
        } else {
            Some(leaf.lower()).filter(|lower| lower.order(limit).is_gt())
        };
        // The limit may be the upper fence itself, and like any fence it shares the prefix.
        self.remaining = match (forward, next) {
            (true, Some(_)) => leaf.seek(from)..leaf.count(),
            (true, None) => leaf.seek(from)..leaf.seek(limit),
            (false, Some(_)) => 0..leaf.seek(from),
            (false, None) => leaf.seek(limit)..leaf.seek(from),
        };
        match next {
            Some(next) => {
                next.key.clone_into(key);
                *stamp = next.stamp;
            }
            None => self.from = None,
        }
        (self.prefix_len, self.durable) = (leaf.prefix().len(), access.tree.wal.durable());
        self.key[..self.prefix_len].copy_from_slice(leaf.prefix());
        (self.fruitful, self.leaves) = (false, self.leaves + 1);
        Ok(())
    }

    #[cold]
    fn tidy(&self, access: Access<'_>) {
        let leaf = Still::new(&self.leaf);
        let tombstones =
            (0..leaf.count()).map(|index| leaf.cell(index)).filter(|cell| cell.meta.has(Meta::TOMBSTONE));
        let Some((writer, first)) = access.writer().zip(tombstones.map(|cell| cell.stamp).min()) else {
            return;
        };
        let is_due = || access.with_horizon(|horizon| first <= horizon.oldest());
        let tidied = (|| {
            if is_due()? || access.refresh_horizon_if_due()? && is_due()? {
                writer.tidy(leaf.lower())
            } else {
                Ok(())
            }
        })();
        // The read goes on regardless: a full disk must not fail it.
        if let Err(error) = tidied {
            tracing::debug!(%error, "a leaf was left untidy");
        }
    }
}

/// Whether `leaf` holds what lies just after `from` or, going backward, just before it.
fn holds(leaf: Still<'_>, from: Target<'_>, forward: bool) -> bool {
    if forward {
        return leaf.covers(0, from);
    }
    leaf.level() == Some(0)
        && leaf.lower().order(from).is_lt()
        && leaf.upper().is_none_or(|upper| from.order(upper).is_le())
}
