//! The commands: each file holds the arguments of one or a few, and what they do.

pub mod archive;
pub mod changes;
pub mod dump;
pub mod jobs;
pub mod keys;
pub mod load;
pub mod lock;
pub mod maintenance;
pub mod restore;
pub mod scan;
pub mod stat;
