//! Attempts: calls that fail with `WouldBlock` rather than wait for the disk or for another client, or take long.
//!
//! An event loop makes each call as an attempt first, and only if that fails has a helper thread make it again.
//!
//! Rules:
//! 1. Every step that could block asks [`Region::may_block`](crate::shm::Region::may_block) first. Tests assert that.
//! 2. A call that has failed so can be made again: it has committed nothing that a second run would repeat.
//! 3. So nothing fails after a commit. Its wait for the disk is put off, and the work that it would do for upkeep is left
//!    out. Lest that never be done, [`admit`] turns an attempt away while any is due.

use std::cell::Cell;

use super::engine::Engine;
use super::{Db, scopes};
use crate::Result;
use crate::log::Pending;
use crate::os::blocking;
use crate::shm::Client;

thread_local! {
    static HAS_COME_TO_WRITE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread's last attempt got as far as a commit. For this project's bindings: not a stable API.
#[cfg(feature = "async")]
pub fn has_attempted_write() -> bool {
    HAS_COME_TO_WRITE.get()
}

impl Db {
    /// Runs `work` as an attempt. The handle gives its result once all that it has read and written is as durable as it
    /// would otherwise have waited for. `None` if it was not even begun. For this project's bindings.
    #[doc(hidden)]
    #[inline]
    pub fn attempt<T>(&self, work: impl FnOnce() -> T) -> Option<Pending<T>> {
        HAS_COME_TO_WRITE.set(false);
        // A forked child must attach first; and a slot that holds something is in the middle of another call.
        let engine = self.engine_if_attached()?;
        if Client::recent(&engine.region).is_some_and(|client| client.slot.has_holds()) {
            return None;
        }
        let (value, awaited) = scopes::gather_in_attempt(|| blocking::forbid_in(engine.region.id(), work));
        Some(self.pending(engine, value, awaited))
    }

    /// Does `chore` now if that needs no wait, and otherwise in the background. For a destructor.
    pub(crate) fn do_promptly(&self, chore: impl Fn(&Db) -> Result<()> + Send + 'static) {
        let mut is_done = false;
        drop(self.attempt(|| is_done = chore(self).is_ok()));
        if let Some(engine) = self.engine_if_attached().filter(|_| !is_done) {
            engine.chores.add(chore);
        }
    }
}

/// Rule 3, before a commit.
#[inline]
pub fn admit(engine: &Engine) -> Result<()> {
    if !engine.region.is_in_attempt() {
        return Ok(());
    }
    HAS_COME_TO_WRITE.set(true);
    let is_due = engine.tree.is_vacuum_behind() || engine.held_files.is_due(engine.tree.log.end());
    if is_due { engine.region.may_block() } else { Ok(()) }
}
