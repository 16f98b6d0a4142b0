//! A feed's steps: *filling* decodes some commits ahead, and may block; *taking* hands them out, and never does.
//!
//! Rules:
//! 1. Nothing is lost between two steps, or in one that fails. So a future of them may be dropped at any await.
//! 2. A commit that fits in one filling is decoded whole.
//! 3. A consumer that has acknowledged all that it was given also passes over what it does not want.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::SystemTime;

use super::entry::{Decoder, Entry};
use super::feed::Change;
use super::options::FeedOptions;
use super::position::{Position, system_time};
use super::raw::RawFeed;
use super::tail::Step;
use crate::os::sync::{self, MILLISECOND};
use crate::store::engine::Engine;
use crate::tree::Deadline;
use crate::{Error, Result};

/// One filling decodes about so many bytes, counting what each change takes in memory.
const FILLING: usize = 1 << 20;
const ENTRY_OVERHEAD: usize = 64;
const LOOK_AT_UNDECIDED_EVERY: u64 = 2 * MILLISECOND;

/// What is known of a commit before its changes. For this project's bindings: not a stable API.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they are as on `Commit`")]
pub struct Header {
    pub position: Position,
    pub time: SystemTime,
    pub is_snapshot: bool,
}

/// What a filling came to. For this project's bindings: not a stable API.
#[derive(Clone, Copy, PartialEq)]
pub enum Filled {
    /// It is worth taking, and then filling again.
    Some,
    /// A large commit is at work, or all so far was of other tables. It has slept a moment, and is to be called again
    /// if there is time.
    Undecided,
    /// There is nothing until the watcher's wait ends.
    Nothing,
}

enum Event {
    Begin(Header),
    Change(Change),
    End,
}

/// The commit that is being decoded.
struct Open {
    /// Until it has a change that is wanted.
    unannounced: Option<Header>,
    /// `None` while its entries are of something that is not wanted.
    table: Option<Arc<str>>,
}

struct State {
    raw: RawFeed,
    options: FeedOptions,
    decoder: Decoder,
    open: Option<Open>,
    ready: VecDeque<Event>,
    /// The offset of the last commit that has been acknowledged through this feed, or zero.
    acknowledged: u64,
    /// Whether a commit has been passed over since the consumer's row was written.
    has_passed_over: bool,
    /// The log's end when the search for the next commit began.
    searching_to: Option<u64>,
}

/// The steps of one feed. For this project's bindings: not a stable API.
#[derive(Clone)]
pub struct Steps {
    engine: Arc<Engine>,
    state: Arc<Mutex<State>>,
    /// The offset of the last commit that has been taken, or zero. Relaxed: it changes under the mutex, and its
    /// taker may read it without.
    given: Arc<AtomicU64>,
}

