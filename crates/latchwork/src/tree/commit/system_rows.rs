//! Writing system rows, each time as a small commit that has read nothing.

use super::retry::count_failed_try;
use super::small::{Attempt, EpochUse, SmallCommit, try_commit};
use crate::Result;
use crate::log::Lsn;
use crate::tree::page::system_row;
use crate::tree::read::range_tombstones::RangeTombstones;
use crate::tree::write::change::{Change, Write};
use crate::tree::write::writer::Writer;

/// Commits `writes`, which are of system rows, however many tries that takes.
pub fn write_system_rows(writer: &Writer<'_>, writes: &[Write<'_>]) -> Result<()> {
    commit_system_rows(writer, writes, || EpochUse::Ignore)
}

/// Removes the rows of a range tombstone that has nothing left to delete.
pub fn remove_range_tombstone(writer: &Writer<'_>, number: u64) -> Result<()> {
    let keys = system_row::range_tombstone_keys(number);
    let writes = keys.each_ref().map(|key| Write { key, change: Change::Delete });
    let advance = || EpochUse::Advance { from: writer.drop_epoch.load(), adds_range_tombstone: false };
    commit_system_rows(writer, &writes, advance)
}

fn commit_system_rows(writer: &Writer<'_>, writes: &[Write<'_>], epoch: impl Fn() -> EpochUse) -> Result<()> {
    let mut tries = 0;
    loop {
        let commit = SmallCommit {
            writes,
            reads: &[],
            snapshot: Lsn(0),
            is_durable: false,
            range_tombstones: &RangeTombstones::NONE,
            epoch: epoch(),
            note: None,
            on_marked: &|| {},
            is_in_time: &|| true,
            announce: &|| {},
        };
        if let Attempt::Done(_) = try_commit(writer, &commit)? {
            return Ok(());
        }
        count_failed_try(writer, &mut tries)?;
    }
}
