//! The jobs that go over the whole tree. Each is handed what it needs by `Access`; when to run one
//! is for the caller to decide.

pub mod check;
pub mod checkpoint;
pub mod gated;
pub mod recovery;
pub mod revoked;
pub mod saved_hints;
mod sweep;
pub mod vacuum;
pub mod vacuum_leaf;
