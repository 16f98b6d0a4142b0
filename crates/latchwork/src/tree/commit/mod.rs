//! The two ways to commit: a [`small`] commit is one mini-transaction, and a [`large`] one is many, whose
//! versions are provisional until it ends. Both [`validate`] what was read.

pub mod large;
pub mod retry;
pub mod small;
pub mod system_rows;
pub mod validate;
