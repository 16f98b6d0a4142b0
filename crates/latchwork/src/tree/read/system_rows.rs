//! Reading the tree's own rows, as they are now.
//!
//! Rules:
//! 1. A row that is there throughout a scan is found. One that comes or goes meanwhile may be.
//!
//! It touches only the pool.

use std::ops::Range;

use super::fetch::unexpected_page;
use super::search::find_leaf;
use crate::Result;
use crate::log::Lsn;
use crate::pool::{PageId, PoolClient};
use crate::tree::page::cell::{CommitId, VersionKey};
use crate::tree::page::node::Node;
use crate::tree::page::system_row::{self, KeyBounds, RowState, StatusRow};
use crate::tree::state::commit_table::Committed;

pub struct Row {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    pub stamp: Lsn,
    pub sync_needed: Lsn,
    /// Its leaf, for reporting damage.
    pub page: PageId,
}

/// The rows among `keys`, in order.
pub fn scan(pages: PoolClient<'_>, keys: Range<&[u8]>) -> Result<Vec<Row>> {
    let (mut rows, mut key, mut upper_key) = (Vec::new(), keys.start.to_vec(), Vec::new());
    while key.as_slice() < keys.end {
        let (read, found_before) = (find_leaf(pages, VersionKey::newest(&key))?, rows.len());
        let leaf = Node::new(read.view());
        let mut is_sound = true;
        for cell in leaf.indexes_of(&key..keys.end).map(|index| leaf.cell(index)) {
            is_sound &=
                cell.meta.is_known() && !cell.meta.is_overflow() && Some(cell.stamp) <= pages.hooks.end();
            if !cell.meta.is_tombstone() {
                let (mut key, mut value) = (Vec::new(), Vec::new());
                leaf.copy_key(&cell, &mut key);
                leaf.view.append_to(cell.value(), &mut value);
                rows.push(Row {
                    key,
                    value,
                    stamp: cell.stamp,
                    sync_needed: cell.sync_needed(),
                    page: read.id,
                });
            }
        }
        let is_last = leaf.copy_upper(&mut upper_key).is_none();
        if !read.is_valid() {
            rows.truncate(found_before);
        } else if !is_sound || !is_last && upper_key <= key {
            return Err(unexpected_page(pages, read.id));
        } else if is_last {
            break;
        } else {
            std::mem::swap(&mut key, &mut upper_key);
        }
    }
    Ok(rows)
}

/// What a large commit's status row says.
pub struct Status {
    /// `None` while it is pending.
    pub committed: Option<Committed>,
    pub cover: Vec<KeyBounds>,
}

/// `None` if the commit has no row, so that none of its versions is still provisional.
pub fn status_of(pages: PoolClient<'_>, id: CommitId) -> Result<Option<Status>> {
    let key = system_row::status_key(id);
    let Some(row) = scan(pages, &key..&[&key[..], &[0]].concat())?.pop() else { return Ok(None) };
    let damaged = || unexpected_page(pages, row.page);
    let StatusRow { state, cover } = StatusRow::decode(&row.value).ok_or_else(damaged)?;
    let position = match state {
        RowState::Pending => None,
        RowState::CommittedHere => Some(row.stamp),
        RowState::CommittedAt(position) if position <= row.stamp => Some(position),
        RowState::CommittedAt(_) => return Err(damaged()),
    };
    let committed = position.map(|position| Committed { position, sync_needed: row.sync_needed });
    Ok(Some(Status { committed, cover }))
}

/// The commits that have a status row, oldest first.
pub fn commits_with_rows(pages: PoolClient<'_>) -> Result<Vec<CommitId>> {
    let id_of =
        |row: Row| system_row::id_in_status_key(&row.key).ok_or_else(|| unexpected_page(pages, row.page));
    scan(pages, system_row::STATUS_ROWS)?.into_iter().map(id_of).collect()
}
