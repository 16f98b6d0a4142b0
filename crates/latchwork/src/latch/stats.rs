//! The counters of waits.

use std::time::Duration;

use crate::shm::{Activity, Region};

/// How much clients have slept on one group of latches, summed over all processes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupStats {
    /// The group's name.
    pub name: String,
    /// How many waits went as far as sleeping.
    pub waits: u64,
    /// How long they took in all.
    pub wait_time: Duration,
}

impl GroupStats {
    pub(crate) fn read(region: &Region, index: usize, name: &str) -> Self {
        let (waits, wait_time) = Activity(region).waits(index);
        Self { name: name.into(), waits, wait_time }
    }
}
