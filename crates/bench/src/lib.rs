//! The benchmark harness and its workloads. `latchwork bench` and the comparisons in `crates/peers`
//! both run through them, so that every system is measured by the same loops. Nothing here is a
//! stable interface.

pub mod harness;
pub mod latch;
pub mod log;
pub mod pool;
pub mod random;
pub mod store;
pub mod units;
