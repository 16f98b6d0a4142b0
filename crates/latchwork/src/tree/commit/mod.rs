//! The commit path: a [`small`] commit is one mini-transaction, and a [`large`] one is many behind the
//! closed gate. [`writer`] is how a client gets past that gate.

pub mod large;
pub mod small;
pub mod writer;
