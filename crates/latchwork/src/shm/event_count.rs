//! An event count: any number of clients sleep on one word, and one call wakes them.
//!
//! A waiter prepares, checks its condition, then sleeps. A notifier changes the condition, then
//! notifies. Waiters leave nothing behind that their death could spoil.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::layout::shared_struct;
use super::slot::SlotId;
use super::wait::Wait;
use crate::Result;
use crate::os::sync::{
    AtomicU32, fence, futex_add_one_and_wake, futex_wait_channel, futex_wake, futex_wake_channel,
};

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

    pub fn may_have_waiters(&self) -> bool {
        // Pairs with the fence in `prepare_wait`: either we see its bit, or it sees our change.
        fence(SeqCst);
        self.word.load(SeqCst) & HAS_WAITERS != 0
    }

    pub fn has_advanced_since(&self, token: u32) -> bool {
        // Pairs with the update in `advance`.
        self.word.load(SeqCst) != token
    }

    pub fn sleep(&self, token: u32, wait: &mut Wait<'_>, holder: Option<SlotId>) -> Result<bool> {
        debug_assert!(token & HAS_WAITERS != 0, "nobody would wake a waiter that did not prepare");
        wait.sleep(&self.word, token, holder)
    }

    /// One sleep of at most `nanos`, for a waiter that needs no slot, since it waits for nobody in particular.
    pub fn sleep_on_channel(&self, token: u32, nanos: u64, channel: u64) {
        futex_wait_channel(&self.word, token, nanos, channel);
    }

    /// For a waiter that sleeps on several at once.
    #[cfg(feature = "async")]
    pub fn word(&self) -> &AtomicU32 {
        &self.word
    }

    pub fn notify_all(&self) {
        if self.notify_without_waking() {
            self.wake_all();
        }
    }

    /// [`notify_all`](Self::notify_all), for sleepers who rely on being woken: a death cannot leave them asleep and forgotten.
    pub fn notify_all_at_once(&self) {
        if self.may_have_waiters() {
            // That clears the bit and carries into the count. If another has just cleared it, that sets it, which does no harm.
            futex_add_one_and_wake(&self.word);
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
        if self.notify_some_without_waking() {
            self.wake_one();
        }
    }

    /// [`notify_one`](Self::notify_one) without the system call. If it returns true, a wake-up must follow.
    #[inline]
    pub fn notify_some_without_waking(&self) -> bool {
        self.advance(u32::MAX)
    }

    /// False if nobody was asleep.
    pub fn wake_one(&self) -> bool {
        futex_wake(&self.word, 1) > 0
    }

    pub fn wake_channel(&self, channel: u64) {
        futex_wake_channel(&self.word, channel);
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
