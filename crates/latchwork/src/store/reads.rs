//! What a transaction and its iterators have read.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::engine::Engine;
use crate::Result;
use crate::log::Lsn;
use crate::tree::{Deadline, Span};

/// What must still hold when a transaction commits.
#[derive(Clone)]
pub struct ReadSet {
    pub spans: Vec<Span>,
    /// The first deadline among the versions that it read as live.
    pub until: Deadline,
}

impl ReadSet {
    pub const EMPTY: Self = Self { spans: Vec::new(), until: Deadline::NEVER };
}

pub struct Reads {
    /// Never held through a wait: a binding may lock it while it holds its interpreter's lock.
    seen: Mutex<Seen>,
}

#[derive(Clone)]
pub struct Seen {
    pub set: ReadSet,
    /// The wait for what is not yet on disk, for as long as that is put off. An iterator may
    /// outlive its transaction, and must then wait by itself.
    pub deferred_sync: Option<Lsn>,
}

impl Reads {
    pub fn new(set: ReadSet, defers_sync: bool) -> Self {
        Self { seen: Mutex::new(Seen { set, deferred_sync: defers_sync.then_some(Lsn(0)) }) }
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note_live_until(&self, deadline: Deadline) {
        let until = &mut self.seen().set.until;
        *until = deadline.min(*until);
    }

    /// Sees to it that the log is durable up to `end` before the user acts on what was read.
    pub fn need_sync(&self, engine: &Engine, end: Lsn) -> Result<()> {
        if end <= engine.tree.log.durable() {
            return Ok(());
        }
        if let Some(deferred) = &mut self.seen().deferred_sync {
            *deferred = end.max(*deferred);
            return Ok(());
        }
        engine.wait_for_sync(end)
    }
}
