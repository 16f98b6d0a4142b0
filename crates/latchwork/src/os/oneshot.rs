//! Passing one value from a thread to a future.

use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll, Waker};

/// Both sides share it. It can be used again once its value has been taken.
pub struct Oneshot<T>(Mutex<(Option<T>, Option<Waker>)>);

impl<T> Default for Oneshot<T> {
    fn default() -> Self {
        Self(Mutex::new((None, None)))
    }
}

impl<T> Oneshot<T> {
    pub fn send(&self, value: T) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (_unused, waker) = (state.0.replace(value), state.1.take());
        // A waker is the user's code.
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    pub fn poll(&self, context: &Context<'_>) -> Poll<T> {
        let mut waker = Some(context.waker().clone());
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::swap(&mut state.1, &mut waker);
        state.0.take().map_or(Poll::Pending, Poll::Ready)
    }
}
