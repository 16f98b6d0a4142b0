//! One commit to a cache, under its latch: dropping what has expired, evicting, and storing or removing one entry.
//!
//! Eviction is SIEVE (Zhang and others, NSDI 2024). A hand goes from old entries to new ones. It spares those that have
//! been visited since it last came by, and evicts the rest. So keys that are used once pass through between the hand and the
//! newest entry, and leave the others alone. As in S3-FIFO (Yang and others, SOSP 2023), an evicted key leaves a *ghost*.
//! Without that, a hand close to the newest entry would never let a new working set in.
//!
//! Rules:
//! 1. After each commit, the entries' sizes sum to the state's `used`, and that is within the bound.
//! 2. One commit removes a limited number of entries. A write that needs more room takes several.

use std::collections::BTreeSet;

use zerocopy::IntoBytes;

use super::marks::{Era, Marks};
use super::rows::{
    self, BOUND, DEADLINES, Entry, EntryKey, NUMBER_SIZE, ORDER, STATE, State, order_key, read_bound,
    size_of_entry,
};
use crate::shm::Client;
use crate::store::clock::AT_ONCE;
use crate::store::engine::Engine;
use crate::store::{Kind, catalog};
use crate::structures::rows::{damaged, glance, serially};
use crate::tree::Deadline;
use crate::{Db, Durability, Error, MAX_VALUE_SIZE, Result, Snapshot, Table, Transaction};

/// A write's first commit removes at most so many. Each further one may remove twice as many as the last, so that a large
/// value gets its room however fast others fill it.
const FIRST_BATCH: usize = 24;
const LARGEST_BATCH: usize = 1 << 16;
/// An eviction makes room for so many entries like the one that needs it, but for no more than one part in so many of the bound.
const ENTRIES_AHEAD: u64 = 8;
const SLACK_SHARE: u64 = 256;
/// After this many rounds the hand spares nothing, since readers may visit faster than it goes.
const SPARING_ROUNDS: usize = 2;

/// Whether an edit has finished, or must be run again now that it has made some room.
pub enum Progress<T> {
    Done(T),
    MadeRoom,
}

impl Progress<()> {
    pub fn giving<T>(self, value: T) -> Progress<T> {
        match self {
            Self::Done(()) => Progress::Done(value),
            Self::MadeRoom => Progress::MadeRoom,
        }
    }
}

