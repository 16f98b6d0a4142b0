//! A client that does random things to a database, and records what it saw.

use std::ops::{Bound, Range};

use fastrand::Rng;
use latchwork::{Db, Durability, Error, Iter, Snapshot, Table, Transaction};

use super::history::{Event, History, SLOTS, Step, is_counter, now};

type Bounds = (Bound<Vec<u8>>, Bound<Vec<u8>>);

const TABLES: usize = 2;
const KEYS: usize = SLOTS / TABLES;

/// How slots and numbers become keys and values, and how often each thing is done. A seed has one.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    key_padding: usize,
    usual_value: usize,
    longest_value: usize,
    /// Of ten keys, how many are among the few hot ones.
    hot: u8,
    /// With no snapshot open, commits overwrite in place. Of ten steps, how many are single calls.
    single_calls: u8,
    keeps_snapshots: bool,
}

impl Mix {
    pub fn of(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            key_padding: [0, 12, 300, 1990][seed as usize % 4],
            usual_value: [20, 300, 1500][rng.usize(..3)],
            longest_value: [2500, 20_000, 120_000][rng.usize(..3)],
            hot: [1, 3, 7][rng.usize(..3)],
            single_calls: [3, 6, 9][rng.usize(..3)],
            keeps_snapshots: rng.bool(),
        }
    }

    /// Groups of eight keys share their padding, so that fences are long and prefixes vary.
    fn key(self, index: usize) -> Vec<u8> {
        [&[index as u8 / 8][..], &vec![b'p'; self.key_padding], &[index as u8]].concat()
    }

    fn value(self, slot: usize, number: i64) -> Vec<u8> {
        let mut value = number.to_string().into_bytes();
        if !is_counter(slot) {
            let mut rng = Rng::with_seed(number as u64);
            let most = if rng.u8(..16) == 0 { self.longest_value } else { self.usual_value };
            value.push(b' ');
            value.extend(rng.u64(..).to_le_bytes().repeat(rng.usize(..most) / 8));
        }
        value
    }

    fn number(self, slot: usize, value: &[u8]) -> i64 {
        let digits = value.split(|&byte| byte == b' ').next().unwrap();
        let number = str::from_utf8(digits).unwrap().parse().unwrap();
        assert!(value == self.value(slot, number), "slot {slot} holds a damaged {number}");
        number
    }
}

pub struct Client {
    db: Db,
    tables: [Table; TABLES],
    mix: Mix,
    rng: Rng,
    last_number: i64,
    history: History,
    /// Each with its event, which gathers its reads.
    snapshots: Vec<(Snapshot, usize)>,
}

impl Client {
    pub fn new(db: &Db, seed: u64, id: usize) -> Self {
        Self {
            db: db.clone(),
            tables: ["a", "b"].map(|name| db.table(name).unwrap()),
            mix: Mix::of(seed),
            rng: Rng::with_seed(seed.wrapping_mul(1000).wrapping_add(id as u64)),
            last_number: (id as i64 + 1) * 1_000_000_000,
            history: Vec::new(),
            snapshots: Vec::new(),
        }
    }

    pub fn run(mut self, events: usize) -> History {
        while self.history.len() < events {
            match self.rng.u8(..10) {
                _ if self.rng.u8(..10) < self.mix.single_calls => self.single_call(),
                0..3 => self.begin_and_end(),
                3..8 => self.transact(),
                _ => self.use_snapshot(),
            }
            if self.rng.u16(..500) == 0 {
                self.db.reclaim().unwrap();
            }
        }
        self.history
    }

    /// One event that reads every slot.
    pub fn read_everything(mut self) -> History {
        let (start, snapshot, mut steps) = (now(), self.db.snapshot().unwrap(), Vec::new());
        for first in (0..SLOTS).step_by(KEYS) {
            self.scan(snapshot.iter(&self.table(first)), first..first + KEYS, usize::MAX, &mut steps);
        }
        vec![Event { time: start..now(), steps, committed: false }]
    }

