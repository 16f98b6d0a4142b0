//! Searching for a serial order that explains every read and respects real time.
//!
//! This is Wing and Gong's search, and it is told nothing by the database. Two facts keep it short.
//! A number is written once, so no order can overwrite it before its readers have had their turn.
//! And so two orders of the same events can differ only in counters and in which slots are empty.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::history::{Event, History, SLOTS, Step, is_counter};

struct SerialState {
    slots: [Option<i64>; SLOTS],
    /// For each number, how many reads of it have yet to be placed.
    awaited: HashMap<i64, usize>,
    /// Of all that can differ between two orders of the same events.
    fingerprint: u64,
}

/// What it takes to undo an event.
#[derive(Default)]
struct Undo {
    writes: Vec<(usize, Option<i64>)>,
    reads: Vec<i64>,
}

fn fingerprint(slot: usize, value: Option<i64>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (slot, value.map(|value| if is_counter(slot) { value } else { 0 })).hash(&mut hasher);
    hasher.finish()
}

impl SerialState {
    fn new(histories: &[History]) -> Self {
        let mut awaited = HashMap::new();
        for step in histories.iter().flatten().flat_map(|event| &event.steps) {
            if let Step::Read(slot, Some(number)) = *step
                && !is_counter(slot)
            {
                *awaited.entry(number).or_default() += 1;
            }
        }
        Self { slots: [None; SLOTS], awaited, fingerprint: 0 }
    }

    fn set(&mut self, slot: usize, value: Option<i64>) -> Option<i64> {
        let old = std::mem::replace(&mut self.slots[slot], value);
        self.fingerprint ^= fingerprint(slot, old) ^ fingerprint(slot, value);
        old
    }

    /// False if that would leave a read unexplained.
    fn write(&mut self, slot: usize, value: Option<i64>, committed: bool, undo: &mut Undo) -> bool {
        let old = self.set(slot, value);
        undo.writes.push((slot, old));
        !committed || is_counter(slot) || old.is_none_or(|old| self.awaited.get(&old).is_none_or(|n| *n == 0))
    }

    fn step(&mut self, step: &Step, committed: bool, undo: &mut Undo) -> bool {
        match *step {
            Step::Read(slot, value) if self.slots[slot] != value => false,
            Step::Read(slot, value) => {
                if let Some(number) = value.filter(|_| !is_counter(slot)) {
                    self.awaited.entry(number).and_modify(|count| *count -= 1);
                    undo.reads.push(number);
                }
                true
            }
            Step::Contains(slot, found) => self.slots[slot].is_some() == found,
            Step::Write(slot, value) => self.write(slot, value, committed, undo),
            Step::Add { slot, amount, sum } => {
                self.slots[slot].unwrap_or(0) + amount == sum && self.write(slot, Some(sum), committed, undo)
            }
            Step::Clear(ref slots, count) => {
                let full: Vec<_> = slots.clone().filter(|&slot| self.slots[slot].is_some()).collect();
                count.is_none_or(|count| count == full.len() as u64)
                    && full.into_iter().all(|slot| self.write(slot, None, committed, undo))
            }
        }
    }

    /// Runs `event`, or names the step that cannot happen now.
    fn apply<'e>(&mut self, event: &'e Event) -> Result<Undo, &'e Step> {
        let mut undo = Undo::default();
        if let Some(step) = event.steps.iter().find(|step| !self.step(step, event.committed, &mut undo)) {
            self.revert(undo);
            return Err(step);
        }
        if !event.committed {
            self.revert(Undo { writes: std::mem::take(&mut undo.writes), reads: Vec::new() });
        }
        Ok(undo)
    }

    fn revert(&mut self, undo: Undo) {
        undo.writes.into_iter().rev().for_each(|(slot, old)| _ = self.set(slot, old));
        undo.reads.into_iter().for_each(|number| *self.awaited.entry(number).or_default() += 1);
    }
}

/// An event that has its place, and the clients whose events might have had it instead.
struct Choice {
    client: usize,
    undo: Undo,
    others: Vec<usize>,
}

/// The clients whose next event may come next, the most urgent last.
fn candidates(histories: &[History], placed: &[usize]) -> Vec<usize> {
    let next = |client: usize| histories[client].get(placed[client]);
    let deadline = (0..placed.len()).filter_map(next).map(|event| event.time.end).min();
    let mut clients: Vec<_> = (0..placed.len())
        .filter(|&client| next(client).is_some_and(|event| Some(event.time.start) <= deadline))
        .collect();
    clients.sort_by_key(|&client| {
        next(client).map(|event| (event.changes_nothing(), std::cmp::Reverse(event.time.end)))
    });
    clients
}

/// Finds an order, or says where the longest one that it found could go no further.
pub fn find_serial_order(histories: &[History]) -> Result<(), String> {
    let total = histories.iter().map(Vec::len).sum();
    let (mut state, mut placed) = (SerialState::new(histories), vec![0; histories.len()]);
    let (mut order, mut tried) = (Vec::<Choice>::new(), HashSet::new());
    let (mut longest, mut obstacles) = (0, Vec::new());
    let mut clients = candidates(histories, &placed);
    while order.len() < total {
        let Some(client) = clients.pop() else {
            let Some(last) = order.pop() else {
                return Err(format!("no serial order: after {longest} of {total} events, {obstacles:#?}"));
            };
            placed[last.client] -= 1;
            state.revert(last.undo);
            clients = last.others;
            continue;
        };
        let event = &histories[client][placed[client]];
        match state.apply(event) {
            Ok(undo) => {
                // An event that changes nothing can do no harm here, so no other need be tried.
                let others = if event.changes_nothing() { Vec::new() } else { clients };
                order.push(Choice { client, undo, others });
                placed[client] += 1;
                let is_new = tried.insert((placed.clone(), state.fingerprint));
                clients = if is_new { candidates(histories, &placed) } else { Vec::new() };
                if order.len() > longest {
                    (longest, obstacles) = (order.len(), Vec::new());
                }
            }
            Err(step) if order.len() == longest && obstacles.len() < placed.len() => {
                obstacles.push(format!("client {client}, event {}: {step:?} cannot be next", placed[client]));
            }
            Err(_) => {}
        }
    }
    Ok(())
}

fn event(time: std::ops::Range<u64>, steps: &[Step]) -> Event {
    Event { time, steps: steps.into(), committed: true }
}

#[test]
fn a_stale_read_is_explained_only_while_it_overlaps_the_write() {
    let with_read = |time| {
        find_serial_order(&[
            vec![event(10..20, &[Step::Write(0, Some(1))])],
            vec![event(time, &[Step::Read(0, None)])],
        ])
    };
    assert!(with_read(15..30).is_ok());
    assert!(with_read(21..30).is_err());
}

#[test]
fn write_skew_has_no_serial_order() {
    let skew = |read, write| vec![event(0..9, &[Step::Read(read, None), Step::Write(write, Some(7))])];
    assert!(find_serial_order(&[skew(0, 1), skew(2, 0)]).is_ok());
    assert!(find_serial_order(&[skew(0, 1), skew(1, 0)]).is_err());
}

#[test]
fn a_write_that_was_rolled_back_explains_no_read() {
    let rolled_back = Event { committed: false, ..event(0..9, &[Step::Write(0, Some(1))]) };
    assert!(find_serial_order(&[vec![rolled_back], vec![event(0..9, &[Step::Read(0, Some(1))])]]).is_err());
}
