//! The rows of a cache. Numbers in keys are big-endian.
//!
//! ```text
//! b                          ->  the bound u64
//! d, deadline, number        ->  nothing    for each entry that expires
//! e, key                     ->  the value, then the entry's number u64; the row has the entry's deadline
//! h, SHA-256 of a long key   ->  the same
//! o, number                  ->  Slot, then the entry's key; entries are numbered as they come
//! s                          ->  State
//! ```

use std::ops::RangeFrom;

use arrayvec::ArrayVec;
use sha2::{Digest, Sha256};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::structures::rows::{damaged, parse};
use crate::tree::Deadline;
use crate::{Result, Snapshot, Table};

pub const BOUND: &[u8] = b"b";
pub const DEADLINES: &[u8] = b"d";
pub const SHORT_KEYS: &[u8] = b"e";
pub const LONG_KEYS: &[u8] = b"h";
pub const ORDER: &[u8] = b"o";
pub const STATE: &[u8] = b"s";
/// All but the bound.
pub const CONTENTS: RangeFrom<&[u8]> = DEADLINES..;

const DEFAULT_BOUND: u64 = 64 << 20;
const LONGEST_SHORT_KEY: usize = 127;
pub const NUMBER_SIZE: usize = size_of::<u64>();
/// What an entry is charged besides its key and its value: about what its rows take.
pub const ENTRY_OVERHEAD: u64 = 64;

pub type EntryKey = ArrayVec<u8, { 1 + LONGEST_SHORT_KEY }>;

pub fn entry_key(key: &[u8]) -> EntryKey {
    let mut entry = EntryKey::new();
    let mut add = |bytes: &[u8]| entry.try_extend_from_slice(bytes).expect("a key or its hash fits");
    if key.len() <= LONGEST_SHORT_KEY {
        add(SHORT_KEYS);
        add(key);
    } else {
        add(LONG_KEYS);
        add(&Sha256::digest(key));
    }
    entry
}

/// What the entry with this key counts for against the bound.
pub fn size_of_entry(entry_key: &[u8], value_len: usize) -> u64 {
    (entry_key.len() + value_len) as u64 + ENTRY_OVERHEAD
}

/// Takes the number off the end of an entry's row, and leaves its value.
pub fn split_number(rows: &Table, stored: &mut Vec<u8>) -> Result<u64> {
    let number = stored.last_chunk().copied().ok_or_else(|| damaged(rows, "has an entry with no number"))?;
    stored.truncate(stored.len() - NUMBER_SIZE);
    Ok(u64::from_le_bytes(number))
}

pub fn order_key(number: u64) -> [u8; 1 + NUMBER_SIZE] {
    let mut key = [ORDER[0]; _];
    key[1..].copy_from_slice(&number.to_be_bytes());
    key
}

/// An entry as its row in the order describes it.
pub struct Entry {
    pub number: u64,
    pub size: u64,
    pub deadline: Deadline,
    pub key: EntryKey,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    size: U64,
    deadline: U64,
}

impl Entry {
    pub fn parse(rows: &Table, order_key: &[u8], value: &[u8]) -> Result<Self> {
        let parts = || {
            let number = u64::from_be_bytes(order_key.strip_prefix(ORDER)?.try_into().ok()?);
            let (Slot { size, deadline }, key) = Slot::read_from_prefix(value).ok()?;
            Some(Self {
                number,
                size: size.get(),
                deadline: Deadline(deadline.get()),
                key: key.try_into().ok()?,
            })
        };
        parts().ok_or_else(|| damaged(rows, "has a malformed row in its order"))
    }

    /// The entry with this number, which exists.
    pub fn read(snapshot: &Snapshot, rows: &Table, number: u64) -> Result<Self> {
        let key = order_key(number);
        let value =
            snapshot.get(rows, key)?.ok_or_else(|| damaged(rows, "has an entry that is not in its order"))?;
        Self::parse(rows, &key, &value)
    }

    pub fn order_value(&self) -> Vec<u8> {
        [Slot { size: self.size.into(), deadline: self.deadline.0.into() }.as_bytes(), &self.key].concat()
    }

    /// `None` if it never expires.
    pub fn deadline_key(&self) -> Option<Vec<u8>> {
        let key = || [DEADLINES, &self.deadline.0.to_be_bytes(), &self.number.to_be_bytes()].concat();
        (self.deadline != Deadline::NEVER).then(key)
    }
}

/// The deadline and the entry's number in the key of such a row.
pub fn parse_deadline_key(rows: &Table, key: &[u8]) -> Result<(Deadline, u64)> {
    let both = u128::from_be_bytes(parse(rows, &key[DEADLINES.len()..])?);
    Ok((Deadline((both >> u64::BITS) as u64), both as u64))
}

#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct State {
    /// The sum of the entries' sizes.
    pub used: U64,
    pub entries: U64,
    pub next_number: U64,
    /// The number from which the search for a victim goes on.
    pub hand: U64,
    /// The sum of the sizes of all that have been evicted, by which the age of a ghost is told.
    pub evicted: U64,
    /// No entry has an earlier deadline.
    pub first_deadline: U64,
}

impl State {
    pub fn read(snapshot: &Snapshot, rows: &Table) -> Result<Self> {
        snapshot.get(rows, STATE)?.map_or(Ok(Self::default()), |bytes| parse(rows, &bytes))
    }
}

pub fn read_bound(snapshot: &Snapshot, rows: &Table) -> Result<u64> {
    snapshot.get(rows, BOUND)?.map_or(Ok(DEFAULT_BOUND), |bytes| parse(rows, &bytes).map(u64::from_le_bytes))
}
