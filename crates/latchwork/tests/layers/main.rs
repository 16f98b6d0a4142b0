//! The public latch, log and pool, between real processes and under real signals.

mod latch;
mod latch_deaths;
mod log;
mod log_deaths;
mod log_files;
mod pages;
mod pool;
mod pool_deaths;
mod records;
mod steps;
#[path = "../support/mod.rs"]
mod support;
