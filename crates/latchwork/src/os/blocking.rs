//! Telling a language binding that the calling thread is about to block.
//!
//! Every sleep and all file I/O is announced first. So a binding can keep its interpreter's lock
//! through the many calls that never block, and give it up in the few that do.

use std::sync::OnceLock;

static HOOK: OnceLock<fn()> = OnceLock::new();

/// Has every thread call `hook` before it blocks inside the library. The first hook set stays.
/// It must not block, nor use the library. For this project's bindings: not a stable API.
pub fn before_blocking(hook: fn()) {
    let _ = HOOK.set(hook);
}

#[inline]
pub fn announce() {
    if let Some(hook) = HOOK.get() {
        hook();
    }
}
