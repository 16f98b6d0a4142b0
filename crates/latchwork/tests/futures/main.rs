//! The `_async` calls, on Tokio and on the executor of `futures`.
//!
//! In these builds, the library panics if an attempt comes to any step that could block.

#[path = "../support/mod.rs"]
mod support;

mod cancelling;
mod mixed;
mod stopped;
mod transact;
mod waits;

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use latchwork::testing::TestOptions;
use latchwork::{Db, Options};
use support::{Site, steps};

/// A lost wake-up is then a hang.
fn options() -> Options {
    Options::new().without_own_looks()
}

fn open(site: &Site) -> Db {
    options().open(site.path("db")).unwrap()
}

/// One that has to go to the disk all the time.
fn open_cramped(site: &Site) -> Db {
    let options = options().cache_size(512 << 10).log_sizes(256 << 10, 1 << 20).checkpoint_every(1 << 20);
    options.open(site.path("db")).unwrap()
}

fn on_tokio<T>(future: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(support::HANG, future).await.expect("it hung") })
}

fn poll_once<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}
