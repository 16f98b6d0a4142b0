//! A reader-writer latch around plain data that unrelated processes share through a file.
//!
//! ```
//! use latchwork::latch::Shared;
//!
//! # let directory = tempfile::tempdir().unwrap();
//! # let path = directory.path().join("hits.shm");
//! let counter = Shared::<u64>::open(&path)?;
//! *counter.write()? += 1;
//! assert_eq!(*counter.read()?, 1);
//! # Ok::<(), latchwork::Error>(())
//! ```
//!
//! When a holder is killed the others go on. If it was writing, the next guards say so:
//! see [`WriteGuard::is_poisoned`].
//!
//! A pointer means nothing in another process, so data that holds one does not compile:
//!
//! ```compile_fail
//! let shared = latchwork::latch::Shared::<&'static u64>::open("pointer.shm");
//! ```
#![allow(unsafe_code)]

mod array;
mod contend;
mod guarded;
mod held;
mod list;
mod progress;
mod raw;
mod reset;

use std::time::Duration;

pub use array::{Array, Shared};
pub use guarded::{Latch, Plain, ReadGuard, WriteGuard};
pub(crate) use held::{Guard, Ticket};
pub(crate) use raw::{Mode, RawLatch};

use crate::shm::{Region, Settings, WaitLimits};

/// How much clients have slept on one group of latches, summed over all processes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupStats {
    /// The group's name.
    pub name: String,
    /// How many waits went as far as sleeping.
    pub waits: u64,
    /// How long they took in all.
    pub wait_time: Duration,
}

impl GroupStats {
    pub(crate) fn read(region: &Region, index: usize, name: &str) -> Self {
        let (waits, wait_time) = region.waits(index);
        Self { name: name.into(), waits, wait_time }
    }
}

/// The settings of a region that holds latches.
pub(crate) fn settings(wait_limits: WaitLimits, huge_pages: bool) -> Settings {
    Settings { wait_limits, huge_pages, undertaker: reset::reset }
}
