//! A program written against release 0.1.0, over the whole of its public Rust surface.
//!
//! Rules:
//! 1. It is frozen. If it fails, a user's program has broken, so mend the library.
//! 2. It passes against the release itself: `scripts/check-release --against-release`.
//! 3. Types are spelled out, so that a change which inference would hide does not compile.
#![allow(deprecated, reason = "what was released may be deprecated, but not removed")]

mod errors;
mod latch;
mod log;
mod pool;
mod store;
mod traits;

use std::time::{Duration, Instant};

/// For a wait that is meant to run out.
const BRIEF: Duration = Duration::from_millis(20);
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap()
}

fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the condition never came to hold");
        std::thread::sleep(Duration::from_millis(2));
    }
}
