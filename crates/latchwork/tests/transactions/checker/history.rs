//! What the clients did and saw, in terms of a row of slots that each hold a number or nothing.

use std::ops::Range;
use std::path::Path;

use zerocopy::{FromBytes, IntoBytes};

pub const SLOTS: usize = 240;

/// Whether `slot` is added to. In every other slot, no number is ever written twice.
pub fn is_counter(slot: usize) -> bool {
    slot % 16 == 3
}

#[derive(Clone, Debug)]
pub enum Step {
    Read(usize, Option<i64>),
    Contains(usize, bool),
    Write(usize, Option<i64>),
    Add {
        slot: usize,
        amount: i64,
        sum: i64,
    },
    /// With how many were deleted, if the call tells.
    Clear(Range<usize>, Option<u64>),
}

/// A transaction, a snapshot or a single call, which must seem to happen at one moment of `time`.
#[derive(Clone, Debug)]
pub struct Event {
    pub time: Range<u64>,
    pub steps: Vec<Step>,
    /// Whether anyone else may see its writes.
    pub committed: bool,
}

impl Event {
    pub fn changes_nothing(&self) -> bool {
        !self.committed || self.steps.iter().all(|step| matches!(step, Step::Read(..) | Step::Contains(..)))
    }
}

/// One client's events, in the order in which they began.
pub type History = Vec<Event>;

/// A clock that all processes share.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Step {
    fn to_words(&self) -> [i64; 4] {
        match *self {
            Self::Read(slot, value) => [0, slot as i64, value.unwrap_or(-1), 0],
            Self::Contains(slot, found) => [1, slot as i64, found.into(), 0],
            Self::Write(slot, value) => [2, slot as i64, value.unwrap_or(-1), 0],
            Self::Add { slot, amount, sum } => [3, slot as i64, amount, sum],
            Self::Clear(ref slots, count) => {
                [4, slots.start as i64, slots.end as i64, count.map_or(-1, |count| count as i64)]
            }
        }
    }

    fn from_words([kind, slot, first, second]: [i64; 4]) -> Self {
        let (slot, value) = (slot as usize, (first >= 0).then_some(first));
        match kind {
            0 => Self::Read(slot, value),
            1 => Self::Contains(slot, first == 1),
            2 => Self::Write(slot, value),
            3 => Self::Add { slot, amount: first, sum: second },
            _ => Self::Clear(slot..first as usize, second.try_into().ok()),
        }
    }
}

pub fn save(history: &History, path: &Path) {
    let mut rows = Vec::new();
    for Event { time, steps, committed } in history {
        rows.push([time.start as i64, time.end as i64, (*committed).into(), steps.len() as i64]);
        rows.extend(steps.iter().map(Step::to_words));
    }
    std::fs::write(path, rows.as_bytes()).unwrap();
}

pub fn load(path: &Path) -> History {
    let bytes = std::fs::read(path).unwrap();
    let mut rows = bytes.chunks(32).map(|row| <[i64; 4]>::read_from_bytes(row).unwrap());
    let mut history = Vec::new();
    while let Some([start, end, committed, count]) = rows.next() {
        let steps = rows.by_ref().take(count as usize).map(Step::from_words).collect();
        history.push(Event { time: start as u64..end as u64, steps, committed: committed == 1 });
    }
    history
}
