//! An iterator as a stream.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::call_with;
use crate::store::Entry;
use crate::{Iter, Result};

/// An iterator, and whether it goes from the back.
type Walk = (Iter, bool);
type Step = Pin<Box<dyn Future<Output = (Walk, Result<Option<Entry>>)> + Send>>;

/// The entries of a range, as a [`Stream`]. Made by [`Iter::into_stream`].
#[must_use = "a stream reads nothing until it is consumed"]
pub struct Entries {
    /// `None` once it has ended.
    step: Option<Step>,
}

impl Iter {
    /// The same entries, for async code.
    pub fn into_stream(self) -> Entries {
        Entries { step: Some(step((self, false))) }
    }

    /// The same from the back.
    pub fn into_reversed_stream(self) -> Entries {
        Entries { step: Some(step((self, true))) }
    }
}

fn step(mut walk: Walk) -> Step {
    fn next((entries, is_from_back): &mut Walk) -> Result<Option<Entry>> {
        if *is_from_back { entries.next_back() } else { entries.next() }.transpose()
    }
    Box::pin(async move {
        let Some(db) = walk.0.db().cloned() else {
            let ending = next(&mut walk);
            return (walk, ending);
        };
        call_with(&db, walk, next).await
    })
}

impl Entries {
    /// The next entry. If this future is dropped, the next one gives it.
    pub async fn next(&mut self) -> Option<Result<Entry>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }
}

impl Stream for Entries {
    type Item = Result<(Vec<u8>, Vec<u8>)>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(under_way) = &mut self.step else { return Poll::Ready(None) };
        let (walk, entry) = ready!(under_way.as_mut().poll(context));
        self.step = matches!(entry, Ok(Some(_))).then(|| step(walk));
        Poll::Ready(entry.transpose())
    }
}

impl fmt::Debug for Entries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Entries").finish_non_exhaustive()
    }
}
