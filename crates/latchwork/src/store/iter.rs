//! Iterating over a range from either end, with a transaction's own writes laid over it.

use std::fmt;
use std::iter::FusedIterator;
use std::sync::Arc;

use super::keys::{Bounds, PREFIX};
use super::reads::Reads;
use super::snapshot::Sight;
use super::write_set::{WriteSet, Written};
use super::{Entry, Snapshot};
use crate::log::Lsn;
use crate::tree::Direction::{self, Backward, Forward};
use crate::tree::{Cursor, Deadline, Move, Span, Value};
use crate::{Error, Result};

/// The entries of a range, as of one moment, from either end. After an error it yields no more.
///
/// It borrows nothing, so it can be kept or sent. [`next_ref`](Self::next_ref) lends each entry
/// instead of allocating it.
#[must_use = "an iterator reads nothing until it is consumed"]
pub struct Iter {
    /// `None` once it has ended.
    snapshot: Option<Snapshot>,
    /// What kept it from beginning.
    error: Option<Error>,
    /// The keys not yet yielded. While it `is_plain`, the one end in use is left where it began.
    bounds: Bounds,
    ends: [Option<End>; 2],
    transaction: Option<(Arc<WriteSet>, Arc<Reads>)>,
    /// Whether a cursor alone decides what comes next: one end is in use, and no transaction.
    is_plain: bool,
    /// The entry last yielded, if it is the transaction's own.
    own: Option<Written>,
    overflow: Vec<u8>,
    /// Whether an attempt has stepped to an entry, and could not read its value.
    is_unread: bool,
}

/// A key, its value and its deadline.
type DatedEntry<'i> = (&'i [u8], &'i [u8], Deadline);

struct End {
    cursor: Cursor,
    /// Whether the cursor is at an entry that has not been yielded.
    is_ahead: bool,
    /// Its entry among the transaction's reads.
    span: Option<usize>,
}

impl End {
    /// Moves to the next stored entry. False if there is none.
    #[inline(always)]
    fn advance(&mut self, snapshot: &Snapshot, reads: Option<&Reads>) -> Result<bool> {
        let engine = snapshot.engine()?;
        loop {
            let found = match self.cursor.advance() {
                Move::Entry if self.cursor.deadline() == Deadline::NEVER => true,
                Move::Entry if snapshot.hides(self.cursor.deadline()) => continue,
                Move::Entry => {
                    if let (Some(reads), Sight::Live) = (reads, snapshot.sight()) {
                        reads.note_live_until(self.cursor.deadline());
                    }
                    true
                }
                Move::End => false,
                Move::NeedsLeaf => {
                    let access = engine.access()?;
                    if !engine.options.read_only {
                        access.vacuum_behind(&mut self.cursor);
                    }
                    access.load_leaf(&mut self.cursor)?;
                    continue;
                }
            };
            return self.wait_for_sync(snapshot, reads).map(|()| found);
        }
    }

    /// The same, unless it is at one that has not been yielded.
    fn look_ahead(&mut self, snapshot: &Snapshot, reads: Option<&Reads>) -> Result<()> {
        if self.is_ahead {
            return self.wait_for_sync(snapshot, reads);
        }
        self.advance(snapshot, reads).map(|found| self.is_ahead = found)
    }

    #[inline(always)]
    fn wait_for_sync(&mut self, snapshot: &Snapshot, reads: Option<&Reads>) -> Result<()> {
        let end = self.cursor.sync_needed;
        if end > Lsn(0) && snapshot.sight() != Sight::Hasty {
            let engine = snapshot.engine()?;
            reads.map_or_else(|| engine.wait_for_sync(end), |reads| reads.need_sync(engine, end))?;
            // A wait that was put off covers only this call. The next may be made where none can be.
            if end <= engine.tree.log.durable() {
                self.cursor.sync_needed = Lsn(0);
            }
        }
        Ok(())
    }
}

impl Iter {
    pub(super) fn new(snapshot: Result<Snapshot>, bounds: Bounds) -> Self {
        let (snapshot, error) =
            snapshot.map_or_else(|error| (None, Some(error)), |snapshot| (Some(snapshot), None));
        Self {
            snapshot,
            error,
            bounds,
            ends: [None, None],
            transaction: None,
            is_plain: true,
            own: None,
            overflow: Vec::new(),
            is_unread: false,
        }
    }

