//! Sleeping on several futexes at once.

use rustix::io::Errno;
use rustix::thread::futex::{self, ClockId, Timespec, Wait, WaitFlags, WaitPtr, WaitvFlags};

use super::sync::{AtomicU32, SECOND, now};

/// The kernel's limit.
pub const MOST_WORDS: usize = 128;

/// Sleeps while each word holds its value, for at most `nanos`. A wake-up on any channel of any word ends it. False, at
/// once, if the kernel is older than 5.16, or a sandbox forbids the call.
pub fn futex_wait_any<'w>(words: impl Iterator<Item = (&'w AtomicU32, u32)>, nanos: u64) -> bool {
    let describe = |(word, value): (&AtomicU32, u32)| {
        let mut wait = Wait::new();
        (wait.uaddr, wait.val, wait.flags) =
            (WaitPtr::new(std::ptr::from_ref(word).cast_mut().cast()), value.into(), WaitFlags::SIZE_U32);
        wait
    };
    let end = now().saturating_add(nanos);
    let deadline = Timespec { tv_sec: (end / SECOND) as _, tv_nsec: (end % SECOND) as _ };
    let waited = futex::waitv(
        &Vec::from_iter(words.map(describe)),
        WaitvFlags::empty(),
        Some(&deadline),
        ClockId::Monotonic,
    );
    matches!(waited, Ok(_) | Err(Errno::AGAIN | Errno::TIMEDOUT | Errno::INTR))
}
