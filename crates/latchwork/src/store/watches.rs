//! The shared table through which commits wake the watchers of a table.
//!
//! A commit notifies the table's event count once it has its position, and before its record is whole. So
//! whoever prepares to wait too late reads the change, even through a snapshot. And no death loses a change;
//! it can only delay the wake-up by one sleep.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;

use super::Table;
use crate::os::sync::{AtomicU64, fence};
use crate::shm::{EventCount, shared_struct};

const ENTRIES: usize = 1024;
/// A table that finds this many entries taken shares the last one's event count.
const PROBES: usize = 8;

shared_struct! {
    struct Entry {
        /// The table's prefix, or zero. It is set once. The exchange in `claim` pairs with the load
        /// in `find`, which follows the fence in `announce`.
        table: AtomicU64,
        event_count: EventCount,
    }
}

shared_struct! {
    pub struct Watches {
        entries: [Entry; ENTRIES],
    }
}

/// One commit's notice to the watchers of its tables.
pub struct Notice<'n> {
    watches: &'n Watches,
    tables: &'n [(&'n Table, bool)],
    has_notified: Cell<bool>,
}

impl Notice<'_> {
    fn event_counts(&self) -> impl Iterator<Item = &EventCount> {
        self.tables.iter().filter_map(|(table, _)| self.watches.find(table.id()))
    }

    /// For when the commit is about to become visible.
    #[inline]
    pub fn announce(&self) {
        // Pairs with the fence in `EventCount::prepare_wait`: either we find the watcher, or it finds our pages.
        fence(SeqCst);
        if self.event_counts().filter(|event_count| event_count.notify_without_waking()).count() > 0 {
            self.has_notified.set(true);
        }
    }

    /// For when it holds no page any more.
    #[inline]
    pub fn wake(&self) {
        if self.has_notified.take() {
            self.event_counts().for_each(EventCount::wake_all);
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
    pub fn notice_for<'n>(&'n self, tables: &'n [(&'n Table, bool)]) -> Notice<'n> {
        Notice { watches: self, tables, has_notified: Cell::new(false) }
    }

    #[inline]
    fn entry(&self, table: u64, probe: usize) -> &Entry {
        &self.entries[(table as usize + probe) % ENTRIES]
    }

    /// The table's event count, if anyone has ever watched it.
    #[inline]
    pub fn find(&self, table: u64) -> Option<&EventCount> {
        for probe in 0..PROBES {
            match self.entry(table, probe).table.load(SeqCst) {
                0 => return None,
                found if found == table => return Some(&self.entry(table, probe).event_count),
                _ => {}
            }
        }
        Some(&self.entry(table, PROBES - 1).event_count)
    }

    pub fn claim(&self, table: u64) -> &EventCount {
        let is_ours = |entry: &&Entry| {
            entry.table.compare_exchange(0, table, SeqCst, SeqCst).unwrap_or_else(|found| found ^ table) == 0
        };
        let ours = (0..PROBES).map(|probe| self.entry(table, probe)).find(is_ours);
        &ours.unwrap_or(self.entry(table, PROBES - 1)).event_count
    }
}