    pub(super) fn failed(error: Error) -> Self {
        Self::new(Err(error), Bounds::default())
    }

    pub(super) fn within(self, writes: &Arc<WriteSet>, reads: &Arc<Reads>) -> Self {
        Self { transaction: Some((Arc::clone(writes), Arc::clone(reads))), is_plain: false, ..self }
    }

    /// The next entry, lent until the next call.
    #[inline]
    pub fn next_ref(&mut self) -> Option<Result<(&[u8], &[u8])>> {
        self.lend(Forward).transpose()
    }

    /// The next entry from the back, lent until the next call.
    #[inline]
    pub fn next_back_ref(&mut self) -> Option<Result<(&[u8], &[u8])>> {
        self.lend(Backward).transpose()
    }

    /// The next key, and the length of its value, which is not read.
    pub(crate) fn next_key(&mut self) -> Result<Option<(&[u8], usize)>> {
        Ok(self.step(Forward)?.then(|| match self.current(Forward) {
            (key, Value::Overflow(value), _) => (key, value.len),
            (key, _, value) => (key, value.len()),
        }))
    }

    /// The next key, or that from the back, whose value is not read. For this project's bindings.
    #[doc(hidden)]
    pub fn next_key_only(&mut self, is_from_back: bool) -> Result<Option<&[u8]>> {
        let direction = if is_from_back { Backward } else { Forward };
        Ok(self.step(direction)?.then(|| self.current(direction).0))
    }

    /// Fails if an attempt could not begin it. For this project's bindings.
    #[doc(hidden)]
    pub fn begun(self) -> Result<Self> {
        if matches!(self.error, Some(Error::WouldBlock)) { Err(Error::WouldBlock) } else { Ok(self) }
    }

    /// `None` if it has ended.
    #[cfg(feature = "async")]
    pub(crate) fn db(&self) -> Option<&super::Db> {
        self.snapshot.as_ref().map(Snapshot::db)
    }

