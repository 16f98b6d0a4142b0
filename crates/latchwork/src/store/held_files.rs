//! Keeping open the files that the next small writes need, in a process that runs as root. It may
//! drop its privileges at any time, and could then no longer open them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::storage::Storage;
use crate::log::Lsn;
use crate::os;

/// How much log passes before a look that failed is repeated.
const STRIDE: u64 = 1 << 20;

pub struct HeldFiles {
    /// The commit that passes this position looks again. Relaxed: a second look does no harm.
    next_look: AtomicU64,
}

impl HeldFiles {
    pub fn none() -> Self {
        Self { next_look: AtomicU64::new(u64::MAX) }
    }

    /// On opening. If a file cannot be opened, here or later, the write that needs it will say so.
    pub fn begin(&self, storage: &Storage, is_writer: bool) {
        if os::may_drop_privileges() {
            let _ = storage.tree.pool.file().hold_files_open();
            if is_writer {
                self.look_ahead(storage);
            }
        }
    }

    #[inline]
    pub fn is_due(&self, end: Lsn) -> bool {
        end.0 >= self.next_look.load(Relaxed)
    }

    /// After a commit that ends at `end`.
    #[inline]
    pub fn keep_up(&self, storage: &Storage, end: Lsn) {
        if self.is_due(end) && !storage.region.is_in_attempt() {
            self.look_ahead(storage);
        }
    }

    #[cold]
    fn look_ahead(&self, storage: &Storage) {
        let log = &storage.tree.log;
        self.next_look.store(log.end().0 + STRIDE, Relaxed);
        if os::may_drop_privileges()
            && let Ok(next) = storage.with_spare_access(|access| log.space().hold_files_open(access.client))
        {
            self.next_look.store(next.0, Relaxed);
        }
    }
}
