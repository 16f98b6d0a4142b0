//! The steps of a transaction that wait until its commit, and then read the database as it is by then. If what they
//! read changes, only they are taken again, so they never make the transaction conflict.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};

use super::Table;
use super::keys::{Bounds, PREFIX};
use crate::Error;

/// A sum that is yet to be added to a counter.
#[derive(Clone)]
pub struct BlindAdd {
    /// Its time to live is that of a counter which this makes.
    pub table: Table,
    pub amount: i64,
}

/// A key that must have a value, or else the commit fails.
pub struct Requirement {
    /// With its prefix.
    pub key: Vec<u8>,
    pub failure: fn() -> Error,
}

#[derive(Default)]
pub struct LateSteps {
    /// By key, with its prefix. The transaction has written none of these.
    pub adds: BTreeMap<Vec<u8>, BlindAdd>,
    pub requirements: Vec<Requirement>,
}

impl LateSteps {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.adds.is_empty() && self.requirements.is_empty()
    }

    /// Each with its key, which has its prefix.
    pub fn adds_within(&self, bounds: &Bounds) -> impl Iterator<Item = (&[u8], &BlindAdd)> {
        let range = (Included(&bounds.start[..]), Excluded(&bounds.end[..]));
        self.adds.range::<[u8], _>(range).map(|(key, add)| (&key[..], add))
    }

    /// Each with its key as the user has it.
    pub fn all_adds(&self) -> impl Iterator<Item = (&[u8], &BlindAdd)> {
        self.adds.iter().map(|(key, add)| (&key[PREFIX..], add))
    }
}
