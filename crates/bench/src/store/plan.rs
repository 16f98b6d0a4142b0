//! The mixes of operations, and which operation each client makes at each step.

use crate::random::{Zipf, below, draw, mix};

/// A mix of operations. The percentages are the share of writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mix {
    /// Point reads and blind writes.
    GetPut(u64),
    /// Point reads and read-modify-write transactions.
    GetUpdate(u64),
    /// Blind writes of so many keys in one commit.
    Batch(u64),
    /// Moves an amount between two keys.
    Transfer,
    /// Adds one to a single key, with the store's best means.
    Add,
    /// Adds one to a single key, in a read-modify-write transaction.
    UpdateOne,
    /// YCSB E: 5% inserts, and scans of 1 to 100 rows.
    ShortScans,
}

/// One operation, on keys given by their index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Get(u64),
    Put(u64),
    /// Its keys are those of `Plan::batch`.
    Batch {
        seed: u64,
        rows: u64,
    },
    Update(u64),
    Transfer {
        from: u64,
        to: u64,
        amount: i64,
    },
    Add,
    Scan {
        from: u64,
        rows: usize,
    },
}

/// One operation in this many is an insert, in the mix that inserts.
const INSERT_EVERY: u64 = 20;

#[derive(Clone, Copy)]
pub struct Plan {
    pub mix: Mix,
    /// How many keys were loaded: at least 2.
    pub keys: u64,
    zipf: Option<Zipf>,
}

impl Plan {
    pub fn new(mix: Mix, keys: u64, zipfian: bool) -> Self {
        Self { mix, keys, zipf: zipfian.then(|| Zipf::new(keys)) }
    }

    #[inline]
    fn pick(&self, random: u64) -> u64 {
        self.zipf.as_ref().map_or_else(|| below(random, self.keys), |zipf| zipf.rank(random))
    }

    #[inline]
    pub fn operation(&self, stamp: u64, client: usize, number: u64) -> Operation {
        let random = draw(stamp, client, number);
        let (index, other) = (self.pick(random), mix(random));
        match self.mix {
            Mix::GetPut(writes) if below(other, 100) < writes => Operation::Put(index),
            Mix::GetUpdate(writes) if below(other, 100) < writes => Operation::Update(index),
            Mix::GetPut(_) | Mix::GetUpdate(_) => Operation::Get(index),
            Mix::Transfer => Operation::Transfer {
                from: index,
                to: (index + 1 + below(other, self.keys - 1)) % self.keys,
                amount: 1 + (other % 100) as i64,
            },
            Mix::Batch(rows) => Operation::Batch { seed: random, rows },
            Mix::Add => Operation::Add,
            Mix::UpdateOne => Operation::Update(0),
            Mix::ShortScans if (number + 1).is_multiple_of(INSERT_EVERY) => {
                // The top bit keeps new keys apart from loaded ones.
                Operation::Put(draw(!stamp, client, number) | 1 << 63)
            }
            Mix::ShortScans => Operation::Scan { from: index, rows: 1 + below(other, 100) as usize },
        }
    }

    /// The indexes of a batch's keys, which may repeat.
    pub fn batch(&self, seed: u64, rows: u64) -> impl Iterator<Item = u64> {
        (0..rows).map(move |row| self.pick(draw(seed, 0, row)))
    }

    pub fn only_reads(&self) -> bool {
        matches!(self.mix, Mix::GetPut(0) | Mix::GetUpdate(0))
    }
}
