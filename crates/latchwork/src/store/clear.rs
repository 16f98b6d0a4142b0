//! Deleting a whole range of keys, or a table, in one small commit whatever its size.
//!
//! Rules:
//! 1. A range of a few leaves gets a tombstone for each key. Any other gets one range tombstone, and so
//!    does one for which that first way fails.
//! 2. A range tombstone reads nothing, so it never conflicts. What it deleted is counted afterwards, from a
//!    snapshot just before its position.

use std::cell::Cell;

use super::commit::{self, COMMITS, Installed, Request};
use super::engine::Engine;
use super::history::{Entry, record};
use super::keys::Bounds;
use super::snapshot::Sight;
use super::space::Need;
use super::watches::Notice;
use super::{Durability, Snapshot, Table, catalog, expiry};
use crate::log::Lsn;
use crate::os::{self, kill_point};
use crate::tree::features::RANGE_TOMBSTONES;
use crate::tree::{
    Access, Attempt, Change, Copied, Cursor, Deadline, Direction, EpochUse, Move, Purpose, SmallCommit, Span,
    Value, Write, range_tombstone_keys, retry, small, stored_bound,
};
use crate::{Error, Result};

/// The most leaves whose keys are deleted one by one.
const FEW_LEAVES: usize = 16;
const TRIES_KEY_BY_KEY: usize = 64;

/// What is wanted besides the deletion, and is returned.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// Nothing. The result means nothing.
    Clear,
    /// The number of keys that there were.
    Count,
    /// The table loses its entry in the catalog. The result is 1 if it had one.
    Drop,
}

pub fn clear(engine: &Engine, table: &Table, range: &Bounds, goal: Goal) -> Result<u64> {
    engine.region.may_block()?;
    let access = commit::admit(engine)?;
    engine.turn.defer(access.client, [(&range.start[..], &range.end[..])].into_iter())?;
    let tables = [(table, false)];
    let notice = Notice::new(engine, &Request::blind(&[], &tables, table.durability()));
    let time = Cell::new(engine.clock.now());
    let clearing = Clearing { engine, access, table, range, goal, time, notice: &notice };
    if let Some((end, result)) = clearing.delete_key_by_key()? {
        notice.wake();
        return clearing.finish(end).map(|()| result);
    }
    // So that some process vacuums it, even if this one dies at once.
    access.writer().dead_versions.request_pass();
    engine.upkeep.notice_growth(engine.tree.log.end());
    let before = engine.tree.future_snapshot(&engine.region)?;
    let end = engine.space().run(access, Need::Removal, || clearing.write_range_tombstone())?;
    let just_before = before.fix_just_before(end);
    notice.wake();
    kill_point!("range.deleted");
    if engine.alarms.may_have_deadlines() {
        engine.chores.start_revision();
    }
    clearing.finish(end)?;
    // It has happened, so no error may say otherwise.
    clearing.result_at(just_before).map_err(Error::outcome_unknown)
}

struct Clearing<'c> {
    engine: &'c Engine,
    access: Access<'c>,
    table: &'c Table,
    range: &'c Bounds,
    goal: Goal,
    /// When the commit had its position. A key that had expired by then is deleted, but not counted.
    time: Cell<Deadline>,
    notice: &'c Notice<'c>,
}