    fn table(&self, slot: usize) -> Table {
        self.tables[slot / KEYS].clone()
    }

    fn slot(&mut self) -> (usize, Table, Vec<u8>) {
        let index =
            if self.rng.u8(..10) < self.mix.hot { self.rng.usize(..5) } else { self.rng.usize(..KEYS) };
        let slot = self.rng.usize(..TABLES) * KEYS + index;
        (slot, self.table(slot), self.mix.key(index))
    }

    fn slots(&mut self) -> (Range<usize>, Table, Bounds) {
        let (slot, table, _) = self.slot();
        let (base, start, longest) = (slot / KEYS * KEYS, slot % KEYS, [3, 12, KEYS][self.rng.usize(..3)]);
        let end = (start + self.rng.usize(..=longest)).min(KEYS);
        let from = match start {
            0 => Bound::Unbounded,
            _ if self.rng.bool() => Bound::Excluded(self.mix.key(start - 1)),
            _ => Bound::Included(self.mix.key(start)),
        };
        let to = match end {
            KEYS => Bound::Unbounded,
            1.. if self.rng.bool() => Bound::Included(self.mix.key(end - 1)),
            _ => Bound::Excluded(self.mix.key(end)),
        };
        (base + start..base + end, table, (from, to))
    }

    fn fresh_value(&mut self, slot: usize) -> (Step, Vec<u8>) {
        self.last_number += 1000;
        (Step::Write(slot, Some(self.last_number)), self.mix.value(slot, self.last_number))
    }

    fn read(&self, slot: usize, value: Option<Vec<u8>>) -> Step {
        Step::Read(slot, value.map(|value| self.mix.number(slot, &value)))
    }

    /// Takes up to `most` entries from one end or both. Each slot passed over was read as empty.
    fn scan(&mut self, mut entries: Iter, mut slots: Range<usize>, most: usize, steps: &mut Vec<Step>) {
        let (base, backwards) = (slots.start / KEYS * KEYS, self.rng.u8(..3));
        for _ in 0..most {
            let backward = self.rng.u8(..2) < backwards;
            let Some(entry) = (if backward { entries.next_back() } else { entries.next() }) else {
                return steps.extend(slots.map(|slot| Step::Read(slot, None)));
            };
            let (key, value) = entry.unwrap();
            let slot = base + usize::from(*key.last().unwrap());
            assert!(key == self.mix.key(slot - base) && slots.contains(&slot), "{slot} is not in {slots:?}");
            let passed;
            (passed, slots) = match backward {
                true => (slot + 1..slots.end, slots.start..slot),
                false => (slots.start..slot, slot + 1..slots.end),
            };
            steps.extend(passed.map(|slot| Step::Read(slot, None)));
            steps.push(self.read(slot, Some(value)));
        }
    }

    fn scan_some(&mut self, entries: Iter, slots: Range<usize>, steps: &mut Vec<Step>) {
        let most = [1, 4, usize::MAX][self.rng.usize(..3)];
        self.scan(entries, slots, most, steps);
    }

    fn durability(&mut self) -> Durability {
        if self.rng.u8(..40) == 0 { Durability::Durable } else { Durability::Relaxed }
    }

    fn single_call(&mut self) {
        let (slot, table, key) = self.slot();
        let (table, start, mut steps) = (table.with_durability(self.durability()), now(), Vec::new());
        match self.rng.u16(..1000) {
            0..3 => {
                self.db.drop_table(table.name()).unwrap();
                steps.push(Step::Clear(slot / KEYS * KEYS..(slot / KEYS + 1) * KEYS, None));
            }
            3..16 => {
                let (slots, table, keys) = self.slots();
                steps.push(Step::Clear(slots, Some(table.delete_range(keys).unwrap())));
            }
            16..40 => {
                let (slots, table, keys) = self.slots();
                self.scan_some(table.range(keys), slots, &mut steps);
            }
            40..70 => steps.push(Step::Contains(slot, table.contains_key(key).unwrap())),
            70..350 => steps.push(self.read(slot, table.get(key).unwrap())),
            350..480 => {
                table.delete(key).unwrap();
                steps.push(Step::Write(slot, None));
            }
            480..900 if is_counter(slot) => {
                let amount = self.rng.i64(1..100);
                steps.push(Step::Add { slot, amount, sum: table.add(key, amount).unwrap() });
            }
            _ => {
                let (step, value) = self.fresh_value(slot);
                table.put(key, value).unwrap();
                steps.push(step);
            }
        }
        self.history.push(Event { time: start..now(), steps, committed: true });
    }

