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
use crate::log::Awaited;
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

/// A wait for the disk that nobody has begun. For this project's bindings: not a stable API.
#[cfg_attr(not(feature = "async"), expect(dead_code))]
pub struct PutOff(Awaited);

impl PutOff {
    /// The sync is asked for at the first poll. `db` is that of the attempt.
    #[cfg(feature = "async")]
    pub async fn wait(self, db: &Db) -> Result<()> {
        db.pending(db.engine_if_attached().ok_or(crate::Error::Forked)?, (), self.0).await
    }
}

impl Db {
    /// Runs `work` as an attempt. Nobody may act on its result until the wait for the disk that comes with it is over.
    /// `None` if it was not even begun. For this project's bindings.
    #[doc(hidden)]
    #[inline]
    pub fn attempt<T>(&self, work: impl FnOnce() -> T) -> Option<(T, Option<PutOff>)> {
        HAS_COME_TO_WRITE.set(false);
        // A forked child must attach first; and a slot that holds something is in the middle of another call.
        let engine = self.engine_if_attached()?;
        if Client::recent(&engine.region).is_some_and(|client| client.slot.has_holds()) {
            return None;
        }
        let (value, awaited) = scopes::gather_in_attempt(|| blocking::forbid_in(engine.region.id(), work));
        Some((value, (awaited.end > engine.tree.log.durable()).then_some(PutOff(awaited))))
    }

    /// Does `chore` now if that needs no wait, and otherwise in the background. For a destructor.
    pub(crate) fn do_promptly(&self, chore: impl Fn(&Db) -> Result<()> + Send + 'static) {
        let is_done = matches!(self.attempt(|| chore(self)), Some((Ok(()), _)));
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
