//! Reading one key.
//!
//! Rules:
//! 1. Nothing is returned until the optimistic read of its leaf has been validated.
//! 2. A key's provisional versions lie in the leaf of its newest stamped one, and will all be newer
//!    than that. So one descent finds whichever a reader sees.
//! 3. A reader with no snapshot confirms the drop epoch afterwards. Under a range tombstone that it does not
//!    know, a key's newest version may have been pruned before an older one.
//!
//! It touches only what its `Reader` does.

use super::fetch::unexpected_page;
use super::outcomes::{Outcomes, Standing};
use super::overflow;
use super::reader::Reader;
use super::search::find_leaf;
use crate::Result;
use crate::log::Lsn;
use crate::os::kill_point;
use crate::pool::PoolClient;
use crate::tree::page::cell::{Cell, CommitId, Deadline, NOW, VersionKey};
use crate::tree::page::node::Node;
use crate::tree::page::overflow::OverflowRef;
use crate::tree::state::commit_table::Committed;

const SHARED_TRIES: u32 = 3;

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
    /// The value's, whether or not it has passed.
    pub deadline: Deadline,
    /// The position that must be durable before the answer is acted on.
    pub sync_needed: Lsn,
}

/// Which values a look-up copies out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Copied {
    InLeaf,
    /// And one in shared pages, unless its leaf keeps changing.
    InLeafOrShared,
}

/// Reads `key` as of `snapshot`, which is open or is `NOW`. For a value that is not copied, `out` may hold anything.
#[inline]
pub fn get(
    reader: &Reader<'_>,
    key: &[u8],
    snapshot: Lsn,
    out: &mut Vec<u8>,
    copied: Copied,
) -> Result<Lookup> {
    let (pages, target) = (reader.pages, VersionKey { key, stamp: snapshot });
    let mut range_tombstones = reader.range_tombstones()?;
    let (mut outcomes, mut shared_tries) =
        (None, if copied == Copied::InLeafOrShared { SHARED_TRIES } else { 0 });
    loop {
        kill_point!("lookup.descending");
        let read = find_leaf(pages, target)?;
        let leaf = Node::new(read.view());
        let mut version = leaf.version_of(key, leaf.seek(target));
        let mut sync_needed = version.as_ref().map_or(Lsn(0), Cell::sync_needed);
        if leaf.has_provisional() {
            let outcomes = outcomes.get_or_insert_with(|| reader.outcomes(snapshot));
            match newest_provisional(leaf, key, outcomes) {
                Ok(None) => {}
                Ok(Some((cell, committed))) => {
                    version = Some(Cell { stamp: committed.position, ..cell });
                    sync_needed = committed.sync_needed;
                }
                Err(unknown) => {
                    if read.is_valid() {
                        outcomes.learn(unknown, read.id)?;
                    }
                    continue;
                }
            }
        }
        let verdict =
            range_tombstones.verdict_on(key, version.as_ref().map_or(Lsn(0), |cell| cell.stamp), snapshot);
        let value = match &version {
            None => Value::Absent,
            Some(cell) if !cell.meta.is_known() => {
                if read.is_valid() {
                    return Err(unexpected_page(pages, read.id));
                }
                continue;
            }
            Some(cell) if cell.meta.is_tombstone() || verdict.is_deleted => Value::Absent,
            Some(cell) if cell.meta.is_shared() && shared_tries > 0 => {
                let value = leaf.overflow(cell);
                shared_tries -= 1;
                match read.is_valid().then(|| overflow::read(pages, value, out)) {
                    Some(Err(error)) if read.is_valid() => return Err(error),
                    _ => Value::Inline,
                }
            }
            Some(cell) if cell.meta.is_overflow() => Value::Overflow(leaf.overflow(cell)),
            Some(cell) => {
                out.clear();
                leaf.view.append_to(cell.payload(), out);
                Value::Inline
            }
        };
        let deadline = match &version {
            Some(cell) if !verdict.is_deleted => leaf.deadline(cell),
            _ => Deadline::NEVER,
        };
        if !read.is_valid() {
            continue;
        }
        if snapshot != NOW || reader.drop_epoch.load() == range_tombstones.epoch {
            return Ok(Lookup { value, deadline, sync_needed: sync_needed.max(verdict.sync_needed) });
        }
        range_tombstones = reader.range_tombstones()?;
    }
}

/// The short value in the newest stamped version of `key`, which no range tombstone covers. It waits for
/// no large commit.
pub fn get_stamped(pages: PoolClient<'_>, key: &[u8]) -> Result<Option<Vec<u8>>> {
    let target = VersionKey { key, stamp: NOW };
    loop {
        let (read, mut value) = (find_leaf(pages, target)?, Vec::new());
        let leaf = Node::new(read.view());
        let version = leaf.version_of(key, leaf.seek(target));
        version.iter().for_each(|cell| leaf.view.append_to(cell.value(), &mut value));
        match version {
            _ if !read.is_valid() => {}
            Some(cell) if !cell.meta.is_known() || cell.meta.is_overflow() => {
                return Err(unexpected_page(pages, read.id));
            }
            _ => return Ok(version.filter(|cell| !cell.meta.is_tombstone()).map(|_| value)),
        }
    }
}

/// The newest provisional version of `key` that the reader sees. The error is a commit that it must
/// learn about first.
#[inline(never)]
fn newest_provisional(
    leaf: Node<'_>,
    key: &[u8],
    outcomes: &Outcomes<'_>,
) -> Result<Option<(Cell, Committed)>, CommitId> {
    let mut newest: Option<(Cell, Committed)> = None;
    for (index, id) in leaf.provisional_versions_of(key) {
        if let Standing::Before(committed) = outcomes.peek(id).ok_or(id)?
            && newest.as_ref().is_none_or(|(_, other)| committed.position > other.position)
        {
            newest = Some((leaf.cell(index), committed));
        }
    }
    Ok(newest)
}
