//! Kill points: a test arms one by name, and the process signals itself on reaching it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

/// What happens at an armed kill point.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    /// SIGKILL.
    Kill,
    /// SIGSTOP.
    Stop,
    /// A panic in the thread that reached it.
    Panic,
}

// Relaxed: only a hint to skip the mutex, which orders the rest.
static ANY_ARMED: AtomicBool = AtomicBool::new(false);
static ARMED: Mutex<BTreeMap<String, (u64, Fate)>> = Mutex::new(BTreeMap::new());

/// Lets this process pass the kill point `name` `passes` times, and meet `fate` the next time.
pub fn arm(name: &str, passes: u64, fate: Fate) {
    ARMED.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into(), (passes, fate));
    ANY_ARMED.store(true, Relaxed);
}

#[inline]
pub(crate) fn reach(name: &str) {
    if !ANY_ARMED.load(Relaxed) {
        return;
    }
    let mut armed = ARMED.lock().unwrap_or_else(PoisonError::into_inner);
    let Some((passes, fate)) = armed.get_mut(name) else {
        return;
    };
    if *passes > 0 {
        *passes -= 1;
        return;
    }
    let fate = *fate;
    armed.remove(name);
    drop(armed);
    let signal = match fate {
        Fate::Kill => libc::SIGKILL,
        Fate::Stop => libc::SIGSTOP,
        Fate::Panic => panic!("reached the kill point {name}"),
    };
    // SAFETY: raising a signal touches no memory.
    unsafe { libc::raise(signal) };
}
