//! The `latch` and `progress` workloads.

use std::hint::black_box;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use latchwork::latch::{Shared, WriteGuard};

use super::harness::{Board, Client, Measurement, Workload};
use super::random::{below, draw};
use crate::verify;

/// An uncontended latch takes less time than a look at the clock.
const STRIDE: u64 = 2048;

/// The loop for any reader-writer lock around a counter. `readers` is a percentage.
#[inline]
pub fn contend(
    client: &Client,
    readers: u64,
    read: impl Fn() -> Result<u64>,
    add_one: impl Fn() -> Result<()>,
) -> Result<()> {
    let (stamp, id, score) = (client.board.stamp(), client.id, client.score());
    read()?;
    let mut reads = 0;
    if readers == 0 {
        client.run(
            STRIDE,
            #[inline(always)]
            |_| add_one(),
        )?;
    } else {
        client.run(STRIDE, |number| {
            if below(draw(stamp, id, number), 100) >= readers {
                return add_one();
            }
            reads += 1;
            black_box(read()?);
            Ok(())
        })?;
    }
    score.tally.store(score.done.load(Relaxed) - reads, Relaxed);
    client.finish();
    Ok(())
}

/// Fails unless the counter, which began at 0, holds every add that `contend` made.
pub fn verify_counter(counter: u64, board: &Board) -> Result<()> {
    let adds = board.total(|score| &score.tally);
    verify!(counter == adds, "{adds} adds were made under the lock, but the counter is {counter}");
    Ok(())
}

pub struct LatchWorkload {
    pub path: PathBuf,
    pub readers: u64,
}

impl Workload for LatchWorkload {
    type Host = Shared<u64>;

    fn open(&self) -> Result<Self::Host> {
        Ok(Shared::open(&self.path)?)
    }

    fn prepare(&self, counter: &Self::Host, _: &Board) -> Result<()> {
        *counter.write()? = 0;
        Ok(())
    }

    fn client(&self, _: Option<&Self::Host>, client: &Client) -> Result<()> {
        let counter = self.open()?;
        // Inlined, as in a program that takes the latch in a loop, and as the peers' locks are.
        contend(
            client,
            self.readers,
            || Ok(*counter.read()?),
            #[inline(always)]
            || {
                *counter.write()? += 1;
                Ok(())
            },
        )
    }

    fn verify(&self, counter: &Self::Host, board: &Board) -> Result<()> {
        verify_counter(*counter.read()?, board)
    }
}

/// Client 0 holds the latch and publishes 1, 2, 3 and so on; the others wait for each change.
pub struct ProgressWorkload {
    pub path: PathBuf,
}

impl Workload for ProgressWorkload {
    type Host = Shared<u64>;

    fn open(&self) -> Result<Self::Host> {
        Ok(Shared::open(&self.path)?)
    }

    fn client(&self, _: Option<&Self::Host>, client: &Client) -> Result<()> {
        let latch = self.open()?;
        if client.id == 0 {
            let guard = latch.write()?;
            let alone = client.board.scores().len() == 1;
            client.run(if alone { STRIDE } else { 64 }, |number| {
                WriteGuard::publish(&guard, number + 1);
                Ok(())
            })?;
        } else {
            let mut seen = 0;
            client.run(1, |_| {
                if let Some(progress) = latch.wait_for_progress(seen)? {
                    verify!(progress > seen, "a wait for progress beyond {seen} gave {progress}");
                    seen = progress;
                }
                Ok(())
            })?;
            client.score().tally.store(seen, Relaxed);
        }
        client.finish();
        Ok(())
    }

    fn verify(&self, latch: &Self::Host, board: &Board) -> Result<()> {
        let published = board.scores()[0].done.load(Relaxed);
        for seen in board.scores().iter().map(|score| score.tally.load(Relaxed)) {
            verify!(seen <= published, "a waiter saw {seen}, but the last value was {published}");
        }
        verify!(latch.try_write()?.is_some(), "the latch is still held");
        Ok(())
    }

    /// The rate is the holder's. The latencies are the waiters', if there are any.
    fn measure(&self, board: &Board) -> Measurement {
        let (holder, waiters) = board.scores().split_at(1);
        let publishes = Measurement::of_scores(board, holder);
        let waits = Measurement::of_scores(board, waiters);
        let mut measurement = if waiters.is_empty() { publishes.clone() } else { waits.clone() };
        measurement.ops = publishes.ops;
        measurement.ops_per_second = publishes.ops_per_second;
        measurement.extra.insert("waits_per_second".into(), waits.ops_per_second);
        measurement
    }
}
