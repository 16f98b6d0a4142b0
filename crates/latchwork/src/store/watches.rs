//! The shared table of signals, through which commits wake the watchers of a table, or a consumer of a queue.
//!
//! A commit notifies the signal's event count once it has its position, and before its record is whole. So
//! whoever prepares to wait too late reads the change, even through a snapshot. And no death loses a change;
//! it can only delay the wake-up by one sleep, or for a queue until the alarm.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;

use super::commit::Request;
use super::kind::Kind;
use super::signal::{LOOK_EVERY, Signal};
use super::storage::Storage;
use super::{Table, history};
use crate::os::sync::{fence, shared_now};
use crate::shm::shared_struct;
use crate::tree::Deadline;

const SIGNALS: usize = 1024;
/// A topic that finds this many signals taken shares the last.
const PROBES: usize = 8;

shared_struct! {
    pub struct Watches {
        signals: [Signal; SIGNALS],
    }
}

/// One commit's notice to those who wait for it.
pub struct Notice<'n> {
    storage: &'n Storage,
    tables: &'n [(&'n Table, bool)],
    /// The prefixes of the queues in which it makes a job ready.
    queues: &'n [u64],
    /// The first that it gives to a key which must be swept.
    first_deadline: Deadline,
    has_notified_watchers: Cell<bool>,
    has_notified_consumers: Cell<bool>,
    has_notified_feeds: Cell<bool>,
}

impl<'n> Notice<'n> {
    #[inline]
    pub fn new(storage: &'n Storage, request: &Request<'n>) -> Self {
        let Request { tables, queues, first_deadline, .. } = *request;
        let (has_notified_watchers, has_notified_consumers, has_notified_feeds) = Default::default();
        Self {
            storage,
            tables,
            queues,
            first_deadline,
            has_notified_watchers,
            has_notified_consumers,
            has_notified_feeds,
        }
    }

    fn of_tables(&self) -> impl Iterator<Item = &Signal> {
        let tables = self.tables.iter().filter(|(table, _)| table.kind() == Kind::Table);
        tables.filter_map(|(table, _)| self.storage.watches.find(table.id()))
    }

    fn of_queues(&self) -> impl Iterator<Item = &Signal> {
        self.queues.iter().filter_map(|&queue| self.storage.watches.find(queue))
    }

    fn of_feeds(&self) -> Option<&Signal> {
        self.storage.watches.find(history::TOPIC)
    }

    /// For when the commit is about to become visible.
    #[inline]
    pub fn announce(&self) {
        // Pairs with the fence in `EventCount::prepare_wait`: either we find the watcher, or it finds our pages.
        fence(SeqCst);
        if self.of_tables().filter(|signal| signal.event_count.notify_without_waking()).count() > 0 {
            self.has_notified_watchers.set(true);
        }
        for signal in self.of_queues().filter(|signal| signal.event_count.notify_some_without_waking()) {
            self.storage.set_alarm(&signal.alarm, shared_now() + LOOK_EVERY);
            self.has_notified_consumers.set(true);
        }
        if self.first_deadline != Deadline::NEVER {
            self.storage.set_sweep_alarm(self.first_deadline);
        }
    }

    /// The same, for a commit that is recorded in the history.
    pub fn announce_to_feeds(&self) {
        self.announce();
        if self.of_feeds().is_some_and(|signal| signal.event_count.notify_without_waking()) {
            self.has_notified_feeds.set(true);
        }
    }

    /// For when it holds no page any more.
    #[inline]
    pub fn wake(&self) {
        if self.has_notified_watchers.take() {
            self.of_tables().for_each(|signal| signal.event_count.wake_all());
        }
        if self.has_notified_consumers.take() {
            self.of_queues().for_each(Signal::wake_one);
        }
        if self.has_notified_feeds.take() {
            self.of_feeds().inspect(|signal| signal.event_count.wake_all());
        }
    }
}

impl Drop for Notice<'_> {
    #[inline]
    fn drop(&mut self) {
        self.wake();
    }
}

impl Watches {
    #[inline]
    fn signal(&self, topic: u64, probe: usize) -> &Signal {
        &self.signals[(topic as usize).wrapping_add(probe) % SIGNALS]
    }

    pub fn signals(&self) -> impl Iterator<Item = &Signal> {
        self.signals.iter()
    }

    /// The topic's signal, if anyone has ever waited for it.
    #[inline]
    pub fn find(&self, topic: u64) -> Option<&Signal> {
        for probe in 0..PROBES {
            match self.signal(topic, probe).topic.load(SeqCst) {
                0 => return None,
                found if found == topic => return Some(self.signal(topic, probe)),
                _ => {}
            }
        }
        Some(self.signal(topic, PROBES - 1))
    }

    pub fn claim(&self, topic: u64) -> &Signal {
        let is_ours = |signal: &&Signal| match signal.topic.load(SeqCst) {
            0 => signal
                .topic
                .compare_exchange(0, topic, SeqCst, SeqCst)
                .err()
                .is_none_or(|found| found == topic),
            found => found == topic,
        };
        (0..PROBES).map(|probe| self.signal(topic, probe)).find(is_ours).unwrap_or_else(|| {
            let shared = self.signal(topic, PROBES - 1);
            shared.share();
            shared
        })
    }
}
