//! The steps of a large commit, which holds one leaf at a time. `store/commit.rs` takes them in order.
//! Those who meet its keys may wait while it takes a position or validates, or if a key has no room for
//! another version. Nobody else does.
//!
//! Rules:
//! 1. Its status row is written before its first version, and removed after its last is resolved.
//! 2. It counts if and only if that row says so. The row changes in a mini-transaction, so a death or a
//!    power cut decides the commit as it would a small one.
//! 3. A delete always writes a tombstone, since the key may be made before the commit has its position.
//! 4. One that has read nothing may commit as it takes its position. Any other takes its position first,
//!    validates up to there, logs any notes, and then commits.
//! 5. A step that fails can be tried again. What an owner leaves undone, vacuum finishes.
//!
//! It touches its entry in the commit table, its status row, and the leaves of its keys.

use super::retry::count_failed_try;
use super::small::{self, Attempt, EpochUse, SmallCommit};
use super::system_rows::write_system_rows;
use super::validate::{Span, Validator};
use crate::Result;
use crate::log::{Appended, Lsn};
use crate::os::kill_point;
use crate::pool::{Heat, OptimisticRead};
use crate::tree::features::PROVISIONAL_VERSIONS;
use crate::tree::page::address::PageNo;
use crate::tree::page::cell::CommitId;
use crate::tree::page::node::{CAPACITY, LEAF, Node};
use crate::tree::page::overflow::{self, BYTES_PER_PAGE};
use crate::tree::page::system_row::{self, RowState, StatusRow};
use crate::tree::read::range_tombstones::RangeTombstones;
use crate::tree::read::search::{Prefetched, find_leaf};
use crate::tree::read::system_rows;
use crate::tree::redo::builder::RedoBuilder;
use crate::tree::redo::record::{Note, RedoKind};
use crate::tree::state::commit_table::{Committed, OwnEntry, Phase};
use crate::tree::state::drop_epoch::Epoch;
use crate::tree::state::snapshots::FutureSnapshot;
use crate::tree::write::change::{Change, LeafBatch, Write, are_in_key_order};
use crate::tree::write::latch_plan::LatchPlan;
use crate::tree::write::leaf::{self, VersionWriter};
use crate::tree::write::mtr::MiniTransaction;
use crate::tree::write::resolve::{resolve_keys, wait_for_rival};
use crate::tree::write::split::make_room;
use crate::tree::write::values::{Form, ValuePlan};
use crate::tree::write::write_once::WriteOnce;
use crate::tree::write::writer::Writer;
use crate::tree::write::{all_dead, prune};

pub struct LargeCommit<'a> {
    writer: &'a Writer<'a>,
    id: CommitId,
    /// `None` once it has been given up.
    entry: Option<OwnEntry<'a>>,
    row: StatusRow,
    is_durable: bool,
    writes: &'a [Write<'a>],
    /// How many of those have their provisional version in the tree; and how many have since been resolved,
    /// of those that went to the last of `leaves`.
    written: usize,
    resolved: usize,
    /// On the way to the leaf of the first write that is not written.
    next_leaf: Option<Prefetched<'a>>,
    /// Where versions went, by the index of the first. It saves most of the descents for stamping them.
    leaves: Vec<(usize, OptimisticRead<'a>)>,
    /// The next page of the last value in a logged extent, and what remains to be written of that.
    unwritten: (PageNo, &'a [u8]),
    write_once: WriteOnce<'a>,
    committed: Option<Committed>,
    /// Whether its row has been read, after it gave up.
    is_outcome_known: bool,
}

/// A position that has been taken, with a snapshot there.
pub struct Position<'a> {
    pub at: Lsn,
    _snapshot: FutureSnapshot<'a>,
}

