//! An event count: any number of clients sleep on one word, and one call wakes them.
//!
//! A waiter prepares, checks its condition, then sleeps. A notifier changes the condition, then
//! notifies. Waiters leave nothing behind that their death could spoil.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::layout::shared_struct;
use super::slot::SlotId;
use super::wait::Wait;
use crate::Result;
use crate::os::sync::{AtomicU32, fence, futex_wake};

const HAS_WAITERS: u32 = 1;
const ONE_EVENT: u32 = 2;

shared_struct! {
    pub struct EventCount {
        /// The count of events that anyone waited for, above the `HAS_WAITERS` bit.
        word: AtomicU32,
    }
}

impl EventCount {
    /// Returns the token to sleep with.
    pub fn prepare_wait(&self) -> u32 {
        let token = self.word.fetch_or(HAS_WAITERS, SeqCst) | HAS_WAITERS;
        // Pairs with the fence in `advance`: either it sees our bit, or we see its change.
        fence(SeqCst);
        token
    }

    pub fn has_advanced_since(&self, token: u32) -> bool {
        // Pairs with the update in `advance`.
        self.word.load(SeqCst) != token
    }

    pub fn sleep(&self, token: u32, wait: &mut Wait<'_>, holder: Option<SlotId>) -> Result<bool> {
        debug_assert!(token & HAS_WAITERS != 0, "nobody would wake a waiter that did not prepare");
        wait.sleep(&self.word, token, holder)
    }

    pub fn notify_all(&self) {
        if self.notify_without_waking() {
            self.wake_all();
        }
    }

    /// Notifies without the system call. If it returns true, `wake_all` must follow.
    #[inline]
    pub fn notify_without_waking(&self) -> bool {
        self.advance(!HAS_WAITERS)
    }

    pub fn wake_all(&self) {
        futex_wake(&self.word, u32::MAX);
    }

    /// Wakes one sleeper, and turns back those about to sleep.
    pub fn notify_one(&self) {
        if self.advance(u32::MAX) {
            futex_wake(&self.word, 1);
        }
    }

    /// Counts an event, and keeps the bits in `kept`, if there are waiters.
    #[inline]
    fn advance(&self, kept: u32) -> bool {
        // Pairs with the fence in `prepare_wait`.
        fence(SeqCst);
        let count = |word: u32| (word & HAS_WAITERS != 0).then_some(word.wrapping_add(ONE_EVENT) & kept);
        self.word.fetch_update(SeqCst, Relaxed, count).is_ok()
    }
}
