//! Atomics, futexes and the clock: all that a protocol uses to meet other clients.
//!
//! Protocol code takes these from here alone, so that `models/sync.rs` can stand in for them.

use std::num::NonZeroU32;
use std::time::Duration;

use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

pub use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, fence};
pub(crate) use std::thread_local;

/// Sleeps while `word` holds `expected`, for at most `nanos`. May return early for no reason.
pub fn futex_wait(word: &AtomicU32, expected: u32, nanos: u64) {
    super::blocking::announce();
    let timeout = Timespec { tv_sec: (nanos / SECOND) as _, tv_nsec: (nanos % SECOND) as _ };
    // Every error (a changed word, a signal, the timeout) means "look again".
    let _ = futex::wait(word, futex::Flags::empty(), expected, Some(&timeout));
}

/// Wakes up to `count` sleepers on `word`, and returns how many there were.
pub fn futex_wake(word: &AtomicU32, count: u32) -> usize {
    futex::wake(word, futex::Flags::empty(), count.min(i32::MAX as u32)).unwrap_or(0)
}

/// [`futex_wait`], for a sleeper that [`futex_wake_channel`] wakes only on its own `channel`, modulo 32.
pub fn futex_wait_channel(word: &AtomicU32, expected: u32, nanos: u64, channel: u64) {
    super::blocking::announce();
    let end = now().saturating_add(nanos);
    let deadline = Timespec { tv_sec: (end / SECOND) as _, tv_nsec: (end % SECOND) as _ };
    let _ = futex::wait_bitset(word, futex::Flags::empty(), expected, Some(&deadline), bit_of(channel));
}

pub fn futex_wake_channel(word: &AtomicU32, channel: u64) {
    let _ = futex::wake_bitset(word, futex::Flags::empty(), i32::MAX as u32, bit_of(channel));
}

/// Adds one to `word` and wakes all its sleepers, in one system call, so that no death comes between the two.
pub fn futex_add_one_and_wake(word: &AtomicU32) {
    let (add, equal) = (futex::WakeOp::Add, futex::WakeOpCmp::Eq);
    let _ = futex::wake_op(word, futex::Flags::empty(), i32::MAX as u32, 0, word, add, equal, 1, 0);
}

fn bit_of(channel: u64) -> NonZeroU32 {
    NonZeroU32::new(1 << (channel % u64::from(u32::BITS))).expect("one bit is set")
}

/// The round of [`spin`] that lasts about a microsecond: several moves of a cache line.
pub const PATIENT_ROUND: u32 = 4;

/// Waits without sleeping, twice as long as in the round before. False once the rounds are spent.
#[inline]
pub fn spin(round: &mut u32) -> bool {
    const ROUNDS: u32 = 7;
    if *round >= ROUNDS {
        return false;
    }
    for _ in 0..4 << *round {
        std::hint::spin_loop();
    }
    *round += 1;
    true
}

/// Gives up the processor for about `nanos`.
pub fn nap(nanos: u64) {
    super::blocking::announce();
    std::thread::sleep(Duration::from_nanos(nanos));
}

/// In nanoseconds, the unit of every time in a region.
pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

/// The monotonic clock, in nanoseconds. Each time namespace has its own, so a reading means nothing
/// to another process.
#[inline]
pub fn now() -> u64 {
    read_clock(ClockId::Monotonic)
}

/// The wall clock, in nanoseconds, for times that processes share: it is the one clock that time
/// namespaces leave alone. It can be set, so whoever reads a shared time must bound what a step
/// costs, as [`is_within`] does.
#[inline]
pub fn shared_now() -> u64 {
    read_clock(ClockId::Realtime)
}

/// [`shared_now`], a few milliseconds behind at worst and several times cheaper.
#[inline]
pub fn coarse_shared_now() -> u64 {
    read_clock(ClockId::RealtimeCoarse)
}

#[inline]
fn read_clock(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}

/// Whether `deadline`, which is never set more than `longest` ahead, is still to come at `time`.
/// One that lies further ahead was set before the clock stepped back, and counts as passed.
#[inline]
pub fn is_within(time: u64, deadline: u64, longest: u64) -> bool {
    (1..=longest).contains(&deadline.wrapping_sub(time))
}

pub fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
