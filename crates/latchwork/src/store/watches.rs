//! The shared table through which commits wake the watchers of a table.
//!
//! A commit notifies the table's event count once it has its position, and before its record is whole. So
//! whoever prepares to wait too late reads the change, even through a snapshot. And no death loses a change;
//! it can only delay the wake-up by one sleep.

use std::sync::atomic::Ordering::SeqCst;

use crate::os::sync::AtomicU64;
use crate::shm::{EventCount, shared_struct};

const ENTRIES: usize = 1024;
/// A table that finds this many entries taken shares the last one's event count.
const PROBES: usize = 8;

shared_struct! {
    struct Entry {
        /// The table's prefix, or zero. It is set once. The exchange in `claim` pairs with the load
        /// in `find`, which follows the fence in `commit.rs`.
        table: AtomicU64,
        event_count: EventCount,
    }
}

shared_struct! {
    pub struct Watches {
        entries: [Entry; ENTRIES],
    }
}

impl Watches {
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
