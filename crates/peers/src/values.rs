//! Values of any size: making and verifying them, loading them, and the workload that puts or gets them.
//!
//! A value is a window on one buffer of noise, so neither making nor verifying it costs more as it grows.
//! The index and the tag choose the window, so an overwrite changes the whole value.
//!
//! ```text
//! 0        8        16                      size
//! | index  | tag    | noise                 |
//! ```

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use latchwork_bench::harness::{Board, Client, Workload, in_child};
use latchwork_bench::random::{below, fill, mix};
use latchwork_bench::store::data::{KEY_SIZE, VALUE_SIZE, key};
use latchwork_bench::store::{BATCH, Engine, Session, Settings, Store};
use latchwork_bench::verify;

use crate::fixtures::{Fixtures, finish_load};
use crate::stores::{self, DEFAULT_CACHE};

const HEAD_BYTES: usize = 16;
const WINDOWS: usize = 1024;
/// The bytes from the start of one window to the next.
const WINDOW_STEP: usize = 16;

pub struct Values {
    size: usize,
    noise: Vec<u8>,
}

impl Values {
    pub fn new(size: usize) -> Self {
        assert!(size >= HEAD_BYTES, "a value has no room for its index and tag");
        let mut noise = vec![0; size + WINDOWS * WINDOW_STEP];
        fill(&mut noise, 0);
        Self { size, noise }
    }

    fn window(&self, index: u64, tag: u64) -> std::ops::Range<usize> {
        let start = mix(index ^ tag) as usize % WINDOWS * WINDOW_STEP;
        start..start + self.size
    }

    /// Lends `user` the value with this index and tag.
    pub fn with<T>(&mut self, index: u64, tag: u64, user: impl FnOnce(&[u8]) -> T) -> T {
        let window = self.window(index, tag);
        let value = &mut self.noise[window];
        let mut head = (u128::from(tag) << 64 | u128::from(index)).to_le_bytes();
        value[..HEAD_BYTES].swap_with_slice(&mut head);
        let result = user(value);
        value[..HEAD_BYTES].swap_with_slice(&mut head);
        result
    }

    /// Gets a value and returns its tag. Verifies its length, its index and up to `tail_bytes` at its end.
    fn read(
        &self,
        session: &mut dyn Session,
        index: u64,
        buffer: &mut Vec<u8>,
        tail_bytes: usize,
    ) -> Result<u64> {
        verify!(session.get(&key(index), buffer)?, "key {index} is missing");
        verify!(buffer.len() == self.size, "key {index} holds {} bytes", buffer.len());
        let [found, tag] = [0, 1].map(|word| u64::from_le_bytes(buffer.as_chunks().0[word]));
        let tail = self.size.saturating_sub(tail_bytes).max(HEAD_BYTES);
        verify!(
            found == index && buffer[tail..] == self.noise[self.window(index, tag)][tail..],
            "key {index} holds a value that nobody put there"
        );
        Ok(tag)
    }
}

/// A store with about as many bytes of keys and values as the usual one, in values of another size.
pub struct DataSet {
    engine: Engine,
    settings: Settings,
    keys: u64,
}

impl DataSet {
    const FEWEST_KEYS: u64 = 4;

    pub fn new(fixtures: &Fixtures, engine: &str, directory: &Path, size: usize) -> Result<Self> {
        let settings = Settings {
            durable: false,
            // Room for a store that takes four times the bytes of its keys and values.
            cache_size: Some(2 * DEFAULT_CACHE),
            value_size: size,
            ..fixtures.settings(directory.join("db"))
        };
        let keys = rows_in_place_of(fixtures.keys, size).max(Self::FEWEST_KEYS);
        Ok(Self { engine: stores::engine(engine).context("not a store")?, settings, keys })
    }

    pub fn raw_bytes(&self) -> u64 {
        self.keys * (KEY_SIZE + self.settings.value_size) as u64
    }

    /// Has a child load the keys in random order, and returns the size of the data.
    pub fn load(&self) -> Result<u64> {
        let bytes = in_child(|| {
            let size = self.settings.value_size;
            let (store, mut values) = ((self.engine.open)(&self.settings)?, Values::new(size));
            let (mut session, batch) = (store.session()?, rows_in_place_of(BATCH as u64, size).max(1));
            for first in (0..self.keys).step_by(batch as usize) {
                let indexes = first..self.keys.min(first + batch);
                let copies: Vec<_> =
                    indexes.clone().map(|index| values.with(index, 0, <[u8]>::to_vec)).collect();
                session
                    .put_all(&indexes.map(key).zip(copies.iter().map(Vec::as_slice)).collect::<Vec<_>>())?;
            }
            drop(session);
            finish_load(store, self.engine, &self.settings).map(|bytes| bytes.to_string())
        })?;
        Ok(bytes.parse()?)
    }
}

