//! What the test binaries share: real child processes, counters that outlive them, and seeds.
//!
//! ```ignore
//! let site = Site::new();
//! let child = site.spawn(7, |site, number| {
//!     Db::open(site.path("db")).unwrap().table("t").unwrap().put("k", "v").unwrap();
//!     site.counter(0).store(number, SeqCst);
//! });
//! child.finish();
//! ```

#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod child;
mod site;

use std::ops::Range;
use std::time::{Duration, Instant};

pub use child::Child;
pub use site::Site;

/// A wait longer than this is a hang, however loaded the machine is.
pub const HANG: Duration = Duration::from_secs(180);

/// `long` under `LATCHWORK_LONG`, or else `short`.
pub fn sized<T>(short: T, long: T) -> T {
    if std::env::var_os("LATCHWORK_LONG").is_some() { long } else { short }
}

/// The seeds to run: the one in `LATCHWORK_SEED`, or else the first `count`.
pub fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let chosen = std::env::var("LATCHWORK_SEED").ok().map(|seed| seed.parse().expect("LATCHWORK_SEED"));
    let range: Range<u64> = chosen.map_or(0..count, |seed| seed..seed + 1);
    range.inspect(|seed| println!("LATCHWORK_SEED={seed}"))
}

/// Waits until `done`, and fails the test if that never comes.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < HANG, "hung waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
