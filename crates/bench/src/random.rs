//! Stateless random numbers. An operation is a function of its run, client and number, so that
//! verification can work out afterwards what each client did, and clients keep no record.

/// SplitMix64's output function: a bijection that scatters consecutive numbers.
#[inline]
pub fn mix(number: u64) -> u64 {
    let mut x = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// Maps a random word to `0..bound`, by its high bits.
#[inline]
pub fn below(random: u64, bound: u64) -> u64 {
    ((u128::from(random) * u128::from(bound)) >> 64) as u64
}

/// The random word of one operation of one client.
#[inline]
pub fn draw(stamp: u64, client: usize, number: u64) -> u64 {
    mix(stamp.wrapping_add((client as u64) << 44).wrapping_add(number))
}

/// Fills `bytes` with noise that no compressor can shrink.
#[inline]
pub fn fill(bytes: &mut [u8], seed: u64) {
    for (index, chunk) in bytes.chunks_mut(8).enumerate() {
        chunk.copy_from_slice(&mix(seed.wrapping_add(index as u64)).to_le_bytes()[..chunk.len()]);
    }
}

/// Ranks drawn with the Zipfian skew that YCSB uses; rank 0 is the most frequent.
#[derive(Clone, Copy)]
pub struct Zipf {
    items: u64,
    zeta: f64,
    first_two: f64,
    eta: f64,
}

const THETA: f64 = 0.99;

impl Zipf {
    pub fn new(items: u64) -> Self {
        let zeta: f64 = (1..=items).map(|rank| (rank as f64).powf(-THETA)).sum();
        let first_two = 1.0 + 0.5f64.powf(THETA);
        let eta = (1.0 - (2.0 / items as f64).powf(1.0 - THETA)) / (1.0 - first_two / zeta);
        Self { items, zeta, first_two, eta }
    }

    #[inline]
    pub fn rank(&self, random: u64) -> u64 {
        let uniform = (random >> 11) as f64 / (1u64 << 53) as f64;
        match uniform * self.zeta {
            weight if weight < 1.0 => 0,
            weight if weight < self.first_two => 1,
            _ => {
                let share = (self.eta * uniform - self.eta + 1.0).powf(1.0 / (1.0 - THETA));
                ((self.items as f64 * share) as u64).min(self.items - 1)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zipf_draws_ranks_as_often_as_the_law_says() {
        let zipf = Zipf::new(10_000);
        let ranks: Vec<u64> = (0..100_000).map(|number| zipf.rank(mix(number))).collect();
        for top in [1, 100, 5000, 10_000] {
            let found = ranks.iter().filter(|&&rank| rank < top).count() as f64 / 1e5;
            let law = Zipf::new(top).zeta / zipf.zeta;
            assert!((found - law).abs() < 0.02, "top {top}: {found} against {law}");
        }
    }
}
