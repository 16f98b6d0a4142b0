//! Reading commits from the log, in the order of their positions.
//!
//! Rules:
//! 1. Only the durable log is read, so no power cut takes back what has been given out.
//! 2. Reading stops at a large commit that has its position, until that is decided. A second scan looks ahead for the
//!    outcomes, and only ever moves forward.
//! 3. A call that fails has changed nothing, and can be made again.
//!
//! Log that has been dropped meanwhile reads as damage. The caller tells the two apart.

use std::collections::BTreeMap;

use super::entry::malformed;
use super::note::HistoryNote;
use super::position::Mark;
use crate::Result;
use crate::log::{Lsn, Scan};
use crate::store::engine::Engine;
use crate::tree::{CommitId, Deadline, note_in};

/// What comes next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// A commit, whose entries can now be read.
    Commit(Mark),
    /// A large commit that is still at work. Ask again soon: nothing announces that it has given up.
    Undecided,
    /// Nothing, in the log as it was at the last refresh.
    End,
}

enum Outcome {
    /// With the end of the record that commits it.
    Committed(Lsn),
    Aborted,
    Undecided,
}

pub struct Tail {
    scan: Scan,
    /// It reads no further for commits.
    pub limit: Lsn,
    ahead: Scan,
    /// The ends of the records that commit large commits, by their positions, as far as `ahead` has come.
    committed: BTreeMap<Lsn, Lsn>,
    /// The unread entries of a small commit.
    whole: Vec<u8>,
    /// Those of a large one lie from here on, within `large`.
    parts: Scan,
    large: std::ops::Range<Lsn>,
}

/// The next record before `limit`: its end, and any note.
#[inline]
fn next_note<'s>(
    engine: &Engine,
    scan: &'s mut Scan,
    limit: Lsn,
) -> Result<Option<(Lsn, Option<HistoryNote<'s>>)>> {
    let Some(record) = scan.next(&engine.tree.log, limit)? else { return Ok(None) };
    let note = if record.is_padding() { None } else { note_in(record.payload) };
    let note =
        note.map(|note| HistoryNote::parse(note).ok_or_else(|| malformed(engine.path()))).transpose()?;
    Ok(Some((record.end, note)))
}

/// That of the first durable commit past `position`.
pub fn time_of_first_commit(engine: &Engine, position: Lsn) -> Result<Option<Deadline>> {
    let (mut scan, limit) = (Scan::from(position), engine.tree.log.durable());
    while let Some((_, note)) = next_note(engine, &mut scan, limit)? {
        if let Some(HistoryNote::Whole { time, .. } | HistoryNote::Pending { time, .. }) = note {
            return Ok(Some(time));
        }
    }
    Ok(None)
}

impl Tail {
    pub fn after(position: Lsn) -> Self {
        Self {
            scan: Scan::from(position),
            limit: position,
            ahead: Scan::from(position),
            committed: BTreeMap::new(),
            whole: Vec::new(),
            parts: Scan::from(position),
            large: position..position,
        }
    }

    /// Every commit up to here has been given out.
    pub fn position(&self) -> Lsn {
        self.scan.position
    }

    /// Passes over what is left of the last commit.
    pub fn next_commit(&mut self, engine: &Engine) -> Result<Step> {
        self.whole.clear();
        self.large.end = self.large.start;
        loop {
            let start = self.scan.position;
            let step = self.read_record(engine);
            if matches!(step, Err(_) | Ok(Some(Step::Undecided))) {
                self.scan.position = start;
            }
            if matches!(step, Ok(Some(Step::End))) {
                // Or else they would keep their segments' space after those have been dropped.
                (self.ahead, self.parts) = (Scan::from(self.ahead.position), Scan::from(self.parts.position));
            }
            if let Some(step) = step? {
                return Ok(step);
            }
        }
    }

    #[inline]
    fn read_record(&mut self, engine: &Engine) -> Result<Option<Step>> {
        let Some((position, note)) = next_note(engine, &mut self.scan, self.limit)? else {
            return Ok(Some(Step::End));
        };
        let time = match note {
            Some(HistoryNote::Whole { time, entries }) => {
                self.whole.extend_from_slice(entries);
                time
            }
            Some(HistoryNote::Pending { time, id }) => match self.outcome_of(engine, id, position)? {
                Outcome::Committed(end) => {
                    (self.parts.position, self.large) = (position, position..end);
                    time
                }
                Outcome::Aborted => return Ok(None),
                Outcome::Undecided => return Ok(Some(Step::Undecided)),
            },
            _ => return Ok(None),
        };
        Ok(Some(Step::Commit(Mark { offset: position.0, time: time.0 })))
    }

    /// Rule 2.
    fn outcome_of(&mut self, engine: &Engine, id: CommitId, position: Lsn) -> Result<Outcome> {
        let (log, access) = (&engine.tree.log, engine.access()?);
        self.ahead.position = self.ahead.position.max(position);
        self.committed = self.committed.split_off(&position);
        if let Some(end) = self.look_ahead(engine, position, log.durable())? {
            return Ok(Outcome::Committed(end));
        } else if access.is_undecided(id)? {
            return Ok(Outcome::Undecided);
        }
        log.flush(access.client, log.end())?;
        Ok(self.look_ahead(engine, position, log.durable())?.map_or(Outcome::Aborted, Outcome::Committed))
    }

    /// The end of the record that commits the large commit at `wanted`, if that is before `limit`.
    fn look_ahead(&mut self, engine: &Engine, wanted: Lsn, limit: Lsn) -> Result<Option<Lsn>> {
        while !self.committed.contains_key(&wanted)
            && let Some((end, note)) = next_note(engine, &mut self.ahead, limit)?
        {
            if let Some(HistoryNote::Committed { position }) = note {
                self.committed.insert(position, end);
            }
        }
        Ok(self.committed.get(&wanted).copied())
    }

    /// See [`More`](super::More).
    #[inline]
    pub fn more(&mut self, engine: &Engine, out: &mut Vec<u8>) -> Result<bool> {
        if !self.whole.is_empty() {
            out.append(&mut self.whole);
            return Ok(true);
        }
        while let Some((_, note)) = next_note(engine, &mut self.parts, self.large.end)? {
            if let Some(HistoryNote::Part { position, entries }) = note
                && position == self.large.start
            {
                out.extend_from_slice(entries);
                return Ok(true);
            }
        }
        Ok(false)
    }
}