impl Clearing<'_> {
    /// Returns the commit's end and its result, unless a range tombstone is needed.
    fn delete_key_by_key(&self) -> Result<Option<(Lsn, u64)>> {
        let snapshot = Snapshot::new(self.table.db(), Purpose::Transaction, Sight::Stored)?;
        let (mut keys, mut deadlines) = (Vec::new(), Vec::new());
        let scanned = self.scan(snapshot.position(), FEW_LEAVES, |key, deadline| {
            keys.push(key.to_vec());
            deadlines.extend(Some(deadline).filter(|&deadline| deadline != Deadline::NEVER));
        })?;
        let Some(sync_needed) =
            scanned.filter(|_| keys.len() <= self.engine.options.tuning.most_small_writes)
        else {
            return Ok(None);
        };
        if let Some([_, misplaced]) = keys.windows(2).find(|pair| pair[0] >= pair[1]) {
            return Err(self.access.damage_at(misplaced));
        }
        let mut reads = vec![Span { start: self.range.start.clone(), end: Some(self.range.end.clone()) }];
        let mut result = keys.len() as u64;
        if self.goal == Goal::Drop {
            let entry = catalog::entry_key(self.table.id());
            result = self.result_at(snapshot.position())?;
            keys.insert(0, entry.into());
            reads.push(Span { start: entry.into(), end: None });
        }
        let writes: Vec<_> = keys.iter().map(|key| Write { key, change: Change::Delete }).collect();
        for _ in 0..TRIES_KEY_BY_KEY {
            match self.try_commit(&writes, (&reads, snapshot.position()), false) {
                Ok(Attempt::Done(end)) => {
                    self.engine.wait_for_sync(sync_needed).map_err(Error::outcome_unknown)?;
                    if self.goal == Goal::Count {
                        result -=
                            deadlines.iter().filter(|&&deadline| self.had_passed(deadline)).count() as u64;
                    }
                    expiry::help(&[(self.table, false)], deadlines.len() as u64, end);
                    return Ok(Some((end, result)));
                }
                Ok(Attempt::Again) => {}
                Err(error) if !error.is_out_of_space() => return Err(error),
                _ => break,
            }
        }
        Ok(None)
    }

    fn write_range_tombstone(&self) -> Result<Lsn> {
        self.access.pages().enable_features(RANGE_TOMBSTONES)?;
        let (entry, keys) = (catalog::entry_key(self.table.id()), range_tombstone_keys(os::random()));
        let writes = [
            Write { key: &entry, change: Change::Delete },
            Write { key: &keys[0], change: Change::Put(stored_bound(&self.range.start)) },
            Write { key: &keys[1], change: Change::Put(stored_bound(&self.range.end)) },
        ];
        let (writes, mut tries) = (&writes[usize::from(self.goal != Goal::Drop)..], 0);
        loop {
            if let Attempt::Done(end) = self.try_commit(writes, (&[], Lsn(0)), true)? {
                return Ok(end);
            }
            retry::count_failed_try(&self.access.writer(), &mut tries)?;
        }
    }

    fn try_commit(
        &self,
        writes: &[Write<'_>],
        (reads, snapshot): (&[Span], Lsn),
        adds_range_tombstone: bool,
    ) -> Result<Attempt> {
        let writer = self.access.writer();
        let range_tombstones = writer.range_tombstones()?;
        let from = range_tombstones.epoch;
        let recorded = from.has_history().then(|| self.as_recorded());
        let commit = SmallCommit {
            writes,
            reads,
            snapshot,
            is_durable: self.table.durability() == Durability::Durable,
            range_tombstones: &range_tombstones,
            epoch: if adds_range_tombstone || self.goal == Goal::Drop {
                EpochUse::Advance { from, adds_range_tombstone }
            } else {
                EpochUse::Confirm(from)
            },
            note: None,
            on_marked: &|| {},
            is_in_time: &|| {
                self.time.set(self.engine.clock.now());
                true
            },
            announce: &|| self.notice.announce(),
        };
        match recorded {
            Some(entries) => record::try_small(self.engine, &writer, commit, &entries, self.notice),
            None => small::try_commit(&writer, &commit),
        }
    }

    /// What the history says of it, however it is done.
    fn as_recorded(&self) -> [Entry<'_>; 2] {
        let prefix = self.table.id().to_be_bytes();
        let [start, end] =
            [&self.range.start, &self.range.end].map(|bound| stored_bound(bound).strip_prefix(&prefix));
        let change = match self.goal {
            Goal::Drop => Entry::Drop,
            Goal::Clear | Goal::Count => Entry::DeleteRange { start: start.unwrap_or_default(), end },
        };
        [Entry::Select(self.table.kind(), self.table.name()), change]
    }

    fn finish(&self, end: Lsn) -> Result<()> {
        self.access.client.count(COMMITS);
        commit::make_durable(self.engine, Installed::at(end), self.table.durability())
    }

    /// The result, as of a snapshot that is held.
    fn result_at(&self, snapshot: Lsn) -> Result<u64> {
        let (result, sync_needed) = match self.goal {
            Goal::Clear => return Ok(0),
            Goal::Count => {
                let mut count = 0;
                let sync_needed = self.scan(snapshot, usize::MAX, |_, deadline| {
                    count += u64::from(!self.had_passed(deadline))
                })?;
                (count, sync_needed.unwrap_or_default())
            }
            Goal::Drop => {
                let found = self.access.get(
                    &catalog::entry_key(self.table.id()),
                    Some(snapshot),
                    &mut Vec::new(),
                    Copied::InLeaf,
                )?;
                (u64::from(!matches!(found.value, Value::Absent)), found.sync_needed)
            }
        };
        self.engine.wait_for_sync(sync_needed).map(|()| result)
    }

    fn had_passed(&self, deadline: Deadline) -> bool {
        self.engine.clock.has_passed(deadline, self.time.get())
    }

    /// Shows `visit` each key of the range and its deadline, and returns what must be durable before those are acted on.
    /// `None` if they lie in more than `most_leaves`.
    fn scan(
        &self,
        snapshot: Lsn,
        most_leaves: usize,
        mut visit: impl FnMut(&[u8], Deadline),
    ) -> Result<Option<Lsn>> {
        let mut cursor = Cursor::new(&self.range.start..&self.range.end, Direction::Forward, snapshot);
        loop {
            match cursor.advance() {
                Move::Entry => visit(cursor.key(), cursor.deadline()),
                Move::NeedsLeaf if cursor.leaves_loaded() == most_leaves => return Ok(None),
                Move::NeedsLeaf => {
                    self.access.vacuum_behind(&mut cursor);
                    self.access.load_leaf(&mut cursor)?;
                }
                Move::End => return Ok(Some(cursor.sync_needed)),
            }
        }
    }
}
