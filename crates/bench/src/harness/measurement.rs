//! The result of one run, as it is printed and stored.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::board::{Board, Score};
use super::histogram::quantiles;

/// Names in [`Measurement::extra`].
pub const P9999: &str = "p99.99_us";
pub const LONGEST_SYNC: &str = "longest_sync_us";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub clients: usize,
    pub seconds: f64,
    pub ops: u64,
    pub ops_per_second: f64,
    pub p50_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub worst_us: Option<f64>,
    /// Clients that finished no operation within the measured time.
    pub starved: usize,
    /// Figures that only some workloads have.
    #[serde(flatten)]
    pub extra: BTreeMap<String, f64>,
}

impl Measurement {
    pub fn of_rate(clients: usize, ops: u64, seconds: f64) -> Self {
        Self { clients, seconds, ops, ops_per_second: ops as f64 / seconds, ..Self::default() }
    }

    /// Sums up some or all of a board's scores.
    pub fn of_scores(board: &Board, scores: &[Score]) -> Self {
        let counts = || scores.iter().map(|score| score.counted.load(Relaxed));
        let seconds = board.clock().measured().as_secs_f64();
        let [p50, p99] = quantiles(scores.iter().map(|score| &score.latencies), [0.5, 0.99]);
        let worst = scores.iter().map(|score| score.worst.load(Relaxed)).max().unwrap_or(0);
        // A bucket's middle can lie above every sample in it.
        let micros = |nanos: u64| nanos.min(worst) as f64 / 1e3;
        Self {
            p50_us: p50.map(micros),
            p99_us: p99.map(micros),
            worst_us: p50.map(|_| micros(worst)),
            starved: counts().filter(|&count| count == 0).count(),
            ..Self::of_rate(board.scores().len(), counts().sum(), seconds)
        }
    }

    /// Adds the far tail of a board's latencies.
    pub fn with_far_tail(mut self, board: &Board) -> Self {
        let [nanos] = quantiles(board.scores().iter().map(|score| &score.latencies), [0.9999]);
        let micros = nanos.zip(self.worst_us).map(|(nanos, worst)| worst.min(nanos as f64 / 1e3));
        self.extra.extend(micros.map(|micros| (P9999.into(), micros)));
        self
    }
}
