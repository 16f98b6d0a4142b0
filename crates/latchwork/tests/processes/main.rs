//! The store among real processes: killed, stopped, forked, signalled and put in containers.

#[path = "../support/mod.rs"]
mod support;

// What the tests stand on.
mod container;
mod crew;
mod files;
mod fuse;
mod history;
mod steps;

mod aftermath;
mod directories;
mod forking;
mod holes;
mod kill_points;
mod limits;
mod opening;
mod random_kills;
mod regions;
mod snapshots;
mod stopped;
