//! One atomic word of a checker's.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, SeqCst};

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Load,
    /// A load that is never stale, like the kernel's of a futex word.
    Newest,
    Store(u64),
    Swap(u64),
    Add(u64),
    Sub(u64),
    And(u64),
    Or(u64),
    Xor(u64),
    Max(u64),
    Min(u64),
    Exchange {
        old: u64,
        new: u64,
        failure: Ordering,
    },
}

impl Operation {
    /// Whether it stored a value, having found `found`.
    pub fn wrote(self, found: u64) -> bool {
        match self {
            Self::Load | Self::Newest => false,
            Self::Exchange { old, .. } => old == found,
            _ => true,
        }
    }
}

pub enum Word {
    Loom {
        atomic: loom::sync::atomic::AtomicU64,
        ends_in_seq_cst: Cell<bool>,
    },
    /// Shuttle only chooses who runs, so this needs no more than a value.
    Shuttle(AtomicU64),
}

macro_rules! perform {
    ($atomic:expr, $operation:expr, $order:expr) => {{
        let (atomic, order) = ($atomic, $order);
        let exchange = |old, new, failure| {
            atomic.compare_exchange(old, new, order, failure).unwrap_or_else(|found| found)
        };
        match $operation {
            Operation::Load => atomic.load(order),
            // Whether or not it succeeds, this changes nothing.
            Operation::Newest => exchange(u64::MAX, u64::MAX, order),
            Operation::Store(value) => {
                atomic.store(value, order);
                value
            }
            Operation::Swap(value) => atomic.swap(value, order),
            Operation::Add(value) => atomic.fetch_add(value, order),
            Operation::Sub(value) => atomic.fetch_sub(value, order),
            Operation::And(value) => atomic.fetch_and(value, order),
            Operation::Or(value) => atomic.fetch_or(value, order),
            Operation::Xor(value) => atomic.fetch_xor(value, order),
            Operation::Max(value) => atomic.fetch_max(value, order),
            Operation::Min(value) => atomic.fetch_min(value, order),
            Operation::Exchange { old, new, failure } => exchange(old, new, failure),
        }
    }};
}

impl Word {
    pub fn loom(value: u64) -> Self {
        Self::Loom { atomic: loom::sync::atomic::AtomicU64::new(value), ends_in_seq_cst: Cell::new(false) }
    }

    pub fn shuttle(value: u64) -> Self {
        Self::Shuttle(AtomicU64::new(value))
    }

    /// Returns the value that was found. Loom may run other threads first, but not after.
    pub fn apply(&self, operation: Operation, order: Ordering) -> u64 {
        let (atomic, ends_in_seq_cst) = match self {
            Self::Shuttle(atomic) => return perform!(atomic, operation, order),
            Self::Loom { atomic, ends_in_seq_cst } => (atomic, ends_in_seq_cst),
        };
        // Loom would let a `SeqCst` load miss a `SeqCst` store that came before it.
        let must_be_fresh =
            || matches!((operation, order), (Operation::Load, SeqCst)) && ends_in_seq_cst.get();
        let found = (!must_be_fresh()).then(|| perform!(atomic, operation, order));
        let Some(found) = found.filter(|_| !must_be_fresh()) else {
            return perform!(atomic, Operation::Newest, order);
        };
        if operation.wrote(found) {
            ends_in_seq_cst.set(order == SeqCst);
        }
        found
    }
}
