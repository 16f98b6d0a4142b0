//! Changing the tree. Every change is a mini-transaction ([`mtr`]), and each job here is a few plain
//! functions that are handed a `Writer` to run theirs in.

pub mod all_dead;
pub mod allocate;
pub mod change;
pub mod granules;
pub mod latch_plan;
pub mod leaf;
pub mod merge;
pub mod mtr;
pub mod prune;
pub mod resolve;
pub mod shift;
pub mod split;
mod split_point;
pub mod values;
pub mod write_once;
pub mod writer;
