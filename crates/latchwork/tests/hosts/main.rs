//! The library as a guest: in programs and on machines that were not set up for it.

#[path = "../support/mod.rs"]
mod support;

// What the tests stand on.
mod bad_reads;
mod data;
mod host;
mod peer;

mod cannot_tell;
mod descriptors;
mod duties;
mod shared_memory;
mod surroundings;
mod two_views;
mod users;