    /// Does random things in a transaction. A few write more leaves than one step can.
    fn work(&mut self, transaction: &mut Transaction) -> Vec<Step> {
        transaction.set_durability(self.durability());
        let (mut steps, is_bulk) = (Vec::new(), self.rng.u8(..25) == 0);
        for _ in 0..if is_bulk { 60 } else { self.rng.usize(1..7) } {
            let (slot, table, key) = self.slot();
            match self.rng.u8(if is_bulk { 42..100 } else { 0..100 }) {
                0..12 => {
                    let (slots, table, keys) = self.slots();
                    self.scan_some(transaction.range(&table, keys), slots, &mut steps);
                }
                12 => {
                    let (slots, table, keys) = self.slots();
                    steps.push(Step::Clear(slots, Some(transaction.delete_range(&table, keys).unwrap())));
                }
                13..17 => steps.push(Step::Contains(slot, transaction.contains_key(&table, key).unwrap())),
                17..45 => steps.push(self.read(slot, transaction.get(&table, key).unwrap())),
                45..57 => {
                    transaction.delete(&table, key).unwrap();
                    steps.push(Step::Write(slot, None));
                }
                _ => {
                    let (step, value) = self.fresh_value(slot);
                    transaction.put(&table, key, value).unwrap();
                    steps.push(step);
                }
            }
        }
        // With few cores, transactions would otherwise seldom overlap.
        if self.rng.u8(..4) == 0 {
            std::thread::yield_now();
        }
        steps
    }

    fn begin_and_end(&mut self) {
        let (start, mut transaction, begun) = (now(), self.db.begin().unwrap(), now());
        let steps = self.work(&mut transaction);
        let committed = self.rng.u8(..8) > 0
            && match transaction.commit() {
                Err(Error::Conflict) => false,
                other => other.map(|()| true).unwrap(),
            };
        self.history.push(Event { time: start..if committed { now() } else { begun }, steps, committed });
    }

    /// An attempt that conflicts must have seen a state of the database too.
    fn transact(&mut self) {
        let (db, mut start) = (self.db.clone(), now());
        let attempt = |transaction: &mut Transaction| {
            let (time, steps) = (start..now(), self.work(transaction));
            self.history.push(Event { time, steps, committed: false });
            start = now();
            Ok::<_, Error>(())
        };
        db.transact(attempt).unwrap();
        let last = self.history.last_mut().unwrap();
        (last.time.end, last.committed) = (now(), true);
    }

    fn use_snapshot(&mut self) {
        if self.snapshots.is_empty() || self.snapshots.len() < 4 && self.rng.u8(..4) == 0 {
            let (start, snapshot) = (now(), self.db.snapshot().unwrap());
            self.snapshots.push((snapshot, self.history.len()));
            self.history.push(Event { time: start..now(), steps: Vec::new(), committed: false });
        }
        let (snapshot, event) = self.snapshots.swap_remove(self.rng.usize(..self.snapshots.len()));
        let ((slot, table, key), mut steps) = (self.slot(), Vec::new());
        steps.push(self.read(slot, snapshot.get(&table, key).unwrap()));
        let (slots, table, keys) = self.slots();
        self.scan_some(snapshot.range(&table, keys), slots, &mut steps);
        self.history[event].steps.extend(steps);
        if self.mix.keeps_snapshots && self.rng.u8(..6) > 0 {
            self.snapshots.push((snapshot, event));
        }
    }
}
