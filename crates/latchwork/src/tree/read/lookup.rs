//! Reading one key.
//!
//! Rules:
//! 1. Nothing is returned until the optimistic read of its leaf has been validated.
//! 2. The version that an unfinished large commit supersedes is always in the same leaf. Splits see
//!    to that, so a reader steps over a hidden version without another descent.
//!
//! It touches only the pool, and reads the gate.

use super::fetch::unexpected_page;
use super::search::find_leaf;
use crate::Result;
use crate::log::Lsn;
use crate::pool::PoolClient;
use crate::tree::page::cell::{NEWEST, VersionKey};
use crate::tree::page::node::Node;
use crate::tree::page::overflow::OverflowRef;
use crate::tree::state::gate::Gate;

#[derive(Clone, Copy)]
pub enum Value {
    Absent,
    /// It has been copied out.
    Inline,
    /// Those pages hold it, for as long as a snapshot sees them.
    Overflow(OverflowRef),
}

pub struct Lookup {
    pub value: Value,
    /// The position that must be durable before the answer is acted on.
    pub sync_needed: Lsn,
}

/// Reads `key` as of a snapshot, or as it is now, into `out`. `settle_commit` is called on meeting a
/// version of a large commit whose outcome is in doubt, and returns once that commit is visible.
#[inline]
pub fn get(
    pages: PoolClient<'_>,
    gate: &Gate,
    key: &[u8],
    snapshot: Option<Lsn>,
    out: &mut Vec<u8>,
    settle_commit: impl Fn() -> Result<()>,
) -> Result<Lookup> {
    let target = VersionKey { key, stamp: snapshot.unwrap_or(NEWEST) };
    loop {
        let read = find_leaf(pages, target)?;
        let leaf = Node::new(read.view());
        let index = leaf.seek(target);
        let mut version = leaf.version_of(key, index);
        if version.as_ref().is_some_and(|cell| gate.hides(cell.stamp) && cell.meta.is_known()) {
            if gate.has_commit_in_doubt() {
                settle_commit()?;
                continue;
            }
            version = leaf.version_of(key, index + 1);
        }
        out.clear();
        let value = match &version {
            None => Value::Absent,
            Some(cell) if !cell.meta.is_known() => {
                if read.is_valid() {
                    return Err(unexpected_page(pages, read.id));
                }
                continue;
            }
            Some(cell) if cell.meta.is_tombstone() => Value::Absent,
            Some(cell) if cell.meta.is_overflow() => Value::Overflow(leaf.overflow(cell)),
            Some(cell) => {
                leaf.view.append_to(cell.value(), out);
                Value::Inline
            }
        };
        if read.is_valid() {
            return Ok(Lookup { value, sync_needed: version.map_or(Lsn(0), |cell| cell.sync_needed()) });
        }
    }
}
