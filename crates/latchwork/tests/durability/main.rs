//! What the files survive: power cuts, failing calls, a full disk, damage and mixing.
//!
//! `docs/durability.md` says which promise each module tests.

#[path = "../support/mod.rs"]
mod support;

mod disk;
mod guard;
#[path = "../processes/history.rs"]
#[allow(dead_code, reason = "this suite uses a part")]
mod history;
mod layout;
#[path = "../history/mirror.rs"]
mod mirror;
mod sample;
mod workload;
mod world;
mod write_back;

mod damage;
mod faults;
mod features;
mod feed;
mod fixtures;
mod full_disk;
mod fuzz;
mod layers;
mod light_open;
mod mixed_files;
mod power_cuts;
mod recovery_cost;
mod structure;
mod structures;
mod syncs;
mod unknown_codes;

/// A broken promise, as a value, since some tests break the library on purpose and expect one.
type Verdict<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
