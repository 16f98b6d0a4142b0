//! The store workloads, written once against an interface that latchwork and each peer fill.

pub mod audit;
pub mod chaos;
pub mod data;
pub mod ours;
pub mod plan;

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};

use super::harness::{Board, Client, LONGEST_SYNC, Measurement, Workload, now};
use super::random::{below, draw};
use crate::verify;
use data::{Fields, Key, Value, key};
use plan::{Operation, Plan};

/// Rows in each commit of a load.
pub const BATCH: usize = 10_000;
/// The key of `Mix::Add`, in a table apart from the loaded keys where the store has tables.
pub const HOT_KEY: &Key = b"one very hot key";

/// How to open a store. Every engine gets the same.
#[derive(Clone)]
pub struct Settings {
    pub path: PathBuf,
    /// A directory in memory, for an engine that lets its shared regions be placed.
    pub memory: PathBuf,
    pub durable: bool,
    /// `None` leaves latchwork its default, which the peers then match.
    pub cache_size: Option<usize>,
    /// Whether `Session::update` will be called.
    pub transactions: bool,
    /// Whether this process is the first to open the store and the last to close it.
    pub host: bool,
    /// The size of the values, for an engine whose layout should suit it.
    pub value_size: usize,
    /// Whether the kernel should read ahead, for an engine that leaves that choice to its user.
    pub read_ahead: bool,
}

#[derive(Clone, Copy)]
pub struct Engine {
    /// Whether only one process may open the store.
    pub threaded: bool,
    pub open: fn(&Settings) -> Result<Box<dyn Store>>,
}

/// A store as one process holds it.
pub trait Store: Sync {
    fn session(&self) -> Result<Box<dyn Session + '_>>;
    /// The size of the data on disk, without logs or journals.
    fn data_bytes(&self) -> Result<u64>;
    /// Finishes the background work that a load left.
    fn settle(&self) -> Result<()> {
        Ok(())
    }
    /// The longest that one sync of its log has taken since it was opened, if it knows.
    fn longest_sync(&self) -> Result<Option<Duration>> {
        Ok(None)
    }
    /// Runs the store's own check of its structure.
    fn check(&self) -> Result<()> {
        Ok(())
    }
    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Gives the new value of the nth key of a transaction from its old one. It may run again.
pub type Change<'a> = &'a dyn Fn(usize, &[u8]) -> Result<Value>;

/// A store as one client uses it. Each call is one transaction.
pub trait Session {
    /// Copies the key's value into `value`, and returns whether there was one.
    fn get(&mut self, key: &Key, value: &mut Vec<u8>) -> Result<bool>;
    fn put(&mut self, key: &Key, value: &[u8]) -> Result<()>;
    fn put_all(&mut self, rows: &[(Key, &[u8])]) -> Result<()>;
    /// Reads and rewrites `keys`, which exist and are in order, serializably.
    fn update(&mut self, keys: &[Key], change: Change) -> Result<()>;
    /// Visits up to `limit` rows, in order from `from`.
    fn scan(&mut self, from: &Key, limit: usize) -> Result<Scanned>;
    /// Adds to a counter that starts at 0, and returns the sum.
    fn add(&mut self, _key: &Key, _amount: i64) -> Result<i64> {
        anyhow::bail!("this engine has no counter")
    }
}

/// Proof that a scan looked at its rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scanned {
    pub rows: usize,
    pub checksum: u64,
}

impl Scanned {
    #[inline]
    pub fn visit(&mut self, key: &[u8], value: &[u8]) {
        let word = |bytes: &[u8]| bytes.first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
        self.rows += 1;
        self.checksum = self.checksum.wrapping_add(word(key) ^ word(value));
    }

    /// What a scan of all loaded keys gives, whatever was written to them since.
    pub fn of_all(keys: u64) -> Self {
        let mut scanned = Self::default();
        (0..keys).for_each(|index| scanned.visit(&key(index), &index.to_le_bytes()));
        scanned
    }
}

