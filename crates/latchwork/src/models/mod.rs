//! Model checking of the latch, the log, the pool and commits. `scripts/test-models` runs it.
//!
//! The code under test is the code that ships. Only `os::sync` is replaced, by `sync.rs` here.
//! Loom tries every schedule of a small case, up to a number of preemptions, with every stale value
//! that the orderings allow. Shuttle tries random schedules of a larger case.
//!
//! Rules for a model:
//! 1. Its fixture is made once, outside the checker. Each execution starts from that state.
//!    A word is known by its address, so one that the set-up changes must not move.
//! 2. A sleep ends only by a wake-up, unless its thread has called `let_sleeps_expire`. So no tick
//!    makes up for a lost wake-up, which shows as a deadlock.
//! 3. The checkers see only atomics. Relaxed ones stand for plain data whose ordering matters.
//! 4. A race that takes many preemptions is set up with `stall_in`, and explored from there.
//! 5. `breaks.toml` lists what it guards, and `scripts/break-models` shows that it fails without.

mod checker;
mod commit;
mod disk;
pub mod execution;
mod fixture;
mod latch;
mod log;
mod pool;
pub mod word;

/// Declares a test for each line: its name, then the call that checks a model.
macro_rules! tests {
    ($($name:ident: $call:expr;)*) => {
        $(#[test]
        fn $name() {
            $call
        })*
    };
}
use tests;