impl Steps {
    pub(super) fn new(raw: RawFeed, options: FeedOptions) -> Self {
        let (engine, (decoder, ready)) = (Arc::clone(raw.engine()), Default::default());
        let state = State {
            raw,
            options,
            decoder,
            open: None,
            ready,
            acknowledged: 0,
            has_passed_over: false,
            searching_to: None,
        };
        Self { engine, state: Arc::new(Mutex::new(state)), given: Arc::default() }
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        // First: a forked child may have inherited the mutex held.
        if self.engine.region.is_inherited() {
            return Err(Error::Forked);
        }
        self.engine.region.may_block()?;
        Ok(self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// `None` while a filling is under way that nobody waits for any more.
    fn state_now(&self) -> Option<MutexGuard<'_, State>> {
        match (!self.engine.region.is_inherited()).then(|| self.state.try_lock())? {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// The next commit, if it has been decoded. What is left of the last is passed over.
    pub fn take_commit(&self) -> Option<Header> {
        let mut state = self.state_now()?;
        loop {
            if let Event::Begin(header) = state.ready.pop_front()? {
                self.given.store(header.position.offset(), Relaxed);
                return Some(header);
            }
        }
    }

    /// That commit's next change, or its end, if that has been decoded.
    pub fn take_change(&self) -> Option<Option<Change>> {
        let mut state = self.state_now()?;
        match state.ready.pop_front()? {
            Event::Change(change) => Some(Some(change)),
            end => {
                state.ready.push_front(end);
                Some(None)
            }
        }
    }

    /// For when there is nothing to take.
    pub fn fill(&self) -> Result<Filled> {
        let mut state = self.state()?;
        if self.engine.region.is_interrupted() {
            return Err(Error::Interrupted);
        }
        let searching_to = state.searching_to.take().unwrap_or(self.engine.tree.log.end().0);
        let mut filled = if state.ready.is_empty() { state.fill(self.given()) } else { Ok(Filled::Some) };
        if !state.ready.is_empty() {
            // Any error will come again, in its turn.
            return Ok(Filled::Some);
        } else if matches!(filled, Ok(Filled::Some)) && state.raw.offset() < searching_to {
            state.searching_to = Some(searching_to);
        } else if matches!(filled, Ok(Filled::Some)) {
            filled = Ok(Filled::Undecided);
        }
        drop(state);
        if matches!(filled, Ok(Filled::Undecided)) {
            sync::nap(LOOK_AT_UNDECIDED_EVERY);
        }
        filled
    }

    /// The offset of the last commit that has been taken.
    pub fn given(&self) -> u64 {
        self.given.load(Relaxed)
    }

    /// Acknowledges all that had been taken when that was `given`. A helper may do so after more have been.
    pub fn ack(&self, given: u64) -> Result<()> {
        let mut state = self.state()?;
        if given > state.acknowledged {
            state.raw.acknowledge(given, given)?;
            state.acknowledged = given;
        }
        Ok(())
    }
}

impl State {
    fn fill(&mut self, given: u64) -> Result<Filled> {
        let (mut decoded_bytes, mut has_refreshed) = (0, false);
        // A feed with no name has no need of what it has given out.
        let may_pass = !self.raw.is_named() || given == self.acknowledged;
        self.pass_over_if(may_pass && self.raw.has_passed_much())?;
        loop {
            decoded_bytes += self.decode()?;
            if decoded_bytes >= FILLING {
                return Ok(Filled::Some);
            }
            match self.raw.next_commit()? {
                Step::Commit(mark) => self.begin(mark.offset, mark.time),
                Step::Undecided => return Ok(Filled::Undecided),
                Step::End if !self.ready.is_empty() => return Ok(Filled::Some),
                Step::End if !has_refreshed => {
                    self.raw.refresh()?;
                    has_refreshed = true;
                }
                Step::End => {
                    self.pass_over_if(may_pass && (self.has_passed_over || self.raw.has_passed_much()))?;
                    return Ok(Filled::Nothing);
                }
            }
        }
    }

    fn begin(&mut self, offset: u64, time: u64) {
        let position = Position::new(self.raw.acknowledged().history(), offset);
        let header = Header { position, time: system_time(time), is_snapshot: self.raw.is_at_snapshot() };
        // A snapshot is given even if it is empty.
        self.ready.extend(header.is_snapshot.then_some(Event::Begin(header)));
        self.decoder.reset();
        self.open = Some(Open { unannounced: (!header.is_snapshot).then_some(header), table: None });
    }

    /// Decodes the open commit to its end, or for one filling. Returns how many bytes that was.
    fn decode(&mut self) -> Result<usize> {
        let Self { raw, options, decoder, open: Some(open), ready, .. } = self else { return Ok(0) };
        let mut decoded_bytes = 0;
        while let Some(entry) = decoder.next(options.db.path(), &mut |out| raw.more(out))? {
            decoded_bytes += entry.encoded_len() + ENTRY_OVERHEAD;
            if let Entry::Select(kind, name) = entry {
                open.table = options.wants(kind, name).then(|| name.into());
            } else if let Some(change) = open.table.as_ref().and_then(|table| change_of(entry, table)) {
                ready.extend(open.unannounced.take().map(Event::Begin));
                ready.push_back(Event::Change(change));
            }
            if decoded_bytes >= FILLING {
                return Ok(decoded_bytes);
            }
        }
        let is_wanted = open.unannounced.is_none();
        ready.extend(is_wanted.then_some(Event::End));
        (self.open, self.has_passed_over) = (None, self.has_passed_over || !is_wanted);
        Ok(decoded_bytes)
    }

    /// Rule 3.
    fn pass_over_if(&mut self, is_due: bool) -> Result<()> {
        // A snapshot lies ahead of the tail's position until it has been read.
        if is_due && self.open.is_none() && self.ready.is_empty() && !self.raw.is_at_snapshot() {
            self.raw.acknowledge(self.raw.acknowledged().offset(), self.raw.offset())?;
            self.has_passed_over = false;
        }
        Ok(())
    }
}

fn change_of(entry: Entry<'_>, table: &Arc<str>) -> Option<Change> {
    let table = Arc::clone(table);
    Some(match entry {
        Entry::Select(..) => return None,
        Entry::Create => Change::CreateTable { table },
        Entry::Drop => Change::DropTable { table },
        Entry::Put { key, value, deadline } => {
            let expires = (deadline != Deadline::NEVER).then(|| system_time(deadline.0));
            Change::Put { table, key: key.into(), value: value.into(), expires }
        }
        Entry::Delete(key) => Change::Delete { table, key: key.into() },
        Entry::Expire(key) => Change::Expire { table, key: key.into() },
        Entry::DeleteRange { start, end } => {
            Change::DeleteRange { table, start: start.into(), end: end.map(Vec::from) }
        }
    })
}
