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
mod file;
mod guarded;
mod held;
mod list;
mod order;
mod progress;
mod raw;
mod reset;
mod stats;

pub use array::{Array, Shared};
pub use guarded::{Latch, Plain, ReadGuard, WriteGuard};
pub(crate) use held::{Guard, Ticket};
pub(crate) use order::assert_may_wait;
pub(crate) use raw::{Mode, RawLatch};
pub(crate) use reset::settings;
pub use stats::GroupStats;
