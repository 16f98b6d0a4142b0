//! Durable puts of which each client keeps many in flight.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use latchwork::Pending;
use latchwork_bench::harness::{Board, Client, Measurement, Workload};
use latchwork_bench::store::ours::Ours;
use latchwork_bench::store::{Store, StoreWorkload, perform};

pub const IN_FLIGHT: u64 = 256;

/// It is opened and verified as the workload of blocking puts is.
pub struct Pipelined(pub StoreWorkload);

impl Workload for Pipelined {
    type Host = Box<dyn Store>;

    fn starts_cold(&self) -> bool {
        self.0.starts_cold()
    }

    fn open(&self) -> Result<Self::Host> {
        self.0.open()
    }

    /// Each operation begins one put, and waits for the oldest.
    fn client(&self, _: Option<&Self::Host>, client: &Client) -> Result<()> {
        let (mut store, stamp) = (Ours::open(&self.0.settings)?, client.board.stamp());
        let (db, mut in_flight, mut begun) = (store.db.clone(), VecDeque::new(), 0);
        client.run(1, |number| {
            while begun < number + IN_FLIGHT {
                let put = || perform(&mut store, &self.0.plan, stamp, client.id, begun, &mut Vec::new());
                in_flight.push_back(db.pipelined(put)?);
                begun += 1;
            }
            Ok(in_flight.pop_front().map_or(Ok(()), Pending::wait)?)
        })?;
        in_flight.into_iter().try_for_each(Pending::wait)?;
        client.score().done.store(begun, Relaxed);
        client.finish();
        drop(db);
        Box::new(store).close()
    }

    fn verify(&self, store: &Self::Host, board: &Board) -> Result<()> {
        self.0.verify(store, board)
    }

    /// An operation's time is not that of any one put.
    fn measure(&self, board: &Board) -> Measurement {
        let Measurement { clients, ops, seconds, .. } = self.0.measure(board);
        Measurement::of_rate(clients, ops, seconds)
    }

    fn close(&self, store: Self::Host) -> Result<()> {
        self.0.close(store)
    }
}
