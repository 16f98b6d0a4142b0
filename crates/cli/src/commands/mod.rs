//! The commands: each file holds the arguments of one or a few, and what they do.

pub mod dump;
pub mod keys;
pub mod load;
pub mod maintenance;
pub mod restore;
pub mod scan;
pub mod stat;