/// The rows to load for the keys with these indexes.
pub fn rows(indexes: impl Iterator<Item = u64>) -> Vec<(Key, Value)> {
    indexes.map(|index| (key(index), Fields { index, ..Fields::default() }.encode())).collect()
}

/// Commits rows that own their values.
pub fn put_rows(session: &mut dyn Session, rows: &[(Key, Value)]) -> Result<()> {
    session.put_all(&rows.iter().map(|(key, value)| (*key, &value[..])).collect::<Vec<_>>())
}

/// Loads `keys` rows in random order.
pub fn load(session: &mut dyn Session, keys: u64) -> Result<()> {
    let mut firsts = (0..keys).step_by(BATCH);
    firsts.try_for_each(|first| put_rows(session, &rows(first..keys.min(first + BATCH as u64))))
}

/// Reads the value under the key with this index, which must be there.
#[inline]
pub fn read(session: &mut dyn Session, index: u64, buffer: &mut Vec<u8>) -> Result<Fields> {
    verify!(session.get(&key(index), buffer)?, "key {index} is missing");
    let fields = Fields::decode(buffer).filter(|fields| fields.index == index);
    verify!(fields.is_some(), "key {index} holds a value that nobody put there");
    Ok(fields.unwrap_or_default())
}

/// Adds an amount to each of the keys with these indexes, in one transaction.
fn add_to<const N: usize>(session: &mut dyn Session, stamp: u64, amounts: [(u64, i64); N]) -> Result<()> {
    let mut amounts = amounts.map(|(index, amount)| (key(index), amount));
    amounts.sort_unstable();
    session.update(&amounts.map(|(key, _)| key), &|nth, old| {
        data::added(old, stamp, amounts[nth].1).context("a transaction read a damaged value")
    })
}

/// Makes one operation of one client.
#[inline]
pub fn perform(
    session: &mut dyn Session,
    plan: &Plan,
    stamp: u64,
    client: usize,
    number: u64,
    buffer: &mut Vec<u8>,
) -> Result<()> {
    match plan.operation(stamp, client, number) {
        Operation::Get(index) => read(session, index, buffer).map(drop),
        Operation::Put(index) => {
            let fields = Fields { index, stamp, client: client as u64, number, amount: 0 };
            session.put(&key(index), &fields.encode())
        }
        Operation::Batch { seed, rows } => {
            let row = |index| {
                (key(index), Fields { index, stamp, client: client as u64, number, amount: 0 }.encode())
            };
            put_rows(session, &plan.batch(seed, rows).map(row).collect::<Vec<_>>())
        }
        Operation::Update(index) => add_to(session, stamp, [(index, 1)]),
        Operation::Transfer { from, to, amount } => add_to(session, stamp, [(from, -amount), (to, amount)]),
        Operation::Add => session.add(HOT_KEY, 1).map(drop),
        Operation::Scan { from, rows } => {
            let found = session.scan(&key(from), rows)?.rows;
            verify!((1..=rows).contains(&found), "a scan of {rows} rows gave {found}");
            Ok(())
        }
    }
}

pub struct StoreWorkload {
    pub engine: Engine,
    pub settings: Settings,
    pub plan: Plan,
    /// Whether the host loads the keys first, and has the store check itself at the end.
    pub fresh: bool,
    /// Whether each run begins with the store just opened, and nothing in its cache.
    pub is_cold: bool,
    /// The most keys to read back after a run.
    pub audit_limit: usize,
}

/// The note of the board that holds the longest sync, in nanoseconds.
const LONGEST_SYNC_NOTE: usize = 3;

impl StoreWorkload {
    /// Loads the store unless an earlier host has, and leaves it closed.
    fn load_if_empty(&self, settings: &Settings) -> Result<()> {
        let store = (self.engine.open)(settings)?;
        if !store.session()?.get(&key(0), &mut Vec::new())? {
            load(&mut *store.session()?, self.plan.keys)?;
        }
        store.close()
    }

