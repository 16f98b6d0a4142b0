//! A database's history in an object store: archiving it, recovering from it, and following it as a replica.
//!
//! This is the `latchwork` command's own library, and not a stable interface. `docs/archive-format.md` has the format and its rules.
//!
//! | Module | Job |
//! |---|---|
//! | `store` | The object store, with retries, and with no credential in any error |
//! | `object`, `names`, `runs`, `blob`, `bases` | The format: objects, their names, runs of commits, long commits, and bases |
//! | `fence` | Becoming the one writer |
//! | `archiver` | Shipping, taking bases, merging and retention |
//! | `chain` | Reading commits in order |
//! | `survey`, `recover`, `draft` | Listing and verifying; and rebuilding a database |
//! | `replica`, `follow`, `promote` | Replicas |
#![forbid(unsafe_code)]

mod archiver;
mod bases;
mod blob;
mod chain;
mod draft;
mod error;
mod fence;
mod follow;
mod moment;
mod names;
mod object;
mod promote;
mod recover;
mod replica;
mod runs;
mod store;
mod survey;

use std::sync::Arc;

pub use archiver::{Settings, archive};
pub use error::{Error, Fault, Result};
pub use follow::follow;
pub use moment::{At, Moment, format_time};
pub use promote::promote;
pub use recover::recover;
pub use replica::{ReplicaStatus, replica_status};
pub use survey::{Stretch, Survey, list, verify};

/// Whoever runs a command.
pub trait Operator: Send + Sync + 'static {
    /// Something that is no error, or none yet, but must not go unnoticed. It is one line.
    fn remark(&self, message: &str);
    fn wants_stop(&self) -> bool;
    /// About so many bytes are to be fetched.
    fn expect(&self, _bytes: u64) {}
    fn fetched(&self, _bytes: u64) {}
}

type SharedOperator = Arc<dyn Operator>;

fn random() -> u64 {
    getrandom::u64().expect("the kernel gives random numbers")
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new().spawn(work).map_err(Error::no_thread)
}
