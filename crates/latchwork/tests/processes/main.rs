//! The store among real processes: killed, stopped, forked, signalled and put in containers.

#[path = "../support/mod.rs"]
mod support;

mod crew;
mod files;
mod history;
mod random_kills;
