//! The cost of opening a store, getting one key and closing it: when nobody has it open, and beside a crowd.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use latchwork_bench::harness::{Board, Client, Measurement, Workload};
use latchwork_bench::store::data::{Fields, key};
use latchwork_bench::store::ours::Ours;
use latchwork_bench::store::{self, Engine, Settings, Store};
use latchwork_bench::verify;

use crate::stores;

const KEYS: u64 = 1000;

pub struct SmallStore {
    name: &'static str,
    engine: Engine,
    settings: Settings,
}

impl SmallStore {
    pub fn new(name: &'static str, settings: Settings) -> Result<Self> {
        Ok(Self { name, engine: stores::engine(name).context("not a store")?, settings })
    }

    fn load(&self) -> Result<()> {
        let store = (self.engine.open)(&self.settings)?;
        store::load(&mut *store.session()?, KEYS)?;
        store.close()
    }

    fn get_once(&self, number: u64) -> Result<()> {
        let (index, mut value) = (number % KEYS, Vec::new());
        if self.name == "sqlite" {
            value = stores::sqlite::get_once(&self.settings, &key(index))?;
        } else {
            let store = (self.engine.open)(&self.settings)?;
            store.session()?.get(&key(index), &mut value)?;
            store.close()?;
        }
        verify!(Fields::decode(&value).is_some_and(|fields| fields.index == index), "key {index} is wrong");
        Ok(())
    }

    /// When nobody else has it open.
    pub fn measure_alone(&self, duration: Duration) -> Result<Measurement> {
        self.load()?;
        let (began, mut done) = (Instant::now(), 0);
        while done == 0 || began.elapsed() < duration {
            self.get_once(done)?;
            done += 1;
        }
        Ok(Measurement::of_rate(1, done, began.elapsed().as_secs_f64()))
    }
}

/// The first client opens and closes over and over. The others only stay attached.
impl Workload for SmallStore {
    type Host = Ours;

    fn open(&self) -> Result<Ours> {
        self.load().and_then(|()| Ours::open(&self.settings))
    }

    fn client(&self, _: Option<&Ours>, client: &Client) -> Result<()> {
        if client.id == 0 {
            return client.run(1, |number| self.get_once(number));
        }
        let store = Ours::open(&self.settings)?;
        client.board.clock().line_up();
        client.finish();
        Box::new(store).close()
    }

    /// Each value was checked as it was read.
    fn verify(&self, store: &Ours, _: &Board) -> Result<()> {
        store.check()
    }

    fn measure(&self, board: &Board) -> Measurement {
        Measurement::of_scores(board, &board.scores()[..1])
    }

    fn close(&self, store: Ours) -> Result<()> {
        Box::new(store).close()
    }
}
