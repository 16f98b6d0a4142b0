//! One client's side of a run: the timed loop that every workload and every peer goes through.

use std::sync::atomic::Ordering::{Relaxed, Release};

use anyhow::Result;

use super::board::{Board, MEASURING, STOPPED, Score};
use super::{DRAINED, os};

pub struct Client<'a> {
    pub board: &'a Board,
    pub id: usize,
}

impl<'a> Client<'a> {
    pub fn score(&self) -> &'a Score {
        &self.board.scores()[self.id]
    }

    /// Waits for the common start, then calls `operation` until the common stop. Calls are
    /// numbered from the score's `done`.
    ///
    /// One call in `stride` is timed. The others pay only for a look at the phase. The worst
    /// latency is the longest stride, so it misses nothing and is too high by under one stride.
    #[inline]
    pub fn run(&self, stride: u64, mut operation: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let (clock, score) = (self.board.clock(), self.score());
        let mut next = score.done.load(Relaxed);
        clock.line_up();
        let mut start = os::now();
        loop {
            let phase = clock.phase.load(Relaxed);
            if phase == STOPPED {
                return Ok(());
            }
            let first = next;
            operation(next)?;
            next += 1;
            let sampled = os::now();
            let mut end = sampled;
            if stride > 1 {
                while next - first < stride && clock.phase.load(Relaxed) == phase {
                    operation(next)?;
                    next += 1;
                }
                end = os::now();
            }
            score.done.store(next, Relaxed);

            // Only the stride's last call can have ended in a later phase than it began in.
            let last = clock.phase.load(Relaxed);
            let early = if phase == MEASURING { next - first - 1 } else { 0 };
            let counted = early + u64::from(last == MEASURING);
            score.counted.store(score.counted.load(Relaxed) + counted, Relaxed);
            // A call that outlasts the run earns nothing, but its wait is part of the latency.
            if last >= MEASURING {
                score.latencies.record(sampled - start);
                score.worst.store(score.worst.load(Relaxed).max(end - start), Relaxed);
            }
            clock.advance(end);
            start = if stride > 1 { os::now() } else { end };
        }
    }

    /// Hands in the score, and waits for the others: closing now would slow their last calls.
    pub fn finish(&self) {
        // Pairs with the load in `Run::drain`.
        self.score().finished.store(true, Release);
        os::wait_until(self.board.stage(), DRAINED);
    }
}
