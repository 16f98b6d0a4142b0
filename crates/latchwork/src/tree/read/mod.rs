//! Reading the tree. Everything here is handed one client's `PoolClient`, and changes no page.

pub mod cursor;
pub mod fetch;
pub mod lookup;
pub mod maps;
pub mod overflow;
pub mod search;
