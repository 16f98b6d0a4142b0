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
pub mod container;
pub mod files;
pub mod fork;
mod site;
pub mod steps;

use std::io::Write;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

pub use child::Child;
pub use site::Site;

/// A wait longer than this is a hang, however loaded the machine is.
pub const HANG: Duration = Duration::from_secs(180);

/// `long` under `LATCHWORK_LONG`, or else `short`.
pub fn sized<T>(short: T, long: T) -> T {
    if std::env::var_os("LATCHWORK_LONG").is_some() { long } else { short }
}

/// The seeds to run: the one in `LATCHWORK_SEED`, or else `count` in a row. They begin at zero, or
/// under `LATCHWORK_LONG` at a fresh one.
#[allow(clippy::explicit_write, reason = "the harness captures `eprintln!`")]
pub fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let range: Range<u64> = if let Ok(seed) = std::env::var("LATCHWORK_SEED") {
        let seed = seed.parse().expect("LATCHWORK_SEED is a number");
        seed..seed + 1
    } else {
        let first = sized(0, fastrand::u32(1..).into());
        if first != 0 {
            // Past the harness's capture, so that it shows even if the test passes, or hangs.
            let test = std::thread::current();
            writeln!(std::io::stderr(), "{}: seeds from {first}", test.name().unwrap_or("a test")).unwrap();
        }
        first..first.saturating_add(count)
    };
    range.inspect(|seed| println!("LATCHWORK_SEED={seed}"))
}

/// Unless `is_met`, says that this test is skipped, past the harness's capture. In CI it fails instead.
#[allow(clippy::explicit_write, reason = "the harness captures `eprintln!`")]
pub fn lacks(need: &str, is_met: bool) -> bool {
    if !is_met {
        assert!(
            std::env::var_os("CI").is_none_or(|ci| ci != "true"),
            "CI must run this test, which needs {need}"
        );
        let test = std::thread::current();
        writeln!(std::io::stderr(), "SKIPPED {}: it needs {need}", test.name().unwrap_or("a test")).unwrap();
    }
    !is_met
}

/// Runs `future` on this thread, and polls it only when it has been woken.
#[track_caller]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Signal(mpsc::Sender<()>);
    impl Wake for Signal {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let ((sender, woken), mut future) = (mpsc::channel(), std::pin::pin!(future));
    let waker = Waker::from(Arc::new(Signal(sender)));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        woken.recv_timeout(HANG).expect("a future was never woken");
    }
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
