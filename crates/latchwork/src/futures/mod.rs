//! The `_async` form of each call: futures that are tied to no runtime, and never block the thread that polls them.
//!
//! Rules:
//! 1. A future makes the blocking form's own call: first as an attempt (`store/attempt.rs`), and if that would block, on a
//!    helper thread. Either way the wait for the disk is pipelined.
//! 2. A wait for a job, a lock or a change has no thread of its own (`store/sleepers.rs`).
//! 3. A future may be dropped at any await. Whatever it holds then undoes itself, without blocking.

mod calls;
mod entries;
mod feed;
mod relay;
mod transact;

use std::cell::Cell;
use std::future::poll_fn;
use std::task::Poll;

pub use entries::Entries;
pub use transact::{Attempts, LentTransaction};

use crate::os::helpers::Unblocked;
use crate::shm::Client;
use crate::store::has_attempted_write;
use crate::store::scopes::{self, Kind, Scope};
use crate::store::sleepers::Sleeper;
use crate::{Db, Error, Pending, Result, Waiting};

/// A thread's tasks make so many calls before one lets the others run, since most calls never wait.
const CALLS_BETWEEN_YIELDS: u32 = 128;

/// Rule 1.
pub async fn call<T: Send + 'static>(db: &Db, work: impl FnMut() -> Result<T> + Send + 'static) -> Result<T> {
    call_with(db, work, |work| work()).await.1
}

/// The same, for `work` on some `state`, which is handed back.
async fn call_with<S: Send + 'static, T: Send + 'static>(
    db: &Db,
    mut state: S,
    work: fn(&mut S) -> Result<T>,
) -> (S, Result<T>) {
    yield_if_due().await;
    let (attempted, is_write) = (db.attempt(|| work(&mut state)), has_attempted_write());
    // Before the first await, after which the task may be on another thread.
    let is_in_transact = matches!(attempted, None | Some((Err(Error::WouldBlock), _)))
        && db.engine_if_attached().is_some_and(|engine| scopes::is_inside_transact(&engine.region));
    if let Some((outcome, put_off)) = attempted {
        let synced = if let Some(put_off) = put_off { put_off.wait(db).await } else { Ok(()) };
        match synced.and(outcome) {
            Err(Error::WouldBlock) => {}
            outcome => return (state, outcome),
        }
    }
    let db = db.clone();
    let (made, state) = Unblocked::begin(is_write, move || {
        let engine = db.engine_if_attached().filter(|_| is_in_transact);
        let _inside = engine.map(|engine| Scope::enter(&engine.region, Kind::Transact));
        (db.as_helper(|| work(&mut state)), state)
    })
    .await;
    (state, async { made?.await? }.await)
}

async fn yield_if_due() {
    thread_local! {
        static CALLS: Cell<u32> = const { Cell::new(0) };
    }
    let mut is_due = CALLS.replace((CALLS.get() + 1) % CALLS_BETWEEN_YIELDS) == CALLS_BETWEEN_YIELDS - 1;
    poll_fn(|context| {
        if !std::mem::take(&mut is_due) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl Db {
    /// Runs `work` pipelined, and in a slot that does not count against `max_clients`. For this project's bindings.
    #[doc(hidden)]
    pub fn as_helper<T>(&self, work: impl FnOnce() -> T) -> Result<Pending<T>> {
        Client::in_spare(&self.engine()?.region, || self.pipelined(|| Ok(work())))
    }
}

impl<T: Send + 'static> Waiting<T> {
    /// Takes all the steps of the wait. If it is polled when it `is_over`, it has a last look and gives `None`.
    async fn wait_async(mut self, is_over: impl Fn() -> bool) -> Result<Option<T>> {
        let (db, mut sleeper) = (self.db().clone(), None);
        loop {
            let ((waiting, is_last), found) =
                call_with(&db, (self, is_over()), |(waiting, is_last)| waiting.look(*is_last)).await;
            self = waiting;
            match found? {
                None if !is_last => {}
                found => {
                    sleeper.iter_mut().for_each(|sleeper: &mut Sleeper| sleeper.has_found = true);
                    return Ok(found);
                }
            }
            poll_fn(
                |context| {
                    if is_over() { Poll::Ready(Ok(())) } else { self.poll_sleep(&mut sleeper, context) }
                },
            )
            .await?;
        }
    }
}
