//! Seeds for the random unit tests of any layer.
//!
//! By default a test runs a few fixed seeds. Under `LATCHWORK_LONG` it runs a hundred times as many,
//! from a fresh one that it prints. `LATCHWORK_SEED` replays one.

use std::io::Write;

use fastrand::Rng;

const LONG_FACTOR: u64 = 100;

/// Runs `case` with a generator for each seed, of which there are `count` by default.
pub fn for_each_seed(count: u64, mut case: impl FnMut(&mut Rng)) {
    let seeds = if let Ok(seed) = std::env::var("LATCHWORK_SEED") {
        let seed = seed.parse().expect("LATCHWORK_SEED is a number");
        seed..=seed
    } else if std::env::var_os("LATCHWORK_LONG").is_some() {
        let first = u64::from(fastrand::u32(..));
        let seeds = first..=first + count * LONG_FACTOR - 1;
        // Past the harness's capture, so that it shows even if the test passes, or hangs.
        let _ =
            writeln!(std::io::stderr(), "{}: seeds {seeds:?}", std::thread::current().name().unwrap_or(""));
        seeds
    } else {
        0..=count - 1
    };
    for seed in seeds {
        let _names_it = NameOnFailure(seed);
        case(&mut Rng::with_seed(seed));
    }
}

struct NameOnFailure(u64);

impl Drop for NameOnFailure {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("replay with LATCHWORK_SEED={}", self.0);
        }
    }
}
