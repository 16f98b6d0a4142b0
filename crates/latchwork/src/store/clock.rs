//! The time by which deadlines are judged.
//!
//! Rules:
//! 1. It is the wall clock, but never before a deadline that anyone has seen pass. So a key that was seen expired
//!    stays so through a small step of the clock, and to a snapshot that sees what followed from its expiry. That holds
//!    from the read on, not from the start of its snapshot, and for as long as the region lasts.
//! 2. A reader calls a version expired only by a time that it took before it found that version current.
//! 3. A commit that read a version as live confirms, once it has its position, that the deadline is still to come.
//!    With rule 2, nobody has then seen expired what it extends.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::os::sync::{self, AtomicU64, SECOND};
use crate::shm::shared_struct;
use crate::tree::Deadline;
use crate::{Error, Result};

/// The longest time to live, delay or lease: a hundred years.
pub const MAX_TIME: Duration = Duration::from_secs(36_525 * 24 * 3600);
/// After a longer step back, the clock is believed: to wait for it to catch up would stop all expiry.
const LONGEST_STEP_BACK: u64 = 60 * SECOND;
/// The deadline of a time to live of zero.
pub const AT_ONCE: Deadline = Deadline(0);

shared_struct! {
    pub struct Clock {
        /// The latest deadline that has been seen to pass. Every access is `SeqCst`, and so is ordered against the
        /// log's reservations.
        passed: AtomicU64,
    }
}

impl Clock {
    #[inline]
    pub fn now(&self) -> Deadline {
        let passed = self.passed.load(SeqCst);
        let wall = sync::shared_now();
        if passed > wall + LONGEST_STEP_BACK {
            let _ = self.passed.compare_exchange(passed, wall, SeqCst, SeqCst);
            return Deadline(wall);
        }
        Deadline(wall.max(passed))
    }

    /// The deadline that lies so far ahead. `time` has passed [`check_time`].
    pub fn after(&self, time: Duration) -> Deadline {
        if time.is_zero() { AT_ONCE } else { Deadline(self.now().0 + sync::nanos(time)) }
    }

    /// That of a key which is given `ttl` now, or none.
    pub fn deadline_for(&self, path: &Path, ttl: Option<Duration>) -> Result<Deadline> {
        ttl.map_or(Ok(Deadline::NEVER), |ttl| {
            check_time(path, "time to live", ttl).map(|ttl| self.after(ttl))
        })
    }

    /// Whether `deadline` had come at `time`. The caller may act on that.
    #[inline]
    pub fn has_passed(&self, deadline: Deadline, time: Deadline) -> bool {
        if deadline <= time && self.passed.load(SeqCst) < deadline.0 {
            self.passed.fetch_max(deadline.0, SeqCst);
        }
        deadline <= time
    }

    /// Rule 3.
    #[inline]
    pub fn is_before(&self, deadline: Deadline) -> bool {
        deadline == Deadline::NEVER || self.now() < deadline
    }

    /// Whether anyone has seen a deadline pass that had not come at `time`.
    #[inline]
    pub fn has_overtaken(&self, time: Deadline) -> bool {
        self.passed.load(SeqCst) > time.0
    }
}

pub fn time_between(earlier: Deadline, later: Deadline) -> Duration {
    Duration::from_nanos(later.0.saturating_sub(earlier.0))
}

/// Refuses a `time` that no user means. `what` names it.
pub fn check_time(path: &Path, what: &str, time: Duration) -> Result<Duration> {
    if time <= MAX_TIME {
        return Ok(time);
    }
    let seconds = time.as_secs();
    Err(Error::invalid(
        path,
        format!("the {what} is {seconds} seconds; give the time from now, of at most 100 years"),
    ))
}
