//! The keys and values of the store workloads.
//!
//! A value says who wrote it, so that a run can be verified without a look at the data before it:
//!
//! ```text
//! 0        8        16       24       32       40              100
//! | index  | stamp  | client | number | amount | noise         |
//! ```

use crate::random::{fill, mix};

pub const KEY_SIZE: usize = 16;
pub const VALUE_SIZE: usize = 100;

pub type Key = [u8; KEY_SIZE];
pub type Value = [u8; VALUE_SIZE];

/// The key with this index. Consecutive indexes land all over the key space.
#[inline]
pub fn key(index: u64) -> Key {
    (u128::from(mix(index)) << 64 | u128::from(mix(!index))).to_be_bytes()
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fields {
    /// The index of the key that the value belongs under.
    pub index: u64,
    /// The run, client and operation that wrote it. Loading writes zeros.
    pub stamp: u64,
    pub client: u64,
    pub number: u64,
    /// What this run's transactions have added up. Under another stamp it counts as 0.
    pub amount: i64,
}

impl Fields {
    #[inline]
    pub fn encode(self) -> Value {
        let mut value = [0; VALUE_SIZE];
        let words = [self.index, self.stamp, self.client, self.number, self.amount as u64];
        for (to, word) in value.chunks_exact_mut(8).zip(words) {
            to.copy_from_slice(&word.to_le_bytes());
        }
        fill(&mut value[40..], mix(self.index) ^ self.number);
        value
    }

    #[inline]
    pub fn decode(value: &[u8]) -> Option<Self> {
        let (words, _) = <&Value>::try_from(value).ok()?.as_chunks::<8>();
        let word = |at: usize| u64::from_le_bytes(words[at]);
        Some(Self {
            index: word(0),
            stamp: word(1),
            client: word(2),
            number: word(3),
            amount: word(4) as i64,
        })
    }

    pub fn amount_in(self, stamp: u64) -> i64 {
        if self.stamp == stamp { self.amount } else { 0 }
    }
}

/// Adds `amount` to a stored value, or gives nothing if it is not one of ours.
#[inline]
pub fn added(value: &[u8], stamp: u64, amount: i64) -> Option<Value> {
    let old = Fields::decode(value)?;
    Some(Fields { stamp, amount: old.amount_in(stamp) + amount, ..old }.encode())
}