/// How many rows with values of `size` hold the bytes of so many `usual` rows; but no more than those.
fn rows_in_place_of(usual: u64, size: usize) -> u64 {
    usual.min(usual * (KEY_SIZE + VALUE_SIZE) as u64 / (KEY_SIZE + size) as u64)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Get,
    RelaxedPut,
    DurablePut,
}

/// Gets or overwrites random keys of a data set that has been loaded.
pub struct ValuesWorkload {
    pub data: DataSet,
    pub access: Access,
    /// The most keys to read back after a run.
    pub audit_limit: usize,
}

/// A tag is the run's stamp, plus the client shifted by this much, plus the operation's number.
const CLIENT_SHIFT: u32 = 44;

impl ValuesWorkload {
    fn open_store(&self, host: bool) -> Result<Box<dyn Store>> {
        let durable = self.access == Access::DurablePut;
        (self.data.engine.open)(&Settings { host, durable, ..self.data.settings.clone() })
    }

    /// The index and the tag of one operation.
    fn operation(&self, board: &Board, client: usize, number: u64) -> (u64, u64) {
        let tag = board.stamp().wrapping_add((client as u64) << CLIENT_SHIFT | number);
        (below(mix(tag), self.data.keys), tag)
    }

    fn work(&self, session: &mut dyn Session, client: &Client) -> Result<()> {
        let (mut values, mut buffer) = (Values::new(self.data.settings.value_size), Vec::new());
        let is_get = self.access == Access::Get;
        client.run(if is_get { 32 } else { 1 }, |number| {
            let (index, tag) = self.operation(client.board, client.id, number);
            if is_get {
                values.read(session, index, &mut buffer, 8).map(drop)
            } else {
                values.with(index, tag, |value| session.put(&key(index), value))
            }
        })?;
        client.finish();
        Ok(())
    }
}

impl Workload for ValuesWorkload {
    type Host = Box<dyn Store>;

    fn threaded(&self) -> bool {
        self.data.engine.threaded
    }

    /// Fills the cache, and verifies every byte that was loaded.
    fn open(&self) -> Result<Self::Host> {
        let (store, values) = (self.open_store(true)?, Values::new(self.data.settings.value_size));
        let (mut session, mut buffer) = (store.session()?, Vec::new());
        for index in 0..self.data.keys {
            values.read(&mut *session, index, &mut buffer, usize::MAX)?;
        }
        drop(session);
        Ok(store)
    }

    fn client(&self, host: Option<&Self::Host>, client: &Client) -> Result<()> {
        if let Some(store) = host {
            return self.work(&mut *store.session()?, client);
        }
        let store = self.open_store(false)?;
        self.work(&mut *store.session()?, client)?;
        store.close()
    }

    /// A key that was put must hold all of that put, of a later one of that client, or of another client's.
    fn verify(&self, store: &Self::Host, board: &Board) -> Result<()> {
        if self.access == Access::Get {
            return Ok(());
        }
        let (values, clients) = (Values::new(self.data.settings.value_size), board.scores().len());
        let (mut session, mut buffer) = (store.session()?, Vec::new());
        let done = |client: usize| board.scores().get(client).map_or(0, |score| score.done.load(Relaxed));
        let each = self.audit_limit.min(self.data.keys as usize).div_ceil(clients);
        for client in 0..clients {
            for number in (0..done(client)).rev().take(each) {
                let (index, _) = self.operation(board, client, number);
                let found =
                    values.read(&mut *session, index, &mut buffer, usize::MAX)?.wrapping_sub(board.stamp());
                let (writer, its_number) = ((found >> CLIENT_SHIFT) as usize, found % (1 << CLIENT_SHIFT));
                verify!(
                    its_number < done(writer) && (writer != client || its_number >= number),
                    "put {number} of client {client}, to key {index}, was acknowledged but is not there"
                );
            }
        }
        Ok(())
    }

    fn close(&self, store: Self::Host) -> Result<()> {
        store.close()
    }
}
