//! The store among real processes: killed, stopped, forked, signalled and put in containers.

#[path = "../support/mod.rs"]
mod support;

use support::{container, files, steps};

// What the tests stand on.
mod crew;
mod fuse;
mod history;

mod aftermath;
mod cold_start;
mod directories;
mod forking;
mod holes;
mod in_flight;
mod kill_points;
mod limits;
mod opening;
mod random_kills;
mod regions;
mod snapshots;
mod stopped;
