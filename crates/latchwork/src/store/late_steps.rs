//! The steps of a transaction that wait until its commit, and then read the database as it is by then. If what they
//! read changes, only they are taken again, so they never make the transaction conflict.

use std::collections::BTreeMap;

use super::Table;
use super::keys::PREFIX;

/// A sum that is yet to be added to a counter.
#[derive(Clone)]
pub struct BlindAdd {
    /// Its time to live is that of a counter which this makes.
    pub table: Table,
    pub amount: i64,
}

#[derive(Clone, Default)]
pub struct LateSteps {
    /// By key, with its prefix. The transaction has written none of these.
    pub adds: BTreeMap<Vec<u8>, BlindAdd>,
    /// The keys, with their prefixes, of the claims on jobs that must still hold.
    pub claims: Vec<Vec<u8>>,
}

impl LateSteps {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.adds.is_empty() && self.claims.is_empty()
    }

    /// Each with its key as the user has it.
    pub fn all_adds(&self) -> impl Iterator<Item = (&[u8], &BlindAdd)> {
        self.adds.iter().map(|(key, add)| (&key[PREFIX..], add))
    }
}
