//! Reading the tree. Everything here is handed one client's `Reader` or `PoolClient`, and changes no page.

pub mod ahead;
pub mod cursor;
pub mod fetch;
pub mod gaps;
pub mod lookup;
pub mod maps;
pub mod outcomes;
pub mod overflow;
pub mod range_tombstones;
pub mod reader;
pub mod sample;
pub mod search;
pub mod skip;
pub mod system_rows;
pub mod visible;