    /// [`next_ref`](Self::next_ref), with the entry's deadline.
    pub(crate) fn next_with_deadline(&mut self) -> Result<Option<DatedEntry<'_>>> {
        if !self.step(Forward)? {
            return Ok(None);
        }
        let deadline = self.deadline();
        self.read_current(Forward).map(|(key, value)| Some((key, value, deadline)))
    }

    /// That of the entry last yielded from the front.
    pub(crate) fn deadline(&self) -> Deadline {
        match (&self.own, &self.ends[Forward as usize]) {
            (Some(own), _) => own.deadline,
            (None, end) => end.as_ref().map_or(Deadline::NEVER, |end| end.cursor.deadline()),
        }
    }

    /// For the command: whether that entry has a deadline.
    #[doc(hidden)]
    pub fn has_deadline(&self) -> bool {
        self.deadline() != Deadline::NEVER
    }

    #[inline(always)]
    fn lend(&mut self, direction: Direction) -> Result<Option<(&[u8], &[u8])>> {
        if self.is_unread || self.step(direction)? {
            self.read_current(direction).map(Some)
        } else {
            Ok(None)
        }
    }

    #[inline(always)]
    fn read_current(&mut self, direction: Direction) -> Result<(&[u8], &[u8])> {
        if let (_, Value::Overflow(value), _) = self.current(direction) {
            let snapshot = self.snapshot.take().ok_or(Error::Forked)?;
            let read = snapshot
                .engine()?
                .access()
                .and_then(|access| access.read_overflow(value, &mut self.overflow));
            self.is_unread = matches!(read, Err(Error::WouldBlock));
            self.snapshot = (read.is_ok() || self.is_unread).then_some(snapshot);
            return read.map(|()| (self.current(direction).0, &self.overflow[..]));
        }
        let (key, _, value) = self.current(direction);
        Ok((key, value))
    }

    /// The entry that `step` found.
    #[inline(always)]
    fn current(&self, direction: Direction) -> (&[u8], Value, &[u8]) {
        let (key, (kind, value)) = match (&self.own, &self.ends[direction as usize]) {
            (None, Some(End { cursor, .. })) => (cursor.key(), cursor.value()),
            (own, _) => {
                let (key, value) = own.as_ref().map(|own| (own.key(), own.value())).unwrap_or_default();
                (key, (Value::Inline, value.unwrap_or_default()))
            }
        };
        (key.get(PREFIX..).unwrap_or_default(), kind, value)
    }

    #[inline(always)]
    fn step(&mut self, direction: Direction) -> Result<bool> {
        let stepped = match (&self.snapshot, &mut self.ends[direction as usize]) {
            (Some(snapshot), Some(end)) if self.is_plain => end.advance(snapshot, None),
            _ => self.step_slowly(direction),
        };
        if !matches!(stepped, Ok(true) | Err(Error::WouldBlock)) {
            // Old versions need not be kept for an iterator that has ended.
            (self.snapshot, self.transaction) = (None, None);
        }
        stepped
    }

    #[inline(never)]
    fn step_slowly(&mut self, direction: Direction) -> Result<bool> {
        let Some(snapshot) = &self.snapshot else { return self.error.take().map_or(Ok(false), Err) };
        // Before any lock is taken: a forked child may have inherited it held.
        snapshot.engine()?;
        let (bounds, other) = (&mut self.bounds, if direction == Forward { Backward } else { Forward });
        if let (true, Some(end)) = (self.is_plain, &self.ends[other as usize]) {
            pass(bounds, other, end.cursor.key());
            self.is_plain = false;
        }
        let end = self.ends[direction as usize].get_or_insert_with(|| End {
            cursor: Cursor::new(&bounds.start..&bounds.end, direction, snapshot.position()),
            is_ahead: false,
            span: None,
        });
        if self.is_plain {
            return end.advance(snapshot, None);
        }
        let (writes, reads) = self.transaction.as_ref().map(|(writes, reads)| (&**writes, &**reads)).unzip();
        if let (Some(reads), None) = (reads, end.span) {
            let from = if direction == Forward { &bounds.start } else { &bounds.end };
            let spans = &mut reads.seen().set.spans;
            end.span = Some(spans.len());
            spans.push(Span { start: from.clone(), end: Some(from.clone()) });
        }
        let found = loop {
            end.look_ahead(snapshot, reads)?;
            let remaining = bounds.start.as_slice()..bounds.end.as_slice();
            let stored = end.is_ahead.then(|| end.cursor.key()).filter(|key| remaining.contains(key));
            let own = writes.and_then(|writes| writes.first_in(remaining, direction));
            let comes_first =
                |own: &[u8], stored: &[u8]| if direction == Forward { own <= stored } else { own >= stored };
            match (own.filter(|own| stored.is_none_or(|stored| comes_first(own.key(), stored))), stored) {
                (Some(own), _) => {
                    end.is_ahead &= stored != Some(own.key());
                    pass(bounds, direction, own.key());
                    if own.value().is_some() {
                        self.own = Some(own.clone());
                        break true;
                    }
                }
                (None, Some(key)) => {
                    pass(bounds, direction, key);
                    (end.is_ahead, self.own) = (false, None);
                    break true;
                }
                (None, None) => break false,
            }
        };
        if let (Some(reads), Some(span)) = (reads, end.span) {
            let span = &mut reads.seen().set.spans[span];
            // With no entry left, all that remained has been seen to be empty.
            let reached = if found == (direction == Forward) { &bounds.start } else { &bounds.end };
            if direction == Forward { span.end.get_or_insert_default() } else { &mut span.start }
                .clone_from(reached);
        }
        Ok(found)
    }
}

/// Takes `key`, and all before it in this direction, out of `bounds`.
fn pass(bounds: &mut Bounds, direction: Direction, key: &[u8]) {
    if direction == Forward {
        key.clone_into(&mut bounds.start);
        bounds.start.push(0);
    } else {
        key.clone_into(&mut bounds.end);
    }
}

fn to_owned(entry: Result<(&[u8], &[u8])>) -> Result<Entry> {
    entry.map(|(key, value)| (key.to_vec(), value.to_vec()))
}

impl Iterator for Iter {
    type Item = Result<(Vec<u8>, Vec<u8>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_ref().map(to_owned)
    }

    fn last(mut self) -> Option<Self::Item> {
        self.next_back()
    }
}

impl DoubleEndedIterator for Iter {
    fn next_back(&mut self) -> Option<Self::Item> {
        self.next_back_ref().map(to_owned)
    }
}

impl FusedIterator for Iter {}

impl fmt::Debug for Iter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Iter").field("snapshot", &self.snapshot).finish_non_exhaustive()
    }
}
