//! An estimate of how the log's reservation fares on more cores than we have, by simulating its cache lines.
//!
//! Each core works, takes one of the lanes, reserves, copies its record in, and releases the lane. The model:
//! 1. The counter's line serves one request at a time, in order, and each takes one transfer.
//! 2. A load needs a copy of the line. A swap or an add needs the only copy, even if the swap then fails.
//! 3. Taking a lane costs a transfer, and the copy two. Cores that find no lane queue for one, and lose no more time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use latchwork_bench::random::{below, draw};

/// As in the log.
const LANES: usize = 16;
/// In nanoseconds, like all times here: the log's 128 pauses after a first loss, and 256 after each later one.
const BACK_OFFS: [u64; 2] = [2560, 5120];
/// What a `Relaxed` put does outside its lane, on average.
const WORK: u64 = 1000;
const SIMULATED: u64 = 20_000_000;

pub const CORES: [usize; 6] = [2, 8, 16, 32, 64, 128];
/// Within one die, and between sockets.
pub const TRANSFERS: [u64; 2] = [30, 100];

#[derive(Clone, Copy, PartialEq)]
pub enum Reservation {
    Swap,
    SwapWithoutBackOff,
    Add,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    TakeLane,
    Load { losses: usize },
    Swap { losses: usize, expected: u64 },
    ReleaseLane,
}

#[derive(Default)]
struct Counter {
    value: u64,
    /// A bit for each core that has a copy.
    copies: u128,
    busy_until: u64,
}

impl Counter {
    /// Returns when `core` has the line.
    fn fetch(&mut self, core: usize, to_write: bool, now: u64, transfer: u64) -> u64 {
        let wanted = if to_write { 1 << core } else { self.copies | 1 << core };
        if std::mem::replace(&mut self.copies, wanted) == wanted {
            return now;
        }
        self.busy_until = self.busy_until.max(now) + transfer;
        self.busy_until
    }
}

/// Records a second.
pub fn rate(reservation: Reservation, cores: usize, transfer: u64) -> f64 {
    let work = |core, number| WORK / 2 + below(draw(0, core, number), WORK);
    let mut events =
        BinaryHeap::from_iter((0..cores).map(|core| Reverse((work(core, 0), core, Step::TakeLane))));
    let (mut counter, mut free_lanes, mut queue) = (Counter::default(), LANES, VecDeque::new());
    while let Some(Reverse((now, core, step))) = events.pop().filter(|Reverse((now, ..))| *now < SIMULATED) {
        let (time, next) = match step {
            Step::TakeLane if free_lanes == 0 => {
                queue.push_back(core);
                continue;
            }
            Step::TakeLane => {
                free_lanes -= 1;
                (now + transfer, Step::Load { losses: 0 })
            }
            Step::Load { losses } => {
                let time = if reservation == Reservation::Add {
                    now
                } else {
                    counter.fetch(core, false, now, transfer)
                };
                (time, Step::Swap { losses, expected: counter.value })
            }
            Step::Swap { losses, expected } => {
                let time = counter.fetch(core, true, now, transfer);
                if reservation == Reservation::Add || counter.value == expected {
                    counter.value += 1;
                    (time + 2 * transfer, Step::ReleaseLane)
                } else {
                    let back_off =
                        if reservation == Reservation::Swap { BACK_OFFS[losses.min(1)] } else { 0 };
                    (time + back_off, Step::Load { losses: losses + 1 })
                }
            }
            Step::ReleaseLane => {
                free_lanes += 1;
                events.extend(queue.pop_front().map(|waiter| Reverse((now, waiter, Step::TakeLane))));
                (now + work(core, counter.value), Step::TakeLane)
            }
        };
        events.push(Reverse((time, core, next)));
    }
    counter.value as f64 / (SIMULATED as f64 / 1e9)
}
