//! What `os::sync` is in the models' build.
//!
//! Each atomic keeps its size, so every layout is the shipped one. Within an execution its address
//! leads to a word of the checker's, and the memory itself is left alone.

use std::ops::Deref;
use std::sync::atomic::{self, Ordering};
use std::thread::LocalKey;

#[allow(unused_imports)]
use super::*;
use crate::models::execution::{self, THREADS};
use crate::models::word::Operation;

#[allow(dead_code, unused_imports)]
#[path = "../os/sync.rs"]
mod real;
pub use real::*;

macro_rules! atomic {
    ($name:ident, $int:ty) => {
        #[derive(Default)]
        #[repr(transparent)]
        pub struct $name(atomic::$name);

        #[allow(dead_code)]
        impl $name {
            /// A word holds the value in its top bits, so that arithmetic wraps as it should.
            const SHIFT: u32 = u64::BITS - <$int>::BITS;

            pub const fn new(value: $int) -> Self {
                Self(atomic::$name::new(value))
            }

            fn widen(value: $int) -> u64 {
                u64::from(value) << Self::SHIFT
            }

            #[track_caller]
            fn apply(
                &self,
                operation: Operation,
                order: Ordering,
                real: impl FnOnce(&atomic::$name) -> $int,
            ) -> $int {
                let address = std::ptr::from_ref(self).addr();
                if execution::is_running() {
                    return (execution::apply(address, operation, order) >> Self::SHIFT) as $int;
                }
                let found = real(&self.0);
                execution::note_initial(address, Self::widen(self.0.load(Ordering::Relaxed)));
                found
            }

            #[track_caller]
            pub fn load(&self, order: Ordering) -> $int {
                self.apply(Operation::Load, order, |real| real.load(order))
            }

            #[track_caller]
            pub fn store(&self, value: $int, order: Ordering) {
                self.apply(Operation::Store(Self::widen(value)), order, |real| real.swap(value, order));
            }

            atomic!(@updates $int: swap Swap, fetch_add Add, fetch_sub Sub, fetch_and And, fetch_or Or,
                fetch_xor Xor, fetch_max Max, fetch_min Min);

            #[track_caller]
            pub fn compare_exchange(
                &self,
                old: $int,
                new: $int,
                order: Ordering,
                failure: Ordering,
            ) -> Result<$int, $int> {
                let exchange = Operation::Exchange { old: Self::widen(old), new: Self::widen(new), failure };
                let found = self.apply(exchange, order, |real| {
                    real.compare_exchange(old, new, order, failure).unwrap_or_else(|found| found)
                });
                if found == old { Ok(found) } else { Err(found) }
            }

            #[track_caller]
            pub fn compare_exchange_weak(
                &self,
                old: $int,
                new: $int,
                order: Ordering,
                failure: Ordering,
            ) -> Result<$int, $int> {
                self.compare_exchange(old, new, order, failure)
            }

            #[track_caller]
            pub fn fetch_update(
                &self,
                order: Ordering,
                failure: Ordering,
                mut update: impl FnMut($int) -> Option<$int>,
            ) -> Result<$int, $int> {
                let mut seen = self.load(failure);
                while let Some(new) = update(seen) {
                    match self.compare_exchange(seen, new, order, failure) {
                        Ok(found) => return Ok(found),
                        Err(found) => seen = found,
                    }
                }
                Err(seen)
            }
        }
    };
    (@updates $int:ty: $($method:ident $operation:ident),*) => {
        $(#[track_caller]
        pub fn $method(&self, value: $int, order: Ordering) -> $int {
            self.apply(Operation::$operation(Self::widen(value)), order, |real| real.$method(value, order))
        })*
    };
}

atomic!(AtomicU16, u16);
atomic!(AtomicU32, u32);
atomic!(AtomicU64, u64);

pub fn fence(order: Ordering) {
    if execution::is_running() { execution::fence(order) } else { real::fence(order) }
}

#[track_caller]
pub fn futex_wait(word: &AtomicU32, expected: u32, nanos: u64) {
    match execution::is_running() {
        true => execution::sleep(std::ptr::from_ref(word).addr(), AtomicU32::widen(expected), nanos),
        false => real::futex_wait(&word.0, expected, nanos),
    }
}

#[track_caller]
pub fn futex_wake(word: &AtomicU32, count: u32) -> usize {
    match execution::is_running() {
        true => execution::wake(std::ptr::from_ref(word).addr(), count as usize),
        false => real::futex_wake(&word.0, count),
    }
}

/// No model sleeps on a channel.
pub fn futex_wait_channel(word: &AtomicU32, expected: u32, nanos: u64, channel: u64) {
    real::futex_wait_channel(&word.0, expected, nanos, channel);
}

pub fn futex_wake_channel(word: &AtomicU32, channel: u64) {
    real::futex_wake_channel(&word.0, channel);
}

pub fn futex_add_one_and_wake(word: &AtomicU32) {
    real::futex_add_one_and_wake(&word.0);
}

pub fn spin(round: &mut u32) -> bool {
    if execution::is_running() { execution::spin(round) } else { real::spin(round) }
}

pub fn nap(nanos: u64) {
    if execution::is_running() { execution::give_way() } else { real::nap(nanos) }
}

pub fn now() -> u64 {
    execution::clock().unwrap_or_else(real::now)
}

pub fn shared_now() -> u64 {
    execution::clock().unwrap_or_else(real::shared_now)
}

pub fn coarse_shared_now() -> u64 {
    execution::clock().unwrap_or_else(real::coarse_shared_now)
}

/// A model's threads share one real thread, so each gets a thread-local of its own there.
pub struct Local<T: 'static>(pub [LocalKey<T>; THREADS]);

impl<T> Deref for Local<T> {
    type Target = LocalKey<T>;

    fn deref(&self) -> &LocalKey<T> {
        &self.0[execution::current_thread()]
    }
}

macro_rules! per_model_thread {
    ($($(#[$meta:meta])* static $name:ident: $type:ty = const $value:block;)*) => {
        $($(#[$meta])*
        static $name: $crate::os::sync::Local<$type> = {
            std::thread_local! {
                static A: $type = const $value;
                static B: $type = const $value;
                static C: $type = const $value;
                static D: $type = const $value;
                static E: $type = const $value;
            }
            $crate::os::sync::Local([A, B, C, D, E])
        };)*
    };
}
pub(crate) use per_model_thread as thread_local;
