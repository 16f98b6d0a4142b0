//! Blocking: telling a language binding that the calling thread is about to, and forbidding it for an event loop.
//!
//! Every sleep and all file I/O is announced first. So a binding can keep its interpreter's lock
//! through the many calls that never block, and give it up in the few that do.

use std::cell::Cell;
use std::sync::OnceLock;

static HOOK: OnceLock<fn()> = OnceLock::new();

thread_local! {
    /// The id of the attachment in which this thread may not block, or zero.
    static FORBIDDEN_IN: Cell<u64> = const { Cell::new(0) };
}

/// Has every thread call `hook` before it blocks inside the library. The first hook set stays.
/// It must not block, nor use the library. For this project's bindings: not a stable API.
pub fn before_blocking(hook: fn()) {
    let _ = HOOK.set(hook);
}

#[inline]
pub fn announce() {
    // Only in tests, since a binding may run its user's code in an attempt, and that may use another database.
    #[cfg(feature = "internal-testing")]
    assert!(FORBIDDEN_IN.get() == 0, "an attempt is about to block");
    announce_brief();
}

/// For a system call that waits for no disk and no process, and so may be made in an attempt.
#[inline]
pub fn announce_brief() {
    if let Some(hook) = HOOK.get() {
        hook();
    }
}

#[inline]
pub fn is_forbidden_in(attachment: u64) -> bool {
    FORBIDDEN_IN.get() == attachment
}

/// Whether this thread is in an attempt, on any database. For this project's bindings: not a stable API.
pub fn is_in_attempt() -> bool {
    FORBIDDEN_IN.get() != 0
}

/// Runs `work` with blocking forbidden in `attachment`.
#[inline]
pub fn forbid_in<T>(attachment: u64, work: impl FnOnce() -> T) -> T {
    struct Restore(u64);
    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            FORBIDDEN_IN.set(self.0);
        }
    }
    let _restore = Restore(FORBIDDEN_IN.replace(attachment));
    work()
}
