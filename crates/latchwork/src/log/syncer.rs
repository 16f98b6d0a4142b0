//! The thread that waits for the disk on behalf of all of one process's [`Pending`](super::Pending) handles.
//!
//! It joins group commits as one client, so the process sleeps on one word however many handles it has.
//!
//! Rules:
//! 1. A request ends once the log is durable up to it, or once an attempt that covers it has failed since it was made.
//! 2. After each attempt, every request that has ended has its waker woken. A waker is the user's code, so it is
//!    woken, and dropped, with nothing held.
//! 3. Where there is no thread, a request makes the attempt itself.
//!
//! It touches only private memory, and syncs the log.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Waker;
use std::time::Duration;

use super::{Lsn, SharedLog};
use crate::os::kill_point;
use crate::os::worker::{Job, Worker};
use crate::shm::{Client, Region};
use crate::{Error, Result};

/// One process's attachment to a log.
pub trait LogOwner: Send + Sync {
    fn region(&self) -> &Region;
    fn log(&self) -> &SharedLog;
}

/// One handle's wish that the log be durable up to `end`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    pub end: Lsn,
    /// Counts this process's requests.
    number: u64,
}

/// The last attempt that failed.
struct Failure {
    /// The furthest request that it covered, and how many had been made.
    end: Lsn,
    requests: u64,
    error: Error,
}

type Wakers = BTreeMap<Request, Waker>;

#[derive(Default)]
struct State {
    requests: u64,
    furthest: Lsn,
    failure: Option<Failure>,
    wakers: Wakers,
}

pub struct Syncer {
    pub(super) owner: Arc<dyn LogOwner>,
    state: Mutex<State>,
    pub worker: Worker,
}

impl Syncer {
    pub fn new(owner: Arc<dyn LogOwner>, has_thread: bool) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            owner,
            state: Mutex::default(),
            worker: Worker::new("latchwork-await", this.clone(), has_thread),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sees to it that the log is synced up to `end`. `None` if it has been.
    pub(super) fn request(&self, end: Lsn) -> Option<Request> {
        let end = end.min(self.owner.log().end());
        if end <= self.owner.log().durable() {
            return None;
        }
        let mut state = self.state();
        let request = Request { end, number: state.requests };
        state.requests += 1;
        state.furthest = state.furthest.max(end);
        drop(state);
        if !self.worker.request_soon() {
            wake_all(self.attempt());
        }
        Some(request)
    }

    /// How `request` has ended. If it has not, `waker` takes the place of any that it had.
    pub(super) fn outcome(&self, request: Request, waker: Option<&Waker>) -> Option<Result<()>> {
        if request.end <= self.owner.log().durable() {
            return Some(Ok(()));
        }
        let waker = waker.cloned();
        let mut state = self.state();
        // Again under the mutex: either we see an attempt's result, or it sees our waker.
        let outcome = self.outcome_in(&state, request);
        let unused = match waker {
            Some(waker) if outcome.is_none() => state.wakers.insert(request, waker),
            waker => waker,
        };
        drop(state);
        drop(unused);
        outcome
    }

    /// Rule 1.
    fn outcome_in(&self, state: &State, request: Request) -> Option<Result<()>> {
        if request.end <= self.owner.log().durable() {
            return Some(Ok(()));
        }
        let failure = state.failure.as_ref().filter(|failure| failure.ends(request))?;
        Some(Err(failure.error.duplicate()))
    }

    pub(super) fn forget_waker(&self, request: Request) {
        let waker = self.state().wakers.remove(&request);
        drop(waker);
    }

    /// Waits on this thread.
    pub(super) fn sync_to(&self, end: Lsn) -> Result<()> {
        Client::with_spare(self.owner.region(), |client| self.owner.log().flush(client, end))
    }

    /// Syncs all that has been requested, and returns the wakers of the requests that have ended.
    fn attempt(&self) -> Wakers {
        let end = self.state().furthest;
        kill_point!("log.awaiting");
        let synced = self.sync_to(end);

        let mut state = self.state();
        if let Err(error) = synced {
            // Attempts overlap where there is no thread, and what one has ended stays ended.
            let end = state.failure.as_ref().map_or(end, |earlier| earlier.end.max(end));
            state.failure = Some(Failure { end, requests: state.requests, error });
        }
        let first_open = Request { end: end.max(self.owner.log().durable()) + 1, number: 0 };
        let open = state.wakers.split_off(&first_open);
        std::mem::replace(&mut state.wakers, open)
    }
}

fn wake_all(wakers: Wakers) {
    for waker in wakers.into_values() {
        // Its panic has been printed, and must not leave the others asleep.
        let _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake()));
    }
}

impl Failure {
    fn ends(&self, request: Request) -> bool {
        request.end <= self.end && request.number < self.requests
    }
}

impl Job for Syncer {
    fn run(&self, _runs: u32) -> Option<Duration> {
        match panic::catch_unwind(AssertUnwindSafe(|| self.attempt())) {
            Ok(ended) if ended.is_empty() => {}
            Ok(ended) => self.worker.call_users_code(|| wake_all(ended)),
            // Those who wait rely on its coming round again.
            Err(_) => return Some(Duration::from_millis(10)),
        }
        None
    }
}
