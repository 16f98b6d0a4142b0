//! What the tree keeps in the region, beside its pages. Each type here is made of atomics, and its
//! file gives their orderings. None of them touches a page.

pub mod allocation_hints;
pub mod dead_versions;
pub mod gate;
pub mod snapshots;