impl<'a> LargeCommit<'a> {
    /// `writes` are in key order, one for each key, and none is a read-modify-write.
    pub fn begin(writer: &'a Writer<'a>, writes: &'a [Write<'a>], is_durable: bool) -> Result<Self> {
        assert!(are_in_key_order(writes), "a commit's writes are out of order");
        writer.pages.enable_features(PROVISIONAL_VERSIONS)?;
        let entry = writer.commits.claim(writer.pages.client, writer.log)?;
        // After the claim, so that no pass of vacuum ends while we have a row.
        writer.dead_versions.request_pass();
        kill_point!("large.claimed");
        let (id, row) = (entry.id, StatusRow::pending(writes.iter().map(|write| write.key)));
        let (key, value) = (system_row::status_key(id), row.encode());
        write_system_rows(writer, &[Write { key: &key, change: Change::Put(&value) }])?;
        kill_point!("large.begun");
        Ok(Self { entry: Some(entry), ..Self::unwritten(writer, id, row, writes, is_durable) })
    }

    fn unwritten(
        writer: &'a Writer<'a>,
        id: CommitId,
        row: StatusRow,
        writes: &'a [Write<'a>],
        is_durable: bool,
    ) -> Self {
        Self {
            writer,
            id,
            entry: None,
            row,
            is_durable,
            writes,
            written: 0,
            resolved: 0,
            next_leaf: None,
            leaves: Vec::new(),
            unwritten: (PageNo::ROOT, &[]),
            write_once: WriteOnce::default(),
            committed: None,
            is_outcome_known: false,
        }
    }

    pub fn id(&self) -> CommitId {
        self.id
    }

    /// Adds `writes`, of keys that it does not have yet. The result is only for writing those. The commit does not
    /// remember them, so it cannot clean up, and must leave that to vacuum.
    pub fn extend<'w>(&mut self, writes: &'w [Write<'w>]) -> Result<LargeCommit<'w>>
    where
        'a: 'w,
    {
        assert!(are_in_key_order(writes), "a commit's writes are out of order");
        self.row.widen(writes.iter().map(|write| write.key));
        let (key, value) = (system_row::status_key(self.id), self.row.encode());
        write_system_rows(self.writer, &[Write { key: &key, change: Change::Put(&value) }])?;
        let row = StatusRow::pending(std::iter::empty());
        Ok(LargeCommit::unwritten(self.writer, self.id, row, writes, self.is_durable))
    }

    /// Writes some more pages, and returns how many: none, if none was left.
    pub fn write_next(&mut self) -> Result<u32> {
        let (page, unwritten) = self.unwritten;
        if !unwritten.is_empty() {
            let (piece, rest) = unwritten.split_at(unwritten.len().min(BYTES_PER_PAGE));
            self.write_overflow(page, piece)?;
            self.unwritten = (PageNo(page.0 + 1), rest);
        } else if self.written < self.writes.len() {
            let mut tries = 0;
            while !self.try_write_leaf()? {
                count_failed_try(self.writer, &mut tries)?;
            }
            kill_point!("large.leaf_written");
        } else if self.write_once.is_done() {
            return Ok(0);
        } else {
            return self.write_once.write_next(self.writer);
        }
        Ok(1)
    }

    /// Writes the next few versions. An overflow value goes alone. False if it must be tried again.
    fn try_write_leaf(&mut self) -> Result<bool> {
        let (writer, writes) = (self.writer, &self.writes[self.written..]);
        let (first, mut plan, mut values) = (&writes[0], LatchPlan::default(), ValuePlan::default());
        let overflow = first.overflow_value().map(|value| (value, Form::of(writer, value.len())));
        match overflow {
            None => {}
            Some((value, Form::Shared)) if values.add_shared(writer, &mut plan, value)? => {}
            Some((value, form))
                if form != Form::Shared
                    && values.find_extent(writer, &mut plan, overflow::pages_for(value.len()), form)? =>
            {
                values.add_unwritten(value.len());
            }
            Some(_) => return Ok(false),
        }
        let read = match self.next_leaf.take().and_then(|prefetched| prefetched.finish(writer.pages)) {
            Some(read) => read,
            None => find_leaf(writer.pages, first.target())?,
        };
        // The next descent hides the wait for these.
        Node::new(read.view()).prefetch_for_insert(first.key);
        let batch = LeafBatch::take(Node::new(read.view()), writes, CAPACITY).writes;
        let inline_count = batch.iter().take_while(|write| write.overflow_value().is_none()).count();
        let batch = &batch[..inline_count.max(1)];
        let next_leaf = match writes.get(batch.len()) {
            Some(next) => Prefetched::begin(writer.pages, next.target())?,
            None => None,
        };

        let page = plan.add(&read);
        let mut mtr = MiniTransaction::of_kind(writer, RedoKind::Provisional(self.id));
        if !mtr.latch(&plan)? {
            return Ok(false);
        }
        let node = mtr.node(page);
        let covers = |write: &Write<'_>| node.covers(LEAF, write.target());
        if !(mtr.is_unchanged_since(page, &read) || covers(first) && covers(&batch[batch.len() - 1])) {
            return Ok(false);
        }
        if node.is_all_dead() {
            drop(mtr);
            return all_dead::unmark(writer, first.target()).map(|()| false);
        }
        let fitting = batch.iter().take_while(|write| leaf::fits_beside_rivals(node, write, true)).count();
        let (next_leaf, batch) = (next_leaf.filter(|_| fitting == batch.len()), &batch[..fitting]);
        if batch.is_empty() {
            drop(mtr);
            return wait_for_rival(writer, first).map(|()| false);
        }
        if overflow.is_some() && !values.claim(&mut mtr)? {
            return Ok(false);
        }
        let mut versions = VersionWriter::provisional(self.id, self.is_durable, &values.placements);
        if versions.write_leaf(&mut mtr, page, batch)? < batch.len() {
            // Splitting first, with all that is to come in view, fills the pages best.
            drop(mtr);
            return make_room(writer, writes, writes).map(|()| false);
        }
        let Some(end) = mtr.commit()? else { return Ok(false) };
        self.leaves.push((self.written, read));
        self.written += batch.len();
        self.next_leaf = next_leaf;
        match overflow {
            Some((value, Form::Logged)) => self.unwritten = (values.placements[0].at.first, value),
            Some((value, Form::WriteOnce)) => self.write_once.add(values.placements[0].at.first, value, end),
            Some((_, Form::Shared)) | None => {}
        }
        Ok(true)
    }

    fn write_overflow(&self, number: PageNo, piece: &[u8]) -> Result<()> {
        loop {
            let mut plan = LatchPlan::default();
            let page = plan.add_blank(self.writer.pages, number.id(), Heat::Cold)?;
            let mut mtr = MiniTransaction::new(self.writer);
            if mtr.latch(&plan)? {
                mtr.redo(page).overflow_image(piece);
                if mtr.commit()?.is_some() {
                    kill_point!("large.overflow_written");
                    return Ok(());
                }
            }
        }
    }

    /// Takes a position and commits there, unless the drop epoch has moved from `epoch`, or it must be
    /// tried again. Returns the end of its record.
    pub fn try_commit_blind(&mut self, epoch: Epoch, announce: &dyn Fn()) -> Result<Option<Lsn>> {
        let end = self.try_order(epoch, RowState::CommittedHere, None, announce)?;
        Ok(end.inspect(|&end| self.publish_commit(end, end)))
    }

    /// Takes a position, on the same terms.
    pub fn try_take_position(
        &mut self,
        epoch: Epoch,
        note: Option<Note<'_>>,
    ) -> Result<Option<Position<'a>>> {
        let snapshot = self.writer.snapshots.open_future(self.writer.pages.client.region)?;
        let Some(at) = self.try_order(epoch, RowState::Pending, note, &|| {})? else { return Ok(None) };
        snapshot.fix_at(at);
        self.publish(Phase::Validating(at));
        kill_point!("large.validating");
        Ok(Some(Position { at, _snapshot: snapshot }))
    }

    /// Rewrites the status row, whose stamp is then the commit's position.
    fn try_order(
        &mut self,
        epoch: Epoch,
        state: RowState,
        note: Option<Note<'_>>,
        announce: &dyn Fn(),
    ) -> Result<Option<Lsn>> {
        let has_values = self.unwritten.1.is_empty() && self.write_once.is_done();
        assert!(self.written == self.writes.len() && has_values, "a commit ends unwritten");
        self.row.state = state;
        let on_marked = || {
            self.publish(Phase::Ordering);
            kill_point!("large.ordering");
        };
        let position = self.try_write_row(EpochUse::Confirm(epoch), note, &on_marked, announce);
        match &position {
            Ok(Some(_)) => {
                kill_point!("large.ordered");
            }
            // The record may be in the log, and then only the row can tell.
            Err(error) if !error.is_out_of_space() => {}
            // Any record of ours has become padding.
            _ => self.publish(Phase::Writing),
        }
        position
    }

    /// Whether `reads` are as they were at `snapshot`.
    pub fn validate(&self, position: &Position<'_>, reads: &[Span], snapshot: Lsn) -> Result<bool> {
        let range_tombstones = self.writer.range_tombstones()?;
        Validator::up_to_now(self.writer, &range_tombstones, snapshot)
            .up_to(position.at, self.id)
            .are_unchanged(reads)
    }

    /// Logs a record that has nothing but `note`.
    pub fn log_note(&self, note: Note<'_>) -> Result<()> {
        let (log, client) = (self.writer.log, self.writer.pages.client);
        let mut record = RedoBuilder::new(Vec::with_capacity(note.most_len + 8), RedoKind::Standalone);
        record.end_with(note);
        while !matches!(log.try_append(client, record.bytes(), || true)?, Appended::At(_)) {
            log.make_room(client, record.bytes().len())?;
        }
        Ok(())
    }

    /// Commits at a position that has been validated. Returns the end of its record.
    pub fn commit_at(
        &mut self,
        position: &Position<'_>,
        note: Option<Note<'_>>,
        announce: &dyn Fn(),
    ) -> Result<Lsn> {
        self.row.state = RowState::CommittedAt(position.at);
        loop {
            if let Some(end) = self.try_write_row(EpochUse::Ignore, note, &|| {}, announce)? {
                kill_point!("large.decided");
                self.publish_commit(position.at, end);
                return Ok(end);
            }
        }
    }

    fn try_write_row(
        &self,
        epoch: EpochUse,
        note: Option<Note<'_>>,
        on_marked: &dyn Fn(),
        announce: &dyn Fn(),
    ) -> Result<Option<Lsn>> {
        let (key, value) = (system_row::status_key(self.id), self.row.encode());
        let commit = SmallCommit {
            writes: &[Write { key: &key, change: Change::Put(&value) }],
            reads: &[],
            snapshot: Lsn(0),
            is_durable: self.is_durable && self.row.state != RowState::Pending,
            range_tombstones: &RangeTombstones::NONE,
            epoch,
            note,
            on_marked,
            is_in_time: &|| true,
            announce,
        };
        match small::try_commit(self.writer, &commit)? {
            Attempt::Done(end) => Ok(Some(end)),
            _ => Ok(None),
        }
    }

    fn publish(&self, phase: Phase) {
        self.entry.as_ref().expect("a commit goes on only while it has its entry").publish(phase);
    }

    fn publish_commit(&mut self, position: Lsn, end: Lsn) {
        let committed = Committed { position, sync_needed: if self.is_durable { end } else { Lsn(0) } };
        self.committed = Some(committed);
        self.publish(Phase::Committed(committed));
        kill_point!("large.committed");
    }

    pub fn has_committed(&self) -> bool {
        self.committed.is_some()
    }

    /// Stamps the versions in one more leaf or, if the commit has not been made, gives it up and removes
    /// them. False once that is all done, and the status row has gone. The last leaves come first: those are
    /// still in the pool, and the first then are for the next such commit.
    pub fn clean_up_next(&mut self) -> Result<bool> {
        if self.committed.is_none() && !self.is_outcome_known {
            self.entry = None;
            // By rule 2: an error may have come after the record was logged.
            self.committed =
                system_rows::status_of(self.writer.pages, self.id)?.and_then(|status| status.committed);
            self.is_outcome_known = true;
        }
        let Some(&(first, likely_leaf)) = self.leaves.last() else {
            kill_point!("large.resolved");
            let key = system_row::status_key(self.id);
            write_system_rows(self.writer, &[Write { key: &key, change: Change::Delete }])?;
            return Ok(false);
        };
        if let [.., (_, next), _] = &self.leaves[..] {
            self.writer.pages.prefetch(next.id);
        }
        let unresolved = &self.writes[first + self.resolved..self.written];
        self.resolved += match self.committed {
            Some(Committed { position, .. }) => {
                resolve_keys(self.writer, unresolved, Some(likely_leaf), &mut self.writer.outcomes(position))?
            }
            None => self.undo_leaf(unresolved)?,
        };
        if first + self.resolved == self.written {
            self.leaves.pop();
            (self.written, self.resolved) = (first, 0);
        }
        kill_point!("large.leaf_resolved");
        Ok(true)
    }

    /// Removes our versions from the leaf of the first of `writes`, and returns how many of those lie there.
    fn undo_leaf(&self, writes: &[Write<'_>]) -> Result<usize> {
        loop {
            let read = find_leaf(self.writer.pages, writes[0].target())?;
            let leaf = Node::new(read.view());
            let count = LeafBatch::take(leaf, writes, usize::MAX).writes.len();
            if leaf.provisional_versions().any(|(_, id)| id == self.id) {
                prune::undo(self.writer, self.id.stamp(), &read)?;
            } else if read.is_valid() {
                return Ok(count);
            }
        }
    }
}
