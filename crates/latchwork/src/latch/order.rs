//! Checking, in debug builds, that latches are waited for in the order of their ranks.
//!
//! Whoever takes a latch writes its rank into it. A client's slot names the latches that it holds, so
//! their ranks can be read back before each wait.

use std::sync::atomic::Ordering::Relaxed;

use super::raw::{self, RawLatch};
use crate::shm::{Client, WaitGroup};

/// The models would explore every one of these accesses.
const IS_CHECKED: bool = cfg!(all(debug_assertions, not(models)));

#[inline(always)]
pub fn note_rank(latch: &RawLatch, group: WaitGroup) {
    // Relaxed: every client writes the same value, and reads only what it wrote or found.
    if IS_CHECKED && latch.rank.load(Relaxed) != group.rank.level {
        latch.rank.store(group.rank.level, Relaxed);
    }
}

/// Panics if `client` holds a latch that it may not hold while it waits in `group`.
#[inline(always)]
pub fn assert_may_wait(client: Client<'_>, group: WaitGroup) {
    if !IS_CHECKED || group.rank.level == 0 {
        return;
    }
    let held =
        client.slot.holds_in_use().iter().filter_map(|entry| raw::latch_named_by(client.region, entry));
    for level in held.map(|latch| latch.rank.load(Relaxed)) {
        assert!(
            level < group.rank.level || level == group.rank.level && group.rank.is_repeatable,
            "a wait for {} (rank {}) under a latch of rank {level} breaks the order of latches",
            group.name,
            group.rank.level,
        );
    }
}

#[cfg(all(test, debug_assertions, not(models)))]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::latch::Mode;
    use crate::latch::file::LatchFile;
    use crate::shm::Rank;

    /// Whether a client that holds a latch of rank `held` is stopped from waiting for one of `wanted`.
    fn is_stopped(held: Rank, wanted: Rank) -> bool {
        let directory = tempfile::tempdir().unwrap();
        let file =
            LatchFile::open(directory.path().join("latches"), [0, 2, 0], size_of::<RawLatch>()).unwrap();
        let attachment = file.attachment().unwrap();
        let client = Client::current(&attachment.region).unwrap();
        let take = |index: usize, rank| {
            let group = WaitGroup { index: 0, name: "a latch", rank };
            attachment
                .latch_at(index * size_of::<RawLatch>())
                .acquire(client, Mode::Exclusive, group)
                .unwrap()
        };
        let _held = take(0, held);
        catch_unwind(AssertUnwindSafe(|| drop(take(1, wanted)))).is_err()
    }

    #[test]
    fn a_wait_out_of_order_panics_even_if_the_latch_is_free() {
        assert!(!is_stopped(Rank::single(1), Rank::single(2)));
        assert!(is_stopped(Rank::single(2), Rank::single(1)));
        assert!(is_stopped(Rank::single(2), Rank::single(2)));
        assert!(!is_stopped(Rank::repeatable(2), Rank::repeatable(2)));
        assert!(!is_stopped(Rank::single(2), Rank::NONE));
    }
}
