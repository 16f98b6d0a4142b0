//! A latency histogram that lives in shared memory, so that it outlasts a killed client.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Each power of two is cut into 32 buckets, so a reading is within 1.6% of the truth.
const STEP_BITS: u32 = 5;
const STEPS: u64 = 1 << STEP_BITS;
/// Enough for 2^40 ns, which is 18 minutes.
const BUCKETS: usize = 36 << STEP_BITS;

/// Counts of durations. It has one writer at a time, and is read once that writer has finished.
#[repr(C)]
pub struct Histogram([AtomicU32; BUCKETS]);

impl Histogram {
    #[inline]
    pub fn record(&self, nanos: u64) {
        let count = &self.0[bucket(nanos)];
        count.store(count.load(Relaxed).saturating_add(1), Relaxed);
    }
}

/// The durations, in nanoseconds, below which the given shares of all samples lie.
pub fn quantiles<'a, const N: usize>(
    parts: impl Iterator<Item = &'a Histogram>,
    shares: [f64; N],
) -> [Option<u64>; N] {
    let mut counts = [0u64; BUCKETS];
    for part in parts {
        for (sum, count) in counts.iter_mut().zip(&part.0) {
            *sum += u64::from(count.load(Relaxed));
        }
    }
    let total: u64 = counts.iter().sum();
    shares.map(|share| {
        let rank = ((total as f64 * share).ceil() as u64).max(1);
        let mut seen = 0;
        let found = counts.iter().position(|count| {
            seen += count;
            seen >= rank
        });
        found.map(middle)
    })
}

#[inline]
fn bucket(nanos: u64) -> usize {
    let shift = (nanos | STEPS).ilog2() - STEP_BITS;
    ((u64::from(shift) * STEPS + (nanos >> shift)) as usize).min(BUCKETS - 1)
}

fn middle(bucket: usize) -> u64 {
    let shift = (bucket as u64 / STEPS).saturating_sub(1);
    ((bucket as u64 - shift * STEPS) << shift) + (1 << shift) / 2
}

#[cfg(test)]
mod tests {
    use super::*;

    fn empty() -> Histogram {
        Histogram([const { AtomicU32::new(0) }; BUCKETS])
    }

    #[test]
    fn a_reading_is_within_two_percent() {
        for nanos in (0..5000).chain((12..39).map(|bits| (1 << bits) + 12_345)) {
            assert!(middle(bucket(nanos)).abs_diff(nanos) <= nanos / 50, "{nanos}");
        }
    }

    #[test]
    fn quantiles_span_all_clients() {
        let (fast, slow) = (empty(), empty());
        assert_eq!(quantiles([&fast].into_iter(), [0.5]), [None]);
        (0..98).for_each(|_| fast.record(10));
        (0..2).for_each(|_| slow.record(60));
        let found = quantiles([&fast, &slow].into_iter(), [0.5, 0.98, 0.99]);
        assert_eq!(found, [Some(10), Some(10), Some(60)]);
    }
}