    fn work(&self, session: &mut dyn Session, client: &Client) -> Result<()> {
        let (stamp, id) = (client.board.stamp(), client.id);
        let mut buffer = Vec::new();
        // A new process takes a page fault for each part of a shared mapping that it touches.
        let clients = client.board.scores().len() as u64;
        let is_quick = self.plan.only_reads() && self.settings.cache_size.is_none();
        let budget = match self.is_cold {
            true => 0,
            false if is_quick => 1_024_000,
            false => 256_000,
        };
        for number in 0..(budget / clients).min(16_000).min(self.plan.keys) {
            read(session, below(draw(!stamp, id, number), self.plan.keys), &mut buffer)?;
        }
        let stride = if self.plan.only_reads() { 32 } else { 1 };
        client.run(stride, |number| perform(session, &self.plan, stamp, id, number, &mut buffer))?;
        client.finish();
        Ok(())
    }
}

impl Workload for StoreWorkload {
    type Host = Box<dyn Store>;

    fn threaded(&self) -> bool {
        self.engine.threaded
    }

    fn starts_cold(&self) -> bool {
        self.is_cold
    }

    fn open(&self) -> Result<Self::Host> {
        let settings = Settings { host: true, ..self.settings.clone() };
        if self.is_cold {
            self.fresh.then(|| self.load_if_empty(&settings)).transpose()?;
            return (self.engine.open)(&settings);
        }
        let store = (self.engine.open)(&settings)?;
        let mut session = store.session()?;
        if self.fresh {
            load(&mut *session, self.plan.keys)?;
            store.settle()?;
        } else if !self.plan.only_reads() {
            // A store that was just opened may have a log to grow before it can reuse it.
            let fields = |index| Fields { index, number: now(), ..Fields::default() };
            let rows = (0..self.plan.keys.min(2000)).map(|index| (key(index), fields(index).encode()));
            put_rows(&mut *session, &rows.collect::<Vec<_>>())?;
        }
        // Fills the cache. Twice, since a store may keep scanned pages only if they are reused.
        for _ in 0..1 + usize::from(self.plan.only_reads()) {
            let found = session.scan(&Key::default(), usize::MAX)?.rows as u64;
            verify!(found >= self.plan.keys, "{found} of {} loaded keys are there", self.plan.keys);
        }
        drop(session);
        Ok(store)
    }

    fn prepare(&self, store: &Self::Host, board: &Board) -> Result<()> {
        audit::prepare(&mut *store.session()?, &self.plan, board)
    }

    fn client(&self, host: Option<&Self::Host>, client: &Client) -> Result<()> {
        if let Some(store) = host {
            return self.work(&mut *store.session()?, client);
        }
        let store = (self.engine.open)(&Settings { host: false, ..self.settings.clone() })?;
        self.work(&mut *store.session()?, client)?;
        store.close()
    }

    fn verify(&self, store: &Self::Host, board: &Board) -> Result<()> {
        let longest_sync = store.longest_sync()?.unwrap_or_default();
        board.note(LONGEST_SYNC_NOTE).store(longest_sync.as_nanos() as u64, Relaxed);
        audit::verify(&mut *store.session()?, &self.plan, board, self.audit_limit)
    }

    fn measure(&self, board: &Board) -> Measurement {
        let mut measurement = Measurement::of_scores(board, board.scores());
        if !self.is_cold {
            return measurement;
        }
        if let nanos @ 1.. = board.note(LONGEST_SYNC_NOTE).load(Relaxed) {
            measurement.extra.insert(LONGEST_SYNC.into(), nanos as f64 / 1e3);
        }
        measurement.with_far_tail(board)
    }

    fn close(&self, store: Self::Host) -> Result<()> {
        if self.fresh {
            store.check()?;
        }
        store.close()
    }
}
