//! The operating system's primitives: futexes, mappings, byte locks and fork hooks.
#![allow(unsafe_code)]

pub mod blocking;
pub mod files;
pub mod fork;
#[cfg(feature = "internal-testing")]
pub mod kill;
pub mod lock;
pub mod map;
#[cfg_attr(all(test, models), path = "../models/sync.rs")]
pub mod sync;

use std::hash::{BuildHasher, RandomState};

/// A number that no other call, in any process, is likely to give.
pub fn random() -> u64 {
    // A forked child inherits the hasher's keys, hence the process id and the time.
    RandomState::new().hash_one((std::process::id(), sync::now(), std::time::SystemTime::now()))
}

/// Marks a step of a protocol at which tests stop or kill the process. Other builds drop it.
macro_rules! kill_point {
    ($name:literal) => {
        #[cfg(feature = "internal-testing")]
        $crate::os::kill::reach($name);
    };
}
pub(crate) use kill_point;
