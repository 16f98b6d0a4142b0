//! Turning a hang, a panic or a huge allocation into a failure that names its case.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::mpsc::{self, RecvTimeoutError};

use crate::Verdict;
use crate::support::HANG;

/// No database here is a tenth of this.
const MOST_BYTES: usize = 64 << 20;

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

struct Measuring;

#[global_allocator]
static ALLOCATOR: Measuring = Measuring;

// SAFETY: each call is handed to the system's allocator as it came.
unsafe impl GlobalAlloc for Measuring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs one case on a thread of its own.
#[track_caller]
pub fn guarded<T: Send + 'static>(case: &str, work: impl FnOnce() -> Verdict<T> + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send((work(), LARGEST.get())));
    match receiver.recv_timeout(HANG) {
        Ok((_, largest)) if largest > MOST_BYTES => panic!("{case}: allocated {largest} bytes at once"),
        Ok((verdict, _)) => verdict.unwrap_or_else(|broken| panic!("{case}: {broken}")),
        Err(RecvTimeoutError::Timeout) => panic!("{case}: hung"),
        Err(RecvTimeoutError::Disconnected) => panic!("{case}: panicked"),
    }
}
