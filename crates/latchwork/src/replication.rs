//! What this project's archive needs of the library: commits as bytes, and a database that replays them. Not a stable API.

use std::path::Path;

use crate::store::history::Decoder;
pub use crate::store::history::{Base, Mark, More, RawFeed, Step, standing_of};
pub use crate::store::replica::{Replica, memo};
use crate::{Db, Result};

/// The random number that tells a database from all others but its copies.
pub fn identity(db: &Db) -> u64 {
    db.original().tree.log.identity()
}

/// No commit of `db`, in any of its histories, has a later offset.
pub fn log_end(db: &Db) -> Result<u64> {
    Ok(db.engine()?.tree.log.end().0)
}

/// Reads one commit to its end, and fails unless a replica would understand it. `path` is for errors.
pub fn read_through(path: &Path, more: &mut More<'_>) -> Result<()> {
    let mut decoder = Decoder::default();
    while decoder.next(path, more)?.is_some() {}
    Ok(())
}
