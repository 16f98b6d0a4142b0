//! Undoing a *gated commit* that a crash cut short. That is how release 0.1.0 made a large commit: with
//! every other writer kept out, and its versions stamped one past the log's end at its start.
//!
//! Rules:
//! 1. It counts if and only if its end record is in the log. Without one, its versions are removed, and
//!    then that record is written. The log from its start on says which leaves.
//! 2. This is part of recovery, so nobody sees those versions, and no checkpoint drops that log.
//!
//! It reads the log, and touches the leaves that the log names.

use std::collections::BTreeSet;

use crate::Result;
use crate::log::{Appended, Lsn};
use crate::pool::Heat;
use crate::tree::page::kind::PageKind;
use crate::tree::redo::builder::RedoBuilder;
use crate::tree::redo::record::{RedoKind, RedoRecord};
use crate::tree::write::prune;
use crate::tree::write::writer::Writer;

pub fn undo(writer: &Writer<'_>, stamp: Lsn) -> Result<()> {
    let (log, client) = (writer.log, writer.pages.client);
    tracing::info!(path = %client.region.path().display(), "undoing an unfinished large commit");
    let mut touched = BTreeSet::new();
    log.replay(Lsn(stamp.0 - 1), log.end(), |end, bytes| {
        let Some(record) = RedoRecord::parse(bytes, end) else { return Ok(false) };
        for section in record {
            let Some(section) = section else { return Ok(false) };
            if section.image_kind() != Some(PageKind::Overflow) {
                touched.insert(section.page);
            }
        }
        Ok(true)
    })?;
    for page in touched {
        while prune::undo(writer, stamp, &writer.pages.read_optimistic(page, Heat::Cold)?)? {}
        writer.dead_versions.insert(page);
    }
    let record = RedoBuilder::new(Vec::new(), RedoKind::GatedEnd(stamp));
    while !matches!(log.try_append(client, record.bytes(), || true)?, Appended::At(_)) {
        log.make_room(client, record.bytes().len())?;
    }
    Ok(())
}
