//! The formats of the tree's pages. Everything here is a pure function of a page's bytes: it takes
//! no latch, logs nothing, and knows no shared state.

pub mod address;
pub mod bitmap;
pub mod cell;
pub mod edit;
pub mod granule;
pub mod kind;
pub mod node;
pub mod overflow;
#[cfg(test)]
pub mod sample;
pub mod system_row;
