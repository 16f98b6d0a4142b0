//! What the rows under a prefix are for. The prefix's first byte tells.

use std::hash::Hasher;

use super::keys::PREFIX;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Debug)]
pub enum Kind {
    Table,
    Queue,
    Cache,
    /// The row that makes the database a replica. Feeds wait on this prefix.
    History,
    /// The one line in which all locks are held and awaited.
    Locks,
    /// The index of the deadlines in all tables.
    Deadlines,
}

/// Tables have the prefixes from 1 to this.
pub const LAST_TABLE: u64 = 1 << 63;
/// The one row of the locks that outlasts their holders: the bound on fencing numbers.
pub const CEILING: &[u8] = &[u8::MAX];
const FIRST_BYTE_SHIFT: u32 = 56;
const FIRST_BYTES: [(Kind, u64); 5] = [
    (Kind::Queue, 0x90),
    (Kind::Cache, 0xa0),
    (Kind::History, 0xfc),
    (Kind::Locks, 0xfd),
    (Kind::Deadlines, 0xfe),
];

impl Kind {
    /// Those of which there are any number, each with its name in the catalog. No two have one name.
    pub const NAMED: [Self; 3] = [Self::Table, Self::Queue, Self::Cache];

    #[inline]
    pub fn of(prefix: u64) -> Option<Self> {
        if prefix <= LAST_TABLE {
            return Some(Self::Table);
        }
        FIRST_BYTES.iter().find(|(_, byte)| *byte == prefix >> FIRST_BYTE_SHIFT).map(|(kind, _)| *kind)
    }

    /// Of a key that has its prefix.
    pub fn of_key(key: &[u8]) -> Option<Self> {
        Self::of(u64::from_be_bytes(*key.first_chunk::<PREFIX>()?))
    }

    pub fn is_named(self) -> bool {
        Self::NAMED.contains(&self)
    }

    /// The prefix of the one called `name`. The key of the hash is the database's secret `identity`.
    pub fn prefix(self, identity: u64, name: &str) -> u64 {
        let mut hasher = siphasher::sip::SipHasher13::new_with_keys(identity, 0);
        hasher.write(name.as_bytes());
        match FIRST_BYTES.iter().find(|(kind, _)| *kind == self) {
            None => (hasher.finish() >> 1) + 1,
            Some((_, byte)) if self.is_named() => {
                byte << FIRST_BYTE_SHIFT | hasher.finish() >> (u64::BITS - FIRST_BYTE_SHIFT)
            }
            Some((_, byte)) => byte << FIRST_BYTE_SHIFT,
        }
    }

    /// The first and the last.
    pub fn prefixes(self) -> [u64; 2] {
        match FIRST_BYTES.iter().find(|(kind, _)| *kind == self) {
            None => [1, LAST_TABLE],
            Some((_, byte)) => [byte << FIRST_BYTE_SHIFT, ((byte + 1) << FIRST_BYTE_SHIFT) - 1],
        }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Queue => "queue",
            Self::Cache => "cache",
            Self::History => "history",
            Self::Locks => "lock",
            Self::Deadlines => "index of deadlines",
        }
    }
}