/// Runs `work` in as many commits as it takes.
pub fn edit<T>(rows: &Table, work: impl FnMut(&mut Edit<'_>) -> Result<Progress<T>>) -> Result<T> {
    edit_with(rows, Some(rows.durability()), work)
}

/// Removes a batch of what has expired from each cache, and returns the first deadline that is left.
pub fn sweep(db: &Db) -> Result<Deadline> {
    let (snapshot, mut first) = (glance(db)?, Deadline::NEVER);
    for name in catalog::names(&snapshot, Kind::Cache)? {
        let rows = Table::new(db, Kind::Cache, &name);
        let state = State::read(&snapshot, &rows)?;
        first = first.min(match Deadline(state.first_deadline.get()) {
            _ if state.entries == 0 => Deadline::NEVER,
            deadline if deadline > snapshot.time() => deadline,
            _ => edit_with(&rows, None, |edit| edit.sweep())?,
        });
    }
    Ok(first)
}

/// The last commit has `durability`. With none, it need never reach the disk.
fn edit_with<T>(
    rows: &Table,
    durability: Option<Durability>,
    mut work: impl FnMut(&mut Edit<'_>) -> Result<Progress<T>>,
) -> Result<T> {
    let engine = rows.db().engine()?;
    let (marks, mut batch) = (Marks::of(engine, rows.id())?, FIRST_BATCH);
    loop {
        let mut spared = Vec::new();
        let edited = serially(rows, |transaction| {
            let mut edit = Edit::begin(engine, rows, marks, transaction, batch, &mut spared)?;
            let progress = work(&mut edit)?;
            let evictions = edit.finish()?;
            if let (Progress::Done(_), Some(durability)) = (&progress, durability) {
                transaction.set_durability(durability);
            }
            Ok((progress, evictions))
        });
        // The hand has not moved, so it will come to these again.
        let ((progress, evictions), ended) =
            edited.inspect_err(|_| spared.iter().for_each(|key| marks.visit(key)))?;
        ended.wait(engine)?;
        if evictions > 0 {
            marks.count(Client::current(&engine.region)?, |counts| &counts.evictions, evictions);
        }
        match progress {
            Progress::Done(value) => return Ok(value),
            Progress::MadeRoom => batch = (2 * batch).min(LARGEST_BATCH),
        }
    }
}

pub struct Edit<'e> {
    engine: &'e Engine,
    rows: &'e Table,
    marks: Marks<'e>,
    transaction: &'e mut Transaction,
    /// The rows before this commit. The latch keeps them so, and nothing need be validated.
    snapshot: Snapshot,
    bound: u64,
    state: State,
    state_before: State,
    /// The numbers of the entries that it has removed, and how many it may.
    removed: BTreeSet<u64>,
    batch: usize,
    evictions: u64,
    /// In an attempt, the entries whose visits the hand has taken.
    spared: &'e mut Vec<EntryKey>,
    has_inserted: bool,
}

impl<'e> Edit<'e> {
    fn begin(
        engine: &'e Engine,
        rows: &'e Table,
        marks: Marks<'e>,
        transaction: &'e mut Transaction,
        batch: usize,
        spared: &'e mut Vec<EntryKey>,
    ) -> Result<Self> {
        let snapshot = transaction.snapshot().clone();
        let (bound, state) = (read_bound(&snapshot, rows)?, State::read(&snapshot, rows)?);
        let removed = BTreeSet::new();
        Ok(Self {
            engine,
            rows,
            marks,
            transaction,
            snapshot,
            bound,
            state,
            state_before: state,
            removed,
            batch,
            evictions: 0,
            spared,
            has_inserted: false,
        })
    }

    fn finish(self) -> Result<u64> {
        if !self.has_inserted {
            self.transaction.use_reserve();
        }
        if self.state != self.state_before {
            self.transaction.put(self.rows, STATE, self.state.as_bytes())?;
        }
        self.transaction.skip_validation();
        Ok(self.evictions)
    }

    /// The entry with this key, even if it has expired.
    pub fn find(&self, key: &EntryKey) -> Result<Option<Entry>> {
        // Through the transaction, which then waits until what it has found is on disk.
        let Some(len) = self.transaction.value_len(self.rows, key)? else { return Ok(None) };
        let mut number = [0; NUMBER_SIZE];
        self.snapshot.get_part(self.rows, key, len.saturating_sub(NUMBER_SIZE), &mut number)?;
        Entry::read(&self.snapshot, self.rows, u64::from_le_bytes(number)).map(Some)
    }

    pub fn is_live(&self, entry: &Entry) -> bool {
        !self.engine.clock.has_passed(entry.deadline, self.snapshot.time())
    }

    pub fn value_of(&self, entry: &Entry) -> Result<Vec<u8>> {
        let mut stored = self.snapshot.get(self.rows, &entry.key)?.unwrap_or_default();
        rows::split_number(self.rows, &mut stored).map(|_| stored)
    }

    /// Has the commit conflict, and so be made anew, if `entry` expires first.
    pub fn rely_on(&mut self, entry: &Entry) {
        self.transaction.commit_before(entry.deadline);
    }

    /// Stores a value in place of `old`, which [`find`](Self::find) gave for `key`.
    pub fn store(
        &mut self,
        key: &EntryKey,
        old: Option<Entry>,
        value: &[u8],
        deadline: Deadline,
    ) -> Result<Progress<()>> {
        let size = size_of_entry(key, value.len());
        self.expect_to_fit(value, size)?;
        if deadline == AT_ONCE {
            return self.delete(key, old).map(Progress::Done);
        }
        let (kept, old_size) = (old.as_ref().map(|old| old.number), old.as_ref().map_or(0, |old| old.size));
        let most_used = (self.bound - size).saturating_add(old_size);
        self.remove_expired(kept)?;
        if self.state.used > most_used {
            let slack = (ENTRIES_AHEAD * size).min(self.bound / SLACK_SHARE);
            self.evict_down_to(most_used.saturating_sub(slack).max(old_size), kept)?;
            if self.state.used > most_used {
                return Ok(Progress::MadeRoom);
            }
        }
        let number = match &old {
            Some(old) => {
                self.remove_rows(old)?;
                self.marks.visit(key);
                old.number
            }
            None => {
                self.marks.note_inserted(key, self.era());
                self.state.next_number += 1;
                self.state.next_number.get() - 1
            }
        };
        self.insert(&Entry { number, size, deadline, key: key.clone() }, value).map(Progress::Done)
    }

    fn expect_to_fit(&self, value: &[u8], size: u64) -> Result<()> {
        let (path, name, bound, len) = (self.engine.path(), self.rows.name(), self.bound, value.len());
        if size > bound {
            let detail = format!(
                "the value is {len} bytes, and takes {size} with its key, but the cache {name:?} holds {bound}; raise its `max_bytes`"
            );
            return Err(Error::limit(path, bound as usize, detail));
        }
        let most = MAX_VALUE_SIZE - NUMBER_SIZE;
        if len > most { Err(Error::too_large(path, "value", len, most)) } else { Ok(()) }
    }

    fn insert(&mut self, entry: &Entry, value: &[u8]) -> Result<()> {
        let stored = [value, &entry.number.to_le_bytes()].concat();
        self.transaction.put_until(self.rows, &entry.key, &stored, entry.deadline)?;
        self.transaction.put(self.rows, order_key(entry.number), entry.order_value())?;
        entry.deadline_key().map_or(Ok(()), |key| self.transaction.put(self.rows, key, b""))?;
        self.has_inserted = true;
        self.state.used += entry.size;
        self.state.entries += 1;
        self.state.first_deadline = self.state.first_deadline.min(entry.deadline.0.into());
        assert!(self.state.used <= self.bound, "a cache outgrew its bound");
        Ok(())
    }

    /// Removes `old`, which [`find`](Self::find) gave for `key`.
    pub fn delete(&mut self, key: &EntryKey, old: Option<Entry>) -> Result<()> {
        // There is a commit either way, since what removed the key may not be on disk.
        match old {
            Some(old) => self.remove(&old),
            None => self.transaction.delete(self.rows, key),
        }
    }

    fn remove(&mut self, entry: &Entry) -> Result<()> {
        self.marks.take_visit(&entry.key);
        self.remove_rows(entry)
    }

    fn remove_rows(&mut self, entry: &Entry) -> Result<()> {
        let left = self.state.used.get().checked_sub(entry.size).zip(self.state.entries.get().checked_sub(1));
        let (used, entries) = left.ok_or_else(|| damaged(self.rows, "has more than it has counted"))?;
        (self.state.used, self.state.entries) = (used.into(), entries.into());
        self.removed.insert(entry.number);
        self.transaction.delete(self.rows, &entry.key)?;
        self.transaction.delete(self.rows, order_key(entry.number))?;
        entry.deadline_key().map_or(Ok(()), |key| self.transaction.delete(self.rows, key))
    }

    /// Brings the bound as near to `bound` as one commit may.
    pub fn move_bound_to(&mut self, bound: u64) -> Result<Progress<()>> {
        self.remove_expired(None)?;
        self.evict_down_to(bound, None)?;
        let reached = bound.max(self.state.used.get());
        self.transaction.put(self.rows, BOUND, reached.to_le_bytes())?;
        Ok(if reached == bound { Progress::Done(()) } else { Progress::MadeRoom })
    }

    /// Removes a batch of what has expired, and returns the first deadline that is left.
    pub fn sweep(&mut self) -> Result<Progress<Deadline>> {
        self.remove_expired(None).map(|()| Progress::Done(Deadline(self.state.first_deadline.get())))
    }

    fn era(&self) -> Era {
        Era::of(self.state.evicted.get(), self.bound)
    }

    /// Removes what has expired, but for the entry that is `kept`.
    fn remove_expired(&mut self, kept: Option<u64>) -> Result<()> {
        let now = self.snapshot.time();
        if self.state.first_deadline > now.0 {
            return Ok(());
        }
        let (mut deadlines, mut first_left) = (self.snapshot.prefix(self.rows, DEADLINES), Deadline::NEVER);
        while let Some((key, _)) = deadlines.next_key()? {
            let (deadline, number) = rows::parse_deadline_key(self.rows, key)?;
            if self.removed.len() >= self.batch || !self.engine.clock.has_passed(deadline, now) {
                first_left = first_left.min(deadline);
                break;
            } else if Some(number) == kept {
                first_left = first_left.min(deadline);
            } else {
                self.remove(&Entry::read(&self.snapshot, self.rows, number)?)?;
            }
        }
        self.state.first_deadline = first_left.0.into();
        Ok(())
    }

    /// Evicts until no more than `most_used` is used, or the batch is full.
    fn evict_down_to(&mut self, most_used: u64, kept: Option<u64>) -> Result<()> {
        let is_done = |edit: &Self| edit.state.used <= most_used || edit.removed.len() >= edit.batch;
        // The first round begins at the hand.
        for round in 0..=SPARING_ROUNDS {
            if is_done(self) {
                return Ok(());
            }
            let (from, past_last) = (order_key(self.state.hand.get()), [ORDER[0] + 1]);
            let mut order = self.snapshot.range(self.rows, &from[..]..&past_last[..]);
            while let Some((key, value)) = order.next_ref().transpose()? {
                let entry = Entry::parse(self.rows, key, value)?;
                self.state.hand = (entry.number + 1).into();
                let is_spared = Some(entry.number) == kept
                    || self.removed.contains(&entry.number)
                    || self.take_visit(&entry.key) && round < SPARING_ROUNDS;
                if !is_spared {
                    self.evict(&entry)?;
                    if is_done(self) {
                        // At the newest entry it must turn round, or it would evict each as it comes.
                        if order.next_key()?.is_none() {
                            self.state.hand = 0.into();
                        }
                        return Ok(());
                    }
                }
            }
            self.state.hand = 0.into();
        }
        Err(damaged(self.rows, "has less than it has counted"))
    }

    fn take_visit(&mut self, key: &EntryKey) -> bool {
        let was_visited = self.marks.take_visit(key);
        if was_visited && self.engine.region.is_in_attempt() {
            self.spared.push(key.clone());
        }
        was_visited
    }

    fn evict(&mut self, entry: &Entry) -> Result<()> {
        self.remove_rows(entry)?;
        self.state.evicted = self.state.evicted.get().wrapping_add(entry.size).into();
        self.marks.note_evicted(&entry.key, self.era());
        self.evictions += 1;
        Ok(())
    }
}
