//! A result that is held back until the log that it rests on is durable.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::Lsn;
use super::syncer::{Request, Syncer};
use crate::{Error, Result};

/// What some work has left to wait for.
#[derive(Clone, Copy, Default)]
pub struct Awaited {
    /// The log must be durable up to here.
    pub end: Lsn,
    /// That of its last commit, or of its record.
    pub position: Option<Lsn>,
}

impl Awaited {
    pub fn add(&mut self, other: Self) {
        *self = Self { end: self.end.max(other.end), position: self.position.max(other.position) };
    }

    /// What a failure to wait means for that work.
    pub fn explain(self, error: Error) -> Error {
        if self.position.is_some() { error.outcome_unknown() } else { error }
    }
}

/// A result that waits for the disk, from [`Db::pipelined`](crate::Db::pipelined) or
/// [`Log::start_sync_to`](super::Log::start_sync_to).
///
/// Call [`wait`](Self::wait), ask [`is_done`](Self::is_done), or `.await` it on any executor. It belongs to no thread,
/// and one thread may have any number. The sync is under way whether or not it is polled, and dropping it undoes
/// nothing. In a forked child it gives [`Error::Forked`].
#[must_use = "until this has given `Ok`, a power cut may take what was written"]
pub struct Pending<T = ()> {
    /// `None` once it has been given out.
    value: Option<T>,
    awaited: Awaited,
    /// `None` if there was nothing to wait for.
    request: Option<Request>,
    has_left_waker: bool,
    syncer: Arc<Syncer>,
    /// Keeps the process attached.
    _attachment: Arc<dyn Send + Sync>,
}

impl<T> Pending<T> {
    pub(crate) fn new(
        value: T,
        awaited: Awaited,
        syncer: &Arc<Syncer>,
        attachment: Arc<dyn Send + Sync>,
    ) -> Self {
        Self {
            value: Some(value),
            awaited,
            request: syncer.request(awaited.end),
            has_left_waker: false,
            syncer: Arc::clone(syncer),
            _attachment: attachment,
        }
    }

    /// The position of the last commit that was made, or of the log's record. `None` if nothing was committed.
    ///
    /// Commits take effect in the order of their positions. One that changed nothing shares its position with an
    /// earlier one. After a power cut, the position of a commit that was lost may be given to another.
    pub fn position(&self) -> Option<Lsn> {
        self.awaited.position
    }

    /// Whether the wait is over, with success or not.
    pub fn is_done(&self) -> bool {
        self.is_inherited() || self.request.is_none_or(|request| self.syncer.outcome(request, None).is_some())
    }

    /// Blocks this thread until the wait is over.
    pub fn wait(mut self) -> Result<T> {
        if self.is_inherited() {
            return Err(Error::Forked);
        }
        let synced = self.request.map_or(Ok(()), |request| {
            self.syncer.outcome(request, None).unwrap_or_else(|| self.syncer.sync_to(request.end))
        });
        self.finish(synced)
    }

    fn is_inherited(&self) -> bool {
        self.syncer.owner.region().is_inherited()
    }

    fn finish(&mut self, synced: Result<()>) -> Result<T> {
        let value = self.value.take().ok_or_else(|| {
            Error::invalid(
                self.syncer.owner.region().path(),
                "this `Pending` has given its result; keep that instead",
            )
        })?;
        synced.map(|()| value).map_err(|error| self.awaited.explain(error))
    }
}

// The value is only ever moved out.
impl<T> Unpin for Pending<T> {}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if self.is_inherited() {
            return Poll::Ready(Err(Error::Forked));
        }
        match self.request.map_or(Some(Ok(())), |request| self.syncer.outcome(request, Some(context.waker())))
        {
            Some(synced) => Poll::Ready(self.finish(synced)),
            None => {
                self.has_left_waker = true;
                Poll::Pending
            }
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some(request) = self.request.filter(|_| self.has_left_waker && !self.is_inherited()) {
            self.syncer.forget_waker(request);
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending")
            .field("position", &self.position())
            .field("is_done", &self.is_done())
            .finish()
    }
}
