//! What the tree keeps in the region, beside its pages. Each type here is made of atomics, and its
//! file gives their orderings. None of them touches a page.

pub mod allocation_hints;
pub mod commit_table;
pub mod dead_versions;
pub mod drop_epoch;
pub mod snapshots;
pub mod vacuum_pass;
